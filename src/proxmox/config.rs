//! A VM's config, and the property strings in it.

use super::flag;
use serde::Deserialize;
use serde_json::Value;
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

/// An option's value, such as `virtio=BC:24:11:00:00:01,bridge=vmbr0`.
struct Properties(String);

impl Properties {
    fn of(value: &Value) -> Self {
        Self(value.as_str().map_or_else(|| value.to_string(), Into::into))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.split(',').find_map(|property| property.strip_prefix(key)?.strip_prefix('='))
    }

    /// The one property of an option that may be written without its key.
    fn main(&self, key: &str) -> Option<&str> {
        self.get(key).or(self.0.split(',').find(|property| !property.contains('=')))
    }
}

fn is_on(value: Option<&str>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

pub fn is_mac(text: &str) -> bool {
    text.len() == 17 && text.chars().all(|c| c.is_ascii_hexdigit() || c == ':')
}

pub const EMPTY_DRIVE: &str = "none,media=cdrom";

pub struct Card {
    /// In lower case.
    pub mac: String,
    pub plugged_in: bool,
}

impl Config {
    fn option(&self, key: &str) -> Properties {
        self.options.get(key).map_or(Properties(String::new()), Properties::of)
    }

    pub fn memory_bytes(&self) -> i64 {
        let mib = self.option("memory").main("current").and_then(|mib| mib.parse::<u32>().ok());
        i64::from(mib.unwrap_or(512)) << 20
    }

    pub fn has_agent(&self) -> bool {
        is_on(self.option("agent").main("enabled"))
    }

    /// The CD drive that is empty, or has an image on this storage.
    pub fn disc_drive(&self, storage: &str) -> Option<&str> {
        let can_serve = |drive: Properties| {
            let file = drive.main("file").unwrap_or_default();
            drive.get("media") == Some("cdrom")
                && (file == "none" || file.split_once(":iso/").is_some_and(|(on, _)| on == storage))
        };
        self.options.iter().find(|(_, value)| can_serve(Properties::of(value))).map(|(key, _)| &**key)
    }

    /// A place for another drive, on a bus that every machine type has.
    pub fn free_drive(&self) -> Option<&'static str> {
        let places = ["ide2", "ide0", "sata0", "sata1", "sata2", "sata3", "sata4", "sata5"];
        places.into_iter().find(|place| !self.options.contains_key(*place))
    }

    pub fn cards(&self) -> Vec<Card> {
        let is_card = |key: &str| key.strip_prefix("net").is_some_and(|number| number.parse::<u8>().is_ok());
        let cards = self.options.iter().filter(|(key, _)| is_card(key)).map(|(_, value)| Properties::of(value));
        let card = |card: Properties| Card {
            mac: card.0.split([',', '=']).find(|word| is_mac(word)).unwrap_or_default().to_lowercase(),
            plugged_in: !is_on(card.get("link_down")),
        };
        cards.map(card).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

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
