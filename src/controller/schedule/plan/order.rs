//! The order in which waiting stages are served.
//!
//! Each pool has an order of its own. The pools' jobs are merged by priority and age, since they share the nodes' memory.
//! Jobs that have a stopped or a kept VM go first, since they free a slot by going on.

use crate::model::fair_share::{Shares, next_to_serve, rank};
use crate::store::schedule::{PoolQueue, QueuedStage, Queues, SHARED_DEPTH, Tenant};
use std::collections::VecDeque;

/// Returns the stages at the fronts of all queues, each with the index of its queue.
pub fn of(queues: &Queues) -> Vec<(usize, &QueuedStage)> {
    let mut fronts = Vec::from_iter(queues.pools.iter().map(front));
    let next = || {
        let heads = fronts.iter().enumerate().filter_map(|(queue, front)| Some((queue, front.front()?)));
        let (queue, _) = heads
            .min_by_key(|(_, stage)| (!stage.is_continuing, rank(stage.priority, (stage.created_at, stage.arrival))))?;
        Some((queue, fronts[queue].pop_front()?))
    };
    std::iter::from_fn(next).collect()
}

fn front(queue: &PoolQueue) -> VecDeque<&QueuedStage> {
    let mut first = VecDeque::from_iter(queue.continuing.iter().filter(|stage| !stage.is_crowded_out));
    let Some((shares, tenants)) = queue.pool.recipe.shares.as_ref().zip(queue.tenants.as_ref()) else {
        let is_new = |stage: &&QueuedStage| queue.continuing.iter().all(|other| other.id != stage.id);
        first.extend(queue.front.iter().filter(is_new).filter(|stage| !stage.is_crowded_out));
        return first;
    };
    first.extend(in_fair_order(shares, tenants.next.iter()));
    first
}

fn in_fair_order<'a>(shares: &Shares, tenants: impl Iterator<Item = &'a Tenant>) -> Vec<&'a QueuedStage> {
    let mut waiting = Vec::from_iter(tenants.map(|tenant| {
        let front =
            VecDeque::from_iter(tenant.front.iter().filter(|stage| !stage.is_crowded_out && !stage.is_continuing));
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
