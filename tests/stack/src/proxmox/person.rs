//! What an administrator does behind the controller's back.
//!
//! A change to a guest does nothing if the vmid is empty. Migrating, copying and converting also do nothing
//! while a clone or destroy task is at work on the guest, as Proxmox's locks would refuse them.

use super::Proxmox;
use super::guest::{Action, Actor, Guest};

impl Proxmox {
    /// Adds a guest. Panics if its vmid is taken.
    pub fn add(&self, guest: Guest) {
        let vmid = guest.vmid;
        assert!(self.try_add(guest), "vmid {vmid} is taken");
    }

    /// Adds a guest if its vmid is free, and returns whether it was.
    pub fn try_add(&self, mut guest: Guest) -> bool {
        guest.made_by = Actor::Person;
        guest.busy = false;
        if guest.template {
            guest.snapshots.clear();
        }
        self.state().create(guest).is_some()
    }

    /// Puts back a VM that the token once made.
    pub fn restore(&self, mut guest: Guest) {
        guest.made_by = Actor::Api;
        assert!(self.state().create(guest).is_some(), "its vmid is taken");
    }

    /// Stops and destroys a guest, whatever locks it has.
    pub fn remove(&self, vmid: u32) {
        self.state().destroy(vmid, Actor::Person);
    }

    /// Moves a guest, which keeps running.
    pub fn migrate(&self, vmid: u32, node: &str) {
        let mut state = self.state();
        let movable = |g: &&mut Guest| !g.busy && g.node != node;
        let Some(guest) = state.guests.get_mut(&vmid).filter(movable) else { return };
        let memory = guest.boot.map_or(0, |boot| boot.memory);
        let from = std::mem::replace(&mut guest.node, node.into());
        state.node(&from).memory_used.lower(memory);
        state.node(node).memory_used.raise(memory);
        state.note(vmid, Actor::Person, Action::Migrated);
    }

    /// Makes a stopped full clone that keeps the description. Returns whether it could.
    pub fn copy(&self, from: u32, to: u32) -> bool {
        let mut state = self.state();
        let Some(source) = state.guests.get(&from).filter(|g| !g.busy) else { return false };
        let mut copy = Guest::blank(to, &source.node, Actor::Person);
        copy.source = Some(from);
        copy.container = source.container;
        copy.config = source.config.clone();
        copy.config.remove("lock");
        state.create(copy).is_some()
    }

    /// Stops a guest and converts it.
    pub fn make_template(&self, vmid: u32) {
        let mut state = self.state();
        if state.guests.get(&vmid).is_some_and(|g| !g.busy && !g.template) {
            state.stop(vmid, Actor::Person);
            state.guests.entry(vmid).and_modify(|guest| {
                guest.template = true;
                guest.snapshots.clear();
            });
            state.note(vmid, Actor::Person, Action::Templated);
        }
    }

    pub fn power_off(&self, vmid: u32) {
        self.state().stop(vmid, Actor::Person);
    }

    /// Suspends a running guest to memory, or resumes it.
    pub async fn set_paused(&self, vmid: u32, paused: bool) {
        self.cluster.set_paused(vmid, paused).await.expect("QEMU can be paused");
    }

    /// Puts a real guest's display in a graphics mode of this size, by the ports that a driver would use.
    pub async fn set_screen_size(&self, vmid: u32, width: u16, height: u16) {
        let machine = self.state().machines.get(vmid).expect("only real guests have a graphics card");
        let registers = [(4, 0), (1, width), (2, height), (3, 32), (4, 0x41)];
        let mode =
            registers.iter().flat_map(|(index, value)| [format!("o/h 0x1ce {index}"), format!("o/h 0x1cf {value}")]);
        for line in mode.chain(["i/b 0x3ba", "i/b 0x3da", "o/b 0x3c0 0x20"].map(String::from)) {
            let command = serde_json::json!({"execute": "human-monitor-command", "arguments": {"command-line": line}});
            machine.ask_monitor(&command).await.expect("QEMU takes commands");
        }
    }

    /// Halts a running guest, as QEMU does when its storage is full.
    pub async fn halt_for_io_error(&self, vmid: u32) {
        self.state().guests.entry(vmid).and_modify(|guest| guest.io_error = true);
        self.set_paused(vmid, true).await;
    }

    /// Sets or removes any option, `lock` included.
    pub fn set_config(&self, vmid: u32, key: &str, value: Option<&str>) {
        let mut state = self.state();
        let Some(guest) = state.guests.get_mut(&vmid) else { return };
        match value {
            Some(value) => guest.config.insert(key.into(), value.into()),
            None => guest.config.remove(key),
        };
        state.note(vmid, Actor::Person, Action::Configured);
    }

    /// Makes a change that waits for the guest's next start.
    pub fn set_pending(&self, vmid: u32, key: &str, value: &str) {
        self.state().guests.entry(vmid).and_modify(|guest| _ = guest.pending.insert(key.into(), value.into()));
    }

    /// Moves a guest's first network card to another bridge.
    pub fn set_bridge(&self, vmid: u32, bridge: &str) {
        let card = self.guest(vmid).map(|guest| format!("virtio={},bridge={bridge}", guest.mac()));
        self.set_config(vmid, "net0", card.as_deref());
    }

    pub fn set_firewall(&self, vmid: u32, enabled: bool) {
        self.state().guests.entry(vmid).and_modify(|guest| guest.firewall = enabled);
    }

    /// Makes this guest's agent never answer again.
    pub fn silence_agent(&self, vmid: u32) {
        self.state().guests.entry(vmid).and_modify(|g| g.agent.silent = true);
    }

    /// Makes the agent of a guest that never boots say that its disk is full.
    pub fn fill_disk(&self, vmid: u32) {
        self.state().guests.entry(vmid).and_modify(|g| g.agent.is_disk_full = true);
    }

    /// Makes the guest's agent lose its commands and their results, as when it restarts.
    pub fn forget_commands(&self, vmid: u32) {
        self.state().guests.entry(vmid).and_modify(|g| g.agent.forget_commands());
    }
}
