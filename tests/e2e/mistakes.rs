//! Mistakes in manifests show before they cost a VM.

use crate::support::*;

#[tokio::test]
async fn a_job_that_could_not_finish_takes_no_vm() {
    let closed = json!({"namespaceSelector": {"matchLabels": {"lab": "yes"}}});
    let w = World::new([pool("windows", 9100, 9101), pool("closed", 9200, 9200).with(closed)]).await;
    w.add(job("typo", [timed("first", "windows", 0), timed("second", "widnows", 0)])).await;
    assert_contains(w.waiting("typo", "PoolNotFound").await["message"].text(), &["no pool \"widnows\""]);
    w.add(job("barred", [timed("first", "windows", 0), timed("second", "closed", 0)])).await;
    assert_contains(w.waiting("barred", "NamespaceNotAllowed").await["message"].text(), &["pool \"closed\""]);
    let told = ["job default/typo waits for pool \"widnows\", which does not exist; did they mean \"windows\"?"];
    w.prints(&["status"], 0, &told).await;
    w.prints(&["doctor", "-n", "sandpool"], 1, &told).await;
    until("the metric", async || w.controller.metrics().await.contains("sandpool_jobs_without_pool 1").then_some(()))
        .await;

    w.add(job("hasty", [timed("run", "windows", 300).with(json!({"timeoutSeconds": 3}))])).await;
    w.failed("hasty", "InvalidSpec", "lasts 300 seconds, but would time out after 3").await;
    let stages = [timed("first", "windows", 0).with(json!({"keep": true})), timed("second", "windows", 0)];
    w.add(job("greedy", stages).with(json!({"queueTimeoutSeconds": 9}))).await;
    w.failed("greedy", "InvalidSpec", "keeps a VM of the guest type").await;
    assert_eq!(w.count(Action::Created), 0);

    w.add_pool(pool("widnows", 9300, 9300)).await;
    w.succeeded("typo").await;
    let eager = pool("windows", 9100, 9107).with(json!({"warm": 50})).to_string();
    assert_contains(
        &w.run("kubectl", &["apply", "-f", "-"], &eager).await.stderr,
        &["Warning: spec.warm is 50, but 8 slots"],
    );
    w.prints(&["status"], 0, &["spec.warm is 50"]).await;
}

#[tokio::test]
async fn a_job_hears_of_a_pool_that_arrives_while_it_is_being_queued() {
    // A resync would cover the lost wake-up.
    let w = World::without_resyncs(Stack::start(BINARY).await).await;
    // This trigger holds up the commit that queues the job, after that has found no pool.
    w.execute(
        "CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS $$ BEGIN
             PERFORM pg_advisory_xact_lock(1);
             RETURN NULL;
         END $$;
         CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON sandpool.stages INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION linger()",
    )
    .await;
    let mut lock = w.db.begin().await.unwrap();
    sqlx::query("SELECT pg_advisory_xact_lock(1)").execute(&mut *lock).await.unwrap();
    w.add(job("j", [timed("run", "p", 0)])).await;
    w.until_true("SELECT EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted)").await;
    w.add(pool("p", 9100, 9101).with(json!({"paused": true}))).await;
    w.pool_status("p", |status| status["capacity"] == 2).await;
    lock.rollback().await.unwrap();
    w.waiting("j", "PoolPaused").await;
}

#[tokio::test]
async fn a_resync_corrects_why_a_job_waits() {
    let w = World::new([pool("p", 9100, 9101).with(json!({"paused": true}))]).await;
    w.add(job("j", [timed("run", "p", 0)])).await;
    w.waiting("j", "PoolPaused").await;
    // A change of status alone wakes nothing.
    let outdated = json!({"status": {"reason": "PoolNotFound"}}).to_string();
    let patch = ["patch", "analysisjob", "j", "--subresource=status", "--type=merge", "-p", &outdated];
    assert_eq!(w.run("kubectl", &patch, "").await.code, 0);
    w.waiting("j", "PoolPaused").await;
}

#[test]
fn check_names_each_mistake() {
    let stage = |more: Value| job("j", [worker("a", "windows").with(more)]);
    let other = |more: Value| pool("other", 9200, 9207).with(more);
    for (object, expected) in [
        (
            stage(json!({"pool": "widnows"})),
            "error: AnalysisJob j: stage \"a\" names pool \"widnows\", which is not among these; write \"windows\"",
        ),
        (stage(json!({"pool": "android"})), "warning: AnalysisJob j: stage \"a\" names pool \"android\""),
        (
            job("j", [timed("a", "windows", 300).with(json!({"timeoutSeconds": 3}))]),
            "error: AnalysisJob j: stage \"a\" lasts 300",
        ),
        (job("j", [exec("a", "windows", "file $(SAMPLE)")]), "uses $(SAMPLE), which stays as it is"),
        (job("j", [timed("a", "windows", 1).with(json!({"staleLeaseSeconds": 9}))]), "which only a worker needs"),
        (stage(json!({"staleLeaseSeconds": 9999})), "a longer staleLeaseSeconds than its pool"),
        (stage(json!({"hold": {"seconds": 9}})), "a hold, which its pool does not allow"),
        (other(json!({"warm": 50})), "warning: VmPool other: spec.warm is 50, but 8 slots allow only 8"),
        (other(json!({"autoscale": {"max": 9}})), "spec.autoscale.max is 9"),
        (other(json!({"autoscale": {"min": 3, "max": 2}})), "error: VmPool other: spec.autoscale: min must not"),
        (other(json!({"autoscale": {"max": 2}, "warm": 2})), "leaves spec.autoscale nothing to do"),
        (other(json!({"holds": {"max": 8}})), "spec.holds.max is 8, but 8 slots allow only 7"),
        (other(json!({"sharing": {"namespaces": [{"name": "a", "max": 9}]}})), "a max in spec.sharing is 9"),
        (other(json!({"nodes": [{"name": "a", "paused": true}]})), "every node is paused"),
        (
            other(json!({"vmidRange": {"min": 9106, "takeFrom": ["windows"]}})),
            "warning: VmPool other: does not get vmids 9106-9107",
        ),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{}{object}", pool("windows", 9100, 9107))).unwrap();
        let output = std::process::Command::new(BINARY).arg("check").arg(file.path()).output().unwrap();
        assert_contains(&String::from_utf8_lossy(&output.stdout), &[expected]);
        assert_eq!(output.status.success(), !expected.starts_with("error"), "{expected}");
    }
}
