//! `sandpool screenshot` saves the screen of a job's VM as a PNG.

use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::note;
use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use std::io::Write;
use std::path::PathBuf;

/// Save the screen of a job's VM as a PNG
#[derive(clap::Args)]
#[command(
    after_help = "It does not wake a held VM, and overwrites no file.\n\nExample:\n  sandpool screenshot invoice-exe-k2m8x now.png"
)]
pub struct Arguments {
    /// The job's name
    job: String,
    /// Where to save it [default: JOB.png, or the first of JOB-2.png and so on that is not there]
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
    let path = arguments.file.or_else(|| free_name(&job.name_any())).context("no name is free for it")?;
    // A pipe or a device has nothing to overwrite.
    let is_stream = path.metadata().is_ok_and(|found| !found.is_file());
    ensure!(is_stream || !path.exists(), "{} is there already; move it away, or name another file", path.display());
    let file = std::fs::File::options().write(true).create_new(!is_stream).open(&path);
    file.and_then(|mut file| file.write_all(&png)).with_context(|| format!("cannot write {}", path.display()))?;
    note(&format!("Saved {}", path.display()));
    Ok(())
}

fn free_name(job: &str) -> Option<PathBuf> {
    let names = std::iter::once(format!("{job}.png")).chain((2..).map(|number| format!("{job}-{number}.png")));
    names.map(PathBuf::from).find(|path| path.symlink_metadata().is_err())
}
