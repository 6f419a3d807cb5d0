//! Measures the grant alone, commit included, on databases that the controller has migrated and then left.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{AssertSqlSafe, PgPool};
use stack::Stack;
use stack::sandgnat::{SCHEMA, Worker};

use crate::Args;
use crate::report::{Report, Target, percentile};
use crate::rig::{Rig, timed};

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let Rig { stack, controller, .. } = Rig::start(args).await;
    controller.terminate().await;
    for (slots, factor, rounds) in args
        .size([(100, 10.0, 200), (1000, 100.0, 40), (10_000, 1000.0, 10)], [(10, 1.0, 2), (20, 1.0, 2), (30, 1.0, 2)])
    {
        let (ours, theirs) = (fill(&stack, slots, 10, 0).await?, fill_sandgnat(&stack, slots).await?);
        let (mut grants, mut upserts) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            for _ in 0..args.size(400, 2) / rounds {
                grants.push(grant(&ours).await?);
            }
            let analysis = theirs.submit().await?;
            let (millis, vmid) = timed(theirs.acquire(analysis)).await;
            theirs.release(vmid?.context("the pool is full")?, analysis).await?;
            upserts.push(millis);
        }
        let (ours, theirs) = (percentile(&grants, 50), percentile(&upserts, 50));
        report.add(&format!("Grant, {slots} slots, 90% full"), "ms", ours, theirs, Target::TimesFaster(factor));
        report.grants.push((slots, ours, theirs));
    }

    let many = args.size(100_000, 200);
    let (small, large) = (fill(&stack, 100, 50, 50).await?, fill(&stack, many, many / 2, many / 2).await?);
    let (few_time, many_time) = medians(args, &small, &large).await?;
    let measure = format!("Grant, {many} slots and {many} waiting, against 100 and 100");
    report.add(&measure, "ms", many_time, few_time, Target::AtMostTimes(1.5));

    let (one, hundred) = (fill_shared(&stack, 100, 1).await?, fill_shared(&stack, many, 100).await?);
    let (few_time, many_time) = medians(args, &one, &hundred).await?;
    let measure = format!("Shared grant, {many} waiting in 100 namespaces, against 100 in one");
    report.add(&measure, "ms", many_time, few_time, Target::AtMostTimes(2.0));

    let (untagged, few, most) =
        (fill(&stack, 100, 11, 0).await?, fill_private(&stack, 10).await?, fill_private(&stack, 4000).await?);
    let (plain_time, tagged_time) = medians(args, &untagged, &few).await?;
    report.add("Grant with a tag, against one without", "ms", tagged_time, plain_time, Target::AtMostTimes(1.3));
    let (few_time, many_time) = medians(args, &few, &most).await?;
    report.add("Grant with 4000 tags in use, against 10", "ms", many_time, few_time, Target::AtMostTimes(1.3));
    Ok(())
}

/// Makes a database with a private pool of 100 slots, the lowest of whose tags are in use.
async fn fill_private(stack: &Stack, in_use: i32) -> Result<PgPool> {
    let db = named_fill(stack, &format!("private_{in_use}"), 100, 11, 0).await?;
    let private = format!(
        r#"UPDATE sandpool.pools SET recipe = '{{"isolation": {{"private": {{"bridge": "b", "vlans": {{"min": 2, "max": 4093}}}}}}}}';
        INSERT INTO sandpool.vlans SELECT 'b', generate_series(2, 4093);
        INSERT INTO sandpool.vlan_members SELECT -tag, gen_random_uuid(), 'b', tag FROM generate_series(2, {in_use} + 1) tag"#
    );
    for statement in [private, "VACUUM ANALYZE".into(), "CHECKPOINT".into()] {
        execute(&db, statement).await?;
    }
    Ok(db)
}

async fn medians(args: &Args, first: &PgPool, second: &PgPool) -> Result<(f64, f64)> {
    let (mut firsts, mut seconds) = (Vec::new(), Vec::new());
    for _ in 0..args.size(1000, 4) {
        firsts.push(grant(first).await?);
        seconds.push(grant(second).await?);
    }
    Ok((percentile(&firsts, 50), percentile(&seconds, 50)))
}

/// Makes a database with a pool of 100 slots that has `sharing`.
/// Its leases and waiting stages are spread evenly over the namespaces.
async fn fill_shared(stack: &Stack, waiting: i32, namespaces: i32) -> Result<PgPool> {
    let db = fill(stack, 100, waiting, 0).await?;
    let share = format!(
        r#"UPDATE sandpool.pools SET namespaces = NULL, recipe = '{{"shares": {{"default": {{"weight": 1}}, "named": {{}}}}}}';
        UPDATE sandpool.stages SET namespace = 'team-' || id % {namespaces};
        UPDATE vm_pool_leases SET vm_state = 'ready', vm_namespace = 'team-' || vmid % {namespaces} WHERE status = 'leased'"#
    );
    for statement in [share, "VACUUM ANALYZE".into(), "CHECKPOINT".into()] {
        execute(&db, statement).await?;
    }
    Ok(db)
}

async fn database(stack: &Stack, name: &str, template: &str, settings: &[(&str, &str)]) -> Result<PgPool> {
    let options: PgConnectOptions = stack.database_url.parse()?;
    let maintenance = PgPool::connect_with(options.clone().database("postgres")).await?;
    execute(&maintenance, format!("CREATE DATABASE {name} TEMPLATE {template}")).await?;
    let options = options.database(name).options(settings.iter().copied());
    Ok(PgPoolOptions::new().max_connections(1).test_before_acquire(false).connect_with(options).await?)
}

async fn execute(db: &PgPool, statements: String) -> Result<()> {
    Ok(sqlx::raw_sql(AssertSqlSafe(statements)).execute(db).await.map(drop)?)
}

/// Returns SQL that leases the lowest nine tenths of the slots, which is where taking the lowest free vmid leads.
fn leases(slots: i32, column: &str, value: &str) -> String {
    format!(
        "INSERT INTO analysis_jobs (id, sample_hash_sha256, status)
         SELECT md5(n::text)::uuid, '', 'running' FROM generate_series(1, {slots} * 9 / 10) n;
         INSERT INTO vm_pool_leases (vmid, node, status, analysis_id, {column})
         SELECT n, 'pve1', CASE WHEN id IS NULL THEN 'released' ELSE 'leased' END, id, {value}
         FROM generate_series(1, {slots}) n LEFT JOIN analysis_jobs ON id = md5(n::text)::uuid;"
    )
}

async fn fill_sandgnat(stack: &Stack, slots: i32) -> Result<Worker> {
    let db = database(stack, &format!("sandgnat_{slots}"), "template0", &[]).await?;
    execute(&db, format!("{SCHEMA} {} ANALYZE", leases(slots, "guest_type", "'windows'"))).await?;
    Ok(Worker { db, vmids: 1..=slots, guest_type: "windows", window_seconds: 1800 })
}

/// Makes a database with one pool, 90% full, and its queue.
/// The ineligible stages have the higher priority, so they are the ones that could be in the way.
async fn fill(stack: &Stack, slots: i32, eligible: i32, ineligible: i32) -> Result<PgPool> {
    named_fill(stack, &format!("sandpool_{slots}_{eligible}"), slots, eligible, ineligible).await
}

async fn named_fill(stack: &Stack, name: &str, slots: i32, eligible: i32, ineligible: i32) -> Result<PgPool> {
    // The connection is the leader's, so that its writes pass through the fence as the controller's do.
    let settings = [("sandpool.epoch", "1"), ("jit", "off")];
    let db = database(stack, name, "sandpool", &settings).await?;
    let leases = leases(slots, "pool_uid", "(SELECT uid FROM sandpool.pools)");
    let fill = format!(
        "UPDATE sandpool.installation SET epoch = 1;
         INSERT INTO sandpool.pools (uid, name, guest_type, vmid_min, vmid_max, stale_seconds, namespaces, paused, deleting, revision, recipe)
         VALUES (gen_random_uuid(), 'bench', 'windows', 1, {slots}, 1800, '{{default}}', false, false, '1', '{{}}');
         {leases}
         WITH analysis AS (INSERT INTO analysis_jobs (id, sample_hash_sha256, status)
                           SELECT gen_random_uuid(), '', 'queued' FROM generate_series(1, {eligible} + {ineligible}) RETURNING id)
         INSERT INTO sandpool.stages (job_uid, position, namespace, job, name, pool, analysis_id, attempt, fingerprint, priority,
             created_at, arrival, needs_agent, tries_left, deferral)
         SELECT id, 0, CASE WHEN held THEN 'other' ELSE 'default' END, id, 'run', 'bench', id, 1, '', held::integer, now(), n, false, 3,
             CASE WHEN held THEN 'NamespaceNotAllowed' END
         FROM (SELECT id, row_number() OVER () AS n FROM analysis) numbered, LATERAL (SELECT n <= {ineligible} AS held) eligibility;
         ANALYZE; CHECKPOINT"
    );
    execute(&db, fill).await?;
    Ok(db)
}

/// Times one grant, then frees its slot and sends its stage to the back of the queue.
async fn grant(db: &PgPool) -> Result<f64> {
    let mut connection = db.acquire().await?;
    let look_and_grant = async {
        let queues: Value = sqlx::query_scalar("SELECT sandpool.queues(16)").fetch_one(&mut *connection).await?;
        let (queue, source) = (&queues["pools"][0], json!({"node": "pve1", "template": 9000, "memory": 1}));
        let clone = json!({"token": uuid::Uuid::new_v4(), "source": source, "vlan": queue["free_vlans"][0]});
        let front = queue["tenants"]["next"][0].get("front").unwrap_or(&queue["front"]);
        let decision = json!({"pool": queue["pool"]["uid"], "revision": "1", "stage": front[0]["id"], "clone": clone});
        sqlx::query_scalar::<_, Value>("SELECT sandpool.carry_out($1)").bind(decision).fetch_one(&mut *connection).await
    };
    let (millis, granted) = timed(look_and_grant).await;
    let undo = "
        WITH stage AS (UPDATE sandpool.stages SET state = 'waiting', lease_id = NULL, vmid = NULL, created_at = now()
                       WHERE id = (SELECT stage_id FROM vm_pool_leases WHERE vmid = $1)),
            vlan AS (DELETE FROM sandpool.vlan_members WHERE vmid = $1)
        UPDATE vm_pool_leases SET status = 'released', end_reason = 'Requeued', vm_state = 'absent', vm_token = NULL WHERE vmid = $1";
    let undone = sqlx::query(undo).bind(granted?["slot"]["vmid"].as_i64()).execute(&mut *connection).await?;
    ensure!(undone.rows_affected() == 1, "no slot was granted");
    Ok(millis)
}
