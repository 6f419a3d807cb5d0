//! Whether an option of a VM connects it to more than its pool allows.

use super::properties::{Properties, family, is_on};
use crate::api::containment::{Isolation, Network};
use crate::api::network::PARKING_VLAN;

/// Returns the rule for one VM, which may have these tags on the private bridge and no others.
pub fn with_vlans(mut rule: Isolation, tags: &[i32]) -> Isolation {
    if let Some(private) = &rule.private {
        rule.networks.extend(tags.iter().map(|tag| Network { bridge: private.bridge.clone(), vlan: Some(*tag) }));
    }
    rule
}

fn is_private(rule: &Isolation, card: &Properties) -> bool {
    rule.private.as_ref().is_some_and(|private| card.get("bridge") == Some(&private.bridge))
}

/// Returns how the option breaks the rule, if it does.
pub fn breach(rule: &Isolation, key: &str, value: &Properties) -> Option<String> {
    // One wrong card on a private bridge would reach the VMs of every job.
    if rule.allow.iter().any(|allowed| allowed == key) && !is_private(rule, value) {
        return None;
    }
    let why = match family(key) {
        "net" => wrong_network(rule, value)?,
        family => way_out(family, value)?.into(),
    };
    Some(format!("{key} {why}"))
}

/// Returns how a network card breaks the rule. An unplugged card counts too, since one click plugs it in.
fn wrong_network(rule: &Isolation, card: &Properties) -> Option<String> {
    let Some(bridge) = card.get("bridge").filter(|bridge| !bridge.is_empty()) else {
        return Some("has no bridge, which means NAT through the host".into());
    };
    let tag = card.get("tag");
    let is_this = |network: &Network| network.bridge == bridge && network.vlan.map(Ok) == tag.map(str::parse);
    let is_parked =
        is_private(rule, card) && tag.map(str::parse) == Some(Ok(PARKING_VLAN)) && is_on(card.get("link_down"));
    if !is_parked && !rule.networks.iter().any(is_this) {
        let vlan = tag.map_or("with no VLAN tag".into(), |tag| format!("in VLAN {tag}"));
        let own = rule.networks.iter().rfind(|network| network.bridge == bridge).and_then(|network| network.vlan);
        return Some(match own.filter(|_| is_private(rule, card)) {
            Some(own) => format!("is on the private bridge {bridge} {vlan}, and must have tag={own}"),
            None => format!("is on {bridge} {vlan}, which spec.isolation.networks does not list"),
        });
    }
    if let Some(trunks) = card.get("trunks") {
        return Some(format!("also reaches the VLANs {trunks}"));
    }
    (rule.firewall && !is_on(card.get("firewall"))).then(|| "has its firewall off".into())
}

fn way_out(family: &str, value: &Properties) -> Option<&'static str> {
    let is_hosts = |file: &str| file.starts_with('/') || file == "cdrom";
    Some(match family {
        "args" => "gives QEMU arguments that cannot be judged",
        "hookscript" => "runs a script on the host",
        "ivshmem" => "shares memory with the host",
        "virtiofs" => "shares a folder of the host",
        "usb" | "hostpci" | "parallel" => "passes a device through",
        "serial" if value.0.trim() != "socket" => "is a port of the host",
        "vga" if value.main("type") == Some("virtio-gl") => "uses the host's GPU",
        "spice_enhancements" if is_on(value.get("foldersharing")) => "shares a folder of the viewer's machine",
        "ide" | "sata" | "scsi" | "virtio" | "efidisk" | "tpmstate"
            if value.main("file").or(value.get("volume")).is_some_and(is_hosts) =>
        {
            "is a device or a file of the host"
        }
        _ => return None,
    })
}

/// Returns the network that a card is plugged into.
pub fn network_of(card: &Properties) -> Option<Network> {
    Some(Network { bridge: card.get("bridge")?.into(), vlan: card.get("tag").and_then(|tag| tag.parse().ok()) })
}

/// Returns the strictest rule that these options obey.
pub fn least_rule<'a>(options: impl Iterator<Item = &'a (String, Properties)>) -> Isolation {
    let mut rule = Isolation::default();
    for (key, value) in options {
        if let Some(network) = network_of(value).filter(|network| family(key) == "net" && !network.bridge.is_empty()) {
            rule.networks.extend(Some(network).filter(|network| !rule.networks.contains(network)));
        }
        rule.allow.extend(breach(&rule, key, value).map(|_| key.clone()));
    }
    rule
}

/// Formats a rule's networks and exceptions as one line of YAML, ready to go into a pool's spec.
pub fn in_yaml(Isolation { networks, allow, .. }: &Isolation) -> String {
    let network = |Network { bridge, vlan }: &Network| {
        // YAML would read a name such as `on` or `10` as something else.
        let is_plain = bridge.starts_with(char::is_alphabetic) && bridge.len() > 5 || bridge.starts_with("vmbr");
        let bridge = if is_plain { bridge.clone() } else { format!("{bridge:?}") };
        format!("{{bridge: {bridge}{}}}", vlan.map(|vlan| format!(", vlan: {vlan}")).unwrap_or_default())
    };
    let lists = [("networks", networks.iter().map(network).collect()), ("allow", allow.clone())];
    let fields = lists
        .iter()
        .filter(|(_, items)| !items.is_empty())
        .map(|(name, items)| format!("{name}: [{}]", items.join(", ")));
    format!("isolation: {{{}}}", Vec::from_iter(fields).join(", "))
}

/// Returns why a VM with these options cannot be cut off from every network, if it cannot.
pub fn beyond_unplugging<'a>(mut keys: impl Iterator<Item = &'a String>) -> Option<String> {
    let key = keys.find(|key| ["hostpci", "usb", "args"].contains(&family(key)))?;
    Some(format!("{key} may be a network card that cannot be unplugged"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn check(rule: serde_json::Value, cases: &[(&str, &str, &str)]) {
        let rule = serde_json::from_value(rule).unwrap();
        for (key, value, expected) in cases {
            let found = breach(&rule, key, &Properties(value.to_string())).unwrap_or_default();
            assert!(found.contains(expected) && found.is_empty() == expected.is_empty(), "{key}: {value}: {found}");
        }
    }

    #[test]
    fn a_card_is_judged_in_each_of_its_spellings() {
        check(
            json!({"networks": [{"bridge": "vmbr9", "vlan": 66}, {"bridge": "lab"}]}),
            &[
                ("net0", "virtio=BC:24:11:00:00:01,bridge=vmbr9,tag=66", ""),
                ("net31", "tag=066, bridge=vmbr9,model=e1000,macaddr=BC:24:11:00:00:01", ""),
                ("net1", "rtl8139,bridge=lab,firewall=0,link_down=1,rate=1.5,mtu=1,queues=2,host-tunnel=1", ""),
                ("net0", "virtio=BC:24:11:00:00:01", "net0 has no bridge"),
                ("net0", "model=e1000,bridge=,tag=66", "net0 has no bridge"),
                ("net7", "vmxnet3=BC:24:11:00:00:01,bridge=vmbr0,link_down=1", "net7 is on vmbr0 with no VLAN tag"),
                ("net0", "virtio,bridge=vmbr90,tag=66", "is on vmbr90 in VLAN 66"),
                ("net0", "virtio,bridge=vmbr9", "is on vmbr9 with no VLAN tag"),
                ("net0", "virtio,bridge=vmbr9,tag=6", "in VLAN 6,"),
                ("net0", "virtio,bridge=lab,tag=66", "is on lab in VLAN 66"),
                ("net0", "virtio,bridge=lab,tag=x", "in VLAN x"),
                ("net0", "virtio,bridge=vmbr9,tag=66,trunks=2;10-20", "also reaches the VLANs 2;10-20"),
            ],
        );
        check(json!({"networks": []}), &[("net0", "virtio,bridge=lab", "does not list")]);
        check(
            json!({"networks": [{"bridge": "lab"}], "firewall": true}),
            &[
                ("net0", "virtio,bridge=lab,firewall=1", ""),
                ("net0", "virtio,bridge=lab,firewall=on", ""),
                ("net0", "virtio,bridge=lab,firewall=0", "firewall off"),
                ("net0", "virtio,bridge=lab", "firewall off"),
            ],
        );
    }

    #[test]
    fn a_private_card_has_exactly_its_own_tag_or_is_parked() {
        let rule = json!({"private": {"bridge": "vmbr9"}, "networks": [{"bridge": "lab"}], "allow": ["net1"]});
        check(
            json!(with_vlans(serde_json::from_value(rule).unwrap(), &[101])),
            &[
                ("net0", "virtio,bridge=vmbr9,tag=101", ""),
                ("net0", "virtio,bridge=lab", ""),
                ("net0", "virtio,bridge=vmbr9,tag=4094,link_down=1", ""),
                ("net0", "virtio,bridge=vmbr9,tag=4094", "in VLAN 4094, and must have tag=101"),
                ("net0", "virtio,bridge=vmbr9,tag=102,link_down=1", "in VLAN 102"),
                ("net0", "virtio,bridge=vmbr9,tag=1", "in VLAN 1,"),
                ("net1", "virtio,bridge=vmbr9", "with no VLAN tag"),
                ("net0", "virtio,bridge=vmbr9,tag=101,trunks=102", "also reaches the VLANs 102"),
                ("net0", "virtio,bridge=lab,tag=4094,link_down=1", "does not list"),
            ],
        );
    }

    #[test]
    fn the_least_rule_allows_just_what_is_there() {
        let options = [
            ("net0", "virtio,bridge=vmbr9,tag=66"),
            ("net1", "virtio,bridge=vmbr9,tag=66"),
            ("net2", "e1000,bridge=no,trunks=2"),
            ("net3", "e1000"),
            ("hostpci0", "mapping=gpu"),
            ("scsi0", "ceph:vm-9100-disk-0"),
        ];
        let options = options.map(|(key, value)| (key.to_owned(), Properties(value.into())));
        let rule = least_rule(options.iter());
        assert!(options.iter().all(|(key, value)| breach(&rule, key, value).is_none()));
        let yaml =
            r#"isolation: {networks: [{bridge: vmbr9, vlan: 66}, {bridge: "no"}], allow: [net2, net3, hostpci0]}"#;
        assert_eq!(in_yaml(&rule), yaml);
    }

    #[test]
    fn each_way_to_the_host_is_refused_unless_it_is_allowed() {
        check(
            json!({"allow": ["hostpci1"]}),
            &[
                ("args", "-netdev user,id=n", "cannot be judged"),
                ("hookscript", "local:snippets/hook.sh", "script on the host"),
                ("ivshmem", "size=32", "shares memory"),
                ("parallel0", "/dev/parport0", "passes a device"),
                ("serial0", "socket", ""),
                ("serial3", "/dev/ttyS0", "port of the host"),
                ("usb0", "host=046d:c52b", "passes a device"),
                ("usb1", "spice", "passes a device"),
                ("hostpci0", "mapping=gpu", "passes a device"),
                ("hostpci1", "mapping=gpu", ""),
                ("virtiofs0", "share,cache=never", "folder of the host"),
                ("vga", "virtio-gl,memory=64", "GPU"),
                ("vga", "memory=64,type=virtio-gl", "GPU"),
                ("vga", "virtio", ""),
                ("spice_enhancements", "foldersharing=1", "viewer's machine"),
                ("spice_enhancements", "foldersharing=0,videostreaming=all", ""),
                ("ide2", "cdrom,media=cdrom", "of the host"),
                ("ide2", "none,media=cdrom", ""),
                ("ide2", "local:iso/tools.iso,media=cdrom", ""),
                ("sata1", "media=cdrom,file=cdrom", "of the host"),
                ("scsi0", "ceph:vm-9100-disk-0,size=32G", ""),
                ("scsi30", "/dev/disk/by-id/ata-x,size=1T", "of the host"),
                ("virtio0", "volume=/var/lib/x.raw", "of the host"),
                ("efidisk0", "file=/dev/sdb", "of the host"),
                ("scsihw", "virtio-scsi-single", ""),
                ("description", "/dev/sda", ""),
            ],
        );
    }
}
