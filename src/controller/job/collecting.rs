//! Collecting: the stage's verdict is known. Its outputs are read one by one, its VM is held if that is wanted, and it ends.
//!
//! A cancel that arrives now drops the read that is under way, and ends at once this lease and those that the job keeps.
//! The outputs that are stored stay. Those that need no VM, such as the index of the frames, are still stored, and the rest
//! are listed as missing. A stage that had succeeded fails as `LeaseReleased`. One that had failed keeps its reason, and one
//! that skips the rest still succeeds unless a required output is missing. No new hold begins.
//!
//! A deleted job comes here only while someone's finalizer keeps it. Once it is gone, `end_deleted` in `job.rs` ends all its
//! leases, and nothing more is stored.

mod outputs;
mod pause;
mod read;

pub use outputs::missing;

use super::step::{AfterStep, Current, Plan};
use super::{Reconciler, holds, interruption};
use crate::model::reasons::Failure;
use crate::store::phases::{Collecting, Ending, Outcome, Running};
use anyhow::Result;
use outputs::Wanted;
use std::time::Duration;

#[derive(Debug)]
pub enum Step {
    /// Account for one output. The guest may be asked for this long.
    Read(Wanted, Duration),
    WaitForFileStore,
    /// End the job's leases now, with this message.
    ReleaseVms(Option<String>),
    /// Let a VM that is to be kept run again, and then end the stage.
    Resume(Ending),
    /// Unplug and pause the VM, and then end the stage with a hold of so many seconds.
    Hold(Ending, i32),
}

/// Whether a running stage that ends in this way has anything to collect or to hold first.
pub fn is_needed(stage: Current, running: &Running, ending: &Ending, has_file_store: bool) -> bool {
    let has_streams = has_file_store && running.command.ticket.is_some();
    let has_outputs = !stage.spec.outputs.is_empty() || stage.spec.screenshots.is_some() || has_streams;
    !stage.job.is_finished() && (has_outputs || hold_wish(stage, ending).is_some())
}

pub fn plan(stage: Current, collecting: &Collecting) -> Plan<Step> {
    let (verdict, has_vm) = (&collecting.verdict, collecting.lease.live().is_some());
    let cancel = interruption::cancel(stage.job);
    if let Some(wanted) = outputs::next(stage.spec, collecting) {
        return Plan::Take(match cancel.filter(|_| has_vm) {
            Some(cancel) => Step::ReleaseVms(cancel.message),
            None if collecting.file_store_fault.is_some() && !matches!(wanted, Wanted::Lost(_)) => {
                Step::WaitForFileStore
            }
            // Reading can take long, and meanwhile the status must not say that the VM is still being made.
            None if !stage.is_hand_over_shown() && !stage.job.is_finished() => return Plan::Report,
            None => Step::Read(wanted, outputs::time_left(stage.spec, collecting)),
        });
    }
    // A cancelled stage must fail, since success would start the next stage.
    let ending = match cancel.filter(|_| verdict.outcome == Outcome::Succeeded) {
        Some(cancel) => Ending { result: verdict.result.clone(), ..cancel },
        None => outputs::final_verdict(stage.spec, &collecting.outputs, verdict),
    };
    let ending = match hold_wish(stage, &ending) {
        Some(Ok(seconds)) => return Plan::Take(Step::Hold(ending, seconds)),
        refusal => Ending { hold_message: refusal.and_then(Result::err), ..ending },
    };
    if ending.keep && has_vm && collecting.may_be_paused { Plan::Take(Step::Resume(ending)) } else { Plan::End(ending) }
}

fn hold_wish(Current { job, spec, row, .. }: Current, ending: &Ending) -> Option<Result<i32, String>> {
    let is_wanted_gone = matches!(ending.reason, Some(Failure::LeaseReleased | Failure::VmLost));
    holds::wish(job, spec, ending)
        .filter(|_| row.lease().is_some() && !is_wanted_gone && interruption::cancel(job).is_none())
}

impl Reconciler {
    pub(super) async fn collect(&self, stage: Current<'_>, collecting: &Collecting, step: Step) -> Result<AfterStep> {
        let reader = read::Reader { jobs: self, stage, collecting };
        match step {
            // With the VM gone, a cancel has nothing left to call off.
            Step::Read(wanted, time) if collecting.lease.live().is_none() => reader.account_for(wanted, time).await,
            Step::Read(wanted, time) => self
                .unless_called_off(stage.row, reader.account_for(wanted, time))
                .await
                .unwrap_or(Ok(AfterStep::Reread)),
            Step::WaitForFileStore => reader.wait_for_file_store().await,
            Step::ReleaseVms(message) => {
                Ok(AfterStep::Replan(self.ctx.store.release_vms(stage.row, message.as_deref()).await?))
            }
            Step::Resume(ending) => {
                self.resume(stage.row).await?;
                self.end(stage, &ending).await
            }
            Step::Hold(ending, seconds) => self.end(stage, &self.begin_hold(stage.row, ending, seconds).await?).await,
        }
    }
}
