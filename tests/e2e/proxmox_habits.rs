//! What Proxmox's own daemons do, and a client would not expect.

use crate::support::*;
use stack::proxmox::Screen;

#[tokio::test]
async fn a_wrong_shell_fails_the_stage_and_names_the_setting() {
    let w = World::new([pool("p", 9100, 9101).with(json!({"guest": {"shell": "PowerShell"}}))]).await;
    w.add(job("j", [exec("run", "p", "hostname")])).await;
    w.failed("j", "CommandFailed", "cannot start powershell.exe, which spec.guest.shell names").await;
    w.prints(&["why", "j"], 0, &["To do:  Mend", "the pool's spec.guest"]).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn an_output_whose_guest_has_lost_its_shell_is_missing_at_once() {
    let (w, _store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9101).with(posix())).await;
    w.add(job("j", [timed("run", "p", 0).with(json!({"outputs": [output("a", "a")]}))])).await;
    w.failed("j", "OutputMissing", "cannot start /bin/sh").await;
}

#[tokio::test]
async fn a_step_that_keeps_failing_shows_in_the_status_until_it_works() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    w.proxmox.configure(|settings| settings.refused_calls = vec![Call::ExecStatus]);
    w.add(job("j", [exec("run", "p", "sleep 600")])).await;
    w.job_status("j", |status| status["reason"] == "Retrying").await;
    w.prints(&["why", "j"], 0, &["keeps failing", "503", "Mend what the message names"]).await;
    w.proxmox.configure(|settings| settings.refused_calls.clear());
    assert_eq!(w.job_status("j", |status| status["reason"].is_null()).await["phase"], "Running");
}

#[tokio::test]
async fn an_agent_that_forgets_every_command_is_named_and_one_refusal_loses_nothing() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", json!({})).await;
    let script = "touch began; until [ -e end ]; do sleep 0.1; done";
    w.add(job("j", [sh("once", script), sh("always", &script.replace("began", "again").replace("end", "never"))]))
        .await;
    let forgotten = || Fault::Refuse(500, "Agent error: PID ld does not exist".into());
    let has_made = async |name| until("the command", async || w.work_dir().join(name).exists().then_some(())).await;

    has_made("began").await;
    w.proxmox.inject(Call::Exec, Fault::Refuse(596, "Broken pipe".into()), 1);
    w.proxmox.inject(Call::ExecStatus, forgotten(), 10_000);
    let status = w.job_status("j", |status| status["reason"] == "Retrying").await;
    assert_contains(status["message"].text(), &["forgets each command"]);
    w.proxmox.clear_faults();
    std::fs::write(w.work_dir().join("end"), "").unwrap();

    has_made("again").await;
    w.proxmox.inject(Call::Exec, Fault::Refuse(596, "Broken pipe".into()), 3);
    w.proxmox.inject(Call::ExecStatus, forgotten(), 1);
    w.failed("j", "ResultLost", "596").await;
}

#[tokio::test]
async fn no_body_is_sent_that_would_be_refused_and_the_pool_can_still_go() {
    let (w, _store) = World::with_bare_pool(false).await;
    w.upload("default", b"x").await.unwrap();
    w.change_pool("p", json!({"guest": {"discStorage": "noiso"}})).await;
    w.add(echo_job("j", b"x")).await;
    assert_eq!(w.pool_holds("p", "Stalled").await["reason"], "DiscStorageUnusable");
    let findings = ["discStorage on pve1", "does not have the content \"iso\"", "a storage for iso alone"];
    w.prints(&["doctor", "-n", "sandpool"], 1, &findings).await;
    assert_eq!((w.proxmox.calls(Call::Upload), w.proxmox.abandoned_uploads()), (0, 0));

    // The privileges go between the look at the storage and the upload.
    let proxmox = w.proxmox.clone();
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, _, _| {
        if call == Call::Upload {
            proxmox.configure(|settings| {
                settings.denied = ["Datastore.AllocateTemplate", "Datastore.Allocate"].map(Into::into).into()
            });
        }
        stack::proxmox::Verdict::Proceed
    })));
    w.change_pool("p", discs()).await;
    let names_it =
        |c: &Value| c["reason"] == "TokenRefused" && c["message"].text().contains("Datastore.AllocateTemplate");
    w.pool_status("p", |status| status.holds("Stalled").is_some_and(names_it)).await;
    w.resyncs().await;
    assert_eq!((w.proxmox.calls(Call::Upload), w.count(Action::Created)), (1, 1));
    w.proxmox.set_observer(None);
    w.delete_job("j").await;
    w.delete_pool("p").await;
    w.pool_gone("p").await;
}

#[tokio::test]
async fn the_vmid_that_has_rested_longest_is_taken_and_rests_before_it_starts() {
    let stack = Stack::start(BINARY).await;
    stack.proxmox.configure(|settings| settings.cleanup_time = Duration::from_secs(2));
    let w = World {
        controller: stack.install_with(|command| _ = command.env_remove("SANDPOOL_VMID_REST_SECONDS")).await,
        stack,
    };
    // A warm VM that is retired has had no lease, but its vmid has to rest all the same.
    w.add_pool(pool("p", 9100, 9101).with(json!({"warm": 1}))).await;
    w.pool_status("p", |status| status["warm"] == 1).await;
    w.change_pool("p", json!({"warm": 0})).await;
    for (name, expected) in [("a", 9101), ("b", 9100), ("c", 9101)] {
        w.ends_clean().await;
        assert_eq!(vmid(&w.run_job(name, "p").await), expected);
    }
    for vmid in [9100, 9101] {
        let record = w.proxmox.record();
        let mut power = record
            .iter()
            .filter(|entry| entry.vmid == vmid && matches!(entry.action, Action::Started | Action::Stopped));
        let (stopped, started) = (power.nth(1).unwrap(), power.next().unwrap());
        assert!(started.at.duration_since(stopped.at).as_secs() >= 5, "{stopped:?} {started:?}");
    }
}

#[tokio::test]
async fn a_tag_that_its_bridge_cannot_carry_is_named_by_the_job_and_by_doctor() {
    let on = |bridge: &str| json!({"isolation": {"networks": [{"bridge": bridge, "vlan": 66}]}});
    let w = World::new([]).await;
    w.proxmox.set_config(9000, "net0", Some("virtio,bridge=vmbr9,tag=66"));
    w.add_pool(pool("p", 9100, 9101).with(on("vmbr9"))).await;
    w.prints(
        &["doctor", "-n", "sandpool"],
        1,
        &["FAULT    pool p: bridge vmbr9 on pve1 has no port and is not VLAN-aware"],
    )
    .await;
    w.add(job("j", [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))).await;
    w.failed("j", "ProvisioningFailed", "no physical interface on bridge 'vmbr9'; the node must").await;

    w.proxmox.set_config(9000, "net0", Some("virtio,bridge=vmbr8,tag=66"));
    w.change_pool("p", on("vmbr8")).await;
    w.run_job("aware", "p").await;
    w.prints(&["doctor", "-n", "sandpool"], 0, &["ok       pool p: bridge vmbr8"]).await;

    w.proxmox.set_config(9000, "net0", Some("virtio,bridge=lab,tag=66"));
    w.change_pool("p", on("lab")).await;
    w.prints(&["doctor", "-n", "sandpool"], 1, &["bridge lab on pve1 is missing or closed", "--zone"]).await;
}

#[tokio::test]
async fn the_cure_for_a_lock_on_a_running_vm_works() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let vmid = w.lease("j", "p").await;
    w.proxmox.set_config(vmid, "lock", Some("snapshot"));
    w.release("j").await;
    let message = w.blocked("p", vmid, "StuckLock").await;
    assert!(message.contains("cannot be stopped if it runs") && message.ends_with(": qm unlock 9100"), "{message}");
    w.proxmox.set_config(vmid, "lock", None);
    w.ends_clean().await;
}

async fn screen_size(w: &World) -> (u32, u32) {
    let png = w.access("GET", "/namespaces/default/analysisjobs/j/screenshot", Vec::new()).await.unwrap();
    png::Decoder::new(std::io::Cursor::new(png)).read_info().unwrap().info().size()
}

#[tokio::test]
async fn screenshots_at_once_all_succeed_whatever_the_screens_width() {
    let (w, _store) = World::with_bare_pool(false).await;
    w.proxmox.configure(|settings| settings.screen = Screen { width: 1366, height: 8, ..settings.screen });
    w.lease("j", "p").await;
    assert_eq!(futures::future::join_all((0..20).map(|_| screen_size(&w))).await, [(1366, 8); 20]);
    assert_eq!(w.proxmox.calls(Call::VncProxy), 20);

    // Another replica spoils the ticket, and more often than any other failure would be borne.
    w.proxmox.inject(Call::VncSocket, Fault::Refuse(401, "permission denied - invalid vnc ticket".into()), 6);
    assert_eq!((screen_size(&w).await, w.proxmox.calls(Call::VncProxy)), ((1366, 8), 27));
}

#[tokio::test]
async fn a_real_screen_of_1400_pixels_is_seen() {
    let Some(w) = crate::screens::with_real_guest().await else { return };
    let vmid = w.lease("j", "p").await;
    w.proxmox.set_paused(vmid, true).await;
    w.proxmox.set_screen_size(vmid, 1400, 1050).await;
    // QEMU looks at its graphics card only while someone is connected.
    until("the new size", async || (screen_size(&w).await == (1400, 1050)).then_some(())).await;
    assert_eq!(screen_size(&w).await, (1400, 1050));
}

#[tokio::test]
async fn a_job_is_told_the_addresses_that_its_vm_has_at_hand_over() {
    let w = World::new([]).await;
    w.proxmox
        .configure(|settings| (settings.guests_have_ipv6, settings.address_time) = (true, Duration::from_secs(3600)));
    w.add_pool(pool("p", 9100, 9101).with(json!({"warm": 1, "readiness": {"until": "Address"}}))).await;
    w.pool_status("p", |status| status["warm"] == 1).await;
    w.proxmox.configure(|settings| settings.address_time = Duration::ZERO);
    let addresses = w.run_job("j", "p").await["addresses"].take();
    assert!(
        addresses[0]["ip"].text().starts_with("10.") && addresses[1]["ip"].text().starts_with("2001:"),
        "{addresses}"
    );
}

#[tokio::test]
async fn idle_pools_share_what_they_ask_proxmox() {
    let stack = Stack::start(BINARY).await;
    let w = World {
        controller: stack.install_with(|command| _ = command.env("SANDPOOL_RESYNC_SECONDS", "4")).await,
        stack,
    };
    for number in 0..40 {
        w.add(pool(&format!("p{number}"), 9100 + number, 9100 + number).with(discs())).await;
    }
    w.until_true("SELECT count(*) = 40 FROM sandpool.pools WHERE not_ready IS NULL").await;
    let surveys = async || {
        let metrics = w.controller.metrics().await;
        let counted = metrics
            .lines()
            .find_map(|line| line.strip_prefix(r#"sandpool_reconciles_total{loop="survey",result="ok"} "#));
        counted.unwrap().parse::<u64>().unwrap()
    };
    let (before, requests) = (surveys().await, w.proxmox.requests());
    until("three rounds", async || (surveys().await >= before + 120).then_some(())).await;
    let requests = w.proxmox.requests() - requests;
    assert!(requests < 60, "120 surveys made {requests} requests");
    let open_files = std::fs::read_dir(format!("/proc/{}/fd", w.controller.pid())).unwrap().count();
    assert!(open_files < 120, "40 pools hold {open_files} files open");
}
