//! The tutorial, followed word for word. The test stands in for the kubelet, and for Proxmox's own shell.

use crate::support::*;
use stack::proxmox::TOKEN_SECRET;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// Runs the commands under a heading in the stack's folder, and returns what they print.
async fn follow(stack: &Stack, heading: &str) -> String {
    let script = stack::manual::commands("docs/tutorial.md", heading).concat();
    let script = script.replace("https://YOUR-NODE:8006", &stack.proxmox.url()).replace("local-lvm", "ceph");
    let script = format!("sandpool() {{ {BINARY} \"$@\"; }}\n{}", script.replace("YOUR-REGISTRY", "registry.example"));
    let output = stack.command("bash").args(["-ec", &script]).current_dir(&stack.dir).output().await.unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{heading}: {printed}{}", String::from_utf8_lossy(&output.stderr));
    printed
}

#[tokio::test]
async fn the_tutorial_leads_from_an_empty_cluster_to_a_report() {
    let Some(template) = Guest::tools_template(9003, "pve1") else { return };
    let stack = Stack::start_own(BINARY).await;
    for folder in ["charts", "examples", "scripts", "tools"] {
        std::os::unix::fs::symlink(format!("{REPOSITORY}/{folder}"), stack.dir.join(folder)).unwrap();
    }
    assert_contains(&follow(&stack, "1. Install the chart").await, &["sandpool grants", "sandpool doctor"]);
    let w = World { controller: crate::chart::start_pod_with_access(&stack).await, stack };
    w.prints(&["doctor"], 0, &["file store: answers", "next     step: import the tools image"]).await;

    follow(&w, "2. Import the tools image").await;
    assert!(w.dir.join("tools.qcow2").exists());
    w.proxmox.add(template.parked());
    crate::grants::run_as_root(&w, &follow(&w, "3. Make a token").await).await;
    w.file("token.txt", format!("{TOKEN_SECRET}\n"));
    w.file("pve-root-ca.pem", w.proxmox.ca_pem());
    follow(&w, "4. Make the Secret").await;
    w.prints(&["doctor"], 0, &["next     step: kubectl apply -f examples/profiles.yaml"]).await;

    follow(&w, "5. Apply the example").await;
    let verdicts = follow(&w, "6. Check it").await;
    assert_contains(&verdicts, &["next     step: sandpool -n default submit FILE --profile triage --wait"]);
    assert!(!verdicts.contains("warning"), "{verdicts}");
    let _turn = crate::reports::CROWD.lock().await;
    let report = follow(&w, "7. Analyse a file").await;
    let findings = ["powered off", "/etc/dropped", "GET http://updates.example/payload"];
    assert_contains(&report, &findings);
    let in_readme = include_str!("../../README.md").lines().skip_while(|line| !line.starts_with("Network:"));
    assert_contains(&report, &Vec::from_iter(in_readme.take_while(|line| *line != "```")));
    assert_contains(&report, &["it lacks the last frame: the VM is powered off"]);

    let (_ui, browser) = crate::ui::open(&w).await;
    browser.go(&format!("/jobs/default/{}", w.all_jobs().await[0]["metadata"]["name"].text())).await;
    browser.shows(&[&findings[..], &["The sample started.", "Screenshot 1 of"]].concat()).await;
    crate::ui::save_screenshots(&browser, "report").await;
    until("every VM to be destroyed", async || w.proxmox.clones().is_empty().then_some(())).await;
    w.assert_promises();
}
