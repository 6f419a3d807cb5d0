//! What a stage's guest was seen to do, in words.

use crate::api::detonation::{Observation, Observed};
use crate::api::job::{AnalysisJob, StageStatus};

pub fn describe(observation: &Observation) -> String {
    let what = match (observation.what, observation.exit_code) {
        (Observed::Started, _) if observation.message.is_some() => "counts as started".into(),
        (Observed::Started, _) => "started".into(),
        (Observed::Exited, Some(code)) => format!("exited with {code}"),
        (Observed::Exited, None) => "exited".into(),
        (Observed::Restarted, _) => "the guest restarted".into(),
        (Observed::PoweredOff, _) => "the guest powered off".into(),
        (Observed::AgentSilent, _) => "the guest agent fell silent".into(),
        (Observed::DiskFull, _) => "a disk was full".into(),
    };
    observation.message.as_ref().map_or(what.clone(), |message| format!("{what} ({message})"))
}

pub fn in_one_line(observed: &[Observation]) -> String {
    Vec::from_iter(observed.iter().map(describe)).join(", ")
}

/// Returns the status of each stage that detonates, or whose guest did more than run a command.
pub fn stages_of_note(job: &AnalysisJob) -> Vec<&StageStatus> {
    let is_odd = |observation: &Observation| !matches!(observation.what, Observed::Started | Observed::Exited);
    let stages = job.spec.stages.iter().zip(job.status.iter().flat_map(|status| &status.stages));
    stages
        .filter(|(spec, shown)| spec.detonate.is_some() || shown.observed.iter().any(is_odd))
        .map(|(_, shown)| shown)
        .collect()
}

/// Whether every stage that detonates has started the sample. It is `None` for a job that has no such stage.
pub fn has_started(job: &AnalysisJob) -> Option<bool> {
    let shown = |position: usize| job.status.as_ref()?.stages.get(position);
    let has_started = |stage: &StageStatus| stage.observed.iter().any(|seen| seen.what == Observed::Started);
    let detonations = job.spec.stages.iter().enumerate().filter(|(_, stage)| stage.detonate.is_some());
    detonations.map(|(position, _)| shown(position).is_some_and(has_started)).reduce(|earlier, this| earlier && this)
}
