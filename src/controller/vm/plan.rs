//! Where a VM goes, and what a used slot needs next. No I/O.

use crate::controller::between;
use crate::controller::ownership::{Found, Own};
use crate::proxmox::cluster::Inventory;
use crate::store::pools::Source;
use crate::store::slots::{Discard, Placed, Slot};
use std::time::Duration;

/// Proxmox samples every 10 s and caches for 2 more, so until then a sample may be of the vmid's previous guest.
const SAMPLE_LAG_SECONDS: f64 = 15.0;

/// The source whose node is up and has the most memory left, or the fewest of our VMs where memory cannot be read.
/// A node that has lately been `silent` comes last.
pub fn place<'a>(
    sources: &'a [Source],
    inventory: &Inventory,
    placed: &[Placed],
    silent: impl Fn(&str) -> bool,
) -> Option<&'a Source> {
    let candidates = sources.iter().filter(|source| !inventory.is_down(&source.node)).filter_map(|source| {
        let ours = || placed.iter().filter(|vm| vm.node == source.node);
        let node = inventory.nodes.get(&source.node)?;
        let unseen =
            ours().map(|vm| vm.memory.saturating_sub(sampled(vm, inventory)).max(0)).fold(0, i64::saturating_add);
        let free = node.maxmem.zip(node.mem).map(|(total, used)| total.saturating_sub(used).saturating_sub(unseen));
        let rank = (!silent(&source.node), free, std::cmp::Reverse(ours().count()));
        free.is_none_or(|free| free >= source.memory).then_some((rank, source))
    });
    // Among equals, the first listed.
    candidates.rev().max_by_key(|(rank, _)| *rank).map(|(_, source)| source)
}

/// How much of a VM's memory its node's figure includes. A guest may touch the rest at any time.
fn sampled(vm: &Placed, inventory: &Inventory) -> i64 {
    let guest = inventory.guests.get(&vm.vmid).filter(|guest| guest.node == vm.node && guest.status == "running");
    let guest = guest.filter(|guest| {
        vm.age >= SAMPLE_LAG_SECONDS && guest.uptime.is_some_and(|up| up as f64 <= vm.age + SAMPLE_LAG_SECONDS)
    });
    guest.and_then(|guest| guest.memhost.or(guest.mem)).unwrap_or(0)
}

#[derive(Debug, PartialEq)]
pub enum Cleanup {
    /// Our clone may be under way, or may yet begin.
    Settle,
    Vacate,
    Destroy(Own),
    /// Ours, or what is left of it, under this lock.
    Locked(String),
    Discard(Discard),
}

/// Whether a clone of unknown outcome may still take effect.
pub fn settling(slot: &Slot, settle: Duration) -> bool {
    slot.vm_clone_open && slot.vm_created_at.is_some_and(|at| between(at, slot.now) < settle)
}

pub fn cleanup(slot: &Slot, found: Found, settle: Duration) -> Cleanup {
    let settling = settling(slot, settle);
    let found = match found {
        Found::Nothing | Found::Stub(_) | Found::Hidden if settling => return Cleanup::Settle,
        Found::Nothing => return Cleanup::Vacate,
        Found::Stub(lock) if slot.vm_token.is_some() => return Cleanup::Locked(lock),
        found => found,
    };
    match found.expect(slot.vmid, slot.vm_token) {
        Err(why) => Cleanup::Discard(why),
        Ok(own) => match own.config.lock.clone() {
            Some(lock) if lock == "clone" && settling => Cleanup::Settle,
            Some(lock) if lock != "suspended" => Cleanup::Locked(lock),
            _ => Cleanup::Destroy(own),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controller::ownership::Marker;
    use crate::proxmox::cluster::Resource;
    use crate::proxmox::config::Config;
    use jiff::Timestamp;
    use uuid::Uuid;

    #[test]
    fn only_a_vm_with_the_recorded_token_is_destroyed() {
        let (token, other) = (Uuid::from_u128(1), Uuid::from_u128(2));
        let slot = |open, age| Slot {
            vm_token: Some(token),
            vm_clone_open: open,
            vm_created_at: Some(Timestamp::UNIX_EPOCH),
            now: Timestamp::constant(age, 0),
            ..Slot::default()
        };
        let ours = |token, lock: Option<&str>| {
            let config = Config { lock: lock.map(Into::into), ..Config::default() };
            Found::Ours(Own { config, marker: Marker { token, ..Marker::default() }, ..Own::default() })
        };
        let stub = || Found::Stub("clone".into());
        for (slot, found, expected) in [
            (slot(false, 0), ours(token, None), "destroy"),
            (slot(true, 0), ours(token, None), "destroy"),
            (slot(false, 0), ours(token, Some("suspended")), "destroy"),
            (slot(false, 0), ours(token, Some("backup")), "locked"),
            (slot(true, 59), ours(token, Some("clone")), "settle"),
            (slot(true, 60), ours(token, Some("clone")), "locked"),
            (slot(false, 0), ours(other, None), "adopt"),
            (slot(false, 0), Found::Nothing, "vacate"),
            (slot(true, 59), Found::Nothing, "settle"),
            (slot(true, 60), Found::Nothing, "vacate"),
            (slot(true, 59), stub(), "settle"),
            (slot(true, 60), stub(), "locked"),
            (Slot::default(), stub(), "StuckLock"),
            (slot(true, 59), Found::Hidden, "settle"),
            (slot(true, 60), Found::Hidden, "ForeignGuest"),
            (slot(true, 0), Found::Foreign("a template".into()), "ForeignGuest"),
        ] {
            let planned = match cleanup(&slot, found.clone(), Duration::from_secs(60)) {
                Cleanup::Settle => "settle",
                Cleanup::Vacate => "vacate",
                Cleanup::Destroy(_) => "destroy",
                Cleanup::Locked(_) => "locked",
                Cleanup::Discard(why) => why.blocks.or(why.adopts.map(|_| "adopt")).unwrap_or("discard"),
            };
            assert_eq!(planned, expected, "{found:?}");
        }
    }

    fn cluster(nodes: &[(Option<i64>, bool)]) -> (Vec<Source>, Inventory) {
        let mut inventory = Inventory::default();
        let sources = nodes.iter().enumerate().map(|(index, &(maxmem, up))| {
            let status = if up { "online" } else { "offline" }.into();
            inventory
                .nodes
                .insert(index.to_string(), Resource { maxmem, mem: maxmem.map(|_| 1), status, ..Resource::default() });
            Source { node: index.to_string(), memory: 4, ..Source::default() }
        });
        (sources.collect(), inventory)
    }

    fn fill(sources: &[Source], inventory: &Inventory, limit: i32) -> Vec<Placed> {
        let mut placed = Vec::new();
        for vmid in 0..limit {
            let source = place(sources, inventory, &placed, |_| false);
            placed.extend(source.map(|source| Placed {
                vmid,
                node: source.node.clone(),
                memory: source.memory,
                age: 0.0,
            }));
        }
        placed
    }

    #[test]
    fn a_burst_fills_the_nodes_that_are_up_and_overcommits_none() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let nodes: Vec<_> =
                (0..random.usize(1..5)).map(|_| (Some(random.i64(1..60)), random.u8(..4) > 0)).collect();
            let (sources, inventory) = cluster(&nodes);
            let placed = fill(&sources, &inventory, 100);
            for (index, (memory, up)) in nodes.into_iter().enumerate() {
                let count = placed.iter().filter(|vm| vm.node == index.to_string()).count() as i64;
                assert_eq!(count, if up { (memory.unwrap() - 1) / 4 } else { 0 }, "seed {seed}");
            }
        }
    }

    #[test]
    fn without_memory_figures_vms_are_spread_by_count() {
        let (sources, inventory) = cluster(&[(None, true); 3]);
        let nodes: String = fill(&sources, &inventory, 7).into_iter().map(|vm| vm.node).collect();
        assert_eq!(nodes, "0120120");
    }

    #[test]
    fn a_vm_that_the_figures_show_is_not_counted_twice() {
        let (sources, mut inventory) = cluster(&[(Some(9), true)]);
        inventory.nodes.get_mut("0").unwrap().mem = Some(5);
        for (age, uptime, fits) in [(60.0, 55, true), (5.0, 3, false), (60.0, 900, false)] {
            let guest = Resource {
                node: "0".into(),
                status: "running".into(),
                mem: Some(4),
                uptime: Some(uptime),
                ..Resource::default()
            };
            inventory.guests.insert(7, guest);
            let placed = [Placed { vmid: 7, node: "0".into(), memory: 4, age }];
            assert_eq!(place(&sources, &inventory, &placed, |_| false).is_some(), fits, "{age} {uptime}");
        }
    }
}
