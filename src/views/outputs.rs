//! A run's outputs: those that can be downloaded, and those that are not whole.

use crate::api::files::File;
use crate::api::is_name;
use crate::model::files;
use crate::model::run::Run;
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

/// Returns the run's stored outputs. Names become paths, so an output whose name or stage is not a plain name is
/// left out, whoever wrote it into the status.
pub fn evidence(run: &Run) -> Vec<Evidence<'_>> {
    let stages = run.shown_stages();
    let files = stages.flat_map(|stage| stage.files.iter().map(|file| Evidence { stage: &stage.name, file }));
    files.filter(|evidence| is_name(evidence.stage) && is_name(&evidence.file.name)).collect()
}

/// Returns a sentence for each output that is missing, cut or incomplete. Each begins with `STAGE/NAME`.
pub fn gaps(run: &Run) -> Vec<String> {
    let stages = run.shown_stages();
    stages.flat_map(|stage| files::gaps(stage).into_iter().map(|gap| format!("{}/{gap}", stage.name))).collect()
}
