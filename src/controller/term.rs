//! All that runs while this replica leads: the loops, and what wakes them.

use super::cache::{Object, version};
use super::context::Context;
use super::queue::{Lane, Next};
use super::{job, pool, vm};
use crate::api::job::{AnalysisJob, Phase};
use crate::kubernetes::call;
use crate::store::leader::Listener;
use anyhow::Result;
use kube::ResourceExt;
use kube::api::ListParams;
use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::sync::SetOnce;
use tokio::time::sleep;
use uuid::Uuid;

/// Returns when `stop` is set, or with the error that ends the term.
pub async fn serve(ctx: Arc<Context>, mut listener: Listener, stop: &SetOnce<()>) -> Result<()> {
    let (pools, driver) = (Arc::new(pool::Reconciler::new(ctx.clone())), Arc::new(vm::Driver::new(ctx.clone())));
    let kube = &ctx.controller.kube;
    let watches = async {
        tokio::join!(
            ctx.pools.follow(kube, |changed| changed.into_iter().for_each(|(uid, _)| ctx.pool_queue.wake(uid))),
            ctx.jobs.follow(kube, |changed| wake_jobs(&ctx, changed)),
            ctx.namespaces.follow(kube, |_| ctx.wake_pools()),
        )
    };
    let pool_loops = async {
        tokio::join!(ctx.pools.listed(), ctx.namespaces.listed());
        let reconcile = ctx.pool_queue.run(|uid, _| {
            let pools = pools.clone();
            account(&ctx, "pool", uid, async move {
                let next = pools.reconcile(uid).await;
                // Every lease wakes its pool. The pause merges those wake-ups.
                sleep(Duration::from_millis(100)).await;
                next
            })
        });
        let survey = ctx.survey_queue.run(|uid, _| account(&ctx, "survey", uid, pools.clone().survey(uid)));
        tokio::join!(reconcile, survey, keep_time(&ctx))
    };
    let vm_loop = ctx.vm_queue.run(|vmid, failures| account(&ctx, "vm", vmid, driver.clone().drive(vmid, failures)));
    let job_loop = async {
        ctx.jobs.listed().await;
        ctx.job_queue.run(|uid, _| account(&ctx, "job", uid, job::reconcile(ctx.clone(), uid))).await;
    };
    let other_writers = async {
        loop {
            ctx.leases_ended([listener.next().await?]);
        }
    };
    // A command's pid or result that is on its way to the database cannot be had again.
    let wind_down = async {
        stop.wait().await;
        ctx.job_queue.close();
        sleep(Duration::from_secs(5)).await;
    };
    tokio::select! {
        lost = other_writers => lost,
        () = job_loop => Ok(()),
        () = wind_down => Ok(()),
        _ = async { tokio::join!(watches, pool_loops, vm_loop, resync(&ctx), prune(&ctx)) } => Ok(()),
    }
}

fn account<K: Display, F: Future<Output = Next>>(
    ctx: &Context,
    name: &'static str,
    key: K,
    work: F,
) -> impl Future<Output = Next> + use<K, F> {
    let metrics = ctx.controller.metrics.clone();
    async move {
        let next = work.await;
        metrics.reconciled(name, next.is_ok());
        next.inspect_err(|error| tracing::warn!("will retry {name} {key}: {error:#}"))
    }
}

/// After a listing, the jobs that would be served first are looked at first.
fn wake_jobs(ctx: &Context, mut jobs: Vec<(Uuid, Object<AnalysisJob>)>) {
    jobs.sort_by_cached_key(|(_, object)| {
        let job = object.0.as_ref().ok();
        let (finished, priority) = job.map_or((true, 0), |job| (job.is_finished(), job.spec.priority));
        (finished, std::cmp::Reverse(priority), object.creation_timestamp(), version(&**object))
    });
    for (uid, job) in jobs {
        let phase = job.0.as_ref().ok().and_then(|job| job.status.as_ref()?.phase);
        let has_vm = matches!(phase, Some(Phase::Provisioning | Phase::Running));
        ctx.job_queue.wake_in(if has_vm { Lane::Urgent } else { Lane::Routine }, uid);
    }
}

/// Runs the clock by which leases go stale, for as long as heartbeats can be seen in both places.
async fn keep_time(ctx: &Context) {
    let mut after_outage = true;
    loop {
        let tick = async {
            let probe = call(ctx.pool_api().list_metadata(&ListParams::default().limit(1))).await;
            ctx.api_answers.store(probe.is_ok(), Ordering::Relaxed);
            probe?;
            // An API server that has restarted answers calls for some time before it serves watches,
            // and a worker that watches cannot yet know that it has a VM.
            anyhow::Ok(ctx.store.tick(after_outage || !ctx.jobs.is_watching(), Duration::from_secs(2)).await?)
        };
        let due = tick.await;
        after_outage = due.is_err();
        due.into_iter().flatten().for_each(|uid| ctx.pool_queue.wake(uid));
        sleep(Duration::from_secs(1)).await;
    }
}

/// Covers lost wake-ups, and finds the pools and jobs that vanished while nobody watched.
async fn resync(ctx: &Context) {
    let pass = async || {
        ctx.store.unsettled_slots().await?.into_iter().for_each(|vmid| ctx.vm_queue.wake_if_idle(Lane::Urgent, vmid));
        let cached = ctx.pools.all().into_iter().map(|(uid, _)| uid);
        for uid in ctx.store.pool_uids().await?.into_iter().chain(cached) {
            ctx.pool_queue.wake_if_idle(Lane::Urgent, uid);
            ctx.survey_queue.wake_if_idle(Lane::Urgent, uid);
        }
        ctx.jobs.listed().await;
        let mut open: HashMap<Uuid, bool> = ctx.store.open_jobs().await?.into_iter().collect();
        for (uid, job) in ctx.jobs.all() {
            let settled = match (open.remove(&uid), &job.0) {
                (Some(only_waits), Ok(job)) => {
                    only_waits && job.status.as_ref().is_some_and(|s| s.phase == Some(Phase::Queued))
                }
                (None, Ok(job)) => job.is_finished(),
                (_, Err(_)) => true,
            };
            if !settled {
                ctx.job_queue.wake_if_idle(Lane::Routine, uid);
            }
        }
        open.into_keys().for_each(|vanished| ctx.job_queue.wake_if_idle(Lane::Routine, vanished));
        anyhow::Ok(())
    };
    loop {
        if let Err(error) = pass().await {
            tracing::warn!("cannot resync: {error:#}");
        }
        sleep(ctx.controller.resync).await;
    }
}

async fn prune(ctx: &Context) {
    loop {
        let more = ctx.store.prune(ctx.controller.retention_days).await;
        let more = more.inspect_err(|error| tracing::warn!("cannot prune the history: {error}")).unwrap_or(false);
        sleep(if more { Duration::from_secs(1) } else { ctx.controller.resync * 60 }).await;
    }
}
