//! What keeps each pool from serving more, as the scheduler last found it. Statuses are written from this.

use crate::model::reasons::Wait;
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use uuid::Uuid;

/// A full pool is short of permits for a moment each time a slot comes free. Were that shown at once, the status of
/// every waiting job would be rewritten twice per lease.
const SETTLE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Slots,
    /// Memory on a node.
    Room,
    /// Clones and destroys at once.
    Permits,
    /// Its VMs have been failing, or the nodes' figures are yet to come.
    Rest,
}

impl Limit {
    /// What a job that it holds up is told.
    pub fn wait(self) -> Wait {
        match self {
            Self::Slots => Wait::PoolExhausted,
            Self::Room => Wait::NodesFull,
            Self::Permits | Self::Rest => Wait::PoolBusy,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shortage {
    pub for_jobs: Option<Limit>,
    pub for_spares: Option<Limit>,
}

impl Shortage {
    pub fn of(self, limit: Limit) -> bool {
        [self.for_jobs, self.for_spares].contains(&Some(limit))
    }
}

#[derive(Default)]
pub struct Limits(Mutex<HashMap<Uuid, (Shortage, Instant)>>);

impl Limits {
    pub fn of(&self, pool: Uuid) -> Shortage {
        lock(&self.0).get(&pool).map(|(shown, _)| *shown).unwrap_or_default()
    }

    /// Returns whether what is shown has changed.
    pub fn found(&self, pool: Uuid, found: Shortage) -> bool {
        let mut limits = lock(&self.0);
        let (shown, confirmed_at) = limits.entry(pool).or_insert((Shortage::default(), Instant::now()));
        let is_passing = matches!(found.for_jobs, Some(Limit::Permits | Limit::Rest))
            && matches!(shown.for_jobs, Some(Limit::Slots | Limit::Room));
        if is_passing && confirmed_at.elapsed() < SETTLE {
            return false;
        }
        *confirmed_at = Instant::now();
        std::mem::replace(shown, found) != found
    }

    pub fn forget_all_but(&self, in_service: impl Fn(&Uuid) -> bool) {
        lock(&self.0).retain(|pool, _| in_service(pool));
    }
}
