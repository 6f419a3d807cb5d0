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
    /// The memory in use. A guest with a balloon driver reports this figure itself.
    #[serde(deserialize_with = "number")]
    pub mem: Option<i64>,
    /// The memory that the host has given a guest. Proxmox VE 8 does not report it.
    #[serde(deserialize_with = "number")]
    pub memhost: Option<i64>,
    #[serde(deserialize_with = "number")]
    pub maxmem: Option<i64>,
    #[serde(deserialize_with = "number")]
    pub uptime: Option<i64>,
    pub hastate: String,
    pub storage: String,
    /// The kinds of content that a storage takes, separated by commas.
    pub content: String,
    #[serde(deserialize_with = "number")]
    pub disk: Option<i64>,
    #[serde(deserialize_with = "number")]
    pub maxdisk: Option<i64>,
}

/// The cluster's nodes, guests and storages, except the guests and storages that the token may not audit.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub nodes: BTreeMap<String, Resource>,
    pub guests: BTreeMap<i32, Resource>,
    /// The storages, with an entry for each node that sees one.
    pub storages: Vec<Resource>,
    pub read_at: Option<Instant>,
}

impl Inventory {
    /// Returns whether the node is in HA maintenance, which Proxmox's own clone and start ignore.
    pub fn is_in_maintenance(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.hastate == "maintenance")
    }

    /// Returns whether the node is offline or not listed. A node with no sample yet is `unknown`, and worth a try.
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

    /// Returns whether Proxmox calls the vmid free. That covers hidden guests too, but may come from a node without quorum.
    pub async fn seems_free(&self, vmid: i32) -> Result<bool> {
        match self.get::<IgnoredAny>("nextid", &["cluster", "nextid"], &[("vmid", &vmid.to_string())]).await {
            Ok(_) => Ok(true),
            Err(error) if error.is(Cause::VmidTaken) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Returns whether one node says both that the vmid is free and that it has quorum: the only proof that a VM is gone.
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

    /// Returns the token's privileges on a path, including those that it inherits.
    pub async fn privileges(&self, path: &str) -> Result<BTreeSet<String>> {
        let by_path: BTreeMap<String, BTreeMap<String, IgnoredAny>> =
            self.get("privileges", &["access", "permissions"], &[("path", path)]).await?;
        Ok(by_path.into_values().flat_map(BTreeMap::into_keys).collect())
    }

    /// Returns the major version of the node that answers.
    pub async fn version(&self) -> Result<u8> {
        #[derive(Deserialize)]
        struct Version {
            release: String,
        }
        let Version { release } = self.get("version", &["version"], &[]).await?;
        release.split('.').next().and_then(|major| major.parse().ok()).ok_or(Error::unknown("it names no version"))
    }
}
