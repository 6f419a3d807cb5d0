//! The job loop takes a job through its stages, one phase after another, and writes its status.
//!
//! ```text
//! Waiting ─▶ Provisioning ─▶ Preparing ─▶ Running ─▶ Collecting ─▶ Ended ─▶ the next stage, or the job's end
//! in the     the VM loop     check, stamp  command,   verdict known;  VM destroyed,
//! queue      makes its VM    and inputs    timer or   outputs are     kept or held
//!    ▲            │              │         worker     read
//!    └────────────┴──────────────┘
//!     a VM that fails is replaced
//! ```
//!
//! Each phase has a file, with a pure `plan` and the steps that it can ask for. `plan.rs` picks the phase's planner.
//! Until a stage has its verdict, `interruption.rs` has its say first: a cancel, a stop or a lost lease can end the stage.
//! A running stage that has outputs, or whose VM is to be held or stopped, always ends by way of Collecting.

mod collecting;
mod ended;
mod failures;
mod holds;
mod interruption;
mod leased;
mod plan;
mod preparing;
mod provisioning;
mod queue_entry;
mod running;
mod sources;
mod status;
mod step;
mod waiting;
mod watching;

pub use running::CommandMemory;

use super::context::Context;
use crate::api::job::{AnalysisJob, AnalysisJobStatus};
use crate::kubernetes::{self, call, code};
use crate::model::reasons::{Failure, Reason};
use crate::model::timing::between;
use crate::namespaces::Namespaces;
use crate::runtime::cache::{Form, Object};
use crate::runtime::leadership::ApiServerProbe;
use crate::runtime::objects::Finished;
use crate::runtime::queue::{Lane, Next};
use crate::runtime::reporter::Reporter;
use crate::store::phases::{Ended, Ending, Outcome, Rows, StagePhase, StageRow};
use crate::sync::lock;
use anyhow::Result;
use jiff::Timestamp;
use kube::api::{DeleteParams, Preconditions};
use kube::{Resource, ResourceExt};
use plan::Step;
use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use step::{AfterStep, Current, Plan};
use uuid::Uuid;

/// The pause before looking again at something whose change nothing announces.
const SOON: Duration = Duration::from_secs(1);

pub struct Reconciler {
    pub ctx: Arc<Context>,
    pub commands: Arc<CommandMemory>,
    pub api_server: Arc<ApiServerProbe>,
    pub namespaces: Namespaces,
    /// The leases whose VMs this term has stamped and has not yet tried to hand over. Any other stamped VM may have been used.
    pub stamped: Mutex<HashSet<Uuid>>,
    /// The jobs that this term has queued, and that have no status yet.
    pub unreported: Mutex<HashSet<Uuid>>,
    pub failures: failures::Failures,
}

impl Reconciler {
    /// Plans and takes a job's steps until it has to wait, and then writes its status.
    pub async fn reconcile(self: Arc<Self>, uid: Uuid) -> Result<Next> {
        let mut rows = self.observe(uid).await?;
        if let Some(row) = rows.last() {
            let (job, vmid) = (format_args!("{}/{}", row.namespace, row.job), row.lease().map(|lease| lease.vmid));
            tracing::Span::current().record("job", job).record("pool", &row.pool).record("vmid", vmid);
        }
        loop {
            let Some(cached) = self.ctx.objects.jobs.cached(uid) else {
                self.failures.forget(uid);
                lock(&self.unreported).remove(&uid);
                return self.end_deleted(&rows).await;
            };
            let object = match cached.finished() {
                Some(finished) if rows.iter().all(StageRow::is_settled) => {
                    return self.expire(uid, finished, cached.version()).await;
                }
                // The database has been restored to a time before the job's end.
                Some(finished) => finished.fetch(&self.ctx.reporter.kube, uid).await?,
                None => cached.object(),
            };
            let Some(object) = object else { return Ok(Next::After(SOON)) };
            let job = match &object.0 {
                Ok(job) => job,
                Err(invalid) => return self.refuse_unreadable(&object, &invalid.error, &rows).await,
            };
            let taken = self.take_step(uid, job, &rows).await.inspect(|_| self.failures.forget(uid));
            let failing = taken.as_ref().err().and_then(|error| self.failures.note(uid, error));
            let failing = failing.or_else(|| self.commands.keeps_failing(rows.last()?.lease_id?));
            let pause = match taken {
                Ok(AfterStep::Replan(newer)) => {
                    rows = newer;
                    continue;
                }
                Ok(AfterStep::Reread) => {
                    rows = self.ctx.store.stages(uid).await?;
                    continue;
                }
                Ok(AfterStep::Retry(newer, pause)) => {
                    rows = newer;
                    Ok(Some(pause))
                }
                Ok(AfterStep::Wait(pause)) => Ok(pause),
                Err(error) => Err(error),
            };
            match self.report(uid, &object, job, &rows, failing).await? {
                Reported::Gone => return Ok(Next::After(SOON)),
                Reported::Later => return pause.map(|_| Next::After(SOON)),
                // The next round sees to the job's time to live.
                Reported::Now if rows.iter().all(StageRow::is_settled) && self.ctx.objects.is_finished(uid) => {}
                Reported::Now if matches!(pause, Ok(Some(Duration::ZERO))) => {}
                Reported::Now => return pause.map(Next::after),
            }
        }
    }

    /// Reads a job's rows. A job with no status is most likely new, and is queued instead, which is harmless if it is not.
    async fn observe(&self, uid: Uuid) -> Result<Rows> {
        let object = self.ctx.objects.jobs.get(uid);
        let is_unseen = |job: &&AnalysisJob| job.status.as_ref().is_none_or(|status| status.phase.is_none());
        let new = object.as_ref().and_then(|object| object.0.as_ref().ok()).filter(is_unseen);
        if let Some(job) = new.filter(|job| ended::can_begin(job)) {
            let is_first_look = lock(&self.unreported).insert(uid);
            if is_first_look {
                return self.enqueue(uid, job, &[], 0).await;
            }
        }
        Ok(self.ctx.store.stages(uid).await?)
    }

    async fn take_step(&self, uid: Uuid, job: &AnalysisJob, rows: &[StageRow]) -> Result<AfterStep> {
        let (store, current) = (&self.ctx.store, Current::of(job, rows));
        if let Some(stage) = current {
            if stage.spec.screenshots.is_some() && matches!(stage.row.phase, StagePhase::Running(_)) {
                self.ctx.wakeups.screenshots.wake_if_idle(Lane::Urgent, uid);
            }
            if let Some(after) = self.save_unsaved_event(stage).await? {
                return Ok(after);
            }
        }
        // The rarer steps are boxed, so that the task of a job that only waits stays small.
        let rows = match plan::plan(job, rows) {
            Plan::Wait(pause) => return Ok(AfterStep::Wait(pause)),
            Plan::Report => return Ok(AfterStep::Wait(Some(Duration::ZERO))),
            Plan::End(ending) if let Some(stage) = current => return self.end(stage, &ending).await,
            Plan::End(ending) => store.end_stage(&rows[rows.len() - 1], &ending, true).await?,
            Plan::Requeue(deferral) => store.requeue(&rows[rows.len() - 1], job.spec.priority, deferral).await?,
            Plan::Take(Step::Waiting(row, waiting::Replay(earlier_run))) => store.replay(row, earlier_run).await?,
            Plan::Take(Step::Preparing(stage, phase, step)) => return self.prepare(stage, phase, step).await,
            Plan::Take(Step::Running(stage, phase, step)) => return self.run(stage, phase, step).await,
            Plan::Take(Step::Collecting(stage, phase, step)) => {
                return Box::pin(self.collect(stage, phase, step)).await;
            }
            Plan::Take(Step::Ended(ended::Step::Enqueue(position))) => self.enqueue(uid, job, rows, position).await?,
            Plan::Take(Step::Ended(ended::Step::Close(last, succeeded))) => store.close_job(last, succeeded).await?,
            Plan::Take(Step::Hold(row, step)) => Box::pin(self.tend_hold(row, step)).await?,
            Plan::Take(Step::ReleaseIdleVm(row)) => store.end_idle_lease(row).await?,
        };
        Ok(AfterStep::Replan(rows))
    }

    /// Ends a stage. A running one goes to Collecting instead, if there is anything left to do with its VM.
    async fn end(&self, stage: Current<'_>, ending: &Ending) -> Result<AfterStep> {
        let Context { store, file_store, metrics, .. } = &*self.ctx;
        let mut ending = ending.clone();
        if let StagePhase::Running(running) = &stage.row.phase {
            let with_work = if stage.spec.detonate.is_some() { running::with_launch } else { running::with_command };
            ending = with_work(ending, running, stage.row.now);
            if collecting::is_needed(stage, running, &ending, file_store.bucket.is_some()) {
                return Ok(AfterStep::Replan(store.begin_collecting(stage.row, &ending).await?));
            }
        }
        self.forget_stamps(stage.row);
        let closes = ended::next_stage(stage.job, stage.rows, &ending).is_none();
        let rows = store.end_stage(stage.row, &ending, closes).await?;
        let observed = rows.last().and_then(StageRow::ended).into_iter().flat_map(|ended| &ended.watch.observed);
        observed.for_each(|observation| metrics.observed(observation.what, 1));
        Ok(AfterStep::Replan(rows))
    }

    async fn report(
        &self,
        uid: Uuid,
        object: &Object<AnalysisJob>,
        job: &AnalysisJob,
        rows: &[StageRow],
        failing: Option<String>,
    ) -> Result<Reported> {
        let limit = rows.last().and_then(|row| {
            self.ctx.limits.wait_reasons(row.queue_entry()?.target.as_ref()?.uid).for_namespace(&row.namespace)
        });
        let Some(status) = status::status(job, rows, limit, failing) else { return Ok(Reported::Later) };
        if job.status.as_ref() == Some(&status) {
            return Ok(Reported::Now);
        }
        let Some(has_news) = self.write(object, &status).await? else { return Ok(Reported::Gone) };
        lock(&self.unreported).remove(&uid);
        if has_news {
            self.ctx.wakeups.jobs.wake(uid);
        }
        for status::Notable { is_grave, reason, note } in status::notable(job, &status) {
            let post = if is_grave { Reporter::warn::<AnalysisJob> } else { Reporter::tell::<AnalysisJob> };
            post(&self.ctx.reporter, job.meta(), &reason, &note);
        }
        Ok(Reported::Now)
    }

    /// Whether the reply shows that the job has changed otherwise too; nothing if the job is gone.
    async fn write(&self, object: &Object<AnalysisJob>, status: &AnalysisJobStatus) -> Result<Option<bool>> {
        let api = self.ctx.reporter.job_api(&object.namespace().unwrap_or_default());
        Ok(self
            .ctx
            .reporter
            .write_status(api, object, status)
            .await?
            .map(|written| self.ctx.objects.jobs.written(written)))
    }

    /// Deletes a finished job when its time to live is up.
    async fn expire(&self, uid: Uuid, job: &Finished, version: i64) -> Result<Next> {
        match job.expires_at.map(|at| between(Timestamp::now(), at)) {
            Some(Duration::ZERO) => {}
            later => return Ok(Next::after(later)),
        }
        // The version too, since the time to live may just have been raised.
        let preconditions = Preconditions { uid: Some(uid.to_string()), resource_version: Some(version.to_string()) };
        let api = self.ctx.reporter.job_api(&job.namespace);
        self.ctx.reporter.may_write()?;
        match call(api.delete(&job.name, &DeleteParams::default().preconditions(preconditions))).await {
            Err(error) if code(&error) != Some(404) => Err(error),
            _ => Ok(Next::Idle),
        }
    }

    /// Ends the leases of a job that the cache lacks, once the API server confirms that it is gone. Nothing is collected.
    async fn end_deleted(&self, rows: &[StageRow]) -> Result<Next> {
        let idle = rows.iter().find(|row| row.ended().is_some_and(Ended::has_idle_vm));
        let Some(row) = idle.or(rows.last().filter(|row| !row.is_settled())) else { return Ok(Next::Idle) };
        let live = call(self.ctx.reporter.job_api(&row.namespace).get_metadata_opt(&row.job)).await?;
        if live.is_some_and(|live| kubernetes::uid(&live) == Some(row.job_uid)) {
            return Ok(Next::After(SOON));
        }
        let store = &self.ctx.store;
        let rows = match &row.phase {
            StagePhase::Ended(_) if idle.is_some() => store.end_idle_lease(row).await?,
            StagePhase::Ended(ended) => store.close_job(row, ended.outcome == Outcome::SkipRest).await?,
            StagePhase::Collecting(phase) => {
                store.end_stage(row, &collecting::after_deletion(&phase.verdict), true).await?
            }
            _ => store.end_stage(row, &interruption::deleted(), true).await?,
        };
        Ok(if rows.iter().all(StageRow::is_settled) { Next::Idle } else { Next::Again })
    }

    /// A job that has begun keeps what it has, since a newer controller may be able to read it.
    async fn refuse_unreadable(&self, object: &Object<AnalysisJob>, error: &str, rows: &[StageRow]) -> Result<Next> {
        let message = format!("cannot read this job ({error}); correct it in a new job");
        self.ctx.reporter.warn::<AnalysisJob>(object.meta(), Failure::InvalidSpec.name(), &message);
        if rows.is_empty() {
            self.write(object, &status::unreadable(object.meta(), &message)).await?;
        }
        Ok(Next::Idle)
    }
}

enum Reported {
    Now,
    /// There is nothing to say yet.
    Later,
    /// The job is gone, which the cache has yet to hear.
    Gone,
}
