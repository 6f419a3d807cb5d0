//! All that a leader watches. Most jobs only wait or have finished, and those are kept as JSON, in half the memory.

use super::cache::{Cache, Form, Object, version};
use crate::api::job::{AnalysisJob, Phase};
use crate::api::pool::VmPool;
use crate::model::reasons::{Reason, Wait};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use kube::core::DeserializeGuard;
use std::sync::Arc;

#[derive(Default)]
pub struct Objects {
    pub pools: Cache<VmPool>,
    pub jobs: Cache<AnalysisJob, KeptJob>,
    pub namespaces: Cache<Namespace>,
}

/// A job, with what is asked of all jobs at once.
#[derive(Clone)]
pub struct KeptJob {
    pub phase: Option<Phase>,
    pub is_readable: bool,
    /// It has finished, or cannot be read.
    pub is_over: bool,
    pub lacks_pool: bool,
    pub priority: i32,
    pub created_at: Timestamp,
    version: i64,
    content: Content,
}

#[derive(Clone)]
enum Content {
    Whole(Object<AnalysisJob>),
    Json(Arc<str>),
}

impl Form<AnalysisJob> for KeptJob {
    fn of(object: Object<AnalysisJob>) -> Self {
        let job = object.0.as_ref().ok();
        let status = job.and_then(|job| job.status.as_ref());
        let (phase, is_over) = (status.and_then(|status| status.phase), job.is_none_or(AnalysisJob::is_finished));
        let json =
            job.filter(|_| is_over || phase == Some(Phase::Queued)).and_then(|job| serde_json::to_string(job).ok());
        Self {
            phase,
            is_readable: job.is_some(),
            is_over,
            lacks_pool: status.and_then(|status| status.reason.as_deref()) == Some(Wait::PoolNotFound.name()),
            priority: job.map_or(0, |job| job.spec.priority),
            created_at: object.creation_timestamp().map(|time| time.0).unwrap_or_default(),
            version: version(&*object),
            content: json.map_or(Content::Whole(object), |json| Content::Json(json.into())),
        }
    }

    fn object(&self) -> Option<Object<AnalysisJob>> {
        match &self.content {
            Content::Whole(object) => Some(object.clone()),
            Content::Json(json) => Some(Arc::new(DeserializeGuard(Ok(serde_json::from_str(json).ok()?)))),
        }
    }

    fn version(&self) -> i64 {
        self.version
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    #[test]
    fn a_job_comes_back_as_it_was_kept() {
        let world: Value = serde_json::from_str(include_str!("../../tests/released/format-1/world.json")).unwrap();
        let mut packed = 0;
        for job in world["objects"].as_array().unwrap().iter().filter(|object| object["kind"] == "AnalysisJob") {
            let object: Object<AnalysisJob> = serde_json::from_value(job.clone()).unwrap();
            let kept = KeptJob::of(object.clone());
            let [before, after] = [object, kept.object().unwrap()].map(|object| json!(object.0.as_ref().unwrap()));
            assert_eq!(before, after);
            packed += usize::from(matches!(kept.content, Content::Json(_)));
        }
        assert!(packed >= 2, "the queued job and the finished one");
    }
}
