//! Whose guest is on a vmid, and the proof that it is ours.
//!
//! Every call that starts, stops, changes, enters or destroys a VM takes an [`OwnedVm`], and only this module can make
//! one. So the compiler sees to it that sandpool touches no VM whose marker it has not read.

use super::config::Config;
use super::{Client, Delivery, Result, Vm};
use crate::model::marker::Marker;
use uuid::Uuid;

/// The proof that a VM is ours: its live config had our marker, with its own vmid and the token that was expected.
/// It shows what was so when it was read, so it is made just before the call that needs it.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnedVm(Inspected);

/// What an [`OwnedVm`] lets others read, but not change.
#[derive(Clone, Debug, PartialEq)]
pub struct Inspected {
    pub vm: Vm,
    pub config: Config,
    pub marker: Marker,
}

impl std::ops::Deref for OwnedVm {
    type Target = Inspected;

    fn deref(&self) -> &Inspected {
        &self.0
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Found {
    /// A cluster with quorum says that the vmid is free.
    Nothing,
    Ours(OwnedVm),
    /// A VM that this installation made, but not the one that was expected.
    Leaked {
        token: Uuid,
        node: String,
    },
    /// A VM with no marker and with this lock, which is what a clone looks like at first, and a destroy at last.
    Stub(String),
    /// The vmid is taken, and the token cannot see by what. Our own clone looks like this until it joins its resource pool,
    /// and so does a leased VM while the token lacks its rights. So this never ends a stage.
    Hidden,
    /// Someone else's guest. The text describes it, for the pool's status.
    Foreign(String),
}

impl Client {
    /// Finds out what is on a vmid, where a VM with `token` is expected. It looks on `node` first, unless that is empty.
    pub async fn inspect(&self, installation: Uuid, vmid: i32, token: Option<Uuid>, node: &str) -> Result<Found> {
        // A reply that was shared with an earlier caller would prove nothing.
        let live = Self { since: None, ..self.clone() };
        let read = async |node: &str| {
            let vm = Vm { node: node.into(), vmid };
            live.config(&vm, None).await.map(|config| judge(installation, token, vm, config))
        };
        if !node.is_empty() {
            match read(node).await {
                // Neither "does not exist" nor 403 nor a dead node says where the VM is.
                Err(error) if matches!(error.delivery, Delivery::Refused(_)) => {}
                found => return found,
            }
        }
        if live.is_free(vmid).await? {
            return Ok(Found::Nothing);
        }
        match live.inventory().await?.guests.get(&vmid) {
            Some(guest) if guest.kind == "qemu" => read(&guest.node).await,
            Some(guest) => Ok(Found::Foreign(format!("a container on {}", guest.node))),
            None if live.is_free(vmid).await? => Ok(Found::Nothing),
            None => Ok(Found::Hidden),
        }
    }
}

fn judge(installation: Uuid, token: Option<Uuid>, vm: Vm, config: Config) -> Found {
    let foreign = |what: &str| Found::Foreign(format!("{what} on {}", vm.node));
    match (Marker::find(&config.description), config.lock.as_deref()) {
        _ if config.template => foreign("a template"),
        (Some(marker), _) if marker.installation != installation => foreign("a VM made with another sandpool database"),
        (Some(marker), _) if marker.vmid != vm.vmid => foreign(&format!("a copy of VM {}", marker.vmid)),
        (Some(marker), _) if Some(marker.token) != token => Found::Leaked { token: marker.token, node: vm.node },
        (Some(marker), _) => Found::Ours(OwnedVm(Inspected { vm, config, marker })),
        (None, Some(lock @ ("clone" | "destroyed"))) => Found::Stub(lock.into()),
        (None, _) => foreign("a VM without sandpool's marker"),
    }
}

#[cfg(test)]
impl Found {
    /// Returns the verdict on a VM of ours that has the `actual` token.
    pub fn marked(expected: Option<Uuid>, actual: Uuid, lock: Option<&str>) -> Self {
        let description = Marker { token: actual, ..Marker::default() }.to_string();
        let config = Config { description, lock: lock.map(Into::into), ..Config::default() };
        judge(Uuid::nil(), expected, Vm::default(), config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_marker_for_this_vmid_on_an_ordinary_vm_is_proof() {
        let ours =
            Marker { installation: Uuid::from_u128(1), vmid: 9100, token: Uuid::from_u128(2), ..Marker::default() };
        let stamped = Marker {
            job: Some("lab/invoice/static".into()),
            command: 2,
            readers: vec![(9101, Uuid::max()); 2],
            ..ours.clone()
        };
        let verdict = |description: String, template, lock: Option<&str>| {
            let config = Config { description, template, lock: lock.map(Into::into), ..Config::default() };
            match judge(ours.installation, Some(ours.token), Vm { node: "pve1".into(), vmid: 9100 }, config) {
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
