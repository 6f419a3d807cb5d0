//! What people and workers ask of a stage through its `finish` annotation.

use super::text::brief;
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

/// Returns the annotation that names who asked for a stop or a release. A policy lets users set it only to their own name.
pub fn author_annotation(request: &str) -> String {
    format!("sandpool.dev/{request}-by")
}

/// Returns "by hand", and who did it if the job says so.
pub fn by_whom(job: &AnalysisJob, request: &str) -> String {
    let author = job.annotation(&author_annotation(request));
    author.map_or("by hand".into(), |user| format!("by hand ({})", brief(user)))
}

pub fn is_asked(job: &AnalysisJob, stage: &str, value: &str) -> bool {
    request(job, stage).as_deref() == Some(value)
}
