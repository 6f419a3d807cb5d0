//! Listings and status. Part of each listing is a sample, which lags behind the truth.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::guest::Guest;
use super::reply::{Failure, Reply};
use super::settings::Settings;
use super::state::State;

const SAMPLE_LIFE: Duration = Duration::from_secs(300);
const CPUS: u32 = 16;

pub struct Samples {
    taken: Instant,
    /// The samples are stored by vmid, so that a new guest shows its predecessor's figures at first.
    guests: HashMap<u32, Sample>,
}

impl Default for Samples {
    fn default() -> Self {
        Self { taken: Instant::now(), guests: HashMap::new() }
    }
}

struct Sample {
    at: Instant,
    name: String,
    template: bool,
    memory: u64,
    /// The memory that the host sees the guest use, which only Proxmox VE 9 tells.
    host_memory: Option<u64>,
    started: Option<Instant>,
}

impl Sample {
    fn of(guest: &Guest, settings: &Settings, at: Instant) -> Self {
        let started = guest.boot.map(|boot| boot.at);
        let host_memory = (settings.version >= 9).then(|| touched(guest, settings));
        Self { at, name: guest.name(), template: guest.template, memory: guest.memory(), host_memory, started }
    }

    fn to_json(&self) -> Value {
        let mut row = json!({
            "name": self.name,
            "status": if self.started.is_some() { "running" } else { "stopped" },
            "template": u8::from(self.template),
            "maxmem": self.memory << 20,
            "mem": self.started.map_or(0, |_| self.memory << 20),
            "uptime": self.started.map_or(0, |started| (self.at - started).as_secs()),
        });
        if let Some(used) = self.host_memory {
            row["memhost"] = (used << 20).into();
        }
        row
    }
}

/// The memory that a guest takes from its node, in MiB.
fn touched(guest: &Guest, settings: &Settings) -> u64 {
    guest.boot.map_or(0, |boot| settings.memory_touched.unwrap_or(boot.memory))
}

impl State {
    pub fn sample_if_due(&mut self) {
        let (lag, age) = (self.settings.inventory_lag, self.samples.taken.elapsed());
        if !lag.is_zero() && age >= lag {
            let overdue = Duration::from_nanos_u128(age.as_nanos() % lag.as_nanos());
            self.sample(self.samples.taken + (age - overdue));
        }
    }

    fn sample(&mut self, at: Instant) {
        self.samples.taken = at;
        for (name, node) in &mut self.nodes {
            let guests = self.guests.values().filter(|guest| guest.node == *name);
            node.memory_sampled = guests.map(|guest| touched(guest, &self.settings)).sum::<u64>().min(node.memory);
        }
        for guest in self.guests.values().filter(|guest| self.nodes[&guest.node].up) {
            self.samples.guests.insert(guest.vmid, Sample::of(guest, &self.settings, at));
        }
        self.samples.guests.retain(|_, sample| at - sample.at < SAMPLE_LIFE);
    }

    pub fn resources(&mut self, kind: Option<&str>) -> Value {
        if self.settings.inventory_lag.is_zero() {
            self.sample(Instant::now());
        }
        let mut rows = Vec::new();
        if matches!(kind, None | Some("vm")) {
            let visible = |g: &&Guest| self.may(&format!("/vms/{}", g.vmid), "VM.Audit");
            rows.extend(self.guests.values().filter(visible).map(|guest| self.guest_row(guest)));
        }
        if matches!(kind, None | Some("node")) {
            rows.extend(self.nodes.keys().map(|name| self.node_row(name)));
        }
        if matches!(kind, None | Some("storage")) {
            let is_visible = |(storage, _): &(&str, &str)| self.may(&format!("/storage/{storage}"), "Datastore.Audit");
            for (storage, content) in self.settings.storages().filter(is_visible) {
                rows.extend(self.nodes.keys().map(|node| self.storage_row(node, storage, content)));
            }
        }
        if kind.is_none() {
            let pools = self.settings.resource_pools.iter().filter(|it| self.may(&format!("/pool/{it}"), "Pool.Audit"));
            rows.extend(pools.map(|pool| json!({"id": format!("/pool/{pool}"), "type": "pool", "pool": pool})));
        }
        rows.into()
    }

    fn storage_row(&self, node: &str, storage: &str, content: &str) -> Value {
        let used = if storage == self.settings.storage() { self.settings.storage_used } else { 0 };
        json!({
            "id": format!("storage/{node}/{storage}"), "type": "storage", "node": node, "storage": storage,
            "status": "available", "content": content, "disk": used << 30, "maxdisk": 100u64 << 30,
        })
    }

    fn guest_row(&self, guest: &Guest) -> Value {
        let sample = self.samples.guests.get(&guest.vmid);
        let mut row = sample.map_or_else(|| json!({"status": "unknown"}), Sample::to_json);
        let kind = if guest.container { "lxc" } else { "qemu" };
        row["id"] = format!("{kind}/{}", guest.vmid).into();
        row["type"] = kind.into();
        row["node"] = guest.node.as_str().into();
        let audited = |pool: &&str| self.may(&format!("/pool/{pool}"), "Pool.Audit");
        if let Some(pool) = guest.pool.as_deref().filter(audited) {
            row["pool"] = pool.into();
        }
        with_identity(row, guest)
    }

    fn node_row(&self, name: &str) -> Value {
        let node = &self.nodes[name];
        let mut row = json!({
            "id": format!("node/{name}"),
            "type": "node",
            "node": name,
            "status": if node.up { "online" } else { "offline" },
        });
        if self.settings.maintenance.contains(name) {
            row["hastate"] = "maintenance".into();
        }
        if node.up && self.may("/nodes", "Sys.Audit") {
            row["maxmem"] = (node.memory << 20).into();
            row["mem"] = (node.memory_sampled << 20).into();
            row["maxcpu"] = CPUS.into();
            row["cpu"] = 0.01.into();
        }
        row
    }

    pub fn vm_status(&mut self, node: &str, vmid: u32) -> Reply {
        self.vm(node, vmid)?;
        let vm = &self.guests[&vmid];
        let mut status = Sample::of(vm, &self.settings, Instant::now()).to_json();
        status["qmpstatus"] = match (vm.paused, vm.io_error) {
            (true, true) => "io-error".into(),
            (true, false) => "paused".into(),
            (false, _) => status["status"].clone(),
        };
        status["ha"] = json!({"managed": 0});
        if vm.enabled("agent") {
            status["agent"] = 1.into();
        }
        if let Some(fields) = status.as_object_mut().filter(|_| !vm.template) {
            fields.remove("template");
        }
        Ok(with_identity(status, vm))
    }

    pub fn node_status(&self, name: &str) -> Value {
        let node = &self.nodes[name];
        let (total, used) = (node.memory << 20, node.memory_used.now.min(node.memory) << 20);
        // The page cache takes most of what is available, so `free` misleads.
        let mut memory = json!({"total": total, "used": used, "free": (total - used) / 8});
        if self.settings.version >= 9 {
            memory["available"] = (total - used).into();
        }
        json!({"memory": memory, "cpu": 0.01, "cpuinfo": {"cpus": CPUS}})
    }

    pub fn cluster_status(&self, local: &str) -> Value {
        let cluster = json!({
            "type": "cluster",
            "id": "cluster",
            "name": "simulated",
            "nodes": self.nodes.len(),
            "quorate": u8::from(self.settings.quorum),
        });
        let nodes = self.nodes.iter().zip(1..).map(|((name, node), number)| {
            json!({
                "type": "node",
                "id": format!("node/{name}"),
                "name": name,
                "nodeid": number,
                "online": u8::from(node.up),
                "local": u8::from(name == local),
            })
        });
        // A lone node is in no cluster.
        let is_clustered = self.nodes.len() > 1 || !self.settings.quorum;
        is_clustered.then_some(cluster).into_iter().chain(nodes).collect()
    }

    /// Serves `nextid`, which answers even without quorum, and reserves nothing.
    pub fn next_id(&self, vmid: Option<u32>) -> Reply {
        let free = |vmid: &u32| !self.guests.contains_key(vmid);
        let vmid = vmid.or_else(|| (100..).find(free)).unwrap_or_default();
        if !free(&vmid) {
            return Err(Failure::parameter("vmid", format!("VM {vmid} already exists")));
        }
        Ok(vmid.to_string().into())
    }

    pub fn version(&self) -> Value {
        let (release, patch) = if self.settings.version < 9 { ("8.4", 21) } else { ("9.2", 11) };
        json!({"release": release, "version": format!("{release}.{patch}"), "repoid": "00000000"})
    }
}

/// Adds the fields that are always fresh.
fn with_identity(mut row: Value, guest: &Guest) -> Value {
    row["vmid"] = guest.vmid.into();
    for key in ["lock", "tags"] {
        if let Some(value) = guest.get(key) {
            row[key] = value.into();
        }
    }
    row
}
