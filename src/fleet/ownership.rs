//! Whose guest is on a vmid. The only proof that it is ours is the marker in its live config.

use crate::model::marker::Marker;
use crate::model::reasons::Obstacle;
use crate::proxmox::config::Config;
use crate::proxmox::qemu::Vm;
use crate::proxmox::{Client, Fate, Result};
use crate::store::slots::Discard;
use uuid::Uuid;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Own {
    pub vm: Vm,
    pub config: Config,
    pub marker: Marker,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    /// A cluster with quorum says that the vmid is free.
    Nothing,
    Ours(Own),
    /// No marker, and this lock: what a clone looks like at first, and a destroy at last.
    Stub(String),
    /// The vmid is taken and the token cannot see by what: also what our clone looks like until it joins its resource pool,
    /// and what a leased VM looks like while the token lacks its rights. So this never ends a stage.
    Hidden,
    /// Says what it is.
    Foreign(String),
}

/// Looks on `node` first, if one is given, and then wherever the vmid is.
pub async fn inspect(client: &Client, installation: Uuid, vmid: i32, node: &str) -> Result<Found> {
    let read = async |node: &str| {
        let vm = Vm { node: node.into(), vmid };
        client.config(&vm, None).await.map(|config| judge(installation, vm, config))
    };
    if !node.is_empty() {
        match read(node).await {
            // Neither "does not exist" nor 403 nor a dead node says where the VM is.
            Err(error) if matches!(error.fate, Fate::Refused(_)) => {}
            found => return found,
        }
    }
    if client.is_free(vmid).await? {
        return Ok(Found::Nothing);
    }
    match client.inventory().await?.guests.get(&vmid) {
        Some(guest) if guest.kind == "qemu" => read(&guest.node).await,
        Some(guest) => Ok(Found::Foreign(format!("a container on {}", guest.node))),
        None if client.is_free(vmid).await? => Ok(Found::Nothing),
        None => Ok(Found::Hidden),
    }
}

fn judge(installation: Uuid, vm: Vm, config: Config) -> Found {
    let foreign = |what: &str| Found::Foreign(format!("{what} on {}", vm.node));
    match (Marker::find(&config.description), config.lock.as_deref()) {
        _ if config.template => foreign("a template"),
        (Some(marker), _) if marker.installation != installation => foreign("a VM made with another sandpool database"),
        (Some(marker), _) if marker.vmid != vm.vmid => foreign(&format!("a copy of VM {}", marker.vmid)),
        (Some(marker), _) => Found::Ours(Own { vm, config, marker }),
        (None, Some(lock @ ("clone" | "destroyed"))) => Found::Stub(lock.into()),
        (None, _) => foreign("a VM without sandpool's marker"),
    }
}

impl Found {
    /// The VM with this token, or else what is to become of its slot.
    pub fn expect(self, vmid: i32, token: Option<Uuid>) -> std::result::Result<Own, Discard> {
        // A slot whose VM may be what is in the way does not drain.
        let cure = if token.is_some() { "remove it" } else { "remove it, or move the pool's range" };
        let in_the_way = |what: &str| Discard {
            message: format!("vmid {vmid} holds {what}, which sandpool will not touch; {cure}"),
            blocks: Some(Obstacle::ForeignGuest),
            ..Discard::default()
        };
        Err(match self {
            Self::Ours(own) if Some(own.marker.token) == token => return Ok(own),
            Self::Ours(own) => Discard {
                adopts: Some((own.marker.token, own.vm.node)),
                ..Discard::because(format!("VM {vmid} has our marker but is not in the database; destroying it"))
            },
            Self::Nothing => Discard::because(format!("VM {vmid} was deleted in Proxmox")),
            Self::Stub(lock) => {
                Discard { blocks: Some(Obstacle::StuckLock), ..Discard::because(stuck_stub(vmid, &lock)) }
            }
            Self::Hidden => Discard { unused_only: true, ..in_the_way("a guest that the token cannot see") },
            Self::Foreign(what) => in_the_way(&what),
        })
    }
}

/// A stub has no marker, so sandpool cannot destroy it. It has never run.
pub fn stuck_stub(vmid: i32, lock: &str) -> String {
    format!("{} && qm destroy {vmid}", stuck_lock(vmid, lock))
}

/// Once the lock is gone, sandpool stops and destroys the VM itself.
pub fn stuck_lock(vmid: i32, lock: &str) -> String {
    format!(
        "VM {vmid} has the lock \"{lock}\", which no token can clear, and cannot be stopped if it runs; if no task is at work on it, run as root on its node: qm unlock {vmid}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_marker_for_this_vmid_on_an_ordinary_vm_is_proof() {
        let ours =
            Marker { installation: Uuid::from_u128(1), vmid: 9100, token: Uuid::from_u128(2), ..Marker::default() };
        let stamped = Marker { job: Some("lab/invoice/static".into()), command: 2, ..ours.clone() };
        let verdict = |description: String, template, lock: Option<&str>| {
            let config = Config { description, template, lock: lock.map(Into::into), ..Config::default() };
            match judge(ours.installation, Vm { node: "pve1".into(), vmid: 9100 }, config) {
                Found::Ours(own) => own.marker.to_string(),
                other => format!("{other:?}"),
            }
        };
        let unmarked = r#"Foreign("a VM without sandpool's marker on pve1")"#;
        for (description, template, lock, expected) in [
            (ours.to_string(), false, None, &*ours.to_string()),
            (format!("a note\r\n{stamped}\r\nanother"), false, Some("backup"), &stamped.to_string()),
            (ours.to_string(), true, None, r#"Foreign("a template on pve1")"#),
            (Marker { vmid: 9101, ..ours.clone() }.to_string(), false, None, r#"Foreign("a copy of VM 9101 on pve1")"#),
            (
                Marker { installation: Uuid::nil(), ..ours.clone() }.to_string(),
                false,
                None,
                r#"Foreign("a VM made with another sandpool database on pve1")"#,
            ),
            (format!("was: {ours}"), false, None, unmarked),
            ("sandpool vmid=9100".into(), false, None, unmarked),
            (String::new(), false, Some("backup"), unmarked),
            (" qmclone temporary file".into(), false, Some("clone"), r#"Stub("clone")"#),
        ] {
            assert_eq!(verdict(description.clone(), template, lock), expected, "{description}");
        }
    }
}
