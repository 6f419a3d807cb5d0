//! The VM that a stage holds: finding it, handing it over, and letting it go.

use super::plan::fitness;
use super::{Then, Turn};
use crate::api::job::{HEARTBEAT, Stage};
use crate::fleet::connections::Connection;
use crate::fleet::containment;
use crate::fleet::health::Step;
use crate::fleet::ownership::{Found, Own, inspect};
use crate::guest::Guest;
use crate::model::marker::Marker;
use crate::model::pace::between;
use crate::proxmox::qemu::Vm;
use crate::proxmox::{self, Cause, Error, Fate};
use crate::runtime::queue::Next;
use crate::store::pools::Pool;
use crate::store::slots::Discard;
use crate::store::stages::{Ending, Lease, State};
use crate::sync::lock;
use anyhow::{Context, Result};
use std::sync::Arc;
use std::time::Instant;

/// A sound agent misses a ping now and then, but not so many in a row.
const PINGS: u32 = 5;

/// A stage's live lease, and the way to its VM.
pub(super) struct Leased<'a> {
    pub turn: Turn<'a>,
    pub lease: &'a Lease,
    pub pool: &'a Pool,
    pub connection: Arc<Connection>,
}

impl<'a> Turn<'a> {
    /// Whatever is done with the VM waits for Proxmox, and must hold up no other job.
    pub(super) async fn leased(self) -> Result<Leased<'a>> {
        self.jobs.wakeups.jobs.step_aside(self.row.job_uid);
        let (lease, pool) = self.row.lease.as_ref().zip(self.row.target.as_ref()).context("the stage has no lease")?;
        Ok(Leased { turn: self, lease, pool, connection: self.jobs.fleet.connections.get(&pool.recipe.secret).await? })
    }

    pub(super) async fn hand_over(self, stage: &Stage) -> Result<Then> {
        let (Self { jobs, job, row, .. }, began) = (self, Instant::now());
        let leased = self.leased().await?;
        let (pool, node) = (leased.pool, &leased.lease.node);
        let vm = match leased.claim().await {
            Ok(Ok(vm)) => vm,
            Ok(Err(why)) => return leased.discard(&why).await,
            Err(error) => return leased.held_up(Step::HandOver, error).await,
        };
        if let Some(disc) = &row.disc {
            let deliver = async {
                match leased.deliver(stage, disc).await {
                    Ok(Ok(())) => Ok(Then::Next(Next::Idle)),
                    Ok(Err(why)) => leased.discard(&why).await,
                    Err(error) => leased.held_up(Step::HandOver, error).await,
                }
            };
            match self.unless_cancelled(deliver).await? {
                Then::Next(Next::Idle) if pool.recipe.workplace.is_some() => {
                    jobs.store.spend_discs(self.lease_id()).await?
                }
                Then::Next(Next::Idle) => {}
                instead => return Ok(instead),
            }
        }
        let addresses = match leased.addresses_now().await {
            Ok(Ok(addresses)) => addresses,
            Ok(Err(why)) => return leased.discard(&why).await,
            Err(error) => return leased.held_up(Step::HandOver, error).await,
        };
        if self.is_called_off() {
            return Ok(Then::Next(Next::Again));
        }
        lock(&jobs.stamped).remove(&self.lease_id());
        jobs.fleet.health.worked(pool.uid, Step::HandOver, node);
        let window =
            stage.worker.as_ref().map(|_| stage.stale_lease_seconds.unwrap_or(i32::MAX).min(pool.stale_seconds));
        let rows = jobs.store.hand_over(row, &vm.node, window, job.annotation(HEARTBEAT), addresses.as_deref()).await?;
        if rows.last().is_some_and(|row| row.state == State::Running) {
            tracing::debug!(stage = row.name, vmid = vm.vmid, "handed over");
            jobs.metrics.waited(&row.pool, between(row.queued_at, row.now) + began.elapsed());
        }
        Ok(Then::Plan(rows))
    }

    /// A stage does not succeed on a VM that is known to be gone. It does not wait for a Proxmox that cannot say.
    pub(super) async fn end_if_still_there(self, ending: &Ending) -> Result<Then> {
        if let Ok(leased) = self.leased().await
            && let Ok(Err(why)) = leased.find().await
        {
            return leased.discard(&why).await;
        }
        self.end(ending).await
    }
}

impl Leased<'_> {
    pub async fn find(&self) -> proxmox::Result<Result<Own, Discard>> {
        let Lease { vmid, node, vm_token, .. } = self.lease;
        let found = inspect(&self.connection.client, self.turn.jobs.fleet.installation, *vmid, node).await?;
        if found == Found::Hidden && self.turn.row.handed_over_at.is_some() {
            return Err(Error::not_sent(format!("the token cannot see VM {vmid}")));
        }
        Ok(found.expect(*vmid, *vm_token))
    }

    pub async fn discard(&self, why: &Discard) -> Result<Then> {
        lock(&self.turn.jobs.stamped).remove(&self.turn.lease_id());
        self.turn.jobs.discards.discard(self.pool, self.lease.vmid, self.lease.vm_token, why).await.map(Then::Next)
    }

    /// A step has failed through no fault of the VM's. A job does not wait for a node that is down.
    pub async fn held_up(&self, step: Step, error: Error) -> Result<Then> {
        let (jobs, node) = (self.turn.jobs, &self.lease.node);
        if error.is(Cause::NodeDown) {
            return self.discard(&Discard::because(format!("node {node} is down"))).await;
        }
        jobs.fleet.health.failed(self.pool.uid, step, node, &error);
        jobs.wakeups.recount(self.pool.uid);
        Err(error.into())
    }

    pub fn guest<'a>(&'a self, own: &'a Own) -> Guest<'a> {
        Guest::new(&self.connection.client, &self.turn.jobs.fleet.budget, own)
    }

    pub fn stamp_text(&self) -> String {
        let row = self.turn.row;
        format!("{}/{}/{}", row.namespace, row.job, row.name)
    }

    pub async fn stamp(&self, own: &Own, marker: Marker) -> proxmox::Result<()> {
        self.connection.client.configure(&own.vm, &own.config, &[("description", &marker.to_string())]).await
    }

    /// Checks the VM live, and marks it as used.
    async fn claim(&self) -> proxmox::Result<Result<Vm, Discard>> {
        let candidate = fitness::Candidate { row: self.turn.row, lease: self.lease, pool: self.pool };
        Ok(match self.stamp_if_fit(&candidate).await? {
            // Asked last: the stamp vouches for the config, but is written to a VM that has stopped meanwhile too.
            Ok(vm) if !self.connection.client.is_running(&vm).await? => Err(candidate.stopped()),
            judged => judged,
        })
    }

    /// A guest's addresses can change after it became ready. `None` if the pool wants none, or that was moments ago.
    async fn addresses_now(&self) -> proxmox::Result<Result<Option<Vec<(String, String)>>, Discard>> {
        let candidate = fitness::Candidate { row: self.turn.row, lease: self.lease, pool: self.pool };
        if !self.pool.recipe.wait_for_address || !(candidate.needs_ping() || self.turn.row.disc.is_some()) {
            return Ok(Ok(None));
        }
        let own = match self.find().await? {
            Ok(own) => own,
            Err(why) => return Ok(Err(why)),
        };
        let cards = own.config.cards();
        let answer = self.ask_agent(&candidate, &own.vm, || self.connection.client.addresses(&own.vm, &cards)).await?;
        Ok(answer.and_then(|addresses| match addresses.is_empty() {
            true => Err(candidate.unfit("no longer has an address")),
            false => Ok(Some(addresses)),
        }))
    }

    async fn ask_agent<T, F: Future<Output = proxmox::Result<T>>>(
        &self,
        candidate: &fitness::Candidate<'_>,
        vm: &Vm,
        call: impl Fn() -> F,
    ) -> proxmox::Result<Result<T, Discard>> {
        let mut tries = 1;
        loop {
            let _turn = self.turn.jobs.fleet.budget.call(&vm.node).await;
            match call().await {
                Err(error) if matches!(error.cause, Cause::AgentSilent | Cause::AgentTimeout) && tries < PINGS => {
                    tries += 1
                }
                Err(error) if error.is(Cause::NotRunning) => return Ok(Err(candidate.stopped())),
                Err(error) if error.fate == Fate::Refused(500) => {
                    return Ok(Err(candidate.unfit("has an agent that no longer answers")));
                }
                answer => return answer.map(Ok),
            }
        }
    }

    async fn stamp_if_fit(&self, candidate: &fitness::Candidate<'_>) -> proxmox::Result<Result<Vm, Discard>> {
        let (client, stamped) = (&self.connection.client, &self.turn.jobs.stamped);
        if let Some(why) = candidate.outdated() {
            return Ok(Err(why));
        }
        let found = self.find().await?;
        if let Ok(own) = &found
            && let Some(rule) = self.pool.isolation_of(self.turn.row.lease_id, self.lease.unchecked_lease)
            && let Some(breach) = containment::breach(client, &rule, &own.vm).await?
        {
            return Ok(Err(candidate.breaching(&breach)));
        }
        if let Ok(own) = &found
            && own.marker.job == Some(self.stamp_text())
            && lock(stamped).contains(&self.turn.lease_id())
        {
            return Ok(Ok(own.vm.clone()));
        }
        let own = match candidate.judge(found) {
            Ok(own) => own,
            Err(why) => return Ok(Err(why)),
        };
        if candidate.needs_ping()
            && let Err(why) = self.ask_agent(candidate, &own.vm, || client.ping(&own.vm)).await?
        {
            return Ok(Err(why));
        }
        self.stamp(&own, Marker { job: Some(self.stamp_text()), ..own.marker.clone() }).await?;
        lock(stamped).insert(self.turn.lease_id());
        Ok(Ok(own.vm))
    }
}
