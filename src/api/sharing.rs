//! How a pool shares its slots and its nodes. Doc comments here are what `kubectl explain` prints.

use super::DNS_LABEL;
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Sharing {
    /// For each namespace, as far as `namespaces` does not say otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<Share>,
    /// The namespaces that differ from the default.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    #[x_kube(validation = Rule::new("self.all(a, self.exists_one(b, b.name == a.name))").message("each namespace may be listed once"))]
    pub namespaces: Vec<NamedShare>,
}

#[skip_serializing_none]
#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    /// The most VMs that a namespace may have at once, kept and held ones included. Default: no limit.
    #[schemars(range(min = 0, max = 100_000))]
    pub max: Option<i32>,
    /// Namespaces that wait get VMs in proportion to this. Default: 1.
    #[schemars(range(min = 1, max = 1000))]
    pub weight: Option<i32>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct NamedShare {
    /// The namespace.
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    pub name: String,
    #[serde(flatten)]
    pub share: Share,
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[x_kube(validation = Rule::new("self.min <= self.max").message("min must not be greater than max; swap them"))]
pub struct Autoscale {
    /// The warm VMs of a quiet pool.
    #[serde(default)]
    #[schemars(range(min = 0, max = 100_000))]
    pub min: i32,
    /// The most that a burst brings about.
    #[schemars(range(min = 0, max = 100_000))]
    pub max: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
#[serde(default)]
pub struct Reserve {
    /// No VM is made on a node that would then have less memory free.
    #[serde(rename = "memoryMiB")]
    #[schemars(range(min = 0, max = i32::MAX))]
    pub memory_mib: i32,
    /// No VM is made while less than this share of the template's storage is free.
    #[serde(rename = "storagePercent")]
    #[schemars(range(min = 0, max = 99))]
    pub storage_percent: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct NamespaceUse {
    /// The namespace.
    pub name: String,
    /// Its leases, kept and held ones included.
    pub leased: i32,
    /// Its jobs that wait.
    pub queued: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(default)]
pub struct NodeUse {
    /// The node.
    pub name: String,
    /// `Active`, `Paused`, `Maintenance`, `Down`, or `Unused` for one that is not among the pool's nodes just now.
    pub state: NodeState,
    /// The pool's VMs there, in any state. At 0, the node is empty.
    pub vms: i32,
    /// Those of them that are leased.
    pub leased: i32,
    /// The node's memory, if the token may read it.
    #[serde(rename = "memoryMiB", skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<i64>,
    /// What one of the pool's VMs takes there.
    #[serde(rename = "vmMemoryMiB", skip_serializing_if = "Option::is_none")]
    pub vm_memory_mib: Option<i64>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub enum NodeState {
    Active,
    Paused,
    Maintenance,
    Down,
    #[default]
    Unused,
}
