//! The web view, over a large fleet.

use anyhow::Result;
use serde_json::Value;
use stack::manifests::{Manifest, job, pool, timed};
use stack::{Board, Stack, until};

use crate::Args;
use crate::load::each;
use crate::report::{Report, Target, percentile};

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let (slots, jobs, running) = args.size((10_000, 20_000, 200), (200, 5, 2));
    let stack = Stack::start_own(&args.binary).await;
    let _controller =
        stack.install_with_access(None, |command| _ = command.env_remove("SANDPOOL_RESYNC_SECONDS")).await;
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
    for (page, path, content) in [
        ("Fleet", "/", ".signs"),
        ("Jobs", "/jobs?text=job", "td"),
        ("Job", &format!("/jobs/default/{last}"), ".track"),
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
        let measure = format!("{page} page's first paint with data, {slots} slots and {jobs} jobs");
        report.add(&measure, "ms", percentile(&times, 50), None, Target::AtMost(1000.0));
    }
    browser.go("/").await;
    browser.until("document.querySelector('.signs') != null").await;
    std::fs::create_dir_all("target/bench").expect("cannot create target/bench");
    browser.save_screenshots("target/bench/fleet").await;
    Ok(())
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
