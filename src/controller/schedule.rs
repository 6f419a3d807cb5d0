//! The scheduler gives out the slots for which stages wait. It grants only what can start now, so all waiting is in the
//! queue, in the queue's order. It never waits for Proxmox: permits and node figures are fetched in the background.
//! A stage that finds a warm VM and nobody waiting does not come here: `grant_at_once` in the store serves it.
//!
//! ```text
//! ┌▶ read the queues ─▶ plan ─▶ place the orders ─▶ commit the grants ─▶ note each pool's shortage
//! │                             for clones                                 │               │
//! ├────────────── more may be granted, or a grant did not apply ───────────┘               ▼
//! └────────────── an event that could help, a permit, new figures or a timer ─────────── wait
//! ```
//!
//! `plan.rs` decides who gets what. The VM loop carries out the orders, and statuses show the shortages.

mod plan;

use super::context::Context;
use super::limits::{Limit, Shortage};
use super::orders::Order;
use crate::fleet::capacity::Figures;
use crate::fleet::operations::Permit;
use crate::runtime::queue::Next;
use crate::runtime::wakeups::SchedulerEvent;
use crate::store::pools::Pool;
use crate::store::schedule::{Applied, Choice, CloneIntent, Decision, PoolQueue, Queues};
use anyhow::Result;
use plan::{Grant, Plan, Supply, Vm};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

/// Node figures of this age are fetched again when a clone is wanted.
const REFRESH_AGE: Duration = Duration::from_secs(1);
/// Node figures of this age are not used.
const MAX_AGE: Duration = Duration::from_secs(15);
/// How long the replacement of a warm VM waits, so that its clone does not slow that VM's hand-over.
const REFILL_DELAY: Duration = Duration::from_millis(50);
/// The most that the scheduler pauses after a pass, however much there is to do.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// The result of a background fetch: a permit for a pool, or the node figures for the Secret of this name.
enum Fetched {
    Permit(Uuid, Permit),
    Figures(String),
}

pub struct Scheduler {
    ctx: Arc<Context>,
    fetches: JoinSet<Fetched>,
    awaited_permits: HashSet<Uuid>,
    awaited_figures: HashSet<String>,
    /// The permits that background fetches have acquired, by pool. Each lasts for one pass.
    acquired: HashMap<Uuid, Permit>,
    /// The name and the shortage of each pool, as of the last pass.
    shortages: HashMap<Uuid, (String, Shortage)>,
    /// The pools in which the last pass found a namespace at its max.
    capped: HashSet<Uuid>,
}

impl Scheduler {
    pub fn new(ctx: Arc<Context>) -> Self {
        let (fetches, awaited_permits, awaited_figures, acquired, shortages, capped) = Default::default();
        Self { ctx, fetches, awaited_permits, awaited_figures, acquired, shortages, capped }
    }

    /// Reads the queues, grants what can start now, and returns when the next pass is due.
    pub async fn pass(&mut self) -> Result<Next> {
        let mut acquired = std::mem::take(&mut self.acquired);
        let mut queues = self.ctx.store.queues().await?;
        for queue in &mut queues.pools {
            queue.pool.recipe.warm = self.ctx.fleet.forecasts.target(&queue.pool, queue.spares.len());
        }
        let mut permits: Vec<Vec<Permit>> = Vec::new();
        for PoolQueue { pool, .. } in &queues.pools {
            self.ctx.fleet.operations.resize(pool);
            let free = self.ctx.fleet.operations.of(pool).take_free();
            permits.push(acquired.remove(&pool.uid).into_iter().chain(free).collect());
        }
        let supplies: Vec<Supply> =
            queues.pools.iter().zip(&permits).map(|(queue, permits)| self.supply(&queue.pool, permits.len())).collect();
        let plan = plan::plan(&queues, &supplies);

        let decisions: Vec<Decision> =
            plan.grants.iter().map(|grant| self.decide(&queues, grant, &mut permits)).collect();
        drop((permits, acquired));
        let all_applied = self.carry_out(&decisions).await?;
        if all_applied {
            self.make_way(&queues, &plan).await?;
        }

        let job_grants = plan.grants.iter().filter(|grant| all_applied && grant.stage.is_some());
        let served = job_grants.flat_map(Grant::vms).map(|vm| &queues.pools[vm.queue].pool);
        served.clone().for_each(|pool| self.ctx.fleet.forecasts.job_served(pool));
        let wants_more_spares =
            served.into_iter().any(|pool| self.ctx.fleet.forecasts.target(pool, 0) > pool.recipe.warm);
        self.capped.clear();
        self.shortages.clear();
        for ((queue, supply), shortage) in queues.pools.iter().zip(&supplies).zip(plan.shortages) {
            self.follow_up(queue, supply, shortage);
        }
        self.ctx.limits.forget_all_but(|pool| self.shortages.contains_key(pool));
        Ok(match (all_applied, plan.more || wants_more_spares) {
            // Another writer has a row locked, or has just taken it.
            (false, _) => {
                sleep(Duration::from_millis(20)).await;
                Next::Again
            }
            (true, true) => Next::Again,
            (true, false) => Next::after(plan.look_again),
        })
    }

    fn supply(&self, pool: &Pool, permits: usize) -> Supply {
        let health = &self.ctx.fleet.health;
        let figures = self.ctx.fleet.connections.inventory(&pool.recipe.secret).filter(|(_, age)| *age < MAX_AGE);
        let nodes = || pool.recipe.sources.iter().map(|source| source.node.clone());
        Supply {
            permits,
            are_vlans_known: figures
                .as_ref()
                .is_some_and(|(seen, _)| self.ctx.fleet.connections.is_counted(pool, seen)),
            figures: figures.map(|(inventory, age)| Figures { inventory, age }),
            rests: nodes().map(|node| health.node_rest(pool.uid, &node).max(health.pool_rest(pool.uid))).collect(),
            avoided: nodes().filter(|node| health.is_avoided(node)).collect(),
        }
    }

    /// Retires spare VMs whose slots or tags are needed for jobs.
    async fn make_way(&self, queues: &Queues, plan: &Plan<'_>) -> Result<()> {
        for queue in &plan.misplaced_spares {
            self.ctx.store.retire_one_spare(&queues.pools[*queue].pool).await?;
        }
        for (queue, shortage) in queues.pools.iter().zip(&plan.shortages) {
            if let (Some(network), Some(Limit::Vlans)) = (queue.pool.private_network(), shortage.for_jobs) {
                self.ctx.store.retire_spare_with_vlan(network).await?;
            }
        }
        Ok(())
    }

    /// Turns a grant into a decision for the store. A VM that is to be cloned gets its order and permit here.
    fn decide<'a>(&mut self, queues: &'a Queues, grant: &Grant<'a>, permits: &mut [Vec<Permit>]) -> Decision<'a> {
        let mut choose = |vm: Vm<'a>| {
            let pool = &queues.pools[vm.queue].pool;
            let clone = vm.clone.and_then(|source| {
                let (token, permit) = (Uuid::new_v4(), permits[vm.queue].pop()?);
                self.ctx.orders.place(token, Order { source: source.clone(), permit });
                self.refresh_figures(pool);
                Some(CloneIntent { token, source, vlan: vm.vlan })
            });
            Choice { pool: pool.uid, revision: &pool.revision, node: vm.node, clone }
        };
        let spares_wanted = queues.pools[grant.vm.queue].pool.recipe.warm;
        Decision { stage: grant.stage, spares_wanted, vm: choose(grant.vm), gateway: grant.gateway.map(choose) }
    }

    /// Commits the decisions, and confirms or withdraws their orders. Returns whether all were carried out as planned.
    async fn carry_out(&self, decisions: &[Decision<'_>]) -> Result<bool> {
        if decisions.is_empty() {
            return Ok(true);
        }
        let orders = &self.ctx.orders;
        let applied = self.ctx.store.carry_out(decisions).await.inspect_err(|_| orders.withdraw_unconfirmed())?;
        let mut granted = 0;
        for outcome in applied {
            if let Applied::Slot(slot) = outcome {
                orders.confirm(*slot);
                granted += 1;
            }
        }
        orders.withdraw_unconfirmed();
        Ok(granted == decisions.len() + decisions.iter().filter(|decision| decision.gateway.is_some()).count())
    }

    /// Starts to fetch what a pool lacks, and records its shortage for statuses.
    fn follow_up(&mut self, queue: &PoolQueue, supply: &Supply, shortage: Shortage) {
        let pool = &queue.pool;
        if shortage.of(Limit::Permits) && self.awaited_permits.insert(pool.uid) {
            let (uid, gate) = (pool.uid, self.ctx.fleet.operations.of(pool));
            self.fetches.spawn(async move { Fetched::Permit(uid, gate.next().await) });
        }
        if shortage.of_room() || (shortage.of(Limit::Rest) && supply.figures.is_none()) {
            self.refresh_figures(pool);
        }
        let more_than_fit = queue.front.len() > queue.spares.len() + queue.empty;
        let for_jobs =
            shortage.for_jobs.map(|limit| if limit == Limit::Permits && more_than_fit { Limit::Slots } else { limit });
        let at_max = queue.tenants.as_ref().map_or(&[][..], |tenants| &tenants.at_max);
        self.capped.extend(at_max.first().map(|_| pool.uid));
        if self.ctx.limits.found(pool.uid, Shortage { for_jobs, ..shortage }, at_max) {
            self.ctx.wakeups.recount(pool.uid);
        }
        self.shortages.insert(pool.uid, (pool.name.clone(), shortage));
    }

    fn refresh_figures(&mut self, pool: &Pool) {
        let secret = pool.recipe.secret.clone();
        let are_fresh = self.ctx.fleet.connections.inventory(&secret).is_some_and(|(_, age)| age < REFRESH_AGE);
        if are_fresh || !self.awaited_figures.insert(secret.clone()) {
            return;
        }
        let (ctx, pool) = (self.ctx.clone(), pool.uid);
        self.fetches.spawn(async move {
            let fetch = async {
                let connection = ctx.fleet.connections.get(&secret).await?;
                connection.note_inventory(connection.client.inventory().await?);
                anyhow::Ok(())
            };
            if fetch.await.is_err() {
                // The survey finds out why, and has the pool say so.
                ctx.wakeups.surveys.wake(pool);
                sleep(REFRESH_AGE).await;
            }
            Fetched::Figures(secret)
        });
    }

    /// Pauses in proportion to the last pass, and then waits until `delay` is up or another pass could do something.
    pub async fn wait(&mut self, delay: Duration, last_pass: Duration) {
        let mut deadline = Instant::now() + delay;
        // A pass costs much the same for one grant as for several. A slow one shows that the machine is busy, and the
        // pause then lets grants gather for the next. On a quiet machine it lasts a few milliseconds.
        sleep((last_pass * 2).min(LONGEST_PAUSE)).await;
        loop {
            let worth_a_pass = tokio::select! {
                events = self.ctx.wakeups.scheduler_events() => {
                    if events.contains(&SchedulerEvent::SpareTaken) {
                        deadline = deadline.min(Instant::now() + REFILL_DELAY);
                    }
                    events.iter().any(|event| self.could_help(event))
                }
                Some(Ok(fetched)) = self.fetches.join_next() => self.receive(fetched),
                () = sleep_until(deadline) => true,
            };
            if worth_a_pass {
                return;
            }
        }
    }

    fn could_help(&self, event: &SchedulerEvent) -> bool {
        let mut pools = self.shortages.iter();
        match event {
            SchedulerEvent::Queued(pool) => !pools.any(|(_, (name, shortage))| {
                name == pool && shortage.for_jobs.is_some_and(|limit| ![Limit::Claims, Limit::Gateway].contains(&limit))
            }),
            SchedulerEvent::SlotFreed(pool) => pools.any(|(uid, (_, shortage))| {
                shortage.of(Limit::Room) || shortage.of(Limit::Vlans) || (uid == pool && shortage.of(Limit::Slots))
            }),
            SchedulerEvent::LeaseEnded(pool) => {
                self.capped.contains(pool) || pools.any(|(_, (_, shortage))| shortage.of(Limit::Claims))
            }
            SchedulerEvent::SpareTaken => false,
            SchedulerEvent::Anything => true,
        }
    }

    /// Takes in the result of a background fetch. Returns whether it is worth another pass.
    fn receive(&mut self, fetched: Fetched) -> bool {
        match fetched {
            Fetched::Permit(pool, permit) => {
                self.awaited_permits.remove(&pool);
                self.acquired.insert(pool, permit);
                true
            }
            Fetched::Figures(secret) => {
                self.awaited_figures.remove(&secret);
                self.shortages.values().any(|(_, shortage)| shortage.of_room() || shortage.of(Limit::Rest))
            }
        }
    }
}
