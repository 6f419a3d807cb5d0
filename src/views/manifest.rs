//! `manifest.json`, which tells whoever gets a download where its files came from. The Python package writes the same.

use super::outputs::{Evidence, evidence};
use crate::model::run::{Run, RunStage};
use serde_json::{Value, json};

pub const NAME: &str = "manifest.json";
const VERSION: u32 = 1;

/// Lists every output of the run, and the `frames` of its screenshots. `is_saved` says which the download has.
pub fn of(run: &Run, frames: &[Evidence], is_saved: impl Fn(&str) -> bool) -> Value {
    let stage = |RunStage { shown, pool, .. }: &RunStage| {
        json!({"name": shown.name, "pool": pool, "phase": shown.phase, "reason": shown.reason, "template": shown.template,
            "startTime": shown.start_time, "completionTime": shown.completion_time, "exitCode": shown.exit_code, "observed": shown.observed})
    };
    let stored = evidence(run).into_iter().chain(frames.iter().copied()).map(|evidence @ Evidence { file, .. }| {
        let path = evidence.title();
        json!({"saved": is_saved(&path), "path": path, "sha256": file.sha256, "bytes": file.bytes, "state": file.state(), "cause": file.incomplete})
    });
    let missing = run.shown_stages().flat_map(|shown| {
        shown.missing_files.iter().map(|file| {
            let path = format!("{}/{}", shown.name, file.name);
            json!({"saved": false, "path": path, "sha256": null, "bytes": null, "state": "missing", "cause": file.message})
        })
    });
    json!({
        "version": VERSION,
        "namespace": run.namespace,
        "job": run.job,
        "analysisId": run.analysis_id,
        "attempt": run.attempt,
        "profile": run.profile,
        "sample": {"sha256": run.sha256().map(str::to_lowercase), "name": run.sample_name()},
        "phase": run.phase,
        "reason": run.reason,
        "message": run.message,
        "startTime": run.start_time,
        "completionTime": run.completion_time,
        "stages": Value::from_iter(run.stages.iter().map(stage)),
        "files": Value::from_iter(stored.chain(missing)),
    })
}

/// Adds the files that an earlier download of the run has saved, if they are still there.
pub fn keep_saved(manifest: &mut Value, earlier: &Value, is_there: impl Fn(&str) -> bool) {
    let (Some(files), Some(earlier)) = (manifest["files"].as_array_mut(), earlier["files"].as_array()) else { return };
    for saved in earlier.iter().filter(|file| file["saved"] == true && file["path"].as_str().is_some_and(&is_there)) {
        match files.iter_mut().find(|file| file["path"] == saved["path"]) {
            Some(file) if file["sha256"] == saved["sha256"] => file["saved"] = true.into(),
            Some(_) => {}
            None => files.push(saved.clone()),
        }
    }
    files.sort_by_key(|file| file["state"] == "missing");
}

/// Returns whether a manifest, and another that is later, are of one run. A replay counts as the run that it shows.
pub fn is_same_run(one: &Value, other: &Value) -> bool {
    let agree = |path: &str| one.pointer(path) == other.pointer(path);
    let began = "/stages/0/startTime";
    agree("/version")
        && agree("/analysisId")
        && (agree(began) || (agree("/job") && one.pointer(began).is_none_or(Value::is_null)))
}
