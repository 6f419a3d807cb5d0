//! The VM loop has a task per vmid that clones, starts, checks, stops and destroys. It works from the stored copy of a
//! pool's spec, and never reads a VmPool.
//!
//! ```text
//! Absent ─▶ Cloning ─▶ Starting ─▶ Ready ─▶ Dirty ─▶ Absent
//!      an order  │         │         │        ▲ stop and destroy
//!                └─────────┴─────────┴────────┘
//!                the VM fails, its lease ends, or it is a spare that is no longer wanted
//!
//! any state ─▶ Blocked ─▶ Absent    a foreign guest, a stuck lock or a leftover volume is in the way, until it goes
//! ```
//!
//! A clone that was never made leaves nothing to destroy. A Ready VM goes back to Starting if its job needs the agent.
//! `plan.rs` picks the work. `provision.rs` does it for Cloning, `boot.rs` for Starting, and `cleanup.rs` for Dirty
//! and Blocked.

mod boot;
mod cleanup;
mod plan;
mod provision;

use super::context::Context;
use crate::fleet::connections::Connection;
use crate::fleet::containment;
use crate::fleet::health::Activity;
use crate::proxmox::ownership::{Found, OwnedVm};
use crate::proxmox::{self, Cause, Client};
use crate::runtime::queue::Next;
use crate::store::slots::{Discard, Slot};
use anyhow::Result;
use plan::{Check, Work};
use std::sync::Arc;

pub struct Driver {
    pub ctx: Arc<Context>,
}

impl Driver {
    /// Works on one slot until it has to wait. `failures` counts the passes in a row that have failed.
    pub async fn drive(self: Arc<Self>, vmid: i32, failures: u32) -> Result<Next> {
        let (suspect, mut known) = (self.ctx.wakeups.take_suspicion(vmid), self.ctx.orders.slot(vmid));
        let mut named = false;
        loop {
            let slot = match known.take() {
                None => self.ctx.store.slot(vmid).await?,
                known => known,
            };
            let Some(slot) = slot else { return Ok(Next::Idle) };
            if !std::mem::replace(&mut named, true) {
                tracing::Span::current().record("pool", &slot.pool.name).record("vmid", vmid);
            }
            let next = match plan::work(&slot, suspect, self.ctx.orders.take(&slot)) {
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

    /// Checks that Proxmox has on a settled slot's vmid what the database says.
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
            // The VM may have become a gateway, and been moved to its stage's VLAN, since the slot was read.
            let has_moved = self.ctx.store.slot(slot.vmid).await?.is_some_and(|now| now.vm_vlans != slot.vm_vlans);
            return if has_moved { Ok(Next::Again) } else { self.discard(slot, &why).await };
        }
        if own.vm.node != slot.node {
            self.ctx.store.relocate(slot, &own.vm.node).await?;
        }
        let unfit = !slot.leased && (own.marker.job.is_some() || !connection.client.is_running(&own.vm).await?);
        // The store retires the VM only if it is still a spare, since a job may have been handed it meanwhile.
        Ok(if unfit && self.ctx.store.retire_spare(slot).await? { Next::Again } else { Next::Idle })
    }

    /// Returns the reason to discard a VM, if it breaks its pool's isolation rule.
    async fn breach(&self, client: &Client, slot: &Slot, own: &OwnedVm) -> proxmox::Result<Option<Discard>> {
        let Some(rule) = slot.pool.isolation_of(slot.lease_id, slot.unchecked_lease, &slot.vm_vlans) else {
            return Ok(None);
        };
        let breach = containment::breach(client, &rule, &own.vm).await?;
        // A VM that is in breach from the start would otherwise be cloned again for ever.
        Ok(breach
            .map(|breach| Discard { costs_a_try: slot.vm_ready.is_none(), ..Discard::breaching(slot.vmid, &breach) }))
    }

    async fn connection(&self, slot: &Slot) -> Result<Arc<Connection>> {
        Ok(self.ctx.fleet.connections.get(&slot.pool.recipe.secret).await?)
    }

    async fn inspect(&self, client: &Client, slot: &Slot) -> proxmox::Result<Found> {
        let node = if slot.vm_token.is_some() { &slot.node } else { "" };
        client.inspect(self.ctx.fleet.installation, slot.vmid, slot.vm_token, node).await
    }

    async fn discard(&self, slot: &Slot, why: &Discard) -> Result<Next> {
        self.ctx.discard(&slot.pool, slot.vmid, slot.vm_token, why).await
    }

    /// Handles a failed call. An unused VM on a node that is down is discarded, so that no job waits for that node.
    /// Any other error is returned for a retry, since jobs do wait for a Proxmox that is down.
    async fn lost_contact(&self, slot: &Slot, error: proxmox::Error) -> Result<Next> {
        if !error.is(Cause::NodeDown) {
            return Err(error.into());
        }
        self.avoid(slot);
        let why = Discard { unused_only: true, ..Discard::because(format!("node {} is down", slot.node)) };
        self.discard(slot, &why).await
    }

    /// Handles a step that failed through no fault of the VM's. The VM gets another try, unless its node is down.
    async fn delayed(&self, slot: &Slot, activity: Activity, error: proxmox::Error) -> Result<Next> {
        if !error.is(Cause::NodeDown) {
            self.note_failure(slot, activity, &error);
        }
        self.lost_contact(slot, error).await
    }

    fn note_failure(&self, slot: &Slot, activity: Activity, error: &proxmox::Error) {
        self.ctx.fleet.health.failed(slot.pool.uid, activity, &slot.node, error);
        self.ctx.wakeups.recount(slot.pool.uid);
    }

    fn avoid(&self, slot: &Slot) {
        self.ctx.fleet.health.avoid(&slot.node);
        self.ctx.wakeups.surveys.wake(slot.pool.uid);
    }
}
