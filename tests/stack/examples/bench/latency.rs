//! Measures the time from creating a job to seeing `VmReady`, one job at a time.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use stack::manifests::{Manifest, job, pool, worker};
use stack::until;

use crate::report::{Report, Target, percentile};
use crate::rig::{Bare, Rig, timed};
use crate::{Args, load, transfers};

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let rig = Rig::start(args).await;
    let bare = rig.bare().await?;
    rig.add_pool(pool("warm", 1000, 1015).with(json!({"warm": 4}))).await;
    let [quiet, floor] = warm(&rig, &bare, "quiet", args.size(500, 3)).await?;
    for (name, percent, factor) in [("median", 50, 1.5), ("p99", 99, 5.0)] {
        let (ours, floor) = (percentile(&quiet, percent), percentile(&floor, percent));
        report.add(&format!("Create to VmReady, warm, {name}"), "ms", ours, floor, Target::AtMostTimes(factor));
    }

    let queued = args.size(2000, 5);
    load::add_full_pool(&rig).await;
    load::queue(&rig, "full", queued).await?;
    let mut transfers = transfers::without_end(&rig, args.size(64 << 20, 1 << 16)).await?;
    let [busy, busy_floor] = warm(&rig, &bare, "busy", args.size(80, 2)).await?;
    if let Some(ended) = transfers.try_join_next() {
        ended??;
    }
    transfers.shutdown().await;
    let measure = format!("The median with {queued} jobs queued and four transfers, against quiet");
    report.add(&measure, "ms", percentile(&busy, 50), percentile(&quiet, 50), Target::AtMostTimes(3.0));
    report.add(
        "The same, against the bare writes under that load",
        "ms",
        percentile(&busy, 50),
        percentile(&busy_floor, 50),
        Target::None,
    );

    let second = Duration::from_millis(args.size(1000, 50));
    rig.add_pool(pool("cold", 2000, 2015)).await;
    rig.stack.proxmox.configure(|settings| (settings.clone_time, settings.start_time) = (second * 2, second));
    let mut cold = Vec::new();
    for number in 0..args.size(9, 1) {
        cold.push(lease(&rig, &format!("cold-{number}"), "cold").await.0);
    }
    let tasks = second.as_secs_f64() * 3000.0;
    report.add("Create to VmReady, cold, median", "ms", percentile(&cold, 50), tasks, Target::AtMostTimes(1.1));
    Ok(())
}

/// Returns the milliseconds that each job takes to get a warm VM, and those of the bare writes made between the jobs.
async fn warm(rig: &Rig, bare: &Bare, prefix: &str, count: usize) -> Result<[Vec<f64>; 2]> {
    let (mut ours, mut floor) = (Vec::new(), Vec::new());
    for number in 0..count {
        let name = format!("{prefix}-{number}");
        let (millis, status) = lease(rig, &name, "warm").await;
        ours.push(millis);
        let (millis, written) = timed(bare.run(job(&name, [worker("work", "warm")]), &[status])).await;
        floor.push(written.map(|()| millis)?);
        // This pause is as long as the controller is given to clean up, so that both begin with an idle server.
        tokio::time::sleep(Duration::from_millis(40)).await;
    }
    Ok([ours, floor])
}

/// Times one job up to `VmReady`.
/// Returns the milliseconds and that status, once the job is deleted and its pool is at rest again.
async fn lease(rig: &Rig, name: &str, pool: &str) -> (f64, Value) {
    let measured = timed(async {
        rig.add(job(name, [worker("work", pool)])).await;
        rig.board.until(name, |status| status.holds("VmReady").is_some()).await
    });
    let measured = measured.await;
    rig.stack.delete_job(name).await;
    let at_rest = "SELECT count(*) = 4 AND bool_and(vm_state = 'ready' AND status <> 'leased') FROM vm_pool_leases
        WHERE vm_state <> 'absent' AND guest_type <> 'full'";
    until("a refill", async || {
        sqlx::query_scalar::<_, bool>(at_rest).fetch_one(&rig.stack.db).await.ok()?.then_some(())
    })
    .await;
    measured
}
