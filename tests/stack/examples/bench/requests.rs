//! What Proxmox is asked for a job, while a command runs, and for replays.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use stack::manifests::{Manifest, exec, job, pool, timed};
use stack::proxmox::{Asked, Call};
use stack::until;
use tokio::time::sleep;
use uuid::Uuid;

use crate::report::{Report, Target};
use crate::rig::Rig;
use crate::{Args, load};

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let rig = Rig::start(args).await;
    rig.add_pool(pool("bench", 1000, 1000)).await;
    let mut jobs = Vec::new();
    for number in 0..args.size(21, 1) {
        let life = async {
            let name = format!("job-{number}");
            rig.add(job(&name, [timed("run", "bench", 0)])).await;
            rig.board.finished(&name).await;
            let is_empty = sqlx::query_scalar::<_, bool>;
            let emptied = async || {
                is_empty("SELECT vm_state = 'absent' FROM vm_pool_leases")
                    .fetch_one(&rig.stack.db)
                    .await
                    .ok()?
                    .then_some(())
            };
            until("the VM to be gone", emptied).await;
        };
        jobs.push(rig.stack.proxmox.transcribe(life).await.1);
    }
    // The median leaves out the jobs that met a survey of the pool.
    jobs.sort_by_key(Vec::len);
    add(report, "per one-stage job", &jobs[jobs.len() / 2], 20.0);

    rig.add(job("long", [exec("run", "bench", "sleep 600")])).await;
    rig.board.until("long", |status| status.holds("VmReady").is_some()).await;
    // Polls slow down for the first 40 s.
    sleep(Duration::from_secs(args.size(45, 0))).await;
    let ((), mut minute) = rig.stack.proxmox.transcribe(sleep(Duration::from_secs(args.size(60, 1)))).await;
    minute.retain(|asked| asked.vmid == Some(1000));
    add(report, "a minute for a running command", &minute, 24.0);
    replays(args, &rig, report).await
}

async fn replays(args: &Args, rig: &Rig, report: &mut Report) -> Result<()> {
    rig.add_pool(pool("warm", 2000, 2031).with(json!({"warm": 2}))).await;
    let count = args.size(20, 2);
    let run_all = async |prefix| {
        let each = load::each(prefix, count, async |name| {
            let number: u128 = name.rsplit('-').next().unwrap_or_default().parse()?;
            rig.add(job(name, [timed("run", "warm", 0)]).with(json!({"analysisId": Uuid::from_u128(number + 1)})))
                .await;
            let status = rig.board.finished(name).await;
            ensure!((status["stages"][0]["replayed"] == true) == (prefix == "again"), "{status}");
            Ok(())
        });
        each.await?;
        // The pool's status is written at most once a second.
        sleep(Duration::from_secs(2)).await;
        rig.until_settled("warm").await;
        anyhow::Ok(rig.stack.proxmox.calls(Call::Clone))
    };
    let (before, after) = (run_all("first").await?, run_all("again").await?);
    let measure = format!("Clones for {count} jobs that are only replayed, in a warm pool");
    report.add(&measure, "", (after - before) as f64, None, Target::AtMost(0.0));
    Ok(())
}

fn add(report: &mut Report, what: &str, requests: &[Asked], most: f64) {
    let mut kinds = BTreeMap::<_, u32>::new();
    requests.iter().for_each(|asked| *kinds.entry(format!("{:?}", asked.call)).or_default() += 1);
    eprintln!("{kinds:?}");
    report.add(&format!("Proxmox requests {what}"), "", requests.len() as f64, None, Target::AtMost(most));
}
