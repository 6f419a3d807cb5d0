//! Jobs of every kind, while everything that can go wrong does. Run it with `scripts/chaos`.

mod checker;
mod clients;
mod faults;
mod pools;
mod restores;
mod upgrade;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use fastrand::Rng;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use stack::proxmox::{Call, Entry};
use stack::{Board, Stack};
use tokio::sync::SetOnce;

const NODES: [&str; 3] = ["pve1", "pve2", "pve3"];
const CONCURRENT_JOBS: usize = 40;

/// Runs jobs under faults, and judges the promises by what Proxmox recorded and what workers saw.
#[derive(Parser)]
#[command(bin_name = "scripts/chaos")]
struct Args {
    /// Chooses the jobs and the faults. Their timing still varies from run to run.
    #[arg(long)]
    seed: u64,
    #[arg(long, default_value_t = 500)]
    jobs: usize,
    /// Multiplies the slots, the quota, the jobs in flight and the time between faults of the servers.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4))]
    scale: u32,
    /// Starts with this program, which scripts/build-old-release makes, and upgrades under load before the faults begin.
    #[arg(long, value_name = "PROGRAM")]
    upgrade_from: Option<PathBuf>,
    /// The sandpool program, which the script builds.
    #[arg(long, hide = true)]
    binary: PathBuf,
}

struct Run {
    stack: Stack,
    board: Board,
    scale: u32,
    log: Mutex<Log>,
    /// Set once the replicas run the program under test, and the pools use its features.
    current: SetOnce<()>,
}

#[derive(Default)]
struct Log {
    faults: BTreeMap<&'static str, u64>,
    leases: Vec<clients::SeenLease>,
    fault_windows: Vec<checker::FaultWindow>,
    breaches: Vec<String>,
}

impl Run {
    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().expect("nothing panics with the log locked")
    }

    /// Counts a fault that has lasted since `from` and can lose any reply, and records its window. The window is
    /// extended, since the controllers take a moment to notice its end.
    fn count_outage(&self, fault: &'static str, from: Timestamp) {
        self.count(fault);
        self.log().fault_windows.push(checker::FaultWindow {
            vmid: None,
            from,
            until: Timestamp::now() + Duration::from_secs(2),
        });
    }

    fn count(&self, fault: &'static str) {
        *self.log().faults.entry(fault).or_default() += 1;
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let mut stack = Stack::start_own(&args.binary).await;
    stack.binary = stack.dir.join("program");
    upgrade::choose_program(&stack, args.upgrade_from.as_ref().unwrap_or(&args.binary))?;
    let store = stack.folder_store();
    let mut replicas = upgrade::start_replicas(&stack, &store).await;
    pools::add(&stack, args.scale).await;
    let run = Run {
        board: clients::board(&stack).await?,
        stack,
        scale: args.scale,
        log: Mutex::default(),
        current: SetOnce::new(),
    };
    let (mut random, began) = (Rng::with_seed(args.seed), Instant::now());

    let (jobs_done, cleared) = (SetOnce::new(), SetOnce::new());
    let plans: Vec<_> = (0..args.jobs).map(|number| clients::Plan::draw(number, &mut random)).collect();
    let jobs = async {
        let jobs = stream::iter(plans)
            .map(|plan| clients::run_job(&run, plan))
            .buffer_unordered(CONCURRENT_JOBS * args.scale as usize);
        let jobs: Vec<_> = jobs.concat().await;
        let _ = jobs_done.set(());
        jobs
    };
    let cause_faults = async {
        match args.upgrade_from {
            Some(_) => upgrade::roll_out(&run, &mut replicas, &args.binary).await.expect("cannot change the program"),
            None => pools::use_every_feature(&run).await,
        }
        let _ = run.current.set(());
        let on_evidence = faults::on_evidence(&run, &store, random.fork(), &jobs_done);
        tokio::join!(faults::on_proxmox(&run, random.fork(), &jobs_done), on_evidence, async {
            faults::on_servers(&run, &mut replicas, random.fork(), &jobs_done).await;
            run.stack.proxmox.clear_faults();
            restores::under_load(&run, &mut replicas, Rng::with_seed(args.seed)).await;
            pools::drain(&run).await;
            let _ = cleared.set(());
        });
    };
    let (jobs, ..) = tokio::join!(
        jobs,
        cause_faults,
        clients::sandgnat(&run, &jobs_done),
        faults::clear_named_slots(&run, &cleared)
    );

    let mut log = run.log();
    log.faults.insert("failed Proxmox call or task", run.stack.proxmox.faults_fired());
    let on_commands = run
        .stack
        .proxmox
        .fault_record()
        .into_iter()
        .filter(|(_, call, _)| matches!(call, Call::Exec | Call::ExecStatus));
    log.fault_windows.extend(on_commands.map(|(at, _, vmid)| checker::FaultWindow { vmid, from: at, until: at }));
    // The jobs that ran beside the restores may have run twice, so only their VLANs are judged.
    let record = run.stack.proxmox.record();
    let is_restored = |entry: &&Entry| entry.description.contains("job=default/restored-");
    let of_restored = HashSet::<u64>::from_iter(record.iter().filter(is_restored).map(|entry| entry.instance));
    let others = Vec::from_iter(record.iter().filter(|entry| !of_restored.contains(&entry.instance)).cloned());
    let mut breaches = checker::breaches(&others, &jobs, &log.leases, &log.fault_windows);
    breaches.extend(stack::judge::breaches_with_vlans(&record));
    breaches.append(&mut log.breaches);
    let mut outcomes = BTreeMap::<_, u64>::new();
    jobs.iter().for_each(|job| *outcomes.entry(job.outcome()).or_default() += 1);
    println!("outcomes: {outcomes:?}\nfaults: {:?}", log.faults);
    println!(
        "seed {}: {} jobs, {} SandGNAT leases, {} faults, {} broken promises, in {:.0?}",
        args.seed,
        jobs.len(),
        log.leases.iter().filter(|lease| lease.holder.starts_with("SandGNAT")).count(),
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
