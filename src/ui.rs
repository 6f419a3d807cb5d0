//! The web view's server. It has the user's rights and no state of its own: `page/` draws what `views` works out.

mod assets;
mod files;
mod fleet;
mod jobs;
mod session_key;

pub use session_key::SessionKey;

use crate::api::is_name;
use crate::api::job::AnalysisJob;
use crate::api::pool::VmPool;
use crate::kubernetes::access::Access;
use crate::kubernetes::{call, code, list};
use crate::runtime::cache::{Cache, Object};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::api::{Api, ListParams};
use kube::core::DeserializeGuard;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::SetOnce;

struct Ui {
    kube: kube::Client,
    access: Access,
    /// Whether only the kubeconfig's namespace is shown.
    one_namespace: SetOnce<bool>,
    jobs: Cache<AnalysisJob>,
    tickets: files::Tickets,
}

type Shared = axum::extract::State<Arc<Ui>>;

pub async fn serve(
    listener: TcpListener,
    session_key: SessionKey,
    kube: kube::Client,
    access: Access,
    one_namespace: bool,
) -> anyhow::Result<()> {
    let one_namespace = SetOnce::new_with(one_namespace.then_some(true));
    let ui = Arc::new(Ui { kube, access, one_namespace, jobs: Cache::default(), tickets: Default::default() });
    let in_namespace = Router::new()
        .route("/profiles", get(jobs::profiles))
        .route("/rights", get(rights))
        .route("/jobs", post(jobs::submit))
        .route("/jobs/{job}", get(jobs::show).post(jobs::act))
        .route("/jobs/{job}/screenshot", get(jobs::screenshot))
        .route("/jobs/{job}/console", get(jobs::console))
        .route("/files/{sha256}", get(files::read).put(files::write))
        .route("/files/{sha256}/stored", get(files::is_stored))
        .route("/files/{sha256}/ticket", post(files::ticket));
    let api = Router::new()
        .route("/key", get(()))
        .route("/scope", get(scope))
        .route("/fleet", get(fleet::pools))
        .route("/history", get(fleet::history))
        .route("/pools/{pool}/sizing", get(fleet::sizing))
        .route("/jobs", get(jobs::search))
        .nest("/namespaces/{namespace}", in_namespace);
    let routes = Router::new()
        .nest("/api", api.layer(middleware::from_fn_with_state(session_key.clone(), session_key::demand_secret)))
        .route("/downloads/{ticket}", get(files::redeem))
        .merge(assets::routes())
        .layer(middleware::from_fn_with_state(session_key, session_key::check_origin))
        .with_state(ui.clone());
    tokio::select! {
        served = axum::serve(listener, routes).into_future() => Ok(served?),
        () = ui.follow_jobs() => Ok(()),
    }
}

impl Ui {
    /// Returns the one namespace that is shown, or `None` if all are.
    async fn namespace(&self) -> Answer<Option<&str>> {
        if !self.one_namespace.initialized() {
            let _ = self.one_namespace.set(!self.may(None, "watch", "sandpool.dev", "analysisjobs").await?);
        }
        Ok((self.one_namespace.get() == Some(&true)).then_some(&self.access.namespace))
    }

    async fn shown_jobs(&self) -> Answer<Api<DeserializeGuard<AnalysisJob>>> {
        let api = if self.namespace().await?.is_some() { Api::default_namespaced } else { Api::all };
        Ok(api(self.kube.clone()))
    }

    async fn follow_jobs(&self) {
        loop {
            match self.shown_jobs().await {
                Ok(api) => self.jobs.follow(api, drop).await,
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    /// Returns the cached jobs, or `None` until they have been listed.
    fn known_jobs(&self) -> Option<Vec<Object<AnalysisJob>>> {
        self.jobs.is_listed().then(|| self.jobs.all().into_iter().map(|(_, job)| job).collect())
    }

    /// Fails with the reason why the jobs are not being watched. A watch hides its errors, so this asks with a list.
    async fn check_watch(&self) -> Answer<()> {
        if !self.jobs.is_watching() {
            call(self.shown_jobs().await?.list_metadata(&ListParams::default().limit(1))).await?;
        }
        Ok(())
    }

    async fn pools(&self) -> anyhow::Result<Vec<VmPool>> {
        list(Api::all(self.kube.clone()), ListParams::default()).await
    }

    async fn may(&self, namespace: Option<&str>, verb: &str, group: &str, resource: &str) -> Answer<bool> {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let asked = json!({"namespace": namespace, "verb": verb, "group": group, "resource": resource, "subresource": subresource});
        let review: SelfSubjectAccessReview =
            serde_json::from_value(json!({"spec": {"resourceAttributes": asked}})).map_err(refused)?;
        let review = call(Api::all(self.kube.clone()).create(&Default::default(), &review)).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}

fn parsed(jobs: &[Object<AnalysisJob>]) -> impl Iterator<Item = &AnalysisJob> {
    jobs.iter().filter_map(|job| job.0.as_ref().ok())
}

async fn scope(ui: Shared) -> Answer<Json<Value>> {
    Ok(Json(json!({"namespace": ui.access.namespace, "showsAll": ui.namespace().await?.is_none()})))
}

/// Returns the user's rights, only for greying out buttons. Kubernetes still judges each request.
async fn rights(ui: Shared, axum::extract::Path(namespace): axum::extract::Path<String>) -> Answer<Json<Value>> {
    let (namespace, mut rights) = (name(&namespace)?, json!({}));
    for (right, verb, group, resource) in [
        ("create", "create", "sandpool.dev", "analysisjobs"),
        ("annotate", "patch", "sandpool.dev", "analysisjobs"),
        ("upload", "update", "access.sandpool.dev", "files/proxy"),
        ("download", "get", "access.sandpool.dev", "files/proxy"),
        ("screenshot", "get", "access.sandpool.dev", "analysisjobs/screenshot"),
        ("console", "get", "access.sandpool.dev", "analysisjobs/console"),
    ] {
        rights[right] = ui.may(Some(namespace), verb, group, resource).await?.into();
    }
    Ok(Json(rights))
}

struct HttpError(StatusCode, String);

type Answer<T> = Result<T, HttpError>;

fn refused(why: impl std::fmt::Display) -> HttpError {
    HttpError(StatusCode::BAD_REQUEST, why.to_string())
}

/// Checks a name, since names go into the paths of requests that carry the user's rights.
fn name(text: &str) -> Answer<&str> {
    is_name(text)
        .then_some(text)
        .ok_or_else(|| refused("that is not a name that Kubernetes allows: lower-case letters, digits, - and ."))
}

impl From<anyhow::Error> for HttpError {
    /// Passes on Kubernetes' status, except 401, which tells the page that it lacks the session key.
    fn from(error: anyhow::Error) -> Self {
        let code = code(&error).filter(|code| *code != 401).and_then(|code| StatusCode::from_u16(code).ok());
        Self(code.unwrap_or(StatusCode::BAD_GATEWAY), format!("{error:#}"))
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}
