//! What a job needs next, given its rows. No I/O.

pub mod fitness;
pub mod holds;
pub mod outputs;
pub mod replies;

use crate::api::job::{AnalysisJob, HEARTBEAT, Output, Stage, finish_annotation};
use crate::model::identity::storable;
use crate::model::pace::{Poll, between, left};
use crate::model::reasons::{Failure, Reason, Wait};
use crate::store::slots::VmState;
use crate::store::stages::{Ending, HandOver, Outcome, StageRow, State};
use jiff::Timestamp;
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
    Gather(&'a Stage, outputs::Wanted),
    WaitForStore,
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
}

pub fn success(stage: &Stage, outcome: Outcome) -> Ending {
    let keep = stage.keep && outcome == Outcome::Succeeded;
    Ending { keep, ..Ending::of(outcome) }
}

fn released() -> Ending {
    Ending::failure(Failure::LeaseReleased, "the lease was released by hand")
}

pub fn deleted() -> Ending {
    Ending::failure(Failure::LeaseReleased, "the job was deleted")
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

/// Whether a running stage that ends in this way has more to do with its VM first.
pub fn winds_up(job: &AnalysisJob, stage: &Stage, row: &StageRow, ending: &Ending, has_store: bool) -> bool {
    let is_wanted_gone = matches!(ending.reason, Some(Failure::LeaseReleased | Failure::VmLost));
    let has_work = outputs::are_due(stage, row, ending, has_store) || holds::wish(job, stage, ending).is_some();
    row.lease.is_some() && !is_wanted_gone && has_work
}

fn winding_up<'a>(job: &AnalysisJob, stage: &'a Stage, row: &StageRow, verdict: &Ending) -> Step<'a> {
    // Or the job would go on to its next stage.
    if is_cancelled(job, stage) && verdict.outcome == Outcome::Succeeded {
        return Step::End(Ending { result: verdict.result.clone(), ..released() });
    }
    let ending = outputs::ending(stage, row, verdict);
    if row.lease.is_none() || is_cancelled(job, stage) {
        return Step::End(ending);
    }
    match (outputs::next(stage, row, verdict), holds::wish(job, stage, &ending)) {
        (Some(_), _) if row.files_fault.is_some() => Step::WaitForStore,
        (Some(wanted), _) => Step::Gather(stage, wanted),
        (None, Some(Ok(seconds))) => Step::Hold(ending, seconds),
        (None, refusal) => Step::End(Ending { hold_message: refusal.and_then(Result::err), ..ending }),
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
        return winding_up(job, stage, row, verdict);
    }
    if let Some(ending) = interruption(job, stage, row, earlier) {
        return Step::End(ending);
    }
    if row.state == State::Running {
        running(job, stage, row, earlier.len())
    } else {
        waiting(job, stage, row, earlier)
    }
}

/// Whether someone wants the stage's VM gone at once.
pub fn is_cancelled(job: &AnalysisJob, stage: &Stage) -> bool {
    let finish = job.annotation(&finish_annotation(&stage.name));
    job.metadata.deletion_timestamp.is_some()
        || finish.is_some_and(|value| value.trim().eq_ignore_ascii_case("released"))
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
fn interruption(job: &AnalysisJob, stage: &Stage, row: &StageRow, earlier: &[StageRow]) -> Option<Ending> {
    let unrecorded = earlier.len() + usize::from(row.state == State::Running)..job.spec.stages.len();
    if job.is_finished() || unrecorded.into_iter().any(|position| shown_hand_over(job, position).is_some()) {
        let lost = Ending::failure(
            Failure::VmLost,
            "the database has no record of all that this job did; it may have been restored from a backup",
        );
        let forgotten = row.twin.is_none() && row.handed_over_at.is_none();
        return Some(Ending { forgotten_hand_over: shown_hand_over(job, earlier.len()).filter(|_| forgotten), ..lost });
    }
    if let Some(value) = job.annotation(&finish_annotation(&stage.name)) {
        let ending = finish(stage, row, value);
        // With no lease left, its outputs will never be read.
        return Some(if row.lease.is_none() { outputs::ending(stage, row, &ending) } else { ending });
    }
    if job.metadata.deletion_timestamp.is_some() {
        return Some(deleted());
    }
    let leased = earlier.iter().filter(|row| row.kept).chain((row.state != State::Waiting).then_some(row));
    let lost = leased.into_iter().find(|row| row.lease.is_none())?;
    let (reason, message) = lost.lease_end.clone().unwrap_or_default();
    let reason = Failure::named(&reason).unwrap_or(Failure::VmLost);
    let message = message.unwrap_or("the database has no record of why".into());
    Some(Ending::failure(reason, format!("stage \"{}\" lost its lease: {message}", lost.name)))
}

fn finish(stage: &Stage, row: &StageRow, value: &str) -> Ending {
    let annotation = finish_annotation(&stage.name);
    let refuse = |why: &str| Ending::failure(Failure::WorkerFailed, format!("{annotation} {why}"));
    let outcome = match &*value.trim().to_lowercase() {
        "succeeded" => Outcome::Succeeded,
        "skip-rest" => Outcome::SkipRest,
        "released" => return released(),
        "failed" => return refuse("was set to failed"),
        _ => {
            return refuse(&format!(
                "is {:?}; use succeeded, failed or skip-rest",
                &value[..value.floor_char_boundary(64)]
            ));
        }
    };
    match row.state {
        _ if stage.worker.is_none() => refuse("can only be set to failed or released, since this is no worker stage"),
        State::Running => success(stage, outcome),
        _ => refuse("claimed success before a VM was handed over; wait for the condition VmReady"),
    }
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
            "the command may have been sent, but its pid was lost; it is not sent again",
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

/// How long until a finished job is to be deleted.
pub fn time_to_live(job: &AnalysisJob, now: Timestamp) -> Option<Duration> {
    let finished_at =
        job.status.as_ref()?.completion_time.as_ref().filter(|_| job.metadata.deletion_timestamp.is_none())?;
    Some(left(finished_at.0, job.spec.ttl_seconds_after_finished?, now))
}

#[cfg(test)]
mod tests;
