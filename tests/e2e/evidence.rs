//! Whatever a sample does in its guest, each output is whole, marked, or missing with its cause.

use crate::support::*;

async fn with_real_guests() -> Option<(World, stack::FileStore)> {
    let template = Guest::real_template(9002, "pve1")?;
    let (w, store) = World::with_store(false).await;
    w.proxmox.add(template);
    w.add_pool(pool("p", 9100, 9101).with(json!({"template": {"vmid": 9002}})).with(posix())).await;
    Some((w, store))
}

/// Runs a script, and returns its stage however that ended.
async fn run(w: &World, name: &str, script: &str, more: Value) -> Value {
    w.add(job(name, [sh("run", script).with(more)])).await;
    w.finished_or(name, |_| false).await["stages"][0].take()
}

fn archive(name: &str, path: &str) -> Value {
    output(name, path).with(json!({"archive": true}))
}

/// The names in an archive that are not of folders. It must be sound to its end.
async fn members(w: &World, stage: &Value, name: &str) -> Vec<String> {
    let archive = w.file(&format!("{name}.tar"), w.content(stage, name).await);
    let listed = w.run("tar", &["--quoting-style=literal", "-tvf", &archive], "").await;
    assert_eq!((listed.code, &*listed.stderr), (0, ""));
    let files = listed.stdout.lines().filter(|line| !line.starts_with('d'));
    let mut names = Vec::from_iter(files.map(|line| line.split_once(" ./").unwrap().1.to_owned()));
    names.sort();
    names
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_real_guests_archive_has_every_file_though_children_rewrite_their_logs() {
    let Some((w, _store)) = with_real_guests().await else { return };
    let script = "cd /tmp; for n in $(seq 20); do echo $n >drop$n; done; echo hidden >.late-drop; echo late >late-drop
        for n in 1 2 3; do (while :; do dd if=/dev/zero of=log$n bs=64k count=32; done) >/dev/null 2>&1 & done; sleep 1";
    let stage = run(&w, "j", script, json!({"outputs": [archive("all", "/tmp"), output("some", "/tmp/*-drop")]})).await;
    let names = members(&w, &stage, "all").await;
    assert_eq!(names.iter().filter(|name| name.starts_with("drop")).count(), 20, "{names:?}");
    assert_eq!((names.len(), &file(&stage, "all")["truncated"]), (25, &json!(false)), "{stage}");
    assert_eq!(members(&w, &stage, "some").await, ["tmp/.late-drop", "tmp/late-drop"]);

    let stage = run(&w, "own", "touch é", json!({"outputs": [archive("all", "."), output("one", "?")]})).await;
    assert_eq!([members(&w, &stage, "all").await, members(&w, &stage, "one").await], [["é"], ["é"]]);

    let renames = "echo before; find /var/tmp -type f -exec mv {} {}.locked ';'; echo after";
    assert_eq!(w.content(&run(&w, "renames", renames, json!({})).await, "stdout").await, b"before\nafter\n");
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn endless_printing_does_not_fill_a_real_guests_disk() {
    let Some((w, _store)) = with_real_guests().await else { return };
    // Of the disk, this leaves room for sandpool's copy of the stream, and a copy of that.
    let script = "fallocate -l $(($(df -k / | awk 'NR == 2 { print $4 }') - 160000))k /filler; echo small >/note
        dd if=/dev/zero bs=1M count=200 2>/dev/null";
    let stage =
        run(&w, "j", script, json!({"outputs": [output("note", "/note")], "outputsTimeoutSeconds": 3000})).await;
    assert_eq!((&stage["phase"], w.content(&stage, "note").await), (&json!("Succeeded"), b"small\n".into()), "{stage}");
    let stdout = file(&stage, "stdout");
    assert_eq!((&stdout["bytes"], &stdout["truncated"]), (&json!(64 << 20), &json!(true)));
}

async fn streams_are_judged(shell: &str) {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool(shell, json!({})).await;
    let once_captured = "until grep -qr before .sandpool --include=stdout; do sleep 0.1; done";
    let tamper = |harm: &str| {
        format!("echo before; {once_captured}; for f in $(find .sandpool -name stdout); do {harm}; done; echo after")
    };

    let stage = run(&w, "renames", &tamper("mv $f $f.locked"), json!({})).await;
    match shell {
        "Posix" => assert_eq!(w.content(&stage, "stdout").await, b"before\nafter\n"),
        // Windows itself would refuse the rename.
        _ => assert_contains(why_missing(&stage, "stdout"), &["sandpool's copy in the guest", "does not exist"]),
    }
    let stage = run(&w, "encrypts", &tamper("printf 'oops!!' 1<>$f"), json!({})).await;
    assert_contains(file(&stage, "stdout")["incomplete"].text(), &["not what was printed"]);
    assert_eq!([&stage["output"]["truncated"], &file(&stage, "stderr")["truncated"]], [true, false]);
    w.prints(&["get", "encrypts"], 0, &["run/stdout is incomplete: it is not what was printed"]).await;
    let folder = w.dir.display().to_string();
    w.prints(&["get", "encrypts", "--zip", "--output-dir", &folder], 0, &["STATE", "  incomplete  "]).await;
    let zip = std::fs::read(w.dir.join("encrypts.zip")).unwrap();
    assert_contains(&String::from_utf8_lossy(&zip), &["run/stdout is incomplete"]);
    w.prints(&["why", "encrypts"], 0, &["Output: run/stdout is incomplete"]).await;

    let forge = tamper("rm $f; echo fake >$f; sha256sum <$f >$f.sha256");
    let stage = run(&w, "forges", &forge, json!({})).await;
    assert_contains(file(&stage, "stdout")["incomplete"].text(), &["not what was printed"]);

    let stage = run(&w, "forks", "echo parent; sleep 60 &", json!({})).await;
    assert_eq!((&stage["phase"], w.content(&stage, "stdout").await), (&json!("Succeeded"), b"parent\n".into()));
    assert_contains(file(&stage, "stdout")["incomplete"].text(), &["a child may have printed more"]);
    assert_contains(&w.controller.metrics().await, &[r#"sandpool_outputs_total{state="incomplete"} 4"#]);
}

#[tokio::test]
async fn a_posix_shell_vouches_only_for_streams_that_are_as_printed() {
    streams_are_judged("Posix").await;
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn powershell_vouches_only_for_streams_that_are_as_printed() {
    streams_are_judged("PowerShell").await;
}

async fn patterns_and_folders_are_packed(shell: &str) -> (World, stack::FileStore) {
    let (w, store) = World::with_store(false).await;
    w.add_shell_pool(shell, json!({})).await;
    let long = format!("{}/счёт {}", "d".repeat(90), "f".repeat(90));
    let script = format!(
        "mkdir -p tree/{} a/x-drop b; cd tree; echo deep >'{long}'; ln -s /etc link; head -c 3000000 /dev/zero >big; cd ..
        mkdir tree/.sandpool; touch tree/.sandpool/hidden a/x-drop/in a/.y-drop 'b/new -drop' b/other 'c[1]' c1 c2 'e[1]' b/яé b/яéé b/юé 'b/x\\y'", "d".repeat(90)
    );
    let optional = json!({"optional": true});
    let outputs = [
        archive("tree", "tree"),
        output("drops", "?/*-drop"),
        output("class", "c[0-9]"),
        output("literal", "c[1]"),
        output("alone", "e[1]"),
        output("wide", "b/я?"),
        output("star", "*"),
        archive("all", "."),
        output("none", "a/*.exe").with(optional),
    ];
    let stage = run(&w, "j", &script, json!({"outputs": outputs})).await;
    assert_eq!(members(&w, &stage, "tree").await, [".sandpool/hidden", "big", &long, "link -> /etc"]);
    assert_eq!(
        w.run("tar", &["-xOf", &w.dir.join("tree.tar").display().to_string(), &format!("./{long}")], "").await.stdout,
        "deep\n"
    );
    assert_eq!(members(&w, &stage, "drops").await, ["a/.y-drop", "a/x-drop/in", "b/new -drop"]);
    for name in ["all", "star"] {
        assert!(members(&w, &stage, name).await.iter().all(|name| !name.starts_with(".sandpool")));
    }
    assert_eq!(members(&w, &stage, "class").await, ["c1", "c2"]);
    assert_eq!(members(&w, &stage, "literal").await, ["c1", "c[1]"]);
    assert_eq!(members(&w, &stage, "alone").await, ["e[1]"]);
    assert_eq!(members(&w, &stage, "wide").await, ["b/яé"]);
    assert_eq!(why_missing(&stage, "none"), "nothing matches it");
    w.prints(&["get", "j", "none"], 1, &["error: run/none is missing"]).await;
    assert!(stage["files"].as_array().unwrap().iter().all(|file| file["truncated"] == false), "{stage}");
    assert_eq!(
        w.work_dir().join(".sandpool/copies").read_dir().unwrap().count(),
        1,
        "copies that were read are removed"
    );
    (w, store)
}

#[tokio::test]
async fn a_posix_shell_packs_patterns_and_folders() {
    let (w, _store) = patterns_and_folders_are_packed("Posix").await;
    let stage = run(&w, "backslash", "true", json!({"outputs": [output("o", r"b/x\*")]})).await;
    assert_eq!(members(&w, &stage, "o").await.len(), 1);
    // The kernel lets nobody read some of these.
    let stage = run(&w, "unreadable", "true", json!({"outputs": [archive("vm", "/proc/sys/vm")]})).await;
    assert_contains(file(&stage, "vm")["incomplete"].text(), &["not all of it could be read", "drop_caches"]);
    assert!(file(&stage, "vm")["truncated"] == true && members(&w, &stage, "vm").await.contains(&"swappiness".into()));

    for (path, more, message) in [
        ("/tmp/**/x", posix(), "cannot span folders"),
        ("/tmp/*", json!({}), "a pattern"),
        ("~/x", posix(), "not expanded"),
    ] {
        let job = job("j", [timed("run", "p", 0).with(json!({"outputs": [output("o", path)]}))]);
        let checked = w.run(BINARY, &["check", "-"], &format!("{job}\n{}", pool("p", 9100, 9101).with(more))).await;
        assert_contains(&checked.stdout, &[message]);
    }
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn powershell_packs_patterns_and_folders_and_names_what_it_cannot_open() {
    let (w, _store) = patterns_and_folders_are_packed("PowerShell").await;
    // .NET takes such a lock for what Windows calls a sharing violation.
    let script =
        "mkdir data; cd data; echo 1 >a; echo 2 >locked; echo 3 >z; exec 3<locked; flock 3; sleep 80 >/dev/null 2>&1 &";
    let stage = run(&w, "locked", script, json!({"outputs": [archive("data", "data")]})).await;
    assert_eq!(members(&w, &stage, "data").await, ["a", "z"]);
    assert_contains(file(&stage, "data")["incomplete"].text(), &["not all of it could be read: ./locked: "]);
}
