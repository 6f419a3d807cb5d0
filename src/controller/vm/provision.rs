//! From a wanted VM to one that exists: place and clone.

use super::{AGAIN, Driver, plan};
use crate::controller::connections::Connection;
use crate::controller::ownership::{Found, Marker};
use crate::controller::queue::Next;
use crate::controller::{between, lock};
use crate::fleet::health::Step;
use crate::proxmox::qemu::{CloneOrder, Vm};
use crate::proxmox::{self, Cause, Class, Client, Error, Fate};
use crate::store::pools::Source;
use crate::store::slots::{Discard, LEFTOVER_VOLUME, Slot, VmState};
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;
use uuid::Uuid;

impl Driver {
    pub(super) async fn clone_vm(&self, slot: &Slot) -> Next {
        let (_operation, slot) = match self.operations(&slot.pool).try_acquire_owned() {
            Ok(operation) => (operation, Some(slot.clone())),
            // The wait may be long, and the slot may change meanwhile.
            Err(_) => (self.operation(&slot.pool).await?, self.ctx.store.slot(slot.vmid).await?),
        };
        let Some(slot) = slot.filter(|slot| slot.vm_state == VmState::Pending) else { return AGAIN };
        if let Some(reason) = &slot.pool.not_ready {
            return self.discard(&slot, &Discard::because(format!("the pool is not ready ({reason})"))).await;
        }
        if let Some(retry_at) = slot.retry_at.filter(|at| *at > slot.now) {
            // A VM that gets ready meanwhile ends the pool's backoff early.
            return Ok(Some(between(slot.now, retry_at).min(self.ctx.controller.resync)));
        }
        let rests = slot.pool.recipe.sources.iter().map(|source| self.ctx.health.rest(slot.pool.uid, &source.node));
        if let Some(rest) = rests.min().filter(|rest| !rest.is_zero()) {
            return Ok(Some(rest));
        }
        let connection = self.ctx.proxmox.get(&slot.pool.recipe.secret).await?;
        let client = &connection.client;
        if !client.seems_free(slot.vmid).await? {
            let found = self.inspect(client, &slot).await;
            match found.unwrap_or(Found::Hidden) {
                Found::Nothing => {}
                found => return self.discard(&slot, &found.expect(slot.vmid, None).err().unwrap_or_default()).await,
            }
        }
        let token = Uuid::new_v4();
        let source = match self.place(&connection, &slot, token).await? {
            Continue(source) => source,
            Break(next) => return Ok(next),
        };

        let slot = Slot { vm_token: Some(token), node: source.node.clone(), ..slot };
        match self.ask_for_clone(client, &slot, token, &source).await {
            Ok(task) => {
                self.ctx.store.track_clone(&slot, Some(&task)).await?;
                self.await_clone(client, &slot, &task).await
            }
            Err(error) if error.fate == Fate::Unknown => {
                self.ctx.health.failed(slot.pool.uid, Step::Clone, &slot.node, &error);
                self.ctx.store.back_off(slot.pool.uid, &error.to_string()).await?;
                self.discard(&slot, &Discard::because(format!("the clone's outcome is unknown: {error}"))).await
            }
            Err(error) => self.clone_failed(&slot, error).await,
        }
    }

    pub(super) async fn ask_for_clone(
        &self,
        client: &Client,
        slot: &Slot,
        token: Uuid,
        source: &Source,
    ) -> proxmox::Result<String> {
        let marker = Marker { installation: self.ctx.installation, vmid: slot.vmid, token, ..Marker::default() };
        let order = CloneOrder {
            target: &Vm { node: source.node.clone(), vmid: slot.vmid },
            snapshot: source.snapshot.as_deref(),
            name: &format!("{}-{}", slot.pool.recipe.name_prefix, slot.vmid),
            description: &marker.to_string(),
            resource_pool: slot.pool.recipe.resource_pool.as_deref(),
        };
        client.clone_vm(&Vm { node: source.template_node.clone(), vmid: source.template }, &order).await
    }

    /// Chooses a node, and records the intent to clone onto it.
    async fn place(
        &self,
        connection: &Connection,
        slot: &Slot,
        token: Uuid,
    ) -> anyhow::Result<ControlFlow<Option<Duration>, Source>> {
        let store = &self.ctx.store;
        let inventory = connection.recent_inventory().await?;
        let placing = self.placing.lock().await;
        let competition = store.competition(slot).await?;
        let silent = |node: &str| {
            lock(&self.silent_nodes).get(node).is_some_and(|at| at.elapsed() < self.ctx.controller.resync * 3)
        };
        let mut sources = slot.pool.recipe.sources.clone();
        sources.retain(|source| self.ctx.health.rest(slot.pool.uid, &source.node).is_zero());
        let source = plan::place(&sources, &inventory, &competition.placed, silent);
        if let Some(source) = source.filter(|_| !competition.outranked) {
            if !store.intend_clone(slot, token, source).await? {
                return Ok(Break(Some(Duration::ZERO)));
            }
            drop(placing);
            if slot.problem.is_some() {
                slot.job_uid.into_iter().for_each(|uid| self.ctx.job_queue.wake(uid));
                // A lost wake-up is made good by the resync; an error here would lose the clone.
                let _ = self.offer_room().await;
            }
            return Ok(Continue(source.clone()));
        }
        if slot.leased && competition.pool_has_spare && !competition.outranked {
            return self
                .discard(slot, &Discard::because("no node has room, so the job takes a warm VM"))
                .await
                .map(Break);
        }
        if slot.problem.is_none() {
            store.note_problem(slot, "NodesFull", "no node that is up has enough free memory for another VM").await?;
            slot.job_uid.into_iter().for_each(|uid| self.ctx.job_queue.wake(uid));
            self.ctx.pool_queue.wake(slot.pool.uid);
        }
        // Only the first in line watches the figures. It wakes the next when it has been placed.
        Ok(Break((!competition.outranked).then_some(Duration::from_secs(1))))
    }

    /// Takes up a clone that an error or another leader left.
    pub(super) async fn resume_clone(&self, slot: &Slot) -> Next {
        let Some(task) = &slot.vm_task else {
            return self.discard(slot, &Discard::because("the clone's outcome is unknown")).await;
        };
        let _operation = self.operation(&slot.pool).await?;
        self.await_clone(&self.ctx.proxmox.get(&slot.pool.recipe.secret).await?.client, slot, task).await
    }

    async fn await_clone(&self, client: &Client, slot: &Slot, task: &str) -> Next {
        match client.finish(task).await {
            Ok(()) => {
                self.ctx.health.worked(slot.pool.uid, Step::Clone, &slot.node);
                self.ctx.store.close_clone(slot, true).await?;
            }
            Err(error) if error.is(Cause::TaskUnknown) => self.ctx.store.track_clone(slot, None).await?,
            Err(error) if error.fate == Fate::TaskFailed => return self.clone_failed(slot, error).await,
            Err(error) => return self.lost_contact(slot, error).await,
        }
        AGAIN
    }

    async fn clone_failed(&self, slot: &Slot, error: Error) -> Next {
        let store = &self.ctx.store;
        let plain = Discard::because(format!("cannot clone: {}", error.advice()));
        let give_up = match error.cause {
            Cause::VmidTaken => None,
            Cause::NodeDown => {
                self.shun(slot.pool.uid, &slot.node);
                None
            }
            Cause::VolumeExists => Some(leftover_volume(slot, &error)),
            _ if error.class() == Class::Definite => Some(Discard { spends: true, ..plain.clone() }),
            _ => {
                self.ctx.health.failed(slot.pool.uid, Step::Clone, &slot.node, &error);
                // A node whose storage fails is rested by itself, and holds up no other.
                if error.fate != Fate::NotSent && !error.cause.is_storage() {
                    store.back_off(slot.pool.uid, &plain.message).await?;
                }
                self.ctx.pool_queue.wake(slot.pool.uid);
                // A task may leave something behind. A refused call does not, so its slot can simply try again.
                (error.fate == Fate::TaskFailed).then(|| plain.clone())
            }
        };
        if let Some(why) = give_up {
            store.close_clone(slot, false).await?;
            return self.discard(slot, &why).await;
        }
        store.vacate(slot, None).await?;
        anyhow::bail!(plain.message)
    }
}

fn leftover_volume(slot: &Slot, error: &Error) -> Discard {
    let (Slot { vmid, node, .. }, volume) = (slot, error.volume().unwrap_or_default());
    let message = format!(
        "no VM can be cloned onto vmid {vmid} while the volume {volume} is left over; if nothing uses it, \
         run as root on {node}: pvesm free STORAGE:{volume}"
    );
    Discard { blocks: Some(LEFTOVER_VOLUME), ..Discard::because(message) }
}
