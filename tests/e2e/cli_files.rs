//! `check` and `import`, the commands that read users' files.

use crate::support::*;
use std::io::Write;
use std::process::{Command, Stdio};

/// Runs the binary with no cluster, and returns its exit code, stdout and stderr.
fn offline(arguments: &[&str], stdin: &[u8]) -> (i32, String, String) {
    let mut command = Command::new(BINARY);
    let mut child = command
        .args(arguments)
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let _refused_early = child.stdin.take().unwrap().write_all(stdin);
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// Each manifest, with what a refusal must name; nothing, if it is to be accepted.
fn manifests() -> Vec<(String, &'static str)> {
    let pool_with = |spec: Value| pool("p", 9100, 9107).with(spec).to_string();
    let job_with = |spec: Value| job("j", [worker("a", "p")]).with(spec).to_string();
    let stage = |yaml: &str| {
        format!(
            "apiVersion: sandpool.dev/v1alpha1\nkind: AnalysisJob\nmetadata: {{name: j}}\nspec:\n  stages:\n  - {{name: a, pool: p, {yaml}}}\n"
        )
    };
    let edited = |from: &str, to: &str| include_str!("../../examples/pools.yaml").replacen(from, to, 1);
    vec![
        (pool_with(json!({})), ""),
        (pool_with(range(100_000, 199_999)), ""),
        (pool_with(range(100_000, 200_000)), "spec.vmidRange"),
        (pool_with(range(9107, 9100)), "spec.vmidRange"),
        (pool_with(range(99, 100)), "spec.vmidRange.min"),
        (pool_with(json!({"vmidRange": {"max": 5_000_000_000u64}})), "spec.vmidRange.max"),
        (pool_with(json!({"template": {"vmid": 9103}})), "spec.template.vmid"),
        (pool_with(json!({"template": null})), "spec.template"),
        (pool_with(json!({"nodes": [{"name": "a", "template": {"vmid": 9100}}]})), "spec.nodes"),
        (pool_with(json!({"nodes": [{"name": "a"}, {"name": "a"}]})), "spec.nodes"),
        (pool_with(json!({"guestType": "Windows"})), "spec.guestType"),
        (pool_with(json!({"staleLeaseSeconds": 1})), "spec.staleLeaseSeconds"),
        (pool_with(json!({"warm": "2"})), "spec.warm"),
        (pool_with(json!({"warm": 1.5})), "spec.warm"),
        (pool_with(json!({"warm": null, "proxmox": {}, "readiness": {}})), ""),
        (pool_with(json!({"wram": 2})), "spec.wram"),
        (pool_with(json!({"readiness": {"until": "Booted"}})), "spec.readiness.until"),
        (pool_with(json!({"namespaceSelector": {"matchExpressions": [{"key": "a", "operator": "Exists"}]}})), ""),
        (pool_with(json!({"namespaceSelector": {"matchLabels": {"lab": true}}})), "matchLabels.lab"),
        (job_with(json!({"analysisId": "6F1C0000-0000-4000-8000-000000000001", "priority": -1000})), ""),
        (job_with(json!({"analysisId": "42"})), "spec.analysisId"),
        (job_with(json!({"priority": 1001})), "spec.priority"),
        (job_with(json!({"sample": {"name": "é".repeat(1024)}})), ""),
        (job_with(json!({"sample": {"name": "é".repeat(1025)}})), "spec.sample.name"),
        (job_with(json!({"stages": []})), "spec.stages"),
        (job_with(json!({"stages": [worker("a", "p"), worker("a", "q")]})), "spec.stages"),
        (stage("timed: {seconds: 0}"), ""),
        (stage("timeoutSeconds: 5"), "spec.stages[0]"),
        (stage("worker: "), "spec.stages[0]"),
        (stage("worker: {}, timed: {seconds: 1}"), "spec.stages[0]"),
        (stage("worker: {}, keep: yes"), "spec.queueTimeoutSeconds"),
        (stage("worker: {}, keep: no"), ""),
        (stage("worker: {image: x}"), "spec.stages[0].worker.image"),
        (stage("exec: {command: [sleep, 5]}"), "spec.stages[0].exec.command[1]"),
        (stage("exec: {command: [echo, on]}"), "spec.stages[0].exec.command[1]"),
        (stage("exec: {command: [echo, 'on', 1.2.3, 2026-01-01, 12:30]}"), ""),
        (edited("", ""), ""),
        (edited("min: 9100", "min: 9_100"), ""),
        (edited("min: 9100", "min: 9100.0"), ""),
        (edited("min: 9100", "min: 0x238c"), ""),
        (edited("  guestType: windows\n", "  guestType: linux\n  guestType: windows\n"), ""),
        (edited("name: windows", "name: Windows"), "metadata.name"),
        (edited("name: windows", "name: windows\n  labels: {team: a b}"), "metadata.labels"),
        (edited("name: windows", "name: windows\n  lables: {}"), "metadata.lables"),
        (edited("name: windows", "name: windows\n  annotations: {Example.com/note: a b}\nstatus: {leased: 3}"), ""),
        (edited("kind: VmPool", "kind: VMPool"), "kind"),
        (edited("v1alpha1", "v1"), "sandpool.dev/v1"),
        (edited("  guestType", "\tguestType"), "line"),
        (edited("max: 9107", "max: 9200"), "overlaps pool \"windows\""),
        (edited("vmid: 9001", "vmid: 9104"), "spec.template: vmid 9104"),
    ]
}

#[tokio::test]
async fn check_and_kubectl_apply_agree() {
    let w = World::new([]).await;
    let mut disagreements = Vec::new();
    for (manifest, field) in manifests() {
        // Pools are compared with stored ones only, so these two cannot be dry runs.
        let for_real = field.contains("pool \"") || field.contains("vmid 9104");
        let applied = w
            .run(
                "kubectl",
                &["apply", if for_real { "--dry-run=none" } else { "--dry-run=server" }, "-f", "-"],
                &manifest,
            )
            .await;
        let (code, stdout, _) = offline(&["check", "-"], manifest.as_bytes());
        let as_expected = |code: i32, text: &str| (code == 0) == field.is_empty() && text.contains(field);
        if !as_expected(applied.code, &applied.stderr) || !as_expected(code, &stdout) {
            disagreements.push(format!("{manifest}\nexpected: {field}\nkubectl: {}\ncheck: {stdout}", applied.stderr));
        }
        if for_real {
            w.kubectl(&["delete", "vmpools", "--all"]).await;
        }
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n----\n"));
}

fn as_people_save_it(text: &str) -> [Vec<u8>; 3] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    [text.trim_end().into(), windows.into(), utf16]
}

#[test]
fn check_reads_files_as_people_save_them() {
    let (a, b) = (pool("a", 9100, 9107), pool("b", 9107, 9110));
    let yaml = |object: &Value| serde_yaml::to_string(object).unwrap();
    let other_kinds =
        "apiVersion: v1\nkind: ConfigMap\n---\napiVersion: other.example/v1\nkind: VmPool\n---\n- a list\n";
    for text in [
        format!(
            "---\n# nothing\n---\n{}--- # next\n{other_kinds}---\n{}---\n",
            yaml(&a).replace("9107", "9107  # last"),
            yaml(&b)
        ),
        yaml(&json!({"apiVersion": "v1", "kind": "List", "items": [a, b]})),
        format!("{:#}\n", json!({"apiVersion": "v1", "kind": "List", "items": [a, b]})),
    ] {
        for saved in as_people_save_it(&text) {
            let (code, stdout, stderr) = offline(&["check", "-"], &saved);
            assert!(
                code == 1 && stdout.contains("overlaps pool \"a\" (9100-9107) at vmids 9107"),
                "{text}\n{stdout}{stderr}"
            );
        }
    }
    assert_contains(&offline(&["check", "-"], format!("{a}\n{b}").as_bytes()).1, &["overlaps"]);
    assert_contains(&offline(&["check", "-"], other_kinds.as_bytes()).2, &["error: found no pool, job or profile"]);
    let profile = crate::reports::PROFILES.rsplit("---").next().unwrap();
    let (code, findings, summary) = offline(&["check", "-"], profile.as_bytes());
    assert_eq!((code, findings.trim()), (0, ""));
    assert_contains(&summary, &["Checked 1 profile in 1 file", "add the pools' manifests"]);
}

#[test]
fn check_compares_the_files_of_a_folder_and_warns_of_a_ttl_with_no_id() {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("check");
    std::fs::create_dir_all(folder.join("team")).unwrap();
    let ttl = job("j", [worker("a", "a")]).with(json!({"ttlSecondsAfterFinished": 60}));
    for (file, object) in [
        ("a.yaml", pool("a", 9100, 9107)),
        ("team/b.YML", pool("b", 9105, 9110)),
        ("team/j.json", ttl),
        ("notes.txt", json!("{")),
    ] {
        std::fs::write(folder.join(file), object.to_string()).unwrap();
    }
    let (code, stdout, stderr) = offline(&["check", folder.to_str().unwrap()], b"");
    assert_contains(
        &stdout,
        &["team/b.YML: error: VmPool b: spec.vmidRange: 9105-9110 overlaps pool \"a\" in /", "a.yaml (9100-9107)"],
    );
    assert!(code == 1 && stderr.contains("2 faults among 2 pools and 1 job in 3 files"), "{stderr}");
    let (code, stdout, _) = offline(&["check", folder.join("team").to_str().unwrap()], b"");
    assert!(code == 0 && stdout.contains("warning: AnalysisJob j: has a TTL but no analysisId"), "{stdout}");
    assert_contains(&offline(&["check", "nonesuch.yaml"], b"").1, &["nonesuch.yaml: error: No such file"]);
}

#[test]
fn a_huge_file_or_an_alias_bomb_is_refused() {
    for command in ["check", "import"] {
        let (code, stdout, stderr) = offline(&[command, "/dev/zero"], b"");
        assert!(code == 1 && (stdout + &stderr).contains("larger than 16 MiB"));
    }
    let bomb: String = (1..30).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9))).collect();
    let (code, stdout, _) = offline(&["check", "-"], format!("a0: &a0 x\n{bomb}").as_bytes());
    assert!(code == 1 && stdout.contains("alias"), "{stdout}");
}

const SETTINGS: &str = "VM_POOL_VMID_MIN=9100
VM_POOL_VMID_MAX=9107         # 8 slots
VM_POOL_STALE_LEASE_SECONDS=1800

LINUX_VM_POOL_VMID_MIN=9200
LINUX_VM_POOL_VMID_MAX=9207   # 8 slots
LINUX_VM_POOL_STALE_LEASE_SECONDS=600
";

#[tokio::test]
async fn what_import_prints_applies_and_runs_jobs() {
    let w = World::new([]).await;
    w.apply(&offline(&["import", "-", "--bridge", "vmbr9"], SETTINGS.as_bytes()).1).await.unwrap();
    for (pool, window, name, template) in
        [("windows", 1800, "sandgnat-9100", 9000), ("linux", 600, "sandgnat-static-9200", 9001)]
    {
        w.pool_status(pool, |status| status["capacity"] == 8 && status["staleLeaseSeconds"] == window).await;
        let vm = w.proxmox.guest(w.lease(pool, pool).await).unwrap();
        assert_eq!((&*vm.config["name"], vm.source), (name, Some(template)));
        w.release(pool).await;
    }
}

#[test]
fn import_reads_files_as_people_type_them_and_prints_no_secret() {
    let clean = offline(&["import", "-"], format!("{SETTINGS}PROXMOX_NODE=pve2\n").as_bytes()).1;
    assert_contains(&clean, &["max: 9107", "name: pve2", "warm: 0"]);
    let typed = "export VM_POOL_VMID_MAX=9150\n  export VM_POOL_VMID_MAX = \"9107\" # later wins\n#LINUX_VM_POOL_VMID_MAX=1\n# LINUX_VM_POOL_VMID_MIN=1\n\
        LINUX_VM_POOL_VMID_MAX='9207'\nVM_POOL_VMID_MIN=\nGREETING=it's $unrelated and broken\nPROXMOX_NODE=pve2\nPROXMOX_HOST=pve.lab\nPROXMOX_TOKEN_NAME=gnat\n\
        PROXMOX_TOKEN_VALUE=hunter2\nDATABASE_URL=postgresql://gnat:hunter2@db/gnat\nPROXMOX_VERIFY_SSL=False\n";
    for saved in as_people_save_it(typed) {
        let (code, stdout, stderr) = offline(&["import", "-"], &saved);
        assert!(code == 0 && stdout == clean && !stderr.contains("hunter2"), "{stdout}{stderr}");
        assert_contains(
            &stderr,
            &["url='pve.lab'", "sandpool grants", "insecureSkipVerify=true", "must use SandGNAT's database"],
        );
    }
    assert_contains(
        &offline(&["import", "-", "--snapshots"], b"LINUX_CLEAN_SNAPSHOT=fresh").1,
        &["snapshot: clean", "snapshot: fresh"],
    );
    assert_contains(&offline(&["import", "-"], b"").2, &["these are its defaults"]);
    for (text, message) in [
        ("VM_POOL_VMID_MAX=9,107", "VM_POOL_VMID_MAX is \"9,107\"; write a whole number"),
        ("\nVM_POOL_VMID_MAX=${TOP}", "line 2: VM_POOL_VMID_MAX refers to another variable"),
        ("VM_POOL_VMID_MAX: 9107", "line 1: cannot read it; write VM_POOL_VMID_MAX=value"),
        ("VM_POOL_VMID_MAX=9000", "min must not be greater than max"),
        ("VM_POOL_VMID_MAX=9250", "overlaps pool \"windows\""),
    ] {
        let (code, stdout, stderr) = offline(&["import", "-"], text.as_bytes());
        assert!(code == 1 && stdout.is_empty() && stderr.contains(message), "{text}: {stderr}");
    }
}

#[test]
fn text_that_is_not_utf_8_is_refused_by_name_unless_it_is_never_used() {
    let manifest = job("j", [exec("run", "p", "echo caf?")]).to_string().replacen(',', ",\n", 1);
    let (code, stdout, _) =
        offline(&["check", "-"], &Vec::from_iter(manifest.bytes().map(|byte| if byte == b'?' { 0xe9 } else { byte })));
    assert_eq!(
        (code, &*stdout),
        (1, "stdin: error: line 2 is not UTF-8, but perhaps Latin-1 or Windows-1252; save the file as UTF-8\n")
    );
    assert_eq!(offline(&["import", "-"], b"# caf\xe9\nPROXMOX_NODE=pve1\n").0, 0);
    assert_contains(&offline(&["import", "-"], b"PROXMOX_HOST=ren\xe9\n").2, &["line 1: PROXMOX_HOST is not UTF-8"]);
}

#[test]
fn import_names_the_bridge_or_says_that_the_pools_allow_none() {
    let (code, pools, _) = offline(&["import", "-", "--bridge", "vmbr9", "--vlan", "66", "-o", "json"], b"");
    let pools: Value = serde_json::from_str(&pools).unwrap();
    assert_eq!(
        (code, &pools["items"][1]["spec"]["isolation"]),
        (0, &json!({"networks": [{"bridge": "vmbr9", "vlan": 66}]}))
    );
    assert_contains(&offline(&["import", "-"], b"").2, &["allow no network card", "--bridge"]);
    assert_contains(&offline(&["import", "-", "--bridge", "vmbr9,tag=66"], b"").2, &["not the name of a bridge"]);
}
