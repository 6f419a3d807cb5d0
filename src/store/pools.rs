//! The pool reconciler's transitions: the stored spec, which slots exist, and which warm VMs are to go.

use super::change::Change;
use super::{Leader, Result};
use crate::api::containment::{Holds, Isolation};
use crate::api::network::PrivateNetwork;
use crate::api::pool::{TemplateBuild, VmidRange};
use crate::api::sharing::{Autoscale, NamespaceUse, NodeUse};
use crate::model::fair_share::Shares;
use crate::model::isolation;
use crate::model::reasons::{Obstacle, PoolFault};
use crate::model::work_folder::WorkFolder;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{query, query_scalar};
use std::collections::{BTreeMap, BTreeSet};
use uuid::Uuid;

/// The stored copy of a pool's spec, with what the controller has worked out from it.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Pool {
    pub uid: Uuid,
    pub name: String,
    pub guest_type: String,
    pub vmid_min: i32,
    pub vmid_max: i32,
    pub stale_seconds: i32,
    pub namespaces: Option<Vec<String>>,
    pub paused: bool,
    pub deleting: bool,
    pub not_ready: Option<PoolFault>,
    /// Why the pool's VMs repeatedly fail to come up. The pool goes on trying.
    pub trouble: Option<PoolFault>,
    pub revision: String,
    pub recipe: Recipe,
}

impl Pool {
    pub fn range(&self) -> VmidRange {
        VmidRange { min: self.vmid_min, max: self.vmid_max }
    }

    /// Returns the isolation rule for the VM of `lease`, which has these VLANs. The lease that was granted `unchecked` is
    /// spared the default rule, so that it can finish.
    pub fn isolation_of(&self, lease: Option<Uuid>, unchecked: Option<Uuid>, vlans: &[i32]) -> Option<Isolation> {
        let rule = self.recipe.isolation.clone().or((lease.is_none() || lease != unchecked).then(Isolation::default));
        rule.map(|rule| isolation::with_vlans(rule, vlans))
    }

    /// Returns each template once.
    pub fn templates(&self) -> Vec<TemplateBuild> {
        distinct_templates(&self.recipe.templates)
    }

    pub fn private_network(&self) -> Option<&PrivateNetwork> {
        self.recipe.isolation.as_ref()?.private.as_ref()
    }
}

pub fn distinct_templates(of_nodes: &BTreeMap<String, TemplateBuild>) -> Vec<TemplateBuild> {
    BTreeSet::from_iter(of_nodes.values().cloned()).into_iter().collect()
}

/// How to make a VM. A field that is added needs a default, since recipes outlive releases.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Recipe {
    pub secret: String,
    pub name_prefix: String,
    pub resource_pool: Option<String>,
    pub max_operations: i32,
    pub wait_for_agent: bool,
    pub wait_for_address: bool,
    pub ready_timeout_seconds: i32,
    pub sources: Vec<Source>,
    /// The template of each node, as it was last seen. It is still known while its node is down.
    #[serde(default)]
    pub templates: BTreeMap<String, TemplateBuild>,
    #[serde(rename = "workplace")]
    pub work_folder: Option<WorkFolder>,
    pub disc_storage: Option<String>,
    pub user: Option<String>,
    pub isolation: Option<Isolation>,
    pub holds: Option<Holds>,
    /// How many VMs to make before any job asks.
    #[serde(default)]
    pub warm: usize,
    pub autoscale: Option<Autoscale>,
    pub shares: Option<Shares>,
    #[serde(default)]
    pub spare_storage_percent: i32,
    /// All the pool's nodes, including those that can take no VM just now.
    #[serde(default)]
    pub nodes: Vec<String>,
    /// The nodes that take no new VMs, including those in HA maintenance.
    #[serde(default)]
    pub paused_nodes: Vec<String>,
    /// The pools in `takeFrom`, each with the part of this pool's range that is still in its own range.
    #[serde(default)]
    pub givers: Vec<(String, Option<VmidRange>)>,
}

/// A node that can take a VM, and what to clone for it.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Source {
    pub node: String,
    pub template: i32,
    pub template_node: String,
    pub snapshot: Option<String>,
    #[serde(default)]
    pub fingerprint: String,
    pub memory: i64,
    /// The memory that must stay free on the node.
    #[serde(default)]
    pub spare_memory: i64,
    #[serde(default)]
    pub storages: Vec<String>,
    /// The nodes that can use the disks of a VM that is made here, this one among them.
    #[serde(default)]
    pub disk_nodes: Vec<String>,
}

impl Source {
    /// Returns the free memory that the node needs to take a VM.
    pub fn room(&self) -> i64 {
        self.memory.saturating_add(self.spare_memory)
    }
}

#[derive(Deserialize, Clone, Debug, Default)]
pub struct Counts {
    /// Slots that are not draining.
    pub slots: i32,
    /// Slots whose draining flag disagrees with the stored range.
    pub misplaced: i32,
    pub leased: i32,
    pub held: i32,
    pub free: i32,
    pub warm: i32,
    pub queued: i32,
    pub eligible: i32,
    pub oldest_wait: f64,
    pub cleaning: i32,
    pub draining: i32,
    pub outdated: i32,
    pub blocked: i32,
    pub blocked_slots: Vec<Blocked>,
    /// Spare VMs that a job could be given.
    pub spares: usize,
    /// Spare VMs that no job will be given.
    pub useless_spares: i32,
    /// Draining slots that have no lease and no VM of ours.
    pub drained: i32,
    pub discs: i32,
    pub free_vlans: Option<i32>,
    /// The other pools that still have slots in this pool's range, if this pool takes from any.
    pub lenders: Vec<String>,
    pub namespaces: Vec<NamespaceUse>,
    pub nodes: Vec<NodeUse>,
}

#[derive(Deserialize, Clone, Debug)]
pub struct Blocked {
    pub vmid: i32,
    pub reason: Obstacle,
    pub message: String,
}

/// Another pool that has slots in service between `min` and `max`.
#[derive(Deserialize)]
pub struct OverlappingPool {
    pub uid: Uuid,
    pub min: i32,
    pub max: i32,
}

impl Leader {
    pub async fn pool(&self, uid: Uuid) -> Result<Option<Pool>> {
        self.first(query_scalar!("SELECT to_json(p) FROM sandpool.pools p WHERE uid = $1", uid)).await
    }

    pub async fn pool_uids(&self) -> Result<Vec<Uuid>> {
        self.all(query_scalar!("SELECT to_json(uid) FROM sandpool.pools")).await
    }

    pub async fn save_pool(&self, pool: &Pool) -> Result<()> {
        let save = query! {"
            WITH vlans AS (
                INSERT INTO sandpool.vlans SELECT private ->> 'bridge', tag FROM jsonb_extract_path($1::jsonb, 'recipe', 'isolation', 'private') private,
                    generate_series((private #> '{vlans,min}')::integer, (private #> '{vlans,max}')::integer) tag ON CONFLICT DO NOTHING)
            INSERT INTO sandpool.pools AS p SELECT * FROM jsonb_populate_record(NULL::sandpool.pools, $1::jsonb)
            ON CONFLICT (uid) DO UPDATE SET
                (vmid_min, vmid_max, stale_seconds, namespaces, paused, deleting, not_ready, trouble, revision, recipe) =
                (excluded.vmid_min, excluded.vmid_max, excluded.stale_seconds, excluded.namespaces, excluded.paused,
                 excluded.deleting, excluded.not_ready, excluded.trouble, excluded.revision, excluded.recipe),
                stuck_since = CASE WHEN coalesce(excluded.not_ready, excluded.trouble) IS NOT NULL THEN coalesce(p.stuck_since, now()) END",
        json!(pool)};
        self.change_and_announce(save, Change::PoolSaved).await.map(drop)
    }

    /// Forgets a pool unless it has slots left. Returns whether it did.
    pub async fn forget_pool(&self, uid: Uuid) -> Result<bool> {
        let forget = query! {"DELETE FROM sandpool.pools WHERE uid = $1 AND NOT EXISTS (SELECT FROM public.vm_pool_leases WHERE pool_uid = $1)",
        uid};
        self.change(forget).await
    }

    pub async fn overlapping_pools(&self, uid: Uuid, min: i32, max: i32) -> Result<Vec<OverlappingPool>> {
        let overlapping_pools = query_scalar! {"
            SELECT json_build_object('uid', p.uid, 'min', min(vmid), 'max', max(vmid))
            FROM sandpool.pools p JOIN public.vm_pool_leases ON pool_uid = p.uid AND NOT draining
                 AND vmid BETWEEN greatest($2, vmid_min) AND least($3, vmid_max)
            WHERE p.uid <> $1 AND vmid_min <= $3 AND vmid_max >= $2 GROUP BY p.uid", uid, min, max};
        self.all(overlapping_pools).await
    }

    /// Marks the slots that have left the stored range as draining.
    pub async fn drain_slots(&self, uid: Uuid) -> Result<bool> {
        let drain = query! {"
            UPDATE public.vm_pool_leases SET draining = true WHERE vmid IN (
                SELECT vmid FROM public.vm_pool_leases l JOIN sandpool.pools p ON p.uid = pool_uid
                WHERE uid = $1 AND NOT draining AND (deleting OR vmid NOT BETWEEN vmid_min AND vmid_max)
                FOR UPDATE OF l SKIP LOCKED)", uid};
        self.change(drain).await
    }

    /// Takes every vmid in the pool's range, unless another pool has it as a slot or a giver still has it in its range.
    /// A row that SandGNAT has leased stays leased.
    pub async fn claim_slots(&self, pool: &Pool) -> Result<bool> {
        let withheld = pool.recipe.givers.iter().filter_map(|(_, range)| *range);
        let withheld = Vec::from_iter(withheld.map(|range| format!("[{},{}]", range.min, range.max)));
        let claim = query_scalar! {"
            WITH existing AS (
                UPDATE public.vm_pool_leases SET pool_uid = $1, draining = false,
                    guest_type = CASE status WHEN 'leased' THEN guest_type ELSE $4 END,
                    lease_id = CASE WHEN pool_uid IS NULL AND status = 'leased' THEN gen_random_uuid() ELSE lease_id END,
                    stale_seconds = CASE WHEN pool_uid IS NULL AND status = 'leased' THEN $5 ELSE stale_seconds END
                WHERE vmid IN (SELECT vmid FROM public.vm_pool_leases WHERE vmid BETWEEN $2 AND $3
                               AND ((pool_uid IS NULL AND NOT vmid <@ ANY ($6::text[]::int4range[])) OR (pool_uid = $1 AND draining)) FOR UPDATE SKIP LOCKED)
                RETURNING vmid),
            new AS (
                INSERT INTO public.vm_pool_leases (vmid, node, status, guest_type, pool_uid)
                SELECT id, '', 'released', $4, $1 FROM generate_series($2::integer, $3::integer) id
                WHERE id NOT IN (SELECT vmid FROM public.vm_pool_leases WHERE vmid BETWEEN $2 AND $3) AND NOT id <@ ANY ($6::text[]::int4range[])
                ON CONFLICT DO NOTHING RETURNING vmid)
            SELECT to_json(EXISTS (SELECT FROM existing) OR EXISTS (SELECT FROM new))",
        pool.uid, pool.vmid_min, pool.vmid_max, &pool.guest_type, pool.stale_seconds, &withheld};
        let claimed: bool = self.one(claim).await?;
        self.announce(claimed.then_some(Change::SlotsClaimed(pool.uid)));
        Ok(claimed)
    }

    /// Gives up the draining slots that have no lease and no VM of ours.
    pub async fn drop_clean_slots(&self, uid: Uuid) -> Result<bool> {
        let drop = query! {"
            DELETE FROM public.vm_pool_leases WHERE vmid IN (
                SELECT vmid FROM public.vm_pool_leases
                WHERE pool_uid = $1 AND draining AND status <> 'leased' AND vm_token IS NULL FOR UPDATE SKIP LOCKED)", uid};
        self.change_and_announce(drop, Change::SlotsGivenUp).await
    }

    /// Ends the controller's leases and gives up every slot, clean or not. Returns the vmids whose VMs may remain,
    /// which history records. Another writer's lease goes on, on a row outside any pool.
    pub async fn abandon(&self, pool: &Pool) -> Result<Vec<i32>> {
        let release = query_scalar! {"
            UPDATE public.vm_pool_leases l SET status = 'released', end_reason = 'LeaseReleased', end_message = 'its pool was abandoned'
            FROM sandpool.stages s WHERE pool_uid = $1 AND s.id = stage_id
            RETURNING json_build_object('pool_uid', $1::uuid, 'pool', $2::text, 'vmid', l.vmid, 'job_uid', job_uid, 'reason', 'LeaseReleased')",
        pool.uid, &pool.name};
        let ended = self.all(release).await?;
        self.announce(ended.into_iter().map(Change::LeaseEnded));
        let leave = query_scalar! {"
            WITH disowned AS (
                UPDATE public.vm_pool_leases SET pool_uid = NULL, draining = false, lease_id = NULL, stale_seconds = NULL
                WHERE pool_uid = $1 AND status = 'leased' AND stage_id IS NULL),
            dropped AS (DELETE FROM public.vm_pool_leases WHERE pool_uid = $1 AND status <> 'leased' RETURNING *)
            INSERT INTO sandpool.lease_history (lease_id, vmid, node, pool, guest_type, template_vmid, reason, message, granted_at)
            SELECT gen_random_uuid(), vmid, node, $2, guest_type, vm_template, 'Abandoned', problem_message, now()
            FROM dropped WHERE vm_token IS NOT NULL ORDER BY vmid RETURNING to_json(vmid)", pool.uid, &pool.name};
        let left = self.all(leave).await?;
        self.announce([Change::SlotsGivenUp]);
        Ok(left)
    }

    /// Retires the spare VMs that are outdated, draining or on a paused node, and the least ready of the others beyond `wanted`.
    pub async fn retire_spares(&self, pool: &Pool, wanted: usize) -> Result<bool> {
        let retire = query_scalar! {"
            WITH kept AS (
                SELECT vmid FROM public.vm_pool_leases WHERE pool_uid = $1 AND status <> 'leased'
                AND vm_state IN ('cloning', 'starting', 'ready') AND NOT draining AND vm_revision = $2 AND node <> ALL ($4)
                ORDER BY array_position('{ready,starting,cloning}', vm_state), vmid LIMIT $3)
            UPDATE public.vm_pool_leases SET vm_state = 'dirty' WHERE vmid IN (
                SELECT vmid FROM public.vm_pool_leases WHERE pool_uid = $1 AND status <> 'leased'
                AND vm_state IN ('cloning', 'starting', 'ready') AND vmid NOT IN (SELECT vmid FROM kept) FOR UPDATE SKIP LOCKED)
            RETURNING to_json(vmid)", pool.uid, &pool.revision, wanted as i64, &pool.recipe.paused_nodes[..]};
        let retired: Vec<i32> = self.all(retire).await?;
        self.announce(retired.iter().map(|&vmid| Change::VmDiscarded { pool: pool.uid, vmid }));
        Ok(!retired.is_empty())
    }

    /// Retires one spare VM so that its slot can be used on another node, unless a slot is about to be free anyway.
    pub async fn retire_one_spare(&self, pool: &Pool) -> Result<()> {
        let retire = query_scalar! {"
            UPDATE public.vm_pool_leases SET vm_state = 'dirty' WHERE vmid = (
                SELECT vmid FROM public.vm_pool_leases WHERE pool_uid = $1 AND status <> 'leased' AND vm_state IN ('cloning', 'starting', 'ready')
                AND NOT EXISTS (SELECT FROM public.vm_pool_leases WHERE pool_uid = $1 AND vm_state = 'dirty' AND problem IS NULL)
                LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING to_json(vmid)", pool.uid};
        let retired = self.first(retire).await?;
        self.announce(retired.map(|vmid| Change::VmDiscarded { pool: pool.uid, vmid }));
        Ok(())
    }

    pub async fn count(&self, uid: Uuid) -> Result<Counts> {
        let count = query_scalar! {"
            SELECT to_json(counts) FROM (
                SELECT slots.*, queue.*, (SELECT count(*) FROM sandpool.discs WHERE pool_uid = p.uid) AS discs,
                    CASE WHEN sandpool.private_bridge(recipe) IS NOT NULL THEN cardinality(sandpool.free_vlans(recipe, NULL)) END AS free_vlans,
                    (SELECT count(*) FROM public.vm_pool_leases JOIN sandpool.stages s ON s.id = stage_id
                     WHERE pool_uid = p.uid AND status = 'leased' AND s.state = 'ended' AND held_until IS NOT NULL) AS held,
                    array(SELECT DISTINCT other.name FROM public.vm_pool_leases JOIN sandpool.pools other ON other.uid = pool_uid
                          WHERE p.recipe -> 'givers' <> '[]' AND vmid BETWEEN p.vmid_min AND p.vmid_max AND pool_uid <> p.uid) AS lenders,
                    array(SELECT json_build_object('name', node, 'vms', count(*), 'leased', count(*) FILTER (WHERE status = 'leased'))
                          FROM public.vm_pool_leases WHERE pool_uid = p.uid AND vm_state <> 'absent' AND vm_token IS NOT NULL
                          GROUP BY node ORDER BY node) AS nodes,
                    array(SELECT json_build_object('name', name, 'leased', sum(leased), 'queued', sum(queued)) FROM (
                              SELECT vm_namespace AS name, 1 AS leased, 0 AS queued FROM public.vm_pool_leases
                              WHERE pool_uid = p.uid AND status = 'leased' AND stage_id IS NOT NULL
                              UNION ALL SELECT namespace, 0, 1 FROM sandpool.stages WHERE pool = p.name AND state = 'waiting' AND deferral IS NULL
                              UNION ALL SELECT namespace, 0, 1 FROM sandpool.stages WHERE pool = p.name AND state = 'waiting' AND deferral IS NOT NULL) uses
                          GROUP BY name ORDER BY sum(leased) DESC, sum(queued) DESC, name LIMIT 50) AS namespaces,
                    array(SELECT json_build_object('vmid', vmid, 'reason', problem, 'message', problem_message)
                          FROM public.vm_pool_leases WHERE pool_uid = p.uid AND vm_state <> 'absent'
                          AND vm_state IN ('dirty', 'blocked') AND problem IS NOT NULL ORDER BY vmid LIMIT 20) AS blocked_slots
                FROM sandpool.pools p,
                LATERAL (
                    SELECT count(*) FILTER (WHERE NOT draining) AS slots,
                        count(*) FILTER (WHERE draining <> (deleting OR vmid NOT BETWEEN vmid_min AND vmid_max)) AS misplaced,
                        count(*) FILTER (WHERE status = 'leased') AS leased,
                        count(*) FILTER (WHERE grantable) AS free,
                        count(*) FILTER (WHERE grantable AND vm_state = 'ready') AS warm,
                        count(*) FILTER (WHERE spare AND grantable) AS spares,
                        count(*) FILTER (WHERE spare AND NOT grantable) AS useless_spares,
                        count(*) FILTER (WHERE vm_state = 'dirty' AND problem IS NULL) AS cleaning,
                        count(*) FILTER (WHERE draining) AS draining,
                        count(*) FILTER (WHERE draining AND status <> 'leased' AND vm_token IS NULL) AS drained,
                        count(*) FILTER (WHERE vm_revision <> revision) AS outdated,
                        count(*) FILTER (WHERE vm_state IN ('dirty', 'blocked') AND problem IS NOT NULL) AS blocked
                    FROM public.vm_pool_leases, LATERAL (SELECT
                        status <> 'leased' AND vm_state IN ('cloning', 'starting', 'ready') AS spare,
                        status <> 'leased' AND NOT draining AND vm_state NOT IN ('dirty', 'blocked')
                            AND coalesce(vm_revision, revision) = revision
                               AND (vm_state = 'absent' OR NOT sandpool.is_paused(recipe, node)) AS grantable) slot
                    WHERE pool_uid = p.uid) slots,
                LATERAL (
                    SELECT count(*) AS queued, count(*) FILTER (WHERE deferral IS NULL) AS eligible,
                        coalesce(extract(epoch FROM now() - min(queued_at) FILTER (WHERE deferral IS NULL)), 0) AS oldest_wait
                    FROM (SELECT deferral, queued_at FROM sandpool.stages WHERE pool = p.name AND state = 'waiting' AND deferral IS NULL
                          UNION ALL
                          SELECT deferral, queued_at FROM sandpool.stages WHERE pool = p.name AND state = 'waiting' AND deferral IS NOT NULL) waiting) queue
                WHERE uid = $1) counts", uid};
        Ok(self.first(count).await?.unwrap_or_default())
    }
}
