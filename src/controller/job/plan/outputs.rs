//! Which of a stage's outputs is to be read next, and what those that are missing do to its verdict.

use super::CommandResult;
use crate::api::files::{MissingFile, OutputFile};
use crate::api::job::Stage;
use crate::model::files::{SCREENSHOTS, STREAMS};
use crate::model::pace::left;
use crate::model::reasons::{Failure, Wait};
use crate::store::stages::{Ending, Gathered, Outcome, StageRow};
use std::time::Duration;

const DEFAULT_SECONDS: i32 = 300;

#[derive(Debug, PartialEq)]
pub enum Wanted {
    /// The report of the command had all of this stream.
    Known {
        name: String,
        text: String,
    },
    InGuest(OutputFile),
    Screenshots,
}

impl Wanted {
    pub fn name(&self) -> &str {
        match self {
            Self::Known { name, .. } | Self::InGuest(OutputFile { name, .. }) => name,
            Self::Screenshots => SCREENSHOTS,
        }
    }
}

/// Whether there is anything to read before a stage lets go of its VM.
pub fn are_due(stage: &Stage, row: &StageRow, verdict: &Ending, has_store: bool) -> bool {
    !stage.outputs.is_empty() || stage.screenshots.is_some() || (has_store && !streams(row, verdict).is_empty())
}

fn streams(row: &StageRow, verdict: &Ending) -> Vec<Wanted> {
    let Some(ticket) = row.command_ticket.as_ref().filter(|_| verdict.reason != Some(Failure::ResultLost)) else {
        return Vec::new();
    };
    let result = verdict.result.as_deref().and_then(|json| serde_json::from_str::<CommandResult>(json).ok());
    let tails = result.and_then(|result| result.output).filter(|output| !output.truncated);
    let texts = tails.map_or([None, None], |output| [Some(output.stdout), Some(output.stderr)]);
    let wanted = |(name, text): (&str, Option<String>)| match text.filter(|text| !text.contains('\u{fffd}')) {
        Some(text) => Wanted::Known { name: name.into(), text },
        None => Wanted::InGuest(OutputFile {
            name: name.into(),
            path: format!("{}/{name}", ticket.state),
            ..OutputFile::default()
        }),
    };
    STREAMS.into_iter().zip(texts).map(wanted).collect()
}

pub fn next(stage: &Stage, row: &StageRow, verdict: &Ending) -> Option<Wanted> {
    let streams = if row.files_fault == Some(Wait::FilesNotConfigured) { Vec::new() } else { streams(row, verdict) };
    // The last frame is to show how the stage ended, so it comes first.
    let screenshots = stage.screenshots.map(|_| Wanted::Screenshots);
    let declared = stage.outputs.iter().cloned().map(Wanted::InGuest);
    screenshots.into_iter().chain(declared).chain(streams).find(|wanted| row.gathered(wanted.name()).is_none())
}

pub fn time_left(stage: &Stage, row: &StageRow) -> Duration {
    left(row.verdict_at.unwrap_or(row.now), stage.outputs_timeout_seconds.unwrap_or(DEFAULT_SECONDS), row.now)
}

/// The verdict, once every output has been tried or the VM has gone.
pub fn ending(stage: &Stage, row: &StageRow, verdict: &Ending) -> Ending {
    let is_required =
        |missing: &MissingFile| stage.outputs.iter().any(|output| output.name == missing.name && !output.optional);
    match missing(stage, row).into_iter().find(is_required) {
        Some(MissingFile { name, message }) if verdict.outcome != Outcome::Failed => {
            let failure = Ending::failure(Failure::OutputMissing, format!("output \"{name}\" is missing: {message}"));
            Ending { result: verdict.result.clone(), ..failure }
        }
        _ => verdict.clone(),
    }
}

/// Of a stage that reads no more.
pub fn missing(stage: &Stage, row: &StageRow) -> Vec<MissingFile> {
    let declared = stage.outputs.iter().map(|output| &*output.name).chain(stage.screenshots.map(|_| SCREENSHOTS));
    let untried = declared
        .filter(|name| row.gathered(name).is_none())
        .map(|name| MissingFile { name: name.into(), message: "the lease ended before it was read".into() });
    let tried = row
        .files
        .iter()
        .flatten()
        .filter_map(|file| if let Gathered::Missing(file) = file { Some(file.clone()) } else { None });
    tried.chain(untried).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::files::File;
    use serde_json::json;

    #[test]
    fn only_a_required_output_fails_a_stage_that_had_not_failed() {
        let outputs = json!([{"name": "a", "path": "a"}, {"name": "b", "path": "b", "optional": true}]);
        let stage: Stage = serde_json::from_value(json!({"name": "s", "pool": "p", "outputs": outputs})).unwrap();
        let stored = |name: &str| Gathered::Stored(File { name: name.into(), ..File::default() });
        let (good, bad) =
            (super::super::success(&stage, Outcome::SkipRest), Ending::failure(Failure::StageTimeout, ""));
        for (files, verdict, reason) in [
            (vec![stored("a")], &good, None),
            (vec![stored("b")], &good, Some(Failure::OutputMissing)),
            (vec![], &bad, Some(Failure::StageTimeout)),
        ] {
            assert_eq!(ending(&stage, &StageRow { files: Some(files), ..StageRow::default() }, verdict).reason, reason);
        }
    }
}
