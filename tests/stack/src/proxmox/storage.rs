//! The storage of the guests' disks: what it can do, and how it fails.

use super::guest::{Config, Guest};
use super::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    Offline,
    Disabled,
    Full,
}

impl State {
    /// Checks that the node can use the disks that exist.
    pub fn activate_storage(&self, node: &str) -> Result<(), String> {
        let storage = self.settings.storage();
        match self.settings.storage_outages.get(node) {
            Some(Outage::Offline) => Err(format!("storage '{storage}' is not online")),
            Some(Outage::Disabled) => Err(format!("storage '{storage}' is disabled")),
            Some(Outage::Full) | None => Ok(()),
        }
    }

    /// Checks that the node can make the volumes of a clone with this configuration.
    pub fn allocate_volumes(&self, node: &str, vmid: u32, config: &Config) -> Result<(), String> {
        self.activate_storage(node)?;
        if self.settings.storage_outages.get(node) == Some(&Outage::Full) {
            return Err("clone image 'pve/base-disk-0' error:   Cannot create new thin volume, \
                        free space in thin pool pve/data reached threshold."
                .into());
        }
        // Only a cloud-init volume has a fixed name that can clash. Other disks take the next free name.
        let fixed_name = format!("vm-{vmid}-cloudinit");
        if config.values().any(|drive| drive.contains("-cloudinit")) && self.settings.volumes.contains(&fixed_name) {
            return Err(format!(
                "lvcreate 'pve/{fixed_name}' error:   Logical Volume \"{fixed_name}\" already exists in volume group \"pve\""
            ));
        }
        Ok(())
    }

    /// Checks that a guest's disks and discs are there for it to start.
    pub fn activate_volumes(&self, guest: &Guest) -> Result<(), String> {
        self.activate_storage(&guest.node)?;
        self.check_borrowed(guest)?;
        let mut discs =
            guest.config.values().filter_map(|drive| drive.split(',').next().filter(|file| file.contains(":iso/")));
        match discs.find(|disc| !self.settings.volumes.contains(*disc)) {
            Some(missing) => Err(format!("volume '{missing}' does not exist")),
            None => Ok(()),
        }
    }

    pub fn can_link(&self, source: &Guest, snapshot: Option<&str>) -> bool {
        if snapshot.is_some() { self.settings.snapshots_can_be_linked } else { source.template }
    }
}
