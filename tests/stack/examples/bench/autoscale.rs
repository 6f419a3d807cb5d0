//! One bursty trace through three pools at once: with no warm VMs, with a fixed count, and with `autoscale`.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use serde_json::json;
use stack::manifests::{Manifest, job, pool, timed};
use tokio::time::{Instant, sleep, sleep_until};

use crate::Args;
use crate::report::{Report, Target, percentile};
use crate::rig::{self, Rig};

const POOLS: [&str; 3] = ["cold", "fixed", "auto"];
const JOBS_A_SECOND: f64 = 3.0;

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let rig = Rig::start(args).await;
    let second = Duration::from_millis(args.size(1000, 20));
    rig.stack.proxmox.configure(|settings| settings.clone_time = second);
    let warmth = [json!({}), json!({"warm": 8}), json!({"autoscale": {"min": 1, "max": 8}})];
    for ((name, warmth), first) in POOLS.into_iter().zip(warmth).zip([1000, 2000, 3000]) {
        rig.add_pool(
            pool(name, first, first + 63).with(warmth).with(json!({"proxmox": {"maxConcurrentOperations": 32}})),
        )
        .await;
    }
    let trace = async {
        let (mut random, mut names) = (fastrand::Rng::with_seed(1), Vec::new());
        for burst in 0..2 {
            let mut due = Instant::now();
            for number in 0..args.size(90, 3) {
                due += second.mul_f64(-(1.0 - random.f64()).ln() / JOBS_A_SECOND);
                sleep_until(due).await;
                let jobs = POOLS.map(|pool| (format!("{pool}-{burst}-{number}"), pool));
                join_all(jobs.iter().map(|(name, pool)| rig.add(job(name, [timed("run", pool, 0)])))).await;
                names.extend(jobs.map(|(name, _)| name));
            }
            sleep(second * args.size(90, 9)).await;
        }
        rig::timed(join_all(names.iter().map(|name| rig.board.finished(name)))).await;
    };
    let mut idle_seconds = [0.0; 3];
    let count_idle = async {
        let idle =
            "SELECT count(*) FROM vm_pool_leases WHERE vm_state = 'ready' AND status <> 'leased' AND guest_type = $1";
        let mut ticks = tokio::time::interval(Duration::from_millis(200));
        loop {
            ticks.tick().await;
            for (pool, seconds) in POOLS.iter().zip(&mut idle_seconds) {
                *seconds += sqlx::query_scalar::<_, i64>(idle).bind(pool).fetch_one(&rig.stack.db).await? as f64 * 0.2;
            }
        }
    };
    tokio::select! { () = trace => {}, failed = count_idle => return failed }

    let p95 = async |pool: &str| {
        let waits = "SELECT date_part('epoch', handed_over_at - queued_at) FROM sandpool.stages WHERE pool = $1";
        anyhow::Ok(percentile(&sqlx::query_scalar(waits).bind(pool).fetch_all(&rig.stack.db).await?, 95))
    };
    report.add(
        "`autoscale`: p95 wait, against `warm: 0`",
        "s",
        p95("auto").await?,
        p95("cold").await?,
        Target::AtMostTimes(0.5),
    );
    report.add(
        "`autoscale`: idle VM time, against `warm` at its max",
        "s",
        idle_seconds[2],
        idle_seconds[1],
        Target::AtMostTimes(0.5),
    );
    Ok(())
}
