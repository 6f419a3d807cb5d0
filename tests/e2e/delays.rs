//! An outage, a busy node, a forgetful agent or another user only delays evidence.

use crate::support::*;
use stack::sha256;

/// Its VM has `content` on a disc, and a worker says when that is to be read back.
fn reporter(name: &str, content: &str, more: Value) -> Value {
    let files = json!({"inputs": [{"name": "s", "sha256": sha256(content)}], "outputs": [output("back", "/disc/s")]});
    job(name, [worker("work", "p").with(files).with(more)])
}

async fn comes_back(w: &World, name: &str, content: &str) {
    assert_eq!(file(&w.succeeded(name).await["stages"][0], "back")["sha256"], sha256(content));
}

async fn is_paused(w: &World, vmid: u32, paused: bool) {
    let what = format!("VM {vmid} to be {}", if paused { "paused" } else { "running" });
    until(&what, async || w.proxmox.guest(vmid).filter(|guest| guest.paused == paused)).await;
}

#[tokio::test]
async fn an_outage_of_proxmox_uses_none_of_the_guests_time() {
    let (mut w, _store) = World::with_bare_pool(false).await;
    w.upload("default", b"x").await.unwrap();
    w.add(reporter("j", "x", json!({"outputsTimeoutSeconds": 10}))).await;
    let vmid = vmid(&w.running("j", "work").await);
    w.proxmox.configure(|settings| settings.refused_calls = vec![Call::FileRead]);
    w.finish("j", "work", "succeeded").await;
    let status = w.job_status("j", |status| status["reason"].is_string()).await;
    assert_eq!(status["reason"], "OutputsDelayed", "{status}");
    w.prints(&["why", "j"], 0, &["cannot be read yet: Proxmox answered 503", "Releasing it would lose them"]).await;
    assert_eq!(
        w.proxmox.record().iter().find(|entry| entry.action == Action::Paused).map(|entry| entry.vmid),
        Some(vmid)
    );
    w.controller.restart();
    w.proxmox.configure(|settings| settings.refused_calls.clear());
    comes_back(&w, "j", "x").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn stages_that_end_together_take_turns_and_wait_paused() {
    let (w, _store) = World::with_bare_pool(false).await;
    let (content, names) = ("a".repeat((3 << 20) - 1), ["a", "b", "c", "d", "e", "f"]);
    w.upload("default", content.as_bytes()).await.unwrap();
    for name in names {
        w.add(reporter(name, &content, json!({"outputsTimeoutSeconds": 12}))).await;
        w.running(name, "work").await;
    }
    w.proxmox.configure(|settings| settings.read_time = Duration::from_secs(1));
    futures::future::join_all(names.map(|name| w.finish(name, "work", "succeeded"))).await;
    for name in names {
        comes_back(&w, name, &content).await;
    }
    assert!(w.count(Action::Paused) >= 3 && w.count(Action::Resumed) >= 3, "{} pauses", w.count(Action::Paused));
    w.ends_clean().await;
}

#[tokio::test]
async fn slow_uploads_hold_up_neither_evidence_nor_another_namespace() {
    use tokio::io::AsyncWriteExt;
    let (w, _store) = World::with_bare_pool(false).await;
    w.add_namespace("other").await;
    let mut senders = Vec::new();
    for number in 0..8 {
        let content = vec![number; 150_000];
        let path = format!("{}/namespaces/other/files/{}/proxy", stack::ACCESS, sha256(&content));
        let mut kubectl = w.command("kubectl");
        let mut sender =
            kubectl.args(["replace", "--raw", &path, "-f", "-"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
        // It is more than a pipe holds, so kubectl has begun to send when this returns.
        sender.stdin.as_mut().unwrap().write_all(&content).await.unwrap();
        senders.push(sender);
    }
    w.until_true("SELECT count(*) >= 3 FROM sandpool.files WHERE bytes IS NULL").await;
    w.resyncs().await;

    let content = "ab".repeat(300_000);
    w.upload("default", content.as_bytes()).await.unwrap();
    w.add(echo_job("j", content.as_bytes())).await;
    comes_back(&w, "j", &content).await;
    senders.iter_mut().for_each(|sender| sender.stdin = None);
    for mut sender in senders {
        assert!(sender.wait().await.unwrap().success(), "the slow uploads were waited out");
    }
}

#[tokio::test]
async fn a_vm_waits_for_the_store_paused_and_runs_again_if_it_is_kept() {
    let (w, store) = World::with_bare_pool(false).await;
    w.add_pool(pool("q", 9200, 9200)).await;
    w.upload("default", b"x").await.unwrap();
    let mut job = reporter("j", "x", json!({"keep": true})).with(json!({"queueTimeoutSeconds": 600}));
    job["spec"]["stages"].as_array_mut().unwrap().push(worker("next", "q"));
    w.add(job).await;
    let vmid = vmid(&w.running("j", "work").await);
    store.take_away();
    w.finish("j", "work", "succeeded").await;
    is_paused(&w, vmid, true).await;
    store.bring_back();
    w.running("j", "next").await;
    is_paused(&w, vmid, false).await;
    w.finish("j", "next", "succeeded").await;
    comes_back(&w, "j", "x").await;
    w.ends_clean().await;
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn jobs_come_through_on_their_first_vm_though_the_agent_misses_calls() {
    let (w, _store) = World::with_store(false).await;
    w.proxmox.configure(|settings| settings.agent_timeout = Duration::from_millis(200));
    // These guests share one folder, so they take turns.
    w.add_shell_pool("Posix", discs().with(range(9100, 9100)).with(json!({"warm": 1}))).await;
    w.proxmox.configure(|settings| (settings.agent_misses, settings.agent_loss) = (0.07, 0.02));
    let content = "a".repeat(3 << 20);
    let files = json!({"inputs": [{"name": "s", "sha256": w.upload("default", content.as_bytes()).await.unwrap()}], "outputs": [output("back", "s")]});
    for number in 0..30 {
        w.add(job(&format!("j{number}"), [sh("run", "true").with(files.clone())]).with(json!({"backoffLimit": 0})))
            .await;
    }
    for job in w.all_succeed(30).await {
        assert_eq!(file(&job["status"]["stages"][0], "back")["sha256"], sha256(&content));
    }
    assert_eq!(w.rows("SELECT DISTINCT reason FROM sandpool.lease_history").await, json!([["Succeeded"]]));
}

#[tokio::test]
async fn a_missed_ping_does_not_start_a_file_again() {
    let (w, _store) = World::with_bare_pool(false).await;
    let content = "a".repeat((4 << 20) - 1);
    w.upload("default", content.as_bytes()).await.unwrap();
    w.add(reporter("j", &content, json!({}))).await;
    w.running("j", "work").await;
    w.proxmox.configure(|settings| settings.read_time = Duration::from_secs(1));
    w.finish("j", "work", "succeeded").await;
    until("a second piece", async || (w.proxmox.calls(Call::FileRead) >= 2).then_some(())).await;
    w.proxmox.inject(Call::FileRead, Fault::Refuse(500, "QEMU guest agent is not running".into()), 1);
    comes_back(&w, "j", &content).await;
    assert_eq!(w.proxmox.calls(Call::FileRead), 5);
}

#[tokio::test]
async fn a_guest_that_its_host_has_halted_is_not_blamed_for_its_silence() {
    let (w, _store) = World::with_bare_pool(false).await;
    w.proxmox.configure(|settings| settings.agent_timeout = Duration::from_millis(500));
    w.upload("default", b"x").await.unwrap();
    w.add(reporter("j", "x", json!({"outputsTimeoutSeconds": 1}))).await;
    let vmid = vmid(&w.running("j", "work").await);
    w.proxmox.halt_for_io_error(vmid).await;
    w.finish("j", "work", "succeeded").await;
    let status = w.job_status("j", |status| status["reason"].is_string()).await;
    assert_contains(status["message"].text(), &["cannot be read yet", "io-error"]);
    w.proxmox.set_paused(vmid, false).await;
    comes_back(&w, "j", "x").await;
}

#[tokio::test]
async fn frames_that_an_outage_has_cost_are_owned_up_to() {
    let (w, store) = World::with_bare_pool(false).await;
    w.add(job("j", [worker("work", "p").with(json!({"screenshots": {"everySeconds": 1}}))])).await;
    w.until_true("SELECT count(*) > 0 FROM sandpool.evidence WHERE output IS NULL").await;
    store.take_away();
    w.proxmox.configure(|settings| settings.screen.shade = 9);
    w.until_true("SELECT count(frames_gap) = 1 FROM sandpool.stages").await;
    store.bring_back();
    let stage = w.release("j").await["stages"][0].take();
    assert_contains(file(&stage, "screenshots")["incomplete"].text(), &["frames were missed", "file store was down"]);
}
