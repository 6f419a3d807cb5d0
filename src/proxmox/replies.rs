//! What a guest agent's replies say. They come from a guest that may run malware.

use super::config::{Card, is_mac};
use super::tail::narrow;
use super::{Error, Result, data, flag, number};
use serde::Deserialize;
use serde_json::Value;
use std::net::IpAddr;

/// How a program ended. Of long output, only the end is here.
#[derive(Debug, Default, PartialEq)]
pub struct Exit {
    pub code: Option<i64>,
    pub signal: Option<i64>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// Reads a reply that has a `result` field. Proxmox reports an error inside the guest as a success in such replies.
pub fn result(reply: &[u8]) -> Result<Value> {
    let reply: Value = data(reply)?;
    match reply["result"].get("error") {
        Some(error) => Err(Error::refused(500, &format!("Agent error: {error}"))),
        None => Ok(reply["result"].clone()),
    }
}

pub fn pid(reply: &[u8]) -> Result<i64> {
    #[derive(Deserialize)]
    struct Started {
        #[serde(deserialize_with = "number")]
        pid: Option<i64>,
    }
    data::<Started>(reply)?.pid.ok_or(Error::unknown("the guest agent gave no pid"))
}

/// Reads how a command ended, or `None` while it runs.
pub fn exit(reply: &[u8]) -> Result<Option<Exit>> {
    #[derive(Deserialize, Default)]
    #[serde(default, rename_all = "kebab-case")]
    struct Status {
        #[serde(deserialize_with = "flag")]
        exited: bool,
        #[serde(deserialize_with = "number")]
        exitcode: Option<i64>,
        #[serde(deserialize_with = "number")]
        signal: Option<i64>,
        out_data: String,
        err_data: String,
    }
    let status: Status = data(reply)?;
    let (stdout, stderr) = (narrow(&status.out_data), narrow(&status.err_data));
    Ok(status.exited.then_some(Exit { code: status.exitcode, signal: status.signal, stdout, stderr }))
}

/// Reads a piece of a file, of at most `limit` bytes, and whether the file may have more.
pub fn file_piece(reply: &[u8], limit: usize) -> Result<(Vec<u8>, bool)> {
    #[derive(Deserialize)]
    struct Read {
        content: String,
        #[serde(default, deserialize_with = "flag")]
        truncated: bool,
    }
    let read: Read = data(reply)?;
    Some((narrow(&read.content), read.truncated)).filter(|(content, _)| content.len() <= limit).ok_or_else(too_long)
}

pub(super) fn too_long() -> Error {
    Error::refused(500, "Agent error: it sent more than was asked for")
}

pub fn is_disk_full(reply: &[u8]) -> Result<bool> {
    Ok(result(reply)?.as_array().into_iter().flatten().any(is_full))
}

/// The agent's total is what is used and what an ordinary account could still use.
fn is_full(file_system: &Value) -> bool {
    let always_full = ["iso9660", "cdfs", "udf", "squashfs", "erofs", "cramfs"];
    let kind = file_system["type"].as_str().unwrap_or_default().to_lowercase();
    let (Some(used), Some(total)) = (file_system["used-bytes"].as_u64(), file_system["total-bytes"].as_u64()) else {
        return false;
    };
    !always_full.contains(&&*kind) && total.saturating_sub(used) < (total / 100).min(1 << 20)
}

pub fn addresses(reply: &[u8], cards: &[Card]) -> Result<Vec<(String, String)>> {
    Ok(usable_addresses(&result(reply)?, cards))
}

fn usable_addresses(interfaces: &Value, cards: &[Card]) -> Vec<(String, String)> {
    let interfaces = interfaces.as_array().map_or(&[][..], Vec::as_slice);
    let mac_of = |interface: &Value| {
        interface["hardware-address"].as_str().filter(|mac| is_mac(mac)).unwrap_or_default().to_lowercase()
    };
    let card_of = |interface: &Value| cards.iter().find(|card| card.mac == mac_of(interface));
    // A guest may change its cards' addresses, so as not to look like a VM. Then only names are left to go by.
    let disguised = interfaces.iter().all(|interface| card_of(interface).is_none());
    let leads_outside = |interface: &&Value| match disguised {
        false => card_of(interface).is_some_and(|card| card.plugged_in),
        true => !is_internal(interface["name"].as_str().unwrap_or_default()),
    };
    let mut found = Vec::new();
    for interface in interfaces.iter().filter(leads_outside) {
        let addresses = interface["ip-addresses"].as_array().into_iter().flatten();
        let ips = addresses.filter_map(|address| address["ip-address"].as_str()?.parse::<IpAddr>().ok());
        found.extend(ips.map(|ip| ip.to_canonical()).filter(is_routable).map(|ip| (ip, mac_of(interface))));
    }
    found.sort_by_key(|(ip, _)| ip.is_ipv6());
    found.into_iter().take(16).map(|(ip, mac)| (ip.to_string(), mac)).collect()
}

fn is_internal(interface: &str) -> bool {
    let prefixes = ["docker", "br-", "veth", "virbr", "lxcbr", "lxdbr", "cni", "podman", "vEthernet"];
    prefixes.iter().any(|prefix| interface.starts_with(prefix))
}

fn is_routable(ip: &IpAddr) -> bool {
    // Windows gives itself a link-local address while it waits for DHCP.
    let link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(link_local || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn interface(name: &str, mac: &str, ips: &[&str]) -> Value {
        let ips: Vec<_> = ips.iter().map(|ip| json!({"ip-address": ip})).collect();
        json!({"name": name, "hardware-address": mac, "ip-addresses": ips})
    }

    #[test]
    fn only_well_formed_routable_addresses_get_through() {
        let reported = json!([
            interface("eth0", "\u{1b}[2J", &["2001:db8::1", "127.0.0.1", "::ffff:127.0.0.1", "$(reboot)"]),
            interface("eth1", "BC:24:11:00:00:01", &["169.254.1.1", "fe80::1%4", "fe80::1", "192.0.2.7"]),
            7,
        ]);
        let expected = [("192.0.2.7".to_owned(), "bc:24:11:00:00:01".to_owned()), ("2001:db8::1".into(), "".into())];
        assert_eq!(usable_addresses(&reported, &[]), expected);
    }

    #[test]
    fn a_file_system_is_full_only_if_it_could_have_had_room() {
        let gib = 1u64 << 30;
        for (kind, used, total, expected) in [
            ("ext4", gib - 4096, gib, true),
            ("NTFS", gib, gib, true),
            ("ext4", gib - (2 << 20), gib, false),
            ("vfat", 100_000, 900_000, false),
            ("CDFS", gib, gib, false),
            ("ext4", 0, 0, false),
        ] {
            assert_eq!(
                is_full(&json!({"type": kind, "used-bytes": used, "total-bytes": total})),
                expected,
                "{kind} {used}"
            );
        }
        assert!(!is_full(&json!({"type": "ext4"})));
    }

    #[test]
    fn only_cards_that_are_plugged_in_count() {
        let reported = json!([
            interface("docker0", "02:42:00:00:00:01", &["172.17.0.1"]),
            interface("eth0", "BC:24:11:00:00:01", &["192.0.2.7"]),
            interface("eth1", "BC:24:11:00:00:02", &["198.51.100.7"]),
        ]);
        let card = |last, plugged_in| Card { mac: format!("bc:24:11:00:00:0{last}"), plugged_in, bridge: None };
        let ips = |cards: &[Card]| Vec::from_iter(usable_addresses(&reported, cards).into_iter().map(|(ip, _)| ip));
        assert_eq!(ips(&[card(1, false), card(2, true)]), ["198.51.100.7"]);
        assert_eq!(ips(&[card(9, true)]), ["192.0.2.7", "198.51.100.7"]);
    }
}
