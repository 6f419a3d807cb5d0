//! One VM: its config, and the calls of its life. Those that return a `String` start a task with that id.

use super::config::Config;
use super::ownership::OwnedVm;
use super::{Call, Client, Result, Vm, flag};
use reqwest::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// What Proxmox says of linked clones of a VM.
#[derive(Deserialize)]
pub struct Linkable {
    #[serde(rename = "hasFeature", deserialize_with = "flag")]
    pub possible: bool,
    /// The nodes that can use the VM's disks. The list is empty while the VM's storage is disabled.
    #[serde(default)]
    pub nodes: Vec<String>,
}

/// An option as it is now, and as it will be once the VM has been restarted.
#[derive(Deserialize)]
pub struct Setting {
    pub key: String,
    pub value: Option<Value>,
    pub pending: Option<Value>,
}

#[derive(Debug, PartialEq)]
pub enum Power {
    Off,
    /// The host does not let the guest run, and QEMU is in this state.
    Halted(String),
    On,
}

pub struct CloneOrder<'a> {
    pub target: &'a Vm,
    pub snapshot: Option<&'a str>,
    pub name: &'a str,
    pub description: &'a str,
    pub resource_pool: Option<&'a str>,
}

impl Client {
    pub(super) async fn on_vm<T: DeserializeOwned>(
        &self,
        name: &'static str,
        method: Method,
        vm: &Vm,
        tail: &[&str],
        parameters: &[(&str, &str)],
    ) -> Result<T> {
        let vmid = vm.vmid.to_string();
        self.call(Call { name, method, path: &[&["nodes", &vm.node, "qemu", &vmid], tail].concat(), parameters }).await
    }

    pub async fn config(&self, vm: &Vm, snapshot: Option<&str>) -> Result<Config> {
        let which = snapshot.map_or(("current", "1"), |name| ("snapshot", name));
        self.on_vm("read_config", Method::GET, vm, &["config"], &[which]).await
    }

    pub async fn settings(&self, vm: &Vm) -> Result<Vec<Setting>> {
        self.on_vm("read_pending", Method::GET, vm, &["pending"], &[]).await
    }

    /// Changes options of the VM. Proxmox refuses if the config is no longer the one in the proof.
    pub async fn configure(&self, own: &OwnedVm, changes: &[(&str, &str)]) -> Result<()> {
        let parameters = [changes, &[("digest", &own.config.digest)]].concat();
        self.on_vm::<Option<Value>>("write_config", Method::PUT, &own.vm, &["config"], &parameters).await.map(drop)
    }

    pub async fn linkable(&self, source: &Vm, snapshot: Option<&str>) -> Result<Linkable> {
        let mut parameters = vec![("feature", "clone")];
        parameters.extend(snapshot.map(|name| ("snapname", name)));
        self.on_vm("feature", Method::GET, source, &["feature"], &parameters).await
    }

    pub async fn clone_vm(&self, source: &Vm, order: &CloneOrder<'_>) -> Result<String> {
        let newid = order.target.vmid.to_string();
        // Without `full=0`, a source that is no template is copied in full.
        let mut parameters =
            vec![("newid", &*newid), ("full", "0"), ("name", order.name), ("description", order.description)];
        parameters.extend(order.snapshot.map(|name| ("snapname", name)));
        parameters.extend(order.resource_pool.map(|name| ("pool", name)));
        parameters.extend((order.target.node != source.node).then_some(("target", &*order.target.node)));
        self.on_vm("clone", Method::POST, source, &["clone"], &parameters).await
    }

    pub async fn start(&self, own: &OwnedVm) -> Result<String> {
        self.on_vm("start", Method::POST, &own.vm, &["status", "start"], &[]).await
    }

    pub async fn stop(&self, own: &OwnedVm) -> Result<String> {
        self.on_vm("stop", Method::POST, &own.vm, &["status", "stop"], &[]).await
    }

    /// Pauses the VM, whose memory stays in use.
    pub async fn pause(&self, own: &OwnedVm) -> Result<String> {
        self.on_vm("pause", Method::POST, &own.vm, &["status", "suspend"], &[]).await
    }

    pub async fn resume(&self, own: &OwnedVm) -> Result<String> {
        self.on_vm("resume", Method::POST, &own.vm, &["status", "resume"], &[]).await
    }

    /// Destroys whatever VM is on the vmid, since Proxmox takes no precondition.
    pub async fn destroy(&self, own: &OwnedVm) -> Result<String> {
        self.on_vm("destroy", Method::DELETE, &own.vm, &[], &[("purge", "1")]).await
    }

    /// Returns whether the VM is running and not paused. The answer is live, unlike the inventory's.
    pub async fn is_running(&self, vm: &Vm) -> Result<bool> {
        Ok(self.run_state(vm).await? == "running")
    }

    pub async fn power(&self, vm: &Vm) -> Result<Power> {
        let state = self.run_state(vm).await?;
        Ok(match &*state {
            "stopped" | "shutdown" => Power::Off,
            "paused" | "io-error" | "prelaunch" | "inmigrate" | "finish-migrate" | "postmigrate" | "save-vm" => {
                Power::Halted(state)
            }
            _ => Power::On,
        })
    }

    async fn run_state(&self, vm: &Vm) -> Result<String> {
        #[derive(Deserialize)]
        struct Status {
            status: String,
            qmpstatus: Option<String>,
        }
        let status: Status = self.on_vm("status", Method::GET, vm, &["status", "current"], &[]).await?;
        Ok(status.qmpstatus.unwrap_or(status.status))
    }

    /// Stops the VM unless it is stopped.
    pub async fn ensure_stopped(&self, own: &OwnedVm) -> Result<()> {
        if self.run_state(&own.vm).await? == "stopped" { Ok(()) } else { self.finish(&self.stop(own).await?).await }
    }

    /// Pauses the VM if it runs.
    pub async fn ensure_paused(&self, own: &OwnedVm) -> Result<()> {
        if self.is_running(&own.vm).await? { self.finish(&self.pause(own).await?).await } else { Ok(()) }
    }

    /// Resumes the VM if it is paused.
    pub async fn ensure_resumed(&self, own: &OwnedVm) -> Result<()> {
        if self.run_state(&own.vm).await? == "paused" { self.finish(&self.resume(own).await?).await } else { Ok(()) }
    }
}
