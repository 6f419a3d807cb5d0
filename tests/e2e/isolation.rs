//! A pool never starts or hands out a VM that breaks its isolation, and stops one that comes to.

use crate::support::*;

#[tokio::test]
async fn a_template_in_breach_stalls_its_pool_until_it_is_mended() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let stalls = async |breach: &str| {
        let names_it = |stall: &Value| stall["reason"] == "NotIsolated" && stall["message"].text().contains(breach);
        w.pool_status("p", |status| status.holds("Stalled").is_some_and(names_it)).await;
    };
    w.proxmox.set_bridge(9000, "vmbr0");
    stalls("template 9000 breaks spec.isolation: net0 is on vmbr0").await;
    w.add(job("j", [timed("run", "p", 0)])).await;
    w.waiting("j", "PoolNotReady").await;
    w.prints(&["why", "j"], 0, &["net0 is on vmbr0"]).await;

    w.proxmox.set_config(9000, "hookscript", Some("local:snippets/x.sh"));
    w.proxmox.set_config(9000, "net0", Some("virtio=BC:24:11:00:00:01,bridge=vmbr9,firewall=1"));
    stalls("hookscript runs a script on the host").await;
    w.proxmox.configure(|settings| settings.audit_cluster = true);
    w.change_pool("p", json!({"isolation": {"allow": ["hookscript"], "firewall": true}})).await;
    stalls("the VM's firewall is off").await;
    w.proxmox.set_firewall(9000, true);
    stalls("the cluster's firewall is off").await;
    assert_eq!(w.count(Action::Created), 0);
    w.proxmox.configure(|settings| settings.cluster_firewall = true);
    w.succeeded("j").await;

    w.proxmox.set_pending(9000, "net1", "e1000");
    stalls("net1 has no bridge, which means NAT through the host (a pending change)").await;
}

#[tokio::test]
async fn a_warm_vm_in_breach_is_replaced_and_a_leased_one_is_stopped() {
    let w = World::new([pool("p", 9100, 9103).with(json!({"warm": 1}))]).await;
    w.pool_status("p", |status| status["warm"] == 1).await;
    let warm = w.proxmox.clones().remove(0);
    w.proxmox.set_bridge(warm.vmid, "vmbr0");
    w.destroyed(&warm).await;
    assert_contains(&w.event("IsolationBroken").await, &[&format!("VM {} breaks", warm.vmid), "net0 is on vmbr0"]);

    w.proxmox.set_bridge(w.lease("moved", "p").await, "vmbr0");
    w.failed("moved", "IsolationBroken", "net0 is on vmbr0 with no VLAN tag").await;
    w.proxmox.set_pending(w.lease("pending", "p").await, "net0", "virtio,bridge=vmbr9,tag=7");
    w.failed("pending", "IsolationBroken", "in VLAN 7, which spec.isolation.networks does not list (a pending").await;
    w.change_pool("p", json!({"warm": 0})).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn between_resyncs_a_breach_is_caught_before_the_start_and_at_hand_over() {
    let w = World::without_resyncs(Stack::start(BINARY).await).await;
    w.proxmox.set_config(9000, "net0", Some("virtio=BC:24:11:00:00:01,bridge=vmbr9,firewall=1"));
    w.proxmox.set_firewall(9000, true);
    w.proxmox.configure(|settings| settings.cluster_firewall = true);
    w.add_pool(pool("p", 9100, 9103).with(json!({"warm": 1, "isolation": {"firewall": true}}))).await;
    w.pool_status("p", |status| status["warm"] == 1).await;

    // This switch is not in the config, so the VM looks unchanged.
    let warm = w.proxmox.clones().remove(0);
    w.proxmox.set_firewall(warm.vmid, false);
    w.proxmox.set_bridge(9000, "vmbr0");
    w.add(job("j", [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))).await;
    w.failed("j", "ProvisioningFailed", "net0 is on vmbr0").await;
    assert_eq!(w.count(Action::Started), 1);
    assert!(w.proxmox.record().iter().all(|entry| stack::judge::stamp(&entry.description).is_none()));
}

#[tokio::test]
async fn doctor_asks_only_for_the_privileges_of_the_features_in_use() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    w.proxmox.configure(|settings| {
        (settings.denied, settings.audit_cluster) = (vec!["VM.Console".into(), "VM.Config.Network".into()], false)
    });
    let doctor = ["doctor", "-n", "sandpool"];
    w.prints(&doctor, 0, &["ok       pool p: the token may clone"]).await;
    w.run_job("j", "p").await;

    let networks = json!([{"bridge": "vmbr9"}, {"bridge": "vmbr0"}, {"bridge": "vmbr5"}]);
    w.change_pool("p", json!({"isolation": {"networks": networks}, "holds": {}})).await;
    let findings = [
        "spec.holds needs VM.Config.Network on /vms",
        "spec.holds needs VM.Console on /vms",
        "vmbr0 on pve1 has the uplink eno1",
        "the address 198.51.100.2/24",
        "vmbr5 on pve1 does not exist",
        "ok       pool p: bridge vmbr9",
    ];
    w.prints(&doctor, 1, &findings).await;
    w.change_pool("p", json!({"isolation": {"firewall": true}})).await;
    w.prints(&doctor, 1, &["spec.isolation.firewall needs Sys.Audit on /;"]).await;
}

#[tokio::test]
async fn a_pool_with_no_isolation_has_the_strictest_and_is_told_what_would_allow_its_template() {
    let w = World::new([]).await;
    w.proxmox.set_bridge(9000, "vmbr0");
    w.proxmox.set_config(9000, "hostpci0", Some("mapping=gpu"));
    w.add(pool("p", 9100, 9101).with(json!({"isolation": null}))).await;
    w.add(job("j", [timed("run", "p", 0)])).await;
    let stall = w.pool_holds("p", "Stalled").await;
    let yaml = "isolation: {networks: [{bridge: vmbr0}], allow: [hostpci0]}";
    assert!(stall["reason"] == "NotIsolated" && stall["message"].text().ends_with(yaml), "{stall}");
    w.waiting("j", "PoolNotReady").await;
    w.prints(&["doctor", "-n", "sandpool"], 1, &[yaml]).await;
    assert_eq!(w.count(Action::Created), 0);
    w.change_pool("p", serde_yaml::from_str(yaml).unwrap()).await;
    w.succeeded("j").await;

    w.proxmox.set_config(9001, "net0", None);
    w.add_pool(pool("offline", 9200, 9201).with(json!({"isolation": null, "template": {"vmid": 9001}}))).await;
    w.proxmox.set_bridge(w.lease("plugged-in", "offline").await, "vmbr9");
    w.failed("plugged-in", "IsolationBroken", "net0 is on vmbr9").await;
}

#[tokio::test]
async fn a_vm_in_breach_that_a_backup_has_locked_is_paused_until_it_can_be_destroyed() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let vmid = w.lease("j", "p").await;
    w.proxmox.set_config(vmid, "lock", Some("backup"));
    w.proxmox.set_bridge(vmid, "vmbr0");
    w.failed("j", "IsolationBroken", "vmbr0").await;
    until("the VM to be paused", async || w.proxmox.guest(vmid).filter(|guest| guest.paused)).await;
    assert_contains(&w.blocked("p", vmid, "StuckLock").await, &["so it is paused", "out of backup jobs"]);
    w.proxmox.set_config(vmid, "lock", None);
    w.ends_clean().await;
}

#[tokio::test]
async fn a_vm_does_not_start_before_proxmox_can_have_loaded_its_firewall_rules() {
    let w = World::new([]).await;
    w.proxmox.set_config(9000, "net0", Some("virtio=BC:24:11:00:00:01,bridge=vmbr9,firewall=1"));
    w.proxmox.set_firewall(9000, true);
    w.proxmox.configure(|settings| settings.cluster_firewall = true);
    w.add_pool(pool("p", 9100, 9101).with(json!({"isolation": {"firewall": true}}))).await;
    w.run_job("j", "p").await;
    let record = w.proxmox.record();
    let first = |action| record.iter().find(|entry| entry.actor == Actor::Api && entry.action == action).unwrap().at;
    assert!(first(Action::Started).duration_since(first(Action::Configured)).as_secs() >= 10);
}
