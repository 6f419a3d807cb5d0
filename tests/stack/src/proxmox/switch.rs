//! The bridges between real guests' cards, since the kernel here cannot filter VLANs.
//!
//! Each card is a pair of datagram sockets in its guest's folder. A frame goes to every other card of its bridge, node and
//! VLAN. On a VLAN-aware bridge a card with a tag takes no frame that names another, and a card with none is a trunk.

use std::collections::HashMap;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::guest::Guest;
use super::network::{VLAN_AWARE, property};
use crate::process::lock;

/// The type that marks an 802.1Q tag, and where it stands in a frame.
const TAGGED: [u8; 2] = [0x81, 0x00];
const TYPE_OFFSET: usize = 12;
/// The VLAN of a trunk's untagged frames.
const NATIVE_VLAN: u16 = 1;

/// Where a card is plugged in.
#[derive(Clone, Debug)]
struct Plug {
    node: String,
    bridge: String,
    tag: Option<u16>,
}

struct Port {
    card: PathBuf,
    plug: Option<Plug>,
}

/// The ports, by their guests' instances.
#[derive(Clone, Default)]
pub struct Switch(Arc<Mutex<HashMap<u64, Port>>>);

impl Switch {
    /// Adds a port for the QEMU that will run in `folder`. Its thread ends with the port or with the switch.
    pub fn add(&self, instance: u64, folder: &Path) {
        let socket = UnixDatagram::bind(folder.join("port")).expect("cannot make a guest's port");
        // A card that takes no more frames loses them, as a real one does.
        let patience = Some(Duration::from_millis(200));
        socket.set_read_timeout(patience).and(socket.set_write_timeout(patience)).expect("a socket takes timeouts");
        lock(&self.0).insert(instance, Port { card: folder.join("card"), plug: None });
        let (ports, mut buffer) = (Arc::downgrade(&self.0), vec![0; 1 << 16]);
        std::thread::spawn(move || {
            while let Some(switch) = ports.upgrade().map(Self).filter(|switch| lock(&switch.0).contains_key(&instance))
            {
                let Ok(length) = socket.recv(&mut buffer) else { continue };
                for (card, frame) in switch.deliveries(instance, &buffer[..length]) {
                    let _ = socket.send_to(&frame, card);
                }
            }
        });
    }

    pub fn remove(&self, instance: u64) {
        lock(&self.0).remove(&instance);
    }

    /// Plugs a guest's first card in as its config says.
    pub fn follow(&self, guest: &Guest) {
        let is_live = |card: &&str| guest.running && !guest.is_unplugged && property(card, "link_down") != Some("1");
        let plug = guest.get("net0").filter(is_live).and_then(|card| {
            let tag = property(card, "tag").and_then(|tag| tag.parse().ok());
            Some(Plug { node: guest.node.clone(), bridge: property(card, "bridge")?.into(), tag })
        });
        lock(&self.0).entry(guest.instance).and_modify(|port| port.plug = plug);
    }

    fn deliveries(&self, sender: u64, frame: &[u8]) -> Vec<(PathBuf, Vec<u8>)> {
        let ports = lock(&self.0);
        let Some(from) = ports.get(&sender).and_then(|port| port.plug.as_ref()) else { return Vec::new() };
        let others = ports.iter().filter(|(instance, _)| **instance != sender);
        others.filter_map(|(_, port)| Some((port.card.clone(), forward(frame, from, port.plug.as_ref()?)?))).collect()
    }
}

/// Returns a frame as it arrives at one card from another, if it does.
fn forward(frame: &[u8], from: &Plug, to: &Plug) -> Option<Vec<u8>> {
    let (addresses, rest) =
        frame.split_at_checked(TYPE_OFFSET).filter(|_| (&from.node, &from.bridge) == (&to.node, &to.bridge))?;
    if from.bridge != VLAN_AWARE {
        return (from.tag == to.tag).then(|| frame.into());
    }
    let (named, payload) = match rest.strip_prefix(&TAGGED).and_then(<[u8]>::split_first_chunk) {
        Some((control, payload)) => (Some(u16::from_be_bytes(*control) & 0xfff).filter(|vlan| *vlan != 0), payload),
        None => (None, rest),
    };
    let vlan = named.or(from.tag).unwrap_or(NATIVE_VLAN);
    let is_member = |plug: &Plug| plug.tag.is_none_or(|tag| tag == vlan);
    let tag = if to.tag.is_none() && vlan != NATIVE_VLAN { [TAGGED, vlan.to_be_bytes()].concat() } else { Vec::new() };
    (is_member(from) && is_member(to)).then(|| [addresses, &tag, payload].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_go_where_they_went_on_a_real_bridge() {
        let plug = |tag| Plug { node: "n".into(), bridge: VLAN_AWARE.into(), tag };
        let frame = |tags: &[u16]| {
            let tags = tags.iter().flat_map(|tag| [TAGGED, tag.to_be_bytes()].concat());
            Vec::from_iter([0; TYPE_OFFSET].into_iter().chain(tags).chain([8, 0]))
        };
        for (from, sent, to, arrives) in [
            (Some(101), &[][..], Some(101), Some(&[][..])),
            (Some(101), &[], Some(102), None),
            (Some(101), &[102], Some(102), None),
            (Some(101), &[1], None, None),
            (Some(101), &[0, 102], Some(102), None),
            (Some(101), &[101, 102], Some(101), Some(&[102])),
            (None, &[102], Some(102), Some(&[])),
            (Some(102), &[], None, Some(&[102])),
        ] {
            assert_eq!(forward(&frame(sent), &plug(from), &plug(to)), arrives.map(frame), "{from:?} {sent:?} {to:?}");
        }
    }
}
