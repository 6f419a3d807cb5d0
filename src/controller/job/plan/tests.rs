use super::*;
use crate::api::files::MissingFile;
use crate::store::pools::Pool;
use crate::store::stages::{Gathered, Lease, Twin};
use jiff::Timestamp;
use serde_json::{Value, json};

fn job(first_stage: Value, annotations: Value, status: Value) -> AnalysisJob {
    let mut stage = json!({"name": "a", "pool": "p"});
    stage.as_object_mut().unwrap().extend(first_stage.as_object().unwrap().clone());
    let spec = json!({"queueTimeoutSeconds": 100, "stages": [stage, {"name": "b", "pool": "p", "worker": {}}]});
    serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec, "status": status})).unwrap()
}

fn row(state: State, vm_state: Option<VmState>, seconds: i64) -> StageRow {
    StageRow {
        state,
        lease: vm_state.map(|vm_state| Lease { vm_state, ..Lease::default() }),
        handed_over_at: (state == State::Running).then_some(Timestamp::UNIX_EPOCH),
        now: Timestamp::constant(seconds, 0),
        ..StageRow::default()
    }
}

fn waiting(seconds: i64) -> StageRow {
    row(State::Waiting, None, seconds)
}

fn running(seconds: i64) -> StageRow {
    row(State::Running, Some(VmState::Ready), seconds)
}

fn ended(outcome: Outcome) -> StageRow {
    StageRow { outcome: Some(outcome), ..row(State::Ended, None, 0) }
}

fn check(job: &AnalysisJob, cases: &[(&[StageRow], &str)]) {
    for (index, (rows, expected)) in cases.iter().enumerate() {
        let planned = match plan(job, rows) {
            Step::End(ending) | Step::EndIfStillThere(ending) => {
                ending.reason.map_or(format!("{:?}", ending.outcome), |reason| reason.name().into())
            }
            Step::Collect { otherwise, .. } => {
                format!("Collect {}", otherwise.and_then(|ending| ending.reason).map_or("", Reason::name))
            }
            Step::Gather(outputs::Wanted::Lost(missing), _) => missing.message,
            Step::Gather(wanted, time) => format!("Gather {} for {time:?}", wanted.name()),
            Step::ReleaseVms(_) => "ReleaseVms".into(),
            Step::HandOver(_) => "HandOver".into(),
            Step::SendCommand(_) => "SendCommand".into(),
            other => format!("{other:?}"),
        };
        assert_eq!(planned.trim(), *expected, "case {index}");
    }
}

#[test]
fn a_job_moves_through_its_stages() {
    let twin = |alike, ended| StageRow { twin: Some(Twin { id: 7, job: "old".into(), alike, ended }), ..waiting(0) };
    let kept = |lease| StageRow { kept: true, lease, ..ended(Outcome::Succeeded) };
    let same_type = StageRow { target: Some(Pool::default()), ..waiting(0) };
    let troubled = Pool { trouble: Some(crate::model::reasons::PoolFault::VmLocked), ..Pool::default() };
    let expired = StageRow { lease: None, lease_end: Some(("LeaseExpired".into(), None)), ..running(0) };
    check(
        &job(json!({"timed": {"seconds": 10}}), json!({}), Value::Null),
        &[
            (&[], "Enqueue"),
            (&[waiting(40)], "Wait(Some(60s))"),
            (&[waiting(100)], "QueueTimeout"),
            (
                &[StageRow { target: Some(troubled), ..row(State::Granted, Some(VmState::Cloning), 100) }],
                "QueueTimeout",
            ),
            (&[row(State::Granted, Some(VmState::Cloning), 100)], "Wait(None)"),
            (&[row(State::Granted, Some(VmState::Ready), 100)], "HandOver"),
            (&[StageRow { priority: 5, ..waiting(0) }], "Requeue"),
            (&[StageRow { hold: Some(Wait::AnalysisBusy), ..waiting(0) }], "Requeue"),
            (&[running(4)], "Wait(Some(6s))"),
            (&[running(10)], "Succeeded"),
            (&[expired], "LeaseExpired"),
            (&[ended(Outcome::Succeeded)], "Enqueue"),
            (&[ended(Outcome::SkipRest)], "Close"),
            (&[ended(Outcome::Failed)], "Close"),
            (&[ended(Outcome::Succeeded), ended(Outcome::Succeeded)], "Close"),
            (&[twin(true, true)], "Replay(7)"),
            (&[twin(false, false)], "InvalidSpec"),
            (&[kept(None), waiting(0)], "VmLost"),
            (&[kept(Some(Lease::default())), same_type], "InvalidSpec"),
        ],
    );
}

#[test]
fn outputs_are_accounted_for_with_their_cause_once_the_lease_or_the_time_has_gone() {
    let stage = json!({"worker": {}, "outputs": [{"name": "report", "path": "/r"}], "outputsTimeoutSeconds": 10});
    let job = job(stage, json!({}), json!({"stages": [{"name": "a", "startTime": "2000-01-01T00:00:00Z"}]}));
    let reading = |asked, lease| {
        let (verdict, lease_end) =
            (Some(Ending::of(Outcome::Succeeded)), Some(("VmLost".into(), Some("it was deleted".into()))));
        [StageRow {
            verdict,
            asked_seconds: Some(asked),
            message: Some("silence".into()),
            lease,
            lease_end,
            ..running(9000)
        }]
    };
    check(
        &job,
        &[
            (&reading(4.0, Some(Lease::default())), "Gather report for 6s"),
            (&reading(10.0, Some(Lease::default())), "it was not read within outputsTimeoutSeconds: silence"),
            (&reading(0.0, None), "the lease ended before it was read: it was deleted"),
        ],
    );
}

#[test]
fn a_request_to_stop_reaches_the_job_whichever_stage_it_names() {
    let second = [ended(Outcome::Succeeded), row(State::Granted, Some(VmState::Ready), 0)];
    for (annotations, shown, expected) in [
        (json!({"finish.sandpool.dev/a": "released"}), "b", "LeaseReleased"),
        (json!({"finish.sandpool.dev/a": "stopped"}), "b", "Stopped"),
        (json!({"finish.sandpool.dev/a": "failed"}), "b", "WorkerFailed"),
        (json!({"finish.sandpool.dev/a": "succeeded"}), "b", "HandOver"),
        (json!({}), "a", "Report"),
    ] {
        check(&job(json!({"worker": {}}), annotations, json!({"stage": shown})), &[(&second, expected)]);
    }
    let early = job(json!({"worker": {}}), json!({"finish.sandpool.dev/b": "released"}), Value::Null);
    check(&early, &[(&[running(0)], "LeaseReleased")]);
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
        check(&job, &[(&[waiting(0)], before_hand_over), (&[running(0)], after)]);
    }
}

#[test]
fn a_command_is_sent_once_and_only_after_the_status_shows_the_hand_over() {
    let exec = json!({"exec": {"command": ["true"]}});
    check(&job(exec.clone(), json!({}), Value::Null), &[(&[running(0)], "Report")]);
    let sent = |command_pid, seconds| StageRow { command_sent: true, command_pid, ..running(seconds) };
    check(
        &job(exec, json!({}), json!({"stages": [{"name": "a", "startTime": "2000-01-01T00:00:00Z"}]})),
        &[
            (&[running(0)], "SendCommand"),
            (&[sent(None, 0)], "ResultLost"),
            (&[sent(Some(1), 3599)], "Collect"),
            (&[sent(Some(1), 3600)], "Collect StageTimeout"),
            (&[running(3600)], "StageTimeout"),
            // The database has forgotten the hand-over.
            (&[waiting(0)], "VmLost"),
            (&[row(State::Granted, Some(VmState::Ready), 0)], "VmLost"),
        ],
    );
}

#[test]
fn a_heartbeat_is_recorded_once() {
    let job = job(json!({"worker": {}}), json!({HEARTBEAT: "a\0"}), Value::Null);
    let seen = StageRow { heartbeat: Some("a\u{fffd}".into()), ..running(0) };
    check(&job, &[(&[running(0)], "Heartbeat(\"a\u{fffd}\")"), (&[seen], "Wait(None)")]);
}

#[test]
fn a_workers_window_starts_once_the_status_shows_the_hand_over() {
    let lease = |stale_seconds| Some(Lease { stale_seconds, ..Lease::default() });
    let row = |window| [StageRow { stale_seconds: Some(5), lease: lease(window), ..running(0) }];
    check(&job(json!({"worker": {}}), json!({}), Value::Null), &[(&row(None), "Report")]);
    let status = json!({"stages": [{"name": "a", "startTime": "2000-01-01T00:00:00Z"}]});
    check(
        &job(json!({"worker": {}}), json!({}), status),
        &[(&row(None), "StartWindow"), (&row(Some(5)), "Wait(None)")],
    );
}

#[test]
fn planning_again_after_acting_only_waits_and_no_stage_is_handed_over_twice() {
    let kinds = [json!({"timed": {"seconds": 10}}), json!({"worker": {}}), json!({"exec": {"command": ["true"]}})];
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let annotations = [json!({}), json!({HEARTBEAT: "1"}), json!({"finish.sandpool.dev/a": "failed"})];
        let mut job = job(kinds[random.usize(..3)].clone(), annotations[random.usize(..3)].clone(), Value::Null);
        let mut rows: Vec<StageRow> = Vec::new();
        for seconds in (0..200).step_by(random.usize(5..60)) {
            if let Some(row) = rows.last_mut() {
                row.now = Timestamp::constant(seconds, 0);
                if row.state == State::Waiting && random.bool() {
                    (row.state, row.lease) = (State::Granted, running(0).lease);
                }
            }
            job.spec.priority = random.i32(0..2);
            let rests = (0..12).any(|_| !act(&mut job, &mut rows, seed));
            assert!(rests && !act(&mut job, &mut rows, seed), "seed {seed}: {rows:?}");
        }
    }
}

/// Does to the rows what the next step would. False if that is nothing.
fn act(job: &mut AnalysisJob, rows: &mut Vec<StageRow>, seed: u64) -> bool {
    let observed = job.clone();
    match (plan(&observed, rows), rows.last_mut()) {
        (Step::Wait(_) | Step::Collect { otherwise: None, .. }, _) => return false,
        (Step::Enqueue, _) => rows.push(waiting(0)),
        (Step::Report, _) => {
            let shown = Value::from_iter(rows.iter().map(|row| json!({"name": "", "startTime": row.handed_over_at})));
            job.status =
                serde_json::from_value(json!({"stage": job.spec.stages[rows.len() - 1].name, "stages": shown}))
                    .unwrap();
        }
        (Step::Requeue, Some(row)) => row.priority = job.spec.priority,
        (Step::HandOver(stage), Some(row)) => {
            assert!(row.handed_over_at.replace(row.now).is_none(), "seed {seed}");
            (row.state, row.stale_seconds) = (State::Running, stage.worker.as_ref().map(|_| 5));
        }
        (Step::StartWindow, Some(row)) => row.lease.as_mut().unwrap().stale_seconds = row.stale_seconds,
        (Step::Heartbeat(value), Some(row)) => row.heartbeat = Some(value),
        (Step::SendCommand(_), Some(row)) => assert!(row.command_pid.replace(1).is_none(), "seed {seed}"),
        (Step::End(ending) | Step::EndIfStillThere(ending), Some(row)) => {
            (row.state, row.outcome, row.lease) = (State::Ended, Some(ending.outcome), None);
        }
        (Step::Close, Some(row)) => row.closed_at = Some(row.now),
        (other, _) => panic!("seed {seed}: {other:?}"),
    }
    true
}

#[test]
fn a_stage_that_is_released_while_its_outputs_are_read_ends_its_job() {
    let stage = json!({"timed": {"seconds": 0}, "outputs": [{"name": "o", "path": "/o", "optional": true}]});
    let gathering = StageRow { verdict: Some(Ending::of(Outcome::Succeeded)), ..running(1) };
    let lost = Gathered::Missing(MissingFile { name: "o".into(), message: String::new() });
    let accounted_for = StageRow { files: Some(vec![lost]), lease: None, ..gathering.clone() };
    let job = job(stage, json!({"finish.sandpool.dev/a": "released"}), Value::Null);
    check(&job, &[(&[gathering], "ReleaseVms"), (&[accounted_for], "LeaseReleased")]);
}
