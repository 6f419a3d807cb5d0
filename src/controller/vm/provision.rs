//! From a wanted VM to a ready one: place, clone, start, wait.

use super::{AGAIN, Driver, plan};
use crate::controller::connections::Connection;
use crate::controller::ownership::{Found, Marker, Own};
use crate::controller::queue::Next;
use crate::controller::{between, lock};
use crate::proxmox::qemu::{CloneOrder, Vm};
use crate::proxmox::{Client, Error};
use crate::store::pools::Source;
use crate::store::slots::{Discard, Ready, Slot, VmState};
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};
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
        let marker = Marker { installation: self.ctx.installation, vmid: slot.vmid, token, ..Marker::default() };
        let order = CloneOrder {
            target: &Vm { node: source.node, vmid: slot.vmid },
            snapshot: source.snapshot.as_deref(),
            name: &format!("{}-{}", slot.pool.recipe.name_prefix, slot.vmid),
            description: &marker.to_string(),
            resource_pool: slot.pool.recipe.resource_pool.as_deref(),
        };
        match client.clone_vm(&Vm { node: source.template_node, vmid: source.template }, &order).await {
            Ok(task) => {
                self.ctx.store.track_clone(&slot, Some(&task)).await?;
                self.await_clone(client, &slot, &task).await
            }
            Err(error @ Error::Unknown(_)) => {
                self.ctx.store.back_off(slot.pool.uid, &error.to_string()).await?;
                self.discard(&slot, &Discard::because(format!("the clone's outcome is unknown: {error}"))).await
            }
            Err(error) => self.clone_failed(&slot, error).await,
        }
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
        let source = plan::place(&slot.pool.recipe.sources, &inventory, &competition.placed, silent);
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
            Ok(_) => self.ctx.store.close_clone(slot, true).await?,
            Err(error) if error.says("no such task") => self.ctx.store.track_clone(slot, None).await?,
            Err(error @ Error::TaskFailed(_)) => return self.clone_failed(slot, error).await,
            Err(error) => return self.lost_contact(slot, error).await,
        }
        AGAIN
    }

    async fn clone_failed(&self, slot: &Slot, error: Error) -> Next {
        let store = &self.ctx.store;
        let message = format!("cannot clone: {error}");
        // A leaked disk also "already exists", and trying again would not get past it.
        let collided =
            error.says("config file already exists") || (error.says("atomic file") && error.says("File exists"));
        if error.node_is_down() {
            self.shun(slot.pool.uid, &slot.node);
        } else if error.is_definite() && !collided {
            store.close_clone(slot, false).await?;
            return self.discard(slot, &Discard { spends: true, ..Discard::because(message) }).await;
        } else if !collided && !matches!(error, Error::NotSent(_)) {
            store.back_off(slot.pool.uid, &message).await?;
            self.ctx.pool_queue.wake(slot.pool.uid);
        }
        // A task may leave something behind. A refused call does not, so its slot can simply try again.
        if matches!(error, Error::TaskFailed(_)) && !collided {
            store.close_clone(slot, false).await?;
            return self.discard(slot, &Discard::because(message)).await;
        }
        store.vacate(slot, None).await?;
        anyhow::bail!(message)
    }

    pub(super) async fn boot(&self, slot: &Slot) -> Next {
        let began = Instant::now();
        let connection = self.ctx.proxmox.get(&slot.pool.recipe.secret).await?;
        let client = &connection.client;
        let mut own = match self.unused_vm(client, slot).await {
            Continue(own) => own,
            Break(next) => return next,
        };
        let needs_agent = slot.needs_agent || slot.pool.recipe.wait_for_agent;
        if slot.vm_started_at.is_none() {
            match start(client, &own).await {
                Err(error) if error.says("already running") => {}
                Err(error)
                    if error.is_definite() && !error.says("checksum mismatch") && !error.says("does not exist") =>
                {
                    return self
                        .discard(
                            slot,
                            &Discard {
                                spends: true,
                                ..Discard::because(format!("cannot start VM {}: {error}", slot.vmid))
                            },
                        )
                        .await;
                }
                Err(error) => return self.lost_contact(slot, error).await,
                Ok(()) => {}
            }
            if needs_agent {
                self.ctx.store.mark_started(slot, &own.vm.node).await?;
                return AGAIN;
            }
            // Starting can rewrite the config, and hand-over compares digests.
            own = match self.unused_vm(client, slot).await {
                Continue(own) => own,
                Break(next) => return next,
            };
        }
        let addresses = match needs_agent {
            false => Vec::new(),
            true => match self.probe(client, slot, &own.vm).await {
                Continue(addresses) => addresses,
                Break(next) => return next,
            },
        };
        let ready = Ready { at: slot.now, digest: own.config.digest, agent: needs_agent, addresses };
        let (settled, holder) = self.ctx.store.mark_ready(slot, &own.vm.node, &ready).await?;
        holder.into_iter().for_each(|uid| self.ctx.job_queue.wake(uid));
        self.ctx.pool_queue.wake(slot.pool.uid);
        if slot.vm_ready.is_none() {
            let before = slot.vm_created_at.map(|at| between(at, slot.now)).unwrap_or_default();
            self.ctx.controller.metrics.provisioned(&slot.pool.name, before + began.elapsed());
        }
        if settled { Ok(None) } else { AGAIN }
    }

    async fn unused_vm(&self, client: &Client, slot: &Slot) -> ControlFlow<Next, Own> {
        let unfit = |why: &str| Discard::because(format!("VM {} {why}", slot.vmid));
        Break(match self.inspect(client, slot).await.map(|found| found.expect(slot.vmid, slot.vm_token)) {
            Ok(Ok(own)) if own.marker.job.is_some() => self.discard(slot, &unfit("has been used")).await,
            // A warm VM comes here again if its job needs the agent.
            Ok(Ok(own)) if slot.vm_ready.as_ref().is_some_and(|ready| ready.digest != own.config.digest) => {
                self.discard(slot, &unfit("was changed after it became ready")).await
            }
            Ok(Ok(own)) => return Continue(own),
            Ok(Err(why)) => self.discard(slot, &why).await,
            Err(error) => self.lost_contact(slot, error).await,
        })
    }

    /// Asks the agent once, and continues with the guest's addresses if it is ready.
    async fn probe(&self, client: &Client, slot: &Slot, vm: &Vm) -> ControlFlow<Next, Vec<(String, String)>> {
        let _budget = tokio::select! {
            budget = self.ctx.proxmox.agent_probe(&vm.node) => budget,
            () = self.ctx.vm_queue.woken(slot.vmid) => return Break(AGAIN),
        };
        let recipe = &slot.pool.recipe;
        let answer = match recipe.wait_for_address {
            true => client.addresses(vm).await.map(|addresses| Some(addresses).filter(|found| !found.is_empty())),
            false => client.ping(vm).await.map(|()| Some(Vec::new())),
        };
        let stopped = format!("VM {} is not running", vm.vmid);
        let (hopeless, cause) = match answer {
            Ok(Some(addresses)) => return Continue(addresses),
            Ok(None) => (false, "the guest has no IP address".into()),
            Err(error) if slot.vm_ready.is_some() && error.says(&stopped) => {
                return Break(self.discard(slot, &Discard::because(stopped)).await);
            }
            Err(error) if error.status() == Some(500) || error.status() == Some(403) => {
                (error.says("No QEMU guest agent configured") || error.says(&stopped), error.to_string())
            }
            Err(error) => return Break(self.lost_contact(slot, error).await),
        };
        let waited = slot.vm_started_at.map(|at| between(at, slot.now)).unwrap_or_default();
        if hopeless || waited.as_secs() >= recipe.ready_timeout_seconds.unsigned_abs().into() {
            let message = format!("VM {} was not ready after {} s: {cause}", vm.vmid, waited.as_secs());
            return Break(self.discard(slot, &Discard { spends: true, ..Discard::because(message) }).await);
        }
        Break(Ok(Some((waited / 8).clamp(Duration::from_millis(100), Duration::from_secs(2)))))
    }
}

async fn start(client: &Client, own: &Own) -> crate::proxmox::Result<()> {
    super::cleanup::clear_inherited_flags(client, own).await?;
    match client.finish(&client.start(&own.vm).await?).await {
        Err(error) if error.says("no such task") => Err(Error::Unknown(error.to_string())),
        finished => finished.map(drop),
    }
}
