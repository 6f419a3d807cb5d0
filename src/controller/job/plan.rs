//! What a job needs next, given its rows. No I/O.

pub mod fitness;
pub mod holds;
pub mod outputs;
pub mod replies;
pub mod requests;

use crate::api::job::{AnalysisJob, HEARTBEAT, Output, Stage};
use crate::model::identity::storable;
use crate::model::pace::{Poll, between, left};
use crate::model::reasons::{Failure, Reason, Wait};
use crate::store::slots::VmState;
use crate::store::stages::{Ending, HandOver, Outcome, StageRow, State};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const SLOW_POLL: Poll = Poll { fraction: 8, millis: 250..=10_000 };

/// A step concerns the last row, unless it names the position of another.
#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    /// Queue the first stage that has no row.
    Enqueue,
    Requeue,
    Replay(i64),
    MakeDisc(&'a Stage),
    HandOver(&'a Stage),
    /// From now on the worker has to heartbeat.
    StartWindow,
    Heartbeat(String),
    /// Or, if a script has it already, join that.
    SendCommand(&'a Stage),
    /// Ask for the command's result, and if there is none yet, end the stage `otherwise`.
    Collect {
        stage: &'a Stage,
        otherwise: Option<Ending>,
    },
    /// The guest may be asked for this long.
    Gather(outputs::Wanted, Duration),
    WaitForStore,
    /// End the leases now, for this reason, and then store what has been seen.
    ReleaseVms(Ending),
    /// Let a VM that is to be kept run again, then end the stage.
    Resume(Ending),
    /// Unplug and pause the VM, then end the stage with a hold of so many seconds.
    Hold(Ending, i32),
    ResizeHold {
        position: usize,
        seconds: i32,
        message: Option<String>,
    },
    /// Resume a held VM for its console.
    Wake(usize),
    EndHold(usize),
    EndIfStillThere(Ending),
    End(Ending),
    Close,
    /// Report, then plan again.
    Report,
    /// Report, then sleep until woken or for this long.
    Wait(Option<Duration>),
}

/// How a command ended, as its stage's row holds it.
#[derive(Serialize, Deserialize, Default)]
pub struct CommandResult {
    pub exit_code: Option<i64>,
    pub signal: Option<i64>,
    pub output: Option<Output>,
    /// The SHA-256 of all of stdout and of stderr, if a script saw them to their end.
    #[serde(default)]
    pub hashes: [Option<String>; 2],
    #[serde(default)]
    pub still_open: [bool; 2],
}

pub fn success(stage: &Stage, outcome: Outcome) -> Ending {
    let keep = stage.keep && outcome == Outcome::Succeeded;
    Ending { keep, ..Ending::of(outcome) }
}

pub fn has_more(job: &AnalysisJob, rows: &[StageRow]) -> bool {
    rows.len() < job.spec.stages.len() && !job.is_finished()
}

pub fn plan<'a>(job: &'a AnalysisJob, rows: &[StageRow]) -> Step<'a> {
    holds::next(job, rows).unwrap_or_else(|| match current_stage(job, rows) {
        Step::Wait(delay) => Step::Wait(delay.into_iter().chain(holds::time_left(rows)).min()),
        step => step,
    })
}

pub fn takes_frames(job: &AnalysisJob, rows: &[StageRow]) -> bool {
    let current = rows.iter().zip(&job.spec.stages).next_back();
    current
        .is_some_and(|(row, stage)| stage.screenshots.is_some() && row.state == State::Running && row.verdict.is_none())
}

/// Whether a running stage that ends in this way has more to do first.
pub fn winds_up(job: &AnalysisJob, stage: &Stage, row: &StageRow, ending: &Ending, has_store: bool) -> bool {
    !job.is_finished() && (outputs::are_due(stage, row, has_store) || hold_wish(job, stage, row, ending).is_some())
}

fn hold_wish(job: &AnalysisJob, stage: &Stage, row: &StageRow, ending: &Ending) -> Option<Result<i32, String>> {
    let is_wanted_gone = matches!(ending.reason, Some(Failure::LeaseReleased | Failure::VmLost));
    holds::wish(job, stage, ending)
        .filter(|_| row.lease.is_some() && !is_wanted_gone && requests::cancel(job).is_none())
}

fn winding_up<'a>(job: &AnalysisJob, stage: &Stage, row: &StageRow, verdict: &Ending, position: usize) -> Step<'a> {
    let cancel = requests::cancel(job);
    if let Some(wanted) = outputs::next(stage, row, verdict) {
        return match cancel.filter(|_| row.lease.is_some()) {
            Some(cancel) => Step::ReleaseVms(cancel),
            None if row.files_fault.is_some() && !matches!(wanted, outputs::Wanted::Lost(_)) => Step::WaitForStore,
            // Reading can take long, and meanwhile the status must not say that the VM is still being made.
            None if shown_hand_over(job, position).is_none() && !job.is_finished() => Step::Report,
            None => Step::Gather(wanted, outputs::time_left(stage, row)),
        };
    }
    let ending = match cancel.filter(|_| verdict.outcome == Outcome::Succeeded) {
        Some(cancel) => Ending { result: verdict.result.clone(), ..cancel },
        None => outputs::ending(stage, row, verdict),
    };
    match hold_wish(job, stage, row, &ending) {
        Some(Ok(seconds)) => Step::Hold(ending, seconds),
        refusal => {
            let ending = Ending { hold_message: refusal.and_then(Result::err), ..ending };
            let must_resume = ending.keep && row.lease.is_some() && row.may_be_paused.is_some();
            if must_resume { Step::Resume(ending) } else { Step::End(ending) }
        }
    }
}

fn current_stage<'a>(job: &'a AnalysisJob, rows: &[StageRow]) -> Step<'a> {
    let stages = &job.spec.stages;
    let more = has_more(job, rows);
    let Some((row, earlier)) = rows.split_last() else { return if more { Step::Enqueue } else { Step::Wait(None) } };
    if row.state == State::Ended {
        return match row.closed_at {
            Some(_) => Step::Wait(None),
            None if more && row.outcome == Some(Outcome::Succeeded) => Step::Enqueue,
            None => Step::Close,
        };
    }
    let Some(stage) = stages.get(earlier.len()) else {
        return Step::End(Ending::failure(Failure::InvalidSpec, "the job's stages have changed"));
    };
    match &row.twin {
        Some(twin) if !twin.alike => {
            let message = format!(
                "job \"{}\" ran this analysisId and attempt with another sample or stage; raise attempt",
                twin.job
            );
            return Step::End(Ending::failure(Failure::InvalidSpec, message));
        }
        Some(twin) if twin.ended => return Step::Replay(twin.id),
        _ => {}
    }
    if let Some(verdict) = &row.verdict {
        return winding_up(job, stage, row, verdict, earlier.len());
    }
    if let Some(ending) = interruption(job, row, earlier) {
        return Step::End(ending);
    }
    if row.state == State::Running {
        running(job, stage, row, earlier.len())
    } else {
        waiting(job, stage, row, earlier)
    }
}

fn shown_hand_over(job: &AnalysisJob, position: usize) -> Option<HandOver> {
    let shown = job.status.as_ref()?.stages.get(position)?;
    Some(HandOver {
        at: shown.start_time.as_ref()?.0,
        vmid: shown.vmid,
        node: shown.node.as_deref().map(storable),
        addresses: shown.addresses.iter().map(|address| (storable(&address.ip), storable(&address.mac))).collect(),
    })
}

/// What ends a stage from outside, whatever its kind and state.
fn interruption(job: &AnalysisJob, row: &StageRow, earlier: &[StageRow]) -> Option<Ending> {
    let unrecorded = earlier.len() + usize::from(row.state == State::Running)..job.spec.stages.len();
    if job.is_finished() || unrecorded.into_iter().any(|position| shown_hand_over(job, position).is_some()) {
        let lost = Ending::failure(
            Failure::VmLost,
            "the database has no record of all that this job did; it may have been restored from a backup",
        );
        let forgotten = row.twin.is_none() && row.handed_over_at.is_none();
        return Some(Ending { forgotten_hand_over: shown_hand_over(job, earlier.len()).filter(|_| forgotten), ..lost });
    }
    if let Some(ending) = requests::ending(job, earlier.len(), row) {
        return Some(ending);
    }
    let leased = earlier.iter().filter(|row| row.kept).chain((row.state != State::Waiting).then_some(row));
    let lost = leased.into_iter().find(|row| row.lease.is_none())?;
    let (reason, message) = lost.lease_end.clone().unwrap_or_default();
    let reason = Failure::named(&reason).unwrap_or(Failure::VmLost);
    let message = message.unwrap_or("the database has no record of why".into());
    Some(Ending::failure(reason, format!("stage \"{}\" lost its lease: {message}", lost.name)))
}

fn waiting<'a>(job: &AnalysisJob, stage: &'a Stage, row: &StageRow, earlier: &[StageRow]) -> Step<'a> {
    let wanted_type = row.target.as_ref().map(|pool| &pool.guest_type);
    let is_in_the_way =
        |row: &&StageRow| row.kept && row.lease.as_ref().is_some_and(|lease| Some(&lease.guest_type) == wanted_type);
    if let Some(kept) = earlier.iter().find(is_in_the_way) {
        let message =
            format!("stage \"{}\" keeps a VM of the guest type that this stage asks for; remove keep", kept.name);
        return Step::End(Ending::failure(Failure::InvalidSpec, message));
    }
    if let Some(refusal) = &row.refusal {
        return Step::End(Ending::failure(Failure::InvalidSpec, refusal));
    }
    let vm_state = row.lease.as_ref().map(|lease| lease.vm_state);
    // While work on its VM goes on, a stage is not in the queue.
    let is_queued = vm_state.is_none() || row.is_held_up();
    let limit = job.spec.queue_timeout_seconds.filter(|_| is_queued);
    let patience = limit.map(|seconds| left(row.queue_clock(), seconds, row.now));
    if patience == Some(Duration::ZERO) {
        let message =
            format!("pool \"{}\" had no VM for this stage within {} seconds", row.pool, limit.unwrap_or_default());
        return Step::End(Ending::failure(Failure::QueueTimeout, message));
    }
    if row.priority != job.spec.priority || (row.state == State::Waiting && row.hold != row.due_hold) {
        return Step::Requeue;
    }
    if vm_state == Some(VmState::Ready) {
        // The reply to that write shows every cancel that was accepted while the status still had an earlier stage.
        if !earlier.is_empty() && job.status.as_ref().and_then(|status| status.stage.as_ref()) != Some(&stage.name) {
            return Step::Report;
        }
        return if stage.inputs.is_empty() || row.disc.is_some() {
            Step::HandOver(stage)
        } else {
            Step::MakeDisc(stage)
        };
    }
    // Nothing announces the end of another job's lease, an upload to another replica, the store's return, or a later stage's pool.
    let poll = match row.hold {
        Some(Wait::AnalysisBusy) => Some(Duration::from_secs(1)),
        _ if row.closed_pool.is_some() => Some(SLOW_POLL.pause(between(row.queued_at, row.now))),
        Some(Wait::InputMissing | Wait::FilesUnavailable | Wait::FilesNotConfigured) => {
            Some(SLOW_POLL.pause(between(row.queued_at, row.now)))
        }
        _ => None,
    };
    Step::Wait(patience.into_iter().chain(poll).min())
}

fn running<'a>(job: &AnalysisJob, stage: &'a Stage, row: &StageRow, position: usize) -> Step<'a> {
    let left = |seconds| left(row.handed_over_at.unwrap_or(row.now), seconds, row.now);
    let (timeout, timed) = (stage.timeout(), stage.timed.as_ref().map(|timed| timed.seconds));
    let timed_out = timeout.filter(|seconds| left(*seconds).is_zero());
    let timed_out = timed_out.map(|seconds| {
        Ending::failure(Failure::StageTimeout, format!("the stage did not end within {seconds} seconds"))
    });
    if timed.is_some_and(|seconds| left(seconds).is_zero() && timeout.is_none_or(|limit| seconds <= limit)) {
        return Step::EndIfStillThere(success(stage, Outcome::Succeeded));
    }
    if row.command_pid.is_some() {
        return Step::Collect { stage, otherwise: timed_out };
    }
    if row.command_sent && row.command_ticket.is_none() {
        return Step::End(Ending::failure(
            Failure::ResultLost,
            format!(
                "the command may have been sent, but its pid was lost; it is not sent again; {}",
                replies::USE_A_SHELL
            ),
        ));
    }
    if let Some(ending) = timed_out {
        return Step::End(ending);
    }
    // The status is the second record of the hand-over, and the only way for a worker to learn of it.
    let once_reported = |step| if shown_hand_over(job, position).is_some() { step } else { Step::Report };
    if stage.exec.is_some() {
        return once_reported(Step::SendCommand(stage));
    }
    if row.lease.as_ref().is_some_and(|lease| lease.stale_seconds != row.stale_seconds) {
        return once_reported(Step::StartWindow);
    }
    match job.annotation(HEARTBEAT).map(storable) {
        Some(value) if stage.worker.is_some() && row.heartbeat.as_ref() != Some(&value) => Step::Heartbeat(value),
        _ => Step::Wait(timeout.into_iter().chain(timed).min().map(left)),
    }
}

#[cfg(test)]
mod tests;
