//! The access API: the only way to files, guests, screens and history. Kubernetes has authenticated and authorised each request by
//! its path, so a path is never normalised, and only the API server may call.
//!
//! An APIService that is down blocks the deletion of every namespace. So discovery depends on nothing, and no resource
//! offers `delete`.

mod adoptions;
pub mod callers;
mod exec;
mod files;
mod health;
mod leases;
mod pools;
mod runs;
mod screens;

#[cfg(any(test, fuzzing))]
pub use files::byte_range;

use crate::api::{ACCESS, is_name};
use crate::file_store::FileStore;
use crate::fleet::budget::Budget;
use crate::fleet::connections::Connections;
use crate::namespaces::Namespaces;
use crate::runtime::metrics::Metrics;
use crate::store::history::ExternalWriter;
use crate::store::{self, Reader};
use axum::extract::{RawQuery, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::sync::Arc;

#[derive(Clone)]
pub struct Access {
    pub kube: kube::Client,
    pub file_store: FileStore,
    pub namespaces: Namespaces,
    pub reader: Reader,
    pub external_writer: ExternalWriter,
    /// This replica's own connections to Proxmox, for screenshots, consoles and calls.
    pub connections: Arc<Connections>,
    pub budget: Arc<Budget>,
    pub metrics: Arc<Metrics>,
}

impl Access {
    pub fn routes(self) -> Router {
        let at = |path: &str| format!("{ACCESS}{path}");
        let file_routes = get(files::read).head(files::head).put(files::write);
        Router::new()
            .route(ACCESS, get(discover))
            .route(&at("/namespaces/{namespace}/files/{sha256}/proxy"), file_routes)
            .route(&at("/namespaces/{namespace}/analysisjobs/{job}/screenshot"), get(screens::screenshot))
            .route(&at("/namespaces/{namespace}/analysisjobs/{job}/console"), get(screens::console))
            .route(&at("/namespaces/{namespace}/analysisjobs/{job}/exec"), post(exec::exec))
            .route(&at("/runs"), get(runs::list))
            .route(&at("/namespaces/{namespace}/runs"), get(runs::list))
            .route(&at("/namespaces/{namespace}/usablepools"), get(pools::usable))
            .route(&at("/namespaces/{namespace}/erasures/{sha256}"), get(runs::traces).post(runs::erase))
            .route(&at("/leaserecords"), get(leases::records))
            .route(&at("/namespaces/{namespace}/leaserecords"), get(leases::records))
            .route(&at("/vmpools/{pool}/slots"), get(leases::slots))
            .route(&at("/vmpools/{pool}/sizing"), get(leases::sizing))
            .route(&at("/vmpools/{pool}/release"), post(leases::release))
            .route(&at("/adoptions/{namespace}"), post(adoptions::adopt))
            .fallback(async || Refusal(StatusCode::NOT_FOUND, "the access API has no such path".into()))
            .with_state(self)
    }

    /// Checks a namespace's name, and makes sure that it stands for the namespace in which the caller has rights.
    async fn namespace<'a>(&self, text: &'a str) -> Answer<&'a str> {
        self.namespaces.bind(name(text)?).await.map_err(unavailable)?;
        Ok(text)
    }
}

/// Answers API discovery. Every user may read this path, so `?health=true` needs no role.
async fn discover(State(access): State<Access>, RawQuery(query): RawQuery) -> Json<Value> {
    let mut answer = discovery();
    if query.as_deref() == Some("health=true") {
        answer["stale"] = health::staleness(&access).await.into();
    }
    Json(answer)
}

fn discovery() -> Value {
    let resources = [
        ("leaserecords", "LeaseRecord", true, &["list"][..]),
        ("runs", "Run", true, &["list"]),
        ("usablepools", "UsablePool", true, &["list"]),
        ("erasures", "Erasure", true, &["get", "create"]),
        ("analysisjobs/exec", "Call", true, &["create"]),
        ("files/proxy", "File", true, &["get", "update"]),
        ("analysisjobs/screenshot", "Screenshot", true, &["get"]),
        ("analysisjobs/console", "Console", true, &["get"]),
        ("vmpools/slots", "SlotList", false, &["get"]),
        ("vmpools/sizing", "Sizing", false, &["get"]),
        ("vmpools/release", "Release", false, &["create"]),
        ("adoptions", "Adoption", false, &["create"]),
    ];
    let resources = resources.map(|(name, kind, namespaced, verbs)| {
        json!({"name": name, "singularName": "", "kind": kind, "namespaced": namespaced, "verbs": verbs})
    });
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": group_version(), "resources": resources})
}

fn group_version() -> &'static str {
    ACCESS.trim_start_matches("/apis/")
}

/// An answer in the form that kubectl shows as an error.
struct Refusal(StatusCode, String);

type Answer<T> = Result<T, Refusal>;

fn bad_request(why: impl std::fmt::Display) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, why.to_string())
}

fn unavailable(error: anyhow::Error) -> Refusal {
    error
        .downcast::<store::Error>()
        .map_or_else(|error| Refusal(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")), Into::into)
}

fn name(text: &str) -> Answer<&str> {
    is_name(text).then_some(text).ok_or_else(|| bad_request("that is not a name that Kubernetes allows"))
}

fn parse<T: DeserializeOwned>(RawQuery(query): &RawQuery) -> Answer<T> {
    serde_urlencoded::from_str(query.as_deref().unwrap_or_default())
        .map_err(|error| bad_request(format!("cannot read the query: {error}")))
}

fn is_dry_run(query: &RawQuery) -> Answer<bool> {
    Ok(parse::<HashMap<String, String>>(query)?.contains_key("dryRun"))
}

/// Returns the user whom the API server has authenticated.
fn caller(headers: &HeaderMap) -> String {
    headers.get("x-remote-user").map_or("unknown".into(), |user| String::from_utf8_lossy(user.as_bytes()).into())
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self(code, message) = self;
        let reason = code.canonical_reason().unwrap_or_default().replace(' ', "");
        let status = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason, "message": message});
        (code, Json(status)).into_response()
    }
}

impl From<store::Error> for Refusal {
    fn from(error: store::Error) -> Self {
        tracing::warn!("the access API cannot answer: {error}");
        if error.is_unreadable() {
            // Clients try again after any 5xx, which would not help.
            let why = "sandpool cannot read a row of its database; ask its operator to see the controller's log";
            return Self(StatusCode::FAILED_DEPENDENCY, why.into());
        }
        Self(StatusCode::SERVICE_UNAVAILABLE, "sandpool's database cannot be used just now; try again".into())
    }
}
