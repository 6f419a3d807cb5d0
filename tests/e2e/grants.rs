//! The least privilege: what `grants` prints is enough, and `doctor` leads to it.

use crate::support::*;
use stack::proxmox::Grant;
use std::collections::HashMap;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

/// Does to the simulator what these commands would do to Proxmox.
pub async fn run_as_root(w: &World, commands: &str) {
    let script = format!("pveum() {{ IFS='|'; echo \"$*\"; }}; pvesm() {{ :; }}\n{commands}");
    let mut roles = HashMap::new();
    for call in w.run("sh", &["-ec", &script], "").await.stdout.lines() {
        match Vec::from_iter(call.split('|'))[..] {
            ["role", "add", name, "--privs", privileges] => _ = roles.insert(name, privileges),
            [
                "acl",
                "modify",
                path,
                "--roles",
                names,
                "--users",
                "sandpool@pve",
                "--tokens",
                "sandpool@pve!controller",
                ref more @ ..,
            ] => {
                let privileges = names.split(',').flat_map(|name| roles[name].split(' ')).map(Into::into).collect();
                let grant = Grant { path: path.into(), privileges, propagates: more != ["--propagate", "0"] };
                w.proxmox.configure(|settings| settings.grants.push(grant));
            }
            ["pool", "add", name] => w.proxmox.configure(|settings| settings.resource_pools.push(name.into())),
            ["user", ..] => {}
            _ => panic!("pveum {call}"),
        }
    }
}

async fn grants_are_enough_and_no_more(version: u8) {
    let (w, _store) = World::with_store(false).await;
    w.proxmox.configure(|settings| settings.version = version);
    let more = json!({"proxmox": {"resourcePool": "lab"}, "holds": {"max": 2}, "reserve": {"storagePercent": 5}, "readiness": {"until": "GuestAgent"}});
    w.proxmox.park_templates();
    let (pool, mut job) =
        (pool("p", 9100, 9102).with(discs()).with(stack::manifests::private(100, 109)).with(more), echo_job("j", b"x"));
    job["spec"]["stages"][0]["screenshots"] = json!({"everySeconds": 1});
    job["spec"]["stages"][0]["hold"] = json!({"when": "Always", "seconds": 1});
    let reader = json!({"disks": [{"from": "run"}], "hold": {"when": "Always", "seconds": 1}});
    job["spec"]["stages"].as_array_mut().unwrap().push(timed("read", "p", 0).with(reader));
    let profile = json!({"apiVersion": job["apiVersion"], "kind": "AnalysisProfile", "metadata": job["metadata"], "spec": {"stages": job["spec"]["stages"]}});
    w.add(profile).await;
    let files = w.file("lab.json", format!("{pool}{job}"));
    run_as_root(&w, &w.prints(&["grants", &files, "--storage", "ceph", "--pve", &version.to_string()], 0, &[]).await)
        .await;

    w.add_pool(pool).await;
    w.upload("default", b"x").await.unwrap();
    w.add(job).await;
    let stages = w.succeeded("j").await["stages"].take();
    assert!(stages[1]["holdMessage"].is_null(), "{stages}");
    let stage = &stages[0];
    assert!(stage["missingFiles"].is_null() && stage["holdMessage"].text().starts_with("the VM is stopped"), "{stage}");
    w.ends_clean().await;
    let doctor = ["doctor", "-n", "sandpool"];
    assert!(!w.prints(&doctor, 0, &["the token may clone"]).await.contains("warning  pool"));

    // Doctor misses each privilege, so none is spare.
    w.controller.kill();
    let mut grants = Vec::new();
    w.proxmox.configure(|settings| grants.clone_from(&settings.grants));
    for privilege in std::collections::BTreeSet::from_iter(grants.into_iter().flat_map(|grant| grant.privileges)) {
        w.proxmox.configure(|settings| settings.denied = vec![privilege.clone()]);
        assert_contains(&w.sandpool(&doctor).await.stdout, &[&format!("needs {privilege} on /")]);
    }
}

#[tokio::test]
async fn what_grants_prints_for_proxmox_8_is_enough_and_no_more() {
    grants_are_enough_and_no_more(8).await;
}

#[tokio::test]
async fn what_grants_prints_for_proxmox_9_is_enough_and_no_more() {
    grants_are_enough_and_no_more(9).await;
}

#[tokio::test]
async fn every_example_and_cure_leads_to_the_least_privilege() {
    let w = World::new([]).await;
    for example in ["pools.yaml", "profiles.yaml", "profiles-windows.yaml", "gitops/pools/base"] {
        let commands = w.prints(&["grants", &format!("{EXAMPLES}/{example}")], 0, &["/pool/sandpool"]).await;
        assert!(!commands.contains(" /vms "), "{commands}");
    }
    let (wide, narrow) = (pool("p", 9100, 9101), json!({"proxmox": {"resourcePool": "lab"}}));
    w.prints(&["grants", &w.file("wide.json", wide.to_string())], 1, &["destroy every VM", "resourcePool"]).await;
    let shared = w.file("shared.json", wide.clone().with(narrow.clone()).with(discs()).to_string());
    w.prints(&["grants", &shared, "--storage", "discs"], 1, &["delete every disk on discs"]).await;

    let doctor = ["doctor", "-n", "sandpool"];
    w.add_pool(wide.clone()).await;
    w.prints(&doctor, 0, &["warning  pool p: the token can destroy every VM", "sandpool grants"]).await;
    let files = w.file("narrow.json", wide.with(narrow.clone()).to_string());
    run_as_root(&w, &w.prints(&["grants", &files, "--storage", "ceph"], 0, &[]).await).await;
    w.add(job("j", [timed("run", "p", 0)])).await;
    assert_contains(w.pool_holds("p", "Stalled").await["message"].text(), &["403", "spec.proxmox.resourcePool"]);
    w.prints(&doctor, 1, &["on /vms; do not grant that, but set spec.proxmox.resourcePool"]).await;

    w.proxmox.set_config(9000, "efidisk0", Some("other:base-9000-disk-1,size=528K"));
    w.proxmox.set_config(9000, "cpu", Some("custom-stealth,hidden=1"));
    w.change_pool("p", narrow).await;
    let lacking = ["needs Datastore.AllocateSpace on /storage/other", "needs Mapping.Use on /mapping/cpu/stealth"];
    let report = w.prints(&doctor, 1, &lacking).await;
    for (_, cure) in report
        .lines()
        .filter(|line| line.starts_with("FAULT"))
        .filter_map(|line| line.split_once("as root on a node: "))
    {
        run_as_root(&w, cure).await;
    }
    w.succeeded("j").await;
}
