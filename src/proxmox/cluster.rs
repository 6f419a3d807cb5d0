//! The cluster as a whole: inventory, free vmids and rights.

use super::{Call, Cause, Client, Error, Result, data, flag, number};
use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// A node, a storage or a guest. `vmid`, `kind`, `node` and `lock` are fresh. The rest is sampled: it can be
/// ten seconds old, absent, or about the vmid's previous guest.
#[derive(Deserialize, Clone, Debug, Default)]
#[serde(default)]
pub struct Resource {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(deserialize_with = "number")]
    pub vmid: Option<i64>,
    pub node: String,
    pub lock: Option<String>,
    pub name: String,
    pub status: String,
    #[serde(deserialize_with = "flag")]
    pub template: bool,
    /// For a guest with a balloon driver, this is its own word.
    #[serde(deserialize_with = "number")]
    pub mem: Option<i64>,
    /// What the host has given a guest. Proxmox VE 8 does not say.
    #[serde(deserialize_with = "number")]
    pub memhost: Option<i64>,
    #[serde(deserialize_with = "number")]
    pub maxmem: Option<i64>,
    #[serde(deserialize_with = "number")]
    pub uptime: Option<i64>,
    pub hastate: String,
    pub storage: String,
    /// What a storage takes, separated by commas.
    pub content: String,
    #[serde(deserialize_with = "number")]
    pub disk: Option<i64>,
    #[serde(deserialize_with = "number")]
    pub maxdisk: Option<i64>,
}

/// Guests and storages that the token may not audit are left out.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub nodes: BTreeMap<String, Resource>,
    pub guests: BTreeMap<i32, Resource>,
    /// Each as one node sees it.
    pub storages: Vec<Resource>,
    pub read_at: Option<Instant>,
}

impl Inventory {
    /// Proxmox's own clone and start pay no heed to this.
    pub fn is_in_maintenance(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.hastate == "maintenance")
    }

    /// A node with no sample yet is `unknown`, and worth a try.
    pub fn is_down(&self, node: &str) -> bool {
        self.nodes.get(node).is_none_or(|node| node.status == "offline")
    }
}

impl Client {
    pub async fn inventory(&self) -> Result<Arc<Inventory>> {
        self.inventories.get((), self.since, Box::pin(async { self.resources(&[]).await.map(Arc::new) })).await
    }

    pub(super) async fn resources(&self, parameters: &[(&str, &str)]) -> Result<Inventory> {
        let call = Call { name: "inventory", method: Method::GET, path: &["cluster", "resources"], parameters };
        let mut inventory = Inventory { read_at: Some(Instant::now()), ..Inventory::default() };
        for resource in data::<Vec<Resource>>(&self.fetch(&call).await?)? {
            if let Some(vmid) = resource.vmid.and_then(|vmid| vmid.try_into().ok()) {
                inventory.guests.insert(vmid, resource);
            } else if resource.kind == "storage" {
                inventory.storages.push(resource);
            } else if resource.kind == "node" {
                inventory.nodes.insert(resource.node.clone(), resource);
            }
        }
        Ok(inventory)
    }

    /// Covers every node and guest, visible or not, but believes a node that has lost quorum.
    pub async fn seems_free(&self, vmid: i32) -> Result<bool> {
        match self.get::<IgnoredAny>("nextid", &["cluster", "nextid"], &[("vmid", &vmid.to_string())]).await {
            Ok(_) => Ok(true),
            Err(error) if error.is(Cause::VmidTaken) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The only proof that a VM is gone: one node says both that the vmid is free and that it has quorum.
    pub async fn is_free(&self, vmid: i32) -> Result<bool> {
        let switches = self.switches.load(Relaxed);
        if !self.seems_free(vmid).await? {
            return Ok(false);
        }
        self.require_quorum().await?;
        if self.switches.load(Relaxed) != switches {
            return Err(Error::unknown("another node took over in mid-question"));
        }
        Ok(true)
    }

    /// The token's privileges on a path, those that it inherits included.
    pub async fn privileges(&self, path: &str) -> Result<BTreeSet<String>> {
        let by_path: BTreeMap<String, BTreeMap<String, IgnoredAny>> =
            self.get("privileges", &["access", "permissions"], &[("path", path)]).await?;
        Ok(by_path.into_values().flat_map(BTreeMap::into_keys).collect())
    }

    /// The major version of the node that answers.
    pub async fn version(&self) -> Result<u8> {
        #[derive(Deserialize)]
        struct Version {
            release: String,
        }
        let Version { release } = self.get("version", &["version"], &[]).await?;
        release.split('.').next().and_then(|major| major.parse().ok()).ok_or(Error::unknown("it names no version"))
    }
}
