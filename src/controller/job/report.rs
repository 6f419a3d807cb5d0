//! A job's status, from its rows. No I/O, and nothing that ticks.

use crate::api::conditions::{Conditions, time};
use crate::api::job::{Address, AnalysisJob, AnalysisJobStatus, Output, Phase, Provisioning, StageStatus};
use crate::store::stages::{Outcome, StageRow, State};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

/// How a command ended, as its stage's row holds it.
#[derive(Serialize, Deserialize, Default)]
pub struct CommandResult {
    pub exit_code: Option<i64>,
    pub signal: Option<i64>,
    pub output: Option<Output>,
}

pub fn status(job: &AnalysisJob, rows: &[StageRow]) -> AnalysisJobStatus {
    let previous = job.status.clone().unwrap_or_default();
    let observed_generation = job.metadata.generation.unwrap_or_default();
    // A verdict is final, even if its rows have been pruned or restored. So only a closed job gets one.
    let between_stages = |row: &StageRow| row.state == State::Ended && row.closed_at.is_none();
    let Some(row) = rows.last().filter(|row| !job.is_finished() && !between_stages(row)) else {
        return AnalysisJobStatus { observed_generation, ..previous };
    };
    let (phase, cause) = progress(row);
    let finished = row.closed_at.is_some();
    let stages = job.spec.stages.iter().enumerate().map(|(position, stage)| {
        let known = previous.stages.get(position).filter(|shown| shown.start_time.is_some());
        match rows.get(position).filter(|row| row.handed_over_at.is_some() || known.is_none()) {
            Some(row) => stage_status(row),
            // What the status has shown of a hand-over stays, should the database forget it.
            None => known.cloned().unwrap_or(StageStatus {
                name: stage.name.clone(),
                phase: finished.then_some(Phase::Skipped),
                ..StageStatus::default()
            }),
        }
    });
    let lease = row.lease.as_ref().filter(|_| row.state == State::Running);
    let (reason, message) = cause;
    let status = AnalysisJobStatus {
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
        stages: stages.collect(),
        conditions: previous.conditions.clone(),
    };
    with_conditions(status, row.now)
}

/// Its times are fixed, so that writing it again changes nothing.
pub fn unreadable(meta: &ObjectMeta, message: &str) -> AnalysisJobStatus {
    let status = AnalysisJobStatus {
        observed_generation: meta.generation.unwrap_or_default(),
        phase: Some(Phase::Failed),
        reason: Some("InvalidSpec".into()),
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
fn progress(row: &StageRow) -> (Phase, (Option<String>, Option<String>)) {
    let problem = row.lease.as_ref().filter(|lease| lease.problem.is_some());
    match (row.state, problem) {
        (State::Waiting, _) => {
            let (reason, message) = why_waiting(row);
            (Phase::Queued, (Some(reason.into()), Some(message)))
        }
        (State::Granted, _) if row.is_held_up() => {
            let (reason, message) = why_waiting(row);
            (Phase::Queued, (Some(reason.into()), Some(message)))
        }
        (State::Granted, Some(lease)) => (Phase::Queued, (lease.problem.clone(), lease.problem_message.clone())),
        (State::Granted, None) => {
            (Phase::Provisioning, (None, row.message.as_ref().map(|why| format!("trying another VM: {why}"))))
        }
        (State::Running, _) => (Phase::Running, (None, None)),
        (State::Ended, _) if row.outcome == Some(Outcome::Failed) => {
            (Phase::Failed, (row.reason.clone(), row.message.clone()))
        }
        (State::Ended, _) => (Phase::Succeeded, (None, None)),
    }
}

fn why_waiting(row: &StageRow) -> (&'static str, String) {
    let name = &row.pool;
    let Some(pool) = row.target.as_ref().filter(|pool| !pool.deleting) else {
        return (
            "PoolNotFound",
            format!("there is no pool \"{name}\", or it is being deleted; see kubectl get vmpools"),
        );
    };
    match (row.hold.as_deref(), pool.not_ready.as_ref().or(pool.trouble.as_ref())) {
        (Some("AnalysisBusy"), _) => {
            ("AnalysisBusy", "another job of this analysis is at this stage, or holds a VM of this guest type".into())
        }
        (Some(_), _) => (
            "NamespaceNotAllowed",
            format!("the namespaceSelector of pool \"{name}\" leaves out namespace \"{}\"", row.namespace),
        ),
        (None, Some(reason)) => {
            ("PoolNotReady", format!("pool \"{name}\" is not ready ({reason}); see kubectl describe vmpool {name}"))
        }
        (None, None) if pool.paused => ("PoolPaused", format!("pool \"{name}\" is paused")),
        (None, None) => ("PoolExhausted", format!("pool \"{name}\" has no free slot")),
    }
}

fn stage_status(row: &StageRow) -> StageStatus {
    let (phase, (reason, _)) = progress(row);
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
        replayed: row.replayed,
    }
}
