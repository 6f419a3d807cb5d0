//! The kinds of job, and how often each is drawn.

use fastrand::Rng;
use serde_json::{Value, json};
use stack::manifests::{Manifest, exec, job, timed, worker};
use uuid::Uuid;

use crate::Run;
use crate::pools::{self, Release};

pub const HOLD_SECONDS: u64 = 2;
/// The name of the output that is the job's own sample.
pub const ECHO: &str = "back";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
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
    /// The job is stopped, and its output is read all the same.
    Stopped,
    /// The job waits in a pool that has many slots and a small quota.
    Limited,
    /// The worker writes a file into its VM and runs a command there, and repeats each call until it has an answer.
    Caller,
    /// The job's sample is erased at some point of the job's life, and then the job is applied again.
    Erased,
    AfterErasure,
}

pub struct Plan {
    pub name: String,
    pub kind: Kind,
    pub manifest: Value,
    pub sample: String,
    pub random: Rng,
}

impl Kind {
    /// The first release that keeps the promises by which this kind is judged.
    fn needs(self) -> Release {
        match self {
            Self::File | Self::Held | Self::Breached => Release::WithFiles,
            Self::Detonated | Self::Cancelled | Self::Stopped | Self::Limited | Self::Caller | Self::Erased => {
                Release::Current
            }
            _ => Release::First,
        }
    }
}

impl Plan {
    /// Draws a job that the release which is now running can do.
    pub fn draw(run: &Run, number: usize, mut random: Rng) -> Self {
        let release = *run.release.borrow();
        let mut drawn = std::iter::repeat_with(|| draw_stages(&mut random));
        let (kind, stages) = drawn.find(|(kind, _)| kind.needs() <= release).expect("it draws for ever");
        let name = format!("job-{number}");
        // The long sample is compressed on its way out of the guest, and still takes two reads.
        let is_long = kind == Kind::Detonated && random.u8(..16) == 0;
        let filler = String::from_iter((0..if is_long { 2_500_000 } else { 20_000 }).map(|_| random.digit(16)));
        let sample = format!("#!/bin/sh\necho >>'{}'\nexit 3\n{filler}", run.tally_of(&name).display());
        let manifest = job(&name, stages).with(json!({
            "analysisId": Uuid::from_u128(random.u128(..)),
            "sample": {"name": sample_name(&name), "sha256": stack::sha256(&sample)},
            "priority": random.i8(-1..2),
            "backoffLimit": 100,
            "queueTimeoutSeconds": 3600,
        }));
        Self { name, kind, manifest, sample, random }
    }

    /// Makes this the plan of a second job for the same analysis.
    pub fn again_as(&mut self, kind: Kind) {
        (self.kind, self.name) = (kind, format!("{}-again", self.name));
        self.manifest["metadata"]["name"] = json!(self.name);
        if kind == Kind::AfterErasure {
            self.manifest["spec"]["sample"]["name"] = Value::Null;
        }
    }
}

pub fn sample_name(job: &str) -> String {
    format!("{job}.sample")
}

fn draw_stages(random: &mut Rng) -> (Kind, Vec<Value>) {
    let pool = if random.bool() { "windows" } else { "linux" };
    let short = json!({"staleLeaseSeconds": 2});
    // The guest needs a fraction of `outputsTimeoutSeconds`, and the outages last longer than it.
    let files = json!({
        "inputs": [{"sample": true, "name": "s"}], "outputs": [{"name": ECHO, "path": "/disc/s"}], "outputsTimeoutSeconds": 8,
    });
    let screenshots = json!({"screenshots": {"everySeconds": 1}});
    let detonate = json!({
        "name": "one", "pool": "victims", "detonate": {"seconds": 1}, "gateway": random.bool().then(pools::gateway),
        "inputs": [{"sample": true, "name": "s"}], "outputs": [{"name": ECHO, "path": "s"}, {"name": "packed", "path": "s*"}],
    });
    let disks = json!({"disks": [{"from": "one"}]});
    let keep = json!({"keep": true});
    let skip = json!({"exec": {"skipRestOnExitCodes": [10]}});
    match random.u8(..100) {
        0..7 => (Kind::File, vec![timed("one", pool, 0).with(files)]),
        7..10 => (Kind::Stopped, vec![timed("one", pool, 600).with(files).with(screenshots)]),
        10..13 => (Kind::Erased, vec![timed("one", pool, 1).with(files)]),
        13..19 => (Kind::Cancelled, vec![timed("one", pool, 1), exec("two", pool, "echo late")]),
        19..25 => (Kind::Timed, vec![timed("one", pool, random.u32(..2))]),
        25..31 => (Kind::Detonated, vec![detonate, timed("two", pool, 0).with(disks)]),
        31..34 => (Kind::Caller, vec![worker("one", "victims")]),
        34..39 => (Kind::Limited, vec![timed("one", "limited", 1)]),
        39..46 => (Kind::Chain, vec![exec("one", "linux", "sleep 0.2").with(keep), timed("two", "windows", 1)]),
        46..51 => (Kind::SkipsRest, vec![exec("one", pool, "exit 10").with(skip), timed("two", pool, 0)]),
        51..56 => (Kind::FailingCommand, vec![exec("one", pool, "exit 3")]),
        56..61 => (Kind::Held, vec![exec("one", pool, "exit 3").with(json!({"hold": {"seconds": HOLD_SECONDS}}))]),
        61..65 => (Kind::Breached, vec![timed("one", pool, 600)]),
        65..78 => (Kind::Worker, vec![worker("one", pool)]),
        78..81 => (Kind::SlowWorker, vec![worker("one", "windows")]),
        81..85 => (Kind::SilentWorker, vec![worker("one", pool).with(short)]),
        85..90 => (Kind::DisturbedWorker, vec![worker("one", pool)]),
        90..95 => (Kind::Deleted, vec![timed("one", pool, 600)]),
        _ => (Kind::Repeated, vec![exec("one", pool, "echo once")]),
    }
}
