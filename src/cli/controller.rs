//! `sandpool controller`

use super::options::{Cluster, DatabaseUrl};
use crate::admission::Webhook;
use crate::controller::{Controller, metrics::Metrics};
use anyhow::{Context, Result};
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::{Router, routing::get};
use clap::value_parser;
use std::io::IsTerminal;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::SetOnce;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

/// Run the controller and its admission webhook
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  DATABASE_URL=postgres://sandpool@localhost/sandpool sandpool controller --namespace sandpool"
)]
pub struct Arguments {
    #[command(flatten)]
    database: DatabaseUrl,
    /// Where the pools' Secrets are [default: the kubeconfig's or the pod's]
    #[arg(long, short, env = "SANDPOOL_NAMESPACE")]
    namespace: Option<String>,
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, env = "SANDPOOL_HTTP_ADDR", default_value = "127.0.0.1:8080")]
    http_addr: SocketAddr,
    /// Where to serve the webhook
    #[arg(long, env = "SANDPOOL_WEBHOOK_ADDR", default_value = "127.0.0.1:9443")]
    webhook_addr: SocketAddr,
    /// The ValidatingWebhookConfiguration to keep a certificate for; without one, no webhook is served
    #[arg(long, env = "SANDPOOL_WEBHOOK_CONFIGURATION")]
    webhook_configuration: Option<String>,
    /// How often each pool is compared with Proxmox
    #[arg(long, env = "SANDPOOL_RESYNC_SECONDS", default_value_t = 10, value_parser = value_parser!(u64).range(1..=3600))]
    resync_seconds: u64,
    /// How long a vmid is held back after a clone whose reply was lost
    #[arg(long, env = "SANDPOOL_CLONE_SETTLE_SECONDS", default_value_t = 60, value_parser = value_parser!(u64).range(1..=3600))]
    clone_settle_seconds: u64,
    /// How long history is kept, and an analysisId is replayed
    #[arg(long, env = "SANDPOOL_HISTORY_DAYS", default_value_t = 90, value_parser = value_parser!(i32).range(1..=36_500))]
    history_days: i32,
    #[arg(long, env = "SANDPOOL_LOG_FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
    /// error, warn, info or debug
    #[arg(long, env = "SANDPOOL_LOG_LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

#[derive(Default)]
struct Progress {
    migrated: SetOnce<()>,
    serving: SetOnce<()>,
    stop: SetOnce<()>,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    start_logging(&arguments);
    let database = arguments.database.open()?;
    let kube = cluster.connect().await?;
    let controller = Controller {
        namespace: arguments.namespace.unwrap_or(kube.default_namespace().into()),
        kube,
        database,
        metrics: Arc::new(Metrics::new()),
        commands: Arc::default(),
        resync: Duration::from_secs(arguments.resync_seconds),
        clone_settle: Duration::from_secs(arguments.clone_settle_seconds),
        retention_days: arguments.history_days,
    };
    let progress = Arc::new(Progress::default());
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let probes = tokio::net::TcpListener::from_std(listen(arguments.http_addr, "--http-addr")?)?;
    tokio::spawn(axum::serve(probes, routes(controller.metrics.clone(), progress.clone())).into_future());

    let webhook = async {
        let Some(configuration) = arguments.webhook_configuration else {
            tracing::warn!(
                "no --webhook-configuration: an overlapping pool is not refused, but stalls after it is stored"
            );
            let _ = progress.serving.set(());
            return Ok(());
        };
        let Controller { kube, namespace, database, resync, .. } = controller.clone();
        let webhook = Webhook { kube, store: database.store(), namespace, configuration, interval: resync };
        webhook.serve(listen(arguments.webhook_addr, "--webhook-addr")?, &progress.serving, &progress.stop).await
    };
    let signalled = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
        Ok(progress.stop.set(())?)
    };
    tokio::try_join!(controller.run(&progress.migrated, &progress.stop), webhook, signalled).map(drop)
}

/// Only our own lines: a library's debug output could hold a request, and with it a Secret.
fn start_logging(arguments: &Arguments) {
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let format = match &*arguments.log_format {
        "json" => format.json().flatten_event(true).boxed(),
        _ => format.with_ansi(std::io::stderr().is_terminal()).boxed(),
    };
    tracing_subscriber::registry()
        .with(format)
        .with(Targets::new().with_target("sandpool", arguments.log_level))
        .init();
}

fn listen(addr: SocketAddr, flag: &str) -> Result<TcpListener> {
    let listener =
        TcpListener::bind(addr).with_context(|| format!("cannot listen on {addr}; choose another {flag}"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// A replica stays ready while the database is down, so that the webhook can say why it refuses.
fn routes(metrics: Arc<Metrics>, progress: Arc<Progress>) -> Router {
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
