//! The scheduler: the one task that gives out slots. It grants only what can start now, so all waiting is in the
//! queue, in the queue's order. It never waits for Proxmox.

mod plan;

use super::limits::{Limit, Limits, Shortage};
use super::orders::{Order, Orders};
use crate::fleet::Fleet;
use crate::fleet::capacity::Figures;
use crate::fleet::operations::Permit;
use crate::runtime::queue::Next;
use crate::runtime::wakeups::{Cue, Wakeups};
use crate::store::Leader;
use crate::store::pools::Pool;
use crate::store::schedule::{Decision, Done, Intent, Line, Queues};
use anyhow::Result;
use plan::{Grant, Supply};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

/// Figures of this age are fetched again when a clone is wanted, and those of that age are not used.
const FRESH: Duration = Duration::from_secs(1);
const USABLE: Duration = Duration::from_secs(15);

/// What the scheduler has sent for.
enum Arrival {
    Permit(Uuid, Permit),
    Figures(String),
}

pub struct Scheduler {
    store: Leader,
    fleet: Arc<Fleet>,
    wakeups: Arc<Wakeups>,
    orders: Arc<Orders>,
    limits: Arc<Limits>,
    errands: JoinSet<Arrival>,
    awaited_permits: HashSet<Uuid>,
    awaited_figures: HashSet<String>,
    /// Permits that have been waited for. They last for one pass.
    earned: HashMap<Uuid, Permit>,
    /// What the last pass found, with each pool's name.
    shortages: HashMap<Uuid, (String, Shortage)>,
    /// The pools in which it found a namespace at its max.
    capped: HashSet<Uuid>,
}

impl Scheduler {
    pub fn new(
        store: Leader,
        fleet: Arc<Fleet>,
        wakeups: Arc<Wakeups>,
        orders: Arc<Orders>,
        limits: Arc<Limits>,
    ) -> Self {
        let (errands, awaited_permits, awaited_figures, earned, shortages, capped) = Default::default();
        Self {
            store,
            fleet,
            wakeups,
            orders,
            limits,
            errands,
            awaited_permits,
            awaited_figures,
            earned,
            shortages,
            capped,
        }
    }

    pub async fn pass(&mut self) -> Result<Next> {
        let mut earned = std::mem::take(&mut self.earned);
        let mut queues = self.store.queues().await?;
        for line in &mut queues.lines {
            line.pool.recipe.warm = self.fleet.forecasts.target(&line.pool, line.spares);
        }
        let mut permits: Vec<Vec<Permit>> = Vec::new();
        for Line { pool, .. } in &queues.lines {
            self.fleet.operations.resize(pool);
            let free = self.fleet.operations.of(pool).take_free();
            permits.push(earned.remove(&pool.uid).into_iter().chain(free).collect());
        }
        let supplies: Vec<Supply> =
            queues.lines.iter().zip(&permits).map(|(line, permits)| self.supply(&line.pool, permits.len())).collect();
        let plan = plan::plan(&queues, &supplies);

        let decisions: Vec<Decision> =
            plan.grants.iter().map(|grant| self.decide(&queues, grant, &mut permits)).collect();
        drop((permits, earned));
        let all_applied = self.carry_out(&decisions).await?;

        let served = plan
            .grants
            .iter()
            .filter(|grant| all_applied && grant.stage.is_some())
            .map(|grant| &queues.lines[grant.line].pool);
        served.clone().for_each(|pool| self.fleet.forecasts.job_served(pool));
        let wants_more_spares = served.into_iter().any(|pool| self.fleet.forecasts.target(pool, 0) > pool.recipe.warm);
        self.capped.clear();
        self.shortages.clear();
        for ((line, supply), shortage) in queues.lines.iter().zip(&supplies).zip(plan.shortages) {
            self.follow_up(line, supply, shortage);
        }
        self.limits.forget_all_but(|pool| self.shortages.contains_key(pool));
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
        let health = &self.fleet.health;
        let figures = self.fleet.connections.inventory(&pool.recipe.secret).filter(|(_, age)| *age < USABLE);
        let nodes = || pool.recipe.sources.iter().map(|source| source.node.clone());
        Supply {
            permits,
            figures: figures.map(|(inventory, age)| Figures { inventory, age }),
            rests: nodes().map(|node| health.node_rest(pool.uid, &node).max(health.pool_rest(pool.uid))).collect(),
            shunned: nodes().filter(|node| health.is_shunned(node)).collect(),
        }
    }

    fn decide<'a>(&mut self, queues: &'a Queues, grant: &Grant<'a>, permits: &mut [Vec<Permit>]) -> Decision<'a> {
        let pool = &queues.lines[grant.line].pool;
        let clone = grant.clone.and_then(|source| {
            let (token, permit) = (Uuid::new_v4(), permits[grant.line].pop()?);
            self.orders.place(token, Order { source: source.clone(), permit });
            self.send_for_figures(pool);
            Some(Intent { token, source })
        });
        Decision { pool: pool.uid, revision: &pool.revision, stage: grant.stage, clone }
    }

    /// Returns whether each decision was carried out as planned.
    async fn carry_out(&self, decisions: &[Decision<'_>]) -> Result<bool> {
        if decisions.is_empty() {
            return Ok(true);
        }
        let (done, mut granted) = (self.store.carry_out(decisions).await, 0);
        let confirmed = done.map(|done| {
            for done in done {
                if let Done::Slot(slot) = done {
                    self.orders.confirm(*slot);
                    granted += 1;
                }
            }
        });
        self.orders.withdraw_unconfirmed();
        confirmed?;
        Ok(granted == decisions.len())
    }

    fn follow_up(&mut self, line: &Line, supply: &Supply, shortage: Shortage) {
        let pool = &line.pool;
        if shortage.of(Limit::Permits) && self.awaited_permits.insert(pool.uid) {
            let (uid, gate) = (pool.uid, self.fleet.operations.of(pool));
            self.errands.spawn(async move { Arrival::Permit(uid, gate.next().await) });
        }
        if shortage.of_room() || (shortage.of(Limit::Rest) && supply.figures.is_none()) {
            self.send_for_figures(pool);
        }
        let more_than_fit = line.heads.len() > line.spares + line.empty;
        let for_jobs =
            shortage.for_jobs.map(|limit| if limit == Limit::Permits && more_than_fit { Limit::Slots } else { limit });
        let at_max = line.tenants.as_ref().map_or(&[][..], |tenants| &tenants.at_max);
        self.capped.extend(at_max.first().map(|_| pool.uid));
        if self.limits.found(pool.uid, Shortage { for_jobs, ..shortage }, at_max) {
            self.wakeups.recount(pool.uid);
        }
        self.shortages.insert(pool.uid, (pool.name.clone(), shortage));
    }

    fn send_for_figures(&mut self, pool: &Pool) {
        let secret = pool.recipe.secret.clone();
        let are_fresh = self.fleet.connections.inventory(&secret).is_some_and(|(_, age)| age < FRESH);
        if are_fresh || !self.awaited_figures.insert(secret.clone()) {
            return;
        }
        let (fleet, wakeups, pool) = (self.fleet.clone(), self.wakeups.clone(), pool.uid);
        self.errands.spawn(async move {
            let fetch = async {
                let connection = fleet.connections.get(&secret).await?;
                connection.saw(connection.client.inventory().await?);
                anyhow::Ok(())
            };
            if fetch.await.is_err() {
                // The survey finds out why, and has the pool say so.
                wakeups.surveys.wake(pool);
                sleep(FRESH).await;
            }
            Arrival::Figures(secret)
        });
    }

    /// Returns after `delay`, or sooner if another pass could do something.
    pub async fn wait(&mut self, delay: Duration) {
        let deadline = Instant::now() + delay;
        loop {
            let worth_a_pass = tokio::select! {
                cues = self.wakeups.cues() => cues.iter().any(|cue| self.could_help(cue)),
                Some(Ok(arrival)) = self.errands.join_next() => self.receive(arrival),
                () = sleep_until(deadline) => true,
            };
            if worth_a_pass {
                return;
            }
        }
    }

    fn could_help(&self, cue: &Cue) -> bool {
        let mut pools = self.shortages.iter();
        match cue {
            Cue::Queued(pool) => !pools.any(|(_, (name, shortage))| name == pool && shortage.for_jobs.is_some()),
            Cue::SlotFreed(pool) => {
                pools.any(|(uid, (_, shortage))| shortage.of(Limit::Room) || (uid == pool && shortage.of(Limit::Slots)))
            }
            Cue::LeaseEnded(pool) => self.capped.contains(pool),
            Cue::Anything => true,
        }
    }

    fn receive(&mut self, arrival: Arrival) -> bool {
        match arrival {
            Arrival::Permit(pool, permit) => {
                self.awaited_permits.remove(&pool);
                self.earned.insert(pool, permit);
                true
            }
            Arrival::Figures(secret) => {
                self.awaited_figures.remove(&secret);
                self.shortages.values().any(|(_, shortage)| shortage.of_room() || shortage.of(Limit::Rest))
            }
        }
    }
}
