//! The database goes back in time, or is emptied.

use crate::support::*;

const EMPTY: &str = "DROP SCHEMA sandpool, public CASCADE; CREATE SCHEMA public";

async fn restore(w: &mut World, dump: &str) {
    w.controller.kill();
    w.restore_database(dump).await;
    w.controller.restart();
}

#[tokio::test]
async fn a_restored_database_hands_out_no_used_vm_and_destroys_what_it_forgot() {
    let mut w = World::new([pool("p", 9100, 9101).with(json!({"warm": 1}))]).await;
    w.pool_status("p", |status| status["warm"] == 1).await;
    let backup = w.back_up_database().await;
    w.change_pool("p", range(9100, 9103)).await;
    let mut used = Vec::new();
    for name in ["was-warm", "was-absent", "was-no-slot"] {
        used.push(w.proxmox.guest(w.lease(name, "p").await).unwrap());
    }
    // So that only the VM's own marker can tell that it has been used.
    w.controller.kill();
    w.delete_job("was-warm").await;
    w.patch_job("was-absent", json!({"spec": {"priority": -1}})).await.unwrap();
    w.add(job("new", [worker("work", "p")]).with(json!({"priority": 9}))).await;
    restore(&mut w, &backup).await;

    let fresh = w.proxmox.guest(vmid(&w.running("new", "work").await)).unwrap();
    assert!(used.iter().all(|vm| vm.instance != fresh.instance));
    for (name, vm) in ["was-absent", "was-no-slot"].into_iter().zip(&used[1..]) {
        let stage = &w.failed(name, "VmLost", "restored from a backup").await["stages"][0];
        assert_eq!((&stage["vmid"], &stage["node"]), (&json!(vm.vmid), &json!(vm.node)), "{name}");
    }
    for vm in &used {
        w.destroyed(vm).await;
    }
    w.assert_promises();
}

#[tokio::test]
async fn a_used_vm_that_a_restored_database_calls_warm_is_replaced_with_no_job_asking() {
    let mut w = World::new([pool("p", 9100, 9100).with(json!({"warm": 1}))]).await;
    w.pool_status("p", |status| status["warm"] == 1).await;
    let backup = w.back_up_database().await;
    let used = w.proxmox.guest(w.lease("j", "p").await).unwrap();
    w.controller.kill();
    w.delete_job("j").await;
    restore(&mut w, &backup).await;
    w.destroyed(&used).await;
}

#[tokio::test]
async fn a_restored_database_does_not_send_a_command_again() {
    let mut w = World::new([pool("p", 9100, 9100)]).await;
    w.proxmox.inject(Call::Exec, Fault::Refuse(500, "QEMU guest agent is not running".into()), 10_000);
    w.add(job("j", [exec("run", "p", "sleep 600")])).await;
    w.running("j", "run").await;
    let backup = w.back_up_database().await;
    w.proxmox.clear_faults();
    until("the command", async || (w.count(Action::Exec) == 1).then_some(())).await;
    restore(&mut w, &backup).await;
    w.failed("j", "ResultLost", "sent").await;
    w.ends_clean().await;
}

#[tokio::test]
async fn an_emptied_database_destroys_nothing_and_names_what_is_in_the_way() {
    let w = World::new([pool("p", 9100, 9101)]).await;
    let vmid = w.lease("j", "p").await;
    until("the tables to be dropped", async || sqlx::raw_sql(EMPTY).execute(&w.db).await.ok()).await;
    w.failed("j", "VmLost", "no record").await;
    assert_contains(&w.blocked("p", vmid, "ForeignGuest").await, &["made with another sandpool database"]);
    w.run_job("next", "p").await;
    assert!(w.proxmox.guest(vmid).is_some_and(|vm| vm.running));
}

/// `scripts/check-pod` follows the same page with real pods.
#[tokio::test]
async fn the_documented_backup_restores() {
    let mut w = World::new([pool("p", 9100, 9103)]).await;
    let follow = async |w: &World, step: usize| {
        let kubectl = r#"kubectl() { [ "$3" = exec ] || return 0; until [ "$1" = -- ]; do shift; done; shift; "$@"; }"#;
        let script = format!("{kubectl}\n{}", stack::manual::commands("docs/backup.md", "The bundled database")[step]);
        let url = reqwest::Url::parse(&w.database_url).unwrap();
        let server = [
            ("PGHOST", url.host_str().unwrap()),
            ("PGPORT", &url.port().unwrap().to_string()),
            ("PGPASSWORD", url.password().unwrap()),
        ];
        let output = w.command("sh").args(["-ec", &script]).envs(server).current_dir(&w.dir).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
    };
    w.lease("before", "p").await;
    follow(&w, 0).await;
    w.lease("after", "p").await;
    w.controller.kill();
    follow(&w, 1).await;
    w.controller.restart();
    w.failed("after", "VmLost", "restored from a backup").await;
    w.release("before").await;
    w.run_job("next", "p").await;
    w.ends_clean().await;
}
