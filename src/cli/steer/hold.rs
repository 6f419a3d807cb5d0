//! `sandpool hold` asks for a job's VM to be held after its stage, unplugged and paused, or resets the time of a hold.

use crate::cli::shared::options::{Cluster, duration};
use crate::cli::shared::terminal::{note, span};
use crate::kubernetes::annotate;
use crate::model::disks;
use crate::views::hold_request::{self, Request};
use anyhow::Result;
use kube::{Api, ResourceExt};
use std::time::Duration;

/// Keep a job's VM after its stage, unplugged and paused
#[derive(clap::Args)]
#[command(after_help = "For a VM that is held already, the time counts from now. sandpool release ends a hold.

Example:
  sandpool hold invoice-exe-k2m8x --for 2h")]
pub struct Arguments {
    /// The job's name
    job: String,
    /// For how long
    #[arg(long = "for", value_name = "DURATION", value_parser = duration, default_value = "1h")]
    length: Duration,
    /// [default: the latest that is held, or else the current one]
    #[arg(long)]
    stage: Option<String>,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let job = cluster.job(&kube, &arguments.job).await?;
    let request = hold_request::request(&job, arguments.stage.as_deref(), arguments.length)?;
    request.check(&kube, &access, &job.namespace().unwrap_or_default()).await?;
    let Request { stage, is_held, key, seconds } = request;
    annotate(&Api::namespaced(kube, &job.namespace().unwrap_or_default()), &job, &[(&key, &seconds.to_string())])
        .await?;
    let when = if is_held { "from now" } else { "once the stage has ended, if its pool can spare it" };
    note(&format!("The VM of stage {} will be held for {} {when}.", stage.name, span(arguments.length)));
    if disks::is_read(&stage.name, &job.spec.stages) {
        note(hold_request::ONLY_ITS_DISKS);
    }
    Ok(())
}
