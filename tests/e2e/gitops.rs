//! What Flux and Argo CD make of pools and jobs, and the examples.

use crate::support::*;

/// The rules by which kstatus, and so Flux, judges a custom resource.
fn kstatus(object: &Value) -> &'static str {
    let status = &object["status"];
    let is_unready = status["conditions"]
        .as_array()
        .is_some_and(|all| all.iter().any(|c| c["type"] == "Ready" && c["status"] != "True"));
    match () {
        () if !object["metadata"]["deletionTimestamp"].is_null() => "Terminating",
        () if status.get("observedGeneration").is_some_and(|seen| *seen != object["metadata"]["generation"]) => {
            "InProgress"
        }
        () if status.holds("Reconciling").is_some() => "InProgress",
        () if status.holds("Stalled").is_some() => "Failed",
        () if is_unready => "InProgress",
        () => "Current",
    }
}

fn lua(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(", "));
    match value {
        Value::Null => "nil".into(),
        Value::Array(items) => table(items.iter().map(lua).collect()),
        Value::Object(fields) => {
            table(fields.iter().map(|(key, value)| format!("[{}] = {}", json!(key), lua(value))).collect())
        }
        plain => plain.to_string(),
    }
}

async fn assert_health(stack: &Stack, object: Value, flux: &str, argo: &str) {
    let scripts: Value = serde_yaml::from_str(include_str!("../../examples/gitops/argocd/health.yaml")).unwrap();
    let script =
        scripts["data"][format!("resource.customizations.health.sandpool.dev_{}", object["kind"].text())].text();
    // Argo CD gives a script little more than this.
    let program = format!(
        "io.write(load([==[{script}]==], 'health', 't', {{obj = {}, ipairs = ipairs}})().status)",
        lua(&object)
    );
    let output = stack.run("lua", &["-"], &program).await;
    assert_eq!((kstatus(&object), &*output.stdout), (flux, argo), "{} {object}", output.stderr);
}

#[tokio::test]
async fn flux_and_argo_cd_read_each_state_correctly() {
    let w = World::new([]).await;
    assert_health(&w, w.add(pool("p", 9100, 9101)).await, "InProgress", "Progressing").await;
    let pool_is = async |reason: &str, flux, argo| {
        w.pool_status("p", |status| status["conditions"][0]["reason"] == reason).await;
        assert_health(&w, w.pool("p").await, flux, argo).await;
    };
    pool_is("Available", "Current", "Healthy").await;
    w.lease("good", "p").await;
    w.lease("bad", "p").await;
    assert_health(&w, w.job("good").await, "InProgress", "Progressing").await;
    assert_health(&w, w.add(job("queued", [worker("work", "p")])).await, "InProgress", "Progressing").await;
    w.waiting("queued", "PoolExhausted").await;
    assert_health(&w, w.job("queued").await, "InProgress", "Progressing").await;
    pool_is("Exhausted", "Current", "Healthy").await;

    assert_health(
        &w,
        w.patch_pool("p", json!({"spec": range(9100, 9100)})).await.unwrap(),
        "InProgress",
        "Progressing",
    )
    .await;
    pool_is("Draining", "Current", "Healthy").await;
    w.add(pool("taker", 9100, 9100).with(json!({"vmidRange": {"takeFrom": ["p"]}}))).await;
    w.pool_holds("taker", "Reconciling").await;
    assert_health(&w, w.pool("taker").await, "InProgress", "Progressing").await;
    w.change_pool("p", json!({"template": {"vmid": 9050}})).await;
    pool_is("TemplateMissing", "Failed", "Degraded").await;
    w.proxmox.configure(|settings| settings.unreachable = true);
    pool_is("ProxmoxUnreachable", "InProgress", "Progressing").await;

    w.release("good").await;
    assert_health(&w, w.job("good").await, "Current", "Healthy").await;
    w.finish("bad", "work", "failed").await;
    w.finished("bad").await;
    assert_health(&w, w.job("bad").await, "Failed", "Degraded").await;
}

#[tokio::test]
async fn the_examples_apply_and_run() {
    let w = World::new([]).await;
    w.proxmox.park_templates();
    w.kubectl(&["label", "namespace", "default", "malware-lab=true"]).await;
    for (overlay, slots, warm) in [("lab", 2, 0), ("production", 32, 4)] {
        let built = w.run("kustomize", &["build", &format!("examples/gitops/pools/overlays/{overlay}")], "").await;
        w.apply(&built.stdout).await.unwrap();
        w.pool_status("windows", |status| status["free"] == slots && status["warm"] == warm).await;
    }
    w.kubectl(&["apply", "-f", "examples/jobs.yaml"]).await;
    w.running("by-worker", "detonate").await;
    w.finish("by-worker", "detonate", "succeeded").await;
    assert_contains(w.succeeded("hello").await["stages"][0]["output"]["stdout"].text(), &["hello"]);
    w.running("invoice-exe", "detonate").await;
    let checked = w.sandpool(&["check", "examples"]).await;
    assert_eq!(checked.code, 0, "{checked:?}");
}

#[tokio::test]
async fn the_flux_command_builds_the_examples_and_diffs_them() {
    use serde::Deserialize;
    let w = World::on(Stack::start_own(BINARY).await, []).await;
    w.proxmox.park_templates();
    let documents = |yaml: &str| -> Vec<Value> {
        serde_yaml::Deserializer::from_str(yaml).map(|document| Value::deserialize(document).unwrap()).collect()
    };
    let flux = w.run("flux", &["install", "--export"], "").await.stdout;
    for crd in documents(&flux) {
        if ["GitRepository", "Kustomization", "HelmRelease"].contains(&crd["spec"]["names"]["kind"].text()) {
            w.apply(&crd.to_string()).await.unwrap();
        }
    }
    w.kubectl(&["wait", "crd", "--all", "--for=condition=Established"]).await;
    w.add_namespace("flux-system").await;
    w.kubectl(&["apply", "-f", "examples/gitops/flux/sync.yaml"]).await;

    let sync = documents(include_str!("../../examples/gitops/flux/sync.yaml"));
    for (kustomization, object) in sync[1..].iter().zip(["HelmRelease/flux-system/sandpool", "VmPool/windows"]) {
        let (name, path) = (kustomization["metadata"]["name"].text(), kustomization["spec"]["path"].text());
        let flux = async |verb| w.run("flux", &[verb, "kustomization", name, "--path", path], "").await;
        assert_contains(&flux("diff").await.stdout, &[&format!("{object} created")]);
        let built = flux("build").await.stdout;
        let applied =
            w.run("kubectl", &["apply", "--server-side", "--field-manager=kustomize-controller", "-f-"], &built).await;
        assert_eq!(applied.code, 0, "{applied:?}");
        let unchanged = flux("diff").await;
        assert_eq!(unchanged.code, 0, "{unchanged:?}");
    }
    w.pool_status("windows", |status| status["warm"] == 4).await;
    let diff = ["diff", "kustomization", "sandpool-pools", "--path", "examples/gitops/pools/overlays/production"];
    assert_eq!(w.run("flux", &diff, "").await.code, 0, "the controller's own writes are no drift");
    w.change_pool("windows", json!({"warm": 1})).await;
    assert_contains(&w.run("flux", &diff, "").await.stdout, &["VmPool/windows drifted", "spec.warm"]);
}

#[test]
fn plan_shows_only_a_field_that_is_absent_as_unset() {
    let folder = tempfile::tempdir().unwrap();
    let changed = pool("p", 9100, 9101).with(json!({"guest": {"discStorage": "null"}}));
    for (name, pool) in [("old.json", pool("p", 9100, 9101)), ("new.json", changed)] {
        std::fs::write(folder.path().join(name), pool.to_string()).unwrap();
    }
    let mut plan = std::process::Command::new(BINARY);
    let printed = plan.args(["plan", "new.json", "--from", "old.json"]).current_dir(&folder).output().unwrap().stdout;
    assert_contains(&String::from_utf8_lossy(&printed), &[r#"guest: unset becomes {"discStorage":"null"}"#]);
}
