//! Decides which stages get VMs, given the fronts of the queues and what there is to serve them with. No I/O.
//!
//! `order.rs` puts the waiting stages in one order, and `stock.rs` has what is left to serve them with. A stage that cannot
//! be served is passed over, unless it needs a gateway too: `pairs.rs` keeps its place. Spare VMs get what the jobs leave.

mod order;
mod pairs;
mod stock;

pub use stock::Vm;

use crate::controller::limits::{Limit, Shortage};
use crate::fleet::capacity::Figures;
use crate::store::schedule::{DEPTH, QueuedStage, Queues};
use pairs::Precedence;
use std::time::Duration;
use stock::{PoolStock, Stock};

/// How often a pool is planned again while it lacks something whose return nothing announces, such as memory.
const POLL: Duration = Duration::from_secs(1);

/// What a pool has besides its slots.
#[derive(Clone, Debug, Default)]
pub struct Supply {
    pub permits: usize,
    pub figures: Option<Figures>,
    /// Whether the census has been taken, so that a tag which seems free is so.
    pub are_vlans_known: bool,
    /// How long each of the pool's sources is to be left alone.
    pub rests: Vec<Duration>,
    pub avoided: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Grant<'a> {
    /// The stage that is served, or `None` if the grant makes a spare VM.
    pub stage: Option<i64>,
    pub vm: Vm<'a>,
    pub gateway: Option<Vm<'a>>,
}

impl<'a> Grant<'a> {
    pub fn vms(&self) -> impl Iterator<Item = Vm<'a>> + Clone + use<'a> {
        std::iter::once(self.vm).chain(self.gateway)
    }
}

#[derive(Debug)]
pub struct Plan<'a> {
    pub grants: Vec<Grant<'a>>,
    /// The shortage of each pool, in the order of the queues.
    pub shortages: Vec<Shortage>,
    /// The queues that have no empty slot, and whose spares are all on nodes that a waiting stage cannot use.
    pub misplaced_spares: Vec<usize>,
    /// There may be more to do beyond what was looked at.
    pub more: bool,
    pub look_again: Option<Duration>,
}

struct Planner<'a, 'b> {
    stock: Stock<'a, 'b>,
    grants: Vec<Grant<'a>>,
    precedence: Precedence<'a>,
}

pub fn plan<'a>(queues: &'a Queues, supplies: &[Supply]) -> Plan<'a> {
    let mut planner =
        Planner { stock: Stock::new(queues, supplies), grants: Vec::new(), precedence: Precedence::default() };
    let (mut continuing, others): (Vec<_>, Vec<_>) =
        order::of(queues).into_iter().partition(|(_, stage)| stage.is_continuing);
    // Jobs that have a VM may be waiting for each other's, so none of them keeps its place against another.
    continuing.retain(|(queue, stage)| !planner.serve(*queue, stage, false));
    for (queue, stage) in continuing.into_iter().chain(others) {
        if planner.precedence.holds_back(&planner.stock, queue, stage) {
            planner.stock.pools[queue].shortage.for_jobs.get_or_insert(Limit::Gateway);
        } else {
            planner.serve(queue, stage, true);
        }
    }
    planner.finish()
}

impl<'a> Planner<'a, '_> {
    /// Returns whether the stage has been dealt with.
    fn serve(&mut self, queue: usize, stage: &'a QueuedStage, may_keep_place: bool) -> bool {
        let gateway_queue = stage.gateway_pool.as_ref().and_then(|name| self.stock.queue_named(name));
        let vms = match gateway_queue {
            // The store defers such a stage when it is asked to serve it.
            _ if stage.is_ineligible => Some((Vm { queue, node: "", clone: None, vlan: None }, None)),
            Some(other) => {
                self.serve_pair([queue, other], stage, may_keep_place).map(|[vm, gateway]| (vm, Some(gateway)))
            }
            None => self.serve_alone(queue, stage).map(|vm| (vm, None)),
        };
        self.grants.extend(vms.map(|(vm, gateway)| Grant { stage: Some(stage.id), vm, gateway }));
        vms.is_some()
    }

    fn serve_alone(&mut self, queue: usize, stage: &'a QueuedStage) -> Option<Vm<'a>> {
        let nodes = stage.nodes.as_deref();
        self.stock
            .take(queue, &stage.namespace, nodes)
            .inspect_err(|limit| self.stock.note_shortage(queue, *limit, nodes))
            .ok()
    }

    fn finish(mut self) -> Plan<'a> {
        let is_misplaced = |pool: &PoolStock| pool.shortage.for_jobs == Some(Limit::Slots) && pool.has_spares();
        let misplaced_spares =
            (0..self.stock.pools.len()).filter(|queue| is_misplaced(&self.stock.pools[*queue])).collect();
        let mut more = (0..self.stock.pools.len()).any(|queue| self.goes_on(queue));
        if !more {
            self.grants.extend(self.stock.add_spares().into_iter().map(|vm| Grant { stage: None, vm, gateway: None }));
        }
        more |= !self.grants.is_empty() && self.stock.may_have_more();
        for pool in self.stock.pools.iter_mut().filter(|pool| pool.has_crowded_out()) {
            let limit = if pool.is_full() { Limit::Slots } else { Limit::Claims };
            pool.shortage.for_jobs.get_or_insert(limit);
        }
        let waits_for_gateway = self.precedence.is_in_force().then_some(POLL);
        let look_again = self.stock.pools.iter().filter_map(look_again).chain(waits_for_gateway).min();
        let shortages = self.stock.pools.iter().map(|pool| pool.shortage).collect();
        Plan { grants: self.grants, shortages, misplaced_spares, more, look_again }
    }

    /// Returns whether another pass might serve stages of this queue that were not looked at.
    fn goes_on(&self, queue: usize) -> bool {
        let pool = &self.stock.pools[queue];
        let has_tenants = pool.queue.tenants.as_ref().is_some_and(|tenants| !tenants.next.is_empty());
        let was_served = self.grants.iter().flat_map(Grant::vms).any(|vm| vm.queue == queue);
        // A quota is known only roughly for a namespace that has gateways in the pool, and no stage waiting there.
        let gave_gateway = pool.queue.tenants.is_some()
            && self.grants.iter().any(|grant| grant.gateway.is_some_and(|vm| vm.queue == queue));
        gave_gateway
            || ((pool.queue.front.len() == DEPTH || has_tenants)
                && was_served
                && pool.shortage.for_jobs.is_none_or(|limit| limit == Limit::Gateway))
    }
}

fn look_again(pool: &PoolStock) -> Option<Duration> {
    let shortest_rest = pool.supply.rests.iter().copied().filter(|rest| !rest.is_zero()).min();
    match pool.shortage.of_room()
        || [Limit::Claims, Limit::Vlans, Limit::Gateway].iter().any(|limit| pool.shortage.of(*limit))
    {
        true => Some(POLL),
        false => shortest_rest.filter(|_| pool.shortage.of(Limit::Rest)),
    }
}

#[cfg(test)]
mod fairness_tests;
#[cfg(test)]
mod tests;
