//! Leased VLANs and gateways, with no real guests. `judge` checks that no VLAN ever has two stages' VMs.

use crate::support::*;
use stack::manifests::private;

/// Has the pools `p` and `g`, whose guests run this machine's programs.
async fn world(tags: u32, gateways: u32) -> (World, stack::FileStore) {
    let (w, store) = World::with_store(false).await;
    let mut template = Guest::template(9002, "pve1").parked();
    template.runs = Runs::HostPrograms;
    w.proxmox.add(template);
    for (name, min, max) in [("p", 9100, 9107), ("g", 9200, 9199 + gateways)] {
        let spec = json!({"template": {"vmid": 9002}, "guest": {"shell": "Posix", "workDir": w.dir.join(name), "discStorage": "discs"}});
        w.add_pool(pool(name, min, max).with(spec).with(private(100, 99 + tags))).await;
    }
    (w, store)
}

fn with_gateway(stage: Value, more: Value) -> Value {
    let stop = ["sh", "-c", "echo seen >capture"];
    stage
        .with(
            json!({"gateway": {"pool": "g", "start": ["true"], "stop": stop, "outputs": [output("pcap", "capture")]}}),
        )
        .with(json!({"gateway": more}))
}

fn card(w: &World, vmid: &Value) -> String {
    w.proxmox.guest(vmid.as_u64().unwrap() as u32).unwrap().config["net0"].clone()
}

#[tokio::test]
async fn each_vm_has_a_tag_of_its_own_until_it_is_gone_and_warm_vms_give_theirs_up() {
    let (w, _store) = world(2, 2).await;
    w.change_pool("g", json!({"warm": 2})).await;
    w.pool_status("g", |status| status["warm"] == 2 && status["freeVlans"] == 0).await;
    let (first, second) = (w.lease("first", "p").await, w.lease("second", "p").await);
    w.add(job("third", [worker("work", "p")])).await;
    w.waiting("third", "VlansExhausted").await;
    w.prints(&["why", "third"], 0, &["no tag is free", "widen"]).await;
    w.pool_status("p", |status| status.holds("Ready").is_some_and(|ready| ready["reason"] == "VlansExhausted")).await;
    assert_contains(&w.controller.metrics().await, &[r#"sandpool_pool_free_vlans{pool="p"} 0"#]);

    w.proxmox.set_config(first, "lock", Some("migrate"));
    let tag = w.release("first").await["stages"][0]["vlan"].take();
    w.blocked("p", first, "StuckLock").await;
    w.waiting("third", "VlansExhausted").await;
    w.proxmox.set_config(first, "lock", None);
    assert_eq!(w.running("third", "work").await["stages"][0]["vlan"], tag);
    w.assert_promises();

    w.proxmox.set_config(second, "net0", Some(&format!("virtio=BC:24:11:00:00:01,bridge=vmbr8,tag={tag}")));
    w.failed("second", "IsolationBroken", &format!("in VLAN {tag}, and must have tag=")).await;
}

#[tokio::test]
async fn a_gateway_joins_its_stage_before_that_begins_and_its_outputs_become_the_stages() {
    let (w, _store) = world(9, 2).await;
    let gateway = json!({"inputs": [{"name": "rules", "text": "all\n"}], "start": ["cp", "rules", "log"], "stop": ["sh", "-c", "echo stopped >>log"], "outputs": [output("log", "log")]});
    let next = sh("read", "cat log")
        .with(json!({"inputs": [{"name": "log", "from": "work/log"}], "disks": [{"from": "work"}]}));
    w.add(job("j", [with_gateway(worker("work", "p"), gateway), next])).await;
    let stage = w.running("j", "work").await["stages"][0].take();
    for vmid in [&stage["vmid"], &stage["gatewayVmid"]] {
        assert!(card(&w, vmid).ends_with(&format!(",bridge=vmbr8,tag={}", stage["vlan"])), "{}", card(&w, vmid));
    }
    assert!(w.dir.join("g/log").exists() && stage["addresses"][0]["ip"].is_string());
    let cards = w.proxmox.record().into_iter().filter(|entry| entry.vmid == vmid(&stage)).flat_map(|entry| entry.cards);
    assert!(cards.into_iter().any(|card| card.contains("link_down=1") && !card.contains("4094")));
    w.prints(&["status", "g"], 0, &["gateway", "default/j"]).await;
    w.prints(&["release", "j", "--dry-run"], 0, &["work/log", "destroy 2 VMs"]).await;

    w.finish("j", "work", "succeeded").await;
    assert_eq!(w.succeeded("j").await["stages"][1]["output"]["stdout"], "all\nstopped\n");
    w.ends_clean().await;
    w.pool_status("g", |status| status["freeVlans"] == 9).await;
    assert_eq!(
        w.rows("SELECT pool, reason FROM sandpool.lease_history WHERE stage = 'work' ORDER BY pool").await,
        json!([["g", "Succeeded"], ["p", "Succeeded"]])
    );
}

#[tokio::test]
async fn a_gateway_that_cannot_start_is_replaced_and_one_that_dies_costs_its_capture() {
    let (w, _store) = world(9, 4).await;
    let once_only = json!({"start": ["sh", "-c", "[ -e tried ] || { : >tried; exit 1; }"], "stop": ["sh", "-c", "echo some >capture; echo it was cut; exit 3"]});
    w.add(job("second-try", [with_gateway(timed("run", "p", 0), once_only)])).await;
    let stage = &w.succeeded("second-try").await["stages"][0];
    assert_contains(file(stage, "pcap")["incomplete"].text(), &["exited with code 3: it was cut"]);
    let never = with_gateway(sh("run", ": >ran"), json!({"start": ["sh", "-c", "echo no card; exit 1"]}));
    w.add(job("never", [never]).with(json!({"backoffLimit": 1}))).await;
    w.failed("never", "ProvisioningFailed", "could not start as a gateway: sh exited with code 1: no card").await;
    assert!(!w.dir.join("p/ran").exists());

    for (name, cause) in
        [("off", "the gateway did not deliver it: the VM was powered off"), ("gone", "the gateway was gone")]
    {
        w.add(job(name, [with_gateway(worker("work", "p"), json!({}))])).await;
        let gateway = w.running(name, "work").await["stages"][0]["gatewayVmid"].as_u64().unwrap() as u32;
        if name == "off" {
            w.proxmox.power_off(gateway);
        } else {
            w.proxmox.remove(gateway);
            w.until_true("SELECT count(*) = 1 FROM sandpool.lease_history WHERE reason = 'VmLost'").await;
        }
        w.finish(name, "work", "succeeded").await;
        w.failed(name, "OutputMissing", cause).await;
    }
    w.ends_clean().await;
}

#[tokio::test]
async fn a_gateway_whose_card_cannot_be_moved_is_never_used() {
    let (w, _store) = world(9, 1).await;
    for name in ["p", "g"] {
        w.change_pool(name, json!({"warm": 1})).await;
        w.pool_status(name, |status| status["warm"] == 1).await;
    }
    w.proxmox.configure(|settings| settings.vlan_filtering = false);
    w.add(job("j", [with_gateway(timed("run", "p", 0), json!({}))]).with(json!({"backoffLimit": 0}))).await;
    w.failed("j", "ProvisioningFailed", "no physical interface on bridge").await;
    w.assert_promises();
}

#[tokio::test]
async fn with_two_gateways_twenty_jobs_finish_within_their_quota() {
    let (w, _store) = world(6, 2).await;
    w.change_pool("g", json!({"sharing": {"default": {"max": 1}}, "paused": true})).await;
    w.add_namespace("other").await;
    w.add(job("first", [with_gateway(worker("work", "p"), json!({}))])).await;
    w.waiting("first", "GatewayUnavailable").await;
    w.change_pool("g", json!({"paused": false})).await;
    w.running("first", "work").await;
    w.add(job("second", [with_gateway(timed("run", "p", 0), json!({}))])).await;
    w.waiting("second", "GatewayUnavailable").await;
    w.prints(&["why", "second"], 0, &["pool \"g\" has no gateway", "sandpool status g"]).await;
    w.run_job("needs-none", "p").await;

    for number in 0..18 {
        let name = format!("{}/j{number}", ["default", "other"][number % 2]);
        let stages = [
            with_gateway(timed("run", "p", 0), json!({"outputs": []})),
            timed("read", "g", 0).with(json!({"disks": [{"from": "run"}]})),
        ];
        w.add(
            job(&name, stages.into_iter().take(if number % 3 == 0 { 2 } else { 1 }))
                .with(json!({"priority": number % 3})),
        )
        .await;
    }
    w.finish("first", "work", "succeeded").await;
    w.all_succeed(21).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_restored_database_gives_no_tag_of_a_vm_that_it_has_forgotten() {
    let (mut w, _store) = world(3, 1).await;
    let backup = w.back_up_database().await;
    w.add(job("forgotten", [with_gateway(worker("work", "p"), json!({}))])).await;
    let stage = w.running("forgotten", "work").await["stages"][0].take();
    w.controller.kill();
    // The gateway outlasts its stage's VM, and so must the tag that they shared.
    let gateway = stage["gatewayVmid"].as_u64().unwrap() as u32;
    w.proxmox.set_config(gateway, "lock", Some("migrate"));
    for name in ["a", "b", "c"] {
        w.add(job(name, [worker("work", "p")])).await;
    }
    w.restore_database(&backup).await;
    w.controller.restart();
    w.failed("forgotten", "VmLost", "restored").await;
    // A new leader queues the three at the same time, so any of them may be the one that is left.
    let left = until("two jobs to run and one to wait", async || {
        let jobs = w.all_jobs().await;
        let running = jobs.iter().filter(|job| job["status"]["phase"] == "Running").count();
        jobs.into_iter().find(|job| running == 2 && job["status"]["reason"] == "VlansExhausted")
    })
    .await;
    w.proxmox.set_config(gateway, "lock", None);
    assert_eq!(w.running(left["metadata"]["name"].text(), "work").await["stages"][0]["vlan"], stage["vlan"]);
    w.assert_promises();
}

#[tokio::test]
async fn what_would_join_private_networks_or_keep_a_gateway_apart_is_refused() {
    let (w, _store) = world(9, 1).await;
    let shared = json!({"isolation": {"networks": [{"bridge": "vmbr8", "vlan": 7}]}});
    let both = pool("both", 9300, 9300).with(private(100, 101)).with(shared.clone());
    assert_contains(&w.create(both).await.unwrap_err(), &["cannot also be a shared network"]);
    let intruder = pool("intruder", 9300, 9300).with(shared);
    assert_contains(&w.create(intruder).await.unwrap_err(), &["vmbr8 is the private bridge of pool"]);
    assert_contains(&w.create(pool("host", 9300, 9300).with(private(1, 9))).await.unwrap_err(), &["vlans.min"]);

    w.proxmox.add(Guest::template(9004, "pve1").with("net0", "virtio=BC:24:11:00:00:01,bridge=vmbr8"));
    w.add(pool("trunk", 9300, 9300).with(private(100, 101)).with(json!({"template": {"vmid": 9004}}))).await;
    assert_contains(
        w.pool_holds("trunk", "Stalled").await["message"].text(),
        &["with no VLAN tag, and must have tag=4094"],
    );

    w.add_pool(pool("open", 9400, 9400)).await;
    w.add_pool(
        pool("far", 9500, 9500)
            .with(private(100, 101))
            .with(json!({"template": {"vmid": 9002}, "nodes": [{"name": "pve2"}]})),
    )
    .await;
    for (name, cause) in
        [("open", "share no private network"), ("far", "give the pools a node in common"), ("g", "in its own pool")]
    {
        w.add(job(name, [with_gateway(timed("run", name, 0), json!({}))])).await;
        w.failed(name, "InvalidSpec", cause).await;
    }
    assert_eq!(w.count(Action::Created), 0);

    let doctor = ["doctor", "-n", "sandpool"];
    w.prints(&doctor, 1, &["the private bridge vmbr8 on pve1 is VLAN-aware"]).await;
    let spans = json!({"isolation": {"private": {"spansNodes": true}}});
    w.change_pool("far", spans.clone()).await;
    w.prints(&doctor, 1, &["vmbr8 on pve2 has no port, though spansNodes is set"]).await;
    w.change_pool("g", spans).await;
    w.add(job("across", [with_gateway(timed("run", "far", 0), json!({}))])).await;
    assert_eq!(w.succeeded("across").await["stages"][0]["node"], "pve2");
}

#[tokio::test]
async fn held_and_kept_vms_keep_their_tags_and_lose_their_gateways() {
    let (w, _store) = world(9, 1).await;
    w.change_pool("p", json!({"holds": {}})).await;
    let held = with_gateway(timed("a", "p", 0), json!({})).with(json!({"hold": {"when": "Always", "seconds": 600}}));
    let kept = with_gateway(timed("b", "p", 0), json!({})).with(json!({"keep": true}));
    w.add(job("j", [held, kept, worker("c", "g")]).with(json!({"queueTimeoutSeconds": 600}))).await;
    let stages = w.running("j", "c").await["stages"].take();
    assert!(card(&w, &stages[0]["vmid"]).ends_with(&format!("tag={},link_down=1", stages[0]["vlan"])));
    assert!(card(&w, &stages[1]["vmid"]).ends_with(&format!("tag={}", stages[1]["vlan"])));
    w.resyncs().await;
    w.pool_status("p", |status| status["freeVlans"] == 6 && status["leased"] == 2).await;
    w.kubectl(&["delete", "aj", "j"]).await;
    w.ends_clean().await;
}
