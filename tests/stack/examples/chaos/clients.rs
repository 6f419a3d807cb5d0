//! The clients of the pools, and what they see: job authors, workers and a SandGNAT worker.

use std::time::Duration;

use jiff::Timestamp;
use kube::api::{Api, ApiResource, GroupVersionKind};
use serde_json::{Value, json};
use stack::manifests::Manifest;
use stack::proxmox::{Actor, Guest};
use stack::{Board, Stack, sandgnat};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout};

use crate::plans::{ECHO, Kind, Plan};
use crate::{Run, calls, faults, results};

pub const SHORT_WINDOW: u64 = 5;
pub const LONG_WINDOW: u64 = 30;
/// The pause between a slow worker's heartbeats.
/// It is far beyond the short window, since the frequent outages do not count as silence.
const SLOW_HEARTBEAT: Duration = Duration::from_secs(LONG_WINDOW * 2 / 3);
/// A job that takes longer counts as stuck. One of low priority can wait through several outages in a row.
pub const JOB_LIMIT: Duration = Duration::from_secs(300);
pub const RETRY: Duration = Duration::from_millis(250);

/// A job as its author last saw it.
#[derive(Default)]
pub struct Job {
    pub name: String,
    pub kind: Kind,
    pub spec: Value,
    pub status: Value,
    /// The SHA-256 of the job's output, as it was downloaded.
    pub downloaded: Option<String>,
    /// How often the job's sample or its worker's command has run, by its own account.
    pub starts: usize,
    /// Whether the worker's command printed the file that the worker wrote, if it was said to have succeeded.
    pub call_printed_its_file: Option<bool>,
    /// What the access API told of the job's run once the job had been deleted.
    pub recorded: Option<Value>,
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
            Kind::Erased => "Erased",
            _ => self.status["reason"].as_str().unwrap_or(self.status["phase"].text()),
        }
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

/// Repeats a request until it is answered. It must be one that does no harm if it is carried out late, or twice.
pub async fn persist<T, E>(request: impl AsyncFn() -> Result<T, E>) -> T {
    loop {
        match timeout(RETRY * 20, request()).await {
            Ok(Ok(answer)) => return answer,
            _ => sleep(RETRY).await,
        }
    }
}

pub async fn create(stack: &Stack, manifest: &Value) {
    while stack.create(manifest.clone()).await.is_err_and(|error| !error.contains("already exists")) {
        sleep(RETRY).await;
    }
}

pub async fn delete(run: &Run, job: &str) {
    let is_gone = |error: &kube::Error| matches!(error, kube::Error::Api(status) if status.code == 404);
    while run.stack.jobs("default").delete(job, &Default::default()).await.is_err_and(|error| !is_gone(&error)) {
        sleep(RETRY).await;
    }
}

pub async fn run_job(run: &Run, mut plan: Plan) -> Vec<Job> {
    let mut jobs = vec![follow(run, &mut plan).await];
    match plan.kind {
        Kind::Repeated => plan.again_as(Kind::Replay),
        Kind::Erased => plan.again_as(Kind::AfterErasure),
        _ => return jobs,
    }
    jobs.push(follow(run, &mut plan).await);
    jobs
}

async fn follow(run: &Run, plan: &mut Plan) -> Job {
    let (name, kind) = (&plan.name.clone(), plan.kind);
    let mut job = Job { name: name.clone(), kind, spec: plan.manifest["spec"].clone(), ..Job::default() };
    let life = async {
        create(&run.stack, &plan.manifest).await;
        match kind {
            Kind::Deleted => {
                sleep(Duration::from_millis(plan.random.u64(..1500))).await;
                return delete(run, name).await;
            }
            Kind::Erased => return results::erase(run, plan).await,
            Kind::Breached => breach_own_vm(run, name).await,
            Kind::Cancelled => job.cancelled_in = Some(end_early(run, plan, "released").await),
            Kind::File | Kind::Detonated => job.downloaded = move_files(run, plan).await,
            Kind::Stopped => job.downloaded = tokio::join!(move_files(run, plan), end_early(run, plan, "stopped")).0,
            Kind::Caller => job.call_printed_its_file = calls::work(run, plan).await,
            Kind::Worker | Kind::SlowWorker | Kind::DisturbedWorker => work(run, plan).await,
            _ => {}
        }
        run.board.finished(name).await;
    };
    if timeout(JOB_LIMIT, life).await.is_err() {
        run.log().breaches.push(format!("promise 6: {name} ({kind:?}) did not finish in {JOB_LIMIT:?}"));
    }
    let starts = std::fs::read(run.tally_of(name)).unwrap_or_default().len();
    Job { status: run.board.status(name), starts, ..job }
}

pub async fn until_running(run: &Run, job: &str) -> Value {
    run.board.until(job, |status| status["phase"] == "Running" || status.holds("Finished").is_some()).await
}

/// Ends the job's first stage in this way. Returns the job's status in the reply that accepted that.
pub async fn finish(run: &Run, job: &str, how: &str) -> Value {
    let patch = json!({"metadata": {"annotations": {"finish.sandpool.dev/one": how}}});
    persist(async || run.stack.patch_job(job, patch.clone()).await).await["status"].take()
}

async fn end_early(run: &Run, plan: &Plan, how: &str) -> Value {
    until_running(run, &plan.name).await;
    sleep(Duration::from_millis(plan.random.clone().u64(800..1200))).await;
    finish(run, &plan.name, how).await
}

/// Uploads the sample, and returns the SHA-256 of what comes back.
async fn move_files(run: &Run, plan: &Plan) -> Option<String> {
    persist(async || run.stack.upload("default", plan.sample.as_bytes()).await).await;
    let status = run.board.finished(&plan.name).await;
    let echo = status["stages"][0]["files"].as_array()?.iter().find(|file| file["name"] == ECHO)?;
    Some(stack::sha256(persist(async || run.stack.download("default", echo["sha256"].text()).await).await))
}

async fn work(run: &Run, plan: &mut Plan) {
    let name = &plan.name;
    let status = until_running(run, name).await;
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
            finish(run, name, "released").await;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
