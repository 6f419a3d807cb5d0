//! Collecting: the stage's verdict is known. Its guest gets a last look, its gateway is stopped, its outputs are read one by
//! one, its VM is stopped or held if that is wanted, and it ends.
//!
//! A cancel that arrives now drops the read that is under way, and ends at once the stage's leases and those that the job keeps.
//! The outputs that are stored stay. Those that need no VM, such as the index of the frames, are still stored, and the rest
//! are listed as missing. A stage that had succeeded fails as `LeaseReleased`. One that had failed keeps its reason, and one
//! that skips the rest still succeeds unless a required output is missing. No hold begins once the cancel is seen,
//! and those that have begun go on. The job's stopped VMs are released by `plan.rs`, before it asks this planner.
//!
//! A deleted job comes here only while someone's finalizer keeps it. Once it is gone, `end_deleted` in `job.rs` ends all its
//! leases, and nothing more is stored. A failure and a command's result stay on record all the same.

mod gateway;
mod last_look;
mod outputs;
mod pause;
mod read;
mod stop;

pub use outputs::missing;

use super::step::{AfterStep, Current, Plan};
use super::{Reconciler, holds, interruption};
use crate::model::disks;
use crate::model::reasons::Failure;
use crate::store::phases::{Collecting, Ending, Outcome, Running, StageRow};
use anyhow::Result;
use outputs::Wanted;
use std::time::Duration;

#[derive(Debug)]
pub enum Step {
    Look,
    StopGateway,
    /// Account for one output. The VM that has it may be asked for this long.
    Read(Wanted, Duration),
    WaitForFileStore,
    /// End the job's leases now, with this message.
    ReleaseVms(Option<String>),
    /// Let a VM that is to be kept run again, and then end the stage.
    Resume(Ending),
    /// Unplug and pause the VM, and then end the stage with a hold of so many seconds.
    Hold(Ending, i32),
    /// Stop the VM so that its disks can be read, and then end the stage, perhaps with a hold of so many seconds.
    Stop(Ending, Option<i32>),
}

/// Whether a running stage that ends in this way has anything to collect, or its VM is to be held or stopped.
pub fn is_needed(stage: Current, running: &Running, ending: &Ending, has_file_store: bool) -> bool {
    let has_streams = has_file_store && stage.spec.exec.is_some() && running.command.ticket.is_some();
    let has_outputs = !stage.spec.outputs.is_empty()
        || stage.spec.screenshots.is_some()
        || stage.spec.gateway.is_some()
        || has_streams;
    let wants_look = has_use(stage, ending) && last_look::is_wanted(stage, &running.hand_over, ending, stage.row.now);
    !stage.job.is_finished()
        && (has_outputs || wants_look || is_source(stage, ending) || hold_wish(stage, ending).is_some())
}

pub fn plan(stage: Current, collecting: &Collecting) -> Plan<Step> {
    let (verdict, has_vm) = (&collecting.verdict, collecting.lease.live().is_some());
    let cancel = interruption::cancel(stage.job);
    let wants_look = last_look::is_wanted(stage, &collecting.hand_over, verdict, collecting.verdict_at);
    if wants_look && has_use(stage, verdict) && !collecting.watch.is_over {
        return Plan::Take(Step::Look);
    }
    let has_gateway = stage.row.gateway_lease().is_some();
    let is_gateway_due =
        has_gateway && !collecting.watch.is_gateway_stopped && !outputs::gateway_time_left(stage).is_zero();
    if is_gateway_due && cancel.is_none() {
        return Plan::Take(Step::StopGateway);
    }
    if let Some(wanted) = outputs::next(stage, collecting) {
        let keeps_vm =
            stage.rows.iter().filter_map(StageRow::ended).any(|ended| ended.kept && ended.lease.live().is_some());
        return Plan::Take(match cancel.filter(|_| has_vm || has_gateway || keeps_vm) {
            Some(cancel) => Step::ReleaseVms(cancel.message),
            None if collecting.file_store_fault.is_some() && !matches!(wanted, Wanted::Lost(_)) => {
                Step::WaitForFileStore
            }
            // Reading can take long, and meanwhile the status must not say that the VM is still being made.
            None if !stage.is_hand_over_shown() && !stage.job.is_finished() => return Plan::Report,
            None if matches!(wanted, Wanted::OfGateway(_)) => Step::Read(wanted, outputs::gateway_time_left(stage)),
            None => Step::Read(wanted, outputs::time_left(stage.spec, collecting)),
        });
    }
    // A cancelled stage must fail, since success would start the next stage.
    let ending = match cancel.filter(|_| verdict.outcome == Outcome::Succeeded) {
        Some(cancel) => Ending { result: verdict.result.clone(), ..cancel },
        None => outputs::final_verdict(stage.spec, &collecting.outputs, verdict, has_vm),
    };
    let (ending, hold_seconds) = match hold_wish(stage, &ending) {
        Some(Ok(seconds)) => (ending, Some(seconds)),
        refusal => (Ending { hold_message: refusal.and_then(Result::err), ..ending }, None),
    };
    match hold_seconds {
        _ if is_source(stage, &ending) => Plan::Take(Step::Stop(ending, hold_seconds)),
        Some(seconds) => Plan::Take(Step::Hold(ending, seconds)),
        None if ending.keep && has_vm && collecting.may_be_paused => Plan::Take(Step::Resume(ending)),
        None => Plan::End(ending),
    }
}

/// How a stage with this verdict ends once its job is gone. Its collection is cut short, so it does not succeed.
pub fn after_deletion(verdict: &Ending) -> Ending {
    match verdict.outcome {
        Outcome::Failed => verdict.clone(),
        Outcome::Succeeded | Outcome::SkipRest => Ending { result: verdict.result.clone(), ..interruption::deleted() },
    }
}

/// Whether the stage has its VM, and nobody wants that gone.
fn has_use(Current { job, row, .. }: Current, ending: &Ending) -> bool {
    let is_wanted_gone = matches!(ending.reason, Some(Failure::LeaseReleased | Failure::VmLost));
    row.lease().is_some() && !is_wanted_gone && interruption::cancel(job).is_none()
}

fn is_source(stage: Current, ending: &Ending) -> bool {
    has_use(stage, ending)
        && ending.outcome != Outcome::SkipRest
        && disks::is_read(&stage.spec.name, &stage.job.spec.stages)
}

fn hold_wish(stage: Current, ending: &Ending) -> Option<Result<i32, String>> {
    holds::wish(stage.job, stage.spec, ending).filter(|_| has_use(stage, ending))
}

impl Reconciler {
    pub(super) async fn collect(&self, stage: Current<'_>, collecting: &Collecting, step: Step) -> Result<AfterStep> {
        let is_of_gateway = matches!(step, Step::StopGateway | Step::Read(Wanted::OfGateway(_), _));
        let (reader, row) = (read::Reader { jobs: self, stage, collecting, is_of_gateway }, stage.row);
        let or_reread = |taken: Option<_>| taken.unwrap_or(Ok(AfterStep::Reread));
        match step {
            Step::Look => or_reread(self.unless_called_off(row, reader.look_for_the_last_time()).await),
            Step::StopGateway => or_reread(self.unless_called_off(row, reader.stop_gateway()).await),
            // The plan has seen the cancel and ended the leases, so what is left to store is still wanted.
            Step::Read(wanted, time) if interruption::cancel(stage.job).is_some() => {
                reader.account_for(wanted, time).await
            }
            Step::Read(wanted, time) => or_reread(self.unless_called_off(row, reader.account_for(wanted, time)).await),
            Step::WaitForFileStore => reader.wait_for_file_store().await,
            Step::ReleaseVms(message) => {
                Ok(AfterStep::Replan(self.ctx.store.release_vms(stage.row, message.as_deref()).await?))
            }
            Step::Resume(ending) => {
                self.resume(stage.row).await?;
                self.end(stage, &ending).await
            }
            Step::Stop(ending, hold_seconds) => reader.stop_and_end(ending, hold_seconds).await,
            Step::Hold(ending, seconds) => self.end(stage, &self.begin_hold(stage.row, ending, seconds).await?).await,
        }
    }
}
