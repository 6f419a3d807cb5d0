//! The caches of all that a leader watches. Most jobs only wait or have finished. A waiting job is cached as JSON, in
//! half the memory, and a finished job as little more than its name.

use super::cache::{Cache, Form, Object, version};
use crate::api::job::{AnalysisJob, Phase};
use crate::api::pool::VmPool;
use crate::kubernetes::{self, call};
use crate::model::gitops;
use crate::model::reasons::{Reason, Wait};
use crate::model::timing::seconds;
use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::core::DeserializeGuard;
use kube::{Api, ResourceExt};
use std::sync::Arc;
use uuid::Uuid;

#[derive(Default)]
pub struct Objects {
    pub pools: Cache<VmPool>,
    pub jobs: Cache<AnalysisJob, CachedJob>,
    pub namespaces: Cache<Namespace>,
}

impl Objects {
    /// Returns the uid of every job, after waiting for the first listing.
    pub async fn job_uids(&self) -> Vec<Uuid> {
        self.jobs.listed().await;
        self.jobs.all().into_iter().map(|(uid, _)| uid).collect()
    }

    pub fn is_finished(&self, job: Uuid) -> bool {
        self.jobs.cached(job).is_some_and(|job| job.finished().is_some())
    }
}

/// A job in the cache, with the few facts that are read from all jobs at once.
#[derive(Clone)]
pub struct CachedJob {
    pub phase: Option<Phase>,
    pub is_readable: bool,
    /// Whether the job has finished or cannot be read.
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
    Finished(Arc<Finished>),
}

/// What is cached of a finished job whose status will not change again.
pub struct Finished {
    pub namespace: String,
    pub name: String,
    /// The time at which the job is to be deleted.
    pub expires_at: Option<Timestamp>,
}

impl Finished {
    fn of(job: &AnalysisJob) -> Option<Self> {
        let status = job.status.as_ref().filter(|_| job.is_finished())?;
        let is_final = status.observed_generation == job.metadata.generation.unwrap_or_default()
            && status.ttl_message == gitops::ttl_objection(job)
            && status.stages.iter().all(|stage| stage.held_until.is_none());
        let expires = status.ttl_message.is_none() && job.metadata.deletion_timestamp.is_none();
        let life = job.spec.ttl_seconds_after_finished.zip(status.completion_time.as_ref()).filter(|_| expires);
        let expires_at = life.and_then(|(ttl, end)| end.0.checked_add(seconds(ttl)).ok());
        is_final.then(|| Self { namespace: job.namespace().unwrap_or_default(), name: job.name_any(), expires_at })
    }

    /// Reads the whole job from the API server. Returns `None` if it has been deleted.
    pub async fn fetch(&self, kube: &kube::Client, uid: Uuid) -> Result<Option<Object<AnalysisJob>>> {
        let api = Api::<DeserializeGuard<AnalysisJob>>::namespaced(kube.clone(), &self.namespace);
        Ok(call(api.get_opt(&self.name)).await?.filter(|job| kubernetes::uid(job) == Some(uid)).map(Arc::new))
    }
}

impl CachedJob {
    /// Returns what is cached of a finished job. For such a job, `object` returns `None`.
    pub fn finished(&self) -> Option<&Finished> {
        if let Content::Finished(finished) = &self.content { Some(finished) } else { None }
    }
}

impl Form<AnalysisJob> for CachedJob {
    fn of(object: Object<AnalysisJob>) -> Self {
        let job = object.0.as_ref().ok();
        let status = job.and_then(|job| job.status.as_ref());
        let (phase, is_over) = (status.and_then(|status| status.phase), job.is_none_or(AnalysisJob::is_finished));
        let finished = job.and_then(Finished::of).map(|finished| Content::Finished(Arc::new(finished)));
        let json = || {
            let waiting = job.filter(|_| phase == Some(Phase::Queued))?;
            Some(Content::Json(serde_json::to_string(waiting).ok()?.into()))
        };
        Self {
            phase,
            is_readable: job.is_some(),
            is_over,
            lacks_pool: status.and_then(|status| status.reason.as_deref()) == Some(Wait::PoolNotFound.name()),
            priority: job.map_or(0, |job| job.spec.priority),
            created_at: object.creation_timestamp().map(|time| time.0).unwrap_or_default(),
            version: version(&*object),
            content: finished.or_else(json).unwrap_or_else(|| Content::Whole(object.clone())),
        }
    }

    fn object(&self) -> Option<Object<AnalysisJob>> {
        match &self.content {
            Content::Whole(object) => Some(object.clone()),
            Content::Json(json) => Some(Arc::new(DeserializeGuard(Ok(serde_json::from_str(json).ok()?)))),
            Content::Finished(_) => None,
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
    fn a_job_comes_back_as_it_was_kept_unless_nothing_can_change_it() {
        let world: Value = serde_json::from_str(include_str!("../../tests/released/format-2/world.json")).unwrap();
        let mut finished = Vec::new();
        for job in world["objects"].as_array().unwrap().iter().filter(|object| object["kind"] == "AnalysisJob") {
            let mut job = job.clone();
            job["metadata"]["generation"] = json!(1);
            let object: Object<AnalysisJob> = serde_json::from_value(job).unwrap();
            let cached = CachedJob::of(object.clone());
            match cached.object() {
                Some(back) => assert_eq!(json!(back.0.as_ref().unwrap()), json!(object.0.as_ref().unwrap())),
                None => finished.push(cached.finished().unwrap().name.clone()),
            }
        }
        assert_eq!(finished, ["dirty", "finished", "with-files"]);
    }

    #[test]
    fn a_finished_job_with_the_longest_names_takes_under_a_kibibyte() {
        // A hash table that has just grown has a little over two places for each entry.
        let in_the_table = 3 * size_of::<(Uuid, CachedJob)>();
        assert!(in_the_table + size_of::<Finished>() + 63 + 253 < 1024);
    }
}
