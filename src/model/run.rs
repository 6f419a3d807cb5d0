//! A run is the account of one job. It is the same whether it is taken from the job, or from history once the job is gone.

use super::files::{REPORT, SCREENSHOTS};
use crate::api::conditions::Time;
use crate::api::files::MissingFile;
use crate::api::job::{AnalysisJob, Phase, Sample, Stage, StageStatus};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// The cause that an output has if nobody came to ask for it.
pub const NEVER_READ: &str = "the lease ended before it was read";

#[skip_serializing_none]
#[derive(Serialize, Deserialize, Clone, Debug, Default)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub namespace: String,
    pub job: String,
    pub uid: Option<String>,
    pub analysis_id: Option<String>,
    pub attempt: i32,
    pub profile: Option<String>,
    pub sample: Option<Sample>,
    pub phase: Option<Phase>,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub start_time: Option<Time>,
    pub completion_time: Option<Time>,
    pub erased: Option<Erased>,
    #[serde(default)]
    pub stages: Vec<RunStage>,
}

#[derive(Serialize, Deserialize, Clone, Debug)]
pub struct RunStage {
    #[serde(flatten)]
    pub shown: StageStatus,
    pub pool: String,
    #[serde(default)]
    pub detonates: bool,
    /// Whether the stage reads disks, and is to write a report.
    #[serde(default)]
    pub examines: bool,
}

/// Who had a sample erased, and when.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Erased {
    pub user: String,
    pub time: Time,
}

/// What history keeps of a stage's spec. It is stored, so a field that is added needs a default.
#[derive(Serialize, Deserialize)]
pub struct Outline {
    name: String,
    pool: String,
    detonates: bool,
    examines: bool,
    outputs: Vec<String>,
}

impl Outline {
    pub fn of(stage: &Stage) -> Self {
        let outputs = stage.all_outputs().map(|output| &*output.name).chain(stage.screenshots.map(|_| SCREENSHOTS));
        Self {
            name: stage.name.clone(),
            pool: stage.pool.clone(),
            detonates: stage.detonate.is_some(),
            examines: !stage.disks.is_empty() && stage.outputs.iter().any(|output| output.name == REPORT),
            outputs: outputs.map(Into::into).collect(),
        }
    }

    fn with(self, shown: Option<StageStatus>) -> RunStage {
        let Self { name, pool, detonates, examines, .. } = self;
        RunStage { shown: StageStatus { name, ..shown.unwrap_or_default() }, pool, detonates, examines }
    }
}

impl Run {
    pub fn of(job: &AnalysisJob) -> Self {
        let status = job.status.clone().unwrap_or_default();
        let mut shown = status.stages.into_iter();
        Self {
            namespace: job.namespace().unwrap_or_default(),
            job: job.name_any(),
            uid: job.uid(),
            analysis_id: status.analysis_id,
            attempt: job.spec.attempt,
            profile: job.spec.profile.clone(),
            sample: job.spec.sample.clone(),
            phase: status.phase,
            reason: status.reason,
            message: status.message,
            start_time: status.start_time,
            completion_time: status.completion_time,
            erased: None,
            stages: job.spec.stages.iter().map(|stage| Outline::of(stage).with(shown.next())).collect(),
        }
    }

    /// Adds what history has no rows for: the stages that were not reached, and the outputs that were never read.
    pub fn completed_by(self, outlines: Vec<Outline>) -> Self {
        let stage = |outline: Outline| {
            let reached = self.stages.iter().find(|stage| stage.shown.name == outline.name);
            let skipped = StageStatus { phase: self.is_finished().then_some(Phase::Skipped), ..StageStatus::default() };
            let mut shown = reached.map_or(skipped, |stage| stage.shown.clone());
            let is_listed = |name: &String| {
                shown
                    .files
                    .iter()
                    .map(|file| &file.name)
                    .chain(shown.missing_files.iter().map(|file| &file.name))
                    .any(|listed| listed == name)
            };
            let had_its_chance = shown.start_time.is_some() && shown.completion_time.is_some() && self.erased.is_none();
            let unread = outline.outputs.iter().filter(|name| had_its_chance && !is_listed(name));
            let unread =
                Vec::from_iter(unread.map(|name| MissingFile { name: name.clone(), message: NEVER_READ.into() }));
            shown.missing_files.extend(unread);
            outline.with(Some(shown))
        };
        Self { stages: outlines.into_iter().map(stage).collect(), ..self }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Some(Phase::Succeeded | Phase::Failed))
    }

    /// Returns the reason for which the job waits or has failed, or else its phase.
    pub fn result(&self) -> String {
        self.reason.clone().or(self.phase.map(|phase| format!("{phase:?}"))).unwrap_or("Submitted".into())
    }

    pub fn sha256(&self) -> Option<&str> {
        self.sample.as_ref()?.sha256.as_deref()
    }

    pub fn sample_name(&self) -> Option<&str> {
        self.sample.as_ref()?.name.as_deref()
    }

    pub fn shown_stages(&self) -> impl Iterator<Item = &StageStatus> {
        self.stages.iter().map(|stage| &stage.shown)
    }
}

impl std::fmt::Display for Erased {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "erased by {} at {:.0}", self.user, self.time.0)
    }
}
