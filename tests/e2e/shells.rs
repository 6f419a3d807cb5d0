//! Commands in pools with and without a shell. The guests' agents start this machine's own `sh` and PowerShell.

use crate::support::*;

fn command(words: &[&str]) -> Value {
    json!({"name": "run", "pool": "p", "exec": {"command": words}})
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_hundred_commands_run_once_each_though_a_fifth_of_replies_are_lost() {
    let w = World::with_shell("Posix").await;
    w.proxmox.configure(|settings| settings.agent_loss = 0.2);
    for n in 0..100 {
        let script = format!("echo {n} >>runs; sleep 0.{}; cat; echo \"$0\" >&2", n % 4);
        let stage = command(&["sh", "-c", &script, &format!("ü{n}")]).with(json!({"exec": {"stdin": format!("я{n}")}}));
        w.add(job(&format!("j{n}"), [stage])).await;
    }
    for job in w.all_succeed(100).await {
        let n = &job["metadata"]["name"].text()[1..];
        let output = json!({"stdout": format!("я{n}"), "stderr": format!("ü{n}\n"), "truncated": false});
        assert_eq!(job["status"]["stages"][0]["output"], output);
    }
    let runs = std::fs::read_to_string(w.work_dir().join("runs")).unwrap();
    let mut runs: Vec<u32> = runs.lines().map(|n| n.parse().unwrap()).collect();
    runs.sort();
    assert_eq!(runs, Vec::from_iter(0..100));
    assert!(w.proxmox.faults_fired() >= 50, "{}", w.proxmox.faults_fired());
    w.ends_clean().await;
}

async fn behaves(shell: &str) {
    let mut w = World::with_shell(shell).await;
    let words = ["printf", "[%s]", "it's", "a \"b\" \\\"c\\ \\", "two\nlines", "", "$env:PATH;%PATH%", "ü", "日本語"];
    w.add(job("words", [command(&words)])).await;
    let printed = String::from_iter(words[2..].iter().map(|word| format!("[{word}]")));
    assert_eq!(w.succeeded("words").await["stages"][0]["output"]["stdout"], printed);

    w.add(job("long", [command(&["cat"]).with(json!({"exec": {"stdin": "€".repeat(10_000)}}))])).await;
    let output = json!({"stdout": "€".repeat(1365), "stderr": "", "truncated": true});
    assert_eq!(w.succeeded("long").await["stages"][0]["output"], output);

    w.add(job("missing", [command(&["nonesuch"])])).await;
    let status = w.failed("missing", "CommandFailed", "code 127").await;
    assert_contains(status["stages"][0]["output"]["stderr"].text(), &["nonesuch"]);

    // The agent forgets the script, the controller dies, and the replies to the next two scripts are lost.
    let script = "echo ran >>runs; until test -e go; do sleep 0.1; done; exit 3";
    w.add(job("survivor", [command(&["sh", "-c", script])])).await;
    until("the command to run", async || w.work_dir().join("runs").exists().then_some(())).await;
    w.controller.kill();
    w.proxmox.forget_commands(vmid(&w.job("survivor").await["status"]));
    w.proxmox.inject(Call::Exec, Fault::LoseReply, 2);
    let scripts = w.count(Action::Script);
    w.controller.restart();
    until("three more scripts", async || (w.count(Action::Script) >= scripts + 3).then_some(())).await;
    std::fs::write(w.work_dir().join("go"), "").unwrap();
    w.failed("survivor", "CommandFailed", "code 3").await;
    assert_eq!(std::fs::read_to_string(w.work_dir().join("runs")).unwrap(), "ran\n");

    w.change_pool("p", json!({"guest": {"workDir": "/dev/null/x"}})).await;
    w.add(job("nowhere", [command(&["true"])])).await;
    w.failed("nowhere", "CommandFailed", "check the pool's spec.guest").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_posix_shell_runs_commands() {
    behaves("Posix").await;
}

#[tokio::test]
async fn powershell_runs_commands() {
    behaves("PowerShell").await;
}

#[tokio::test]
async fn what_proxmox_would_corrupt_is_refused_before_any_vm_is_taken() {
    let w = World::new([pool("p", 9100, 9101).with(json!({"warm": 1}))]).await;
    w.pool_status("p", |status| status["warm"] == 1).await;
    let long_stdin = command(&["cat"]).with(json!({"exec": {"stdin": "я".repeat(40_000)}}));
    for (name, stage, message) in [
        (
            "text",
            command(&["echo", "日本語"]),
            "not ASCII, which Proxmox would corrupt; set spec.guest.shell in pool \"p\"",
        ),
        ("stdin", long_stdin, "more than 65536 bytes of stdin"),
        ("nul", command(&["echo", "a\0"]), "NUL character"),
    ] {
        let job = job(name, [timed("first", "p", 0), stage]);
        let checked = w.run(BINARY, &["check", "-"], &format!("{job}\n---\n{}", pool("p", 9100, 9101))).await;
        assert!(checked.code == 1 && checked.stdout.contains(message), "{}{}", checked.stdout, checked.stderr);
        w.add(job).await;
        w.failed(name, "InvalidSpec", message).await;
    }
    assert_eq!(w.value("SELECT count(*) FROM sandpool.lease_history").await, 0);

    for (guest, message) in [
        (json!({"workDir": "/srv"}), "set shell too"),
        (json!({"shell": "Posix", "workDir": "C:\\lab"}), "must begin with /"),
        (json!({"shell": "Posix", "workDir": "/srv/ü"}), "should match"),
    ] {
        assert_contains(&w.patch_pool("p", json!({"spec": {"guest": guest}})).await.unwrap_err(), &[message]);
    }
}

#[tokio::test]
async fn doctor_names_the_step_at_which_a_trial_fails() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    w.proxmox.inject(Call::Start, Fault::TaskError("start failed: QEMU exited with code 1".into()), 1);
    let doctor = w.sandpool(&["doctor", "-n", "sandpool", "--try", "p"]).await;
    assert_contains(&doctor.stdout, &["FAULT    try p: got no VM: cannot start VM 9100", "QEMU exited"]);
    assert_eq!(doctor.code, 1);
    let nowhere = ["doctor", "-n", "sandpool", "--try", "p", "--job-namespace", "nowhere"];
    w.prints(&nowhere, 1, &["ok       CRDs", "FAULT    try p:", "nowhere"]).await;
    assert_contains(&w.sandpool(&["doctor", "--try", "q"]).await.stderr, &["there is no pool \"q\"; the pools are p"]);
    w.ends_clean().await;
}
