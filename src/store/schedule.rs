//! The scheduler's view of the queues, and its one transition.

use super::change::Change;
use super::pools::{Pool, Source};
use super::slots::{Slot, VmState};
use super::{Leader, Result};
use crate::model::fair_share::Standing;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::query_scalar;
use uuid::Uuid;

/// How many waiting stages, empty slots and free tags of each pool are looked at in one go.
pub const DEPTH: usize = 16;
/// For a pool with fair share: how many namespaces are looked at in one go, and how many stages of each.
pub const SHARED_DEPTH: usize = DEPTH / 4;

#[derive(Deserialize, Clone, Debug, Default)]
pub struct Queues {
    /// A queue for each pool that may grant.
    pub pools: Vec<PoolQueue>,
    /// The VMs that take nodes' memory. The list is left empty unless some pool has use for a clone.
    pub placed: Vec<Placed>,
}

#[derive(Deserialize, Clone, Debug, Default)]
pub struct PoolQueue {
    pub pool: Pool,
    /// The first eligible stages of jobs that have a stopped or a kept VM. They may be in `front` or in `tenants` as well.
    pub continuing: Vec<QueuedStage>,
    /// The first eligible stages, in order. For a pool that shares, the planner takes them from `tenants`.
    pub front: Vec<QueuedStage>,
    pub tenants: Option<Tenants>,
    /// The node of each spare VM, ready or on its way. The readiest come first.
    pub spares: Vec<String>,
    pub empty: usize,
    /// The first free tags of a pool that has a private network.
    pub free_vlans: Vec<i32>,
}

#[derive(Deserialize, Clone, Debug, Default)]
pub struct QueuedStage {
    pub id: i64,
    pub priority: i32,
    pub created_at: Timestamp,
    pub arrival: i64,
    pub namespace: String,
    /// The only nodes that will do, for a stage that shares disks with another.
    pub nodes: Option<Vec<String>>,
    /// Whether the stage has claims that do not fit beside those of the jobs that have begun.
    #[serde(default)]
    pub is_crowded_out: bool,
    /// Whether the stage's job has had a VM kept or stopped.
    #[serde(default)]
    pub is_continuing: bool,
    /// If the stage's VM is to be kept or stopped, the other pools in which its job will then go first.
    pub retains_for: Option<Vec<String>>,
    pub gateway_pool: Option<String>,
    /// Whether the stage has a gateway, and is due to be deferred.
    #[serde(default)]
    pub is_ineligible: bool,
}

#[derive(Deserialize, Clone, Debug, Default)]
pub struct Tenants {
    pub next: Vec<Tenant>,
    /// The namespaces that are at their `max`, whether or not they have a stage waiting.
    pub at_max: Vec<String>,
}

#[derive(Deserialize, Clone, Debug, Default)]
pub struct Tenant {
    pub namespace: String,
    pub standing: Standing,
    pub front: Vec<QueuedStage>,
}

/// A VM of ours that takes, or is about to take, a node's memory.
#[derive(Deserialize, Clone, Debug, Default)]
pub struct Placed {
    pub vmid: i32,
    pub node: String,
    pub memory: i64,
    /// Whether a job has or had the VM, so that it will be destroyed in due course.
    pub used: bool,
    /// The seconds since the VM started.
    pub age: f64,
}

/// One decision of the scheduler. A clone for no stage becomes a spare.
#[derive(Serialize)]
pub struct Decision<'a> {
    pub stage: Option<i64>,
    /// No spare is cloned for a pool that has this many.
    pub spares_wanted: usize,
    #[serde(flatten)]
    pub vm: Choice<'a>,
    pub gateway: Option<Choice<'a>>,
}

/// A VM of a pool on a node: a clone, or else a spare.
#[derive(Serialize)]
pub struct Choice<'a> {
    pub pool: Uuid,
    pub revision: &'a str,
    pub node: &'a str,
    pub clone: Option<CloneIntent<'a>>,
}

#[derive(Serialize)]
pub struct CloneIntent<'a> {
    pub token: Uuid,
    pub source: &'a Source,
    pub vlan: Option<i32>,
}

#[derive(Deserialize, Debug)]
#[serde(rename_all = "lowercase")]
pub enum Applied {
    Slot(Box<Slot>),
    Deferred(Uuid),
}

impl Leader {
    pub async fn queues(&self) -> Result<Queues> {
        self.one(query_scalar!("SELECT sandpool.queues($1)", DEPTH as i32)).await
    }

    /// Commits the decisions together. The result has a slot for each VM, but none for a decision that no longer applies.
    pub async fn carry_out(&self, decisions: &[Decision<'_>]) -> Result<Vec<Applied>> {
        let each = query_scalar! {"SELECT sandpool.carry_out(decision) FROM jsonb_array_elements($1) decision", json!(decisions)};
        let done: Vec<Applied> = self.all(each).await?;
        self.announce(done.iter().map(|done| match done {
            Applied::Deferred(job) => Change::Deferred(*job),
            Applied::Slot(slot) => Change::Granted {
                pool: slot.pool.uid,
                vmid: slot.vmid,
                job: slot.job_uid,
                ready: slot.vm_state == VmState::Ready,
            },
        }));
        Ok(done)
    }
}
