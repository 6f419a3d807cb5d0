//! The cluster as a whole: inventory, free vmids, quorum, rights and tasks.

use super::{Client, Error, Result, error::brief, flag, number};
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A node or a guest. `vmid`, `kind`, `node` and `lock` are fresh. The rest is sampled: it can be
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
    #[serde(deserialize_with = "number")]
    pub mem: Option<i64>,
    #[serde(deserialize_with = "number")]
    pub maxmem: Option<i64>,
    #[serde(deserialize_with = "number")]
    pub uptime: Option<i64>,
}

/// Guests that the token may not audit are left out.
#[derive(Debug, Default)]
pub struct Inventory {
    pub nodes: BTreeMap<String, Resource>,
    pub guests: BTreeMap<i32, Resource>,
}

impl Inventory {
    /// A node with no sample yet is `unknown`, and worth a try.
    pub fn is_down(&self, node: &str) -> bool {
        self.nodes.get(node).is_none_or(|node| node.status == "offline")
    }
}

impl Client {
    pub async fn inventory(&self) -> Result<Inventory> {
        let mut inventory = Inventory::default();
        for resource in self.get::<Vec<Resource>>("inventory", &["cluster", "resources"], &[]).await? {
            if let Some(vmid) = resource.vmid.and_then(|vmid| vmid.try_into().ok()) {
                inventory.guests.insert(vmid, resource);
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
            Err(error) if error.status() == Some(400) && error.says("already exists") => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The only proof that a VM is gone: one node says both that the vmid is free and that it has quorum.
    pub async fn is_free(&self, vmid: i32) -> Result<bool> {
        let switches = self.switches.load(Relaxed);
        if !self.seems_free(vmid).await? {
            return Ok(false);
        }
        if !self.has_quorum().await? {
            self.switch_url(switches);
            return Err(Error::Unknown("the cluster has no quorum".into()));
        }
        if self.switches.load(Relaxed) != switches {
            return Err(Error::Unknown("another node took over in mid-question".into()));
        }
        Ok(true)
    }

    /// Without Sys.Audit on `/`, a majority of nodes online has to stand in for Proxmox's own verdict.
    pub async fn has_quorum(&self) -> Result<bool> {
        #[derive(Deserialize)]
        struct Member {
            #[serde(rename = "type")]
            kind: String,
            #[serde(default, deserialize_with = "flag")]
            quorate: bool,
        }
        if !self.cluster_status_denied.load(Relaxed) {
            match self.get::<Vec<Member>>("quorum", &["cluster", "status"], &[]).await {
                // A lone node has no entry for a cluster.
                Ok(members) => return Ok(members.iter().all(|member| member.kind != "cluster" || member.quorate)),
                Err(error) if error.status() == Some(403) => {}
                Err(error) => return Err(error),
            }
        }
        let nodes: Vec<Resource> = self.get("quorum", &["nodes"], &[]).await?;
        let majority = nodes.iter().filter(|node| node.status != "offline").count() * 2 > nodes.len();
        self.cluster_status_denied.store(majority, Relaxed);
        Ok(majority)
    }

    /// The token's privileges by path: on one path, or on all that have any set.
    pub async fn privileges(&self, path: Option<&str>) -> Result<BTreeMap<String, BTreeMap<String, IgnoredAny>>> {
        self.get("privileges", &["access", "permissions"], path.map(|path| ("path", path)).as_slice()).await
    }

    /// Waits for a task to stop. Returns its warnings, if it succeeded with any.
    pub async fn finish(&self, upid: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Status {
            exitstatus: Option<String>,
        }
        let node = upid.split(':').nth(1).unwrap_or_default();
        let started = Instant::now();
        while started.elapsed() < Duration::from_secs(600) {
            let status: Status = self.get("task", &["nodes", node, "tasks", upid, "status"], &[]).await?;
            match status.exitstatus.as_deref() {
                Some("OK") => return Ok(None),
                Some(verdict) if verdict.starts_with("WARNINGS") => {
                    return Ok(Some(self.warnings(node, upid, verdict).await));
                }
                Some(verdict) => return Err(Error::TaskFailed(brief(verdict))),
                // Each poll takes one of the node's three API workers, so slow down as the task drags on.
                None => {
                    tokio::time::sleep(
                        (started.elapsed() / 16).clamp(Duration::from_millis(20), Duration::from_secs(2)),
                    )
                    .await
                }
            }
        }
        Err(Error::Unknown(format!("task {upid} is still running after ten minutes")))
    }

    async fn warnings(&self, node: &str, upid: &str, verdict: &str) -> String {
        #[derive(Deserialize)]
        struct Line {
            t: String,
        }
        // The verdict stands even if the log cannot be read.
        let log = self.get::<Vec<Line>>("task", &["nodes", node, "tasks", upid, "log"], &[("limit", "500")]).await;
        let lines = log.unwrap_or_default().into_iter().map(|line| line.t).filter(|line| line.starts_with("WARN"));
        brief(&[verdict.to_owned()].into_iter().chain(lines).collect::<Vec<_>>().join("; "))
    }
}
