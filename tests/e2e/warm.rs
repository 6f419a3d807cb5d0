//! Booted VMs that wait for a job.

use crate::support::*;

#[tokio::test]
async fn a_job_gets_a_warm_vm_with_no_clone_or_boot_and_the_pool_refills() {
    let w = World::new([pool("p", 9100, 9103)]).await;
    w.kubectl(&["scale", "vmpool", "p", "--replicas=2"]).await;
    w.pool_status("p", |status| status["warm"] == 2 && status["free"] == 4).await;
    let warm = w.proxmox.clones();
    w.proxmox.inject(Call::Clone, Fault::Refuse(500, "got timeout".into()), 10_000);
    let given = w.proxmox.guest(w.lease("j", "p").await).unwrap();
    assert!(warm.iter().any(|vm| vm.instance == given.instance) && w.count(Action::Started) == 2);
    w.pool_status("p", |status| status["warm"] == 1).await;
    w.proxmox.clear_faults();

    let has = async |warm: usize| {
        w.pool_status("p", |status| status["warm"] == warm && status["cleaning"] == 0).await;
        assert_eq!(w.proxmox.clones().len(), warm + 1);
    };
    has(2).await;
    for (spec, warm) in [
        (json!({"warm": 9}), 3),
        (json!({"warm": 1}), 1),
        (json!({"paused": true}), 0),
        (json!({"paused": false, "warm": 9}), 3),
        (range(9100, 9101), 1),
    ] {
        w.change_pool("p", spec).await;
        has(warm).await;
    }
    w.release("j").await;
    w.delete_pool("p").await;
    w.pool_gone("p").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_warm_vm_is_granted_as_its_stage_is_queued_unless_that_is_to_end_at_once() {
    let w = World::new([pool("p", 9100, 9103).with(json!({"warm": 1}))]).await;
    w.pool_status("p", |status| status["warm"] == 1).await;
    // A row's xmin names the transaction that wrote it, and nothing changes a run's row.
    w.execute(
        "CREATE TABLE grants (vmid integer, is_with_run boolean);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO grants SELECT NEW.vmid, xmin = pg_current_xact_id()::xid FROM sandpool.runs WHERE job_uid = NEW.job_uid;
             RETURN NULL;
         END $$;
         CREATE TRIGGER note AFTER UPDATE ON sandpool.stages FOR EACH ROW WHEN (OLD.state = 'waiting' AND NEW.state = 'granted') EXECUTE FUNCTION note()",
    )
    .await;
    let mut stopped = job("stopped", [worker("work", "p")]);
    stopped["metadata"]["annotations"] = json!({"finish.sandpool.dev/work": "stopped"});
    w.add(stopped).await;
    w.failed("stopped", "Stopped", "before this stage began").await;
    w.pool_status("p", |status| status["warm"] == 1 && status["free"] == 4).await;
    // The scheduler may have given that job the warm VM just before it ended.
    w.warm_vms(1).await;
    let vmid = w.lease("j", "p").await;
    assert_eq!(w.rows("SELECT vmid FROM grants WHERE is_with_run").await, json!([[vmid]]));
}

#[tokio::test]
async fn a_dead_or_tampered_warm_vm_is_replaced_without_the_job_noticing() {
    let stack = Stack::start(BINARY).await;
    stack.proxmox.configure(|settings| settings.agent_timeout = Duration::from_millis(200));
    // With no sweep to help, the check at hand-over has to find each.
    let w = World::without_resyncs(stack).await;
    w.add_pool(pool("p", 9100, 9100).with(json!({"warm": 1, "readiness": {"until": "GuestAgent"}}))).await;
    let harms: [&dyn Fn(); 4] = [
        &|| w.proxmox.power_off(9100),
        &|| w.proxmox.remove(9100),
        &|| w.proxmox.set_config(9100, "net0", Some("virtio,bridge=office")),
        &|| w.proxmox.silence_agent(9100),
    ];
    for (n, harm) in harms.iter().enumerate() {
        w.warm_vms(1).await;
        let harmed = w.proxmox.guest(9100).unwrap();
        harm();
        let name = format!("j{n}");
        w.add(job(&name, [worker("work", "p")]).with(json!({"backoffLimit": 0}))).await;
        w.running(&name, "work").await;
        assert!(w.proxmox.guest(9100).is_some_and(|vm| vm.running && vm.instance != harmed.instance), "harm {n}");
        w.release(&name).await;
    }
    w.assert_promises();
}

#[tokio::test]
async fn a_warm_vm_whose_agent_is_first_asked_for_a_command_is_checked_all_the_same() {
    let w = World::without_resyncs(Stack::start(BINARY).await).await;
    w.add_pool(pool("p", 9100, 9100).with(json!({"warm": 1, "readiness": {"until": "Started"}}))).await;
    let harms: [&dyn Fn(); 2] =
        [&|| w.proxmox.power_off(9100), &|| w.proxmox.set_config(9100, "net0", Some("virtio,bridge=office"))];
    for (n, harm) in harms.iter().enumerate() {
        w.warm_vms(1).await;
        let harmed = w.proxmox.guest(9100).unwrap();
        harm();
        let name = format!("j{n}");
        w.add(job(&name, [exec("run", "p", "echo hi")]).with(json!({"backoffLimit": 0}))).await;
        w.succeeded(&name).await;
        let ran = w.proxmox.record().into_iter().rfind(|entry| entry.action == Action::Exec).unwrap();
        assert_ne!(ran.instance, harmed.instance, "harm {n}");
    }
}

#[tokio::test]
async fn a_job_takes_over_a_booting_vm_and_a_stopped_one_is_replaced_unasked() {
    let w = World::new([]).await;
    w.proxmox.configure(|s| (s.boot_time, s.agent_timeout) = (Duration::from_secs(3), Duration::from_millis(200)));
    w.add_pool(pool("p", 9100, 9103).with(json!({"warm": 1, "readiness": {"until": "Address"}}))).await;
    let booting = until("a VM to boot", async || w.proxmox.clones().into_iter().find(|vm| vm.running)).await;
    w.add(job("j", [worker("work", "p")])).await;
    let status = w.running("j", "work").await;
    assert_eq!(w.proxmox.guest(vmid(&status)).unwrap().instance, booting.instance);
    let address = &status["stages"][0]["addresses"][0];
    assert!(
        address["ip"].text().parse::<std::net::Ipv4Addr>().is_ok_and(|ip| !ip.is_link_local() && !ip.is_loopback()),
        "{status}"
    );
    assert_contains(&booting.config["net0"].to_lowercase(), &[address["mac"].text(), "bc:24"]);

    w.pool_status("p", |status| status["warm"] == 1).await;
    w.warm_vms(1).await;
    let spare = w.proxmox.clones().into_iter().find(|vm| vm.vmid != booting.vmid).unwrap();
    w.proxmox.power_off(booting.vmid);
    w.proxmox.power_off(spare.vmid);
    w.destroyed(&spare).await;
    w.release("j").await;
}

#[tokio::test]
async fn a_new_template_under_load_hands_out_no_outdated_vm_and_cuts_no_lease() {
    let w = World::new([pool("p", 9100, 9107).with(json!({"warm": 4}))]).await;
    w.lease("long", "p").await;
    let load = async |lane: &str, stop: &std::cell::Cell<bool>| {
        for n in (0..).take_while(|_| !stop.get()) {
            w.run_job(&format!("{lane}{n}"), "p").await;
        }
    };
    let stop = std::cell::Cell::new(false);
    let rollout = async {
        w.until_true("SELECT count(*) >= 10 FROM sandpool.lease_history").await;
        w.change_pool("p", json!({"template": {"vmid": 9001}})).await;
        let observed_at = w.value("SELECT now()").await;
        let since = format!("FROM sandpool.lease_history WHERE handed_over_at > '{}'", observed_at.text());
        w.until_true(&format!("SELECT count(*) >= 20 {since}")).await;
        stop.set(true);
        since
    };
    let (since, ..) = tokio::join!(rollout, load("a", &stop), load("b", &stop), load("c", &stop));
    assert_eq!(w.rows(&format!("SELECT DISTINCT template_vmid {since}")).await, json!([[9001]]));
    w.pool_status("p", |status| status["outdated"] == 1 && status["warm"] == 4).await;
    w.release("long").await;
    w.pool_status("p", |status| status["outdated"] == 0).await;
    assert!(w.proxmox.clones().iter().all(|vm| vm.source == Some(9001)));
    w.assert_promises();
}
