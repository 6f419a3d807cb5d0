//! `sandpool submit` uploads files and makes a job for each. It can also wait for the jobs and download their outputs.

use super::samples::{Sample, Unpacking};
use super::summary::{Submitted, conclude};
use super::{results, wait};
use crate::api::containment::{Hold, HoldWhen};
use crate::api::job::{AnalysisJob, Phase};
use crate::api::profile::AnalysisProfile;
use crate::cli::shared::manifest::{Rules, objects, read_text};
use crate::cli::shared::options::{self, Cluster, object_name, pool_name};
use crate::cli::shared::terminal::{Output, note};
use crate::cli::shared::transfer;
use crate::kubernetes::access::Access;
use crate::kubernetes::call;
use crate::model::run::Run;
use crate::views::submission::{BATCH, JobTemplate};
use crate::views::{outputs, runs};
use anyhow::{Context, Result, bail, ensure};
use kube::{Api, ResourceExt};
use kube_runtime::watcher;
use serde_json::json;
use std::collections::HashMap;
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
  sandpool submit invoice.exe --profile windows --pool desktop=desktop-next
  sandpool submit invoice.exe --pool triage --wait -- strings '$(SAMPLE)'")]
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
    /// Run COMMAND in a VM of this pool. With a profile or a manifest, OLD=NEW has its stages use another pool
    #[arg(long, short, value_name = "POOL|OLD=NEW")]
    pool: Vec<String>,
    /// From -1000 to 1000; higher is served first
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Show the earlier result for a file that has been analysed in this way, on these templates and under this name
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
    #[arg(last = true, group = "method", requires = "pool")]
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
    let fingerprints = match arguments.once {
        true => {
            Some(template.fingerprints(&access).await.context("--once cannot tell whether a template has changed")?)
        }
        false => None,
    };

    let samples = arguments.unpacking.samples(&arguments.paths);
    let (api, batch) = (Api::<AnalysisJob>::default_namespaced(kube), uuid::Uuid::new_v4().to_string());
    let mut first_with = HashMap::<String, String>::new();
    let submit = async |sample: &Sample| {
        let (file, path) = (arguments.unpacking.read(sample)?, sample.as_ref().display().to_string());
        if let Some(first) = first_with.get(&file.sha256) {
            note(&format!("{path} is the same as {first}, and is not run again."));
            return Ok(Submission::SameAs(first.clone()));
        }
        let earlier_job = tell_of_earlier_run(&access, &path, &file.sha256).await;
        transfer::upload(&access, &file).await?;
        let mut job = template.job(&access.namespace, &file.name, &file.sha256, fingerprints.as_deref());
        job.labels_mut().insert(BATCH.into(), batch.clone());
        let run = Run::of(&call(api.create(&Default::default(), &job)).await?).into();
        first_with.insert(file.sha256, path);
        Ok(Submission::New { run, earlier_job })
    };
    let mut submissions = transfer::for_each(&samples, submit).await?;
    if arguments.wait || arguments.output_dir.is_some() {
        let of_batch = watcher::Config::default().labels(&format!("{BATCH}={batch}"));
        wait::follow(api, &access, of_batch, submissions.iter_mut().flatten().filter_map(Submission::run).collect())
            .await;
    }
    let mut summary = Vec::new();
    for (sample, submission) in samples.iter().zip(submissions) {
        summary.push(sum_up(&arguments, &access, sample.as_ref(), submission, &summary).await);
    }
    conclude(&summary, &arguments.output, "file")
}

enum Submission {
    New {
        run: Box<Run>,
        earlier_job: Option<String>,
    },
    /// The file has the content of the earlier one with this path.
    SameAs(String),
}

impl Submission {
    fn run(&mut self) -> Option<&mut Run> {
        if let Self::New { run, .. } = self { Some(run) } else { None }
    }
}

/// Returns the latest job that has analysed a sample, if the user may see history.
async fn tell_of_earlier_run(access: &Access, path: &str, sha256: &str) -> Option<String> {
    let runs = runs::named(access, Some(&access.namespace), sha256).await.ok()?;
    let run = runs
        .into_iter()
        .find(|run| run.erased.is_some() || run.shown_stages().any(|stage| stage.start_time.is_some()))?;
    let (job, began, result) = (&run.job, run.start_time.as_ref()?.0, run.result());
    note(&match &run.erased {
        Some(erased) => format!("{path} has been analysed before, and was {erased}."),
        None => {
            format!("{path} has been analysed before: by job {job} at {began:.0} ({result}). See: sandpool get {job}")
        }
    });
    Some(run.job)
}

async fn sum_up(
    arguments: &Arguments,
    access: &Access,
    path: &Path,
    submission: Result<Submission>,
    earlier: &[Submitted],
) -> Submitted {
    match submission {
        Err(error) => Submitted::of(access, path, Err(&error)).await,
        Ok(Submission::SameAs(first)) => {
            let mut submitted = earlier.iter().find(|other| other.path == first).cloned().unwrap_or_default();
            (submitted.path, submitted.same_as) = (path.display().to_string(), Some(first));
            submitted
        }
        Ok(Submission::New { run, earlier_job }) => {
            let mut submitted = Submitted::of(access, path, Ok(&run)).await;
            submitted.earlier_job = earlier_job;
            results::report_gaps(&run);
            if let Some(parent) = &arguments.output_dir {
                download(access, &run, &mut submitted, parent, arguments.zip).await;
            }
            submitted
        }
    }
}

async fn template(arguments: &Arguments, kube: &kube::Client) -> Result<JobTemplate> {
    let mut template = match (&arguments.filename, &arguments.profile, &arguments.pool[..]) {
        (Some(path), ..) => template_in(path).with_context(|| format!("cannot use {}", path.display()))?,
        (_, Some(name), _) => profile(kube, name).await?,
        (.., [pool]) => {
            let (pool, exec) = (pool_name(pool)?, json!({"command": arguments.command}));
            return JobTemplate::of(
                &json!({"stages": [{"name": "run", "pool": pool, "inputs": [{"sample": true}], "exec": exec}]}),
            );
        }
        _ => bail!("a command runs in one pool; give --pool once"),
    };
    let replacements = arguments.pool.iter().map(|text| {
        let (old, new) = text.split_once('=').context("with a profile or a manifest, write --pool OLD=NEW")?;
        Ok((pool_name(old)?, pool_name(new)?))
    });
    template.replace_pools(&replacements.collect::<Result<Vec<_>>>()?)?;
    Ok(template)
}

async fn profile(kube: &kube::Client, name: &str) -> Result<JobTemplate> {
    let name = object_name(name, &["analysisprofile.sandpool.dev/", "analysisprofile/", "ap/"])?;
    let profiles: Vec<AnalysisProfile> =
        options::list(Api::default_namespaced(kube.clone()), Default::default()).await?;
    let Some(profile) = profiles.iter().find(|profile| profile.name_any() == name) else {
        let others = profiles.iter().map(ResourceExt::name_any).reduce(|names, name| format!("{names}, {name}"));
        let cure = others.map_or("apply one, such as examples/profiles.yaml".into(), |names| format!("it has {names}"));
        bail!("namespace \"{}\" has no profile \"{name}\"; {cure}", kube.default_namespace());
    };
    JobTemplate::of_profile(profile).with_context(|| format!("cannot use profile \"{name}\""))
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

async fn download(access: &Access, run: &Run, submitted: &mut Submitted, parent: &Path, zip: bool) {
    let save = async {
        let folder = if zip { parent.into() } else { results::folder_for(run, parent)? };
        anyhow::Ok((results::save(access, run, &outputs::evidence(run), &folder, zip).await?, folder))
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
