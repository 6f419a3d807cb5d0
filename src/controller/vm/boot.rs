//! Takes a VM from cloned to ready: starts it, and waits for its guest.

use super::Driver;
use super::plan::{self, Probe};
use crate::fleet::health::Activity;
use crate::fleet::vlans::Plug;
use crate::proxmox::ownership::OwnedVm;
use crate::proxmox::{self, Cause, Client};
use crate::runtime::queue::Next;
use crate::runtime::wakeups::SchedulerEvent;
use crate::store::slots::{Ready, Slot};
use anyhow::Result;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

impl Driver {
    pub(super) async fn boot(&self, slot: &Slot, suspect: bool) -> Result<Next> {
        let delay = plan::start_delay(slot, self.ctx.timers);
        if slot.vm_started_at.is_none() && !delay.is_zero() {
            // A slot that was read before its clone does not know how much time has passed.
            return Ok(if slot.cloned.is_some() { Next::Again } else { Next::After(delay) });
        }
        let rest = plan::booting_for(slot).and_then(|time| self.ctx.fleet.boots.wait(&slot.pool).checked_sub(time));
        if let Some(rest) = rest.filter(|rest| !suspect && !rest.is_zero()) {
            return Ok(Next::After(rest));
        }
        let connection = self.connection(slot).await?;
        let client = &connection.client;
        let own = match self.tagged_vm(client, slot).await? {
            Continue(own) => own,
            Break(next) => return Ok(next),
        };
        if suspect || slot.vm_started_at.is_none() {
            match self.breach(client, slot, &own).await {
                Ok(None) => {}
                Ok(Some(why)) => return self.discard(slot, &why).await,
                Err(error) => return self.delayed(slot, Activity::Start, error).await,
            }
        }
        match (slot.vm_started_at, plan::needs_agent(slot)) {
            (None, _) => self.start(client, slot, &own).await,
            (Some(_), true) => self.probe(client, slot, own).await,
            (Some(_), false) => self.ready(slot, own, Vec::new()).await,
        }
    }

    /// Returns the slot's VM if it is fit to be made ready. Otherwise it deals with the slot, and ends the step.
    async fn unused_vm(&self, client: &Client, slot: &Slot) -> Result<ControlFlow<Next, OwnedVm>> {
        Ok(match self.inspect(client, slot).await.map(|found| plan::unused(slot, found)) {
            Ok(Ok(own)) => Continue(own),
            Ok(Err(why)) => Break(self.discard(slot, &why).await?),
            Err(error) => Break(self.lost_contact(slot, error).await?),
        })
    }

    /// Does the same, and first moves the cards of a new VM from the parking VLAN to its own.
    async fn tagged_vm(&self, client: &Client, slot: &Slot) -> Result<ControlFlow<Next, OwnedVm>> {
        let found = self.unused_vm(client, slot).await?;
        let vlan = slot.pool.private_network().zip(slot.vm_vlans.first()).filter(|_| slot.vm_started_at.is_none());
        let (Continue(own), Some((network, &tag))) = (&found, vlan) else { return Ok(found) };
        match (Plug { bridge: &network.bridge, tag, is_up: true }).apply(client, own).await {
            Ok(()) => self.unused_vm(client, slot).await,
            Err(error) => self.start_failed(slot, error).await.map(Break),
        }
    }

    async fn start_failed(&self, slot: &Slot, error: proxmox::Error) -> Result<Next> {
        let Some(why) = plan::start_failed(slot, &error) else {
            return self.delayed(slot, Activity::Start, error).await;
        };
        if !why.costs_a_try {
            self.note_failure(slot, Activity::Start, &error);
        }
        self.discard(slot, &why).await
    }

    async fn start(&self, client: &Client, slot: &Slot, own: &OwnedVm) -> Result<Next> {
        if let Err(error) = power_on(client, slot, own).await {
            return self.start_failed(slot, error).await;
        }
        self.ctx.fleet.health.worked(slot.pool.uid, Activity::Start, &slot.node);
        if plan::needs_agent(slot) {
            self.ctx.store.mark_started(slot, &own.vm.node).await?;
            return Ok(Next::Again);
        }
        // The VM is read again, since starting can rewrite its config and the hand-over compares digests.
        match self.unused_vm(client, slot).await? {
            Continue(own) => self.ready(slot, own, Vec::new()).await,
            Break(next) => Ok(next),
        }
    }

    /// Asks the guest agent once whether the guest is ready.
    async fn probe(&self, client: &Client, slot: &Slot, own: OwnedVm) -> Result<Next> {
        let turn = tokio::select! {
            turn = self.ctx.fleet.budget.probe(&own.vm.node) => turn,
            () = self.ctx.wakeups.vms.woken(slot.vmid) => return Ok(Next::Again),
        };
        let asked = Instant::now();
        let answer = match slot.pool.recipe.wait_for_address {
            true => client.addresses(&own, &own.config.cards()).await,
            false => client.ping(&own).await.map(|()| Vec::new()),
        };
        drop(turn);
        match plan::probed(slot, answer) {
            Probe::Ready(addresses) => {
                self.ctx.fleet.health.worked(slot.pool.uid, Activity::Probe, &slot.node);
                if let Some(time) = plan::booting_for(slot) {
                    self.ctx.fleet.boots.answered(&slot.pool, time + asked.elapsed());
                }
                self.ready(slot, own, addresses).await
            }
            Probe::NotYet(pause) => Ok(Next::After(pause)),
            Probe::Discard(why) => self.discard(slot, &why).await,
            Probe::Delayed(error) => self.delayed(slot, Activity::Probe, error).await,
        }
    }

    async fn ready(&self, slot: &Slot, own: OwnedVm, addresses: Vec<(String, String)>) -> Result<Next> {
        let ready =
            Ready { at: slot.now, digest: own.config.digest.clone(), agent: plan::needs_agent(slot), addresses };
        let marked = self.ctx.store.mark_ready(slot, &own.vm.node, &ready).await?;
        if self.ctx.fleet.health.recovered(slot.pool.uid) {
            self.ctx.wakeups.wake_scheduler(SchedulerEvent::Anything);
        }
        if slot.vm_ready.is_none() && marked.seconds > 0.0 {
            self.ctx.fleet.forecasts.vm_made(slot.pool.uid, marked.seconds);
            let took = Duration::try_from_secs_f64(marked.seconds).unwrap_or_default();
            self.ctx.metrics.provisioned(&slot.pool.name, took);
        }
        Ok(if marked.settled { Next::Idle } else { Next::Again })
    }
}

async fn power_on(client: &Client, slot: &Slot, own: &OwnedVm) -> proxmox::Result<()> {
    let changes = plan::before_start(slot, &own.config);
    if !changes.is_empty() {
        client.configure(own, &changes).await?;
    }
    match async { client.finish(&client.start(own).await?).await }.await {
        Err(error) if error.is(Cause::AlreadyRunning) => Ok(()),
        started => started,
    }
}
