//! The way to a stage's VM, for the steps of every phase that has one.

use super::Reconciler;
use super::step::AfterStep;
use crate::fleet::connections::Connection;
use crate::fleet::health::Activity;
use crate::guest::Guest;
use crate::model::marker::Marker;
use crate::proxmox::ownership::{Found, OwnedVm};
use crate::proxmox::qemu::Power;
use crate::proxmox::{self, Cause, Error};
use crate::store::phases::{Lease, StageRow};
use crate::store::slots::Discard;
use crate::sync::lock;
use anyhow::{Context, Result};
use std::sync::Arc;

/// A live lease of a stage or of its gateway, with a connection to its Proxmox.
pub struct Leased<'a> {
    pub jobs: &'a Reconciler,
    pub row: &'a StageRow,
    pub lease: &'a Lease,
    pub connection: Arc<Connection>,
}

/// Why a step could not use its VM.
#[derive(Debug, thiserror::Error)]
pub enum VmError {
    /// The VM is gone or of no use, and is to be given up.
    #[error("{}", .0.message)]
    Unfit(Discard),
    /// Nothing is known against the VM, so the step is worth another try.
    #[error(transparent)]
    Proxmox(#[from] Error),
}

impl From<Discard> for VmError {
    fn from(why: Discard) -> Self {
        Self::Unfit(why)
    }
}

impl Reconciler {
    pub(super) async fn leased<'a>(&'a self, row: &'a StageRow) -> Result<Leased<'a>> {
        self.reach(row, row.lease().context("the stage has no lease")?).await
    }

    pub(super) async fn leased_gateway<'a>(&'a self, row: &'a StageRow) -> Result<Leased<'a>> {
        self.reach(row, row.gateway_lease().context("the stage has no gateway")?).await
    }

    async fn reach<'a>(&'a self, row: &'a StageRow, lease: &'a Lease) -> Result<Leased<'a>> {
        // Whatever is done with the VM waits for Proxmox, and must not delay other jobs.
        self.ctx.wakeups.jobs.step_aside(row.job_uid);
        let connection = self.ctx.fleet.connections.get(&lease.pool.recipe.secret).await?;
        Ok(Leased { jobs: self, row, lease, connection })
    }

    /// Forgets that this term has stamped the stage's VMs.
    pub(super) fn forget_stamps(&self, row: &StageRow) {
        let mut stamped = lock(&self.stamped);
        row.lease_id
            .into_iter()
            .chain(row.gateway_lease().map(|lease| lease.id))
            .for_each(|id| _ = stamped.remove(&id));
    }
}

impl Leased<'_> {
    pub fn is_gateway(&self) -> bool {
        self.row.lease_id != Some(self.lease.id)
    }

    /// Proves that the VM is still this lease's.
    pub async fn find(&self) -> Result<OwnedVm, VmError> {
        let Lease { vmid, node, vm_token, .. } = self.lease;
        let found = self.connection.client.inspect(self.jobs.ctx.fleet.installation, *vmid, *vm_token, node).await?;
        if found == Found::Hidden && self.row.hand_over().is_some() {
            return Err(Error::not_sent(format!("the token cannot see VM {vmid}")).into());
        }
        Ok(found.or_discard(*vmid, *vm_token)?)
    }

    pub async fn discard(&self, why: &Discard) -> Result<AfterStep> {
        let Lease { pool, vmid, vm_token, .. } = self.lease;
        self.jobs.forget_stamps(self.row);
        Ok(self.jobs.ctx.discard(pool, *vmid, *vm_token, why).await?.into())
    }

    /// Deals with a failure before the hand-over. An unfit VM is replaced, and so is one whose node is down.
    pub async fn recover(&self, activity: Activity, error: impl Into<VmError>) -> Result<AfterStep> {
        let (ctx, Lease { pool, node, .. }) = (&self.jobs.ctx, self.lease);
        match error.into() {
            VmError::Unfit(why) => self.discard(&why).await,
            VmError::Proxmox(error) if error.is(Cause::NodeDown) => {
                self.discard(&Discard::because(format!("node {node} is down"))).await
            }
            VmError::Proxmox(error) => {
                ctx.fleet.health.failed(pool.uid, activity, node, &error);
                ctx.wakeups.recount(pool.uid);
                Err(error.into())
            }
        }
    }

    /// Why the host does not let the guest run, if it does not.
    pub async fn halted_by_host(&self) -> Result<Option<String>, VmError> {
        let own = match self.find().await {
            Err(VmError::Unfit(_)) => return Ok(None),
            found => found?,
        };
        let Power::Halted(state) = self.connection.client.power(&own.vm).await? else { return Ok(None) };
        Ok(Some(self.halted(&state)))
    }

    pub fn halted(&self, state: &str) -> String {
        format!("Proxmox has halted VM {} ({state}); make room if its storage is full, and resume it", self.lease.vmid)
    }

    pub fn guest<'a>(&'a self, own: &'a OwnedVm) -> Guest<'a> {
        Guest::new(&self.connection.client, &self.jobs.ctx.fleet.budget, own)
    }

    pub async fn write_marker(&self, own: &OwnedVm, marker: Marker) -> proxmox::Result<()> {
        self.connection.client.configure(own, &[("description", &marker.to_string())]).await
    }
}
