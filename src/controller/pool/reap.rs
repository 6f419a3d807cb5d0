//! Orphaning the leases whose holders have gone silent.

use crate::api::job::{HEARTBEAT, finish_annotation};
use crate::controller::context::Context;
use crate::kubernetes::{call, uid};
use crate::store::pools::{Holder, Pool};
use crate::store::storable;
use anyhow::Result;
use kube::ResourceExt;

pub async fn reap(ctx: &Context, pool: &Pool) -> Result<()> {
    for lease in ctx.store.overdue_leases(pool).await? {
        let silent = match &lease.holder {
            None => true,
            Some(holder) => match is_silent(ctx, holder).await {
                Ok(silent) => silent,
                Err(error) => {
                    tracing::warn!(vmid = lease.vmid, "cannot tell whether the lease is stale, so it stays: {error:#}");
                    return Ok(());
                }
            },
        };
        if silent && let Some(ended) = ctx.store.orphan(pool, &lease).await? {
            tracing::info!(pool = pool.name, vmid = lease.vmid, "reaped a stale lease");
            ctx.leases_ended([ended]);
        }
    }
    Ok(())
}

/// Reads the job live, since a heartbeat may not have reached the cache or the job reconciler yet.
async fn is_silent(ctx: &Context, holder: &Holder) -> Result<bool> {
    let job = call(ctx.job_api(&holder.namespace).get_metadata_opt(&holder.job)).await?;
    let job = job.filter(|job| uid(job) == Some(holder.job_uid));
    let Some(job) = job.filter(|job| !job.annotations().contains_key(&finish_annotation(&holder.name))) else {
        // Deleted or finished: the job reconciler ends the lease, for the right reason.
        ctx.job_queue.wake(holder.job_uid);
        return Ok(false);
    };
    let heartbeat = job.annotations().get(HEARTBEAT).filter(|value| Some(storable(value)) != holder.heartbeat);
    if let Some(value) = heartbeat {
        ctx.store.heartbeat(holder.id, value).await?;
    }
    Ok(heartbeat.is_none())
}
