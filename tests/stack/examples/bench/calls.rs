//! A command in a leased real guest, through the access API, against bare calls to the same Proxmox.

use anyhow::{Result, ensure};
use serde_json::json;
use stack::manifests::{Manifest, job, pool, worker};
use stack::proxmox::Guest;

use crate::Args;
use crate::report::{Report, Target, percentile};
use crate::rig::{Rig, timed};
use crate::script::Script;

const TEMPLATE: u32 = 9002;
const VMID: u32 = 1000;

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let Some(template) = Guest::real_template(TEMPLATE, "pve1") else { return Ok(()) };
    let rig = Rig::start(args).await;
    rig.stack.proxmox.add(template);
    let spec =
        json!({"template": {"vmid": TEMPLATE}, "readiness": {"until": "GuestAgent"}, "guest": {"shell": "Posix"}});
    rig.add_pool(pool("bench", VMID, VMID).with(spec)).await;
    rig.add(job("lease", [worker("work", "bench")])).await;
    stack::until("the lease", async || (rig.stack.job("lease").await["status"]["phase"] == "Running").then_some(()))
        .await;

    let (script, mut ours, mut floor) = (Script::new(&rig.stack.proxmox, VMID)?, Vec::new(), Vec::new());
    for _ in 0..args.size(21, 1) {
        let exec = timed(rig.stack.sandpool(&["exec", "lease", "--", "true"]));
        let ((millis, output), mut transcript) = rig.stack.proxmox.transcribe(exec).await;
        ensure!(output.code == 0, "{output:?}");
        ours.push(millis);
        // With its first folder still there, the script would only find the result of the call that it repeats.
        script.shell("rm -r /var/tmp/sandpool/.sandpool").await?;
        transcript.retain(|asked| asked.vmid == Some(VMID));
        let (millis, repeated) = timed(script.repeat(&transcript)).await;
        floor.push(repeated.map(|()| millis)?);
    }
    report.add(
        "`exec` of `true` in a real guest",
        "ms",
        percentile(&ours, 50),
        percentile(&floor, 50),
        Target::AtMostTimes(1.5),
    );
    Ok(())
}
