//! Who gets the next VM when clones, memory or nodes are scarce.

use crate::support::*;

fn served(w: &World) -> Vec<String> {
    let record = w.proxmox.record();
    let mut jobs: Vec<String> =
        record.iter().filter_map(|e| Some(stack::judge::stamp(&e.description)?.split('/').nth(1)?.into())).collect();
    jobs.dedup();
    jobs
}

fn one_operation() -> Value {
    json!({"proxmox": {"maxConcurrentOperations": 1}})
}

#[tokio::test]
async fn in_a_cold_pool_the_next_clone_goes_to_the_highest_priority() {
    let w = World::new([pool("p", 9100, 9149).with(one_operation())]).await;
    w.proxmox.hang(Call::Clone, "pve1");
    w.add(job("first", [worker("work", "p")])).await;
    until("the first clone", async || (w.proxmox.calls(Call::Clone) == 1).then_some(())).await;
    for n in 0..30 {
        w.add(job(&format!("j{n}"), [worker("work", "p")])).await;
    }
    w.add(job("urgent", [worker("work", "p")]).with(json!({"priority": 1}))).await;
    w.until_true("SELECT count(*) = 32 FROM sandpool.stages").await;
    let shown = w.job_status("j29", |status| status["phase"].is_string()).await;
    w.proxmox.end_hangs();
    let urgent = w.proxmox.guest(vmid(&w.running("urgent", "work").await)).unwrap();
    assert_eq!(w.proxmox.clones().iter().filter(|vm| vm.instance < urgent.instance).count(), 1, "{:?}", served(&w));
    assert_eq!([&shown["phase"], &shown["reason"]], ["Queued", "PoolBusy"]);
}

#[tokio::test]
async fn clones_and_destroys_take_turns() {
    let w = World::new([pool("p", 9100, 9149).with(one_operation())]).await;
    for n in 0..8 {
        w.lease(&format!("old{n}"), "p").await;
    }
    w.proxmox.hang(Call::Clone, "pve1");
    for n in 0..8 {
        w.add(job(&format!("new{n}"), [worker("work", "p")])).await;
    }
    until("a clone", async || (w.proxmox.calls(Call::Clone) == 9).then_some(())).await;
    for n in 0..8 {
        w.release(&format!("old{n}")).await;
    }
    until("the old VMs to stop", async || (w.count(Action::Stopped) == 8).then_some(())).await;
    w.resyncs().await;
    let before = w.proxmox.record().len();
    w.proxmox.end_hangs();
    let done = async || (w.count(Action::Created) == 16 && w.count(Action::Destroyed) == 8).then_some(());
    until("all of both", done).await;
    let letter = |entry: &stack::proxmox::Entry| match entry.action {
        Action::Created => Some('c'),
        Action::Destroyed => Some('d'),
        _ => None,
    };
    let order: String = w.proxmox.record()[before..].iter().filter_map(letter).collect();
    assert!(!order.contains("cccc") && !order.contains("dddd"), "{order}");
}

#[tokio::test]
async fn a_job_that_fits_nowhere_holds_up_no_warm_vm_and_a_pool_without_room_says_so() {
    let stack = Stack::start_with(BINARY, &[("pve1", 8192)]).await;
    stack.proxmox.add(Guest::vm(500, "pve1").with("memory", 2048));
    stack.proxmox.add(Guest::template(9002, "pve1").with("memory", 7168));
    stack.proxmox.add(Guest::template(9003, "pve1").with("memory", 64));
    let template = |vmid: u32| json!({"template": {"vmid": vmid}});
    let w = World::on(
        stack,
        [pool("large", 9100, 9199).with(template(9002)), pool("small", 9200, 9207).with(template(9003))],
    )
    .await;
    for n in 0..60 {
        w.add(job(&format!("j{n}"), [timed("run", "large", 0)])).await;
    }
    w.waiting("j59", "NodesFull").await;
    w.change_pool("small", json!({"warm": 3})).await;
    w.pool_status("small", |status| status["warm"] == 3).await;
    w.pool_status("large", |status| status.holds("Ready").is_some_and(|ready| ready["reason"] == "NodesFull")).await;
    // They wait in the queue, where they cost nothing, and not in slots, each of which would look at all the others.
    assert_eq!(w.value("SELECT count(*) FROM vm_pool_leases WHERE status = 'leased'").await, 0);
    w.proxmox.remove(500);
    w.succeeded("j0").await;
}

#[tokio::test]
async fn hand_overs_that_hang_on_one_node_delay_no_other_pool() {
    let w = World::new([]).await;
    w.add_pool(pool("stuck", 9100, 9111).with(json!({"warm": 12, "nodes": [{"name": "pve2"}]}))).await;
    w.add_pool(pool("p", 9200, 9200)).await;
    w.pool_status("stuck", |status| status["warm"] == 12).await;
    w.proxmox.hang(Call::WriteConfig, "pve2");
    for n in 0..12 {
        w.add(job(&format!("j{n}"), [timed("run", "stuck", 0)])).await;
    }
    until("the hand-overs to hang", async || (w.proxmox.calls(Call::WriteConfig) >= 8).then_some(())).await;
    w.run_job("elsewhere", "p").await;
    let timed_out = r#"call="write_config",outcome="unknown""#;
    assert!(!w.controller.metrics().await.contains(timed_out), "the job waited until a hand-over gave up");
    w.proxmox.end_hangs();
    w.all_succeed(13).await;
}
