//! What happened: reading it, and forgetting it in time.

use super::pools::Pool;
use super::{Leader, Reader, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use uuid::Uuid;

/// A lease, ended or live.
#[derive(Serialize, Deserialize)]
#[serde(rename_all(serialize = "camelCase"))]
pub struct Record {
    pub vmid: i32,
    pub node: Option<String>,
    pub pool: Option<String>,
    pub guest_type: String,
    pub template_vmid: Option<i32>,
    pub namespace: Option<String>,
    pub job: Option<String>,
    pub stage: Option<String>,
    pub analysis_id: Option<Uuid>,
    pub sample_sha256: Option<String>,
    pub sample_name: Option<String>,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub queued_at: Option<Timestamp>,
    pub granted_at: Timestamp,
    pub handed_over_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub destroyed_at: Option<Timestamp>,
}

/// A record must match every field that is set.
#[derive(Serialize)]
pub struct Filter {
    pub vmid: Option<i32>,
    pub pool: Option<String>,
    pub namespace: Option<String>,
    pub analysis: Option<Uuid>,
    /// A name, or the start of a SHA-256.
    pub sample: Option<String>,
    /// The lease or its VM lasted until then or later.
    pub since: Option<Timestamp>,
    /// The lease had begun by then.
    pub until: Option<Timestamp>,
}

impl Reader {
    /// The latest `limit` matches, latest first.
    pub async fn history(&self, filter: &Filter, limit: i64) -> Result<Vec<Record>> {
        let history = "
            SELECT to_json(h) FROM (
                SELECT vmid, node, pool, guest_type, template_vmid, namespace, job, stage, analysis_id, sample_sha256, sample_name,
                    reason, message, queued_at, granted_at, handed_over_at, ended_at, destroyed_at FROM sandpool.lease_history
                UNION ALL
                SELECT l.vmid, nullif(l.node, ''), p.name, l.guest_type, vm_template, namespace, job, s.name, l.analysis_id,
                    coalesce(s.sample_sha256, nullif(a.sample_hash_sha256, '')), coalesce(s.sample_name, a.sample_name),
                    NULL, NULL, queued_at, acquired_at, CASE WHEN s.id IS NULL THEN acquired_at ELSE handed_over_at END, NULL, NULL
                FROM public.vm_pool_leases l JOIN sandpool.pools p ON p.uid = pool_uid LEFT JOIN sandpool.stages s ON s.id = stage_id
                LEFT JOIN public.analysis_jobs a ON a.id = l.analysis_id WHERE l.status = 'leased') h,
                jsonb_to_record($1) f (vmid integer, pool text, namespace text, analysis uuid, sample text, since timestamptz, until timestamptz)
            WHERE (f.vmid IS NULL OR h.vmid = f.vmid) AND (f.pool IS NULL OR h.pool = f.pool)
                AND (f.namespace IS NULL OR h.namespace = f.namespace) AND (analysis IS NULL OR analysis_id = analysis)
                AND (sample IS NULL OR sample_name = sample OR starts_with(lower(sample_sha256), lower(sample)))
                AND (since IS NULL OR coalesce(destroyed_at, ended_at, 'infinity') >= since) AND (until IS NULL OR granted_at <= until)
            ORDER BY granted_at DESC LIMIT $2";
        self.all(sql!(history, Json(filter), limit)).await
    }

    /// When each of a pool's ended leases was asked for, and how long it kept its slot: both in seconds, earliest first.
    pub async fn demand(&self, pool: &str, since: Timestamp) -> Result<Vec<(f64, f64)>> {
        let demand = "
            SELECT json_build_array(extract(epoch FROM coalesce(queued_at, granted_at)),
                                    extract(epoch FROM coalesce(destroyed_at, ended_at) - granted_at))
            FROM sandpool.lease_history WHERE pool = $1 AND ended_at >= $2::timestamptz AND reason <> 'Abandoned'
            ORDER BY coalesce(queued_at, granted_at)";
        self.all(sql!(demand, pool, since.to_string())).await
    }

    pub async fn pools_in_service(&self) -> Result<Vec<Pool>> {
        self.all(sql!("SELECT to_json(p) FROM sandpool.pools p WHERE NOT deleting ORDER BY name")).await
    }
}

impl Leader {
    /// Forgets a batch of what ended more than `days` ago, and says whether there may be more.
    /// An analysis is forgotten whole, so that a replay is never partial.
    pub async fn prune(&self, days: i32) -> Result<bool> {
        let prune = "
            WITH horizon AS (SELECT now() - $1 * interval '1 day' AS at),
            history AS (
                DELETE FROM sandpool.lease_history WHERE lease_id IN (
                    SELECT lease_id FROM sandpool.lease_history WHERE ended_at < (SELECT at FROM horizon) LIMIT 2000) RETURNING 1),
            analysis AS (
                DELETE FROM sandpool.analyses WHERE id IN (
                    SELECT id FROM sandpool.analyses a, horizon WHERE created_at < at AND NOT EXISTS (
                        SELECT FROM sandpool.stages WHERE analysis_id = a.id AND (closed_at IS NULL OR closed_at >= at))
                    LIMIT 2000 FOR UPDATE OF a SKIP LOCKED) RETURNING id),
            stage AS (DELETE FROM sandpool.stages WHERE analysis_id IN (SELECT id FROM analysis)),
            outage AS (
                DELETE FROM sandpool.outages WHERE ended_at < now() - interval '1 day' AND NOT EXISTS (
                    SELECT FROM public.vm_pool_leases WHERE status = 'leased' AND pool_uid IS NOT NULL AND heartbeat_at < ended_at))
            SELECT to_json(EXISTS (SELECT FROM history) OR EXISTS (SELECT FROM analysis))";
        self.one(sql!(prune, days)).await
    }
}
