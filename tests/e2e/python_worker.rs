//! The example worker, with no more than the chart's worker role.

use crate::support::*;

#[tokio::test]
async fn the_python_worker_needs_only_the_worker_role() {
    let w = World::new([pool("windows", 9100, 9103).with(json!({"readiness": {"until": "Address"}}))]).await;
    let roles = w
        .run("helm", &["template", "sandpool", CHART, "-n", "sandpool", "--show-only", "templates/rbac.yaml"], "")
        .await;
    w.apply(&roles.stdout).await.unwrap();
    w.add_namespace("lab").await;
    w.kubectl(&["-n", "lab", "create", "serviceaccount", "celery"]).await;
    w.kubectl(&[
        "-n",
        "lab",
        "create",
        "rolebinding",
        "celery",
        "--clusterrole=sandpool-worker",
        "--serviceaccount=lab:celery",
    ])
    .await;
    let kubeconfig = w.service_account_kubeconfig("lab", "celery").await;

    let mut python = w.command("python3");
    python
        .args(["-B", "tests/e2e/worker.py"])
        .env("PYTHONPATH", "examples/worker")
        .env("KUBECONFIG", &kubeconfig)
        .env("NO_PROXY", "*");
    let doom = async {
        let release = "UPDATE vm_pool_leases SET status = 'released' WHERE stage_id = (SELECT id FROM sandpool.stages WHERE name = 'doomed')";
        let beating = "SELECT count(*) = 1 FROM sandpool.stages WHERE name = 'doomed' AND heartbeat IS NOT NULL";
        w.until_true(beating).await;
        w.execute(release).await;
        std::future::pending().await
    };
    let output = tokio::select! { output = python.output() => output.unwrap(), never = doom => never };
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    w.ends_clean().await;
    let outcomes = json!([
        ["crashes", "WorkerFailed"],
        ["doomed", "LeaseReleased"],
        ["windows", "Succeeded"],
        ["windows", "Succeeded"]
    ]);
    assert_eq!(w.rows("SELECT stage, reason FROM sandpool.lease_history ORDER BY 1").await, outcomes);

    let output = w.sandpool(&["--kubeconfig", kubeconfig.to_str().unwrap(), "run", "--pool", "windows", "true"]).await;
    assert_eq!(output.code, 0, "the role is enough for `run` too: {output:?}");
}
