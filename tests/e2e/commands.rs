//! `exec` stages.

use crate::support::*;

async fn sent(w: &World) {
    w.until_true("SELECT count(*) = 1 FROM sandpool.stages WHERE command_pid IS NOT NULL AND state = 'running'").await;
}

#[tokio::test]
async fn a_chain_succeeds_fails_skips_the_rest_or_times_out() {
    let w = World::new([pool("p", 9100, 9107).with(json!({"warm": 2}))]).await;
    let chain = |name, first: Value| {
        job(
            name,
            [first.with(json!({"exec": {"skipRestOnExitCodes": [10]}})), exec("second", "p", "echo a&b=c;d %20+é")],
        )
    };
    w.add(chain("good", exec("first", "p", "cat").with(json!({"exec": {"stdin": "line 1\nline=2;&"}})))).await;
    for (name, command) in [("bad", "exit 3"), ("clean", "exit 10"), ("crash", "signal 11"), ("missing", "nonesuch")] {
        w.add(chain(name, exec("first", "p", command))).await;
    }
    w.add(chain("slow", exec("first", "p", "sleep 600").with(json!({"timeoutSeconds": 1})))).await;

    let stages = w.succeeded("good").await["stages"].clone();
    assert_eq!(stages[0]["output"], json!({"stdout": "line 1\nline=2;&", "stderr": "", "truncated": false}));
    assert_eq!((&stages[1]["exitCode"], stages[1]["output"]["stdout"].text()), (&json!(0), "a&b=c;d %20+é\n"));
    let stages = w.succeeded("clean").await["stages"].clone();
    assert_eq!((&stages[0]["exitCode"], stages[1]["phase"].text()), (&json!(10), "Skipped"));
    assert_eq!(w.failed("bad", "CommandFailed", "code 3").await["stages"][0]["exitCode"], 3);
    assert_eq!(w.failed("crash", "CommandFailed", "signal 11").await["stages"][0]["signal"], 11);
    w.failed("missing", "CommandFailed", "could not be started").await;
    w.failed("slow", "StageTimeout", "1 seconds").await;
    w.assert_promises();
}

#[tokio::test]
async fn a_command_that_ends_in_time_during_an_outage_has_not_timed_out() {
    let w = World::new([pool("p", 9100, 9107)]).await;
    w.proxmox.configure(|settings| settings.refused_calls = vec![Call::ExecStatus]);
    w.add(job("j", [exec("run", "p", "echo done").with(json!({"timeoutSeconds": 3}))])).await;
    sent(&w).await;
    w.until_true("SELECT bool_and(handed_over_at < now() - interval '6 s') FROM sandpool.stages").await;
    w.proxmox.configure(|settings| settings.refused_calls.clear());
    assert_eq!(w.succeeded("j").await["stages"][0]["output"]["stdout"], "done\n");
}

#[tokio::test]
async fn output_of_any_kind_and_size_leaves_status_and_memory_bounded() {
    let w = World::new([pool("p", 9100, 9107)]).await;
    let peak_kib = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", w.controller.pid())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok())
            .unwrap()
    };
    let output = async |name: &str, command: &str| {
        w.add(job(name, [exec("run", "p", command)])).await;
        w.succeeded(name).await["stages"][0]["output"].clone()
    };
    assert_eq!(output("utf8", "hex e697a5e69cacf09fa6a0").await["stdout"], "日本🦠");
    assert_eq!(output("binary", "hex 00ff1b5b324a").await["stdout"], "\0\u{fffd}\u{1b}[2J");
    let before = peak_kib();
    let flood = output("flood", "flood 16777215 e282ac").await;
    assert_eq!(flood, json!({"stdout": "€".repeat(1365), "stderr": "€".repeat(1365), "truncated": true}));
    assert!(peak_kib() < before + 8192, "{before} KiB, then {}", peak_kib());
}

#[tokio::test]
async fn a_command_outlives_the_controller_and_runs_once() {
    let mut w = World::new([pool("p", 9100, 9100)]).await;
    w.add(job("j", [exec("run", "p", "sleep 3")])).await;
    sent(&w).await;
    w.proxmox.inject(Call::ExecStatus, Fault::LoseRequest, 2);
    w.controller.restart();
    assert_contains(w.succeeded("j").await["stages"][0]["output"]["stdout"].text(), &["done"]);
    assert_eq!(w.count(Action::Exec), 1);
}

#[tokio::test]
async fn a_result_that_is_really_gone_is_reported_and_the_command_not_repeated() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    w.proxmox.inject(Call::Exec, Fault::LoseReply, 1);
    w.add(job("no-pid", [exec("run", "p", "echo hi")])).await;
    w.failed("no-pid", "ResultLost", "is not sent again").await;

    w.proxmox.inject(Call::ExecStatus, Fault::LoseReply, 1);
    w.add(job("read-once", [exec("run", "p", "echo hi")])).await;
    w.failed("read-once", "ResultLost", "no longer has its result").await;

    for name in ["agent-restart", "power-off"] {
        w.add(job(name, [exec("run", "p", "sleep 600")])).await;
        sent(&w).await;
        if name == "power-off" {
            w.proxmox.power_off(9100)
        } else {
            w.proxmox.forget_commands(9100)
        }
        w.failed(name, "ResultLost", "no longer has its result").await;
    }
    assert_eq!(w.count(Action::Exec), 4);
    w.ends_clean().await;
}

#[tokio::test]
async fn what_a_command_printed_is_the_same_in_yaml_and_cannot_drive_a_terminal() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    for (number, text) in ["one\ttwo\nthree\r\n", "gpj.\u{202e}exe", "a\nb\u{200f}\n"].into_iter().enumerate() {
        let name = format!("j{number}");
        w.add(job(&name, [exec("run", "p", "cat").with(json!({"exec": {"stdin": text}}))])).await;
        w.succeeded(&name).await;
        let yaml = w.prints(&["why", &name, "-o", "yaml"], 0, &[]).await;
        assert!(yaml.is_ascii() && serde_yaml::from_str::<Value>(&yaml).unwrap()["output"]["stdout"] == text, "{yaml}");
    }
}
