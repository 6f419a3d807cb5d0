//! Harmless samples go through the example profile on real guests of the tools image, while the leader is killed again and again.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use stack::Controller;
use stack::manifests::{Manifest, job};
use stack::proxmox::{Action, Guest};
use tokio::time::{sleep, timeout};

use crate::clients::{create, persist};
use crate::{Args, Run, checker, pools};

const PROFILES: &str = include_str!("../../../../examples/profiles.yaml");
/// An emulated guest takes a core.
const AT_ONCE: usize = 2;
const JOB_LIMIT: Duration = Duration::from_secs(600);
const DROPPED: &str = "/etc/dropped";

/// What a sample does once it has dropped its file, and what must be observed of that.
const ENDINGS: [(&str, &str); 4] = [
    ("exit 3", "Exited"),
    ("sleep 600", "Started"),
    ("poweroff -f", "PoweredOff"),
    ("rm -r /var/tmp/sandpool", "Exited"),
];

struct Sample {
    name: String,
    ending: (&'static str, &'static str),
    has_gateway: bool,
}

/// Returns the breaches.
pub async fn run(run: &Run, args: &Args, replicas: &mut [Controller; 2]) -> Result<Vec<String>> {
    let (stack, mut random) = (&run.stack, Rng::with_seed(args.seed));
    stack.proxmox.add(Guest::tools_template(9003, "pve1").context("real guests cannot be built here")?.parked());
    stack.access_available().await;
    stack.apply(PROFILES).await.map_err(anyhow::Error::msg)?;
    let draw = |number| Sample {
        name: format!("sample-{number}"),
        ending: ENDINGS[random.usize(..ENDINGS.len())],
        has_gateway: random.u8(..4) == 0,
    };
    let samples = Vec::from_iter((0..args.jobs).map(draw));
    let analyse = async |sample: &Sample| {
        let verdict = timeout(JOB_LIMIT, analyse(run, sample)).await.context("it did not finish").flatten();
        eprintln!("{}: {verdict:?}", sample.name);
        verdict.err().map(|error| format!("{}: {error}: {}", sample.name, run.board.status(&sample.name)))
    };
    let verdicts = tokio::select! {
        verdicts = stream::iter(&samples).map(analyse).buffer_unordered(AT_ONCE).collect::<Vec<_>>() => verdicts,
        never = kill_leaders(run, replicas, random) => never,
    };
    pools::drain(run, &["triage", "tools"]).await;

    let record = stack.proxmox.record();
    let started = record.iter().filter(|entry| entry.action == Action::Started);
    let consoles = String::from_iter(started.map(|entry| stack.proxmox.serial_output(entry.instance)));
    let miscounted = samples.iter().filter_map(|Sample { name, .. }| {
        let starts = consoles.matches(&format!("[{name} runs]")).count();
        (starts != 1).then(|| format!("promise 7: {name} was started {starts} times"))
    });
    Ok(verdicts
        .into_iter()
        .flatten()
        .chain(miscounted)
        .chain(checker::leaks(&record))
        .chain(stack::judge::breaches(&record))
        .collect())
}

async fn kill_leaders(run: &Run, replicas: &mut [Controller; 2], mut random: Rng) -> ! {
    loop {
        sleep(Duration::from_millis(random.u64(2000..20_000))).await;
        replicas[usize::from(replicas[1].is_leader().await)].restart();
        run.count("controller killed");
    }
}

/// Returns the profile's stages, with a short watch.
fn stages(sample: &Sample) -> Result<[Value; 2]> {
    let profile = Value::deserialize(serde_yaml::Deserializer::from_str(PROFILES).last().context("no profile")?)?;
    let [detonate, examine] = [0, 1].map(|position| profile["spec"]["stages"][position].clone());
    let detonate = detonate.with(json!({"detonate": {"seconds": 10}}));
    Ok(match sample.has_gateway {
        true => [detonate, examine],
        false => [detonate.with(json!({"gateway": null})), examine.with(json!({"inputs": [{"sample": true}]}))],
    })
}

/// Runs a sample, and checks its report against what it does.
async fn analyse(run: &Run, sample @ Sample { name, ending: (ending, expected), has_gateway }: &Sample) -> Result<()> {
    let lookup = if *has_gateway { format!("nslookup {name}.example") } else { String::new() };
    let script =
        format!("#!/bin/sh\necho '[{name} runs]' >/dev/ttyS0\necho {name} >{DROPPED}\nsync\n{lookup}\n{ending}\n");
    let sha256 = persist(async || run.stack.upload("default", script.as_bytes()).await).await;
    create(&run.stack, &job(name, stages(sample)?).with(json!({"sample": {"name": name, "sha256": sha256}}))).await;
    let status = run.board.finished(name).await;
    ensure!(status["phase"] == "Succeeded", "promise 6: it failed");

    let find =
        |list: &Value, field: &str, wanted: &str| list.as_array()?.iter().find(|item| item[field] == wanted).cloned();
    let stored = find(&status["stages"][1]["files"], "name", "report").context("promise 11: it has no report")?;
    let report = persist(async || run.stack.download("default", stored["sha256"].text()).await).await;
    let report: Value = serde_json::from_slice(&report)?;
    let dropped = find(&report["files"], "path", DROPPED).unwrap_or_default();
    ensure!(dropped["sha256"] == stack::sha256(format!("{name}\n")), "promise 11: its report lacks its file");
    ensure!(
        find(&report["stages"][0]["observed"], "type", expected).is_some(),
        "promise 11: its report lacks {expected}"
    );
    let is_listed = find(&report["network"]["dns"], "name", &format!("{name}.example")).is_some();
    ensure!(is_listed == *has_gateway, "promise 11: its report is wrong about its lookup");
    Ok(())
}
