//! The rules that hold between pools: ranges are disjoint, and no template lies in a range.

use crate::api::pool::{MAX_VMID, MIN_VMID, VmPoolSpec, VmidRange};
use serde::{Deserialize, Serialize};

/// The vmids that one pool needs for itself.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Claim {
    pub pool: String,
    pub range: VmidRange,
    pub templates: Vec<i32>,
}

impl Claim {
    pub fn of(pool: &str, spec: &VmPoolSpec) -> Self {
        Self { pool: pool.into(), range: spec.vmid_range, templates: spec.template_vmids() }
    }

    /// Every way in which this claim collides with `others`, then a cure. Empty if it fits.
    pub fn faults(&self, others: &[Claim]) -> Vec<String> {
        let mut faults = Vec::new();
        let mut report = |fault: String| {
            if !faults.contains(&fault) {
                faults.push(fault);
            }
        };
        let mut range_collides = false;
        for Claim { pool, range, templates } in others {
            if let Some(shared) = self.range.shared_with(*range) {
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
        if range_collides && let Some(free) = self.nearest_free(self.range.size(), others) {
            report(format!("the nearest free range of that size is {free}"));
        }
        faults
    }

    /// The range of `size` vmids that starts closest to this claim's and collides with nothing.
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
        Claim { pool: pool.into(), range: VmidRange { min, max }, templates: vec![template] }
    }

    #[test]
    fn a_refusal_lists_every_fault_and_a_free_range() {
        let others = [claim("a", 200, 209, 215), claim("b", 300, 309, 100)];
        assert_eq!(
            claim("new", 209, 218, 300).faults(&others),
            [
                "spec.vmidRange: 209-218 overlaps pool \"a\" (200-209) at vmids 209",
                "spec.vmidRange: 209-218 contains vmid 215, a template of pool \"a\"",
                "spec.template: vmid 300 lies in the range of pool \"b\" (300-309), so use a template outside it",
                "the nearest free range of that size is 216-225",
            ]
        );
        assert_eq!(claim("neighbour", 210, 214, 215).faults(&others), [""; 0]);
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
            let fits = |min: &i32| claim("p", *min, min + size - 1, 1000).faults(&others).is_empty();
            let best = (100..400).filter(fits).map(|min| min.abs_diff(own.range.min)).min();
            let free = own.nearest_free(size, &others).unwrap();
            assert!(fits(&free.min) && free.size() == size);
            assert_eq!(Some(free.min.abs_diff(own.range.min)), best);
        }
    }
}
