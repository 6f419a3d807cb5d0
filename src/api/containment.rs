//! Isolation, holds and screens. Doc comments here are what `kubectl explain` prints.

use super::conditions::Time;
use super::network::PrivateNetwork;
use super::{BRIDGE, number};
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const LONGEST_HOLD: i32 = 30 * 86_400;

/// The annotation that asks for a hold, or changes its length: seconds from the stage's end.
pub fn hold_annotation(stage: &str) -> String {
    format!("hold.sandpool.dev/{stage}")
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[x_kube(
    validation = Rule::new("!has(self.private) || !has(self.networks) || self.networks.all(n, n.bridge != self.private.bridge)")
        .message("a private bridge cannot also be a shared network; remove it from networks")
        .field_path(".networks")
)]
pub struct Isolation {
    /// Give each VM a VLAN of its own on one bridge, where it reaches only its stage's gateway.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub private: Option<PrivateNetwork>,
    /// Shared networks, on which guests reach each other. Every card that is not private must be on one of these.
    #[serde(default)]
    #[schemars(length(max = 32))]
    pub networks: Vec<Network>,
    /// Also demand Proxmox's firewall on each card, on the VM and on the cluster.
    #[serde(default)]
    pub firewall: bool,
    /// Keys of a VM's config to let through all the same, such as `hookscript` or `hostpci0`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 32), regex(pattern = "^[a-z][a-z_]*[0-9]*$")))]
    pub allow: Vec<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Network {
    /// A bridge or an SDN vnet.
    #[schemars(length(max = 32), regex(pattern = BRIDGE))]
    pub bridge: String,
    /// The tag that the card must have. Default: it must have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 4094))]
    pub vlan: Option<i32>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Holds {
    /// A longer hold is cut to this.
    #[serde(default = "number::<86_400>")]
    #[schemars(range(min = 1, max = LONGEST_HOLD))]
    pub max_seconds: i32,
    /// How many VMs may be held at once. A hold never takes the last slot.
    #[serde(default = "number::<1>")]
    #[schemars(range(min = 1, max = 100_000))]
    pub max: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Hold {
    /// `Failed` or `Always`.
    #[serde(default)]
    pub when: HoldWhen,
    /// For how long after the stage.
    #[schemars(range(min = 1, max = LONGEST_HOLD))]
    pub seconds: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub enum HoldWhen {
    #[default]
    Failed,
    Always,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Screenshots {
    /// How often the screen is looked at.
    #[serde(default = "number::<5>")]
    #[schemars(range(min = 1, max = 86_400))]
    pub every_seconds: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Console {
    /// Who opened it, as Kubernetes knows them.
    pub user: String,
    /// When.
    pub time: Time,
}
