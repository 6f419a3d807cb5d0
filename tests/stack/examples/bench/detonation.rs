//! From `submit` to the report, on warm guests of the tools image, against bare calls to the same Proxmox.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use stack::manifests::{Manifest, exec, job, pool};
use stack::proxmox::{Asked, Call, Guest};

use crate::Args;
use crate::report::{Report, Target, percentile};
use crate::rig::{Rig, timed};
use crate::script::Script;

const TEMPLATE: u32 = 9003;
/// Each pool has one slot, so that no guest boots during a measurement.
const VICTIM: u32 = 1000;
const EXAMINER: u32 = 1001;
const SAMPLE: &str = "#!/bin/sh\necho harmless >/etc/dropped\n";
const WATCH_SECONDS: u64 = 2;

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let Some(template) = Guest::tools_template(TEMPLATE, "pve1") else { return Ok(()) };
    let rig = Rig::start(args).await;
    rig.stack.proxmox.add(template);
    for (name, vmid) in [("victim", VICTIM), ("tools", EXAMINER)] {
        let guest = json!({"shell": "Posix", "discStorage": "discs"});
        let spec =
            json!({"template": {"vmid": TEMPLATE}, "warm": 1, "readiness": {"until": "GuestAgent"}, "guest": guest});
        rig.add(pool(name, vmid, vmid).with(spec)).await;
    }
    let mut submissions = Vec::new();
    for _ in 0..args.size(5, 1) {
        until_warm(&rig).await;
        submissions.push(submit(&rig).await?);
    }
    until_warm(&rig).await;
    rig.controller.kill();

    let scripts = [Script::new(&rig.stack.proxmox, VICTIM)?, Script::new(&rig.stack.proxmox, EXAMINER)?];
    let mut floor = Vec::new();
    for (round, (_, transcript)) in submissions.iter().enumerate() {
        for script in scripts.iter().rev().filter(|_| round > 0) {
            script.renew(TEMPLATE).await?;
        }
        let (millis, repeated) = timed(repeat(&scripts, transcript)).await;
        floor.push(repeated.map(|()| millis)?);
    }
    let beyond_the_watch = Vec::from_iter(submissions.iter().map(|(millis, _)| millis - 1000.0 * WATCH_SECONDS as f64));
    let (ours, floor) = (percentile(&beyond_the_watch, 50), percentile(&floor, 50));
    report.add("`submit` to the report, beyond the watch", "ms", ours, floor, Target::AtMostTimes(1.3));
    Ok(())
}

async fn until_warm(rig: &Rig) {
    let are_warm = "SELECT count(*) = 2 FROM vm_pool_leases WHERE vm_state = 'ready' AND status <> 'leased'";
    let probe = async || sqlx::query_scalar::<_, bool>(are_warm).fetch_one(&rig.stack.db).await.ok()?.then_some(());
    stack::until("two warm guests", probe).await;
}

/// Runs `sandpool submit`. Returns the milliseconds that it took, and the requests that Proxmox got meanwhile.
async fn submit(rig: &Rig) -> Result<(f64, Vec<Asked>)> {
    let detonate = json!({"name": "detonate", "pool": "victim", "detonate": {"seconds": WATCH_SECONDS}});
    let outputs =
        json!([{"name": "report", "path": "report.json"}, {"name": "changed", "path": "changed", "archive": true}]);
    let files = json!({"disks": [{"from": "detonate"}], "inputs": [{"sample": true}], "outputs": outputs});
    let [manifest, sample] = ["job.yaml", "sample"].map(|name| rig.stack.dir.join(name).display().to_string());
    std::fs::write(
        &manifest,
        job("method", [detonate, exec("examine", "tools", "sandpool-examine").with(files)]).to_string(),
    )?;
    std::fs::write(&sample, SAMPLE)?;
    let command = ["submit", &sample, "-f", &manifest, "--wait", "-o", "json"];
    let ((millis, output), transcript) = rig.stack.proxmox.transcribe(timed(rig.stack.sandpool(&command))).await;
    ensure!(serde_json::from_str::<Value>(&output.stdout)?[0]["changed"] == json!(["/etc/dropped"]), "{output:?}");
    Ok((millis, transcript))
}

/// Makes the controller's calls for the victim, stops it, and makes those for the examiner. It does not wait out the
/// watch, so of the looks at the victim it makes only the last.
async fn repeat([victim, examiner]: &[Script; 2], transcript: &[Asked]) -> Result<()> {
    let position = |call| transcript.iter().position(|asked| asked.call == call).unwrap_or(transcript.len());
    let (first_look, stop) = (position(Call::FileSystems), position(Call::Stop));
    let last_look = transcript[..stop].iter().rposition(|asked| asked.call == Call::FileSystems).unwrap_or(first_look);
    victim.repeat(&transcript[..first_look.min(stop)]).await?;
    victim.repeat(&transcript[last_look.min(stop)..stop]).await?;
    victim.stop().await?;
    examiner.repeat(&transcript[stop + 1..]).await
}
