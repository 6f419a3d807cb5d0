//! Bridges, the firewall's switches, and changes to a VM's cards.
//!
//! Each node has `vmbr0`, with an uplink and an address, `vmbr9`, with neither, and `vmbr8`, which is like
//! `vmbr9` but VLAN-aware.

use serde_json::{Value, json};

use super::guest::{Action, Actor, mac};
use super::reply::{Failure, Reply};
use super::routes::Request;
use super::settings::Settings;
use super::state::{Cluster, State};

pub const VLAN_AWARE: &str = "vmbr8";

pub fn property<'a>(card: &'a str, key: &str) -> Option<&'a str> {
    card.split(',').find_map(|part| part.strip_prefix(key)?.strip_prefix('='))
}

/// Returns the card with the MAC address of the guest whose instance number is `seed`.
pub fn with_mac(card: &str, seed: u64) -> String {
    let (model, rest) = card.split_once(',').map_or((card, String::new()), |(model, rest)| (model, format!(",{rest}")));
    format!("{}={}{rest}", model.split('=').next().unwrap_or_default(), mac(seed))
}

/// Checks that a card can be plugged into its bridge.
pub fn check_plug(card: &str, settings: &Settings) -> Result<(), String> {
    match (property(card, "bridge"), property(card, "tag")) {
        (Some(bridge), Some(_)) if bridge == "vmbr9" || (bridge == VLAN_AWARE && !settings.vlan_filtering) => {
            Err(format!("no physical interface on bridge '{bridge}'"))
        }
        (Some("vmbr0" | "vmbr9"), _) if property(card, "trunks").is_some() => {
            Err("vlan aware feature need to be enabled to use trunks".into())
        }
        (None | Some("vmbr0" | "vmbr8" | "vmbr9"), _) => Ok(()),
        (Some(bridge), _) => Err(format!("bridge '{bridge}' does not exist")),
    }
}

impl State {
    pub fn bridges(&self) -> Value {
        let bridges = [
            json!({"iface": "vmbr0", "type": "bridge", "bridge_ports": "eno1", "cidr": "198.51.100.2/24"}),
            json!({"iface": "vmbr8", "type": "bridge", "bridge_ports": "", "bridge_vlan_aware": 1}),
            json!({"iface": "vmbr9", "type": "bridge", "bridge_ports": ""}),
        ];
        // A grant for one tag is enough.
        let is_usable = |bridge: &Value| {
            let path = format!("/sdn/zones/localnetwork/{}", bridge["iface"].as_str().unwrap_or_default());
            let of_tags =
                self.settings.grants.iter().map(|it| &it.path).filter(|it| it.starts_with(&format!("{path}/")));
            of_tags.chain([&path]).any(|path| self.may(path, "SDN.Use"))
        };
        bridges.into_iter().filter(is_usable).collect()
    }

    /// Serves the firewall options of the cluster or of a VM. A switch that has never been set is left out.
    pub fn firewall_options(&mut self, request: &Request) -> Reply {
        let enabled = if request.vmid == 0 {
            self.settings.cluster_firewall
        } else {
            self.vm(&request.node, request.vmid)?.firewall
        };
        Ok(if enabled { json!({"enable": 1, "digest": "0"}) } else { json!({"digest": "0"}) })
    }
}

/// Changes a VM's card. Moving it flaps its link, and a move that fails leaves it unplugged.
/// A card with no bridge cannot be changed while its VM runs, and one that is given no MAC address gets a new one.
pub async fn set_card(
    cluster: &Cluster,
    Request { node, vmid, params, .. }: &Request,
    key: &str,
) -> Result<(), Failure> {
    let given = params.get(key).unwrap_or_default();
    let has_mac = given.split(',').next().is_some_and(|model| model.contains('='));
    let card = if has_mac { given.into() } else { with_mac(given, fastrand::u64(..)) };
    let (machine, links, result) = {
        let mut state = cluster.state();
        let plugged = check_plug(&card, &state.settings);
        let vm = state.vm(node, *vmid)?;
        if vm.running && property(&card, "bridge").is_none() {
            vm.pending.insert(key.into(), card);
            return Ok(());
        }
        let moves = |part| vm.get(key).map(|old| property(old, part)) != Some(property(&card, part));
        let is_replugged = vm.running && ["bridge", "tag", "trunks", "firewall"].into_iter().any(moves);
        let result = if is_replugged { plugged } else { Ok(()) };
        vm.is_unplugged = if is_replugged { result.is_err() } else { vm.is_unplugged };
        let is_up = !vm.is_unplugged && property(&card, "link_down") != Some("1");
        vm.pending.remove(key);
        if result.is_ok() { &mut vm.config } else { &mut vm.pending }.insert(key.into(), card);
        let running = vm.running;
        state.note(*vmid, Actor::Api, Action::Configured);
        let links = is_replugged.then_some(false).into_iter().chain([is_up]);
        (state.machines.get(*vmid).filter(|_| running && key == "net0"), links, result)
    };
    if let Some(machine) = machine {
        for up in links {
            machine.ask_monitor(&json!({"execute": "set_link", "arguments": {"name": "nic0", "up": up}})).await?;
        }
    }
    result.map_err(|why| Failure::parameter(key, format!("hotplug problem - {why}\n")))
}
