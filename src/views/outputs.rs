//! A job's outputs: those that can be downloaded, and those that are not whole.

use crate::api::files::File;
use crate::api::is_name;
use crate::api::job::AnalysisJob;
use serde::Serialize;

#[derive(Serialize, Clone, Copy)]
pub struct Evidence<'a> {
    pub stage: &'a str,
    #[serde(flatten)]
    pub file: &'a File,
}

impl Evidence<'_> {
    pub fn title(&self) -> String {
        format!("{}/{}", self.stage, self.file.name)
    }
}

/// Names become paths, so one that is no plain word is left out, whoever wrote it into the status.
pub fn evidence(job: &AnalysisJob) -> Vec<Evidence<'_>> {
    let stages = job.status.iter().flat_map(|status| &status.stages);
    let files = stages.flat_map(|stage| stage.files.iter().map(|file| Evidence { stage: &stage.name, file }));
    files.filter(|evidence| is_name(evidence.stage) && is_name(&evidence.file.name)).collect()
}

/// A sentence for each output that is missing, cut or incomplete. It begins with `STAGE/NAME`.
pub fn gaps(job: &AnalysisJob) -> Vec<String> {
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
