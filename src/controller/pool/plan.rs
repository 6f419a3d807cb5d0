//! What to store for a pool and what to report of it. No I/O.

use super::survey::{Fault, Survey};
use crate::api::conditions::Conditions;
use crate::api::pool::{BlockedSlot, ReadyWhen, VmPool, VmPoolStatus, VmidRange};
use crate::fleet::health::Trouble;
use crate::model::workplace::Workplace;
use crate::store::pools::{Counts, Pool, Recipe};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;
use uuid::Uuid;

pub const OVERLAP: &str = "RangeOverlap";

pub fn range(pool: &Pool) -> VmidRange {
    VmidRange { min: pool.vmid_min, max: pool.vmid_max }
}

pub fn may_claim(pool: &Pool) -> bool {
    !pool.deleting && pool.not_ready.as_deref() != Some(OVERLAP)
}

/// Whether the reason for which a job waits may have changed.
pub fn concerns_waiting_jobs(old: &Pool, new: &Pool) -> bool {
    (old.paused, old.deleting, &old.not_ready, &old.trouble, &old.namespaces)
        != (new.paused, new.deleting, &new.not_ready, &new.trouble, &new.namespaces)
}

/// Why no job gets a new VM, although the survey found nothing wrong.
pub fn standstill(counts: &Counts, trouble: Option<&Trouble>) -> Option<Fault> {
    if counts.slots > 0 && counts.blocked > 0 && counts.free + counts.leased + counts.cleaning == 0 {
        return Some(Fault::stalled("SlotsBlocked", "every slot is out of service; see status.blockedSlots".into()));
    }
    trouble.filter(|trouble| trouble.everywhere).cloned().map(Fault::from)
}

pub fn record(uid: Uuid, pool: &VmPool, survey: &Survey, namespaces: Option<Vec<String>>) -> Pool {
    let spec = &pool.spec;
    let mut nodes = spec.nodes.clone();
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    Pool {
        uid,
        name: pool.name_any(),
        guest_type: spec.guest_type.clone(),
        vmid_min: spec.vmid_range.min,
        vmid_max: spec.vmid_range.max,
        stale_seconds: spec.stale_seconds(),
        namespaces,
        paused: spec.paused,
        deleting: false,
        not_ready: survey.fault.as_ref().map(|fault| fault.reason.into()),
        trouble: None,
        revision: json!([spec.template, nodes, spec.readiness.until]).to_string(),
        recipe: Recipe {
            secret: spec.proxmox.secret_ref.name.clone(),
            name_prefix: spec.proxmox.name_prefix.clone(),
            resource_pool: spec.proxmox.resource_pool.clone(),
            max_operations: spec.proxmox.max_concurrent_operations,
            wait_for_agent: spec.readiness.until != ReadyWhen::Started,
            wait_for_address: spec.readiness.until == ReadyWhen::Address,
            ready_timeout_seconds: spec.readiness.timeout_seconds,
            sources: survey.sources.clone(),
            workplace: spec.guest.as_ref().and_then(Workplace::of),
        },
    }
}

pub fn status(
    previous: &VmPoolStatus,
    generation: i64,
    pool: &Pool,
    counts: &Counts,
    survey: &Survey,
    trouble: Option<&Trouble>,
    now: Timestamp,
) -> VmPoolStatus {
    let capacity = if pool.vmid_max == 0 { 0 } else { range(pool).size() };
    let free = if pool.paused || pool.not_ready.is_some() { 0 } else { counts.free };
    let mut conditions = Conditions::after(&previous.conditions, now);

    let fault = survey.fault.clone().or_else(|| standstill(counts, trouble));
    let (reason, message) = match &fault {
        Some(fault) => (fault.reason, fault.message.as_str()),
        None if pool.deleting => ("Draining", "the pool goes once its leases have ended and its VMs are destroyed"),
        None if pool.paused => ("Paused", "no leases are granted until spec.paused is cleared"),
        None if counts.draining > 0 => ("Draining", "vmids that left the range are given up as they become clean"),
        None if counts.slots < capacity => ("Draining", "part of the range is still draining from another pool"),
        None if free == 0 => ("Exhausted", "no slot is free; further jobs wait"),
        None => ("Available", ""),
    };
    conditions.set("Ready", fault.is_none(), reason, message);
    let mut set = |kind, cause: Option<(&str, String)>| match cause {
        Some((reason, message)) => conditions.set(kind, true, reason, &message),
        None => conditions.set(kind, false, "AsExpected", ""),
    };
    set("Stalled", fault.as_ref().filter(|fault| fault.stalled).map(|fault| (fault.reason, fault.message.clone())));
    let saturated = i64::from(counts.leased) * 5 > i64::from(capacity) * 4 && counts.eligible > 0;
    set(
        "Saturated",
        saturated
            .then(|| ("JobsWaiting", "over 80% of the slots are leased and jobs wait; widen spec.vmidRange".into())),
    );
    let blocked =
        (counts.blocked > 0).then(|| ("SlotsBlocked", "slots are out of service; see status.blockedSlots".into()));
    let down = (!survey.nodes_down.is_empty()).then(|| ("NodeDown", format!("down: {}", survey.nodes_down.join(", "))));
    let local = trouble.filter(|trouble| !trouble.everywhere).map(|trouble| (trouble.reason, trouble.message.clone()));
    let failing = counts.failing.clone().map(|failure| ("ProvisioningFailing", failure));
    set("Degraded", local.or(failing).or(down).or(blocked));

    let blocked_slots = counts.blocked_slots.iter();
    VmPoolStatus {
        observed_generation: generation,
        capacity,
        leased: counts.leased,
        free,
        warm: counts.warm,
        queued: counts.queued,
        cleaning: counts.cleaning,
        draining: counts.draining,
        outdated: counts.outdated,
        blocked: counts.blocked,
        blocked_slots: blocked_slots
            .map(|b| BlockedSlot { vmid: b.vmid, reason: b.reason.clone(), message: b.message.clone() })
            .collect(),
        stale_lease_seconds: pool.stale_seconds,
        conditions: conditions.list,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conditions_follow_the_counts() {
        let pool = Pool { vmid_min: 100, vmid_max: 109, ..Pool::default() };
        let counts = |leased, eligible| Counts { slots: 10, leased, free: 10 - leased, eligible, ..Counts::default() };
        let sound = Survey::default();
        let stalled = Survey::from(Fault::stalled("SecretMissing", String::new()));
        let unreachable = Survey::from(Fault { reason: "ProxmoxUnreachable", message: String::new(), stalled: false });
        let node_down = Survey { nodes_down: vec!["pve2".into()], ..Survey::default() };
        for (pool, counts, survey, expected) in [
            (&pool, counts(0, 0), &sound, "Ready=Available"),
            (&pool, counts(10, 0), &sound, "Ready=Exhausted"),
            (&pool, counts(8, 3), &sound, "Ready=Available"),
            (&pool, counts(9, 3), &sound, "Ready=Available Saturated=JobsWaiting"),
            (&Pool { paused: true, ..pool.clone() }, counts(0, 3), &sound, "Ready=Paused"),
            (&pool, Counts { draining: 1, ..counts(1, 0) }, &sound, "Ready=Draining"),
            (&pool, Counts { blocked: 1, ..counts(1, 0) }, &sound, "Ready=Available Degraded=SlotsBlocked"),
            (&pool, counts(0, 0), &node_down, "Ready=Available Degraded=NodeDown"),
            (&pool, counts(0, 0), &stalled, "Stalled=SecretMissing"),
            (&pool, counts(0, 0), &unreachable, ""),
        ] {
            let first = status(&VmPoolStatus::default(), 1, pool, &counts, survey, None, Timestamp::UNIX_EPOCH);
            let holding =
                first.conditions.iter().filter(|c| c.status == "True").map(|c| format!("{}={}", c.type_, c.reason));
            assert_eq!(holding.collect::<Vec<_>>().join(" "), expected);
            assert_eq!(status(&first, 1, pool, &counts, survey, None, Timestamp::MAX), first, "nothing may tick");
        }
    }
}
