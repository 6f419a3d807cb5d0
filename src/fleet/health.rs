//! What keeps failing when a pool makes VMs. It is only in the leader's memory, since the next try shows it again.

use crate::model::reasons::{Class, PoolFault, Reason};
use crate::model::timing::backoff;
use crate::proxmox::{Cause, Error};
use crate::sync::lock;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};
use uuid::Uuid;

const LONGEST_REST: Duration = Duration::from_secs(30);
/// The number of failures in a row that a pool's status reports, and for how long after the last one.
const REPORTED_STREAK: (u32, Duration) = (3, Duration::from_secs(150));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Clone,
    Start,
    Probe,
    HandOver,
    Upload,
}

/// A step that fails, through no fault of a job's.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub reason: PoolFault,
    pub message: String,
    /// Whether the trouble affects every node of the pool.
    pub everywhere: bool,
}

struct Failures {
    latest: Error,
    count: u32,
    first_at: Instant,
    last_at: Instant,
}

/// VMs of one pool that failed one after another, for whatever cause.
struct Streak {
    length: u32,
    latest: String,
    last_at: Instant,
}

type ByPoolActivityAndNode = BTreeMap<(Uuid, Activity, String), Failures>;

pub struct Health {
    resync: Duration,
    failing: Mutex<ByPoolActivityAndNode>,
    streaks: Mutex<HashMap<Uuid, Streak>>,
    /// The time at which each node last failed to answer. The inventory takes a while to show that a node is down.
    silent_nodes: Mutex<HashMap<String, Instant>>,
}

impl Health {
    pub fn new(resync: Duration) -> Self {
        Self { resync, failing: Mutex::default(), streaks: Mutex::default(), silent_nodes: Mutex::default() }
    }

    /// Slows a pool down while its VMs keep failing.
    pub fn back_off(&self, pool: Uuid, failure: &str) {
        let mut streaks = lock(&self.streaks);
        let length = streaks.get(&pool).map_or(1, |streak| streak.length.saturating_add(1));
        streaks.insert(pool, Streak { length, latest: failure.into(), last_at: Instant::now() });
    }

    /// Ends a pool's streak of failures, when a VM has become ready or the pool has changed. Returns whether it had one.
    pub fn recovered(&self, pool: Uuid) -> bool {
        lock(&self.streaks).remove(&pool).is_some()
    }

    /// Returns how long the pool must wait before it tries another clone.
    pub fn pool_rest(&self, pool: Uuid) -> Duration {
        let left = |streak: &Streak| backoff(streak.length - 1, LONGEST_REST).saturating_sub(streak.last_at.elapsed());
        lock(&self.streaks).get(&pool).map(left).unwrap_or_default()
    }

    /// Returns the latest failure of a pool whose VMs keep failing.
    pub fn keeps_failing(&self, pool: Uuid) -> Option<String> {
        let (length, age) = REPORTED_STREAK;
        let streaks = lock(&self.streaks);
        let streak = streaks.get(&pool).filter(|streak| streak.length >= length && streak.last_at.elapsed() < age)?;
        Some(streak.latest.clone())
    }

    /// Makes a node that failed to answer the last choice for new VMs, for a while.
    pub fn avoid(&self, node: &str) {
        lock(&self.silent_nodes).insert(node.into(), Instant::now());
    }

    pub fn is_avoided(&self, node: &str) -> bool {
        lock(&self.silent_nodes).get(node).is_some_and(|at| at.elapsed() < self.resync * 3)
    }

    /// Locks the failures, and forgets those that have not recurred for a while, since nothing may be trying any more.
    fn current(&self) -> MutexGuard<'_, ByPoolActivityAndNode> {
        let mut failing = lock(&self.failing);
        failing.retain(|_, failures| failures.last_at.elapsed() < self.resync * 12);
        failing
    }

    pub fn failed(&self, pool: Uuid, activity: Activity, node: &str, error: &Error) {
        let now = Instant::now();
        let first = Failures { latest: error.clone(), count: 0, first_at: now, last_at: now };
        let mut failing = self.current();
        let failures = failing.entry((pool, activity, node.into())).or_insert(first);
        (failures.latest, failures.count, failures.last_at) = (error.clone(), failures.count.saturating_add(1), now);
    }

    /// Forgets the failures of an activity that its success on this node disproves.
    pub fn worked(&self, pool: Uuid, activity: Activity, node: &str) {
        self.current().retain(|(failing_pool, failing_activity, failing_node), failures| {
            let same_place = failing_node == node || concerns_every_node(failures.latest.cause);
            !(*failing_pool == pool && *failing_activity == activity && same_place)
        });
    }

    /// Returns how long to leave a node alone because its storage fails this pool.
    pub fn node_rest(&self, pool: Uuid, node: &str) -> Duration {
        let failing = self.current();
        let here = failing.iter().filter(|((uid, activity, at), f)| {
            *uid == pool && at == node && *activity != Activity::Upload && f.latest.cause.is_storage()
        });
        let left = |failures: &Failures| {
            let pause = backoff(failures.count.saturating_add(2), self.resync * 3);
            pause.saturating_sub(failures.last_at.elapsed())
        };
        here.map(|(_, failures)| left(failures)).max().unwrap_or_default()
    }

    /// Returns the worst trouble of a pool that makes its VMs on these nodes.
    pub fn trouble(&self, pool: Uuid, nodes: &[&str]) -> Option<Trouble> {
        let failing = self.current();
        let lasting = |failures: &Failures| failures.last_at - failures.first_at >= self.resync * 6;
        let known = failing.iter().filter(|((uid, _, node), _)| *uid == pool && nodes.contains(&node.as_str()));
        let reported: Vec<_> =
            known.filter(|(_, failures)| failures.latest.class() != Class::Transient || lasting(failures)).collect();
        let every_node_fails = nodes.iter().all(|node| reported.iter().any(|((_, _, at), _)| at == node));
        let troubles = reported.iter().map(|((_, activity, node), Failures { latest, .. })| Trouble {
            reason: reason(latest.cause),
            message: format!("cannot {} on {node}: {}", activity.in_words(), latest.advice()),
            everywhere: every_node_fails || concerns_every_node(latest.cause),
        });
        troubles.max_by_key(|trouble| (trouble.everywhere, trouble.reason.class() == Class::Stalled))
    }
}

impl Activity {
    fn in_words(self) -> &'static str {
        match self {
            Self::Clone => "clone",
            Self::Start => "start a VM",
            Self::Probe => "ask a guest's agent",
            Self::Upload => "upload a disc",
            Self::HandOver => "hand a VM over",
        }
    }
}

fn concerns_every_node(cause: Cause) -> bool {
    matches!(cause, Cause::Untrusted | Cause::BadToken | Cause::Forbidden)
}

/// Returns the reason under which a pool's status shows a cause.
pub fn reason(cause: Cause) -> PoolFault {
    match cause {
        Cause::Untrusted => PoolFault::CertificateUntrusted,
        Cause::BadToken | Cause::Forbidden => PoolFault::TokenRefused,
        Cause::Locked => PoolFault::VmLocked,
        Cause::NotLinkable => PoolFault::TemplateUnusable,
        Cause::StorageOffline => PoolFault::StorageOffline,
        Cause::StorageDisabled => PoolFault::StorageDisabled,
        Cause::StorageUnsuitable => PoolFault::DiscStorageUnusable,
        Cause::StorageFull => PoolFault::StorageFull,
        _ => PoolFault::ProxmoxUnreachable,
    }
}
