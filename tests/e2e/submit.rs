//! `submit`, `upload` and `get`.

use crate::support::*;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, BufReader};

fn profile() -> Value {
    let first = sh("static", "").with(json!({
    "exec": {"command": ["sh", "-c", r#"basename "$0"; sh triage.sh "$0" >report.json"#, "$(SAMPLE)"]},
        "inputs": [{"sample": true}, {"name": "triage.sh", "text": r#"! grep -q evil "$1" && wc -c <"$1""#}],
        "outputs": [{"name": "report", "path": "report.json"}],
    }));
    let second =
        sh("second", "cat static.json").with(json!({"inputs": [{"name": "static.json", "from": "static/report"}]}));
    json!({"apiVersion": "sandpool.dev/v1alpha1", "kind": "AnalysisProfile", "metadata": {"name": "triage"}, "spec": {"stages": [first, second]}})
}

async fn an_analysts_day(s3: bool) {
    let (w, _store) = World::with_store(s3).await;
    // These guests share one folder, so they take turns.
    w.add_shell_pool("Posix", discs().with(range(9100, 9100))).await;
    w.add(profile()).await;
    let (analyst, out) = (w.user("default", "analyst").await, w.dir.join("out"));
    let run = async |arguments: &[&str], code, parts: &[&str]| {
        w.prints(&[&["--kubeconfig", &analyst], arguments].concat(), code, parts).await
    };
    let read = |path: &str| std::fs::read_to_string(out.join(path)).unwrap();
    for (name, content) in [("a b;$(x).exe", "1"), ("CON.exe", ""), ("deep/счёт.pdf.exe", "333"), ("bad", "evil")] {
        w.file(&format!("inbox/{name}"), content);
    }
    std::os::unix::fs::symlink(&w.kubeconfig, w.dir.join("inbox/link")).unwrap();
    let (inbox, folder) = (w.dir.join("inbox").display().to_string(), out.display().to_string());
    let submit = ["submit", &inbox, "--profile", "triage", "--once", "--output-dir", &folder];
    run(&submit, 1, &["1 of 4 files failed", "CommandFailed", "[4/4]"]).await;
    for (name, size) in [("a_b___x_.exe", 1), ("_CON.exe", 0), ("счёт.pdf.exe", 3)] {
        assert_eq!(
            [read(&format!("{name}/static/stdout")), read(&format!("{name}/second/stdout"))],
            [format!("{name}\n"), format!("{size}\n")]
        );
    }
    assert_eq!(out.join("bad/static/report").metadata().unwrap().permissions().mode() & 0o111, 0);

    let (vms, uploaded) = (w.count(Action::Created), w.controller.metrics().await);
    let again: Value = serde_json::from_str(&run(&[&submit[..], &["-o", "json"]].concat(), 1, &[]).await).unwrap();
    assert!(again.as_array().unwrap().iter().all(|file| file["replayed"] == true) && w.count(Action::Created) == vms);
    let counter = r#"sandpool_file_bytes_total{direction="uploaded"} 8"#;
    assert!(uploaded.contains(counter) && w.controller.metrics().await.contains(counter));

    let name = again[3]["job"].text();
    run(&["get", name], 0, &["static/report", "second/stdout", &stack::sha256("3\n")]).await;
    run(&["get", name, "reprot"], 1, &["no output \"reprot\"; it has static/report"]).await;
    run(&["get", name, "report", "--output-dir", &folder], 0, &["Saved"]).await;
    for start in ["3", "wrong"] {
        std::fs::remove_file(out.join("static/report")).unwrap();
        w.file("out/static/report.part", start);
        run(&["get", name, "report", "--output-dir", &folder], 0, &["Saved"]).await;
        assert!(read("static/report") == "3\n" && !out.join("static/report.part").exists());
    }
    std::os::unix::fs::symlink(&w.dir, out.join("second")).unwrap();
    run(&["get", name, "--output-dir", &folder], 1, &["is a link"]).await;
    run(&["get", name, "--zip", "--output-dir", &folder], 0, &[".zip"]).await;
    let unzip = "import sys, zipfile\nz = zipfile.ZipFile(sys.argv[1])\nprint(z.read('static/report', b'infected'))\nz.read('static/report')";
    let unzipped = w.run("python3", &["-c", unzip, &format!("{folder}/{name}.zip")], "").await;
    assert!(unzipped.stdout == "b'3\\n'\n" && unzipped.stderr.contains("password required"), "{unzipped:?}");
    w.ends_clean().await;
}

#[tokio::test]
async fn an_analyst_submits_a_folder_and_gets_the_results_from_a_folder() {
    an_analysts_day(false).await;
}

#[tokio::test]
async fn an_analyst_submits_a_folder_and_gets_the_results_from_s3() {
    an_analysts_day(true).await;
}

#[tokio::test]
async fn each_way_to_say_how_works_and_each_mistake_is_named() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", discs()).await;
    w.add_pool(pool("bare", 9200, 9200)).await;
    let sample = w.file("sample", "abc");
    let saved_by_notepad =
        w.file("profile.yaml", format!("\u{feff}{}", serde_yaml::to_string(&profile()).unwrap().replace('\n', "\r\n")));
    let no_input = w.file("job.yaml", job("j", [timed("run", "p", 0)]).to_string());
    for (how, code, message) in [
        (&["-f", &saved_by_notepad, "--wait"][..], 0, "Succeeded"),
        (&["--pool", "p", "--wait", "--", "grep", "abc", "$(SAMPLE)"], 0, "Succeeded"),
        (&["--pool", "bare", "--", "true"], 1, "set spec.guest.discStorage in pool \"bare\""),
        (&["--pool", "q", "--", "true"], 1, "the pools are bare, p"),
        (&["--profile", "none"], 1, "has no profile \"none\"; apply one"),
        (&["-f", &no_input], 1, "inputs: [{sample: true}]"),
        (&["/dev/zero", "--pool", "p", "--", "true"], 1, "it is not a regular file"),
        (&[], 2, "--profile"),
    ] {
        w.prints(&[&["submit", &sample], how].concat(), code, &[message]).await;
    }
    w.prints(&["check", &saved_by_notepad], 0, &["Checked 1 profile"]).await;
    w.prints(&["upload", &sample], 0, &[&stack::sha256("abc")]).await;
    w.prints(&["doctor", "-n", "sandpool", "--try", "p"], 0, &["file store: answers", "upload", "came back whole"])
        .await;
}

#[tokio::test]
async fn no_command_overwrites_or_mixes_results() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", discs()).await;
    let (out, read) = (w.dir.join("out").display().to_string(), |path: String| std::fs::read_to_string(path).unwrap());
    let submit = async |content: &str| {
        let sample = w.file("invoice.sh", content);
        let arguments =
            ["submit", &sample, "--once", "--output-dir", &out, "-o", "json", "--pool", "p", "--", "cat", "$(SAMPLE)"];
        serde_json::from_str::<Value>(&w.prints(&arguments, 0, &[]).await).unwrap()[0].take()
    };
    let (first, second) = (submit("first").await, submit("second").await);
    assert_eq!(read(format!("{out}/invoice.sh/run/stdout")), "first");
    assert_eq!(read(format!("{out}/{}/run/stdout", second["job"].text())), "second");
    assert_eq!(submit("first").await["folder"], first["folder"], "a replay is the same run");

    let get = async |job: &Value, more: &[&str], code, part| {
        w.prints(&[&["get", job["job"].text(), "--output-dir", first["folder"].text()], more].concat(), code, &[part])
            .await
    };
    get(&second, &[], 1, "run has the results of another run").await;
    get(&first, &[], 0, "Saved").await;
    let annotated = w.file("out/invoice.sh/run/stdout", "with my notes");
    get(&first, &[], 1, "has been changed since it was saved").await;
    std::fs::remove_file(w.dir.join("out/invoice.sh/run/.sandpool-run")).unwrap();
    get(&second, &[], 1, "has files that are not of this run").await;
    get(&first, &["--zip"], 0, "Saved").await;
    get(&first, &["stderr", "--zip"], 1, ".zip is there already").await;
    w.lease("live", "p").await;
    w.prints(&["screenshot", "live", &annotated], 1, &["is there already"]).await;
    assert_eq!(read(annotated), "with my notes");
}

#[tokio::test]
async fn submit_says_why_a_job_needs_another_vm() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", discs()).await;
    w.add(profile()).await;
    w.proxmox.inject(Call::Clone, Fault::TaskError("no such luck".into()), 1);
    w.proxmox.hang(Call::Start, "pve1");

    let mut submit = w.command(BINARY);
    submit.args(["submit", &w.file("s", "a sample"), "--profile", "triage", "--wait"]).stderr(Stdio::piped());
    let mut submit = submit.spawn().unwrap();
    let mut lines = BufReader::new(submit.stderr.take().unwrap()).lines();
    let line = until("the cause", async || {
        Some(lines.next_line().await.unwrap().expect("submit has ended")).filter(|line| line.contains("no such luck"))
    })
    .await;
    assert_contains(&line, &["static is getting a VM: trying another VM"]);
}
