//! What was made with a released version goes on working. `format-1` is from commit e1ef043, and `format-2` from a343b51.

use crate::support::*;
use base64::prelude::{BASE64_STANDARD, Engine};

fn path(format: u8, file: &str) -> String {
    format!("{}/tests/released/format-{format}/{file}", env!("CARGO_MANIFEST_DIR"))
}

/// The installation as the release left it, with no controller yet. Objects get new uids, so the dump does too.
async fn thaw(format: u8) -> (Stack, Value) {
    let read = |file| std::fs::read_to_string(path(format, file)).unwrap();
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
        stack.proxmox.set_paused(vmid(saved), saved["paused"] == true).await;
    }
    let restored = stack.run("psql", &["-v", "ON_ERROR_STOP=1", &stack.database_url], &dump).await;
    assert_eq!(restored.code, 0, "{}", restored.stderr);
    (stack, world)
}

/// The step that the changelog asks for.
async fn name_the_bridge(stack: &Stack, pool: &str) {
    // The VMs of format 1 are on the first, and new clones on the second.
    let networks = json!([{"bridge": "vmbr0"}, {"bridge": "vmbr9"}]);
    stack.patch_pool(pool, json!({"spec": {"isolation": {"networks": networks}}})).await.unwrap();
}

fn saved<'a>(world: &'a Value, name: &str) -> &'a Value {
    world["objects"].as_array().unwrap().iter().find(|object| object["metadata"]["name"] == name).unwrap()
}

/// Returns the stages of a new job that repeats a finished one.
async fn replay(w: &World, finished: &Value) -> Value {
    let name = finished["metadata"]["name"].text();
    assert_eq!(w.job(name).await["status"], finished["status"]);
    w.add(job(&format!("{name}-again"), []).with(finished["spec"].clone())).await;
    let stages = w.succeeded(&format!("{name}-again")).await["stages"].take();
    assert!(stages.as_array().unwrap().iter().all(|stage| stage["replayed"] == true), "{stages}");
    for field in ["output", "files", "missingFiles"] {
        assert_eq!(stages[0][field], finished["status"]["stages"][0][field]);
    }
    stages
}

#[tokio::test]
async fn format_1_migrates_and_every_job_and_vm_carries_on() {
    let (stack, world) = thaw(1).await;
    name_the_bridge(&stack, "linux").await;
    name_the_bridge(&stack, "slow").await;
    let facts = "SELECT (SELECT vmid FROM vm_pool_leases WHERE vm_state = 'ready' AND status <> 'leased'),
        (SELECT vmid FROM vm_pool_leases WHERE vm_state = 'dirty'), (SELECT epoch FROM sandpool.installation)";
    let (warm, dirty, epoch): (i32, i32, i64) = sqlx::query_as(facts).fetch_one(&stack.db).await.unwrap();
    let [warm, dirty] = [warm, dirty].map(|vmid| stack.proxmox.guest(vmid as u32).unwrap());
    let w = World { controller: stack.controller(&["--history-days", "36500"]), stack };

    w.destroyed(&dirty).await;
    w.succeeded("granted").await;
    w.resyncs().await;
    // Nothing says which build of its template a warm VM of that release is from.
    w.destroyed(&warm).await;
    assert_eq!(w.value("SELECT count(*) FROM vm_pool_leases WHERE status = 'leased'").await, 2);
    w.run_job("next", "linux").await;
    w.waiting("queued", "PoolNotReady").await;
    w.release("running").await;
    name_the_bridge(&w, "windows").await;
    w.succeeded("queued").await;
    replay(&w, saved(&world, "finished")).await;
    w.prints(&["history", "-n", "default", "--database-url", &w.database_url], 0, &["default/finished/static"]).await;

    w.change_pool("linux", json!({"warm": 0})).await;
    w.ends_clean().await;
    let write = format!("SET sandpool.epoch = {epoch}; UPDATE sandpool.pools SET paused = true");
    assert!(sqlx::raw_sql(sqlx::AssertSqlSafe(write)).execute(&w.db).await.is_err());
}

#[tokio::test]
async fn format_2_migrates_and_loses_no_lease_history_replay_or_file() {
    let (stack, world) = thaw(2).await;
    let store = stack.folder_store();
    for (name, content) in world["files"].as_object().unwrap() {
        let path = store.folder.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, BASE64_STANDARD.decode(content.text()).unwrap()).unwrap();
    }
    // However long ago it was frozen, the hold has not run out. Every file is old enough to go if nothing names it.
    let age = "UPDATE sandpool.stages SET ended_at = now(), held_until = now() + '1 day' WHERE held_until IS NOT NULL;
        UPDATE sandpool.files SET used_at = CASE namespace WHEN 'gone' THEN now() ELSE '2000-01-01' END";
    sqlx::raw_sql(age).execute(&stack.db).await.unwrap();
    let ended = "SELECT count(*) FROM sandpool.lease_history WHERE namespace = 'default'";
    let ended: i64 = sqlx::query_scalar(ended).fetch_one(&stack.db).await.unwrap();
    stack.kubectl(&["-n", "sandpool", "delete", "secret", "proxmox"]).await;
    let (controller, _) =
        stack.install_with_access(Some(&store), |command| _ = command.args(["--history-days", "36500"])).await;
    let w = World { controller, stack };

    // The pools `slow` and `windows` have no isolation, and had granted these leases.
    w.succeeded("granted").await;
    assert_eq!(file(&w.succeeded("collecting").await["stages"][0], "zeros")["bytes"], 5);
    assert_eq!(w.pool_holds("windows", "Stalled").await["reason"], "NotIsolated");
    w.resyncs().await;
    w.release("running").await;
    w.waiting("queued", "PoolNotReady").await;
    name_the_bridge(&w, "windows").await;
    w.succeeded("queued").await;
    assert!(w.proxmox.guest(vmid(&saved(&world, "held")["status"]["stages"][0])).unwrap().paused);
    let filmed = w.release("filmed").await["stages"][0].take();
    assert_contains(file(&filmed, "screenshots")["incomplete"].text(), &["no frame was taken from"]);

    replay(&w, saved(&world, "finished")).await;
    assert_eq!(w.content(&replay(&w, saved(&world, "with-files")).await[0], "back").await, b"a harmless sample");
    w.until_true("SELECT min(used_at) > '2001-01-01' FROM sandpool.files").await;
    for name in ["with-files", "filmed"] {
        w.prints(&["get", name, "--output-dir", &w.dir.join(name).display().to_string()], 0, &["screenshots.001.png"])
            .await;
    }
    let history: Vec<Value> =
        serde_json::from_str(&w.prints(&["history", "-n", "default", "-o", "json"], 0, &[]).await).unwrap();
    assert_eq!(history.len() as i64, ended + 7, "six leases were live, and one job was queued");

    let evidence = "SELECT job, count(*) FILTER (WHERE output IS NULL) > 0, array_agg(output ORDER BY e.id) FILTER (WHERE output IS NOT NULL)
        FROM sandpool.evidence e JOIN sandpool.stages s ON s.id = stage_id WHERE job LIKE 'with-files%' GROUP BY job ORDER BY job";
    let listed = saved(&world, "with-files")["status"]["stages"][0].clone();
    let names =
        |list: &str| Vec::from_iter(listed[list].as_array().into_iter().flatten().map(|file| file["name"].clone()));
    let outputs = [names("files"), names("missingFiles")].concat();
    assert_eq!(w.rows(evidence).await, json!([["with-files", true, outputs], ["with-files-again", true, outputs]]));

    w.kubectl(&["delete", "aj", "with-files", "with-files-again"]).await;
    w.execute("DELETE FROM sandpool.runs WHERE job = 'with-files-again'").await;
    let folder = w.dir.join("by-hash");
    w.prints(
        &["get", &stack::sha256("a harmless sample"), "--output-dir", &folder.display().to_string()],
        0,
        &["job with-files from"],
    )
    .await;
    let compared = w
        .run(
            "diff",
            &[
                "-r",
                "-x",
                "manifest.json",
                &w.dir.join("with-files").display().to_string(),
                &folder.display().to_string(),
            ],
            "",
        )
        .await;
    assert_eq!((compared.code, folder.join("manifest.json").exists()), (0, true), "{}", compared.stdout);

    // No namespace had this name at the upgrade.
    w.add_namespace("gone").await;
    let theirs = stack::sha256("another tenant's sample");
    assert!(w.download("gone", &theirs).await.is_err());
    w.prints(&["adopt", "gone"], 0, &["1 file, 1 lease"]).await;
    assert_eq!(w.download("gone", &theirs).await.unwrap(), b"another tenant's sample");

    w.prints(&["release", "held", "--yes"], 0, &["hold ended"]).await;
    w.change_pool("linux", json!({"warm": 0})).await;
    w.ends_clean().await;
}

#[tokio::test]
async fn a_migration_ends_the_term_of_a_leader_that_still_has_the_lock() {
    use sqlx::Connection;
    let (stack, _) = thaw(2).await;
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

#[test]
fn every_migration_since_the_first_release_ends_the_term() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("migrations");
    let mut migrations = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    migrations.sort();
    for migration in &migrations[2..] {
        let text = std::fs::read_to_string(migration).unwrap();
        assert!(text.contains("UPDATE sandpool.installation SET epoch = epoch + 1"), "{migration:?}");
    }
}

#[tokio::test]
async fn released_manifests_still_apply() {
    for format in [1, 2] {
        let w = World::new([]).await;
        w.apply(&std::fs::read_to_string(path(format, "manifests.yaml")).unwrap()).await.unwrap();
        name_the_bridge(&w, "linux").await;
        w.succeeded("hello").await;
        assert_eq!(w.sandpool(&["check", &path(format, "manifests.yaml")]).await.code, 0);
        let rendered = w.run("helm", &["template", "sandpool", CHART, "-f", &path(format, "values.yaml")], "").await;
        assert!(rendered.code == 0 && rendered.stdout.contains("kind: Deployment"), "{}", rendered.stderr);
    }
}
