//! Giving up on a VM, which both the job loop and the VM driver may have to.

use crate::fleet::Fleet;
use crate::model::reasons::Notice;
use crate::runtime::queue::Next;
use crate::runtime::reporter::Reporter;
use crate::store::slots::Discard;
use crate::store::{Leader, pools::Pool};
use anyhow::Result;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

#[derive(Clone)]
pub struct Discards {
    pub store: Leader,
    pub fleet: Arc<Fleet>,
    pub reporter: Reporter,
}

impl Discards {
    pub async fn discard(&self, pool: &Pool, vmid: i32, token: Option<Uuid>, why: &Discard) -> Result<Next> {
        if why.spends {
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
}
