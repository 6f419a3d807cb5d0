//! One VM's disk attached to another. As in Proxmox, nothing checks that the owner is stopped, or keeps it from being
//! destroyed, and a volume's name stands for the disk of whichever VM has that vmid now.

use std::path::PathBuf;

use super::guest::{Action, Actor, Guest};
use super::network::property;
use super::reply::Failure;
use super::routes::Request;
use super::state::{Cluster, State};

/// Another VM's disk, as a real guest gets it.
pub struct Attached {
    pub place: String,
    pub file: PathBuf,
    pub serial: String,
    pub is_read_only: bool,
}

fn volume(drive: &str) -> &str {
    drive.split(',').next().unwrap_or_default()
}

/// Returns the vmid in a volume's name, such as `ceph:vm-9100-disk-0`.
fn owner(drive: &str) -> Option<u32> {
    volume(drive).rsplit(['/', ':']).next()?.split('-').nth(1)?.parse().ok()
}

impl State {
    pub fn authorize_disk(&self, vm: &str, drive: &str) -> Result<(), Failure> {
        self.require(vm, &["VM.Config.Disk"])?;
        let storage = format!("/storage/{}", drive.split(':').next().unwrap_or_default());
        if self.is_granted(&storage, "Datastore.Allocate") {
            return Ok(());
        }
        self.require(&storage, &["Datastore.Audit"])?;
        self.require(&format!("/vms/{}", owner(drive).unwrap_or_default()), &["VM.Config.Disk"])
    }

    /// Returns the guest that has this drive's volume now, as a node sees it.
    fn lender(&self, node: &str, drive: &str) -> Result<&Guest, String> {
        let lender = owner(drive).and_then(|vmid| self.guests.get(&vmid));
        let has_it = |guest: &&Guest| guest.config.values().any(|own| volume(own) == volume(drive));
        let lender = lender.filter(has_it).filter(|guest| self.settings.shared_storage || guest.node == node);
        lender.ok_or_else(|| format!("volume '{}' does not exist", volume(drive)))
    }

    /// Returns each drive of a guest that is another's: its key, and its value.
    fn borrowed<'a>(&self, guest: &'a Guest) -> impl Iterator<Item = (&'a String, &'a String)> {
        guest
            .config
            .iter()
            .filter(|(key, drive)| key.starts_with("virtio") && owner(drive).is_some_and(|vmid| vmid != guest.vmid))
    }

    pub fn check_borrowed(&self, guest: &Guest) -> Result<(), String> {
        self.borrowed(guest).try_for_each(|(_, drive)| self.lender(&guest.node, drive).map(drop))
    }

    /// Returns those of a guest's borrowed disks that are real.
    pub fn attached(&self, vmid: u32) -> Vec<Attached> {
        let real = |(place, drive): (&String, &String)| {
            let (file, serial) =
                (self.machines.get(owner(drive)?)?.disk(), property(drive, "serial").unwrap_or_default().into());
            Some(Attached { place: place.clone(), file, serial, is_read_only: property(drive, "ro") == Some("1") })
        };
        self.guests.get(&vmid).into_iter().flat_map(|guest| self.borrowed(guest)).filter_map(real).collect()
    }
}

/// Sets a virtio disk. A running VM gets it at once if its `hotplug` option allows that, and otherwise at its next start.
pub async fn set_disk(
    cluster: &Cluster,
    Request { node, vmid, params, .. }: &Request,
    place: &str,
) -> Result<(), String> {
    let drive = params.get(place).unwrap_or_default();
    let hot_plug = {
        let mut state = cluster.state();
        let lender = state.lender(node, drive)?.instance;
        let vm = state.vm(node, *vmid)?;
        let (is_running, value) = (vm.running, format!("{drive},size=32G"));
        if is_running && vm.get("hotplug").is_some_and(|kinds| kinds != "1" && !kinds.contains("disk")) {
            vm.pending.insert(place.into(), value);
            return Ok(());
        }
        vm.config.insert(place.into(), value);
        state.note(
            *vmid,
            Actor::Api,
            Action::DiskAttached { lender, is_read_only: property(drive, "ro") == Some("1") },
        );
        let disk = state.attached(*vmid).into_iter().find(|disk| disk.place == place);
        state.machines.get(*vmid).filter(|_| is_running).zip(disk)
    };
    match hot_plug {
        Some((machine, disk)) => machine.hot_plug(&disk).await,
        None => Ok(()),
    }
}
