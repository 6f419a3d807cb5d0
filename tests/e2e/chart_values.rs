//! The chart's values for fitting it into a cluster, and certificates that come from elsewhere.

use crate::support::*;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use stack::Identity;

#[tokio::test]
async fn every_option_reaches_its_object_and_the_api_server_accepts_them() {
    let stack = Stack::start(BINARY).await;
    let digest = format!("sha256:{}", "a".repeat(64));
    let values = json!({
        "fullnameOverride": "vms", "nameOverride": "pool", "commonLabels": {"team": "lab"}, "podLabels": {"tier": "1"},
        "image": {"digest": digest}, "serviceAccount": {"name": "robot", "annotations": {"role": "s3"}},
        "extraVolumes": [{"name": "extra", "emptyDir": {}}], "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
        "podSecurityContext": {"runAsUser": null}, "securityContext": {"runAsGroup": 7},
        "database": {"bundled": {"nodeSelector": {"disk": "ssd"}, "tolerations": [{"operator": "Exists"}]}},
        "networkPolicy": {"enabled": true, "egress": [{"ports": [{"port": 8006}]}], "metricsFrom": [{"podSelector": {}}]},
        "certManager": {"enabled": true},
    });
    let rendered =
        stack.run("helm", &["template", "release", CHART, "-n", "sandpool", "-f", "-"], &values.to_string()).await;
    assert_eq!(rendered.code, 0, "{}", rendered.stderr);
    let objects: Vec<Value> = serde_yaml::Deserializer::from_str(&rendered.stdout)
        .map(|document| Value::deserialize(document).unwrap())
        .filter(|object| object.is_object() && object["kind"] != "CustomResourceDefinition")
        .collect();
    for object in &objects {
        assert_eq!(object["metadata"]["labels"]["team"], "lab", "{object}");
        assert!(!object.to_string().contains("release-"), "{object}");
    }

    let (pod, database) = ("/spec/template", "vms-postgresql");
    let injected = "/metadata/annotations/cert-manager.io~1inject-ca-from";
    for (kind, name, path, wanted) in [
        ("Deployment", "vms", &*format!("{pod}/metadata/labels/tier"), json!("1")),
        ("Deployment", "vms", "/spec/selector/matchLabels/app.kubernetes.io~1name", json!("pool")),
        ("Deployment", "vms", &format!("{pod}/spec/serviceAccountName"), json!("robot")),
        ("Deployment", "vms", &format!("{pod}/spec/volumes/1/name"), json!("extra")),
        ("Deployment", "vms", &format!("{pod}/spec/securityContext/runAsUser"), Value::Null),
        ("Deployment", "vms", &format!("{pod}/spec/containers/0/securityContext/runAsGroup"), json!(7)),
        ("Deployment", "vms", &format!("{pod}/spec/containers/0/volumeMounts/1/mountPath"), json!("/extra")),
        (
            "Deployment",
            "vms",
            &format!("{pod}/spec/containers/0/image"),
            json!(format!("sandpool:{}@{digest}", env!("CARGO_PKG_VERSION"))),
        ),
        (
            "Deployment",
            "vms",
            &format!("{pod}/spec/topologySpreadConstraints/0/labelSelector/matchLabels/app.kubernetes.io~1component"),
            json!("controller"),
        ),
        ("StatefulSet", database, &format!("{pod}/spec/nodeSelector/disk"), json!("ssd")),
        ("StatefulSet", database, &format!("{pod}/metadata/labels/team"), json!("lab")),
        ("ServiceAccount", "robot", "/metadata/annotations/role", json!("s3")),
        ("RoleBinding", "vms-controller", "/subjects/0/name", json!("robot")),
        ("NetworkPolicy", "vms", "/spec/egress/2/ports/0/port", json!(8006)),
        ("NetworkPolicy", database, "/spec/policyTypes/1", json!("Egress")),
        ("Certificate", "vms-webhook", "/spec/secretName", json!("vms-webhook-tls")),
        ("Certificate", "vms-access", "/spec/dnsNames/0", json!("vms-access.sandpool.svc")),
        ("ValidatingWebhookConfiguration", "vms", injected, json!("sandpool/vms-webhook")),
        ("APIService", "v1alpha1.access.sandpool.dev", injected, json!("sandpool/vms-access")),
    ] {
        let object = objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
        assert_eq!(*object.expect(name).pointer(path).unwrap_or_default(), wanted, "{kind} {name} {path}");
    }

    let built_in: Vec<_> = objects.iter().filter(|object| object["apiVersion"] != "cert-manager.io/v1").collect();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": built_in}).to_string();
    let accepted = stack.run("kubectl", &["apply", "--dry-run=server", "--validate=strict", "-f-"], &list).await;
    assert_eq!(accepted.code, 0, "{}", accepted.stderr);
}

#[tokio::test]
async fn an_external_certificate_is_waited_for_served_and_followed() {
    let stack = Stack::start(BINARY).await;
    let addr = stack.free_addr();
    tokio::join!(stack.install_crds(), stack.install_webhook(addr));
    let controller = stack.controller(&[
        "--certificates=external",
        "--webhook-configuration=sandpool",
        &format!("--webhook-addr={addr}"),
    ]);
    until("it to wait", async || controller.log().contains("\"sandpool-webhook-tls\" has no tls.crt").then_some(()))
        .await;

    for (name, vmid) in [("first", 9100), ("renewed", 9101)] {
        let Identity { ca, certificate, key } = Identity::issue_for(&[&addr.ip().to_string()]).unwrap();
        let metadata = json!({"name": "sandpool-webhook-tls", "namespace": "sandpool"});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"tls.crt": certificate, "tls.key": key}});
        stack.apply(&secret.to_string()).await.unwrap();
        let bundle = BASE64_STANDARD.encode(ca);
        let inject = json!({"webhooks": [{"name": "vmpools.sandpool.dev", "clientConfig": {"caBundle": bundle}}]});
        stack.kubectl(&["patch", "validatingwebhookconfiguration/sandpool", "-p", &inject.to_string()]).await;
        let has_changed_over =
            async || (name == "first" || controller.log().contains("serving a new webhook")).then_some(());
        until("the new certificate", has_changed_over).await;
        until("admission", async || stack.create(pool(name, vmid, vmid)).await.ok()).await;
        assert_contains(
            &stack.kubectl(&["get", "validatingwebhookconfiguration/sandpool", "-ojson"]).await,
            &[&bundle],
        );
    }
}
