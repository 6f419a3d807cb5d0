//! The Python package, with no more than the chart's roles.

use crate::support::*;

#[tokio::test]
async fn the_python_worker_needs_only_the_worker_role() {
    let w = World::new([pool("windows", 9100, 9103).with(json!({"readiness": {"until": "Address"}}))]).await;
    w.add_namespace("lab").await;
    let kubeconfig = w.user("lab", "worker").await;

    let mut python = w.command("python3");
    python
        .args(["-B", "tests/e2e/worker.py"])
        .env("PYTHONPATH", "clients/python/src")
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
        ["ended", "Succeeded"],
        ["windows", "Succeeded"],
        ["windows", "Succeeded"]
    ]);
    assert_eq!(w.rows("SELECT stage, reason FROM sandpool.lease_history ORDER BY 1").await, outcomes);

    let output = w.sandpool(&["--kubeconfig", &kubeconfig, "run", "--pool", "windows", "true"]).await;
    assert_eq!(output.code, 0, "the role is enough for `run` too: {output:?}");
}

/// With the pool `p` and the profile `echo`.
async fn world() -> (World, stack::FileStore) {
    let (w, store) = World::with_store(false).await;
    w.add_pool(pool("p", 9100, 9103).with(discs())).await;
    let files = json!({"inputs": [{"sample": true, "name": "sample"}], "outputs": [
        output("back", "/disc/sample"), output("cut", "/disc/sample").with(json!({"maxBytes": 5})), output("none", "/none").with(json!({"optional": true})),
    ]});
    let stage = timed("run", "p", 0).with(files).with(json!({"screenshots": {"everySeconds": 1}}));
    w.add(json!({"apiVersion": "sandpool.dev/v1alpha1", "kind": "AnalysisProfile", "metadata": {"name": "echo"}, "spec": {"description": "x", "stages": [stage]}})).await;
    (w, store)
}

#[tokio::test]
async fn the_package_installs_from_a_wheel_and_from_git_and_analyses_a_file() {
    let (w, _store) = world().await;
    let script = r#"set -e
        mkdir -p repository/clients && cp -r "$0/clients/python" repository/clients
        git -C repository init -q && git -C repository add . && git -C repository -c user.name=a -c user.email=a@example.org commit -qm a
        offline="-q --no-deps --no-index --no-build-isolation --no-cache-dir"
        python3 -m pip install $offline --target from-git "git+file://$PWD/repository#subdirectory=clients/python"
        python3 -m pip wheel $offline repository/clients/python
        python3 -m pip install $offline --target from-wheel sandpool-*.whl
        for site in from-git from-wheel; do mkdir "in-$site" && cd "in-$site" && PYTHONPATH=../$site python3 -B "$0/tests/e2e/analyst.py"; cd ..; done"#;
    let mut shell = w.command("sh");
    shell.args(["-c", script, env!("CARGO_MANIFEST_DIR")]).current_dir(&w.dir);
    let output =
        shell.env("KUBECONFIG", w.user("default", "analyst").await).env("NO_PROXY", "*").output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let jobs = w.all_succeed(2).await;

    // The command line knows the package's folders.
    let folder = w.dir.join("in-from-git/out").display().to_string();
    let mut codes = Vec::new();
    for job in &jobs {
        codes.push(w.sandpool(&["get", job["metadata"]["name"].text(), "--output-dir", &folder]).await.code);
    }
    assert!(codes == [0, 1] || codes == [1, 0], "{codes:?}");
}

/// Runs a script in the world's folder, as a user who has both roles in the namespace `default`.
async fn run_script(w: &World, script: &str, [role, other]: [&str; 2]) {
    let (kubeconfig, root) = (w.user("default", role).await, env!("CARGO_MANIFEST_DIR"));
    let (granted, account) = (format!("--clusterrole=sandpool-{other}"), format!("--serviceaccount=default:{role}"));
    w.kubectl(&["-n", "default", "create", "rolebinding", other, &granted, &account]).await;
    let mut python = w.command("python3");
    python.args(["-B", &format!("{root}/tests/e2e/{script}"), BINARY]).current_dir(&w.dir);
    python.env("PYTHONPATH", format!("{root}/clients/python/src")).env("KUBECONFIG", kubeconfig).env("NO_PROXY", "*");
    let output = python.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn a_python_lease_runs_commands_and_moves_files() {
    let (w, _store) = World::with_store(false).await;
    w.add_shell_pool("Posix", json!({})).await;
    run_script(&w, "caller.py", ["worker", "exec"]).await;
}

#[tokio::test]
async fn python_finds_and_erases_the_same_results_as_the_command_line() {
    let (w, _store) = world().await;
    w.add_pool(pool("q", 9110, 9110).with(discs())).await;
    run_script(&w, "archivist.py", ["analyst", "erase"]).await;
}
