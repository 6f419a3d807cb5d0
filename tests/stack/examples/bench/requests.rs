//! What Proxmox is asked for a job, and while a command runs.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use stack::manifests::{Manifest, exec, job, pool, timed};
use stack::proxmox::Asked;
use stack::until;
use tokio::time::sleep;

use crate::Args;
use crate::report::{Report, Target};
use crate::rig::Rig;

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
    Ok(())
}

fn add(report: &mut Report, what: &str, requests: &[Asked], most: f64) {
    let mut kinds = BTreeMap::<_, u32>::new();
    requests.iter().for_each(|asked| *kinds.entry(format!("{:?}", asked.call)).or_default() += 1);
    eprintln!("{kinds:?}");
    report.add(&format!("Proxmox requests {what}"), "", requests.len() as f64, None, Target::AtMost(most));
}
