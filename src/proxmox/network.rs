//! Bridges, and the firewall's switches.

use super::Vm;
use super::{Client, Result, flag};
use reqwest::Method;
use serde::Deserialize;

/// A bridge, as the node's config file describes it.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Bridge {
    pub iface: String,
    /// The kind of bridge: `bridge`, `OVSBridge` or `vnet`.
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(deserialize_with = "flag")]
    pub bridge_vlan_aware: bool,
    #[serde(alias = "ovs_ports")]
    bridge_ports: String,
    pub cidr: Option<String>,
    pub cidr6: Option<String>,
}

impl Bridge {
    pub fn ports(&self) -> Option<&str> {
        Some(self.bridge_ports.trim()).filter(|ports| !["", "none"].contains(ports))
    }
}

#[derive(Deserialize)]
struct Firewall {
    #[serde(default, deserialize_with = "flag")]
    enable: bool,
}

impl Client {
    /// Returns the node's bridges, except those that the token may not use.
    pub async fn bridges(&self, node: &str) -> Result<Vec<Bridge>> {
        self.get("bridges", &["nodes", node, "network"], &[("type", "any_bridge")]).await
    }

    pub async fn has_firewall(&self, vm: &Vm) -> Result<bool> {
        Ok(self.on_vm::<Firewall>("firewall", Method::GET, vm, &["firewall", "options"], &[]).await?.enable)
    }

    pub async fn cluster_has_firewall(&self) -> Result<bool> {
        Ok(self.get::<Firewall>("firewall", &["cluster", "firewall", "options"], &[]).await?.enable)
    }
}
