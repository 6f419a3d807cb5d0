//! The jobs whose next step keeps failing. They are only in the leader's memory, since the next try shows a failure again.

use crate::model::text::brief;
use crate::proxmox;
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use uuid::Uuid;

/// A failure that passes sooner is not worth a write of the status.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Failures {
    since: Mutex<HashMap<Uuid, Instant>>,
}

impl Failures {
    /// Returns what to tell of a job whose step has failed again, once that has gone on for long enough.
    pub(super) fn note(&self, job: Uuid, error: &anyhow::Error) -> Option<String> {
        let since = *lock(&self.since).entry(job).or_insert_with(Instant::now);
        let why = error.downcast_ref().map_or_else(|| format!("{error:#}"), proxmox::Error::in_plain_words);
        (since.elapsed() >= PATIENCE).then(|| brief(&why))
    }

    pub(super) fn forget(&self, job: Uuid) {
        lock(&self.since).remove(&job);
    }
}
