//! Stale leases are reaped, and live ones never.

use crate::support::*;

#[tokio::test]
async fn a_silent_workers_lease_is_orphaned_its_vm_destroyed_and_its_slot_reused() {
    let w = World::new([pool("p", 9100, 9100).with(json!({"staleLeaseSeconds": 2}))]).await;
    w.add(job("silent", [worker("work", "p").with(json!({"staleLeaseSeconds": 999}))])).await;
    let status = w.failed("silent", "LeaseExpired", "no heartbeat came for 2 seconds").await;
    assert_eq!(status["stages"][0]["staleLeaseSeconds"], 2, "a stage cannot lengthen the window");
    assert_eq!(w.heartbeat("silent").await.unwrap()["status"]["reason"], "LeaseExpired");
    w.ends_clean().await;
    assert_eq!(w.value("SELECT count(*) FROM vm_pool_leases WHERE status = 'orphaned'").await, 1);
    assert_eq!(w.value("SELECT ended_at - handed_over_at >= '2 s' FROM sandpool.lease_history").await, true);
    assert_eq!(vmid(&w.run_job("next", "p").await), 9100);
    assert_contains(&w.controller.metrics().await, &[r#"sandpool_lease_ends_total{pool="p",reason="LeaseExpired"} 1"#]);
}

#[tokio::test]
async fn heartbeats_keep_a_lease_and_a_short_window_reaps_only_its_own() {
    let w =
        World::new([pool("short", 9200, 9207).with(json!({"staleLeaseSeconds": 3})), pool("long", 9100, 9100)]).await;
    w.lease("quiet", "long").await;
    w.add(job("timed", [timed("work", "short", 3600)])).await;
    w.add(job("by-sql", [worker("work", "short")])).await;
    w.add(job("by-annotation", [worker("work", "short")])).await;
    let analysis = w.job("by-sql").await["metadata"]["uid"].clone();
    let by_sql = format!(
        "UPDATE vm_pool_leases SET heartbeat_at = now() WHERE analysis_id = '{}' AND status = 'leased'",
        analysis.text()
    );
    let three_windows = async {
        for round in 0..3 {
            let name = format!("silent-{round}");
            w.add(job(&name, [worker("work", "short")])).await;
            until("a silent lease to be reaped", async || {
                w.execute(&by_sql).await;
                (w.job(&name).await["status"]["reason"] == "LeaseExpired").then_some(())
            })
            .await;
        }
    };
    w.heartbeating("by-annotation", three_windows).await;
    for name in ["by-sql", "by-annotation", "quiet"] {
        w.release(name).await;
    }
    w.running("timed", "work").await;
}

#[tokio::test]
async fn a_lease_keeps_its_own_window_when_the_pools_is_shortened() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    w.lease("earlier", "p").await;
    w.change_pool("p", json!({"staleLeaseSeconds": 2})).await;
    w.add(job("later", [worker("work", "p")])).await;
    w.failed("later", "LeaseExpired", "2 seconds").await;
    assert_eq!(w.release("earlier").await["stages"][0]["staleLeaseSeconds"], 1800);
}
