//! `sandpool run`

use crate::support::*;
use rustix::process::{Pid, Signal, kill_process};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;

fn start(w: &World, options: &[&str], script: &str) -> Child {
    let mut command = w.command(BINARY);
    command.args(["run", "--pool", "p"]).args(options).args(["--", "sh", "-c", script]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Starts a command that has a child of its own, and returns that child's pid too.
async fn start_sleeper(w: &World, options: &[&str]) -> (Child, Pid) {
    let mut run = start(w, options, "sh -c 'echo $$; exec sleep 600'; echo never");
    let line = BufReader::new(run.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    (run, Pid::from_raw(line.parse().unwrap()).unwrap())
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), signal).unwrap();
}

/// Returns only once every process that holds its stderr has gone.
async fn ends(child: Child, code: i32, message: &str) {
    let output = tokio::time::timeout(Duration::from_secs(90), child.wait_with_output()).await.unwrap().unwrap();
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    assert_contains(&String::from_utf8_lossy(&output.stderr), &[message]);
}

#[tokio::test]
async fn the_command_gets_its_vm_and_decides_the_exit_code() {
    let w = World::new([pool("p", 9100, 9100).with(json!({"readiness": {"until": "Address"}}))]).await;
    let script = "sleep 7; echo $SANDPOOL_VMID $SANDPOOL_NODE $SANDPOOL_IP $SANDPOOL_ANALYSIS_ID";
    let output = w.sandpool(&["run", "--pool", "p", "--stale-after", "3s", "--", "sh", "-c", script]).await;
    let status = &w.all_succeed(1).await[0]["status"];
    let expected =
        format!("9100 pve1 {} {}\n", status["stages"][0]["addresses"][0]["ip"].text(), status["analysisId"].text());
    assert_eq!((output.code, output.stdout), (0, expected));

    for (command, code, message) in [
        ("--pool p -- false", 1, "VM 9100 on pve1"),
        ("--pool p -- /nonesuch", 127, "cannot run /nonesuch"),
        ("--pool p --timeout 1s -- sleep 600", 125, "StageTimeout"),
        ("--pool q -- true", 125, "there is no pool \"q\"; the pools are p"),
        ("--pool p --priority 5000 -- true", 125, "spec.priority"),
        ("--pool p --timeout soon -- true", 2, "such as 90s"),
    ] {
        let output = w.sandpool(&["run"].into_iter().chain(command.split(' ')).collect::<Vec<_>>()).await;
        assert!(output.code == code && output.stderr.contains(message), "{command}: {output:?}");
    }
    ends(start(&w, &[], "kill -9 $$"), 137, "").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn the_slot_comes_free_however_run_ends() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    let (holder, _) = start_sleeper(&w, &[]).await;
    let queued = start(&w, &[], "echo never");
    w.pool_status("p", |status| status["queued"] == 1).await;
    ends(start(&w, &["--queue-timeout", "2s"], "echo never"), 125, "has no free slot").await;
    signal(&queued, Signal::INT);
    ends(queued, 130, "waiting").await;
    w.pool_status("p", |status| status["queued"] == 0).await;
    signal(&holder, Signal::TERM);
    ends(holder, 143, "").await;
    w.ends_clean().await;

    let (loser, _) = start_sleeper(&w, &[]).await;
    w.execute("UPDATE vm_pool_leases SET status = 'released'").await;
    ends(loser, 125, "the lease is lost, so the command was stopped").await;

    let (killed, sleeper) = start_sleeper(&w, &["--stale-after", "2s"]).await;
    signal(&killed, Signal::KILL);
    let command_line = format!("/proc/{}/cmdline", sleeper.as_raw_nonzero());
    until("the command to go too", async || std::fs::read(&command_line).unwrap_or_default().is_empty().then_some(()))
        .await;
    w.ends_clean().await;

    let (cut_off, _) = start_sleeper(&w, &["--stale-after", "3s"]).await;
    w.stop_api_server().await;
    ends(cut_off, 125, "no heartbeat has reached Kubernetes for 3 seconds").await;
}

#[tokio::test]
async fn a_command_goes_though_run_is_killed_at_once_or_the_command_starts_a_child_late() {
    let w = World::new([pool("p", 9100, 9107)]).await;
    for _ in 0..6 {
        let run = start(&w, &[], "kill -9 $PPID; exec sleep 600");
        let output = tokio::time::timeout(Duration::from_secs(90), run.wait_with_output()).await.unwrap().unwrap();
        assert_eq!(output.status.signal(), Some(9), "{output:?}");
    }
    let starts_one_more = "trap 'sleep 600' TERM; kill $PPID; while :; do sleep 1; done";
    ends(start(&w, &[], starts_one_more), 137, "").await;
}

/// Runs a script on a terminal of its own. There, `run COMMAND` leases a VM for a command of the shell.
async fn on_a_terminal(w: &World, script: &str) -> String {
    let script = format!(r#"run() {{ "$0" run --pool p -- sh -c "$1"; echo "code $?"; }}; {script}"#);
    w.run("python3", &["-c", "import pty, sys; pty.spawn(sys.argv[1:])", "sh", "-c", &script, BINARY], "").await.stdout
}

#[tokio::test]
async fn a_command_that_is_stopped_or_killed_in_raw_mode_leaves_the_terminal_as_it_was() {
    let w = World::new([pool("p", 9100, 9103)]).await;
    for (end, code) in [
        ("kubectl delete aj --all --wait=false; sleep 600", "code 125"),
        ("kill -9 $$", "code 137"),
        ("exit 130", "code 130"),
        (r#"trap "exit 3" TERM; kill $PPID; while :; do sleep 1; done"#, "code 3"),
    ] {
        let shown =
            on_a_terminal(&w, &format!("stty -g; run 'stty raw -echo && echo raw && {{ {end}; }}'; stty -g")).await;
        let lines = Vec::from_iter(shown.lines());
        assert!(lines.contains(&"raw") && shown.contains(code) && lines.first() == lines.last(), "{end}: {shown}");
    }
}

#[tokio::test]
async fn the_modes_of_other_programs_are_left_alone() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    // In the first the other program ends before the command, and in the second it begins after it, as a pager may.
    for script in [
        "stty -g; stty -echo; run 'stty echo; kill -9 $$'; stty -g",
        "stty -echo; stty -g; stty echo; run 'stty -echo; kill -9 $$' | cat; stty -g",
    ] {
        let shown = on_a_terminal(&w, script).await;
        assert!(shown.contains("code 137") && shown.lines().next() == shown.lines().last(), "{script}: {shown}");
    }
}
