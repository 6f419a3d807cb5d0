//! The web view, over a large fleet.

use anyhow::Result;
use serde_json::Value;
use stack::manifests::{Manifest, hostile_report, job, job_with_report, pool, timed};
use stack::{Board, Stack, until};

use crate::Args;
use crate::load::each;
use crate::report::{Report, Target, percentile};

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let (slots, jobs, running) = args.size((10_000, 20_000, 200), (200, 5, 2));
    let stack = Stack::start_own(&args.binary).await;
    let store = stack.folder_store();
    let _controller =
        stack.install_with_access(Some(&store), |command| _ = command.env_remove("SANDPOOL_RESYNC_SECONDS")).await;
    let files = args.size(100_000, 100);
    add_report(&stack, files).await;
    let limited = serde_json::json!({"sharing": {"default": {"max": running}}});
    stack.create(pool("bench", 10_000, 10_000 + slots - 1).with(limited)).await.expect("a valid pool");
    // Jobs that are created together arrive in any order, so the quota is filled before the queue is.
    add_jobs(&stack, "job-running", running, |status| status["phase"] == "Running").await?;
    add_jobs(&stack, "job", jobs - running, |status| status["reason"] == "QuotaReached").await?;
    let last = format!("job-{}", jobs - running - 1);

    let ui = stack.ui(&stack.kubeconfig).await;
    let browser = stack.browser(&ui).await;
    browser.go("/jobs").await;
    until("the jobs to be listed", async || {
        browser.run("return document.querySelector('td') != null").await.as_bool()?.then_some(())
    })
    .await;
    let fleet = format!("{slots} slots and {jobs} jobs");
    for (page, path, content, load) in [
        ("Fleet", "/", ".signs", &fleet),
        ("Jobs", "/jobs?text=job", "td", &fleet),
        ("Job", &format!("/jobs/default/{last}"), ".track", &fleet),
        ("Job", "/jobs/default/report", ".report td", &format!("a report of {files} files with hostile names")),
    ] {
        let painted = format!(
            "
            const frame = () => new Promise(requestAnimationFrame);
            return (async () => {{
                while (!document.querySelector('{content}')) await frame();
                await frame().then(frame);
                return performance.now();
            }})()"
        );
        let mut times = Vec::new();
        for _ in 0..args.size(9, 1) {
            browser.go(path).await;
            times.push(browser.run(&painted).await.as_f64().expect("a time"));
        }
        // The server keeps the report that it read last, so only the first visit has to fetch and parse it.
        let time = if content == ".report td" { times[0] } else { percentile(&times, 50) };
        let measure = format!("{page} page's first paint with data, {load}");
        report.add(&measure, "ms", time, None, Target::AtMost(1000.0));
    }
    browser.go("/").await;
    browser.until("document.querySelector('.signs') != null").await;
    std::fs::create_dir_all("target/bench").expect("cannot create target/bench");
    browser.save_screenshots("target/bench/fleet").await;
    Ok(())
}

async fn add_report(stack: &Stack, files: usize) {
    let discs = serde_json::json!({"guest": {"discStorage": "discs"}});
    stack.create(pool("reports", 9100, 9101).with(discs)).await.expect("a valid pool");
    let sha256 = stack.upload("default", hostile_report(files).as_bytes()).await.expect("an upload");
    let board = Board::of(stack.jobs("default"));
    stack.create(job_with_report("report", "reports", &sha256)).await.expect("a valid job");
    board.finished("report").await;
}

/// Creates `count` jobs, and returns once each of them has the status that is wanted.
async fn add_jobs(stack: &Stack, prefix: &str, count: usize, wanted: impl Fn(&Value) -> bool) -> Result<()> {
    let board = Board::of(stack.jobs("default"));
    let add = async |name: &str| {
        stack.create(job(name, [timed("run", "bench", 86_400)])).await.expect("a valid job");
        board.until(name, &wanted).await;
        Ok(())
    };
    each(prefix, count, add).await.map(drop)
}
