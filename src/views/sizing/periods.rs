//! A pool's waits and use over time.

use super::percentile;
use crate::store::history::LeaseUse;
use serde::{Deserialize, Serialize};

const PERIODS: usize = 48;

#[derive(Serialize, Deserialize, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Period {
    /// The start of the period, in seconds since 1970.
    pub start: f64,
    pub most_slots_used: i32,
    /// The 95th percentile of the waits of the jobs that arrived in the period.
    pub p95_wait_seconds: f64,
}

/// Divides the history into equal periods. `demand` must be in order of arrival.
pub fn of(demand: &[LeaseUse]) -> Vec<Period> {
    let taken_and_freed =
        |used: &LeaseUse| [(used.arrival + used.wait, 1), (used.arrival + used.wait + used.length, -1)];
    let mut changes = Vec::from_iter(demand.iter().flat_map(taken_and_freed));
    changes.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    let (Some(first), Some(&(end, _))) = (demand.first(), changes.last()) else { return Vec::new() };
    let step = (end - first.arrival) / PERIODS as f64;
    let (mut changes, mut arrivals, mut in_use) = (changes.into_iter().peekable(), demand.iter().peekable(), 0);
    let period = |number: usize| {
        let (start, mut most_slots_used) = (first.arrival + step * number as f64, in_use);
        while let Some((_, change)) = changes.next_if(|(time, _)| *time < start + step) {
            in_use += change;
            most_slots_used = most_slots_used.max(in_use);
        }
        let waits = std::iter::from_fn(|| arrivals.next_if(|used| used.arrival < start + step).map(|used| used.wait));
        Period { start, most_slots_used, p95_wait_seconds: percentile(waits.collect(), 95).unwrap_or_default() }
    };
    (0..PERIODS).map(period).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_that_passes_from_one_lease_to_the_next_counts_once() {
        let lease = |arrival, wait, length| LeaseUse { arrival, wait, length, ..LeaseUse::default() };
        let periods = of(&[lease(0.0, 0.0, 10.5), lease(1.0, 9.5, 37.5), lease(20.2, 0.0, 1.0)]);
        let at = |second: usize| (periods[second].most_slots_used, periods[second].p95_wait_seconds);
        assert_eq!([0, 1, 10, 20, 22].map(at), [(1, 0.0), (1, 9.5), (1, 0.0), (2, 0.0), (1, 0.0)]);
    }
}
