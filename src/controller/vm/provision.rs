//! Takes a slot from the scheduler's order to a cloned VM.

use super::Driver;
use super::plan::{self, Blame};
use crate::controller::orders::Order;
use crate::fleet::health::Activity;
use crate::fleet::operations::Permit;
use crate::model::marker::Marker;
use crate::proxmox::ownership::Found;
use crate::proxmox::{self, Cause, Client, Delivery, Error};
use crate::proxmox::{Vm, qemu::CloneOrder};
use crate::runtime::queue::Next;
use crate::store::pools::Source;
use crate::store::slots::Slot;
use anyhow::Result;
use std::time::Instant;

impl Driver {
    pub(super) async fn clone_vm(&self, slot: &Slot, Order { source, permit }: Order) -> Result<Next> {
        let connection = match self.connection(slot).await {
            Ok(connection) => connection,
            Err(error) => return self.clone_failed(slot, Error::not_sent(error)).await,
        };
        let client = &connection.client;
        let occupant = match client.seems_free(slot.vmid).await {
            Ok(true) => Found::Nothing,
            Ok(false) => {
                client.inspect(self.ctx.fleet.installation, slot.vmid, None, "").await.unwrap_or(Found::Hidden)
            }
            Err(error) => return self.clone_failed(slot, error.before_the_call()).await,
        };
        if let Some(why) = plan::occupied(slot, occupant) {
            return self.discard(slot, &why).await;
        }
        match self.ask_for_clone(client, slot, &source).await {
            Ok(task) => {
                self.ctx.store.track_clone(slot, Some(&task)).await?;
                self.await_clone(client, slot, &task, permit).await
            }
            Err(error) => self.clone_failed(slot, error).await,
        }
    }

    pub(super) async fn ask_for_clone(&self, client: &Client, slot: &Slot, source: &Source) -> proxmox::Result<String> {
        let token = slot.vm_token.unwrap_or_default();
        let marker = Marker { installation: self.ctx.fleet.installation, vmid: slot.vmid, token, ..Marker::default() };
        let order = CloneOrder {
            target: &Vm { node: source.node.clone(), vmid: slot.vmid },
            snapshot: source.snapshot.as_deref(),
            name: &format!("{}-{}", slot.pool.recipe.name_prefix, slot.vmid),
            description: &marker.to_string(),
            resource_pool: slot.pool.recipe.resource_pool.as_deref(),
        };
        client.clone_vm(&Vm { node: source.template_node.clone(), vmid: source.template }, &order).await
    }

    /// Takes up a clone that an error or another leader left.
    pub(super) async fn resume_clone(&self, slot: &Slot, task: &str) -> Result<Next> {
        let permit = self.ctx.fleet.operations.of(&slot.pool).acquire().await;
        self.await_clone(&self.connection(slot).await?.client, slot, task, permit).await
    }

    async fn await_clone(&self, client: &Client, slot: &Slot, task: &str, permit: Permit) -> Result<Next> {
        match client.finish(task).await {
            Ok(()) => drop(permit),
            Err(error) if error.is(Cause::TaskUnknown) => {
                self.ctx.store.track_clone(slot, None).await?;
                return Ok(Next::Again);
            }
            Err(error) if error.delivery == Delivery::TaskFailed => return self.clone_failed(slot, error).await,
            Err(error) => return self.lost_contact(slot, error).await,
        }
        self.ctx.fleet.health.worked(slot.pool.uid, Activity::Clone, &slot.node);
        // The end of the clone is recorded together with the start. Until then, the task can be asked again.
        let slot = Slot { cloned: Some(Instant::now()), ..slot.clone() };
        let next = self.boot(&slot, false).await;
        if !matches!(next, Ok(Next::Idle)) {
            self.ctx.store.close_clone(&slot, true).await?;
        }
        next
    }

    async fn clone_failed(&self, slot: &Slot, error: Error) -> Result<Next> {
        let (why, blame) = plan::clone_failed(slot, &error);
        if matches!(blame, Blame::Storage | Blame::Proxmox) {
            self.note_failure(slot, Activity::Clone, &error);
        }
        if blame == Blame::Node || error.delivery == Delivery::Unknown {
            self.avoid(slot);
        }
        // A storage failure rests only its own node, so the pool does not back off for one.
        if matches!(blame, Blame::Node | Blame::Proxmox) {
            self.ctx.fleet.health.back_off(slot.pool.uid, &why.message);
        }
        if error.delivery == Delivery::TaskFailed {
            self.ctx.store.close_clone(slot, false).await?;
        }
        self.discard(slot, &why).await
    }
}
