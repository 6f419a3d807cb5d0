//! The checker finds each kind of breach in a made-up history.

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
    let spec = json!({"stages": [stage], "sample": {"sha256": "own"}});
    Job { name: "j".into(), kind, spec, recorded: Some(status.clone()), status, ..Job::default() }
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
        (sound(), job(Kind::Chain, exec("one", "linux", "true"), None), "promise 1: the VM came from another pool's"),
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
        job.recorded = Some(job.status.clone());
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

#[test]
fn a_call_and_a_deleted_jobs_run_are_judged_by_what_was_seen() {
    let sound = || {
        let mut job = job(Kind::Caller, timed("one", "windows", 0), None);
        job.status["stages"][0]["startTime"] = json!("then");
        Job { call_printed_its_file: Some(true), starts: 1, ..job }
    };
    for (job, expected) in [
        (sound(), ""),
        (Job { call_printed_its_file: None, starts: 2, ..sound() }, "promise 7"),
        (Job { starts: 0, ..sound() }, "promise 10: a call"),
        (Job { call_printed_its_file: Some(false), ..sound() }, "promise 10: a call"),
        (Job { recorded: None, ..sound() }, "a deleted job has no run"),
        (Job { recorded: Some(json!({"stages": [{"phase": "Failed"}]})), ..sound() }, "a deleted job's run is not"),
        (job(Kind::AfterErasure, timed("one", "windows", 0), Some("Erased")), "an erased analysis took a VM"),
    ] {
        assert_verdict(breaches(&life(Action::Configured, 20), &[job], &[], &[]), expected);
    }
}

#[test]
fn a_quota_counts_the_stages_that_overlap() {
    for (second_stamped_at, peak) in [(14, 2), (15, 1)] {
        let record = [
            made_up(10, Action::Configured, 1, STAGE),
            made_up(second_stamped_at, Action::Configured, 2, "default/k/one"),
        ];
        let jobs =
            ["j", "k"].map(|name| Job { name: name.into(), ..job(Kind::Limited, timed("one", "limited", 5), None) });
        assert_eq!(peak_of_limited(&record, &jobs), peak);
    }
}
