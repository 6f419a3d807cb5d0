//! What a stage's guest was seen to do, in words.

use crate::api::detonation::{Observation, Observed};
use crate::api::job::StageStatus;
use crate::model::run::Run;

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
pub fn stages_of_note(run: &Run) -> Vec<&StageStatus> {
    let is_odd = |observation: &Observation| !matches!(observation.what, Observed::Started | Observed::Exited);
    let of_note = run.stages.iter().filter(|stage| stage.detonates || stage.shown.observed.iter().any(is_odd));
    of_note.map(|stage| &stage.shown).collect()
}

/// Whether every stage that detonates has started the sample. It is `None` for a run that has no such stage.
pub fn has_started(run: &Run) -> Option<bool> {
    let detonations = run.stages.iter().filter(|stage| stage.detonates);
    let started = detonations.map(|stage| stage.shown.observed.iter().any(|seen| seen.what == Observed::Started));
    started.reduce(|earlier, this| earlier && this)
}
