//! Ended: the job goes on to its next stage, or is closed. No I/O.
//!
//! What becomes of a held VM is in `holds.rs`, and of a stopped one in `sources.rs`.

use super::step::Plan;
use super::{interruption, sources};
use crate::api::job::AnalysisJob;
use crate::store::phases::{Ending, Outcome, StageRow};

#[derive(Debug)]
pub enum Step<'a> {
    /// Queue the stage at this position.
    Enqueue(usize),
    /// Close the job after this stage, and say whether that has succeeded.
    Close(&'a StageRow, bool),
}

/// Also plans for a job that has no stage yet.
pub fn plan<'a>(job: &AnalysisJob, rows: &'a [StageRow]) -> Plan<Step<'a>> {
    match rows.last().and_then(|row| Some((row, row.ended()?))) {
        None if can_begin(job) => Plan::Take(Step::Enqueue(0)),
        Some((row, ended)) if ended.closed_at.is_none() => {
            let ending = Ending { stopped: ended.stopped.clone(), ..Ending::of(ended.outcome) };
            Plan::Take(next_stage(job, rows, &ending).map_or(Step::Close(row, !row.has_failed()), Step::Enqueue))
        }
        _ => Plan::Wait(None),
    }
}

pub fn can_begin(job: &AnalysisJob) -> bool {
    !job.spec.stages.is_empty() && !job.is_finished()
}

/// Returns the position of the stage that follows if the last of the rows ends in this way.
/// Once a stage has failed, only those run that read the disks of VMs which have been stopped for them.
pub fn next_stage(job: &AnalysisJob, rows: &[StageRow], ending: &Ending) -> Option<usize> {
    let (last, earlier) = rows.split_last().filter(|_| !job.is_finished() && ending.outcome != Outcome::SkipRest)?;
    let mut later = job.spec.stages.iter().enumerate().skip(last.position + 1);
    if ending.outcome == Outcome::Succeeded && !earlier.iter().any(StageRow::has_failed) {
        return later.next().map(|(position, _)| position);
    }
    let was_stopped = |row: &StageRow| row.ended().is_some_and(|ended| ended.stopped.is_some());
    let is_stopped = |name: &str| {
        (last.name == name && ending.stopped.is_some())
            || earlier.iter().any(|row| row.name == name && was_stopped(row))
    };
    let (position, _) = later.find(|(_, stage)| sources::are_stopped(stage, is_stopped))?;
    interruption::cancel(job).is_none().then_some(position)
}
