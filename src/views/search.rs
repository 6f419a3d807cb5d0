//! Finding jobs.

use crate::api::job::{AnalysisJob, Phase};
use crate::model::text::folded;
use jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;

/// A search for jobs. A job must match every field that is set.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Search {
    /// Part of the job's name or the sample's, or the start of the sample's SHA-256.
    text: String,
    phase: Option<Phase>,
    namespace: Option<String>,
    /// How many matches to pass over.
    skip: usize,
}

#[derive(Serialize)]
pub struct Found {
    total: usize,
    /// How many matches come before these.
    skipped: usize,
    jobs: Vec<Match>,
}

#[derive(Serialize)]
struct Match {
    uid: Option<String>,
    namespace: Option<String>,
    name: String,
    sample: Option<String>,
    phase: Option<Phase>,
    stage: Option<String>,
    reason: Option<String>,
    created: Option<Timestamp>,
}

impl Search {
    /// Returns at most `limit` matching jobs, latest first.
    pub fn among<'a>(&self, jobs: impl Iterator<Item = &'a AnalysisJob>, limit: usize) -> Found {
        let text = folded(self.text.trim());
        let mut matches = Vec::from_iter(jobs.filter(|job| self.is_met_by(job) && mentions(job, &text)));
        matches.sort_unstable_by_key(|job| {
            (Reverse(&job.metadata.creation_timestamp), &job.metadata.name, &job.metadata.namespace)
        });
        // The page that was asked for may have emptied since.
        let skipped = self.skip.min(matches.len().saturating_sub(1) / limit * limit);
        Found {
            total: matches.len(),
            skipped,
            jobs: matches.into_iter().skip(skipped).take(limit).map(Match::of).collect(),
        }
    }

    fn is_met_by(&self, job: &AnalysisJob) -> bool {
        let phase = job.status.as_ref().and_then(|status| status.phase);
        self.phase.is_none_or(|wanted| phase == Some(wanted))
            && self.namespace.as_ref().is_none_or(|wanted| job.metadata.namespace.as_deref() == Some(wanted.trim()))
    }
}

fn mentions(job: &AnalysisJob, text: &str) -> bool {
    let in_sample = job.spec.sample.as_ref().is_some_and(|sample| {
        sample.name.as_ref().is_some_and(|name| folded(name).contains(text))
            || sample.sha256.as_ref().is_some_and(|hash| hash.to_lowercase().starts_with(text))
    });
    in_sample || job.metadata.name.as_ref().is_some_and(|name| name.contains(text))
}

impl Match {
    fn of(job: &AnalysisJob) -> Self {
        let status = job.status.clone().unwrap_or_default();
        Self {
            uid: job.uid(),
            namespace: job.namespace(),
            name: job.name_any(),
            sample: job.spec.sample.as_ref().and_then(|sample| sample.name.clone().or(sample.sha256.clone())),
            phase: status.phase,
            stage: status.stage,
            reason: status.reason,
            created: job.creation_timestamp().map(|time| time.0),
        }
    }
}
