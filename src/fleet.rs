//! Proxmox as sandpool uses it: the way to it, whose VMs are whose, and how much it can take.

pub mod budget;
pub mod capacity;
pub mod connections;
pub mod containment;
pub mod forecasts;
pub mod health;
pub mod occupants;
pub mod operations;
pub mod survey;

use uuid::Uuid;

/// What a leader knows of Proxmox. None of it needs to outlive its term.
pub struct Fleet {
    /// In the marker of every VM of ours.
    pub installation: Uuid,
    pub connections: connections::Connections,
    pub budget: budget::Budget,
    pub operations: operations::Operations,
    pub health: health::Health,
    pub forecasts: forecasts::Forecasts,
}

impl Fleet {
    /// A disc's name is the proof that it is ours.
    pub fn disc_name(&self, id: Uuid) -> String {
        format!("sandpool-{}-{}.iso", self.installation.simple(), id.simple())
    }

    pub fn disc_id(&self, name: &str) -> Option<Uuid> {
        let id = name.strip_suffix(".iso")?.rsplit('-').next()?.parse().ok()?;
        (self.disc_name(id) == name).then_some(id)
    }
}
