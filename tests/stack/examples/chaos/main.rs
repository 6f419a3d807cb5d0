//! Jobs of every kind, while everything that can go wrong does. Run it with `scripts/chaos`.

mod checker;
mod clients;
mod faults;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use fastrand::Rng;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::json;
use stack::manifests::{Manifest, pool};
use stack::proxmox::{Call, Guest};
use stack::{Board, NAMESPACE, Stack, until};
use tokio::time::{sleep, timeout};

const NODES: [&str; 3] = ["pve1", "pve2", "pve3"];
const CONCURRENT_JOBS: usize = 40;
/// Of the Windows pool.
const QUOTA: usize = 12;

/// Runs jobs under faults, and judges the promises by what Proxmox recorded and what workers saw.
#[derive(Parser)]
#[command(bin_name = "scripts/chaos")]
struct Args {
    /// Chooses the jobs and the faults. Their timing still varies from run to run.
    #[arg(long)]
    seed: u64,
    #[arg(long, default_value_t = 500)]
    jobs: usize,
    /// The sandpool program, which the script builds.
    #[arg(long, hide = true)]
    binary: PathBuf,
}

struct Run {
    stack: Stack,
    board: Board,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    faults: BTreeMap<&'static str, u64>,
    holds: Vec<clients::Hold>,
    upsets: Vec<checker::Upset>,
    breaches: Vec<String>,
}

impl Run {
    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().expect("nothing panics with the log locked")
    }

    /// For a fault that has lasted since `from` and can lose any reply. The controllers take a moment to notice its end.
    fn upset(&self, fault: &'static str, from: Timestamp) {
        self.count(fault);
        self.log().upsets.push(checker::Upset { vmid: None, from, until: Timestamp::now() + Duration::from_secs(2) });
    }

    fn count(&self, fault: &'static str) {
        *self.log().faults.entry(fault).or_default() += 1;
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let stack = Stack::start_own(&args.binary).await;
    let store = stack.folder_store();
    let (first, _) = stack.install_with_access(Some(&store), |_| ()).await;
    let mut replicas = [first, stack.controller(&["--files-url", &store.variables[0].1])];
    add_pools(&stack).await;
    let run = Run { board: Board::of(stack.jobs("default")), stack, log: Mutex::default() };
    let (mut random, began) = (Rng::with_seed(args.seed), Instant::now());

    let (calm, cleared) = (tokio::sync::SetOnce::new(), tokio::sync::SetOnce::new());
    let plans: Vec<_> = (0..args.jobs).map(|number| clients::Plan::draw(number, &mut random)).collect();
    let jobs = async {
        let jobs = stream::iter(plans).map(|plan| clients::run_job(&run, plan)).buffer_unordered(CONCURRENT_JOBS);
        let jobs: Vec<_> = jobs.concat().await;
        let _ = calm.set(());
        jobs
    };
    let (jobs, (), (), (), ()) = tokio::join!(
        jobs,
        clients::sandgnat(&run, &calm),
        faults::on_proxmox(&run, random.fork(), &calm),
        faults::clear_named_slots(&run, &cleared),
        async {
            faults::on_servers(&run, &mut replicas, random.fork(), &calm).await;
            drain(&run).await;
            let _ = cleared.set(());
        },
    );

    let mut log = run.log();
    log.faults.insert("failed Proxmox call or task", run.stack.proxmox.faults_fired());
    let on_commands = run
        .stack
        .proxmox
        .fault_record()
        .into_iter()
        .filter(|(_, call, _)| matches!(call, Call::Exec | Call::ExecStatus));
    log.upsets.extend(on_commands.map(|(at, _, vmid)| checker::Upset { vmid, from: at, until: at }));
    let mut breaches = checker::breaches(&run.stack.proxmox.record(), &jobs, &log.holds, &log.upsets);
    breaches.append(&mut log.breaches);
    let mut outcomes = BTreeMap::<_, u64>::new();
    jobs.iter().for_each(|job| *outcomes.entry(job.outcome()).or_default() += 1);
    println!("outcomes: {outcomes:?}\nfaults: {:?}", log.faults);
    println!(
        "seed {}: {} jobs, {} SandGNAT leases, {} faults, {} broken promises, in {:.0?}",
        args.seed,
        jobs.len(),
        log.holds.iter().filter(|hold| hold.holder.starts_with("SandGNAT")).count(),
        log.faults.values().sum::<u64>(),
        breaches.len(),
        began.elapsed()
    );
    breaches.iter().take(30).for_each(|breach| println!("{breach}"));
    if !breaches.is_empty() {
        let path = std::env::temp_dir().join(format!("sandpool-chaos-{}.log", std::process::id()));
        let record = run.stack.proxmox.record().into_iter().map(|entry| format!("{entry:?}\n"));
        std::fs::write(&path, replicas.iter().map(|replica| replica.log()).chain(record).collect::<String>())?;
        println!("The controllers' logs and the simulator's record are in {}", path.display());
    }
    ensure!(breaches.is_empty(), "a promise was broken");
    Ok(())
}

/// Two neighbours, so that a resize can pass vmids from one to the other.
async fn add_pools(stack: &Stack) {
    stack.proxmox.add(Guest::template(9002, "pve2").with("protection", 1).with("onboot", 1));
    let urls = json!({"stringData": {"url": NODES.map(|node| stack.proxmox.url_of(node)).join(",")}});
    stack.kubectl(&["-n", NAMESPACE, "patch", "secret", "proxmox", "-p", &urls.to_string()]).await;
    let common = json!({
        "warm": 2,
        "guest": {"discStorage": "discs"},
        "nodes": NODES.map(|name| json!({"name": name})),
        "isolation": {"networks": [{"bridge": "vmbr9"}]},
        "holds": {"max": 3},
    });
    let windows = json!({"staleLeaseSeconds": clients::LONG_WINDOW, "sharing": {"default": {"max": QUOTA}}});
    let linux = json!({"staleLeaseSeconds": clients::SHORT_WINDOW, "template": {"vmid": 9001}, "readiness": {"until": "Address"}});
    for pool in [pool("windows", 9100, 9123).with(windows), pool("linux", 9124, 9147).with(linux)] {
        let name = stack.create(pool.with(common.clone())).await.expect("a valid pool")["metadata"]["name"].clone();
        until("a warm pool", async || (stack.pool(name.text()).await["status"]["warm"] == 2).then_some(())).await;
    }
}

/// Deletes the pools. Promise 4 says that every VM then goes.
async fn drain(run: &Run) {
    let stack = &run.stack;
    stack.proxmox.clear_faults();
    stack.delete_pool("windows").await;
    stack.delete_pool("linux").await;
    let gone = async {
        while !stack.pool("windows").await.is_null() || !stack.pool("linux").await.is_null() {
            sleep(Duration::from_millis(200)).await;
        }
    };
    if timeout(Duration::from_secs(90), gone).await.is_err() {
        run.log().breaches.push("promise 4: the pools did not drain".into());
    }
    run.log().breaches.extend(stack.proxmox.images().iter().map(|disc| format!("promise 4: the disc {disc} is left")));
}
