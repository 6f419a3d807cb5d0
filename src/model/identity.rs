//! What makes two stages, or two VMs, the same. Both forms are stored, and compared across releases:
//! a field that is added must leave them unchanged while it is unset.

use crate::api::job::{AnalysisJobSpec, Stage};
use crate::api::pool::{Node, TemplateBuild, VmPoolSpec};
use serde_json::json;

/// Replaces each NUL in a text, since PostgreSQL cannot store that character.
pub fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

/// Returns a job's sample as it is recorded: its SHA-256 and its name.
pub fn sample(spec: &AnalysisJobSpec) -> (Option<String>, Option<String>) {
    let Some(sample) = &spec.sample else { return (None, None) };
    (sample.sha256.as_deref().map(str::to_lowercase), sample.name.as_deref().map(storable))
}

/// Returns what a later job must repeat to be shown this stage's record. The hash of it is the stage's fingerprint.
pub fn of_stage(spec: &AnalysisJobSpec, stage: &Stage) -> String {
    let (sha256, name) = sample(spec);
    json!([sha256, name, work_of(stage)]).to_string()
}

/// Returns the stage without its hold, which changes nothing of what the stage does.
pub fn work_of(stage: &Stage) -> Stage {
    Stage { hold: None, ..stage.clone() }
}

/// Returns the pool's revision. A VM of any other revision is outdated.
pub fn revision(spec: &VmPoolSpec, templates: &[TemplateBuild]) -> String {
    let mut nodes = Vec::from_iter(spec.nodes.iter().map(|node| Node { paused: false, ..node.clone() }));
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    let mut parts = vec![json!(spec.template), json!(nodes), json!(spec.readiness.until)];
    parts.extend(spec.private_network().map(|private| json!(private.bridge)));
    parts.extend(templates.iter().map(|template| json!(template.fingerprint)));
    json!(parts).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::Value;

    const WORLD: &str = include_str!("../../tests/released/format-1/world.json");
    const DATABASE: &str = include_str!("../../tests/released/format-1/database.sql");

    fn released<T: serde::de::DeserializeOwned>(kind: &str) -> Vec<T> {
        let world: Value = serde_json::from_str(WORLD).unwrap();
        let objects = world["objects"].as_array().unwrap().iter().filter(|object| object["kind"] == kind);
        objects.map(|object| serde_json::from_value(object["spec"].clone()).unwrap()).collect()
    }

    #[test]
    fn fingerprints_are_those_that_format_1_stored() {
        let jobs: Vec<AnalysisJobSpec> = released("AnalysisJob");
        assert!(jobs.len() >= 4);
        for identity in jobs.iter().flat_map(|job| job.stages.iter().map(|stage| of_stage(job, stage))) {
            let fingerprint = crate::model::digest::sha256(&identity);
            assert!(DATABASE.contains(&fingerprint), "{identity}");
        }
    }
}
