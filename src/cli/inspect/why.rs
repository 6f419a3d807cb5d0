//! `sandpool why` explains why a job waits or has failed, and what to do about it.

use crate::api::job::{AnalysisJob, Phase};
use crate::cli::shared::options::{self, Cluster};
use crate::cli::shared::terminal::{self, Line, Output, Tone, cell, plain};
use crate::model::run::Run;
use crate::views::runs::Wanted;
use crate::views::why::{self, Explanation};
use anyhow::Result;
use kube::{Api, ResourceExt};

/// Explain why a job waits or failed, and what to do
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sandpool why invoice-exe-k2m8x\n  sandpool why -A invoice-exe-k2m8x -o json")]
pub struct Arguments {
    /// The job's name
    job: String,
    #[command(flatten)]
    output: Output,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let Some(job) = cluster.job_if_any(&kube, &arguments.job).await? else {
        let run = cluster.run(&kube, &access, &arguments.job, Wanted::Latest).await?;
        let explanation = Explanation::of_deleted(&run);
        return arguments.output.print(&explanation, || text_of_deleted(&run, &explanation));
    };
    // Listing pools and jobs needs rights beyond the job's namespace, so the explanation can do without either.
    let (mut pools, mut jobs) = (None, None);
    if why::is_queued(&job) {
        pools = options::pools(&kube).await.ok();
        let api = if why::has_own_queue(&job, pools.as_deref()) {
            Api::namespaced(kube, &job.namespace().unwrap_or_default())
        } else {
            Api::all(kube)
        };
        jobs = options::list(api, Default::default()).await.ok();
    }
    let jobs = jobs.as_ref().map(Vec::from_iter);
    let stale = if job.is_finished() { None } else { access.staleness().await };
    let explanation = why::explain(&job, pools.as_deref(), jobs.as_deref()).marked_stale(stale);
    arguments.output.print(&explanation, || text(&job, &explanation))
}

fn text_of_deleted(run: &Run, why: &Explanation) -> Vec<Line> {
    let mut lines = vec![plain(format!("{}/{}: {}.", why.namespace, why.job, run.result()))];
    lines.extend(why.message.iter().map(|message| plain(format!("Why:    {message}"))));
    lines.extend(why.gaps.iter().map(|gap| plain(format!("Output: {gap}"))));
    lines.extend(why.remarks.iter().map(|remark| plain(format!("Note:   {remark}"))));
    lines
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
    lines.extend(why.queue.iter().map(|place| plain(format!("Queue:  {place}"))));
    lines.extend(why.share.iter().map(|share| plain(format!("Share:  {share}"))));
    lines.extend(why.gaps.iter().map(|gap| plain(format!("Output: {gap}"))));
    lines.extend(why.remarks.iter().map(|remark| plain(format!("Note:   {remark}"))));
    if shown.replayed {
        lines.push(plain("Replay: this is the record of an earlier job with the same analysisId and attempt"));
    }
    for (label, stream) in why.output.iter().flat_map(|output| [("stdout", &output.stdout), ("stderr", &output.stderr)])
    {
        let tail = stream.lines().skip(stream.lines().count().saturating_sub(10));
        lines.extend(tail.map(|line| plain(format!("{label}| {}", line.replace('\t', "    ")))));
    }
    lines.extend(why.stale.iter().map(|stale| (Tone::Bad, format!("Stale:  all this may be out of date: {stale}"))));
    lines.push(plain(format!("To do:  {}", why.advice)));
    lines
}
