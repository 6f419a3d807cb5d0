//! Guests that are not ours, and ours after a person has been at them.

use crate::support::*;

#[tokio::test]
async fn someone_elses_vm_or_container_blocks_its_slot_and_is_left_alone() {
    let w = World::new([]).await;
    w.proxmox.add(Guest::vm(9100, "pve1").with("name", "sandpool-9100"));
    w.proxmox.add(Guest::container(9101, "pve2"));
    w.proxmox.add(Guest::vm(9102, "pve3"));
    for n in 0..6 {
        w.add(job(&format!("j{n}"), [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))).await;
    }
    w.add_pool(pool("p", 9100, 9104)).await;
    assert!(w.all_succeed(6).await.iter().all(|job| vmid(&job["status"]["stages"][0]) >= 9103));
    assert_contains(&w.blocked("p", 9100, "ForeignGuest").await, &["without sandpool's marker on pve1", "remove it"]);
    assert_contains(&w.blocked("p", 9101, "ForeignGuest").await, &["a container on pve2"]);
    assert_eq!(w.pool_holds("p", "Degraded").await["reason"], "SlotsBlocked");
    assert_contains(&w.event("ForeignGuest").await, &["will not touch"]);

    w.proxmox.remove(9101);
    w.pool_status("p", |status| status["blocked"] == 2 && status["free"] == 3).await;
    w.delete_pool("p").await;
    w.pool_gone("p").await;
    assert!([9100, 9102].iter().all(|vmid| w.proxmox.guest(*vmid).is_some_and(|vm| vm.running)));
    w.ends_clean().await;
}

#[tokio::test]
async fn a_guest_that_takes_the_vmid_just_before_the_clone_is_left_alone() {
    let w = World::new([pool("p", 9100, 9102)]).await;
    let proxmox = w.proxmox.clone();
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, vmid, _| {
        match (call, vmid) {
            (Call::Clone, Some(9100)) => _ = proxmox.try_add(Guest::vm(9100, "pve1")),
            (Call::Clone, Some(9101)) => _ = proxmox.try_add(Guest::container(9101, "pve2")),
            _ => {}
        }
        stack::proxmox::Verdict::Proceed
    })));
    w.add(job("j", [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))).await;
    assert_eq!(vmid(&w.succeeded("j").await["stages"][0]), 9102);
    w.pool_status("p", |status| status["blocked"] == 2).await;
    w.proxmox.set_observer(None);
    w.ends_clean().await;
}

#[tokio::test]
async fn a_person_deletes_migrates_copies_replaces_or_converts_a_leased_vm() {
    let w = World::new([pool("p", 9100, 9107)]).await;
    w.proxmox.remove(w.lease("deleted", "p").await);
    w.failed("deleted", "VmLost", "was deleted in Proxmox").await;

    let migrated = w.lease("migrated", "p").await;
    w.proxmox.migrate(migrated, "pve3");
    w.job_status("migrated", |status| status["node"] == "pve3").await;
    assert!(w.proxmox.copy(migrated, 9107) && w.proxmox.copy(migrated, 500));
    w.proxmox.set_config(500, "name", Some("evidence-500"));
    assert_contains(&w.blocked("p", 9107, "ForeignGuest").await, &[&format!("a copy of VM {migrated}")]);
    w.proxmox.migrate(migrated, "pve2");
    w.release("migrated").await;

    let replaced = w.lease("replaced", "p").await;
    w.proxmox.remove(replaced);
    w.proxmox.add(Guest::vm(replaced, "pve1"));
    w.finish("replaced", "work", "succeeded").await;
    w.blocked("p", replaced, "ForeignGuest").await;

    let converted = w.lease("converted", "p").await;
    w.proxmox.make_template(converted);
    w.failed("converted", "VmLost", "a template").await;
    w.blocked("p", converted, "ForeignGuest").await;

    for vmid in [9107, 500, replaced, converted] {
        assert!(w.proxmox.guest(vmid).is_some());
        w.proxmox.remove(vmid);
    }
    w.ends_clean().await;
    w.pool_status("p", |status| status["free"] == 8).await;
}

#[tokio::test]
async fn ownership_is_read_again_between_stop_and_destroy() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    w.lease("j", "p").await;
    let proxmox = w.proxmox.clone();
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, _, _| {
        if call == Call::TaskStatus && proxmox.guest(9100).is_some_and(|vm| !vm.running) {
            proxmox.make_template(9100);
        }
        stack::proxmox::Verdict::Proceed
    })));
    w.release("j").await;
    assert_contains(&w.blocked("p", 9100, "ForeignGuest").await, &["a template"]);
    w.proxmox.set_observer(None);
    w.assert_promises();
}
