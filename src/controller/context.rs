//! What all the loops of one term of leadership share.

use super::limits::Limits;
use super::orders::Orders;
use crate::file_store::{self, FileStore};
use crate::fleet::Fleet;
use crate::model::reasons::{Notice, Wait};
use crate::runtime::metrics::Metrics;
use crate::runtime::objects::Objects;
use crate::runtime::queue::Next;
use crate::runtime::reporter::Reporter;
use crate::runtime::wakeups::Wakeups;
use crate::store::slots::Discard;
use crate::store::{Leader, pools::Pool};
use anyhow::Result;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

pub struct Context {
    pub store: Leader,
    pub file_store: FileStore,
    pub fleet: Fleet,
    pub objects: Arc<Objects>,
    pub wakeups: Arc<Wakeups>,
    pub reporter: Reporter,
    pub metrics: Arc<Metrics>,
    pub limits: Limits,
    pub orders: Orders,
    pub timers: Timers,
}

#[derive(Clone, Copy)]
pub struct Timers {
    /// How often every pool, unsettled slot and open job is looked at again, in case a wake-up was lost.
    pub resync: Duration,
    /// How long a clone or an upload whose reply was lost may take to appear.
    pub clone_settle: Duration,
    /// How long a vmid rests between the stop of its last VM and the start of its next.
    pub vmid_rest: Duration,
}

impl Context {
    /// Gives up on a VM, and logs or posts the reason. Both the job loop and the VM loop call this.
    pub async fn discard(&self, pool: &Pool, vmid: i32, token: Option<Uuid>, why: &Discard) -> Result<Next> {
        if why.costs_a_try {
            self.fleet.health.back_off(pool.uid, &why.message);
        }
        if !self.store.discard(vmid, token, why, self.fleet.health.pool_rest(pool.uid)).await? {
            // Someone else has changed the slot.
            return Ok(Next::After(Duration::from_millis(50)));
        }
        match (why.blocks, &why.adopts) {
            (Some(obstacle), _) => self.reporter.warn_of_pool(pool, obstacle, &why.message),
            (None, Some(_)) => self.reporter.warn_of_pool(pool, Notice::LeakedVm, &why.message),
            (None, None) if why.breach => self.reporter.warn_of_pool(pool, Notice::IsolationBroken, &why.message),
            (None, None) => tracing::info!(vmid, "giving up on a VM: {}", why.message),
        }
        Ok(Next::Again)
    }

    /// Makes the jobs that need the file store wait, until the garbage collector finds that it works again.
    pub async fn file_store_failed(&self, error: &file_store::Error) -> Result<()> {
        tracing::warn!("{error}");
        let is_absent = matches!(error, file_store::Error::NotConfigured);
        let fault = if is_absent { Wait::FilesNotConfigured } else { Wait::FilesUnavailable };
        Ok(self.store.set_file_store_fault(Some(fault)).await.map(drop)?)
    }
}
