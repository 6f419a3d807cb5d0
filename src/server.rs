//! The wiring of `sandpool controller`: the servers of every replica, and the loops of the one that leads.

use crate::bucket::Bucket;
use crate::controller::{Controller, Timers};
use crate::file_store::FileStore;
use crate::fleet::connections::Connections;
use crate::http::access::{Access, callers::Callers};
use crate::http::certificate::{Issuer, Registration, TlsServer};
use crate::http::probes::{self, Progress};
use crate::http::webhook::Webhook;
use crate::namespaces::Namespaces;
use crate::runtime::leadership::{ApiServerProbe, Election};
use crate::runtime::metrics::Metrics;
use crate::store::Database;
use anyhow::{Context, Result};
use clap::value_parser;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{SetOnce, oneshot};

#[derive(clap::Args)]
pub struct Settings {
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, env = "SANDPOOL_HTTP_ADDR", default_value = "127.0.0.1:8080")]
    http_addr: SocketAddr,
    /// Where to serve the webhook
    #[arg(long, env = "SANDPOOL_WEBHOOK_ADDR", default_value = "127.0.0.1:9443")]
    webhook_addr: SocketAddr,
    /// The ValidatingWebhookConfiguration to keep a certificate for; without one, no webhook is served
    #[arg(long, env = "SANDPOOL_WEBHOOK_CONFIGURATION")]
    webhook_configuration: Option<String>,
    /// Where to serve the access API
    #[arg(long, env = "SANDPOOL_API_ADDR", default_value = "127.0.0.1:8443")]
    api_addr: SocketAddr,
    /// The APIService to keep a certificate for; without one, no access API is served
    #[arg(long, env = "SANDPOOL_API_SERVICE")]
    api_service: Option<String>,
    /// Who issues the certificates of the webhook and the access API
    #[arg(long, env = "SANDPOOL_CERTIFICATES", default_value = "own")]
    certificates: Issuer,
    /// Where to keep files: file:///FOLDER, or s3://BUCKET/PREFIX with the usual AWS_ variables
    #[arg(long, env = "SANDPOOL_FILES_URL", hide_env_values = true)]
    files_url: Option<String>,
    /// The most that one file may have
    #[arg(long, env = "SANDPOOL_MAX_FILE_BYTES", default_value_t = 1 << 30, value_parser = value_parser!(u64).range(1..=64 << 30))]
    max_file_bytes: u64,
    /// How often each pool is compared with Proxmox
    #[arg(long, env = "SANDPOOL_RESYNC_SECONDS", default_value_t = 10, value_parser = value_parser!(u64).range(1..=3600))]
    resync_seconds: u64,
    /// How long a vmid is held back after a clone whose reply was lost
    #[arg(long, env = "SANDPOOL_CLONE_SETTLE_SECONDS", default_value_t = 60, value_parser = value_parser!(u64).range(1..=3600))]
    clone_settle_seconds: u64,
    /// How long after a VM has stopped the next one on its vmid may start
    #[arg(long, env = "SANDPOOL_VMID_REST_SECONDS", default_value_t = 5, value_parser = value_parser!(u64).range(0..=60))]
    vmid_rest_seconds: u64,
    /// How long history is kept, and an analysisId is replayed
    #[arg(long, env = "SANDPOOL_HISTORY_DAYS", default_value_t = 90, value_parser = value_parser!(i32).range(1..=36_500))]
    history_days: i32,
}

/// Runs the controller until a signal stops it. `namespace` is where the Secrets are.
pub async fn run(settings: Settings, kube: kube::Client, namespace: String, database: Database) -> Result<()> {
    let (metrics, api_server) = (Arc::new(Metrics::new()), Arc::new(ApiServerProbe::new(kube.clone())));
    let resync = Duration::from_secs(settings.resync_seconds);
    let bucket = settings.files_url.as_deref().map(Bucket::open).transpose().map_err(anyhow::Error::msg)?;
    let file_store = FileStore::new(bucket, database.catalogue(), settings.max_file_bytes);
    let election = Election { database: database.clone(), metrics: metrics.clone(), api_server: api_server.clone() };
    let controller = Controller {
        kube: kube.clone(),
        database: database.clone(),
        metrics: metrics.clone(),
        api_server,
        file_store: file_store.clone(),
        namespaces: Namespaces::new(kube.clone(), database.bindings()),
        commands: Arc::default(),
        secrets: Arc::default(),
        budget: Arc::default(),
        namespace: namespace.clone(),
        timers: Timers {
            resync,
            clone_settle: Duration::from_secs(settings.clone_settle_seconds),
            vmid_rest: Duration::from_secs(settings.vmid_rest_seconds),
        },
        retention_days: settings.history_days,
    };
    let progress = Arc::new(Progress::default());
    let Progress { migrated, serving, stop } = &*progress;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = tokio::net::TcpListener::from_std(listen(settings.http_addr, "--http-addr")?)?;
    tokio::spawn(axum::serve(listener, probes::routes(metrics.clone(), progress.clone())).into_future());

    let webhook = async {
        let Some(configuration) = settings.webhook_configuration else {
            tracing::warn!(
                "no --webhook-configuration: an overlapping pool is not refused, but stalls after it is stored"
            );
            let _ = serving.set(());
            return Ok(());
        };
        let routes = Webhook { kube: kube.clone(), admissions: database.admissions() }.routes();
        let server =
            TlsServer::new(&kube, &namespace, Registration::Webhook(configuration), settings.certificates, resync);
        server.serve(listen(settings.webhook_addr, "--webhook-addr")?, routes, serving, stop).await
    };
    let access = async {
        let Some(service) = settings.api_service else { return Ok(()) };
        let (listener, kube, progress) = (listen(settings.api_addr, "--api-addr")?, kube.clone(), progress.clone());
        let connections = Arc::new(Connections::new(kube.clone(), &namespace, resync, metrics.clone(), Arc::default()));
        let (reader, external_writer) = (database.lazy_reader(), database.external_writer());
        let namespaces = Namespaces::new(kube.clone(), database.bindings());
        let budget = controller.budget.clone();
        let routes = Access {
            kube: kube.clone(),
            file_store,
            namespaces,
            connections,
            budget,
            reader,
            external_writer,
            metrics,
        }
        .routes();
        let (callers, unwatched) = (Arc::new(Callers::default()), SetOnce::new());
        let server =
            TlsServer::new(&kube, &namespace, Registration::ApiService(service), settings.certificates, resync)
                .admitting(callers.clone());
        on_own_thread(async move {
            tokio::select! {
                served = server.serve(listener, routes, &unwatched, &progress.stop) => served,
                () = callers.follow(&kube, resync) => Ok(()),
            }
        })
        .await
    };
    let signalled = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping");
        Ok(stop.set(())?)
    };
    let leading =
        election.run(migrated, stop, async |term, write_deadline| controller.lead(term, write_deadline, stop).await);
    tokio::try_join!(leading, webhook, access, signalled).map(drop)
}

/// Runs `work` on its own thread and runtime. Transfers can keep a thread busy, and the loops must not wait for them.
async fn on_own_thread(work: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    let (runtime, (done, result)) =
        (tokio::runtime::Builder::new_current_thread().enable_all().build()?, oneshot::channel());
    std::thread::Builder::new().spawn(move || {
        runtime.block_on(async {
            let _ = done.send(work.await);
            // The runtime must live on, since the loops may still use connections that were opened in it.
            std::future::pending::<()>().await
        })
    })?;
    result.await?
}

fn listen(addr: SocketAddr, flag: &str) -> Result<TcpListener> {
    let listener =
        TcpListener::bind(addr).with_context(|| format!("cannot listen on {addr}; choose another {flag}"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
