//! The job reconciler's transitions: queue, hand-over, commands, and the end of stages and jobs.
//! Most return the job's rows as they have become, whether or not it applied.

use super::change::{Change, Ended};
use super::files::Disc;
use super::pools::Pool;
use super::slots::{Ready, VmState};
use super::{Leader, Result};
use crate::api::containment::Console;
use crate::api::files::{File, MissingFile};
use crate::model::frames::Frame;
use crate::model::identity::storable;
use crate::model::needs::Need;
use crate::model::pace::between;
use crate::model::reasons::{Failure, Wait};
use crate::model::workplace::Ticket;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use uuid::Uuid;

/// One for each stage that a job has reached, in order.
pub type Rows = Vec<StageRow>;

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
    pub job_uid: Uuid,
    pub namespace: String,
    pub job: String,
    pub name: String,
    pub pool: String,
    pub analysis_id: Uuid,
    pub priority: i32,
    pub state: State,
    pub hold: Option<Wait>,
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
    pub reason: Option<Failure>,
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
    pub due_hold: Option<Wait>,
    /// Why a pool cannot serve this stage or a later one.
    pub refusal: Option<String>,
    /// The pool of the lease, or else the one that the stage names.
    pub target: Option<Pool>,
    pub held_up_at: Option<Timestamp>,
    /// The stage's lease, while it is live.
    pub lease: Option<Lease>,
    /// Why the lease has ended, as a reason and a message.
    pub lease_end: Option<(String, Option<String>)>,
    /// Another job's hand-over under the same key.
    pub twin: Option<Twin>,
    /// The pool of a later stage that cannot serve the job, and why.
    pub closed_pool: Option<(String, Wait)>,
    /// An input that has not been uploaded.
    pub missing_file: Option<String>,
    /// Its inputs, ready to go into its VM.
    pub disc: Option<Disc>,
    /// How it will end, once its outputs have been read.
    pub verdict: Option<Ending>,
    pub verdict_at: Option<Timestamp>,
    /// For how long its guest has been asked for them.
    pub asked_seconds: Option<f64>,
    /// Its VM has had to wait meanwhile.
    pub may_be_paused: Option<bool>,
    pub looked_at: Option<Timestamp>,
    /// Why its screen first went unseen for a while.
    pub frames_gap: Option<String>,
    /// Why they cannot be stored just now.
    pub files_fault: Option<Wait>,
    pub files: Option<Vec<Gathered>>,
    pub frames: Option<Vec<Frame>>,
    pub held_until: Option<Timestamp>,
    pub hold_message: Option<String>,
    pub hold_woken: Option<bool>,
    pub consoles: Option<Vec<Console>>,
}

/// What has become of an output.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(untagged)]
pub enum Gathered {
    Stored(File),
    Missing(MissingFile),
}

impl StageRow {
    pub fn stored_files(&self) -> Vec<File> {
        let stored = |file: &Gathered| if let Gathered::Stored(file) = file { Some(file.clone()) } else { None };
        self.files.iter().flatten().filter_map(stored).collect()
    }

    /// Until when its VM is held, if it is.
    pub fn hold_end(&self) -> Option<Timestamp> {
        self.held_until.filter(|_| self.state == State::Ended && self.lease.is_some())
    }

    /// Its job is over, and it holds no VM.
    pub fn is_settled(&self) -> bool {
        self.closed_at.is_some() && self.hold_end().is_none()
    }

    pub fn gathered(&self, name: &str) -> Option<&Gathered> {
        self.files.iter().flatten().find(|file| match file {
            Gathered::Stored(File { name: known, .. }) | Gathered::Missing(MissingFile { name: known, .. }) => {
                known == name
            }
        })
    }

    /// What its queue timeout counts from. The time for which work on its VM went on is left out.
    pub fn queue_clock(&self) -> Timestamp {
        let working = self.lease.as_ref().zip(self.held_up_at).map(|(lease, until)| between(lease.acquired_at, until));
        self.waiting_since.unwrap_or(self.queued_at) + working.unwrap_or_default()
    }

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
    /// The lease that was granted when its pool had no isolation.
    pub unchecked_lease: Option<Uuid>,
}

#[derive(Deserialize, Clone, Debug)]
pub struct Twin {
    pub id: i64,
    pub job: String,
    pub alike: bool,
    pub ended: bool,
}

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
    pub needs_store: bool,
    pub wanted_files: Vec<String>,
    pub later_pools: Vec<&'a str>,
}

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Ending {
    pub outcome: Outcome,
    pub reason: Option<Failure>,
    pub message: Option<String>,
    /// A command's result, as JSON.
    pub result: Option<String>,
    /// The lease goes on until the job closes.
    pub keep: bool,
    /// Record a hand-over that the database had forgotten, so that the stage is not run again.
    pub forgotten_hand_over: Option<HandOver>,
    /// Its VM is unplugged and paused, and the lease goes on for this long.
    pub hold_seconds: Option<i32>,
    pub hold_message: Option<String>,
}

impl Ending {
    pub fn of(outcome: Outcome) -> Self {
        let (reason, message, result, forgotten_hand_over, hold_seconds, hold_message) = Default::default();
        Self { outcome, reason, message, result, keep: false, forgotten_hand_over, hold_seconds, hold_message }
    }

    pub fn failure(reason: Failure, message: impl AsRef<str>) -> Self {
        Self { reason: Some(reason), message: Some(storable(message.as_ref())), ..Self::of(Outcome::Failed) }
    }
}

/// A hand-over as a job's status shows it.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct HandOver {
    pub at: Timestamp,
    pub vmid: Option<i32>,
    pub node: Option<String>,
    pub addresses: Vec<(String, String)>,
}

impl Leader {
    pub async fn stages(&self, job_uid: Uuid) -> Result<Rows> {
        self.one(sql!("SELECT sandpool.job($1)", job_uid)).await
    }

    /// Queues a stage, once. `identity` is what a later job must repeat to replay it.
    pub async fn enqueue(&self, stage: &NewStage<'_>, identity: &str) -> Result<Rows> {
        let enqueue = "SELECT json_build_array(queued, sandpool.job($1)) FROM sandpool.enqueue($2, $3) queued";
        let (queued, rows): (bool, _) = self.one(sql!(enqueue, stage.job_uid, Json(stage), identity)).await?;
        self.tell(queued.then(|| Change::Queued(stage.pool.into())));
        Ok(rows)
    }

    /// Brings a stage's place in the queue up to date.
    pub async fn requeue(&self, row: &StageRow, priority: i32) -> Result<Rows> {
        let requeue = then_observe!(
            "UPDATE sandpool.stages SET priority = $3, hold = CASE state WHEN 'waiting' THEN $4 #>> '{}' END WHERE id = $2"
        );
        let rows = self.one(sql!(requeue, row.job_uid, row.id, priority, Json(row.due_hold))).await?;
        self.tell([Change::Queued(row.pool.clone())]);
        Ok(rows)
    }

    /// From here on the stage never runs again. `window` is set if a worker is to heartbeat.
    pub async fn hand_over(
        &self,
        row: &StageRow,
        node: &str,
        window: Option<i32>,
        heartbeat: Option<&str>,
        addresses: Option<&[(String, String)]>,
    ) -> Result<Rows> {
        let hand_over = then_observe!(
            "stage AS (SELECT id FROM sandpool.stages WHERE id = $2 AND lease_id = $3 AND state = 'granted' FOR UPDATE),
            lease AS (
                UPDATE public.vm_pool_leases SET heartbeat_at = now(), node = $5
                WHERE vmid = $4 AND stage_id = (SELECT id FROM stage) AND vm_state = 'ready'
                AND vm_revision = (SELECT revision FROM sandpool.pools WHERE uid = pool_uid) RETURNING vm_ready),
            analysis AS (
                UPDATE public.analysis_jobs SET status = 'running', started_at = coalesce(started_at, now()), completed_at = NULL
                WHERE id = $8 AND status <> 'running' AND EXISTS (SELECT FROM lease)
                AND (SELECT own_row FROM sandpool.analyses WHERE id = $8)),",
            "UPDATE sandpool.stages SET state = 'running', handed_over_at = now(), node = $5, stale_seconds = $6, heartbeat = $7,
                addresses = coalesce($9, vm_ready -> 'addresses'), provisioning = vm_ready -> 'provisioning', message = NULL
            FROM lease WHERE id = $2"
        );
        let StageRow { job_uid, id, lease_id, vmid, analysis_id, .. } = row;
        let (heartbeat, addresses) = (heartbeat.map(storable), addresses.map(Json));
        self.one(sql!(hand_over, job_uid, id, lease_id, vmid, node, window, heartbeat, analysis_id, addresses)).await
    }

    /// Until this, the controller heartbeats the lease and nobody reaps it.
    pub async fn start_window(&self, row: &StageRow) -> Result<Rows> {
        let start = then_observe!(
            "UPDATE public.vm_pool_leases SET heartbeat_at = now(), stale_seconds = $4 WHERE vmid = $2 AND stage_id = $3"
        );
        self.one(sql!(start, row.job_uid, row.vmid, row.id, row.stale_seconds)).await
    }

    /// Records that the command is about to be sent. False if that was recorded before, or the lease has ended.
    pub async fn intend_command(&self, row: &StageRow, ticket: Option<&Ticket>) -> Result<bool> {
        let intend = "
            UPDATE sandpool.stages s SET command_sent = true, command_tries = command_tries + 1, command_ticket = $3
            WHERE id = $1 AND state = 'running' AND NOT command_sent AND command_tries = $2
            AND EXISTS (SELECT FROM public.vm_pool_leases WHERE vmid = s.vmid AND stage_id = s.id)";
        self.change(sql!(intend, row.id, row.command_tries, ticket.map(Json))).await
    }

    /// The command, or the script that runs it, got this pid at this try. With `None`, it is to be sent again.
    pub async fn settle_command(&self, row: &StageRow, of_try: i32, pid: Option<i64>) -> Result<Rows> {
        let settle = then_observe!(
            "UPDATE sandpool.stages SET command_pid = $3, command_sent = $3 IS NOT NULL OR command_ticket IS NOT NULL
            WHERE id = $2 AND command_tries = $4"
        );
        self.one(sql!(settle, row.job_uid, row.id, pid, of_try)).await
    }

    /// Ends a stage as it was observed, and its lease with it unless that is kept. It `closes` the job if it is the last.
    pub async fn end_stage(&self, row: &StageRow, ending: &Ending, closes: bool) -> Result<Rows> {
        let end = "
            SELECT json_build_array(ended, sandpool.job($1))
            FROM (SELECT coalesce(json_agg(lease), '[]') AS ended FROM sandpool.end_stage($2, $3, $4, $5) lease) leases";
        self.ending(row, sql!(end, row.job_uid, row.id, row.lease_id, Json(ending), closes)).await
    }

    /// Closes a job whose stages have all ended: frees the VMs that it kept and settles its analysis.
    pub async fn close_job(&self, last: &StageRow, succeeded: bool) -> Result<Rows> {
        let close = "
            SELECT json_build_array(ended, sandpool.job($1)) FROM (
                SELECT coalesce(json_agg(lease), '[]') AS ended
                FROM sandpool.close_job((SELECT s FROM sandpool.stages s WHERE id = $2), $3) lease) leases";
        self.ending(last, sql!(close, last.job_uid, last.id, succeeded)).await
    }

    pub(super) async fn ending(&self, row: &StageRow, query: super::Query<'_>) -> Result<Rows> {
        let (ended, rows): (Vec<Ended>, _) = self.one(query).await?;
        self.tell(ended.into_iter().map(Change::LeaseEnded));
        self.tell((row.state == State::Waiting || row.verdict.is_some()).then(|| Change::Recount(row.pool.clone())));
        Ok(rows)
    }

    /// Ends a waiting stage with a copy of its twin's record.
    pub async fn replay(&self, row: &StageRow, twin: i64) -> Result<Rows> {
        let replay = then_observe!(
            "UPDATE sandpool.stages s SET state = 'ended', hold = NULL, replayed = true, files = t.files, named_files = t.named_files,
                (vmid, node, addresses, provisioning, stale_seconds, outcome, reason, message, result, handed_over_at, ended_at) =
                (t.vmid, t.node, t.addresses, t.provisioning, t.stale_seconds, t.outcome, t.reason, t.message, t.result, t.handed_over_at, t.ended_at)
            FROM sandpool.stages t WHERE s.id = $2 AND s.state = 'waiting' AND t.id = $3 AND t.state = 'ended'"
        );
        let rows = self.one(sql!(replay, row.job_uid, row.id, twin)).await?;
        self.tell([Change::Recount(row.pool.clone())]);
        Ok(rows)
    }

    /// The jobs that wait for a pool or for its VMs, first in line first.
    pub async fn waiting_jobs(&self, pool: &str) -> Result<Vec<Uuid>> {
        let waiting =
            "SELECT to_json(job_uid) FROM sandpool.stages WHERE closed_at IS NULL AND pool = $1 AND state IN ('waiting', 'granted')
            ORDER BY priority DESC, created_at, arrival";
        self.all(sql!(waiting, pool)).await
    }

    /// Every job that is not closed or has a VM held, and whether all it does is wait.
    pub async fn open_jobs(&self) -> Result<Vec<(Uuid, bool)>> {
        let open = "
            SELECT json_build_array(job_uid, bool_or(state = 'waiting') AND NOT bool_or(kept OR held_until IS NOT NULL)) FROM (
                SELECT job_uid, state, kept, held_until FROM sandpool.stages WHERE closed_at IS NULL
                UNION ALL
                SELECT job_uid, state, kept, held_until FROM sandpool.stages s JOIN public.vm_pool_leases l USING (lease_id)
                WHERE held_until IS NOT NULL AND l.status = 'leased') open GROUP BY job_uid";
        self.all(sql!(open)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_boot_that_an_outage_interrupts_is_no_time_in_the_queue() {
        let at = |second| Timestamp::constant(second, 0);
        let lease = Some(Lease { acquired_at: at(5), ..Lease::default() });
        for (held_up_at, expected) in [(95, 90), (2, 0)] {
            let row = StageRow { lease: lease.clone(), held_up_at: Some(at(held_up_at)), ..StageRow::default() };
            assert_eq!(row.queue_clock(), at(expected));
        }
    }
}
