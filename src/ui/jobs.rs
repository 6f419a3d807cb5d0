//! Finding, showing, making and ending jobs, and their screens.

use super::{Answer, HttpError, Shared, Ui, name, parsed, refused};
use crate::api::containment::{LONGEST_HOLD, hold_annotation};
use crate::api::job::{AnalysisJob, finish_annotation};
use crate::api::profile::AnalysisProfile;
use crate::kubernetes::{annotate, call, list};
use crate::model::finish;
use crate::views::actions::{self, Action};
use crate::views::search::{Found, Search};
use crate::views::submission::JobTemplate;
use crate::views::{fleet, hold_request, timeline, why};
use crate::wire::{rfb, websocket::Offer};
use axum::Json;
use axum::extract::{Path, Query, Request};
use axum::http::StatusCode;
use axum::response::Response;
use kube::ResourceExt;
use kube::api::Api;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

const JOBS_PER_PAGE: usize = 50;

type JobPath = Path<(String, String)>;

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

impl Ui {
    fn jobs_in(&self, namespace: &str) -> Answer<Api<AnalysisJob>> {
        Ok(Api::namespaced(self.kube.clone(), name(namespace)?))
    }
}

/// Returns a page of matching jobs, or null while the jobs are still being listed.
pub async fn search(ui: Shared, Query(search): Query<Search>) -> Answer<Json<Option<Found>>> {
    ui.check_watch().await?;
    Ok(Json(ui.known_jobs().map(|jobs| search.among(parsed(&jobs), JOBS_PER_PAGE))))
}

pub async fn show(ui: Shared, Path((namespace, job)): JobPath) -> Answer<Json<Value>> {
    let job = call(ui.jobs_in(&namespace)?.get(name(&job)?)).await?;
    let (mut pools, mut others) = (None, None);
    if why::is_queued(&job) {
        pools = ui.pools().await.ok();
        let shown = ui.namespace().await?;
        let sees_the_queue = shown.is_none_or(|shown| shown == namespace && why::has_own_queue(&job, pools.as_deref()));
        others = ui.known_jobs().filter(|_| sees_the_queue);
    }
    let others = others.as_ref().map(|others| Vec::from_iter(parsed(others)));
    let stages = job.status.as_ref().map_or(&[][..], |status| &status.stages);
    Ok(Json(json!({
        "uid": job.uid(),
        "sample": job.spec.sample,
        "why": why::explain(&job, pools.as_deref(), others.as_deref()),
        "stages": stages,
        "timelines": Vec::from_iter(stages.iter().map(timeline::of)),
        "hasScreen": fleet::live_leases(&job).iter().any(|lease| lease.vmid.is_some() && !stages.iter().any(|shown| shown.stopped && shown.name == lease.stage)),
        "actions": actions::open_to(&job),
    })))
}

pub async fn act(ui: Shared, Path((namespace, job)): JobPath, Json(asked): Json<ActionRequest>) -> Answer<Json<()>> {
    let api = ui.jobs_in(&namespace)?;
    let job = call(api.get(name(&job)?)).await?;
    if job.uid() != Some(asked.uid) || !actions::open_to(&job).contains(&asked.action) {
        return Err(HttpError(StatusCode::CONFLICT, "the job has moved on, and nothing was done; look again".into()));
    }
    let (key, value) = match &asked.action {
        Action::Cancel { stage } => (finish_annotation(stage), finish::RELEASED.into()),
        Action::Stop { stage } => (finish_annotation(stage), finish::STOPPED.into()),
        Action::Release { stage } => (hold_annotation(stage), "0".into()),
        Action::Hold { stage } | Action::Retime { stage } => {
            let length = Duration::from_secs(asked.seconds.clamp(1, LONGEST_HOLD.unsigned_abs()).into());
            let request = hold_request::request(&job, Some(stage), length).map_err(refused)?;
            if let Ok(pools) = ui.pools().await {
                request.check(&pools).map_err(refused)?;
            }
            (request.key, request.seconds.to_string())
        }
    };
    annotate(&api, &job, &key, &value).await?;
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

pub async fn screenshot(ui: Shared, Path((namespace, job)): JobPath) -> Answer<bytes::Bytes> {
    Ok(ui.access.screenshot(name(&namespace)?, name(&job)?, None).await?)
}

/// Relays a VM's console. A browser tells a page nothing about a refused WebSocket, so a refusal is sent inside the
/// WebSocket, as a VNC error.
pub async fn console(ui: Shared, Path((namespace, job)): JobPath, mut request: Request) -> Answer<Response> {
    let offer = Offer::of(&mut request).ok_or_else(|| refused("a console is a WebSocket"))?;
    let display = ui.access.console(name(&namespace)?, name(&job)?, None).await;
    Ok(offer.accept(async move |mut viewer| match display {
        Ok(mut display) => {
            rfb::admit(&mut viewer, None).await?;
            rfb::relay(&mut viewer, &mut display).await
        }
        Err(error) => rfb::turn_away(&mut viewer, &error.to_string()).await,
    }))
}
