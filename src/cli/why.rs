//! `sandpool why`

use super::options::{self, Cluster};
use super::terminal::{self, Line, Output, Tone, cell, plain};
use crate::api::job::{self, AnalysisJob, Phase, Stage, finish_annotation};
use crate::api::pool::VmPool;
use anyhow::Result;
use kube::{Api, ResourceExt};
use serde::Serialize;
use std::cmp::Ordering;

/// Explain why a job waits or failed, and what to do
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sandpool why invoice-exe\n  sandpool why -A invoice-exe -o json")]
pub struct Arguments {
    /// The job's name
    job: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Explanation {
    namespace: String,
    job: String,
    phase: Option<Phase>,
    stage: Option<String>,
    reason: Option<String>,
    message: Option<String>,
    /// What is wrong with the stage's pool.
    #[serde(rename = "poolMessage")]
    pool_message: Option<String>,
    queue: Option<Place>,
    output: Option<job::Output>,
    advice: String,
}

/// Kubernetes keeps creation times in whole seconds, so the jobs of one second share a span of places.
#[derive(Serialize)]
struct Place {
    first: usize,
    last: usize,
    length: usize,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let kube = cluster.connect().await?;
    let job = cluster.job(&kube, &arguments.job).await?;
    let status = job.status.clone().unwrap_or_default();
    let stage = current_stage(&job);
    // Both need rights beyond the job's namespace, and the answer stands without them.
    let pool_message = match status.reason.as_deref() {
        Some("PoolNotReady") => options::pools(&kube).await.ok().and_then(|pools| readiness(&pools, stage?)),
        _ => None,
    };
    let queue = match is_in_line(&job) {
        true => options::list(Api::all(kube), Default::default()).await.ok().map(|jobs| place(&job, &jobs)),
        false => None,
    };
    let explanation = Explanation {
        namespace: job.namespace().unwrap_or_default(),
        job: job.name_any(),
        advice: advice(&job, stage),
        output: status
            .stages
            .into_iter()
            .find(|shown| Some(&shown.name) == status.stage.as_ref())
            .and_then(|shown| shown.output),
        phase: status.phase,
        stage: status.stage,
        reason: status.reason,
        message: status.message,
        pool_message,
        queue,
    };
    arguments.output.print(&explanation, || text(&job, &explanation))
}

fn current_stage(job: &AnalysisJob) -> Option<&Stage> {
    job.spec
        .stages
        .iter()
        .find(|stage| job.status.as_ref().is_some_and(|status| status.stage.as_ref() == Some(&stage.name)))
}

fn readiness(pools: &[VmPool], stage: &Stage) -> Option<String> {
    let status = pools.iter().find(|pool| pool.name_any() == stage.pool)?.status.as_ref()?;
    Some(status.conditions.iter().find(|c| c.type_ == "Ready")?.message.clone())
}

fn is_in_line(job: &AnalysisJob) -> bool {
    let reason = job.status.as_ref().and_then(|status| status.reason.as_deref());
    matches!(reason, Some("PoolExhausted" | "PoolNotReady" | "PoolPaused" | "NodesFull"))
}

fn place(job: &AnalysisJob, jobs: &[AnalysisJob]) -> Place {
    let pool = |job| current_stage(job).map(|stage| &stage.pool);
    let rank = |job: &AnalysisJob| (std::cmp::Reverse(job.spec.priority), job.creation_timestamp());
    let others = jobs.iter().filter(|other| other.uid() != job.uid() && is_in_line(other) && pool(other) == pool(job));
    let order: Vec<Ordering> = others.map(|other| rank(other).cmp(&rank(job))).collect();
    let count = |wanted: fn(Ordering) -> bool| 1 + order.iter().filter(|order| wanted(**order)).count();
    Place { first: count(Ordering::is_lt), last: count(Ordering::is_le), length: order.len() + 1 }
}

fn advice(job: &AnalysisJob, stage: Option<&Stage>) -> String {
    let status = job.status.clone().unwrap_or_default();
    let (name, namespace) = (job.name_any(), job.namespace().unwrap_or_default());
    let (pool, stage_name) = stage.map(|stage| (&*stage.pool, &*stage.name)).unwrap_or_default();
    let advice = match (status.phase, status.reason.as_deref().unwrap_or_default()) {
        (None, _) => "The controller has not seen the job. If that lasts, run: sandpool doctor".into(),
        (Some(Phase::Running), _) if stage.is_some_and(|stage| stage.worker.is_some()) => format!(
            "Its worker ends the stage. To do that by hand: kubectl -n {namespace} annotate aj {name} {}=succeeded",
            finish_annotation(stage_name)
        ),
        (Some(Phase::Running | Phase::Provisioning), "") => {
            format!("Wait, or cancel it: sandpool -n {namespace} release {name}")
        }
        (_, "") => "Nothing.".into(),
        (_, "PoolExhausted") => format!(
            "Wait, raise the job's spec.priority, or widen the pool. To see who holds its VMs: sandpool status {pool}"
        ),
        (_, "PoolNotFound") => "Apply the pool, and the job goes on; or correct the pool's name in a new job.".into(),
        (_, "PoolNotReady") => "Mend the pool, and the job goes on. For a full check: sandpool doctor".into(),
        (_, "PoolPaused") => {
            format!(r#"Resume the pool: kubectl patch vmpool {pool} --type merge -p '{{"spec":{{"paused":false}}}}'"#)
        }
        (_, "NamespaceNotAllowed") => {
            "Label the namespace to match the pool's spec.namespaceSelector, or use another pool.".into()
        }
        (_, "AnalysisBusy") => "Wait for the other job with this analysisId, or delete one of the two.".into(),
        (_, "NodesFull") => {
            "Wait for memory to come free, lower other pools' spec.warm, or add to the pool's spec.nodes.".into()
        }
        (_, "LeaseExpired") => {
            "See whether the worker crashed. It must heartbeat more often than staleLeaseSeconds.".into()
        }
        (_, "LeaseReleased") => "Someone ended the lease on purpose; ask before you repeat the job.".into(),
        (_, "VmLost") => "See in Proxmox's task log who removed or changed the VM. The sample may have run.".into(),
        (_, "ProvisioningFailed") => {
            "The stage did not run. Check the template and its storage: sandpool doctor".into()
        }
        (_, "QueueTimeout") => format!(
            "The stage did not run. Raise queueTimeoutSeconds, or see whether the pool is too small: sandpool size {pool}"
        ),
        (_, "StageTimeout") => "Raise the stage's timeoutSeconds, or find out why it hung.".into(),
        (_, "CommandFailed") => {
            "Correct the command, or list its exit code in skipRestOnExitCodes if it means \"nothing more to do\"."
                .into()
        }
        (_, "ResultLost") => "The command may have run, so sandpool does not repeat it. With spec.guest.shell in its pool, a lost reply loses no result.".into(),
        (_, "WorkerFailed") => "A worker or a person ended the stage; see the worker's log.".into(),
        _ => "Correct the spec as the message says.".to_string(),
    };
    match (status.phase, job.spec.analysis_id) {
        (Some(Phase::Failed), Some(_)) => {
            format!("{advice} To run it again, create a new job with attempt: {}.", i64::from(job.spec.attempt) + 1)
        }
        (Some(Phase::Failed), None) => format!("{advice} To run it again, create a new job."),
        _ => advice,
    }
}

fn text(job: &AnalysisJob, why: &Explanation) -> Vec<Line> {
    let status = job.status.clone().unwrap_or_default();
    let shown = status.stages.iter().find(|shown| Some(&shown.name) == why.stage.as_ref()).cloned().unwrap_or_default();
    let since = |time: Option<crate::api::conditions::Time>| cell(time.map(|time| terminal::age(time.0)));
    let stage = &shown.name;
    let (tone, headline) = match why.phase {
        None => (Tone::Warning, "has no status yet".into()),
        Some(Phase::Queued) => (Tone::Warning, format!("has waited {} at stage {stage}", since(shown.queue_time))),
        Some(Phase::Provisioning) => (Tone::Plain, format!("has a slot for stage {stage}, and its VM is being made")),
        Some(Phase::Running) => {
            (Tone::Plain, format!("has run stage {stage} for {} on VM {}", since(shown.start_time), cell(status.vmid)))
        }
        Some(Phase::Failed) => (Tone::Bad, format!("failed at stage {stage}, {} ago", since(status.completion_time))),
        Some(_) => (Tone::Good, format!("succeeded {} ago", since(status.completion_time))),
    };
    let mut lines = vec![(tone, format!("{}/{} {headline}.", why.namespace, why.job))];
    let reason = why.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    lines.extend(why.message.iter().map(|message| plain(format!("Why:    {message}{reason}"))));
    lines.extend(why.pool_message.iter().map(|message| plain(format!("Pool:   {message}"))));
    lines.extend(why.queue.iter().map(|Place { first, last, length }| {
        plain(if first == last {
            format!("Queue:  place {first} of {length}")
        } else {
            format!("Queue:  place {first} to {last} of {length}")
        })
    }));
    if shown.replayed {
        lines.push(plain("Replay: this is the record of an earlier job with the same analysisId and attempt"));
    }
    for (label, stream) in why.output.iter().flat_map(|output| [("stdout", &output.stdout), ("stderr", &output.stderr)])
    {
        let tail = stream.lines().skip(stream.lines().count().saturating_sub(10));
        lines.extend(tail.map(|line| plain(format!("{label}| {}", line.replace('\t', "    ")))));
    }
    lines.push(plain(format!("To do:  {}", why.advice)));
    lines
}
