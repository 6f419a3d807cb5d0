//! A job's status, from its rows. No I/O, and nothing that ticks.

use super::step::CommandResult;
use super::{collecting, queue_entry};
use crate::api::conditions::{Conditions, time};
use crate::api::containment::Console;
use crate::api::job::{Address, AnalysisJob, AnalysisJobStatus, Phase, Provisioning, Stage, StageStatus};
use crate::controller::limits::Limit;
use crate::model::reasons::{Failure, Notice, Reason, Wait};
use crate::model::timing::between;
use crate::model::{gitops, object_size};
use crate::store::phases::{Collecting, Outcome, QueueEntry, StagePhase, StageRow, Waiting};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::ObjectMeta;
use std::time::Duration;

/// How long a stage that has just been queued may go without a status, since it is likely to be granted at once.
const GRACE: Duration = Duration::from_secs(1);

/// The job's status, or `None` if there is nothing to say yet. `limit` is what the scheduler has found the current stage's
/// pool to lack, and `failing` is why the job's own next step keeps failing.
pub fn status(
    job: &AnalysisJob,
    rows: &[StageRow],
    limit: Option<Limit>,
    failing: Option<String>,
) -> Option<AnalysisJobStatus> {
    let previous = job.status.clone().unwrap_or_default();
    let observed_generation = job.metadata.generation.unwrap_or_default();
    let ttl_message = gitops::ttl_objection(job);
    // A verdict is final, even if its rows have been pruned or restored. So only a closed job gets one.
    let between_stages = |row: &StageRow| row.ended().is_some_and(|ended| ended.closed_at.is_none());
    let Some(row) = rows.last().filter(|row| !job.is_finished() && !between_stages(row)) else {
        let mut status = AnalysisJobStatus { observed_generation, ttl_message, ..previous };
        show_holds(&mut status, rows);
        return Some(object_size::fit(status));
    };
    let is_next =
        matches!(&row.phase, StagePhase::Waiting(waiting) if obstruction(&waiting.entry, waiting.deferral).is_none());
    if limit.is_none() && is_next && between(row.queued_at, row.now) < GRACE {
        return None;
    }
    let shown = previous.reason.as_deref().and_then(Wait::named);
    let shown = shown.filter(|wait| {
        matches!(
            wait,
            Wait::PoolExhausted | Wait::NodesFull | Wait::StorageFull | Wait::SlotsClaimed | Wait::VlansExhausted
        )
    });
    let shortage = limit.map(Limit::wait).or(shown).unwrap_or(Wait::PoolBusy);
    let (reached, closed_at) = (row.position, row.ended().and_then(|ended| ended.closed_at));
    // A stage with `disks` may have run after the one that failed.
    let row = rows.iter().find(|row| closed_at.is_some() && row.has_failed()).unwrap_or(row);
    let (phase, reason, message) = match (progress(row, shortage), failing) {
        ((phase @ (Phase::Provisioning | Phase::Running), None, _), Some(why)) => {
            (phase, Some(Wait::Retrying.name().into()), Some(format!("{}: {why}", in_words(row, Wait::Retrying))))
        }
        (progress, _) => progress,
    };
    let stages = job.spec.stages.iter().enumerate().map(|(position, stage)| {
        let known = previous.stages.get(position).filter(|shown| shown.start_time.is_some());
        match row_at(rows, position).filter(|row| row.hand_over().is_some() || known.is_none()) {
            Some(row) => stage_status(stage, row, shortage),
            // What the status has shown of a hand-over stays, should the database forget it.
            None => known.cloned().unwrap_or(StageStatus {
                name: stage.name.clone(),
                phase: (closed_at.is_some() || position < reached).then_some(Phase::Skipped),
                ..StageStatus::default()
            }),
        }
    });
    let lease = row.lease().filter(|_| phase == Phase::Running);
    let mut status = AnalysisJobStatus {
        observed_generation,
        phase: Some(phase),
        reason,
        message,
        analysis_id: Some(row.analysis_id.to_string()),
        start_time: rows.first().map(|first| time(first.queued_at)),
        completion_time: closed_at.map(time),
        stage: Some(row.name.clone()),
        vmid: lease.map(|lease| lease.vmid),
        node: lease.map(|lease| lease.node.clone()),
        ttl_message,
        stages: stages.collect(),
        conditions: previous.conditions.clone(),
    };
    show_holds(&mut status, rows);
    Some(object_size::fit(with_conditions(status, row.now)))
}

fn row_at(rows: &[StageRow], position: usize) -> Option<&StageRow> {
    rows.iter().find(|row| row.position == position)
}

/// Brings holds, stopped VMs and consoles up to date. They are all that can change once a job has finished.
fn show_holds(status: &mut AnalysisJobStatus, rows: &[StageRow]) {
    for (position, shown) in status.stages.iter_mut().enumerate() {
        let row = row_at(rows, position);
        let ended = row.and_then(StageRow::ended);
        shown.held_until = ended.and_then(|ended| Some(time(ended.hold()?.1)));
        shown.stopped = ended.is_some_and(|ended| ended.stopped_vm().is_some());
        if let Some(row) = row {
            let in_seconds = |console: &Console| Console { time: time(console.time.0), ..console.clone() };
            shown.consoles = row.hand_over().iter().flat_map(|vm| &vm.consoles).map(in_seconds).collect();
            shown.hold_message = ended.and_then(|ended| ended.hold_message.clone());
        }
    }
}

/// A change of status that is worth an Event.
pub struct Notable {
    pub is_grave: bool,
    pub reason: String,
    pub note: String,
}

/// The Events for what a new status has, and the job's present one does not.
pub fn notable(job: &AnalysisJob, status: &AnalysisJobStatus) -> Vec<Notable> {
    let (mut news, unseen) = (Vec::new(), StageStatus::default());
    let mut add = |is_grave, reason: &str, note| news.push(Notable { is_grave, reason: reason.into(), note });
    if status.phase == Some(Phase::Failed) && !job.is_finished() {
        add(true, status.reason.as_deref().unwrap_or_default(), status.message.clone().unwrap_or_default());
    }
    if status.phase == Some(Phase::Succeeded) && !job.is_finished() {
        add(false, Notice::Succeeded.name(), "the job has succeeded".into());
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

/// The status of a job that cannot be parsed. Its times are fixed, so that writing it again changes nothing.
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
    let waits = |phase, wait: Wait| (phase, Some(wait.name().into()), Some(in_words(row, wait)));
    match (&row.phase, row.queue_entry()) {
        (StagePhase::Waiting(Waiting { entry, deferral, .. }), _) => {
            waits(Phase::Queued, obstruction(entry, *deferral).unwrap_or(shortage))
        }
        (_, Some(entry)) if queue_entry::is_pool_stuck(entry) => {
            waits(Phase::Queued, obstruction(entry, None).unwrap_or(shortage))
        }
        (_, Some(entry)) => {
            (Phase::Provisioning, None, entry.last_failure.as_ref().map(|why| format!("trying another VM: {why}")))
        }
        (StagePhase::Collecting(Collecting { file_store_fault: Some(fault), .. }), _) => waits(Phase::Running, *fault),
        (StagePhase::Collecting(Collecting { delay: Some(_), .. }), _) => waits(Phase::Running, Wait::OutputsDelayed),
        (StagePhase::Ended(ended), _) if ended.outcome == Outcome::Failed => {
            (Phase::Failed, ended.reason.map(|reason| reason.name().into()), ended.message.clone())
        }
        (StagePhase::Ended(_), _) => (Phase::Succeeded, None, None),
        _ => (Phase::Running, None, None),
    }
}

/// What would keep a stage waiting even if its pool had a VM to spare.
fn obstruction(entry: &QueueEntry, deferral: Option<Wait>) -> Option<Wait> {
    let Some(pool) = entry.target.as_ref().filter(|pool| !pool.deleting) else { return Some(Wait::PoolNotFound) };
    let not_ready = pool.not_ready.or(pool.trouble).map(|_| Wait::PoolNotReady);
    deferral.or(not_ready).or(pool.paused.then_some(Wait::PoolPaused))
}

fn in_words(row: &StageRow, wait: Wait) -> String {
    let (closed_pool, detail) = match &row.phase {
        StagePhase::Waiting(waiting) => (waiting.closed_pool.as_ref(), waiting.missing_input.as_deref()),
        StagePhase::Collecting(collecting) => (None, collecting.delay.as_deref()),
        _ => (None, None),
    };
    let (target, detail) = (row.queue_entry().and_then(|entry| entry.target.as_ref()), detail.unwrap_or_default());
    let closed_pool = closed_pool.filter(|(_, why)| *why == wait && target.is_some());
    let (pool, namespace) = (closed_pool.map_or(&row.pool, |(pool, _)| pool), &row.namespace);
    match wait {
        Wait::PoolNotFound => format!("there is no pool \"{pool}\", or it is being deleted; see kubectl get vmpools"),
        Wait::AnalysisBusy => "another job of this analysis is at this stage, or holds a VM of this guest type".into(),
        Wait::NamespaceNotAllowed => {
            format!("the namespaceSelector of pool \"{pool}\" leaves out namespace \"{namespace}\"")
        }
        Wait::PoolNotReady => {
            let fault = target.and_then(|pool| pool.not_ready.or(pool.trouble)).map_or("", Reason::name);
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
        Wait::SlotsClaimed => {
            format!(
                "the free slots of pool \"{pool}\" are kept for the jobs that have begun, so that their disks can be read"
            )
        }
        Wait::DisksUnreachable => {
            "no node that takes VMs just now can serve both this stage and those with which it shares disks".into()
        }
        Wait::VlansExhausted => format!("no tag is free in the private network of pool \"{pool}\""),
        Wait::GatewayUnavailable => match &row.gateway_pool {
            Some(gateways) => format!("pool \"{gateways}\" has no gateway for this stage just now"),
            None => "an earlier job waits for a gateway, and goes first".into(),
        },
        Wait::InputMissing => format!("the file {detail} has not been uploaded to namespace \"{namespace}\""),
        Wait::FilesNotConfigured => "the job has inputs or outputs, and the controller has no file store".into(),
        Wait::FilesUnavailable => "the file store is down or full".into(),
        Wait::OutputsDelayed => format!("the stage has ended, but its outputs cannot be read yet: {detail}"),
        Wait::Retrying => "its next step keeps failing, and is tried again".into(),
        Wait::InvalidSpec => row.queue_entry().and_then(|entry| entry.refusal.clone()).unwrap_or_default(),
    }
}

fn stage_status(stage: &Stage, row: &StageRow, shortage: Wait) -> StageStatus {
    let (phase, reason, _) = progress(row, shortage);
    let mut shown = StageStatus {
        name: row.name.clone(),
        phase: Some(phase),
        reason,
        queue_time: Some(time(row.queued_at)),
        ..StageStatus::default()
    };
    if let Some(vm) = row.hand_over() {
        (shown.vmid, shown.node, shown.stale_lease_seconds) = (vm.vmid, vm.node.clone(), vm.stale_seconds);
        shown.addresses = vm.addresses.iter().cloned().map(|(ip, mac)| Address { ip, mac }).collect();
        (shown.template, shown.vlan, shown.gateway_vmid) = (vm.template.clone(), vm.vlan, vm.gateway_vmid);
        shown.start_time = Some(time(vm.at));
        shown.provisioning = vm.provisioning.map(|times| {
            let [clone_time, power_on_time, boot_time, ready_time] = times.map(MicroTime);
            Provisioning { clone_time, power_on_time, boot_time, ready_time }
        });
    }
    if let Some(watch) = row.watch() {
        (shown.observed, shown.after_message) = (watch.observed.clone(), watch.after_fault.clone());
    }
    match &row.phase {
        StagePhase::Collecting(collecting) => StageStatus { files: collecting.outputs.files.clone(), ..shown },
        StagePhase::Ended(ended) => {
            let result = ended.result.as_deref().and_then(|json| serde_json::from_str(json).ok());
            let CommandResult { exit_code, signal, output, .. } = result.unwrap_or_default();
            let missing_files =
                ended.hand_over.as_ref().map(|_| collecting::missing(stage, &ended.outputs)).unwrap_or_default();
            let (completion_time, files, replayed) =
                (Some(time(ended.ended_at)), ended.outputs.files.clone(), ended.replayed);
            StageStatus { completion_time, exit_code, signal, output, files, missing_files, replayed, ..shown }
        }
        _ => shown,
    }
}
