//! `sandpool upload` puts files in the file store, for jobs that name them by SHA-256.

use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::{Output, counted, plain};
use crate::cli::shared::transfer::{self, LocalFile};
use crate::kubernetes::access::Access;
use anyhow::{Result, ensure};
use serde::Serialize;
use std::path::{Path, PathBuf};

/// Put files in the namespace's store, for jobs that name them by SHA-256
#[derive(clap::Args)]
#[command(
    after_help = "A file that no job or profile names is removed after a day.\n\nExample:\n  sandpool upload rules.yar invoice.exe"
)]
pub struct Arguments {
    /// Files, or folders of them
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Uploaded {
    path: String,
    sha256: String,
    bytes: u64,
    /// Whether the file was sent, which it is not if the file store had it already.
    sent: bool,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let ((_, access), paths) = (cluster.connect_with_access().await?, transfer::find(&arguments.paths));
    let results = transfer::for_each(&paths, async |path| upload(&access, path).await).await?;
    let uploaded = Vec::from_iter(results.into_iter().flatten());
    let line = |file: &Uploaded| plain(format!("{}  {}", file.sha256, file.path));
    arguments.output.print(&uploaded, || uploaded.iter().map(line).collect())?;
    let failures = paths.len() - uploaded.len();
    ensure!(failures == 0, "{failures} of {} could not be uploaded", counted(paths.len(), "file"));
    Ok(())
}

async fn upload(access: &Access, path: &Path) -> Result<Uploaded> {
    let file = LocalFile::read(path)?;
    let sent = transfer::upload(access, &file).await?;
    Ok(Uploaded { path: path.display().to_string(), sha256: file.sha256, bytes: file.bytes, sent })
}
