//! The stopped VMs of a job, whose disks later stages read. No I/O.
//!
//! ```text
//! source   collects ─▶ frozen and stopped ─────────────────────────▶ its lease ends ─▶ destroyed once the reader is
//! reader                    waits ─▶ gets the disks ─▶ runs ─▶ ends ─┴▶ destroyed
//! ```
//!
//! `collecting/stop.rs` stops a source, and `preparing/disks.rs` gives its disks to a reader. The VM loop keeps the order
//! of the two destroys, by the source's marker.

use super::step::Current;
use crate::api::job::{AnalysisJob, Stage};
use crate::model::disks;
use crate::model::reasons::{Failure, Reason};
use crate::store::phases::{Ended, Ending, LeaseState, StageRow};

/// Returns the row of each stage in a reader's `disks`, in order, if it has ended.
pub fn of<'a>(reader: &Stage, rows: &'a [StageRow]) -> Vec<Option<(&'a StageRow, &'a Ended)>> {
    let row_of = |name: &str| rows.iter().find(|row| row.name == name).and_then(|row| Some((row, row.ended()?)));
    reader.disks.iter().map(|disks| row_of(&disks.from)).collect()
}

/// Whether a stage has `disks`, and each of its sources has been stopped for it.
pub fn are_stopped(reader: &Stage, is_stopped: impl Fn(&str) -> bool) -> bool {
    !reader.disks.is_empty() && reader.disks.iter().all(|disks| is_stopped(&disks.from))
}

/// Whether a stopped VM's disks are attached to a leased VM, or may yet be.
pub fn is_needed(job: &AnalysisJob, rows: &[StageRow], source: &StageRow) -> bool {
    let first_to_come = match rows.last().map(|row| (row.position, row.ended())) {
        Some((position, None)) => position,
        Some((position, Some(ended))) if ended.closed_at.is_none() => position + 1,
        _ => usize::MAX,
    };
    is_attached(job, rows, source)
        || (first_to_come..job.spec.stages.len()).any(|position| reads(job, position, source))
}

fn is_attached(job: &AnalysisJob, rows: &[StageRow], source: &StageRow) -> bool {
    rows.iter().any(|row| reads(job, row.position, source) && row.lease().is_some())
}

fn reads(job: &AnalysisJob, position: usize, source: &StageRow) -> bool {
    job.spec.stages.get(position).is_some_and(|stage| disks::reads(stage, &source.name))
}

/// Whether a stage has a stopped VM that nothing needs any more. In a job that is cut short, no further reader begins.
pub fn is_spent(job: &AnalysisJob, rows: &[StageRow], row: &StageRow, is_cut_short: bool) -> bool {
    let is_wanted = if is_cut_short { is_attached } else { is_needed };
    row.ended().is_some_and(|ended| ended.stopped_vm().is_some() && ended.hold().is_none())
        && !is_wanted(job, rows, row)
}

/// How a reader must end if one of its sources has lost its VM.
pub fn lost(stage: Current) -> Option<Ending> {
    of(stage.spec, stage.rows).into_iter().flatten().find_map(|(row, ended)| {
        let (reason, why) = match &ended.lease {
            LeaseState::Live(_) if ended.stopped.is_some() => return None,
            // The job that ran the source may go on to run the reader, which this job then replays.
            _ if ended.is_original_open => return None,
            _ if ended.replayed => (None, "it is the record of an earlier job; raise attempt"),
            LeaseState::Ended { reason, message } => {
                (reason.as_deref().and_then(Failure::named), message.as_deref().unwrap_or("its lease has ended"))
            }
            LeaseState::Live(_) => (None, "its VM was not stopped"),
        };
        Some(Ending::failure(
            reason.unwrap_or(Failure::VmLost),
            format!("the disks of stage \"{}\" are gone: {why}", row.name),
        ))
    })
}
