//! The VM that a stage holds: finding it, handing it over, and letting it go.

use super::AGAIN;
use crate::api::job::{AnalysisJob, HEARTBEAT, Stage};
use crate::controller::between;
use crate::controller::connections::Connection;
use crate::controller::context::Context;
use crate::controller::ownership::{Found, Marker, Own, inspect};
use crate::controller::queue::Next;
use crate::fleet::health::Step;
use crate::proxmox::qemu::Vm;
use crate::proxmox::{self, Cause, Error, Fate};
use crate::store::pools::Pool;
use crate::store::slots::Discard;
use crate::store::stages::{Ending, Lease, StageRow};
use anyhow::{Context as _, Result};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A stage's live lease, and the way to its VM.
pub struct Held<'a> {
    pub ctx: &'a Context,
    pub lease: &'a Lease,
    pub pool: &'a Pool,
    pub connection: Arc<Connection>,
    handed_over: bool,
}

impl<'a> Held<'a> {
    pub async fn by(ctx: &'a Context, row: &'a StageRow) -> Result<Self> {
        let (lease, pool) = row.lease.as_ref().zip(row.target.as_ref()).context("the stage has no lease")?;
        let connection = ctx.proxmox.get(&pool.recipe.secret).await?;
        Ok(Self { ctx, lease, pool, connection, handed_over: row.handed_over_at.is_some() })
    }

    pub async fn find(&self) -> proxmox::Result<Result<Own, Discard>> {
        let found = inspect(&self.connection.client, self.ctx.installation, self.lease.vmid, &self.lease.node).await?;
        if found == Found::Hidden && self.handed_over {
            return Err(Error::not_sent(format!("the token cannot see VM {}", self.lease.vmid)));
        }
        Ok(found.expect(self.lease.vmid, self.lease.vm_token))
    }

    pub async fn discard(&self, why: &Discard) -> Next {
        self.ctx.discard(self.pool, self.lease.vmid, self.lease.vm_token, why).await?;
        AGAIN
    }

    pub async fn stamp(&self, own: &Own, marker: Marker) -> proxmox::Result<()> {
        self.connection.client.configure(&own.vm, &own.config, &[("description", &marker.to_string())]).await
    }

    /// Checks the VM live, and marks it as used.
    async fn claim(&self, row: &StageRow) -> proxmox::Result<Result<Vm, Discard>> {
        let (client, vmid) = (&self.connection.client, self.lease.vmid);
        let ready = self.lease.vm_ready.clone().unwrap_or_default();
        let replace = |why: &str| Ok(Err(Discard::because(format!("VM {vmid} {why}"))));
        // A warm VM has had time to come to harm. One that is spoilt from the start costs a try, or it could go on for ever.
        let spends = ready.at >= row.queued_at;
        let unfit = |why: &str| Ok(Err(Discard { spends, ..Discard::because(format!("VM {vmid} {why}")) }));
        if self.lease.vm_revision.as_ref() != Some(&self.pool.revision) {
            return replace("was made from an earlier template");
        }
        let recorded = Vm { node: self.lease.node.clone(), vmid };
        let (found, running) = tokio::join!(self.find(), client.is_running(&recorded));
        let own = match found? {
            Ok(own) if own.marker.job.is_some() => return replace("may have been used"),
            Ok(own) if own.config.digest != ready.digest => return unfit("was changed after it became ready"),
            Ok(own) => own,
            Err(why) => {
                return Ok(Err(Discard { spends: spends && why.blocks.is_none() && why.adopts.is_none(), ..why }));
            }
        };
        if !(if own.vm == recorded { running? } else { client.is_running(&own.vm).await? }) {
            return unfit("is not running");
        }
        // An agent that became ready for this very lease has only just answered.
        if ready.agent && (ready.at < self.lease.acquired_at || between(ready.at, row.now) > Duration::from_secs(5)) {
            let _turn = self.ctx.budget.call(&own.vm.node).await;
            match client.ping(&own.vm).await {
                Err(error) if error.fate == Fate::Refused(500) => return unfit("has an agent that no longer answers"),
                answer => answer?,
            }
        }
        let job = Some(format!("{}/{}/{}", row.namespace, row.job, row.name));
        self.stamp(&own, Marker { job, ..own.marker.clone() }).await?;
        Ok(Ok(own.vm))
    }
}

pub async fn hand_over(ctx: &Context, job: &AnalysisJob, stage: &Stage, row: &StageRow) -> Next {
    let began = Instant::now();
    let held = Held::by(ctx, row).await?;
    let vm = match held.claim(row).await {
        Ok(Ok(vm)) => vm,
        Ok(Err(why)) => return held.discard(&why).await,
        Err(error) if error.is(Cause::NodeDown) => {
            return held.discard(&Discard::because(format!("node {} is down", held.lease.node))).await;
        }
        Err(error) => {
            ctx.health.failed(held.pool.uid, Step::HandOver, &held.lease.node, &error);
            ctx.pool_queue.wake(held.pool.uid);
            return Err(error.into());
        }
    };
    ctx.health.worked(held.pool.uid, Step::HandOver, &held.lease.node);
    let window =
        stage.worker.as_ref().map(|_| stage.stale_lease_seconds.unwrap_or(i32::MAX).min(held.pool.stale_seconds));
    if ctx.store.hand_over(row, &vm.node, window, job.annotation(HEARTBEAT)).await? {
        tracing::debug!(namespace = row.namespace, job = row.job, stage = row.name, vmid = vm.vmid, "handed over");
        ctx.controller.metrics.waited(&row.pool, between(row.queued_at, row.now) + began.elapsed());
    }
    AGAIN
}

pub async fn end(ctx: &Context, row: &StageRow, ending: &Ending) -> Next {
    ctx.leases_ended(ctx.store.end_stage(row, ending).await?);
    AGAIN
}

/// A stage does not succeed on a VM that is known to be gone. It does not wait for a Proxmox that cannot say.
pub async fn end_if_still_there(ctx: &Context, row: &StageRow, ending: &Ending) -> Next {
    if let Ok(held) = Held::by(ctx, row).await
        && let Ok(Err(why)) = held.find().await
    {
        return held.discard(&why).await;
    }
    end(ctx, row, ending).await
}
