//! Why a job waits or failed, and what to do about it.

use super::{hold_request, observed};
use crate::api::containment::HoldWhen;
use crate::api::job::{self, AnalysisJob, Phase, Stage, StageStatus, finish_annotation};
use crate::api::pool::VmPool;
use crate::model::fair_share::{Shares, rank};
use crate::model::finish;
use crate::model::reasons::{Failure, Reason, Wait};
use crate::model::run::Run;
use crate::model::timing::span;
use kube::ResourceExt;
use serde::Serialize;
use std::cmp::Ordering;
use std::collections::BTreeSet;

#[derive(Serialize, Default)]
pub struct Explanation {
    pub namespace: String,
    pub job: String,
    pub phase: Option<Phase>,
    pub stage: Option<String>,
    pub reason: Option<String>,
    pub message: Option<String>,
    /// What is wrong with the stage's pool.
    #[serde(rename = "poolMessage")]
    pub pool_message: Option<String>,
    pub queue: Option<Place>,
    /// How the job's namespace stands, if the pool has fair share. `queue` then counts only that namespace's jobs.
    pub share: Option<String>,
    pub output: Option<job::Output>,
    /// The outputs that are not whole.
    pub gaps: Vec<String>,
    /// Remarks on what was observed, and on the job's holds, consoles and time to live.
    pub remarks: Vec<String>,
    pub advice: String,
    /// Why the explanation may be out of date.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stale: Option<String>,
}

impl Explanation {
    /// Explains a job that has been deleted, from what history keeps of it.
    pub fn of_deleted(run: &Run) -> Self {
        let remark = match &run.erased {
            Some(erased) => format!("its sample was {erased}, with all that its runs had stored"),
            None => "the job has been deleted, and this is its lasting result".into(),
        };
        let Run { namespace, job, phase, reason, message, .. } = run.clone();
        let gaps = super::outputs::gaps(run);
        Self { namespace, job, phase, reason, message, gaps, remarks: vec![remark], ..Self::default() }
    }

    pub fn marked_stale(self, why: Option<String>) -> Self {
        let mend = "Nothing moves until that is mended. For a full check: sandpool doctor";
        Self { advice: if why.is_some() { mend.into() } else { self.advice }, stale: why, ..self }
    }
}

/// A job's place in its queue. Kubernetes records creation times in whole seconds, so the jobs of one second share
/// the places from `first` to `last`.
#[derive(Serialize)]
pub struct Place {
    pub first: usize,
    pub last: usize,
    pub length: usize,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { first, last, length } = self;
        if first == last {
            write!(f, "place {first} of {length}")
        } else {
            write!(f, "place {first} to {last} of {length}")
        }
    }
}

/// Explains a job's state. `pools` and `jobs` are all that exist, or `None` if the user may not see them.
pub fn explain(job: &AnalysisJob, pools: Option<&[VmPool]>, jobs: Option<&[&AnalysisJob]>) -> Explanation {
    let (status, stage) = (job.status.clone().unwrap_or_default(), current_stage(job));
    let pool = pool_of(job, pools);
    let share = pool.filter(|_| is_queued(job)).and_then(|pool| share(job, pool));
    let run = Run::of(job);
    let seen = observed::stages_of_note(&run).into_iter().filter(|shown| !shown.observed.is_empty());
    let seen = seen.map(|shown| format!("seen in stage {}: {}", shown.name, observed::in_one_line(&shown.observed)));
    let of_vms = status.stages.iter().flat_map(|shown| remarks(job, shown));
    let remarks = seen.chain(of_vms).chain(awaited_holds(job)).chain(status.ttl_message).collect();
    let shown = status.stages.into_iter().find(|shown| Some(&shown.name) == status.stage.as_ref());
    Explanation {
        namespace: job.namespace().unwrap_or_default(),
        job: job.name_any(),
        advice: advice(job, stage),
        gaps: super::outputs::gaps(&run),
        remarks,
        output: shown.and_then(|shown| shown.output),
        phase: status.phase,
        stage: status.stage,
        reason: status.reason,
        message: status.message,
        pool_message: pool.filter(|_| wait(job) == Some(Wait::PoolNotReady)).and_then(readiness),
        queue: jobs.filter(|_| is_queued(job)).map(|jobs| place(job, jobs, share.is_some())),
        share,
        stale: None,
    }
}

fn share(job: &AnalysisJob, pool: &VmPool) -> Option<String> {
    let (shares, namespace) = (Shares::of(pool.spec.sharing.as_ref()?), job.namespace()?);
    let (entitlement, uses) = (shares.entitlement(&namespace), &pool.status.as_ref()?.namespaces);
    let leased = uses.iter().find(|used| used.name == namespace).map_or(0, |used| used.leased);
    let ahead = uses.iter().filter(|other| {
        let theirs = shares.entitlement(&other.name);
        let is_competing = other.name != namespace && other.queued > 0 && !theirs.is_at_max(other.leased);
        is_competing && other.leased * entitlement.weight < leased * theirs.weight
    });
    let ahead = ahead.map(|other| other.name.clone()).reduce(|names, name| format!("{names}, {name}"));
    let limit = entitlement.max.map(|max| format!(" of at most {max}")).unwrap_or_default();
    let order = match ahead {
        _ if entitlement.is_at_max(leased) => "at its max, it gets no more".into(),
        Some(names) => format!("with fewer per weight, these go first: {names}"),
        None => "no waiting namespace has fewer per weight".into(),
    };
    let vms = if entitlement.max.unwrap_or(leased) == 1 { "VM" } else { "VMs" };
    Some(format!("namespace {namespace} has {leased}{limit} {vms}, at weight {}; {order}", entitlement.weight))
}

fn remarks(job: &AnalysisJob, shown: &StageStatus) -> Vec<String> {
    let vm = format!("VM {} of stage {}", shown.vmid.unwrap_or_default(), shown.name);
    let command = format!("sandpool -n {} console {}", job.namespace().unwrap_or_default(), job.name_any());
    let held = match (&shown.held_until, shown.stopped) {
        (Some(until), false) => Some(format!("{vm} is held until {}; to see it: {command}", until.0)),
        (Some(until), true) => Some(format!("{vm} is stopped, and held until {}", until.0)),
        (None, true) => Some(format!("{vm} is stopped, and stays for the stage that reads its disks")),
        (None, false) => None,
    };
    let message = shown.hold_message.iter().map(|message| format!("the hold of {vm}: {message}"));
    let users = BTreeSet::from_iter(shown.consoles.iter().map(|console| &console.user));
    let consoles = users.into_iter().filter_map(|user| {
        let times =
            Vec::from_iter(shown.consoles.iter().filter(|console| console.user == *user).map(|console| console.time.0));
        let often = if times.len() > 1 { format!(" {} times, last", times.len()) } else { String::new() };
        Some(format!("{user} opened the console of {vm}{often} at {}", times.iter().max()?))
    });
    held.into_iter().chain(message).chain(consoles).collect()
}

fn awaited_holds(job: &AnalysisJob) -> impl Iterator<Item = String> {
    job.spec.stages.iter().filter_map(|stage| {
        let (length, when) = hold_request::awaited(job, stage)?;
        let case = if when == HoldWhen::Always { "once the stage has ended" } else { "if the stage fails" };
        Some(format!(
            "the VM of stage {} is to be held for {} {case}, unless the job is cancelled",
            stage.name,
            span(length)
        ))
    })
}

pub fn wait(job: &AnalysisJob) -> Option<Wait> {
    Wait::named(job.status.as_ref().filter(|_| !job.is_finished())?.reason.as_ref()?)
}

fn pool_of<'a>(job: &AnalysisJob, pools: Option<&'a [VmPool]>) -> Option<&'a VmPool> {
    let stage = current_stage(job)?;
    pools?.iter().find(|pool| pool.name_any() == stage.pool)
}

/// Returns whether the job queues only with the jobs of its own namespace, as it does in a pool with fair share.
pub fn has_own_queue(job: &AnalysisJob, pools: Option<&[VmPool]>) -> bool {
    pool_of(job, pools).is_some_and(|pool| pool.spec.sharing.is_some())
}

/// Returns whether the job has a place in its pool's queue, as opposed to waiting for something else.
pub fn is_queued(job: &AnalysisJob) -> bool {
    use Wait::*;
    matches!(
        wait(job),
        Some(
            PoolExhausted
                | PoolBusy
                | PoolNotReady
                | PoolPaused
                | NodesFull
                | StorageFull
                | QuotaReached
                | SlotsClaimed
                | VlansExhausted
                | GatewayUnavailable
        )
    )
}

fn current_stage(job: &AnalysisJob) -> Option<&Stage> {
    let name = job.status.as_ref()?.stage.as_ref()?;
    job.spec.stages.iter().find(|stage| stage.name == *name)
}

fn readiness(pool: &VmPool) -> Option<String> {
    Some(pool.status.as_ref()?.conditions.iter().find(|c| c.type_ == "Ready")?.message.clone())
}

fn place(job: &AnalysisJob, jobs: &[&AnalysisJob], by_namespace: bool) -> Place {
    let queue = |job: &AnalysisJob| {
        (current_stage(job).map(|stage| stage.pool.clone()), job.namespace().filter(|_| by_namespace))
    };
    let rank = |job: &AnalysisJob| rank(job.spec.priority, job.creation_timestamp());
    let others = jobs.iter().filter(|other| other.uid() != job.uid() && is_queued(other) && queue(other) == queue(job));
    let order: Vec<Ordering> = others.map(|other| rank(other).cmp(&rank(job))).collect();
    let count = |wanted: fn(Ordering) -> bool| 1 + order.iter().filter(|order| wanted(**order)).count();
    Place { first: count(Ordering::is_lt), last: count(Ordering::is_le), length: order.len() + 1 }
}

fn advice(job: &AnalysisJob, stage: Option<&Stage>) -> String {
    let status = job.status.clone().unwrap_or_default();
    let (name, namespace) = (job.name_any(), job.namespace().unwrap_or_default());
    let (pool, stage_name) = stage.map(|stage| (&*stage.pool, &*stage.name)).unwrap_or_default();
    let rerun = match job.spec.analysis_id {
        Some(_) => format!("To run it again, create a new job with attempt: {}.", i64::from(job.spec.attempt) + 1),
        None => "To run it again, create a new job.".into(),
    };
    let shown = status.stages.iter().find(|shown| shown.name == stage_name);
    let never_ran = shown.is_some_and(|shown| shown.exit_code.is_none() && shown.signal.is_none());
    match (status.phase, wait(job), status.reason.as_deref().and_then(Failure::named)) {
        (None, ..) => "The controller has not seen the job. If that lasts, run: sandpool doctor".into(),
        (_, Some(wait @ Wait::GatewayUnavailable), _) => {
            advice_while_waiting(wait, stage.and_then(|stage| stage.pools().last()).map_or(pool, |gateways| gateways))
        }
        (_, Some(wait), _) => advice_while_waiting(wait, pool),
        (_, _, Some(failure @ Failure::InvalidSpec)) => advice_after_failure(failure, pool),
        (_, _, Some(Failure::CommandFailed)) if never_ran => {
            format!("Mend what the message names: the program, the template, or the pool's spec.guest. {rerun}")
        }
        (_, _, Some(Failure::CommandFailed)) if shown.is_some_and(|shown| shown.exit_code == Some(127)) => {
            format!(
                "Exit code 127 usually means that the guest lacks a program: add it to the template, or correct the command. {rerun}"
            )
        }
        (_, _, Some(failure)) => format!("{} {rerun}", advice_after_failure(failure, pool)),
        (Some(Phase::Running), ..) if finish::is_asked(job, stage_name, finish::STOPPED) => {
            "Wait: the stage has been stopped, and its outputs are being read.".into()
        }
        (Some(Phase::Running), ..) if stage.is_some_and(|stage| stage.worker.is_some()) => format!(
            "Its worker ends the stage. To do that by hand: kubectl -n {namespace} annotate aj {name} {}=succeeded",
            finish_annotation(stage_name)
        ),
        (Some(Phase::Running), ..) => {
            format!("Wait, or end the stage now and keep its evidence: sandpool -n {namespace} stop {name}")
        }
        (Some(Phase::Succeeded), ..) if super::report::find(&Run::of(job)).is_ok() => {
            format!("Read its report: sandpool -n {namespace} report {name}")
        }
        (Some(Phase::Succeeded), ..) if status.stages.iter().any(|shown| shown.phase == Some(Phase::Skipped)) => {
            "Nothing. A stage ended the job early on purpose, as by skipRestOnExitCodes, so the later ones did not run."
                .into()
        }
        (Some(Phase::Provisioning), ..) => format!("Wait, or end the job: sandpool -n {namespace} stop {name}"),
        _ => "Nothing.".into(),
    }
}

fn advice_while_waiting(wait: Wait, pool: &str) -> String {
    let advice = match wait {
        Wait::PoolExhausted => {
            "Wait, raise the job's spec.priority, or widen the pool. To see who holds its VMs: sandpool status POOL"
        }
        Wait::PoolBusy => {
            "Wait, or raise the job's spec.priority. If it is often so, raise the pool's warm or maxConcurrentOperations."
        }
        Wait::PoolNotFound => {
            "Apply the pool, once a deleted one of its name has gone, and the job goes on; or correct the pool's name in a new job."
        }
        Wait::PoolNotReady => "Mend the pool, and the job goes on. For a full check: sandpool doctor",
        Wait::PoolPaused => r#"Resume the pool: kubectl patch vmpool POOL --type merge -p '{"spec":{"paused":false}}'"#,
        Wait::NamespaceNotAllowed => {
            "Label the namespace to match the pool's spec.namespaceSelector, or use another pool."
        }
        Wait::AnalysisBusy => "Wait for the other job with this analysisId, or delete one of the two.",
        Wait::NodesFull => {
            "Wait for memory to come free, lower other pools' spec.warm, or add to the pool's spec.nodes."
        }
        Wait::StorageFull => "Make room on the pool's storage, and the job goes on.",
        Wait::QuotaReached => {
            "Wait for one of the namespace's leases to end, release a held VM, or ask for a higher max. See: sandpool status POOL"
        }
        Wait::SlotsClaimed => "Wait, or widen the pool. To see who holds its VMs: sandpool status POOL",
        Wait::VlansExhausted => "Wait, or widen the pool's spec.isolation.private.vlans.",
        Wait::GatewayUnavailable => {
            "Wait, or see whether the pool is full, paused, at this namespace's max or on other nodes: sandpool status POOL"
        }
        Wait::DisksUnreachable => {
            "Bring back a node that the stages' pools share, and the job goes on. See: sandpool status"
        }
        Wait::InputMissing => "Upload the file to this namespace, and the job goes on: sandpool upload FILE",
        Wait::FilesNotConfigured => "Give the chart files.s3 or files.volume, and the job goes on.",
        Wait::FilesUnavailable => {
            "Bring the file store back, or make room in it, and the job goes on. The controller's log has the error."
        }
        Wait::OutputsDelayed => {
            "Wait, or mend what the message names, and the job goes on. Releasing it would lose them."
        }
        Wait::Retrying => "Mend what the message names, and the job goes on. For a full check: sandpool doctor",
        Wait::InvalidSpec => "Correct the spec as the message says.",
    };
    advice.replace("POOL", pool)
}

fn advice_after_failure(failure: Failure, pool: &str) -> String {
    let advice = match failure {
        Failure::LeaseExpired => "See whether the worker crashed. It must heartbeat more often than staleLeaseSeconds.",
        Failure::LeaseReleased => "Someone ended the lease on purpose; ask before you repeat the job.",
        Failure::VmLost => "See in Proxmox's task log who removed or changed the VM. The sample may have run.",
        Failure::ProvisioningFailed => "The stage did not run. Check the template and its storage: sandpool doctor",
        Failure::QueueTimeout => {
            "The stage did not run. Raise queueTimeoutSeconds, or see whether the pool is too small: sandpool size POOL"
        }
        Failure::StageTimeout => "Raise the stage's timeoutSeconds, or find out why it hung.",
        Failure::CommandFailed => {
            "Correct the command, or list its exit code in skipRestOnExitCodes if it means \"nothing more to do\"."
        }
        Failure::NotStarted => "Nothing is known of what the sample does. Do as the message says.",
        Failure::ResultLost => {
            "The command may have run, so sandpool does not repeat it. If the guest went down or silent, the sample may have done that."
        }
        Failure::Stopped => "Someone ended the stage early. What it had made by then is kept: see sandpool get.",
        Failure::WorkerFailed => "A worker or a person ended the stage; see the worker's log.",
        Failure::OutputMissing => {
            "If its path is wrong, correct that; if it need not be there, mark it as optional. For the other outputs, see sandpool get."
        }
        Failure::IsolationBroken => {
            "The sample may have reached what it should not. See in Proxmox who changed the VM."
        }
        Failure::Erased => {
            "Nothing was run. Someone had the sample erased on purpose; ask before you analyse it again."
        }
        Failure::InvalidSpec => "Do as the message says, then create a new job.",
    };
    advice.replace("POOL", pool)
}
