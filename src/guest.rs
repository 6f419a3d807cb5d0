//! Work inside one VM that is proven to be ours. Whatever comes back is from a guest that may run malware.

mod calls;
pub mod command;
mod compressed;
pub mod disc;
mod download;
mod inputs;
pub mod launch;
pub mod live;
pub mod look;
pub mod screen;
mod script;
pub mod snapshot;

pub use calls::GuestError;

use crate::fleet::budget::Budget;
use crate::model::marker::Marker;
use crate::proxmox::ownership::OwnedVm;
use crate::proxmox::{self, Client, Error};
use crate::sync::{Turn, lock};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How long a proof of ownership is relied on. A vmid cannot be destroyed, cloned and booted in that time.
const PROOF_LASTS: Duration = Duration::from_secs(1);

pub struct Guest<'a> {
    client: &'a Client,
    budget: &'a Budget,
    own: &'a OwnedVm,
    proven_at: Mutex<Instant>,
    pub clock: calls::Clock,
}

impl<'a> Guest<'a> {
    /// Begins work in a VM. The proof `own` must have been read only just now.
    pub fn new(client: &'a Client, budget: &'a Budget, own: &'a OwnedVm) -> Self {
        let (proven_at, clock) = (Mutex::new(Instant::now()), calls::Clock::default());
        Self { client, budget, own, proven_at, clock }
    }

    /// Waits for a turn to make one call that changes something in the guest. The wait can be long.
    pub async fn turn(&self) -> proxmox::Result<Turn> {
        let turn = self.budget.call(&self.own.vm.node).await;
        self.confirm().await.map(|()| turn)
    }

    async fn confirm(&self) -> proxmox::Result<()> {
        if lock(&self.proven_at).elapsed() < PROOF_LASTS {
            return Ok(());
        }
        let config = self.client.config(&self.own.vm, None).await.map_err(Error::before_the_call)?;
        if Marker::find(&config.description).is_none_or(|now| now.token != self.own.marker.token) {
            return Err(Error::not_sent(format!("VM {} has been replaced", self.own.vm.vmid)));
        }
        *lock(&self.proven_at) = Instant::now();
        Ok(())
    }
}
