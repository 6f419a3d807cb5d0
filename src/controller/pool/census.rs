//! The census keeps the database's account of VLANs true to Proxmox.
//!
//! A restored database has forgotten VMs that still run, and would give their tags to others. Every restore begins a new
//! term. So no tag is granted in a term until our VMs that could meet it have been read.

use super::surveyor::Surveyor;
use crate::fleet::connections::Connection;
use crate::fleet::vlans::{self, Count};
use crate::proxmox::cluster::Inventory;
use crate::runtime::wakeups::SchedulerEvent;
use crate::sync::lock;
use anyhow::{Context, Result, ensure};

impl Surveyor {
    pub(super) async fn take_census(&self, bridge: &str, connection: &Connection, inventory: &Inventory) -> Result<()> {
        let (client, store) = (&connection.client, &self.ctx.store);
        let _one_at_a_time = connection.counting.lock().await;
        let count = async |node: &str| {
            let Count { members, untagged } =
                vlans::count(client, self.ctx.fleet.installation, inventory, node, bridge).await?;
            store.note_vlan_members(&members).await?;
            // Such a VM is left from a time when the bridge was shared. It reaches every VLAN until it is destroyed.
            ensure!(untagged.is_empty(), "the VMs {untagged:?} are on it with no tag");
            lock(&connection.counted).insert((bridge.into(), node.into()));
            self.ctx.wakeups.wake_scheduler(SchedulerEvent::Anything);
            Ok(())
        };
        let mut outcome = Ok(());
        for node in connection.uncounted_nodes(bridge, inventory) {
            outcome = outcome
                .and(count(node).await.with_context(|| format!("no tag of {bridge} can be granted on {node} yet")));
        }
        // A VM that was abandoned, or that the database had forgotten, may have been removed by hand.
        for member in store.stray_vlan_members(bridge).await? {
            if !inventory.guests.contains_key(&member.vmid) && client.is_free(member.vmid).await? {
                store.forget_vlan_member(&member).await?;
            }
        }
        outcome
    }
}
