//! The VM driver: a task per vmid that clones, starts, checks, stops and destroys. It never reads a VmPool.

mod boot;
mod cleanup;
mod plan;
mod provision;

pub use plan::Timers;

use super::discards::Discards;
use super::orders::Orders;
use crate::fleet::connections::Connection;
use crate::fleet::health::Step;
use crate::fleet::ownership::{Found, Own, inspect};
use crate::fleet::{Fleet, containment};
use crate::proxmox::{self, Cause, Client};
use crate::runtime::metrics::Metrics;
use crate::runtime::queue::Next;
use crate::runtime::reporter::Reporter;
use crate::runtime::wakeups::Wakeups;
use crate::store::Leader;
use crate::store::slots::{Discard, Slot};
use anyhow::Result;
use plan::{Check, Work};
use std::sync::Arc;

pub struct Driver {
    pub store: Leader,
    pub fleet: Arc<Fleet>,
    pub wakeups: Arc<Wakeups>,
    pub reporter: Reporter,
    pub metrics: Arc<Metrics>,
    pub discards: Discards,
    pub orders: Arc<Orders>,
    pub timers: Timers,
}

impl Driver {
    pub async fn drive(self: Arc<Self>, vmid: i32, failures: u32) -> Result<Next> {
        let (suspect, mut known) = (self.wakeups.take_suspicion(vmid), self.orders.slot(vmid));
        let mut named = false;
        loop {
            let slot = match known.take() {
                None => self.store.slot(vmid).await?,
                known => known,
            };
            let Some(slot) = slot else { return Ok(Next::Idle) };
            if !std::mem::replace(&mut named, true) {
                tracing::Span::current().record("pool", &slot.pool.name).record("vmid", vmid);
            }
            let next = match plan::work(&slot, suspect, self.orders.take(&slot)) {
                Work::Clone(order) => self.clone_vm(&slot, order).await?,
                Work::AwaitClone(task) => self.resume_clone(&slot, task).await?,
                Work::Discard(why) => self.discard(&slot, &why).await?,
                Work::Boot => self.boot(&slot, suspect).await?,
                Work::Clean => self.clean(&slot, failures).await?,
                Work::Verify => self.verify(&slot).await?,
                Work::Rest => Next::Idle,
            };
            if next != Next::Again {
                return Ok(next);
            }
        }
    }

    /// Checks that a settled slot holds what the database says.
    async fn verify(&self, slot: &Slot) -> Result<Next> {
        let connection = self.connection(slot).await?;
        let found = match self.inspect(&connection.client, slot).await {
            Err(error) if slot.vm_token.is_some() && !slot.handed_over => return self.lost_contact(slot, error).await,
            found => found?,
        };
        let own = match plan::check(slot, found) {
            Check::Sound => return Ok(Next::Idle),
            Check::Discard(why) => return self.discard(slot, &why).await,
            Check::Ours(own) => own,
        };
        if let Some(why) = self.breach(&connection.client, slot, &own).await? {
            return self.discard(slot, &why).await;
        }
        if own.vm.node != slot.node {
            self.store.relocate(slot, &own.vm.node).await?;
        }
        let unfit = !slot.leased && (own.marker.job.is_some() || !connection.client.is_running(&own.vm).await?);
        // Conditional, since a job may have been handed the VM meanwhile.
        Ok(if unfit && self.store.retire_spare(slot).await? { Next::Again } else { Next::Idle })
    }

    async fn breach(&self, client: &Client, slot: &Slot, own: &Own) -> proxmox::Result<Option<Discard>> {
        let Some(rule) = slot.pool.isolation_of(slot.lease_id, slot.unchecked_lease) else { return Ok(None) };
        let breach = containment::breach(client, &rule, &own.vm).await?;
        // A VM that is in breach from the start would otherwise be cloned again for ever.
        Ok(breach.map(|breach| Discard { spends: slot.vm_ready.is_none(), ..Discard::breaching(slot.vmid, &breach) }))
    }

    async fn connection(&self, slot: &Slot) -> Result<Arc<Connection>> {
        Ok(self.fleet.connections.get(&slot.pool.recipe.secret).await?)
    }

    async fn inspect(&self, client: &Client, slot: &Slot) -> proxmox::Result<Found> {
        inspect(client, self.fleet.installation, slot.vmid, if slot.vm_token.is_some() { &slot.node } else { "" }).await
    }

    async fn discard(&self, slot: &Slot, why: &Discard) -> Result<Next> {
        self.discards.discard(&slot.pool, slot.vmid, slot.vm_token, why).await
    }

    /// A job does not wait for a node that is down, but for a Proxmox that is.
    async fn lost_contact(&self, slot: &Slot, error: proxmox::Error) -> Result<Next> {
        if !error.is(Cause::NodeDown) {
            return Err(error.into());
        }
        self.shun(slot);
        let why = Discard { unused_only: true, ..Discard::because(format!("node {} is down", slot.node)) };
        self.discard(slot, &why).await
    }

    /// A step has failed through no fault of the VM's, which is kept for another try.
    async fn held_up(&self, slot: &Slot, step: Step, error: proxmox::Error) -> Result<Next> {
        if !error.is(Cause::NodeDown) {
            self.note_failure(slot, step, &error);
        }
        self.lost_contact(slot, error).await
    }

    fn note_failure(&self, slot: &Slot, step: Step, error: &proxmox::Error) {
        self.fleet.health.failed(slot.pool.uid, step, &slot.node, error);
        self.wakeups.recount(slot.pool.uid);
    }

    fn shun(&self, slot: &Slot) {
        self.fleet.health.shun(&slot.node);
        self.wakeups.surveys.wake(slot.pool.uid);
    }
}
