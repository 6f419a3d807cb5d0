//! A stage that has been handed a VM never runs again.

use crate::support::*;

fn analysis(name: &str, command: &str) -> Value {
    let identity = json!({"analysisId": "6F1C0000-0000-4000-8000-000000000001", "sample": {"sha256": "ab".repeat(32), "name": "a'; DROP TABLE\u{0}.exe"}});
    job(name, [exec("static", "p", "echo clean"), exec("detonate", "p", command)]).with(identity)
}

#[tokio::test]
async fn a_job_that_is_applied_again_shows_the_record_and_takes_no_vm() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    w.add(analysis("first", "exit 3")).await;
    let original = w.failed("first", "CommandFailed", "code 3").await;
    w.delete_job("first").await;
    w.add(analysis("first", "exit 3")).await;
    let replay = w.failed("first", "CommandFailed", "code 3").await;
    for stage in [0, 1] {
        assert_eq!(replay["stages"][stage]["replayed"], true);
        for field in ["vmid", "phase", "exitCode", "output", "startTime"] {
            assert_eq!(replay["stages"][stage][field], original["stages"][stage][field]);
        }
    }
    w.add(analysis("altered", "exit 0")).await;
    w.failed("altered", "InvalidSpec", "raise attempt").await;
    w.add_namespace("other").await;
    w.add(analysis("other/thief", "exit 3")).await;
    assert!(
        w.failed("other/thief", "InvalidSpec", "belongs to another namespace").await["stages"][0]["output"].is_null()
    );
    assert_eq!(w.count(Action::Created), 2);

    w.add(analysis("on-purpose", "exit 0").with(json!({"attempt": 2}))).await;
    w.succeeded("on-purpose").await;
    assert_eq!((w.count(Action::Exec), w.value("SELECT status FROM analysis_jobs").await), (4, json!("completed")));
    w.ends_clean().await;
}

#[tokio::test]
async fn replays_make_a_warm_pool_clone_nothing() {
    let w = World::new([pool("p", 9100, 9119).with(json!({"warm": 2}))]).await;
    w.add(analysis("first", "exit 0")).await;
    w.succeeded("first").await;
    w.pool_status("p", |status| status["warm"] == 2 && status["free"] == 20).await;
    w.warm_vms(2).await;
    let clones = w.count(Action::Created);
    futures::future::join_all((0..20).map(|number| w.add(analysis(&format!("again-{number}"), "exit 0")))).await;
    w.all_succeed(21).await;
    w.resyncs().await;
    assert_eq!(w.count(Action::Created), clones);
}

#[tokio::test]
async fn twins_that_are_applied_together_run_once() {
    let w = World::new([pool("p", 9100, 9107)]).await;
    futures::future::join_all(["a", "b", "c", "d"].map(|name| w.add(analysis(name, "echo boom")))).await;
    w.all_succeed(4).await;
    assert_eq!(w.count(Action::Exec), 2);
    w.ends_clean().await;
}

#[tokio::test]
async fn history_and_replay_last_as_long_as_the_retention() {
    let mut w = World::new([pool("p", 9100, 9101)]).await;
    w.add(analysis("old", "exit 0")).await;
    w.succeeded("old").await;
    w.run_job("recent", "p").await;
    w.run_job("old-but-there", "p").await;
    w.delete_job("old").await;
    w.ends_clean().await;
    let age = "CASE job WHEN 'recent' THEN interval '89 days' ELSE '91 days' END";
    w.execute(&format!(
        "UPDATE sandpool.lease_history SET ended_at = now() - {age}; UPDATE sandpool.stages SET closed_at = now() - {age};
         UPDATE sandpool.analyses SET created_at = now() - interval '1 year'"
    ))
    .await;
    w.controller.restart();
    w.until_true("SELECT array_agg(job) = '{recent}' FROM sandpool.lease_history").await;
    assert_eq!(w.rows("SELECT job FROM sandpool.stages ORDER BY job").await, json!([["old-but-there"], ["recent"]]));
    w.add(analysis("again", "exit 0")).await;
    assert!(w.succeeded("again").await["stages"][0]["replayed"].is_null());
    assert_eq!(w.count(Action::Exec), 4);
}
