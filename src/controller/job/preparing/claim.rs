//! The last live checks of a VM before its hand-over, and the stamp that marks it as used.

use super::fitness::Candidate;
use crate::controller::job::leased::{Leased, VmError};
use crate::fleet::containment;
use crate::model::marker::Marker;
use crate::proxmox::ownership::OwnedVm;
use crate::proxmox::{self, Cause, Delivery};
use crate::store::slots::Discard;
use crate::sync::lock;

/// A sound agent misses a ping now and then, but not so many in a row.
const PINGS: u32 = 5;

impl Leased<'_> {
    /// What the VM's marker says of the stage that the VM is used for.
    fn stamp(&self) -> String {
        let role = if self.is_gateway() { ".gateway" } else { "" };
        format!("{}/{}/{}{role}", self.row.namespace, self.row.job, self.row.name)
    }

    /// Checks the VM, and stamps it with the stage.
    pub(super) async fn claim(&self, candidate: &Candidate<'_>) -> Result<OwnedVm, VmError> {
        let own = self.stamp_if_fit(candidate).await?;
        // This is asked last, since the stamp vouches for the config but can also be written to a VM that has stopped.
        if self.connection.client.is_running(&own.vm).await? { Ok(own) } else { Err(candidate.stopped().into()) }
    }

    /// Asks for the guest's addresses, which can change. Gives `None` if the pool wants none, or they are moments old.
    pub(super) async fn addresses_now(
        &self,
        candidate: &Candidate<'_>,
    ) -> Result<Option<Vec<(String, String)>>, VmError> {
        if !self.lease.pool.recipe.wait_for_address || !(candidate.needs_ping() || candidate.disc.is_some()) {
            return Ok(None);
        }
        let own = self.find().await?;
        let cards = own.config.cards();
        match self.ask_agent(candidate, &own, || self.connection.client.addresses(&own, &cards)).await? {
            addresses if addresses.is_empty() => Err(candidate.unfit("no longer has an address").into()),
            addresses => Ok(Some(addresses)),
        }
    }

    /// Finds the VM, and checks that it is stamped for this stage.
    pub(super) async fn find_stamped(&self) -> Result<OwnedVm, VmError> {
        let own = self.find().await?;
        if own.marker.job == Some(self.stamp()) { Ok(own) } else { Err(self.unfit("has lost its stamp")) }
    }

    pub(super) fn unfit(&self, why: &str) -> VmError {
        Discard::costing_a_try(format!("VM {} {why}", self.lease.vmid)).into()
    }

    async fn ask_agent<T, F>(
        &self,
        candidate: &Candidate<'_>,
        own: &OwnedVm,
        call: impl Fn() -> F,
    ) -> Result<T, VmError>
    where
        F: Future<Output = proxmox::Result<T>>,
    {
        let mut tries = 1;
        loop {
            let _turn = self.jobs.ctx.fleet.budget.call(&own.vm.node).await;
            match call().await {
                Err(error) if matches!(error.cause, Cause::AgentSilent | Cause::AgentTimeout) && tries < PINGS => {
                    tries += 1
                }
                Err(error) if error.is(Cause::NotRunning) => return Err(candidate.stopped().into()),
                Err(error) if error.delivery == Delivery::Refused(500) => {
                    return Err(candidate.unfit("has an agent that no longer answers").into());
                }
                answer => return Ok(answer?),
            }
        }
    }

    async fn stamp_if_fit(&self, candidate: &Candidate<'_>) -> Result<OwnedVm, VmError> {
        let (client, lease) = (&self.connection.client, self.lease);
        candidate.check_revision()?;
        let own = match self.find().await {
            Err(VmError::Unfit(why)) => return Err(candidate.gone(why).into()),
            found => found?,
        };
        if let Some(rule) = lease.pool.isolation_of(Some(lease.id), lease.unchecked_lease, &lease.vm_vlans)
            && let Some(breach) = containment::breach(client, &rule, &own.vm).await?
        {
            return Err(candidate.breaching(&breach).into());
        }
        let stamp = Some(self.stamp());
        if own.marker.job == stamp && lock(&self.jobs.stamped).contains(&lease.id) {
            return Ok(own);
        }
        candidate.check_config(&own)?;
        if candidate.needs_ping() {
            self.ask_agent(candidate, &own, || client.ping(&own)).await?;
        }
        self.write_marker(&own, Marker { job: stamp, ..own.marker.clone() }).await?;
        lock(&self.jobs.stamped).insert(lease.id);
        Ok(own)
    }
}
