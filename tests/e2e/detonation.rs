//! The launch and the watch, with sandpool's real scripts. `reports` has the guests that really go down.

use crate::support::*;
use stack::FileStore;

async fn world(shell: &str, guest: Value) -> (World, FileStore) {
    let (w, store) = World::with_store(false).await;
    w.add_shell_pool(shell, discs().with(json!({"guest": guest}))).await;
    (w, store)
}

fn with(stage: Value, detonate: Value) -> Value {
    stage.with(json!({"detonate": detonate}))
}

async fn seen(w: &World, job: &str, wanted: &str) -> Value {
    w.job_status(job, |status| observed(&status["stages"][0]) == wanted).await
}

#[tokio::test]
async fn a_sample_runs_once_between_its_commands_and_is_watched_beyond_its_exit() {
    let (w, _store) = world("Posix", json!({})).await;
    let log = |text: &str| json!(["sh", "-c", "echo \"$0\" >>log", text]);
    let commands = json!({
        "command": ["$(SAMPLE)", "it's \"ü\""],
        "before": [log("before $(SAMPLE)"), ["sh", "-c", "sleep 30 &"]],
        "after": [log("after"), ["sh", "-c", "echo no monitor >&2; exit 7"], log("never")],
    });
    let outputs = json!([output("log", "log"), output("printed", ".sandpool/printed"), output("absent", "absent")]);
    w.proxmox.configure(|settings| settings.agent_loss = 0.2);
    let sample = "#!/bin/sh\necho \"ran $1\" >>log\necho out; echo err >&2\nexit 3\n";
    w.add_sample("s", sample, [with(detonate("run", 2), commands).with(json!({"outputs": outputs}))]).await;

    let stage = &w.succeeded("s").await["stages"][0];
    assert_eq!(observed(stage), "Started, Exited 3");
    let expected = format!("before {}/s\nran it's \"ü\"\nafter\n", w.work_dir().display());
    assert_eq!(String::from_utf8(w.content(stage, "log").await).unwrap(), expected);
    assert_eq!(w.content(stage, "printed").await, b"out\nerr\n");
    assert_contains(why_missing(stage, "absent"), &["does not exist"]);
    assert_eq!(stage["afterMessage"], "sh exited with code 7: no monitor");
    let time = |time: &Value| time.text().parse::<jiff::Timestamp>().unwrap().as_second();
    assert!(time(&stage["completionTime"]) - time(&stage["observed"][0]["time"]) >= 2, "{stage}");
    w.prints(&["why", "s"], 0, &["seen in stage run: started, exited with 3", "run/after did not succeed"]).await;
    w.prints(&["report", "s"], 1, &["exited with 3", "no stage has disks and an output named report"]).await;
    assert_contains(&w.controller.metrics().await, &[r#"sandpool_observations_total{type="Exited"} 1"#]);
    w.ends_clean().await;
}

#[tokio::test]
async fn a_sample_that_cannot_be_started_fails_its_stage_with_the_cause() {
    let (w, _store) = world("Posix", json!({})).await;
    let for_arm = [b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x28\0", &[0; 200][..]].concat();
    let script = b"#!/bin/sh\necho ran >ran\n";
    let cases: [(&str, &[u8], Value, &str); 12] = [
        ("empty", b"", json!({"command": ["sh", "$(SAMPLE)"]}), "it is an empty file"),
        ("zip.sh", b"PK\x03\x04\x14\0", json!({}), "it is a zip archive"),
        ("crlf", b"#!/bin/sh\r\necho ran >ran\r\n", json!({}), "Windows line ends (CRLF)"),
        ("bare-crlf.sh", b"echo ran >ran\r\n", json!({"command": ["$(SAMPLE)", "-v"]}), "(CRLF)"),
        ("text", b"Dear customer\n", json!({}), "neither a program nor a script"),
        ("bom", b"\xef\xbb\xbf#!/bin/sh\n", json!({}), "neither a program nor a script"),
        ("exe", b"MZ\x90\0", json!({}), "it is a Windows program"),
        ("arm", &for_arm, json!({}), "no program for this guest's processor"),
        ("interpreter", b"#! /no/such -e\n", json!({}), "lacks its interpreter, /no/such;"),
        ("env", b"#!/usr/bin/env nosuch\n", json!({}), "lacks its interpreter, nosuch;"),
        ("program", script, json!({"command": ["nosuch", "$(SAMPLE)"]}), "the guest lacks nosuch"),
        ("before", script, json!({"before": [["true"], ["sh", "-c", "echo no; exit 2"]]}), "sh exited with code 2: no"),
    ];
    for (name, content, more, _) in &cases {
        w.add_sample(name, content, [with(detonate("run", 600), more.clone())]).await;
    }
    for (name, _, _, cause) in cases {
        assert_eq!(observed(&w.failed(name, "NotStarted", cause).await["stages"][0]), "", "{name}");
    }
    assert!(!w.work_dir().join("ran").exists());
    w.prints(&["why", "crlf"], 0, &["Nothing is known of what the sample does"]).await;

    w.add_sample("program.bin", std::fs::read("/bin/false").unwrap(), [detonate("run", 600)]).await;
    w.add_sample("bare.sh", "exit 4\n", [detonate("run", 600)]).await;
    seen(&w, "program.bin", "Started, Exited 1").await;
    seen(&w, "bare.sh", "Started, Exited 4").await;
    w.change_pool("p", json!({"guest": {"user": "no-such-user"}})).await;
    w.add_sample("user", script, [detonate("run", 600)]).await;
    w.failed("user", "NotStarted", "the guest has no user no-such-user").await;
}

#[tokio::test]
async fn a_launch_that_gets_no_answer_counts_as_a_start_and_is_confirmed_if_the_guest_comes_back() {
    let (w, _store) = world("Posix", json!({})).await;
    w.proxmox.configure(|settings| settings.agent_timeout = Duration::from_millis(100));
    // The marker's count is written just before the launch is sent.
    let proxmox = w.proxmox.clone();
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, vmid, _| {
        let guest = vmid.and_then(|vmid| proxmox.guest(vmid)).filter(|_| call == Call::WriteConfig);
        match guest.filter(|guest| guest.config.get("description").is_some_and(|text| text.contains("command=1"))) {
            Some(guest) if guest.config["description"].contains("/down/") => proxmox.power_off(guest.vmid),
            Some(_) => proxmox.configure(|settings| settings.agent_misses = 1.0),
            None => {}
        }
        stack::proxmox::Verdict::Proceed
    })));
    w.add_sample("down", "#!/bin/sh\n", [detonate("run", 600)]).await;
    let stage = &w.succeeded("down").await["stages"][0];
    assert_eq!(observed(stage), "Started, PoweredOff");
    assert_contains(stage["observed"][0]["message"].text(), &["did not confirm it", "powered off"]);

    w.add_sample("busy", "#!/bin/sh\nexit 5\n", [detonate("run", 600)]).await;
    w.job_status("busy", |status| status["stages"][0]["observed"][0]["message"].is_string()).await;
    w.proxmox.set_observer(None);
    w.proxmox.configure(|settings| settings.agent_misses = 0.0);
    let status = w.job_status("busy", |status| observed(&status["stages"][0]).ends_with("Exited 5")).await;
    assert!(status["stages"][0]["observed"][0]["message"].is_null(), "{status}");
}

#[tokio::test]
async fn an_outage_or_a_halted_vm_delays_the_end_of_a_watch_and_is_no_observation() {
    let (w, _store) = world("Posix", json!({})).await;
    w.proxmox.configure(|settings| settings.agent_timeout = Duration::from_millis(100));
    w.add_sample("s", "#!/bin/sh\nuntil [ -e go ]; do sleep 0.1; done\n", [detonate("run", 8)]).await;
    let vmid = vmid(&seen(&w, "s", "Started").await);
    w.proxmox.halt_for_io_error(vmid).await;
    w.until_true("SELECT (watch #> '{halted_for,secs}')::int > 8 FROM sandpool.stages").await;
    w.proxmox.configure(|settings| settings.unreachable = true);
    w.proxmox.set_paused(vmid, false).await;
    w.job_status("s", |status| status["reason"] == "OutputsDelayed").await;
    std::fs::write(w.work_dir().join("go"), "").unwrap();
    w.proxmox.fill_disk(vmid);
    w.proxmox.configure(|settings| settings.unreachable = false);
    assert_eq!(observed(&w.succeeded("s").await["stages"][0]), "Started, Exited 0, DiskFull");
}

#[tokio::test]
async fn timed_and_exec_stages_record_what_their_guests_do() {
    let w = World::new([pool("p", 9100, 9107).with(json!({"readiness": {"until": "GuestAgent"}}))]).await;
    w.proxmox.configure(|settings| settings.agent_timeout = Duration::from_millis(100));
    let [off, silent, full]: [fn(&World, u32); 3] = [
        |w, vmid| w.proxmox.power_off(vmid),
        |w, vmid| w.proxmox.silence_agent(vmid),
        |w, vmid| w.proxmox.fill_disk(vmid),
    ];
    let cases = [
        ("off", timed("run", "p", 600), off, "PoweredOff"),
        ("silent", timed("run", "p", 600), silent, "AgentSilent"),
        ("full", exec("run", "p", "sleep 600"), full, "Started, DiskFull"),
    ];
    for (name, stage, harm, _) in &cases {
        w.add(job(name, [stage.clone()])).await;
        harm(&w, vmid(&w.running(name, "run").await));
    }
    w.until_true("SELECT count(command_pid) = 1 FROM sandpool.stages").await;
    for (name, ..) in &cases {
        w.finish(name, "run", "stopped").await;
    }
    for (name, _, _, expected) in cases {
        assert_eq!(observed(&w.failed(name, "Stopped", "").await["stages"][0]), expected);
    }
    w.add(job("exits", [exec("run", "p", "exit 3")])).await;
    assert_eq!(observed(&w.finished("exits").await["stages"][0]), "Started, Exited 3");
}

#[tokio::test]
async fn windows_needs_a_user_and_its_launcher_names_what_it_cannot_start() {
    let (w, _store) = world("PowerShell", json!({})).await;
    w.add_sample("no-user.exe", "MZ", [detonate("run", 600)]).await;
    w.failed("no-user.exe", "InvalidSpec", "no desktop; set spec.guest.user in pool \"p\"").await;
    assert!(w.proxmox.clones().is_empty());
    w.change_pool("p", json!({"guest": {"user": "lab"}})).await;
    for (name, content, cause) in
        [("empty.exe", "", "it is an empty file"), ("a.zip", "PK\x03\x04", "it is a zip archive")]
    {
        w.add_sample(name, content, [detonate("run", 600)]).await;
        w.failed(name, "NotStarted", cause).await;
    }
}
