//! Guests, and the entries that record what happens to them.

use std::collections::BTreeMap;
use std::time::Instant;

use std::sync::Arc;

use super::discs::Disc;
use super::imitation::Agent;

pub(super) type Config = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Actor {
    /// Whoever uses the API token.
    Api,
    /// The test, standing in for an administrator.
    Person,
    /// The guest's own system.
    Guest,
}

/// What is behind a guest. A clone inherits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runs {
    /// Nothing boots. The guest is up at once, and its agent pretends to run a few programs.
    Nothing,
    /// Nothing boots, but the guest's agent starts programs on this machine. `powershell.exe` is `pwsh` there.
    HostPrograms,
    /// A small real Linux in QEMU, with the real agent.
    Qemu,
    /// The tools image in QEMU, booted from its disk as Proxmox would boot it.
    ToolsImage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// The guest was created. A clone begins as a stub, on the source's node and without its description yet.
    Created,
    /// The guest's configuration was changed, or a clone got its configuration.
    Configured,
    Started,
    Paused,
    Resumed,
    Stopped,
    /// The guest was destroyed, or a failed clone removed its own stub.
    Destroyed,
    Migrated,
    Templated,
    DiscInserted,
    /// The guest was given a disk of the guest whose instance is `lender`.
    DiskAttached {
        lender: u64,
        is_read_only: bool,
    },
    /// The agent started a program.
    Exec,
    /// The agent started one of sandpool's scripts, which may be sent any number of times.
    Script,
}

/// One effect on a guest, with the guest as that left it.
#[derive(Clone, Debug)]
pub struct Entry {
    pub at: jiff::Timestamp,
    pub actor: Actor,
    pub action: Action,
    pub vmid: u32,
    pub instance: u64,
    pub made_by: Actor,
    pub template: bool,
    pub node: String,
    pub source: Option<u32>,
    pub description: String,
    pub cards: Vec<String>,
    /// The SHA-256 of each file on the disc that was inserted.
    pub disc: Vec<String>,
}

/// A VM, a template or a container.
#[derive(Clone, Debug)]
pub struct Guest {
    pub vmid: u32,
    pub node: String,
    /// A number that tells apart the guests that have had one vmid. It is assigned when the guest is added.
    pub instance: u64,
    pub made_by: Actor,
    /// The vmid that the guest was cloned or copied from.
    pub source: Option<u32>,
    pub running: bool,
    /// Whether the guest is paused. A paused guest still counts as running.
    pub paused: bool,
    /// Whether the guest is paused because its storage has failed a write.
    pub(super) io_error: bool,
    /// Whether a change of the card has failed, which leaves it unplugged whatever the config says later.
    pub(super) is_unplugged: bool,
    pub runs: Runs,
    pub template: bool,
    pub pool: Option<String>,
    pub config: BTreeMap<String, String>,
    /// Changes that take effect when the guest next starts.
    pub pending: BTreeMap<String, String>,
    pub disc: Option<Arc<Disc>>,
    /// The guest's own firewall switch, which a clone inherits.
    pub firewall: bool,
    pub(super) vnc_password: String,
    pub(super) container: bool,
    pub(super) snapshots: BTreeMap<String, Config>,
    /// Whether the guest is a linked clone, whose disk depends on its source's.
    pub(super) linked: bool,
    /// Whether a clone or destroy task is at work on the guest.
    pub busy: bool,
    pub(super) boot: Option<Boot>,
    pub(super) agent: Agent,
}

/// What is fixed when a guest starts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Boot {
    pub at: Instant,
    pub memory: u64,
}

impl Guest {
    /// A running VM with 1024 MiB, an agent and no description.
    pub fn vm(vmid: u32, node: &str) -> Self {
        let mut guest = Self::blank(vmid, node, Actor::Person)
            .with("name", format!("guest-{vmid}"))
            .with("memory", 1024)
            .with("cores", 2)
            .with("scsi0", format!("ceph:vm-{vmid}-disk-0,size=32G"))
            .with("agent", 1)
            .with("net0", format!("virtio={},bridge=vmbr9", mac(vmid.into())));
        guest.running = true;
        guest
    }

    pub fn template(vmid: u32, node: &str) -> Self {
        Self { running: false, template: true, ..Self::vm(vmid, node) }
    }

    /// Returns a template whose clones are real guests, or `None` if real guests are not available.
    pub fn real_template(vmid: u32, node: &str) -> Option<Self> {
        super::qemu::image()?;
        Some(
            Self { runs: Runs::Qemu, ..Self::template(vmid, node) }
                .with("memory", 192)
                .with("ide2", "none,media=cdrom"),
        )
    }

    /// Returns a template whose clones boot the tools image, or `None` if real guests are not available.
    pub fn tools_template(vmid: u32, node: &str) -> Option<Self> {
        Some(Self { runs: Runs::ToolsImage, ..Self::real_template(vmid, node)? }.with("memory", 256))
    }

    pub fn container(vmid: u32, node: &str) -> Self {
        Self { container: true, ..Self::vm(vmid, node) }
    }

    /// Puts the card on the VLAN-aware bridge, with the tag of a private pool's template.
    pub fn parked(self) -> Self {
        let card = format!("virtio={},bridge={},tag=4094", self.mac(), super::network::VLAN_AWARE);
        self.with("net0", card)
    }

    /// Sets a configuration option.
    pub fn with(mut self, key: &str, value: impl ToString) -> Self {
        self.config.insert(key.into(), value.to_string());
        self
    }

    /// Takes a snapshot of the configuration so far. A template loses it when added.
    pub fn with_snapshot(mut self, name: &str) -> Self {
        self.snapshots.insert(name.into(), self.config.clone());
        self
    }

    pub(super) fn blank(vmid: u32, node: &str, made_by: Actor) -> Self {
        Self {
            vmid,
            node: node.into(),
            instance: 0,
            made_by,
            source: None,
            running: false,
            paused: false,
            io_error: false,
            is_unplugged: false,
            runs: Runs::Nothing,
            template: false,
            pool: None,
            config: Config::new(),
            pending: Config::new(),
            disc: None,
            firewall: false,
            vnc_password: String::new(),
            container: false,
            snapshots: BTreeMap::new(),
            linked: false,
            busy: false,
            boot: None,
            agent: Agent::default(),
        }
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.config.get(key).map(String::as_str)
    }

    /// Reads an option such as `protection: 1` or `agent: enabled=1,type=virtio`.
    pub(super) fn enabled(&self, key: &str) -> bool {
        let mut parts = self.get(key).unwrap_or_default().split(',');
        parts.any(|part| matches!(part, "1" | "enabled=1"))
    }

    pub(super) fn name(&self) -> String {
        self.get("name").map_or_else(|| format!("VM {}", self.vmid), Into::into)
    }

    /// Returns the MAC address of the guest's first network card.
    pub(super) fn mac(&self) -> &str {
        self.get("net0").and_then(|card| card.split([',', '=']).nth(1)).unwrap_or_default()
    }

    /// Returns the guest's memory, in MiB.
    pub(super) fn memory(&self) -> u64 {
        self.get("memory").and_then(|m| m.parse().ok()).unwrap_or(512)
    }

    pub(super) fn check_unlocked(&self) -> Result<(), String> {
        self.get("lock").map_or(Ok(()), |lock| Err(format!("VM is locked ({lock})")))
    }
}

pub(super) fn mac(seed: u64) -> String {
    let [.., a, b, c] = seed.to_be_bytes();
    format!("BC:24:11:{a:02X}:{b:02X}:{c:02X}")
}
