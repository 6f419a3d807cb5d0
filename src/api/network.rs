//! Private networks and their gateways. Doc comments here are what `kubectl explain` prints.

use super::files::{Input, OutputFile};
use super::{BRIDGE, DNS_NAME};
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The tag of a card that no running VM uses: a template's, or that of a VM which has been stopped for its disks.
pub const PARKING_VLAN: i32 = 4094;
/// Tag 1 is the host's own.
const LOWEST_VLAN: i32 = 2;
const HIGHEST_VLAN: i32 = PARKING_VLAN - 1;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct PrivateNetwork {
    /// A VLAN-aware bridge that only sandpool's private pools use. The template's card must be on it, with the tag 4094.
    #[schemars(length(max = 32), regex(pattern = BRIDGE))]
    pub bridge: String,
    /// The tags to lease. Pools may share them.
    #[serde(default)]
    pub vlans: VlanRange,
    /// The bridge is trunked between the nodes, so a stage and its gateway need not be on one node.
    #[serde(default)]
    pub spans_nodes: bool,
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[x_kube(validation = Rule::new("self.min < self.max").message("min must be less than max, since a stage and its gateway take a tag each"))]
pub struct VlanRange {
    /// The first tag.
    #[schemars(range(min = LOWEST_VLAN, max = HIGHEST_VLAN))]
    pub min: i32,
    /// The last tag.
    #[schemars(range(min = LOWEST_VLAN, max = HIGHEST_VLAN))]
    pub max: i32,
}

impl VlanRange {
    pub fn size(self) -> i32 {
        self.max - self.min + 1
    }
}

impl Default for VlanRange {
    fn default() -> Self {
        Self { min: LOWEST_VLAN, max: HIGHEST_VLAN }
    }
}

impl fmt::Display for VlanRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.min, self.max)
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Gateway {
    /// The VmPool to lease it from. That needs `guest.shell`, and the same private bridge as the stage's own pool.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub pool: String,
    /// The command that makes it ready. The stage begins only once that has exited with 0.
    #[serde(default = "default_start")]
    #[schemars(length(min = 1, max = 64), inner(length(max = 1024)))]
    pub start: Vec<String>,
    /// The command that finishes its outputs. If that fails, they are marked as incomplete.
    #[serde(default = "default_stop")]
    #[schemars(length(min = 1, max = 64), inner(length(max = 1024)))]
    pub stop: Vec<String>,
    /// Files that it gets before `start`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub inputs: Vec<Input>,
    /// Files to read from it after `stop`. They become outputs of the stage.
    #[serde(default = "default_outputs")]
    #[schemars(length(max = 4))]
    pub outputs: Vec<OutputFile>,
}

fn default_start() -> Vec<String> {
    vec!["sandpool-gateway".into(), "start".into()]
}

fn default_stop() -> Vec<String> {
    vec!["sandpool-gateway".into(), "stop".into()]
}

fn default_outputs() -> Vec<OutputFile> {
    let output = |name: &str, path: &str| OutputFile { name: name.into(), path: path.into(), ..OutputFile::default() };
    vec![output("pcap", "capture.pcap"), output("network", "network.json")]
}
