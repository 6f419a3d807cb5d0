//! The clients of the pools, and what they see: job authors, workers and a SandGNAT worker.

use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use kube::api::{Api, ApiResource, GroupVersionKind};
use serde_json::{Value, json};
use stack::manifests::{Manifest, exec, job, timed, worker};
use stack::proxmox::{Actor, Guest};
use stack::{Board, Stack, sandgnat};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use crate::{Run, faults};

pub const SHORT_WINDOW: u64 = 5;
pub const LONG_WINDOW: u64 = 30;
pub const HOLD_SECONDS: u64 = 2;
/// The pause between a slow worker's heartbeats.
/// It is far beyond the short window, since the frequent outages do not count as silence.
const SLOW_HEARTBEAT: Duration = Duration::from_secs(LONG_WINDOW * 2 / 3);
const JOB_LIMIT: Duration = Duration::from_secs(150);
const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Timed,
    /// The job runs a command, which keeps its VM, and then a timed stage.
    Chain,
    /// The job's sample goes in on a disc, and is read back.
    File,
    /// The job's sample is detonated, and a second VM gets the first one's disk.
    Detonated,
    SkipsRest,
    FailingCommand,
    Worker,
    /// The worker heartbeats well inside its own pool's window, but outside the other pool's and SandGNAT's.
    SlowWorker,
    SilentWorker,
    /// A person deletes, moves, copies, converts or replaces the worker's VM.
    DisturbedWorker,
    Deleted,
    /// The job is cancelled at about the time when the first of its two stages ends.
    Cancelled,
    /// The job's command fails, and its VM is held.
    Held,
    /// A person moves the job's VM to another bridge.
    Breached,
    /// The job is applied a second time once it has finished.
    Repeated,
    Replay,
}

pub struct Plan {
    name: String,
    kind: Kind,
    manifest: Value,
    random: Rng,
}

/// A job as its author last saw it.
pub struct Job {
    pub name: String,
    pub kind: Kind,
    pub spec: Value,
    pub status: Value,
    /// The SHA-256 of the job's output, as it was downloaded.
    pub downloaded: Option<String>,
    /// How often the job's sample has run, by its own account.
    pub starts: usize,
    /// The job's status in the reply that accepted its cancel.
    pub cancelled_in: Option<Value>,
}

/// A period in which a client was sure that it had the lease on a vmid.
pub struct SeenLease {
    pub holder: String,
    pub vmid: u32,
    pub from: Timestamp,
    pub until: Timestamp,
}

impl Job {
    pub fn outcome(&self) -> &str {
        match self.kind {
            Kind::Deleted => "Deleted",
            Kind::Replay => "Replayed",
            _ => self.status["reason"].as_str().unwrap_or(self.status["phase"].text()),
        }
    }
}

impl Plan {
    pub fn draw(number: usize, random: &mut Rng) -> Self {
        let pool = if random.bool() { "windows" } else { "linux" };
        let short = json!({"staleLeaseSeconds": 2});
        // The guest needs a fraction of `outputsTimeoutSeconds`, and the outages last longer than it.
        let files = json!({
            "inputs": [{"sample": true, "name": "s"}], "outputs": [{"name": "back", "path": "/disc/s"}], "outputsTimeoutSeconds": 8,
        });
        let detonate = json!({"name": "one", "pool": "victims", "detonate": {"seconds": 1}, "gateway": random.bool().then(crate::pools::gateway)});
        let disks = json!({"disks": [{"from": "one"}]});
        let keep = json!({"keep": true});
        let skip = json!({"exec": {"skipRestOnExitCodes": [10]}});
        let (kind, stages) = match random.u8(..100) {
            0..12 => (Kind::File, vec![timed("one", pool, 0).with(files)]),
            12..19 => (Kind::Cancelled, vec![timed("one", pool, 1), exec("two", pool, "echo late")]),
            19..25 => (Kind::Timed, vec![timed("one", pool, random.u32(..2))]),
            25..35 => (Kind::Detonated, vec![detonate, timed("two", pool, 0).with(disks)]),
            35..45 => (Kind::Chain, vec![exec("one", "linux", "sleep 0.2").with(keep), timed("two", "windows", 1)]),
            45..50 => (Kind::SkipsRest, vec![exec("one", pool, "exit 10").with(skip), timed("two", pool, 0)]),
            50..55 => (Kind::FailingCommand, vec![exec("one", pool, "exit 3")]),
            55..60 => (Kind::Held, vec![exec("one", pool, "exit 3").with(json!({"hold": {"seconds": HOLD_SECONDS}}))]),
            60..64 => (Kind::Breached, vec![timed("one", pool, 600)]),
            64..78 => (Kind::Worker, vec![worker("one", pool)]),
            78..81 => (Kind::SlowWorker, vec![worker("one", "windows")]),
            81..85 => (Kind::SilentWorker, vec![worker("one", pool).with(short)]),
            85..90 => (Kind::DisturbedWorker, vec![worker("one", pool)]),
            90..95 => (Kind::Deleted, vec![timed("one", pool, 600)]),
            _ => (Kind::Repeated, vec![exec("one", pool, "echo once")]),
        };
        let name = format!("job-{number}");
        let manifest = job(&name, stages).with(json!({
            "analysisId": Uuid::from_u128(random.u128(..)),
            "sample": {"name": name, "sha256": stack::sha256(sample(&name))},
            "priority": random.i8(-1..2),
            "backoffLimit": 100,
            "queueTimeoutSeconds": 3600,
        }));
        Self { name, kind, manifest, random: random.fork() }
    }
}

/// Watches the jobs with a client that does not retry. The usual client doubles its pause at each refusal. After a
/// restart of the API server that would leave workers unaware of their VMs, and so really silent, for as long again as
/// watches were refused.
pub async fn board(stack: &Stack) -> anyhow::Result<Board> {
    let mut config = stack.client_config().await?;
    config.default_retry = false;
    let jobs = ApiResource::from_gvk(&GroupVersionKind::gvk("sandpool.dev", "v1alpha1", "AnalysisJob"));
    Ok(Board::of(Api::namespaced_with(config.try_into()?, "default", &jobs)))
}

/// Returns a script that adds a line to a file beside it each time that it runs.
fn sample(job: &str) -> String {
    format!("#!/bin/sh\necho >>\"$0.starts\"\nexit 3\n{}", job.repeat(5000))
}

pub async fn run_job(run: &Run, mut plan: Plan) -> Vec<Job> {
    if matches!(plan.kind, Kind::File | Kind::Detonated | Kind::Held | Kind::Breached | Kind::Cancelled) {
        run.current.wait().await;
    }
    let mut jobs = vec![follow(run, &mut plan).await];
    if plan.kind == Kind::Repeated {
        plan.name += "-again";
        plan.manifest["metadata"]["name"] = json!(plan.name);
        plan.kind = Kind::Replay;
        jobs.push(follow(run, &mut plan).await);
    }
    jobs
}

async fn follow(run: &Run, plan: &mut Plan) -> Job {
    let (name, kind, spec) = (plan.name.clone(), plan.kind, plan.manifest["spec"].clone());
    let (mut downloaded, mut cancelled_in) = (None, None);
    let life = async {
        while run.stack.create(plan.manifest.clone()).await.is_err_and(|error| !error.contains("already exists")) {
            sleep(RETRY).await;
        }
        match kind {
            Kind::Deleted => {
                sleep(Duration::from_millis(plan.random.u64(..1500))).await;
                let jobs = run.stack.jobs("default");
                let gone = |error: &kube::Error| matches!(error, kube::Error::Api(status) if status.code == 404);
                while jobs.delete(&name, &Default::default()).await.is_err_and(|error| !gone(&error)) {
                    sleep(RETRY).await;
                }
                return;
            }
            Kind::Breached => breach_own_vm(run, &name).await,
            Kind::Cancelled => cancelled_in = Some(cancel(run, &name, &mut plan.random).await),
            Kind::File | Kind::Detonated => downloaded = move_files(run, &name).await,
            Kind::Worker | Kind::SlowWorker | Kind::DisturbedWorker => work(run, plan).await,
            _ => {}
        }
        run.board.finished(&name).await;
    };
    if timeout(JOB_LIMIT, life).await.is_err() {
        run.log().breaches.push(format!("promise 6: {name} did not finish in {JOB_LIMIT:?}"));
    }
    let starts = std::fs::read(run.stack.dir.join(format!("work/{name}.starts"))).unwrap_or_default().len();
    Job { status: run.board.status(&name), name, kind, spec, downloaded, starts, cancelled_in }
}

async fn cancel(run: &Run, job: &str, random: &mut Rng) -> Value {
    run.board.until(job, |status| status["phase"] == "Running" || status.holds("Finished").is_some()).await;
    sleep(Duration::from_millis(random.u64(800..1200))).await;
    let release = json!({"metadata": {"annotations": {"finish.sandpool.dev/one": "released"}}});
    loop {
        match timeout(RETRY * 4, run.stack.patch_job(job, release.clone())).await {
            Ok(Ok(mut accepted)) => return accepted["status"].take(),
            _ => sleep(RETRY).await,
        }
    }
}

async fn move_files(run: &Run, job: &str) -> Option<String> {
    while !matches!(timeout(RETRY * 20, run.stack.upload("default", sample(job).as_bytes())).await, Ok(Ok(_))) {
        sleep(RETRY).await;
    }
    let status = run.board.finished(job).await;
    let named = status["stages"][0]["files"][0]["sha256"].as_str()?;
    loop {
        match timeout(RETRY * 20, run.stack.download("default", named)).await {
            Ok(Ok(content)) => return Some(stack::sha256(content)),
            _ => sleep(RETRY).await,
        }
    }
}

async fn work(run: &Run, plan: &mut Plan) {
    let name = &plan.name;
    let status = run.board.until(name, |s| s["phase"] == "Running" || s.holds("Finished").is_some()).await;
    let Some(vmid) = status["vmid"].as_u64().map(|vmid| vmid as u32) else { return };
    let (from, holder) = (Timestamp::now(), format!("default/{name}/one"));
    let annotate = async |key: &str, value: String| {
        let patch = run.stack.patch_job(name, json!({"metadata": {"annotations": {key: value}}}));
        timeout(Duration::from_secs(1), patch).await.ok()?.ok()
    };
    let (pause, length) = match plan.kind {
        Kind::SlowWorker => (SLOW_HEARTBEAT, SLOW_HEARTBEAT + Duration::from_secs(1)),
        _ => (RETRY, Duration::from_millis(plan.random.u64(..1500))),
    };
    let end = Instant::now() + length;
    let heartbeats = async {
        loop {
            annotate("sandpool.dev/heartbeat", Timestamp::now().to_string()).await;
            sleep(pause).await;
        }
    };
    let task = async {
        if plan.kind == Kind::DisturbedWorker {
            faults::disturb(run, vmid, &holder, &mut plan.random).await;
        }
        tokio::time::sleep_until(end).await;
    };
    tokio::select! { () = task => {}, never = heartbeats => never }
    let until = Timestamp::now();
    while annotate("finish.sandpool.dev/one", "succeeded".into()).await.is_none() {
        sleep(RETRY).await;
    }
    if run.board.finished(name).await["phase"] == "Succeeded" {
        run.log().leases.push(SeenLease { holder, vmid, from, until });
    }
}

/// Runs a SandGNAT worker, which leases from the part of the Windows pool that no resize takes away, and reaps by a
/// window of its own.
pub async fn sandgnat(run: &Run, jobs_done: &SetOnce<()>) {
    let proxmox = &run.stack.proxmox;
    let client =
        sandgnat::Worker { db: run.stack.db.clone(), vmids: 9100..=9111, guest_type: "windows", window_seconds: 2 };
    let mut analysis = None;
    while !jobs_done.initialized() {
        sleep(Duration::from_millis(100)).await;
        let Some(id) = analysis else {
            analysis = client.submit().await.ok();
            continue;
        };
        let Ok(Some(leased)) = client.acquire(id).await else { continue };
        let (vmid, from) = (leased as u32, Timestamp::now());
        if proxmox.guest(vmid).is_some_and(|guest| guest.made_by == Actor::Api) {
            run.log().breaches.push(format!("promise 2: SandGNAT got vmid {vmid} with a VM of sandpool's on it"));
        }
        let cloned = proxmox.try_add(Guest::vm(vmid, "pve1"));
        sleep(Duration::from_millis(300)).await;
        if cloned {
            proxmox.remove(vmid);
        }
        let lease = SeenLease { holder: format!("SandGNAT's {id}"), vmid, from, until: Timestamp::now() };
        while client.release(leased, id).await.is_err() {
            sleep(RETRY).await;
        }
        run.log().leases.push(lease);
        analysis = None;
    }
}

/// Moves the job's VM to another bridge.
/// A VM whose node has gone down first cannot be moved, so its job is released, or it would sit out its whole time.
async fn breach_own_vm(run: &Run, name: &str) {
    let status = run.board.until(name, |status| status["phase"] == "Running").await;
    let is_own =
        |guest: &Guest| faults::is_stamped(guest, &format!("default/{name}/one")) && status["vmid"] == guest.vmid;
    let is_in_place = |guest: &Guest| is_own(guest) && guest.config["net0"].contains("vmbr9");
    while let Some(guest) = run.stack.proxmox.clones().into_iter().find(is_in_place) {
        if guest.running {
            faults::breach(run, is_own);
        } else {
            let release = json!({"metadata": {"annotations": {"finish.sandpool.dev/one": "released"}}});
            let _ = run.stack.patch_job(name, release).await;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
