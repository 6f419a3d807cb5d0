//! Health, readiness and metrics.

use crate::runtime::metrics::Metrics;
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::{Router, routing::get};
use std::sync::Arc;
use tokio::sync::SetOnce;

/// How far a replica has come in starting, and whether it has been told to stop.
#[derive(Default)]
pub struct Progress {
    pub migrated: SetOnce<()>,
    pub serving: SetOnce<()>,
    pub stop: SetOnce<()>,
}

/// Serves the probes and metrics. A replica stays ready while the database is down, so that the webhook can say why
/// it refuses.
pub fn routes(metrics: Arc<Metrics>, progress: Arc<Progress>) -> Router {
    let readiness = async move || match (progress.migrated.initialized(), progress.serving.initialized()) {
        _ if progress.stop.initialized() => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
        (false, _) => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the database\n"),
        (_, false) => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the webhook's certificate\n"),
        _ => (StatusCode::OK, "ok\n"),
    };
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(async move || ([(CONTENT_TYPE, "text/plain; version=0.0.4")], metrics.encode())))
}
