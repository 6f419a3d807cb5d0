//! Judges the promises in `docs/promises.md`. It reads neither the database nor the controller's logs and metrics.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use stack::judge::{last_stamped, stamp};
use stack::manifests::Manifest;
use stack::proxmox::{Action, Actor, Entry};

use crate::clients::{Job, SeenLease};
use crate::plans::{ECHO, HOLD_SECONDS, Kind};

/// The entries of the VMs that were stamped for each `namespace/job/stage`.
type ByStamp<'a> = HashMap<&'a str, Vec<&'a Entry>>;

/// A period in which a fault could lose a reply: for every VM, or for those on one vmid.
pub struct FaultWindow {
    pub vmid: Option<u32>,
    pub from: Timestamp,
    pub until: Timestamp,
}

/// Returns a message for each broken promise. `record` must run until the pools have been deleted.
pub fn breaches(record: &[Entry], jobs: &[Job], leases: &[SeenLease], fault_windows: &[FaultWindow]) -> Vec<String> {
    let by_stamp = by_stamp(record);
    let mut breaches = stack::judge::breaches(record);
    breaches.extend(leaks(record));
    breaches.extend(escapes(record));
    breaches.extend(shared_leases(record, leases));
    // These jobs are taken away at any moment, so their last status says nothing.
    for job in jobs.iter().filter(|job| !matches!(job.kind, Kind::Deleted | Kind::Erased)) {
        let stages = job.spec["stages"].as_array().into_iter().flatten().zip(0..);
        let verdicts = stages.map(|(spec, index)| judge_stage(job, spec, &job.status["stages"][index], &by_stamp));
        let of_job = [
            judge_outcome(job, &by_stamp, fault_windows),
            judge_files(job, &by_stamp),
            judge_evidence(job, &by_stamp),
            judge_cancel(job, &by_stamp),
            judge_detonation(job, &by_stamp),
            judge_call(job),
            judge_run(job),
        ];
        let verdicts = verdicts.chain(of_job).flatten();
        breaches.extend(verdicts.map(|verdict| format!("{verdict}: {} ({:?}) {}", job.name, job.kind, job.status)));
    }
    breaches
}

fn by_stamp(record: &[Entry]) -> ByStamp<'_> {
    let mut by_stamp = ByStamp::new();
    for entry in record.iter().filter(|entry| entry.made_by == Actor::Api) {
        stamp(&entry.description).into_iter().for_each(|stamp| by_stamp.entry(stamp).or_default().push(entry));
    }
    by_stamp
}

fn shared_leases(record: &[Entry], leases: &[SeenLease]) -> Vec<String> {
    let (mut breaches, mut acts, mut earlier) = (Vec::new(), HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
    for entry in record.iter().filter(|entry| entry.actor == Actor::Api) {
        acts.entry(entry.vmid).or_default().push(entry);
    }
    for lease @ SeenLease { holder, vmid, from, until } in leases {
        let earlier: &mut Vec<&SeenLease> = earlier.entry(vmid).or_default();
        let rivals = earlier.iter().filter(|other| other.from < *until && *from < other.until);
        breaches.extend(rivals.map(|other| format!("promise 1: {holder} and {} both held {vmid}", other.holder)));
        earlier.push(lease);
        let meddling = acts.get(vmid).into_iter().flatten().filter(|entry| (*from..*until).contains(&entry.at));
        breaches
            .extend(meddling.map(|entry| format!("promise 5: {:?} on {vmid} while {holder} held it", entry.action)));
    }
    breaches
}

/// Returns the most VMs that the jobs under the small quota are sure to have had at once. A timed stage that succeeds
/// has its VM from the stamp on, for at least its time.
pub fn peak_of_limited(record: &[Entry], jobs: &[Job]) -> usize {
    let by_stamp = by_stamp(record);
    let period = |job: &Job| {
        let entries = entries(&by_stamp, job, "one");
        let instance = last_stamped(entries.iter().copied())?;
        let stamped = entries.iter().find(|entry| entry.instance == instance)?.at;
        Some((stamped, stamped + Duration::from_secs(job.spec["stages"][0]["timed"]["seconds"].as_u64()?)))
    };
    let limited = jobs.iter().filter(|job| job.kind == Kind::Limited && job.outcome() == "Succeeded");
    let periods = Vec::from_iter(limited.filter_map(period));
    let at_once = |time| periods.iter().filter(|(from, until)| (from..until).contains(&time)).count();
    periods.iter().map(|(from, _)| at_once(from)).max().unwrap_or_default()
}

pub fn leaks(record: &[Entry]) -> impl Iterator<Item = String> {
    let latest: HashMap<u64, &Entry> = record.iter().map(|entry| (entry.instance, entry)).collect();
    let left = latest.into_values().filter(|entry| entry.made_by == Actor::Api && entry.action != Action::Destroyed);
    left.map(|entry| format!("promise 4: VM {} is left: {entry:?}", entry.vmid))
}

/// How long a VM that breaches its isolation may go on running. This is longer than any run of outages.
const LONGEST_BREACH_SECONDS: i64 = 90;

fn is_in_breach(entry: &Entry) -> bool {
    entry.cards.iter().any(|card| card.contains("vmbr0"))
}

/// Reports the VMs that were started, handed out or left running in breach of their isolation. A stamp is written only
/// if the config is as it was judged, so not even a race excuses a stamp on such a VM.
fn escapes(record: &[Entry]) -> Vec<String> {
    let (mut escapes, mut first_seen) = (Vec::new(), HashMap::new());
    for entry in record.iter().filter(|entry| entry.made_by == Actor::Api && is_in_breach(entry)) {
        let first: &Entry = first_seen.entry(entry.instance).or_insert(entry);
        let is_handed_out = stamp(&first.description).is_none() && stamp(&entry.description).is_some();
        let is_late =
            entry.action == Action::Stopped && entry.at.duration_since(first.at).as_secs() > LONGEST_BREACH_SECONDS;
        let wrong =
            [(entry.action == Action::Started, "started"), (is_handed_out, "handed out"), (is_late, "left running")];
        escapes.extend(
            wrong
                .iter()
                .find(|(happened, _)| *happened)
                .map(|(_, what)| format!("promise 9: VM {} was {what} in breach", entry.vmid)),
        );
    }
    escapes
}

/// Returns whether a fault struck between the stamp of a stage's VM and its stop.
fn was_hit_by_fault(entries: &[&Entry], fault_windows: &[FaultWindow]) -> bool {
    let instance = last_stamped(entries.iter().copied());
    let mut own = entries.iter().filter(|entry| Some(entry.instance) == instance);
    let Some(first) = own.next() else { return false };
    let end = own.find(|entry| entry.action == Action::Stopped).map_or(Timestamp::MAX, |stop| stop.at);
    fault_windows.iter().any(|window| {
        window.vmid.is_none_or(|vmid| vmid == first.vmid) && window.from <= end && first.at <= window.until
    })
}

fn entries<'a>(by_stamp: &'a ByStamp, job: &Job, stage: &str) -> &'a [&'a Entry] {
    by_stamp.get(&*format!("default/{}/{stage}", job.name)).map_or(&[], Vec::as_slice)
}

fn judge_stage(job: &Job, spec: &Value, status: &Value, by_stamp: &ByStamp) -> Option<&'static str> {
    let entries = entries(by_stamp, job, spec["name"].text());
    if job.kind == Kind::Replay {
        return (!entries.is_empty() || status["replayed"] != true).then_some("promise 7: a repeated job took a VM");
    }
    if job.kind == Kind::AfterErasure {
        return (!entries.is_empty()).then_some("an erased analysis took a VM");
    }
    let vmid = status["vmid"].as_u64()?;
    let instance = last_stamped(entries.iter().copied());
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
    let is_unplugged = |entry: &Entry| entry.cards.iter().all(|card| card.contains("link_down=1"));
    let paused = own.iter().find(|entry| entry.action == Action::Paused && is_unplugged(entry));
    if job.kind == Kind::Held && job.outcome() == "CommandFailed" && status["holdMessage"].is_null() {
        let held_for = paused.map(|paused| stopped.at.duration_since(paused.at).as_secs_f64());

        return (!is_in_breach(stopped) && held_for < Some(HOLD_SECONDS as f64))
            .then_some("promise 5: a hold was not made, or was cut short");
    }
    let lasted = stopped.at.duration_since(first.at).as_secs_f64();
    (succeeded && lasted < spec["timed"]["seconds"].as_f64()?).then_some("promise 5: a timed stage was cut short")
}

fn judge_files(job: &Job, by_stamp: &ByStamp) -> Option<&'static str> {
    let sample = job.spec["sample"]["sha256"].text();
    let discs = |stage| entries(by_stamp, job, stage).iter().filter(|entry| entry.action == Action::DiscInserted);
    // A stage with `disks` gets one file, which sandpool has written for it.
    let has_files = matches!(job.kind, Kind::File | Kind::Detonated | Kind::Stopped);
    if discs("one").any(|entry| !has_files || entry.disc != [sample])
        || discs("two").any(|entry| job.kind != Kind::Detonated || entry.disc.len() != 1)
    {
        return Some("promise 8: a VM got a file that is not its stage's");
    }
    // A detonation succeeds even without its outputs, and `judge_evidence` decides whether that is excused.
    let is_due = job.kind == Kind::File && job.outcome() == "Succeeded";
    let is_lost = job.downloaded.as_ref().map_or(is_due, |hash| hash != sample);
    is_lost.then_some("promise 10: a file came back changed, or not at all")
}

/// Checks that each output is whole, or is missing because someone took its VM away, and that the status then says so.
fn judge_evidence(job: &Job, by_stamp: &ByStamp) -> Option<&'static str> {
    let (stage, shown) = (&job.spec["stages"][0], &job.status["stages"][0]);
    let outputs = stage["outputs"].as_array().filter(|_| shown["startTime"].is_string())?;
    let listed =
        |list: &str, name: &Value| shown[list].as_array().into_iter().flatten().find(|file| file["name"] == *name);
    let entries = entries(by_stamp, job, stage["name"].text());
    let instance = last_stamped(entries.iter().copied());
    let is_taken_away = |entry: &&&Entry| {
        let by_hand = entry.actor == Actor::Person && matches!(entry.action, Action::Stopped | Action::Destroyed);
        Some(entry.instance) == instance && (by_hand || is_in_breach(entry))
    };
    let names_the_loss =
        |message: &str| ["powered off", "was deleted", "isolation"].iter().any(|cause| message.contains(cause));
    let is_changed = |file: &Value| file["name"] == ECHO && file["sha256"] != job.spec["sample"]["sha256"];
    outputs.iter().find_map(|output| {
        match (listed("files", &output["name"]), listed("missingFiles", &output["name"])) {
            (Some(file), _) => (file["truncated"] != false || is_changed(file))
                .then_some("promise 11: an output that its guest had whole is not"),
            (None, None) => Some("promise 11: an output is neither stored nor listed as missing"),
            (None, Some(_)) if entries.iter().find(is_taken_away).is_none() => {
                Some("promise 11: an output was lost, and not by its guest")
            }
            (None, Some(missing)) => {
                (!names_the_loss(missing["message"].text())).then_some("promise 11: a loss is given the wrong cause")
            }
        }
    })
}

fn judge_call(job: &Job) -> Option<&'static str> {
    let is_true = job.call_printed_its_file? && job.starts == 1;
    (!is_true).then_some("promise 10: a call succeeded, but did not run or did not print the file that was written")
}

/// Checks that a deleted job's run tells of each stage that had a VM what the job's status told.
fn judge_run(job: &Job) -> Option<&'static str> {
    let Some(run) = &job.recorded else { return Some("a deleted job has no run") };
    let stages = job.status["stages"].as_array().into_iter().flatten().zip(0..);
    let mut had_a_vm = stages.filter(|(shown, _)| shown["startTime"].is_string() && job.kind != Kind::AfterErasure);
    let differs = |(shown, index): (&Value, usize)| {
        ["phase", "reason", "vmid", "exitCode", "files"].iter().any(|field| {
            let [shown, recorded] = [shown, &run["stages"][index]].map(|stage| &stage[field]);
            shown != recorded
        })
    };
    had_a_vm.any(differs).then_some("a deleted job's run is not as its status was")
}

/// Checks that a sample ran at most once, that the status tells whether it did, and that its VM's disk was read.
fn judge_detonation(job: &Job, by_stamp: &ByStamp) -> Option<&'static str> {
    let observed = job.status["stages"][0]["observed"].as_array().filter(|_| job.kind == Kind::Detonated);
    let is_confirmed =
        observed.into_iter().flatten().any(|seen| seen["type"] == "Started" && seen["message"].is_null());
    let victim = last_stamped(entries(by_stamp, job, "one").iter().copied());
    let readers = entries(by_stamp, job, "two");
    let has_its_disk = |entry: &&Entry| {
        Some(entry.instance) == last_stamped(readers.iter().copied())
            && matches!(entry.action, Action::DiskAttached { lender, .. } if Some(lender) == victim)
    };
    match (job.starts, job.outcome()) {
        (2.., _) => Some("promise 7: a sample was started twice"),
        (0, _) if is_confirmed => Some("promise 11: a sample that never ran is shown as started"),
        (1, "NotStarted") => Some("promise 11: a sample that ran is shown as not started"),
        (_, "Succeeded") if job.kind == Kind::Detonated && !readers.iter().any(has_its_disk) => {
            Some("promise 8: a stage succeeded without the disk that it was to read")
        }
        _ => None,
    }
}

/// Checks that once a cancel has been accepted, no stage starts that the job had not reached.
fn judge_cancel(job: &Job, by_stamp: &ByStamp) -> Option<&'static str> {
    let was_in_time = job.cancelled_in.as_ref().is_some_and(|then| then["stage"] == "one");
    let went_on = !entries(by_stamp, job, "two").is_empty() || job.outcome() == "Succeeded";
    (was_in_time && went_on).then_some("an accepted cancel was ignored")
}

/// Checks that a job fails only by its own plan, or because its VM or its command's answer was really lost.
fn judge_outcome(job: &Job, by_stamp: &ByStamp, fault_windows: &[FaultWindow]) -> Option<&'static str> {
    let met_fault =
        ["one", "two"].into_iter().any(|stage| was_hit_by_fault(entries(by_stamp, job, stage), fault_windows));
    let mut entries = ["one", "two"].into_iter().flat_map(|stage| entries(by_stamp, job, stage));
    let breached = entries.clone().any(|entry| is_in_breach(entry));
    let disturbed = entries.any(|entry| entry.actor == Actor::Person && entry.action != Action::Migrated);
    let has_command = job.spec["stages"][0]["exec"].is_object() || job.kind == Kind::Cancelled;
    match (job.outcome(), job.kind) {
        ("LeaseExpired", Kind::SilentWorker) | ("CommandFailed", Kind::FailingCommand | Kind::Held) => None,
        ("LeaseReleased", Kind::Cancelled) | ("Stopped", Kind::Stopped) | ("Erased", Kind::AfterErasure) => None,
        // `judge_evidence` decides whether a missing output is excused.
        ("OutputMissing", Kind::File | Kind::Detonated) => None,
        ("IsolationBroken", _) if breached => None,
        (
            "Succeeded",
            Kind::SilentWorker
            | Kind::FailingCommand
            | Kind::Held
            | Kind::Breached
            | Kind::Stopped
            | Kind::AfterErasure,
        ) => Some("a job that had to fail succeeded"),
        ("Succeeded", Kind::SkipsRest) if job.status["stages"][1]["phase"] != "Skipped" => {
            Some("a stage was not skipped")
        }
        ("Succeeded" | "Replayed", _) => None,
        ("VmLost", _) | ("LeaseReleased", Kind::Breached) | ("NotStarted", Kind::Detonated) if disturbed => None,
        ("ResultLost", _) if has_command && met_fault => None,
        ("ResultLost", _) => Some("promise 6: a result was lost though no fault explains it"),
        ("LeaseExpired" | "LeaseReleased" | "VmLost" | "IsolationBroken", _) => {
            Some("promise 5: a live lease was ended")
        }
        _ => Some("promise 6: the job should have waited, not failed"),
    }
}

#[cfg(test)]
mod tests;
