//! The outputs of a job that are not whole.

use crate::api::job::AnalysisJob;

/// A sentence for each, which begins with `STAGE/NAME`.
pub fn of(job: &AnalysisJob) -> Vec<String> {
    let mut gaps = Vec::new();
    for stage in job.status.iter().flat_map(|status| &status.stages) {
        let missing = stage.missing_files.iter().map(|file| (&file.name, format!("is missing: {}", file.message)));
        let partial = stage.files.iter().filter(|file| file.truncated).map(|file| {
            (
                &file.name,
                file.incomplete.as_ref().map_or("was cut at its limit".into(), |why| format!("is incomplete: {why}")),
            )
        });
        gaps.extend(missing.chain(partial).map(|(name, gap)| format!("{}/{name} {gap}", stage.name)));
    }
    gaps
}
