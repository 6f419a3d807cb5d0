//! Running: the VM has been handed over, and the stage does the work of its kind.
//!
//! This is where the kinds of stage differ. `detonate` starts its sample and watches the guest, `timed` only watches,
//! `exec` runs a command, and `worker` passes on heartbeats until an annotation ends the stage. A kind that has calls of
//! its own to make gets a file in `running/`.

mod command;
mod detonation;
mod memory;
mod replies;

pub use detonation::with_launch;
pub use memory::CommandMemory;
pub use replies::with_command;

use super::Reconciler;
use super::leased::VmError;
use super::step::{AfterStep, Current, Plan, success};
use super::watching::{self, Look};
use crate::api::job::HEARTBEAT;
use crate::model::identity::storable;
use crate::model::reasons::Failure;
use crate::model::timing::left;
use crate::model::watch::Watch;
use crate::store::phases::{Ending, Outcome, Running};
use anyhow::{Context, Result};
use command::RunningCommand;
use detonation::{Detonation, Due};
use std::time::{Duration, Instant};

#[derive(Debug)]
pub enum Step {
    /// Start the worker's stale window. From then on the worker has to heartbeat.
    StartWindow,
    Heartbeat(String),
    /// Start the command, or wait for it if an earlier try has started it.
    SendCommand,
    /// Ask for the command's result. If there is none yet and its time is up, end the stage in this way.
    PollCommand(Option<Ending>),
    /// Start the sample, or learn whether an earlier try has.
    Launch,
    Look,
    /// End a `timed` stage as a success, unless its VM turns out to be gone.
    Succeed,
}

pub fn plan(stage: Current, running: &Running) -> Plan<Step> {
    let Current { job, spec, row, .. } = stage;
    let left = |seconds| left(running.hand_over.at, seconds, row.now);
    let (timeout, timed) = (spec.timeout(), spec.timed.as_ref().map(|timed| timed.seconds));
    let timed_out = timeout.filter(|seconds| left(*seconds).is_zero()).map(|seconds| {
        Ending::failure(Failure::StageTimeout, format!("the stage did not end within {seconds} seconds"))
    });
    if timed.is_some_and(|seconds| left(seconds).is_zero() && timeout.is_none_or(|limit| seconds <= limit)) {
        return Plan::Take(Step::Succeed);
    }
    let detonation = spec.detonate.as_ref().map(|detonate| detonation::due(detonate, running, row.now));
    if detonation == Some(Due::End) {
        return Plan::End(success(spec, Outcome::Succeeded));
    }
    if running.command.pid.is_some() {
        return Plan::Take(Step::PollCommand(timed_out));
    }
    if running.command.sent && running.command.ticket.is_none() {
        return Plan::End(replies::pid_lost());
    }
    if let Some(ending) = timed_out {
        return Plan::End(ending);
    }
    // The status is the second record of the hand-over, and the only way for a worker to learn of it.
    let once_reported = |step| if stage.is_hand_over_shown() { Plan::Take(step) } else { Plan::Report };
    if spec.exec.is_some() {
        return once_reported(Step::SendCommand);
    }
    let watch_left = match detonation {
        Some(Due::Launch) => return once_reported(Step::Launch),
        Some(Due::Watch(left)) => Some(left),
        _ => timed.map(left),
    };
    let next_look = watching::next_look(stage, running);
    if next_look == Some(Duration::ZERO) {
        return once_reported(Step::Look);
    }
    if running.lease.live().is_some_and(|lease| lease.stale_seconds != running.hand_over.stale_seconds) {
        return once_reported(Step::StartWindow);
    }
    match job.annotation(HEARTBEAT).map(storable) {
        Some(value) if spec.worker.is_some() && running.heartbeat.as_ref() != Some(&value) => {
            Plan::Take(Step::Heartbeat(value))
        }
        _ => Plan::Wait([timeout.map(left), watch_left, next_look].into_iter().flatten().min()),
    }
}

impl Reconciler {
    pub(super) async fn run(&self, stage: Current<'_>, running: &Running, step: Step) -> Result<AfterStep> {
        let (store, command) = (&self.ctx.store, RunningCommand { jobs: self, stage, running });
        match step {
            Step::StartWindow => Ok(AfterStep::Replan(store.start_window(stage.row, &running.hand_over).await?)),
            Step::Heartbeat(value) => {
                Ok(store.heartbeat(stage.row.id, Some(&value)).await.map(|()| AfterStep::Reread)?)
            }
            Step::SendCommand => command.send().await,
            Step::PollCommand(timed_out) => command.poll(timed_out).await,
            Step::Launch => {
                let detonate = stage.spec.detonate.as_ref().context("the stage has nothing to detonate")?;
                let detonation = Detonation { jobs: self, stage, running };
                self.unless_called_off(stage.row, detonation.launch(detonate)).await.unwrap_or(Ok(AfterStep::Reread))
            }
            Step::Look => {
                self.unless_called_off(stage.row, self.look(stage, running)).await.unwrap_or(Ok(AfterStep::Reread))
            }
            Step::Succeed => {
                // The stage does not wait for a Proxmox that cannot say whether its VM is there.
                if let Ok(leased) = self.leased(stage.row).await
                    && let Err(VmError::Unfit(why)) = leased.find().await
                {
                    return leased.discard(&why).await;
                }
                self.end(stage, &success(stage.spec, Outcome::Succeeded)).await
            }
        }
    }

    async fn look(&self, stage: Current<'_>, Running { watch, command, .. }: &Running) -> Result<AfterStep> {
        let look = Look { stage, watch, ticket: command.ticket.as_ref(), is_last: false, began: Instant::now() };
        let leased = self.leased(stage.row).await?;
        let watch = match async { Ok(look.take(&leased, &leased.find().await?).await?) }.await {
            Ok((_, watch)) => watch,
            Err(VmError::Unfit(why)) => return leased.discard(&why).await,
            Err(VmError::Proxmox(error)) if stage.spec.detonate.is_some() => return Err(error.into()),
            // A `timed` stage does its work whether or not it can be seen.
            Err(VmError::Proxmox(_)) => Watch { looked_at: Some(stage.row.now), silent_since: None, ..watch.clone() },
        };
        Ok(AfterStep::Replan(self.ctx.store.note_watch(stage.row, &watch).await?))
    }
}
