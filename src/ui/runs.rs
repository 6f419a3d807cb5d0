//! One job's page, from the job or else from its lasting result, and the runs of one sample.

use super::{Answer, HttpError, Shared, Ui, name, parsed, refused};
use crate::api::job::AnalysisJob;
use crate::kubernetes::call;
use crate::model::digest::is_sha256;
use crate::model::run::Run;
use crate::store::runs::RunFilter;
use crate::views::why::{self, Explanation};
use crate::views::{account, actions, fleet, observed, outputs, report, runs, screens, timeline};
use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

const RUNS_PER_PAGE: usize = 50;

/// A namespace and a job's name.
pub type JobPath = Path<(String, String)>;

/// Tells apart the jobs that have had one name. The default is the latest.
#[derive(Deserialize)]
pub struct Which {
    uid: Option<Uuid>,
}

#[derive(Deserialize)]
pub struct Paging {
    skip: Option<u32>,
}

impl Ui {
    /// Returns a run, and its job if that still exists.
    pub(super) async fn run(
        &self,
        Path((namespace, job)): &JobPath,
        &Which { uid }: &Which,
    ) -> Answer<(Run, Option<AnalysisJob>)> {
        let found = call(self.jobs_in(namespace)?.get_opt(name(job)?)).await?;
        if let Some(job) = found.filter(|job| uid.is_none_or(|uid| job.uid() == Some(uid.to_string()))) {
            return Ok((Run::of(&job), Some(job)));
        }
        let filter = RunFilter { uid, job: uid.is_none().then(|| job.clone()), ..RunFilter::default() };
        let run = runs::matching(&self.access, Some(namespace), &filter).await?.into_iter().next();
        let absent = match uid {
            Some(_) => format!("this job \"{job}\" has been deleted, and history has no run of it"),
            None => format!("namespace {namespace} has no job \"{job}\", and history has no run of it"),
        };
        Ok((run.ok_or(HttpError(StatusCode::NOT_FOUND, absent))?, None))
    }

    async fn explain(&self, job: &AnalysisJob) -> Answer<Explanation> {
        let (mut pools, mut others) = (None, None);
        if why::is_queued(job) {
            pools = self.pools().await.ok();
            let is_whole_queue =
                |shown| Some(shown) == job.metadata.namespace.as_deref() && why::has_own_queue(job, pools.as_deref());
            others = self.namespace().await?.is_none_or(is_whole_queue).then(|| self.known_jobs()).flatten();
        }
        let stale = if job.is_finished() { None } else { self.access.staleness().await };
        let others = others.as_ref().map(|others| Vec::from_iter(parsed(others)));
        Ok(why::explain(job, pools.as_deref(), others.as_deref()).marked_stale(stale))
    }
}

pub async fn show(ui: Shared, path: JobPath, Query(which): Query<Which>) -> Answer<Json<Value>> {
    let (run, job) = ui.run(&path, &which).await?;
    let why = match &job {
        Some(job) => ui.explain(job).await?,
        None => Explanation::of_deleted(&run),
    };
    let actions = job.iter().flat_map(|job| {
        actions::open_to(job).into_iter().map(|action| json!({"effect": action.effect(job), "action": action}))
    });
    let has_report = run.erased.is_none() && report::examining_stage(&run).is_some();
    Ok(Json(json!({
        "uid": run.uid,
        "now": (!run.is_finished()).then(Timestamp::now),
        "sample": run.sample,
        "erased": run.erased.as_ref().map(ToString::to_string),
        "profile": run.profile,
        "templates": account::templates(&run),
        "start": account::start(&run),
        "hasStarted": observed::has_started(&run),
        "accounts": if run.erased.is_none() { account::of(&run) } else { Vec::new() },
        "gaps": outputs::gaps(&run),
        "report": has_report.then(|| match report::find(&run) {
            Ok(found) => json!({"sha256": found.file.sha256}),
            Err(why) => json!({"absence": format!("there is no report: {why}")}),
        }),
        "stale": why.stale.as_deref().map(fleet::stale_warning),
        "place": why.queue.as_ref().map(|place| format!("{place} in the queue")),
        "why": why,
        "stages": Vec::from_iter(run.shown_stages()),
        "timelines": Vec::from_iter(run.shown_stages().map(timeline::of)),
        "screens": job.as_ref().map_or_else(|| screens::of_deleted(&run), screens::of),
        "actions": Value::from_iter(actions),
    })))
}

pub async fn of_sample(
    ui: Shared,
    Path(sha256): Path<String>,
    Query(Paging { skip }): Query<Paging>,
) -> Answer<Json<Value>> {
    if !is_sha256(&sha256.to_lowercase()) {
        return Err(refused("a sample's page needs its whole SHA-256; History searches by a part"));
    }
    let filter = RunFilter { sample: Some(sha256), skip, ..RunFilter::default() };
    let runs = runs::matching(&ui.access, ui.namespace().await?, &filter).await?;
    let describe = |run: &Run| {
        let seen = observed::stages_of_note(run).into_iter().map(|shown| observed::in_one_line(&shown.observed));
        json!({
            "uid": run.uid, "namespace": run.namespace, "job": run.job, "name": run.sample_name(), "profile": run.profile,
            "templates": account::templates(run), "startTime": run.start_time, "phase": run.phase, "result": run.result(),
            "observed": run.erased.as_ref().map_or_else(|| Vec::from_iter(seen).join("; "), ToString::to_string),
        })
    };
    Ok(Json(json!({
        "runs": Value::from_iter(runs.iter().take(RUNS_PER_PAGE).map(describe)),
        "older": (runs.len() > RUNS_PER_PAGE).then(|| skip.unwrap_or_default() as usize + RUNS_PER_PAGE),
        "limit": ui.limit().await?,
    })))
}
