//! Running: the VM has been handed over, and the stage does the work of its kind.
//!
//! This is where the kinds of stage differ. `timed` waits, `worker` passes on heartbeats until an annotation ends the
//! stage, and `exec` runs a command. A kind that has calls of its own to make gets a file in `running/`, as `exec` has.

mod command;
mod memory;
mod replies;

pub use memory::CommandMemory;

use super::Reconciler;
use super::leased::VmError;
use super::step::{AfterStep, Current, Plan, success};
use crate::api::job::HEARTBEAT;
use crate::model::identity::storable;
use crate::model::reasons::Failure;
use crate::model::timing::left;
use crate::store::phases::{Ending, Outcome, Running};
use anyhow::Result;
use command::RunningCommand;

#[derive(Debug)]
pub enum Step {
    /// Start the worker's stale window. From then on the worker has to heartbeat.
    StartWindow,
    Heartbeat(String),
    /// Start the command, or wait for it if an earlier try has started it.
    SendCommand,
    /// Ask for the command's result. If there is none yet and its time is up, end the stage in this way.
    PollCommand(Option<Ending>),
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
    if running.lease.live().is_some_and(|lease| lease.stale_seconds != running.hand_over.stale_seconds) {
        return once_reported(Step::StartWindow);
    }
    match job.annotation(HEARTBEAT).map(storable) {
        Some(value) if spec.worker.is_some() && running.heartbeat.as_ref() != Some(&value) => {
            Plan::Take(Step::Heartbeat(value))
        }
        _ => Plan::Wait(timeout.into_iter().chain(timed).min().map(left)),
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
}
