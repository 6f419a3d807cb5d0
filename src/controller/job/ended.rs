//! Ended: the job goes on to its next stage, or is closed. What becomes of a held VM is in `holds.rs`. No I/O.

use super::step::{Plan, has_more};
use crate::api::job::AnalysisJob;
use crate::store::phases::{Outcome, StageRow};

#[derive(Debug)]
pub enum Step<'a> {
    /// Queue the first stage that has no row.
    Enqueue,
    /// Close the job after this stage, and say whether it has succeeded.
    Close(&'a StageRow, bool),
}

/// Also plans for a job that has no stage yet.
pub fn plan<'a>(job: &AnalysisJob, rows: &'a [StageRow]) -> Plan<Step<'a>> {
    match rows.last().and_then(|row| Some((row, row.ended()?))) {
        None if has_more(job, rows) => Plan::Take(Step::Enqueue),
        Some((row, ended)) if ended.closed_at.is_none() => match ended.outcome {
            Outcome::Succeeded if has_more(job, rows) => Plan::Take(Step::Enqueue),
            outcome => Plan::Take(Step::Close(row, outcome != Outcome::Failed)),
        },
        _ => Plan::Wait(None),
    }
}
