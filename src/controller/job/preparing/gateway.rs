//! Joins a stage's VM to its gateway, once that VM is stamped.
//!
//! The guest's link is down while the gateway is moved to its VLAN and started. When the link comes up again the guest
//! asks for an address, and the capture is already running.

use super::fitness::Candidate;
use crate::controller::job::Reconciler;
use crate::controller::job::leased::{Leased, VmError};
use crate::controller::job::step::{AfterStep, Current};
use crate::fleet::health::Activity;
use crate::fleet::vlans::Plug;
use crate::model::reasons::Class;
use crate::model::timing::{Poll, seconds};
use crate::proxmox::Cause;
use anyhow::{Context, Result};
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

const ADDRESS_POLL: Poll = Poll { fraction: 8, millis: 100..=2000 };

/// The guest's IP and MAC addresses, if it has an agent to tell them.
type Addresses = Option<Vec<(String, String)>>;

impl Reconciler {
    /// Returns the guest's addresses, or else what is to follow instead of the hand-over.
    pub(super) async fn join_gateway(
        &self,
        stage: Current<'_>,
        guest: &Leased<'_>,
    ) -> Result<ControlFlow<AfterStep, Addresses>> {
        let gateway = self.leased_gateway(stage.row).await?;
        let tag = *guest.lease.vm_vlans.first().context("the stage's VM has no VLAN")?;
        if let Err(error) = guest.plug(tag, false).await {
            return guest.recover(Activity::HandOver, error).await.map(Break);
        }
        if let Err(error) = gateway.start_gateway(stage, tag).await {
            return gateway.recover(Activity::HandOver, error).await.map(Break);
        }
        self.ctx.fleet.health.worked(gateway.lease.pool.uid, Activity::HandOver, &gateway.lease.node);
        match guest.reconnect(tag).await {
            Ok(addresses) => Ok(Continue(addresses)),
            Err(error) => guest.recover(Activity::HandOver, error).await.map(Break),
        }
    }
}

impl Leased<'_> {
    async fn start_gateway(&self, stage: Current<'_>, tag: i32) -> Result<(), VmError> {
        let disc = self.row.gateway.as_ref().and_then(|gateway| gateway.disc.as_ref());
        self.claim(&Candidate { row: self.row, lease: self.lease, disc }).await?;
        let (Some(spec), Some(place)) = (&stage.spec.gateway, &self.lease.pool.recipe.work_folder) else {
            return Err(self.unfit("is to be a gateway, and its pool has lost its spec.guest.shell"));
        };
        if let Some(disc) = disc {
            self.deliver(stage, disc).await?;
        }
        self.plug(tag, true).await?;
        let own = self.find().await?;
        let fault = match self.guest(&own).run_in_gateway(place, self.lease.id, "start", &spec.start).await {
            Ok(fault) => fault,
            Err(error) => Some(error.of_the_guest()?),
        };
        fault.map_or(Ok(()), |why| Err(self.unfit(&format!("could not start as a gateway: {why}"))))
    }

    /// Puts the VM's cards in a VLAN. A change that fails leaves a card unplugged whatever its config says later, so that VM
    /// is of no more use.
    async fn plug(&self, tag: i32, is_up: bool) -> Result<(), VmError> {
        let network =
            self.lease.pool.private_network().ok_or_else(|| self.unfit("is no longer on a private network"))?;
        let plug = Plug { bridge: &network.bridge, tag, is_up };
        let unfit = |why: &dyn std::fmt::Display| self.unfit(&format!("cannot change its card in VLAN {tag}: {why}"));
        match plug.apply(&self.connection.client, &self.find_stamped().await?).await {
            Err(error) if error.class() == Class::Definite => Err(unfit(&error)),
            Err(error) => Err(error.into()),
            Ok(()) if plug.is_in(&self.find().await?.config) => Ok(()),
            Ok(()) => Err(unfit(&"Proxmox has left the change pending; add network to its template's hotplug option")),
        }
    }

    /// Brings the link up, and waits for an address on it. A sample that started sooner would seem to use no network.
    async fn reconnect(&self, tag: i32) -> Result<Addresses, VmError> {
        self.plug(tag, true).await?;
        if !self.lease.vm_ready.as_ref().is_some_and(|ready| ready.agent) {
            return Ok(None);
        }
        let (began, limit) = (Instant::now(), self.lease.pool.recipe.ready_timeout_seconds);
        loop {
            let own = self.find().await?;
            let turn = self.jobs.ctx.fleet.budget.probe(&own.vm.node).await;
            let mut cards = own.config.cards();
            cards.retain(|card| {
                card.bridge.as_ref() == self.lease.pool.private_network().map(|network| &network.bridge)
            });
            match self.connection.client.addresses(&own, &cards).await {
                Ok(addresses) if !addresses.is_empty() => return Ok(Some(addresses)),
                Err(error) if error.is(Cause::NotRunning) => return Err(self.unfit("is not running")),
                Err(error) if !error.may_be_the_guests() => return Err(error.into()),
                _ if began.elapsed() >= seconds(limit) => {
                    let cure = "have its template ask by DHCP whenever its link comes up";
                    return Err(self.unfit(&format!("got no address from its gateway in {limit} s; {cure}")));
                }
                _ => drop(turn),
            }
            tokio::time::sleep(ADDRESS_POLL.pause(began.elapsed())).await;
        }
    }
}
