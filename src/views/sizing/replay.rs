//! A pool's history, served again at another size in the scheduler's order.

use super::{Prediction, percentile};
use crate::model::fair_share::{Entitlement, Shares, Standing, next_to_serve, rank};
use crate::store::history::LeaseUse;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

/// One lease to replay. Its times are in microseconds.
struct Lease {
    arrival: i64,
    length: i64,
    priority: i32,
    queue: usize,
}

pub struct History {
    leases: Vec<Lease>,
    /// The entitlement of each queue. A pool with fair share has a queue for each namespace, and any other has one.
    entitlements: Vec<Entitlement>,
}

impl History {
    pub fn of(demand: &[LeaseUse], shares: Option<&Shares>) -> Self {
        let (mut queues, mut entitlements) = (HashMap::new(), Vec::new());
        let micros = |seconds: f64| (seconds * 1e6) as i64;
        let mut leases = Vec::with_capacity(demand.len());
        for used in demand {
            let queue = *queues.entry(shares.map(|_| &used.namespace)).or_insert_with(|| {
                entitlements.push(shares.map_or(Entitlement::EQUAL, |shares| shares.entitlement(&used.namespace)));
                entitlements.len() - 1
            });
            let (arrival, length) = (micros(used.arrival), micros(used.length.max(0.0)));
            leases.push(Lease { arrival, length, priority: used.priority, queue });
        }
        Self { leases, entitlements }
    }

    pub fn replay(&self, size: i32) -> Prediction {
        self.replay_with_peak(size).0
    }

    /// Returns the predicted waits, and the most slots in use at once. A namespace whose `max` is 0 is left out.
    pub fn replay_with_peak(&self, size: i32) -> (Prediction, i32) {
        let mut queues = vec![(Standing::default(), BinaryHeap::new()); self.entitlements.len()];
        let (mut endings, mut peak) = (BinaryHeap::<Reverse<(i64, usize)>>::new(), 0);
        let (mut coming, mut waits) =
            (self.leases.iter().enumerate().peekable(), Vec::with_capacity(self.leases.len()));
        while let Some(now) =
            coming.peek().map(|(_, lease)| lease.arrival).into_iter().chain(endings.peek().map(|end| end.0.0)).min()
        {
            while let Some((index, lease)) = coming.next_if(|(_, lease)| lease.arrival <= now) {
                queues[lease.queue].1.push(Reverse(rank(lease.priority, index)));
            }
            while let Some(&Reverse((_, queue))) = endings.peek().filter(|end| end.0.0 <= now) {
                let standing = &mut queues[queue].0;
                (standing.leases, standing.slots) = (standing.leases - 1, standing.slots - 1);
                endings.pop();
            }
            while endings.len() < size as usize
                && let Some(queue) = next_to_serve(
                    queues
                        .iter()
                        .zip(&self.entitlements)
                        .map(|((standing, waiting), entitlement)| waiting.peek().map(|_| (*entitlement, *standing))),
                )
                && let Some(Reverse((_, index))) = queues[queue].1.pop()
            {
                waits.push((now - self.leases[index].arrival) as f64 / 1e6);
                queues[queue].0 = queues[queue].0.served(waits.len() as i64);
                endings.push(Reverse((now + self.leases[index].length, queue)));
            }
            peak = peak.max(endings.len() as i32);
        }
        let mean_wait_seconds = waits.iter().sum::<f64>() / waits.len().max(1) as f64;
        (Prediction { size, mean_wait_seconds, p95_wait_seconds: percentile(waits, 95).unwrap_or_default() }, peak)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn lease(length: f64, priority: i32, namespace: &str) -> LeaseUse {
        LeaseUse { arrival: 100.0, length, priority, namespace: namespace.into(), ..LeaseUse::default() }
    }

    #[test]
    fn a_burst_waits_in_rounds() {
        let burst = History::of(&vec![lease(10.0, 0, ""); 20], None);
        for (size, mean, p95) in [(1, 95.0, 180.0), (5, 15.0, 30.0), (19, 0.5, 0.0), (500, 0.0, 0.0)] {
            assert_eq!(burst.replay(size), Prediction { size, mean_wait_seconds: mean, p95_wait_seconds: p95 });
        }
    }

    #[test]
    fn the_peak_is_the_most_slots_that_are_of_use() {
        let demand = [(0.0, "a"), (1.0, "a"), (2.0, "b"), (50.0, "b")]
            .map(|(arrival, namespace)| LeaseUse { arrival, ..lease(10.0, 0, namespace) });
        for (sharing, expected) in [(json!({}), 3), (json!({"default": {"max": 1}}), 2)] {
            let history = History::of(&demand, Some(&Shares::of(&serde_json::from_value(sharing).unwrap())));
            let (unlimited, peak) = history.replay_with_peak(500);
            assert_eq!((peak, history.replay(peak).mean_wait_seconds), (expected, unlimited.mean_wait_seconds));
            assert!(history.replay(peak - 1).mean_wait_seconds > unlimited.mean_wait_seconds);
        }
    }

    #[test]
    fn priority_and_sharing_change_who_waits() {
        let demand = |priority| [lease(90.0, 0, "a"), lease(90.0, 0, "a"), lease(3.0, priority, "b")];
        for (priority, sharing, size, mean) in [
            (0, None, 1, 90.0),
            (1, None, 1, 32.0),
            (0, Some(json!({})), 1, 61.0),
            (0, Some(json!({"default": {"max": 1}})), 9, 30.0),
        ] {
            let shares = sharing.map(|sharing| Shares::of(&serde_json::from_value(sharing).unwrap()));
            assert_eq!(History::of(&demand(priority), shares.as_ref()).replay(size).mean_wait_seconds, mean);
        }
    }
}
