//! Each thing that sandpool depends on goes away for longer than a stale window.

use crate::support::*;

/// The length of an outage is the condition under test, so here a sleep is right.
async fn two_windows() {
    tokio::time::sleep(Duration::from_secs(8)).await;
}

async fn survives(outage: impl AsyncFnOnce(&World)) {
    let w = World::new([pool("p", 9100, 9100).with(json!({"staleLeaseSeconds": 4}))]).await;
    w.add(job("worker", [worker("work", "p")])).await;
    w.heartbeating("worker", async {
        w.running("worker", "work").await;
        w.add(job("queued", [timed("run", "p", 0)]).with(json!({"backoffLimit": 0}))).await;
        w.waiting("queued", "PoolExhausted").await;
        outage(&w).await;
        until("the clock to run again", async || {
            let recovered = "SELECT now() - heartbeat_at < '1 s' AND now() - seen_at < '1 s' FROM vm_pool_leases, sandpool.installation";
            sqlx::query_scalar::<_, bool>(recovered).fetch_one(&w.db).await.ok().filter(|recovered| *recovered)
        })
        .await;
        w.resyncs().await;
        w.release("worker").await;
    })
    .await;
    w.succeeded("queued").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn postgres_is_down() {
    survives(async |w| {
        w.stop_postgres().await;
        assert_contains(&w.create(pool("q", 9200, 9200)).await.unwrap_err(), &["try again", "PostgreSQL"]);
        w.patch_pool("p", json!({"spec": {"proxmox": {"namePrefix": "lab"}}})).await.unwrap();
        two_windows().await;
        w.start_postgres().await;
    })
    .await;
}

#[tokio::test]
async fn the_api_server_is_down() {
    survives(async |w| {
        w.stop_api_server().await;
        two_windows().await;
        w.start_api_server().await;
    })
    .await;
}

#[tokio::test]
async fn no_vm_is_handed_over_while_the_api_server_is_down() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    w.proxmox.inject(Call::Start, Fault::Refuse(500, "got timeout".into()), 10_000);
    w.add(job("j", [timed("run", "p", 0)])).await;
    w.until_true("SELECT vm_state = 'starting' FROM vm_pool_leases").await;
    w.stop_api_server().await;
    w.until_true("SELECT now() - seen_at > '3 s' FROM sandpool.installation").await;
    w.proxmox.clear_faults();
    w.until_true("SELECT now() - (vm_ready ->> 'at')::timestamptz > '2 s' FROM vm_pool_leases").await;
    assert_eq!(w.value("SELECT count(handed_over_at) FROM sandpool.stages").await, 0);
    w.start_api_server().await;
    w.succeeded("j").await;
}

#[tokio::test]
async fn a_database_error_between_stages_is_no_verdict() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    w.execute("ALTER TABLE sandpool.stages ADD CONSTRAINT broken CHECK (name <> 'second')").await;
    w.add(job("j", [timed("first", "p", 0), timed("second", "p", 0)])).await;
    until("the error", async || w.controller.log().contains("broken").then_some(())).await;
    w.execute("ALTER TABLE sandpool.stages DROP CONSTRAINT broken").await;
    assert_eq!(w.succeeded("j").await["stages"][1]["phase"], "Succeeded");
}

#[tokio::test]
async fn the_token_loses_its_rights() {
    let w = World::new([pool("p", 9100, 9102)]).await;
    let vmid = w.lease("worker", "p").await;
    w.add(job("command", [exec("run", "p", "sleep 3")])).await;
    w.until_true("SELECT count(command_pid) = 1 FROM sandpool.stages").await;
    w.proxmox.configure(|settings| settings.token_pool = Some("elsewhere".into()));
    until("the command's VM to be missed", async || w.controller.log().contains("cannot see VM").then_some(())).await;
    two_windows().await;
    w.proxmox.configure(|settings| settings.token_pool = None);
    w.succeeded("command").await;
    assert!(w.proxmox.guest(vmid).is_some_and(|vm| vm.running));
    w.release("worker").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn proxmox_is_down() {
    survives(async |w| {
        w.proxmox.configure(|settings| settings.unreachable = true);
        assert_contains(w.waiting("queued", "PoolNotReady").await["message"].text(), &["ProxmoxUnreachable"]);
        assert!(w.pool("p").await["status"].holds("Stalled").is_none());
        two_windows().await;
        w.proxmox.configure(|settings| settings.unreachable = false);
    })
    .await;
}

#[tokio::test]
async fn time_without_a_leader_does_not_count_against_a_lease() {
    let mut w = World::new([pool("p", 9100, 9100).with(json!({"staleLeaseSeconds": 4}))]).await;
    w.lease("silent", "p").await;
    w.controller.kill();
    two_windows().await;
    w.controller.restart();
    w.failed("silent", "LeaseExpired", "4 seconds").await;
    assert_eq!(w.value("SELECT ended_at - handed_over_at > '12 s' FROM sandpool.lease_history").await, true);
}

/// Lets the controller do everything, except that on jobs and on their status it has only these verbs.
async fn allow(stack: &Stack, on_jobs: &[&str], on_status: &str) {
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": "controller"},
        "rules": [
            {"apiGroups": ["", "events.k8s.io", "admissionregistration.k8s.io"], "resources": ["*"], "verbs": ["*"]},
            {"apiGroups": ["sandpool.dev"], "resources": ["vmpools", "vmpools/status"], "verbs": ["*"]},
            {"apiGroups": ["sandpool.dev"], "resources": ["analysisjobs"], "verbs": on_jobs},
            {"apiGroups": ["sandpool.dev"], "resources": ["analysisjobs/status"], "verbs": [on_status]},
        ],
    });
    let applied = stack.run("kubectl", &["apply", "-f", "-"], &role.to_string()).await;
    assert_eq!(applied.code, 0, "{}", applied.stderr);
}

/// A world in which `allow` binds the controller.
async fn restricted() -> World {
    let stack = Stack::start_own(BINARY).await;
    stack.kubectl(&["create", "serviceaccount", "controller"]).await;
    let bind = "create clusterrolebinding controller --clusterrole=controller --serviceaccount=default:controller";
    stack.kubectl(&bind.split(' ').collect::<Vec<_>>()).await;
    allow(&stack, &["*"], "patch").await;
    let kubeconfig = stack.service_account_kubeconfig("default", "controller").await;
    let w = World { controller: stack.install_with(|command| _ = command.env("KUBECONFIG", kubeconfig)).await, stack };
    w.add_pool(pool("p", 9100, 9100).with(json!({"staleLeaseSeconds": 4}))).await;
    w
}

#[tokio::test]
async fn a_window_does_not_start_until_the_worker_has_been_told() {
    let w = restricted().await;
    allow(&w, &["*"], "get").await;
    w.add(job("untold", [worker("work", "p")])).await;
    w.until_true("SELECT count(handed_over_at) = 1 FROM sandpool.stages").await;
    two_windows().await;
    allow(&w, &["*"], "patch").await;
    w.running("untold", "work").await;
    w.failed("untold", "LeaseExpired", "4 seconds").await;
    assert_eq!(w.value("SELECT ended_at - handed_over_at > '12 s' FROM sandpool.lease_history").await, true);
}

#[tokio::test]
async fn time_in_which_jobs_cannot_be_watched_does_not_count_against_a_lease() {
    let mut w = restricted().await;
    w.lease("silent", "p").await;
    w.until_true("SELECT count(stale_seconds) = 1 FROM vm_pool_leases").await;
    w.controller.kill();
    allow(&w, &["get", "list"], "patch").await;
    w.controller.restart();
    two_windows().await;
    allow(&w, &["*"], "patch").await;
    w.failed("silent", "LeaseExpired", "4 seconds").await;
    assert_eq!(w.value("SELECT ended_at - handed_over_at > '12 s' FROM sandpool.lease_history").await, true);
}

#[tokio::test]
async fn the_api_server_serves_reads_but_refuses_writes() {
    survives(async |w| {
        let webhook = json!({
            "name": "down.example.org", "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Fail",
            "clientConfig": {"url": format!("https://{}/", w.free_addr())},
            "rules": [{"apiGroups": ["sandpool.dev"], "apiVersions": ["*"], "operations": ["*"], "resources": ["analysisjobs"]}],
        });
        let kind = "ValidatingWebhookConfiguration";
        let version = "admissionregistration.k8s.io/v1";
        w.add(json!({"apiVersion": version, "kind": kind, "metadata": {"name": "down"}, "webhooks": [webhook]})).await;
        until("writes to fail", async || w.heartbeat("worker").await.err()).await;
        two_windows().await;
        w.kubectl(&["delete", kind, "down"]).await;
        assert_eq!(w.job("worker").await["status"]["phase"], "Running");
    })
    .await;
}

#[tokio::test]
async fn a_term_that_begins_while_kubernetes_is_down_still_destroys() {
    let w = World::on(Stack::start_own(BINARY).await, [pool("p", 9100, 9100)]).await;
    let used = w.proxmox.guest(w.lease("j", "p").await).unwrap();
    w.stop_api_server().await;
    w.start_postgres().await;
    w.execute("UPDATE vm_pool_leases SET status = 'released'").await;
    w.destroyed(&used).await;
}
