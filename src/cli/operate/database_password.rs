//! `sandpool database-password` creates a Secret with a random password, unless the Secret exists.
//!
//! The chart runs it before the controller. A Helm template that made up a password would render differently each
//! time, and a Secret that Helm owned would be deleted before the database's volume is.

use crate::cli::shared::options::Cluster;
use crate::kubernetes::{call, code};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

/// Create a Secret with a random password, unless it exists
#[derive(clap::Args)]
pub struct Arguments {
    secret: String,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> anyhow::Result<()> {
    let secret = json!({"metadata": {"name": arguments.secret}, "stringData": {"password": uuid::Uuid::new_v4()}});
    let secrets = kube::Api::<Secret>::default_namespaced(cluster.connect().await?);
    match call(secrets.create(&Default::default(), &serde_json::from_value(secret)?)).await {
        Err(error) if code(&error) != Some(409) => Err(error),
        _ => Ok(()),
    }
}
