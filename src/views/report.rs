//! The report that `sandpool-examine` writes. It describes a sample's doings and was made beside them, so it is hostile input.

use super::network::Network;
use super::outputs::{Evidence, evidence};
use crate::api::job::{Phase, StageStatus};
use crate::model::files::REPORT;
use crate::model::run::Run;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const VERSION: u64 = 1;
const MOST_BYTES: i64 = 16 << 20;

/// The parts of a report that are shown. Whatever the job's status says too is taken from there.
#[derive(Deserialize, Debug)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub counts: Counts,
    pub files: Vec<ChangedFile>,
    /// What the gateway saw, if the examiner was given that.
    pub network: Option<Network>,
    pub yara: Vec<Match>,
    pub not_examined: Vec<NotExamined>,
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Counts {
    pub created: u32,
    pub changed: u32,
    pub deleted: u32,
}

#[derive(Deserialize, Debug)]
pub struct ChangedFile {
    pub stage: String,
    pub volume: String,
    pub path: String,
    pub change: String,
    pub kind: String,
    pub bytes: Option<u64>,
    pub sha256: Option<String>,
    pub saved: bool,
    pub target: Option<String>,
    /// Whether sandpool itself made the file.
    pub own: bool,
}

#[derive(Deserialize, Debug)]
pub struct Match {
    pub rule: String,
    pub path: String,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct NotExamined {
    pub what: String,
    pub why: String,
}

impl Counts {
    pub fn total(self) -> usize {
        [self.created, self.changed, self.deleted].iter().map(|count| *count as usize).sum()
    }
}

impl Report {
    pub fn of(json: &Value) -> Result<Self> {
        match json["version"].as_u64() {
            Some(VERSION) => Self::deserialize(json).context("it is not as docs/report.md describes"),
            Some(version) => bail!("it has version {version}, and this sandpool reads {VERSION}; use a newer sandpool"),
            None => bail!("it has no version, so it is not from sandpool-examine"),
        }
    }

    pub fn files_of_the_sample(&self) -> impl Iterator<Item = &ChangedFile> {
        self.files.iter().filter(|file| !file.own)
    }
}

/// Returns the last stage that reads disks and has a report among its outputs.
pub fn examining_stage(run: &Run) -> Option<&StageStatus> {
    run.stages.iter().rfind(|stage| stage.examines).map(|stage| &stage.shown)
}

/// Returns the stored file that is a run's report, or an error that says why there is none.
pub fn find(run: &Run) -> Result<Evidence<'_>> {
    let shown =
        examining_stage(run).context("no stage has disks and an output named report; see examples/profiles.yaml")?;
    let stage = &shown.name;
    if let Some(found) = evidence(run).into_iter().find(|found| found.stage == stage && found.file.name == REPORT) {
        ensure!(!found.file.truncated, "{} is not whole", found.title());
        ensure!(
            found.file.bytes <= MOST_BYTES,
            "{} is larger than a report can be; download it with sandpool get",
            found.title()
        );
        return Ok(found);
    }
    match (shown.phase, shown.reason.as_deref()) {
        _ if !run.is_finished() => bail!("stage {stage} has not made it yet"),
        (Some(Phase::Skipped) | None, _) => bail!("stage {stage} did not run"),
        (_, reason) => {
            bail!("stage {stage} did not make it{}", reason.map(|reason| format!(" ({reason})")).unwrap_or_default())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_a_whole_report_of_a_known_version_is_read() {
        let counts = json!({"created": u32::MAX, "changed": 1, "deleted": 0});
        let whole = json!({"version": 1, "counts": counts, "files": [], "yara": [], "notExamined": [], "later": 1});
        assert_eq!(Report::of(&whole).unwrap().counts.total(), 1 << 32);
        for (json, why) in
            [(json!({"version": 2}), "version 2"), (json!([]), "no version"), (json!({"version": 1}), "not as")]
        {
            assert!(Report::of(&json).unwrap_err().to_string().contains(why), "{json}");
        }
    }
}
