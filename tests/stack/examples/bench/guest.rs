//! Files into and out of a real guest, and a whole `submit`, against bare calls to the same Proxmox.

use anyhow::{Result, ensure};
use reqwest::Method;
use serde_json::json;
use stack::manifests::{Manifest, exec, job, pool, worker};
use stack::proxmox::{Asked, Guest};

use crate::Args;
use crate::report::{Report, Target, percentile};
use crate::rig::{Rig, mib_a_second, random_bytes, timed};
use crate::script::Script;

const TEMPLATE: u32 = 9002;
/// The vmid of the pool's only slot. With one slot, no other guest boots during a measurement.
const VMID: u32 = 1000;
/// The most bytes that one `file-write` call takes. `READ` is the most that one `file-read` call gives.
const WRITE: usize = 60 << 10;
const READ: usize = 16 << 20;

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let Some(template) = Guest::real_template(TEMPLATE, "pve1") else { return Ok(()) };
    let rig = Rig::start(args).await;
    rig.stack.proxmox.add(template);
    let guest = json!({"shell": "Posix", "discStorage": "discs"});
    let spec = json!({"template": {"vmid": TEMPLATE}, "warm": 1, "readiness": {"until": "GuestAgent"}, "guest": guest});
    rig.add(pool("real", VMID, VMID).with(spec)).await;

    let content = random_bytes(args.size(32 << 20, 100 << 10));
    let (mut going_in, mut coming_out, mut submissions) = (Vec::new(), Vec::new(), Vec::new());
    let (rounds, trace, mut tracing) = (args.size(5, 1), trace(content.len()), Vec::new());
    for round in 0..rounds {
        let [there, back] = there_and_back(&rig, &format!("file-{round}"), &content).await?;
        going_in.push(there);
        coming_out.push(back);
        tracing.push(there_and_back(&rig, &format!("trace-{round}"), &trace).await?[1]);
        submissions.push(submit(&rig).await?);
    }
    until_warm(&rig).await;
    rig.controller.kill();

    let (script, mut floor) = (Script::new(&rig.stack.proxmox, VMID)?, Vec::new());
    for (round, (_, transcript)) in submissions.iter().enumerate() {
        if round > 0 {
            script.renew(TEMPLATE).await?;
        }
        floor.push(time(script.repeat(transcript)).await?);
    }
    let writing = time(write(&script, &content)).await?;
    script.shell(&format!("head -c {} /dev/urandom >/whole", content.len())).await?;
    let mut reading = Vec::new();
    for _ in 0..rounds {
        reading.push(time(read(&script, content.len())).await?);
    }
    // The guest would take minutes to make up a whole trace, and the agent reads one piece as fast as any other.
    script
        .call(Method::POST, "/agent/file-write", &[("file", "/piece"), ("content", str::from_utf8(&trace[..WRITE])?)])
        .await?;
    script
        .shell(&format!(
            "rm /whole; for i in $(seq {}); do echo /piece; done | xargs cat >/whole; truncate -s {} /whole",
            trace.len().div_ceil(WRITE),
            trace.len()
        ))
        .await?;
    let mut reading_trace = Vec::new();
    for _ in 0..rounds {
        reading_trace.push(time(read(&script, trace.len())).await?);
    }

    let (rate, size) = (|millis| mib_a_second(content.len(), millis), content.len() >> 20);
    report.add(
        &format!("{size} MiB into a real guest"),
        "MiB/s",
        rate(percentile(&going_in, 50)),
        rate(writing),
        Target::AtLeastTimes(20.0),
    );
    for (what, ours, floor, least) in
        [("random bytes", coming_out, reading, 0.9), ("a trace", tracing, reading_trace, 2.0)]
    {
        let [ours, floor] = [ours, floor].map(|times| rate(percentile(&times, 50)));
        report.add(
            &format!("{size} MiB of {what} out of a real guest"),
            "MiB/s",
            ours,
            floor,
            Target::AtLeastTimes(least),
        );
    }
    let ours = percentile(&Vec::from_iter(submissions.iter().map(|(millis, _)| *millis)), 50);
    report.add(
        "`submit` of 1 MiB to a downloaded result",
        "ms",
        ours,
        percentile(&floor, 50),
        Target::AtMostTimes(1.3),
    );
    Ok(())
}

/// Makes up what `strace -f -tt -T` would print. zstd shrinks it to about a seventh.
fn trace(bytes: usize) -> Vec<u8> {
    let (mut random, mut micros, mut text) = (fastrand::Rng::with_seed(1), 0, String::new());
    while text.len() < bytes {
        micros += random.u64(..200);
        let (file, length) = (random.u8(3..12), 1 << random.u8(..16));
        let call = match random.u8(..5) {
            0 => format!(
                "openat(AT_FDCWD, \"/usr/lib/x86_64-linux-gnu/lib{}.so.6\", O_RDONLY|O_CLOEXEC) = {file}",
                random.u8(..)
            ),
            1 => format!(
                "mmap(NULL, {length}, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0) = 0x7f3a9{:04x}000",
                random.u16(..)
            ),
            2 => format!(
                "newfstatat({file}, \"\", {{st_mode=S_IFREG|0644, st_size={}, ...}}, AT_EMPTY_PATH) = 0",
                random.u16(..)
            ),
            3 => format!("read({file}, \"\\177ELF\\2\\1\\1\\0\\0\\0\\0\\0\"..., {length}) = {length}"),
            _ => format!("close({file}) = 0"),
        };
        text +=
            &format!("{} 12:00:{:09.6} {call} <0.{:06}>\n", 1200 + random.u16(..4), micros as f64 / 1e6, random.u8(..));
    }
    text.truncate(bytes);
    text.into_bytes()
}

async fn time(work: impl Future<Output = Result<()>>) -> Result<f64> {
    let (millis, result) = timed(work).await;
    result.map(|()| millis)
}

async fn until_warm(rig: &Rig) {
    let is_warm = "SELECT vm_state = 'ready' AND status <> 'leased' FROM vm_pool_leases";
    let probe = async || sqlx::query_scalar::<_, bool>(is_warm).fetch_one(&rig.stack.db).await.ok()?.then_some(());
    stack::until("a warm guest", probe).await;
}

/// Returns the milliseconds from a job's creation to its hand-over, and from the end of its stage to that of the job.
async fn there_and_back(rig: &Rig, name: &str, content: &[u8]) -> Result<[f64; 2]> {
    let sha256 = rig.stack.upload("default", content).await.map_err(anyhow::Error::msg)?;
    let files = json!({"inputs": [{"sha256": sha256, "name": "file"}], "outputs": [{"name": "file", "path": "file"}]});
    until_warm(rig).await;
    let (going_in, _) = timed(async {
        rig.add(job(name, [worker("work", "real").with(files)])).await;
        rig.board.until(name, |status| status.holds("VmReady").or(status.holds("Finished")).is_some()).await
    })
    .await;
    let (coming_out, status) = timed(async {
        let finish = json!({"metadata": {"annotations": {"finish.sandpool.dev/work": "succeeded"}}});
        rig.stack.patch_job(name, finish).await.expect("a valid patch");
        rig.board.finished(name).await
    })
    .await;
    ensure!(status["stages"][0]["files"][0]["sha256"] == sha256, "{status}");
    Ok([going_in, coming_out])
}

/// Runs `sandpool submit`. Returns the milliseconds that it took, and the requests that Proxmox got meanwhile.
async fn submit(rig: &Rig) -> Result<(f64, Vec<Asked>)> {
    let files = json!({"inputs": [{"sample": true}], "outputs": [{"name": "result", "path": "result"}]});
    let method = job("method", [exec("run", "real", "cp $(SAMPLE) result").with(files)]);
    let [manifest, sample, out] =
        ["job.yaml", "sample", "out"].map(|name| rig.stack.dir.join(name).display().to_string());
    let content = random_bytes(1 << 20);
    std::fs::write(&manifest, method.to_string())?;
    std::fs::write(&sample, &content)?;
    until_warm(rig).await;
    let command = ["submit", &sample, "-f", &manifest, "--output-dir", &out];
    let (millis, transcript) = rig.stack.proxmox.transcribe(rig.time_program(&command)).await;
    let millis = millis?;
    ensure!(std::fs::read(format!("{out}/sample/run/result"))? == content, "the result differs");
    std::fs::remove_dir_all(out)?;
    Ok((millis, transcript))
}

/// Writes `content` into the guest. Each piece becomes a file of its own, and they are neither joined nor checked.
async fn write(script: &Script, content: &[u8]) -> Result<()> {
    for (number, piece) in content.chunks(WRITE).enumerate() {
        let text = String::from_iter(piece.iter().copied().map(char::from));
        script
            .call(Method::POST, "/agent/file-write", &[("file", &format!("/piece.{number}")), ("content", &text)])
            .await?;
    }
    Ok(())
}

async fn read(script: &Script, bytes: usize) -> Result<()> {
    let mut read = 0;
    while read < bytes {
        let piece = [("file", "/whole"), ("offset", &read.to_string()), ("count", &READ.to_string())];
        let length = script.call(Method::GET, "/agent/file-read", &piece).await?["content"].text().chars().count();
        ensure!(length > 0, "the file ends early");
        read += length;
    }
    Ok(())
}
