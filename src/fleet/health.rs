//! What keeps failing when a pool makes VMs. Only the leader's memory holds it: the next try shows it again.

use crate::proxmox::{Cause, Class, Error};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use uuid::Uuid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Clone,
    Start,
    Probe,
    HandOver,
}

/// A step that fails, through no fault of a job's.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub reason: &'static str,
    pub message: String,
    /// A person must act.
    pub stalled: bool,
    /// No node of the pool is free of it.
    pub everywhere: bool,
}

struct Failures {
    latest: Error,
    count: u32,
    first_at: Instant,
    last_at: Instant,
}

type ByPoolStepAndNode = BTreeMap<(Uuid, Step, String), Failures>;

pub struct Health {
    resync: Duration,
    failing: Mutex<ByPoolStepAndNode>,
}

impl Health {
    pub fn new(resync: Duration) -> Self {
        Self { resync, failing: Mutex::default() }
    }

    /// Failures that nobody has met for a while are forgotten, since nothing may be trying.
    fn current(&self) -> MutexGuard<'_, ByPoolStepAndNode> {
        let mut failing = self.failing.lock().unwrap_or_else(PoisonError::into_inner);
        failing.retain(|_, failures| failures.last_at.elapsed() < self.resync * 12);
        failing
    }

    pub fn failed(&self, pool: Uuid, step: Step, node: &str, error: &Error) {
        let now = Instant::now();
        let first = Failures { latest: error.clone(), count: 0, first_at: now, last_at: now };
        let mut failing = self.current();
        let failures = failing.entry((pool, step, node.into())).or_insert(first);
        (failures.latest, failures.count, failures.last_at) = (error.clone(), failures.count.saturating_add(1), now);
    }

    pub fn worked(&self, pool: Uuid, step: Step, node: &str) {
        self.current().retain(|(failing_pool, failing_step, failing_node), failures| {
            let same_place = failing_node == node || concerns_every_node(failures.latest.cause);
            !(*failing_pool == pool && *failing_step == step && same_place)
        });
    }

    /// How long to leave a node alone because its storage fails this pool.
    pub fn rest(&self, pool: Uuid, node: &str) -> Duration {
        let failing = self.current();
        let here = failing.iter().filter(|((uid, _, at), f)| *uid == pool && at == node && f.latest.cause.is_storage());
        let left = |failures: &Failures| {
            let pause = (Duration::from_millis(250) * 2u32.pow(failures.count.min(16))).min(self.resync * 3);
            pause.saturating_sub(failures.last_at.elapsed())
        };
        here.map(|(_, failures)| left(failures)).max().unwrap_or_default()
    }

    /// The worst trouble of a pool that makes its VMs on these nodes.
    pub fn trouble(&self, pool: Uuid, nodes: &[&str]) -> Option<Trouble> {
        let failing = self.current();
        let lasting = |failures: &Failures| failures.last_at - failures.first_at >= self.resync * 6;
        let known = failing.iter().filter(|((uid, _, node), _)| *uid == pool && nodes.contains(&node.as_str()));
        let worth_telling: Vec<_> =
            known.filter(|(_, failures)| failures.latest.class() != Class::Transient || lasting(failures)).collect();
        let every_node_fails = nodes.iter().all(|node| worth_telling.iter().any(|((_, _, at), _)| at == node));
        let troubles = worth_telling.iter().map(|((_, step, node), Failures { latest, .. })| Trouble {
            reason: reason(latest.cause),
            message: format!("cannot {} on {node}: {}", step.in_words(), latest.advice()),
            stalled: latest.class() == Class::Stalled,
            everywhere: every_node_fails || concerns_every_node(latest.cause),
        });
        troubles.max_by_key(|trouble| (trouble.everywhere, trouble.stalled))
    }
}

impl Step {
    fn in_words(self) -> &'static str {
        match self {
            Self::Clone => "clone",
            Self::Start => "start a VM",
            Self::Probe => "ask a guest's agent",
            Self::HandOver => "hand a VM over",
        }
    }
}

fn concerns_every_node(cause: Cause) -> bool {
    matches!(cause, Cause::Untrusted | Cause::BadToken | Cause::Forbidden)
}

/// The reason under which a pool's status shows a cause.
pub fn reason(cause: Cause) -> &'static str {
    match cause {
        Cause::Untrusted => "CertificateUntrusted",
        Cause::BadToken | Cause::Forbidden => "TokenRefused",
        Cause::Locked => "VmLocked",
        Cause::NotLinkable => "TemplateUnusable",
        Cause::StorageOffline => "StorageOffline",
        Cause::StorageDisabled => "StorageDisabled",
        Cause::StorageFull => "StorageFull",
        _ => "ProxmoxUnreachable",
    }
}
