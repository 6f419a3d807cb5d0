//! `sandpool check` validates manifests of pools, jobs and profiles as the cluster would, with no cluster.

use super::review::{Finding, Review};
use crate::cli::shared::terminal::{Output, counted, note};
use anyhow::{Result, ensure};
use std::path::PathBuf;

/// Check pools, jobs and profiles as the cluster would, with no cluster
#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if anything would be refused. Other kinds of object are passed over.

Examples:
  sandpool check pools/ jobs/nightly.yaml
  kustomize build overlays/production | sandpool check -")]
pub struct Arguments {
    /// Files, folders (their .yaml, .yml and .json files, at any depth), or - for standard input
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut review = Review::default().read(&arguments.paths)?;
    review.compare_pools();
    review.compare_jobs(&[]);
    arguments.output.print(&review.findings, || review.findings.iter().map(Finding::line).collect())?;
    let errors = review.findings.iter().filter(|finding| finding.is_error()).count();
    let checked = format!("{} in {}", review.seen, counted(review.files, "file"));
    ensure!(errors == 0, "{} among {checked}", counted(errors, "fault"));
    ensure!(!review.seen.is_nothing(), "found {checked}; each needs apiVersion: sandpool.dev/v1alpha1 and a kind");
    note(&format!("Checked {checked}: none would be refused."));
    if review.seen.pools == 0 {
        note("To see whether their pools can run them, add the pools' manifests, or use sandpool plan.");
    }
    Ok(())
}
