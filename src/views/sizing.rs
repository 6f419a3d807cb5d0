//! The size that a pool needs, from a replay of its history.

use crate::api::pool::{MAX_SLOTS, VmidRange};
use crate::model::ranges::Claim;
use crate::store::pools::Pool;
use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Duration;

/// With fewer, a 95th percentile is just the worst case.
const FEWEST_LEASES: usize = 20;

#[derive(Serialize, Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct Question {
    /// Default: 30 days ago.
    pub since: Option<Timestamp>,
    /// Default: 60.
    pub target_wait_seconds: Option<f64>,
    /// To be shown besides, separated by commas.
    pub sizes: String,
}

impl Question {
    pub fn since(&self) -> Timestamp {
        self.since.unwrap_or_else(|| Timestamp::now() - Duration::from_secs(30 * 86_400))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Advice {
    pub pool: String,
    pub leases: usize,
    /// From the first arrival to the last.
    pub period_seconds: f64,
    pub current_size: i32,
    pub target_wait_seconds: f64,
    pub recommended_size: i32,
    /// With every slot in use. Unknown while the pool is not ready.
    pub memory_bytes: Option<i64>,
    pub vmid_range: Option<VmidRange>,
    pub predictions: Vec<Prediction>,
}

#[derive(Serialize, Deserialize, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Prediction {
    pub size: i32,
    pub mean_wait_seconds: f64,
    pub p95_wait_seconds: f64,
}

/// `demand` is each lease's arrival and hold time, earliest first.
pub fn advise(name: &str, pools: &[Pool], demand: &[(f64, f64)], question: &Question) -> Result<Advice> {
    let pool = super::find_pool(pools, |pool| pool.name.clone(), name)?;
    let target_wait = question.target_wait_seconds.filter(|seconds| (0.0..1e9).contains(seconds)).unwrap_or(60.0);
    let extra_sizes =
        question.sizes.split(',').filter_map(|size| size.parse().ok()).filter(|size| (1..=MAX_SLOTS).contains(size));
    ensure!(
        demand.len() >= FEWEST_LEASES,
        "too little history: pool \"{}\" has ended {} leases since {:.0}, and a size needs {FEWEST_LEASES}; run more jobs, or go back further with --since",
        pool.name,
        demand.len(),
        question.since()
    );
    // More slots never lengthen a wait, so a binary search will do.
    let candidates: Vec<i32> = (1..=MAX_SLOTS.min(demand.len().try_into().unwrap_or(MAX_SLOTS))).collect();
    let smallest_within =
        |wait: f64| 1 + candidates.partition_point(|size| replay(demand, *size).p95_wait_seconds > wait) as i32;
    let (recommended, ample) = (smallest_within(target_wait).min(MAX_SLOTS), smallest_within(0.0));
    let (claim, others): (Vec<_>, Vec<_>) = pools.iter().map(claim_of).partition(|claim| claim.pool == pool.name);
    let current = claim[0].range.size();
    let lowest = (recommended.min(current) / 2).max(1);
    let steps = (0..8).map(|step| lowest + (ample.max(lowest) - lowest) * step / 7);
    let sizes: BTreeSet<i32> = steps.chain([current, recommended]).chain(extra_sizes.take(32)).collect();
    Ok(Advice {
        pool: pool.name.clone(),
        leases: demand.len(),
        period_seconds: demand[demand.len() - 1].0 - demand[0].0,
        current_size: current,
        target_wait_seconds: target_wait,
        recommended_size: recommended,
        memory_bytes: pool.recipe.sources.iter().map(|source| source.memory.saturating_mul(recommended.into())).max(),
        vmid_range: claim[0].nearest_free(recommended, &others),
        predictions: sizes.into_iter().map(|size| replay(demand, size)).collect(),
    })
}

fn claim_of(pool: &Pool) -> Claim {
    let templates = pool.recipe.sources.iter().map(|source| source.template).collect();
    Claim { pool: pool.name.clone(), range: pool.range(), templates }
}

/// Serves each (arrival, hold time) in turn from the slot that is free first.
fn replay(demand: &[(f64, f64)], size: i32) -> Prediction {
    let micros = |seconds: f64| (seconds * 1e6) as i64;
    let mut free_at = BinaryHeap::from(vec![Reverse(i64::MIN); demand.len().min(size as usize)]);
    let serve = |&(arrival, hold): &(f64, f64)| {
        let start = free_at.pop().map_or(i64::MIN, |slot| slot.0).max(micros(arrival));
        free_at.push(Reverse(start + micros(hold.max(0.0))));
        start - micros(arrival)
    };
    let mut waits: Vec<i64> = demand.iter().map(serve).collect();
    let mean = waits.iter().map(|wait| *wait as f64).sum::<f64>() / waits.len() as f64;
    let (_, p95, _) = waits.select_nth_unstable((demand.len() * 95).div_ceil(100) - 1);
    Prediction { size, mean_wait_seconds: mean / 1e6, p95_wait_seconds: *p95 as f64 / 1e6 }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_burst_waits_in_rounds() {
        let burst = [(100.0, 10.0); 20];
        for (size, mean, p95) in [(1, 95.0, 180.0), (5, 15.0, 30.0), (19, 0.5, 0.0), (500, 0.0, 0.0)] {
            assert_eq!(
                super::replay(&burst, size),
                super::Prediction { size, mean_wait_seconds: mean, p95_wait_seconds: p95 }
            );
        }
    }
}
