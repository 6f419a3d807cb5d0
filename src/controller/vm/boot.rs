//! From a VM that exists to a ready one: start, and wait for the guest.

use super::Driver;
use super::plan::{self, Probe};
use crate::fleet::health::Step;
use crate::fleet::ownership::Own;
use crate::proxmox::{self, Cause, Client};
use crate::runtime::queue::Next;
use crate::runtime::wakeups::Cue;
use crate::store::slots::{Ready, Slot};
use anyhow::Result;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

impl Driver {
    pub(super) async fn boot(&self, slot: &Slot, suspect: bool) -> Result<Next> {
        let delay = plan::start_delay(slot, self.timers);
        if slot.vm_started_at.is_none() && !delay.is_zero() {
            // A slot that was read before its clone does not know how much time has passed.
            return Ok(if slot.cloned.is_some() { Next::Again } else { Next::After(delay) });
        }
        let connection = self.connection(slot).await?;
        let client = &connection.client;
        let own = match self.unused_vm(client, slot).await? {
            Continue(own) => own,
            Break(next) => return Ok(next),
        };
        if suspect || slot.vm_started_at.is_none() {
            match self.breach(client, slot, &own).await {
                Ok(None) => {}
                Ok(Some(why)) => return self.discard(slot, &why).await,
                Err(error) => return self.held_up(slot, Step::Start, error).await,
            }
        }
        match (slot.vm_started_at, plan::needs_agent(slot)) {
            (None, _) => self.start(client, slot, &own).await,
            (Some(_), true) => self.probe(client, slot, own).await,
            (Some(_), false) => self.ready(slot, own, Vec::new()).await,
        }
    }

    async fn unused_vm(&self, client: &Client, slot: &Slot) -> Result<ControlFlow<Next, Own>> {
        Ok(match self.inspect(client, slot).await.map(|found| plan::unused(slot, found)) {
            Ok(Ok(own)) => Continue(own),
            Ok(Err(why)) => Break(self.discard(slot, &why).await?),
            Err(error) => Break(self.lost_contact(slot, error).await?),
        })
    }

    async fn start(&self, client: &Client, slot: &Slot, own: &Own) -> Result<Next> {
        if let Err(error) = power_on(client, slot, own).await {
            let Some(why) = plan::start_failed(slot, &error) else {
                return self.held_up(slot, Step::Start, error).await;
            };
            if !why.spends {
                self.note_failure(slot, Step::Start, &error);
            }
            return self.discard(slot, &why).await;
        }
        self.fleet.health.worked(slot.pool.uid, Step::Start, &slot.node);
        if plan::needs_agent(slot) {
            self.store.mark_started(slot, &own.vm.node).await?;
            return Ok(Next::Again);
        }
        // Starting can rewrite the config, and hand-over compares digests.
        match self.unused_vm(client, slot).await? {
            Continue(own) => self.ready(slot, own, Vec::new()).await,
            Break(next) => Ok(next),
        }
    }

    /// Asks the agent once.
    async fn probe(&self, client: &Client, slot: &Slot, own: Own) -> Result<Next> {
        let turn = tokio::select! {
            turn = self.fleet.budget.probe(&own.vm.node) => turn,
            () = self.wakeups.vms.woken(slot.vmid) => return Ok(Next::Again),
        };
        let answer = match slot.pool.recipe.wait_for_address {
            true => client.addresses(&own.vm, &own.config.cards()).await,
            false => client.ping(&own.vm).await.map(|()| Vec::new()),
        };
        drop(turn);
        match plan::probed(slot, answer) {
            Probe::Ready(addresses) => {
                self.fleet.health.worked(slot.pool.uid, Step::Probe, &slot.node);
                self.ready(slot, own, addresses).await
            }
            Probe::NotYet(pause) => Ok(Next::After(pause)),
            Probe::Discard(why) => self.discard(slot, &why).await,
            Probe::HeldUp(error) => self.held_up(slot, Step::Probe, error).await,
        }
    }

    async fn ready(&self, slot: &Slot, own: Own, addresses: Vec<(String, String)>) -> Result<Next> {
        let ready = Ready { at: slot.now, digest: own.config.digest, agent: plan::needs_agent(slot), addresses };
        let readied = self.store.mark_ready(slot, &own.vm.node, &ready).await?;
        if self.fleet.health.mended(slot.pool.uid) {
            self.wakeups.cue(Cue::Anything);
        }
        if slot.vm_ready.is_none() && readied.seconds > 0.0 {
            self.fleet.forecasts.vm_made(slot.pool.uid, readied.seconds);
            self.metrics.provisioned(&slot.pool.name, Duration::try_from_secs_f64(readied.seconds).unwrap_or_default());
        }
        Ok(if readied.settled { Next::Idle } else { Next::Again })
    }
}

async fn power_on(client: &Client, slot: &Slot, own: &Own) -> proxmox::Result<()> {
    let changes = plan::before_start(slot, &own.config);
    if !changes.is_empty() {
        client.configure(&own.vm, &own.config, &changes).await?;
    }
    match async { client.finish(&client.start(&own.vm).await?).await }.await {
        Err(error) if error.is(Cause::AlreadyRunning) => Ok(()),
        started => started,
    }
}
