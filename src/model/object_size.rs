//! How a job shares out the 1.5 MiB that etcd allows an object. A job whose status cannot be written could never end.
//!
//! Annotations can take 256 KiB, the spec 800 KiB, and the status 400 KiB.

use super::text::abridged;
use crate::api::job::{AnalysisJobSpec, AnalysisJobStatus, StageStatus};
use serde::Serialize;

const SPEC_BYTES: usize = 800 << 10;
const STATUS_BYTES: usize = 400 << 10;

/// Returns a value's size as Kubernetes stores it. Kubernetes escapes a few characters that `serde_json` does not.
fn stored_size(value: &impl Serialize) -> usize {
    let json = serde_json::to_string(value).unwrap_or_default();
    json.len() + 5 * json.matches(['<', '>', '&', '\u{2028}', '\u{2029}']).count()
}

pub fn fault_in_size(spec: &AnalysisJobSpec) -> Option<String> {
    let size = stored_size(spec);
    (size > SPEC_BYTES).then(|| {
        format!(
            "the spec takes {} KiB as JSON, and only {} leave room for its status; upload long texts, and name them by sha256",
            size.div_ceil(1024),
            SPEC_BYTES >> 10
        )
    })
}

/// Shortens the longest texts until the status fits. Every file and every cause stays listed.
pub fn fit(mut status: AnalysisJobStatus) -> AnalysisJobStatus {
    for longest in [2048, 1024, 512, 256, 128, 64, 32, 16] {
        if stored_size(&status) <= STATUS_BYTES {
            break;
        }
        status.stages.iter_mut().for_each(|stage| shorten(stage, longest));
    }
    status
}

fn shorten(stage: &mut StageStatus, longest: usize) {
    if let Some(output) = &mut stage.output {
        for stream in [&mut output.stdout, &mut output.stderr] {
            let start = stream.ceil_char_boundary(stream.len().saturating_sub(longest));
            output.truncated |= start > 0;
            stream.drain(..start);
        }
    }
    let missing = stage.missing_files.iter_mut().map(|file| &mut file.message);
    let incomplete = stage.files.iter_mut().filter_map(|file| file.incomplete.as_mut());
    let observed = stage.observed.iter_mut().filter_map(|observation| observation.message.as_mut());
    missing
        .chain(incomplete)
        .chain(observed)
        .chain(&mut stage.after_message)
        .for_each(|message| *message = abridged(message, longest));
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn the_largest_status_fits_whatever_a_guest_says() {
        for character in ["a", "\0", "<", "😀"] {
            let (name, tail) = ("n".repeat(63), character.repeat(4096 / character.len()));
            let file = json!({"name": name, "sha256": "0".repeat(64), "bytes": i64::MAX, "truncated": true, "incomplete": character.repeat(600)});
            let stage = json!({
                "name": name, "files": vec![file; 39], "output": {"stdout": tail, "stderr": tail, "truncated": false},
                "consoles": vec![json!({"user": "u".repeat(253), "time": "2000-01-01T00:00:00Z"}); 20],
                "observed": vec![json!({"type": "AgentSilent", "time": "2000-01-01T00:00:00Z", "message": character.repeat(500)}); 14],
                "addresses": vec![json!({"ip": "f".repeat(39), "mac": "f".repeat(17)}); 16],
            });
            let status = fit(serde_json::from_value(json!({"stages": vec![stage; 16]})).unwrap());
            assert!(stored_size(&status) <= STATUS_BYTES, "{character:?}: {}", stored_size(&status));
            assert!(
                status.stages.iter().all(|stage| stage.files.len() == 39 && stage.output.as_ref().unwrap().truncated)
            );
        }
    }
}
