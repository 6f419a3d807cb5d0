//! `sandpool get` lists or downloads a job's outputs.

use super::results::{report_gaps, save};
use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::{Output, note, table};
use crate::views::outputs::{Evidence, evidence};
use crate::views::runs::Wanted;
use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use std::path::PathBuf;

/// List or download a job's outputs
#[derive(clap::Args)]
#[command(
    after_help = "The files come from a guest that ran malware. They are saved as DIR/STAGE/NAME, never unpacked and never executable.
DIR/manifest.json says where they came from. Nothing is overwritten, and a folder that has the results of another run is refused.

Examples:
  sandpool get invoice-exe-k2m8x
  sandpool get invoice-exe-k2m8x static/report
  sandpool get invoice-exe-k2m8x --output-dir out/
  sandpool get 9f86d081 --zip"
)]
pub struct Arguments {
    /// A job's name, an analysisId, or the start of a sample's SHA-256. The job may have been deleted
    #[arg(value_name = "JOB|ID|HASH")]
    job: String,
    /// An output to download: its name, or STAGE/NAME
    #[arg(value_name = "OUTPUT")]
    wanted: Option<String>,
    /// Download into this folder [default: the current one, if OUTPUT or --zip is given]
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Save one JOB.zip instead, with the password "infected"
    #[arg(long)]
    zip: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let run = cluster.run(&kube, &access, &arguments.job, Wanted::Result).await?;
    let mut files = evidence(&run);
    report_gaps(&run);
    if !run.is_finished() {
        note(&format!("{} has not finished, so more may come.", run.job));
    }
    if let Some(wanted) = &arguments.wanted {
        let titles: Vec<String> = files.iter().map(Evidence::title).collect();
        files.retain(|evidence| evidence.title() == *wanted || evidence.file.name == *wanted);
        let stages = run.shown_stages();
        let missing = stages.flat_map(|stage| stage.missing_files.iter().map(|file| (&stage.name, &file.name)));
        for (stage, name) in missing.filter(|_| files.is_empty()) {
            ensure!(*name != *wanted && format!("{stage}/{name}") != *wanted, "{stage}/{name} is missing");
        }
        ensure!(!titles.is_empty(), "the job has no outputs");
        ensure!(!files.is_empty(), "the job has no output \"{wanted}\"; it has {}", titles.join(", "));
    }
    let here = (arguments.zip || arguments.wanted.is_some()).then(|| PathBuf::from("."));
    if let Some(folder) = arguments.output_dir.or(here) {
        let saved = save(&access, &run, &files, &folder, arguments.zip).await?;
        saved.iter().for_each(|path| note(&format!("Saved {}", path.display())));
    }
    let row = |evidence: &Evidence| {
        let file = evidence.file;
        [evidence.title(), HumanBytes(file.bytes.unsigned_abs()).to_string(), file.state().into(), file.sha256.clone()]
    };
    arguments.output.print(&files, || table(["OUTPUT", "SIZE", "STATE", "SHA256"], files.iter().map(row)))
}
