//! `status`, `why`, `release`, `history`, `size` and `doctor`.

use crate::support::*;

async fn prints(w: &Stack, command: &str, code: i32, parts: &[&str]) -> String {
    let command = command.replace("DB", &format!("--database-url {}", w.database_url));
    let output = w.sandpool(&command.split(' ').collect::<Vec<_>>()).await;
    let all = format!("{}{}", output.stdout, output.stderr);
    assert_eq!(output.code, code, "{all}");
    assert_contains(&all, parts);
    output.stdout
}

async fn data(w: &Stack, command: &str) -> Value {
    serde_json::from_str(&prints(w, &format!("{command} -o json"), 0, &[]).await).unwrap()
}

#[tokio::test]
async fn status_and_why_explain_a_full_pool() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    w.proxmox.add(Guest::vm(9101, "pve1"));
    w.blocked("p", 9101, "ForeignGuest").await;
    w.add_namespace("lab").await;
    w.lease("lab/holder", "p").await;
    for (name, priority) in [("second", 0), ("first", 5), ("third", -1)] {
        w.add(job(name, [worker("work", "p")]).with(json!({"priority": priority}))).await;
        w.waiting(name, "PoolExhausted").await;
    }
    w.pool_status("p", |status| status["queued"] == 3).await;
    prints(
        &w,
        "status",
        0,
        &["p     9100-9101  [########!!!!!!!!]  1/2     0     3       Exhausted", "p: vmid 9101 holds a VM"],
    )
    .await;
    prints(&w, "status p", 0, &["9100  pve1  lab/holder  work   running"]).await;
    prints(&w, "status p -n default", 0, &["No job here holds a VM"]).await;
    assert_eq!(data(&w, "status vmp/p").await["leases"][0]["job"], "holder");
    prints(&w, "status q", 1, &["there is no pool \"q\"; the pools are p"]).await;
    prints(&w, "--context nowhere status", 1, &["cannot use the kubeconfig"]).await;

    prints(
        &w,
        "why second",
        0,
        &["default/second has waited", "has no free slot (PoolExhausted)", "place 2 of 3", "sandpool status p"],
    )
    .await;
    prints(&w, "why holder", 1, &["namespace \"default\" has no job \"holder\"; try -n or -A"]).await;
    prints(&w, "why -A holder", 0, &["on VM 9100", "finish.sandpool.dev/work=succeeded"]).await;
    prints(&w, "why a,b=c", 1, &["is not a name"]).await;

    let mut watch = w.command(BINARY).args(["status", "--watch"]).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = tokio::io::AsyncBufReadExt::lines(tokio::io::BufReader::new(watch.stdout.take().unwrap()));
    assert_contains(&lines.next_line().await.unwrap().unwrap(), &["POOL"]);
    w.change_pool("p", json!({"template": {"vmid": 9050}})).await;
    until("the change to show", async || {
        lines.next_line().await.unwrap().filter(|line| line.contains("TemplateMissing"))
    })
    .await;
    w.waiting("first", "PoolNotReady").await;
    prints(&w, "why first", 0, &["Proxmox has no template 9050", "place 1 of"]).await;
}

#[tokio::test]
async fn release_shows_what_would_end_and_asks_first() {
    let w = World::new([pool("p", 9100, 9103), pool("other", 9200, 9200)]).await;
    let mut vmids = Vec::new();
    for (name, pool) in [("a", "p"), ("b", "p"), ("c", "p"), ("d", "p"), ("bystander", "other")] {
        vmids.push(w.lease(name, pool).await);
    }
    prints(
        &w,
        "release --pool p --dry-run",
        0,
        &["default/a", "default/d", "This would fail 4 jobs and destroy 4 VMs"],
    )
    .await;
    prints(&w, "release --pool p", 1, &["nothing was released; answer y, or pass --yes"]).await;
    assert_eq!(w.run(BINARY, &["release", "a"], "n\n").await.code, 1);
    prints(&w, "release --vmid 9999 --yes", 1, &["no job holds such a lease"]).await;
    prints(&w, "release", 2, &["required"]).await;
    assert!(w.all_jobs().await.iter().all(|job| job["metadata"]["annotations"].is_null()));

    assert_eq!(w.run(BINARY, &["release", "a"], "Y\r\n").await.code, 0);
    w.failed("a", "LeaseReleased", "released by hand").await;
    prints(&w, &format!("release --vmid {} --yes", vmids[1]), 0, &["b: released"]).await;
    w.failed("b", "LeaseReleased", "released by hand").await;
    prints(&w, "release --pool p -y", 0, &["c: released", "d: released"]).await;
    w.release("bystander").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn history_tells_who_had_what_and_no_guest_can_drive_the_terminal() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    let hostile = "\u{1b}]0;owned\u{7}\u{9b}2J\r\n\u{202e}gpj.exe";
    let sample = json!({"sample": {"name": hostile, "sha256": "9F86D081".repeat(8)}});
    let hex: String = hostile.bytes().map(|byte| format!("{byte:02x}")).collect();
    w.add(job("old", [exec("run", "p", &format!("hex {hex}"))]).with(sample.clone())).await;
    let old = w.succeeded("old").await;
    w.add(job("live", [worker("work", "p")]).with(sample)).await;
    w.running("live", "work").await;

    let jobs = async |filter: &str| {
        Value::from_iter(
            data(&w, &format!("history DB {filter}")).await.as_array().unwrap().iter().map(|l| l["job"].clone()),
        )
    };
    let handed_over = w.value("SELECT handed_over_at FROM sandpool.lease_history").await;
    assert_eq!(jobs("--vmid 9100").await, json!(["old", "live"]));
    assert_eq!(jobs("--sample 9f86D0 --since 1h --limit 1").await, json!(["live"]));
    assert_eq!(jobs(&format!("--at {}", handed_over.text())).await, json!(["old"]));
    assert_eq!(jobs(&format!("--analysis {}", old["analysisId"].text())).await, json!(["old"]));
    for nothing in ["--vmid 9101", "--at 2h", "--sample %", "--pool q", "-n lab"] {
        assert_eq!(jobs(nothing).await, json!([]), "{nothing}");
    }
    prints(&w, "history DB --at yesterday", 2, &["write a time such as"]).await;
    prints(&w, "history", 1, &["give --database-url", "access API is not installed"]).await;

    for command in ["history DB", "status p", "why old", "release live --dry-run"] {
        for format in ["", " -o json", " -o yaml"] {
            let printed = prints(&w, &format!("{command}{format}"), 0, &["gpj.exe"]).await;
            assert!(printed.chars().all(|c| c == '\n' || !(c.is_control() || c == '\u{202e}')), "{printed:?}");
        }
    }
    assert_eq!(data(&w, "why old").await["output"]["stdout"], hostile);
    let yaml: Value = serde_yaml::from_str(&prints(&w, "history DB -o yaml", 0, &[]).await).unwrap();
    assert_eq!(yaml[0]["sampleName"], hostile);
}

/// `scripts/bench` compares its predictions with real runs, since that takes a quiet machine.
#[tokio::test]
async fn size_replays_the_history() {
    let w = World::new([pool("p", 9100, 9103), pool("next-door", 9106, 9110)]).await;
    prints(&w, "size DB p", 1, &["too little history", "has ended 0 leases"]).await;
    prints(&w, "size DB q", 1, &["the pools are next-door, p"]).await;
    w.execute(
        "INSERT INTO sandpool.lease_history (lease_id, vmid, pool, guest_type, reason, queued_at, granted_at, ended_at, destroyed_at)
         SELECT gen_random_uuid(), 9100, 'p', 'p', 'Succeeded', at, at + n / 4 * minute, at + n / 4 * minute, at + (n / 4 + 1) * minute
         FROM generate_series(0, 39) n, (SELECT now() - interval '1 day' AS at, interval '1 minute' AS minute) t",
    )
    .await;
    let expected = [
        "4      4m30s  9m0s",
        "<- now",
        "With 13 slots, 95% of jobs wait at most 2m0s",
        "13.0 GiB",
        "{min: 9093, max: 9105}",
        "may not be typical",
    ];
    prints(&w, "size DB p --target-wait 2m", 0, &expected).await;
    assert_eq!(data(&w, "size DB p --target-wait 0").await["recommendedSize"], 38);
    prints(&w, "size DB p --since 1h", 1, &["too little history"]).await;
}

#[tokio::test]
async fn doctor_finds_each_fault_and_names_its_cure() {
    let stack = Stack::start_own(BINARY).await;
    prints(&stack, "doctor", 1, &["FAULT    CRDs", "install sandpool's chart"]).await;
    let w = World::on(stack, [pool("p", 9100, 9103)]).await;
    w.lease("ours", "p").await;
    let is_fine = |finding: &Value| {
        ["ok", "next"].contains(&finding["verdict"].text()) || finding["message"].text().contains("destroy every VM")
    };
    assert!(data(&w, "doctor -n sandpool").await.as_array().unwrap().iter().all(is_fine));
    prints(&w, "doctor", 0, &["skipped  pool p: namespace \"default\" has no Secret", "namespace with -n"]).await;

    w.controller.kill();
    w.proxmox.add(Guest::container(9103, "pve2"));
    w.proxmox.configure(|settings| {
        (settings.denied, settings.audit_nodes) = (vec!["VM.PowerMgmt".into(), "SDN.Use".into()], false)
    });
    let faults = [
        "FAULT    webhook",
        "needs VM.PowerMgmt on /vms",
        "needs SDN.Use on /sdn/zones/localnetwork/vmbr9",
        "needs Sys.Audit on /nodes",
        "guests [9103]",
    ];
    prints(&w, "doctor -n sandpool", 1, &faults).await;
    w.proxmox.remove(9000);
    prints(&w, "doctor -n sandpool", 1, &["no template 9000"]).await;
    w.proxmox.configure(|settings| settings.unreachable = true);
    prints(&w, "doctor -n sandpool", 1, &["cannot reach Proxmox", "Check url in the Secret"]).await;
    w.kubectl(&["delete", "validatingwebhookconfiguration", "sandpool"]).await;
    prints(
        &w,
        "doctor -n default",
        1,
        &["none is registered", "Secret \"proxmox\" is missing from namespace \"default\""],
    )
    .await;
}

#[tokio::test]
async fn it_works_as_a_kubectl_plugin_and_completes() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    std::os::unix::fs::symlink(BINARY, w.dir.join("kubectl-sandpool")).unwrap();
    let path = format!("{}:{}", w.dir.display(), std::env::var("PATH").unwrap());
    for (arguments, expected) in [("status", "9100"), ("--help", "Usage: kubectl sandpool")] {
        let output = w.command("kubectl").args(["sandpool", arguments]).env("PATH", &path).output().await.unwrap();
        assert_contains(&String::from_utf8_lossy(&output.stdout), &[expected]);
    }
    assert_eq!(w.run("bash", &["-n"], &prints(&w, "completion bash", 0, &["--target-wait"]).await).await.code, 0);
}
