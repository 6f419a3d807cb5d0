//! What a transition has changed. `runtime::wakeups` decides whom that concerns.

use serde::Deserialize;
use uuid::Uuid;

#[derive(Debug, PartialEq)]
pub enum Change {
    PoolSaved,
    SlotsClaimed(Uuid),
    /// A pool has given up slots, whose vmids other pools may be waiting for.
    SlotsGivenUp,
    /// A stage has joined the queue of the pool of this name, or moved in it.
    Queued(String),
    /// Only the counts of the pool of this name have changed.
    Recount(String),
    /// The scheduler has found that this job is not eligible.
    Deferred(Uuid),
    /// A slot has been given to a job, or to a warm VM.
    Granted {
        pool: Uuid,
        vmid: i32,
        job: Option<Uuid>,
        ready: bool,
    },
    /// A stage has been given a warm VM as it was queued, and not by the scheduler.
    SpareTaken {
        pool: Uuid,
        vmid: i32,
        ready: bool,
    },
    /// A VM has become ready, has moved, or has met an obstacle.
    VmChanged {
        pool: Uuid,
        job: Option<Uuid>,
    },
    /// A VM has been given up. Its stage, if it had one, may be in the queue again.
    VmDiscarded {
        pool: Uuid,
        vmid: i32,
    },
    SlotEmptied(Uuid),
    LeaseEnded(EndedLease),
    DiscUnused(Uuid),
}

/// A lease that has just ended.
#[derive(Deserialize, Debug, PartialEq)]
pub struct EndedLease {
    pub pool_uid: Uuid,
    pub pool: String,
    pub vmid: i32,
    /// The job that had the lease. It is unset if the job itself ended the lease.
    pub job_uid: Option<Uuid>,
    pub reason: String,
}

/// What another database session has done, as PostgreSQL's NOTIFY reports it.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Notification {
    LeaseEnded(EndedLease),
    ConsoleOpened { console_of: Uuid },
    ErasureRequested { erasure_in: String },
}
