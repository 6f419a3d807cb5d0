//! Decides which stages get VMs, given the fronts of the queues and what there is to serve them with. No I/O.
//!
//! Each pool has an order of its own. The pools' jobs are merged by priority and age, since they share the nodes'
//! memory. Spare VMs get what the jobs leave. Within a pool, the jobs that have a stopped VM go first, since they free a
//! slot by going on.

use crate::controller::limits::{Limit, Shortage};
use crate::fleet::capacity::{Figures, place};
use crate::model::fair_share::{Shares, next_to_serve, rank};
use crate::store::pools::Source;
use crate::store::schedule::{DEPTH, Placed, PoolQueue, QueuedStage, Queues, SHARED_DEPTH, Tenant};
use std::collections::{HashSet, VecDeque};
use std::time::Duration;

/// How often a pool that lacks memory or storage is planned again, since nothing announces that a node has more.
/// Nor does anything announce each claim that ends.
const ROOM_POLL: Duration = Duration::from_secs(1);

/// What a pool has besides its slots.
#[derive(Clone, Debug, Default)]
pub struct Supply {
    pub permits: usize,
    pub figures: Option<Figures>,
    /// How long each of the pool's sources is to be left alone.
    pub rests: Vec<Duration>,
    pub avoided: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Grant<'a> {
    pub queue: usize,
    /// The stage that is served, or `None` if the grant makes a spare VM.
    pub stage: Option<i64>,
    /// The source to clone from, or `None` if the stage takes a spare VM.
    pub clone: Option<&'a Source>,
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

/// What is left of a pool as the plan grows.
struct Stock<'a, 'b> {
    queue: &'a PoolQueue,
    supply: &'b Supply,
    /// The stages that have not been served yet, in the order of service.
    unserved: VecDeque<&'a QueuedStage>,
    /// The node of each spare VM.
    spares: Vec<&'a str>,
    empty: usize,
    permits: usize,
    shortage: Shortage,
}

/// Returns the front of a pool's queue, in the order in which it is to be served.
fn front(queue: &PoolQueue) -> Vec<&QueuedStage> {
    let mut first = Vec::from_iter(&queue.continuing);
    let Some((shares, tenants)) = queue.pool.recipe.shares.as_ref().zip(queue.tenants.as_ref()) else {
        let is_new = |stage: &&QueuedStage| queue.continuing.iter().all(|other| other.id != stage.id);
        return first
            .into_iter()
            .chain(queue.front.iter().filter(is_new))
            .filter(|stage| !stage.is_crowded_out)
            .collect();
    };
    // A namespace that goes first gets nothing else in this pass, so that it cannot pass its max.
    let mut passed_over = HashSet::<&String>::from_iter(&tenants.at_max);
    first.retain(|stage| !stage.is_crowded_out && passed_over.insert(&stage.namespace));
    first.extend(in_fair_order(shares, tenants.next.iter().filter(|tenant| !passed_over.contains(&tenant.namespace))));
    first
}

fn in_fair_order<'a>(shares: &Shares, tenants: impl Iterator<Item = &'a Tenant>) -> Vec<&'a QueuedStage> {
    let mut waiting = Vec::from_iter(tenants.map(|tenant| {
        let front = VecDeque::from_iter(tenant.front.iter().filter(|stage| !stage.is_crowded_out));
        (shares.entitlement(&tenant.namespace), tenant.standing, front)
    }));
    let next = |position: usize| {
        let index = next_to_serve(
            waiting.iter().map(|(entitlement, standing, front)| front.front().map(|_| (*entitlement, *standing))),
        )?;
        let (_, standing, front) = &mut waiting[index];
        *standing = standing.served(i64::MAX - (SHARED_DEPTH - position) as i64);
        front.pop_front()
    };
    (0..SHARED_DEPTH).map_while(next).collect()
}

pub fn plan<'a>(queues: &'a Queues, supplies: &[Supply]) -> Plan<'a> {
    let mut stocks: Vec<Stock> = queues.pools.iter().zip(supplies).map(Stock::new).collect();
    let mut placed = queues.placed.clone();
    let mut grants = serve_jobs(&mut stocks, &mut placed);
    let may_be_longer = |queue: &PoolQueue| {
        queue.front.len() == DEPTH || queue.tenants.as_ref().is_some_and(|tenants| !tenants.next.is_empty())
    };
    let was_served = |index: usize| grants.iter().any(|grant| grant.queue == index);
    let queue_goes_on = |(index, stock): (usize, &Stock)| {
        may_be_longer(stock.queue)
            && stock.shortage.for_jobs.is_none()
            && (was_served(index) || !stock.has_crowded_out())
    };
    let mut more = stocks.iter().enumerate().any(queue_goes_on);
    let is_misplaced = |stock: &Stock| stock.shortage.for_jobs == Some(Limit::Slots) && !stock.spares.is_empty();
    let misplaced_spares = (0..stocks.len()).filter(|index| is_misplaced(&stocks[*index])).collect();
    if !more {
        grants.extend(add_spares(&mut stocks, &mut placed));
    }
    more |= stocks.iter().any(|stock| stock.queue.empty == DEPTH && stock.empty == 0);
    for stock in stocks.iter_mut().filter(|stock| stock.has_crowded_out()) {
        let is_full = stock.empty == 0 && stock.spares.is_empty();
        stock.shortage.for_jobs.get_or_insert(if is_full { Limit::Slots } else { Limit::Claims });
    }
    let look_again = stocks.iter().filter_map(Stock::look_again).min();
    Plan { grants, shortages: stocks.iter().map(|stock| stock.shortage).collect(), misplaced_spares, more, look_again }
}

fn serve_jobs<'a>(stocks: &mut [Stock<'a, '_>], placed: &mut Vec<Placed>) -> Vec<Grant<'a>> {
    let (mut grants, mut promised) = (Vec::new(), Vec::new());
    while let Some((queue, stage)) = take_first(stocks) {
        let stock = &mut stocks[queue];
        let nodes = stage.nodes.as_deref();
        if let Some(spare) = stock.spares.iter().position(|node| is_among(node, nodes)) {
            stock.spares.swap_remove(spare);
            grants.push(Grant { queue, stage: Some(stage.id), clone: None });
            continue;
        }
        match stock.take_clone(placed, Some(stage), &promised) {
            Ok(source) => grants.push(Grant { queue, stage: Some(stage.id), clone: Some(source) }),
            Err(_) if stock.shortage.for_jobs.is_some() => {}
            Err(limit) => {
                stock.shortage.for_jobs = Some(limit);
                promised.extend(stock.nodes_worth_waiting_for(placed).into_iter().filter(|node| is_among(node, nodes)));
            }
        }
    }
    grants
}

fn is_among(node: &str, allowed: Option<&[String]>) -> bool {
    allowed.is_none_or(|allowed| allowed.iter().any(|other| other == node))
}

/// Takes the stage that is served next across all pools, with the index of its queue.
fn take_first<'a>(stocks: &mut [Stock<'a, '_>]) -> Option<(usize, &'a QueuedStage)> {
    let fronts = stocks.iter().enumerate().filter_map(|(queue, stock)| Some((queue, stock.unserved.front()?)));
    let (queue, _) = fronts.min_by_key(|(_, stage)| rank(stage.priority, (stage.created_at, stage.arrival)))?;
    Some((queue, stocks[queue].unserved.pop_front()?))
}

/// Grants clones for spares to each pool that has too few and has met no limit.
fn add_spares<'a>(stocks: &mut [Stock<'a, '_>], placed: &mut Vec<Placed>) -> Vec<Grant<'a>> {
    let promised: Vec<&str> = stocks.iter().flat_map(|stock| stock.nodes_worth_waiting_for(placed)).collect();
    let mut grants = Vec::new();
    for (queue, stock) in stocks.iter_mut().enumerate() {
        while stock.shortage == Shortage::default() && stock.spares.len() < stock.queue.pool.recipe.warm {
            match stock.take_clone(placed, None, &promised) {
                Ok(source) => {
                    stock.spares.push(&source.node);
                    grants.push(Grant { queue, stage: None, clone: Some(source) });
                }
                Err(limit) => stock.shortage.for_spares = Some(limit),
            }
        }
    }
    grants
}

impl<'a, 'b> Stock<'a, 'b> {
    fn new((queue, supply): (&'a PoolQueue, &'b Supply)) -> Self {
        let (spares, empty, permits) = (queue.spares.iter().map(String::as_str).collect(), queue.empty, supply.permits);
        Self { queue, supply, unserved: front(queue).into(), spares, empty, permits, shortage: Shortage::default() }
    }

    fn has_crowded_out(&self) -> bool {
        let of_tenants = self.queue.tenants.iter().flat_map(|tenants| &tenants.next).flat_map(|tenant| &tenant.front);
        self.queue.front.iter().chain(of_tenants).any(|stage| stage.is_crowded_out)
    }

    fn rested_sources(&self) -> Vec<&'a Source> {
        let sources = self.queue.pool.recipe.sources.iter().zip(&self.supply.rests);
        sources.filter(|(_, rest)| rest.is_zero()).map(|(source, _)| source).collect()
    }

    fn with_storage(&self, mut sources: Vec<&'a Source>, figures: &Figures) -> Vec<&'a Source> {
        sources.retain(|source| !figures.is_low_on_storage(source, self.queue.pool.recipe.spare_storage_percent));
        sources
    }

    /// Takes a slot, room on a node and a permit, or none of them.
    fn take_clone(
        &mut self,
        placed: &mut Vec<Placed>,
        stage: Option<&QueuedStage>,
        promised: &[&str],
    ) -> Result<&'a Source, Limit> {
        if self.empty == 0 {
            return Err(Limit::Slots);
        }
        let (mut sources, for_job) = (self.rested_sources(), stage.is_some());
        sources.retain(|source| is_among(&source.node, stage.and_then(|stage| stage.nodes.as_deref())));
        let figures = self.supply.figures.as_ref().filter(|_| !sources.is_empty()).ok_or(Limit::Rest)?;
        let sources = self.with_storage(sources, figures);
        if sources.is_empty() {
            return Err(Limit::Storage);
        }
        let open = sources.into_iter().filter(|source| !promised.contains(&&*source.node));
        let is_avoided = |node: &str| self.supply.avoided.iter().any(|avoided| avoided == node);
        let source = place(open, figures, placed, is_avoided).ok_or(Limit::Room)?;
        // The first job that lacks only a permit still reserves its memory on the node.
        if self.permits > 0 || (for_job && self.shortage.for_jobs.is_none()) {
            placed.push(Placed {
                node: source.node.clone(),
                memory: source.memory,
                used: for_job,
                ..Placed::default()
            });
        }
        self.permits = self.permits.checked_sub(1).ok_or(Limit::Permits)?;
        self.empty -= 1;
        Ok(source)
    }

    /// Returns the nodes on which a job that lacks memory will have it once the VMs in use there have gone. Nothing
    /// that is served after that job may be placed on them.
    fn nodes_worth_waiting_for(&self, placed: &[Placed]) -> Vec<&'a str> {
        let (Some(Limit::Room), Some(figures)) = (self.shortage.for_jobs, &self.supply.figures) else {
            return Vec::new();
        };
        let will_fit = |source: &&Source| {
            let in_use: i64 = placed.iter().filter(|vm| vm.used && vm.node == source.node).map(|vm| vm.memory).sum();
            figures.free_memory(&source.node, placed).is_some_and(|free| free.saturating_add(in_use) >= source.room())
        };
        let sources = self.with_storage(self.rested_sources(), figures);
        sources.into_iter().filter(will_fit).map(|source| &*source.node).collect()
    }

    fn look_again(&self) -> Option<Duration> {
        let shortest_rest = self.supply.rests.iter().copied().filter(|rest| !rest.is_zero()).min();
        match self.shortage.of_room() || self.shortage.of(Limit::Claims) {
            true => Some(ROOM_POLL),
            false => shortest_rest.filter(|_| self.shortage.of(Limit::Rest)),
        }
    }
}

#[cfg(test)]
mod tests;
