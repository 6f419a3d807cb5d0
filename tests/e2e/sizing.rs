//! Pools grow, shrink, move, pause and go while jobs run.

use crate::support::*;

#[tokio::test]
async fn a_busy_pool_grows_shrinks_passes_vmids_on_and_is_deleted() {
    let w = World::new([pool("main", 9100, 9107), pool("next-door", 9140, 9141)]).await;
    for n in 0..32 {
        w.add(job(&format!("j{n}"), [worker("work", "main")])).await;
    }
    w.pool_status("main", |status| status["leased"] == 8 && status["queued"] == 24).await;
    w.change_pool("main", range(9100, 9131)).await;
    let mut by_vmid = std::collections::BTreeMap::new();
    for name in (0..32).map(|n| format!("j{n}")) {
        by_vmid.insert(vmid(&w.running(&name, "work").await), name);
    }

    let status = w.change_pool("main", range(9100, 9103)).await;
    assert_eq!([&status["capacity"], &status["draining"], &status["leased"]], [4, 28, 32]);
    w.change_pool("next-door", range(9128, 9141)).await;
    w.pool_status("next-door", |status| status["free"] == 10).await;
    for n in 0..14 {
        w.add(job(&format!("n{n}"), [worker("work", "next-door")])).await;
    }
    w.pool_status("next-door", |status| status["leased"] == 10 && status["queued"] == 4).await;
    for name in by_vmid.split_off(&9104).values() {
        w.release(name).await;
    }
    for n in 0..14 {
        w.running(&format!("n{n}"), "work").await;
    }
    w.pool_status("main", |status| status["draining"] == 0 && status["leased"] == 4).await;

    w.delete_pool("main").await;
    w.pool_status("main", |status| status["draining"] == 4).await;
    w.prints(&["status"], 0, &["4/4"]).await;
    w.add(job("late", [timed("run", "main", 0)])).await;
    w.waiting("late", "PoolNotFound").await;
    for name in by_vmid.into_values().chain((0..14).map(|n| format!("n{n}"))) {
        w.release(&name).await;
    }
    w.pool_gone("main").await;
    w.ends_clean().await;
    assert_eq!(
        w.rows("SELECT reason, count(*) FROM sandpool.lease_history GROUP BY 1").await,
        json!([["Succeeded", 46]])
    );
    assert_eq!(w.value("SELECT count(*) FROM vm_pool_leases").await, 14);
    assert!(!w.controller.metrics().await.contains("pool=\"main\""));
}

#[tokio::test]
async fn a_paused_or_moved_pool_lets_its_leases_finish() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    w.lease("holder", "p").await;
    w.change_pool("p", json!({"paused": true})).await;
    w.add(job("waits", [timed("run", "p", 0)])).await;
    w.waiting("waits", "PoolPaused").await;
    w.change_pool("p", range(9300, 9300).with(json!({"paused": false}))).await;
    assert_eq!(vmid(&w.succeeded("waits").await["stages"][0]), 9300);
    w.release("holder").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_namespace_is_let_in_by_its_labels_and_deleting_it_frees_its_slots() {
    let w =
        World::new([pool("p", 9100, 9101).with(json!({"namespaceSelector": {"matchLabels": {"lab": "yes"}}}))]).await;
    w.start_controller_manager().await;
    w.add_namespace("lab").await;
    for name in ["lab/a", "lab/b", "lab/c"] {
        w.add(job(name, [worker("work", "p")])).await;
        w.waiting(name, "NamespaceNotAllowed").await;
    }
    w.kubectl(&["label", "namespace", "lab", "lab=yes"]).await;
    w.pool_status("p", |status| status["leased"] == 2 && status["queued"] == 1).await;
    w.kubectl(&["delete", "namespace", "lab"]).await;
    w.ends_clean().await;
    w.pool_status("p", |status| status["free"] == 2 && status["queued"] == 0).await;
}

#[tokio::test]
async fn a_pool_whose_finalizer_is_torn_off_still_drains_and_its_namesake_waits() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    let old = w.proxmox.guest(w.lease("holder", "p").await).unwrap();
    w.delete_pool("p").await;
    w.patch_pool("p", json!({"metadata": {"finalizers": null}})).await.unwrap();
    w.add_pool(pool("p", 9100, 9100)).await;
    w.add(job("next", [timed("run", "p", 0)])).await;
    w.waiting("next", "PoolExhausted").await;
    assert_eq!(w.proxmox.guest(9100).unwrap().instance, old.instance);
    w.release("holder").await;
    w.succeeded("next").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn an_abandoned_pool_goes_and_records_what_it_left_and_the_sweep_finds_it() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let left = w.lease("holder", "p").await;
    w.proxmox.configure(|settings| settings.unreachable = true);
    w.delete_pool("p").await;
    w.pool_status("p", |status| status["draining"] == 1).await;
    w.patch_pool("p", json!({"metadata": {"annotations": {"sandpool.dev/abandon": "true"}}})).await.unwrap();
    w.pool_gone("p").await;
    w.failed("holder", "LeaseReleased", "abandoned").await;
    assert_eq!(w.rows("SELECT vmid FROM sandpool.lease_history WHERE reason = 'Abandoned'").await, json!([[left]]));
    assert_contains(&w.event("Abandoned").await, &[&left.to_string()]);

    w.proxmox.configure(|settings| settings.unreachable = false);
    w.add_pool(pool("elsewhere", 9200, 9200)).await;
    w.ends_clean().await;
    assert_contains(&w.event("LeakedVm").await, &["in no pool"]);
}
