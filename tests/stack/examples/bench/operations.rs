//! What an operator meets: the cost of doing nothing, a failover, and whether `sandpool size` is right.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use stack::manifests::{self, job, pool, range};
use stack::{Controller, until};
use tokio::time::sleep;

use crate::Args;
use crate::report::{Report, Target, percentile};
use crate::rig::{Rig, timed};

pub async fn idle(args: &Args, report: &mut Report) -> Result<()> {
    let rig = Rig::start(args).await;
    let resync = Duration::from_secs(args.size(10, 1));
    rig.add_pool(pool("bench", 10_000, 10_009)).await;
    let watch = async || {
        // The count runs from the middle of one resync period to the middle of another, so that no survey is counted by
        // half.
        let proxmox = &rig.stack.proxmox;
        sleep(resync / 2).await;
        let seen = proxmox.requests();
        until("a survey", async || (proxmox.requests() > seen).then_some(())).await;
        sleep(resync / 2).await;
        let before = (proxmox.requests(), rig.controller_writes().await?);
        sleep(resync * args.size(3, 1)).await;
        anyhow::Ok(((proxmox.requests() - before.0) as f64, rig.controller_writes().await? - before.1))
    };
    let small = watch().await?;
    rig.stack.patch_pool("bench", json!({"spec": range(10_000, 19_999)})).await.map_err(anyhow::Error::msg)?;
    rig.until_settled("bench").await;
    let large = watch().await?;
    report.add("Kubernetes writes in a minute, idle", "", small.1 + large.1, None, Target::AtMost(0.0));
    report.add(
        "Proxmox requests in 30 s, idle, 10000 slots against 10",
        "",
        large.0,
        small.0,
        Target::AtMostTimes(1.0),
    );
    report.add("Memory, idle, 10000 slots", "MiB", rig.memory_mib()?, None, Target::AtMost(30.0));

    let pools = args.size(200, 3);
    for number in 1..pools {
        rig.add(pool(&format!("more-{number}"), 20_000 + number, 20_000 + number)).await;
    }
    rig.until_settled(&format!("more-{}", pools - 1)).await;
    sleep(resync).await;
    let measure = format!("Proxmox requests in 30 s, idle, {pools} pools on one template against one");
    report.add(&measure, "", watch().await?.0, small.0, Target::AtMostTimes(2.0));
    Ok(())
}

pub async fn failover(args: &Args, report: &mut Report) {
    let Rig { controller, stack, .. } = Rig::start(args).await;
    let (mut leader, mut standby) = (controller, stack.controller(&[]));
    let takeover = async |standby: &Controller| {
        timed(until("a new leader", async || standby.is_leader().await.then_some(()))).await.0 / 1000.0
    };
    let mut slowest = 0.0;
    for _ in 0..args.size(10, 1) {
        standby.ready().await;
        sleep(Duration::from_millis(fastrand::u64(..500))).await;
        leader.kill();
        slowest = takeover(&standby).await.max(slowest);
        leader.restart();
        std::mem::swap(&mut leader, &mut standby);
    }
    report.add("New leader after a kill, slowest of 10", "s", slowest, None, Target::AtMost(2.0));
    standby.ready().await;
    leader.freeze();
    report.add("New leader after a freeze", "s", takeover(&standby).await, None, Target::AtMost(15.0));
}

/// One burst goes through pools of three sizes. The history of the first has to predict the waits in the others.
pub async fn sizing(args: &Args, report: &mut Report) -> Result<()> {
    let rig = Rig::start(args).await;
    let task = Duration::from_millis(args.size(250, 0));
    rig.stack.proxmox.configure(|s| [s.clone_time, s.start_time, s.stop_time, s.destroy_time] = [task; 4]);
    for size in [8, 4, 16] {
        let name = format!("size-{size}");
        rig.add_pool(pool(&name, size * 100, size * 101 - 1)).await;
        let names: Vec<_> = (0..args.size(64, 20)).map(|number| format!("{name}-{number}")).collect();
        let mut random = fastrand::Rng::with_seed(1);
        for job_name in &names {
            rig.add(job(job_name, [manifests::timed("run", &name, random.u32(args.size(1..5, 0..1)))])).await;
            sleep(task / 10).await;
        }
        futures::future::join_all(names.iter().map(|name| rig.board.finished(name))).await;
        rig.until_settled(&name).await;
    }
    let command = ["size", "size-8", "--sizes=4,16", "-o=json", "--database-url", &rig.stack.database_url];
    let advice = rig.stack.sandpool(&command).await;
    ensure!(advice.code == 0, "{}", advice.stderr);
    let advice: Value = serde_json::from_str(&advice.stdout)?;
    for size in [4, 16] {
        let waits =
            "SELECT extract(epoch FROM granted_at - queued_at)::float8 FROM sandpool.lease_history WHERE pool = $1";
        let real: Vec<f64> = sqlx::query_scalar(waits).bind(format!("size-{size}")).fetch_all(&rig.stack.db).await?;
        let mut predictions = advice["predictions"].as_array().into_iter().flatten();
        let predicted = predictions.find(|prediction| prediction["size"] == size).context("no prediction")?;
        let mean = real.iter().sum::<f64>() / real.len() as f64;
        for (name, real) in [("mean", mean), ("p95", percentile(&real, 95))] {
            let predicted = predicted[format!("{name}WaitSeconds")].as_f64().context("no wait")?;
            let measure = format!("`size` from 8 slots: {name} wait at {size}, against a real run");
            report.add(&measure, "s", predicted, real, Target::WithinPercent(20.0));
        }
    }
    Ok(())
}
