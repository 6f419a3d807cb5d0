//! `sandpool upload`

use super::options::Cluster;
use super::terminal::{Output, plain};
use super::transfer::{self, Local};
use anyhow::{Result, ensure};
use serde::Serialize;
use std::path::PathBuf;

/// Put files in the namespace's store, for jobs that name them by SHA-256
#[derive(clap::Args)]
#[command(
    after_help = "A file that no job names is removed after a day.\n\nExample:\n  sandpool upload rules.yar invoice.exe"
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
    /// False if the store had it already.
    sent: bool,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let ((_, access), mut uploaded) = (cluster.connect_with_access().await?, Vec::new());
    for path in transfer::find(&arguments.paths)? {
        let file = Local::read(&path)?;
        let sent = transfer::upload(&access, &file).await?;
        uploaded.push(Uploaded { path: path.display().to_string(), sha256: file.sha256, bytes: file.bytes, sent });
    }
    ensure!(!uploaded.is_empty(), "there are no files there");
    arguments
        .output
        .print(&uploaded, || uploaded.iter().map(|file| plain(format!("{}  {}", file.sha256, file.path))).collect())
}
