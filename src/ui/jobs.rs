//! Finding, making and ending jobs.

use super::runs::JobPath;
use super::{Answer, HttpError, Shared, name, parsed, refused};
use crate::api::containment::LONGEST_HOLD;
use crate::api::profile::AnalysisProfile;
use crate::kubernetes::{annotate, call, list};
use crate::model::finish;
use crate::views::actions::{self, Action};
use crate::views::search::Search;
use crate::views::submission::JobTemplate;
use crate::views::{fleet, hold_request};
use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use kube::ResourceExt;
use kube::api::Api;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

const JOBS_PER_PAGE: usize = 50;

#[derive(Deserialize)]
pub struct Submission {
    profile: String,
    name: String,
    sha256: String,
}

#[derive(Deserialize)]
pub struct ActionRequest {
    uid: String,
    action: Action,
    /// The length of a hold.
    seconds: u32,
}

/// Returns a page of matching jobs, which is null while the jobs are still being listed.
pub async fn search(ui: Shared, Query(search): Query<Search>) -> Answer<Json<Value>> {
    ui.check_watch().await?;
    let stale = ui.access.staleness().await.as_deref().map(fleet::stale_warning);
    let found = ui.known_jobs().map(|jobs| search.among(parsed(&jobs), JOBS_PER_PAGE));
    Ok(Json(json!({"found": found, "stale": stale, "limit": ui.limit().await?})))
}

pub async fn act(ui: Shared, Path((namespace, job)): JobPath, Json(asked): Json<ActionRequest>) -> Answer<Json<()>> {
    let api = ui.jobs_in(&namespace)?;
    let job = call(api.get(name(&job)?)).await?;
    if job.uid() != Some(asked.uid) || !actions::open_to(&job).contains(&asked.action) {
        return Err(HttpError(StatusCode::CONFLICT, "the job has moved on, and nothing was done; look again".into()));
    }
    let hold = async |stage: &str, seconds: u32| {
        let request = hold_request::request(&job, Some(stage), Duration::from_secs(seconds.into())).map_err(refused)?;
        request.check(&ui.kube, &ui.access, &namespace).await.map_err(refused)?;
        Answer::Ok(annotate(&api, &job, &[(&request.key, &request.seconds.to_string())]).await?)
    };
    match &asked.action {
        Action::Cancel { stage } => actions::end(&ui.kube, &job, stage, finish::RELEASED).await?,
        Action::Stop { stage } => actions::end(&ui.kube, &job, stage, finish::STOPPED).await?,
        Action::Release { stage } => hold(stage, 0).await?,
        Action::Hold { stage } | Action::Retime { stage } => {
            hold(stage, asked.seconds.clamp(1, LONGEST_HOLD.unsigned_abs())).await?
        }
    };
    Ok(Json(()))
}

/// Lists a namespace's profiles, each with the reason, if there is one, why none of its jobs could run.
pub async fn profiles(ui: Shared, Path(namespace): Path<String>) -> Answer<Json<Value>> {
    let profiles: Vec<AnalysisProfile> =
        list(Api::namespaced(ui.kube.clone(), name(&namespace)?), Default::default()).await?;
    let pools = ui.pools().await.ok();
    let describe = |profile: &AnalysisProfile| {
        let checked = JobTemplate::of(&profile.spec)
            .and_then(|template| pools.as_ref().map(|pools| template.check(pools)).transpose());
        let fault = checked.err().map(|error| error.to_string());
        json!({"name": profile.name_any(), "description": profile.spec.description, "fault": fault})
    };
    Ok(Json(profiles.iter().map(describe).collect()))
}

/// Creates the job for an uploaded file, and returns its name.
pub async fn submit(ui: Shared, Path(namespace): Path<String>, Json(file): Json<Submission>) -> Answer<Json<String>> {
    let profiles = Api::<AnalysisProfile>::namespaced(ui.kube.clone(), name(&namespace)?);
    let template = JobTemplate::of_profile(&call(profiles.get(name(&file.profile)?)).await?).map_err(refused)?;
    let job = template.job(&namespace, &file.name, &file.sha256, None);
    Ok(Json(call(ui.jobs_in(&namespace)?.create(&Default::default(), &job)).await?.name_any()))
}
