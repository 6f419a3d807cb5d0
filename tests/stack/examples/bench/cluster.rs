//! Detonations an hour, on a Proxmox whose three API workers a node take as long over each call as the real ones did.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use reqwest::Method;
use serde_json::{Value, json};
use stack::Stack;
use stack::manifests::{Manifest, job, pool, private};
use stack::proxmox::{Call, Guest, Runs};
use tokio::time::sleep;

use crate::Args;
use crate::report::{Report, Target, percentile, rounded};
use crate::rig::{Rig, timed};
use crate::script::Script;

const TEMPLATE: u32 = 9003;
/// The detonations that each node has under way. That is enough to keep its API workers busy.
const JOBS_PER_NODE: u32 = 32;
const WORKERS: f64 = 3.0;
/// These times were not recorded, so they are assumed.
const TASK_TIME: Duration = Duration::from_secs(1);
const BOOT_TIME: Duration = Duration::from_secs(15);

struct Figures {
    per_hour: f64,
    /// The seconds from the creation of each job to its end.
    job_seconds: Vec<f64>,
    /// The share of the API workers' time that each kind of call took.
    shares: HashMap<Call, f64>,
    person_millis: Vec<f64>,
    quiet_person_millis: f64,
}

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    // Both clusters mostly wait, so they can share the machine.
    let sizes = [1, args.size(10, 2)];
    for (nodes, figures) in sizes.into_iter().zip(try_join_all(sizes.map(|nodes| run(args, nodes))).await?) {
        let Figures { per_hour, job_seconds, shares, person_millis, quiet_person_millis } = figures;
        let on = if nodes == 1 { "one node".into() } else { format!("{nodes} nodes") };
        let mut costliest = Vec::from_iter(&shares);
        costliest.sort_by(|one, other| other.1.total_cmp(one.1));
        let costs = costliest.iter().map(|(call, share)| format!("{call:?} {}%", rounded(**share * 100.0)));
        eprintln!("The API workers' time on {on}: {}", Vec::from_iter(costs).join(", "));
        report.add(&format!("Detonations an hour on {on}"), "", per_hour, None, Target::None);
        report.add(
            &format!("The median detonation's time on {on}"),
            "s",
            percentile(&job_seconds, 50),
            None,
            Target::None,
        );
        report.add(
            &format!("The API workers' time that is taken on {on}"),
            "%",
            shares.values().sum::<f64>() * 100.0,
            None,
            Target::None,
        );
        for (name, percent) in [("median", 50), ("p99", 99)] {
            let measure = format!("A person's request meanwhile on {on}, {name}, against quiet");
            report.add(&measure, "ms", percentile(&person_millis, percent), quiet_person_millis, Target::None);
        }
    }
    Ok(())
}

async fn start(args: &Args, nodes: u32) -> Rig {
    let names = Vec::from_iter((1..=nodes).map(|number| format!("pve{number}")));
    let nodes_with_memory = Vec::from_iter(names.iter().map(|name| (&**name, 1 << 20)));
    let rig = Rig::on(args, Stack::start_own_with(&args.binary, &nodes_with_memory).await).await;
    rig.stack.proxmox.configure(|s| {
        [s.clone_time, s.start_time, s.stop_time, s.destroy_time] = [args.size(TASK_TIME, Duration::ZERO); 4];
        (s.boot_time, s.recorded_pace) = (args.size(BOOT_TIME, Duration::ZERO), true);
    });
    let mut template = Guest::template(TEMPLATE, "pve1").parked();
    template.runs = Runs::HostPrograms;
    rig.stack.proxmox.add(template);
    // The simulator gives each guest a /dev/shm of its own.
    let spec = json!({
        "template": {"vmid": TEMPLATE},
        "nodes": Value::from_iter(names.iter().map(|name| json!({"name": name}))),
        "guest": {"shell": "Posix", "discStorage": "discs", "workDir": "/dev/shm/work"},
        "proxmox": {"maxConcurrentOperations": 4 * nodes},
    });
    for (name, first) in [("victims", 1000), ("tools", 2000)] {
        rig.add_pool(pool(name, first, first + 2 * JOBS_PER_NODE * nodes).with(spec.clone()).with(private(2, 4000)))
            .await;
    }
    rig
}

/// Returns a job of the shipped profile, whose gateway and examiner only make up their outputs.
fn detonation(name: &str, sha256: &str, seconds: u32) -> Result<Value> {
    let profiles = serde_yaml::Deserializer::from_str(include_str!("../../../../examples/profiles.yaml"));
    let profile: Value = serde::Deserialize::deserialize(profiles.last().expect("the profile comes last"))?;
    let making = |files: &str| {
        json!([
            "sh",
            "-c",
            format!("mkdir -p changed; for file in {files}; do head -c 20000 /dev/urandom >$file; done")
        ])
    };
    let gateway = json!({"start": ["true"], "stop": making("capture.pcap network.json")});
    let [detonate, examine] = [0, 1].map(|position| profile["spec"]["stages"][position].clone());
    let stages = [
        detonate.with(json!({"pool": "victims", "detonate": {"seconds": seconds}, "gateway": gateway})),
        examine.with(json!({"exec": {"command": making("report.json changed/file")}})),
    ];
    Ok(job(name, stages).with(json!({"sample": {"name": "sample", "sha256": sha256}})))
}

async fn run(args: &Args, nodes: u32) -> Result<Figures> {
    let rig = start(args, nodes).await;
    let sha256 = rig.stack.upload("default", b"#!/bin/sh\necho harmless\n").await.map_err(anyhow::Error::msg)?;
    let person = Script::new(&rig.stack.proxmox, TEMPLATE)?;
    let look = async || {
        sleep(Duration::from_millis(fastrand::u64(..500))).await;
        let (millis, answer) = timed(person.call(Method::GET, "/status/current", &[])).await;
        answer.map(|_| millis)
    };
    let quiet_person_millis = percentile(&[look().await?, look().await?, look().await?], 50);

    // The jobs begin one by one during the first half of the warm-up, so that they do not move in step.
    let [warm_up, window] = args.size([300, 300], [0, 30]).map(Duration::from_secs);
    let (lanes, job_seconds) = (args.size(JOBS_PER_NODE, 1) * nodes, Mutex::new(Vec::new()));
    let lane = async |lane: u32| -> Result<()> {
        sleep(warm_up / 2 * lane / lanes).await;
        for number in 0.. {
            let (name, began) = (format!("job-{lane}-{number}"), Instant::now());
            rig.add(detonation(&name, &sha256, args.size(60, 1))?).await;
            let status = rig.board.finished(&name).await;
            ensure!(status["phase"] == "Succeeded" && status["stages"][0]["missingFiles"].is_null(), "{status}");
            job_seconds.lock().expect("nothing panics with it locked").push(began.elapsed().as_secs_f64());
        }
        Ok(())
    };
    let watch = async {
        sleep(warm_up).await;
        job_seconds.lock().expect("nothing panics with it locked").clear();
        let (began, earlier, mut person_millis) = (Instant::now(), rig.stack.proxmox.worker_time(), Vec::new());
        while began.elapsed() < window {
            person_millis.push(look().await?);
        }
        let (seconds, job_seconds) =
            (began.elapsed().as_secs_f64(), job_seconds.lock().expect("nothing panics with it locked").clone());
        let share = |(call, time): (Call, Duration)| {
            let taken = time - earlier.get(&call).copied().unwrap_or_default();
            (call, taken.as_secs_f64() / (seconds * WORKERS * f64::from(nodes)))
        };
        let shares = rig.stack.proxmox.worker_time().into_iter().map(share).collect();
        ensure!(!job_seconds.is_empty(), "no job has finished");
        Ok(Figures {
            per_hour: job_seconds.len() as f64 / seconds * 3600.0,
            job_seconds,
            shares,
            person_millis,
            quiet_person_millis,
        })
    };
    tokio::select! {
        figures = watch => figures,
        Err(error) = try_join_all((0..lanes).map(lane)) => Err(error),
    }
}
