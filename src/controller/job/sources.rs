//! The stopped VMs of a job, whose disks later stages read. No I/O.
//!
//! ```text
//! source   collects ─▶ frozen and stopped ─────────────────────────▶ its lease ends ─▶ destroyed once the reader is
//! reader                    waits ─▶ gets the disks ─▶ runs ─▶ ends ─┴▶ destroyed
//! ```
//!
//! `collecting/stop.rs` stops a source, and `preparing/disks.rs` gives its disks to a reader. The VM loop keeps the order
//! of the two destroys, by the source's marker.

use super::interruption;
use super::step::Current;
use crate::api::job::{AnalysisJob, Stage};
use crate::model::disks;
use crate::model::reasons::{Failure, Reason};
use crate::store::phases::{Ended, Ending, LeaseState, StagePhase, StageRow};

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
    let is_reader =
        |position: usize| job.spec.stages.get(position).is_some_and(|stage| disks::reads(stage, &source.name));
    let first_to_come = match rows.last().map(|row| (row.position, &row.phase)) {
        // A cancelled stage may wait long for the file store, and no stage follows it.
        Some((_, StagePhase::Collecting(_))) if interruption::cancel(job).is_some() => usize::MAX,
        Some((position, StagePhase::Ended(ended))) if ended.closed_at.is_none() => position + 1,
        Some((_, StagePhase::Ended(_))) | None => usize::MAX,
        Some((position, _)) => position,
    };
    rows.iter().any(|row| is_reader(row.position) && row.lease().is_some())
        || (first_to_come..job.spec.stages.len()).any(is_reader)
}

/// Whether a stage has a stopped VM that nothing needs any more.
pub fn is_spent(job: &AnalysisJob, rows: &[StageRow], row: &StageRow) -> bool {
    row.ended().is_some_and(|ended| ended.stopped_vm().is_some() && ended.hold().is_none())
        && !is_needed(job, rows, row)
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
