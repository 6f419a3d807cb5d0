//! Proxmox as sandpool uses it: the connections to it, which VMs are ours, and how much load it can take.

pub mod boots;
pub mod budget;
pub mod capacity;
pub mod connections;
pub mod containment;
pub mod forecasts;
pub mod health;
pub mod occupants;
pub mod operations;
pub mod readers;
pub mod survey;
pub mod vlans;

use uuid::Uuid;

/// What a leader knows of Proxmox. None of it needs to outlive its term.
pub struct Fleet {
    /// The id of this installation, which is in the marker of every VM of ours.
    pub installation: Uuid,
    pub connections: connections::Connections,
    pub budget: std::sync::Arc<budget::Budget>,
    pub operations: operations::Operations,
    pub health: health::Health,
    pub forecasts: forecasts::Forecasts,
    pub boots: boots::Boots,
}

impl Fleet {
    /// Returns the file name of a disc. That name is the proof that the disc is ours.
    pub fn disc_name(&self, id: Uuid) -> String {
        format!("sandpool-{}-{}.iso", self.installation.simple(), id.simple())
    }

    /// Returns the id in a disc's file name, if the disc is ours.
    pub fn disc_id(&self, name: &str) -> Option<Uuid> {
        let id = name.strip_suffix(".iso")?.rsplit('-').next()?.parse().ok()?;
        (self.disc_name(id) == name).then_some(id)
    }
}
