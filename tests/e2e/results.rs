//! Results that outlive their jobs: finding them, knowing their templates, and erasing them.

use crate::support::*;
use stack::sha256;

const ANALYSIS: &str = "6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6";

/// With the profile `echo`, whose outputs are the sample, a part of it, and one that is missing.
async fn world() -> (World, stack::FileStore) {
    let (w, store) = World::with_bare_pool(false).await;
    let outputs = [
        output("back", "/disc/s"),
        output("part", "/disc/s").with(json!({"maxBytes": 9})),
        output("zeros", "/dev/zero").with(json!({"maxBytes": 9})),
        output("none", "/none").with(json!({"optional": true})),
    ];
    let stage = timed("run", "p", 0).with(
        json!({"inputs": [{"sample": true, "name": "s"}], "outputs": outputs, "screenshots": {"everySeconds": 1}}),
    );
    let profile = json!({"apiVersion": "sandpool.dev/v1alpha1", "kind": "AnalysisProfile", "metadata": {"name": "echo"}, "spec": {"stages": [stage]}});
    w.add(profile).await;
    (w, store)
}

async fn submit(w: &World, arguments: &[&str], parts: &[&str]) -> Value {
    let arguments = [&["submit", "--profile", "echo", "--wait", "-o", "json"], arguments].concat();
    serde_json::from_str(&w.prints(&arguments, 0, parts).await).unwrap()
}

async fn download(w: &World, key: &str, folder: &str) -> String {
    let folder = w.dir.join(folder).display().to_string();
    w.prints(&["get", key, "--output-dir", &folder], 0, &[]).await;
    folder
}

fn stored(store: &stack::FileStore, namespace: &str) -> Vec<String> {
    let files = store.folder.join(namespace).read_dir().unwrap();
    files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
}

#[tokio::test]
async fn a_deleted_job_gives_the_same_bytes_by_its_hash_its_analysis_and_its_name() {
    let (w, _store) = world().await;
    let job = submit(&w, &[&w.file("invoice.exe", "a harmless sample")], &[]).await[0]["job"].text().to_owned();
    let (hash, object) = (sha256("a harmless sample"), w.job(&job).await);
    assert_eq!(w.event("Succeeded").await, "the job has succeeded");
    if w.kubectl(&["get", "crd", "analysisjobs.sandpool.dev", "-o", "yaml"]).await.contains("selectableFields:") {
        let selector = format!("--field-selector=spec.sample.sha256={hash},spec.profile=echo");
        assert_contains(&w.kubectl(&["get", "aj", &selector]).await, &[&job]);
    }
    let before = download(&w, &job, "before").await;
    w.kubectl(&["delete", "aj", &job]).await;

    for (index, key) in
        [&hash[..8], &hash.to_uppercase(), object["status"]["analysisId"].text(), &job].into_iter().enumerate()
    {
        let differences = w.run("diff", &["-r", &before, &download(&w, key, &index.to_string()).await], "").await;
        assert_eq!(differences.code, 0, "{}", differences.stdout);
    }
    let manifest: Value = serde_json::from_slice(&std::fs::read(format!("{before}/manifest.json")).unwrap()).unwrap();
    assert_eq!(
        (&manifest["profile"], &manifest["sample"]),
        (&json!("echo"), &json!({"name": "invoice.exe", "sha256": hash}))
    );
    assert_eq!(manifest["stages"][0]["template"], w.pool("p").await["status"]["templates"][0]);
    let state = |path: &str| {
        manifest["files"].as_array().unwrap().iter().find(|file| file["path"] == path).map(|file| file["state"].text())
    };
    assert_eq!(
        ["run/back", "run/part", "run/none", "run/screenshots.001.png"].map(state),
        ["whole", "cut", "missing", "whole"].map(Some)
    );

    let history: Value =
        serde_json::from_str(&w.prints(&["history", "--sample", &hash[..6], "-o", "json"], 0, &[]).await).unwrap();
    assert_eq!(file(&history[0], "back")["sha256"], hash);
    w.prints(&["wait", &job], 0, &["Succeeded"]).await;
    w.prints(&["why", &job], 0, &["Succeeded", "the job has been deleted"]).await;
    w.prints(&["history", "--search", &job[8..]], 0, &["invoice.exe"]).await;
    w.prints(&["get", "0123abcd"], 1, &["nor a run of such a job, SHA-256 or analysisId"]).await;
    w.add_namespace("other").await;
    w.prints(&["get", &hash, "-n", "other"], 1, &["nor a run"]).await;

    let foreign = w.file("taken/manifest.json", "{}");
    let taken = foreign.replace("/manifest.json", "");
    w.prints(&["get", &hash, "--output-dir", &taken], 0, &["is not of this run"]).await;
    w.prints(&["get", &hash, "back", "--output-dir", &taken], 0, &[]).await;
    let beside: Value =
        serde_json::from_slice(&std::fs::read(format!("{taken}/{job}.manifest.json")).unwrap()).unwrap();
    assert_eq!((std::fs::read(foreign).unwrap(), &beside), (b"{}".into(), &manifest));

    w.execute("UPDATE sandpool.runs SET outline = outline || jsonb_set(outline -> 0, '{name}', '\"next\"')").await;
    w.prints(&["wait", &job], 1, &["deleted between two stages"]).await;
}

#[tokio::test]
async fn submit_runs_equal_files_once_tells_of_earlier_runs_and_can_change_pools() {
    let (w, _store) = world().await;
    let [a, b] = ["a", "b"].map(|name| w.file(name, "the same"));
    let both = submit(&w, &[&a, &b], &["is the same as"]).await;
    assert_eq!((&both[1]["job"], both[1]["sameAs"].text(), w.all_jobs().await.len()), (&both[0]["job"], &*a, 1));

    w.add_pool(pool("next", 9200, 9200).with(discs())).await;
    let again = submit(&w, &[&b, "--pool", "p=next"], &["has been analysed before"]).await;
    assert_eq!(again[0]["earlierJob"], both[0]["job"]);
    assert_eq!(w.job(again[0]["job"].text()).await["status"]["stages"][0]["vmid"], 9200);
    for (pool, why) in [
        ("q=next", "no stage uses pool \"q\"; they use p"),
        ("next", "write --pool OLD=NEW"),
        ("p=q", "there is no pool \"q\""),
    ] {
        w.prints(&["submit", &a, "--profile", "echo", "--pool", pool], 1, &[why]).await;
    }

    w.lease("slow", "p").await;
    w.prints(&["wait", "slow", "--timeout", "1"], 1, &["not every job has finished"]).await;
    let fail = w.finish("slow", "work", "failed");
    tokio::join!(
        async {
            w.prints(&["wait", "aj/slow", both[0]["job"].text()], 1, &["WorkerFailed", "1 of 2 jobs failed"]).await
        },
        fail
    );
}

#[tokio::test]
async fn a_rebuilt_template_replaces_warm_vms_and_runs_again_but_an_edit_of_its_notes_or_an_outage_does_not() {
    let (w, _store) = world().await;
    w.change_pool("p", json!({"warm": 1})).await;
    let analyst = w.user("default", "analyst").await;
    let arguments = [&w.file("s", "harmless"), "--once", "--kubeconfig", &analyst];
    let once = async || submit(&w, &arguments, &[]).await[0]["replayed"] == true;
    assert!(!once().await);
    w.until_true("SELECT count(*) = 1 AND bool_and(vm_state = 'ready') FROM vm_pool_leases WHERE vm_token IS NOT NULL")
        .await;
    let (warm, first) = (w.proxmox.clones().remove(0), w.pool("p").await["status"]["templates"].take());

    w.proxmox.set_config(9000, "description", Some("patched on Tuesday"));
    w.proxmox.set_config(9000, "tags", Some("golden"));
    w.proxmox.inject(Call::Resources, Fault::Refuse(500, "busy".into()), usize::MAX);
    w.pool_status("p", |status| status.holds("Ready").is_none()).await;
    w.proxmox.clear_faults();
    w.pool_holds("p", "Ready").await;
    w.resyncs().await;
    assert_eq!(w.proxmox.guest(warm.vmid).unwrap().instance, warm.instance);
    assert!(once().await);

    let template = w.proxmox.guest(9000).unwrap();
    w.proxmox.remove(9000);
    w.proxmox.add(template.with("vmgenid", "5c3d1b0e-0000-4000-8000-000000000002"));
    w.pool_status("p", |status| status["templates"][0]["vmid"] == 9000 && status["templates"] != first).await;
    w.destroyed(&warm).await;
    assert!(!once().await);
}

#[tokio::test]
async fn once_waits_for_the_template_of_a_pool_that_has_just_been_applied() {
    let (w, _store) = world().await;
    let template = w.proxmox.guest(9000).unwrap();
    w.proxmox.remove(9000);
    w.add(pool("q", 9110, 9110).with(discs())).await;
    let arguments = [&w.file("s", "harmless"), "--once", "--pool", "p=q"];
    let restore = async {
        w.resyncs().await;
        w.proxmox.add(template);
    };
    let (submitted, ()) = tokio::join!(submit(&w, &arguments, &[]), restore);
    assert_eq!(submitted[0]["phase"], "Succeeded");
}

#[tokio::test]
async fn once_does_not_go_by_the_template_that_a_pool_has_just_lost() {
    let (w, _store) = world().await;
    let arguments = [&w.file("s", "harmless"), "--once"];
    submit(&w, &arguments, &[]).await;

    // This lock keeps the controller from storing the change.
    let mut lock = w.db.begin().await.unwrap();
    sqlx::query("SELECT FROM sandpool.pools FOR NO KEY UPDATE").execute(&mut *lock).await.unwrap();
    w.patch_pool("p", json!({"spec": {"template": {"vmid": 9001}}})).await.unwrap();
    let path = "/apis/access.sandpool.dev/v1alpha1/namespaces/default/usablepools";
    let usable: Value = serde_json::from_str(&w.kubectl(&["get", "--raw", path]).await).unwrap();
    assert_eq!(usable["items"][0]["templates"], json!([]));

    let (submitted, unlocked) = tokio::join!(submit(&w, &arguments, &[]), lock.rollback());
    unlocked.unwrap();
    assert_eq!(w.job(submitted[0]["job"].text()).await["status"]["stages"][0]["template"]["vmid"], 9001);
}

#[tokio::test]
async fn an_erased_sample_leaves_no_byte_and_no_name_and_does_not_run_again() {
    let (w, store) = world().await;
    let (secret, hash) = (b"customer's secret sample", sha256("customer's secret sample"));
    let as_job =
        |name: &str| echo_job(name, secret).with(json!({"analysisId": ANALYSIS, "sample": {"name": "payroll.xls"}}));
    submit(&w, &[&w.file("innocent", "another sample")], &[]).await;
    let others = stored(&store, "default");
    submit(&w, &[&w.file("payroll.xls", secret)], &[]).await;
    w.add(as_job("payroll")).await;
    w.succeeded("payroll").await;
    w.add(
        job("payroll-live", [worker("work", "p")])
            .with(json!({"sample": {"sha256": hash.to_uppercase(), "name": "payroll.xls"}})),
    )
    .await;
    w.running("payroll-live", "work").await;
    w.add_namespace("other").await;
    w.upload("other", secret).await.unwrap();
    w.add(echo_job("other/theirs", secret)).await;
    w.succeeded("other/theirs").await;

    w.prints(&["--kubeconfig", &w.user("default", "analyst").await, "erase", &hash, "--yes"], 1, &["sandpool-erase"])
        .await;
    w.prints(&["erase", &hash[..12], "--yes"], 1, &["whole SHA-256"]).await;
    w.prints(&["erase", &sha256("typo"), "--yes"], 1, &["has nothing of that sample"]).await;
    w.prints(&["erase", &hash], 1, &["its 3 runs", "nothing was erased"]).await;
    let eraser = w.user("default", "erase").await;
    w.prints(
        &["--kubeconfig", &eraser, "erase", &hash, "--yes"],
        0,
        &["was erased by system:serviceaccount:default:erase"],
    )
    .await;

    let left = stored(&store, "default");
    assert!(
        left.len() == others.len() && others.iter().all(|file| left.contains(file)),
        "the shared output stays: {left:?}"
    );
    let traces = [w.back_up_database().await, w.kubectl(&["get", "aj", "-o", "json"]).await].concat();
    assert!(!traces.contains("payroll") && !traces.contains("secret sample"), "{traces}");
    w.prints(
        &["get", "theirs", "-n", "other", "back", "--output-dir", &w.dir.join("theirs").display().to_string()],
        0,
        &[],
    )
    .await;
    w.prints(&["get", &hash], 1, &["was erased by system:serviceaccount:default:erase at"]).await;
    w.prints(&["history", "-n", "default", "--sample", &hash], 0, &["Succeeded, erased by"]).await;
    w.prints(&["erase", &hash], 0, &["was erased by"]).await;

    let clones = w.count(Action::Created);
    w.add(echo_job("unnamed", secret)).await;
    w.waiting("unnamed", "InputMissing").await;
    w.kubectl(&["delete", "aj", "unnamed"]).await;
    w.upload("default", secret).await.unwrap();
    w.add(as_job("payroll")).await;
    w.failed("payroll", "Erased", "was erased by").await;
    w.prints(&["erase", &hash, "--yes"], 0, &["its 2 runs"]).await;
    assert!(w.count(Action::Created) == clones && !w.back_up_database().await.contains("payroll"));
    w.upload("default", secret).await.unwrap();
    w.add(as_job("on-purpose").with(json!({"attempt": 2}))).await;
    w.succeeded("on-purpose").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn an_erasure_outlasts_a_crash_and_takes_back_an_upload_and_a_job_of_the_same_moment() {
    let (mut w, store) = world().await;
    let content = random_bytes(100_000);
    let (hash, (first, rest)) = (sha256(&content), content.split_at(50_000));
    submit(&w, &[&w.file("s", &content)], &[]).await;

    // This lock keeps the erasure from getting further than the deletion of its jobs.
    let mut lock = w.db.begin().await.unwrap();
    sqlx::query("SELECT FROM sandpool.files FOR UPDATE").execute(&mut *lock).await.unwrap();
    w.prints(&["erase", &hash, "--yes", "--timeout", "0"], 1, &["it goes on by itself"]).await;
    w.add(echo_job("meanwhile", &content)).await;
    w.until_true("SELECT count(*) = 1 FROM sandpool.stages WHERE reason = 'Erased'").await;
    store.take_away();
    lock.rollback().await.unwrap();
    w.until_true("SELECT scrubbed_at IS NOT NULL FROM sandpool.erasures").await;
    w.controller.kill();
    assert_eq!(w.value("SELECT done_at FROM sandpool.erasures").await, Value::Null);
    store.bring_back();
    w.controller.restart();
    w.until_true("SELECT done_at IS NOT NULL FROM sandpool.erasures").await;
    assert_eq!((stored(&store, "default"), w.all_jobs().await), (vec![], vec![]));

    w.access_available().await;
    w.upload("default", &content).await.unwrap();
    w.execute("UPDATE sandpool.files SET used_at = now() - interval '1 hour'").await;
    let path = format!("/apis/access.sandpool.dev/v1alpha1/namespaces/default/files/{hash}/proxy");
    let mut upload = w.command("kubectl");
    upload
        .args(["replace", "--raw", &path, "-f", "-"])
        .stdin(std::process::Stdio::piped())
        .stderr(std::process::Stdio::piped());
    let mut upload = upload.spawn().unwrap();
    let mut body = upload.stdin.take().unwrap();
    tokio::io::AsyncWriteExt::write_all(&mut body, first).await.unwrap();
    w.until_true("SELECT max(used_at) > now() - interval '10 minutes' FROM sandpool.files").await;
    w.prints(&["erase", &hash, "--yes"], 0, &[]).await;
    tokio::io::AsyncWriteExt::write_all(&mut body, rest).await.unwrap();
    drop(body);
    assert_contains(
        &String::from_utf8(upload.wait_with_output().await.unwrap().stderr).unwrap(),
        &["erased while it was being sent"],
    );
    assert_eq!(stored(&store, "default"), [""; 0]);
}

/// Adds the job `payroll`, which cannot be queued until the transaction that this returns has ended.
async fn add_unqueued_job(w: &World, sample: &[u8]) -> sqlx::PgTransaction<'static> {
    let mut lock = w.db.begin().await.unwrap();
    let take_its_row =
        "INSERT INTO analysis_jobs (id, sample_hash_sha256, status) VALUES ($1::text::uuid, '', 'queued')";
    sqlx::query(take_its_row).bind(ANALYSIS).execute(&mut *lock).await.unwrap();
    w.add(echo_job("payroll", sample).with(json!({"analysisId": ANALYSIS, "sample": {"name": "payroll.xls"}}))).await;
    w.until_true("SELECT EXISTS (SELECT FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted)").await;
    lock
}

#[tokio::test]
async fn an_erasure_waits_for_a_job_that_was_created_before_it_and_has_yet_to_be_queued() {
    let (w, _store) = world().await;
    let (secret, hash) = (b"a secret sample", sha256("a secret sample"));
    w.upload("default", secret).await.unwrap();
    w.add(job("live", [worker("work", "p")]).with(json!({"sample": {"sha256": hash}}))).await;
    w.running("live", "work").await;

    let lock = add_unqueued_job(&w, secret).await;
    w.prints(&["erase", &hash, "--yes", "--timeout", "0"], 1, &["it goes on by itself"]).await;
    w.until_true("SELECT count(*) = 1 FROM sandpool.stages WHERE closed_at IS NOT NULL").await;
    w.resyncs().await;
    assert_eq!(w.value("SELECT scrubbed_at FROM sandpool.erasures").await, Value::Null);
    lock.rollback().await.unwrap();

    w.until_true("SELECT done_at IS NOT NULL FROM sandpool.erasures").await;
    assert!(w.all_jobs().await.is_empty() && !w.back_up_database().await.contains("payroll"));
}

#[tokio::test]
async fn an_erasure_finds_a_sample_whose_only_trace_is_a_job_that_has_yet_to_be_queued() {
    let (w, _store) = world().await;
    let lock = add_unqueued_job(&w, b"never uploaded").await;
    let erase = ["erase", &sha256("never uploaded"), "--yes", "--timeout", "0"];
    w.prints(&erase, 1, &["its 1 run", "it goes on by itself"]).await;
    lock.rollback().await.unwrap();

    w.until_true("SELECT done_at IS NOT NULL FROM sandpool.erasures").await;
    assert!(w.all_jobs().await.is_empty() && !w.back_up_database().await.contains("payroll"));
}

#[tokio::test]
async fn an_erasure_takes_the_part_that_a_killed_upload_has_left() {
    let (mut w, store) = world().await;
    let content = random_bytes(100_000);
    let path = format!("/apis/access.sandpool.dev/v1alpha1/namespaces/default/files/{}/proxy", sha256(&content));
    let mut upload = w.command("kubectl");
    upload.args(["replace", "--raw", &path, "-f", "-"]).stdin(std::process::Stdio::piped()).kill_on_drop(true);
    let mut upload = upload.spawn().unwrap();
    tokio::io::AsyncWriteExt::write_all(upload.stdin.as_mut().unwrap(), &content[..50_000]).await.unwrap();
    until("a part", async || store.folder.join("_parts").read_dir().ok()?.next()).await.unwrap();
    w.controller.restart();
    drop(upload);
    w.access_available().await;
    assert_eq!(stored(&store, "_parts").len(), 1);
    w.prints(&["erase", &sha256(&content), "--yes"], 0, &[]).await;
    assert_eq!(stored(&store, "_parts"), [""; 0]);
}

#[tokio::test]
async fn an_erasure_reaches_a_job_and_files_that_a_restored_database_does_not_know() {
    let (w, store) = world().await;
    submit(&w, &[&w.file("s", "after the backup")], &[]).await;
    w.ends_clean().await;
    w.execute("DELETE FROM sandpool.stages; DELETE FROM sandpool.runs; DELETE FROM sandpool.files").await;
    w.prints(&["erase", &sha256("after the backup"), "--yes"], 0, &[]).await;
    assert_eq!((stored(&store, "default"), w.all_jobs().await), (vec![], vec![]));
}

#[tokio::test]
async fn a_row_that_cannot_be_read_is_not_called_an_outage() {
    let (w, _store) = world().await;
    let job = submit(&w, &[&w.file("s", "a sample")], &[]).await[0]["job"].text().to_owned();
    w.delete_job(&job).await;
    w.execute("UPDATE sandpool.runs SET outline = '[1]'").await;
    w.prints(&["get", &sha256("a sample")], 1, &["cannot read a row of its database"]).await;
    let path = format!("/apis/access.sandpool.dev/v1alpha1/namespaces/default/runs?job={job}");
    assert_contains(&w.run("kubectl", &["get", "--raw", &path, "-v=6"], "").await.stderr, &["424 Failed Dependency"]);
}
