//! Proxmox as sandpool uses it.

pub mod budget;
pub mod health;
