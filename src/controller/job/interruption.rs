//! What ends a stage from outside: a cancel, a stop, a worker's word, a lost lease, or a restored database.
//!
//! A *cancel* is `sandpool release` or the job's deletion: the VMs go at once, unread. A *stop* has the outputs read first.
//! Whoever asks for either may have seen a stage that has ended since. So such a request belongs to the job, whichever
//! stage it names, and only a claim of success belongs to its stage. A stop spares the later stages that have `disks`, since
//! those are how the evidence is read.

use super::step::{Current, success};
use super::{Reconciler, sources};
use crate::api::job::{AnalysisJob, Stage, finish_annotation};
use crate::model::finish::{self, FAILED, RELEASED, SKIP_REST, STOPPED, SUCCEEDED};
use crate::model::reasons::{Failure, Reason};
use crate::runtime::cache::Form;
use crate::store::phases::{Ending, LeaseState, Outcome, Provisioning, Running, StagePhase, StageRow};
use std::time::Duration;

/// How a stage that has no verdict yet must end, if something outside says that it must.
pub fn find(stage: Current) -> Option<Ending> {
    let lost = || stage.rows.iter().find_map(lost_lease).or_else(|| sources::lost(stage));
    forgotten_work(stage).or_else(|| requested(stage.job, stage.row)).or_else(lost)
}

pub fn deleted() -> Ending {
    Ending::failure(Failure::LeaseReleased, "the job was deleted")
}

/// The end of a job whose VMs are wanted gone at once.
pub fn cancel(job: &AnalysisJob) -> Option<Ending> {
    let is_released = job.spec.stages.iter().any(|stage| finish::is_asked(job, &stage.name, RELEASED));
    let released = is_released.then(|| {
        Ending::failure(Failure::LeaseReleased, format!("the lease was released {}", finish::by_whom(job, RELEASED)))
    });
    released.or(job.metadata.deletion_timestamp.as_ref().map(|_| deleted()))
}

/// Whether the stage at this position, which is about to be queued, would be ended before it had any use of a VM.
pub fn is_due(job: &AnalysisJob, position: usize) -> bool {
    cancel(job).is_some() || request_for(job, position).is_some() || shows_hand_over_from(job, position)
}

/// Whether the status says that the stage at this position, or a later one, has had its VM.
fn shows_hand_over_from(job: &AnalysisJob, position: usize) -> bool {
    job.status.iter().flat_map(|status| status.stages.iter().skip(position)).any(|shown| shown.start_time.is_some())
}

/// The annotation that asks the stage at this position to end, with the stage that it names.
/// An earlier stage's `stopped` or `failed` counts too, unless this one has `disks`.
fn request_for(job: &AnalysisJob, position: usize) -> Option<(&Stage, String)> {
    let (stage, earlier) = job.spec.stages.get(..=position)?.split_last()?;
    let request = |stage: &Stage| finish::request(job, &stage.name);
    let stop = |stage| request(stage).filter(|value| [STOPPED, FAILED].contains(&value.as_str()));
    let late = earlier.iter().filter(|_| stage.disks.is_empty()).find_map(|stage| Some((stage, stop(stage)?)));
    request(stage).map(|value| (stage, value)).or(late)
}

/// The status shows more than the database knows, so the stage must not run, perhaps for a second time.
fn forgotten_work(stage: Current) -> Option<Ending> {
    let (position, is_handed_over) = (stage.row.position, stage.row.hand_over().is_some());
    if !stage.job.is_finished() && !shows_hand_over_from(stage.job, position + usize::from(is_handed_over)) {
        return None;
    }
    let has_earlier_run = matches!(&stage.row.phase, StagePhase::Waiting(waiting) if waiting.earlier_run.is_some());
    let forgotten_hand_over =
        stage.shown_hand_over(position).filter(|_| !is_handed_over && !has_earlier_run).map(Box::new);
    let message = "the database has no record of all that this job did; it may have been restored from a backup";
    Some(Ending { forgotten_hand_over, ..Ending::failure(Failure::VmLost, message) })
}

/// A job fails if its current stage loses its lease, or an earlier stage loses a VM that it keeps.
fn lost_lease(row: &StageRow) -> Option<Ending> {
    let lease = match &row.phase {
        // Once the stage runs, the loss of its gateway costs only that VM's outputs.
        StagePhase::Provisioning(_) if let Some(gateway) = row.gateway.as_ref().filter(|_| row.lease().is_some()) => {
            &gateway.lease
        }
        StagePhase::Provisioning(Provisioning { lease, .. }) | StagePhase::Running(Running { lease, .. }) => lease,
        StagePhase::Ended(ended) if ended.kept => &ended.lease,
        _ => return None,
    };
    let LeaseState::Ended { reason, message } = lease else { return None };
    let reason = reason.as_deref().and_then(Failure::named).unwrap_or(Failure::VmLost);
    let message = message.as_deref().unwrap_or("the database has no record of why");
    Some(Ending::failure(reason, format!("stage \"{}\" lost its lease: {message}", row.name)))
}

/// How the job's annotations, or its deletion, ask this stage to end.
fn requested(job: &AnalysisJob, row: &StageRow) -> Option<Ending> {
    let asked = request_for(job, row.position);
    let asked = asked.map(|(stage, value)| ending_for(job, stage, &value, row.hand_over().is_some()));
    // A worker's own word counts even if its job is deleted right after it.
    match cancel(job) {
        Some(cancel) if cancel != deleted() || asked.is_none() => Some(cancel),
        _ => asked,
    }
}

fn ending_for(job: &AnalysisJob, stage: &Stage, value: &str, is_handed_over: bool) -> Ending {
    let annotation = finish_annotation(&stage.name);
    let refuse = |why: &str| Ending::failure(Failure::WorkerFailed, format!("{annotation} {why}"));
    let by_whom = finish::by_whom(job, STOPPED);
    match value {
        STOPPED if is_handed_over => Ending::failure(Failure::Stopped, format!("the stage was stopped {by_whom}")),
        STOPPED => Ending::failure(Failure::Stopped, format!("the job was stopped {by_whom} before this stage began")),
        FAILED => refuse("was set to failed"),
        SUCCEEDED | SKIP_REST if stage.worker.is_none() => {
            refuse("can only be set to failed, stopped or released, since this is no worker stage")
        }
        SUCCEEDED | SKIP_REST if !is_handed_over => {
            refuse("claimed success before a VM was handed over; wait for the condition VmReady")
        }
        SUCCEEDED => success(stage, Outcome::Succeeded),
        SKIP_REST => success(stage, Outcome::SkipRest),
        _ => refuse(&format!("is {:?}; use succeeded, failed or skip-rest", &value[..value.floor_char_boundary(64)])),
    }
}

impl Reconciler {
    /// Whether the job, as it is by now, no longer wants a step that is under way. After the hand-over a stop still does.
    pub(super) fn is_called_off(&self, row: &StageRow) -> bool {
        let Some(cached) = self.ctx.objects.jobs.cached(row.job_uid) else { return true };
        let ending = |job| if row.hand_over().is_some() { cancel(job) } else { requested(job, row) };
        let object = cached.object();
        object.as_ref().and_then(|object| object.0.as_ref().ok()).and_then(ending).is_some()
    }

    /// Runs a transfer, which may take minutes. If the job calls it off, it is dropped where it is, and this gives `None`.
    pub(super) async fn unless_called_off<T>(&self, row: &StageRow, transfer: impl Future<Output = T>) -> Option<T> {
        let called_off = async {
            while !self.is_called_off(row) {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        };
        tokio::select! { done = Box::pin(transfer) => Some(done), () = called_off => None }
    }
}
