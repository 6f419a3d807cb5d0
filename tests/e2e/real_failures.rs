//! Failures that Proxmox's source and its users tell of. Each must be survived, or named with its cure.

use crate::support::*;
use stack::proxmox::{Moment, Outage, Verdict};

fn template(vmid: u32) -> Value {
    json!({"template": {"vmid": vmid}})
}

fn without_retries(name: &str) -> Value {
    job(name, [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))
}

/// Waits until both the job and its pool say why nothing moves, and returns the pool's status.
async fn both_say(w: &World, name: &str, reason: &str, parts: &[&str]) -> Value {
    let says = |message: &Value| parts.iter().all(|part| message.text().contains(part));
    let ready = |status: &Value| status["conditions"][0].clone();
    let status =
        w.pool_status("p", |status| ready(status)["reason"] == reason && says(&ready(status)["message"])).await;
    assert_eq!([&ready(&status)["type"], &ready(&status)["status"]], ["Ready", "False"]);
    w.job_status(name, |job| job["reason"] == "PoolNotReady" && job["message"].text().contains(reason)).await;
    status
}

async fn recovers(w: &World, name: &str) {
    w.succeeded(name).await;
    w.pool_status("p", |status| status.holds("Ready").is_some() && status.holds("Stalled").is_none()).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_start_that_fails_on_a_missing_volume_spends_the_backoff_limit() {
    let w = World::new([]).await;
    w.proxmox.add(Guest::template(9002, "pve1").with("ide2", "local:iso/drivers.iso,media=cdrom"));
    w.add_pool(pool("p", 9100, 9101).with(template(9002))).await;
    w.add(job("j", [timed("run", "p", 0)]).with(json!({"backoffLimit": 2}))).await;
    w.failed("j", "ProvisioningFailed", "volume 'local:iso/drivers.iso' does not exist").await;
    assert_eq!(w.proxmox.calls(Call::Start), 3);
    assert_contains(w.pool_holds("p", "Degraded").await["message"].text(), &["drivers.iso", "eject"]);
    w.ends_clean().await;
}

#[tokio::test]
async fn storage_that_is_offline_disabled_or_full_makes_jobs_wait() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    for (outage, reason, text, stalled) in [
        (Outage::Offline, "StorageOffline", "is not online", false),
        (Outage::Disabled, "StorageDisabled", "is disabled", true),
        (Outage::Full, "StorageFull", "free space in thin pool", false),
    ] {
        let name = reason.to_lowercase();
        w.proxmox.configure(|settings| _ = settings.storage_outages.insert("pve1".into(), outage));
        w.add(without_retries(&name)).await;
        assert_eq!(both_say(&w, &name, reason, &[text]).await.holds("Stalled").is_some(), stalled);
        w.proxmox.configure(|settings| settings.storage_outages.clear());
        recovers(&w, &name).await;
    }
    w.proxmox.inject(Call::Start, Fault::TaskError("unable to activate storage 'isos' - no such mount".into()), 3);
    w.add(without_retries("at-start")).await;
    recovers(&w, "at-start").await;
}

#[tokio::test]
async fn the_storage_of_one_node_holds_up_no_other() {
    let w = World::new([]).await;
    w.proxmox.add(Guest::template(9002, "pve2"));
    w.proxmox.configure(|s| (s.shared_storage, s.storage_outages) = (false, [("pve1".into(), Outage::Full)].into()));
    let nodes = json!({"nodes": [{"name": "pve1"}, {"name": "pve2", "template": {"vmid": 9002}}]});
    w.add_pool(pool("p", 9100, 9101).with(nodes)).await;
    w.add(without_retries("j")).await;
    assert_eq!(w.succeeded("j").await["stages"][0]["node"], "pve2");
    let status = w.pool_status("p", |status| status.holds("Degraded").is_some()).await;
    assert!(
        status.holds("Ready").is_some() && status.holds("Degraded").unwrap()["reason"] == "StorageFull",
        "{status}"
    );
}

#[tokio::test]
async fn a_missing_privilege_stalls_the_pool_and_the_job_says_so() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    for (name, privilege) in [("start", "VM.PowerMgmt"), ("marker", "VM.Config.Options"), ("clone", "SDN.Use")] {
        w.proxmox.configure(|settings| settings.denied = vec![privilege.into()]);
        w.add(without_retries(name)).await;
        let status = both_say(&w, name, "TokenRefused", &[privilege, "sandpool doctor"]).await;
        assert!(status.holds("Stalled").is_some(), "{status}");
        assert_contains(&w.sandpool(&["why", name]).await.stdout, &[privilege]);
        w.proxmox.configure(|settings| settings.denied.clear());
        recovers(&w, name).await;
    }
    w.proxmox.configure(|settings| settings.denied = vec!["VM.Config.Options".into()]);
    w.add(without_retries("impatient").with(json!({"queueTimeoutSeconds": 2}))).await;
    w.failed("impatient", "QueueTimeout", "within 2 seconds").await;
}

#[tokio::test]
async fn a_pool_whose_every_slot_is_blocked_or_whose_template_is_locked_says_so() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    w.proxmox.add(Guest::vm(9100, "pve1"));
    w.add(without_retries("blocked")).await;
    assert!(both_say(&w, "blocked", "SlotsBlocked", &["status.blockedSlots"]).await.holds("Stalled").is_some());
    w.proxmox.remove(9100);
    recovers(&w, "blocked").await;

    w.proxmox.set_config(9000, "lock", Some("backup"));
    w.add(without_retries("locked")).await;
    both_say(&w, "locked", "VmLocked", &["VM is locked (backup)", "qm unlock"]).await;
    w.proxmox.set_config(9000, "lock", None);
    recovers(&w, "locked").await;
}

#[tokio::test]
async fn fresh_vms_that_fail_the_hand_over_check_spend_the_backoff_limit() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let proxmox = w.proxmox.clone();
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, vmid, moment| {
        if let (Call::Status, Some(vmid), Moment::Before) = (call, vmid, moment) {
            proxmox.power_off(vmid);
        }
        Verdict::Proceed
    })));
    w.add(job("j", [timed("run", "p", 0)]).with(json!({"backoffLimit": 2}))).await;
    w.failed("j", "ProvisioningFailed", "is not running").await;
    w.proxmox.set_observer(None);
    w.ends_clean().await;
    assert_eq!(w.count(Action::Created), 3);
}

#[tokio::test]
async fn a_vm_that_stops_while_it_is_being_stamped_is_replaced() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let proxmox = w.proxmox.clone();
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, vmid, moment| {
        let is_running = || proxmox.guest(9100).is_some_and(|guest| guest.running);
        if matches!((call, vmid, moment), (Call::WriteConfig, Some(9100), Moment::Before)) && is_running() {
            proxmox.power_off(9100);
        }
        Verdict::Proceed
    })));
    w.add(job("j", [exec("run", "p", "echo ran")])).await;
    assert_eq!(w.succeeded("j").await["stages"][0]["vmid"], 9101);
    w.proxmox.set_observer(None);
    w.ends_clean().await;
}

#[tokio::test]
async fn a_database_error_loses_neither_a_pid_nor_a_result() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    for (name, check) in [("pid", "command_pid IS NULL"), ("result", "result IS NULL")] {
        w.execute(&format!("ALTER TABLE sandpool.stages ADD CONSTRAINT no_{name} CHECK ({check}) NOT VALID")).await;
        w.add(job(name, [exec("run", "p", "echo hi")])).await;
        until("the error", async || w.controller.log().contains(&format!("no_{name}")).then_some(())).await;
        // Nor does the end of the leader's term that follows.
        w.start_postgres().await;
        let mend = format!("ALTER TABLE sandpool.stages DROP CONSTRAINT no_{name}");
        until("the table to be mended", async || sqlx::raw_sql(sqlx::AssertSqlSafe(&*mend)).execute(&w.db).await.ok())
            .await;
        assert_eq!(w.succeeded(name).await["stages"][0]["output"]["stdout"], "hi\n");
    }
    assert_eq!(w.count(Action::Exec), 2);
}

#[tokio::test]
async fn the_queue_timeout_does_not_cancel_the_retries() {
    let w = World::new([pool("p", 9100, 9103)]).await;
    w.proxmox.configure(|settings| settings.start_time = Duration::from_secs(4));
    w.proxmox.inject(Call::Start, Fault::TaskError("start failed: QEMU exited with code 1".into()), 1);
    w.add(job("j", [timed("run", "p", 0)]).with(json!({"backoffLimit": 1, "queueTimeoutSeconds": 3}))).await;
    w.succeeded("j").await;
}

#[tokio::test]
async fn a_template_that_can_never_serve_stalls_its_pool() {
    let w = World::new([]).await;
    w.proxmox.configure(|s| (s.snapshots_can_be_linked, s.shared_storage) = (false, false));
    w.proxmox.add(Guest::vm(9002, "pve1").with_snapshot("clean"));
    w.proxmox.add(Guest::template(9003, "pve1").with("agent", 0));
    w.proxmox.add(Guest::template(9004, "pve1").with("memory", 2 << 20));
    w.proxmox.add(Guest::template(9005, "pve1").with("net0", "virtio=BC:24:11:00:00:01,bridge=vmbr0,link_down=1"));
    let cases = [
        (json!({"template": {"vmid": 9002, "snapshot": "clean"}}), "cannot make linked clones"),
        (template(9003).with(json!({"readiness": {"until": "GuestAgent"}})), "qm set 9003 --agent 1"),
        (json!({"nodes": [{"name": "pve1"}, {"name": "pve2"}]}), "storage that node pve2 does not share"),
        (template(9004), "more memory than any of its nodes has"),
        (template(9005).with(json!({"readiness": {"until": "Address"}})), "no network card that is plugged in"),
    ];
    for ((spec, message), n) in cases.into_iter().zip(0..) {
        let name = format!("p{n}");
        w.add(pool(&name, 9100 + n, 9100 + n).with(spec)).await;
        let status = w.pool_status(&name, |status| status["conditions"].is_array()).await;
        let stalled = status.holds("Stalled").unwrap_or_else(|| panic!("{status}"));
        assert_eq!(stalled["reason"], "TemplateUnusable");
        assert_contains(stalled["message"].text(), &[message]);
    }
    // With no agent asked for, the pool is sound, and only a command fails: at once.
    w.add_pool(pool("p", 9200, 9200).with(template(9003))).await;
    w.run_job("timed", "p").await;
    w.add(job("command", [exec("run", "p", "echo hi")])).await;
    w.failed("command", "ProvisioningFailed", "qm set").await;
}

#[tokio::test]
async fn placement_believes_the_host_and_not_the_guest() {
    let stack = Stack::start_with(BINARY, &[("pve1", 2560)]).await;
    stack.proxmox.configure(|settings| (settings.memory_touched, settings.inventory_lag) = (Some(100), Duration::ZERO));
    let w = World::on(stack, [pool("p", 9100, 9107)]).await;
    w.lease("a", "p").await;
    w.lease("b", "p").await;
    // Old enough for the samples to be about them.
    w.execute(
        "SELECT set_config('sandpool.epoch', epoch::text, true) FROM sandpool.installation;
               UPDATE vm_pool_leases SET vm_started_at = vm_started_at - interval '1 minute'",
    )
    .await;
    w.resyncs().await;
    w.add(job("c", [worker("work", "p")])).await;
    let status = w.job_status("c", |status| status["reason"] == "NodesFull" || status["phase"] == "Running").await;
    assert_eq!(status["reason"], "NodesFull");
}

#[tokio::test]
async fn two_nodes_and_a_qdevice_have_quorum_with_one_node_off() {
    let stack = Stack::start_with(BINARY, &[("pve1", 65_536), ("pve2", 65_536)]).await;
    stack.proxmox.configure(|settings| (settings.token_pool, settings.audit_cluster) = (Some("lab".into()), false));
    stack.proxmox.set_node_up("pve2", false);
    let w = World::on(stack, []).await;
    w.add(pool("p", 9100, 9101).with(json!({"proxmox": {"resourcePool": "lab"}}))).await;
    let status = w.pool_status("p", |status| status["conditions"].is_array()).await;
    assert!(status.holds("Ready").is_some(), "{status}");
    w.run_job("j", "p").await;
    w.ends_clean().await;
    assert_eq!(w.count(Action::Created), 1);
    assert_eq!(w.sandpool(&["doctor", "-n", "sandpool"]).await.code, 0);

    // Without the QDevice the nodes look just the same.
    w.proxmox.configure(|settings| settings.quorum = false);
    w.add(without_retries("waits")).await;
    both_say(&w, "waits", "ProxmoxUnreachable", &["no quorum"]).await;
    let report = w.sandpool(&["doctor", "-n", "sandpool"]).await.stdout;
    assert!(report.contains("pvecm status") && !report.contains("url"), "{report}");
}

#[tokio::test]
async fn a_leftover_volume_blocks_its_slot_until_it_is_removed() {
    let w = World::new([]).await;
    w.proxmox.add(Guest::template(9002, "pve1").with("ide0", "ceph:vm-9002-cloudinit,media=cdrom"));
    w.proxmox.configure(|settings| _ = settings.volumes.insert("vm-9101-cloudinit".into()));
    w.add_pool(pool("p", 9101, 9102).with(template(9002))).await;
    for name in ["a", "b", "c"] {
        w.add(without_retries(name)).await;
        assert_eq!(vmid(&w.succeeded(name).await["stages"][0]), 9102);
    }
    assert_contains(&w.blocked("p", 9101, "LeftoverVolume").await, &["vm-9101-cloudinit", "pvesm free"]);
    let tries = w.proxmox.calls(Call::Clone);
    until("another try", async || (w.proxmox.calls(Call::Clone) > tries).then_some(())).await;
    w.resyncs().await;
    assert_eq!(w.pool("p").await["status"]["blocked"], 1);

    w.proxmox.configure(|settings| settings.volumes.clear());
    w.pool_status("p", |status| status["free"] == 2).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_job_gets_only_the_addresses_of_its_vms_own_cards() {
    let w = World::new([pool("p", 9100, 9100).with(json!({"readiness": {"until": "Address"}}))]).await;
    w.proxmox.configure(|s| (s.guests_run_docker, s.address_time) = (true, Duration::from_secs(2)));
    let addresses = w.run_job("j", "p").await["addresses"].clone();
    assert_eq!(addresses, json!([{"ip": "10.0.0.3", "mac": "bc:24:11:00:00:03"}]));
}

#[tokio::test]
async fn a_destroy_that_ends_ok_but_logs_a_leaked_disk_reports_it() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    w.proxmox.inject(Call::Destroy, Fault::LeakDiskQuietly, 1);
    w.run_job("j", "p").await;
    w.ends_clean().await;
    assert_contains(&w.controller.metrics().await, &[r#"sandpool_destroy_warnings_total{pool="p"} 1"#]);
    assert_contains(&w.event("LeakedDisk").await, &["Could not remove disk 'ceph:vm-9100-disk-0'"]);
}

#[tokio::test]
async fn a_self_signed_certificate_can_be_its_own_authority() {
    let w = World::new([]).await;
    let make = async |name: &str| {
        let [certificate, key] = ["crt", "key"].map(|kind| w.dir.join(format!("{name}.{kind}")).display().to_string());
        let request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"];
        let made = w.run("openssl", &[&request[..], &["-out", &certificate, "-keyout", &key]].concat(), "").await;
        assert_eq!(made.code, 0, "{}", made.stderr);
        [certificate, key].map(|path| std::fs::read_to_string(path).unwrap())
    };
    let ([certificate, key], [namesake, _]) = (make("pve").await, make("namesake").await);
    w.proxmox.present(&certificate, &key).await.unwrap();
    w.change_secret(json!({"ca.crt": certificate})).await;
    w.add(pool("p", 9100, 9100)).await;
    let status = w.pool_status("p", |status| status["conditions"].is_array()).await;
    assert!(status.holds("Ready").is_some(), "{status}");
    w.run_job("j", "p").await;

    w.change_secret(json!({"ca.crt": namesake})).await;
    assert_eq!(w.pool_holds("p", "Stalled").await["reason"], "CertificateUntrusted");
}
