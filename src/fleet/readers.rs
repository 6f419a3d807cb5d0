//! The VMs that have a stopped VM's disks. Proxmox does not keep track of them: it would destroy a disk that is attached,
//! and a VM whose config still named it could then be started with the next disk of that name.

use crate::proxmox::ownership::{Found, OwnedVm};
use crate::proxmox::{Client, Result};
use uuid::Uuid;

/// Returns those of the readers in a VM's marker that may still exist.
pub async fn remaining(client: &Client, source: &OwnedVm) -> Result<Vec<(i32, Uuid)>> {
    let mut remaining = Vec::new();
    for &(vmid, token) in &source.marker.readers {
        match client.inspect(source.marker.installation, vmid, Some(token), &source.vm.node).await? {
            Found::Nothing | Found::Leaked { .. } | Found::Stub(_) => {}
            // A guest that is not known to be ours may be the reader, after a person has taken it over.
            Found::Ours(_) | Found::Hidden | Found::Foreign(_) => remaining.push((vmid, token)),
        }
    }
    Ok(remaining)
}
