//! Paused nodes, reserves, and a warm count that follows demand.

use crate::support::*;

fn node<'a>(status: &'a Value, name: &str) -> &'a Value {
    status["nodes"].as_array().into_iter().flatten().find(|node| node["name"] == name).unwrap_or(&Value::Null)
}

#[tokio::test]
async fn a_node_that_is_paused_or_in_maintenance_empties_and_fails_no_job() {
    let nodes = |paused| json!({"nodes": [{"name": "pve1", "paused": paused}, {"name": "pve2"}]});
    let w = World::new([pool("p", 9100, 9115).with(nodes(false)).with(json!({"warm": 4}))]).await;
    let mut leases = Vec::new();
    for name in ["a", "b", "c", "d"] {
        leases.push((name, w.proxmox.guest(w.lease(name, "p").await).unwrap()));
    }
    let before = w.pool_status("p", |status| status["warm"] == 4 && status["leased"] == 4).await;
    assert!(
        node(&before, "pve1")["leased"] != 0 && node(&before, "pve1")["vms"] != node(&before, "pve1")["leased"],
        "{before}"
    );
    let staying = Vec::from_iter(w.proxmox.clones().into_iter().filter(|vm| vm.node == "pve2"));

    w.change_pool("p", nodes(true)).await;
    let only_leases =
        |status: &Value| node(status, "pve1")["vms"] == node(status, "pve1")["leased"] && status["warm"] == 4;
    assert_eq!(node(&w.pool_status("p", only_leases).await, "pve1")["state"], "Paused");
    assert!(staying.iter().all(|vm| w.proxmox.guest(vm.vmid).is_some_and(|now| now.instance == vm.instance)));
    for (name, _) in leases {
        w.release(name).await;
    }
    w.pool_status("p", |status| node(status, "pve1")["vms"] == 0).await;
    assert_eq!(w.run_job("while-paused", "p").await["node"], "pve2");

    w.proxmox.configure(|settings| settings.maintenance = ["pve2".into()].into());
    let status = w.pool_status("p", |status| node(status, "pve2")["vms"] == 0).await;
    assert_eq!([&node(&status, "pve2")["state"], &status["conditions"][0]["reason"]], ["Maintenance", "NodesPaused"]);
    w.add(job("waits", [timed("run", "p", 0)])).await;
    w.waiting("waits", "PoolNotReady").await;
    w.change_pool("p", nodes(false)).await;
    assert_eq!(w.succeeded("waits").await["stages"][0]["node"], "pve1");
}

#[tokio::test]
async fn below_a_reserve_jobs_wait_and_go_on_by_themselves() {
    let stack = Stack::start_with(BINARY, &[("pve1", 4096)]).await;
    stack.proxmox.configure(|settings| settings.storage_used = 91);
    let reserve = json!({"reserve": {"memoryMiB": 2500, "storagePercent": 10}});
    let w = World::on(stack, [pool("p", 9100, 9107).with(reserve)]).await;
    for name in ["first", "second"] {
        w.add(job(name, [worker("work", "p")])).await;
        w.waiting(name, "StorageFull").await;
    }
    w.pool_status("p", |status| status["conditions"][0]["reason"] == "StorageFull").await;
    assert_contains(&w.controller.metrics().await, &[r#"sandpool_pool_storage_full{pool="p"} 1"#]);
    assert_eq!(w.count(Action::Created), 0);

    w.proxmox.configure(|settings| settings.storage_used = 90);
    w.running("first", "work").await;
    w.waiting("second", "NodesFull").await;
    w.release("first").await;
    w.running("second", "work").await;
    assert_eq!(w.proxmox.peak_memory("pve1"), 1024);

    w.proxmox.configure(|settings| settings.denied = vec!["Datastore.Audit".into()]);
    w.prints(&["doctor", "-n", "sandpool"], 1, &["spec.reserve.storagePercent needs Datastore.Audit on /storage/ceph"])
        .await;
    w.change_pool("p", json!({"reserve": {"memoryMiB": 4000}})).await;
    assert_contains(w.pool_holds("p", "Stalled").await["message"].text(), &["less spec.reserve"]);
}

#[tokio::test]
async fn the_warm_count_follows_a_burst_up_and_down_and_leaves_the_spec_alone() {
    let stack = Stack::start(BINARY).await;
    stack.proxmox.configure(|settings| settings.clone_time = Duration::from_millis(700));
    let w = World::on(stack, [pool("p", 9100, 9115).with(json!({"autoscale": {"min": 1, "max": 4}}))]).await;
    w.pool_status("p", |status| status["warm"] == 1 && status["warmTarget"] == 1).await;
    futures::future::join_all(["a", "b", "c"].map(|name| w.lease(name, "p"))).await;
    w.pool_status("p", |status| status["warmTarget"].as_u64() > Some(2)).await;
    w.pool_status("p", |status| status["warm"].as_u64() > Some(1)).await;
    w.pool_status("p", |status| status["warm"] == 1 && status["warmTarget"] == 1).await;
    assert_eq!(w.pool("p").await["metadata"]["generation"], 1);
    w.change_pool("p", json!({"warm": 2})).await;
    w.pool_status("p", |status| status["warm"] == 2 && status["warmTarget"] == 2).await;
}

#[tokio::test]
async fn size_recommends_a_warm_count_and_prints_a_patch_that_applies() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9103)).await;
    futures::future::join_all((0..20).map(|number| w.add(job(&format!("j{number}"), [timed("run", "p", 0)])))).await;
    w.all_succeed(20).await;
    w.prints(&["size", "p"], 0, &["to make. With warm: "]).await;
    let patch = w.prints(&["size", "p", "--patch"], 0, &["  warm: 1\n"]).await;
    w.kubectl(&["patch", "vmpool", "p", "--type=merge", "--patch-file", &w.file("patch.yaml", patch)]).await;
    w.pool_status("p", |status| status["warm"] == 1 && status["capacity"] == 1).await;
}
