//! One replica leads, the other takes over, and both admit.

use crate::support::*;
use std::time::Instant;

async fn leads(controller: &Controller) {
    until("a replica to lead", async || controller.is_leader().await.then_some(())).await;
}

#[tokio::test]
async fn the_stand_by_takes_over_from_a_frozen_a_killed_and_a_stopped_leader() {
    let mut w = World::new([pool("p", 9100, 9103)]).await;
    let other = w.stack.controller(&["--webhook-configuration", "sandpool"]);
    other.ready().await;
    assert!(w.controller.is_leader().await && !other.is_leader().await);
    // A Service sends admission to whichever replica is ready.
    let admits = async |stack: &Stack, controller: &Controller| {
        let url = format!("https://{}/validate/vmpool", controller.webhook_addr);
        let patch = json!({"webhooks": [{"name": "vmpools.sandpool.dev", "clientConfig": {"url": url}}]}).to_string();
        stack.kubectl(&["patch", "validatingwebhookconfiguration", "sandpool", "-p", &patch]).await;
        until("a refusal", async || {
            stack.create(pool("q", 9100, 9100)).await.unwrap_err().contains("overlaps").then_some(())
        })
        .await;
    };
    w.lease("throughout", "p").await;
    admits(&w, &other).await;

    w.controller.freeze();
    let began = Instant::now();
    assert_contains(&w.create(pool("q", 9100, 9100)).await.unwrap_err(), &["overlaps"]);
    leads(&other).await;
    println!("took over from a frozen leader in {:?}", began.elapsed());
    w.run_job("after-freeze", "p").await;
    w.controller.thaw();
    until("the old leader to stand by", async || w.controller.log().contains("standing by").then_some(())).await;
    admits(&w, &w.controller).await;

    other.kill();
    let began = Instant::now();
    assert_contains(&w.create(pool("q", 9100, 9100)).await.unwrap_err(), &["overlaps"]);
    leads(&w.controller).await;
    println!("took over from a killed leader in {:?}", began.elapsed());
    w.run_job("after-kill", "p").await;

    assert!(w.controller.terminate().await.success());
    w.controller.restart();
    w.release("throughout").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_leader_that_thaws_in_mid_clean_up_changes_nothing() {
    thaws_and_changes_nothing(false).await;
}

#[tokio::test]
async fn nor_does_one_whose_lock_went_with_a_restart_of_postgres() {
    thaws_and_changes_nothing(true).await;
}

async fn thaws_and_changes_nothing(postgres_restarts: bool) {
    let w = World::new([pool("p", 9100, 9100)]).await;
    let other = w.stack.controller(&[]);
    w.lease("first", "p").await;
    let (pid, proxmox) = (std::sync::Mutex::new(Some(w.controller.pid())), w.proxmox.clone());
    // It is frozen while the answer "this stopped VM is ours" is on its way: its next call would be the destroy.
    w.proxmox.set_observer(Some(std::sync::Arc::new(move |call, vmid, moment| {
        let last_check = (call, vmid, moment) == (Call::ReadConfig, Some(9100), stack::proxmox::Moment::After);
        if let Some(pid) =
            pid.lock().unwrap().take_if(|_| last_check && proxmox.guest(9100).is_some_and(|vm| !vm.running))
        {
            rustix::process::kill_process(
                rustix::process::Pid::from_raw(pid as i32).unwrap(),
                rustix::process::Signal::STOP,
            )
            .unwrap();
        }
        stack::proxmox::Verdict::Proceed
    })));
    w.finish("first", "work", "succeeded").await;
    if postgres_restarts {
        let state = format!("/proc/{}/status", w.controller.pid());
        until("the freeze", async || std::fs::read_to_string(&state).unwrap().contains("(stopped)").then_some(()))
            .await;
        let frozen_at = Instant::now();
        w.start_postgres().await;
        leads(&other).await;
        // It renews every second, for 8 s. A slow machine can only lengthen this.
        assert!(frozen_at.elapsed() > Duration::from_secs(7), "two replicas had the right to write");
    }
    leads(&other).await;
    w.proxmox.set_observer(None);
    w.lease("second", "p").await;
    w.proxmox.power_off(9100);

    let writes =
        || [Call::Destroy, Call::Stop, Call::Start, Call::Clone, Call::WriteConfig].map(|call| w.proxmox.calls(call));
    let before =
        (writes(), w.job("second").await, w.rows("SELECT lease_id, vm_token, vm_state FROM vm_pool_leases").await);
    w.controller.thaw();
    until("the old leader to stand by", async || w.controller.log().contains("standing by").then_some(())).await;
    assert_eq!(
        (writes(), w.job("second").await, w.rows("SELECT lease_id, vm_token, vm_state FROM vm_pool_leases").await),
        before
    );
}

#[tokio::test]
async fn the_database_refuses_the_writes_of_an_earlier_term() {
    let w = World::new([pool("p", 9100, 9100)]).await;
    for table in
        ["vm_pool_leases SET draining = true", "sandpool.pools SET paused = true", "sandpool.stages SET priority = 1"]
    {
        let write = format!(
            "SELECT set_config('sandpool.epoch', (epoch - 1)::text, true) FROM sandpool.installation; UPDATE {table}"
        );
        let refusal = sqlx::raw_sql(sqlx::AssertSqlSafe(write)).execute(&w.db).await.unwrap_err();
        assert_contains(&refusal.to_string(), &["another controller has taken over"]);
    }
}

#[tokio::test]
async fn a_leader_that_cannot_reach_the_api_server_gives_way_to_one_that_can() {
    let stack = Stack::start(BINARY).await;
    stack.kubectl(&["create", "serviceaccount", "cut-off"]).await;
    let bind = "create clusterrolebinding cut-off --clusterrole=cluster-admin --serviceaccount=default:cut-off";
    stack.kubectl(&bind.split(' ').collect::<Vec<_>>()).await;
    let kubeconfig = stack.service_account_kubeconfig("default", "cut-off").await;
    let w = World { controller: stack.install_with(|command| _ = command.env("KUBECONFIG", kubeconfig)).await, stack };
    w.add_pool(pool("p", 9100, 9101)).await;
    w.lease("throughout", "p").await;
    let other = w.stack.controller(&[]);
    w.kubectl(&["delete", "clusterrolebinding", "cut-off"]).await;
    leads(&other).await;
    w.run_job("after", "p").await;
    w.release("throughout").await;
    assert_contains(&w.controller.log(), &["another replica can reach Kubernetes"]);
}
