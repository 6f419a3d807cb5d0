//! The size that a pool needs, from a replay of its history.

mod periods;
mod replay;
mod wording;

use crate::api::pool::{MAX_SLOTS, VmidRange};
use crate::model::ranges::Claim;
use crate::store::history::LeaseUse;
use crate::store::pools::Pool;
use anyhow::{Result, ensure};
use jiff::Timestamp;
use periods::Period;
use replay::History;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::time::Duration;

/// With fewer leases than this, a 95th percentile is just the worst case.
const FEWEST_LEASES: usize = 20;

#[derive(Serialize, Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct Question {
    /// The start of the history to replay. The default is 30 days ago.
    pub since: Option<Timestamp>,
    /// The wait within which 95% of jobs should get a VM. The default is 60.
    pub target_wait_seconds: Option<f64>,
    /// Further sizes to predict waits for, separated by commas.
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
    /// The time from the first arrival to the last.
    pub period_seconds: f64,
    pub current_size: i32,
    pub target_wait_seconds: f64,
    pub recommended_size: i32,
    /// The RAM that the recommended size takes with every slot in use. It is unknown while the pool is not ready.
    pub memory_bytes: Option<i64>,
    pub vmid_range: Option<VmidRange>,
    pub predictions: Vec<Prediction>,
    /// The median time to make a VM, if any VM has been timed.
    pub making_seconds: Option<f64>,
    /// The number of warm VMs with which 95% of jobs would have found one.
    pub recommended_warm: Option<i32>,
    /// The change to the pool, as YAML for Git.
    pub patch: Option<String>,
    /// What else the patch does, beyond giving the pool its size.
    #[serde(default)]
    pub patch_effects: Vec<String>,
    /// What really happened, from the first arrival to the last lease's end.
    #[serde(default)]
    pub periods: Vec<Period>,
}

#[derive(Serialize, Deserialize, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Prediction {
    pub size: i32,
    pub mean_wait_seconds: f64,
    pub p95_wait_seconds: f64,
}

/// Recommends a size for the pool `name`. `demand` must be in order of arrival.
pub fn advise(name: &str, pools: &[Pool], demand: &[LeaseUse], question: &Question) -> Result<Advice> {
    let pool = super::find_pool(pools, |pool| pool.name.clone(), name)?;
    let target_wait = question.target_wait_seconds.filter(|seconds| (0.0..1e9).contains(seconds)).unwrap_or(60.0);
    let extra_sizes =
        question.sizes.split(',').filter_map(|size| size.parse().ok()).filter(|size| (1..=MAX_SLOTS).contains(size));
    ensure!(
        demand.len() >= FEWEST_LEASES,
        "too little history: pool \"{}\" has ended {} since {:.0}, and a size needs {FEWEST_LEASES}; run more jobs, or go back further",
        pool.name,
        crate::model::text::counted(demand.len(), "lease"),
        question.since()
    );
    let history = History::of(demand, pool.recipe.shares.as_ref());
    // No pool does better than one of the peak's size, in which only the namespaces' limits make jobs wait.
    let (unlimited, peak) = history.replay_with_peak(MAX_SLOTS);
    let (least_wait, candidates) = (unlimited.p95_wait_seconds, Vec::from_iter(1..peak));
    let smallest_within = |wait: f64| {
        1 + candidates.partition_point(|size| history.replay(*size).p95_wait_seconds > wait.max(least_wait)) as i32
    };
    let (recommended, ample) = (smallest_within(target_wait), smallest_within(0.0));
    let (claim, others): (Vec<_>, Vec<_>) = pools.iter().map(claim_of).partition(|claim| claim.pool == pool.name);
    let current = claim[0].range.size();
    let lowest = (recommended.min(current) / 2).max(1);
    let steps = (0..8).map(|step| lowest + (ample.max(lowest) - lowest) * step / 7);
    let sizes: BTreeSet<i32> = steps.chain([current, recommended]).chain(extra_sizes.take(32)).collect();
    let making_seconds = percentile(demand.iter().filter_map(|lease| lease.making).collect(), 50);
    let recommended_warm = making_seconds.and_then(|making| warm_for(demand, making)).map(|warm| warm.min(recommended));
    let vmid_range = claim[0].nearest_free(recommended, &others);
    Ok(Advice {
        making_seconds,
        periods: periods::of(demand),
        recommended_warm,
        patch: vmid_range.map(|range| patch(pool, range, recommended_warm)),
        patch_effects: vmid_range.map(|range| patch_effects(pool, range)).unwrap_or_default(),
        pool: pool.name.clone(),
        leases: demand.len(),
        period_seconds: demand[demand.len() - 1].arrival - demand[0].arrival,
        current_size: current,
        target_wait_seconds: target_wait,
        recommended_size: recommended,
        memory_bytes: pool.recipe.sources.iter().map(|source| source.memory.saturating_mul(recommended.into())).max(),
        vmid_range,
        predictions: sizes.into_iter().map(|size| history.replay(size)).collect(),
    })
}

fn claim_of(pool: &Pool) -> Claim {
    let templates = pool.recipe.sources.iter().map(|source| source.template).collect();
    Claim::of_vmids(&pool.name, pool.range(), templates)
}

/// Returns how many warm VMs would have served 95% of jobs. A job finds a warm VM unless the jobs that came during
/// the making of one have taken them all.
fn warm_for(demand: &[LeaseUse], making: f64) -> Option<i32> {
    let recent_arrivals = |(index, lease): (usize, &LeaseUse)| {
        index + 1 - demand.partition_point(|earlier| earlier.arrival < lease.arrival - making.max(0.0))
    };
    percentile(demand.iter().enumerate().map(|lease| recent_arrivals(lease) as f64).collect(), 95).map(|n| n as i32)
}

fn percentile(mut values: Vec<f64>, percent: usize) -> Option<f64> {
    let index = (values.len() * percent).div_ceil(100).checked_sub(1)?;
    Some(*values.select_nth_unstable_by(index, f64::total_cmp).1)
}

/// Returns the `holds.max` that the pool can have with this range, if that is less than it has. A hold never takes the last slot.
fn fewer_holds(pool: &Pool, range: VmidRange) -> Option<i32> {
    pool.recipe.holds.filter(|holds| holds.max >= range.size()).map(|_| range.size() - 1)
}

fn patch_effects(pool: &Pool, range: VmidRange) -> Vec<String> {
    let given_up = Vec::from_iter(pool.range().without(range).iter().map(VmidRange::to_string)).join(" and ");
    let moves = (range.min != pool.vmid_min && !given_up.is_empty()).then(|| {
        format!("It moves the pool to vmids {range}, since its neighbours leave no room to grow. The leases on {given_up} finish first.")
    });
    let holds = fewer_holds(pool, range).map(|most| match most {
        0 => "It removes spec.holds, since a hold never takes the last slot.".into(),
        most => format!("It lowers holds.max to {most}, since a hold never takes the last slot."),
    });
    moves.into_iter().chain(holds).collect()
}

fn patch(pool: &Pool, range @ VmidRange { min, max }: VmidRange, warm: Option<i32>) -> String {
    let holds = match fewer_holds(pool, range) {
        Some(0) => "  holds: null\n".into(),
        Some(most) => format!("  holds: {{max: {most}}}\n"),
        None => String::new(),
    };
    let warm = match (warm, pool.recipe.autoscale) {
        (Some(warm), Some(autoscale)) => format!("  autoscale: {{min: {}, max: {warm}}}\n", autoscale.min.min(warm)),
        (Some(warm), None) => format!("  warm: {warm}\n"),
        (None, _) => String::new(),
    };
    let head = format!("apiVersion: sandpool.dev/v1alpha1\nkind: VmPool\nmetadata: {{name: \"{}\"}}", pool.name);
    format!("{head}\nspec:\n  vmidRange: {{min: {min}, max: {max}}}\n{warm}{holds}")
}
