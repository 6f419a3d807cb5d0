//! Each thing that sandpool depends on goes away for longer than a stale window.

use crate::support::*;

/// The length of an outage is the condition under test, so here a sleep is right.
async fn two_windows() {
    tokio::time::sleep(Duration::from_secs(8)).await;
}

async fn survives(outage: impl AsyncFnOnce(&World)) {
    let w = World::new([pool("p", 9100, 9100).with(json!({"staleLeaseSeconds": 4}))]).await;
    w.add(job("worker", [worker("work", "p")])).await;
    w.heartbeating("worker", async {
        w.running("worker", "work").await;
        w.add(job("queued", [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))).await;
        w.waiting("queued", "PoolExhausted").await;
        outage(&w).await;
        until("the clock to run again", async || {
            let recovered = "SELECT now() - heartbeat_at < '1 s' AND now() - seen_at < '1 s' FROM vm_pool_leases, sandpool.installation";
            sqlx::query_scalar::<_, bool>(recovered).fetch_one(&w.db).await.ok().filter(|recovered| *recovered)
        })
        .await;
        w.resyncs().await;
        w.release("worker").await;
    })
    .await;
    w.succeeded("queued").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn postgres_is_down() {
    survives(async |w| {
        w.stop_postgres().await;
        assert_contains(&w.create(pool("q", 9200, 9200)).await.unwrap_err(), &["try again", "PostgreSQL"]);
        w.patch_pool("p", json!({"spec": {"proxmox": {"namePrefix": "lab"}}})).await.unwrap();
        two_windows().await;
        w.start_postgres().await;
    })
    .await;
}

#[tokio::test]
async fn the_api_server_is_down() {
    survives(async |w| {
        w.stop_api_server().await;
        two_windows().await;
        w.start_api_server().await;
    })
    .await;
}

#[tokio::test]
async fn proxmox_is_down() {
    survives(async |w| {
        w.proxmox.configure(|settings| settings.unreachable = true);
        assert_contains(w.waiting("queued", "PoolNotReady").await["message"].text(), &["ProxmoxUnreachable"]);
        assert!(w.pool("p").await["status"].holds("Stalled").is_none());
        two_windows().await;
        w.proxmox.configure(|settings| settings.unreachable = false);
    })
    .await;
}

#[tokio::test]
async fn time_without_a_leader_does_not_count_against_a_lease() {
    let mut w = World::new([pool("p", 9100, 9100).with(json!({"staleLeaseSeconds": 4}))]).await;
    w.lease("silent", "p").await;
    w.controller.kill();
    two_windows().await;
    w.controller.restart();
    w.failed("silent", "LeaseExpired", "4 seconds").await;
    assert_eq!(w.value("SELECT ended_at - handed_over_at > '12 s' FROM sandpool.lease_history").await, true);
}
