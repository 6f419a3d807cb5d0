//! The census keeps the database's account of VLANs true to Proxmox.
//!
//! A restored database has forgotten VMs that still run, and would give their tags to others. Every restore begins a new
//! term. So no tag is granted in a term until our VMs on each node that is up have been read.

use super::surveyor::Surveyor;
use crate::fleet::connections::Connection;
use crate::fleet::vlans;
use crate::proxmox::cluster::Inventory;
use crate::runtime::wakeups::SchedulerEvent;
use crate::sync::lock;
use anyhow::Result;

impl Surveyor {
    pub(super) async fn take_census(&self, bridge: &str, connection: &Connection, inventory: &Inventory) -> Result<()> {
        let (client, store) = (&connection.client, &self.ctx.store);
        let _one_at_a_time = connection.counting.lock().await;
        for node in connection.uncounted_nodes(inventory) {
            let members = vlans::members_on(client, self.ctx.fleet.installation, inventory, node).await?;
            store.note_vlan_members(&members).await?;
            lock(&connection.counted_nodes).insert(node.into());
            self.ctx.wakeups.wake_scheduler(SchedulerEvent::Anything);
        }
        // A VM that was abandoned, or that the database had forgotten, may have been removed by hand.
        for member in store.stray_vlan_members(bridge).await? {
            if !inventory.guests.contains_key(&member.vmid) && client.is_free(member.vmid).await? {
                store.forget_vlan_member(&member).await?;
            }
        }
        Ok(())
    }
}
