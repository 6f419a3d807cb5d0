//! The job reconciler: takes a job through its stages, and reports on it.

mod command;
mod held;
mod memory;
mod plan;
mod report;

pub use memory::Commands;

use super::cache::{Object, version};
use super::context::Context;
use super::queue::Next;
use crate::api::job::{AnalysisJob, AnalysisJobStatus, Phase};
use crate::kubernetes::{self, call, code};
use crate::model::needs;
use crate::store::stages::{NewStage, Outcome, StageRow, State};
use crate::store::{self, storable};
use anyhow::Result;
use jiff::Timestamp;
use kube::api::{DeleteParams, Preconditions};
use kube::{Resource, ResourceExt};
use plan::Step;
use serde_json::json;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use uuid::Uuid;

/// The stage's row has changed, so plan again.
const AGAIN: Next = Ok(Some(Duration::ZERO));

/// For a wait whose end nothing announces.
const SOON: Next = Ok(Some(Duration::from_secs(1)));

fn again(changed: store::Result<()>) -> Next {
    changed?;
    AGAIN
}

pub async fn reconcile(ctx: Arc<Context>, uid: Uuid) -> Next {
    let (ctx, store) = (&*ctx, &ctx.store);
    loop {
        let (object, rows) = (ctx.jobs.get(uid), store.stages(uid).await?);
        let Some(object) = object else { return end_vanished(ctx, uid, &rows).await };
        let job = match &object.0 {
            Ok(job) => job,
            Err(invalid) => return refuse_unreadable(ctx, &object, &invalid.error, &rows).await,
        };
        if let Some(row) = rows.last()
            && command::save_news(ctx, row).await?
        {
            continue;
        }
        let next = match (plan::plan(job, &rows), rows.last()) {
            (Step::Enqueue, _) => enqueue(ctx, uid, job, rows.len()).await,
            (Step::Wait(delay), _) => {
                if !write_status(ctx, uid, &object, job, &rows).await? {
                    return SOON;
                }
                return if delay.is_none() { expire(ctx, uid).await } else { Ok(delay) };
            }
            (_, None) => Ok(None),
            (Step::Requeue, Some(row)) => {
                store.requeue(row, job.spec.priority).await?;
                serve(ctx, uid, &row.pool).await
            }
            (Step::Replay(twin), Some(row)) => again(store.replay(row, twin).await),
            (Step::StartWindow, Some(row)) => again(store.start_window(row).await),
            (Step::Heartbeat(value), Some(row)) => again(store.heartbeat(row.id, &value).await),
            // The job may have been deleted or cancelled, and its status could not record the hand-over.
            (Step::HandOver(_), _) if !ctx.api_answers.load(Ordering::Relaxed) => SOON,
            (Step::HandOver(stage), Some(row)) => held::hand_over(ctx, job, stage, row).await,
            (Step::SendCommand(stage), Some(row)) => command::send(ctx, stage, row).await,
            (Step::Collect { stage, otherwise }, Some(row)) => command::collect(ctx, stage, row, otherwise).await,
            (Step::EndIfStillThere(ending), Some(row)) => held::end_if_still_there(ctx, row, &ending).await,
            (Step::End(ending), Some(row)) => held::end(ctx, row, &ending).await,
            (Step::Close, Some(row)) => {
                ctx.leases_ended(store.close_job(uid, row, row.outcome != Some(Outcome::Failed)).await?);
                ctx.wake_pool_named(&row.pool);
                AGAIN
            }
        };
        if !matches!(next, Ok(Some(Duration::ZERO))) {
            write_status(ctx, uid, &object, job, &rows).await?;
            return next;
        }
    }
}

async fn enqueue(ctx: &Context, uid: Uuid, job: &AnalysisJob, position: usize) -> Next {
    let (spec, stage) = (&job.spec, &job.spec.stages[position]);
    let sample = spec.sample.as_ref();
    let new = NewStage {
        job_uid: uid,
        position,
        namespace: job.meta().namespace.as_deref().unwrap_or_default(),
        job: job.meta().name.as_deref().unwrap_or_default(),
        name: &stage.name,
        pool: &stage.pool,
        analysis_id: spec.analysis_id.unwrap_or(uid),
        attempt: spec.attempt,
        sample_sha256: sample.and_then(|sample| Some(sample.sha256.as_ref()?.to_lowercase())),
        sample_name: sample.and_then(|sample| sample.name.as_deref().map(storable)),
        priority: spec.priority,
        created_at: job.creation_timestamp().map_or_else(Timestamp::now, |time| time.0),
        arrival: version(job),
        needs_agent: stage.exec.is_some(),
        tries_left: spec.backoff_limit,
        needs: needs::needs(&spec.stages[position..]),
    };
    ctx.store.enqueue(&new, &json!([new.sample_sha256, new.sample_name, stage]).to_string()).await?;
    serve(ctx, uid, &stage.pool).await
}

/// Asking at once lets a warm VM be handed over in this same pass.
async fn serve(ctx: &Context, uid: Uuid, pool: &str) -> Next {
    ctx.grant(pool, Some(uid)).await?;
    ctx.wake_pool_named(pool);
    AGAIN
}

/// False if the job is gone, which the cache has yet to hear.
async fn write_status(
    ctx: &Context,
    uid: Uuid,
    object: &Object<AnalysisJob>,
    job: &AnalysisJob,
    rows: &[StageRow],
) -> Result<bool> {
    let status = report::status(job, rows);
    if job.status.as_ref() == Some(&status) {
        return Ok(true);
    }
    let Some(news) = write(ctx, object, &status).await? else { return Ok(false) };
    if news {
        ctx.job_queue.wake(uid);
    }
    if status.phase == Some(Phase::Failed) && !job.is_finished() {
        let (reason, message) = (status.reason.unwrap_or_default(), status.message.unwrap_or_default());
        ctx.warn::<AnalysisJob>(job.meta(), &reason, &message);
    }
    Ok(true)
}

/// Whether the reply shows that the job has changed otherwise too; nothing if the job is gone.
async fn write(ctx: &Context, object: &Object<AnalysisJob>, status: &AnalysisJobStatus) -> Result<Option<bool>> {
    let written = ctx.write_status(ctx.job_api(&object.namespace().unwrap_or_default()), object, status).await?;
    Ok(written.map(|written| ctx.jobs.written(written)))
}

/// Deletes a finished job when its time to live is up.
async fn expire(ctx: &Context, uid: Uuid) -> Next {
    let Some(object) = ctx.jobs.get(uid) else { return Ok(None) };
    match object.0.as_ref().ok().and_then(|job| plan::time_to_live(job, Timestamp::now())) {
        Some(Duration::ZERO) => {}
        later => return Ok(later),
    }
    // The version too, since the time to live may just have been raised.
    let preconditions = Preconditions { uid: object.uid(), resource_version: object.resource_version() };
    let api = ctx.job_api(&object.namespace().unwrap_or_default());
    ctx.may_write()?;
    match call(api.delete(&object.name_any(), &DeleteParams::default().preconditions(preconditions))).await {
        Err(error) if code(&error) != Some(404) => Err(error),
        _ => Ok(None),
    }
}

/// Ends the leases of a job that the cache lacks, once the API server confirms that it is gone.
async fn end_vanished(ctx: &Context, uid: Uuid, rows: &[StageRow]) -> Next {
    let Some(row) = rows.last().filter(|row| row.closed_at.is_none()) else { return Ok(None) };
    let live = call(ctx.job_api(&row.namespace).get_metadata_opt(&row.job)).await?;
    if live.is_some_and(|live| kubernetes::uid(&live) == Some(uid)) {
        return SOON;
    }
    if row.state != State::Ended {
        ctx.leases_ended(ctx.store.end_stage(row, &plan::deleted()).await?);
        ctx.wake_pool_named(&row.pool);
        return AGAIN;
    }
    ctx.leases_ended(ctx.store.close_job(uid, row, row.outcome == Some(Outcome::SkipRest)).await?);
    Ok(None)
}

/// A job that has begun keeps what it has, since a newer controller may be able to read it.
async fn refuse_unreadable(ctx: &Context, object: &Object<AnalysisJob>, error: &str, rows: &[StageRow]) -> Next {
    let message = format!("cannot read this job ({error}); correct it in a new job");
    ctx.warn::<AnalysisJob>(object.meta(), "InvalidSpec", &message);
    if rows.is_empty() {
        write(ctx, object, &report::unreadable(object.meta(), &message)).await?;
    }
    Ok(None)
}
