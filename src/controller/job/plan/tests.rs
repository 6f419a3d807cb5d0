//! The planners of all phases, through `plan`. A row is written flat, and `rows` gives it the store's shape.

use super::*;
use crate::api::job::HEARTBEAT;
use crate::model::reasons::Reason;
use crate::store::phases::Outcome;
use crate::store::pools::Pool;
use jiff::Timestamp;
use serde_json::{Value, json};
use stack::manifests::Manifest;

fn at(second: i64) -> Timestamp {
    Timestamp::constant(second, 0)
}

fn job(first_stage: Value, annotations: Value, status: Value) -> AnalysisJob {
    let stages = [json!({"name": "a", "pool": "p"}).with(first_stage), json!({"name": "b", "pool": "p", "worker": {}})];
    let spec = json!({"queueTimeoutSeconds": 100, "stages": stages});
    serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec, "status": status})).unwrap()
}

fn handed_over() -> Value {
    json!({"stages": [{"name": "a", "startTime": at(0)}]})
}

/// A row with no lease. Each phase takes only the fields that are its own.
fn row(phase: &str, seconds: i64) -> Value {
    let id = uuid::Uuid::nil();
    json!({
        "id": 1, "job_uid": id, "namespace": "", "job": "", "name": "a", "pool": "p", "analysis_id": id, "priority": 0,
        "phase": phase, "queued_at": at(0), "now": at(seconds), "lease_end": {}, "hand_over": {"at": at(0)},
        "command": {"tries": 0, "sent": false}, "verdict": Ending::of(Outcome::Succeeded), "verdict_at": at(0),
        "outcome": "succeeded", "replayed": false, "kept": false, "ended_at": at(0),
    })
}

fn leased(phase: &str, seconds: i64) -> Value {
    row(phase, seconds).with(json!({"lease": {
        "lease_id": uuid::Uuid::nil(), "pool": Pool::default(), "vmid": 1, "node": "", "guest_type": "", "acquired_at": at(5),
    }}))
}

fn rows(rows: &[Value]) -> Vec<StageRow> {
    let nest = |(position, flat): (usize, &Value)| {
        let mut data = flat.clone().with(json!({"entry": flat, "outputs": flat, "screen": flat}));
        data["lease"] = match flat.get("lease") {
            Some(lease) if flat["phase"] == "preparing" => lease.clone(),
            Some(lease) => json!({"live": lease}),
            None => json!({"ended": flat["lease_end"]}),
        };
        let mut row = flat.clone();
        (row["position"], row["phase"]) = (json!(position), json!({flat["phase"].text(): data}));
        serde_json::from_value(row).unwrap()
    };
    rows.iter().enumerate().map(nest).collect()
}

fn outline(plan: Plan<Step>) -> String {
    match plan {
        Plan::End(ending) => ending.reason.map_or(format!("{:?}", ending.outcome), |reason| reason.name().into()),
        Plan::Take(Step::Waiting(_, step)) => format!("{step:?}"),
        Plan::Take(Step::Preparing(.., step)) => format!("{step:?}"),
        Plan::Take(Step::Running(.., step)) => format!("{step:?}"),
        Plan::Take(Step::Collecting(.., step)) => format!("{step:?}"),
        Plan::Take(Step::Ended(step)) => format!("{step:?}"),
        Plan::Take(Step::Hold(_, step)) => format!("Hold{step:?}"),
        Plan::Take(Step::ReleaseIdleVm(row)) => format!("Release({})", row.name),
        other => format!("{other:?}"),
    }
}

/// An outline must begin with what is expected, and a `…` in that stands for any text.
fn check(job: &AnalysisJob, cases: &[(&[Value], &str)]) {
    for (index, (given, expected)) in cases.iter().enumerate() {
        let (planned, (start, rest)) =
            (outline(plan(job, &rows(given))), expected.split_once('…').unwrap_or((expected, "")));
        assert!(planned.starts_with(start) && planned.contains(rest), "case {index}: {planned}");
    }
}

#[test]
fn a_job_moves_through_its_stages() {
    let ended = |outcome| row("ended", 0).with(json!({"outcome": outcome}));
    let run = |alike, ended| {
        row("waiting", 0).with(json!({"earlier_run": {"id": 7, "job": "old", "is_alike": alike, "has_ended": ended}}))
    };
    let (kept, same_type) = (json!({"kept": true}), row("waiting", 0).with(json!({"target": Pool::default()})));
    let stuck = |since| {
        let target = json!(Pool::default()).with(json!({"trouble": "VmLocked"}));
        leased("provisioning", 100).with(json!({"target": target, "stuck_since": at(since)}))
    };
    check(
        &job(json!({"timed": {"seconds": 10}}), json!({}), Value::Null),
        &[
            (&[], "Enqueue"),
            (&[row("waiting", 40)], "Wait(Some(60s))"),
            (&[row("waiting", 100)], "QueueTimeout"),
            (&[stuck(2)], "QueueTimeout"),
            // A boot that an outage interrupts is no time in the queue.
            (&[stuck(95)], "Wait(Some(90s))"),
            (&[leased("provisioning", 100)], "Wait(None)"),
            (&[leased("preparing", 100)], "HandOver"),
            (&[row("waiting", 0).with(json!({"priority": 5}))], "Requeue"),
            (&[row("waiting", 0).with(json!({"deferral": "AnalysisBusy"}))], "Requeue(None)"),
            (&[leased("running", 4)], "Wait(Some(6s))"),
            (&[leased("running", 10)], "Succeed"),
            (&[row("running", 0).with(json!({"lease_end": {"reason": "LeaseExpired"}}))], "LeaseExpired"),
            (&[ended("succeeded")], "Enqueue"),
            (&[ended("skip-rest")], "Close…, true)"),
            (&[ended("failed")], "Close…}, false)"),
            (&[ended("succeeded"), ended("succeeded")], "Close…}, true)"),
            (&[run(true, true)], "Replay(7)"),
            (&[run(false, false)], "InvalidSpec"),
            (&[row("ended", 0).with(kept.clone()), row("waiting", 0)], "VmLost"),
            (&[leased("ended", 0).with(kept), same_type], "InvalidSpec"),
        ],
    );
}

#[test]
fn outputs_are_accounted_for_with_their_cause_once_the_lease_or_the_time_has_gone() {
    let stage = json!({"worker": {}, "outputs": [{"name": "report", "path": "/r"}], "outputsTimeoutSeconds": 10});
    let reading = |asked| leased("collecting", 9000).with(json!({"asked_seconds": asked, "delay": "silence"}));
    let deleted = row("collecting", 0).with(json!({"lease_end": {"reason": "VmLost", "message": "it was deleted"}}));
    check(
        &job(stage, json!({}), handed_over()),
        &[
            (&[reading(4)], "Read(Declared…, 6s)"),
            (&[reading(10)], "Read(Lost…it was not read within outputsTimeoutSeconds: silence"),
            (&[deleted], "Read(Lost…the lease ended before it was read: it was deleted"),
        ],
    );
}

#[test]
fn a_stage_that_is_released_while_its_outputs_are_read_ends_its_job() {
    let stage = json!({"timed": {"seconds": 0}, "outputs": [{"name": "o", "path": "/o", "optional": true}]});
    let accounted_for = row("collecting", 1).with(json!({"missing_files": [{"name": "o", "message": ""}]}));
    let job = job(stage, json!({"finish.sandpool.dev/a": "released"}), Value::Null);
    check(&job, &[(&[leased("collecting", 1)], "ReleaseVms"), (&[accounted_for], "LeaseReleased")]);
}

#[test]
fn a_request_to_stop_reaches_the_job_whichever_stage_it_names() {
    for (annotations, shown, expected) in [
        (json!({"finish.sandpool.dev/a": "released"}), "b", "LeaseReleased"),
        (json!({"finish.sandpool.dev/a": "stopped"}), "b", "Stopped"),
        (json!({"finish.sandpool.dev/a": "failed"}), "b", "WorkerFailed"),
        (json!({"finish.sandpool.dev/a": "succeeded"}), "b", "HandOver"),
        (json!({}), "a", "Report"),
    ] {
        let job = job(json!({"worker": {}}), annotations, json!({"stage": shown}));
        check(&job, &[(&[row("ended", 0), leased("preparing", 0)], expected)]);
    }
    let early = job(json!({"worker": {}}), json!({"finish.sandpool.dev/b": "released"}), Value::Null);
    check(&early, &[(&[leased("running", 0)], "LeaseReleased")]);
}

#[test]
fn a_finish_annotation_counts_as_success_only_from_a_worker_that_has_its_vm() {
    let (worker, timed) = (json!({"worker": {}}), json!({"timed": {"seconds": 10}}));
    for (stage, value, before_hand_over, after) in [
        (&worker, " Succeeded\n", "WorkerFailed", "Succeeded"),
        (&worker, "SKIP-REST", "WorkerFailed", "SkipRest"),
        (&worker, "done", "WorkerFailed", "WorkerFailed"),
        (&timed, "released", "LeaseReleased", "LeaseReleased"),
        (&timed, "failed", "WorkerFailed", "WorkerFailed"),
        (&timed, "succeeded", "WorkerFailed", "WorkerFailed"),
    ] {
        let job = job(stage.clone(), json!({"finish.sandpool.dev/a": value}), Value::Null);
        check(&job, &[(&[row("waiting", 0)], before_hand_over), (&[leased("running", 0)], after)]);
    }
}

#[test]
fn a_command_is_sent_once_and_only_after_the_status_shows_the_hand_over() {
    let exec = json!({"exec": {"command": ["true"]}});
    check(&job(exec.clone(), json!({}), Value::Null), &[(&[leased("running", 0)], "Report")]);
    let sent =
        |pid: Option<i64>, seconds| leased("running", seconds).with(json!({"command": {"sent": true, "pid": pid}}));
    check(
        &job(exec, json!({}), handed_over()),
        &[
            (&[leased("running", 0)], "SendCommand"),
            (&[sent(None, 0)], "ResultLost"),
            (&[sent(Some(1), 3599)], "PollCommand(None)"),
            (&[sent(Some(1), 3600)], "PollCommand(Some…StageTimeout"),
            (&[leased("running", 3600)], "StageTimeout"),
            // The database has forgotten the hand-over.
            (&[row("waiting", 0)], "VmLost"),
            (&[leased("preparing", 0)], "VmLost"),
        ],
    );
}

#[test]
fn a_sample_is_launched_and_then_watched_for_its_whole_time() {
    let watched = |seconds, watch: Value| {
        leased("running", seconds).with(json!({"watch": json!({"started_at": at(10)}).with(watch)}))
    };
    let powered_off = json!({"observed": [{"type": "PoweredOff", "time": at(12)}]});
    let unanswered = |looked_at: Option<Timestamp>, silent_since: Option<Timestamp>| json!({"awaits_answer": true, "looked_at": looked_at, "silent_since": silent_since});
    let detonate = json!({"detonate": {"seconds": 60}});
    check(&job(detonate.clone(), json!({}), Value::Null), &[(&[leased("running", 0)], "Report")]);
    check(
        &job(detonate, json!({}), handed_over()),
        &[
            (&[leased("running", 0)], "Launch"),
            (&[watched(10, json!({}))], "Wait(Some(500ms))"),
            (&[watched(52, json!({"looked_at": at(50)}))], "Wait(Some(3s))"),
            (&[watched(69, json!({"looked_at": at(50)}))], "Look"),
            (&[watched(70, json!({}))], "Succeeded"),
            (&[watched(70, json!({"looked_at": at(70), "halted_for": {"secs": 2, "nanos": 0}}))], "Wait(Some(2s))"),
            (&[watched(12, powered_off)], "Succeeded"),
            (&[watched(70, unanswered(None, None))], "Look"),
            (&[watched(70, unanswered(Some(at(70)), None))], "Launch"),
            (&[watched(70, unanswered(Some(at(70)), Some(at(70))))], "Succeeded"),
            (&[leased("collecting", 70)], "Look"),
        ],
    );
}

#[test]
fn a_stopped_vm_is_read_even_after_a_failure_and_goes_once_that_is_done() {
    let with_reader = |annotations| {
        let mut job = job(json!({"worker": {}}), annotations, Value::Null);
        let reader = json!({"name": "c", "pool": "p", "worker": {}, "disks": [{"from": "a"}]});
        job.spec.stages.push(serde_json::from_value(reader).unwrap());
        job
    };
    let stopped = |outcome| json!({"outcome": outcome, "stopped": {"drives": [], "nodes": []}});
    let source = |outcome| leased("ended", 0).with(stopped(outcome));
    let (other, closed) = (|phase| row(phase, 0).with(json!({"name": "b"})), json!({"closed_at": at(0)}));
    let reader = |row: Value| row.with(json!({"name": "c"}));
    let replayed = |is_open| {
        row("ended", 0).with(stopped("succeeded")).with(json!({"replayed": true, "is_original_open": is_open}))
    };
    let held = |until| source("succeeded").with(json!({"held_until": at(until)}));
    check(
        &with_reader(json!({})),
        &[
            (&[leased("collecting", 0)], "Stop("),
            (&[leased("collecting", 0).with(json!({"verdict": {"outcome": "skip-rest"}}))], "SkipRest"),
            (&[source("succeeded")], "Enqueue(1)"),
            (&[source("failed")], "Enqueue(2)"),
            (&[source("succeeded"), other("ended").with(json!({"outcome": "failed"}))], "Enqueue(2)"),
            (&[row("ended", 0).with(json!({"outcome": "failed"}))], "Close"),
            (&[source("succeeded"), other("ended"), reader(row("waiting", 0))], "Wait"),
            (&[source("succeeded"), other("ended"), reader(row("ended", 0))], "Release(a)"),
            (&[source("succeeded"), other("ended"), reader(leased("ended", 0)).with(closed.clone())], "Wait"),
            (&[source("succeeded").with(closed)], "Release(a)"),
            (&[held(0), other("waiting")], "HoldDrop"),
            (&[row("ended", 0).with(stopped("succeeded")), other("ended"), reader(row("waiting", 0))], "VmLost"),
            (&[replayed(true), other("ended"), reader(row("waiting", 0))], "Wait"),
            (&[replayed(false), other("ended"), reader(row("waiting", 0))], "VmLost"),
        ],
    );
    let after_stop = [source("failed"), other("ended"), reader(row("waiting", 0))];
    check(&with_reader(json!({"finish.sandpool.dev/a": "stopped"})), &[(&after_stop, "Wait")]);
    check(
        &with_reader(json!({"finish.sandpool.dev/a": "released"})),
        &[
            (&after_stop, "LeaseReleased"),
            (&after_stop[..1], "Close"),
            (&[source("succeeded"), other("collecting")], "Release(a)"),
        ],
    );
}

#[test]
fn a_heartbeat_is_recorded_once() {
    let seen = leased("running", 0).with(json!({"heartbeat": "a\u{fffd}"}));
    let job = job(json!({"worker": {}}), json!({HEARTBEAT: "a\0"}), Value::Null);
    check(&job, &[(&[leased("running", 0)], "Heartbeat(\"a\u{fffd}\")"), (&[seen], "Wait(None)")]);
}

#[test]
fn a_workers_window_starts_once_the_status_shows_the_hand_over() {
    let row = |window: Option<i32>| {
        [leased("running", 0).with(json!({"hand_over": {"stale_seconds": 5}, "lease": {"stale_seconds": window}}))]
    };
    check(&job(json!({"worker": {}}), json!({}), Value::Null), &[(&row(None), "Report")]);
    let shown = job(json!({"worker": {}}), json!({}), handed_over());
    check(&shown, &[(&row(None), "StartWindow"), (&row(Some(5)), "Wait(None)")]);
}

#[test]
fn a_hold_follows_its_annotation_within_the_pools_limit() {
    for (annotation, limit, now, expected) in [
        (None, 100, 49, "Wait(Some(1s))"),
        (None, 10, 49, "Wait(Some(1s))"),
        (None, 100, 50, "HoldEnd"),
        (Some("80"), 100, 50, "HoldResize { seconds: 80, message: None"),
        (Some("800"), 100, 0, "HoldResize { seconds: 100, message: Some"),
        (Some("800"), 10, 0, "HoldResize { seconds: 50, message: Some"),
        (Some("0"), 100, 0, "HoldResize { seconds: 0, message: None"),
    ] {
        let pool = json!({"recipe": {"holds": {"maxSeconds": limit}}});
        let held =
            leased("ended", now).with(json!({"held_until": at(50), "closed_at": at(0), "lease": {"pool": pool}}));
        let annotations = Value::from_iter(annotation.map(|value| ("hold.sandpool.dev/a", value)));
        check(&job(json!({"worker": {}}), annotations, Value::Null), &[(&[held], expected)]);
    }
}

#[test]
fn planning_again_after_acting_only_waits_and_no_stage_is_handed_over_twice() {
    let kinds = [json!({"timed": {"seconds": 10}}), json!({"worker": {}}), json!({"exec": {"command": ["true"]}})];
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let annotations = [json!({}), json!({HEARTBEAT: "1"}), json!({"finish.sandpool.dev/a": "failed"})];
        let mut job = job(kinds[random.usize(..3)].clone(), annotations[random.usize(..3)].clone(), Value::Null);
        let mut rows: Vec<Value> = Vec::new();
        for seconds in (0..200).step_by(random.usize(5..60)) {
            if let Some(row) = rows.last_mut() {
                row["now"] = json!(at(seconds));
                if row["phase"] == "waiting" && random.bool() {
                    *row = leased("preparing", seconds);
                }
            }
            job.spec.priority = random.i32(0..2);
            let rests = (0..12).any(|_| !act(&mut job, &mut rows, seed));
            assert!(rests && !act(&mut job, &mut rows, seed), "seed {seed}: {rows:?}");
        }
    }
}

/// Does to the rows what the next step would. Returns false if that is nothing.
fn act(job: &mut AnalysisJob, given: &mut Vec<Value>, seed: u64) -> bool {
    let (observed, rows) = (job.clone(), rows(given));
    let first =
        |field: &str, value: Value| (given.last().unwrap()["once"][field].is_null()).then_some(value).expect(field);
    let change = match plan(&observed, &rows) {
        Plan::Wait(_) | Plan::Take(Step::Running(.., running::Step::PollCommand(None))) => return false,
        Plan::Take(Step::Ended(ended::Step::Enqueue(_))) => {
            given.push(row("waiting", 0));
            json!({})
        }
        Plan::Report => {
            let shown = Value::from_iter(
                rows.iter().map(|row| json!({"name": "", "startTime": row.hand_over().map(|vm| vm.at)})),
            );
            job.status =
                serde_json::from_value(json!({"stage": job.spec.stages[rows.len() - 1].name, "stages": shown}))
                    .unwrap();
            json!({})
        }
        Plan::Requeue(_) => json!({"priority": job.spec.priority}),
        Plan::Take(Step::Preparing(stage, ..)) => {
            let hand_over = json!({"at": stage.row.now, "stale_seconds": stage.spec.worker.as_ref().map(|_| 5)});
            first("hand_over", json!({"phase": "running", "hand_over": hand_over, "once": {"hand_over": true}}))
        }
        Plan::Take(Step::Running(.., running::Step::StartWindow)) => json!({"lease": {"stale_seconds": 5}}),
        Plan::Take(Step::Running(.., running::Step::Heartbeat(value))) => json!({"heartbeat": value}),
        Plan::Take(Step::Running(.., running::Step::SendCommand)) => {
            first("command", json!({"command": {"pid": 1}, "once": {"command": true}}))
        }
        Plan::Take(Step::Running(stage, _, running::Step::Look)) => json!({"watch": {"looked_at": stage.row.now}}),
        Plan::Take(Step::Running(.., running::Step::Succeed)) => json!({"phase": "ended"}),
        Plan::End(ending) => json!({"phase": "ended", "outcome": ending.outcome}),
        Plan::Take(Step::Ended(ended::Step::Close(..))) => json!({"closed_at": at(0)}),
        other => panic!("seed {seed}: {other:?}"),
    };
    let last = given.pop().unwrap();
    given.push(last.with(change));
    true
}
