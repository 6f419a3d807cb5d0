//! The VM driver: a task per vmid that clones, starts, checks, stops and destroys. It never reads a VmPool.

mod boot;
mod cleanup;
mod plan;
mod provision;

use super::context::Context;
use super::lock;
use super::ownership::{Found, inspect};
use super::queue::Next;
use crate::fleet::health::Step;
use crate::proxmox::{self, Cause, Client};
use crate::store::pools::Pool;
use crate::store::slots::{Discard, Slot, VmState};
use anyhow::Result;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use uuid::Uuid;

/// The slot has changed, so look at it again.
const AGAIN: Next = Ok(Some(Duration::ZERO));

pub struct Driver {
    ctx: Arc<Context>,
    /// Each pool's limit on clones and destroys. First come, first served, so neither starves the other.
    operations: Mutex<HashMap<Uuid, (i32, Arc<Semaphore>)>>,
    /// Held from counting the nodes' memory until the choice is recorded.
    placing: tokio::sync::Mutex<()>,
    /// When each node last failed to answer. The inventory takes a while to notice.
    silent_nodes: Mutex<HashMap<String, Instant>>,
}

impl Driver {
    pub fn new(ctx: Arc<Context>) -> Self {
        Self { ctx, operations: Mutex::default(), placing: Default::default(), silent_nodes: Mutex::default() }
    }

    pub async fn drive(self: Arc<Self>, vmid: i32, failures: u32) -> Next {
        let suspect = self.ctx.take_suspicion(vmid);
        loop {
            let Some(slot) = self.ctx.store.slot(vmid).await? else { return Ok(None) };
            let next = match slot.vm_state {
                VmState::Pending => self.clone_vm(&slot).await,
                VmState::Cloning => self.resume_clone(&slot).await,
                VmState::Starting => self.boot(&slot).await,
                VmState::Dirty | VmState::Blocked => self.clean(&slot, failures).await,
                // Another writer's lease comes with a VM that is none of our business.
                VmState::Absent if suspect && !slot.leased => self.verify(&slot).await,
                VmState::Ready if suspect => self.verify(&slot).await,
                VmState::Absent | VmState::Ready => Ok(None),
            };
            if !matches!(next, Ok(Some(Duration::ZERO))) {
                return next;
            }
        }
    }

    /// Checks that a settled slot holds what the database says.
    async fn verify(&self, slot: &Slot) -> Next {
        let connection = self.ctx.proxmox.get(&slot.pool.recipe.secret).await?;
        let own = match self.inspect(&connection.client, slot).await {
            Err(error) if slot.vm_state == VmState::Ready && !slot.handed_over => {
                return self.lost_contact(slot, error).await;
            }
            Ok(Found::Nothing) if slot.vm_state == VmState::Absent => return Ok(None),
            Ok(Found::Hidden) if slot.handed_over => return Ok(None),
            found => match found?.expect(slot.vmid, slot.vm_token) {
                Ok(own) => own,
                Err(why) => return self.discard(slot, &why).await,
            },
        };
        if own.vm.node != slot.node {
            self.ctx.store.relocate(slot, &own.vm.node).await?;
            slot.job_uid.into_iter().for_each(|uid| self.ctx.job_queue.wake(uid));
        }
        let unfit = !slot.leased && (own.marker.job.is_some() || !connection.client.is_running(&own.vm).await?);
        // Conditional, since a job may have been handed the VM meanwhile.
        if unfit && self.ctx.store.retire_spare(slot).await? {
            self.ctx.pool_queue.wake(slot.pool.uid);
            return AGAIN;
        }
        Ok(None)
    }

    async fn inspect(&self, client: &Client, slot: &Slot) -> proxmox::Result<Found> {
        inspect(client, self.ctx.installation, slot.vmid, if slot.vm_token.is_some() { &slot.node } else { "" }).await
    }

    async fn discard(&self, slot: &Slot, why: &Discard) -> Next {
        self.ctx.discard(&slot.pool, slot.vmid, slot.vm_token, why).await?;
        // Not at once: if the discard did not apply, another writer has the slot, and a loop would spin.
        Ok(Some(Duration::from_millis(1)))
    }

    /// A job does not wait for a node that is down, but for a Proxmox that is.
    async fn lost_contact(&self, slot: &Slot, error: proxmox::Error) -> Next {
        if !error.is(Cause::NodeDown) {
            return Err(error.into());
        }
        self.shun(slot.pool.uid, &slot.node);
        let why = Discard { unused_only: true, ..Discard::because(format!("node {} is down", slot.node)) };
        self.discard(slot, &why).await
    }

    /// A step has failed through no fault of the VM's, which is kept for another try.
    async fn held_up(&self, slot: &Slot, step: Step, error: proxmox::Error) -> Next {
        if !error.is(Cause::NodeDown) {
            self.ctx.health.failed(slot.pool.uid, step, &slot.node, &error);
            self.ctx.pool_queue.wake(slot.pool.uid);
        }
        self.lost_contact(slot, error).await
    }

    fn shun(&self, pool_uid: Uuid, node: &str) {
        lock(&self.silent_nodes).insert(node.into(), Instant::now());
        self.ctx.survey_queue.wake(pool_uid);
    }

    fn operations(&self, pool: &Pool) -> Arc<Semaphore> {
        let limit = pool.recipe.max_operations;
        let mut operations = lock(&self.operations);
        operations
            .retain(|uid, (size, semaphore)| Arc::strong_count(semaphore) > 1 && (*uid != pool.uid || *size == limit));
        operations.entry(pool.uid).or_insert_with(|| (limit, Arc::new(Semaphore::new(limit.max(1) as usize)))).1.clone()
    }

    async fn operation(&self, pool: &Pool) -> Result<OwnedSemaphorePermit> {
        Ok(self.operations(pool).acquire_owned().await?)
    }

    async fn offer_room(&self) -> Result<()> {
        self.ctx.store.first_without_room().await?.into_iter().for_each(|vmid| self.ctx.vm_queue.wake(vmid));
        Ok(())
    }
}
