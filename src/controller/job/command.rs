//! A stage's command: sent at most once, and followed to its end.
//!
//! The intent is committed before the command is sent. Without a shell it is withdrawn only if the command certainly
//! did not reach the guest. With one, it holds the ticket that lets the guest run the command once however often it is asked.

use super::leased::Leased;
use super::memory::Mishap;
use super::plan::replies::{self, Dated, News, Reaction};
use super::{Then, Turn};
use crate::api::job::{Exec, Stage};
use crate::fleet::ownership::Own;
use crate::guest::Unfit;
use crate::guest::command::runner;
use crate::model::marker::Marker;
use crate::model::pace::{Poll, between, seconds};
use crate::model::reasons::Failure;
use crate::model::workplace::{Ticket, Workplace};
use crate::model::{files, needs};
use crate::proxmox::{Cause, Error};
use crate::runtime::queue::Next;
use crate::store::stages::Ending;
use anyhow::{Context, Result};

const RESULT_POLL: Poll = Poll { fraction: 8, millis: 50..=5000 };

impl Turn<'_> {
    /// Writes down what has been learnt of the stage's command, if anything has.
    pub(super) async fn save_news(self) -> Result<Option<Then>> {
        match self.jobs.commands.unsaved(self.lease_id()) {
            Some(news) if news.is_outdated(self.row) => {
                self.jobs.commands.saved(self.lease_id());
                Ok(None)
            }
            Some(news) => self.save(news).await.map(Some),
            None => Ok(None),
        }
    }

    fn pause(self) -> Then {
        let running_for = between(self.row.handed_over_at.unwrap_or(self.row.now), self.row.now);
        Then::Next(Next::After(RESULT_POLL.pause(running_for)))
    }

    /// Remembers the news until the database has it.
    async fn learn(self, news: News) -> Result<Then> {
        let news = Dated::new(news, self.row);
        self.jobs.commands.learn(self.lease_id(), news.clone());
        self.save(news).await
    }

    async fn save(self, Dated { news, of_try }: Dated) -> Result<Then> {
        let (commands, store) = (&self.jobs.commands, &self.jobs.store);
        let then = match news {
            News::Pid(pid) => {
                commands.heard(self.lease_id());
                Then::Plan(store.settle_command(self.row, of_try, Some(pid)).await?)
            }
            News::Resend => {
                store.settle_command(self.row, of_try, None).await?;
                // An agent may forget every pid.
                self.pause()
            }
            News::Ended(ending) => self.end(&ending).await?,
        };
        commands.saved(self.lease_id());
        Ok(then)
    }

    pub(super) async fn send_command(self, stage: &Stage) -> Result<Then> {
        let exec = stage.exec.as_ref().context("the stage has no command")?;
        let leased = self.leased().await?;
        let own = match leased.find().await? {
            Ok(own) => own,
            Err(why) => return leased.discard(&why).await,
        };
        if own.marker.command > self.row.command_tries {
            return self
                .end(&Ending::failure(Failure::ResultLost, "the command was sent, but the database has forgotten it"))
                .await;
        }
        match (&self.row.command_ticket, &leased.pool.recipe.workplace, needs::shell_need(stage)) {
            (Some(ticket), ..) => leased.send_runner(&own, ticket).await,
            (None, Some(place), _) => {
                let sample = files::sample_name(self.job.spec.sample.as_ref(), stage);
                let exec = sample.map_or_else(|| exec.clone(), |name| files::with_sample(exec, &place.path(&name)));
                self.unless_cancelled(leased.prepare(&own, place, &exec)).await
            }
            // The pool has lost its shell since the hand-over.
            (None, None, Some(need)) => self.end(&Ending::failure(Failure::InvalidSpec, need.refusal)).await,
            (None, None, None) => leased.send_bare(&own, exec).await,
        }
    }

    /// Asks for the command's result, and if there is none to be had now, ends the stage `otherwise`.
    pub(super) async fn collect(self, stage: &Stage, otherwise: Option<Ending>) -> Result<Then> {
        match (async { self.leased().await?.ask_for_result(stage).await }.await, otherwise) {
            (then @ Ok(Then::Plan(_) | Then::Next(Next::Again)), _) | (then, None) => then,
            (Err(error), _) if self.jobs.commands.unsaved(self.lease_id()).is_some() => Err(error),
            // The command may have ended in time, and its result is still to be had.
            (Err(error), _) if error.downcast_ref().is_some_and(Error::is_outage) => Err(error),
            (_, Some(timed_out)) => self.end(&timed_out).await,
        }
    }
}

impl Leased<'_> {
    async fn prepare(&self, own: &Own, place: &Workplace, exec: &Exec) -> Result<Then> {
        let Turn { jobs, row, .. } = self.turn;
        match self.guest(own).prepare(place, self.turn.lease_id(), exec).await {
            Ok(ticket) => {
                jobs.store.intend_command(row, Some(&ticket)).await?;
                Ok(Then::Next(Next::Again))
            }
            Err(Unfit::Proxmox(error)) => self.react(own, replies::not_sent(error)).await,
            Err(unfit) => self.turn.end(&replies::not_started(format!("{unfit}; check the pool's spec.guest"))).await,
        }
    }

    async fn send_runner(&self, own: &Own, ticket: &Ticket) -> Result<Then> {
        let (row, guest) = (self.turn.row, self.guest(own));
        if own.marker.command < row.command_tries {
            self.stamp(own, Marker { command: row.command_tries, ..own.marker.clone() }).await?;
        }
        let worker = guest.turn().await?;
        let sent = self.connection.client.exec(&own.vm, &runner(ticket), &[]).await;
        drop(worker);
        self.note(Mishap::Refused, sent.as_ref().is_err_and(|error| error.is(Cause::Garbled)));
        self.react(own, replies::runner_sent(sent)).await
    }

    async fn send_bare(&self, own: &Own, exec: &Exec) -> Result<Then> {
        let Turn { jobs, row, .. } = self.turn;
        let worker = jobs.fleet.budget.call(&own.vm.node).await;
        if !jobs.store.intend_command(row, None).await? {
            return Ok(Then::Next(Next::Again));
        }
        if let Err(error) = self.stamp(own, Marker { command: row.command_tries + 1, ..own.marker.clone() }).await {
            self.turn.learn(News::Resend).await?;
            return Err(error.into());
        }
        let sent = self.connection.client.exec(&own.vm, &exec.command, exec.stdin.as_bytes()).await;
        drop(worker);
        if sent.as_ref().is_err_and(replies::never_arrived) {
            self.turn.learn(News::Resend).await?;
        }
        self.react(own, replies::bare_sent(sent)).await
    }

    async fn ask_for_result(&self, stage: &Stage) -> Result<Then> {
        let Turn { jobs, row, .. } = self.turn;
        let worker = jobs.fleet.budget.call(&self.lease.node).await;
        let own = match self.find().await.map_err(Error::before_the_call)? {
            Ok(own) => own,
            Err(why) => return self.discard(&why).await,
        };
        let answer = self.connection.client.exec_status(&own.vm, row.command_pid.unwrap_or_default()).await;
        drop(worker);
        self.note(Mishap::Refused, answer.as_ref().is_err_and(|error| error.is(Cause::Garbled)));
        self.note(Mishap::Forgotten, answer.as_ref().is_err_and(|error| error.is(Cause::PidUnknown)));
        self.react(&own, replies::polled(stage, row.command_ticket.is_some(), answer)).await
    }

    async fn react(&self, own: &Own, reaction: Reaction) -> Result<Then> {
        match reaction {
            Reaction::Learn(news) => self.turn.learn(news).await,
            Reaction::StillRunning => {
                self.turn.jobs.commands.heard(self.turn.lease_id());
                Ok(self.turn.pause())
            }
            Reaction::Retry(error, ending) if self.is_mute(own, &error).await => {
                let limit = self.pool.recipe.ready_timeout_seconds;
                self.turn.end(&ending(format!("the guest agent has not answered for {limit} seconds"))).await
            }
            Reaction::Retry(error, ending) if error.is(Cause::Garbled) && self.keeps_refusing() => {
                self.turn.end(&ending(error.to_string())).await
            }
            Reaction::Retry(error, _) => Err(error.into()),
        }
    }

    /// The script may be running, so one refusal is not enough to give it up.
    fn keeps_refusing(&self) -> bool {
        self.turn.jobs.commands.in_a_row(self.turn.lease_id(), Mishap::Refused) >= 3
    }

    fn note(&self, mishap: Mishap, happened: bool) {
        self.turn.jobs.commands.note(self.turn.lease_id(), mishap, happened);
    }

    /// Whether the agent has been silent for longer than a guest may take to boot. A paused guest is excused.
    async fn is_mute(&self, own: &Own, error: &Error) -> bool {
        let (commands, lease) = (&self.turn.jobs.commands, self.turn.lease_id());
        if !matches!(error.cause, Cause::AgentSilent | Cause::AgentTimeout) {
            return false;
        }
        if self.connection.client.is_running(&own.vm).await != Ok(true) {
            commands.heard(lease);
            return false;
        }
        commands.silence(lease) >= seconds(self.pool.recipe.ready_timeout_seconds)
    }
}
