//! What people and workers ask of a stage through its `finish` annotation.

use crate::api::job::{AnalysisJob, finish_annotation};

pub const SUCCEEDED: &str = "succeeded";
pub const SKIP_REST: &str = "skip-rest";
pub const FAILED: &str = "failed";
/// Ends the job, but has the stage's outputs read first.
pub const STOPPED: &str = "stopped";
/// Cancels the job: its VMs are destroyed at once.
pub const RELEASED: &str = "released";

/// Returns the stage's `finish` annotation, trimmed and in lower case.
pub fn request(job: &AnalysisJob, stage: &str) -> Option<String> {
    job.annotation(&finish_annotation(stage)).map(|value| value.trim().to_lowercase())
}

pub fn is_asked(job: &AnalysisJob, stage: &str, value: &str) -> bool {
    request(job, stage).as_deref() == Some(value)
}
