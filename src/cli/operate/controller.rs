//! `sandpool controller` sets up logging, and runs the controller and its admission webhook.

use crate::cli::shared::options::{Cluster, DatabaseUrl};
use crate::server;
use anyhow::{Context, Result};
use std::io::IsTerminal;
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
    #[command(flatten)]
    settings: server::Settings,
    #[arg(long, env = "SANDPOOL_LOG_FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
    /// error, warn, info or debug
    #[arg(long, env = "SANDPOOL_LOG_LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    start_logging(&arguments);
    let database = arguments.database.open()?;
    let database =
        database.context("no database is given; set --database-url, SANDPOOL_DATABASE_URL or DATABASE_URL")?;
    let kube = cluster.connect().await?;
    let namespace = arguments.namespace.unwrap_or(kube.default_namespace().into());
    server::run(arguments.settings, kube, namespace, database).await
}

/// Logs only sandpool's own lines, since a library's debug output could contain a request, and with it a Secret.
fn start_logging(arguments: &Arguments) {
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let format = match &*arguments.log_format {
        "json" => format.json().flatten_event(true).boxed(),
        _ => format.with_ansi(std::io::stderr().is_terminal()).boxed(),
    };
    let own_lines = Targets::new().with_target("sandpool", arguments.log_level);
    tracing_subscriber::registry().with(format).with(own_lines).init();
}
