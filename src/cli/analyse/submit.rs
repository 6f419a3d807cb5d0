//! `sandpool submit` uploads files and makes a job for each. It can also wait for the jobs and download their outputs.

use super::results;
use super::samples::{Sample, Unpacking};
use super::summary::Submitted;
use crate::api::containment::{Hold, HoldWhen};
use crate::api::job::{AnalysisJob, Phase};
use crate::api::profile::AnalysisProfile;
use crate::cli::shared::manifest::{Rules, objects, read_text};
use crate::cli::shared::options::{self, Cluster, object_name};
use crate::cli::shared::terminal::{Output, cell, counted, note, table};
use crate::cli::shared::transfer;
use crate::kubernetes::access::Access;
use crate::kubernetes::{WATCH_SECONDS, call};
use crate::views::outputs;
use crate::views::submission::{BATCH, JobTemplate};
use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use kube::{Api, ResourceExt};
use kube_runtime::watcher::{self, Event};
use serde_json::json;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Analyse files: upload them, and make a job for each
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("method").required(true))]
#[command(after_help = "With --wait, exits with 1 if any job failed. Ctrl-C leaves the jobs running.

Examples:
  sandpool submit invoice.exe --profile triage --wait --output-dir out/
  sandpool submit samples.zip --password infected --profile triage --wait
  sandpool submit inbox/ -f job.yaml --once
  sandpool submit invoice.exe --pool linux --wait -- strings '$(SAMPLE)'")]
pub struct Arguments {
    /// Files, or folders of them
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// An AnalysisProfile in the namespace
    #[arg(long, group = "method")]
    profile: Option<String>,
    /// A manifest of one AnalysisJob or AnalysisProfile
    #[arg(long, short, group = "method")]
    filename: Option<PathBuf>,
    /// Run COMMAND in a VM of this pool
    #[arg(long, short, group = "method", requires = "command")]
    pool: Option<String>,
    /// From -1000 to 1000; higher is served first
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Show the earlier result for a file that has been analysed in this way under this name
    #[arg(long)]
    once: bool,
    /// Hold the VM of a stage that fails, for an hour or for this long
    #[arg(long, value_name = "DURATION", value_parser = options::duration, num_args = 0..=1, require_equals = true, default_missing_value = "1h")]
    hold: Option<Duration>,
    #[command(flatten)]
    unpacking: Unpacking,
    /// Wait until the jobs have finished
    #[arg(long, short)]
    wait: bool,
    /// Wait, and download the outputs as DIR/SAMPLE/STAGE/NAME, or as DIR/JOB/STAGE/NAME if DIR/SAMPLE is taken
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Save one JOB.zip for each job instead, with the password "infected"
    #[arg(long, requires = "output_dir")]
    zip: bool,
    #[command(flatten)]
    output: Output,
    /// The program and its arguments. $(SAMPLE) becomes the file's path
    #[arg(last = true, requires = "pool")]
    command: Vec<String>,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let mut template = template(&arguments, &kube).await?;
    template.0.priority = arguments.priority.unwrap_or(template.0.priority);
    if let Some(length) = arguments.hold {
        let hold = Hold { when: HoldWhen::Failed, seconds: length.as_secs() as i32 };
        for stage in &mut template.0.stages {
            stage.hold = Some(Hold { seconds: hold.seconds, ..stage.hold.unwrap_or(hold) });
        }
    }
    // A user may have no right to see pools.
    if let Ok(pools) = options::pools(&kube).await {
        template.check(&pools)?.iter().for_each(|lint| note(&format!("warning: {lint}")));
    }
    let samples = arguments.unpacking.samples(&arguments.paths);
    let (api, batch) = (Api::<AnalysisJob>::default_namespaced(kube), uuid::Uuid::new_v4().to_string());
    let submit = async |sample: &Sample| {
        let file = arguments.unpacking.read(sample)?;
        transfer::upload(&access, &file).await?;
        let mut job = template.job(&access.namespace, &file.name, &file.sha256, arguments.once);
        job.labels_mut().insert(BATCH.into(), batch.clone());
        call(api.create(&Default::default(), &job)).await
    };
    let mut jobs = transfer::for_each(&samples, submit).await?;
    if arguments.wait || arguments.output_dir.is_some() {
        wait(api, &batch, jobs.iter_mut().flatten().collect()).await;
        jobs.iter().flatten().for_each(results::report_gaps);
    }
    let mut summary = Vec::new();
    for (sample, result) in samples.iter().zip(&jobs) {
        summary.push(Submitted::of(&access, sample.as_ref(), result).await);
    }
    if let Some(folder) = &arguments.output_dir {
        download(&access, &jobs, &mut summary, folder, arguments.zip).await;
    }
    arguments
        .output
        .print(&summary, || table(["FILE", "JOB", "RESULT", "OUTPUTS", ""], summary.iter().map(Submitted::row)))?;
    if summary.iter().any(|submitted| submitted.counts.is_some()) {
        note("For what a sample did: sandpool report JOB");
    }
    let failures = summary.iter().filter(|submitted| submitted.phase == Some(Phase::Failed)).count();
    let has_job = |submitted: &Submitted| submitted.phase == Some(Phase::Failed) && submitted.job.is_some();
    let hint = if summary.iter().any(has_job) { "; sandpool why JOB says more" } else { "" };
    ensure!(failures == 0, "{failures} of {} failed{hint}", counted(summary.len(), "file"));
    Ok(())
}

async fn template(arguments: &Arguments, kube: &kube::Client) -> Result<JobTemplate> {
    if let Some(path) = &arguments.filename {
        return template_in(path).with_context(|| format!("cannot use {}", path.display()));
    }
    let Some(name) = &arguments.profile else {
        let pool = arguments.pool.as_deref().map(options::pool_name).transpose()?;
        let stage =
            json!({"name": "run", "pool": pool, "inputs": [{"sample": true}], "exec": {"command": arguments.command}});
        return JobTemplate::of(&json!({"stages": [stage]}));
    };
    let name = object_name(name, &["analysisprofile.sandpool.dev/", "analysisprofile/", "ap/"])?;
    let profiles: Vec<AnalysisProfile> =
        options::list(Api::default_namespaced(kube.clone()), Default::default()).await?;
    let Some(profile) = profiles.iter().find(|profile| profile.name_any() == name) else {
        let others = profiles.iter().map(ResourceExt::name_any).reduce(|names, name| format!("{names}, {name}"));
        let cure = others.map_or("apply one, such as examples/profiles.yaml".into(), |names| format!("it has {names}"));
        bail!("namespace \"{}\" has no profile \"{name}\"; {cure}", kube.default_namespace());
    };
    JobTemplate::of(&profile.spec).with_context(|| format!("cannot use profile \"{name}\""))
}

fn template_in(path: &Path) -> Result<JobTemplate> {
    let mut found = objects(&read_text(path)?)?;
    found.retain(|object| matches!(object["kind"].as_str(), Some("AnalysisJob" | "AnalysisProfile")));
    let [object] = &mut found[..] else { bail!("it has {} jobs and profiles, and must have one", found.len()) };
    object["metadata"] = json!({"name": "unused"});
    let faults = Rules::new().apply(object, None)?;
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    JobTemplate::of(&object["spec"])
}

/// Updates `jobs` from a watch, and reports each change, until all have finished or been deleted.
async fn wait(api: Api<AnalysisJob>, batch: &str, jobs: Vec<&mut AnalysisJob>) {
    let mut unfinished: HashMap<String, &mut AnalysisJob> = jobs.into_iter().map(|job| (job.name_any(), job)).collect();
    let (total, mut listed) = (unfinished.len(), HashSet::new());
    let config = watcher::Config::default().labels(&format!("{BATCH}={batch}")).timeout(WATCH_SECONDS);
    let mut events = watcher::watcher(api, config).boxed();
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
                let Some(known) = unfinished.get_mut(&name) else { continue };
                if progress(known) != progress(&job) {
                    note(&format!("[{done}/{total}] {name}: {}", progress(&job)));
                }
                **known = job;
                unfinished.retain(|_, job| !job.is_finished());
            }
            Err(error) => {
                note(&format!("cannot watch the jobs ({error}); still trying"));
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
        for job in gone.iter().filter_map(|name| unfinished.remove(name)) {
            let status = job.status.get_or_insert_default();
            (status.phase, status.reason, status.message) =
                (Some(Phase::Failed), None, Some("the job was deleted".into()));
        }
    }
}

fn progress(job: &AnalysisJob) -> String {
    let status = job.status.clone().unwrap_or_default();
    let (stage, why) = (status.stage.unwrap_or_default(), status.message.unwrap_or_default());
    match status.phase {
        Some(Phase::Queued) => format!("{stage} waits: {why}"),
        Some(Phase::Provisioning) => format!("{stage} is getting a VM"),
        Some(Phase::Running) => format!("{stage} runs on VM {} {why}", cell(status.vmid)).trim_end().into(),
        Some(Phase::Failed) => format!("{stage} failed: {why}"),
        Some(_) => "succeeded".into(),
        None => "submitted".into(),
    }
}

async fn download(access: &Access, jobs: &[Result<AnalysisJob>], summary: &mut [Submitted], parent: &Path, zip: bool) {
    for (job, submitted) in jobs.iter().zip(summary) {
        let Ok(job) = job else { continue };
        let save = async {
            let folder = if zip { parent.into() } else { results::folder_for(job, parent)? };
            anyhow::Ok((results::save(access, job, &outputs::evidence(job), &folder, zip).await?, folder))
        };
        match save.await {
            Ok((saved, folder)) => {
                submitted.saved = saved.iter().map(|path| path.display().to_string()).collect();
                submitted.saved.iter().for_each(|path| note(&format!("Saved {path}")));
                submitted.folder = Some(folder.display().to_string());
            }
            Err(error) => (submitted.phase, submitted.message) = (Some(Phase::Failed), Some(format!("{error:#}"))),
        }
    }
}
