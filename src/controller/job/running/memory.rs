//! What this process knows of running commands and the database does not, by lease.
//! This memory outlives a term, since a database error often ends one.

use super::replies::UnsavedEvent;
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use uuid::Uuid;

/// After this long, another leader has dealt with the stage.
const KEPT_FOR: Duration = Duration::from_secs(86_400);
const FORGOTTEN_TOO_OFTEN: u32 = 10;

#[derive(Default)]
pub struct CommandMemory {
    unsaved: Mutex<HashMap<Uuid, (Instant, UnsavedEvent)>>,
    silences: Mutex<HashMap<Uuid, Instant>>,
    faults: Mutex<HashMap<(Uuid, AgentFault), (Instant, u32)>>,
}

/// A fault of the guest agent that is harmless once, but means something if it happens again and again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum AgentFault {
    Refused,
    Forgotten,
}

impl CommandMemory {
    pub(super) fn remember(&self, lease: Uuid, event: UnsavedEvent) {
        let mut unsaved = lock(&self.unsaved);
        unsaved.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
        unsaved.insert(lease, (Instant::now(), event));
    }

    pub(super) fn unsaved(&self, lease: Uuid) -> Option<UnsavedEvent> {
        lock(&self.unsaved).get(&lease).map(|(_, event)| event.clone())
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

    /// Counts the fault if it has happened this time, and otherwise starts the count again.
    pub(super) fn note(&self, lease: Uuid, fault: AgentFault, happened: bool) {
        let mut faults = lock(&self.faults);
        let earlier = faults.remove(&(lease, fault)).map_or(0, |(_, count)| count);
        if happened {
            faults.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
            faults.insert((lease, fault), (Instant::now(), earlier + 1));
        }
    }

    pub(super) fn in_a_row(&self, lease: Uuid, fault: AgentFault) -> u32 {
        lock(&self.faults).get(&(lease, fault)).map_or(0, |(_, count)| *count)
    }

    /// Returns what to tell of an agent that forgets every command. No step fails for that, since each resend works.
    pub fn keeps_failing(&self, lease: Uuid) -> Option<String> {
        let why = "the guest agent forgets each command at once; most likely it keeps restarting";
        (self.in_a_row(lease, AgentFault::Forgotten) >= FORGOTTEN_TOO_OFTEN).then(|| why.into())
    }

    pub(super) fn heard(&self, lease: Uuid) {
        lock(&self.silences).remove(&lease);
    }
}
