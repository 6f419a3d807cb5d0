//! A run's outputs: those that can be downloaded, and those that are not whole.

use crate::api::files::File;
use crate::api::is_name;
use crate::model::files;
use crate::model::frames::{Frame, Index, MOST_FRAMES};
use crate::model::run::Run;
use anyhow::Result;
use serde::Serialize;
use std::io::{BufReader, Read};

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

/// Reads an index of screenshots, and returns its frames as the files that they are saved as.
pub fn frames(index: impl Read) -> Result<Vec<File>> {
    let Index { frames } = serde_json::from_reader(BufReader::new(index))?;
    let file = |(frame, number): (Frame, usize)| File {
        name: format!("{}.{number:03}.png", files::SCREENSHOTS),
        sha256: frame.sha256,
        bytes: frame.bytes,
        ..File::default()
    };
    Ok(frames.into_iter().zip(1..=MOST_FRAMES).map(file).collect())
}

/// Returns a sentence for each output that is missing, cut or incomplete. Each begins with `STAGE/NAME`.
pub fn gaps(run: &Run) -> Vec<String> {
    let stages = run.shown_stages();
    stages.flat_map(|stage| files::gaps(stage).into_iter().map(|gap| format!("{}/{gap}", stage.name))).collect()
}
