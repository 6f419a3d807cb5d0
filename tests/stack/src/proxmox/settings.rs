//! What a test can change about the cluster as a whole.

use super::display::Screen;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::access::Grant;
use super::faults::Call;
use super::storage::Outage;

/// Times, topology and the token's rights. A time of zero sets no timer at all.
#[derive(Clone, Debug)]
pub struct Settings {
    pub clone_time: Duration,
    pub start_time: Duration,
    pub stop_time: Duration,
    pub destroy_time: Duration,
    /// For how long after a stop Proxmox VE 9 cleans up. A start of that vmid meanwhile gets its lock taken for 30 s.
    pub cleanup_time: Duration,
    /// The time from a guest's start until its agent answers.
    pub boot_time: Duration,
    /// The time from the end of `boot_time` until a guest has an address that is neither loopback nor link-local.
    pub address_time: Duration,
    /// How long a call to a silent agent occupies an API worker.
    pub agent_timeout: Duration,
    /// Each call takes as long as it took Proxmox's own code.
    pub recorded_pace: bool,
    /// How long a 401 is delayed.
    pub auth_delay: Duration,
    /// The period at which node memory and guest status are sampled.
    pub inventory_lag: Duration,
    /// How long a clone or destroy has the storage lock, on top of its own time.
    pub storage_lock_hold: Duration,
    /// How long a clone or destroy waits for the storage lock.
    pub storage_lock_wait: Duration,
    pub quorum: bool,
    pub cluster_firewall: bool,
    /// The kernel's flag of the VLAN-aware bridge. It can be off while the node's config file says that it is on.
    pub vlan_filtering: bool,
    pub screen: Screen,
    /// Errors carry no `message`, as before Proxmox VE 8.3.
    pub reason_phrase_only: bool,
    /// The cluster has one storage and one lock for it, so that clones can go to other nodes.
    pub shared_storage: bool,
    /// Whether a snapshot can have linked clones. That is true of LVM-thin and RBD, but not of ZFS or file storage.
    pub snapshots_can_be_linked: bool,
    /// The outages of the disks' storage, by node.
    pub storage_outages: BTreeMap<String, Outage>,
    /// How much of the disks' storage is in use, in percent.
    pub storage_used: u64,
    /// The nodes in HA maintenance.
    pub maintenance: BTreeSet<String>,
    /// ISO images, and disks that belong to no guest.
    pub volumes: BTreeSet<String>,
    /// The shared storages that take ISO images.
    pub image_storages: BTreeSet<String>,
    /// The storages that exist, but not for ISO images.
    pub other_storages: BTreeSet<String>,
    /// What an agent does to each piece of a file that it reads.
    pub tamper_with_reads: Option<fn(&mut Vec<u8>)>,
    /// Guests list the address of a bridge inside them, from the moment that their agent answers.
    pub guests_run_docker: bool,
    /// Guests have an IPv6 address as soon as their agent answers.
    pub guests_have_ipv6: bool,
    /// How much of its memory a guest has touched, in MiB, though it says that it uses all. Default: all.
    pub memory_touched: Option<u64>,
    /// The chance that the reply to a call for a guest agent is lost.
    pub agent_loss: f64,
    /// The chance that an agent misses the ping that comes before each call. On Windows that is 5 to 7%.
    pub agent_misses: f64,
    /// How long an agent takes to read a piece of a file.
    pub read_time: Duration,
    /// The token has `Sys.Audit` on `/nodes`.
    pub audit_nodes: bool,
    /// The token has `Sys.Audit` on `/`.
    pub audit_cluster: bool,
    /// Every node refuses connections. Guests and tasks carry on.
    pub unreachable: bool,
    /// The calls that get a 503, as from a proxy in front of Proxmox.
    pub refused_calls: Vec<Call>,
    /// Limits the token to this resource pool, and to cloning and reading templates and VMs
    /// with snapshots. The pool exists even if `resource_pools` omits it.
    pub token_pool: Option<String>,
    /// The access control list. If it is not empty, the token has these grants and no more.
    pub grants: Vec<Grant>,
    /// Privileges that the token has nowhere.
    pub denied: Vec<String>,
    pub resource_pools: Vec<String>,
    /// The major version: 8 or 9.
    pub version: u8,
}

impl Default for Settings {
    fn default() -> Self {
        let brief = Duration::from_millis(20);
        Self {
            clone_time: brief,
            start_time: brief,
            stop_time: brief,
            destroy_time: brief,
            cleanup_time: brief,
            boot_time: brief,
            address_time: brief,
            agent_timeout: Duration::from_secs(3),
            recorded_pace: false,
            auth_delay: Duration::from_secs(3),
            inventory_lag: Duration::from_secs(1),
            storage_lock_hold: Duration::ZERO,
            storage_lock_wait: Duration::from_secs(10),
            quorum: true,
            cluster_firewall: false,
            vlan_filtering: true,
            screen: Screen { width: 64, height: 48, shade: 0, floods: false },
            reason_phrase_only: false,
            shared_storage: true,
            snapshots_can_be_linked: true,
            storage_outages: BTreeMap::new(),
            storage_used: 10,
            maintenance: BTreeSet::new(),
            volumes: BTreeSet::new(),
            image_storages: ["discs".into(), "sandpool-iso".into()].into(),
            other_storages: ["noiso".into()].into(),
            tamper_with_reads: None,
            guests_run_docker: false,
            guests_have_ipv6: false,
            memory_touched: None,
            agent_loss: 0.0,
            agent_misses: 0.0,
            read_time: Duration::ZERO,
            audit_nodes: true,
            audit_cluster: true,
            unreachable: false,
            refused_calls: Vec::new(),
            token_pool: None,
            grants: Vec::new(),
            denied: Vec::new(),
            resource_pools: vec!["sandpool".into()],
            version: 9,
        }
    }
}

impl Settings {
    pub(super) fn storage(&self) -> &'static str {
        if self.shared_storage { "ceph" } else { "local-lvm" }
    }

    /// Each storage's name, and the content that it takes.
    pub(super) fn storages(&self) -> impl Iterator<Item = (&str, &'static str)> {
        let for_images = self.image_storages.iter().map(|name| (&**name, "iso"));
        let others = self.other_storages.iter().map(|name| (&**name, "snippets"));
        [(self.storage(), "images")].into_iter().chain(for_images).chain(others)
    }

    pub(super) fn has_pool(&self, pool: &str) -> bool {
        self.resource_pools.iter().chain(&self.token_pool).any(|p| p == pool)
    }
}

/// Sleeps, but skips the timer for zero, which it would round up to a millisecond.
pub(super) async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}
