//! `sandpool history` and `sandpool size`, through the access API, over a long history.

use anyhow::Result;
use sqlx::AssertSqlSafe;
use stack::manifests::pool;

use crate::Args;
use crate::report::{Report, Target, percentile};
use crate::rig::Rig;

pub async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let rig = Rig::start(args).await;
    rig.add_pool(pool("bench", 1000, 1063)).await;
    let (few, many) = args.size((100_000, 1_000_000), (30, 300));
    let sample = stack::sha256("job-7");
    let mut medians = Vec::new();
    for leases in [0..few, few..many] {
        fill(&rig, leases).await?;
        for (command, rounds) in [
            (&["history"][..], 21),
            (&["size", "bench"], 3),
            (&["history", "--sample", &sample], 21),
            (&["get", &sample], 21),
        ] {
            let mut times = Vec::new();
            for _ in 0..args.size(rounds, 1) {
                times.push(rig.time_program(command).await?);
            }
            medians.push(percentile(&times, 50));
        }
    }
    let over = format!("{many} leases against {few}");
    report.add(&format!("`history`, first page, {over}"), "ms", medians[4], medians[0], Target::AtMostTimes(1.5));
    report.add(&format!("`size`, {over}"), "ms", medians[5], medians[1], Target::AtMostTimes(12.0));
    report.add(&format!("`history` of one sample, {over}"), "ms", medians[6], medians[2], Target::AtMostTimes(1.5));
    report.add(&format!("`get` of one sample's run, {over}"), "ms", medians[7], medians[3], Target::AtMostTimes(1.5));
    report.add("The controller's peak memory for that", "MiB", rig.peak_memory_mib()?, None, Target::None);
    Ok(())
}

/// Inserts past leases of up to three minutes, each with its stage. They come in bursts, and a million reach back 29 days.
async fn fill(rig: &Rig, numbers: std::ops::Range<u32>) -> Result<()> {
    let (first, last) = (numbers.start, numbers.end - 1);
    let insert = format!(
        "WITH lease AS (
            SELECT gen_random_uuid() AS id, 1000 + n % 64 AS vmid, 'job-' || n AS job, now() - (n / 20 + 4) * interval '50 s' AS at,
                (10 + n::bigint * 7919 % 170) * interval '1 s' AS length, encode(sha256(('job-' || n)::bytea), 'hex') AS sample
            FROM generate_series({last}, {first}, -1) n),
        analysis AS (INSERT INTO sandpool.analyses SELECT id, 'default', false, at FROM lease),
        run AS (INSERT INTO sandpool.runs (job_uid, namespace, job, analysis_id, attempt, sample_sha256, queued_at)
            SELECT id, 'default', job, id, 1, sample, at FROM lease),
        stage AS (
            INSERT INTO sandpool.stages (job_uid, position, namespace, job, name, pool, analysis_id, attempt, fingerprint, priority,
                created_at, arrival, needs_agent, tries_left, state, outcome, lease_id, vmid, handed_over_at, closed_at, provisioning)
            SELECT id, 0, 'default', job, 'run', 'bench', id, 1, '', 0, at, 0, false, 3, 'ended', 'succeeded', id, vmid, at, at + length,
                jsonb_build_array(at, at, at, at + interval '5 s') FROM lease)
        INSERT INTO sandpool.lease_history (lease_id, vmid, node, pool, guest_type, namespace, job, stage, analysis_id, reason,
            queued_at, granted_at, handed_over_at, ended_at, destroyed_at, sample_sha256, sample_name)
        SELECT id, vmid, 'pve1', 'bench', 'bench', 'default', job, 'run', id, 'Succeeded', at, at, at, at + length, at + length,
            sample, job FROM lease"
    );
    for statement in [format!("SET statement_timeout = 0; {insert}"), "VACUUM ANALYZE".into(), "CHECKPOINT".into()] {
        sqlx::raw_sql(AssertSqlSafe(statement)).execute(&rig.stack.db).await?;
    }
    Ok(())
}
