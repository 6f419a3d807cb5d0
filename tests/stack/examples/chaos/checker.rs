//! Judges the promises in `docs/promises.md`. It reads neither the database nor the controller's logs and metrics.

use std::collections::HashMap;

use jiff::Timestamp;
use serde_json::Value;
use stack::judge::{last_stamped, stamp};
use stack::manifests::Manifest;
use stack::proxmox::{Action, Actor, Entry};

use crate::clients::{HOLD_SECONDS, Job, Kind, SeenLease};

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
    let mut by_stamp = ByStamp::new();
    for entry in record.iter().filter(|entry| entry.made_by == Actor::Api) {
        stamp(&entry.description).into_iter().for_each(|stamp| by_stamp.entry(stamp).or_default().push(entry));
    }
    let mut breaches = stack::judge::breaches(record);
    breaches.extend(leaks(record));
    breaches.extend(escapes(record));
    for (index, lease @ SeenLease { holder, vmid, .. }) in leases.iter().enumerate() {
        let overlaps = |other: &&SeenLease| other.vmid == *vmid && other.from < lease.until && lease.from < other.until;
        let rivals = leases[..index].iter().filter(overlaps);
        breaches.extend(rivals.map(|other| format!("promise 1: {holder} and {} both held {vmid}", other.holder)));
        let meddling = record.iter().filter(|entry| {
            entry.vmid == *vmid && entry.actor == Actor::Api && (lease.from..lease.until).contains(&entry.at)
        });
        breaches
            .extend(meddling.map(|entry| format!("promise 5: {:?} on {vmid} while {holder} held it", entry.action)));
    }
    for job in jobs.iter().filter(|job| job.kind != Kind::Deleted) {
        let stages = job.spec["stages"].as_array().into_iter().flatten().zip(0..);
        let verdicts = stages.map(|(spec, index)| judge_stage(job, spec, &job.status["stages"][index], &by_stamp));
        let of_job = [
            judge_outcome(job, &by_stamp, fault_windows),
            judge_files(job, &by_stamp),
            judge_evidence(job, &by_stamp),
            judge_cancel(job, &by_stamp),
            judge_detonation(job, &by_stamp),
        ];
        let verdicts = verdicts.chain(of_job).flatten();
        breaches.extend(verdicts.map(|verdict| format!("{verdict}: {} ({:?}) {}", job.name, job.kind, job.status)));
    }
    breaches
}

fn leaks(record: &[Entry]) -> impl Iterator<Item = String> {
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
    if discs("one").any(|entry| !matches!(job.kind, Kind::File | Kind::Detonated) || entry.disc != [sample])
        || discs("two").any(|entry| job.kind != Kind::Detonated || entry.disc.len() != 1)
    {
        return Some("promise 8: a VM got a file that is not its stage's");
    }
    let is_lost = job.kind == Kind::File && job.outcome() == "Succeeded" && job.downloaded.as_deref() != Some(sample);
    is_lost.then_some("promise 10: a file came back changed, or not at all")
}

/// Checks that each output is whole, or is missing because someone took its VM away, and that the status then says so.
fn judge_evidence(job: &Job, by_stamp: &ByStamp) -> Option<&'static str> {
    let (stage, shown) = (&job.spec["stages"][0], &job.status["stages"][0]);
    let name = &stage["outputs"].get(0).filter(|_| shown["startTime"].is_string())?["name"];
    let listed = |list: &str| shown[list].as_array().into_iter().flatten().find(|file| file["name"] == *name);
    let entries = entries(by_stamp, job, stage["name"].text());
    let instance = last_stamped(entries.iter().copied());
    let is_taken_away = |entry: &&&Entry| {
        let by_hand = entry.actor == Actor::Person && matches!(entry.action, Action::Stopped | Action::Destroyed);
        Some(entry.instance) == instance && (by_hand || is_in_breach(entry))
    };
    let names_the_loss =
        |message: &str| ["powered off", "was deleted", "isolation"].iter().any(|cause| message.contains(cause));
    match (listed("files"), listed("missingFiles")) {
        (Some(file), _) => (file["truncated"] != false || file["sha256"] != job.spec["sample"]["sha256"])
            .then_some("promise 11: an output that its guest had whole is not"),
        (None, None) => Some("promise 11: an output is neither stored nor listed as missing"),
        (None, Some(_)) if entries.iter().find(is_taken_away).is_none() => {
            Some("promise 11: an output was lost, and not by its guest")
        }
        (None, Some(missing)) => {
            (!names_the_loss(missing["message"].text())).then_some("promise 11: a loss is given the wrong cause")
        }
    }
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
        ("LeaseReleased", Kind::Cancelled) => None,
        // `judge_evidence` decides whether a missing output is excused.
        ("OutputMissing", Kind::File) => None,
        ("IsolationBroken", _) if breached => None,
        ("Succeeded", Kind::SilentWorker | Kind::FailingCommand | Kind::Held | Kind::Breached) => {
            Some("a job that had to fail succeeded")
        }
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
mod tests {
    use super::*;
    use serde_json::json;
    use stack::judge::made_up;
    use stack::manifests::{exec, timed};

    const STAGE: &str = "default/j/one";

    fn life(ran: Action, stopped_at: i64) -> Vec<Entry> {
        let steps = [(10, Action::Configured), (11, ran), (stopped_at, Action::Stopped), (30, Action::Destroyed)];
        steps.map(|(second, action)| made_up(second, action, 1, STAGE)).into()
    }

    fn job(kind: Kind, stage: Value, reason: Option<&str>) -> Job {
        let phase = if reason.is_some() { "Failed" } else { "Succeeded" };
        let status = json!({"phase": phase, "reason": reason, "stages": [{"vmid": 9100, "phase": phase}]});
        Job {
            name: "j".into(),
            kind,
            spec: json!({"stages": [stage], "sample": {"sha256": "own"}}),
            status,
            downloaded: None,
            starts: 0,
            cancelled_in: None,
        }
    }

    fn lease(from: i64, until: i64) -> SeenLease {
        SeenLease {
            holder: from.to_string(),
            vmid: 9100,
            from: Timestamp::constant(from, 0),
            until: Timestamp::constant(until, 0),
        }
    }

    #[track_caller]
    fn assert_verdict(breaches: Vec<String>, expected: &str) {
        assert!(
            breaches.len() == usize::from(!expected.is_empty()) && breaches.concat().starts_with(expected),
            "{breaches:?}"
        );
    }

    #[test]
    fn a_detonation_is_judged_by_what_its_sample_did() {
        let attached = made_up(12, Action::DiskAttached { lender: 1, is_read_only: true }, 2, "default/j/two");
        let victim = made_up(10, Action::Configured, 1, STAGE);
        for (starts, reason, reader, expected) in [
            (1, None, vec![&attached], ""),
            (2, None, vec![&attached], "started twice"),
            (0, None, vec![&attached], "never ran"),
            (1, Some("NotStarted"), vec![&attached], "shown as not started"),
            (1, None, vec![], "without the disk"),
        ] {
            let mut job = Job { starts, ..job(Kind::Detonated, json!({}), reason) };
            job.status["stages"][0]["observed"] = json!([{"type": "Started"}]);
            let verdict =
                judge_detonation(&job, &[(STAGE, vec![&victim]), ("default/j/two", reader)].into()).unwrap_or_default();
            assert!(verdict.contains(expected) && verdict.is_empty() == expected.is_empty(), "{verdict}");
        }
    }

    #[test]
    fn a_job_is_judged_by_what_became_of_its_vm() {
        let (command, sound) = (|| exec("one", "windows", "true"), || life(Action::Exec, 20));
        for (record, job, expected) in [
            (sound(), job(Kind::Chain, command(), None), ""),
            (
                sound(),
                job(Kind::Chain, exec("one", "linux", "true"), None),
                "promise 1: the VM came from another pool's",
            ),
            (life(Action::Configured, 20), job(Kind::Chain, command(), None), "promise 2: a command that never ran"),
            (Vec::new(), job(Kind::Chain, command(), None), "promise 2: the status shows another VM"),
            (sound()[..3].to_vec(), job(Kind::Chain, command(), None), "promise 4: VM 9100 is left"),
            (
                life(Action::Configured, 12),
                job(Kind::Timed, timed("one", "windows", 5), None),
                "promise 5: a timed stage was cut",
            ),
            (sound(), job(Kind::Worker, command(), Some("LeaseExpired")), "promise 5: a live lease was ended"),
            (sound(), job(Kind::Chain, command(), Some("ProvisioningFailed")), "promise 6: the job should have waited"),
            (sound(), job(Kind::Replay, command(), None), "promise 7: a repeated job took a VM"),
        ] {
            assert_verdict(breaches(&record, &[job], &[], &[]), expected);
        }
    }

    #[test]
    fn a_file_is_judged_going_in_and_coming_out() {
        for (on_disc, downloaded, expected) in
            [("own", "own", ""), ("other", "own", "promise 8"), ("own", "changed", "promise 10")]
        {
            let mut record = life(Action::DiscInserted, 20);
            record[1].disc = vec![on_disc.into()];
            let job = Job { downloaded: Some(downloaded.into()), ..job(Kind::File, timed("one", "windows", 0), None) };
            assert_verdict(breaches(&record, &[job], &[], &[]), expected);
        }
    }

    #[test]
    fn only_the_loss_of_its_vm_excuses_a_missing_output() {
        let stored = |sha256, truncated| json!({"files": [{"name": "back", "sha256": sha256, "truncated": truncated}]});
        let missing = |message| json!({"missingFiles": [{"name": "back", "message": message}]});
        for (listed, stopped_by, expected) in [
            (stored("own", false), Actor::Api, ""),
            (stored("half", false), Actor::Api, "promise 11: an output that its guest had whole"),
            (stored("own", true), Actor::Api, "promise 11: an output that its guest had whole"),
            (json!({}), Actor::Person, "promise 11: an output is neither"),
            (missing("the VM was powered off"), Actor::Person, ""),
            (missing("the VM was powered off"), Actor::Api, "promise 11: an output was lost, and not by its guest"),
            (
                missing("it was not read within outputsTimeoutSeconds"),
                Actor::Person,
                "promise 11: a loss is given the wrong",
            ),
        ] {
            let mut record = life(Action::Configured, 20);
            record[2].actor = stopped_by;
            let stage = timed("one", "windows", 0).with(json!({"outputs": [{"name": "back"}]}));
            let mut job = job(Kind::File, stage, Some("OutputMissing"));
            job.status["stages"][0] = json!({"vmid": 9100, "startTime": "then"}).with(listed);
            assert_verdict(breaches(&record, &[job], &[], &[]), expected);
        }
    }

    #[test]
    fn a_stage_that_starts_after_an_accepted_cancel_is_a_breach() {
        for (cancelled_at, second_starts, expected) in
            [("one", false, ""), ("two", true, ""), ("one", true, "an accepted cancel")]
        {
            let mut record = life(Action::Configured, 20);
            let second = [Action::Configured, Action::Destroyed].map(|action| made_up(40, action, 2, "default/j/two"));
            record.extend(second.into_iter().filter(|_| second_starts));
            let job = job(Kind::Cancelled, timed("one", "windows", 1), Some("LeaseReleased"));
            let job = Job { cancelled_in: Some(json!({"stage": cancelled_at})), ..job };
            assert_verdict(breaches(&record, &[job], &[], &[]), expected);
        }
    }

    #[test]
    fn a_vm_in_breach_may_only_be_stopped_and_soon() {
        let in_breach = |second, action, stage| Entry {
            cards: vec!["virtio,bridge=vmbr0".into()],
            ..made_up(second, action, 1, stage)
        };
        for (next, expected) in [
            (in_breach(5, Action::Stopped, ""), ""),
            (in_breach(5, Action::Started, ""), "promise 9: VM 9100 was started"),
            (in_breach(5, Action::Configured, STAGE), "promise 9: VM 9100 was handed out"),
            (in_breach(500, Action::Stopped, ""), "promise 9: VM 9100 was left running"),
        ] {
            assert_verdict(escapes(&[in_breach(0, Action::Configured, ""), next]), expected);
        }
    }

    #[test]
    fn holders_are_judged_by_when_they_held() {
        assert_verdict(breaches(&[], &[], &[lease(0, 5), lease(5, 9)], &[]), "");
        assert_verdict(breaches(&[], &[], &[lease(0, 6), lease(5, 9)], &[]), "promise 1: 5 and 0 both held 9100");
        assert_verdict(breaches(&life(Action::Exec, 20), &[], &[lease(15, 25)], &[]), "promise 5: Stopped on 9100");
    }

    #[test]
    fn only_a_fault_at_its_time_and_place_excuses_a_lost_result() {
        for (vmid, second, excused) in
            [(None, 15, true), (Some(9100), 15, true), (Some(9101), 15, false), (None, 25, false)]
        {
            let at = Timestamp::constant(second, 0);
            let lost = job(Kind::Chain, exec("one", "windows", "true"), Some("ResultLost"));
            let verdict = breaches(&life(Action::Exec, 20), &[lost], &[], &[FaultWindow { vmid, from: at, until: at }]);
            assert_verdict(verdict, if excused { "" } else { "promise 6: a result was lost" });
        }
    }
}
