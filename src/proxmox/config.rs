//! A VM's config.

use super::flag;
use crate::api::containment::Network;
use crate::model::digest::sha256;
use crate::model::disks::SERIAL_PREFIX;
use crate::model::isolation::network_of;
use crate::model::properties::{Properties, family, is_on};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(default)]
pub struct Config {
    pub digest: String,
    pub description: String,
    pub lock: Option<String>,
    #[serde(deserialize_with = "flag")]
    pub template: bool,
    #[serde(deserialize_with = "flag")]
    pub protection: bool,
    #[serde(deserialize_with = "flag")]
    pub onboot: bool,
    #[serde(flatten)]
    pub options: BTreeMap<String, Value>,
}

pub fn is_mac(text: &str) -> bool {
    text.len() == 17 && text.chars().all(|c| c.is_ascii_hexdigit() || c == ':')
}

pub const EMPTY_DRIVE: &str = "none,media=cdrom";

pub struct Card {
    /// The card's MAC address, in lower case.
    pub mac: String,
    pub plugged_in: bool,
    pub bridge: Option<String>,
}

impl Config {
    fn option(&self, key: &str) -> Properties {
        self.options.get(key).map(Properties::of).unwrap_or_default()
    }

    /// Returns a hash of all that makes a template what it is. A rebuild changes it, since that gives a new `vmgenid`.
    pub fn fingerprint(&self) -> String {
        let options =
            self.options.iter().filter(|(key, _)| *key != "tags").map(|(key, value)| (key, Properties::of(value).0));
        sha256(json!([self.protection, self.onboot, BTreeMap::from_iter(options)]).to_string())[..16].into()
    }

    pub fn memory_bytes(&self) -> i64 {
        let mib = self.option("memory").main("current").and_then(|mib| mib.parse::<u32>().ok());
        i64::from(mib.unwrap_or(512)) << 20
    }

    pub fn has_agent(&self) -> bool {
        is_on(self.option("agent").main("enabled"))
    }

    /// Returns the key of a CD drive that is empty, or has an image on this storage.
    pub fn disc_drive(&self, storage: &str) -> Option<&str> {
        let can_serve = |drive: Properties| {
            let file = drive.main("file").unwrap_or_default();
            drive.get("media") == Some("cdrom")
                && (file == "none" || file.split_once(":iso/").is_some_and(|(on, _)| on == storage))
        };
        self.options.iter().find(|(_, value)| can_serve(Properties::of(value))).map(|(key, _)| &**key)
    }

    /// Returns an unused key for another drive, on a bus that every machine type has.
    pub fn free_drive(&self) -> Option<&'static str> {
        let places = ["ide2", "ide0", "sata0", "sata1", "sata2", "sata3", "sata4", "sata5"];
        places.into_iter().find(|place| !self.options.contains_key(*place))
    }

    /// Returns the key and the value of each drive on these buses that is no CD drive.
    fn disks_on(&self, buses: &[&str]) -> impl Iterator<Item = (&str, Properties)> {
        let drives = self.options.iter().filter(move |(key, _)| buses.contains(&family(key)));
        drives
            .map(|(key, value)| (&**key, Properties::of(value)))
            .filter(|(_, drive)| drive.get("media") != Some("cdrom"))
    }

    /// Returns the storages of the VM's disks.
    pub fn storages(&self) -> Vec<String> {
        let disks = self.disks_on(&["ide", "sata", "scsi", "virtio", "efidisk", "tpmstate"]);
        let storages = disks.filter_map(|(_, disk)| Some(disk.main("file")?.split_once(':')?.0.to_owned()));
        std::collections::BTreeSet::from_iter(storages).into_iter().collect()
    }

    /// Returns the volume of each disk that the guest sees, by its key. Those of other VMs that sandpool has attached are left out.
    pub fn own_volumes(&self) -> BTreeMap<String, String> {
        let disks = self.disks_on(&["ide", "sata", "scsi", "virtio"]);
        let own = disks.filter(|(_, disk)| !disk.get("serial").is_some_and(|serial| serial.starts_with(SERIAL_PREFIX)));
        own.filter_map(|(key, disk)| Some((key.into(), disk.main("file")?.into()))).collect()
    }

    pub fn has_disk(&self, serial: &str) -> bool {
        self.disks_on(&["virtio"]).any(|(_, disk)| disk.get("serial") == Some(serial))
    }

    /// Returns the unused keys for disks that can be attached, read-only, while the VM runs.
    pub fn free_disk_places(&self) -> impl Iterator<Item = String> {
        (0..16).map(|number| format!("virtio{number}")).filter(|place| !self.options.contains_key(place))
    }

    /// Returns the cluster's resource mappings that the VM uses, each as `KIND/NAME`.
    pub fn mappings(&self) -> Vec<String> {
        let mapping = |(key, value): (&String, &Value)| {
            let option = Properties::of(value);
            Some(match family(key) {
                "cpu" => format!("cpu/{}", option.main("cputype")?.strip_prefix("custom-")?),
                "hostpci" => format!("pci/{}", option.get("mapping")?),
                "usb" => format!("usb/{}", option.get("mapping")?),
                "virtiofs" => format!("dir/{}", option.main("dirid")?),
                _ => return None,
            })
        };
        self.options.iter().filter_map(mapping).collect()
    }

    /// Returns the networks that the VM's cards are plugged into.
    pub fn networks(&self) -> Vec<Network> {
        self.card_options().filter_map(|(_, card)| network_of(&card)).collect()
    }

    pub fn has_display(&self) -> bool {
        self.option("vga").main("type") != Some("none")
    }

    /// Returns each network card's key and value.
    pub fn card_options(&self) -> impl Iterator<Item = (&str, Properties)> {
        self.options.iter().filter(|(key, _)| family(key) == "net").map(|(key, value)| (&**key, Properties::of(value)))
    }

    pub fn cards(&self) -> Vec<Card> {
        let card = |card: Properties| Card {
            mac: card.0.split([',', '=']).find(|word| is_mac(word)).unwrap_or_default().to_lowercase(),
            plugged_in: !is_on(card.get("link_down")),
            bridge: card.get("bridge").map(Into::into),
        };
        self.card_options().map(|(_, value)| card(value)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_read_in_each_of_their_spellings() {
        let config = |options| serde_json::from_value::<Config>(options).unwrap();
        for (agent, enabled) in [(json!(1), true), (json!("enabled=1,type=isa"), true), (json!("type=isa,on"), true)] {
            assert_eq!(config(json!({"agent": agent})).has_agent(), enabled);
        }
        assert!(!config(json!({"agent": "0,fstrim_cloned_disks=1"})).has_agent() && !config(json!({})).has_agent());
        for memory in [json!(2048), json!("2048"), json!("current=2048")] {
            assert_eq!(config(json!({"memory": memory})).memory_bytes(), 2 << 30);
        }
        let cards =
            json!({"net0": "e1000=BC:24:11:00:00:0A", "net1": "model=virtio,macaddr=BC:24:11:00:00:0B,link_down=1"});
        let cards: Vec<_> = config(cards).cards().into_iter().map(|card| (card.mac, card.plugged_in)).collect();
        assert_eq!(cards, [("bc:24:11:00:00:0a".into(), true), ("bc:24:11:00:00:0b".into(), false)]);
    }
}
