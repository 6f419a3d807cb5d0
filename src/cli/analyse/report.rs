//! `sandpool report` shows what a sample did.

use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::{self, Line, Output, Tone, cell, counted, plain, table};
use crate::cli::shared::transfer::download;
use crate::kubernetes::access::Access;
use crate::model::run::Run;
use crate::views::account::{self, Account};
use crate::views::network::Contact;
use crate::views::report::{self, ChangedFile, Report};
use crate::views::runs::Wanted;
use anyhow::{Context, Result};
use serde_json::Value;
use std::io::{Read, Seek};

const ROWS_SHOWN: usize = 100;

/// Show what a sample did: what was observed, whom it tried to reach, and which files changed
#[derive(clap::Args)]
#[command(after_help = "With -o json it prints the whole report, as docs/report.md describes it.
The changed files are in the job's outputs, each under its SHA-256: see sandpool get.

Examples:
  sandpool report invoice-exe-k2m8x
  sandpool report 9f86d081 -o json")]
pub struct Arguments {
    /// A job's name, an analysisId, or the start of a sample's SHA-256. The job may have been deleted
    #[arg(value_name = "JOB|ID|HASH")]
    job: String,
    /// List every file and contact, not only the first 100
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let run = cluster.run(&kube, &access, &arguments.job, Wanted::Result).await?;
    // What was observed is worth showing even if there is no report.
    if arguments.output.is_text() {
        terminal::print(&about_the_run(&run))?;
    }
    let (json, report) = fetch(&access, &run).await?;
    let json: Value = serde_json::from_slice(&json)?;
    let most = if arguments.all { usize::MAX } else { ROWS_SHOWN };
    arguments.output.print(&json, || [about_the_network(&report, most), about_the_disks(&report, most)].concat())
}

/// Downloads a job's report, and returns it both as it is and as it is understood.
pub async fn fetch(access: &Access, run: &Run) -> Result<(Vec<u8>, Report)> {
    let found = report::find(run).context("there is no report")?;
    let read = async {
        let mut content = tempfile::tempfile()?;
        download(access, &run.namespace, found.file, &mut content).await?;
        content.rewind()?;
        let mut json = Vec::new();
        content.read_to_end(&mut json)?;
        Report::parse(&json).map(|report| (json, report))
    };
    read.await.with_context(|| format!("cannot read {}", found.title()))
}

fn about_the_run(run: &Run) -> Vec<Line> {
    let mut lines =
        vec![plain(format!("Sample:  {}", cell(run.sample_name()))), plain(format!("SHA-256: {}", cell(run.sha256())))];
    lines.extend(run.profile.as_ref().map(|profile| plain(format!("Profile: {profile}"))));
    lines.push(match &run.message {
        Some(message) => (Tone::Warning, format!("Job:     {}: {message}", run.result())),
        None => plain(format!("Job:     {}", run.result())),
    });
    lines.extend(account::of(run).into_iter().flat_map(about_a_stage));
    lines
}

fn about_a_stage(Account { heading, events, gaps, .. }: Account) -> Vec<Line> {
    let mut lines = vec![plain(""), (Tone::Heading, heading)];
    lines.extend(events.is_empty().then(|| (Tone::Warning, format!("  {}", account::NOT_STARTED))));
    lines.extend(events.iter().map(|event| plain(format!("  {:>6}  {}", event.after, event.what))));
    lines.extend(gaps.iter().map(|gap| (Tone::Warning, format!("  {gap}"))));
    lines
}

fn about_the_network(report: &Report, most: usize) -> Vec<Line> {
    let (contacts, mut lines) = (report.contacts(), vec![plain(""), (Tone::Heading, report.network_heading())]);
    if !contacts.is_empty() {
        lines.extend(table(["KIND", "TIMES", "TARGET"], contacts.iter().take(most).map(Contact::cells)));
    }
    lines.extend(the_rest(contacts.len(), most));
    lines
}

fn the_rest(count: usize, most: usize) -> Option<Line> {
    (count > most).then(|| plain(format!("…and {}; see --all", counted(count - most, "other"))))
}

fn about_the_disks(report: &Report, most: usize) -> Vec<Line> {
    let (files, has_one_volume) = (Vec::from_iter(report.files_of_the_sample()), report.has_one_volume());
    let mut lines = vec![plain(""), (Tone::Heading, report.files_heading())];
    if !files.is_empty() {
        lines.extend(table(
            ["CHANGE", "SIZE", "SHA256", "PATH"],
            files.iter().take(most).map(|file| row(file, has_one_volume)),
        ));
    }
    lines.extend(the_rest(files.len(), most));
    let matches =
        Vec::from_iter(report.yara.iter().map(|found| (Tone::Bad, format!("  {} matches {}", found.rule, found.path))));
    let unexamined =
        Vec::from_iter(report.not_examined.iter().map(|gap| (Tone::Warning, format!("  {}: {}", gap.what, gap.why))));
    for (heading, section) in [("YARA", matches), ("Not examined", unexamined)] {
        if !section.is_empty() {
            lines.extend([plain(""), (Tone::Heading, heading.into())].into_iter().chain(section));
        }
    }
    lines
}

fn row(file: &ChangedFile, has_one_volume: bool) -> [String; 4] {
    let [change, size, sha256, path] = file.cells(has_one_volume);
    [change, size, sha256.chars().take(16).collect(), path]
}
