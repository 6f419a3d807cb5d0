//! The last step of a stage whose disks a later one reads: its guest is frozen if it answers, its VM is stopped, and
//! its cards leave their private network.

use super::read::Reader;
use crate::api::network::PARKING_VLAN;
use crate::controller::job::leased::{Leased, VmError};
use crate::controller::job::step::AfterStep;
use crate::fleet::vlans::Plug;
use crate::model::watch::Watch;
use crate::proxmox::ownership::OwnedVm;
use crate::store::phases::{Ending, Stopped};
use anyhow::Result;

impl Reader<'_> {
    /// Stops the VM, and ends the stage. With `hold_seconds` the VM is held too, if its pool allows that.
    pub async fn stop_and_end(self, ending: Ending, hold_seconds: Option<i32>) -> Result<AfterStep> {
        let (jobs, row) = (self.jobs, self.stage.row);
        let leased = jobs.leased(row).await?;
        let own = match self.find(&leased).await {
            Err(VmError::Unfit(why)) => return leased.discard(&why).await,
            own => own?,
        };
        self.freeze(&leased, &own).await?;
        // The freeze may have taken long, and a stop takes no precondition.
        let own = leased.find().await?;
        leased.connection.client.ensure_stopped(&own).await?;
        if let Some(network) = leased.lease.pool.private_network() {
            let parked = Plug { bridge: &network.bridge, tag: PARKING_VLAN, is_up: false };
            parked.apply(&leased.connection.client, &leased.find().await?).await?;
        }

        let made_here = leased.lease.pool.recipe.sources.iter().find(|source| source.node == own.vm.node);
        let nodes = match made_here {
            Some(source) => source.disk_nodes.clone(),
            // The node has been paused or has seemed down, so the pool's survey does not say who shares its storage.
            None => [leased.connection.client.linkable(&own.vm, None).await?.nodes, vec![own.vm.node.clone()]].concat(),
        };
        let ending = Ending {
            stopped: Some(Stopped { drives: own.config.own_volumes().into_keys().collect(), nodes }),
            ..ending
        };
        match hold_seconds {
            Some(seconds) => jobs.end(self.stage, &jobs.begin_hold(row, ending, seconds).await?).await,
            None => jobs.end(self.stage, &ending).await,
        }
    }

    /// A stopped VM no longer shows whether it was frozen, so that is recorded first.
    async fn freeze(self, leased: &Leased<'_>, own: &OwnedVm) -> Result<()> {
        let watch = &self.collecting.watch;
        if own.config.has_agent() && !watch.is_frozen && !watch.is_silent() && leased.guest(own).freeze().await? {
            self.jobs.ctx.store.note_watch(self.stage.row, &Watch { is_frozen: true, ..watch.clone() }).await?;
        }
        Ok(())
    }
}
