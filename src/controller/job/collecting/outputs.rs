//! Which of a stage's outputs is to be read next, and what those that are missing do to its verdict.

use crate::api::files::{File, MissingFile, OutputFile};
use crate::api::job::Stage;
use crate::controller::job::step::{CommandResult, Current};
use crate::model::digest::sha256;
use crate::model::files::{SCREENSHOTS, STREAMS};
use crate::model::reasons::{Failure, Wait};
use crate::model::run::NEVER_READ;
use crate::model::timing::seconds;
use crate::store::phases::{Collecting, Ending, LeaseState, Outcome, Outputs};
use std::time::Duration;

const DEFAULT_SECONDS: i32 = 300;
/// The default for a detonated guest whose agent has stayed silent, which is most likely the sample's doing.
const SECONDS_IF_SILENT: i32 = 20;

#[derive(Debug, PartialEq)]
pub enum Wanted {
    /// A stream that the command's report had in full, so the guest need not be asked.
    Known {
        name: String,
        text: String,
    },
    /// One of the stage's `outputs`.
    Declared(OutputFile),
    OfGateway(OutputFile),
    /// A script's copy of a stream, with the SHA-256 that it must have, or else why that is not known.
    Stream(OutputFile, Result<String, &'static str>),
    Screenshots,
    /// An output that can no longer be read.
    Lost(MissingFile),
}

impl Wanted {
    pub fn name(&self) -> &str {
        match self {
            Self::Known { name, .. } | Self::Lost(MissingFile { name, .. }) => name,
            Self::Declared(output) | Self::OfGateway(output) | Self::Stream(output, _) => &output.name,
            Self::Screenshots => SCREENSHOTS,
        }
    }
}

fn streams(Collecting { command, verdict, .. }: &Collecting) -> Vec<Wanted> {
    let Some(ticket) = &command.ticket else { return Vec::new() };
    let result = verdict.result.as_deref().and_then(|json| serde_json::from_str::<CommandResult>(json).ok());
    let has_ended = result.is_some();
    let CommandResult { output, hashes, still_open, .. } = result.unwrap_or_default();
    let tails = output.map(|output| [output.stdout, output.stderr]).unwrap_or_default();
    let wanted = |(((name, text), hash), is_open): (((&str, String), Option<String>), bool)| {
        let doubt = match (has_ended, is_open) {
            (false, _) => "the command's end was not seen, so this may not be all",
            (true, true) => "it was still open when the command ended, so a child may have printed more",
            (true, false) => "the guest kept no hash of it, so it may not be what was printed",
        };
        if hash == Some(sha256(&text)) {
            return Wanted::Known { name: name.into(), text };
        }
        let path = format!("{}/{name}", ticket.state);
        Wanted::Stream(OutputFile { name: name.into(), path, ..OutputFile::default() }, hash.ok_or(doubt))
    };
    STREAMS.into_iter().zip(tails).zip(hashes).zip(still_open).map(wanted).collect()
}

/// Marks a stream's file unless it is proven to be what the command printed.
pub fn judge_stream(file: File, expected: &Result<String, &'static str>) -> File {
    let doubt = match expected {
        _ if file.truncated => None,
        Ok(hash) if *hash == file.sha256 => None,
        Ok(_) => Some("it is not what was printed: sandpool's copy in the guest was changed, or the disk was full"),
        Err(doubt) => Some(*doubt),
    };
    file.marked_incomplete(doubt.map(Into::into))
}

/// The first output that is not accounted for.
pub fn next(current @ Current { spec: stage, row, .. }: Current, collecting: &Collecting) -> Option<Wanted> {
    let has_file_store = collecting.file_store_fault != Some(Wait::FilesNotConfigured);
    let streams = if has_file_store && stage.exec.is_some() { streams(collecting) } else { Vec::new() };
    // The last frame is to show how the stage ended, so it comes first.
    let screenshots = stage.screenshots.map(|_| Wanted::Screenshots);
    let declared = stage.outputs.iter().cloned().map(Wanted::Declared);
    let of_gateway = stage.gateway.iter().flat_map(|gateway| gateway.outputs.iter().cloned().map(Wanted::OfGateway));
    let mut in_order = screenshots.into_iter().chain(declared).chain(streams).chain(of_gateway);
    let wanted = in_order.find(|wanted| !collecting.outputs.has(wanted.name()))?;
    let with_cause =
        |what: &str, cause: &Option<String>| cause.as_ref().map_or(what.into(), |cause| format!("{what}: {cause}"));
    let (lease, time_left) = match (&wanted, &row.gateway) {
        (Wanted::OfGateway(_), Some(gateway)) => (&gateway.lease, gateway_time_left(current)),
        _ => (&collecting.lease, time_left(stage, collecting)),
    };
    let message = match (&wanted, lease) {
        (Wanted::Known { .. }, _) | (Wanted::Screenshots, LeaseState::Live(_)) => return Some(wanted),
        (Wanted::Screenshots, _) if !collecting.screen.frames.is_empty() => return Some(wanted),
        (Wanted::OfGateway(_), LeaseState::Ended { message, .. }) => {
            with_cause("the gateway was gone before it was read", message)
        }
        (_, LeaseState::Ended { message, .. }) => with_cause(NEVER_READ, message),
        _ if time_left.is_zero() => with_cause("it was not read within outputsTimeoutSeconds", &collecting.delay),
        _ => return Some(wanted),
    };
    Some(Wanted::Lost(MissingFile { name: wanted.name().into(), message }))
}

/// For how much longer the guest may be asked.
pub fn time_left(stage: &Stage, collecting: &Collecting) -> Duration {
    let default =
        if stage.detonate.is_some() && collecting.watch.is_silent() { SECONDS_IF_SILENT } else { DEFAULT_SECONDS };
    left_of(stage.outputs_timeout_seconds.unwrap_or(default), collecting.asked_seconds)
}

/// For how much longer the gateway may be asked. It has time of its own, so that no sample can use that up.
pub fn gateway_time_left(Current { spec, row, .. }: Current) -> Duration {
    let limit = spec.outputs_timeout_seconds.unwrap_or_default().max(DEFAULT_SECONDS);
    left_of(limit, row.gateway.as_ref().map_or(0.0, |gateway| gateway.asked_seconds))
}

fn left_of(limit: i32, asked_seconds: f64) -> Duration {
    let left = seconds(limit).saturating_sub(Duration::try_from_secs_f64(asked_seconds).unwrap_or_default());
    // What rounding in the database has left is no time to speak of.
    if left < Duration::from_millis(1) { Duration::ZERO } else { left }
}

/// The verdict, once every output has been tried or the VM has gone.
pub fn final_verdict(stage: &Stage, outputs: &Outputs, verdict: &Ending, has_vm: bool) -> Ending {
    // While the VM is there only the guest can lose an output, and what a sample does to its guest is no failure.
    if stage.detonate.is_some() && has_vm {
        return verdict.clone();
    }
    let is_required =
        |missing: &MissingFile| stage.all_outputs().any(|output| output.name == missing.name && !output.optional);
    match missing(stage, outputs).into_iter().find(is_required) {
        Some(MissingFile { name, message }) if verdict.outcome != Outcome::Failed => {
            let failure = Ending::failure(Failure::OutputMissing, format!("output \"{name}\" is missing: {message}"));
            Ending { result: verdict.result.clone(), ..failure }
        }
        _ => verdict.clone(),
    }
}

/// The missing outputs of a stage that reads no more, including those that were never tried.
pub fn missing(stage: &Stage, outputs: &Outputs) -> Vec<MissingFile> {
    let declared = stage.all_outputs().map(|output| &*output.name).chain(stage.screenshots.map(|_| SCREENSHOTS));
    let untried = declared.filter(|name| !outputs.has(name));
    let untried = untried.map(|name| MissingFile { name: name.into(), message: NEVER_READ.into() });
    outputs.missing_files.iter().cloned().chain(untried).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_a_required_output_fails_a_stage_that_had_not_failed() {
        let outputs = json!([{"name": "a", "path": "a"}, {"name": "b", "path": "b", "optional": true}]);
        let stage: Stage = serde_json::from_value(json!({"name": "s", "pool": "p", "outputs": outputs})).unwrap();
        let stored = |name: &str| File { name: name.into(), ..File::default() };
        let (good, bad) = (Ending::of(Outcome::SkipRest), Ending::failure(Failure::StageTimeout, ""));
        for (files, verdict, reason) in [
            (vec![stored("a")], &good, None),
            (vec![stored("b")], &good, Some(Failure::OutputMissing)),
            (vec![], &bad, Some(Failure::StageTimeout)),
        ] {
            assert_eq!(final_verdict(&stage, &Outputs { files, ..Outputs::default() }, verdict, true).reason, reason);
        }
    }
}
