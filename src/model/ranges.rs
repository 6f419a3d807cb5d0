//! The rules that apply between pools: ranges are disjoint unless one takes from the other, no template lies in a range,
//! and no pool shares the bridge on which another has its private networks.

use crate::api::pool::{MAX_VMID, MIN_VMID, VmPoolSpec, VmidRange};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// The vmids and the bridges that one pool needs for itself.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Claim {
    pub pool: String,
    pub range: VmidRange,
    pub templates: Vec<i32>,
    #[serde(default)]
    pub take_from: Vec<String>,
    pub private_bridge: Option<String>,
    #[serde(default)]
    pub shared_bridges: Vec<String>,
    #[serde(default)]
    pub secret: String,
}

impl Claim {
    pub fn of(pool: &str, spec: &VmPoolSpec) -> Self {
        Self {
            pool: pool.into(),
            range: spec.vmids(),
            templates: spec.template_vmids(),
            take_from: spec.vmid_range.take_from.clone(),
            private_bridge: spec.private_network().map(|private| private.bridge.clone()),
            shared_bridges: spec
                .isolation
                .iter()
                .flat_map(|rule| &rule.networks)
                .map(|network| network.bridge.clone())
                .collect(),
            secret: spec.proxmox.secret_ref.name.clone(),
        }
    }

    /// Returns a claim that has no part in any network.
    pub fn of_vmids(pool: &str, range: VmidRange, templates: Vec<i32>) -> Self {
        let (take_from, private_bridge, shared_bridges, secret) = Default::default();
        Self { pool: pool.into(), range, templates, take_from, private_bridge, shared_bridges, secret }
    }

    /// Returns the fault if `other` lets its VMs onto this pool's private bridge, where they could reach every VLAN, or
    /// has VMs there that this pool's token may not see.
    pub fn intrusion_by(&self, other: &Claim) -> Option<String> {
        let bridge = self.private_bridge.as_ref()?;
        let how = match other.shared_bridges.contains(bridge) {
            true => "a shared network of",
            false if other.private_bridge.as_ref() == Some(bridge) && other.secret != self.secret => {
                "that of another Secret's"
            }
            false => return None,
        };
        Some(format!(
            "spec.isolation: {bridge} is the private bridge of pool \"{}\" and {how} pool \"{}\", so give one of them another bridge",
            self.pool, other.pool
        ))
    }

    /// Returns every way in which this claim collides with `others`, followed by a cure, or nothing if it fits.
    /// `current` is the range that its pool has now: a giver may stay where it is, but not grow into its taker.
    pub fn faults(&self, current: Option<VmidRange>, others: &[Claim]) -> Vec<String> {
        let mut faults = Vec::new();
        let mut report = |fault: String| {
            if !faults.contains(&fault) {
                faults.push(fault);
            }
        };
        let (mut range_collides, mut givers) = (false, BTreeSet::new());
        for other @ Claim { pool, range, templates, take_from, .. } in others {
            self.intrusion_by(other).or(other.intrusion_by(self)).into_iter().for_each(&mut report);
            let is_agreed = |shared: &VmidRange| {
                self.take_from.contains(pool)
                    || (take_from.contains(&self.pool) && current.is_some_and(|own| shared.without(own).is_empty()))
            };
            if let Some(shared) = self.range.shared_with(*range).filter(|shared| !is_agreed(shared)) {
                givers.insert(&**pool);
                range_collides = true;
                report(format!("spec.vmidRange: {} overlaps pool \"{pool}\" ({range}) at vmids {shared}", self.range));
            }
            for vmid in templates.iter().filter(|vmid| self.range.contains(**vmid)) {
                range_collides = true;
                report(format!("spec.vmidRange: {} contains vmid {vmid}, a template of pool \"{pool}\"", self.range));
            }
            for vmid in self.templates.iter().filter(|vmid| range.contains(**vmid)) {
                report(format!(
                    "spec.template: vmid {vmid} lies in the range of pool \"{pool}\" ({range}), so use a template outside it"
                ));
            }
        }
        if !givers.is_empty() {
            let givers = Vec::from_iter(givers).join(", ");
            report(format!(
                "to move vmids from one pool to another, shrink the giver and set spec.vmidRange.takeFrom: [{givers}] in the taker"
            ));
        }
        if range_collides && let Some(free) = self.nearest_free(self.range.size(), others) {
            report(format!("the nearest free range of that size is {free}"));
        }
        faults
    }

    /// Returns the range of `size` vmids that starts closest to this claim's and collides with nothing.
    pub fn nearest_free(&self, size: i32, others: &[Claim]) -> Option<VmidRange> {
        let templates = others.iter().chain([self]).flat_map(|claim| &claim.templates);
        let taken: Vec<VmidRange> =
            templates.map(|&vmid| VmidRange { min: vmid, max: vmid }).chain(others.iter().map(|c| c.range)).collect();
        let beside_taken = taken.iter().flat_map(|t| [t.max.saturating_add(1), t.min.saturating_sub(size)]);
        beside_taken
            .chain([self.range.min, MAX_VMID.saturating_sub(size) + 1])
            .map(|min| VmidRange { min, max: min.saturating_add(size - 1) })
            .filter(|free| free.min >= MIN_VMID && free.max <= MAX_VMID)
            .filter(|free| taken.iter().all(|t| t.shared_with(*free).is_none()))
            .min_by_key(|free| (free.min.abs_diff(self.range.min), -free.min))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(pool: &str, min: i32, max: i32, template: i32) -> Claim {
        Claim::of_vmids(pool, VmidRange { min, max }, vec![template])
    }

    #[test]
    fn a_refusal_lists_every_fault_and_a_free_range() {
        let others = [claim("a", 200, 209, 215), claim("b", 300, 309, 100)];
        assert_eq!(
            claim("new", 209, 218, 300).faults(None, &others),
            [
                "spec.vmidRange: 209-218 overlaps pool \"a\" (200-209) at vmids 209",
                "spec.vmidRange: 209-218 contains vmid 215, a template of pool \"a\"",
                "spec.template: vmid 300 lies in the range of pool \"b\" (300-309), so use a template outside it",
                "to move vmids from one pool to another, shrink the giver and set spec.vmidRange.takeFrom: [a] in the taker",
                "the nearest free range of that size is 216-225",
            ]
        );
        assert_eq!(claim("neighbour", 210, 214, 215).faults(None, &others), [""; 0]);
    }

    #[test]
    fn only_a_taker_may_grow_into_its_giver() {
        let taker = |max| Claim { take_from: vec!["giver".into()], ..claim("taker", 200, max, 100) };
        let (giver, current) = (|min| claim("giver", min, 219, 100), Some(VmidRange { min: 210, max: 219 }));
        for (claim, current, other, fits) in [
            (taker(214), None, giver(210), true),
            (taker(214), None, claim("third", 210, 219, 100), false),
            (taker(214), None, claim("giver", 210, 219, 205), false),
            (giver(210), current, taker(214), true),
            (giver(212), current, taker(214), true),
            (giver(209), current, taker(214), false),
            (giver(210), None, taker(214), false),
        ] {
            assert_eq!(claim.faults(current, std::slice::from_ref(&other)).is_empty(), fits, "{claim:?} {other:?}");
        }
    }

    #[test]
    fn the_suggested_range_is_the_nearest_that_would_be_admitted() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut random = |template| {
                let min = rng.i32(100..200);
                claim("p", min, min + rng.i32(0..20), template + rng.i32(0..100))
            };
            let (own, others) = (random(1000), [random(100), random(100), random(100)]);
            let size = own.range.size();
            let fits = |min: &i32| claim("p", *min, min + size - 1, 1000).faults(None, &others).is_empty();
            let best = (100..400).filter(fits).map(|min| min.abs_diff(own.range.min)).min();
            let free = own.nearest_free(size, &others).unwrap();
            assert!(fits(&free.min) && free.size() == size);
            assert_eq!(Some(free.min.abs_diff(own.range.min)), best);
        }
    }
}
