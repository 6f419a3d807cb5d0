//! The VM driver's transitions. Each names the VM that it expects, by its token.

use super::change::{Change, EndedLease};
use super::pools::Pool;
use super::{Leader, Result};
use crate::model::identity::storable;
use crate::model::reasons::{Failure, Obstacle, Reason};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{query, query_scalar};
use std::time::{Duration, Instant};
use uuid::Uuid;

#[derive(Deserialize, Clone, Copy, Debug, Default, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum VmState {
    #[default]
    Absent,
    Cloning,
    Starting,
    Ready,
    Dirty,
    Blocked,
}

/// What a VM was like when it became ready.
#[derive(Serialize, Deserialize, Clone, Debug, Default)]
pub struct Ready {
    pub at: Timestamp,
    pub digest: String,
    pub agent: bool,
    /// Pairs of an IP address and a MAC address.
    pub addresses: Vec<(String, String)>,
}

/// `slot_row` in `routines/schedule.sql` builds this type key by key, so a new field needs a key there.
#[derive(Deserialize, Clone, Debug, Default)]
pub struct Slot {
    pub vmid: i32,
    pub node: String,
    pub leased: bool,
    pub lease_id: Option<Uuid>,
    pub unchecked_lease: Option<Uuid>,
    pub needs_agent: bool,
    pub vm_state: VmState,
    pub vm_token: Option<Uuid>,
    pub vm_template: Option<i32>,
    pub vm_created_at: Option<Timestamp>,
    pub vm_cloned_at: Option<Timestamp>,
    pub vm_clone_open: bool,
    pub vm_task: Option<String>,
    pub vm_started_at: Option<Timestamp>,
    pub vm_ready: Option<Ready>,
    /// The VM's own tag, and then that of the stage whose gateway it is.
    pub vm_vlans: Vec<i32>,
    pub released_at: Option<Timestamp>,
    /// When the last VM on this vmid had stopped.
    pub resting_since: Option<Timestamp>,
    pub problem: Option<Obstacle>,
    pub problem_message: Option<String>,
    /// The job that has the lease, unless the lease was taken through SQL.
    pub job_uid: Option<Uuid>,
    pub handed_over: bool,
    pub pool: Pool,
    pub now: Timestamp,
    /// When this process saw the clone end, if the database does not know yet.
    #[serde(skip)]
    pub cloned: Option<Instant>,
}

impl Slot {
    fn cloned_seconds_ago(&self) -> f64 {
        self.cloned.map_or(0.0, |at| at.elapsed().as_secs_f64())
    }

    fn changed(&self) -> Change {
        Change::VmChanged { pool: self.pool.uid, job: self.job_uid }
    }
}

/// Why a VM is of no use, and what follows from that.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Discard {
    pub message: String,
    /// Whether the loss counts against the job's `backoffLimit`.
    pub costs_a_try: bool,
    /// The reason for which the slot is taken out of service, if it is.
    pub blocks: Option<Obstacle>,
    /// The token and node of a VM of ours that was found here and is to be destroyed.
    pub adopts: Option<(Uuid, String)>,
    /// Whether the discard is skipped if the VM has been handed over meanwhile.
    pub unused_only: bool,
    /// Whether Proxmox has certainly not begun the clone, so that there is nothing to clean up.
    pub never_made: bool,
    /// Whether the VM breaks its pool's isolation.
    pub breach: bool,
}

impl Discard {
    pub fn because(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    pub fn breaching(vmid: i32, breach: &str) -> Self {
        Self { breach: true, ..Self::because(format!("VM {vmid} breaks its pool's isolation: {breach}")) }
    }

    pub fn costing_a_try(message: impl Into<String>) -> Self {
        Self { costs_a_try: true, ..Self::because(message) }
    }
}

#[derive(Deserialize, Default)]
pub struct MarkedReady {
    /// Whether the VM counts as ready. It does not if a job took the slot meanwhile that needs more than was checked.
    pub settled: bool,
    /// The seconds since the clone call.
    pub seconds: f64,
    holder: Option<Uuid>,
}

/// A slot that is not simply free.
#[derive(Deserialize, Debug)]
pub struct InUse {
    pub vmid: i32,
    pub node: String,
    pub leased: bool,
    pub vm_state: VmState,
    pub problem: Option<Obstacle>,
}

impl Leader {
    pub async fn slot(&self, vmid: i32) -> Result<Option<Slot>> {
        self.first(query_scalar!("SELECT sandpool.slot($1)", vmid)).await
    }

    /// Returns the vmids of the slots on which the VM driver has work to do.
    pub async fn unsettled_slots(&self) -> Result<Vec<i32>> {
        self.all(query_scalar!(
            "SELECT to_json(vmid) FROM public.vm_pool_leases WHERE vm_state <> 'absent' AND vm_state <> 'ready'"
        ))
        .await
    }

    pub async fn slots_in_use(&self, pool_uid: Uuid) -> Result<Vec<InUse>> {
        let in_use = query_scalar! {"
            SELECT json_build_object('vmid', vmid, 'node', node, 'leased', status = 'leased', 'vm_state', vm_state, 'problem', problem)
            FROM public.vm_pool_leases WHERE pool_uid = $1 AND (vm_state <> 'absent' OR status = 'leased')", pool_uid};
        self.all(in_use).await
    }

    pub async fn without_row(&self, vmids: &[i32]) -> Result<Vec<i32>> {
        let missing = query_scalar! {"SELECT to_json(id) FROM unnest($1::integer[]) id WHERE NOT EXISTS (SELECT FROM public.vm_pool_leases WHERE vmid = id)",
        vmids};
        self.all(missing).await
    }

    /// Makes a slot for a leaked VM outside every pool. The slot lasts until the VM is gone.
    pub async fn adopt_stray(&self, pool_uid: Uuid, vmid: i32, node: &str, token: Uuid) -> Result<bool> {
        let adopt = query! {"
            INSERT INTO public.vm_pool_leases (vmid, node, status, guest_type, pool_uid, draining, vm_state, vm_token)
            SELECT $2, $3, 'released', guest_type, uid, true, 'dirty', $4 FROM sandpool.pools WHERE uid = $1 ON CONFLICT DO NOTHING",
        pool_uid, vmid, node, token};
        self.change_and_announce(adopt, Change::VmDiscarded { pool: pool_uid, vmid }).await
    }

    /// Records why a slot cannot be cleaned up.
    pub async fn note_obstacle(&self, slot: &Slot, obstacle: Obstacle, message: &str) -> Result<()> {
        let note = query! {"
            UPDATE public.vm_pool_leases SET problem = $3, problem_message = $4
            WHERE vmid = $1 AND vm_token = $2 AND vm_state IN ('dirty', 'blocked')",
        slot.vmid, slot.vm_token, obstacle.name(), storable(message)};
        self.change_and_announce(note, slot.changed()).await.map(drop)
    }

    /// Records the intent to find out, by a clone, whether the volume that blocks a slot is still there.
    pub async fn intend_trial(&self, slot: &Slot, token: Uuid) -> Result<bool> {
        let intend = query! {"
            UPDATE public.vm_pool_leases SET vm_token = $2, vm_created_at = now(), vm_clone_open = true
            WHERE vmid = $1 AND vm_state = 'blocked' AND vm_token IS NULL AND NOT draining", slot.vmid, token};
        self.change(intend).await
    }

    /// Records that a trial clone left no VM. The slot stays blocked.
    pub async fn end_trial(&self, slot: &Slot) -> Result<()> {
        let end = query! {"
            WITH slot AS (
                UPDATE public.vm_pool_leases SET vm_token = NULL, vm_clone_open = false, vm_memory = NULL, vm_revision = NULL, lease_id = NULL
                WHERE vmid = $1 AND vm_state = 'blocked' AND vm_token = $2 RETURNING vmid)
            DELETE FROM sandpool.vlan_members WHERE vmid = (SELECT vmid FROM slot) AND token = $2", slot.vmid, slot.vm_token};
        self.change(end).await.map(drop)
    }

    /// Records the clone's Proxmox task. `None` means that Proxmox no longer knows how the clone went.
    pub async fn track_clone(&self, slot: &Slot, task: Option<&str>) -> Result<()> {
        let track = query! {"UPDATE public.vm_pool_leases SET vm_task = $3 WHERE vmid = $1 AND vm_token = $2",
        slot.vmid, slot.vm_token, task};
        self.change(track).await.map(drop)
    }

    /// Records that the clone call can have no further effect. If it made a VM that is still wanted, that is started next.
    pub async fn close_clone(&self, slot: &Slot, made: bool) -> Result<()> {
        let close = query! {"
            UPDATE public.vm_pool_leases SET vm_clone_open = false, vm_task = NULL, vm_cloned_at = now() - $4 * interval '1 second',
                vm_state = CASE WHEN $3 AND vm_state = 'cloning' THEN 'starting' ELSE vm_state END
            WHERE vmid = $1 AND vm_token = $2 AND vm_clone_open", slot.vmid, slot.vm_token, made, slot.cloned_seconds_ago()};
        self.change(close).await.map(drop)
    }

    /// Records that the VM has been started, and closes its clone if that is still open.
    pub async fn mark_started(&self, slot: &Slot, node: &str) -> Result<()> {
        let mark = query! {"
            UPDATE public.vm_pool_leases SET vm_state = 'starting', vm_started_at = now(), node = $3,
                vm_clone_open = false, vm_task = NULL, vm_cloned_at = coalesce(vm_cloned_at, now() - $4 * interval '1 second')
            WHERE vmid = $1 AND vm_token = $2 AND vm_state IN ('cloning', 'starting')",
        slot.vmid, slot.vm_token, node, slot.cloned_seconds_ago()};
        self.change(mark).await.map(drop)
    }

    /// Records that the VM is ready. It also closes the clone and marks the VM as started, if that is still to do.
    pub async fn mark_ready(&self, slot: &Slot, node: &str, ready: &Ready) -> Result<MarkedReady> {
        let mark = query_scalar! {"
            UPDATE public.vm_pool_leases SET vm_state = CASE WHEN needs_agent AND NOT $5 THEN 'starting' ELSE 'ready' END,
                vm_ready = $4::jsonb || jsonb_build_object('at', now(), 'provisioning', coalesce(vm_ready -> 'provisioning', jsonb_build_array(
                    vm_created_at, coalesce(vm_cloned_at, now() - $6 * interval '1 second'), coalesce(vm_started_at, now()), now()))),
                node = $3, vm_started_at = coalesce(vm_started_at, now()), vm_clone_open = false, vm_task = NULL
            WHERE vmid = $1 AND vm_token = $2 AND vm_state IN ('cloning', 'starting')
            RETURNING json_build_object('settled', vm_state = 'ready', 'seconds', extract(epoch FROM now() - vm_created_at),
                'holder', (SELECT job_uid FROM sandpool.stages WHERE id = stage_id))",
        slot.vmid, slot.vm_token, node, json!(ready), ready.agent, slot.cloned_seconds_ago()};
        let marked: MarkedReady = self.first(mark).await?.unwrap_or_default();
        self.announce(marked.settled.then_some(Change::VmChanged { pool: slot.pool.uid, job: marked.holder }));
        Ok(marked)
    }

    pub async fn relocate(&self, slot: &Slot, node: &str) -> Result<()> {
        let relocate = query! {"UPDATE public.vm_pool_leases SET node = $3 WHERE vmid = $1 AND vm_token = $2",
        slot.vmid, slot.vm_token, node};
        self.change_and_announce(relocate, slot.changed()).await.map(drop)
    }

    /// Gives up on a warm VM, unless a job has it by now.
    pub async fn retire_spare(&self, slot: &Slot) -> Result<bool> {
        let discarded = Change::VmDiscarded { pool: slot.pool.uid, vmid: slot.vmid };
        let retire = query! {"UPDATE public.vm_pool_leases SET vm_state = 'dirty' WHERE vmid = $1 AND vm_token = $2 AND status <> 'leased'",
        slot.vmid, slot.vm_token};
        self.change_and_announce(retire, discarded).await
    }

    /// Gives up on the VM with this token, and returns whether the slot still had it. A stage that was handed it loses
    /// its lease; one that was not goes back to its place in the queue, or fails if that was its last try,
    /// and its other VM, if it has a gateway, is given up too.
    /// Time spent on making the VM is no time in the queue, and a failure that costs a try starts the queue's clock anew,
    /// once the pool has had its `rest`.
    pub async fn discard(&self, vmid: i32, token: Option<Uuid>, why: &Discard, rest: Duration) -> Result<bool> {
        let Discard { message, costs_a_try, blocks, adopts, unused_only, never_made, breach } = why;
        let loss = if *breach { Failure::IsolationBroken } else { Failure::VmLost }.name();
        let (message, blocks, rest) = (storable(message), blocks.map(Reason::name), rest.as_secs_f64());
        let (adopted, node) = adopts.clone().unzip();
        let discard = query_scalar! {"
            WITH stage AS (
                SELECT id, job_uid, state, vmid, gateway_vmid, $4::boolean AND tries_left = 0 AS last_try,
                    CASE WHEN state <> 'granted' THEN $11 WHEN $4 THEN 'ProvisioningFailed' ELSE 'Requeued' END AS reason
                FROM sandpool.stages WHERE id = (SELECT stage_id FROM public.vm_pool_leases WHERE vmid = $1) FOR UPDATE),
            remains AS (SELECT coalesce($6::uuid, CASE WHEN NOT $9 THEN $2::uuid END) AS token),
            slot AS (
                UPDATE public.vm_pool_leases SET status = CASE status WHEN 'leased' THEN 'released' ELSE status END,
                    end_reason = (SELECT reason FROM stage), end_message = (SELECT $3::text FROM stage),
                    vm_token = token, node = coalesce($7, node), vm_clone_open = vm_clone_open AND NOT $9,
                    lease_id = CASE WHEN token IS NOT NULL THEN lease_id END,
                    vm_memory = CASE WHEN NOT $9 THEN vm_memory END, vm_revision = CASE WHEN NOT $9 THEN vm_revision END,
                    vm_template = CASE WHEN NOT $9 THEN vm_template END, vm_vlans = CASE WHEN $9 THEN '{}' ELSE vm_vlans END,
                    vm_state = CASE WHEN $5::text IS NOT NULL THEN 'blocked' WHEN token IS NULL THEN 'absent' ELSE 'dirty' END,
                    problem = $5, problem_message = CASE WHEN $5 IS NOT NULL THEN $3 END
                FROM remains WHERE vmid = $1 AND vm_token IS NOT DISTINCT FROM $2 AND pool_uid IS NOT NULL
                AND stage_id IS NOT DISTINCT FROM (SELECT id FROM stage) AND (status <> 'leased' OR stage_id IS NOT NULL)
                AND NOT ($8 AND EXISTS (SELECT FROM stage WHERE state <> 'granted'))
                RETURNING pool_uid, CASE WHEN vm_token IS NOT NULL THEN now() - greatest(vm_created_at, acquired_at) END AS making),
            vlans AS (DELETE FROM sandpool.vlan_members WHERE $9 AND vmid = $1 AND token = $2 AND EXISTS (SELECT FROM slot)),
            partner AS (
                UPDATE public.vm_pool_leases l SET status = 'released', end_reason = 'Requeued', end_message = $3 FROM stage, slot
                WHERE stage.state = 'granted' AND l.vmid = CASE $1 WHEN stage.vmid THEN gateway_vmid ELSE stage.vmid END AND stage_id = stage.id
                RETURNING l.pool_uid, l.vmid),
            requeued AS (
                UPDATE sandpool.stages s SET lease_id = NULL, vmid = NULL, gateway_lease_id = NULL, gateway_vmid = NULL,
                    message = $3, tries_left = tries_left - $4::integer,
                    waiting_since = CASE WHEN $4 THEN now() + $10 * interval '1 second'
                                         ELSE coalesce(waiting_since, queued_at) + coalesce(making, '0') END,
                    state = CASE WHEN last_try THEN 'ended' ELSE 'waiting' END, outcome = CASE WHEN last_try THEN 'failed' END,
                    reason = CASE WHEN last_try THEN stage.reason END, ended_at = CASE WHEN last_try THEN now() END
                FROM stage, slot WHERE s.id = stage.id AND stage.state = 'granted')
            SELECT json_build_array(pool_uid, array(
                SELECT json_build_object('pool_uid', uid, 'pool', name, 'vmid', ended.vmid, 'job_uid', job_uid, 'reason', ended.reason)
                FROM (SELECT slot.pool_uid, $1, reason FROM stage UNION ALL SELECT *, 'Requeued' FROM partner) ended (uid, vmid, reason)
                JOIN sandpool.pools USING (uid), stage))
            FROM slot", vmid, token, message, costs_a_try, blocks, adopted, node, unused_only, never_made, rest, loss};
        let Some((pool, ended)) = self.first::<(Uuid, Vec<EndedLease>)>(discard).await? else { return Ok(false) };
        self.announce(ended.into_iter().map(Change::LeaseEnded).chain([Change::VmDiscarded { pool, vmid }]));
        Ok(true)
    }

    /// Empties a slot once Proxmox has confirmed that its vmid is free. Its VM has been stopped for at least `rested`.
    pub async fn vacate(&self, slot: &Slot, warning: Option<&str>, rested: Duration) -> Result<()> {
        let vacate = query_scalar! {"
            WITH was AS (
                SELECT vmid, lease_id FROM public.vm_pool_leases
                WHERE vmid = $1 AND vm_token IS NOT DISTINCT FROM $2 AND vm_state IN ('dirty', 'blocked') FOR UPDATE),
            history AS (
                UPDATE sandpool.lease_history h SET destroyed_at = now(), message = nullif(concat_ws('; ', message, $3::text), '')
                FROM was WHERE h.lease_id = was.lease_id),
            vlans AS (DELETE FROM sandpool.vlan_members WHERE vmid = (SELECT vmid FROM was))
            UPDATE public.vm_pool_leases l SET vm_state = 'absent', lease_id = NULL, vm_token = NULL, vm_template = NULL,
                vm_revision = NULL, vm_memory = NULL, vm_created_at = NULL, vm_cloned_at = NULL, vm_clone_open = false, vm_task = NULL,
                vm_started_at = NULL, vm_ready = NULL, vm_vlans = '{}', problem = NULL, problem_message = NULL,
                resting_since = now() - $4 * interval '1 second'
            FROM was WHERE l.vmid = was.vmid RETURNING to_json(array(SELECT id FROM sandpool.discs d WHERE d.lease_id = was.lease_id))",
        slot.vmid, slot.vm_token, warning.map(storable), rested.as_secs_f64()};
        if let Some(discs) = self.first::<Vec<Uuid>>(vacate).await? {
            self.announce(discs.into_iter().map(Change::DiscUnused).chain([Change::SlotEmptied(slot.pool.uid)]));
        }
        Ok(())
    }
}
