//! Whose turn it is. The scheduler and the replay of history both go by this.

use crate::api::sharing::{Share, Sharing};
use serde::{Deserialize, Serialize};
use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

/// Orders the jobs of one queue: the least is served first.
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
    /// Also those whose VMs are being destroyed. Without them, short jobs would hardly count.
    pub slots: i32,
    /// Rises with each grant of the pool. Among equals, the one that has waited longest goes first.
    pub last_grant: i64,
}

/// Which of the waiting namespaces is served next. Among equals, the first.
pub fn next_to_serve(waiting: impl IntoIterator<Item = Option<(Entitlement, Standing)>>) -> Option<usize> {
    let allowed = waiting.into_iter().enumerate().filter_map(|(index, namespace)| {
        namespace
            .filter(|(entitlement, standing)| !entitlement.is_at_max(standing.leases))
            .map(|namespace| (index, namespace))
    });
    allowed.min_by(|(_, a), (_, b)| compare(a, b)).map(|(index, _)| index)
}

fn compare((a_share, a): &(Entitlement, Standing), (b_share, b): &(Entitlement, Standing)) -> Ordering {
    let scaled = |standing: &Standing, other: &Entitlement| {
        (i64::from(standing.slots) * i64::from(other.weight), standing.last_grant)
    };
    scaled(a, b_share).cmp(&scaled(b, a_share))
}

impl Standing {
    pub fn served(self, turn: i64) -> Self {
        Self { leases: self.leases + 1, slots: self.slots + 1, last_grant: turn }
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
