//! Jobs of every kind, while everything that can go wrong does. Run it with `scripts/chaos`.

mod calls;
mod checker;
mod clients;
mod detonations;
mod faults;
mod plans;
mod pools;
mod restores;
mod results;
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
use stack::{Board, Controller, Stack};
use tokio::sync::{SetOnce, watch};

use plans::Plan;
use pools::Release;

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
    /// Sends harmless samples through the example profile on real guests instead, and only kills controllers.
    #[arg(long, conflicts_with_all = ["scale", "upgrade_from"])]
    real_guests: bool,
    /// The sandpool program, which the script builds.
    #[arg(long, hide = true)]
    binary: PathBuf,
}

struct Run {
    stack: Stack,
    board: Board,
    scale: u32,
    log: Mutex<Log>,
    /// The release that the replicas run, once the pools use its features.
    release: watch::Sender<Release>,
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

    /// The file to which a job's sample or command adds a line each time that it runs.
    fn tally_of(&self, job: &str) -> PathBuf {
        self.stack.dir.join(format!("{job}.starts"))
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
    let (board, release) = (clients::board(&stack).await?, watch::Sender::new(Release::First));
    let (run, began) = (Run { stack, board, scale: args.scale, log: Mutex::default(), release }, Instant::now());
    let mut breaches = match args.real_guests {
        true => detonations::run(&run, &args, &mut replicas).await?,
        false => run_every_kind(&run, &args, &mut replicas, &store).await,
    };

    let mut log = run.log();
    breaches.append(&mut log.breaches);
    println!("faults: {:?}", log.faults);
    let (faults, took) = (log.faults.values().sum::<u64>(), began.elapsed());
    println!(
        "seed {}: {} jobs, {faults} faults, {} broken promises, in {took:.0?}",
        args.seed,
        args.jobs,
        breaches.len()
    );
    breaches.iter().take(30).for_each(|breach| println!("{breach:.300}"));
    if !breaches.is_empty() {
        let path = std::env::temp_dir().join(format!("sandpool-chaos-{}.log", std::process::id()));
        let record = run.stack.proxmox.record().into_iter().map(|entry| format!("{entry:?}\n"));
        let texts = [breaches.join("\n") + "\n"].into_iter().chain(replicas.iter().map(Controller::log)).chain(record);
        std::fs::write(&path, String::from_iter(texts))?;
        println!("All breaches, the controllers' logs and the simulator's record are in {}", path.display());
    }
    ensure!(breaches.is_empty(), "a promise was broken");
    Ok(())
}

/// Returns the breaches that show afterwards. Those that are seen on the way are in the log.
async fn run_every_kind(
    run: &Run,
    args: &Args,
    replicas: &mut [Controller; 2],
    store: &stack::FileStore,
) -> Vec<String> {
    pools::add(&run.stack, args.scale).await;
    if args.upgrade_from.is_none() {
        pools::use_features_of(run, Release::Current).await;
    }
    let (mut random, jobs_done, cleared) = (Rng::with_seed(args.seed), SetOnce::new(), SetOnce::new());
    let jobs = run_jobs(run, args.jobs, random.fork(), &jobs_done);
    let cause_faults = async {
        if args.upgrade_from.is_some() {
            upgrade::roll_out(run, replicas, &args.binary).await.expect("cannot change the program");
        }
        let on_evidence = faults::on_evidence(run, store, random.fork(), &jobs_done);
        tokio::join!(faults::on_proxmox(run, random.fork(), &jobs_done), on_evidence, async {
            faults::on_servers(run, replicas, random.fork(), &jobs_done).await;
            run.stack.proxmox.clear_faults();
            restores::under_load(run, replicas, Rng::with_seed(args.seed)).await;
            pools::drain(run, &["windows", "linux", "victims", "gateways", "limited"]).await;
            let _ = cleared.set(());
        });
    };
    let (jobs, ..) =
        tokio::join!(jobs, cause_faults, clients::sandgnat(run, &jobs_done), faults::clear_named_slots(run, &cleared));

    let mut outcomes = BTreeMap::<_, u64>::new();
    jobs.iter().for_each(|job| *outcomes.entry(job.outcome()).or_default() += 1);
    let answered = jobs.iter().filter(|job| job.call_printed_its_file.is_some()).count();
    let of_sandgnat = run.log().leases.iter().filter(|lease| lease.holder.starts_with("SandGNAT")).count();
    println!("outcomes: {outcomes:?}\n{answered} calls were answered, and SandGNAT had {of_sandgnat} leases");
    [results::traces_of_erased(run, store, &jobs).await, judge(run, &jobs)].concat()
}

async fn run_jobs(run: &Run, count: usize, mut random: Rng, jobs_done: &SetOnce<()>) -> Vec<clients::Job> {
    let run_job = |number: usize| {
        if number % 1000 == 999 {
            eprintln!("{:.0}: {} jobs begun, {} breaches seen", Timestamp::now(), number + 1, run.log().breaches.len());
        }
        clients::run_job(run, Plan::draw(run, number, random.fork()))
    };
    let finished = stream::iter(0..count).map(run_job).buffer_unordered(CONCURRENT_JOBS * run.scale as usize);
    let jobs =
        finished.flat_map(stream::iter).map(|job| results::retire(run, job)).buffer_unordered(2000).collect().await;
    let _ = jobs_done.set(());
    jobs
}

fn judge(run: &Run, jobs: &[clients::Job]) -> Vec<String> {
    let (mut log, proxmox) = (run.log(), &run.stack.proxmox);
    log.faults.insert("failed Proxmox call or task", proxmox.faults_fired());
    let on_commands =
        proxmox.fault_record().into_iter().filter(|(_, call, _)| matches!(call, Call::Exec | Call::ExecStatus));
    log.fault_windows.extend(on_commands.map(|(at, _, vmid)| checker::FaultWindow { vmid, from: at, until: at }));
    // The jobs that ran beside the restores may have run twice, so only their VLANs are judged.
    let record = proxmox.record();
    let is_restored = |entry: &&Entry| entry.description.contains("job=default/restored-");
    let of_restored = HashSet::<u64>::from_iter(record.iter().filter(is_restored).map(|entry| entry.instance));
    let others = Vec::from_iter(record.iter().filter(|entry| !of_restored.contains(&entry.instance)).cloned());
    let mut breaches = checker::breaches(&others, jobs, &log.leases, &log.fault_windows);
    breaches.extend(stack::judge::breaches_with_vlans(&record));
    let (peak, quota) = (checker::peak_of_limited(&others, jobs), pools::limited_quota(run.scale));
    println!("The quota of {quota} had at most {peak} VMs at once");
    breaches.extend((peak > quota).then(|| format!("a quota of {quota} let a namespace have {peak} VMs at once")));
    breaches
}
