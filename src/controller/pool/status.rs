//! A pool's status, from its counts and what is known of Proxmox. No I/O, and nothing that ticks.

use crate::api::conditions::Conditions;
use crate::api::pool::{BlockedSlot, VmPoolStatus};
use crate::api::sharing::{NamespaceUse, NodeUse};
use crate::controller::limits::{Limit, Shortage};
use crate::fleet::health::Trouble;
use crate::fleet::survey::{Fault, Survey};
use crate::model::reasons::{PoolFault, PoolState, Reason};
use crate::store::pools::{Counts, Pool};
use jiff::Timestamp;

/// Everything from which a pool's status is worked out.
#[derive(Clone, Default)]
pub struct Facts {
    pub pool: Pool,
    pub counts: Counts,
    pub survey: Survey,
    pub trouble: Option<Trouble>,
    /// The latest failure, while VMs keep failing.
    pub failing: Option<String>,
    pub shortage: Shortage,
    pub warm_target: usize,
    /// The number of namespaces that have all the VMs that they may.
    pub at_max: usize,
}

/// The reason and the message of a condition, if the condition is true.
type Cause = Option<(&'static str, String)>;

fn cause(applies: bool, reason: impl Reason, message: &str) -> Cause {
    applies.then(|| (reason.name(), message.into()))
}

impl Facts {
    /// Returns why no job gets a new VM, although the survey found nothing wrong.
    pub fn standstill(&self) -> Option<Fault> {
        let counts = &self.counts;
        if counts.slots > 0 && counts.blocked > 0 && counts.free + counts.leased + counts.cleaning == 0 {
            return Some(Fault::new(PoolFault::SlotsBlocked, "every slot is out of service; see status.blockedSlots"));
        }
        let trouble = self.trouble.as_ref().filter(|trouble| trouble.everywhere)?;
        Some(Fault::new(trouble.reason, &trouble.message))
    }

    fn capacity(&self) -> i32 {
        if self.pool.vmid_max == 0 { 0 } else { self.pool.range().size() }
    }

    fn free(&self) -> i32 {
        if self.pool.paused || self.pool.not_ready.is_some() { 0 } else { self.counts.free }
    }

    fn state(&self) -> (PoolState, &'static str) {
        use PoolState::*;
        let Self { pool, counts, .. } = self;
        match () {
            _ if pool.deleting => (Draining, "the pool goes once its leases have ended and its VMs are destroyed"),
            _ if pool.paused => (Paused, "no leases are granted until spec.paused is cleared"),
            _ if counts.draining > 0 => (Draining, "vmids that left the range are given up as they become clean"),
            _ if counts.slots < self.capacity() => (Draining, "part of the range is still draining from another pool"),
            _ if self.free() == 0 => (Exhausted, "no slot is free; further jobs wait"),
            _ if self.shortage.of(Limit::Vlans) => {
                (VlansExhausted, "no tag is free; widen spec.isolation.private.vlans")
            }
            _ if self.shortage.of(Limit::Room) => {
                (NodesFull, "no node that is up has enough free memory for another VM")
            }
            _ if self.shortage.of(Limit::Storage) => {
                (StorageFull, "its storage has less free than spec.reserve.storagePercent; make room on it")
            }
            _ => (Available, ""),
        }
    }

    /// Describes the vmids that the pool still awaits from the pools named in `takeFrom`.
    fn range_take_over(&self) -> Cause {
        let Self { pool, counts, .. } = self;
        let awaited = pool.recipe.givers.iter().filter_map(|(giver, withheld)| match withheld {
            Some(vmids) => Some(format!("vmids {vmids} are still in the range of pool \"{giver}\"; shrink that")),
            None => counts
                .lenders
                .contains(giver)
                .then(|| format!("pool \"{giver}\" passes on each vmid once its lease has ended")),
        });
        let awaited = Vec::from_iter(awaited.filter(|_| !pool.deleting && counts.slots < self.capacity()));
        cause(!awaited.is_empty(), PoolState::TakingOver, &awaited.join("; "))
    }

    /// Lists the pool's own nodes, and then the other nodes that have its VMs.
    fn nodes(&self) -> Vec<NodeUse> {
        let is_own = |node: &&NodeUse| self.survey.nodes.iter().any(|own| own.name == node.name);
        let own = self.survey.nodes.iter().map(|node| {
            let used = self.counts.nodes.iter().find(|used| used.name == node.name);
            let (vms, leased) = used.map_or((0, 0), |used| (used.vms, used.leased));
            let vm_memory_mib =
                self.survey.sources.iter().find(|source| source.node == node.name).map(|source| source.memory >> 20);
            NodeUse { vms, leased, vm_memory_mib, ..node.clone() }
        });
        own.chain(self.counts.nodes.iter().filter(|node| !is_own(node)).cloned()).collect()
    }

    fn saturation(&self) -> Cause {
        let Self { pool, counts, .. } = self;
        let is_full = !pool.deleting && i64::from(counts.leased) * 5 > i64::from(self.capacity()) * 4;
        // More slots would not help a namespace that is at its max.
        let is_at_max = |used: &&NamespaceUse| {
            pool.recipe.shares.as_ref().is_some_and(|shares| shares.entitlement(&used.name).is_at_max(used.leased))
        };
        let capped: i32 = counts.namespaces.iter().filter(is_at_max).map(|used| used.queued).sum();
        let message = "over 80% of the slots are leased and jobs wait; widen spec.vmidRange";
        cause(is_full && counts.eligible > 0 && counts.queued > capped, PoolState::JobsWaiting, message)
    }

    fn degradation(&self) -> Cause {
        let down = &self.survey.nodes_down;
        let blocked = "slots are out of service; see status.blockedSlots";
        let local =
            self.trouble.as_ref().and_then(|trouble| cause(!trouble.everywhere, trouble.reason, &trouble.message));
        local
            .or(self.failing.as_ref().and_then(|failure| cause(true, PoolState::ProvisioningFailing, failure)))
            .or(cause(!down.is_empty(), PoolFault::NodeDown, &format!("down: {}", down.join(", "))))
            .or(cause(self.counts.blocked > 0, PoolFault::SlotsBlocked, blocked))
    }

    pub fn status(&self, previous: &VmPoolStatus, generation: i64, now: Timestamp) -> VmPoolStatus {
        let mut conditions = Conditions::after(&previous.conditions, now);
        let fault = self.survey.fault.clone().or_else(|| self.standstill());
        match (&fault, self.state()) {
            (Some(fault), _) => conditions.set("Ready", false, fault.reason.name(), &fault.message),
            (None, (state, message)) => conditions.set("Ready", true, state.name(), message),
        }
        let stall = fault.and_then(|fault| cause(fault.is_stalled(), fault.reason, &fault.message));
        for (kind, cause) in [
            ("Stalled", stall),
            ("Saturated", self.saturation()),
            ("Degraded", self.degradation()),
            ("Reconciling", self.range_take_over()),
        ] {
            match cause {
                Some((reason, message)) => conditions.set(kind, true, reason, &message),
                None => conditions.set(kind, false, "AsExpected", ""),
            }
        }
        let counts = &self.counts;
        let blocked_slots = counts.blocked_slots.iter().map(|slot| BlockedSlot {
            vmid: slot.vmid,
            reason: slot.reason.name().into(),
            message: slot.message.clone(),
        });
        VmPoolStatus {
            observed_generation: generation,
            capacity: self.capacity(),
            leased: counts.leased,
            held: counts.held,
            free: self.free(),
            warm: counts.warm,
            warm_target: if self.pool.paused || self.pool.deleting { 0 } else { self.warm_target as i32 },
            templates: self.pool.templates(),
            free_vlans: counts.free_vlans,
            queued: counts.queued,
            namespaces: counts.namespaces.clone(),
            nodes: self.nodes(),
            cleaning: counts.cleaning,
            draining: counts.draining,
            outdated: counts.outdated,
            blocked: counts.blocked,
            blocked_slots: blocked_slots.collect(),
            stale_lease_seconds: self.pool.stale_seconds,
            conditions: conditions.list,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conditions_follow_the_counts() {
        let pool = Pool { vmid_min: 100, vmid_max: 109, ..Pool::default() };
        let counts = |leased, eligible| Counts {
            slots: 10,
            leased,
            free: 10 - leased,
            eligible,
            queued: eligible,
            ..Counts::default()
        };
        let mut capped = pool.clone();
        capped.recipe.shares = serde_json::from_str(r#"{"default": {"max": 9, "weight": 1}, "named": {}}"#).unwrap();
        let of_one = |queued| vec![NamespaceUse { name: "a".into(), leased: 9, queued }];
        let sound = Survey::default();
        let stalled = Survey::from(Fault::new(PoolFault::SecretMissing, String::new()));
        let unreachable = Survey::from(Fault::new(PoolFault::ProxmoxUnreachable, ""));
        let node_down = Survey { nodes_down: vec!["pve2".into()], ..Survey::default() };
        for (pool, counts, survey, expected) in [
            (&pool, counts(0, 0), &sound, "Ready=Available"),
            (&pool, counts(10, 0), &sound, "Ready=Exhausted"),
            (&pool, counts(8, 3), &sound, "Ready=Available"),
            (&pool, counts(9, 3), &sound, "Ready=Available Saturated=JobsWaiting"),
            (&capped, Counts { namespaces: of_one(3), ..counts(9, 3) }, &sound, "Ready=Available"),
            (
                &capped,
                Counts { namespaces: of_one(2), ..counts(9, 3) },
                &sound,
                "Ready=Available Saturated=JobsWaiting",
            ),
            (&Pool { deleting: true, ..pool.clone() }, counts(9, 3), &sound, "Ready=Draining"),
            (&Pool { paused: true, ..pool.clone() }, counts(0, 3), &sound, "Ready=Paused"),
            (&pool, Counts { draining: 1, ..counts(1, 0) }, &sound, "Ready=Draining"),
            (&pool, Counts { blocked: 1, ..counts(1, 0) }, &sound, "Ready=Available Degraded=SlotsBlocked"),
            (&pool, counts(0, 0), &node_down, "Ready=Available Degraded=NodeDown"),
            (&pool, counts(0, 0), &stalled, "Stalled=SecretMissing"),
            (&pool, counts(0, 0), &unreachable, ""),
        ] {
            let facts = Facts { pool: pool.clone(), counts, survey: survey.clone(), ..Facts::default() };
            let first = facts.status(&VmPoolStatus::default(), 1, Timestamp::UNIX_EPOCH);
            let true_ones =
                first.conditions.iter().filter(|c| c.status == "True").map(|c| format!("{}={}", c.type_, c.reason));
            assert_eq!(true_ones.collect::<Vec<_>>().join(" "), expected);
            assert_eq!(facts.status(&first, 1, Timestamp::MAX), first, "nothing may tick");
        }
    }
}
