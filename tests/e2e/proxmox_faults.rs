//! Proxmox's bad days.

use crate::support::*;

async fn run_with_no_retries(w: &World, name: &str) {
    w.add(job(name, [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))).await;
    w.succeeded(name).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn lost_replies_lock_timeouts_and_expired_tasks_cost_no_try_and_leak_no_vm() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    let late = Fault::RunLate(Duration::from_millis(700));
    let lost = [Call::Clone, Call::Start, Call::WriteConfig, Call::Stop, Call::Destroy, Call::TaskStatus, Call::NextId]
        .into_iter()
        .flat_map(|call| [Fault::LoseRequest, Fault::LoseReply, Fault::DropConnection].map(|fault| (call, fault)));
    let expired = [Call::Clone, Call::Start, Call::Stop, Call::Destroy].map(|call| (call, Fault::ExpireTask));
    let killed = [Call::Clone, Call::Start].map(|call| (call, Fault::TaskError("unexpected status".into())));
    for (n, (call, fault)) in lost
        .chain(expired)
        .chain(killed)
        .chain([(Call::Clone, late), (Call::Clone, Fault::StorageLockTimeout)])
        .enumerate()
    {
        println!("{call:?} {fault:?}");
        w.proxmox.inject_on(call, 9100, fault, 1);
        run_with_no_retries(&w, &format!("j{n}")).await;
        assert_eq!(w.proxmox.faults_fired(), n as u64 + 1);
    }
}

#[tokio::test]
async fn a_clone_that_appears_after_the_settle_time_is_swept_up() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    w.proxmox.inject(Call::Clone, Fault::RunLate(Duration::from_secs(5)), 1);
    w.run_job("j", "p").await;
    until("the late clone", async || (w.count(Action::Created) == 2).then_some(())).await;
    w.ends_clean().await;
    w.pool_status("p", |status| status["free"] == 2).await;
}

#[tokio::test]
async fn definite_failures_spend_the_backoff_limit_and_slow_the_pool_down() {
    let stack = Stack::start(BINARY).await;
    stack.proxmox.configure(|settings| settings.reason_phrase_only = true);
    let w = World::on(stack, [pool("p", 9100, 9103)]).await;
    w.proxmox.inject(Call::Start, Fault::TaskError("start failed: QEMU exited with code 1".into()), 1);
    w.proxmox.inject(Call::Clone, Fault::TaskError("clone failed: qemu-img: Could not open backing image".into()), 2);
    w.run_job("lucky", "p").await;
    assert_eq!(w.value("SELECT count(*) FROM sandpool.lease_history WHERE reason = 'ProvisioningFailed'").await, 3);

    w.proxmox.inject(Call::Clone, Fault::Refuse(500, "cannot clone TPM state while VM is running".into()), 1000);
    let before = w.proxmox.calls(Call::Clone);
    w.add(job("unlucky", [timed("run", "p", 0)]).with(json!({"backoffLimit": 4}))).await;
    w.failed("unlucky", "ProvisioningFailed", "cannot clone TPM state while VM is running").await;
    assert_eq!(w.proxmox.calls(Call::Clone) - before, 5);
    assert_contains(w.pool_holds("p", "Degraded").await["message"].text(), &["cannot clone TPM state"]);
    w.until_true("SELECT max(ended_at) - min(ended_at) >= '750 ms' FROM sandpool.lease_history WHERE job = 'unlucky'")
        .await;

    w.proxmox.clear_faults();
    run_with_no_retries(&w, "mended").await;
    w.pool_status("p", |status| status.holds("Degraded").is_none()).await;
}

#[tokio::test]
async fn a_destroy_with_warnings_succeeds_and_reports_the_disk() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    w.proxmox.inject(Call::Destroy, Fault::LeakDisk, 1);
    run_with_no_retries(&w, "j").await;
    assert_contains(&w.event("LeakedDisk").await, &["Could not remove disk"]);
    assert_contains(w.value("SELECT message FROM sandpool.lease_history").await.text(), &["Could not remove disk"]);
    assert_contains(&w.controller.metrics().await, &[r#"sandpool_destroy_warnings_total{pool="p"} 1"#]);
}

#[tokio::test]
async fn a_slot_that_cannot_be_cleaned_is_named_and_starves_no_other() {
    let w = World::new([pool("p", 9100, 9103).with(json!({"proxmox": {"maxConcurrentOperations": 1}}))]).await;
    w.proxmox.inject_on(Call::Clone, 9100, Fault::StuckLock, 1);
    w.proxmox.inject_on(Call::Destroy, 9101, Fault::StuckLock, 1);
    w.proxmox.inject_on(Call::Destroy, 9102, Fault::Refuse(500, "storage 'ceph' is not online".into()), 10_000);
    for n in 0..8 {
        w.run_job(&format!("j{n}"), "p").await;
    }
    assert_contains(&w.blocked("p", 9100, "StuckLock").await, &["\"clone\"", "qm unlock 9100 && qm destroy 9100"]);
    assert_contains(&w.blocked("p", 9101, "StuckLock").await, &["\"destroyed\""]);
    assert_contains(&w.blocked("p", 9102, "CleanupFailing").await, &["storage 'ceph' is not online"]);
    assert_eq!(w.proxmox.peak_operations(), 1);

    w.delete_pool("p").await;
    w.pool_status("p", |status| status["draining"] == 3).await;
    w.proxmox.clear_faults();
    w.proxmox.remove(9100);
    w.proxmox.remove(9101);
    w.pool_gone("p").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn without_quorum_jobs_wait_and_no_vm_counts_as_gone() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let held = w.lease("holder", "p").await;
    w.proxmox.configure(|settings| settings.quorum = false);
    w.add(job("waits", [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))).await;
    w.waiting("waits", "PoolNotReady").await;
    w.proxmox.remove(held);
    w.release("holder").await;
    assert_contains(&w.blocked("p", held, "CleanupFailing").await, &["no quorum"]);
    w.proxmox.configure(|settings| settings.quorum = true);
    w.succeeded("waits").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_token_limited_to_a_resource_pool_is_enough() {
    let stack = Stack::start(BINARY).await;
    stack.proxmox.configure(|s| {
        (s.token_pool, s.audit_cluster, s.audit_nodes, s.version) = (Some("lab".into()), false, false, 8)
    });
    stack.proxmox.add(Guest::vm(9101, "pve1"));
    let w = World::on(stack, [pool("p", 9100, 9101)]).await;
    w.add(job("first", [exec("run", "p", "echo hi")]).with(json!({"backoffLimit": 0}))).await;
    assert_contains(w.pool_holds("p", "Stalled").await["message"].text(), &["403", "resourcePool"]);
    w.change_pool("p", json!({"proxmox": {"resourcePool": "lab"}})).await;
    w.succeeded("first").await;
    w.proxmox.inject(Call::Clone, Fault::LoseReply, 1);
    run_with_no_retries(&w, "second").await;
    assert_contains(&w.blocked("p", 9101, "ForeignGuest").await, &["cannot see"]);
}

#[tokio::test]
async fn protection_and_onboot_are_not_inherited() {
    let w = World::new([]).await;
    w.proxmox.add(Guest::template(9002, "pve1").with("protection", 1).with("onboot", 1));
    w.add_pool(pool("p", 9100, 9100).with(json!({"template": {"vmid": 9002}}))).await;
    w.lease("j", "p").await;
    let config = w.proxmox.guest(9100).unwrap().config;
    assert_eq!([&config["protection"], &config["onboot"]], ["0", "0"]);
    w.proxmox.set_config(9100, "protection", Some("1"));
    w.release("j").await;
    w.ends_clean().await;
}
