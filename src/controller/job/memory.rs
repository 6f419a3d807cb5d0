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
const FORGOTTEN_TOO_OFTEN: u32 = 10;

#[derive(Default)]
pub struct Commands {
    unsaved: Mutex<HashMap<Uuid, (Instant, Dated)>>,
    silences: Mutex<HashMap<Uuid, Instant>>,
    mishaps: Mutex<HashMap<(Uuid, Mishap), (Instant, u32)>>,
}

/// What may happen once to a command, and means something else if it happens again and again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Mishap {
    Refused,
    Forgotten,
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

    /// Notes whether it has happened this time.
    pub(super) fn note(&self, lease: Uuid, mishap: Mishap, happened: bool) {
        let mut mishaps = lock(&self.mishaps);
        let earlier = mishaps.remove(&(lease, mishap)).map_or(0, |(_, count)| count);
        if happened {
            mishaps.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
            mishaps.insert((lease, mishap), (Instant::now(), earlier + 1));
        }
    }

    pub(super) fn in_a_row(&self, lease: Uuid, mishap: Mishap) -> u32 {
        lock(&self.mishaps).get(&(lease, mishap)).map_or(0, |(_, count)| *count)
    }

    /// Sending the command again works each time, so no failing step would show this.
    pub(super) fn setback(&self, lease: Uuid) -> Option<String> {
        let why = "the guest agent forgets each command at once; most likely it keeps restarting";
        (self.in_a_row(lease, Mishap::Forgotten) >= FORGOTTEN_TOO_OFTEN).then(|| why.into())
    }

    pub(super) fn heard(&self, lease: Uuid) {
        lock(&self.silences).remove(&lease);
    }
}
