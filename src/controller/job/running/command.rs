//! A stage's command: sent at most once, and followed to its end.
//!
//! The intent is committed before the command is sent. Without a shell it is withdrawn only if the command certainly
//! did not reach the guest. With one, the intent includes the ticket that lets the guest run the command once however often it is asked.

use super::memory::AgentFault;
use super::replies::{self, CommandEvent, Reaction, UnsavedEvent};
use crate::api::files::DEFAULT_MAX_BYTES;
use crate::api::job::Exec;
use crate::controller::job::Reconciler;
use crate::controller::job::leased::{Leased, VmError};
use crate::controller::job::step::{AfterStep, Current};
use crate::guest::GuestError;
use crate::guest::command::runner;
use crate::model::marker::Marker;
use crate::model::reasons::Failure;
use crate::model::timing::{Poll, between, seconds};
use crate::model::work_folder::{Ticket, WorkFolder};
use crate::model::{files, needs};
use crate::proxmox::ownership::OwnedVm;
use crate::proxmox::{self, Cause, Error};
use crate::store::phases::{Ending, Running, StagePhase};
use anyhow::{Context, Result};
use uuid::Uuid;

const RESULT_POLL: Poll = Poll { fraction: 8, millis: 50..=5000 };
/// A script that was refused may be running all the same, so it is given up only after this many refusals in a row.
const REFUSALS: u32 = 3;

#[derive(Clone, Copy)]
pub struct RunningCommand<'a> {
    pub jobs: &'a Reconciler,
    pub stage: Current<'a>,
    pub running: &'a Running,
}

impl Reconciler {
    /// Saves what Proxmox has said of the stage's command, if the database failed to take it at the time.
    pub(in crate::controller::job) async fn save_unsaved_event(&self, stage: Current<'_>) -> Result<Option<AfterStep>> {
        let lease = stage.row.lease_id.unwrap_or_default();
        match (self.commands.unsaved(lease), &stage.row.phase) {
            (Some(unsaved), StagePhase::Running(running)) if !unsaved.is_outdated(&running.command) => {
                return RunningCommand { jobs: self, stage, running }.save(unsaved).await.map(Some);
            }
            (Some(_), _) => self.commands.saved(lease),
            (None, _) => {}
        }
        Ok(None)
    }
}

impl RunningCommand<'_> {
    pub async fn send(self) -> Result<AfterStep> {
        let (Current { job, spec, row, .. }, command) = (self.stage, &self.running.command);
        let exec = spec.exec.as_ref().context("the stage has no command")?;
        let leased = self.jobs.leased(row).await?;
        let own = match leased.find().await {
            Ok(own) => own,
            Err(VmError::Unfit(why)) => return leased.discard(&why).await,
            Err(VmError::Proxmox(error)) => return Err(error.into()),
        };
        if own.marker.command > command.tries {
            let message = "the command was sent, but the database has forgotten it";
            return self.end(&Ending::failure(Failure::ResultLost, message)).await;
        }
        match (&command.ticket, &leased.lease.pool.recipe.work_folder, needs::shell_need(spec)) {
            (Some(ticket), ..) => self.send_runner(&leased, &own, ticket).await,
            (None, Some(place), _) => {
                let sample = files::sample_name(job.spec.sample.as_ref(), spec);
                let exec = sample.map_or_else(
                    || exec.clone(),
                    |name| Exec { command: files::with_sample(&exec.command, &place.path(&name)), ..exec.clone() },
                );
                let prepare = self.leave_in_guest(&leased, &own, place, &exec);
                self.jobs.unless_called_off(row, prepare).await.unwrap_or(Ok(AfterStep::Reread))
            }
            // The pool has lost its shell since the hand-over.
            (None, None, Some(need)) => self.end(&Ending::failure(Failure::InvalidSpec, need.refusal)).await,
            (None, None, None) => self.send_bare(&leased, &own, exec).await,
        }
    }

    /// Asks for the command's result. If there is none to be had now, the stage ends as `timed_out`, if that is given.
    pub async fn poll(self, timed_out: Option<Ending>) -> Result<AfterStep> {
        match (self.ask_for_result().await, timed_out) {
            (after @ Ok(AfterStep::Replan(_) | AfterStep::Reread), _) | (after, None) => after,
            (Err(error), _) if self.jobs.commands.unsaved(self.lease()).is_some() => Err(error),
            // The command may have ended in time, and its result is still to be had.
            (Err(error), _) if error.downcast_ref().is_some_and(Error::is_outage) => Err(error),
            (_, Some(timed_out)) => self.end(&timed_out).await,
        }
    }

    async fn leave_in_guest(
        self,
        leased: &Leased<'_>,
        own: &OwnedVm,
        place: &WorkFolder,
        exec: &Exec,
    ) -> Result<AfterStep> {
        match leased.guest(own).prepare(place, self.lease(), exec).await {
            Ok(ticket) => self.intend(Some(&ticket)).await.map(|_| AfterStep::Reread),
            Err(GuestError::Proxmox(error)) => self.react(leased, own, replies::not_sent(error)).await,
            Err(error) => self.end(&replies::not_started(format!("{error}; check the pool's spec.guest"))).await,
        }
    }

    async fn send_runner(self, leased: &Leased<'_>, own: &OwnedVm, ticket: &Ticket) -> Result<AfterStep> {
        let (tries, guest) = (self.running.command.tries, leased.guest(own));
        if own.marker.command < tries {
            leased.write_marker(own, Marker { command: tries, ..own.marker.clone() }).await?;
        }
        let turn = guest.turn().await?;
        let sent = leased.connection.client.exec(own, &runner(ticket, DEFAULT_MAX_BYTES), &[]).await;
        drop(turn);
        self.note(AgentFault::Refused, Cause::Garbled, &sent);
        self.react(leased, own, replies::runner_sent(sent)).await
    }

    async fn send_bare(self, leased: &Leased<'_>, own: &OwnedVm, exec: &Exec) -> Result<AfterStep> {
        let turn = self.jobs.ctx.fleet.budget.call(&own.vm.node).await;
        if !self.intend(None).await? {
            return Ok(AfterStep::Reread);
        }
        let marker = Marker { command: self.running.command.tries + 1, ..own.marker.clone() };
        if let Err(error) = leased.write_marker(own, marker).await {
            self.record(CommandEvent::Resend).await?;
            return Err(error.into());
        }
        let sent = leased.connection.client.exec(own, &exec.command, exec.stdin.as_bytes()).await;
        drop(turn);
        if sent.as_ref().is_err_and(replies::never_arrived) {
            self.record(CommandEvent::Resend).await?;
        }
        self.react(leased, own, replies::bare_sent(sent)).await
    }

    async fn ask_for_result(self) -> Result<AfterStep> {
        let (leased, command) = (self.jobs.leased(self.stage.row).await?, &self.running.command);
        let turn = self.jobs.ctx.fleet.budget.call(&leased.lease.node).await;
        let own = match leased.find().await {
            Ok(own) => own,
            Err(VmError::Unfit(why)) => return leased.discard(&why).await,
            Err(VmError::Proxmox(error)) => return Err(error.before_the_call().into()),
        };
        let answer = leased.connection.client.exec_status(&own, command.pid.unwrap_or_default()).await;
        drop(turn);
        self.note(AgentFault::Refused, Cause::Garbled, &answer);
        self.note(AgentFault::Forgotten, Cause::PidUnknown, &answer);
        self.react(&leased, &own, replies::polled(self.stage.spec, command.ticket.is_some(), answer)).await
    }

    async fn react(self, leased: &Leased<'_>, own: &OwnedVm, reaction: Reaction) -> Result<AfterStep> {
        let (memory, limit) = (&self.jobs.commands, leased.lease.pool.recipe.ready_timeout_seconds);
        match reaction {
            Reaction::Record(event) => self.record(event).await,
            Reaction::StillRunning => {
                memory.heard(self.lease());
                Ok(self.next_poll())
            }
            // An agent may be silent for as long as a guest may take to boot.
            Reaction::Retry(error, ending) if self.silence(leased, own, &error).await >= Some(seconds(limit)) => {
                self.end(&ending(format!("the guest agent has not answered for {limit} seconds"))).await
            }
            Reaction::Retry(error, ending)
                if error.is(Cause::Garbled) && memory.in_a_row(self.lease(), AgentFault::Refused) >= REFUSALS =>
            {
                self.end(&ending(error.to_string())).await
            }
            Reaction::Retry(error, _) => Err(error.into()),
        }
    }

    /// For how long the agent has been silent, if this error is its silence. A paused guest is excused.
    async fn silence(self, leased: &Leased<'_>, own: &OwnedVm, error: &Error) -> Option<std::time::Duration> {
        if !matches!(error.cause, Cause::AgentSilent | Cause::AgentTimeout) {
            return None;
        }
        if leased.connection.client.is_running(&own.vm).await != Ok(true) {
            self.jobs.commands.heard(self.lease());
            return None;
        }
        Some(self.jobs.commands.silence(self.lease()))
    }

    /// Proxmox says these things only once, so they stay in memory until the database has them.
    async fn record(self, event: CommandEvent) -> Result<AfterStep> {
        let unsaved = UnsavedEvent::new(event, &self.running.command);
        self.jobs.commands.remember(self.lease(), unsaved.clone());
        self.save(unsaved).await
    }

    async fn save(self, UnsavedEvent { event, of_try }: UnsavedEvent) -> Result<AfterStep> {
        let (memory, store, row) = (&self.jobs.commands, &self.jobs.ctx.store, self.stage.row);
        let after = match event {
            CommandEvent::Started(pid) => {
                memory.heard(self.lease());
                AfterStep::Replan(store.settle_command(row, of_try, Some(pid)).await?)
            }
            // There is a pause before the next try, since an agent may forget every pid.
            CommandEvent::Resend => store.settle_command(row, of_try, None).await.map(|_| self.next_poll())?,
            CommandEvent::Ended(ending) => self.end(&ending).await?,
        };
        memory.saved(self.lease());
        Ok(after)
    }

    async fn intend(self, ticket: Option<&Ticket>) -> Result<bool> {
        Ok(self.jobs.ctx.store.intend_command(self.stage.row, self.running.command.tries, ticket).await?)
    }

    async fn end(self, ending: &Ending) -> Result<AfterStep> {
        self.jobs.end(self.stage, ending).await
    }

    fn note<T>(self, fault: AgentFault, cause: Cause, answer: &proxmox::Result<T>) {
        self.jobs.commands.note(self.lease(), fault, answer.as_ref().is_err_and(|error| error.is(cause)));
    }

    fn next_poll(self) -> AfterStep {
        AfterStep::Wait(Some(RESULT_POLL.pause(between(self.running.hand_over.at, self.stage.row.now))))
    }

    fn lease(self) -> Uuid {
        self.stage.row.lease_id.unwrap_or_default()
    }
}
