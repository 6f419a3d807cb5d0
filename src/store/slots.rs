//! The VM driver's transitions. Each names the VM that it expects, by its token.

use super::pools::{Pool, Source};
use super::{Ended, Result, Store, storable};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use uuid::Uuid;

#[derive(Deserialize, Clone, Copy, Debug, Default, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum VmState {
    #[default]
    Absent,
    /// A VM is wanted, and Proxmox has not been asked yet.
    Pending,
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
    /// IP and MAC address.
    pub addresses: Vec<(String, String)>,
}

pub const LEFTOVER_VOLUME: &str = "LeftoverVolume";

#[derive(Deserialize, Clone, Debug, Default)]
pub struct Slot {
    pub vmid: i32,
    pub node: String,
    pub leased: bool,
    pub needs_agent: bool,
    pub vm_state: VmState,
    pub vm_token: Option<Uuid>,
    pub vm_template: Option<i32>,
    pub vm_created_at: Option<Timestamp>,
    pub vm_clone_open: bool,
    pub vm_task: Option<String>,
    pub vm_started_at: Option<Timestamp>,
    pub vm_ready: Option<Ready>,
    pub problem: Option<String>,
    pub problem_message: Option<String>,
    /// The holder, if the lease is the controller's.
    pub job_uid: Option<Uuid>,
    pub handed_over: bool,
    pub pool: Pool,
    /// No clone is tried before this, because the pool's last ones failed.
    pub retry_at: Option<Timestamp>,
    pub now: Timestamp,
}

/// Why a VM is of no use, and what follows from that.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Discard {
    pub message: String,
    /// Counts against the job's `backoffLimit`.
    pub spends: bool,
    /// Takes the slot out of service, for this reason.
    pub blocks: Option<&'static str>,
    /// The token and node of a VM of ours that was found here and is to be destroyed.
    pub adopts: Option<(Uuid, String)>,
    /// Does not apply if the VM has been handed over meanwhile.
    pub unused_only: bool,
}

impl Discard {
    pub fn because(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    pub fn spending(message: impl Into<String>) -> Self {
        Self { spends: true, ..Self::because(message) }
    }
}

/// A VM of ours that takes, or is about to take, a node's memory.
#[derive(Deserialize, Debug)]
pub struct Placed {
    pub vmid: i32,
    pub node: String,
    pub memory: i64,
    pub age: f64,
}

/// What the slots look like to someone who is about to place a VM.
#[derive(Deserialize)]
pub struct Competition {
    pub placed: Vec<Placed>,
    /// A slot that waits for room has a better claim.
    pub outranked: bool,
    pub pool_has_spare: bool,
}

/// A slot that is not simply free.
#[derive(Deserialize, Debug)]
pub struct InUse {
    pub vmid: i32,
    pub node: String,
    pub leased: bool,
    pub vm_state: VmState,
    pub problem: Option<String>,
}

impl Store {
    pub async fn slot(&self, vmid: i32) -> Result<Option<Slot>> {
        let observe = "
            SELECT to_json(r) FROM (
                SELECT l.*, status = 'leased' AS leased, job_uid, handed_over_at IS NOT NULL AS handed_over,
                    to_json(p) AS pool, retry_at, now()
                FROM public.vm_pool_leases l JOIN sandpool.pools p ON p.uid = pool_uid LEFT JOIN sandpool.stages ON id = stage_id
                WHERE l.vmid = $1) r";
        self.first(sql!(observe, vmid)).await
    }

    /// The slots on which the driver has work to do.
    pub async fn unsettled_slots(&self) -> Result<Vec<i32>> {
        self.all(sql!(
            "SELECT to_json(vmid) FROM public.vm_pool_leases WHERE vm_state <> 'absent' AND vm_state <> 'ready'"
        ))
        .await
    }

    pub async fn slots_in_use(&self, pool_uid: Uuid) -> Result<Vec<InUse>> {
        let in_use = "
            SELECT json_build_object('vmid', vmid, 'node', node, 'leased', status = 'leased', 'vm_state', vm_state, 'problem', problem)
            FROM public.vm_pool_leases WHERE pool_uid = $1 AND (vm_state <> 'absent' OR status = 'leased')";
        self.all(sql!(in_use, pool_uid)).await
    }

    pub async fn without_row(&self, vmids: &[i32]) -> Result<Vec<i32>> {
        let missing = "SELECT to_json(id) FROM unnest($1) id WHERE NOT EXISTS (SELECT FROM public.vm_pool_leases WHERE vmid = id)";
        self.all(sql!(missing, vmids)).await
    }

    /// Makes a slot for a leaked VM outside every pool. It lasts until the VM is gone.
    pub async fn adopt_stray(&self, pool_uid: Uuid, vmid: i32, node: &str, token: Uuid) -> Result<bool> {
        let adopt = "
            INSERT INTO public.vm_pool_leases (vmid, node, status, guest_type, pool_uid, draining, vm_state, vm_token)
            SELECT $2, $3, 'released', guest_type, uid, true, 'dirty', $4 FROM sandpool.pools WHERE uid = $1 ON CONFLICT DO NOTHING";
        self.change(sql!(adopt, pool_uid, vmid, node, token)).await
    }

    /// Leases come before refills, and within a pool they keep the order of the queue.
    pub async fn competition(&self, slot: &Slot) -> Result<Competition> {
        let competition = "
            SELECT json_build_object(
                'placed', array(SELECT json_build_object('vmid', vmid, 'node', node, 'memory', vm_memory,
                                    'age', extract(epoch FROM now() - coalesce(vm_started_at, now())))
                                FROM public.vm_pool_leases WHERE vm_state <> 'absent' AND vm_memory IS NOT NULL),
                'pool_has_spare', EXISTS (SELECT FROM public.vm_pool_leases WHERE pool_uid = $2 AND vm_state = 'ready' AND status <> 'leased'),
                'outranked', EXISTS (
                    SELECT FROM public.vm_pool_leases l JOIN sandpool.stages s ON id = stage_id
                    WHERE vm_state = 'pending' AND problem = 'NodesFull' AND l.vmid <> $1 AND CASE
                        WHEN $3 THEN pool_uid = $2 AND (-priority, created_at, arrival) < (
                            SELECT -priority, created_at, arrival FROM sandpool.stages
                            WHERE id = (SELECT stage_id FROM public.vm_pool_leases WHERE vmid = $1))
                        ELSE EXISTS (SELECT FROM sandpool.pools p, jsonb_array_elements(recipe -> 'sources') source
                                     WHERE p.uid = pool_uid AND source ->> 'node' = ANY ($4)) END))";
        let nodes: Vec<&str> = slot.pool.recipe.sources.iter().map(|source| source.node.as_str()).collect();
        self.one(sql!(competition, slot.vmid, slot.pool.uid, slot.leased, nodes)).await
    }

    /// Of each pool, the slot that is first in line for room on a node.
    pub async fn first_without_room(&self) -> Result<Vec<i32>> {
        let first = "
            SELECT DISTINCT ON (pool_uid) to_json(l.vmid) FROM public.vm_pool_leases l LEFT JOIN sandpool.stages ON id = stage_id
            WHERE vm_state = 'pending' AND problem = 'NodesFull' ORDER BY pool_uid, priority DESC NULLS LAST, created_at, arrival";
        self.all(sql!(first)).await
    }

    /// Says why the slot is not getting on, without changing its state.
    pub async fn note_problem(&self, slot: &Slot, problem: &str, message: &str) -> Result<()> {
        let note = "
            UPDATE public.vm_pool_leases SET problem = $3, problem_message = $4
            WHERE vmid = $1 AND vm_token IS NOT DISTINCT FROM $2 AND vm_state = $5 AND vm_state <> 'absent'";
        let state = format!("{:?}", slot.vm_state).to_lowercase();
        self.change(sql!(note, slot.vmid, slot.vm_token, problem, storable(message), state)).await.map(drop)
    }

    /// Records the intent to clone. False if the VM is no longer wanted, or not from this source.
    pub async fn intend_clone(&self, slot: &Slot, token: Uuid, source: &Source) -> Result<bool> {
        let intend = "
            UPDATE public.vm_pool_leases SET vm_state = 'cloning', vm_token = $2, node = $3, vm_template = $4, vm_memory = $5,
                vm_revision = $6, vm_created_at = now(), vm_clone_open = true, problem = NULL, problem_message = NULL
            WHERE vmid = $1 AND vm_state = 'pending' AND $6 = (SELECT revision FROM sandpool.pools WHERE uid = pool_uid)";
        self.change(sql!(intend, slot.vmid, token, &source.node, source.template, source.memory, &slot.pool.revision))
            .await
    }

    /// Records the intent to find out, by a clone, whether the volume that blocks a slot is still there.
    pub async fn intend_trial(&self, slot: &Slot, token: Uuid) -> Result<bool> {
        let intend = "
            UPDATE public.vm_pool_leases SET vm_token = $2, vm_created_at = now(), vm_clone_open = true
            WHERE vmid = $1 AND vm_state = 'blocked' AND vm_token IS NULL AND NOT draining";
        self.change(sql!(intend, slot.vmid, token)).await
    }

    /// The clone left nothing, and the slot stays blocked.
    pub async fn end_trial(&self, slot: &Slot) -> Result<()> {
        let end = "
            UPDATE public.vm_pool_leases SET vm_token = NULL, vm_clone_open = false, vm_memory = NULL, vm_revision = NULL, lease_id = NULL
            WHERE vmid = $1 AND vm_state = 'blocked' AND vm_token = $2";
        self.change(sql!(end, slot.vmid, slot.vm_token)).await.map(drop)
    }

    /// The clone runs as this task or, with `None`, Proxmox no longer knows how it went.
    pub async fn track_clone(&self, slot: &Slot, task: Option<&str>) -> Result<()> {
        let track = "UPDATE public.vm_pool_leases SET vm_task = $3 WHERE vmid = $1 AND vm_token = $2";
        self.change(sql!(track, slot.vmid, slot.vm_token, task)).await.map(drop)
    }

    /// The clone call has had all the effect it will have. If it made a VM that is still wanted, that is to be started.
    pub async fn close_clone(&self, slot: &Slot, made: bool) -> Result<()> {
        let close = "
            UPDATE public.vm_pool_leases SET vm_clone_open = false, vm_task = NULL, vm_cloned_at = now(),
                vm_state = CASE WHEN $3 AND vm_state = 'cloning' THEN 'starting' ELSE vm_state END
            WHERE vmid = $1 AND vm_token = $2";
        self.change(sql!(close, slot.vmid, slot.vm_token, made)).await.map(drop)
    }

    pub async fn mark_started(&self, slot: &Slot, node: &str) -> Result<()> {
        let mark =
            "UPDATE public.vm_pool_leases SET vm_started_at = now(), node = $3 WHERE vmid = $1 AND vm_token = $2";
        self.change(sql!(mark, slot.vmid, slot.vm_token, node)).await.map(drop)
    }

    /// Returns whether the VM now counts as ready, and the job that holds its slot.
    /// A job that took the slot meanwhile may need more than was checked.
    pub async fn mark_ready(&self, slot: &Slot, node: &str, ready: &Ready) -> Result<(bool, Option<Uuid>)> {
        let mark = "
            WITH mended AS (UPDATE sandpool.pools SET failures = 0, retry_at = NULL WHERE uid = $6 AND failures > 0)
            UPDATE public.vm_pool_leases SET vm_state = CASE WHEN needs_agent AND NOT $5 THEN 'starting' ELSE 'ready' END,
                vm_ready = $4 || jsonb_build_object('at', now(), 'provisioning', coalesce(vm_ready -> 'provisioning', jsonb_build_array(
                    vm_created_at, coalesce(vm_cloned_at, vm_created_at), coalesce(vm_started_at, now()), now()))),
                node = $3, vm_started_at = coalesce(vm_started_at, now()),
                problem = NULL, problem_message = NULL
            WHERE vmid = $1 AND vm_token = $2 AND vm_state = 'starting'
            RETURNING json_build_array(vm_state = 'ready', (SELECT job_uid FROM sandpool.stages WHERE id = stage_id))";
        let marked = self.first(sql!(mark, slot.vmid, slot.vm_token, node, Json(ready), ready.agent, slot.pool.uid));
        Ok(marked.await?.unwrap_or_default())
    }

    pub async fn relocate(&self, slot: &Slot, node: &str) -> Result<()> {
        let relocate = "UPDATE public.vm_pool_leases SET node = $3 WHERE vmid = $1 AND vm_token = $2";
        self.change(sql!(relocate, slot.vmid, slot.vm_token, node)).await.map(drop)
    }

    /// Gives up on a warm VM, unless a job has it by now.
    pub async fn retire_spare(&self, slot: &Slot) -> Result<bool> {
        let retire = "UPDATE public.vm_pool_leases SET vm_state = 'dirty' WHERE vmid = $1 AND vm_token = $2 AND status <> 'leased'";
        self.change(sql!(retire, slot.vmid, slot.vm_token)).await
    }

    /// Slows a pool down while its clones or starts keep failing.
    pub async fn back_off(&self, pool_uid: Uuid, failure: &str) -> Result<()> {
        let back_off = "
            UPDATE sandpool.pools SET failures = failures + 1, last_failure = $2,
                retry_at = now() + least(0.05 * 2 ^ least(failures, 20), 30) * interval '1 second' WHERE uid = $1";
        self.change(sql!(back_off, pool_uid, storable(failure))).await.map(drop)
    }

    /// Gives up on the VM with this token. A stage that was handed it loses its lease as `VmLost`;
    /// one that was not goes back to its place in the queue, or fails if that was its last try.
    /// Time spent on making the VM is no time in the queue, and a try that is paid for starts the queue's clock anew.
    pub async fn discard(&self, vmid: i32, token: Option<Uuid>, why: &Discard) -> Result<Option<Ended>> {
        let discard = "
            WITH stage AS (
                SELECT id, job_uid, state, pool, $4 AND tries_left = 0 AS last_try,
                    CASE WHEN state <> 'granted' THEN 'VmLost' WHEN $4 THEN 'ProvisioningFailed' ELSE 'Requeued' END AS reason
                FROM sandpool.stages WHERE id = (SELECT stage_id FROM public.vm_pool_leases WHERE vmid = $1) FOR UPDATE),
            slot AS (
                UPDATE public.vm_pool_leases SET status = CASE status WHEN 'leased' THEN 'released' ELSE status END,
                    end_reason = (SELECT reason FROM stage), end_message = (SELECT $3 FROM stage),
                    vm_token = coalesce($6, vm_token), node = coalesce($7, node),
                    vm_state = CASE WHEN $5::text IS NOT NULL THEN 'blocked' WHEN coalesce($6, vm_token) IS NULL THEN 'absent' ELSE 'dirty' END,
                    problem = $5, problem_message = CASE WHEN $5 IS NOT NULL THEN $3 END
                WHERE vmid = $1 AND vm_token IS NOT DISTINCT FROM $2 AND pool_uid IS NOT NULL
                AND stage_id IS NOT DISTINCT FROM (SELECT id FROM stage) AND (status <> 'leased' OR stage_id IS NOT NULL)
                AND NOT ($8 AND EXISTS (SELECT FROM stage WHERE state <> 'granted'))
                RETURNING pool_uid, CASE WHEN vm_token IS NOT NULL THEN now() - greatest(vm_created_at, acquired_at) END AS making),
            requeued AS (
                UPDATE sandpool.stages s SET lease_id = NULL, vmid = NULL, message = $3, tries_left = tries_left - $4::integer,
                    waiting_since = CASE WHEN $4 THEN (SELECT greatest(retry_at, now()) FROM sandpool.pools WHERE uid = slot.pool_uid)
                                         ELSE coalesce(waiting_since, queued_at) + coalesce(making, '0') END,
                    state = CASE WHEN last_try THEN 'ended' ELSE 'waiting' END, outcome = CASE WHEN last_try THEN 'failed' END,
                    reason = CASE WHEN last_try THEN stage.reason END, ended_at = CASE WHEN last_try THEN now() END
                FROM stage, slot WHERE s.id = stage.id AND stage.state = 'granted')
            SELECT json_build_object('pool_uid', pool_uid, 'pool', pool, 'vmid', $1, 'job_uid', job_uid, 'reason', reason) FROM stage, slot";
        let (adopted, node) = why.adopts.clone().unzip();
        self.first(sql!(
            discard,
            vmid,
            token,
            storable(&why.message),
            why.spends,
            why.blocks,
            adopted,
            node,
            why.unused_only
        ))
        .await
    }

    /// Proxmox has confirmed that nothing is on the vmid, or that it refused to clone. A slot whose clone
    /// was refused still wants its VM; any other is free again.
    pub async fn vacate(&self, slot: &Slot, warning: Option<&str>) -> Result<()> {
        let vacate = "
            WITH was AS (
                SELECT vmid, lease_id, vm_state = 'cloning' AS wanted FROM public.vm_pool_leases
                WHERE vmid = $1 AND vm_token IS NOT DISTINCT FROM $2 AND vm_state IN ('cloning', 'dirty', 'blocked') FOR UPDATE),
            history AS (
                UPDATE sandpool.lease_history h SET destroyed_at = now(), message = nullif(concat_ws('; ', message, $3::text), '')
                FROM was WHERE h.lease_id = was.lease_id)
            UPDATE public.vm_pool_leases l SET vm_state = CASE WHEN wanted THEN 'pending' ELSE 'absent' END,
                lease_id = CASE WHEN wanted THEN l.lease_id END, vm_token = NULL, vm_template = NULL, vm_revision = NULL,
                vm_memory = NULL, vm_created_at = NULL, vm_cloned_at = NULL, vm_clone_open = false, vm_task = NULL, vm_started_at = NULL,
                vm_ready = NULL, problem = NULL, problem_message = NULL
            FROM was WHERE l.vmid = was.vmid";
        self.change(sql!(vacate, slot.vmid, slot.vm_token, warning.map(storable))).await.map(drop)
    }
}
