//! The transitions that take a stage from the queue to its end. Those of the collecting phase are in `evidence`.
//! Most return the job's rows as they have become, whether or not the transition applied.

use super::change::{Change, EndedLease};
use super::phases::{Ending, HandOver, Rows, StagePhase, StageRow};
use super::schedule::Applied;
use super::slots::VmState;
use super::{JsonQuery, Leader, Result};
use crate::model::disks::{Claim, Reader};
use crate::model::identity::storable;
use crate::model::needs::Need;
use crate::model::reasons::{Reason, Wait};
use crate::model::run::Outline;
use crate::model::work_folder::Ticket;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use sqlx::{query, query_scalar};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use uuid::Uuid;

#[derive(Serialize, Default)]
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
    pub has_inputs: bool,
    pub needs_file_store: bool,
    pub wanted_files: Vec<String>,
    pub later_pools: Vec<&'a str>,
    pub readers: Vec<Reader<'a>>,
    pub claims: Option<BTreeMap<&'a str, Claim>>,
    pub is_continuing: bool,
    pub retains_vm: bool,
    pub gateway_pool: Option<&'a str>,
    /// Whether the stage may be granted a warm VM in the commit that queues it.
    pub may_take_spare: bool,
    /// These two are given with a job's first stage, for its run.
    pub profile: Option<&'a str>,
    pub outline: Vec<Outline>,
}

/// A stage has joined its queue, and the same commit may have served it.
#[derive(serde::Deserialize)]
struct Queued {
    granted: Option<Applied>,
}

impl Leader {
    pub async fn stages(&self, job_uid: Uuid) -> Result<Rows> {
        self.one(query_scalar!("SELECT sandpool.job($1)", job_uid)).await
    }

    /// Queues a stage, unless it has a row. `identity` is what a later job must repeat to replay the stage.
    pub async fn enqueue(&self, stage: &NewStage<'_>, identity: &str) -> Result<Rows> {
        let enqueue = query_scalar! {"
        SELECT json_build_array(queued, sandpool.job($1)) FROM sandpool.join_queue($2, $3) queued", stage.job_uid, json!(stage), identity};
        let listings = self.queue_listings.load(SeqCst);
        let (queued, rows): (Option<Queued>, _) = self.one(enqueue).await?;
        self.announce(queued.map(|queued| match queued.granted {
            Some(Applied::Slot(slot)) => {
                Change::SpareTaken { pool: slot.pool.uid, vmid: slot.vmid, ready: slot.vm_state == VmState::Ready }
            }
            Some(Applied::Deferred(_)) => Change::Recount(stage.pool.into()),
            None => Change::Queued(stage.pool.into()),
        }));
        // A pool that has changed lists its jobs to wake them. A list that was made before this commit lacks the stage,
        // whose rows may yet show the pool as it was.
        if self.queue_listings.load(SeqCst) == listings { Ok(rows) } else { self.stages(stage.job_uid).await }
    }

    /// Brings a stage's place in the queue up to date.
    pub async fn requeue(&self, row: &StageRow, priority: i32, deferral: Option<Wait>) -> Result<Rows> {
        let requeue = change_job! {"
        UPDATE sandpool.stages SET priority = $3, deferral = CASE state WHEN 'waiting' THEN $4 END WHERE id = $2",
        row, priority, deferral.map(Reason::name)};
        let rows = self.one(requeue).await?;
        self.announce([Change::Queued(row.pool.clone())]);
        Ok(rows)
    }

    /// Ends a waiting stage with a copy of an earlier run's record and evidence.
    pub async fn replay(&self, row: &StageRow, earlier_run: i64) -> Result<Rows> {
        let replay = change_job! {"
            stage AS (
                UPDATE sandpool.stages s SET state = 'ended', deferral = NULL, replayed = true,
                    (vmid, node, addresses, provisioning, stale_seconds, outcome, reason, message, result, handed_over_at, ended_at, watch, stopped,
                     vlan, gateway_vmid, template) =
                    (t.vmid, t.node, t.addresses, t.provisioning, t.stale_seconds, t.outcome, t.reason, t.message, t.result, t.handed_over_at, t.ended_at,
                     t.watch, t.stopped, t.vlan, t.gateway_vmid, t.template)
                FROM sandpool.stages t WHERE s.id = $2 AND s.state = 'waiting' AND t.id = $3 AND t.state = 'ended' RETURNING s.id)" then "
            INSERT INTO sandpool.evidence (stage_id, output, taken_at, state, sha256, bytes, cause)
            SELECT stage.id, output, taken_at, state, sha256, bytes, cause FROM stage, sandpool.evidence e WHERE stage_id = $3 ORDER BY e.id",
        row, earlier_run};
        let rows = self.one(replay).await?;
        self.announce([Change::Recount(row.pool.clone())]);
        Ok(rows)
    }

    /// Records the hand-over, after which the stage never runs again. `window` is set if a worker is to heartbeat.
    pub async fn hand_over(
        &self,
        row: &StageRow,
        node: &str,
        window: Option<i32>,
        heartbeat: Option<&str>,
        addresses: Option<&[(String, String)]>,
    ) -> Result<Rows> {
        let hand_over = change_job! {"
            stage AS (SELECT id, vmid FROM sandpool.stages s WHERE id = $2 AND lease_id = $3 AND state = 'granted' AND (gateway_vmid IS NULL
                OR EXISTS (SELECT FROM public.vm_pool_leases WHERE vmid = gateway_vmid AND stage_id = s.id)) FOR UPDATE),
            lease AS (
                UPDATE public.vm_pool_leases SET heartbeat_at = now(), node = $4
                WHERE (vmid, stage_id) = (SELECT vmid, id FROM stage) AND vm_state = 'ready'
                AND vm_revision = (SELECT revision FROM sandpool.pools WHERE uid = pool_uid) RETURNING vm_ready, vm_vlans,
                    (SELECT value FROM sandpool.pools, jsonb_each(recipe -> 'templates') WHERE uid = pool_uid
                     AND (value -> 'vmid')::integer = vm_template ORDER BY key = $4 DESC LIMIT 1) AS template),
            analysis AS (
                UPDATE public.analysis_jobs SET status = 'running', started_at = coalesce(started_at, now()), completed_at = NULL
                WHERE id = $7 AND status <> 'running' AND EXISTS (SELECT FROM lease)
                AND (SELECT own_row FROM sandpool.analyses WHERE id = $7))" then "
            UPDATE sandpool.stages SET state = 'running', handed_over_at = now(), node = $4, stale_seconds = $5, heartbeat = $6,
                addresses = coalesce($8, vm_ready -> 'addresses'), provisioning = vm_ready -> 'provisioning', vlan = vm_vlans[1], message = NULL,
                template = lease.template
            FROM lease WHERE id = $2",
        row, row.lease_id, node, window, heartbeat.map(storable), row.analysis_id, addresses.map(|pairs| json!(pairs))};
        self.one(hand_over).await
    }

    /// Starts a worker's stale window. Until then the controller heartbeats the lease, and nobody reaps it.
    pub async fn start_window(&self, row: &StageRow, hand_over: &HandOver) -> Result<Rows> {
        let start = change_job! {"
        UPDATE public.vm_pool_leases SET heartbeat_at = now(), stale_seconds = $4 WHERE stage_id = $2 AND vmid = $3",
        row, hand_over.vmid, hand_over.stale_seconds};
        self.one(start).await
    }

    /// Records that the command is about to be sent. Returns false if that was recorded before, or the lease has ended.
    pub async fn intend_command(&self, row: &StageRow, tries: i32, ticket: Option<&Ticket>) -> Result<bool> {
        let intend = query! {"
            UPDATE sandpool.stages s SET command_sent = true, command_tries = command_tries + 1, command_ticket = $3
            WHERE id = $1 AND state = 'running' AND NOT command_sent AND command_tries = $2
            AND EXISTS (SELECT FROM public.vm_pool_leases WHERE vmid = s.vmid AND stage_id = s.id)",
        row.id, tries, ticket.map(|ticket| json!(ticket))};
        self.change(intend).await
    }

    /// Records the pid that the command, or its script, got at this try. With no pid, the command is to be sent again.
    pub async fn settle_command(&self, row: &StageRow, of_try: i32, pid: Option<i64>) -> Result<Rows> {
        let settle = change_job! {"
            UPDATE sandpool.stages SET command_pid = $3, command_sent = $3::bigint IS NOT NULL OR command_ticket IS NOT NULL
            WHERE id = $2 AND command_tries = $4", row, pid, of_try};
        self.one(settle).await
    }

    /// Ends a stage if it still has the lease that was seen, and ends that lease unless its VM is kept, held or stopped.
    /// With `closes`, the job is over too.
    pub async fn end_stage(&self, row: &StageRow, ending: &Ending, closes: bool) -> Result<Rows> {
        let end = end_leases! {"SELECT sandpool.end_stage($2, $3, $4, $5) AS lease", row, row.lease_id, json!(ending), closes};
        self.ending_leases(row, end).await
    }

    /// Ends the lease of a VM that was held or stopped. History gives the lease the reason for which its stage ended.
    pub async fn end_idle_lease(&self, row: &StageRow) -> Result<Rows> {
        let end = end_leases! {"
            UPDATE public.vm_pool_leases l SET status = 'released', end_reason = coalesce(reason, 'Succeeded'), end_message = message
            FROM sandpool.stages s WHERE s.id = $2 AND l.vmid = s.vmid AND stage_id = s.id
            RETURNING json_build_object('pool_uid', pool_uid, 'pool', pool, 'vmid', l.vmid, 'reason', coalesce(reason, 'Succeeded')) AS lease",
        row};
        self.ending_leases(row, end).await
    }

    /// Closes a job whose stages have all ended: frees the VMs that it kept, and settles its analysis.
    pub async fn close_job(&self, last: &StageRow, succeeded: bool) -> Result<Rows> {
        let close = end_leases! {"SELECT sandpool.close_job((SELECT s FROM sandpool.stages s WHERE id = $2), $3) AS lease", last, succeeded};
        self.ending_leases(last, close).await
    }

    /// Runs a statement from `end_leases!`, and announces the leases that it has ended.
    pub(super) async fn ending_leases(&self, row: &StageRow, query: JsonQuery<'_>) -> Result<Rows> {
        let (ended, rows): (Vec<EndedLease>, _) = self.one(query).await?;
        self.announce(ended.into_iter().map(Change::LeaseEnded));
        let may_have_no_lease = matches!(row.phase, StagePhase::Waiting(_) | StagePhase::Collecting(_));
        self.announce(may_have_no_lease.then(|| Change::Recount(row.pool.clone())));
        Ok(rows)
    }

    /// Returns the jobs that wait for a pool or for its VMs, in the order of the queue.
    pub async fn waiting_jobs(&self, pool: &str) -> Result<Vec<Uuid>> {
        let waiting = query_scalar! {"SELECT to_json(job_uid) FROM sandpool.stages WHERE closed_at IS NULL AND pool = $1 AND state IN ('waiting', 'granted')
        ORDER BY priority DESC, created_at, arrival", pool};
        self.queue_listings.fetch_add(1, SeqCst);
        self.all(waiting).await
    }

    /// Returns every job that is not closed or has a held or stopped VM, and whether it is only waiting.
    pub async fn open_jobs(&self) -> Result<Vec<(Uuid, bool)>> {
        let open = query_scalar! {"
            SELECT json_build_array(job_uid, bool_or(state = 'waiting') AND NOT bool_or(kept OR held_until IS NOT NULL OR stopped IS NOT NULL)) FROM (
                SELECT job_uid, state, kept, held_until, stopped FROM sandpool.stages WHERE closed_at IS NULL
                UNION ALL
                SELECT job_uid, state, kept, held_until, stopped FROM public.vm_pool_leases l JOIN sandpool.stages s ON s.id = stage_id
                WHERE l.status = 'leased' AND closed_at IS NOT NULL) open GROUP BY job_uid"};
        self.all(open).await
    }
}
