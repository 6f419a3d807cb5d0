//! `sandpool screenshot`

use super::options::Cluster;
use super::terminal::note;
use anyhow::{Context, Result};
use kube::ResourceExt;
use std::path::PathBuf;

/// Save the screen of a job's VM as a PNG
#[derive(clap::Args)]
#[command(after_help = "It does not wake a held VM.\n\nExample:\n  sandpool screenshot invoice-exe now.png")]
pub struct Arguments {
    /// The job's name
    job: String,
    /// Where to save it [default: JOB.png]
    file: Option<PathBuf>,
    /// [default: the latest that has a VM]
    #[arg(long)]
    stage: Option<String>,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let job = cluster.job(&kube, &arguments.job).await?;
    let png =
        access.screenshot(&job.namespace().unwrap_or_default(), &job.name_any(), arguments.stage.as_deref()).await?;
    let path = arguments.file.unwrap_or_else(|| format!("{}.png", job.name_any()).into());
    std::fs::write(&path, png).with_context(|| format!("cannot write {}", path.display()))?;
    note(&format!("Saved {}", path.display()));
    Ok(())
}
