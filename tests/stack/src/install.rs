//! Installing sandpool into a stack without Helm.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::atomic::Ordering;

use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::manifests::Manifest;
use crate::objects::expect;
use crate::proxmox::{TOKEN_ID, TOKEN_SECRET};
use crate::{Controller, NAMESPACE, Stack, until};

impl Stack {
    /// Installs everything, starts a controller and waits until it admits pools.
    pub async fn install(&self) -> Controller {
        self.install_with(|_| ()).await
    }

    /// Like [`install`](Self::install), but `adjust` may change the controller's command.
    pub async fn install_with(&self, adjust: impl FnOnce(&mut Command)) -> Controller {
        let (http_addr, webhook_addr) = (self.free_addr(), self.free_addr());
        tokio::join!(self.install_crds(), self.install_secret(), self.install_webhook(webhook_addr),);
        // Until a call has failed, a pool might be admitted because no webhook is known yet.
        until("the API server to call the webhook", async || {
            let refusal = self.try_pool().await.err()?;
            assert!(refusal.contains("webhook"), "{refusal}");
            Some(())
        })
        .await;

        let mut command = self.controller_command(http_addr, webhook_addr);
        adjust(command.args(["--webhook-configuration", "sandpool"]));
        let controller = self.spawn_controller(command, http_addr, webhook_addr);
        controller.ready().await;
        let admitted = async || match self.try_pool().await {
            Err(refusal) if refusal.contains("failed calling webhook") => None,
            verdict => Some(verdict.expect("the webhook refused a valid pool")),
        };
        let what = "the webhook to admit a pool";
        controller.process.until(what, admitted).await;
        controller
    }

    /// Applies what `sandpool crds` prints, and waits until the resources are served.
    pub async fn install_crds(&self) {
        if self.kubernetes.has_crds.load(Ordering::Relaxed) {
            return;
        }
        let output = self.run(&self.binary, &["crds"], "").await;
        assert!(output.code == 0, "sandpool crds: {}", output.stderr);
        let crds = serde_yaml::Deserializer::from_str(&output.stdout)
            .map(|document| Value::deserialize(document).expect("a CRD is not valid YAML"))
            .filter(|crd| !crd.is_null());
        futures::future::join_all(crds.map(|crd| self.install_crd(crd))).await;
        self.kubernetes.has_crds.store(self.loan.is_some(), Ordering::Relaxed);
    }

    pub async fn install_crd(&self, crd: Value) {
        let api = self.api("CustomResourceDefinition", None);
        let name = crd["metadata"]["name"].as_str().expect("a CRD has a name");
        let apply = PatchParams::apply("stack").force();
        expect(name, api.patch(name, &apply, &Patch::Apply(&crd))).await;

        // For 5 s after a CRD is established, the API server delays each create by 2 s so that its peers can catch up.
        // This one has no peers, so the condition is backdated.
        until(&format!("{name} to be established"), async || {
            let mut stored = json!(api.get(name).await.ok()?);
            let conditions = stored["status"]["conditions"].as_array_mut()?;
            let established = |c: &&mut Value| c["type"] == "Established" && c["status"] == "True";
            conditions.iter_mut().find(established)?["lastTransitionTime"] = json!("2000-01-01T00:00:00Z");
            let (params, patch) = (PatchParams::default(), Patch::Merge(stored));
            api.patch_status(name, &params, &patch).await.ok()
        })
        .await;

        let [group, kind] = [&crd["spec"]["group"], &crd["spec"]["names"]["kind"]].map(Manifest::text);
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1alpha1", kind));
        until(&format!("{name} to be served"), async || {
            let resources = self.kube.list_api_group_resources(&resource.api_version).await.ok()?.resources;
            resources.iter().find(|resource| resource.kind == kind)?;
            Api::<DynamicObject>::all_with(self.kube.clone(), &resource).list(&Default::default()).await.ok()
        })
        .await;
    }

    /// Creates the Secret that pools use by default, for the simulator.
    pub async fn install_secret(&self) {
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "proxmox", "namespace": NAMESPACE},
            "stringData": {
                "url": self.proxmox.url(),
                "tokenId": TOKEN_ID,
                "tokenSecret": TOKEN_SECRET,
                "ca.crt": self.proxmox.ca_pem(),
            },
        });
        self.create(secret).await.expect("cannot create the Secret");
    }

    /// Registers the webhook at `addr`. The controller fills in `caBundle`.
    pub async fn install_webhook(&self, addr: SocketAddr) {
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "sandpool"},
            "webhooks": [{
                "name": "vmpools.sandpool.dev",
                "admissionReviewVersions": ["v1"],
                "clientConfig": {"url": format!("https://{addr}/validate/vmpool")},
                "failurePolicy": "Fail",
                "sideEffects": "NoneOnDryRun",
                "rules": [{
                    "apiGroups": ["sandpool.dev"],
                    "apiVersions": ["v1alpha1"],
                    "operations": ["CREATE", "UPDATE"],
                    "resources": ["vmpools"],
                }],
                "matchConditions": [{
                    "name": "spec-changed",
                    "expression": "request.operation == 'CREATE' || object.spec != oldObject.spec",
                }],
            }],
        });
        let created = self.create(configuration).await;
        created.expect("cannot register the webhook");
    }

    /// Creates a valid pool as a dry run, far from the vmids that tests use.
    pub(crate) async fn try_pool(&self) -> Result<Value, String> {
        let pool = json!({
            "apiVersion": "sandpool.dev/v1alpha1",
            "kind": "VmPool",
            "metadata": {"name": "stack-probe"},
            "spec": {
                "guestType": "probe",
                "vmidRange": {"min": 987_654_321, "max": 987_654_321},
                "template": {"vmid": 987_654_320},
            },
        });
        let dry_run = PostParams { dry_run: true, ..Default::default() };
        self.post(pool, &dry_run).await
    }
}
