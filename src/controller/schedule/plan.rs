//! Who gets what, given the fronts of the queues and what there is to serve them with. No I/O.
//!
//! Each pool has an order of its own, and the pools' jobs are merged by priority and age, since they share the nodes' memory. Warm VMs get what they leave.

use crate::controller::limits::{Limit, Shortage};
use crate::fleet::capacity::{Figures, place};
use crate::model::fair_share::{next_to_serve, rank};
use crate::store::pools::Source;
use crate::store::schedule::{DEPTH, Placed, PoolQueue, QueuedStage, Queues, SHARED_DEPTH};
use std::time::Duration;

/// Nothing announces that a node has more memory or storage free.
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
    /// None for a warm VM.
    pub stage: Option<i64>,
    /// None for a stage that takes a spare VM.
    pub clone: Option<&'a Source>,
}

#[derive(Debug)]
pub struct Plan<'a> {
    pub grants: Vec<Grant<'a>>,
    /// One for each line.
    pub shortages: Vec<Shortage>,
    /// There may be more to do beyond what was looked at.
    pub more: bool,
    pub look_again: Option<Duration>,
}

/// What is left of a pool as the plan grows.
struct Stock<'a, 'b> {
    queue: &'a PoolQueue,
    supply: &'b Supply,
    /// The stages that have not been served yet, last first.
    front: Vec<QueuedStage>,
    spares: usize,
    empty: usize,
    permits: usize,
    shortage: Shortage,
}

/// The front of a pool's queue, in the order in which it is to be served.
fn front(queue: &PoolQueue) -> Vec<QueuedStage> {
    let Some((shares, tenants)) = queue.pool.recipe.shares.as_ref().zip(queue.tenants.as_ref()) else {
        return queue.front.clone();
    };
    let mut waiting = Vec::from_iter(
        tenants.next.iter().map(|tenant| (shares.entitlement(&tenant.namespace), tenant.standing, &tenant.front[..])),
    );
    let next = |turn: usize| {
        let index = next_to_serve(
            waiting.iter().map(|(entitlement, standing, front)| front.first().map(|_| (*entitlement, *standing))),
        )?;
        let (_, standing, front) = &mut waiting[index];
        *standing = standing.served(i64::MAX - (SHARED_DEPTH - turn) as i64);
        front.split_off_first().copied()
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
    let queue_goes_on = |stock: &Stock| may_be_longer(stock.queue) && stock.shortage.for_jobs.is_none();
    let mut more = stocks.iter().any(queue_goes_on);
    if !more {
        grants.extend(refill(&mut stocks, &mut placed));
    }
    more |= stocks.iter().any(|stock| stock.queue.empty == DEPTH && stock.empty == 0);
    let look_again = stocks.iter().filter_map(Stock::look_again).min();
    Plan { grants, shortages: stocks.iter().map(|stock| stock.shortage).collect(), more, look_again }
}

fn serve_jobs<'a>(stocks: &mut [Stock<'a, '_>], placed: &mut Vec<Placed>) -> Vec<Grant<'a>> {
    let (mut grants, mut promised) = (Vec::new(), Vec::new());
    while let Some((queue, head)) = take_first(stocks) {
        let stock = &mut stocks[queue];
        if stock.spares > 0 {
            stock.spares -= 1;
            grants.push(Grant { queue, stage: Some(head.id), clone: None });
            continue;
        }
        match stock.take_clone(placed, true, &promised) {
            Ok(source) => grants.push(Grant { queue, stage: Some(head.id), clone: Some(source) }),
            Err(_) if stock.shortage.for_jobs.is_some() => {}
            Err(limit) => {
                stock.shortage.for_jobs = Some(limit);
                promised.extend(stock.nodes_worth_waiting_for(placed));
            }
        }
    }
    grants
}

fn take_first(stocks: &mut [Stock]) -> Option<(usize, QueuedStage)> {
    let fronts = stocks.iter().enumerate().filter_map(|(queue, stock)| Some((queue, stock.front.last()?)));
    let (queue, _) = fronts.min_by_key(|(_, head)| rank(head.priority, (head.created_at, head.arrival)))?;
    Some((queue, stocks[queue].front.pop()?))
}

fn refill<'a>(stocks: &mut [Stock<'a, '_>], placed: &mut Vec<Placed>) -> Vec<Grant<'a>> {
    let promised: Vec<&str> = stocks.iter().flat_map(|stock| stock.nodes_worth_waiting_for(placed)).collect();
    let mut grants = Vec::new();
    for (queue, stock) in stocks.iter_mut().enumerate() {
        while stock.shortage == Shortage::default() && stock.spares < stock.queue.pool.recipe.warm {
            match stock.take_clone(placed, false, &promised) {
                Ok(source) => {
                    stock.spares += 1;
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
        let (spares, empty, permits) = (queue.spares, queue.empty, supply.permits);
        Self {
            queue,
            supply,
            front: front(queue).into_iter().rev().collect(),
            spares,
            empty,
            permits,
            shortage: Shortage::default(),
        }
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
    fn take_clone(&mut self, placed: &mut Vec<Placed>, used: bool, promised: &[&str]) -> Result<&'a Source, Limit> {
        if self.empty == 0 {
            return Err(Limit::Slots);
        }
        let sources = self.rested_sources();
        let figures = self.supply.figures.as_ref().filter(|_| !sources.is_empty()).ok_or(Limit::Rest)?;
        let sources = self.with_storage(sources, figures);
        if sources.is_empty() {
            return Err(Limit::Storage);
        }
        let open = sources.into_iter().filter(|source| !promised.contains(&&*source.node));
        let is_avoided = |node: &str| self.supply.avoided.iter().any(|avoided| avoided == node);
        let source = place(open, figures, placed, is_avoided).ok_or(Limit::Room)?;
        // The first job that lacks only a permit keeps its room.
        if self.permits > 0 || (used && self.shortage.for_jobs.is_none()) {
            placed.push(Placed { node: source.node.clone(), memory: source.memory, used, ..Placed::default() });
        }
        self.permits = self.permits.checked_sub(1).ok_or(Limit::Permits)?;
        self.empty -= 1;
        Ok(source)
    }

    /// The nodes on which a job that lacks room will have it once the VMs in use there have gone. All that comes
    /// after that job keeps off them.
    fn nodes_worth_waiting_for(&self, placed: &[Placed]) -> Vec<&'a str> {
        let (Some(Limit::Room), Some(figures)) = (self.shortage.for_jobs, &self.supply.figures) else {
            return Vec::new();
        };
        let will_fit = |source: &&Source| {
            let in_use: i64 = placed.iter().filter(|vm| vm.used && vm.node == source.node).map(|vm| vm.memory).sum();
            figures.free_memory(&source.node, placed).is_some_and(|free| free.saturating_add(in_use) >= source.room())
        };
        self.with_storage(self.rested_sources(), figures)
            .into_iter()
            .filter(will_fit)
            .map(|source| &*source.node)
            .collect()
    }

    fn look_again(&self) -> Option<Duration> {
        let shortest_rest = self.supply.rests.iter().copied().filter(|rest| !rest.is_zero()).min();
        match self.shortage.of_room() {
            true => Some(ROOM_POLL),
            false => shortest_rest.filter(|_| self.shortage.of(Limit::Rest)),
        }
    }
}

#[cfg(test)]
mod tests;
