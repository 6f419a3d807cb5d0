//! What was made with a released version goes on working. `tests/released/format-1` is from commit e1ef043.

use crate::support::*;

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/format-1");

fn read(file: &str) -> String {
    std::fs::read_to_string(format!("{FORMAT_1}/{file}")).unwrap()
}

/// The installation as the release left it, with no controller yet. Objects get new uids, so the dump does too.
async fn thaw() -> (Stack, Value) {
    let stack = Stack::start(BINARY).await;
    tokio::join!(stack.install_crds(), stack.install_secret());
    let (world, mut dump): (Value, _) = (serde_json::from_str(&read("world.json")).unwrap(), read("database.sql"));
    // PostgreSQL knows this from 17 on.
    dump = dump.replace("SET transaction_timeout = 0;", "");
    for object in world["objects"].as_array().unwrap() {
        let mut new = object.clone();
        let old_uid = new["metadata"]["uid"].take();
        let created = stack.create(new).await.unwrap();
        dump = dump.replace(old_uid.text(), created["metadata"]["uid"].text());
        let api = if object["kind"] == "VmPool" { stack.pools() } else { stack.jobs("default") };
        let status = kube::api::Patch::Merge(json!({"status": object["status"]}));
        api.patch_status(object["metadata"]["name"].text(), &Default::default(), &status).await.unwrap();
    }
    for saved in world["guests"].as_array().unwrap() {
        let mut guest = Guest::vm(vmid(saved), saved["node"].text());
        (guest.running, guest.config) =
            (saved["running"] == true, serde_json::from_value(saved["config"].clone()).unwrap());
        stack.proxmox.restore(guest);
    }
    let restored = stack.run("psql", &["-v", "ON_ERROR_STOP=1", &stack.database_url], &dump).await;
    assert_eq!(restored.code, 0, "{}", restored.stderr);
    (stack, world)
}

#[tokio::test]
async fn its_database_migrates_and_every_job_and_vm_carries_on() {
    let (stack, world) = thaw().await;
    let facts = "SELECT (SELECT json_agg(revision ORDER BY name) FROM sandpool.pools)::text,
        (SELECT vmid FROM vm_pool_leases WHERE vm_state = 'ready' AND status <> 'leased'),
        (SELECT vmid FROM vm_pool_leases WHERE vm_state = 'dirty'), (SELECT epoch FROM sandpool.installation)";
    let (revisions, warm, dirty, epoch): (String, i32, i32, i64) =
        sqlx::query_as(facts).fetch_one(&stack.db).await.unwrap();
    let [warm, dirty] = [warm, dirty].map(|vmid| stack.proxmox.guest(vmid as u32).unwrap());
    let w = World { controller: stack.controller(&["--history-days", "36500"]), stack };

    w.destroyed(&dirty).await;
    w.succeeded("granted").await;
    w.resyncs().await;
    assert_eq!(w.value("SELECT json_agg(revision ORDER BY name)::text FROM sandpool.pools").await, revisions);
    assert_eq!(w.value("SELECT count(*) FROM vm_pool_leases WHERE status = 'leased'").await, 2);
    let next = w.run_job("next", "linux").await;
    assert!(
        vmid(&next) == warm.vmid
            && w.proxmox.record().iter().any(|e| e.instance == warm.instance && e.description.contains("/next/"))
    );
    w.waiting("queued", "PoolExhausted").await;
    w.release("running").await;
    w.succeeded("queued").await;

    let finished =
        world["objects"].as_array().unwrap().iter().find(|job| job["metadata"]["name"] == "finished").unwrap();
    assert_eq!(w.job("finished").await["status"], finished["status"]);
    w.add(job("again", []).with(finished["spec"].clone())).await;
    let stages = w.succeeded("again").await["stages"].clone();
    assert_eq!((&stages[0]["replayed"], &stages[1]["replayed"]), (&json!(true), &json!(true)));
    assert_eq!(stages[0]["output"], finished["status"]["stages"][0]["output"]);

    w.change_pool("linux", json!({"warm": 0})).await;
    w.ends_clean().await;
    let write = format!("SET sandpool.epoch = {epoch}; UPDATE sandpool.pools SET paused = true");
    assert!(sqlx::raw_sql(sqlx::AssertSqlSafe(write)).execute(&w.db).await.is_err());
}

#[tokio::test]
async fn a_migration_ends_the_term_of_a_leader_that_still_has_the_lock() {
    use sqlx::Connection;
    let (stack, _) = thaw().await;
    // All that the database knows of a leader: its lock, and its epoch on its connections.
    let mut old_leader = sqlx::PgConnection::connect(&stack.database_url).await.unwrap();
    let lead = "SELECT pg_advisory_lock(1935765092, 1), set_config('sandpool.epoch', epoch::text, false) FROM sandpool.installation";
    let write = "UPDATE sandpool.stages SET priority = 1";
    sqlx::raw_sql(lead).execute(&mut old_leader).await.unwrap();
    sqlx::raw_sql(write).execute(&mut old_leader).await.unwrap();

    let new = stack.controller(&[]);
    until("the new version to stand by", async || new.log().contains("standing by").then_some(())).await;
    let refusal = sqlx::raw_sql(write).execute(&mut old_leader).await.unwrap_err();
    assert_contains(&refusal.to_string(), &["another controller has taken over"]);
}

#[tokio::test]
async fn its_manifests_and_chart_values_still_apply() {
    let w = World::new([]).await;
    w.apply(&read("manifests.yaml")).await.unwrap();
    w.succeeded("hello").await;
    assert_eq!(w.sandpool(&["check", &format!("{FORMAT_1}/manifests.yaml")]).await.code, 0);
    let rendered = w.run("helm", &["template", "sandpool", CHART, "-f", &format!("{FORMAT_1}/values.yaml")], "").await;
    assert!(rendered.code == 0 && rendered.stdout.contains("kind: Deployment"), "{}", rendered.stderr);
}

#[tokio::test]
async fn an_upgrade_that_reuses_its_values_gets_the_defaults_of_the_new_ones() {
    let stack = Stack::start(BINARY).await;
    let [values, copy] =
        ["values.yaml", "files/defaults.yaml"].map(|file| std::fs::read(format!("{CHART}/{file}")).unwrap());
    assert!(values == copy, "run scripts/crds");
    // What `helm upgrade --reuse-values` renders.
    let chart = stack.dir.join("chart").display().to_string();
    stack.run("cp", &["-r", CHART, &chart], "").await;
    std::fs::write(format!("{chart}/values.yaml"), read("values.yaml")).unwrap();
    let render =
        async |chart: &str| stack.run("helm", &["template", "sandpool", chart, "--set=api.enabled=false"], "").await;
    let reused = render(&chart).await;
    assert_eq!(reused.code, 0, "{}", reused.stderr);
    assert_eq!(reused.stdout, render(CHART).await.stdout);
}
