//! Whether the node that answers has quorum. Without that, its word that a vmid is free means nothing.

use super::Vm;
use super::cluster::Resource;
use super::{Call, Cause, Client, Error, Result, flag};
use crate::sync::lock;
use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The name of the calls that check quorum. None of them can change anything.
pub(super) const CALL: &str = "quorum";

#[derive(Default)]
pub(super) struct Proof {
    status_denied: AtomicBool,
    witnesses: Mutex<BTreeMap<i32, Witness>>,
}

/// A template through which quorum can be checked: the token may clone it, into this resource pool.
#[derive(Clone)]
struct Witness {
    template: Vm,
    resource_pool: Option<String>,
}

impl Client {
    /// Registers a template through which to check quorum, in case the token may not read the cluster's status.
    pub fn add_quorum_template(&self, template: Vm, resource_pool: Option<String>) {
        let mut witnesses = lock(&self.quorum.witnesses);
        witnesses.insert(template.vmid, Witness { template, resource_pool });
    }

    /// Fails if the node that answers has no quorum, and then moves on to the next URL.
    pub async fn require_quorum(&self) -> Result<()> {
        let switches = self.switches.load(Relaxed);
        if !self.has_quorum().await? {
            self.switch_url(switches);
            return Err(Error::refused_because(Cause::NoQuorum, "the Proxmox cluster has no quorum"));
        }
        Ok(())
    }

    async fn has_quorum(&self) -> Result<bool> {
        #[derive(Deserialize)]
        struct Member {
            #[serde(rename = "type")]
            kind: String,
            #[serde(default, deserialize_with = "flag")]
            quorate: bool,
        }
        if !self.quorum.status_denied.load(Relaxed) {
            match self.get::<Vec<Member>>(CALL, &["cluster", "status"], &[]).await {
                // A lone node has no entry for a cluster.
                Ok(members) => return Ok(members.iter().all(|member| member.kind != "cluster" || member.quorate)),
                Err(error) if error.is(Cause::Forbidden) => {}
                Err(error) => return Err(error),
            }
        }
        let nodes: Vec<Resource> = self.get(CALL, &["nodes"], &[]).await?;
        let online: Vec<&str> = nodes.iter().filter(|node| node.status != "offline").map(|node| &*node.node).collect();
        let quorate = online.len() * 2 > nodes.len() || self.witness_has_quorum(&online).await;
        self.quorum.status_denied.store(quorate, Relaxed);
        Ok(quorate)
    }

    /// Checks quorum by a clone that cannot succeed: of a snapshot that does not exist, onto the template's own vmid.
    /// A QDevice can give quorum to half of the nodes, and only `Sys.Audit` on `/` shows that. But a clone checks for
    /// quorum before anything else, so its error tells.
    /// A node that is listed as online shares the quorum of the one that lists it.
    async fn witness_has_quorum(&self, online: &[&str]) -> bool {
        let witnesses = lock(&self.quorum.witnesses).clone();
        for Witness { template, resource_pool } in witnesses.values().filter(|w| online.contains(&&*w.template.node)) {
            let vmid = template.vmid.to_string();
            let mut parameters = vec![("newid", &*vmid), ("snapname", "sandpool-quorum-check")];
            parameters.extend(resource_pool.as_deref().map(|name| ("pool", name)));
            let path = ["nodes", &template.node, "qemu", &vmid, "clone"];
            let call = Call { name: CALL, method: Method::POST, path: &path, parameters: &parameters };
            match self.call::<IgnoredAny>(call).await.map_err(|error| error.cause) {
                Err(Cause::SnapshotMissing | Cause::VmidTaken | Cause::Locked) => return true,
                Err(Cause::NoQuorum) => return false,
                _ => {}
            }
        }
        false
    }
}
