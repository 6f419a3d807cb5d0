//! `sandpool stop` ends a job's current stage early. The stage's outputs are still collected.

use crate::api::job::Phase;
use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::note;
use crate::model::finish;
use crate::views::actions;
use anyhow::{Context, Result, ensure};
use kube::ResourceExt;

/// End a job's current stage now, and keep its evidence
#[derive(clap::Args)]
#[command(after_help = "The stage's outputs are read as usual. Of the later stages, only those with disks still run.
The job then fails as Stopped.

Example:
  sandpool stop invoice-exe-k2m8x")]
pub struct Arguments {
    /// The job's name
    job: String,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let kube = cluster.connect().await?;
    let job = cluster.job(&kube, &arguments.job).await?;
    let (name, namespace, status) =
        (job.name_any(), job.namespace().unwrap_or_default(), job.status.clone().unwrap_or_default());
    ensure!(
        !job.is_finished(),
        "{name} has finished already; for its outputs, run: sandpool -n {namespace} get {name}"
    );
    let stage =
        status.stage.as_ref().or(job.spec.stages.first().map(|stage| &stage.name)).context("the job has no stage")?;
    let is_released = finish::is_asked(&job, stage, finish::RELEASED);
    ensure!(!is_released, "{name} has been released already, which a stop cannot undo");
    actions::end(&kube, &job, stage, finish::STOPPED).await?;
    note(&match status.phase {
        Some(Phase::Running) => {
            format!(
                "{name}: stage {stage} is stopping. Once its outputs have been read: sandpool -n {namespace} get {name}"
            )
        }
        _ => format!("{name}: stopping at stage {stage}, which had no VM yet."),
    });
    Ok(())
}
