//! The web view's server. It has the user's rights and no state of its own: `page/` draws what `views` works out.

mod assets;
mod downloads;
mod errors;
mod files;
mod fleet;
mod jobs;
mod report;
mod runs;
mod screens;
mod session_key;

pub use session_key::SessionKey;

use crate::api::is_name;
use crate::api::job::AnalysisJob;
use crate::api::pool::VmPool;
use crate::kubernetes::access::Access;
use crate::kubernetes::{call, list};
use crate::runtime::cache::{Cache, Object};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use errors::{Answer, HttpError, refused};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::api::{Api, ListParams};
use kube::core::DeserializeGuard;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::{Notify, SetOnce};

/// How often the jobs are listed for a user who may not watch them.
const RELIST: Duration = Duration::from_secs(2);

struct Ui {
    kube: kube::Client,
    access: Access,
    /// Whether only the kubeconfig's namespace is shown.
    one_namespace: SetOnce<bool>,
    jobs: Cache<AnalysisJob>,
    tickets: downloads::Tickets,
    last_report: report::Last,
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
    let ui = Arc::new(Ui {
        kube,
        access,
        one_namespace,
        jobs: Cache::default(),
        tickets: Default::default(),
        last_report: Default::default(),
    });
    let in_namespace = Router::new()
        .route("/profiles", get(jobs::profiles))
        .route("/rights", get(rights))
        .route("/jobs", post(jobs::submit))
        .route("/jobs/{job}", get(runs::show).post(jobs::act))
        .route("/jobs/{job}/report", get(report::sections))
        .route("/jobs/{job}/ticket", post(downloads::ticket))
        .route("/jobs/{job}/stages/{stage}/screenshot", get(screens::screenshot))
        .route("/jobs/{job}/stages/{stage}/console", get(screens::console))
        .route("/files/{sha256}", get(files::read).put(files::write))
        .route("/files/{sha256}/stored", get(files::is_stored))
        .route("/files/{sha256}/text", get(files::text));
    let api = Router::new()
        .route("/key", get(()))
        .route("/scope", get(scope))
        .route("/fleet", get(fleet::pools))
        .route("/history", get(fleet::history))
        .route("/pools/{pool}/sizing", get(fleet::sizing))
        .route("/jobs", get(jobs::search))
        .route("/samples/{sha256}", get(runs::of_sample))
        .nest("/namespaces/{namespace}", in_namespace);
    let routes = Router::new()
        .nest("/api", api.layer(middleware::from_fn_with_state(session_key.clone(), session_key::demand_secret)))
        .route("/downloads/{ticket}", get(downloads::redeem))
        .layer(middleware::map_response(errors::reword_rejection))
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

    /// Says which jobs are left out, so that nobody takes an empty list for the whole truth.
    async fn limit(&self) -> Answer<Option<String>> {
        Ok(self
            .namespace()
            .await?
            .map(|namespace| format!("This view is limited to namespace {namespace}, so it leaves out all others.")))
    }

    async fn follow_jobs(&self) {
        loop {
            let _ = self.watch_or_list_jobs().await;
            tokio::time::sleep(RELIST).await;
        }
    }

    async fn watch_or_list_jobs(&self) -> Answer<()> {
        let may_watch = self.may(self.namespace().await?, "watch", "sandpool.dev", "analysisjobs").await?;
        let (api, listed) = (self.shown_jobs().await?, Notify::new());
        tokio::select! {
            () = self.jobs.follow(api, |_| listed.notify_one()) => Ok(()),
            () = listed.notified(), if !may_watch => Ok(()),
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

    fn jobs_in(&self, namespace: &str) -> Answer<Api<AnalysisJob>> {
        Ok(Api::namespaced(self.kube.clone(), name(namespace)?))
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

async fn scope(ui: Shared) -> Json<Value> {
    Json(json!({"namespace": ui.access.namespace}))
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

/// Checks a name, since names go into the paths of requests that carry the user's rights.
fn name(text: &str) -> Answer<&str> {
    is_name(text)
        .then_some(text)
        .ok_or_else(|| refused("that is not a name that Kubernetes allows: lower-case letters, digits, - and ."))
}
