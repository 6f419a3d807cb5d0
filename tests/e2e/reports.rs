//! The shipped profile on real guests of the tools image: whatever a sample does, its file comes back and the report is true.

use crate::support::*;

pub const PROFILES: &str = include_str!("../../examples/profiles.yaml");
/// Each sample's own name is in the file that it drops, which is not text.
const DROP: &str = "printf 'dropped by %s\\377\\0\\r\\n' \"${0##*/}\" >/etc/dropped";

/// A name, what follows `#!/bin/sh`, and what is to be observed after the start.
type Sample = (&'static str, &'static str, &'static str);

const SAMPLES: [Sample; 3] = [
    ("exits", "DROP; exit 3", ", Exited 3"),
    ("agent", "DROP; killall -9 qemu-ga; sleep 600", ", AgentSilent"),
    ("deletes", "DROP; rm -r /var/tmp/sandpool", ", Exited 0"),
];

const MORE_SAMPLES: [Sample; 6] = [
    ("forks", "(sleep 10; DROP) &", ", Exited 0"),
    ("stays", "trap '' HUP INT TERM; DROP; while :; do sleep 5; done", ""),
    ("off", "DROP; sync; poweroff -f", ", PoweredOff"),
    ("fills", "DROP; fallocate -l 5G /a; cat /dev/zero >/b; sleep 600", ", DiskFull"),
    ("replaces", "DROP; rm /bin/sh /bin/tar; echo x >/bin/tar; ln -s tar /bin/sh", ", Exited 0"),
    ("backdates", "DROP; touch -t 200101010000 /etc/dropped /etc", ", Exited 0"),
];

pub fn script(body: &str) -> String {
    format!("#!/bin/sh\n{}\n", body.replace("DROP", DROP))
}

/// Emulated guests take a core each, so the tests that have several take turns.
pub static CROWD: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub async fn world_with(profiles: &str) -> Option<(World, stack::FileStore)> {
    let template = Guest::tools_template(9003, "pve1")?.parked();
    let (w, store) = World::with_store(false).await;
    w.proxmox.add(template);
    w.apply(profiles).await.unwrap();
    Some((w, store))
}

/// The gateway would be a third guest to boot for each sample, and `captures` has the profile with it.
fn without_gateway() -> String {
    PROFILES.replace("gateway: {pool: tools}", "").replace(", {name: network.json, from: detonate/network}", "")
}

async fn world() -> Option<(World, stack::FileStore)> {
    world_with(&without_gateway()).await
}

pub async fn json_of(w: &World, arguments: &[&str], code: i32) -> Value {
    serde_json::from_str(&w.prints(&[arguments, &["-o", "json"]].concat(), code, &[]).await).unwrap()
}

/// Waits for the job, checks that its sample's file has come back, and returns its report.
async fn report_with_dropped_file(w: &World, job: &str, sample: &str) -> Value {
    let status = w.finished_or(job, |_| false).await;
    let report = json_of(w, &["report", job], 0).await;
    let dropped = report["files"].as_array().unwrap().iter().find(|file| file["path"] == "/etc/dropped");
    let dropped = dropped.unwrap_or_else(|| panic!("{sample}: {report}"));
    let archive = w.file(&format!("{sample}.tar"), w.content(&status["stages"][1], "changed").await);
    let saved = format!("./{}", dropped["sha256"].text());
    let content = w.command("tar").args(["-xOf", &archive, &saved]).output().await.unwrap().stdout;
    assert_eq!(content, [b"dropped by ", sample.as_bytes(), b"\xff\0\r\n"].concat());
    assert_eq!(report["stages"][0]["observed"], status["stages"][0]["observed"]);
    report
}

/// Submits the samples together, checks each one's report, and returns what `submit` printed.
async fn analyse(w: &World, samples: &[Sample]) -> Value {
    let paths = Vec::from_iter(samples.iter().map(|(name, body, _)| w.file(&format!("inbox/{name}"), script(body))));
    let submit = ["submit", "--profile", "triage", "--once"].into_iter().chain(paths.iter().map(String::as_str));
    let submitted = json_of(w, &Vec::from_iter(submit), 0).await;

    for (index, &(name, _, expected)) in samples.iter().enumerate() {
        let job = submitted[index]["job"].text();
        let report = report_with_dropped_file(w, job, name).await;
        let (stage, told) = (&w.succeeded(job).await["stages"][0], &report["stages"][0]);
        assert_eq!(observed(told), format!("Started{expected}"), "{name}");
        assert_eq!(told["frozen"], !["off", "agent"].contains(&name), "{name}");
        let cause = match name {
            "off" => "powered off",
            "agent" => "the guest agent does not answer",
            "deletes" => "does not exist",
            "replaces" => "/bin/sh",
            _ => continue,
        };
        assert_contains(why_missing(stage, "printed"), &[cause]);
        assert_contains(&told["gaps"].to_string(), &["printed is missing", cause]);
    }
    submitted
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_sample_that_forks_stays_fills_or_hides_gets_a_true_report_too() {
    let _turn = CROWD.lock().await;
    let Some((w, _store)) = world().await else { return };
    analyse(&w, &MORE_SAMPLES).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn whatever_a_sample_does_its_file_comes_back_with_a_true_report() {
    let _turn = CROWD.lock().await;
    let Some((w, _store)) = world().await else { return };
    let submitted = analyse(&w, &SAMPLES).await;
    let quiet = json_of(&w, &["report", submitted[0]["job"].text()], 0).await;
    assert_eq!(
        (&quiet["counts"], &quiet["notExamined"]),
        (&json!({"created": 1, "changed": 0, "deleted": 0}), &json!([]))
    );
    w.prints(&["report", submitted[0]["job"].text()], 0, &["exited with 3", "1 created", "/etc/dropped"]).await;
    w.ends_clean().await;

    // The same files again are replays, and so quick enough to wait for.
    let paths = SAMPLES.map(|(name, ..)| w.dir.join("inbox").join(name).display().to_string());
    let again =
        [&["submit", "--profile", "triage", "--once", "--wait"], &paths.each_ref().map(String::as_str)[..]].concat();
    w.prints(&again, 0, &["started, exited with 3; 1 file changed", "the guest agent fell silent"]).await;
    let summary = json_of(&w, &again, 0).await;
    assert_eq!((&summary[0]["started"], &summary[0]["changed"]), (&json!(true), &json!(["/etc/dropped"])));
    assert_contains(&summary[2]["gaps"].to_string(), &["detonate/printed is missing"]);
}

#[tokio::test]
#[ignore = "slow; scripts/test --all runs it"]
async fn a_restart_is_seen_a_stop_keeps_the_evidence_and_what_cannot_start_is_not_called_clean() {
    let _turn = CROWD.lock().await;
    let Some((w, _store)) = world().await else { return };
    let unfit = [
        ("empty", "", "an empty file"),
        ("zip", "PK\x03\x04", "a zip archive"),
        ("crlf", "#!/bin/sh\r\nid\r\n", "CRLF"),
    ];
    let paths = unfit.map(|(name, content, _)| w.file(name, content));
    let submit = [&["submit", "--profile", "triage", "--once"], &paths.each_ref().map(String::as_str)[..]].concat();
    let submitted = json_of(&w, &submit, 0).await;
    // A busy machine could take longer to boot than the profile's minute.
    let patient = w.file("patient.yaml", without_gateway().replace("{seconds: 60}", "{seconds: 3600}"));
    let reboots =
        json_of(&w, &["submit", &w.file("reboots", script("DROP; sync; reboot -f")), "-f", &patient], 0).await;

    let job = reboots[0]["job"].text();
    w.finished_or(job, |status| observed(&status["stages"][0]).contains("Restarted")).await;
    w.prints(&["stop", job], 0, &[]).await;
    let report = report_with_dropped_file(&w, job, "reboots").await;
    assert_eq!(observed(&report["stages"][0]).replace("AgentSilent, ", ""), "Started, Restarted");
    w.failed(job, "Stopped", "").await;

    for (index, (_, _, cause)) in unfit.into_iter().enumerate() {
        w.finished_or(submitted[index]["job"].text(), |_| false).await;
        w.failed(submitted[index]["job"].text(), "NotStarted", cause).await;
    }
    w.prints(&["report", submitted[0]["job"].text()], 0, &["NotStarted", "has not been seen to start"]).await;
    let summary = w.prints(&[&submit[..], &["--wait"]].concat(), 1, &["was not started: it is a zip archive"]).await;
    assert!(!summary.contains("changed"), "{summary}");
    w.ends_clean().await;
}

#[tokio::test]
async fn a_sample_runs_as_the_pools_user() {
    let Some((w, _store)) = world().await else { return };
    w.change_pool("triage", json!({"guest": {"user": "lab"}})).await;
    let stage = detonate("run", 3600).with(json!({"pool": "triage", "outputs": [output("who", "who")]}));
    w.add_sample("s", script("id -un >who; kill 0"), [stage]).await;
    w.finished_or("s", |status| observed(&status["stages"][0]) == "Started, Exited 143").await;
    w.finish("s", "run", "stopped").await;
    assert_eq!(w.content(&w.finished_or("s", |_| false).await["stages"][0], "who").await, b"lab\n");
}

#[tokio::test]
async fn a_hostile_report_is_shown_as_text_or_refused() {
    let (w, _store) = World::with_bare_pool(false).await;
    let file = json!({"stage": "a", "volume": "1", "path": "/\u{1b}[2J\u{202e}", "change": "created", "kind": "file", "saved": false, "own": false});
    let counts = json!({"created": 1, "changed": 0, "deleted": 0});
    let hostile = json!({"version": 1, "counts": counts, "files": [file], "yara": [], "notExamined": [{"what": "x\ny", "why": "\u{7}"}]});
    for (name, report, code, shown) in [
        ("escapes", hostile.to_string(), 0, r"/\u001b[2J\u202e (not saved)"),
        ("deep", "[".repeat(60_000), 1, "it is not a JSON object"),
        ("newer", json!({"version": 2}).to_string(), 1, "use a newer sandpool"),
    ] {
        let files = json!({"disks": [{"from": "a"}], "inputs": [{"name": "r", "text": report}], "outputs": [output("report", "/disc/r")]});
        w.add(job(name, [timed("a", "p", 0), timed("b", "p", 0).with(files)])).await;
        w.succeeded(name).await;
        assert!(!w.prints(&["report", name], code, &[shown]).await.contains(['\u{1b}', '\u{7}']));
    }
}
