//! `sandpool report` shows what a sample did.

use crate::api::job::StageStatus;
use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::{self, Line, Output, Tone, cell, counted, plain, span, table};
use crate::cli::shared::transfer::download;
use crate::kubernetes::access::Access;
use crate::model::files;
use crate::model::run::Run;
use crate::model::text::abridged;
use crate::model::timing::between;
use crate::views::network::{Contact, Network};
use crate::views::observed;
use crate::views::report::{self, ChangedFile, Report};
use anyhow::{Context, Result};
use indicatif::HumanBytes;
use serde_json::Value;
use std::io::{BufReader, Seek};

const ROWS_SHOWN: usize = 100;

/// Show what a sample did: what was observed, whom it tried to reach, and which files changed
#[derive(clap::Args)]
#[command(after_help = "With -o json it prints the whole report, as docs/report.md describes it.
The changed files are in the job's outputs, each under its SHA-256: see sandpool get.

Examples:
  sandpool report invoice-exe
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
    let run = cluster.run(&kube, &access, &arguments.job).await?;
    // What was observed is worth showing even if there is no report.
    if arguments.output.is_text() {
        terminal::print(&about_the_run(&run))?;
    }
    let (json, report) = fetch(&access, &run).await?;
    let most = if arguments.all { usize::MAX } else { ROWS_SHOWN };
    arguments.output.print(&json, || [about_the_network(&report, most), about_the_disks(&report, most)].concat())
}

/// Downloads a job's report, and returns it both as it is and as it is understood.
pub async fn fetch(access: &Access, run: &Run) -> Result<(Value, Report)> {
    let found = report::find(run).context("there is no report")?;
    let read = async {
        let mut content = tempfile::tempfile()?;
        download(access, &run.namespace, found.file, &mut content).await?;
        content.rewind()?;
        let json = serde_json::from_reader(BufReader::new(content)).context("it is not JSON")?;
        Report::of(&json).map(|report| (json, report))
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
    lines.extend(observed::stages_of_note(run).into_iter().flat_map(about_a_stage));
    lines
}

fn about_a_stage(stage: &StageStatus) -> Vec<Line> {
    let template =
        stage.template.as_ref().map(|template| format!(", on template {} ({})", template.vmid, template.fingerprint));
    let mut lines =
        vec![plain(""), (Tone::Heading, format!("Observed in stage {}{}", stage.name, template.unwrap_or_default()))];
    match stage.observed.first() {
        None => lines.push((Tone::Warning, "  The sample has not been seen to start.".into())),
        Some(first) => lines.extend(stage.observed.iter().map(|observation| {
            plain(format!(
                "  {:>6}  {}",
                span(between(first.time.0, observation.time.0)),
                observed::describe(observation)
            ))
        })),
    }
    lines.extend(files::gaps(stage).iter().map(|gap| (Tone::Warning, format!("  {gap}"))));
    lines
}

fn about_the_network(report: &Report, most: usize) -> Vec<Line> {
    let Some(contacts) = report.network.as_ref().map(Network::contacts) else {
        return vec![plain(""), (Tone::Heading, "Network: not recorded".into())];
    };
    let mut lines = vec![plain(""), (Tone::Heading, format!("Network: {}", counted(contacts.len(), "contact")))];
    if !contacts.is_empty() {
        let row = |contact: &Contact| [abridged(&contact.kind, 12), contact.count.to_string(), contact.target.clone()];
        lines.extend(table(["KIND", "TIMES", "TARGET"], contacts.iter().take(most).map(row)));
    }
    lines.extend(the_rest(contacts.len(), most));
    lines
}

fn the_rest(count: usize, most: usize) -> Option<Line> {
    (count > most).then(|| plain(format!("…and {}; see --all", counted(count - most, "other"))))
}

fn about_the_disks(report: &Report, most: usize) -> Vec<Line> {
    let (counts, files) = (report.counts, Vec::from_iter(report.files_of_the_sample()));
    let heading = format!("Files: {} created, {} changed, {} deleted", counts.created, counts.changed, counts.deleted);
    let mut lines = vec![plain(""), (Tone::Heading, heading)];
    let has_one_volume =
        files.windows(2).all(|pair| (&pair[0].stage, &pair[0].volume) == (&pair[1].stage, &pair[1].volume));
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
    let size = match (&*file.kind, file.bytes) {
        ("file" | "stream", bytes) => cell(bytes.map(HumanBytes)),
        (kind, _) => kind.into(),
    };
    let sha256 = file.sha256.as_ref().map(|sha256| sha256.chars().take(16).collect::<String>());
    let is_lost = !file.saved && file.change != "deleted" && matches!(&*file.kind, "file" | "stream");
    let place = if has_one_volume { String::new() } else { format!("{} {}: ", file.stage, file.volume) };
    let target = file.target.as_ref().map(|target| format!(" -> {target}")).unwrap_or_default();
    let path = format!("{place}{}{target}{}", file.path, if is_lost { " (not saved)" } else { "" });
    // One long field would widen every row.
    [abridged(&file.change, 12), abridged(&size, 12), cell(sha256), path]
}
