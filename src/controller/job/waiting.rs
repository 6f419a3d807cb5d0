//! Waiting: the stage is in its pool's queue, until the scheduler grants it a lease or it replays an earlier run.

use super::step::{Current, Plan, files_of};
use super::{Reconciler, interruption, queue_entry};
use crate::api::job::{AnalysisJob, Stage};
use crate::model::reasons::{Failure, Wait};
use crate::model::run::Outline;
use crate::model::timing::{Poll, between};
use crate::model::{disks, files, identity, needs};
use crate::runtime::cache::version;
use crate::store::phases::{Ending, Rows, StageRow, Waiting};
use crate::store::stages::NewStage;
use anyhow::Result;
use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use std::time::Duration;
use uuid::Uuid;

const SLOW_POLL: Poll = Poll { fraction: 8, millis: 250..=10_000 };

/// End the stage with a copy of the record of the stage that has this id.
#[derive(Debug)]
pub struct Replay(pub i64);

/// A stage that another job has run under the same `analysisId` and attempt is never run again.
pub fn plan_replay(waiting: &Waiting) -> Option<Plan<Replay>> {
    let run = waiting.earlier_run.as_ref()?;
    if !run.is_alike {
        let message =
            format!("job \"{}\" ran this analysisId and attempt with another sample or stage; raise attempt", run.job);
        return Some(Plan::End(Ending::failure(Failure::InvalidSpec, message)));
    }
    run.has_ended.then_some(Plan::Take(Replay(run.id)))
}

pub fn plan(stage: Current, waiting: &Waiting) -> Plan<Replay> {
    match queue_entry::check(stage, &waiting.entry) {
        None if waiting.deferral == waiting.due_deferral => {}
        None | Some(Plan::Requeue(_)) => return Plan::Requeue(waiting.due_deferral),
        Some(plan) => return plan,
    }
    // Nothing announces the end of another job's lease, an upload to another replica, the file store's return, or a
    // later stage's pool.
    let slow_poll = SLOW_POLL.pause(between(stage.row.queued_at, stage.row.now));
    let poll = match waiting.deferral {
        Some(Wait::AnalysisBusy) => Some(Duration::from_secs(1)),
        Some(
            Wait::InputMissing
            | Wait::FilesUnavailable
            | Wait::FilesNotConfigured
            | Wait::DisksUnreachable
            | Wait::GatewayUnavailable,
        ) => Some(slow_poll),
        _ => waiting.closed_pool.as_ref().map(|_| slow_poll),
    };
    Plan::Wait(queue_entry::time_left(stage, &waiting.entry).into_iter().chain(poll).min())
}

impl Reconciler {
    /// Queues the stage at this position, with all that the scheduler must know of it and of the later ones.
    pub(super) async fn enqueue(
        &self,
        uid: Uuid,
        job: &AnalysisJob,
        earlier: &[StageRow],
        position: usize,
    ) -> Result<Rows> {
        let spec = &job.spec;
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
            needs_agent: needs::needs_agent(stage),
            tries_left: spec.backoff_limit,
            needs: needs::needs(spec, position),
            later_pools: remaining
                .iter()
                .flat_map(Stage::pools)
                .map(String::as_str)
                .filter(|pool| *pool != stage.pool)
                .collect(),
            has_inputs: stage.has_disc(),
            needs_file_store: remaining.iter().any(files::needs_file_store),
            wanted_files: files::stored_inputs(spec, remaining, |name| files_of(earlier, name)),
            readers: disks::readers(&spec.stages, position),
            claims: disks::is_read(&stage.name, remaining).then(|| disks::claims(&spec.stages)),
            is_continuing: earlier
                .iter()
                .filter_map(StageRow::ended)
                .any(|ended| ended.kept || ended.stopped.is_some()),
            retains_vm: stage.keep || disks::is_read(&stage.name, remaining),
            gateway_pool: stage.gateway.as_ref().map(|gateway| &*gateway.pool),
            may_take_spare: !interruption::is_due(job, position),
            profile: spec.profile.as_deref(),
            outline: spec.stages.iter().filter(|_| position == 0).map(Outline::of).collect(),
        };
        self.ctx.file_store.right_of_way.claim();
        let rows = self.ctx.store.enqueue(&new, &identity::of_stage(spec, stage)).await?;
        if let Some(lease) = rows.last().and_then(StageRow::lease) {
            self.ctx.fleet.forecasts.job_served(&lease.pool);
        }
        Ok(rows)
    }
}
