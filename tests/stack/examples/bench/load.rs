//! Many jobs: their rate, their cost when 20,000 wait, and a long run.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ListParams, WatchEvent, WatchParams};
use serde_json::{Value, json};
use stack::manifests::{self, Manifest, exec, job, pool, worker};

use crate::Args;
use crate::report::{Report, Sample, Target};
use crate::rig::{Rig, timed};

const IN_FLIGHT: usize = 32;

fn instant_job(name: &str) -> Value {
    job(name, [manifests::timed("run", "bench", 0)])
}

async fn start(args: &Args, slots: u32) -> Rig {
    let rig = Rig::start(args).await;
    rig.add_pool(pool("bench", 1000, 999 + slots)).await;
    rig
}

async fn succeed(rig: &Rig, name: &str) -> Result<()> {
    let status = rig.board.finished(name).await;
    rig.board.forget(name);
    ensure!(status["phase"] == "Succeeded", "{name}: {status}");
    Ok(())
}

/// Returns the milliseconds that it takes to do `work` for each of `count` names, `IN_FLIGHT` at a time.
pub async fn each(prefix: &str, count: usize, work: impl AsyncFn(&str) -> Result<()>) -> Result<f64> {
    let names = stream::iter(0..count).map(|number| Ok(format!("{prefix}-{number}")));
    let (millis, result) = timed(names.try_for_each_concurrent(IN_FLIGHT, async |name| work(&name).await)).await;
    result.map(|()| millis)
}

pub async fn throughput(args: &Args, report: &mut Report) -> Result<()> {
    let rig = start(args, 64).await;
    let (bare, batch, rounds) = (rig.bare().await?, args.size(1000, 10), args.size(3, 1));
    let [mut ours, mut floor, mut writes, mut statements, mut commits] = [0.0; 5];
    for round in 0..rounds {
        let (prefix, before) = (format!("job-{round}"), rig.controller_writes().await?);
        let earlier = rig.statements_and_commits().await?;
        let (millis, statuses) = recording(
            &rig,
            batch,
            each(&prefix, batch, async |name| {
                rig.add(instant_job(name)).await;
                succeed(&rig, name).await
            }),
        )
        .await?;
        ours += millis;
        rig.until_settled("bench").await;
        let later = rig.statements_and_commits().await?;
        (statements, commits) = (statements + later.0 - earlier.0, commits + later.1 - earlier.1);
        writes += rig.controller_writes().await? - before;
        floor += each(&prefix, batch, async |name| bare.run(instant_job(name), &statuses[name]).await).await?;
    }
    let jobs = (batch * rounds) as f64;
    let rate = |millis: f64| jobs / millis * 1000.0;
    report.add("One-stage jobs a second", "", rate(ours), rate(floor), Target::AtLeastTimes(0.6));
    report.add("Kubernetes writes per one-stage job", "", writes / jobs, None, Target::AtMost(4.0));
    report.add("SQL statements per one-stage job", "", statements / jobs, None, Target::AtMost(12.0));
    report.add("Commits per one-stage job", "", commits / jobs, None, Target::AtMost(7.0));
    Ok(())
}

/// Runs `work`. Returns its result, and every status that was written meanwhile, by job.
async fn recording(
    rig: &Rig,
    mut jobs: usize,
    work: impl Future<Output = Result<f64>>,
) -> Result<(f64, HashMap<String, Vec<Value>>)> {
    let api = rig.stack.jobs("default");
    let version = api.list_metadata(&ListParams::default().limit(1)).await?.metadata.resource_version;
    let mut events = api.watch(&WatchParams::default(), &version.unwrap_or_default()).await?.boxed();
    let mut statuses = HashMap::<_, Vec<_>>::new();
    let record = async {
        while jobs > 0 {
            let event = events.try_next().await?;
            ensure!(event.is_some(), "the watch ended early");
            if let Some(WatchEvent::Modified(mut job)) = event {
                jobs -= usize::from(job.data["status"].holds("Finished").is_some());
                statuses.entry(job.metadata.name.unwrap_or_default()).or_default().push(job.data["status"].take());
            }
        }
        Ok(())
    };
    let (millis, ()) = tokio::try_join!(work, record)?;
    Ok((millis, statuses))
}

/// The memory and time that it takes to queue some jobs behind a full pool, restart the controller, and run them all.
struct Backlog {
    memory_mib: f64,
    kib_per_job: f64,
    millis_per_job: f64,
    list_millis: f64,
    restart_millis: f64,
}

pub async fn scale(args: &Args, report: &mut Report) -> Result<()> {
    let (few, many) = args.size((2000, 20_000), (5, 10));
    let (small, large) = (backlog(args, few).await?, backlog(args, many).await?);
    report.add(&format!("Memory, {many} jobs queued"), "MiB", large.memory_mib, None, Target::AtMost(200.0));
    let restart = format!("Restart to first VmReady with {many} jobs, against listing them");
    report.add(&restart, "ms", large.restart_millis, large.list_millis, Target::AtMostTimes(3.0));
    let per_job = |what| format!("{what} per job, {many} jobs against {few}");
    report.add(&per_job("Time"), "ms", large.millis_per_job, small.millis_per_job, Target::AtMostTimes(1.3));
    report.add(&per_job("Memory"), "KiB", large.kib_per_job, small.kib_per_job, Target::AtMostTimes(1.3));
    Ok(())
}

/// Creates this many jobs, and returns the milliseconds until all of them show as queued.
pub async fn queue(rig: &Rig, pool: &str, jobs: usize) -> Result<f64> {
    each("job", jobs, async |name| {
        rig.add(job(name, [manifests::timed("run", pool, 0)])).await;
        rig.board.until(name, |status| status["phase"] == "Queued").await;
        Ok(())
    })
    .await
}

/// Adds a pool of one slot, and a job that takes that slot.
pub async fn add_full_pool(rig: &Rig) {
    rig.add_pool(pool("full", 3000, 3000)).await;
    rig.add(job("holder", [manifests::timed("run", "full", 86_400)])).await;
    rig.board.until("holder", |status| status.holds("VmReady").is_some()).await;
}

pub async fn crowd(args: &Args, report: &mut Report) -> Result<()> {
    let (rig, jobs) = (Rig::start(args).await, args.size(100_000, 10));
    add_full_pool(&rig).await;
    queue(&rig, "full", jobs).await?;
    // The wait covers two resyncs, each of which looks at every job.
    tokio::time::sleep(Duration::from_secs(args.size(21, 0))).await;
    report.add(
        &format!("Memory at its peak, {jobs} jobs queued"),
        "MiB",
        rig.peak_memory_mib()?,
        None,
        Target::AtMost(256.0),
    );
    Ok(())
}

async fn backlog(args: &Args, jobs: usize) -> Result<Backlog> {
    let slots = args.size(32, 2);
    let mut rig = start(args, slots as u32).await;
    each("holder", slots, async |name| {
        rig.add(job(name, [worker("work", "bench")])).await;
        rig.board.until(name, |status| status.holds("VmReady").is_some()).await;
        Ok(())
    })
    .await?;
    let idle = rig.memory_mib()?;
    let queueing = queue(&rig, "bench", jobs).await?;
    let memory_mib = rig.memory_mib()?;

    rig.add(job("first", [worker("work", "bench")]).with(json!({"priority": 1}))).await;
    rig.board.until("first", |status| status["phase"] == "Queued").await;
    rig.controller.kill();
    let (list_millis, listed) = timed(rig.get("/apis/sandpool.dev/v1alpha1/analysisjobs")).await;
    listed?;
    sqlx::query("UPDATE vm_pool_leases SET status = 'released' WHERE vmid = 1000").execute(&rig.stack.db).await?;
    rig.controller.restart();
    let (restart_millis, _) = timed(rig.board.until("first", |status| status.holds("VmReady").is_some())).await;

    rig.stack.delete_job("first").await;
    let mut running = each("holder", slots, async |name| {
        rig.stack.delete_job(name).await;
        Ok(())
    })
    .await?;
    running += each("job", jobs, async |name| succeed(&rig, name).await).await?;
    let (kib_per_job, millis_per_job) =
        ((memory_mib - idle) * 1024.0 / jobs as f64, (queueing + running) / jobs as f64);
    Ok(Backlog { memory_mib, kib_per_job, millis_per_job, list_millis, restart_millis })
}

pub async fn soak(args: &Args, report: &mut Report) -> Result<()> {
    let rig = start(args, 32).await;
    rig.add_pool(pool("warm", 2000, 2031).with(json!({"warm": 8}))).await;
    let (began, finished) = (Instant::now(), AtomicU64::new(0));
    let load = each("job", usize::MAX, async |name| {
        let stages = [exec("static", "warm", "echo hello"), manifests::timed("detonate", "bench", 0)];
        rig.add(job(name, stages).with(json!({"ttlSecondsAfterFinished": 1}))).await;
        succeed(&rig, name).await?;
        finished.fetch_add(1, Relaxed);
        Ok(())
    });
    let sampling = async {
        let mut samples = Vec::new();
        for _ in 0..40 {
            let mut table_kib = 0;
            for _ in 0..args.size(15, 1) {
                tokio::time::sleep(Duration::from_millis(args.size(1000, 50))).await;
                let size = sqlx::query_scalar::<_, i64>("SELECT pg_total_relation_size('vm_pool_leases') / 1024");
                table_kib = size.fetch_one(&rig.stack.db).await?.max(table_kib);
            }
            samples.push(Sample {
                seconds: began.elapsed().as_secs_f64().round(),
                jobs: finished.load(Relaxed),
                memory_mib: rig.memory_mib()?,
                open_files: std::fs::read_dir(format!("/proc/{}/fd", rig.controller.pid()))?.count() as f64,
                table_kib: table_kib as f64,
            });
        }
        anyhow::Ok(samples)
    };
    report.soak = tokio::select! { samples = sampling => samples?, failed = load => failed.map(|_| Vec::new())? };
    let samples = report.soak.clone();
    let mut level = |what, unit, of_quarter: fn(&[Sample]) -> f64| {
        let measure = format!("Soak: {what}, last quarter against the third");
        report.add(&measure, unit, of_quarter(&samples[30..]), of_quarter(&samples[20..30]), Target::AtMostTimes(1.1));
    };
    level("memory", "MiB", |quarter| quarter.iter().map(|sample| sample.memory_mib).sum::<f64>() / 10.0);
    level("open files", "", |quarter| quarter.iter().map(|sample| sample.open_files).sum::<f64>() / 10.0);
    // Each quarter has at least two vacuums, so its peak is one between them.
    level("lease table's peak", "KiB", |quarter| quarter.iter().map(|sample| sample.table_kib).fold(0.0, f64::max));
    Ok(())
}
