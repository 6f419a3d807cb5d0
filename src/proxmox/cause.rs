//! Why a call failed. Proxmox gives causes only as text, and this is the one place that tells them apart.

use crate::model::reasons::Class;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// No answer came, or the answer was not Proxmox's.
    Unreachable,
    Untrusted,
    BadToken,
    Forbidden,
    NodeDown,
    NoQuorum,
    /// A lock or a service was not to be had in time, or a task was killed.
    Busy,
    /// The VM's config has a `lock`.
    Locked,
    /// The config is no longer the one that was read.
    ConfigChanged,
    /// The VM is not on this node, though it may be on another.
    VmMissing,
    VmidTaken,
    AlreadyRunning,
    NotRunning,
    TaskUnknown,
    SnapshotMissing,
    /// The template's storage cannot make a linked clone for this node.
    NotLinkable,
    StorageOffline,
    StorageDisabled,
    StorageFull,
    /// The storage does not exist, or cannot take ISO images.
    StorageUnsuitable,
    VolumeMissing,
    /// A volume that is named after the new vmid is there already.
    VolumeExists,
    AgentNotConfigured,
    /// The agent did not answer the ping that comes before each call, so the call was not made.
    AgentSilent,
    /// The agent was given the call, and did not answer it.
    AgentTimeout,
    PidUnknown,
    /// The agent reported an error, whose text the guest chooses.
    Guest,
    /// The agent's error has a character that Proxmox cannot pass on, such as the quotes around a missing program's name.
    Garbled,
    /// A network card cannot be plugged in.
    BridgeUnfit,
    Other,
}

/// Proxmox's error texts. A row fits if the text has all of its parts, and the first row that fits gives the cause.
const TEXTS: &[(&[&str], Cause)] = &[
    (&["Agent error", "Invalid parameter 'pid'"], Cause::PidUnknown),
    (&["Agent error", "PID", "does not exist"], Cause::PidUnknown),
    // This row comes before Proxmox's own errors, so that a guest cannot pass for Proxmox.
    (&["Agent error"], Cause::Guest),
    (&["No QEMU guest agent configured"], Cause::AgentNotConfigured),
    (&["QEMU guest agent is not running"], Cause::AgentSilent),
    (&["command 'guest-", "got timeout"], Cause::AgentTimeout),
    (&["command 'guest-", "client closed connection"], Cause::AgentTimeout),
    (&["no quorum"], Cause::NoQuorum),
    // Without quorum the cluster's files are read-only.
    (&["unable to open file '/etc/pve/", "Permission denied"], Cause::NoQuorum),
    (&["no physical interface on bridge"], Cause::BridgeUnfit),
    (&["bridge '", "does not exist"], Cause::BridgeUnfit),
    (&["storage '", "is not online"], Cause::StorageOffline),
    (&["unable to activate storage"], Cause::StorageOffline),
    (&["storage '", "is disabled"], Cause::StorageDisabled),
    (&["storage '", "is not available on node"], Cause::StorageDisabled),
    (&["storage '", "does not exist"], Cause::StorageUnsuitable),
    (&["does not support 'iso' content"], Cause::StorageUnsuitable),
    (&["can't upload to storage type"], Cause::StorageUnsuitable),
    (&["checksum mismatch: got"], Cause::Busy),
    (&["free space in thin pool"], Cause::StorageFull),
    (&["insufficient free space"], Cause::StorageFull),
    (&["out of space"], Cause::StorageFull),
    (&["No space left on device"], Cause::StorageFull),
    (&["volume '", "does not exist"], Cause::VolumeMissing),
    (&["no such logical volume"], Cause::VolumeMissing),
    (&["no zvol device link"], Cause::VolumeMissing),
    (&["config file already exists"], Cause::VmidTaken),
    (&["atomic file", "File exists"], Cause::VmidTaken),
    (&["vm-", "already exists"], Cause::VolumeExists),
    (&["vm-", "File exists"], Cause::VolumeExists),
    (&["VM ", "already exists"], Cause::VmidTaken),
    (&["Linked clone feature is not supported"], Cause::NotLinkable),
    (&["VM uses local storage"], Cause::NotLinkable),
    (&["snapshot '", "does not exist"], Cause::SnapshotMissing),
    (&["Configuration file", "does not exist"], Cause::VmMissing),
    (&["unable to find configuration file"], Cause::VmMissing),
    (&["no such task"], Cause::TaskUnknown),
    (&["checksum mismatch (file change"], Cause::ConfigChanged),
    (&["VM is locked"], Cause::Locked),
    (&["VM ", "already running"], Cause::AlreadyRunning),
    // A start that times out has failed in earnest, although it says so in the words of a lock.
    (&["start failed"], Cause::Other),
    (&["VM ", "not running"], Cause::NotRunning),
    (&["got timeout"], Cause::Busy),
    (&["lock request timeout"], Cause::Busy),
    (&["waiting on systemd"], Cause::Busy),
    (&["unexpected status"], Cause::Busy),
];

impl Cause {
    pub(super) fn of_text(text: &str) -> Self {
        let fitting = TEXTS.iter().find(|(parts, _)| parts.iter().all(|part| text.contains(part)));
        fitting.map_or(Self::Other, |(_, cause)| *cause)
    }

    pub(super) fn of_reply(status: u16, text: &str) -> Self {
        match status {
            400 | 500 | 501 => Self::of_text(text),
            401 => Self::BadToken,
            403 => Self::Forbidden,
            595 => Self::NodeDown,
            _ => Self::Unreachable,
        }
    }

    pub fn class(self) -> Class {
        use Cause::*;
        match self {
            Unreachable | NodeDown | NoQuorum | Busy | ConfigChanged | VmMissing | VmidTaken | AlreadyRunning
            | TaskUnknown | AgentSilent | AgentTimeout => Class::Transient,
            Locked | StorageOffline | StorageFull => Class::Waiting,
            Untrusted | BadToken | Forbidden | NotLinkable | StorageDisabled | StorageUnsuitable | VolumeExists => {
                Class::Stalled
            }
            NotRunning | SnapshotMissing | VolumeMissing | AgentNotConfigured | PidUnknown | Guest | Garbled
            | BridgeUnfit | Other => Class::Definite,
        }
    }

    /// Returns whether a storage is at fault, in which case other nodes may well be sound.
    pub fn is_storage(self) -> bool {
        matches!(self, Self::StorageOffline | Self::StorageDisabled | Self::StorageFull)
    }

    /// Returns what a person can do about the failure, where Proxmox's own words do not say.
    pub fn cure(self) -> Option<&'static str> {
        Some(match self {
            Self::Untrusted => {
                "put the cluster's CA (/etc/pve/pve-root-ca.pem) or the node's own certificate in the Secret as ca.crt; \
                 with a CA, use a name in url that the certificate has"
            }
            Self::BadToken => "correct tokenId and tokenSecret in the Secret",
            Self::Forbidden => {
                "sandpool doctor names all that the token lacks, and whether the pool needs spec.proxmox.resourcePool"
            }
            Self::BridgeUnfit => {
                "the node must have the template's bridge, and for a card with a tag it must be VLAN-aware"
            }
            Self::NoQuorum => "see pvecm status on a node, and bring back enough nodes or the QDevice",
            Self::Locked => "if no task is at work on that VM, run qm unlock for it as root on its node",
            Self::NotLinkable => "clone a template, on storage that makes linked clones and that the node has",
            Self::StorageOffline => "bring the storage back; see pvesm status on the node",
            Self::StorageDisabled => "enable the storage for that node, or take the node out of spec.nodes",
            Self::StorageUnsuitable => "add a directory storage with the content ISO, or correct its name",
            Self::StorageFull => "free some space on the storage, or enlarge it",
            Self::VolumeMissing => "restore the volume, or eject it from the template",
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Cause::{self, *};

    #[test]
    fn proxmoxs_texts_have_their_causes() {
        for (text, cause) in [
            ("volume 'local:iso/x.iso' does not exist", VolumeMissing),
            ("timeout: no zvol device link for 'vm-9100-disk-0' found after 300 sec", VolumeMissing),
            ("Configuration file 'nodes/pve1/qemu-server/9100.conf' does not exist", VmMissing),
            ("snapshot 'clean' does not exist", SnapshotMissing),
            ("clone failed: storage 'nfs' is not online", StorageOffline),
            ("storage 'zfs' is not available on node 'pve2'", StorageDisabled),
            ("zfs error: cannot create 'tank/vm-9100-disk-0': out of space", StorageFull),
            ("zfs error: cannot create 'tank/vm-9100-cloudinit': dataset already exists", VolumeExists),
            ("unable to create VM 9100: config file already exists", VmidTaken),
            ("Parameter verification failed. vmid: VM 9100 already exists", VmidTaken),
            ("can't lock file '/var/lock/qemu-server/lock-9100.conf' - got timeout", Busy),
            ("start failed: command '/usr/bin/kvm -id 9100' failed: got timeout", Other),
            ("VM 9100 qga command 'guest-exec' failed - got timeout", AgentTimeout),
            ("VM 9100 is not running", NotRunning),
            ("QEMU guest agent is not running", AgentSilent),
            ("Agent error: PID ld does not exist", PidUnknown),
            ("Agent error: QEMU guest agent is not running", Guest),
            ("Agent error: storage 'ceph' is disabled, no quorum", Guest),
            ("VM 9100 qga command 'guest-exec-status' failed - client closed connection", AgentTimeout),
            ("unable to open file '/etc/pve/nodes/a/qemu-server/9100.conf.tmp.1' - Permission denied", NoQuorum),
            ("start failed: QEMU exited with code 1: no physical interface on bridge 'vmbr9'", BridgeUnfit),
            ("something new", Other),
        ] {
            assert_eq!(Cause::of_text(text), cause, "{text}");
        }
    }
}
