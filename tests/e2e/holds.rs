//! Holds: a VM outlasts its stage, cut off, within its pool's limits.

use crate::screens::{Console, with_real_guest};
use crate::support::*;

fn failing(name: &str, seconds: u32) -> Value {
    job(name, [exec("run", "p", "exit 1").with(json!({"hold": {"seconds": seconds}}))])
}

async fn fail(w: &World, name: &str, seconds: u32) -> Value {
    w.add(failing(name, seconds)).await;
    w.failed(name, "CommandFailed", "code 1").await["stages"][0].take()
}

fn held_until(stage: &Value) -> jiff::Timestamp {
    stage["heldUntil"].text().parse().unwrap_or_else(|_| panic!("not held: {stage}"))
}

#[tokio::test]
async fn a_held_real_guest_is_silent_shows_its_last_state_and_goes_on_time() {
    let Some(mut w) = with_real_guest().await else { return };
    // A red screen with no cursor, and packets for as long as it runs. A busy guest's keyboard has room for few keys,
    // so what is to be typed later has a short name.
    let script = r"echo 'arping -c 3 -I eth0 192.0.2.254; echo tried >/dev/ttyS0' >/bin/t; chmod +x /bin/t
        printf '\033[?25l\033[41m\033[2J' >/dev/tty1; (arping -I eth0 192.0.2.254 >/dev/null 2>&1 &); sleep 3; exit 1";
    w.add(job("j", [sh("run", script).with(json!({"hold": {"seconds": 3600}}))])).await;
    let stage = w.finished_or("j", |_| false).await["stages"][0].take();
    held_until(&stage);
    let vm = w.proxmox.guest(vmid(&stage)).unwrap();
    let traffic = w.proxmox.traffic(vm.instance);
    assert!(vm.paused && traffic > 100, "{traffic}");

    w.controller.restart();
    w.access_available().await;
    let console = Console::open(&w, &["console", "j"]).await;
    until("the VM to wake", async || (!w.proxmox.guest(vm.vmid)?.paused).then_some(())).await;
    let typed = ["capture", "seen.png", "type", "t", "key", "enter"];
    assert!(console.drive(&w, &console.password, &typed).await);
    let colour = "from PIL import Image\nimport sys\nprint(Image.open(sys.argv[1]).getpixel((300, 300))[:3])";
    assert_eq!(
        w.run("python3", &["-c", colour, w.dir.join("seen.png").to_str().unwrap()], "").await.stdout,
        "(170, 0, 0)\n"
    );
    until("the guest to try", async || w.proxmox.serial_output(vm.instance).contains("tried").then_some(())).await;
    assert_eq!(w.proxmox.traffic(vm.instance), traffic);

    w.prints(&["hold", "j", "--for", "8s"], 0, &["held for 8s from now"]).await;
    let end = held_until(
        &w.job_status("j", |status| status["stages"][0]["heldUntil"] != stage["heldUntil"]).await["stages"][0],
    );
    w.ends_clean().await;
    let stopped = w.proxmox.record().into_iter().find(|entry| entry.action == Action::Stopped).unwrap();
    assert!(stopped.at >= end && stopped.cards[0].starts_with(&vm.config["net0"]), "{stopped:?}");
}

#[tokio::test]
async fn a_hold_that_cannot_be_made_says_why() {
    let w = World::new([pool("p", 9100, 9102)]).await;
    let refused = async |name: &str, why: &str| {
        let stage = fail(&w, name, 600).await;
        assert!(stage["heldUntil"].is_null() && stage["holdMessage"].text().contains(why), "{stage}");
    };
    refused("not-allowed", "allows no holds; set its spec.holds").await;
    assert_contains(&w.event("HoldRefused").await, &["is not held"]);
    w.change_pool("p", json!({"holds": {"max": 1, "maxSeconds": 300}})).await;

    w.proxmox.configure(|settings| settings.denied = vec!["VM.Config.Network".into()]);
    refused("no-right", "VM.Config.Network").await;
    w.proxmox.configure(|settings| settings.denied.clear());
    w.change_pool("p", json!({"isolation": {"allow": ["net1", "hostpci0"]}})).await;
    for (name, key, value, why) in [
        ("nat", "net1", "e1000=BC:24:11:00:00:02", "net1 cannot be unplugged"),
        ("pci", "hostpci0", "mapping=nic", "hostpci0 may be a network card"),
    ] {
        w.proxmox.set_config(9000, key, Some(value));
        refused(name, why).await;
        w.proxmox.set_config(9000, key, None);
    }

    assert_contains(fail(&w, "first", 600).await["holdMessage"].text(), &["cut to 300 seconds"]);
    refused("beyond-max", "is at its spec.holds.max of 1").await;
    w.change_pool("p", json!({"holds": {"max": 9}})).await;
    held_until(&fail(&w, "second", 200).await);
    refused("last", "the last slot").await;
    w.pool_status("p", |status| status["held"] == 2 && status["leased"] == 2).await;
    assert_contains(&w.controller.metrics().await, &[r#"sandpool_pool_slots{pool="p",state="held"} 2"#]);

    w.controller.kill();
    w.delete_job("first").await;
    let mut w = w;
    w.controller.restart();
    w.prints(&["release", "second", "--dry-run"], 0, &["This would destroy 1 VM."]).await;
    w.prints(&["release", "second", "--yes"], 0, &["held until", "second: hold ended"]).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_job_goes_on_past_a_hold_and_its_time_to_live_waits() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9101).with(json!({"holds": {}}))).await;
    w.add(job("j", [worker("work", "p"), timed("next", "p", 0)]).with(json!({"ttlSecondsAfterFinished": 0}))).await;
    let held = vmid(&w.running("j", "work").await);
    w.prints(&["hold", "j", "--for", "3d"], 1, &["for at most 24h0m"]).await;
    w.prints(&["hold", "j", "--for", "2h"], 0, &["once the stage has ended"]).await;
    let stages = w.release("j").await["stages"].take();
    assert!(vmid(&stages[1]) != held && w.proxmox.guest(held).unwrap().paused);
    assert_contains(&w.event("VmHeld").await, &[&format!("VM {held} of stage \"work\" is held until")]);

    w.prints(&["screenshot", "j", w.dir.join("held.png").to_str().unwrap()], 0, &["Saved"]).await;
    w.resyncs().await;
    assert!(w.proxmox.guest(held).unwrap().paused);
    let _console = Console::open(&w, &["console", "j"]).await;
    assert_contains(&w.event("ConsoleOpened").await, &["admin opened the console"]);
    w.prints(&["status", "p"], 0, &["held until", "console by admin"]).await;
    w.prints(&["why", "j"], 0, &["is held until", "admin opened the console"]).await;
    w.prints(&["release", "--vmid", &held.to_string(), "--yes"], 0, &["hold ended"]).await;
    until("the time to live", async || w.job("j").await.is_null().then_some(())).await;
    w.prints(&["history"], 0, &["Succeeded, held from", "console by admin"]).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn releasing_a_job_that_waits_beside_its_held_vm_ends_the_job_too() {
    let w = World::new([pool("p", 9100, 9103).with(json!({"holds": {}}))]).await;
    w.add(pool("closed", 9200, 9200).with(json!({"paused": true}))).await;
    let held = timed("first", "p", 0).with(json!({"hold": {"seconds": 600, "when": "Always"}}));
    w.add(job("j", [held, timed("second", "closed", 0)])).await;
    let vm = vmid(&w.waiting("j", "PoolPaused").await["stages"][0]).to_string();

    w.prints(&["release", "--vmid", &vm, "--dry-run"], 0, &["This would destroy 1 VM."]).await;
    w.prints(&["release", "j", "--dry-run"], 0, &["This would fail 1 job and destroy 1 VM."]).await;
    w.prints(&["release", "j", "--yes"], 0, &["j: released", "j: hold ended"]).await;
    w.failed("j", "LeaseReleased", "by hand").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn submit_holds_the_vm_of_a_stage_that_fails() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9101).with(discs()).with(json!({"holds": {}}))).await;
    w.prints(
        &["submit", "--hold", &w.file("a", "x"), "--pool", "p", "--wait", "--", "exit", "1"],
        1,
        &["CommandFailed"],
    )
    .await;
    held_until(&w.all_jobs().await[0]["status"]["stages"][0]);
}
