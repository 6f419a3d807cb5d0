//! The history of leases: reading it, and pruning it once it is old.

use super::pools::Pool;
use super::{DEADLINE, Database, Leader, Reader, Result, fetch, within};
use crate::api::containment::Console;
use crate::api::detonation::Observation;
use crate::api::files::{File, MissingFile};
use crate::api::pool::TemplateBuild;
use crate::model::identity::storable;
use crate::model::run::Erased;
use crate::model::text::loose_pattern;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_scalar};
use uuid::Uuid;

/// A lease, ended or live.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub vmid: i32,
    pub node: Option<String>,
    pub pool: Option<String>,
    pub guest_type: String,
    pub template_vmid: Option<i32>,
    pub namespace: Option<String>,
    pub job: Option<String>,
    /// Tells the job from others of its name, and finds its run.
    pub job_uid: Option<Uuid>,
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
    /// The time at which the lease's stage ended, if the VM was held after that.
    pub held_at: Option<Timestamp>,
    pub consoles: Option<Vec<Console>>,
    pub template: Option<TemplateBuild>,
    pub observed: Option<Vec<Observation>>,
    pub files: Option<Vec<File>>,
    pub missing_files: Option<Vec<MissingFile>>,
    pub erased: Option<Erased>,
    /// The last 20 calls that users made in the VM, or the last 10,000 if one analysis was asked for.
    pub calls: Option<Vec<CallRecord>>,
}

#[derive(Serialize, Deserialize)]
pub struct CallRecord {
    pub user: String,
    pub time: Timestamp,
    pub action: String,
}

/// What one lease asked of its pool. Times are in seconds.
#[derive(Deserialize, Clone, Default)]
pub struct LeaseUse {
    pub arrival: f64,
    /// How long the lease occupied its slot.
    pub length: f64,
    pub priority: i32,
    pub namespace: String,
    /// How long the lease's VM took to make.
    pub making: Option<f64>,
    /// How long the stage waited for a slot.
    pub wait: f64,
}

/// A search of history. A record must match every field that is set.
#[derive(Serialize, Deserialize, Default)]
#[serde(default)]
pub struct Filter {
    pub vmid: Option<i32>,
    pub pool: Option<String>,
    pub namespace: Option<String>,
    pub analysis: Option<Uuid>,
    /// A sample's name, or the start of its SHA-256.
    pub sample: Option<String>,
    /// Any part of a sample's or a job's name, in any case, or the start of its SHA-256. No index serves this.
    pub search: Option<String>,
    /// Matches if the lease or its VM lasted until this time or later.
    pub since: Option<Timestamp>,
    /// Matches if the lease had begun by this time.
    pub until: Option<Timestamp>,
    /// Whether only leases that have not ended match.
    pub live: bool,
}

/// The end of a page of history: the grant time and the vmid of its last lease.
pub type Cursor = (Timestamp, i32);

impl Reader {
    /// Returns the latest `limit` matches before the cursor, latest first.
    pub async fn history(&self, filter: &Filter, before: Option<Cursor>, limit: i64) -> Result<Vec<Record>> {
        let time = |time: Option<Timestamp>, default: &str| time.map_or(default.into(), |time| time.to_string());
        let Filter { vmid, pool, namespace, analysis, sample, search, since, until, live } = filter;
        let [pool, sample, search] = [pool, sample, search].map(|text| text.as_deref().map(storable));
        // The latest leases, those of one sample and the live ones are each narrowed down by themselves, so that each can use its
        // index. OFFSET keeps the search for a sample from walking back through all of history.
        macro_rules! with_condition { ($ended:literal, $latest_matches:literal) => { query_scalar! {"
            SELECT json_build_object('vmid', vmid, 'node', node, 'pool', pool, 'guestType', guest_type, 'templateVmid', template_vmid,
                'jobUid', coalesce(its.job_uid, (SELECT job_uid FROM sandpool.runs r WHERE (r.analysis_id, r.job) = (leases.analysis_id, leases.job)
                                                 AND r.queued_at <= granted_at ORDER BY r.queued_at DESC LIMIT 1)),
                'namespace', namespace, 'job', job, 'stage', stage, 'analysisId', analysis_id, 'sampleSha256', sample_sha256,
                'sampleName', sample_name, 'reason', reason, 'message', message, 'queuedAt', queued_at, 'grantedAt', granted_at,
                'handedOverAt', handed_over_at, 'endedAt', ended_at, 'destroyedAt', destroyed_at, 'consoles', sandpool.consoles_of(lease_id),
                'heldAt', held_at, 'template', template, 'observed', observed, 'files', sandpool.stored_outputs(stage_id),
                'missingFiles', sandpool.missing_outputs(stage_id),
                'erased', (SELECT json_build_object('user', requested_by, 'time', requested_at)
                           FROM sandpool.runs r JOIN sandpool.erasures e ON e.id = erasure_id WHERE r.job_uid = its.job_uid),
                'calls', (SELECT json_agg(json_build_object('user', made_by, 'time', made_at, 'action', action) ORDER BY made_at) FROM (
                          SELECT * FROM sandpool.calls WHERE lease_id = leases.lease_id
                          ORDER BY made_at DESC LIMIT CASE WHEN $4 IS NULL THEN 20 ELSE 10000 END) latest))
            FROM ((SELECT * FROM (SELECT " + $ended + " WHERE NOT $11 AND $5::text IS NULL) ended" + $latest_matches + ")
            UNION ALL (SELECT * FROM (SELECT " + $ended + " WHERE NOT $11 AND $5 IS NOT NULL
                AND ((left(sample_name, 200) = left($5, 200) AND sample_name IS NOT NULL) OR (sample_sha256 IS NOT NULL
                     AND lower(sample_sha256) COLLATE \"C\" >= lower($5) AND lower(sample_sha256) COLLATE \"C\" < lower($5) || 'g'))
                OFFSET 0) of_sample" + $latest_matches + ")
            UNION ALL (SELECT * FROM (
                SELECT l.lease_id, l.vmid, nullif(l.node, '') AS node, p.name AS pool, l.guest_type, vm_template, namespace, job, s.name,
                    coalesce(s.analysis_id, l.analysis_id) AS analysis_id,
                    coalesce(s.sample_sha256, nullif(a.sample_hash_sha256, '')) AS sample_sha256, coalesce(s.sample_name, a.sample_name) AS sample_name,
                    NULL::text AS reason, NULL::text AS message, queued_at, acquired_at AS granted_at,
                    CASE WHEN s.id IS NULL THEN acquired_at ELSE handed_over_at END, NULL::timestamptz AS ended_at, NULL::timestamptz AS destroyed_at
                FROM public.vm_pool_leases l JOIN sandpool.pools p ON p.uid = pool_uid LEFT JOIN sandpool.stages s ON s.id = stage_id
                LEFT JOIN public.analysis_jobs a ON a.id = l.analysis_id WHERE l.status = 'leased'
            ) live" + $latest_matches + ") ORDER BY granted_at DESC, vmid DESC LIMIT $10) leases
            LEFT JOIN LATERAL (
                SELECT id AS stage_id, job_uid, CASE WHEN held_until IS NOT NULL THEN s.ended_at END AS held_at, template, watch -> 'observed' AS observed
                FROM sandpool.stages s WHERE s.analysis_id = leases.analysis_id AND s.lease_id = leases.lease_id LIMIT 1) its ON true
            ORDER BY granted_at DESC, vmid DESC",
            *vmid, pool, namespace.as_deref(), *analysis, sample, time(*since, "-infinity"), time(*until, "infinity"),
            time(before.map(|cursor| cursor.0), "infinity"), before.map_or(0, |cursor| cursor.1), limit, *live,
            search.as_deref().map(loose_pattern), search}}}
        let history = with_condition! {"
            lease_id, vmid, node, pool, guest_type, template_vmid, namespace, job, stage, analysis_id, sample_sha256, sample_name,
            reason, message, queued_at, granted_at, handed_over_at, ended_at, destroyed_at FROM sandpool.lease_history", "
            WHERE ($1::integer IS NULL OR vmid = $1) AND ($2::text IS NULL OR pool = $2)
                AND ($3::text IS NULL OR (namespace = $3 AND coalesce(queued_at, granted_at) >= (SELECT sandpool.namespace_since($3))))
                AND ($4::uuid IS NULL OR analysis_id = $4)
                AND ($5::text IS NULL OR sample_name = $5 OR starts_with(lower(sample_sha256), lower($5)))
                AND ($12::text IS NULL OR sample_name ~ $12 OR job ~ $12 OR starts_with(lower(sample_sha256), lower($13)))
                AND coalesce(destroyed_at, ended_at, 'infinity') >= $6::text::timestamptz AND granted_at <= $7::text::timestamptz
                AND (granted_at, vmid) < ($8::text::timestamptz, $9)
            ORDER BY granted_at DESC, vmid DESC LIMIT $10"};
        self.all(history).await
    }

    /// Returns a pool's ended leases, in the order in which they were asked for.
    pub async fn demand(&self, pool: &str, since: Timestamp) -> Result<Vec<LeaseUse>> {
        // PostgreSQL underrates the work of making each row, and would leave a long history to one process.
        let mut borrowed = self.0.borrow().await?;
        let begin = sqlx::Connection::begin_with(&mut *borrowed.connection, "BEGIN; SET LOCAL parallel_tuple_cost = 0");
        let mut reading = within(DEADLINE, begin).await?;
        let demand = query_scalar! {"
            SELECT json_build_array(date_part('epoch', coalesce(h.queued_at, granted_at)),
                date_part('epoch', coalesce(destroyed_at, h.ended_at) - granted_at), coalesce(priority, 0), coalesce(h.namespace, ''),
                date_part('epoch', (provisioning ->> 3)::timestamptz - (provisioning ->> 0)::timestamptz),
                date_part('epoch', granted_at - coalesce(h.queued_at, granted_at)))
            FROM sandpool.lease_history h LEFT JOIN sandpool.stages USING (lease_id)
            WHERE h.pool = $1 AND h.ended_at >= $2::text::timestamptz AND h.reason <> 'Abandoned'", pool, since.to_string()};
        let mut demand: Vec<LeaseUse> = fetch(&mut *reading, demand).await?;
        within(DEADLINE, reading.commit()).await?;
        // The rows are sorted here, because PostgreSQL would sort a long history on disk.
        demand.sort_unstable_by(|a, b| a.arrival.total_cmp(&b.arrival));
        Ok(demand)
    }

    pub async fn pools_in_service(&self) -> Result<Vec<Pool>> {
        self.all(query_scalar!("SELECT to_json(p) FROM sandpool.pools p WHERE NOT deleting ORDER BY name")).await
    }
}

impl Leader {
    /// Forgets a batch of what ended more than `days` ago, and says whether there may be more.
    /// An analysis is forgotten whole, so that a replay is never partial, and not while one of its `jobs` exists,
    /// since its rows protect that job's files from the garbage collector.
    pub async fn prune(&self, days: i32, jobs: &[Uuid]) -> Result<bool> {
        let prune = query_scalar! {"
            WITH horizon AS (SELECT now() - $1::integer * interval '1 day' AS at),
            history AS (
                DELETE FROM sandpool.lease_history WHERE lease_id IN (
                    SELECT lease_id FROM sandpool.lease_history WHERE ended_at < (SELECT at FROM horizon) LIMIT 2000) RETURNING lease_id),
            console AS (DELETE FROM sandpool.consoles WHERE lease_id IN (SELECT lease_id FROM history)),
            call AS (DELETE FROM sandpool.calls WHERE lease_id IN (SELECT lease_id FROM history)),
            erasure AS (
                DELETE FROM sandpool.erasures e WHERE done_at < (SELECT at FROM horizon)
                AND NOT EXISTS (SELECT FROM sandpool.runs WHERE erasure_id = e.id)),
            analysis AS (
                DELETE FROM sandpool.analyses WHERE id IN (
                    SELECT id FROM sandpool.analyses a, horizon WHERE created_at < at AND NOT EXISTS (
                        SELECT FROM sandpool.stages WHERE analysis_id = a.id
                        AND (closed_at IS NULL OR greatest(closed_at, held_until) >= at OR job_uid IN (SELECT unnest($2::uuid[]))))
                    LIMIT 2000 FOR UPDATE OF a SKIP LOCKED) RETURNING id, own_row),
            name AS (UPDATE public.analysis_jobs SET sample_name = NULL WHERE id IN (SELECT id FROM analysis WHERE own_row)),
            stage AS (DELETE FROM sandpool.stages WHERE analysis_id IN (SELECT id FROM analysis)),
            last_grant AS (DELETE FROM sandpool.last_grants WHERE to_timestamp(micros / 1e6) < now() - interval '1 day'),
            outage AS (
                DELETE FROM sandpool.outages WHERE ended_at < now() - interval '1 day' AND NOT EXISTS (
                    SELECT FROM public.vm_pool_leases WHERE status = 'leased' AND pool_uid IS NOT NULL AND heartbeat_at < ended_at))
            SELECT to_json(EXISTS (SELECT FROM history) OR EXISTS (SELECT FROM analysis))", days, jobs};
        self.one(prune).await
    }
}

/// A writer that is not the leader. It writes as SandGNAT's own workers may, bound by the same triggers.
#[derive(Clone)]
pub struct ExternalWriter(pub(super) Reader);

impl Database {
    pub fn external_writer(&self) -> ExternalWriter {
        ExternalWriter(self.lazy_reader())
    }
}

impl ExternalWriter {
    /// Ends a lease that was taken through SQL, if it is still the one that was granted at `granted_at`.
    pub async fn release(&self, pool: &str, (granted_at, vmid): Cursor) -> Result<bool> {
        let release = query! {"
            UPDATE public.vm_pool_leases SET status = 'released' FROM sandpool.pools p WHERE p.uid = pool_uid AND p.name = $1
            AND vmid = $2 AND acquired_at = $3::text::timestamptz AND status = 'leased' AND stage_id IS NULL",
        pool, vmid, granted_at.to_string()};
        self.0.change(release).await
    }
}
