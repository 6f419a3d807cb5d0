//! What is refused at once, what stalls a pool until it is mended, and what just works.

use crate::support::*;
use stack::proxmox::{TOKEN_ID, TOKEN_SECRET};

#[test]
fn the_checked_in_crds_are_what_the_binary_prints() {
    let printed = std::process::Command::new(BINARY).arg("crds").output().unwrap().stdout;
    let files = concat!(
        include_str!("../../crds/vmpools.yaml"),
        include_str!("../../crds/analysisjobs.yaml"),
        include_str!("../../crds/analysisprofiles.yaml")
    );
    assert!(printed == files.as_bytes(), "crds/ has drifted from src/api; run scripts/crds");
}

#[tokio::test]
async fn an_immutable_field_cannot_change() {
    let w = World::new([pool("p", 9100, 9107)]).await;
    let (a, b) = (worker("a", "p"), worker("b", "p"));
    w.add(job("j", [a.clone(), b.clone()])).await;
    for (field, spec) in [
        ("spec.guestType", json!({"guestType": "linux"})),
        ("spec.proxmox.secretRef", json!({"proxmox": {"secretRef": {"name": "x"}}})),
    ] {
        assert_contains(&w.patch_pool("p", json!({"spec": spec})).await.unwrap_err(), &[field, "immutable"]);
    }
    for (field, value) in [
        ("stages", json!([b, a])),
        ("analysisId", json!("6f1c0000-0000-4000-8000-000000000001")),
        ("attempt", json!(2)),
        ("sample", json!({"name": "x"})),
        ("backoffLimit", json!(0)),
        ("queueTimeoutSeconds", json!(5)),
    ] {
        assert_contains(
            &w.patch_job("j", json!({"spec": {field: value}})).await.unwrap_err(),
            &[&format!("spec.{field}"), "immutable"],
        );
    }
}

#[tokio::test]
async fn a_pool_stalls_with_the_cause_and_the_cure_and_recovers_by_itself() {
    let w = World::new([]).await;
    w.kubectl(&["-n", "sandpool", "delete", "secret", "proxmox"]).await;
    w.add(pool("p", 9100, 9107).with(json!({"template": {"vmid": 9050}}))).await;
    w.add(job("patient", [timed("run", "p", 0)])).await;
    let stalls = async |reason: &str, parts: &[&str]| {
        let status = w
            .pool_status("p", |status| {
                status.holds("Stalled").is_some_and(|c| c["reason"] == reason && c["message"].text().contains(parts[0]))
            })
            .await;
        assert!(status.holds("Ready").is_none() && status["free"] == 0, "{status}");
        assert_contains(status.holds("Stalled").unwrap()["message"].text(), parts);
        w.job_status("patient", |status| {
            status["reason"] == "PoolNotReady" && status["message"].text().contains(reason)
        })
        .await;
    };
    stalls("SecretMissing", &["\"proxmox\"", "\"sandpool\"", "kubectl -n sandpool create secret"]).await;
    w.kubectl(&[
        "-n",
        "sandpool",
        "create",
        "secret",
        "generic",
        "proxmox",
        &format!("--from-literal=url={}", w.proxmox.url()),
    ])
    .await;
    stalls("SecretInvalid", &["no key `tokenId`"]).await;
    w.change_secret(json!({"tokenId": TOKEN_ID, "tokenSecret": "wrong-and-secret"})).await;
    stalls("CertificateUntrusted", &["ca.crt"]).await;
    w.change_secret(json!({"ca.crt": w.proxmox.ca_pem()})).await;
    stalls("TokenRefused", &["401", "tokenSecret"]).await;
    w.change_secret(json!({"tokenSecret": TOKEN_SECRET})).await;
    stalls("TemplateMissing", &["9050", "spec.template"]).await;
    w.proxmox.add(Guest::vm(9050, "pve2").with_snapshot("clean"));
    stalls("TemplateUnusable", &["an ordinary VM", "spec.template.snapshot"]).await;
    w.change_pool("p", json!({"template": {"snapshot": "dirty"}})).await;
    stalls("TemplateUnusable", &["no snapshot \"dirty\""]).await;
    w.change_pool("p", json!({"template": {"snapshot": "clean"}, "nodes": [{"name": "pve9"}]})).await;
    stalls("NodeUnknown", &["pve9", "spec.nodes"]).await;
    w.change_pool("p", json!({"nodes": null})).await;

    assert_eq!(w.succeeded("patient").await["stages"][0]["node"], "pve2");
    let everything = w.kubectl(&["get", "vmpools,analysisjobs,events", "-A", "-o", "yaml"]).await + &w.controller.log();
    assert!(!everything.contains(TOKEN_SECRET) && !everything.contains("wrong-and-secret"));
    w.ends_clean().await;
}

#[tokio::test]
async fn a_secret_works_as_people_type_it() {
    let w = World::new([]).await;
    // The stack has a loopback address to itself, so the default port is free there.
    let default_port = std::net::SocketAddr::new(w.free_addr().ip(), 8006);
    w.proxmox.listen_on(default_port).await.unwrap();
    let url = w.proxmox.url();
    for (n, url) in [
        format!("{url}/\n"),
        format!("{url}/api2/json"),
        format!("https://{}", default_port.ip()),
        format!(" {}\r\n", default_port.ip()),
    ]
    .iter()
    .enumerate()
    {
        let name = format!("s{n}");
        let data = json!({"url": url, "tokenId": format!("{TOKEN_ID}\n"), "tokenSecret": format!("{TOKEN_SECRET}\r\n"), "insecureSkipVerify": "True\n"});
        w.add(json!({"kind": "Secret", "apiVersion": "v1", "metadata": {"name": name, "namespace": "sandpool"}, "stringData": data})).await;
        w.add_pool(
            pool(&name, 9100 + n as u32, 9100 + n as u32).with(json!({"proxmox": {"secretRef": {"name": name}}})),
        )
        .await;
        w.run_job(&name, &name).await;
    }
}

#[tokio::test]
async fn an_object_that_cannot_be_parsed_stops_no_other() {
    let mut w = World::new([pool("good", 9100, 9101), pool("broken", 9200, 9201)]).await;
    let held = w.proxmox.guest(w.lease("holder", "broken").await).unwrap();
    w.kubectl(&["delete", "validatingwebhookconfiguration", "sandpool"]).await;
    // As if another version's CRDs had let these in.
    let loosen = r#"[{"op": "replace", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec", "value": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        {"op": "add", "path": "/spec/versions/0/selectableFields", "value": []}]"#;
    w.kubectl(&["patch", "crd", "vmpools.sandpool.dev", "analysisjobs.sandpool.dev", "--type=json", "-p", loosen])
        .await;
    until("a looser CRD", async || w.patch_pool("broken", json!({"spec": {"template": "win10"}})).await.ok()).await;
    until("a looser CRD", async || w.create(job("unreadable", [json!("static")])).await.ok()).await;

    w.failed("unreadable", "InvalidSpec", "cannot read this job").await;
    assert_eq!(w.pool_holds("broken", "Stalled").await["reason"], "InvalidSpec");
    w.controller.restart();
    w.run_job("fine", "good").await;
    w.resyncs().await;
    assert!(w.proxmox.guest(held.vmid).is_some_and(|vm| vm.running));
    w.release("holder").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_controller_that_cannot_start_says_why_and_keeps_its_password() {
    let stack = Stack::start_own(BINARY).await;
    for (args, message) in [
        (&["controller"][..], "set --database-url"),
        (&["controller", "--database-url", "mysql://me:hunter2@db/x"], "not a PostgreSQL URL"),
        (&["controller", "--database-url", "postgres://me:hunter2/x@db/x"], "percent-encoding the password"),
    ] {
        let output = stack.run(BINARY, args, "").await;
        assert!(output.code == 1 && !output.stderr.contains("hunter2"), "{output:?}");
        assert_contains(&output.stderr, &[message]);
    }
    let help = stack
        .command(BINARY)
        .args(["controller", "--help"])
        .env("SANDPOOL_DATABASE_URL", "hunter2")
        .output()
        .await
        .unwrap();
    assert!(help.status.success() && !String::from_utf8_lossy(&help.stdout).contains("hunter2"));
}
