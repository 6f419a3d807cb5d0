//! Ending a job by hand: `stop` keeps the evidence, `release` says what it loses, and neither lets a later stage start.

use crate::support::*;
use stack::proxmox::{Moment, Verdict};

#[tokio::test]
async fn a_stuck_sample_is_stopped_and_its_evidence_kept() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", json!({})).await;
    let stuck =
        sh("run", "echo so far; echo dropped >note; sleep 600").with(json!({"outputs": [output("note", "note")]}));
    w.add(job("j", [stuck, sh("later", "true")])).await;
    until("the sample to run", async || w.work_dir().join("note").exists().then_some(())).await;
    w.prints(&["why", "j"], 0, &["keep its evidence: sandpool -n default stop j"]).await;
    w.prints(&["release", "j", "--dry-run"], 0, &["would be lost (run/note, run/stdout, run/stderr)", "stop j"]).await;

    w.prints(&["--kubeconfig", &w.user("default", "worker").await, "stop", "j"], 0, &["stage run is stopping"]).await;
    let stages = w.failed("j", "Stopped", "stopped by hand").await["stages"].take();
    assert_eq!(
        [w.content(&stages[0], "note").await, w.content(&stages[0], "stdout").await],
        [&b"dropped\n"[..], b"so far\n"]
    );
    assert_contains(file(&stages[0], "stdout")["incomplete"].text(), &["end was not seen"]);
    assert_eq!(stages[1]["phase"], "Skipped");
    w.prints(&["stop", "j"], 1, &["has finished already"]).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_cancel_that_arrives_as_its_stage_ends_lets_no_later_one_start() {
    let w = World::new([pool("p", 9100, 9107).with(json!({"warm": 2, "readiness": {"until": "GuestAgent"}}))]).await;
    w.add(pool("closed", 9200, 9200).with(json!({"paused": true}))).await;
    for (name, value, reason) in [("released", "released", "LeaseReleased"), ("stopped", "stopped", "Stopped")] {
        w.add(job(name, [timed("static", "p", 0), exec("detonate", "closed", "echo boom")])).await;
        w.waiting(name, "PoolPaused").await;
        w.finish(name, "static", value).await;
        w.failed(name, reason, "by hand").await;
    }

    // The controller is frozen as it reads the first stage's result, so the cancel is accepted before it sees either.
    w.add(job("raced", [exec("static", "p", "sleep 0.5"), exec("detonate", "p", "echo boom")])).await;
    let asked = std::sync::Arc::new(tokio::sync::Notify::new());
    let tell = asked.clone();
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, _, moment| {
        if (call, moment) == (Call::ExecStatus, Moment::Before) {
            tell.notify_one();
        }
        Verdict::Proceed
    })));
    asked.notified().await;
    w.controller.freeze();
    w.finish("raced", "static", "released").await;
    w.controller.thaw();
    w.failed("raced", "LeaseReleased", "by hand").await;
    assert_eq!(w.count(Action::Exec), 1);
}

#[tokio::test]
async fn a_cancelled_stage_keeps_its_frames_for_as_long_as_its_job_exists() {
    let (mut w, store) = World::with_bare_pool(false).await;
    let filmed = json!({"screenshots": {"everySeconds": 1}, "outputs": [output("log", "/dev/zero")]});
    w.add(job("j", [worker("work", "p").with(filmed)])).await;
    w.until_true("SELECT count(*) > 0 FROM sandpool.evidence WHERE output IS NULL").await;

    // Its VM does not wait for the store.
    store.take_away();
    w.prints(&["release", "j", "--yes"], 0, &["released"]).await;
    w.ends_clean().await;
    store.bring_back();
    let stage = w.failed("j", "LeaseReleased", "by hand").await["stages"][0].take();
    assert_contains(file(&stage, "screenshots")["incomplete"].text(), &["lacks the last frame"]);
    assert_eq!(
        why_missing(&stage, "log"),
        "the lease ended before it was read: the lease was released by hand (admin)"
    );

    // First its history is past its time, and then the database forgets it altogether.
    let age =
        "UPDATE sandpool.stages SET closed_at = '2000-01-01'; UPDATE sandpool.analyses SET created_at = '2000-01-01'";
    for (round, change) in [age, "DELETE FROM sandpool.stages"].into_iter().enumerate() {
        w.upload("default", b"unused").await.unwrap();
        w.execute(&format!("{change}; UPDATE sandpool.files SET used_at = '2000-01-01'")).await;
        w.controller.restart();
        w.until_true("SELECT min(used_at) > '2001-01-01' FROM sandpool.files").await;
        w.access_available().await;
        let folder = w.dir.join(round.to_string()).display().to_string();
        w.prints(&["get", "j", "--output-dir", &folder], 0, &["screenshots.001.png"]).await;
    }
}

#[tokio::test]
async fn a_cancel_ends_a_kept_vm_while_a_stage_that_has_lost_its_own_waits_for_the_store() {
    let (w, store) = World::with_bare_pool(false).await;
    let kept = timed("serve", "servers", 0).with(json!({"keep": true}));
    let filmed = worker("work", "p").with(json!({"screenshots": {"everySeconds": 1}}));
    w.add(pool("servers", 9200, 9200).with(json!({"guestType": "server"}))).await;
    w.add(job("j", [kept, filmed]).with(json!({"queueTimeoutSeconds": 60}))).await;
    w.until_true("SELECT count(*) > 0 FROM sandpool.evidence WHERE output IS NULL").await;

    store.take_away();
    w.execute("UPDATE vm_pool_leases SET status = 'released' WHERE status = 'leased' AND vmid <> 9200").await;
    w.until_true("SELECT count(verdict) = 1 FROM sandpool.stages").await;
    w.finish("j", "work", "released").await;
    w.ends_clean().await;
    store.bring_back();
    w.failed("j", "LeaseReleased", "through SQL").await;
}

#[tokio::test]
async fn a_job_that_is_deleted_while_its_outputs_are_read_keeps_its_commands_result_on_record() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", json!({})).await;
    for (name, code, reason) in [("fails", 3, "CommandFailed"), ("succeeds", 0, "LeaseReleased")] {
        w.proxmox.hang(Call::FileRead, "pve1");
        let stage = sh("run", &format!("echo x >note; exit {code}")).with(json!({"outputs": [output("note", "note")]}));
        let analysis = json!({"analysisId": uuid::Uuid::new_v4()});
        w.add(job(name, [stage.clone()]).with(analysis.clone())).await;
        w.until_true("SELECT count(verdict) = 1 FROM sandpool.stages").await;
        w.delete_job(name).await;
        w.ends_clean().await;
        w.proxmox.end_hangs();

        let replay = format!("{name}-again");
        w.add(job(&replay, [stage]).with(analysis)).await;
        let shown = w.failed(&replay, reason, "").await["stages"][0].take();
        assert_eq!([&shown["replayed"], &shown["exitCode"]], [&json!(true), &json!(code)]);
    }
}

#[tokio::test]
async fn wait_and_why_tell_of_the_outputs_that_a_deletion_has_cost() {
    let (w, _store) = World::with_bare_pool(false).await;
    w.add(job("j", [worker("work", "p").with(json!({"outputs": [output("log", "/dev/zero")]}))])).await;
    w.running("j", "work").await;

    // The lock keeps the controller from ending the job.
    let mut lock = w.db.begin().await.unwrap();
    sqlx::query("SELECT FROM sandpool.stages FOR UPDATE").execute(&mut *lock).await.unwrap();
    w.delete_job("j").await;
    w.prints(&["wait", "j", "--timeout", "1"], 1, &["not every job has finished"]).await;
    lock.rollback().await.unwrap();

    w.ends_clean().await;
    w.prints(&["wait", "j"], 1, &["LeaseReleased", "1 output missing"]).await;
    w.prints(&["why", "j"], 0, &["Output: work/log is missing"]).await;
}

#[tokio::test]
async fn a_stop_does_not_wait_for_the_inputs_and_nothing_is_handed_over() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", discs()).await;
    w.proxmox.hang(Call::Exec, "pve1");
    w.add(job("j", [sh("run", "true").with(json!({"inputs": [{"name": "a", "text": "b"}]}))])).await;
    until("the copy to begin", async || (w.proxmox.calls(Call::Exec) > 0).then_some(())).await;
    w.prints(&["stop", "j"], 0, &[]).await;
    assert_eq!(w.failed("j", "Stopped", "before this stage began").await["stages"][0]["startTime"], Value::Null);
    w.proxmox.end_hangs();
    w.ends_clean().await;
}
