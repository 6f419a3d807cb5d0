//! Placement over several nodes, and the budget for their API workers.

use crate::support::*;

fn three_nodes() -> Value {
    json!({"nodes": [{"name": "pve1"}, {"name": "pve2"}, {"name": "pve3"}]})
}

#[tokio::test]
async fn a_burst_on_three_unequal_nodes_overcommits_none() {
    let nodes = [("pve1", 4608), ("pve2", 8704), ("pve3", 16_896)];
    let pools = [pool("a", 9100, 9149).with(three_nodes()), pool("b", 9200, 9249).with(three_nodes())];
    let w = World::on(Stack::start_with(BINARY, &nodes).await, pools).await;
    for n in 0..100 {
        w.add(job(&format!("j{n}"), [timed("run", ["a", "b"][n % 2], 3)])).await;
    }
    w.waiting("j99", "NodesFull").await;
    w.all_succeed(100).await;
    for (node, memory) in nodes {
        assert!(
            (memory / 2..=memory).contains(&w.proxmox.peak_memory(node)),
            "{node}: {}",
            w.proxmox.peak_memory(node)
        );
    }
    w.ends_clean().await;
}

#[tokio::test]
async fn a_warm_vm_does_not_keep_a_job_from_the_only_room_there_is() {
    let w =
        World::on(Stack::start_with(BINARY, &[("pve1", 2560)]).await, [pool("p", 9100, 9107).with(json!({"warm": 4}))])
            .await;
    w.pool_status("p", |status| status["warm"] == 2).await;
    for n in 0..6 {
        w.add(job(&format!("j{n}"), [timed("run", "p", 0)])).await;
    }
    w.all_succeed(6).await;
    assert!(w.proxmox.peak_memory("pve1") <= 2560);
}

#[tokio::test]
async fn with_the_node_in_the_url_down_the_rest_carry_on_and_its_vms_go_when_it_returns() {
    let stack = Stack::start(BINARY).await;
    stack.proxmox.configure(|settings| (settings.shared_storage, settings.audit_nodes) = (false, false));
    stack.proxmox.add(Guest::template(9002, "pve2"));
    stack.proxmox.add(Guest::template(9003, "pve3"));
    let w = World::on(stack, []).await;
    w.change_secret(json!({"url": format!("{}, {}", w.proxmox.url(), w.proxmox.url_of("pve2"))})).await;
    let nodes = json!([{"name": "pve1"}, {"name": "pve2", "template": {"vmid": 9002}}, {"name": "pve3", "template": {"vmid": 9003}}]);
    w.add_pool(pool("p", 9100, 9107).with(json!({"nodes": nodes}))).await;
    let mut spread = Vec::new();
    for name in ["a", "b", "c"] {
        let vm = w.proxmox.guest(w.lease(name, "p").await).unwrap();
        spread.push((vm.node, vm.source.unwrap()));
    }
    assert_eq!(json!(spread), json!([["pve1", 9000], ["pve2", 9002], ["pve3", 9003]]));

    w.proxmox.set_node_up("pve1", false);
    for n in 0..6 {
        w.add(job(&format!("j{n}"), [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))).await;
    }
    for name in ["a", "b", "c"] {
        w.release(name).await;
    }
    w.all_succeed(9).await;
    w.blocked("p", 9100, "CleanupFailing").await;
    w.pool_status("p", |status| {
        status.holds("Ready").is_some() && status.holds("Degraded").is_some_and(|c| c["reason"] == "NodeDown")
    })
    .await;
    w.proxmox.set_node_up("pve1", true);
    w.ends_clean().await;
}

#[tokio::test]
async fn a_slot_does_not_wait_for_ever_on_the_clone_task_of_a_dead_node() {
    let w = World::new([pool("p", 9100, 9100).with(json!({"nodes": [{"name": "pve1"}]}))]).await;
    w.change_secret(json!({"url": w.proxmox.url_of("pve2")})).await;
    w.proxmox.configure(|settings| settings.clone_time = Duration::from_secs(600));
    w.add(job("j", [timed("run", "p", 0)])).await;
    w.until_true("SELECT vm_task IS NOT NULL FROM vm_pool_leases").await;
    w.proxmox.set_node_up("pve1", false);
    w.ends_clean().await;
    assert_eq!(w.value("SELECT vm_state FROM vm_pool_leases").await, "absent");
}

#[tokio::test]
async fn fifty_booting_guests_leave_a_node_an_api_worker() {
    let w = World::new([pool("p", 9100, 9149).with(json!({"proxmox": {"maxConcurrentOperations": 50}}))]).await;
    w.proxmox.configure(|s| (s.boot_time, s.agent_timeout) = (Duration::from_secs(4), Duration::from_millis(500)));
    for n in 0..50 {
        w.add(job(&format!("j{n}"), [exec("run", "p", "sleep 1")])).await;
    }
    w.all_succeed(50).await;
    assert!((1..=2).contains(&w.proxmox.peak_agent_calls("pve1")), "{}", w.proxmox.peak_agent_calls("pve1"));
}

#[tokio::test]
async fn a_guest_that_never_gets_ready_spends_the_backoff_limit() {
    let w =
        World::new([pool("p", 9100, 9101).with(json!({"readiness": {"until": "Address", "timeoutSeconds": 1}}))]).await;
    w.proxmox.configure(|settings| settings.address_time = Duration::from_secs(600));
    w.add(job("j", [timed("run", "p", 0)]).with(json!({"backoffLimit": 1}))).await;
    w.failed("j", "ProvisioningFailed", "no IP address").await;
    w.ends_clean().await;
    assert_eq!(w.count(Action::Created), 2);
}
