//! The job reconciler: takes a job through its stages, and reports on it.

mod command;
mod hold;
mod inputs;
mod leased;
mod memory;
mod outputs;
mod pause;
mod plan;
mod report;
mod setbacks;

pub use memory::Commands;

use super::camera::Photographer;
use super::discards::Discards;
use super::limits::Limits;
use crate::api::files::File;
use crate::api::job::{AnalysisJob, AnalysisJobStatus};
use crate::fleet::Fleet;
use crate::kubernetes::{self, call, code};
use crate::library::Library;
use crate::model::pace::between;
use crate::model::reasons::{Failure, Reason};
use crate::model::{files, identity, needs};
use crate::namespaces::Namespaces;
use crate::runtime::cache::{Form, Object, version};
use crate::runtime::leadership::Reach;
use crate::runtime::metrics::Metrics;
use crate::runtime::objects::{Finished, Objects};
use crate::runtime::queue::{Lane, Next};
use crate::runtime::reporter::Reporter;
use crate::runtime::wakeups::Wakeups;
use crate::store::Leader;
use crate::store::stages::{Ending, NewStage, Outcome, Rows, StageRow, State};
use anyhow::Result;
use jiff::Timestamp;
use kube::api::{DeleteParams, Preconditions};
use kube::{Resource, ResourceExt};
use plan::{Step, requests};
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::Mutex;
use std::time::Duration;
use uuid::Uuid;

/// For a wait whose end nothing announces.
const SOON: Next = Next::After(Duration::from_secs(1));

pub struct Reconciler {
    pub store: Leader,
    pub fleet: Arc<Fleet>,
    pub objects: Arc<Objects>,
    pub wakeups: Arc<Wakeups>,
    pub reporter: Reporter,
    pub metrics: Arc<Metrics>,
    pub discards: Discards,
    pub limits: Arc<Limits>,
    pub commands: Arc<Commands>,
    pub reach: Arc<Reach>,
    pub library: Library,
    pub namespaces: Namespaces,
    pub photographer: Arc<Photographer>,
    /// The leases whose VMs this term has stamped and has not yet tried to hand over. Any other stamped VM may have been used.
    pub stamped: Mutex<HashSet<Uuid>>,
    pub setbacks: setbacks::Setbacks,
}

/// What follows a step.
enum Then {
    /// Plan again, from these rows.
    Plan(Rows),
    /// Report these rows, and plan again after this long.
    Wait(Rows, Duration),
    Next(Next),
}

/// One step on one of a job's rows.
#[derive(Clone, Copy)]
struct Turn<'a> {
    jobs: &'a Reconciler,
    job: &'a AnalysisJob,
    rows: &'a [StageRow],
    row: &'a StageRow,
}

impl Reconciler {
    pub async fn reconcile(self: Arc<Self>, uid: Uuid) -> Result<Next> {
        let mut rows = self.observe(uid).await?;
        if let Some(row) = rows.last() {
            let job = format_args!("{}/{}", row.namespace, row.job);
            tracing::Span::current().record("job", job).record("pool", &row.pool).record("vmid", row.vmid);
        }
        loop {
            let Some(kept) = self.objects.jobs.kept(uid) else {
                self.setbacks.forget(uid);
                return self.end_vanished(&rows).await;
            };
            let object = match kept.finished() {
                Some(finished) if rows.iter().all(StageRow::is_settled) => {
                    return self.expire(uid, finished, kept.version()).await;
                }
                // The database has been restored to a time before the job's end.
                Some(finished) => finished.fetch(&self.reporter.kube, uid).await?,
                None => kept.object(),
            };
            let Some(object) = object else { return Ok(SOON) };
            let job = match &object.0 {
                Ok(job) => job,
                Err(invalid) => return self.refuse_unreadable(&object, &invalid.error, &rows).await,
            };
            let step = plan::plan(job, &rows);
            if plan::takes_frames(job, &rows) {
                self.wakeups.cameras.wake_if_idle(Lane::Urgent, uid);
            }
            let taken = self.take(uid, job, &rows, step).await.inspect(|_| self.setbacks.forget(uid));
            let setback = taken.as_ref().err().and_then(|error| self.setbacks.failed(uid, error));
            let setback = setback.or_else(|| self.commands.setback(rows.last()?.lease_id?));
            let next = match taken {
                Ok(Then::Plan(newer)) => {
                    rows = newer;
                    continue;
                }
                Ok(Then::Next(Next::Again)) => {
                    rows = self.store.stages(uid).await?;
                    continue;
                }
                Ok(Then::Wait(newer, delay)) => {
                    rows = newer;
                    Ok(Next::After(delay))
                }
                Ok(Then::Next(next)) => Ok(next),
                Err(error) => Err(error),
            };
            match self.report(uid, &object, job, &rows, setback).await? {
                Reported::Gone => return Ok(SOON),
                Reported::Later => return next.map(|_| SOON),
                // The next round sees to its time to live.
                Reported::Now if rows.iter().all(StageRow::is_settled) && self.objects.is_finished(uid) => {}
                Reported::Now if !matches!(next, Ok(Next::After(Duration::ZERO))) => return next,
                Reported::Now => {}
            }
        }
    }

    /// A job that has no status is most likely new, and queueing it twice does no harm. That spares a read.
    async fn observe(&self, uid: Uuid) -> Result<Rows> {
        let object = self.objects.jobs.get(uid);
        let is_unseen = |job: &&AnalysisJob| job.status.as_ref().is_none_or(|status| status.phase.is_none());
        match object.as_ref().and_then(|object| object.0.as_ref().ok()).filter(is_unseen) {
            Some(job) if plan::plan(job, &[]) == Step::Enqueue => self.enqueue(uid, job, &[]).await,
            _ => Ok(self.store.stages(uid).await?),
        }
    }

    async fn take(&self, uid: Uuid, job: &AnalysisJob, rows: &[StageRow], step: Step<'_>) -> Result<Then> {
        let turn = rows.last().map(|row| Turn { jobs: self, job, rows, row });
        if let Some(turn) = turn
            && let Some(then) = turn.save_news().await?
        {
            return Ok(then);
        }
        let store = &self.store;
        let rows = match (step, turn) {
            (Step::Enqueue, _) => self.enqueue(uid, job, rows).await?,
            (Step::Wait(delay), _) => return Ok(Then::Next(Next::after(delay))),
            (Step::Report, _) | (_, None) => return Ok(Then::Next(Next::After(Duration::ZERO))),
            (Step::Requeue, Some(turn)) => store.requeue(turn.row, job.spec.priority).await?,
            (Step::Replay(twin), Some(turn)) => store.replay(turn.row, twin).await?,
            (Step::StartWindow, Some(turn)) => store.start_window(turn.row).await?,
            (Step::Close, Some(Turn { row, .. })) => store.close_job(row, row.outcome != Some(Outcome::Failed)).await?,
            (Step::Heartbeat(value), Some(turn)) => {
                store.heartbeat(turn.row.id, Some(&value)).await?;
                return Ok(Then::Next(Next::Again));
            }
            // The job may have been deleted or cancelled, and its status could not record the hand-over.
            (Step::HandOver(_), _) if !self.reach.answers() => return Ok(Then::Next(SOON)),
            (Step::MakeDisc(stage), Some(turn)) => return turn.unless_cancelled(turn.make_disc(stage)).await,
            (Step::HandOver(stage), Some(turn)) => return turn.hand_over(stage).await,
            (Step::Gather(wanted, time), Some(turn)) if turn.row.lease.is_none() => {
                return Box::pin(turn.gather(wanted, time)).await;
            }
            (Step::Gather(wanted, time), Some(turn)) => return turn.unless_cancelled(turn.gather(wanted, time)).await,
            (Step::ReleaseVms(ending), Some(turn)) => store.release_vms(turn.row, &ending).await?,
            (Step::Resume(ending), Some(turn)) => return Box::pin(turn.resume_and_end(&ending)).await,
            (Step::Hold(ending, seconds), Some(turn)) => return Box::pin(turn.hold(ending, seconds)).await,
            (Step::ResizeHold { position, seconds, message }, _) => {
                store.resize_hold(&rows[position], seconds, message.as_deref()).await?
            }
            (Step::Wake(position), Some(turn)) => return Box::pin(Turn { row: &rows[position], ..turn }.wake()).await,
            (Step::EndHold(position), _) => store.end_hold(&rows[position]).await?,
            (Step::WaitForStore, Some(turn)) => return Box::pin(turn.wait_for_store()).await,
            (Step::SendCommand(stage), Some(turn)) => return turn.send_command(stage).await,
            (Step::Collect { stage, otherwise }, Some(turn)) => return turn.collect(stage, otherwise).await,
            (Step::EndIfStillThere(ending), Some(turn)) => return turn.end_if_still_there(&ending).await,
            (Step::End(ending), Some(turn)) => return turn.end(&ending).await,
        };
        Ok(Then::Plan(rows))
    }

    async fn enqueue(&self, uid: Uuid, job: &AnalysisJob, earlier: &[StageRow]) -> Result<Rows> {
        let (spec, position) = (&job.spec, earlier.len());
        let (stage, remaining) = (&spec.stages[position], &spec.stages[position..]);
        let (sample_sha256, sample_name) = identity::sample(spec);
        let namespace = job.meta().namespace.as_deref().unwrap_or_default();
        if position == 0 {
            self.namespaces.bind(namespace).await?;
        }
        let new = NewStage {
            job_uid: uid,
            position,
            namespace,
            job: job.meta().name.as_deref().unwrap_or_default(),
            name: &stage.name,
            pool: &stage.pool,
            analysis_id: spec.analysis_id.unwrap_or(uid),
            attempt: spec.attempt,
            sample_sha256,
            sample_name,
            priority: spec.priority,
            created_at: job.creation_timestamp().map_or_else(Timestamp::now, |time| time.0),
            arrival: version(job),
            needs_agent: stage.exec.is_some() || !stage.outputs.is_empty(),
            tries_left: spec.backoff_limit,
            needs: needs::needs(spec, position),
            later_pools: remaining.iter().map(|later| &*later.pool).filter(|pool| *pool != stage.pool).collect(),
            has_inputs: !stage.inputs.is_empty(),
            needs_store: remaining.iter().any(files::needs_store),
            wanted_files: files::stored_inputs(spec, remaining, |name| files_of(earlier, name)),
        };
        Ok(self.store.enqueue(&new, &identity::of_stage(spec, stage)).await?)
    }

    async fn report(
        &self,
        uid: Uuid,
        object: &Object<AnalysisJob>,
        job: &AnalysisJob,
        rows: &[StageRow],
        setback: Option<String>,
    ) -> Result<Reported> {
        let limit =
            rows.last().and_then(|row| self.limits.bulletin(row.target.as_ref()?.uid).for_namespace(&row.namespace));
        let Some(status) = report::status(job, rows, limit, setback) else { return Ok(Reported::Later) };
        if job.status.as_ref() == Some(&status) {
            return Ok(Reported::Now);
        }
        let Some(has_news) = self.write(object, &status).await? else { return Ok(Reported::Gone) };
        if has_news {
            self.wakeups.jobs.wake(uid);
        }
        for report::Notable { is_grave, reason, note } in report::notable(job, &status) {
            let post = if is_grave { Reporter::warn::<AnalysisJob> } else { Reporter::tell::<AnalysisJob> };
            post(&self.reporter, job.meta(), &reason, &note);
        }
        Ok(Reported::Now)
    }

    /// Whether the reply shows that the job has changed otherwise too; nothing if the job is gone.
    async fn write(&self, object: &Object<AnalysisJob>, status: &AnalysisJobStatus) -> Result<Option<bool>> {
        let api = self.reporter.job_api(&object.namespace().unwrap_or_default());
        Ok(self.reporter.write_status(api, object, status).await?.map(|written| self.objects.jobs.written(written)))
    }

    /// Deletes a finished job when its time to live is up.
    async fn expire(&self, uid: Uuid, job: &Finished, version: i64) -> Result<Next> {
        match job.expires_at.map(|at| between(Timestamp::now(), at)) {
            Some(Duration::ZERO) => {}
            later => return Ok(Next::after(later)),
        }
        // The version too, since the time to live may just have been raised.
        let preconditions = Preconditions { uid: Some(uid.to_string()), resource_version: Some(version.to_string()) };
        let api = self.reporter.job_api(&job.namespace);
        self.reporter.may_write()?;
        match call(api.delete(&job.name, &DeleteParams::default().preconditions(preconditions))).await {
            Err(error) if code(&error) != Some(404) => Err(error),
            _ => Ok(Next::Idle),
        }
    }

    /// Ends the leases of a job that the cache lacks, once the API server confirms that it is gone.
    async fn end_vanished(&self, rows: &[StageRow]) -> Result<Next> {
        let held = rows.iter().find(|row| row.hold_end().is_some());
        let Some(row) = held.or(rows.last().filter(|row| row.closed_at.is_none())) else { return Ok(Next::Idle) };
        let live = call(self.reporter.job_api(&row.namespace).get_metadata_opt(&row.job)).await?;
        if live.is_some_and(|live| kubernetes::uid(&live) == Some(row.job_uid)) {
            return Ok(SOON);
        }
        let rows = match row.state {
            State::Ended if held.is_some() => self.store.end_hold(row).await?,
            State::Ended => self.store.close_job(row, row.outcome == Some(Outcome::SkipRest)).await?,
            _ => self.store.end_stage(row, &requests::deleted(), true).await?,
        };
        Ok(if rows.iter().all(StageRow::is_settled) { Next::Idle } else { Next::Again })
    }

    /// A job that has begun keeps what it has, since a newer controller may be able to read it.
    async fn refuse_unreadable(&self, object: &Object<AnalysisJob>, error: &str, rows: &[StageRow]) -> Result<Next> {
        let message = format!("cannot read this job ({error}); correct it in a new job");
        self.reporter.warn::<AnalysisJob>(object.meta(), Failure::InvalidSpec.name(), &message);
        if rows.is_empty() {
            self.write(object, &report::unreadable(object.meta(), &message)).await?;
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

fn files_of(rows: &[StageRow], stage: &str) -> Vec<File> {
    rows.iter().find(|row| row.name == stage).map(StageRow::stored_files).unwrap_or_default()
}

impl Turn<'_> {
    fn lease_id(self) -> Uuid {
        self.row.lease_id.unwrap_or_default()
    }

    /// Ends the stage, but first has its outputs read and its VM held, if that is wanted.
    async fn end(self, ending: &Ending) -> Result<Then> {
        let Self { jobs, job, rows, row } = self;
        let stage =
            job.spec.stages.get(rows.len() - 1).filter(|_| row.state == State::Running && row.verdict.is_none());
        if stage.is_some_and(|stage| plan::winds_up(job, stage, row, ending, jobs.library.bucket.is_some())) {
            return Ok(Then::Plan(jobs.store.wind_up(row, ending).await?));
        }
        crate::sync::lock(&jobs.stamped).remove(&self.lease_id());
        let closes = !plan::has_more(job, rows) || ending.outcome != Outcome::Succeeded;
        Ok(Then::Plan(jobs.store.end_stage(row, ending, closes).await?))
    }

    /// Whether the job, as it is by now, no longer wants what this step does. A stop still wants the outputs.
    fn is_called_off(self) -> bool {
        let Some(kept) = self.jobs.objects.jobs.kept(self.row.job_uid) else { return true };
        kept.object().is_some_and(|object| {
            object.0.as_ref().is_ok_and(|job| match self.row.state {
                State::Running => requests::cancel(job).is_some(),
                _ => requests::ending(job, self.rows.len() - 1, self.row).is_some(),
            })
        })
    }

    /// For a transfer, which may take minutes.
    async fn unless_cancelled(self, work: impl Future<Output = Result<Then>>) -> Result<Then> {
        let cancelled = async {
            while !self.is_called_off() {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        };
        tokio::select! { then = Box::pin(work) => then, () = cancelled => Ok(Then::Next(Next::Again)) }
    }
}
