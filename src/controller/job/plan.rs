//! Which planner decides a job's next step. No I/O.

use super::step::{Current, Plan};
use super::{collecting, ended, holds, interruption, preparing, provisioning, running, sources, waiting};
use crate::api::job::AnalysisJob;
use crate::model::reasons::Failure;
use crate::store::phases::{Collecting, Ending, Preparing, Running, StagePhase, StageRow};

#[derive(Debug)]
pub enum Step<'a> {
    Waiting(&'a StageRow, waiting::Replay),
    Preparing(Current<'a>, &'a Preparing, preparing::Step),
    Running(Current<'a>, &'a Running, running::Step),
    Collecting(Current<'a>, &'a Collecting, collecting::Step),
    Ended(ended::Step<'a>),
    Hold(&'a StageRow, holds::Step),
    /// End the lease of a stopped VM.
    ReleaseIdleVm(&'a StageRow),
}

/// The VMs that earlier stages still have are seen to first, since the current stage may wait for long.
pub fn plan<'a>(job: &'a AnalysisJob, rows: &'a [StageRow]) -> Plan<Step<'a>> {
    if let Some(step) = rows.iter().find_map(|row| Some(Step::Hold(row, holds::plan(job, rows, row)?))) {
        return Plan::Take(step);
    }
    // In any other phase a cancel closes the job at once, but in this one it may wait long for the file store.
    let is_collecting = rows.last().is_some_and(|row| matches!(row.phase, StagePhase::Collecting(_)));
    let is_cut_short = is_collecting && interruption::cancel(job).is_some();
    if let Some(row) = rows.iter().find(|row| sources::is_spent(job, rows, row, is_cut_short)) {
        return Plan::Take(Step::ReleaseIdleVm(row));
    }
    match plan_stage(job, rows) {
        Plan::Wait(pause) => Plan::Wait(pause.into_iter().chain(holds::time_left(rows)).min()),
        plan => plan,
    }
}

fn plan_stage<'a>(job: &'a AnalysisJob, rows: &'a [StageRow]) -> Plan<Step<'a>> {
    let Some(stage @ Current { row, .. }) = Current::of(job, rows) else {
        return match rows.last() {
            Some(row) if row.ended().is_none() => {
                Plan::End(Ending::failure(Failure::InvalidSpec, "the job's stages have changed"))
            }
            _ => ended::plan(job, rows).map(Step::Ended),
        };
    };
    let replay = |replay| Step::Waiting(row, replay);
    match &row.phase {
        StagePhase::Ended(_) => ended::plan(job, rows).map(Step::Ended),
        // This stage has its verdict already, and its planner knows what a cancel leaves to do.
        StagePhase::Collecting(phase) => {
            collecting::plan(stage, phase).map(|step| Step::Collecting(stage, phase, step))
        }
        // A replay takes no VM, so there is nothing to interrupt.
        StagePhase::Waiting(phase) if let Some(plan) = waiting::plan_replay(phase) => plan.map(replay),
        _ if let Some(ending) = interruption::find(stage) => Plan::End(ending),
        StagePhase::Waiting(phase) => waiting::plan(stage, phase).map(replay),
        StagePhase::Provisioning(phase) => provisioning::plan(stage, phase),
        StagePhase::Preparing(phase) => preparing::plan(stage, phase).map(|step| Step::Preparing(stage, phase, step)),
        StagePhase::Running(phase) => running::plan(stage, phase).map(|step| Step::Running(stage, phase, step)),
    }
}

#[cfg(test)]
mod tests;
