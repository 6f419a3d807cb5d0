//! A VM's configuration, power and destruction.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::faults::Fault;
use super::guest::{Action, Actor, Guest};
use super::network::check_plug;
use super::reply::{Failure, Reply};
use super::routes::Request;
use super::settings::{Settings, pause};
use super::state::{Cluster, State, not_found};
use super::tasks::{self, Ending, VM_LOCK_WAIT, Worker};

const CLEANUP_WAIT: std::time::Duration = std::time::Duration::from_secs(30);
const WRITABLE: [&str; 4] = ["description", "protection", "onboot", "tags"];

pub fn read_config(cluster: &Cluster, request: &Request) -> Reply {
    let mut state = cluster.state();
    let vm = state.vm(&request.node, request.vmid)?;
    let config = match request.params.get("snapshot") {
        Some(name) => vm.snapshots.get(name).ok_or_else(|| format!("snapshot '{name}' does not exist"))?,
        None => &vm.config,
    };
    let mut reply = Value::from_iter([("digest", digest(vm))]);
    for (key, value) in config {
        reply[key] = match (key.as_str(), value.parse::<u64>()) {
            // `memory` and `agent` are property strings, so they stay text.
            ("protection" | "onboot" | "cores" | "sockets" | "balloon", Ok(n)) => n.into(),
            _ => value.trim_end().into(),
        };
    }
    if vm.template {
        reply["template"] = 1.into();
    }
    Ok(reply)
}

pub fn read_pending(cluster: &Cluster, request: &Request) -> Reply {
    let mut state = cluster.state();
    let vm = state.vm(&request.node, request.vmid)?;
    let row = |key: &String| {
        let fields = [("key", Some(key)), ("value", vm.config.get(key)), ("pending", vm.pending.get(key))];
        Value::from_iter(fields.into_iter().filter_map(|(field, value)| Some((field, value?.as_str()))))
    };
    let rows = BTreeSet::from_iter(vm.config.keys().chain(vm.pending.keys())).into_iter().map(row);
    let template = vm.template.then(|| json!({"key": "template", "value": 1}));
    Ok(rows.chain(template).chain([json!({"key": "digest", "value": digest(vm)})]).collect())
}

pub async fn write_config(cluster: &Cluster, request: &Request) -> Reply {
    let Request { node, vmid, params, .. } = request;
    let deleted: Vec<_> = split_list(params.get("delete").unwrap_or_default()).collect();
    for &key in &deleted {
        if key == "lock" {
            return Err("only root can set 'lock' config".to_string().into());
        } else if !WRITABLE.contains(&key) {
            return Err(Failure::parameter("delete", format!("unknown option '{key}'")));
        } else if params.get(key).is_some() {
            let problem = format!("you can't use '-{key}' and -delete '{key}' at the same time");
            return Err(Failure::parameter("delete", problem));
        }
    }
    let mut written = Vec::new();
    for key in WRITABLE {
        match (key, params.get(key)) {
            ("tags", Some(tags)) => written.push((key.into(), normalise_tags(tags)?)),
            (_, Some(value)) => written.push((key.into(), value.into())),
            (_, None) => {}
        }
    }
    let drives = Vec::from_iter(params.names().filter(|name| name.starts_with("ide") || name.starts_with("sata")));
    let cards = Vec::from_iter(params.names().filter(|name| name.starts_with("net")));
    let disks = Vec::from_iter(params.names().filter(|name| name.starts_with("virtio")));
    if written.is_empty() && deleted.is_empty() && drives.is_empty() && cards.is_empty() && disks.is_empty() {
        return Err("no options specified".to_string().into());
    }

    let _lock = cluster.lock_vm(node, *vmid, VM_LOCK_WAIT).await?;
    {
        let mut state = cluster.state();
        let writable = state.check_writable(node, *vmid);
        let vm = state.vm(node, *vmid)?;
        if params.get("digest").is_some_and(|given| given != digest(vm)) {
            return Err("checksum mismatch (file change by other user?)".to_string().into());
        }
        vm.check_unlocked().and(writable)?;
        vm.config.extend(written);
        vm.config.retain(|key, value| !value.is_empty() && !deleted.contains(&key.as_str()));
        state.note(*vmid, Actor::Api, Action::Configured);
    }
    for card in cards {
        super::network::set_card(cluster, request, card).await?;
    }
    for drive in drives {
        set_drive(cluster, request, drive).await?;
    }
    for disk in disks {
        super::disks::set_disk(cluster, request, disk).await?;
    }
    Ok(Value::Null)
}

/// Sets a CD drive. The medium of a drive that exists changes at once. A new drive waits for the next start.
async fn set_drive(cluster: &Cluster, Request { node, vmid, params, .. }: &Request, drive: &str) -> Result<(), String> {
    let value = params.get(drive).unwrap_or_default();
    let (machine, disc) = {
        let mut state = cluster.state();
        let volume = value.split(',').next().filter(|file| *file != "none");
        let disc = volume
            .map(|volume| state.images.get(volume).cloned().ok_or(format!("volume '{volume}' does not exist")))
            .transpose()?;
        let vm = state.vm(node, *vmid)?;
        if vm.running && !vm.config.contains_key(drive) {
            vm.pending.insert(drive.into(), value.into());
            return Ok(());
        }
        vm.config.insert(drive.into(), value.into());
        vm.disc = disc.clone();
        let running = vm.running;
        if disc.is_some() {
            state.note(*vmid, Actor::Api, Action::DiscInserted);
        }
        (state.machines.get(*vmid).filter(|_| running), disc)
    };
    let command = match disc {
        Some(disc) => {
            json!({"execute": "blockdev-change-medium", "arguments": {"id": "ide2", "filename": disc.path, "format": "raw", "force": true}})
        }
        None => json!({"execute": "eject", "arguments": {"id": "ide2", "force": true}}),
    };
    let Some(machine) = machine else { return Ok(()) };
    machine.ask_monitor(&command).await.map(drop)
}

/// Returns the config's digest, which is shaped like the real SHA-1, and likewise depends on the content alone.
fn digest(vm: &Guest) -> String {
    let mut hasher = DefaultHasher::new();
    // The digests in `tests/released` depend on exactly what is hashed here.
    (&vm.config, &vm.snapshots, vm.template).hash(&mut hasher);
    vm.pending.iter().for_each(|change| change.hash(&mut hasher));
    format!("{:040x}", hasher.finish())
}

fn split_list(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ';', ' ']).filter(|item| !item.is_empty())
}

fn normalise_tags(tags: &str) -> Result<String, Failure> {
    let tags: BTreeSet<_> = split_list(tags).map(str::to_lowercase).collect();
    let allowed = |(i, c): (usize, char)| c.is_ascii_alphanumeric() || c == '_' || i > 0 && "-+.".contains(c);
    if !tags.iter().all(|tag| tag.char_indices().all(allowed)) {
        return Err(Failure::parameter("tags", "invalid format - invalid characters in tag\n"));
    }
    Ok(Vec::from_iter(tags).join(";"))
}

pub fn start(cluster: &Cluster, request: &Request) -> Reply {
    fn check(vm: &Guest) -> Result<u64, String> {
        if vm.template {
            return Err("you can't start a vm if it's a template".into());
        }
        vm.check_unlocked()?;
        if vm.running {
            return Err(format!("VM {} already running", vm.vmid));
        }
        Ok(vm.instance)
    }
    cluster.state().check_quorum()?;
    Ok(tasks::spawn(cluster, request, "qmstart", |worker| async move {
        let Worker { ref cluster, ref node, vmid, .. } = worker;
        let lock = cluster.lock_vm(node, vmid, VM_LOCK_WAIT).await?;
        let instance = check(cluster.state().vm(node, vmid)?)?;
        pause(worker.settings.start_time).await;
        worker.injected_error()?;
        let mut state = cluster.state();
        check(state.same_vm(node, vmid, instance)?)?;
        state.activate_volumes(&state.guests[&vmid])?;
        for (_, card) in state.guests[&vmid].config.iter().filter(|(key, _)| key.starts_with("net")) {
            check_plug(card, &state.settings)
                .map_err(|why| Ending::Logged("start failed: QEMU exited with code 1".into(), why))?;
        }
        state.start(vmid, Actor::Api);
        let Settings { version, cleanup_time, .. } = worker.settings;
        if version >= 9 && state.stops.get(&vmid).is_some_and(|at| at.elapsed() < cleanup_time) {
            // Proxmox's cleanup after the vmid's last VM mistakes this VM for that one, and waits for it to end.
            tokio::spawn(async move {
                let _lock = lock;
                pause(CLEANUP_WAIT).await;
            });
        }
        Ok(())
    }))
}

pub fn stop(cluster: &Cluster, request: &Request) -> Reply {
    Ok(tasks::spawn(cluster, request, "qmstop", |worker| async move {
        let Worker { ref cluster, ref node, vmid, .. } = worker;
        let _lock = cluster.lock_vm(node, vmid, VM_LOCK_WAIT).await?;
        worker.injected_error()?;
        let instance = match cluster.state().vm(node, vmid) {
            Ok(vm) if vm.running => vm.check_unlocked().map(|()| vm.instance)?,
            Ok(_) => return Ok(()),
            Err(_) => return Err(not_found(node, vmid).into()),
        };
        pause(worker.settings.stop_time).await;
        // Proxmox asks QEMU to quit, which writes out what the guest has written. So does a pause.
        let machine = cluster.state().machines.get(vmid);
        if let Some(machine) = machine {
            let _ = machine.ask_monitor(&json!({"execute": "stop"})).await;
        }
        let mut state = cluster.state();
        state.same_vm(node, vmid, instance)?;
        state.stop(vmid, Actor::Api);
        Ok(())
    }))
}

/// Suspends to memory, or resumes. Of all locks, only a backup's allows that.
pub fn set_paused(cluster: &Cluster, request: &Request, paused: bool) -> Reply {
    if !cluster.state().vm(&request.node, request.vmid)?.running {
        return Err(format!("VM {} not running", request.vmid).into());
    }
    Ok(tasks::spawn(cluster, request, if paused { "qmpause" } else { "qmresume" }, |worker| async move {
        let _lock = worker.cluster.lock_vm(&worker.node, worker.vmid, VM_LOCK_WAIT).await?;
        worker.injected_error()?;
        match worker.cluster.state().vm(&worker.node, worker.vmid)? {
            vm if vm.get("lock") == Some("backup") => {}
            vm => vm.check_unlocked()?,
        }
        worker.cluster.set_paused(worker.vmid, paused).await?;
        worker.cluster.state().note(worker.vmid, Actor::Api, if paused { Action::Paused } else { Action::Resumed });
        Ok(())
    }))
}

impl Cluster {
    pub async fn set_paused(&self, vmid: u32, paused: bool) -> Result<(), String> {
        let machine = self.state().machines.get(vmid);
        if let Some(machine) = machine {
            machine.ask_monitor(&json!({"execute": if paused { "stop" } else { "cont" }})).await?;
        }
        self.state().guests.entry(vmid).and_modify(|guest| guest.paused = paused && guest.running);
        Ok(())
    }
}

/// Destroys whichever VM has the vmid: the API has no way to say which VM was meant.
pub fn destroy(cluster: &Cluster, request: &Request) -> Reply {
    check_destroy(cluster.state().vm(&request.node, request.vmid)?)?;
    Ok(tasks::spawn(cluster, request, "qmdestroy", run_destroy))
}

fn check_destroy(vm: &Guest) -> Result<(), String> {
    if vm.enabled("protection") {
        Err(format!("can't remove VM {} - protection mode enabled", vm.vmid))
    } else if vm.running {
        Err(format!("VM {} is running - destroy failed", vm.vmid))
    } else {
        Ok(())
    }
}

/// Makes the checks that only the task makes, and returns the instance to destroy.
fn claim_for_destroy(state: &mut State, node: &str, vmid: u32) -> Result<u64, String> {
    let vm = state.vm(node, vmid)?;
    check_destroy(vm)?;
    if vm.get("lock") != Some("suspended") {
        vm.check_unlocked()?;
    }
    if vm.template && state.guests.values().any(|g| g.linked && g.source == Some(vmid)) {
        let volume = format!("{}:base-{vmid}-disk-0", state.settings.storage());
        return Err(format!("base volume '{volume}' is still in use by linked cloned"));
    }
    state.check_writable(node, vmid)?;
    let vm = state.vm(node, vmid)?;
    vm.busy = true;
    Ok(vm.instance)
}

async fn run_destroy(worker: Worker) -> Result<(), Ending> {
    let Worker { ref cluster, ref node, vmid, ref settings, ref fault } = worker;
    let step = settings.destroy_time / 5;
    let _lock = cluster.lock_vm(node, vmid, VM_LOCK_WAIT).await?;
    worker.injected_error()?;
    let instance = claim_for_destroy(&mut cluster.state(), node, vmid)?;

    pause(step * 4).await;
    let mut freed = worker.use_storage().await.and(cluster.state().activate_storage(node));
    if matches!(fault, Some(Fault::LeakDisk | Fault::LeakDiskQuietly)) {
        freed = Err("volume is in use".into());
    }
    let stub = [("lock".into(), "destroyed".into())].into();
    let config = std::mem::replace(&mut cluster.state().same_vm(node, vmid, instance)?.config, stub);

    pause(step).await;
    let mut state = cluster.state();
    let vm = state.same_vm(node, vmid, instance)?;
    if matches!(fault, Some(Fault::StuckLock)) {
        vm.busy = false;
        state.note(vmid, Actor::Api, Action::Configured);
        return Err("cfs-lock 'file-user_cfg' error: got lock request timeout".to_string().into());
    }
    // The record should say whose VM this was.
    vm.config = config;
    state.destroy(vmid, Actor::Api);
    freed.map_err(|cause| {
        let volume = format!("{}:vm-{vmid}-disk-0", settings.storage());
        let line = format!("Could not remove disk '{volume}', check manually: {cause}");
        if matches!(fault, Some(Fault::LeakDiskQuietly)) { Ending::Remark(line) } else { Ending::Warning(line) }
    })
}
