//! What it costs a new leader that many jobs have finished, and are waiting for their time to live.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use stack::manifests::{Manifest, exec, job, pool};
use uuid::Uuid;

use crate::Args;
use crate::report::{Report, Target};
use crate::rig::Rig;

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let (mut rig, count) = (Rig::start(args).await, args.size(100_000, 10));
    rig.add_pool(pool("bench", 1000, 1001)).await;
    let printer =
        |name| job(name, [exec("run", "bench", "flood 4096 61")]).with(json!({"ttlSecondsAfterFinished": 604_800}));
    rig.add(printer("model")).await;
    rig.board.finished("model").await;
    let model = rig.stack.job("model").await;
    let output = &model["status"]["stages"][0]["output"];
    ensure!(output["stdout"].text().len() + output["stderr"].text().len() == 8192, "{model}");

    rig.controller.kill();
    // The benchmark's own watch would take more memory than all else.
    rig.board = stack::Board::of(rig.stack.jobs(stack::NAMESPACE));
    for numbers in Vec::from_iter(0..count).chunks(100) {
        let copy = |number| {
            let identity = json!({"name": format!("job-{number}"), "uid": Uuid::new_v4(), "resourceVersion": null});
            let mut job = model.clone();
            job["metadata"] = job["metadata"].take().with(identity);
            job
        };
        rig.stack.plant_jobs(&Vec::from_iter(numbers.iter().map(copy))).await;
    }
    ensure!(rig.stack.job(&format!("job-{}", count - 1)).await["status"] == model["status"], "the copies differ");

    rig.controller.restart();
    // No job runs before the leader has listed them all.
    rig.add(printer("sandpool/next")).await;
    rig.board.finished("next").await;
    // The wait covers two resyncs, each of which looks at every job.
    tokio::time::sleep(Duration::from_secs(args.size(21, 0))).await;
    let measure = format!("Memory at its peak over a restart, {count} finished jobs that each printed 8 KiB");
    report.add(&measure, "MiB", rig.peak_memory_mib()?, None, Target::AtMost(200.0));
    Ok(())
}
