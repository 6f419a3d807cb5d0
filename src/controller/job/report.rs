//! A job's status, from its rows. No I/O, and nothing that ticks.

use super::plan::{CommandResult, outputs};
use crate::api::conditions::{Conditions, time};
use crate::api::containment::Console;
use crate::api::job::{Address, AnalysisJob, AnalysisJobStatus, Phase, Provisioning, Stage, StageStatus};
use crate::controller::limits::Limit;
use crate::model::pace::between;
use crate::model::reasons::{Failure, Notice, Reason, Wait};
use crate::model::{gitops, room};
use crate::store::stages::{Outcome, StageRow, State};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::ObjectMeta;
use std::time::Duration;

/// How long a stage that has just been queued may go without a status, since it is likely to be granted at once.
const GRACE: Duration = Duration::from_secs(1);

/// `limit` is what the scheduler has found to hold up the last row's pool, and `setback` is why the job's own next step
/// keeps failing. `None` if there is nothing to say yet.
pub fn status(
    job: &AnalysisJob,
    rows: &[StageRow],
    limit: Option<Limit>,
    setback: Option<String>,
) -> Option<AnalysisJobStatus> {
    let previous = job.status.clone().unwrap_or_default();
    let observed_generation = job.metadata.generation.unwrap_or_default();
    let ttl_message = gitops::ttl_objection(job);
    // A verdict is final, even if its rows have been pruned or restored. So only a closed job gets one.
    let between_stages = |row: &StageRow| row.state == State::Ended && row.closed_at.is_none();
    let Some(row) = rows.last().filter(|row| !job.is_finished() && !between_stages(row)) else {
        let mut status = AnalysisJobStatus { observed_generation, ttl_message, ..previous };
        show_holds(&mut status, rows);
        return Some(room::fit(status));
    };
    let is_fresh = row.state == State::Waiting && between(row.queued_at, row.now) < GRACE;
    if limit.is_none() && is_fresh && obstruction(row).is_none() {
        return None;
    }
    let shown = previous.reason.as_deref().and_then(Wait::named);
    let shown = shown.filter(|wait| matches!(wait, Wait::PoolExhausted | Wait::NodesFull | Wait::StorageFull));
    let shortage = limit.map(Limit::wait).or(shown).unwrap_or(Wait::PoolBusy);
    let (phase, reason, message) = match (progress(row, shortage), setback) {
        ((phase @ (Phase::Provisioning | Phase::Running), None, _), Some(why)) => {
            (phase, Some(Wait::Retrying.name().into()), Some(format!("{}: {why}", in_words(row, Wait::Retrying))))
        }
        (progress, _) => progress,
    };
    let finished = row.closed_at.is_some();
    let stages = job.spec.stages.iter().enumerate().map(|(position, stage)| {
        let known = previous.stages.get(position).filter(|shown| shown.start_time.is_some());
        match rows.get(position).filter(|row| row.handed_over_at.is_some() || known.is_none()) {
            Some(row) => stage_status(stage, row, shortage),
            // What the status has shown of a hand-over stays, should the database forget it.
            None => known.cloned().unwrap_or(StageStatus {
                name: stage.name.clone(),
                phase: finished.then_some(Phase::Skipped),
                ..StageStatus::default()
            }),
        }
    });
    let lease = row.lease.as_ref().filter(|_| row.state == State::Running);
    let mut status = AnalysisJobStatus {
        observed_generation,
        phase: Some(phase),
        reason,
        message,
        analysis_id: Some(row.analysis_id.to_string()),
        start_time: rows.first().map(|first| time(first.queued_at)),
        completion_time: row.closed_at.map(time),
        stage: Some(row.name.clone()),
        vmid: lease.map(|lease| lease.vmid),
        node: lease.map(|lease| lease.node.clone()),
        ttl_message,
        stages: stages.collect(),
        conditions: previous.conditions.clone(),
    };
    show_holds(&mut status, rows);
    Some(room::fit(with_conditions(status, row.now)))
}

/// All that can change once a job has finished.
fn show_holds(status: &mut AnalysisJobStatus, rows: &[StageRow]) {
    for (position, shown) in status.stages.iter_mut().enumerate() {
        let row = rows.get(position);
        shown.held_until = row.and_then(StageRow::hold_end).map(time);
        if let Some(row) = row {
            let in_seconds = |console: &Console| Console { time: time(console.time.0), ..console.clone() };
            shown.consoles = row.consoles.iter().flatten().map(in_seconds).collect();
            shown.hold_message.clone_from(&row.hold_message);
        }
    }
}

/// What is worth an Event.
pub struct Notable {
    pub is_grave: bool,
    pub reason: String,
    pub note: String,
}

/// What is in a new status and not in the job's own.
pub fn notable(job: &AnalysisJob, status: &AnalysisJobStatus) -> Vec<Notable> {
    let (mut news, unseen) = (Vec::new(), StageStatus::default());
    let mut add = |is_grave, reason: &str, note| news.push(Notable { is_grave, reason: reason.into(), note });
    if status.phase == Some(Phase::Failed) && !job.is_finished() {
        add(true, status.reason.as_deref().unwrap_or_default(), status.message.clone().unwrap_or_default());
    }
    if let Some(why) =
        status.ttl_message.clone().filter(|_| job.status.as_ref().is_none_or(|was| was.ttl_message.is_none()))
    {
        add(true, Notice::TtlIgnored.name(), why);
    }
    for (position, now) in status.stages.iter().enumerate() {
        let was = job.status.as_ref().and_then(|status| status.stages.get(position)).unwrap_or(&unseen);
        let vm = || format!("VM {} of stage \"{}\"", now.vmid.unwrap_or_default(), now.name);
        match (&now.held_until, &now.hold_message) {
            (Some(until), _) if now.held_until != was.held_until => {
                add(false, Notice::VmHeld.name(), format!("{} is held until {}", vm(), until.0))
            }
            (None, Some(why)) if was.hold_message.is_none() && was.held_until.is_none() => {
                add(true, Notice::HoldRefused.name(), format!("{} is not held: {why}", vm()))
            }
            _ => {}
        }
        for Console { user, .. } in now.consoles.iter().filter(|console| !was.consoles.contains(console)) {
            add(false, Notice::ConsoleOpened.name(), format!("{user} opened the console of {}", vm()));
        }
    }
    news
}

/// Its times are fixed, so that writing it again changes nothing.
pub fn unreadable(meta: &ObjectMeta, message: &str) -> AnalysisJobStatus {
    let status = AnalysisJobStatus {
        observed_generation: meta.generation.unwrap_or_default(),
        phase: Some(Phase::Failed),
        reason: Some(Failure::InvalidSpec.name().into()),
        message: Some(message.into()),
        completion_time: meta.creation_timestamp.clone(),
        ..AnalysisJobStatus::default()
    };
    with_conditions(status, meta.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default())
}

fn with_conditions(status: AnalysisJobStatus, now: Timestamp) -> AnalysisJobStatus {
    let phase = status.phase.unwrap_or(Phase::Queued);
    let finished = matches!(phase, Phase::Succeeded | Phase::Failed);
    let reason = status.reason.clone().unwrap_or(format!("{phase:?}"));
    let mut conditions = Conditions::after(&status.conditions, now);
    for (kind, holds) in [
        ("VmReady", phase == Phase::Running),
        ("Finished", finished),
        ("Complete", phase == Phase::Succeeded),
        ("Reconciling", !finished),
        ("Stalled", phase == Phase::Failed),
    ] {
        conditions.set(kind, holds, &reason, status.message.as_deref().filter(|_| holds).unwrap_or_default());
    }
    AnalysisJobStatus { conditions: conditions.list, ..status }
}

/// A stage's phase, with the reason and the message.
fn progress(row: &StageRow, shortage: Wait) -> (Phase, Option<String>, Option<String>) {
    let queued = || {
        let wait = obstruction(row).unwrap_or(shortage);
        (Phase::Queued, Some(wait.name().into()), Some(in_words(row, wait)))
    };
    match row.state {
        State::Waiting => queued(),
        State::Granted if row.is_held_up() => queued(),
        State::Granted => {
            (Phase::Provisioning, None, row.message.as_ref().map(|why| format!("trying another VM: {why}")))
        }
        State::Running => {
            let wait = row.files_fault.or(row.verdict.as_ref().and(row.message.as_ref()).map(|_| Wait::OutputsDelayed));
            (Phase::Running, wait.map(|wait| wait.name().into()), wait.map(|wait| in_words(row, wait)))
        }
        State::Ended if row.outcome == Some(Outcome::Failed) => {
            (Phase::Failed, row.reason.map(|reason| reason.name().into()), row.message.clone())
        }
        State::Ended => (Phase::Succeeded, None, None),
    }
}

/// What would keep a stage waiting even if its pool had a VM to spare.
fn obstruction(row: &StageRow) -> Option<Wait> {
    let Some(pool) = row.target.as_ref().filter(|pool| !pool.deleting) else { return Some(Wait::PoolNotFound) };
    let not_ready = pool.not_ready.or(pool.trouble).map(|_| Wait::PoolNotReady);
    row.hold.or(not_ready).or(pool.paused.then_some(Wait::PoolPaused))
}

fn in_words(row: &StageRow, wait: Wait) -> String {
    let closed = row.closed_pool.as_ref().filter(|(_, why)| *why == wait && row.target.is_some());
    let (pool, namespace) = (closed.map_or(&row.pool, |(pool, _)| pool), &row.namespace);
    match wait {
        Wait::PoolNotFound => format!("there is no pool \"{pool}\", or it is being deleted; see kubectl get vmpools"),
        Wait::AnalysisBusy => "another job of this analysis is at this stage, or holds a VM of this guest type".into(),
        Wait::NamespaceNotAllowed => {
            format!("the namespaceSelector of pool \"{pool}\" leaves out namespace \"{namespace}\"")
        }
        Wait::PoolNotReady => {
            let fault = row.target.as_ref().and_then(|pool| pool.not_ready.or(pool.trouble)).map_or("", Reason::name);
            format!("pool \"{pool}\" is not ready ({fault}); see kubectl describe vmpool {pool}")
        }
        Wait::PoolPaused => format!("pool \"{pool}\" is paused"),
        Wait::PoolExhausted => format!("pool \"{pool}\" has no free slot"),
        Wait::PoolBusy => format!("pool \"{pool}\" has a free slot, but cannot begin another clone just now"),
        Wait::NodesFull => "no node that is up has enough free memory for another VM".into(),
        Wait::StorageFull => {
            format!("the storage of pool \"{pool}\" has less free than its spec.reserve.storagePercent")
        }
        Wait::QuotaReached => {
            format!("namespace \"{namespace}\" has as many VMs as spec.sharing of pool \"{pool}\" allows it")
        }
        Wait::InputMissing => format!(
            "the file {} has not been uploaded to namespace \"{namespace}\"",
            row.missing_file.as_deref().unwrap_or_default()
        ),
        Wait::FilesNotConfigured => "the job has inputs or outputs, and the controller has no file store".into(),
        Wait::FilesUnavailable => "the file store is down or full".into(),
        Wait::OutputsDelayed => {
            format!(
                "the stage has ended, but its outputs cannot be read yet: {}",
                row.message.as_deref().unwrap_or_default()
            )
        }
        Wait::Retrying => "its next step keeps failing, and is tried again".into(),
        Wait::InvalidSpec => row.refusal.clone().unwrap_or_default(),
    }
}

fn stage_status(stage: &Stage, row: &StageRow, shortage: Wait) -> StageStatus {
    let (phase, reason, _) = progress(row, shortage);
    let result: CommandResult =
        row.result.as_deref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
    let node = row.lease.as_ref().map(|lease| &lease.node).or(row.node.as_ref());
    StageStatus {
        name: row.name.clone(),
        phase: Some(phase),
        reason,
        vmid: row.handed_over_at.and(row.vmid),
        node: row.handed_over_at.and(node.cloned()),
        addresses: row.addresses.iter().flatten().cloned().map(|(ip, mac)| Address { ip, mac }).collect(),
        stale_lease_seconds: row.stale_seconds,
        queue_time: Some(time(row.queued_at)),
        provisioning: row.provisioning.map(|times| {
            let [clone_time, power_on_time, boot_time, ready_time] = times.map(MicroTime);
            Provisioning { clone_time, power_on_time, boot_time, ready_time }
        }),
        start_time: row.handed_over_at.map(time),
        completion_time: row.ended_at.map(time),
        exit_code: result.exit_code,
        signal: result.signal,
        output: result.output,
        files: row.stored_files(),
        missing_files: if row.state == State::Ended && row.handed_over_at.is_some() {
            outputs::missing(stage, row)
        } else {
            Vec::new()
        },
        replayed: row.replayed,
        ..StageStatus::default()
    }
}
