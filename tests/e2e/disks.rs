//! One stage's disks, read by a later one. `judge` checks the order of every stop, attach and destroy.

use crate::support::*;

fn reader(name: &str, pool: &str, from: &str) -> Value {
    timed(name, pool, 0).with(json!({"disks": [{"from": from}]}))
}

fn read_by_worker(name: &str, pool: &str, from: &str) -> Value {
    worker(name, pool).with(json!({"disks": [{"from": from}]}))
}

fn on_nodes(nodes: &[(&str, u32)]) -> Value {
    let listed = nodes.iter().map(|(name, vmid)| json!({"name": name, "template": {"vmid": vmid}}));
    json!({"template": {"vmid": nodes[0].1}, "nodes": Value::from_iter(listed)})
}

#[tokio::test]
async fn a_failed_stage_is_stopped_and_read_and_its_job_still_fails() {
    let (w, _store) = World::with_bare_pool(false).await;
    let account = json!({"outputs": [output("account", "/disc/sandpool.json")]});
    let stages =
        [exec("a", "p", "exit 3"), timed("b", "p", 0), read_by_worker("c", "p", "a").with(account), timed("d", "p", 0)];
    let job = job("j", stages).with(json!({"analysisId": uuid::Uuid::max()}));
    w.add(job.clone()).await;

    let status = w.running("j", "c").await;
    let [source, reader] = [0, 2].map(|stage| w.proxmox.guest(vmid(&status["stages"][stage])).unwrap());
    assert!(!source.running && status["stages"][0]["stopped"] == true && status["stages"][1]["phase"] == "Skipped");
    assert_contains(
        &reader.config["virtio0"],
        &[&format!("ceph:vm-{}-disk-0,ro=1,serial=sandpool-0-scsi0", source.vmid)],
    );
    assert_eq!(
        w.rows("SELECT vmid FROM vm_pool_leases WHERE status = 'leased' AND vm_memory IS NULL").await,
        json!([[source.vmid]])
    );
    w.prints(&["status", "p"], 0, &["stopped"]).await;
    w.prints(&["why", "j"], 0, &["is stopped, and stays for the stage that reads its disks"]).await;
    w.prints(&["release", "j", "--dry-run"], 0, &["would be lost (a/disks, c/account)", "destroy 2 VMs"]).await;

    // The source must outlast a reader that cannot be destroyed.
    w.proxmox.set_config(reader.vmid, "lock", Some("migrate"));
    w.finish("j", "c", "succeeded").await;
    let status = w.failed("j", "CommandFailed", "code 3").await;
    let phases = Vec::from_iter(status["stages"].as_array().unwrap().iter().map(|stage| stage["phase"].text()));
    assert_eq!((status["stage"].text(), phases), ("a", vec!["Failed", "Skipped", "Succeeded", "Skipped"]));
    w.blocked("p", reader.vmid, "StuckLock").await;
    assert!(w.proxmox.guest(source.vmid).is_some());
    w.proxmox.set_config(reader.vmid, "lock", None);
    w.ends_clean().await;
    assert_eq!(w.value("SELECT status FROM analysis_jobs").await, "failed");

    let account: Value = serde_json::from_slice(&w.content(&status["stages"][2], "account").await).unwrap();
    let told = &account["stages"][0];
    assert_eq!(observed(told), "Started, Exited 3");
    let facts = ["name", "reason", "template", "frozen", "serials"].map(|fact| &told[fact]);
    assert_eq!(
        json!(facts),
        json!(["a", "CommandFailed", status["stages"][0]["template"], true, ["sandpool-0-scsi0"]])
    );

    let mut again = job;
    again["metadata"]["name"] = json!("again");
    w.add(again).await;
    let replay = w.failed("again", "CommandFailed", "").await;
    assert_eq!((&replay["stages"][2]["files"], w.count(Action::Created)), (&status["stages"][2]["files"], 2));
}

#[tokio::test]
async fn a_stop_leads_to_the_reader_and_a_release_a_deletion_or_a_loss_does_not() {
    let w = World::new([pool("p", 9100, 9107).with(discs())]).await;
    let tools = pool("q", 9200, 9203).with(discs()).with(json!({"paused": true}));
    w.add(tools).await;
    let mut sources = Vec::new();
    for name in ["stopped", "released", "deleted", "lost"] {
        w.add(job(name, [worker("a", "p"), reader("b", "q", "a")])).await;
        sources.push(w.proxmox.guest(vmid(&w.running(name, "a").await)).unwrap());
        w.finish(name, "a", if name == "stopped" { "stopped" } else { "succeeded" }).await;
        w.waiting(name, "PoolPaused").await;
    }
    w.prints(&["release", "released", "--yes"], 0, &["a/disks"]).await;
    w.failed("released", "LeaseReleased", "").await;
    w.kubectl(&["delete", "aj", "deleted"]).await;
    w.destroyed(&sources[2]).await;
    w.proxmox.remove(sources[3].vmid);
    w.failed("lost", "VmLost", "the disks of stage \"a\" are gone").await;
    w.change_pool("q", json!({"paused": false})).await;
    assert_eq!(w.failed("stopped", "Stopped", "").await["stages"][1]["phase"], "Succeeded");
    w.ends_clean().await;
    assert_eq!(w.count(Action::Created), 5);
}

#[tokio::test]
async fn a_held_source_is_stopped_and_stays_for_its_hold_and_for_its_reader() {
    let w = World::new([pool("p", 9100, 9107).with(discs()).with(json!({"holds": {"max": 3}}))]).await;
    let held = |stage: Value| stage.with(json!({"hold": {"when": "Always", "seconds": 600}}));
    w.add(job("j", [held(timed("a", "p", 0)), held(reader("b", "p", "a"))])).await;
    let stage = w.succeeded("j").await["stages"][0].take();
    assert_contains(stage["holdMessage"].text(), &["stopped rather than paused"]);
    let source = w.proxmox.guest(vmid(&stage)).unwrap();
    assert!(stage["heldUntil"].is_string() && !source.running && source.config["net0"].contains("link_down=1"));

    w.annotate("j", "hold.sandpool.dev/a", "0").await.unwrap();
    let status = w.job_status("j", |status| status["stages"][0]["heldUntil"].is_null()).await;
    assert_eq!(status["stages"][0]["stopped"], true);
    w.annotate("j", "hold.sandpool.dev/b", "0").await.unwrap();
    w.job_status("j", |status| status["stages"][0]["stopped"].is_null()).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn jobs_that_have_a_stopped_vm_cannot_block_each_other() {
    let quota = json!({"sharing": {"default": {"max": 2}}, "warm": 2});
    let pools = [pool("p", 9100, 9101), pool("q", 9200, 9202), pool("shared", 9300, 9307).with(quota)];
    let w = World::new(pools.map(|pool| pool.with(discs()))).await;
    let two_sources = timed("c", "p", 0).with(json!({"disks": [{"from": "a"}, {"from": "b"}]}));
    let shapes = [
        vec![timed("a", "p", 0), reader("b", "p", "a")],
        vec![timed("a", "p", 0), reader("b", "q", "a")],
        vec![timed("a", "q", 0), timed("between", "q", 0), reader("b", "p", "a")],
        vec![timed("a", "q", 0), timed("b", "q", 0), two_sources],
        vec![timed("a", "shared", 0), reader("b", "shared", "a")],
        vec![timed("a", "p", 0)],
    ];
    w.add(job("first", [worker("a", "p"), reader("b", "p", "a")])).await;
    w.running("first", "a").await;
    w.add(job("second", shapes[0].clone())).await;
    w.waiting("second", "SlotsClaimed").await;
    let mut random = fastrand::Rng::with_seed(1);
    for (number, stages) in shapes.iter().cycle().take(30).enumerate() {
        w.add(job(&format!("j{number}"), stages.clone()).with(json!({"priority": random.i8(-2..3)}))).await;
    }
    w.finish("first", "a", "succeeded").await;
    w.all_succeed(32).await;
    w.change_pool("shared", json!({"warm": 0})).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_job_that_has_begun_is_seen_behind_any_queue_and_held_slots_are_not_counted_on() {
    let w = World::new(
        [pool("p", 9100, 9100), pool("q", 9200, 9201).with(json!({"holds": {}}))].map(|pool| pool.with(discs())),
    )
    .await;
    let twice = [timed("a", "p", 0), read_by_worker("b", "q", "a"), timed("c", "p", 0), reader("d", "q", "c")];
    w.add(job("twice", twice)).await;
    w.running("twice", "b").await;
    for number in 0..16 {
        w.add(job(&format!("j{number}"), [timed("a", "p", 0), reader("b", "q", "a")]).with(json!({"priority": 1})))
            .await;
    }
    w.waiting("j15", "PoolExhausted").await;
    w.finish("twice", "b", "succeeded").await;
    w.succeeded("twice").await;
    w.kubectl(&["delete", "aj", "--all"]).await;

    w.add(job("holds", [timed("a", "q", 0).with(json!({"hold": {"when": "Always", "seconds": 600}}))])).await;
    w.succeeded("holds").await;
    w.add(job("needs-both", [timed("a", "q", 0), reader("b", "q", "a")])).await;
    w.waiting("needs-both", "SlotsClaimed").await;
    w.run_job("plain", "q").await;
}

#[tokio::test]
async fn on_local_storage_both_vms_go_on_one_node_or_the_job_is_refused() {
    let w = World::new([]).await;
    w.proxmox.configure(|settings| settings.shared_storage = false);
    w.proxmox.add(Guest::template(9002, "pve2"));
    w.proxmox.add(Guest::template(9003, "pve3"));
    let [one, two, three] = [("pve1", 9000), ("pve2", 9002), ("pve3", 9003)];
    w.add_pool(pool("victims", 9100, 9103).with(on_nodes(&[one, two]))).await;
    w.add_pool(pool("far", 9300, 9300).with(discs()).with(on_nodes(&[three]))).await;
    // The only slot has a warm VM, on a node that is of no use.
    w.add_pool(pool("tools", 9200, 9200).with(discs()).with(on_nodes(&[three, two])).with(json!({"warm": 1}))).await;
    w.pool_status("tools", |status| status["warm"] == 1).await;
    assert_eq!(w.proxmox.guest(9200).unwrap().node, "pve3");

    w.add(job("never", [timed("a", "victims", 0), reader("b", "far", "a")])).await;
    w.failed("never", "InvalidSpec", "no node of pool \"far\" can reach").await;
    w.add(job("j", [timed("a", "victims", 0), reader("b", "tools", "a")])).await;
    let stages = &w.succeeded("j").await["stages"];
    assert_eq!([&stages[0]["node"], &stages[1]["node"]], ["pve2", "pve2"]);

    let mut paused = on_nodes(&[one, two]);
    paused["nodes"][1]["paused"] = json!(true);
    w.change_pool("victims", paused).await;
    w.add(job("later", [timed("a", "victims", 0), reader("b", "tools", "a")])).await;
    w.waiting("later", "DisksUnreachable").await;
    w.change_pool("victims", on_nodes(&[one, two])).await;
    w.succeeded("later").await;
    w.assert_promises();
}

#[tokio::test]
async fn shared_disks_are_read_elsewhere_though_their_node_was_paused_meanwhile() {
    let nodes = |is_paused: bool| json!({"nodes": [{"name": "pve1", "paused": is_paused}]});
    let tools = pool("tools", 9200, 9200).with(discs()).with(json!({"nodes": [{"name": "pve2"}]}));
    let w = World::new([pool("victims", 9100, 9101).with(nodes(false)), tools]).await;
    w.add(job("j", [worker("work", "victims"), reader("b", "tools", "work")])).await;
    w.running("j", "work").await;
    w.change_pool("victims", nodes(true)).await;
    w.pool_status("victims", |status| status["nodes"][0]["state"] == "Paused").await;
    assert_eq!(w.release("j").await["stages"][1]["node"], "pve2");
    w.ends_clean().await;
}

#[tokio::test]
async fn a_job_whose_disks_could_never_be_read_takes_no_vm_and_an_unfit_reader_says_why() {
    let capped = pool("capped", 9200, 9207).with(json!({"sharing": {"default": {"max": 1}}}));
    let w = World::new([pool("p", 9100, 9107), pool("one", 9300, 9300), capped].map(|pool| pool.with(discs()))).await;
    let kept = timed("a", "one", 0).with(json!({"keep": true}));
    for (name, stages, cause) in [
        ("later", [reader("a", "p", "b"), timed("b", "p", 0)], "which is no earlier stage"),
        ("kept", [kept, reader("b", "p", "a")], "remove its keep"),
        ("small", [timed("a", "one", 0), reader("b", "one", "a")], "needs 2 slots at once"),
        ("quota", [timed("a", "capped", 0), reader("b", "capped", "a")], "ask for a higher max"),
    ] {
        w.add(job(name, stages).with(json!({"queueTimeoutSeconds": 600}))).await;
        w.failed(name, "InvalidSpec", cause).await;
    }
    assert_eq!(w.count(Action::Created), 0);

    w.proxmox.set_config(9000, "hotplug", Some("network,usb"));
    w.add(job("cold", [timed("a", "p", 0), reader("b", "p", "a")]).with(json!({"backoffLimit": 1}))).await;
    w.failed("cold", "ProvisioningFailed", "add disk to its template's hotplug option").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_restored_database_still_destroys_the_reader_first() {
    let mut w = World::new([pool("p", 9100, 9101).with(discs())]).await;
    w.proxmox.configure(|settings| settings.stop_time = Duration::from_millis(500));
    w.add(job("j", [timed("a", "p", 0), read_by_worker("b", "p", "a")])).await;
    w.running("j", "b").await;
    w.controller.kill();
    w.kubectl(&["delete", "aj", "j"]).await;
    w.execute("SET LOCAL session_replication_role = replica; DELETE FROM vm_pool_leases; DELETE FROM sandpool.stages")
        .await;
    w.controller.restart();
    w.ends_clean().await;
}
