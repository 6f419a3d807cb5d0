//! `sandpool shell` leases a VM, gives it files, and opens its console.

use super::console::ViewerOptions;
use super::lease::{Lease, LeaseOptions};
use crate::api::files::Input;
use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::note;
use crate::cli::shared::transfer::{self, LocalFile};
use crate::model::files::safe_name;
use anyhow::Result;
use kube::ResourceExt;
use std::path::PathBuf;

/// Lease a VM, give it files, and use its console
#[derive(clap::Args)]
#[command(
    after_help = "The VM is destroyed when the viewer closes, or on Ctrl-C, unless sandpool hold has asked for it.

Example:
  sandpool shell --pool windows invoice.exe tools/"
)]
pub struct Arguments {
    #[command(flatten)]
    lease_options: LeaseOptions,
    /// Files, or folders of them, to put in the VM
    paths: Vec<PathBuf>,
    #[command(flatten)]
    viewing: ViewerOptions,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let ((kube, access), mut inputs) = (cluster.connect_with_access().await?, Vec::new());
    for path in transfer::find(&arguments.paths) {
        let file = LocalFile::read(&path)?;
        transfer::upload(&access, &file).await?;
        let name = safe_name(&file.name.replace(|c: char| !c.is_ascii(), "_"));
        note(&format!("{} will be {name} in the VM.", path.display()));
        inputs.push(Input { name: Some(name), sha256: Some(file.sha256), ..Input::default() });
    }
    let (lease, mut signals) = Lease::request(kube, &arguments.lease_options, "shell-", &inputs).await?;
    let mut had_vm = false;
    let session = async {
        let (status, job) = (lease.wait_for_vm().await?, lease.job.name_any());
        had_vm = true;
        note(&format!("{job}: VM {}", status.vmid.unwrap_or_default()));
        tokio::select! {
            ended = arguments.viewing.serve(&access, &access.namespace, &job, None) => ended,
            lost = lease.heartbeat(&status) => Err(lost.context("the lease is lost")),
        }
    };
    let outcome = tokio::select! { outcome = session => outcome, _ = signals.next() => Ok(()) };
    let ended = lease.end(had_vm && outcome.is_ok()).await;
    outcome.and(ended)
}
