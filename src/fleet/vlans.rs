//! The cards on a private bridge: putting them in a VLAN, and finding out which VLANs are in use.

use crate::model::isolation::network_of;
use crate::model::marker::Marker;
use crate::model::properties::{Properties, is_on};
use crate::proxmox::cluster::Inventory;
use crate::proxmox::config::Config;
use crate::proxmox::ownership::OwnedVm;
use crate::proxmox::{Cause, Client, Result, Vm};
use crate::store::vlans::Member;
use uuid::Uuid;

/// How all of a VM's cards on one bridge are to be.
#[derive(Clone, Copy)]
pub struct Plug<'a> {
    pub bridge: &'a str,
    pub tag: i32,
    pub is_up: bool,
}

impl Plug<'_> {
    /// Returns the new value of each card that is not so yet. The rest of a value stays, since Proxmox drops what is
    /// left out, and replaces a card that has lost its address.
    fn changes(self, config: &Config) -> Vec<(&str, String)> {
        let differs = |card: &Properties| {
            let is_on_bridge = network_of(card).filter(|network| network.bridge == self.bridge);
            is_on_bridge
                .is_some_and(|network| network.vlan != Some(self.tag) || is_on(card.get("link_down")) == self.is_up)
        };
        let changed = |card: Properties| {
            let card = card.with("tag", &self.tag.to_string());
            if self.is_up { card.without("link_down").0 } else { card.with("link_down", "1").0 }
        };
        config.card_options().filter(|(_, card)| differs(card)).map(|(key, card)| (key, changed(card))).collect()
    }

    pub fn is_in(self, config: &Config) -> bool {
        self.changes(config).is_empty()
    }

    /// Changes the cards. Proxmox may accept that and leave it pending, so the caller must read the config again.
    pub async fn apply(self, client: &Client, own: &OwnedVm) -> Result<()> {
        let changes = self.changes(&own.config);
        let changes = Vec::from_iter(changes.iter().map(|(key, value)| (*key, &**value)));
        if changes.is_empty() { Ok(()) } else { client.configure(own, &changes).await }
    }
}

/// Our VMs on one bridge of one node.
#[derive(Default)]
pub struct Count {
    pub members: Vec<Member>,
    pub untagged: Vec<i32>,
}

pub async fn count(
    client: &Client,
    installation: Uuid,
    inventory: &Inventory,
    node: &str,
    bridge: &str,
) -> Result<Count> {
    let mut count = Count::default();
    let vms =
        inventory.guests.iter().filter(|(_, guest)| guest.node == node && guest.kind == "qemu" && !guest.template);
    for (&vmid, _) in vms {
        let config = match client.config(&Vm { node: node.into(), vmid }, None).await {
            // A token that is limited to a resource pool has no right to a vmid whose VM has gone.
            Err(error) if matches!(error.cause, Cause::VmMissing | Cause::Forbidden) => continue,
            config => config?,
        };
        let Some(Marker { token, .. }) =
            Marker::find(&config.description).filter(|marker| marker.installation == installation)
        else {
            continue;
        };
        for network in config.networks().into_iter().filter(|network| network.bridge == bridge) {
            match network.vlan {
                Some(tag) => count.members.push(Member { vmid, token, bridge: network.bridge, tag }),
                None => count.untagged.push(vmid),
            }
        }
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_the_tag_and_the_link_of_cards_on_the_bridge_change() {
        let cards = json!({
            "net0": "virtio=BC:24:11:00:00:01,bridge=vmbr9,tag=4094,firewall=1,link_down=1",
            "net1": "e1000=BC:24:11:00:00:02,bridge=vmbr0",
            "net2": "virtio=BC:24:11:00:00:03,bridge=vmbr9,tag=7",
        });
        let (config, up) = (serde_json::from_value(cards).unwrap(), Plug { bridge: "vmbr9", tag: 7, is_up: true });
        assert_eq!(up.changes(&config), [("net0", "virtio=BC:24:11:00:00:01,bridge=vmbr9,firewall=1,tag=7".into())]);
        let down = Plug { is_up: false, ..up }.changes(&config);
        assert_eq!(down[1], ("net2", "virtio=BC:24:11:00:00:03,bridge=vmbr9,tag=7,link_down=1".into()));
    }
}
