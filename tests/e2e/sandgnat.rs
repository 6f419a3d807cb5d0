//! SandGNAT's queries, workers and database, with sandpool in its place or beside it.

use crate::support::*;
use stack::sandgnat::{SCHEMA, Worker};
use std::cell::{Cell, RefCell};
use std::collections::HashSet;

/// SandGNAT's two tables, cut down to what sandpool meets.
fn legacy(
    stack: &Stack,
    vmids: std::ops::RangeInclusive<i32>,
    guest_type: &'static str,
    window_seconds: i32,
) -> Worker {
    Worker { db: stack.db.clone(), vmids, guest_type, window_seconds }
}

#[tokio::test]
async fn the_operators_queries_give_the_right_answers_and_a_hand_release_cleans_up() {
    let w = World::new([pool("windows", 9100, 9101), pool("linux", 9200, 9299)]).await;
    w.run_job("done", "linux").await;
    let mut holders = Vec::new();
    for (name, pool) in [("w1", "windows"), ("w2", "windows"), ("l1", "linux")] {
        holders.push(json!([w.lease(name, pool).await, w.job(name).await["metadata"]["uid"], pool]));
    }
    w.add(job("queued", [worker("work", "windows")])).await;
    w.waiting("queued", "PoolExhausted").await;

    let saturation = "SELECT guest_type, count(*) FILTER (WHERE status='leased') AS active, count(*) AS total FROM vm_pool_leases GROUP BY guest_type ORDER BY 1";
    assert_eq!(w.rows(saturation).await, json!([["linux", 1, 100], ["windows", 2, 2]]));
    let backlog =
        "SELECT status, count(*) FROM analysis_jobs WHERE status IN ('queued', 'running') GROUP BY status ORDER BY 1";
    assert_eq!(w.rows(backlog).await, json!([["queued", 1], ["running", 3]]));
    let holding = "SELECT vmid, analysis_id, guest_type FROM vm_pool_leases WHERE status = 'leased' AND heartbeat_at >= acquired_at ORDER BY acquired_at";
    assert_eq!(w.rows(holding).await, json!(holders));
    assert_eq!(w.value("SELECT count(*) FROM vm_pool_leases WHERE status = 'orphaned'").await, 0);

    let wedged = [9100, 9101].map(|vmid| w.proxmox.guest(vmid).unwrap());
    let release = "UPDATE vm_pool_leases SET status = 'released', released_at = now() WHERE status = 'leased' AND guest_type = 'windows'";
    assert_eq!(w.execute(release).await, 2);
    for (name, vm) in ["w1", "w2"].iter().zip(&wedged) {
        w.failed(name, "LeaseReleased", "through SQL").await;
        w.destroyed(vm).await;
    }
    w.running("queued", "work").await;
    w.release("queued").await;
    w.release("l1").await;
    assert_eq!(
        w.rows("SELECT status, count(*) FROM analysis_jobs GROUP BY 1 ORDER BY 1").await,
        json!([["completed", 3], ["failed", 2]])
    );
    w.ends_clean().await;
}

#[tokio::test]
async fn migration_keeps_every_row_and_live_lease_and_workers_go_on_with_the_controller_down() {
    let stack = Stack::start(BINARY).await;
    sqlx::raw_sql(SCHEMA).execute(&stack.db).await.unwrap();
    let (inside, outside) = (legacy(&stack, 9100..=9101, "windows", 1800), legacy(&stack, 9500..=9500, "linux", 1800));
    let (live, elsewhere) = (inside.submit().await.unwrap(), outside.submit().await.unwrap());
    assert_eq!(
        (inside.acquire(live).await.unwrap(), outside.acquire(elsewhere).await.unwrap()),
        (Some(9100), Some(9500))
    );
    stack.proxmox.add(Guest::vm(9100, "pve1").with("name", "sandgnat-9100"));

    let mut w = World::on(stack, [pool("windows", 9100, 9101)]).await;
    w.execute("UPDATE vm_pool_leases SET heartbeat_at = now() - interval '1 day' WHERE vmid = 9500").await;
    w.add(job("adopted", [timed("run", "windows", 0)]).with(json!({"analysisId": elsewhere}))).await;
    assert_eq!(vmid(&w.succeeded("adopted").await["stages"][0]), 9101);
    w.resyncs().await;
    assert_eq!(
        w.rows("SELECT status, count(*) FROM analysis_jobs GROUP BY 1").await,
        json!([["queued", 2]]),
        "their rows are theirs"
    );
    assert!(inside.heartbeat(9100, live).await.unwrap() && outside.heartbeat(9500, elsewhere).await.unwrap());
    w.pool_status("windows", |status| status["leased"] == 1 && status["blocked"] == 0 && status["free"] == 1).await;

    w.controller.kill();
    w.proxmox.remove(9100);
    assert!(inside.release(9100, live).await.unwrap());
    for _ in 0..5 {
        let analysis = inside.submit().await.unwrap();
        assert_eq!(inside.acquire(analysis).await.unwrap(), Some(9100));
        assert!(inside.release(9100, analysis).await.unwrap());
    }
    assert_eq!(w.value("SELECT count(*) FROM sandpool.lease_history WHERE vmid = 9100").await, 6);
    w.controller.restart();
    w.run_job("after", "windows").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_database_of_another_shape_or_a_newer_version_is_refused_unchanged() {
    let stack = Stack::start(BINARY).await;
    stack.install_crds().await;
    let dump = async || stack.run("pg_dump", &["--restrict-key=x", &stack.database_url], "").await.stdout;
    let refused = async |parts: &[&str]| {
        let before = dump().await;
        let controller = stack.controller(&[]);
        assert_eq!(controller.exited().await.code(), Some(1));
        assert_contains(&controller.log(), parts);
        assert!(before.contains("vm_pool_leases") && before == dump().await);
    };
    sqlx::raw_sql("CREATE TABLE vm_pool_leases (vmid text PRIMARY KEY, owner text NOT NULL)")
        .execute(&stack.db)
        .await
        .unwrap();
    refused(&["changed nothing", "vm_pool_leases.vmid is text, not integer", "vm_pool_leases.status is missing"]).await;

    sqlx::raw_sql("DROP TABLE vm_pool_leases").execute(&stack.db).await.unwrap();
    stack.controller(&[]).ready().await;
    let newer = "INSERT INTO sandpool.migrations (version, description, success, checksum, execution_time) VALUES (9999, 'later', true, '', 0)";
    sqlx::raw_sql(newer).execute(&stack.db).await.unwrap();
    refused(&["a newer sandpool has applied migration 9999"]).await;
}

#[tokio::test]
async fn sandgnats_faults_cannot_be_reproduced() {
    let w = World::new([pool("windows", 9100, 9103).with(json!({"warm": 1})), pool("linux", 9200, 9203)]).await;
    let (windows, linux) = (legacy(&w, 9100..=9103, "windows", 1800), legacy(&w, 9200..=9203, "linux", 600));
    let ours = w.lease("ours", "windows").await as i32;
    w.pool_status("windows", |status| status["warm"] == 1).await;
    w.warm_vms(1).await;
    let analysis = windows.submit().await.unwrap();
    let theirs = windows.acquire(analysis).await.unwrap().unwrap();
    assert!(theirs != ours && w.proxmox.guest(theirs as u32).is_none(), "neither a leased nor a warm slot");

    w.execute("UPDATE vm_pool_leases SET heartbeat_at = now() - interval '700 seconds' WHERE status = 'leased'").await;
    assert!(linux.acquire(analysis).await.unwrap().is_some(), "one analysis holds both guest types");
    assert_eq!(
        w.value("SELECT count(*) FROM vm_pool_leases WHERE status = 'leased'").await,
        3,
        "a shorter window reaps nothing"
    );
    assert_eq!(windows.acquire(analysis).await.unwrap(), None, "asking twice raises nothing");

    for forbidden in [
        "DELETE FROM vm_pool_leases",
        "UPDATE vm_pool_leases SET status = 'orphaned' WHERE status = 'leased'",
        "UPDATE vm_pool_leases SET vmid = vmid + 500",
    ] {
        assert_eq!(w.execute(forbidden).await, 0, "{forbidden}");
    }
    w.execute("UPDATE vm_pool_leases SET heartbeat_at = now() - interval '1 hour' WHERE stage_id IS NULL AND guest_type = 'windows'").await;
    until("their stale lease to be reaped", async || {
        windows.reap().await.unwrap();
        (w.value(&format!("SELECT status FROM vm_pool_leases WHERE vmid = {theirs}")).await == "orphaned").then_some(())
    })
    .await;
    w.release("ours").await;
}

#[tokio::test]
async fn eight_workers_with_a_shorter_window_race_the_controller_for_one_range() {
    let w = World::new([pool("windows", 9100, 9107).with(json!({"warm": 1}))]).await;
    let held_throughout = w.lease("long", "windows").await as i32;
    let worker = legacy(&w, 9100..=9107, "windows", 0);
    let (held, leases, done) = (RefCell::new(HashSet::from([held_throughout])), Cell::new(0), Cell::new(false));
    let race = async |_| {
        while !done.get() {
            let analysis = worker.submit().await.unwrap();
            if let Some(vmid) = worker.acquire(analysis).await.unwrap() {
                assert!(held.borrow_mut().insert(vmid), "{vmid} is shared");
                assert!(w.proxmox.try_add(Guest::vm(vmid as u32, "pve1")), "{vmid} still has a VM");
                assert!(worker.heartbeat(vmid, analysis).await.unwrap(), "{vmid} was orphaned");
                w.proxmox.remove(vmid as u32);
                held.borrow_mut().remove(&vmid);
                assert!(worker.release(vmid, analysis).await.unwrap(), "{vmid} was orphaned");
                leases.set(leases.get() + 1);
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..100))).await;
        }
    };
    let jobs = async {
        for batch in 0..15 {
            let names = [0, 1, 2, 3].map(|n| format!("j{batch}-{n}"));
            futures::future::join_all(names.iter().map(|name| w.run_job(name, "windows"))).await;
        }
        until("the workers to have had their share", async || (leases.get() >= 100).then_some(())).await;
        done.set(true);
    };
    tokio::join!(jobs, futures::future::join_all((0..8).map(race)));
    w.release("long").await;
    assert_eq!(w.value("SELECT count(*) FROM sandpool.lease_history WHERE reason = 'LeaseExpired'").await, 0);
    w.change_pool("windows", json!({"warm": 0})).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_role_with_no_right_on_sandpools_schema_can_release_a_lease() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    w.lease("j", "p").await;
    w.execute("CREATE ROLE worker; GRANT SELECT, UPDATE ON vm_pool_leases TO worker").await;
    w.execute("BEGIN; SET LOCAL ROLE worker; UPDATE vm_pool_leases SET status = 'released'; COMMIT").await;
    w.failed("j", "LeaseReleased", "through SQL").await;
}
