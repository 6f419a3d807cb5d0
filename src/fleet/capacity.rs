//! Works out on which node a new VM fits. No I/O.

use crate::proxmox::cluster::{Inventory, Resource};
use crate::store::pools::Source;
use crate::store::schedule::Placed;
use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

/// Proxmox samples every 10 s and caches for 2 more, so until then a sample may be of the vmid's previous guest.
const SAMPLE_LAG_SECONDS: f64 = 15.0;

/// The nodes' figures for memory and storage: an inventory, and how long ago it was fetched.
#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub inventory: Arc<Inventory>,
    pub age: Duration,
}

impl Figures {
    /// Returns the bytes that a node has left once our VMs have touched all their memory, or `None` if the token
    /// cannot read the node's memory.
    pub fn free_memory(&self, node: &str, placed: &[Placed]) -> Option<i64> {
        let figures = self.inventory.nodes.get(node)?;
        let unsampled = |vm: &Placed| vm.memory.saturating_sub(self.sampled(vm)).max(0);
        let promised = placed.iter().filter(|vm| vm.node == node).map(unsampled).fold(0, i64::saturating_add);
        Some(figures.maxmem?.saturating_sub(figures.mem?).saturating_sub(promised))
    }

    /// Returns a key by which the best node for a new VM sorts first: its free memory, and then the number of our VMs there.
    pub fn load(&self, node: &str, placed: &[Placed]) -> (Reverse<Option<i64>>, usize) {
        (Reverse(self.free_memory(node, placed)), placed.iter().filter(|vm| vm.node == node).count())
    }

    /// Returns whether any storage that a clone would use has less than `reserve_percent` free.
    pub fn is_low_on_storage(&self, source: &Source, reserve_percent: i32) -> bool {
        let is_used = |row: &&Resource| row.node == source.node && source.storages.contains(&row.storage);
        let is_low = |row: &Resource| {
            let bytes = row.disk.map(i128::from).zip(row.maxdisk.map(i128::from));
            bytes.is_some_and(|(taken, size)| (size - taken) * 100 < size * i128::from(reserve_percent))
        };
        self.inventory.storages.iter().filter(is_used).any(is_low)
    }

    /// Returns how much of a VM's memory is already included in its node's figure.
    fn sampled(&self, vm: &Placed) -> i64 {
        let Some(guest) = self.inventory.guests.get(&vm.vmid) else { return 0 };
        let age_then = vm.age - self.age.as_secs_f64();
        let is_this_vm = guest.node == vm.node
            && guest.status == "running"
            && age_then >= SAMPLE_LAG_SECONDS
            && guest.uptime.is_some_and(|up| up as f64 <= age_then + SAMPLE_LAG_SECONDS);
        guest.memhost.or(guest.mem).filter(|_| is_this_vm).unwrap_or(0)
    }
}

/// Picks the source whose node is up and has the most memory left, or the fewest of our VMs if memory cannot be read.
/// A node that is `avoided` comes last.
pub fn place<'a>(
    sources: impl IntoIterator<Item = &'a Source>,
    figures: &Figures,
    placed: &[Placed],
    avoided: impl Fn(&str) -> bool,
) -> Option<&'a Source> {
    let candidates =
        sources.into_iter().filter(|source| !figures.inventory.is_down(&source.node)).filter_map(|source| {
            let load @ (Reverse(free), _) = figures.load(&source.node, placed);
            free.is_none_or(|free| free >= source.room()).then_some(((avoided(&source.node), load), source))
        });
    // The first source listed wins a tie.
    candidates.min_by_key(|(rank, _)| *rank).map(|(_, source)| source)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fresh(inventory: &Inventory) -> Figures {
        Figures { inventory: Arc::new(inventory.clone()), age: Duration::ZERO }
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
            let source = place(sources, &fresh(inventory), &placed, |_| false);
            placed.extend(source.map(|source| Placed {
                vmid,
                node: source.node.clone(),
                memory: source.memory,
                ..Placed::default()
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
            let placed = [Placed { vmid: 7, node: "0".into(), memory: 4, age, used: true }];
            assert_eq!(place(&sources, &fresh(&inventory), &placed, |_| false).is_some(), fits, "{age} {uptime}");
        }
    }
}
