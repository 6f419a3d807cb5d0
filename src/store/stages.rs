//! The job reconciler's transitions: queue, grant, hand-over, heartbeat, commands, and the end of stages and jobs.

use super::pools::Pool;
use super::slots::{Ready, VmState};
use super::{Ended, Result, Store, storable};
use crate::model::needs::Need;
use crate::model::workplace::Ticket;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use uuid::Uuid;

#[derive(Deserialize, Clone, Copy, Debug, Default, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Waiting,
    Granted,
    Running,
    Ended,
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Succeeded,
    SkipRest,
    Failed,
}

/// A stage's row and all that bears on it, read in one statement.
#[derive(Deserialize, Clone, Debug, Default)]
pub struct StageRow {
    pub id: i64,
    pub namespace: String,
    pub job: String,
    pub name: String,
    pub pool: String,
    pub analysis_id: Uuid,
    pub priority: i32,
    pub state: State,
    pub hold: Option<String>,
    pub lease_id: Option<Uuid>,
    pub vmid: Option<i32>,
    pub node: Option<String>,
    pub addresses: Option<Vec<(String, String)>>,
    pub stale_seconds: Option<i32>,
    pub heartbeat: Option<String>,
    pub command_tries: i32,
    pub command_sent: bool,
    pub command_pid: Option<i64>,
    pub command_ticket: Option<Ticket>,
    /// When its VM began to be cloned, started and booted, and was ready.
    pub provisioning: Option<[Timestamp; 4]>,
    pub outcome: Option<Outcome>,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub result: Option<String>,
    pub kept: bool,
    pub replayed: bool,
    pub queued_at: Timestamp,
    pub waiting_since: Option<Timestamp>,
    pub handed_over_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub closed_at: Option<Timestamp>,
    /// The database's clock.
    pub now: Timestamp,
    /// What `hold` should be now.
    pub due_hold: Option<String>,
    /// Why a pool cannot serve this stage or a later one.
    pub refusal: Option<String>,
    /// The pool of the lease, or else the one that the stage names.
    pub target: Option<Pool>,
    /// The stage's lease, while it is live.
    pub lease: Option<Lease>,
    /// Why the lease has ended, as a reason and a message.
    pub lease_end: Option<(String, Option<String>)>,
    /// Another job's hand-over under the same key.
    pub twin: Option<Twin>,
}

impl StageRow {
    /// Its pool can finish no VM.
    pub fn is_held_up(&self) -> bool {
        self.target.as_ref().is_some_and(|pool| !pool.deleting && (pool.trouble.is_some() || pool.not_ready.is_some()))
    }
}

#[derive(Deserialize, Clone, Debug, Default)]
pub struct Lease {
    pub vmid: i32,
    pub node: String,
    pub guest_type: String,
    pub acquired_at: Timestamp,
    pub stale_seconds: Option<i32>,
    pub vm_state: VmState,
    pub vm_token: Option<Uuid>,
    pub vm_revision: Option<String>,
    pub vm_ready: Option<Ready>,
    pub problem: Option<String>,
    pub problem_message: Option<String>,
}

#[derive(Deserialize, Clone, Debug)]
pub struct Twin {
    pub id: i64,
    pub job: String,
    pub alike: bool,
    pub ended: bool,
}

#[derive(Serialize)]
pub struct NewStage<'a> {
    pub job_uid: Uuid,
    pub position: usize,
    pub namespace: &'a str,
    pub job: &'a str,
    pub name: &'a str,
    pub pool: &'a str,
    pub analysis_id: Uuid,
    pub attempt: i32,
    pub sample_sha256: Option<String>,
    pub sample_name: Option<String>,
    pub priority: i32,
    pub created_at: Timestamp,
    pub arrival: i64,
    pub needs_agent: bool,
    pub tries_left: i32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub needs: Vec<Need>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub message: Option<String>,
    /// A command's result, as JSON.
    pub result: Option<String>,
    /// The lease goes on until the job closes.
    pub keep: bool,
    /// Record a hand-over that the database had forgotten, so that the stage is not run again.
    pub forgotten_hand_over: Option<HandOver>,
}

/// A hand-over as a job's status shows it.
#[derive(Serialize, Clone, Debug, PartialEq)]
pub struct HandOver {
    pub at: Timestamp,
    pub vmid: Option<i32>,
    pub node: Option<String>,
    pub addresses: Vec<(String, String)>,
}

/// The head of a queue has been dealt with: given `vmid`, or else put on hold.
#[derive(Deserialize)]
pub struct Grant {
    pub job_uid: Uuid,
    pub vmid: Option<i32>,
    #[serde(default)]
    pub warm: bool,
}

impl Store {
    pub async fn stages(&self, job_uid: Uuid) -> Result<Vec<StageRow>> {
        let observe = "
            SELECT to_json(r) FROM (
                SELECT s.*, now(), to_json(p) AS target,
                    CASE WHEN s.state = 'waiting' THEN sandpool.hold(s, p) END AS due_hold,
                    CASE WHEN s.state IN ('waiting', 'granted') THEN sandpool.refusal(s) END AS refusal,
                    CASE WHEN l.vmid IS NOT NULL THEN to_json(l) END AS lease,
                    CASE WHEN l.vmid IS NULL THEN
                        (SELECT json_build_array(reason, message) FROM sandpool.lease_history WHERE lease_id = s.lease_id) END AS lease_end,
                    CASE WHEN s.state = 'waiting' THEN
                        (SELECT json_build_object('id', id, 'job', job, 'alike', fingerprint = s.fingerprint, 'ended', state = 'ended')
                         FROM sandpool.stages WHERE (analysis_id, attempt, name) = (s.analysis_id, s.attempt, s.name)
                         AND handed_over_at IS NOT NULL AND NOT replayed) END AS twin
                FROM sandpool.stages s
                LEFT JOIN public.vm_pool_leases l ON l.vmid = s.vmid AND l.lease_id = s.lease_id AND l.status = 'leased'
                LEFT JOIN LATERAL (SELECT * FROM sandpool.pools WHERE s.state <> 'ended'
                    AND coalesce(uid = l.pool_uid, name = s.pool) ORDER BY deleting LIMIT 1) p ON true
                WHERE job_uid = $1 ORDER BY position) r";
        self.all(sql!(observe, job_uid)).await
    }

    /// Queues a stage, once. `identity` is what a later job must repeat to replay it.
    pub async fn enqueue(&self, stage: &NewStage<'_>, identity: &str) -> Result<()> {
        let enqueue = "
            WITH new AS (SELECT * FROM jsonb_populate_record(NULL::sandpool.stages, $1)),
            inserted AS (
                INSERT INTO public.analysis_jobs (id, sample_hash_sha256, sample_name, status)
                SELECT analysis_id, coalesce(sample_sha256, ''), sample_name, 'queued' FROM new ON CONFLICT DO NOTHING RETURNING id),
            analysis AS (
                INSERT INTO sandpool.analyses AS a (id, namespace, own_row)
                SELECT analysis_id, namespace, EXISTS (SELECT FROM inserted) FROM new
                ON CONFLICT (id) DO UPDATE SET own_row = a.own_row OR excluded.own_row RETURNING namespace, own_row),
            again AS (
                UPDATE public.analysis_jobs SET status = 'queued', completed_at = NULL FROM new, analysis
                WHERE analysis_jobs.id = $3 AND status IN ('completed', 'failed') AND own_row AND analysis.namespace = new.namespace
                AND NOT EXISTS (SELECT FROM sandpool.stages WHERE analysis_id = $3 AND attempt = new.attempt AND handed_over_at IS NOT NULL))
            INSERT INTO sandpool.stages (job_uid, position, namespace, job, name, pool, analysis_id, attempt, sample_sha256,
                sample_name, fingerprint, priority, created_at, arrival, needs_agent, needs, tries_left, state, outcome, reason, message, ended_at)
            SELECT job_uid, position, new.namespace, job, name, pool, analysis_id, attempt, sample_sha256, sample_name,
                sha256(convert_to($2, 'UTF8')), priority, created_at,
                coalesce((SELECT arrival FROM sandpool.stages WHERE job_uid = new.job_uid AND position = 0), arrival),
                needs_agent, needs, tries_left, coalesce(refusal.state, 'waiting'), refusal.outcome, refusal.reason, refusal.message, refusal.at
            FROM new CROSS JOIN analysis LEFT JOIN (VALUES
                ('ended', 'failed', 'InvalidSpec', 'this analysisId belongs to another namespace; choose a new one', now())
            ) refusal (state, outcome, reason, message, at) ON analysis.namespace <> new.namespace
            ON CONFLICT (job_uid, position) DO NOTHING";
        self.change(sql!(enqueue, Json(stage), identity, stage.analysis_id)).await.map(drop)
    }

    /// Brings a stage's place in the queue up to date.
    pub async fn requeue(&self, row: &StageRow, priority: i32) -> Result<()> {
        let requeue =
            "UPDATE sandpool.stages SET priority = $2, hold = CASE state WHEN 'waiting' THEN $3 END WHERE id = $1";
        self.change(sql!(requeue, row.id, priority, &row.due_hold)).await.map(drop)
    }

    pub async fn grant(&self, pool: &str) -> Result<Option<Grant>> {
        self.first(sql!("SELECT sandpool.grant_next($1)", pool)).await
    }

    /// From here on the stage never runs again. `window` is set if a worker is to heartbeat.
    pub async fn hand_over(
        &self,
        row: &StageRow,
        node: &str,
        window: Option<i32>,
        heartbeat: Option<&str>,
    ) -> Result<bool> {
        let hand_over = "
            WITH stage AS (SELECT id FROM sandpool.stages WHERE id = $1 AND lease_id = $2 AND state = 'granted' FOR UPDATE),
            lease AS (
                UPDATE public.vm_pool_leases SET heartbeat_at = now(), node = $4
                WHERE vmid = $3 AND stage_id = (SELECT id FROM stage) AND vm_state = 'ready'
                AND vm_revision = (SELECT revision FROM sandpool.pools WHERE uid = pool_uid) RETURNING vm_ready),
            analysis AS (
                UPDATE public.analysis_jobs SET status = 'running', started_at = coalesce(started_at, now()), completed_at = NULL
                WHERE id = $7 AND status <> 'running' AND EXISTS (SELECT FROM lease)
                AND (SELECT own_row FROM sandpool.analyses WHERE id = $7))
            UPDATE sandpool.stages SET state = 'running', handed_over_at = now(), node = $4, stale_seconds = $5, heartbeat = $6,
                addresses = vm_ready -> 'addresses', provisioning = vm_ready -> 'provisioning', message = NULL
            FROM lease WHERE id = $1";
        let heartbeat = heartbeat.map(storable);
        self.change(sql!(hand_over, row.id, row.lease_id, row.vmid, node, window, heartbeat, row.analysis_id)).await
    }

    /// Until this, the controller heartbeats the lease and nobody reaps it.
    pub async fn start_window(&self, row: &StageRow) -> Result<()> {
        let start = "UPDATE public.vm_pool_leases SET heartbeat_at = now(), stale_seconds = $3 WHERE vmid = $1 AND stage_id = $2";
        self.change(sql!(start, row.vmid, row.id, row.stale_seconds)).await.map(drop)
    }

    pub async fn heartbeat(&self, stage_id: i64, value: &str) -> Result<()> {
        let heartbeat = "
            WITH stage AS (UPDATE sandpool.stages SET heartbeat = $2 WHERE id = $1 RETURNING id, vmid)
            UPDATE public.vm_pool_leases l SET heartbeat_at = now() FROM stage WHERE l.vmid = stage.vmid AND stage_id = stage.id";
        self.change(sql!(heartbeat, stage_id, storable(value))).await.map(drop)
    }

    /// Records that the command is about to be sent. False if that was recorded before, or the lease has ended.
    pub async fn intend_command(&self, row: &StageRow, ticket: Option<&Ticket>) -> Result<bool> {
        let intend = "
            UPDATE sandpool.stages s SET command_sent = true, command_tries = command_tries + 1, command_ticket = $3
            WHERE id = $1 AND state = 'running' AND NOT command_sent AND command_tries = $2
            AND EXISTS (SELECT FROM public.vm_pool_leases WHERE vmid = s.vmid AND stage_id = s.id)";
        self.change(sql!(intend, row.id, row.command_tries, ticket.map(Json))).await
    }

    /// The command, or the script that runs it, got this pid. With `None`, it is to be sent again.
    pub async fn settle_command(&self, row: &StageRow, pid: Option<i64>) -> Result<()> {
        let settle =
            "UPDATE sandpool.stages SET command_pid = $2, command_sent = $2 IS NOT NULL OR command_ticket IS NOT NULL
            WHERE id = $1";
        self.change(sql!(settle, row.id, pid)).await.map(drop)
    }

    /// Ends a stage as it was observed, and its lease with it unless that is kept.
    pub async fn end_stage(&self, row: &StageRow, ending: &Ending) -> Result<Option<Ended>> {
        let end = "
            WITH stage AS (
                UPDATE sandpool.stages s SET state = 'ended', hold = NULL, outcome = $3 #>> '{}', reason = $4, message = $5, result = $6,
                    kept = $7, ended_at = now(), handed_over_at = coalesce(handed_over_at, ($8 ->> 'at')::timestamptz),
                    vmid = coalesce(($8 ->> 'vmid')::integer, vmid), node = coalesce($8 ->> 'node', $9, node),
                    addresses = coalesce($8 -> 'addresses', addresses)
                WHERE id = $1 AND state <> 'ended' AND lease_id IS NOT DISTINCT FROM $2 RETURNING *),
            lease AS (
                UPDATE public.vm_pool_leases l SET stale_seconds = NULL, status = CASE WHEN kept THEN 'leased' ELSE 'released' END,
                    end_reason = CASE WHEN NOT kept THEN coalesce($4, 'Succeeded') END, end_message = CASE WHEN NOT kept THEN $5 END
                FROM stage WHERE l.vmid = $10 AND stage_id = stage.id RETURNING pool_uid, pool, l.vmid, kept)
            SELECT json_build_object('pool_uid', pool_uid, 'pool', pool, 'vmid', vmid, 'reason', coalesce($4, 'Succeeded'))
            FROM lease WHERE NOT kept";
        let Ending { outcome, reason, message, result, keep, forgotten_hand_over } = ending;
        let (message, node) = (message.as_deref().map(storable), row.lease.as_ref().map(|lease| &lease.node));
        self.first(sql!(
            end,
            row.id,
            row.lease_id,
            Json(outcome),
            reason,
            message,
            result,
            keep,
            Json(forgotten_hand_over),
            node,
            row.vmid
        ))
        .await
    }

    /// Ends a waiting stage with a copy of its twin's record.
    pub async fn replay(&self, row: &StageRow, twin: i64) -> Result<()> {
        let replay = "
            UPDATE sandpool.stages s SET state = 'ended', hold = NULL, replayed = true,
                (vmid, node, addresses, provisioning, stale_seconds, outcome, reason, message, result, handed_over_at, ended_at) =
                (t.vmid, t.node, t.addresses, t.provisioning, t.stale_seconds, t.outcome, t.reason, t.message, t.result, t.handed_over_at, t.ended_at)
            FROM sandpool.stages t WHERE s.id = $1 AND s.state = 'waiting' AND t.id = $2 AND t.state = 'ended'";
        self.change(sql!(replay, row.id, twin)).await.map(drop)
    }

    /// Closes a job whose stages have all ended: frees the VMs that it kept and settles its analysis.
    pub async fn close_job(&self, job_uid: Uuid, last: &StageRow, succeeded: bool) -> Result<Vec<Ended>> {
        let close = "
            WITH analysis AS (
                UPDATE public.analysis_jobs SET status = $4, completed_at = now()
                WHERE id = $2 AND status IN ('queued', 'running')
                AND (SELECT own_row AND namespace = $3 FROM sandpool.analyses WHERE id = $2)
                AND NOT EXISTS (SELECT FROM sandpool.stages WHERE analysis_id = $2 AND state <> 'ended')),
            stage AS (UPDATE sandpool.stages SET closed_at = now() WHERE job_uid = $1 AND state = 'ended' RETURNING id, vmid, pool)
            UPDATE public.vm_pool_leases l SET status = 'released', end_reason = 'Succeeded'
            FROM stage WHERE l.vmid = stage.vmid AND stage_id = stage.id
            RETURNING json_build_object('pool_uid', pool_uid, 'pool', pool, 'vmid', l.vmid, 'reason', 'Succeeded')";
        let status = if succeeded { "completed" } else { "failed" };
        self.all(sql!(close, job_uid, last.analysis_id, &last.namespace, status)).await
    }

    /// The jobs that wait for a pool or for its VMs, first in line first.
    pub async fn waiting_jobs(&self, pool: &str) -> Result<Vec<Uuid>> {
        let waiting =
            "SELECT to_json(job_uid) FROM sandpool.stages WHERE closed_at IS NULL AND pool = $1 AND state IN ('waiting', 'granted')
            ORDER BY priority DESC, created_at, arrival";
        self.all(sql!(waiting, pool)).await
    }

    /// Every job that is not closed, and whether all it does is wait.
    pub async fn open_jobs(&self) -> Result<Vec<(Uuid, bool)>> {
        let open = "SELECT json_build_array(job_uid, bool_or(state = 'waiting') AND NOT bool_or(kept))
            FROM sandpool.stages WHERE closed_at IS NULL GROUP BY job_uid";
        self.all(sql!(open)).await
    }
}
