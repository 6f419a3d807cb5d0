//! Judges the promises. It reads neither the database nor the controller's logs and metrics.

use std::collections::HashMap;

use serde_json::Value;
use stack::judge::{last_marked, stamp};
use stack::manifests::Manifest;
use stack::proxmox::{Action, Actor, Entry};

use crate::clients::{Hold, Job, Kind};

/// The entries of the VMs that were marked for each `namespace/job/stage`.
type Marked<'a> = HashMap<&'a str, Vec<&'a Entry>>;

pub fn breaches(record: &[Entry], jobs: &[Job], holds: &[Hold]) -> Vec<String> {
    let mut marked = Marked::new();
    for entry in record.iter().filter(|entry| entry.made_by == Actor::Api) {
        stamp(&entry.description).into_iter().for_each(|stamp| marked.entry(stamp).or_default().push(entry));
    }
    let mut breaches = stack::judge::breaches(record);
    for (index, hold @ Hold { holder, vmid, .. }) in holds.iter().enumerate() {
        let overlaps = |other: &&Hold| other.vmid == *vmid && other.from < hold.until && hold.from < other.until;
        let rivals = holds[..index].iter().filter(overlaps);
        breaches.extend(rivals.map(|other| format!("promise 1: {holder} and {} both held {vmid}", other.holder)));
        let meddling = record.iter().filter(|entry| {
            entry.vmid == *vmid && entry.actor == Actor::Api && (hold.from..hold.until).contains(&entry.at)
        });
        breaches
            .extend(meddling.map(|entry| format!("promise 5: {:?} on {vmid} while {holder} held it", entry.action)));
    }
    for job in jobs.iter().filter(|job| job.kind != Kind::Deleted) {
        let stages = job.spec["stages"].as_array().into_iter().flatten().zip(0..);
        let verdicts = stages.map(|(spec, index)| judge_stage(job, spec, &job.status["stages"][index], &marked));
        let verdicts = verdicts.chain([judge_outcome(job, &marked)]).flatten();
        breaches.extend(verdicts.map(|verdict| format!("{verdict}: {} ({:?}) {}", job.name, job.kind, job.status)));
    }
    breaches
}

fn entries<'a>(marked: &'a Marked, job: &Job, stage: &str) -> &'a [&'a Entry] {
    marked.get(&*format!("default/{}/{stage}", job.name)).map_or(&[], Vec::as_slice)
}

fn judge_stage(job: &Job, spec: &Value, status: &Value, marked: &Marked) -> Option<&'static str> {
    let entries = entries(marked, job, spec["name"].text());
    if job.kind == Kind::Replay {
        return (!entries.is_empty() || status["replayed"] != true).then_some("promise 7: a repeated job took a VM");
    }
    let vmid = status["vmid"].as_u64()?;
    let instance = last_marked(entries.iter().copied());
    let own: Vec<_> = entries.iter().filter(|entry| Some(entry.instance) == instance).collect();
    let Some(first) = own.first().filter(|first| u64::from(first.vmid) == vmid) else {
        return Some("promise 2: the status shows another VM than the stage's own");
    };
    if (spec["pool"] == "windows") != (first.source == Some(9000)) {
        return Some("promise 1: the VM came from another pool's template");
    }
    let succeeded = status["phase"] == "Succeeded";
    if succeeded && spec["exec"].is_object() && !own.iter().any(|entry| entry.action == Action::Exec) {
        return Some("promise 2: a command that never ran succeeded");
    }
    let stopped = own.iter().find(|entry| entry.actor == Actor::Api && entry.action == Action::Stopped)?;
    let lasted = stopped.at.duration_since(first.at).as_secs_f64();
    (succeeded && lasted < spec["timed"]["seconds"].as_f64()?).then_some("promise 5: a timed stage was cut short")
}

/// A job fails only by its own plan, or because its VM or its command's answer was really lost.
fn judge_outcome(job: &Job, marked: &Marked) -> Option<&'static str> {
    let mut entries = ["one", "two"].into_iter().flat_map(|stage| entries(marked, job, stage));
    let disturbed = entries.any(|entry| entry.actor == Actor::Person && entry.action != Action::Migrated);
    let has_command = job.spec["stages"][0]["exec"].is_object();
    match (job.outcome(), job.kind) {
        ("LeaseExpired", Kind::SilentWorker) | ("CommandFailed", Kind::FailingCommand) => None,
        ("Succeeded", Kind::SilentWorker | Kind::FailingCommand) => Some("a job that had to fail succeeded"),
        ("Succeeded", Kind::SkipsRest) if job.status["stages"][1]["phase"] != "Skipped" => {
            Some("a stage was not skipped")
        }
        ("Succeeded" | "Replayed", _) => None,
        ("VmLost", _) if disturbed => None,
        ("ResultLost", _) if has_command => None,
        ("LeaseExpired" | "LeaseReleased" | "VmLost", _) => Some("promise 5: a live lease was ended"),
        _ => Some("promise 6: the job should have waited, not failed"),
    }
}
