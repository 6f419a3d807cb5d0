//! What stops each pool from serving more, as the scheduler last found it. Statuses are written from this.

use crate::model::reasons::Wait;
use crate::sync::lock;
use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use uuid::Uuid;

/// How long a finding is still shown after it was last confirmed.
/// A full pool is short of permits for a moment each time a slot comes free. Were that shown at once, the status of
/// every waiting job would be rewritten twice per lease.
const SETTLE: Duration = Duration::from_secs(5);

/// The reason why a pool cannot make another VM.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    /// No slot is empty.
    Slots,
    /// No node has enough free memory.
    Room,
    /// The storage has no free space beyond the reserve.
    Storage,
    /// The job's namespace has all the VMs that it may.
    Quota,
    /// The slots that are free are claimed by jobs that have, or will have, a stopped VM.
    Claims,
    /// No tag of the pool's private network is free.
    Vlans,
    /// A stage waits for a VM of its gateway's pool.
    Gateway,
    /// The pool is running as many clones and destroys at once as it may.
    Permits,
    /// The pool is backing off because its VMs have been failing, or the nodes' figures or VLANs are yet to be read.
    Rest,
}

impl Limit {
    /// Returns the reason that is shown on a job which waits because of this limit.
    pub fn wait(self) -> Wait {
        match self {
            Self::Slots => Wait::PoolExhausted,
            Self::Room => Wait::NodesFull,
            Self::Storage => Wait::StorageFull,
            Self::Quota => Wait::QuotaReached,
            Self::Claims => Wait::SlotsClaimed,
            Self::Vlans => Wait::VlansExhausted,
            Self::Gateway => Wait::GatewayUnavailable,
            Self::Permits | Self::Rest => Wait::PoolBusy,
        }
    }
}

/// The limits that a pool met in serving its jobs and in making its spares.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shortage {
    pub for_jobs: Option<Limit>,
    pub for_spares: Option<Limit>,
}

impl Shortage {
    /// Returns whether memory or storage is short. Only newer figures from Proxmox can tell when such a shortage ends.
    pub fn of_room(self) -> bool {
        self.of(Limit::Room) || self.of(Limit::Storage)
    }

    pub fn of(self, limit: Limit) -> bool {
        [self.for_jobs, self.for_spares].contains(&Some(limit))
    }
}

#[derive(Default)]
pub struct Limits(Mutex<HashMap<Uuid, Findings>>);

struct Findings {
    shortage: Shortage,
    confirmed_at: Instant,
    /// The time at which each namespace was last seen at its max. A namespace that has jobs waiting is below its max
    /// for a moment after each lease.
    at_max: HashMap<String, Instant>,
}

/// What a pool's waiting jobs are to be told.
#[derive(Clone, Default, PartialEq)]
pub struct WaitReasons {
    limit: Option<Limit>,
    pub at_max: BTreeSet<String>,
}

impl WaitReasons {
    /// Returns whether the waiting jobs need a new status. With no limit they do not, since they are about to be served.
    pub fn is_news_after(&self, earlier: &Self) -> bool {
        self.at_max != earlier.at_max || (self.limit.is_some() && self.limit != earlier.limit)
    }

    pub fn for_namespace(&self, namespace: &str) -> Option<Limit> {
        self.at_max.contains(namespace).then_some(Limit::Quota).or(self.limit)
    }
}

impl Limits {
    pub fn of(&self, pool: Uuid) -> Shortage {
        lock(&self.0).get(&pool).map(|findings| findings.shortage).unwrap_or_default()
    }

    pub fn wait_reasons(&self, pool: Uuid) -> WaitReasons {
        let wait_reasons = |findings: &Findings| WaitReasons {
            limit: findings.shortage.for_jobs,
            at_max: findings.at_max.keys().cloned().collect(),
        };
        lock(&self.0).get(&pool).map(wait_reasons).unwrap_or_default()
    }

    /// Records what a pass of the scheduler found. Returns whether that changes what statuses show.
    pub fn found(&self, pool: Uuid, found: Shortage, at_max: &[String]) -> bool {
        let (before, now) = ((self.of(pool), self.wait_reasons(pool)), Instant::now());
        let mut limits = lock(&self.0);
        let shown =
            limits.entry(pool).or_insert(Findings { shortage: found, confirmed_at: now, at_max: HashMap::new() });
        shown.at_max.retain(|_, seen_at| seen_at.elapsed() < SETTLE);
        shown.at_max.extend(at_max.iter().map(|namespace| (namespace.clone(), now)));
        let is_brief = matches!(found.for_jobs, Some(Limit::Permits | Limit::Rest))
            && matches!(
                shown.shortage.for_jobs,
                Some(Limit::Slots | Limit::Room | Limit::Storage | Limit::Claims | Limit::Vlans)
            );
        if !is_brief || shown.confirmed_at.elapsed() >= SETTLE {
            (shown.shortage, shown.confirmed_at) = (found, now);
        }
        drop(limits);
        before != (self.of(pool), self.wait_reasons(pool))
    }

    pub fn forget_all_but(&self, in_service: impl Fn(&Uuid) -> bool) {
        lock(&self.0).retain(|pool, _| in_service(pool));
    }
}
