//! Real guests: Linux in QEMU, with the real agent.

use crate::support::*;

#[tokio::test]
async fn each_stage_has_a_fresh_disk_and_any_text_arrives_intact() {
    let Some(w) = World::with_real_guests(posix()).await else { return };
    let write = sh("write", "echo secret >note && sync && cat note && pwd && uname -s");
    let words = ["printf", "[%s]", "it's", "\"$(reboot)\" `x` \\", "two\nlines\n", "", "ü", "日本語"];
    let stdin = format!("'\"\n\0ü{}日本語\n\n", "я".repeat(60_000));
    let stages = [
        write,
        sh("read", "test ! -e /var/tmp/sandpool/note"),
        json!({"name": "words", "pool": "p", "exec": {"command": words}}),
        sh("stdin", "wc -c <&0; tail -c 11 /proc/self/fd/0; head -c 6 /proc/self/fd/0 >&2")
            .with(json!({"exec": {"stdin": stdin}})),
    ];
    w.add(job("j", stages)).await;
    let stages = w.succeeded_slowly("j").await["stages"].clone();
    assert_eq!(stages[0]["output"]["stdout"], "secret\n/var/tmp/sandpool\nLinux\n");
    assert_eq!(stages[2]["output"]["stdout"], String::from_iter(words[2..].iter().map(|word| format!("[{word}]"))));
    let output = json!({"stdout": format!("{}\n日本語\n\n", stdin.len()), "stderr": "'\"\n\0ü", "truncated": false});
    assert_eq!(stages[3]["output"], output);
    w.ends_clean().await;
}

#[tokio::test]
async fn without_a_shell_stdin_arrives_intact_and_doctor_times_a_whole_life() {
    let Some(w) = World::with_real_guests(json!({"readiness": {"until": "Address"}})).await else { return };
    let stdin = "'\"\nя ü 日本語\0";
    w.add(job("j", [exec("run", "p", "cat").with(json!({"exec": {"stdin": stdin}}))])).await;
    let stage = &w.succeeded_slowly("j").await["stages"][0];
    assert_eq!(stage["output"]["stdout"], stdin);
    assert_contains(stage["addresses"][0]["ip"].text(), &["192.0.2."]);

    let doctor = w.sandpool(&["doctor", "-n", "sandpool", "--try", "p"]).await;
    let steps = doctor.stdout.lines().filter_map(|line| line.strip_prefix("ok       try p: "));
    let steps: Vec<Vec<&str>> = steps.map(|step| step.split_whitespace().collect()).collect();
    assert_eq!(
        Vec::from_iter(steps.iter().map(|step| step[0])),
        ["clone", "start", "boot", "lease", "command", "destroy"]
    );
    assert!(doctor.code == 0 && steps.iter().all(|step| step[1].ends_with('s')), "{}", doctor.stdout);
    assert_contains(&doctor.stdout, &["hostname printed \"guest\"", "at 192.0.2."]);
    assert_eq!(w.all_jobs().await.len(), 1);
    w.ends_clean().await;
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_guest_that_reboots_powers_off_or_kills_its_agent_loses_its_result_and_leaves_no_vm() {
    let Some(w) = World::with_real_guests(posix()).await else { return };
    for (name, harm, message, seen) in [
        ("reboot", "reboot -f", "the guest has restarted", "Restarted"),
        ("poweroff", "poweroff -f", "the VM was powered off", "PoweredOff"),
        ("agent", "killall -9 qemu-ga", "the guest agent has not answered for 2 seconds", "AgentSilent"),
    ] {
        let script = format!("echo ran >/dev/ttyS0; sync; sleep 1; {harm}; sleep 600");
        w.add(job(name, [sh("run", &script)])).await;
        w.finished_or(name, |status| status["phase"] == "Running").await;
        let guest = w.proxmox.clones().into_iter().max_by_key(|guest| guest.instance).unwrap();
        if name == "agent" {
            until("the command to run", async || w.proxmox.serial_output(guest.instance).contains("ran").then_some(()))
                .await;
            w.change_pool("p", json!({"readiness": {"timeoutSeconds": 2}})).await;
        }
        w.finished_or(name, |_| false).await;
        assert_eq!(observed(&w.failed(name, "ResultLost", message).await["stages"][0]), format!("Started, {seen}"));
        let why = w.prints(&["why", name], 0, &[message]).await;
        assert!(!why.contains("guest.shell") && !why.contains("500"), "{why}");
        w.ends_clean().await;
        assert_eq!(w.proxmox.serial_output(guest.instance).matches("ran\r\n").count(), 1, "{name}");
    }
}

#[tokio::test]
async fn a_command_outlasts_a_pause_and_lost_replies() {
    let Some(w) = World::with_real_guests(posix()).await else { return };
    w.add(job("j", [sh("run", "echo ran >/dev/ttyS0; sleep 3; echo done")])).await;
    let guest = w.proxmox.guest(vmid(&w.finished_or("j", |status| status["phase"] == "Running").await)).unwrap();
    w.proxmox.inject(Call::Exec, Fault::LoseReply, 2);
    until("the command to run", async || w.proxmox.serial_output(guest.instance).contains("ran").then_some(())).await;
    w.proxmox.set_paused(guest.vmid, true).await;
    w.change_pool("p", json!({"readiness": {"timeoutSeconds": 1}})).await;
    let asked = w.proxmox.calls(Call::Status);
    until("two silences", async || (w.proxmox.calls(Call::Status) >= asked + 2).then_some(())).await;
    w.change_pool("p", json!({"readiness": {"timeoutSeconds": 300}})).await;
    w.proxmox.configure(|settings| settings.agent_loss = 0.2);
    w.proxmox.set_paused(guest.vmid, false).await;
    assert_eq!(w.succeeded_slowly("j").await["stages"][0]["output"]["stdout"], "done\n");
    assert_eq!(w.proxmox.serial_output(guest.instance).matches("ran\r\n").count(), 1);
}
