//! What a run shows of its sample even if it has no report: whether the sample started, and what was observed.

use super::observed;
use crate::api::job::StageStatus;
use crate::model::files;
use crate::model::run::Run;
use crate::model::timing::{between, span};
use jiff::Timestamp;
use serde::Serialize;

pub const NOT_STARTED: &str = "The sample has not been seen to start.";

/// What was seen in one stage.
#[derive(Serialize)]
pub struct Account {
    pub stage: String,
    pub heading: String,
    pub events: Vec<Event>,
    /// The outputs that are not whole.
    pub gaps: Vec<String>,
}

#[derive(Serialize)]
pub struct Event {
    pub time: Timestamp,
    /// The time since the stage's first event.
    pub after: String,
    pub what: String,
}

pub fn of(run: &Run) -> Vec<Account> {
    observed::stages_of_note(run).into_iter().map(of_stage).collect()
}

fn of_stage(shown: &StageStatus) -> Account {
    let template = template(shown).map(|template| format!(", on template {template}")).unwrap_or_default();
    let events = shown.observed.iter().map(|observation| Event {
        time: observation.time.0,
        after: span(between(shown.observed[0].time.0, observation.time.0)),
        what: observed::describe(observation),
    });
    Account {
        stage: shown.name.clone(),
        heading: format!("Observed in stage {}{template}", shown.name),
        events: events.collect(),
        gaps: files::gaps(shown),
    }
}

fn template(shown: &StageStatus) -> Option<String> {
    shown.template.as_ref().map(|template| format!("{} ({})", template.vmid, template.fingerprint))
}

/// Returns the templates on which the sample ran: those of the stages that detonate, or else of all.
pub fn templates(run: &Run) -> String {
    let detonates = run.stages.iter().any(|stage| stage.detonates);
    let stages = run.stages.iter().filter(|stage| stage.detonates || !detonates);
    let mut templates = Vec::from_iter(stages.filter_map(|stage| template(&stage.shown)));
    templates.dedup();
    templates.join(", ")
}

/// Says whether the sample started, for a run that detonates it.
pub fn start(run: &Run) -> Option<&'static str> {
    Some(match (observed::has_started(run)?, run.is_finished()) {
        _ if run.erased.is_some() => return None,
        (true, _) => "The sample started.",
        (false, false) => NOT_STARTED,
        (false, true) => "The sample was not seen to start, so this run does not show that it is harmless.",
    })
}
