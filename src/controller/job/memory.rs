//! What this process knows of running commands and the database does not, by lease.
//! It outlives a term, since a database error often ends one.

use super::plan::replies::Dated;
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use uuid::Uuid;

/// After this long, another leader has dealt with the stage.
const KEPT_FOR: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub struct Commands {
    unsaved: Mutex<HashMap<Uuid, (Instant, Dated)>>,
    silences: Mutex<HashMap<Uuid, Instant>>,
}

impl Commands {
    pub(super) fn learn(&self, lease: Uuid, news: Dated) {
        let mut unsaved = lock(&self.unsaved);
        unsaved.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
        unsaved.insert(lease, (Instant::now(), news));
    }

    pub(super) fn unsaved(&self, lease: Uuid) -> Option<Dated> {
        lock(&self.unsaved).get(&lease).map(|(_, news)| news.clone())
    }

    pub(super) fn saved(&self, lease: Uuid) {
        lock(&self.unsaved).remove(&lease);
    }

    /// Notes that the guest's agent did not answer, and returns for how long it has not.
    pub(super) fn silence(&self, lease: Uuid) -> Duration {
        let mut silences = lock(&self.silences);
        silences.retain(|_, since| since.elapsed() < KEPT_FOR * 2);
        silences.entry(lease).or_insert_with(Instant::now).elapsed()
    }

    pub(super) fn heard(&self, lease: Uuid) {
        lock(&self.silences).remove(&lease);
    }
}
