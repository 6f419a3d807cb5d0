//! What `submit` and `wait` say of each sample at the end.

use super::report;
use crate::api::detonation::Observation;
use crate::api::job::Phase;
use crate::cli::shared::terminal::{Output, cell, counted, note, table};
use crate::kubernetes::access::Access;
use crate::model::run::Run;
use crate::model::text::abridged;
use crate::views::network::{Contact, Network};
use crate::views::report::{Counts, NotExamined, examining_stage};
use crate::views::{observed, outputs};
use anyhow::{Result, ensure};
use serde::Serialize;
use std::path::Path;

#[derive(Serialize, Clone, Default)]
#[serde(rename_all = "camelCase")]
pub struct Submitted {
    pub path: String,
    sha256: Option<String>,
    pub job: Option<String>,
    pub phase: Option<Phase>,
    reason: Option<String>,
    pub message: Option<String>,
    replayed: bool,
    /// The earlier file of this submission that has the same content, and whose job this is.
    pub same_as: Option<String>,
    /// The latest job that had analysed this content before.
    pub earlier_job: Option<String>,
    /// Whether the sample was started, if the job detonates it and has finished.
    started: Option<bool>,
    observed: Vec<Observation>,
    /// How many files the sample changed, if the job has a report.
    counts: Option<Counts>,
    /// The paths of those files in the guest.
    changed: Vec<String>,
    /// Whom the sample tried to reach, if a gateway recorded that.
    contacts: Option<Vec<Contact>>,
    not_examined: Vec<NotExamined>,
    /// Why a job that is to have a report has none.
    report_message: Option<String>,
    outputs: usize,
    /// The outputs that are not whole.
    gaps: Vec<String>,
    /// Where the outputs have been saved, and the path of each.
    pub folder: Option<String>,
    pub saved: Vec<String>,
}

impl Submitted {
    pub async fn of(access: &Access, path: &Path, result: Result<&Run, &anyhow::Error>) -> Self {
        let path = path.display().to_string();
        let run = match result {
            Ok(run) => run,
            Err(error) => {
                return Self {
                    path,
                    phase: Some(Phase::Failed),
                    message: Some(format!("{error:#}")),
                    ..Self::default()
                };
            }
        };
        let mut submitted = Self {
            path,
            sha256: run.sha256().map(Into::into),
            job: Some(run.job.clone()),
            phase: run.phase,
            reason: run.reason.clone(),
            message: run.message.clone(),
            replayed: run.shown_stages().any(|stage| stage.replayed),
            started: observed::has_started(run).filter(|_| run.is_finished()),
            observed: observed::stages_of_note(run).into_iter().flat_map(|stage| stage.observed.clone()).collect(),
            outputs: outputs::evidence(run).len(),
            gaps: outputs::gaps(run),
            ..Self::default()
        };
        if run.is_finished() && examining_stage(run).is_some() {
            submitted.add_report(access, run).await;
        }
        submitted
    }

    async fn add_report(&mut self, access: &Access, run: &Run) {
        match report::fetch(access, run).await {
            Ok((_, report)) => {
                self.changed = report.files_of_the_sample().map(|file| file.path.clone()).collect();
                self.contacts = report.network.as_ref().map(Network::contacts);
                (self.counts, self.not_examined) = (Some(report.counts), report.not_examined);
            }
            Err(error) => self.report_message = Some(format!("{error:#}")),
        }
    }

    fn row(&self) -> [String; 5] {
        let result = self.reason.clone().or(self.phase.map(|phase| format!("{phase:?}"))).unwrap_or("Submitted".into());
        let gaps = self.gaps.len();
        let unexamined = match &self.not_examined[..] {
            [] => None,
            few @ ([_] | [_, _] | [_, _, _]) => Some(format!(
                "not fully examined: {}",
                Vec::from_iter(few.iter().map(|gap| abridged(&gap.what, 40))).join(", ")
            )),
            many => Some(format!("{} not examined", counted(many.len(), "thing"))),
        };
        let remarks = [
            self.same_as.as_ref().map(|path| format!("the same as {path}")),
            self.message.clone().or(self.replayed.then(|| "from an earlier run".into())),
            (!self.observed.is_empty()).then(|| observed::in_one_line(&self.observed)),
            // A count of none for a sample that never ran would read as a clean result.
            self.counts
                .filter(|counts| self.started != Some(false) || counts.total() > 0)
                .map(|counts| format!("{} changed", counted(counts.total(), "file"))),
            self.contacts
                .as_ref()
                .map(Vec::len)
                .filter(|count| self.started != Some(false) || *count > 0)
                .map(|count| counted(count, "network contact")),
            unexamined,
            self.report_message.clone(),
            (gaps > 0).then(|| format!("{} missing or not whole", counted(gaps, "output"))),
            self.folder.as_ref().map(|folder| format!("saved in {folder}")),
        ];
        let remarks = Vec::from_iter(remarks.into_iter().flatten()).join("; ");
        [self.path.clone(), cell(self.job.as_ref()), result, self.outputs.to_string(), remarks]
    }
}

/// Prints the summary, and fails if any of its files or jobs has.
pub fn conclude(summary: &[Submitted], output: &Output, noun: &str) -> Result<()> {
    output.print(&summary, || table(["FILE", "JOB", "RESULT", "OUTPUTS", ""], summary.iter().map(Submitted::row)))?;
    if summary.iter().any(|submitted| submitted.counts.is_some()) {
        let only_job = summary[0].job.as_deref().filter(|_| summary.len() == 1);
        note(&format!("For what a sample did: sandpool report {}", only_job.unwrap_or("JOB")));
    }
    let failed = Vec::from_iter(summary.iter().filter(|submitted| submitted.phase == Some(Phase::Failed)));
    let hint = if failed.iter().any(|submitted| submitted.job.is_some()) { "; sandpool why JOB says more" } else { "" };
    ensure!(failed.is_empty(), "{} of {} failed{hint}", failed.len(), counted(summary.len(), noun));
    Ok(())
}
