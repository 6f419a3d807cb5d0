//! From a VM that exists to a ready one: start, and wait for the guest.

use super::{AGAIN, Driver};
use crate::controller::between;
use crate::controller::ownership::{Found, Own};
use crate::controller::queue::Next;
use crate::fleet::health::Step;
use crate::proxmox::{self, Cause, Class, Client, Fate};
use crate::store::slots::{Discard, Ready, Slot};
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

impl Driver {
    pub(super) async fn boot(&self, slot: &Slot) -> Next {
        let began = Instant::now();
        let connection = self.ctx.proxmox.get(&slot.pool.recipe.secret).await?;
        let client = &connection.client;
        let mut own = match self.unused_vm(client, slot).await {
            Continue(own) => own,
            Break(next) => return next,
        };
        let needs_agent = slot.needs_agent || slot.pool.recipe.wait_for_agent;
        if needs_agent && !own.config.has_agent() {
            let template = slot.vm_template.unwrap_or_default();
            let why =
                format!("template {template} has no guest agent; install one, and run: qm set {template} --agent 1");
            return self.discard(slot, &Discard::spending(why)).await;
        }
        if slot.vm_started_at.is_none() {
            if let Err(error) = start(client, &own).await {
                return self.start_failed(slot, error).await;
            }
            self.ctx.health.worked(slot.pool.uid, Step::Start, &slot.node);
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
            true => match self.probe(client, slot, &own).await {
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

    async fn start_failed(&self, slot: &Slot, error: proxmox::Error) -> Next {
        let message = format!("cannot start VM {}: {}", slot.vmid, error.advice());
        if error.class() == Class::Definite {
            self.discard(slot, &Discard::spending(message)).await
        } else if error.cause.is_storage() {
            // Another node may do.
            self.ctx.health.failed(slot.pool.uid, Step::Start, &slot.node, &error);
            self.discard(slot, &Discard::because(message)).await
        } else {
            self.held_up(slot, Step::Start, error).await
        }
    }

    async fn unused_vm(&self, client: &Client, slot: &Slot) -> ControlFlow<Next, Own> {
        let unfit = |why: &str| Discard::because(format!("VM {} {why}", slot.vmid));
        let found = match self.inspect(client, slot).await {
            Ok(found) => found,
            Err(error) => return Break(self.lost_contact(slot, error).await),
        };
        // Whatever removes each new VM would otherwise be given new ones for ever.
        let spends = found == Found::Nothing && slot.vm_ready.is_none();
        let why = match found.expect(slot.vmid, slot.vm_token) {
            Ok(own) if own.marker.job.is_some() => unfit("has been used"),
            // A warm VM comes here again if its job needs the agent.
            Ok(own) if slot.vm_ready.as_ref().is_some_and(|ready| ready.digest != own.config.digest) => {
                unfit("was changed after it became ready")
            }
            Ok(own) => return Continue(own),
            Err(why) => Discard { spends, ..why },
        };
        Break(self.discard(slot, &why).await)
    }

    /// Asks the agent once, and continues with the guest's addresses if it is ready.
    async fn probe(&self, client: &Client, slot: &Slot, own: &Own) -> ControlFlow<Next, Vec<(String, String)>> {
        let (vm, recipe) = (&own.vm, &slot.pool.recipe);
        let _turn = tokio::select! {
            turn = self.ctx.budget.probe(&vm.node) => turn,
            () = self.ctx.vm_queue.woken(slot.vmid) => return Break(AGAIN),
        };
        let answer = match recipe.wait_for_address {
            true => client.addresses(vm, &own.config.cards()).await,
            false => client.ping(vm).await.map(|()| Vec::new()),
        };
        let (hopeless, cause) = match answer {
            Ok(addresses) if addresses.is_empty() && recipe.wait_for_address => {
                (false, "the guest has no IP address".into())
            }
            Ok(addresses) => {
                self.ctx.health.worked(slot.pool.uid, Step::Probe, &slot.node);
                return Continue(addresses);
            }
            Err(error) if slot.vm_ready.is_some() && error.is(Cause::NotRunning) => {
                return Break(self.discard(slot, &Discard::because(format!("VM {} is not running", vm.vmid))).await);
            }
            Err(error) if error.fate == Fate::Refused(500) => (error.is(Cause::NotRunning), error.to_string()),
            Err(error) => return Break(self.held_up(slot, Step::Probe, error).await),
        };
        let waited = slot.vm_started_at.map(|at| between(at, slot.now)).unwrap_or_default();
        if hopeless || waited.as_secs() >= recipe.ready_timeout_seconds.unsigned_abs().into() {
            let message = format!("VM {} was not ready after {} s: {cause}", vm.vmid, waited.as_secs());
            return Break(self.discard(slot, &Discard::spending(message)).await);
        }
        Break(Ok(Some((waited / 8).clamp(Duration::from_millis(100), Duration::from_secs(2)))))
    }
}

async fn start(client: &Client, own: &Own) -> proxmox::Result<()> {
    super::cleanup::clear_inherited_flags(client, own).await?;
    match async { client.finish(&client.start(&own.vm).await?).await }.await {
        Err(error) if error.is(Cause::AlreadyRunning) => Ok(()),
        started => started,
    }
}
