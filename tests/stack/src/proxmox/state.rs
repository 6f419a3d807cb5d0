//! The cluster's state, behind one lock that is never held across an await.

use super::display::Proxy;
use std::collections::{BTreeMap, HashMap};
use std::ops::{AddAssign, SubAssign};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use super::discs::Disc;
use super::faults::{Call, Faults, Observer};
use super::guest::{Action, Actor, Boot, Entry, Guest};
use super::inventory::Samples;
use super::machines::Machines;
use super::settings::Settings;
use super::tasks::Tasks;

/// The number of API workers on each node, which is pvedaemon's default.
const WORKERS: usize = 3;

#[derive(Clone)]
pub struct Cluster(Arc<Mutex<State>>);

impl Cluster {
    pub fn new(nodes: &[(&str, u64)]) -> Self {
        let node = |memory| Node {
            up: true,
            memory,
            memory_used: Gauge::default(),
            memory_sampled: 0,
            agent_calls: Gauge::default(),
            workers: Arc::new(Semaphore::new(WORKERS)),
        };
        let nodes = nodes.iter().map(|&(name, memory)| (name.into(), node(memory))).collect();
        Self(Arc::new(Mutex::new(State { nodes, ..State::default() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Nothing has changed since the lock was last held, so a sample that fell due in between
        // can be taken now, with no timer.
        state.sample_if_due();
        for vmid in state.machines.halted() {
            state.stop(vmid, Actor::Guest);
        }
        state
    }
}

#[derive(Default)]
pub struct State {
    pub settings: Settings,
    pub nodes: BTreeMap<String, Node>,
    pub guests: BTreeMap<u32, Guest>,
    pub machines: Machines,
    /// The uploaded ISO images, by volume.
    pub images: BTreeMap<String, Arc<Disc>>,
    pub abandoned_uploads: usize,
    /// When each vmid was last stopped.
    pub stops: HashMap<u32, Instant>,
    /// The VNC proxies that wait for a connection, by ticket.
    pub proxies: HashMap<String, Proxy>,
    pub samples: Samples,
    pub tasks: Tasks,
    pub record: Vec<Entry>,
    pub calls: HashMap<Call, u64>,
    pub worker_time: HashMap<Call, Duration>,
    pub transcript: Option<Vec<super::http::Asked>>,
    pub operations: Gauge<usize>,
    pub faults: Faults,
    pub observer: Option<Observer>,
    instances: u64,
}

/// One node of the cluster. Its memory figures are in MiB.
pub struct Node {
    pub up: bool,
    pub memory: u64,
    pub memory_used: Gauge<u64>,
    pub memory_sampled: u64,
    pub agent_calls: Gauge<usize>,
    pub workers: Arc<Semaphore>,
}

#[derive(Default)]
pub struct Gauge<T> {
    pub now: T,
    pub peak: T,
}

impl<T: AddAssign + SubAssign + Ord + Copy> Gauge<T> {
    pub fn raise(&mut self, by: T) {
        self.now += by;
        self.peak = self.peak.max(self.now);
    }

    pub fn lower(&mut self, by: T) {
        self.now -= by;
    }
}

impl State {
    /// Returns a node. Panics on an unknown name: requests are checked first, so that is a mistake in a test.
    pub fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.get_mut(name).unwrap_or_else(|| panic!("no node named {name}"))
    }

    pub fn reachable(&self, node: &str) -> bool {
        !self.settings.unreachable && self.nodes.get(node).is_some_and(|n| n.up)
    }

    pub fn set_node_up(&mut self, node: &str, up: bool) {
        let was_up = std::mem::replace(&mut self.node(node).up, up);
        if up && !was_up {
            let on_node = self.guests.values().filter(|g| g.node == node);
            for vmid in on_node.map(|g| g.vmid).collect::<Vec<_>>() {
                self.stop(vmid, Actor::Person);
            }
        }
    }

    /// Returns the VM as one node sees it. A node is blind to containers and to other nodes' guests.
    pub fn vm(&mut self, node: &str, vmid: u32) -> Result<&mut Guest, String> {
        let vm = self.guests.get_mut(&vmid).filter(|g| g.node == node && !g.container);
        vm.ok_or_else(|| format!("Configuration file 'nodes/{node}/qemu-server/{vmid}.conf' does not exist"))
    }

    /// Returns the VM that a task began with, unless a person has taken it away since.
    pub fn same_vm(&mut self, node: &str, vmid: u32, instance: u64) -> Result<&mut Guest, String> {
        let vm = self.vm(node, vmid).ok().filter(|vm| vm.instance == instance);
        vm.ok_or_else(|| not_found(node, vmid))
    }

    pub fn check_quorum(&self) -> Result<(), String> {
        let quorum = self.settings.quorum.then_some(());
        quorum.ok_or_else(|| "cluster not ready - no quorum?".into())
    }

    /// Checks that a VM's config can be written. Without quorum the cluster filesystem is read-only.
    pub fn check_writable(&self, node: &str, vmid: u32) -> Result<(), String> {
        self.check_quorum().map_err(|_| {
            let path = config_path(node, vmid);
            format!("unable to open file '{path}.tmp.1024' - Permission denied")
        })
    }

    /// Adds a guest and returns its instance number, unless the vmid is taken.
    pub fn create(&mut self, mut guest: Guest) -> Option<u64> {
        let (vmid, actor, running) = (guest.vmid, guest.made_by, guest.running);
        assert!(self.nodes.contains_key(&guest.node), "no node named {}", guest.node);
        if self.guests.contains_key(&vmid) {
            return None;
        }
        self.instances += 1;
        guest.instance = self.instances;
        guest.boot = None;
        self.machines.create(&guest);
        self.guests.insert(vmid, guest);
        self.set_power(vmid, running);
        self.note(vmid, actor, Action::Created);
        Some(self.instances)
    }

    pub fn destroy(&mut self, vmid: u32, actor: Actor) {
        self.stop(vmid, actor);
        self.note(vmid, actor, Action::Destroyed);
        self.guests.remove(&vmid).into_iter().for_each(|guest| self.machines.switch.remove(guest.instance));
        self.settings.grants.retain(|grant| grant.path != format!("/vms/{vmid}"));
        self.machines.destroy(vmid);
    }

    pub fn start(&mut self, vmid: u32, actor: Actor) {
        if self.set_power(vmid, true) {
            self.note(vmid, actor, Action::Started);
        }
    }

    pub fn stop(&mut self, vmid: u32, actor: Actor) {
        if self.set_power(vmid, false) {
            self.stops.insert(vmid, Instant::now());
            self.note(vmid, actor, Action::Stopped);
        }
    }

    /// Records an action, if the guest exists. Any action may have changed where its card leads.
    pub fn note(&mut self, vmid: u32, actor: Actor, action: Action) {
        let Some(guest) = self.guests.get(&vmid) else { return };
        self.machines.switch.follow(guest);
        self.record.push(Entry {
            at: jiff::Timestamp::now(),
            actor,
            action,
            vmid,
            instance: guest.instance,
            made_by: guest.made_by,
            template: guest.template,
            node: guest.node.clone(),
            source: guest.source,
            cards: guest
                .config
                .iter()
                .filter(|(key, _)| key.starts_with("net"))
                .map(|(_, card)| card.clone())
                .collect(),
            description: guest.get("description").unwrap_or_default().into(),
            disc: guest
                .disc
                .as_ref()
                .filter(|_| action == Action::DiscInserted)
                .map(|disc| disc.hashes())
                .unwrap_or_default(),
        });
    }

    /// Powers a guest on or off, and returns whether anything changed. As on a real node, memory can be overcommitted.
    fn set_power(&mut self, vmid: u32, on: bool) -> bool {
        let attached = self.attached(vmid);
        let Some(guest) = self.guests.get_mut(&vmid).filter(|g| g.boot.is_some() != on) else {
            return false;
        };
        (guest.running, guest.paused, guest.is_unplugged) = (on, false, false);
        match self.machines.get(vmid) {
            Some(machine) if on => machine.start(guest, &attached),
            Some(machine) => machine.stop(),
            None => {}
        }
        guest.agent.forget_commands();
        guest.config.append(&mut guest.pending);
        let node = guest.node.clone();
        if let Some(boot) = guest.boot.take() {
            self.node(&node).memory_used.lower(boot.memory);
        } else {
            let memory = guest.memory();
            guest.boot = Some(Boot { at: Instant::now(), memory });
            self.node(&node).memory_used.raise(memory);
        }
        true
    }
}

pub fn config_path(node: &str, vmid: u32) -> String {
    format!("/etc/pve/nodes/{node}/qemu-server/{vmid}.conf")
}

/// One of Proxmox's two messages for a node that has no such VM. [`State::vm`] gives the other.
pub fn not_found(node: &str, vmid: u32) -> String {
    format!("unable to find configuration file for VM {vmid} on node '{node}'")
}
