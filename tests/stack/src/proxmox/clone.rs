//! Cloning, with each half-made stage that a client can see.

use super::network::with_mac;
use std::time::Duration;

use super::access::forbidden;
use super::faults::Fault;
use super::guest::{Action, Actor, Config, Guest};
use super::params::missing;
use super::reply::Reply;
use super::routes::Request;
use super::settings::pause;
use super::state::{Cluster, State, config_path, not_found};
use super::storage::Outage;
use super::tasks::{self, Ending, Worker};

const NEWID_LOCK_WAIT: Duration = Duration::from_secs(1);

struct CloneOptions {
    newid: u32,
    name: Option<String>,
    description: Option<String>,
    pool: Option<String>,
    target: String,
    snapshot: Option<String>,
    full: Option<bool>,
}

pub fn begin(cluster: &Cluster, request: &Request) -> Reply {
    let Request { node, vmid, params, .. } = request;
    let text = |name| params.get(name).map(String::from);
    let options = CloneOptions {
        newid: params.number("newid").ok_or_else(|| missing("newid"))?,
        name: text("name"),
        description: text("description"),
        pool: text("pool"),
        target: text("target").unwrap_or_else(|| node.clone()),
        snapshot: text("snapname"),
        full: params.get("full").map(|full| full == "1"),
    };
    let mut state = cluster.state();
    if let Some(pool) = options.pool.as_ref().filter(|pool| !state.settings.has_pool(pool)) {
        return Err(forbidden(&format!("pool '{pool}' does not exist")));
    }
    if !state.nodes.contains_key(&options.target) {
        return Err(format!("no such cluster node '{}'", options.target).into());
    }
    let (config, linked) = options.check(&mut state, node, *vmid)?;
    for name in ["storage", "format"] {
        if linked && params.get(name).is_some() {
            return Err(format!("parameter '{name}' not allowed for linked clones").into());
        }
    }
    state.authorize_hardware(&config)?;
    drop(state);
    Ok(tasks::spawn(cluster, request, "qmclone", |worker| options.run(worker)))
}

/// Serves `feature`, which says whether a linked clone can be made, and on which nodes the disks can be used.
pub fn feature(cluster: &Cluster, request: &Request) -> Reply {
    let Request { node, vmid, params, .. } = request;
    let mut state = cluster.state();
    let (source, snapshot) = (state.vm(node, *vmid)?.clone(), params.get("snapname"));
    if let Some(name) = snapshot.filter(|name| !source.snapshots.contains_key(*name)) {
        return Err(format!("snapshot '{name}' does not exist").into());
    }
    let disabled = state.settings.storage_outages.get(node) == Some(&Outage::Disabled);
    let nodes = state.nodes.keys().filter(|name| !disabled && (state.settings.shared_storage || *name == node));
    let has_feature =
        params.get("feature").ok_or_else(|| missing("feature"))? != "clone" || state.can_link(&source, snapshot);
    Ok(serde_json::json!({"hasFeature": u8::from(has_feature), "nodes": Vec::from_iter(nodes)}))
}

impl CloneOptions {
    /// Checks that the clone can be made, once for the request and again in the task.
    /// Returns the configuration to inherit, and whether the clone is linked.
    fn check(&self, state: &mut State, node: &str, vmid: u32) -> Result<(Config, bool), String> {
        let Self { newid, target, .. } = self;
        state.check_quorum()?;
        let source = state.vm(node, vmid).map_err(|_| not_found(node, vmid))?;
        source.check_unlocked()?;
        let config = match &self.snapshot {
            Some(name) => {
                let snapshot = source.snapshots.get(name);
                snapshot.ok_or_else(|| format!("snapshot '{name}' does not exist"))?.clone()
            }
            None => source.config.clone(),
        };
        let linked = !self.full.unwrap_or(!source.template);
        let linkable = state.can_link(&state.guests[&vmid], self.snapshot.as_deref());
        if target != node && !state.settings.shared_storage {
            return Err(format!("can't clone VM to node '{target}' (VM uses local storage)"));
        }
        if state.vm(node, *newid).is_ok() {
            return Err(format!("unable to create VM {newid}: config file already exists"));
        }
        if state.settings.storage_outages.get(node) == Some(&Outage::Disabled) {
            state.activate_storage(node)?;
        }
        if linked && !linkable {
            let volume = format!("{}:vm-{vmid}-disk-0", state.settings.storage());
            let what = if self.snapshot.is_some() { "a snapshot of " } else { "" };
            return Err(format!("Linked clone feature is not supported for {what}'{volume}' (scsi0)"));
        }
        Ok((config, linked))
    }

    async fn run(self, worker: Worker) -> Result<(), Ending> {
        let Worker { cluster, node, settings, .. } = &worker;
        let (newid, step) = (self.newid, settings.clone_time / 5);

        // During this pause the client has its UPID, and the vmid still looks free.
        pause(step).await;
        let _lock = cluster.lock_vm(node, newid, NEWID_LOCK_WAIT).await?;
        let (instance, config) = self.write_stub(&worker)?;

        pause(step).await;
        if matches!(worker.fault, Some(Fault::StuckLock)) {
            cluster.state().same_vm(node, newid, instance)?.busy = false;
            return Err(Ending::Killed);
        }
        let allocated = cluster.state().allocate_volumes(node, newid, &config);
        if let Err(cause) = worker.use_storage().await.and(allocated).and(worker.injected_error()) {
            let mut state = cluster.state();
            state.same_vm(node, newid, instance)?;
            state.destroy(newid, Actor::Api);
            return Err(format!("clone failed: {cause}").into());
        }
        {
            let mut state = cluster.state();
            state.same_vm(node, newid, instance)?.config = config;
            state.note(newid, Actor::Api, Action::Configured);
        }

        pause(step * 2).await;
        cluster.state().same_vm(node, newid, instance)?.config.remove("lock");

        // During this pause the clone looks finished, but is on the wrong node and in no resource pool.
        pause(step).await;
        let mut state = cluster.state();
        let vm = state.same_vm(node, newid, instance)?;
        (vm.node, vm.pool, vm.busy) = (self.target, self.pool, false);
        Ok(())
    }

    /// Creates the clone's locked stub. Returns its instance, and the configuration that it gets with its first disk.
    fn write_stub(&self, worker: &Worker) -> Result<(u64, Config), String> {
        let Worker { cluster, node, vmid, settings, .. } = worker;
        let mut state = cluster.state();
        let (mut config, linked) = self.check(&mut state, node, *vmid)?;
        let mut stub = Guest::blank(self.newid, node, Actor::Api)
            .with("lock", "clone")
            .with("description", " qmclone temporary file");
        (stub.source, stub.linked, stub.busy) = (Some(*vmid), linked, true);
        (stub.runs, stub.firewall) = (state.guests[vmid].runs, state.guests[vmid].firewall);
        // Only here does a container, or a VM on another node, get in the way.
        let instance = state.create(stub).ok_or_else(|| {
            let path = config_path(node, self.newid);
            format!("close (rename) atomic file '{path}' failed: File exists")
        })?;

        let source_name = config.remove("name").unwrap_or_else(|| vmid.to_string());
        let name = self.name.clone().unwrap_or_else(|| format!("Copy-of-VM-{source_name}"));
        let disk = format!("{}:vm-{}-disk-0,size=32G", settings.storage(), self.newid);
        for ((_, card), number) in config.iter_mut().filter(|(key, _)| key.starts_with("net")).zip(0..) {
            *card = with_mac(card, instance + (number << 20));
        }
        let own = [("name", name), ("scsi0", disk), ("lock", "clone".into())];
        config.extend(own.map(|(key, value)| (key.into(), value)));
        config.extend(self.description.clone().map(|text| ("description".into(), text)));
        Ok((instance, config))
    }
}
