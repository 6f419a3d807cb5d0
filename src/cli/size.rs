//! `sandpool size`

use super::options::{DatabaseUrl, duration, find_pool, moment};
use super::terminal::{Line, Output, Tone, counted, note, plain, span, table};
use crate::api::pool::{MAX_SLOTS, VmidRange};
use crate::api::ranges::Claim;
use crate::store::pools::Pool;
use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::time::Duration;

/// With fewer, a 95th percentile is just the worst case.
const FEWEST_LEASES: usize = 20;

/// Replay a pool's history at other sizes, to find the one it needs (needs the database)
#[derive(clap::Args)]
#[command(after_help = "A wait is the time until a job has a slot. It leaves out the clone and boot that follow.

Example:
  kubectl -n sandpool exec deploy/sandpool -- sandpool size windows --target-wait 2m")]
pub struct Arguments {
    /// The pool's name
    pool: String,
    /// 95% of jobs should wait no longer than this
    #[arg(long, value_parser = duration, default_value = "60s")]
    target_wait: Duration,
    /// Replay the leases since this time, or this long ago
    #[arg(long, value_parser = moment, default_value = "30d")]
    since: Timestamp,
    /// Also show these sizes
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(i32).range(1..=MAX_SLOTS as i64))]
    sizes: Vec<i32>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    database: DatabaseUrl,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Advice {
    pool: String,
    leases: usize,
    current_size: i32,
    target_wait_seconds: f64,
    recommended_size: i32,
    /// With every slot in use. Unknown while the pool is not ready.
    memory_bytes: Option<i64>,
    vmid_range: Option<VmidRange>,
    predictions: Vec<Prediction>,
}

#[derive(Serialize, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
struct Prediction {
    size: i32,
    mean_wait_seconds: f64,
    p95_wait_seconds: f64,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let store = arguments.database.open()?.reader().await?;
    let pools = store.pools_in_service().await?;
    let pool = find_pool(&pools, |pool| pool.name.clone(), &arguments.pool)?;
    let demand = store.demand(&pool.name, arguments.since).await?;
    ensure!(
        demand.len() >= FEWEST_LEASES,
        "too little history: pool \"{}\" has ended {} since {:.0}, and a size needs {FEWEST_LEASES}; run more jobs, or go back further with --since",
        pool.name,
        counted(demand.len(), "lease"),
        arguments.since
    );
    let period = Duration::from_secs_f64(demand[demand.len() - 1].0 - demand[0].0);
    if period < Duration::from_secs(86_400) {
        note(&format!(
            "These jobs arrived within {}, so the advice holds for that load, which may not be typical.",
            span(period)
        ));
    }

    // More slots never lengthen a wait, so a binary search will do.
    let candidates: Vec<i32> = (1..=MAX_SLOTS.min(demand.len().try_into().unwrap_or(MAX_SLOTS))).collect();
    let smallest_within =
        |wait: f64| 1 + candidates.partition_point(|size| replay(&demand, *size).p95_wait_seconds > wait) as i32;
    let (recommended, ample) =
        (smallest_within(arguments.target_wait.as_secs_f64()).min(MAX_SLOTS), smallest_within(0.0));
    let (claim, others): (Vec<_>, Vec<_>) = pools.iter().map(claim_of).partition(|claim| claim.pool == pool.name);
    let current = claim[0].range.size();
    let lowest = (recommended.min(current) / 2).max(1);
    let steps = (0..8).map(|step| lowest + (ample.max(lowest) - lowest) * step / 7);
    let sizes: BTreeSet<i32> = steps.chain([current, recommended]).chain(arguments.sizes).collect();
    let advice = Advice {
        pool: pool.name.clone(),
        leases: demand.len(),
        current_size: current,
        target_wait_seconds: arguments.target_wait.as_secs_f64(),
        recommended_size: recommended,
        memory_bytes: pool.recipe.sources.iter().map(|source| source.memory.saturating_mul(recommended.into())).max(),
        vmid_range: claim[0].nearest_free(recommended, &others),
        predictions: sizes.into_iter().map(|size| replay(&demand, size)).collect(),
    };
    arguments.output.print(&advice, || text(&advice))
}

fn claim_of(pool: &Pool) -> Claim {
    let templates = pool.recipe.sources.iter().map(|source| source.template).collect();
    Claim { pool: pool.name.clone(), range: VmidRange { min: pool.vmid_min, max: pool.vmid_max }, templates }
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

fn text(advice: &Advice) -> Vec<Line> {
    let time = |seconds| span(Duration::from_secs_f64(seconds));
    let longest = advice.predictions.iter().map(|p| p.p95_wait_seconds).fold(f64::MIN_POSITIVE, f64::max);
    let row = |p: &Prediction| {
        let marks = [(advice.current_size, " <- now"), (advice.recommended_size, " <- meets the target")];
        let marks: String = marks.iter().filter(|(size, _)| *size == p.size).map(|(_, mark)| *mark).collect();
        let bar = "#".repeat((p.p95_wait_seconds / longest * 30.0).ceil() as usize);
        [p.size.to_string(), time(p.mean_wait_seconds), time(p.p95_wait_seconds), (bar + &marks).trim().into()]
    };
    let mut lines = vec![
        plain(format!("Waits for a slot of pool {}, replaying {} leases:", advice.pool, advice.leases)),
        plain(""),
    ];
    lines.extend(table(["SLOTS", "MEAN", "P95", ""], advice.predictions.iter().map(row)));
    let size = counted(advice.recommended_size as usize, "slot");
    lines.extend([
        plain(""),
        (Tone::Good, format!("With {size}, 95% of jobs wait at most {}.", time(advice.target_wait_seconds))),
    ]);
    lines.extend(
        advice
            .memory_bytes
            .map(|bytes| plain(format!("In full use they take {:.1} GiB of RAM.", bytes as f64 / f64::from(1 << 30)))),
    );
    lines.extend(
        advice.vmid_range.map(|r| plain(format!("No other pool uses vmidRange: {{min: {}, max: {}}}", r.min, r.max))),
    );
    lines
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
