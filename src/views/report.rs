//! The report that `sandpool-examine` writes. It describes a sample's doings and was made beside them, so it is hostile input.

use super::network::{Contact, Network};
use super::outputs::{Evidence, evidence};
use crate::api::job::{Phase, StageStatus};
use crate::model::files::REPORT;
use crate::model::run::Run;
use crate::model::text::{abridged, counted};
use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const VERSION: u64 = 1;
const MOST_BYTES: i64 = 64 << 20;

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

impl ChangedFile {
    /// Returns the change, the size, the hash and the path, as cells of a table.
    pub fn cells(&self, has_one_volume: bool) -> [String; 4] {
        let has_content = matches!(&*self.kind, "file" | "stream");
        let size = if has_content {
            self.bytes.map_or("-".into(), |bytes| HumanBytes(bytes).to_string())
        } else {
            self.kind.clone()
        };
        let is_lost = has_content && !self.saved && self.change != "deleted";
        let place = if has_one_volume { String::new() } else { format!("{} {}: ", self.stage, self.volume) };
        let target = self.target.as_ref().map(|target| format!(" -> {target}")).unwrap_or_default();
        let path = format!("{place}{}{target}{}", self.path, if is_lost { " (not saved)" } else { "" });
        // One long field would widen every row.
        [abridged(&self.change, 12), abridged(&size, 12), abridged(self.sha256.as_deref().unwrap_or("-"), 64), path]
    }
}

impl Counts {
    pub fn total(self) -> usize {
        [self.created, self.changed, self.deleted].iter().map(|count| *count as usize).sum()
    }
}

impl Report {
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: Option<Value>,
        }
        let Head { version } = serde_json::from_slice(json).context("it is not a JSON object")?;
        match version.as_ref().and_then(Value::as_u64) {
            Some(VERSION) => serde_json::from_slice(json).context("it is not as docs/report.md describes"),
            Some(version) => bail!("it has version {version}, and this sandpool reads {VERSION}; use a newer sandpool"),
            None => bail!("it has no version, so it is not from sandpool-examine"),
        }
    }

    pub fn contacts(&self) -> Vec<Contact> {
        self.network.as_ref().map(Network::contacts).unwrap_or_default()
    }

    pub fn network_heading(&self) -> String {
        let count = self.network.as_ref().map(|network| counted(network.contacts().len(), "contact"));
        format!("Network: {}", count.unwrap_or("not recorded".into()))
    }

    /// A report does not say whether there were any rules, so no match is no finding.
    pub fn yara_heading(&self) -> String {
        match self.yara.len() {
            0 => "YARA: no match, or the profile has no rules".into(),
            count => format!("YARA: {count} found"),
        }
    }

    pub fn files_heading(&self) -> String {
        let Counts { created, changed, deleted } = self.counts;
        format!("Files: {created} created, {changed} changed, {deleted} deleted")
    }

    /// Returns whether a path alone tells the files apart.
    pub fn has_one_volume(&self) -> bool {
        let mut volumes = self.files_of_the_sample().map(|file| (&file.stage, &file.volume));
        let first = volumes.next();
        volumes.all(|volume| Some(volume) == first)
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
        (Some(Phase::Skipped), _) if run.phase == Some(Phase::Succeeded) => {
            bail!("stage {stage} did not run, since an earlier one ended the job on purpose, as by skipRestOnExitCodes")
        }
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
        assert_eq!(Report::parse(whole.to_string().as_bytes()).unwrap().counts.total(), 1 << 32);
        for (json, why) in
            [(json!({"version": 2}), "version 2"), (json!({}), "no version"), (json!({"version": 1}), "not as")]
        {
            assert!(Report::parse(json.to_string().as_bytes()).unwrap_err().to_string().contains(why), "{json}");
        }
    }
}
