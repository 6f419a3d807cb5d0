//! Inputs and outputs: what arrives, what is missing, and what is left behind.

use crate::support::*;
use stack::proxmox::{Moment, Verdict};
use stack::sha256;

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_real_guest_moves_large_files_through_lost_replies_and_a_killed_leader() {
    let Some(template) = Guest::real_template(9002, "pve1") else { return };
    let (mut w, _store) = World::with_store(false).await;
    w.proxmox.add(template);
    w.add_pool(pool("p", 9100, 9101).with(json!({"template": {"vmid": 9002}})).with(posix()).with(discs())).await;
    w.proxmox.configure(|settings| settings.agent_loss = 0.2);
    let sample = random_bytes(64 << 20);
    let script =
        "head -c 16777216 $(SAMPLE) >out.bin; mkfifo pipe; echo dropped >/tmp/file; echo *.exe; wc -c <$(SAMPLE)";
    let optional = json!({"optional": true});
    let outputs = [
        output("out", "out.bin"),
        output("folder", "/tmp").with(json!({"archive": true})),
        output("pipe", "pipe").with(optional.clone()),
        output("zero", "/dev/zero").with(optional),
    ];
    let stage = sh("run", script).with(json!({"inputs": [{"sample": true}], "outputs": outputs}));
    let named = json!({"sample": {"name": "счёт.pdf.exe", "sha256": w.upload("default", &sample).await.unwrap()}});
    w.add(job("j", [stage]).with(named)).await;

    let patience = Duration::from_secs(400);
    stack::until_within(patience, "the disc", async || (w.count(Action::DiscInserted) > 0).then_some(())).await;
    w.controller.restart();
    stack::until_within(patience, "a third piece", async || (w.proxmox.calls(Call::FileRead) > 2).then_some(())).await;
    w.controller.restart();

    let stage = &w.succeeded_slowly("j").await["stages"][0];
    assert_eq!(stage["output"]["stdout"], "счёт.pdf.exe\n67108864\n");
    assert!(
        w.proxmox
            .record()
            .iter()
            .filter(|entry| entry.action == Action::DiscInserted)
            .all(|entry| entry.disc == [sha256(&sample)])
    );
    w.access_available().await;
    assert!(w.download("default", file(stage, "out")["sha256"].text()).await.unwrap() == sample[..16 << 20]);
    let archive = w.file("folder.tar", w.download("default", file(stage, "folder")["sha256"].text()).await.unwrap());
    assert_eq!(w.run("tar", &["-xOf", &archive], "").await.stdout, "dropped\n");
    assert_eq!([why_missing(stage, "pipe"), why_missing(stage, "zero")], ["it is not a regular file"; 2]);
    w.ends_clean().await;
}

async fn odd_outputs(shell: &str, version: u8) {
    let (w, store) = World::with_store(false).await;
    w.proxmox.configure(|settings| settings.version = version);
    w.add_shell_pool(shell, discs()).await;
    let content = random_bytes((1 << 20) + 7);
    let inputs = json!([{"name": "in.bin", "sha256": w.upload("default", &content).await.unwrap()}, {"name": "empty", "text": ""}]);
    let outputs = [
        output("whole", "in.bin").with(json!({"maxBytes": content.len()})),
        output("cut", "in.bin").with(json!({"maxBytes": 1 << 20})),
        output("empty", "empty"),
        output("folder", "it's ü").with(json!({"archive": true})),
        output("absent", "nowhere"),
        output("unpacked", "it's ü").with(json!({"optional": true})),
    ];
    let script = "mkdir \"it's ü\"; echo dropped >\"it's ü/x\"; cat in.bin";
    w.add(job("j", [sh("run", script).with(json!({"inputs": inputs, "outputs": outputs}))])).await;
    w.finished_or("j", |_| false).await;
    let stage = &w.failed("j", "OutputMissing", "output \"absent\" is missing: it does not exist").await["stages"][0];
    for (name, content, truncated) in [
        ("whole", &content[..], false),
        ("cut", &content[..1 << 20], true),
        ("empty", &[], false),
        ("stdout", &content, false),
    ] {
        assert_eq!(
            *file(stage, name),
            json!({"name": name, "sha256": sha256(content), "bytes": content.len(), "truncated": truncated})
        );
    }
    let archive = w.file("folder.tar", w.download("default", file(stage, "folder")["sha256"].text()).await.unwrap());
    assert_eq!(w.run("tar", &["-xOf", &archive], "").await.stdout, "dropped\n");
    assert_eq!((why_missing(stage, "unpacked"), &stage["exitCode"]), ("it is a folder; set archive", &json!(0)));
    w.ends_clean().await;
    assert!(store.folder.join("default").read_dir().unwrap().all(|entry| entry.unwrap().file_name().len() == 64));
}

#[tokio::test]
async fn outputs_are_whole_cut_or_missing_with_a_posix_shell_on_proxmox_8() {
    odd_outputs("Posix", 8).await;
}

#[tokio::test]
async fn outputs_are_whole_cut_or_missing_with_powershell_on_proxmox_9() {
    odd_outputs("PowerShell", 9).await;
}

#[tokio::test]
async fn outputs_are_read_after_a_timeout_and_a_lying_agent_gets_nothing_stored() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", discs()).await;
    let reporting = |script| sh("run", script).with(json!({"outputs": [output("report", "report")]}));
    w.add(job("slow", [reporting("echo so far >report; sleep 60").with(json!({"timeoutSeconds": 2}))])).await;
    let stage = &w.failed("slow", "StageTimeout", "2 seconds").await["stages"][0];
    assert_eq!(file(stage, "report")["sha256"], sha256("so far\n"));

    type Lie = fn(&mut Vec<u8>);
    let lies: [(Lie, _); 2] = [
        (|piece| piece.truncate(1), "not what it said it had"),
        (|piece| piece.resize(8 << 20, 0), "more than was asked for"),
    ];
    for (n, (lie, message)) in lies.into_iter().enumerate() {
        w.proxmox.configure(|settings| settings.tamper_with_reads = Some(lie));
        w.add(job(&format!("j{n}"), [reporting("echo true >report")])).await;
        w.failed(&format!("j{n}"), "OutputMissing", message).await;
    }
    let stage = worker("work", "p").with(json!({"outputs": [output("report", "report")], "outputsTimeoutSeconds": 2}));
    w.add(job("silent", [stage])).await;
    w.proxmox.silence_agent(vmid(&w.running("silent", "work").await));
    w.finish("silent", "work", "succeeded").await;
    w.failed("silent", "OutputMissing", "within outputsTimeoutSeconds: the guest agent does not answer").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_long_output_is_compressed_in_the_guest_and_checked_all_the_same() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", discs()).await;
    // It shrinks to about half, which still takes two reads.
    let content = String::from_iter((0..3 << 20).map(|_| fastrand::digit(16)));
    let inputs = json!([{"name": "trace", "sha256": w.upload("default", content.as_bytes()).await.unwrap()}]);
    let outputs = [output("whole", "trace"), output("cut", "trace").with(json!({"maxBytes": 2_999_999}))];
    let stage = timed("run", "p", 0).with(json!({"inputs": inputs, "outputs": outputs}));
    for version in [8, 9] {
        w.proxmox.configure(|settings| settings.version = version);
        let (name, reads) = (format!("on-{version}"), w.proxmox.calls(Call::FileRead));
        w.add(job(&name, [stage.clone()])).await;
        let shown = &w.succeeded(&name).await["stages"][0];
        assert!(w.content(shown, "whole").await == content.as_bytes() && file(shown, "whole")["truncated"] == false);
        assert!(
            w.content(shown, "cut").await == content.as_bytes()[..2_999_999] && file(shown, "cut")["truncated"] == true
        );
        // Proxmox VE 8 first refuses the offset.
        assert_eq!(w.proxmox.calls(Call::FileRead) - reads, if version == 8 { 6 } else { 4 });
    }

    w.proxmox.configure(|settings| settings.tamper_with_reads = Some(|piece| piece[100_000] ^= 1));
    w.add(job("changed", [stage])).await;
    let shown = &w.failed("changed", "OutputMissing", "").await["stages"][0];
    assert_eq!(
        ["whole", "cut"].map(|name| why_missing(shown, name)),
        ["what the guest sent is not what it said it had"; 2]
    );
    w.ends_clean().await;
}

#[tokio::test]
async fn with_no_shell_the_disc_stays_and_both_versions_read_files() {
    let (w, _store) = World::with_bare_pool(false).await;
    let sample = random_bytes(2 << 20);
    w.upload("default", &sample).await.unwrap();
    for version in [8, 9] {
        w.proxmox.configure(|settings| settings.version = version);
        let mut job = echo_job(&format!("on-{version}"), &sample);
        let endless = output("endless", "/dev/zero").with(json!({"maxBytes": 5}));
        job["spec"]["stages"][0]["outputs"].as_array_mut().unwrap().extend((version == 9).then_some(endless));
        w.add(job).await;
        assert_eq!(file(&w.succeeded(&format!("on-{version}")).await["stages"][0], "back")["sha256"], sha256(&sample));
    }
    let long = vec![b'x'; (16 << 20) + 1];
    w.upload("default", &long).await.unwrap();
    w.proxmox.configure(|settings| settings.version = 8);
    w.add(echo_job("long", &long)).await;
    let cut = file(&w.succeeded_slowly("long").await["stages"][0], "back").clone();
    assert_contains(cut["incomplete"].text(), &["only the first 16 MiB", "guest.shell"]);
    let endless = file(&w.job("on-9").await["status"]["stages"][0], "endless").clone();
    assert_eq!([&endless["bytes"], &endless["truncated"]], [&json!(5), &json!(true)]);
    w.ends_clean().await;

    for (fields, message) in [
        (json!({"outputs": [output("a", "relative")]}), "set spec.guest.shell in pool \"p\""),
        (json!({"outputs": [output("stdout", "/a")]}), "\"stdout\", which is taken"),
        (json!({"inputs": [{"name": "a", "from": "run/x"}]}), "no output of an earlier stage"),
        (json!({"inputs": [{"sample": true}]}), "set spec.sample.sha256"),
        (json!({"inputs": [{"name": "a", "text": ""}, {"name": "A", "text": ""}]}), "as an input twice"),
    ] {
        let refused = job("refused", [timed("run", "p", 0).with(fields)]);
        let with_pool = format!("{}{refused}", pool("p", 9100, 9107).with(discs()));
        assert_contains(&w.run(BINARY, &["check", "-"], &with_pool).await.stdout, &[message]);
        w.add(refused).await;
        w.failed("refused", "InvalidSpec", message).await;
        w.delete_job("refused").await;
    }
    assert_eq!(w.count(Action::Created), 3);
}

async fn waits_for_its_file_and_its_store(s3: bool) {
    let (w, store) = World::with_bare_pool(s3).await;
    w.add(echo_job("early", b"one")).await;
    assert_contains(w.waiting("early", "InputMissing").await["message"].text(), &[&sha256("one")]);
    w.prints(&["why", "early"], 0, &["sandpool upload"]).await;
    assert_eq!(w.count(Action::Created), 0);
    w.upload("default", b"one").await.unwrap();
    w.succeeded("early").await;

    let reporter = worker("work", "p")
        .with(json!({"inputs": [{"name": "s", "text": "two"}], "outputs": [output("back", "/disc/s")]}));
    w.add(job("ending", [reporter.with(json!({"outputsTimeoutSeconds": 5}))])).await;
    w.running("ending", "work").await;
    store.take_away();
    w.add(echo_job("beginning", b"one")).await;
    w.waiting("beginning", "FilesUnavailable").await;
    w.finish("ending", "work", "succeeded").await;
    w.job_status("ending", |status| status["reason"] == "FilesUnavailable").await;
    let path = format!("/namespaces/default/files/{}/proxy", sha256("three"));
    assert_contains(
        &w.access_once("PUT", &path, b"three".into()).await.unwrap_err(),
        &["503", "cannot be used just now"],
    );
    w.until_true("SELECT now() - verdict_at > '7 s' FROM sandpool.stages WHERE job = 'ending'").await;
    store.bring_back();
    assert_eq!(file(&w.succeeded("ending").await["stages"][0], "back")["sha256"], sha256("two"));
    w.succeeded("beginning").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_job_waits_for_its_file_and_for_a_folder() {
    waits_for_its_file_and_its_store(false).await;
}

#[tokio::test]
async fn a_job_waits_for_its_file_and_for_s3() {
    waits_for_its_file_and_its_store(true).await;
}

#[tokio::test]
async fn with_no_store_a_job_that_needs_one_waits_and_others_run() {
    let w = World::new([pool("p", 9100, 9100).with(discs())]).await;
    w.add(echo_job("needs", b"x")).await;
    w.waiting("needs", "FilesNotConfigured").await;
    w.add(job("text", [timed("run", "p", 0).with(json!({"inputs": [{"name": "a", "text": "b"}]}))])).await;
    w.succeeded("text").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn faults_of_the_disc_storage_are_named_and_leave_no_disc() {
    let (w, store) = World::with_bare_pool(false).await;
    w.upload("default", b"x").await.unwrap();
    for (privilege, name) in [("Datastore.AllocateTemplate", "upload"), ("VM.Config.CDROM", "insert")] {
        w.proxmox.configure(|settings| settings.denied = vec![privilege.into()]);
        w.add(echo_job(name, b"x")).await;
        w.pool_status("p", |status| status.holds("Stalled").is_some_and(|c| c["message"].text().contains(privilege)))
            .await;
        w.prints(&["doctor", "-n", "sandpool"], 1, &[&format!("spec.guest.discStorage needs {privilege}")]).await;
        w.proxmox.configure(|settings| settings.denied.clear());
        w.succeeded(name).await;
    }
    w.change_pool("p", json!({"guest": {"discStorage": "typo"}})).await;
    w.add(echo_job("typo", b"x")).await;
    w.pool_status("p", |status| status.holds("Stalled").is_some_and(|c| c["reason"] == "DiscStorageUnusable")).await;
    w.change_pool("p", discs()).await;
    w.succeeded("typo").await;

    w.proxmox.inject(Call::Upload, Fault::RunLate(Duration::from_secs(5)), 1);
    let uploads = std::sync::Arc::new(tokio::sync::Notify::new());
    w.add(echo_job("late", b"x")).await;
    w.succeeded("late").await;
    w.ends_clean().await;
    w.until_true("SELECT count(*) = 0 FROM sandpool.discs").await;
    let deleted = uploads.clone();
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, _, moment| {
        if (call, moment) == (Call::DeleteImage, Moment::After) {
            deleted.notify_one();
        }
        Verdict::Proceed
    })));
    tokio::time::timeout(Duration::from_secs(90), uploads.notified()).await.expect("the late disc is swept up");
    w.ends_clean().await;

    std::fs::write(store.folder.join("default").join(sha256("x")), "spoilt").unwrap();
    w.add(echo_job("spoilt", b"x")).await;
    w.waiting("spoilt", "InputMissing").await;
}

#[tokio::test]
async fn a_file_goes_once_it_is_old_and_nothing_names_it() {
    let (mut w, store) = World::with_bare_pool(false).await;
    for content in ["used", "unused", "fresh", "tool"] {
        w.upload("default", content.as_bytes()).await.unwrap();
    }
    w.add(echo_job("j", b"used")).await;
    w.succeeded("j").await;
    w.delete_job("j").await;
    let stage = timed("run", "p", 0).with(json!({"inputs": [{"name": "tool", "sha256": sha256("tool")}]}));
    let mut profile = job("triage", [stage]);
    profile["kind"] = json!("AnalysisProfile");
    w.add(profile).await;
    let part = w.file("files/default/abc#1", "");
    std::fs::File::open(&part).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    w.execute(&format!(
        "UPDATE sandpool.files SET used_at = now() - interval '25 hours' WHERE sha256 <> '{}'",
        sha256("fresh")
    ))
    .await;
    w.controller.restart();
    let names = || {
        std::collections::BTreeSet::from_iter(
            store.folder.join("default").read_dir().unwrap().map(|entry| entry.unwrap().file_name()),
        )
    };
    until("the unused files to go", async || (names().len() <= 3).then_some(())).await;
    assert_eq!(names(), ["used", "fresh", "tool"].map(|content| sha256(content).into()).into());
}
