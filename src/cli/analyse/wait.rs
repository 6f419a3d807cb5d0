//! `sandpool wait`, and the watch by which it and `submit` follow jobs to their end.

use super::summary::{Submitted, conclude};
use crate::api::job::{AnalysisJob, Phase};
use crate::cli::shared::options::{Cluster, duration};
use crate::cli::shared::terminal::{Output, cell, note};
use crate::kubernetes::WATCH_SECONDS;
use crate::kubernetes::access::Access;
use crate::model::run::Run;
use crate::model::timing::{backoff, span};
use crate::views::runs::{self, Wanted};
use anyhow::{Result, bail};
use futures::StreamExt;
use futures::future::join_all;
use kube::{Api, ResourceExt};
use kube_runtime::watcher::{self, Event};
use std::collections::{HashMap, HashSet};
use std::time::Duration;

/// Wait until jobs have finished, and say how they went
#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if any job failed, or has not finished in time.

Examples:
  sandpool wait invoice-exe-k2m8x
  sandpool wait --timeout 1h $(kubectl get aj -o name)")]
pub struct Arguments {
    /// The jobs' names
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
    /// Give up after this long [default: never]
    #[arg(long, value_parser = duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    output: Output,
}

pub async fn run(Arguments { jobs, timeout, output }: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let (mut runs, mut seen) = (Vec::new(), HashSet::new());
    for key in &jobs {
        let run = cluster.run(&kube, &access, key, Wanted::Latest).await;
        if run.as_ref().map_or(true, |run| seen.insert((run.namespace.clone(), run.job.clone()))) {
            runs.push((key, run));
        }
    }
    let mut by_namespace = HashMap::<_, Vec<_>>::new();
    for run in runs.iter_mut().filter_map(|(_, run)| run.as_mut().ok()) {
        by_namespace.entry(run.namespace.clone()).or_default().push(run);
    }
    let watches = by_namespace.into_iter().map(|(namespace, runs)| {
        let selection = match &runs[..] {
            [only] => watcher::Config::default().fields(&format!("metadata.name={}", only.job)),
            _ => watcher::Config::default(),
        };
        follow(Api::namespaced(kube.clone(), &namespace), &access, selection, runs)
    });
    let is_late = tokio::time::timeout(timeout.unwrap_or(Duration::MAX), join_all(watches)).await.is_err();
    let mut summary = Vec::new();
    for (key, run) in &runs {
        let label = run.as_ref().map_or(key.as_str(), |run| run.sample_name().unwrap_or("-"));
        summary.push(Submitted::of(&access, label.as_ref(), run.as_ref()).await);
    }
    conclude(&summary, &output, "job")?;
    match timeout {
        Some(timeout) if is_late => bail!("not every job has finished in {}; they go on", span(timeout)),
        _ => Ok(()),
    }
}

/// Updates `runs` from a watch of their jobs, and reports each change, until all have finished or been deleted.
pub async fn follow(api: Api<AnalysisJob>, access: &Access, selection: watcher::Config, runs: Vec<&mut Run>) {
    let unfinished = runs.into_iter().filter(|run| !run.is_finished());
    let mut unfinished: HashMap<String, &mut Run> = unfinished.map(|run| (run.job.clone(), run)).collect();
    let (total, mut listed, mut told) = (unfinished.len(), HashSet::new(), HashMap::new());
    let mut events = watcher::watcher(api, selection.timeout(WATCH_SECONDS)).boxed();
    while !unfinished.is_empty()
        && let Some(event) = events.next().await
    {
        let mut gone = Vec::new();
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitDone) => gone.extend(unfinished.keys().filter(|name| !listed.contains(*name)).cloned()),
            Ok(Event::Delete(job)) => gone.push(job.name_any()),
            Ok(Event::Apply(job) | Event::InitApply(job)) => {
                let (name, done) = (job.name_any(), total - unfinished.len() + usize::from(job.is_finished()));
                listed.insert(name.clone());
                let Some(run) = unfinished.get_mut(&name) else { continue };
                if let Some(now) = progress(&job).filter(|now| told.get(&name) != Some(now)) {
                    note(&format!("[{done}/{total}] {name}: {now}"));
                    told.insert(name, now);
                }
                **run = Run::of(&job);
                unfinished.retain(|_, run| !run.is_finished());
            }
            Err(error) => {
                note(&format!("cannot watch the jobs ({error}); still trying"));
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
        for run in gone.iter().filter_map(|name| unfinished.remove(name)) {
            *run = after_deletion(access, run).await;
        }
    }
}

/// Asks history how a deleted job ended, since its last status may lack that. The controller hears of the deletion
/// no sooner than this program does, so it is given a few seconds to end the job.
async fn after_deletion(access: &Access, run: &Run) -> Run {
    for tries in 0..8 {
        let recorded = runs::named(access, Some(&run.namespace), &run.job).await.unwrap_or_default();
        match recorded.into_iter().find(|recorded| recorded.uid == run.uid) {
            Some(recorded) if recorded.is_finished() => return recorded,
            Some(_) => tokio::time::sleep(backoff(tries, Duration::from_secs(1))).await,
            None => break,
        }
    }
    Run { phase: Some(Phase::Failed), reason: None, message: Some("the job was deleted".into()), ..run.clone() }
}

fn progress(job: &AnalysisJob) -> Option<String> {
    let status = job.status.clone()?;
    let (stage, why) = (status.stage.unwrap_or_default(), status.message.unwrap_or_default());
    Some(match status.phase? {
        Phase::Queued => format!("{stage} waits: {why}"),
        Phase::Provisioning if why.is_empty() => format!("{stage} is getting a VM"),
        Phase::Provisioning => format!("{stage} is getting a VM: {why}"),
        Phase::Running => format!("{stage} runs on VM {} {why}", cell(status.vmid)).trim_end().into(),
        Phase::Failed => format!("{stage} failed: {why}"),
        _ => "succeeded".into(),
    })
}
