//! What is left to serve stages with, as a plan grows: spare VMs, slots, permits, quotas, memory and tags.

use super::Supply;
use crate::controller::limits::{Limit, Shortage};
use crate::fleet::capacity::{Figures, place};
use crate::store::pools::Source;
use crate::store::schedule::{DEPTH, Placed, PoolQueue, Queues};
use std::collections::{HashMap, HashSet};

/// A VM that has been taken from the stock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vm<'a> {
    pub queue: usize,
    pub node: &'a str,
    /// The source to clone from, or `None` for a spare VM.
    pub clone: Option<&'a Source>,
    /// The tag for a clone in a private network.
    pub vlan: Option<i32>,
}

#[derive(Clone)]
pub struct Stock<'a, 'b> {
    pub pools: Vec<PoolStock<'a, 'b>>,
    pub placed: Vec<Placed>,
    /// The nodes whose memory is kept for a stage that waits for it.
    promised: Vec<&'a str>,
    /// The bridges and tags that have been taken. Pools may share them.
    vlans: HashSet<(&'a str, i32)>,
}

#[derive(Clone)]
pub struct PoolStock<'a, 'b> {
    pub queue: &'a PoolQueue,
    pub supply: &'b Supply,
    pub shortage: Shortage,
    /// The node of each spare VM.
    spares: Vec<&'a str>,
    /// The spare VMs that are kept for a stage which still lacks its other VM.
    pub kept_spares: usize,
    empty: usize,
    permits: usize,
    /// How many VMs each namespace has taken.
    taken: HashMap<&'a str, i32>,
}

pub fn is_among(node: &str, allowed: Option<&[String]>) -> bool {
    allowed.is_none_or(|allowed| allowed.iter().any(|other| other == node))
}

impl<'a, 'b> Stock<'a, 'b> {
    pub fn new(queues: &'a Queues, supplies: &'b [Supply]) -> Self {
        let pool = |(queue, supply): (&'a PoolQueue, &'b Supply)| {
            let (spares, empty, permits) =
                (queue.spares.iter().map(String::as_str).collect(), queue.empty, supply.permits);
            PoolStock {
                queue,
                supply,
                shortage: Shortage::default(),
                spares,
                kept_spares: 0,
                empty,
                permits,
                taken: HashMap::new(),
            }
        };
        let pools = queues.pools.iter().zip(supplies).map(pool).collect();
        Self { pools, placed: queues.placed.clone(), promised: Vec::new(), vlans: HashSet::new() }
    }

    pub fn queue_named(&self, name: &str) -> Option<usize> {
        self.pools.iter().position(|pool| pool.queue.pool.name == name)
    }

    /// Takes a VM for a stage of this namespace, on one of these nodes: a spare if there is one, or else a clone.
    pub fn take(&mut self, queue: usize, namespace: &'a str, nodes: Option<&[String]>) -> Result<Vm<'a>, Limit> {
        let pool = &mut self.pools[queue];
        if pool.is_at_max(namespace) {
            return Err(Limit::Quota);
        }
        let vm = match pool.spares.iter().position(|node| is_among(node, nodes)) {
            Some(spare) => Vm { queue, node: pool.spares.remove(spare), clone: None, vlan: None },
            None => self.take_clone(queue, true, nodes)?,
        };
        *self.pools[queue].taken.entry(namespace).or_default() += 1;
        Ok(vm)
    }

    /// Takes a slot, a tag, room on a node and a permit, or none of them.
    fn take_clone(&mut self, queue: usize, for_job: bool, nodes: Option<&[String]>) -> Result<Vm<'a>, Limit> {
        let pool = &self.pools[queue];
        if pool.empty == 0 {
            return Err(Limit::Slots);
        }
        let mut sources = pool.rested_sources();
        sources.retain(|source| is_among(&source.node, nodes));
        let figures = pool.supply.figures.as_ref().filter(|_| !sources.is_empty()).ok_or(Limit::Rest)?;
        let (vlan, sources) = (self.free_vlan(pool)?, pool.with_storage(sources, figures));
        if sources.is_empty() {
            return Err(Limit::Storage);
        }
        let open = sources.into_iter().filter(|source| !self.promised.contains(&&*source.node));
        let source = place(open, figures, &self.placed, |node| pool.is_avoided(node)).ok_or(Limit::Room)?;
        let pool = &mut self.pools[queue];
        // The first job that lacks only a permit still reserves its memory on the node, and its tag.
        if pool.permits > 0 || (for_job && pool.shortage.for_jobs.is_none()) {
            self.placed.push(Placed {
                node: source.node.clone(),
                memory: source.memory,
                used: for_job,
                ..Placed::default()
            });
            self.vlans.extend(vlan);
        }
        pool.permits = pool.permits.checked_sub(1).ok_or(Limit::Permits)?;
        pool.empty -= 1;
        Ok(Vm { queue, node: &source.node, clone: Some(source), vlan: vlan.map(|(_, tag)| tag) })
    }

    /// Returns a free bridge and tag, or `None` if the pool needs none.
    fn free_vlan(&self, pool: &PoolStock<'a, 'b>) -> Result<Option<(&'a str, i32)>, Limit> {
        let Some(network) = pool.queue.pool.private_network() else { return Ok(None) };
        let mut vlans = pool.queue.free_vlans.iter().map(|tag| (&*network.bridge, *tag));
        match vlans.find(|vlan| !self.vlans.contains(vlan)) {
            Some(vlan) if pool.supply.are_vlans_known => Ok(Some(vlan)),
            // Only the first free tags have been read, so the next pass may find more.
            _ if !pool.supply.are_vlans_known || pool.queue.free_vlans.len() == DEPTH => Err(Limit::Rest),
            _ => Err(Limit::Vlans),
        }
    }

    /// Records the first limit that a pool's jobs meet, and keeps those of `nodes` that are worth waiting for.
    /// A quota concerns only one namespace.
    pub fn note_shortage(&mut self, queue: usize, limit: Limit, nodes: Option<&[String]>) {
        let shortage = &mut self.pools[queue].shortage;
        if limit != Limit::Quota && shortage.for_jobs.is_none_or(|known| known == Limit::Gateway) {
            shortage.for_jobs = Some(limit);
            let awaited = if limit == Limit::Room { self.nodes_worth_waiting_for(queue, nodes) } else { Vec::new() };
            self.promised.extend(awaited);
        }
    }

    /// Returns the nodes on which a VM of the pool will fit once the VMs in use there have gone. Nothing that is served
    /// after a job that waits for them may be placed there.
    pub fn nodes_worth_waiting_for(&self, queue: usize, nodes: Option<&[String]>) -> Vec<&'a str> {
        let pool = &self.pools[queue];
        let Some(figures) = &pool.supply.figures else { return Vec::new() };
        let will_fit = |source: &&Source| {
            let in_use: i64 =
                self.placed.iter().filter(|vm| vm.used && vm.node == source.node).map(|vm| vm.memory).sum();
            figures
                .free_memory(&source.node, &self.placed)
                .is_some_and(|free| free.saturating_add(in_use) >= source.room())
        };
        let sources = pool.with_storage(pool.rested_sources(), figures).into_iter().filter(will_fit);
        sources.map(|source| &*source.node).filter(|node| is_among(node, nodes)).collect()
    }

    /// Takes clones for spares, for each pool that has too few and has met no limit of its own.
    pub fn add_spares(&mut self) -> Vec<Vm<'a>> {
        let mut added = Vec::new();
        for queue in 0..self.pools.len() {
            while self.pools[queue].wants_spare() {
                match self.take_clone(queue, false, None) {
                    Ok(vm) => {
                        self.pools[queue].spares.push(vm.node);
                        added.push(vm);
                    }
                    Err(limit) => self.pools[queue].shortage.for_spares = Some(limit),
                }
            }
        }
        added
    }

    /// Returns whether a pool has used all the empty slots or tags that were read, and may have more.
    pub fn may_have_more(&self) -> bool {
        let is_used_up = |pool: &PoolStock<'a, 'b>| {
            (pool.queue.empty == DEPTH && pool.empty == 0)
                || (pool.queue.free_vlans.len() == DEPTH && self.free_vlan(pool).is_err())
        };
        self.pools.iter().any(is_used_up)
    }
}

impl<'a> PoolStock<'a, '_> {
    pub fn has_spares(&self) -> bool {
        !self.spares.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.empty == 0 && !self.has_spares()
    }

    pub fn has_crowded_out(&self) -> bool {
        let of_tenants = self.queue.tenants.iter().flat_map(|tenants| &tenants.next).flat_map(|tenant| &tenant.front);
        self.queue.front.iter().chain(of_tenants).any(|stage| stage.is_crowded_out)
    }

    pub fn is_avoided(&self, node: &str) -> bool {
        self.supply.avoided.iter().any(|avoided| avoided == node)
    }

    pub fn quota(&self, namespace: &str) -> Option<i32> {
        self.queue.pool.recipe.shares.as_ref()?.entitlement(namespace).max
    }

    fn is_at_max(&self, namespace: &str) -> bool {
        let Some((max, tenants)) = self.quota(namespace).zip(self.queue.tenants.as_ref()) else { return false };
        let leases = match tenants.next.iter().find(|tenant| tenant.namespace == namespace) {
            Some(tenant) => tenant.standing.leases,
            // Of any other namespace it is known only whether it is at its max.
            None => max - i32::from(tenants.at_max.iter().all(|other| other != namespace)),
        };
        leases + self.taken.get(namespace).unwrap_or(&0) >= max
    }

    fn wants_spare(&self) -> bool {
        let has_met_limit =
            self.shortage.for_spares.or(self.shortage.for_jobs.filter(|limit| *limit != Limit::Gateway)).is_some();
        !has_met_limit && self.spares.len() + self.kept_spares < self.queue.pool.recipe.warm
    }

    fn rested_sources(&self) -> Vec<&'a Source> {
        let sources = self.queue.pool.recipe.sources.iter().zip(&self.supply.rests);
        sources.filter(|(_, rest)| rest.is_zero()).map(|(source, _)| source).collect()
    }

    fn with_storage(&self, mut sources: Vec<&'a Source>, figures: &Figures) -> Vec<&'a Source> {
        sources.retain(|source| !figures.is_low_on_storage(source, self.queue.pool.recipe.spare_storage_percent));
        sources
    }
}
