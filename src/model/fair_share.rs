//! Which job and which namespace is served next. The scheduler and the replay of history both go by these rules.

use crate::api::sharing::{Share, Sharing};
use serde::{Deserialize, Serialize};
use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

/// Returns the sort key of a job in its queue. The lowest is served first.
pub fn rank<Age>(priority: i32, age: Age) -> (Reverse<i32>, Age) {
    (Reverse(priority), age)
}

/// A pool's sharing, with every default filled in. `routines/schedule.sql` reads it too.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Shares {
    default: Entitlement,
    named: BTreeMap<String, Entitlement>,
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Entitlement {
    pub max: Option<i32>,
    pub weight: i32,
}

impl Entitlement {
    pub const EQUAL: Self = Self { max: None, weight: 1 };

    fn changed_by(self, share: Share) -> Self {
        Self { max: share.max.or(self.max), weight: share.weight.unwrap_or(self.weight) }
    }

    pub fn is_at_max(self, leases: i32) -> bool {
        self.max.is_some_and(|max| leases >= max)
    }
}

impl Shares {
    pub fn of(sharing: &Sharing) -> Self {
        let default = Entitlement::EQUAL.changed_by(sharing.default.unwrap_or_default());
        let named = sharing.namespaces.iter().map(|named| (named.name.clone(), default.changed_by(named.share)));
        Self { default, named: named.collect() }
    }

    pub fn entitlement(&self, namespace: &str) -> Entitlement {
        self.named.get(namespace).copied().unwrap_or(self.default)
    }
}

/// What a namespace has of a pool.
#[derive(Deserialize, Clone, Copy, Debug, Default)]
pub struct Standing {
    pub leases: i32,
    /// The namespace's slots, including those whose VMs are being destroyed. Without those, short jobs would hardly count.
    pub slots: i32,
    /// The namespace's latest grant, as a number that rises with each grant of the pool. Among equals,
    /// the lowest goes first.
    pub last_grant: i64,
}

/// Returns the index of the waiting namespace that is served next. Among equals, that is the first.
pub fn next_to_serve(waiting: impl IntoIterator<Item = Option<(Entitlement, Standing)>>) -> Option<usize> {
    let waiting = waiting.into_iter().enumerate().filter_map(|(index, namespace)| Some((index, namespace?)));
    let allowed = waiting.filter(|(_, (entitlement, standing))| !entitlement.is_at_max(standing.leases));
    allowed.min_by(|(_, a), (_, b)| compare(a, b)).map(|(index, _)| index)
}

fn compare((a_share, a): &(Entitlement, Standing), (b_share, b): &(Entitlement, Standing)) -> Ordering {
    let scaled = |standing: &Standing, other: &Entitlement| {
        (i64::from(standing.slots) * i64::from(other.weight), standing.last_grant)
    };
    scaled(a, b_share).cmp(&scaled(b, a_share))
}

impl Standing {
    pub fn served(self, grant: i64) -> Self {
        Self { leases: self.leases + 1, slots: self.slots + 1, last_grant: grant }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fewest_slots_per_weight_go_first_and_equals_take_turns() {
        let waits = |weight, max, slots, last_grant| {
            Some((Entitlement { weight, max }, Standing { leases: slots, slots, last_grant }))
        };
        for (waiting, expected) in [
            ([waits(1, None, 7, 0), waits(1, None, 0, 9)], Some(1)),
            ([waits(3, None, 5, 9), waits(1, None, 2, 0)], Some(0)),
            ([waits(3, None, 6, 9), waits(1, None, 2, 0)], Some(1)),
            ([waits(1, None, 0, 9), waits(1, None, 0, 8)], Some(1)),
            ([waits(9, Some(2), 2, 0), waits(1, None, 50, 9)], Some(1)),
            ([waits(1, Some(0), 0, 0), None], None),
        ] {
            assert_eq!(next_to_serve(waiting), expected, "{waiting:?}");
        }
    }
}
