//! What people and workers ask of a job through its `finish` annotations.
//!
//! Whoever writes one may have seen a stage that has ended since. So a request to stop belongs to the job, whichever
//! stage it names, and only a claim of success belongs to its stage.

use super::success;
use crate::api::job::{AnalysisJob, Stage, finish_annotation};
use crate::model::reasons::Failure;
use crate::store::stages::{Ending, Outcome, StageRow, State};

pub fn deleted() -> Ending {
    Ending::failure(Failure::LeaseReleased, "the job was deleted")
}

fn request(job: &AnalysisJob, stage: &Stage) -> Option<String> {
    job.annotation(&finish_annotation(&stage.name)).map(|value| value.trim().to_lowercase())
}

/// The end of a job whose VMs are wanted gone at once.
pub fn cancel(job: &AnalysisJob) -> Option<Ending> {
    let is_released = job.spec.stages.iter().any(|stage| request(job, stage).as_deref() == Some("released"));
    let released = is_released.then(|| Ending::failure(Failure::LeaseReleased, "the lease was released by hand"));
    released.or(job.metadata.deletion_timestamp.as_ref().map(|_| deleted()))
}

/// How the stage at `position` is asked to end, if it is.
pub fn ending(job: &AnalysisJob, position: usize, row: &StageRow) -> Option<Ending> {
    let (stage, earlier) = job.spec.stages.get(..=position)?.split_last()?;
    let is_stop = |value: &String| ["stopped", "failed"].contains(&&**value);
    let late = earlier.iter().find_map(|stage| Some((stage, request(job, stage).filter(is_stop)?)));
    let finish =
        request(job, stage).map(|value| (stage, value)).or(late).map(|(stage, value)| finish(stage, row, &value));
    // A worker's own word counts even if its job is deleted right after it.
    match cancel(job) {
        Some(cancel) if cancel != deleted() || finish.is_none() => Some(cancel),
        _ => finish,
    }
}

fn finish(stage: &Stage, row: &StageRow, value: &str) -> Ending {
    let annotation = finish_annotation(&stage.name);
    let refuse = |why: &str| Ending::failure(Failure::WorkerFailed, format!("{annotation} {why}"));
    let outcome = match value {
        "succeeded" => Outcome::Succeeded,
        "skip-rest" => Outcome::SkipRest,
        "stopped" if row.state == State::Running => {
            return Ending::failure(Failure::Stopped, "the stage was stopped by hand");
        }
        "stopped" => return Ending::failure(Failure::Stopped, "the job was stopped by hand before this stage began"),
        "failed" => return refuse("was set to failed"),
        _ => {
            let value = &value[..value.floor_char_boundary(64)];
            return refuse(&format!("is {value:?}; use succeeded, failed or skip-rest"));
        }
    };
    match row.state {
        _ if stage.worker.is_none() => {
            refuse("can only be set to failed, stopped or released, since this is no worker stage")
        }
        State::Running => success(stage, outcome),
        _ => refuse("claimed success before a VM was handed over; wait for the condition VmReady"),
    }
}
