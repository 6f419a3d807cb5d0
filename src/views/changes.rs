//! What applying new pools over old ones would do.

use super::fleet::LiveLease;
use crate::api::pool::{VmPool, VmidRange};
use crate::model::identity::revision;
use crate::model::ranges::Claim;
use kube::ResourceExt;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

const MOST_LEASES_NAMED: usize = 10;

#[derive(Serialize)]
pub struct Change {
    pub pool: String,
    /// `create`, `change` or `delete`.
    pub action: &'static str,
    /// Why admission would refuse the change, and how to correct it.
    pub refusal: Option<String>,
    pub effects: Vec<String>,
}

/// The pools before and after a change. A pool that is in `old` and not in `new` is deleted.
pub struct Comparison<'a> {
    pub old: &'a [VmPool],
    pub new: &'a [VmPool],
    pub leases: &'a [LiveLease],
}

pub fn named<'a>(pools: &'a [VmPool], like: &VmPool) -> Option<&'a VmPool> {
    pools.iter().find(|pool| pool.metadata.name == like.metadata.name)
}

fn claim(pool: &VmPool) -> Claim {
    Claim::of(&pool.name_any(), &pool.spec)
}

impl Comparison<'_> {
    pub fn changes(&self) -> Vec<Change> {
        let applied = self.new.iter().filter_map(|new| {
            let old = named(self.old, new);
            let (action, effects) = match old {
                None => ("create", self.gains(None, new)),
                Some(old) if old.spec == new.spec => return None,
                Some(old) => {
                    ("change", [self.gains(Some(old), new), self.losses(old, Some(new)), effects(old, new)].concat())
                }
            };
            Some(Change { pool: new.name_any(), action, refusal: self.refusal(old, new), effects })
        });
        let deleted = self.old.iter().filter(|old| named(self.new, old).is_none());
        let deleted = deleted.map(|old| Change {
            pool: old.name_any(),
            action: "delete",
            refusal: None,
            effects: self.losses(old, None),
        });
        applied.chain(deleted).collect()
    }

    /// Returns why admission would refuse `new`. Pools are admitted one by one, in any order, and GitOps tools try all
    /// before they store any. So a pool has to fit beside the others both as they are and as they will be.
    fn refusal(&self, old: Option<&VmPool>, new: &VmPool) -> Option<String> {
        let staying = self.old.iter().filter(|other| other.metadata.deletion_timestamp.is_none());
        let others = staying.chain(self.new).filter(|other| other.metadata.name != new.metadata.name);
        let faults = claim(new).faults(old.map(|old| old.spec.vmids()), &Vec::from_iter(others.map(claim)));
        (!faults.is_empty() && old.is_none_or(|old| claim(old) != claim(new))).then(|| faults.join("; "))
    }

    fn gains(&self, old: Option<&VmPool>, new: &VmPool) -> Vec<String> {
        let gained = old.map_or(vec![new.spec.vmids()], |old| new.spec.vmids().without(old.spec.vmids()));
        let mut effects = Vec::new();
        for (vmids, giver) in gained.into_iter().flat_map(|vmids| by_owner(vmids, self.old)) {
            let Some(giver) = giver else {
                effects.push(format!("gets vmids {vmids} at once"));
                continue;
            };
            let (name, giver_after) = (giver.name_any(), named(self.new, giver));
            let withheld = giver_after.and_then(|after| after.spec.vmids().shared_with(vmids));
            for taken in withheld.map_or(vec![vmids], |withheld| vmids.without(withheld)) {
                effects.push(format!("takes vmids {taken} from pool {name}{}", self.waiting_clause(taken)));
            }
            effects.extend(
                withheld.map(|withheld| format!("waits for vmids {withheld}, which pool {name} keeps in its range")),
            );
            if giver_after.is_some() && !giver.spec.vmid_range.take_from.contains(&new.name_any()) {
                let taker = new.name_any();
                effects.push(format!("a revert of this must also set vmidRange.takeFrom: [{taker}] in pool {name}"));
            }
        }
        effects
    }

    fn losses(&self, old: &VmPool, new: Option<&VmPool>) -> Vec<String> {
        let lost = new.map_or(vec![old.spec.vmids()], |new| old.spec.vmids().without(new.spec.vmids()));
        let effect = |(vmids, taker): (VmidRange, Option<&VmPool>)| match taker {
            Some(taker) => format!("gives vmids {vmids} to pool {}", taker.name_any()),
            None => format!("drains vmids {vmids}{}", self.waiting_clause(vmids)),
        };
        lost.into_iter().flat_map(|vmids| by_owner(vmids, self.new)).map(effect).collect()
    }

    /// Returns ", waiting for …" with the live leases on these vmids, or an empty string if there are none.
    fn waiting_clause(&self, vmids: VmidRange) -> String {
        let leases =
            self.leases.iter().filter_map(|lease| Some((lease.vmid.filter(|vmid| vmids.contains(*vmid))?, lease)));
        let mut names =
            Vec::from_iter(leases.map(|(vmid, lease)| format!("{} on {vmid} ({})", lease.holder(), lease.state)));
        if names.len() > MOST_LEASES_NAMED {
            let others = names.drain(MOST_LEASES_NAMED..).count();
            names.push(format!("{others} more"));
        }
        if names.is_empty() { String::new() } else { format!(", waiting for {}", names.join(", ")) }
    }

    /// Compares the RAM that the new pools take, with every slot in use, with the RAM that their nodes have.
    /// Both figures are known only from the status of the old pools.
    pub fn memory(&self) -> Option<String> {
        let known = Vec::from_iter(
            self.old.iter().flat_map(|pool| pool.status.iter().flat_map(|s| &s.nodes).map(move |node| (pool, node))),
        );
        let (mut needed, mut nodes, mut unknown) = (0, BTreeSet::new(), Vec::new());
        for pool in self.new {
            let mut alike = known.clone();
            alike.retain(|(old, _)| old.spec.template_vmids() == pool.spec.template_vmids());
            match alike.iter().filter_map(|(_, node)| node.vm_memory_mib).max() {
                Some(each) => needed += each.saturating_mul(pool.spec.vmids().size().into()),
                None => unknown.push(pool.name_any()),
            }
            nodes.extend(pool.spec.nodes.iter().filter(|node| !node.paused).map(|node| &node.name));
            if pool.spec.nodes.is_empty() {
                nodes.extend(alike.iter().filter(|(old, _)| old.spec.nodes.is_empty()).map(|(_, node)| &node.name));
            }
        }
        let sizes: BTreeMap<_, _> = known.iter().filter_map(|(_, node)| Some((&node.name, node.memory_mib?))).collect();
        unknown.extend(nodes.iter().filter(|node| !sizes.contains_key(*node)).map(|node| format!("node {node}")));
        let available: i64 = nodes.iter().filter_map(|node| sizes.get(node)).sum();
        let verdict = if needed > available { "; jobs will wait as NodesFull before the slots run out" } else { "" };
        let left_out = if unknown.is_empty() {
            verdict.into()
        } else {
            format!("; not known, and left out: {}", unknown.join(", "))
        };
        let [needed_gib, available_gib] = [needed, available].map(|mib| mib as f64 / 1024.0);
        (needed > 0).then(|| format!("With every slot in use, the pools take {needed_gib:.1} GiB of RAM, and their nodes have {available_gib:.1} GiB{left_out}."))
    }
}

/// Splits a range into parts, in order, each with the pool that owns it, if any does.
fn by_owner(vmids: VmidRange, pools: &[VmPool]) -> Vec<(VmidRange, Option<&VmPool>)> {
    let (mut parts, mut unowned) = (Vec::new(), vec![vmids]);
    for pool in pools {
        parts.extend(unowned.iter().filter_map(|part| Some((part.shared_with(pool.spec.vmids())?, Some(pool)))));
        unowned = unowned.into_iter().flat_map(|part| part.without(pool.spec.vmids())).collect();
    }
    parts.extend(unowned.into_iter().map(|part| (part, None)));
    parts.sort_by_key(|(part, _)| part.min);
    parts
}

fn effects(old: &VmPool, new: &VmPool) -> Vec<String> {
    let (was, will) = (&old.spec, &new.spec);
    let wanted_warm = was.warm.max(was.autoscale.map_or(0, |autoscale| autoscale.min));
    let warm = old.status.as_ref().map_or(wanted_warm, |status| status.warm);
    let mut effects = Vec::new();
    if will.paused && !was.paused {
        effects.push(format!("grants no more leases, and destroys its {warm} warm VMs"));
    } else if revision(was, &[]) != revision(will, &[]) {
        effects.push(format!("replaces its {warm} warm VMs; running leases finish as they are"));
    }
    let paused = will.nodes.iter().filter(|node| node.paused && !was.nodes.contains(node));
    effects.extend(paused.map(|node| format!("empties node {}: its warm VMs go, and its leases finish", node.name)));
    if will.isolation.clone().unwrap_or_default() != was.isolation.clone().unwrap_or_default() {
        effects.push("judges its running VMs by the new isolation, and stops those that break it".into());
    }
    if let Some(private) = will.private_network().filter(|private| Some(*private) != was.private_network()) {
        effects.push(format!("gives each new VM one of the tags {} on {}", private.vlans, private.bridge));
    }
    let [was, will] = [was, will].map(|spec| serde_json::json!(spec));
    let fields =
        BTreeSet::from_iter([&was, &will].into_iter().filter_map(|spec| spec.as_object()).flat_map(|spec| spec.keys()));
    let changed = fields.into_iter().filter(|field| *field != "vmidRange" && was[field] != will[field]);
    let shown = |value: &serde_json::Value| if value.is_null() { "unset".into() } else { value.to_string() };
    effects.extend(changed.map(|field| format!("{field}: {} becomes {}", shown(&was[field]), shown(&will[field]))));
    effects
}
