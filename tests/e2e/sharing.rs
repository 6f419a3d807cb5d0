//! Namespaces share a pool by weight, each up to its max.

use crate::support::*;
use futures::StreamExt;

async fn shared(slots: u32, spec: Value) -> World {
    let w = World::new([pool("p", 9100, 9099 + slots).with(spec)]).await;
    w.add_namespace("a").await;
    w.add_namespace("b").await;
    w
}

async fn queue(w: &World, namespace: &str, count: usize, stage: &Value) {
    let add = async |number| {
        _ = w.add(job(&format!("{namespace}/j{number}"), [stage.clone()]).with(json!({"priority": 9}))).await
    };
    futures::stream::iter(0..count).for_each_concurrent(8, add).await;
    w.until_true(&format!("SELECT count(*) = {count} FROM sandpool.stages WHERE namespace = '{namespace}'")).await;
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn behind_a_thousand_jobs_another_namespace_gets_the_next_vm() {
    let w = shared(1, json!({"sharing": {}})).await;
    queue(&w, "a", 1000, &worker("work", "p")).await;
    w.add(job("b/late", [worker("work", "p")])).await;
    w.waiting("b/late", "PoolExhausted").await;
    w.prints(
        &["why", "-n", "b", "late"],
        0,
        &["place 1 of 1", "namespace b has 0 VMs, at weight 1; no waiting namespace has fewer"],
    )
    .await;
    let first = w.value("SELECT job FROM sandpool.stages WHERE state = 'running'").await;
    w.release(&format!("a/{}", first.text())).await;
    w.running("b/late", "work").await;
    assert_eq!(w.value("SELECT count(*) FROM sandpool.lease_history").await, 1);
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn weights_of_three_and_one_give_leases_in_that_proportion() {
    let w = shared(8, json!({"paused": true, "sharing": {"namespaces": [{"name": "a", "weight": 3}]}})).await;
    queue(&w, "b", 70, &timed("run", "p", 1)).await;
    queue(&w, "a", 150, &timed("run", "p", 1)).await;
    w.change_pool("p", json!({"paused": false})).await;
    w.counts_up_to("SELECT count(*) FROM sandpool.lease_history", 168).await;
    let of_b = "SELECT count(*) FILTER (WHERE namespace = 'b') FROM (SELECT * FROM sandpool.lease_history ORDER BY granted_at LIMIT 160) first";
    let of_b = w.value(of_b).await.as_f64().unwrap();
    println!("{} leases to {of_b}", 160.0 - of_b);
    assert!((2.7..=3.3).contains(&((160.0 - of_b) / of_b)), "{of_b} of 160");
}

#[tokio::test]
async fn a_max_counts_kept_and_held_vms_and_holds_through_a_failover() {
    let mut w = shared(6, json!({"sharing": {"default": {"max": 3}}, "holds": {}})).await;
    w.add_pool(pool("other", 9200, 9200)).await;
    w.add(job("a/held", [timed("run", "p", 0).with(json!({"hold": {"when": "Always", "seconds": 600}}))])).await;
    let stages = [timed("first", "p", 0).with(json!({"keep": true})), worker("work", "other")];
    w.add(job("a/keeps", stages).with(json!({"queueTimeoutSeconds": 600}))).await;
    w.succeeded("a/held").await;
    w.running("a/keeps", "work").await;
    w.lease("a/third", "p").await;
    for name in ["a/fourth", "a/fifth"] {
        w.add(job(name, [worker("work", "p")])).await;
        w.waiting(name, "QuotaReached").await;
    }

    w.controller.restart();
    w.lease("b/beside", "p").await;
    w.resyncs().await;
    let uses = json!([{"name": "a", "leased": 3, "queued": 2}, {"name": "b", "leased": 1, "queued": 0}]);
    w.pool_status("p", |status| status["namespaces"] == uses).await;
    w.prints(&["why", "-n", "a", "fifth"], 0, &["(QuotaReached)", "2 of 2", "has 3 of at most 3 VMs", "at its max"])
        .await;
    w.prints(&["status", "p"], 0, &["a          3       2       3    1", "pve1  Active  4    4"]).await;
    assert_contains(&w.controller.metrics().await, &[r#"sandpool_pool_namespaces_at_max{pool="p"} 1"#]);

    w.delete_job("a/held").await;
    w.running("a/fourth", "work").await;
    w.resyncs().await;
    w.waiting("a/fifth", "QuotaReached").await;
    w.change_pool("p", json!({"sharing": null})).await;
    w.running("a/fifth", "work").await;
}
