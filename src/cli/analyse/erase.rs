//! `sandpool erase` removes a sample, and all that its runs have stored, from one namespace.

use crate::cli::shared::options::{Cluster, duration};
use crate::cli::shared::terminal::{Output, confirm, counted, note, plain};
use crate::kubernetes::code;
use crate::model::digest::is_sha256;
use crate::model::timing::{Poll, span};
use crate::store::erasures::Traces;
use anyhow::{Context, Result, ensure};
use hyper::Method;
use std::time::{Duration, Instant};

const POLL: Poll = Poll { fraction: 4, millis: 100..=2000 };

/// Remove a sample from a namespace, with its jobs and all that they have stored
#[derive(clap::Args)]
#[command(after_help = "It cannot be undone. History keeps the hash, the leases, and who erased it and when.
It needs the role sandpool-erase.

Example:
  sandpool erase -n lab \"$(sha256sum <invoice.exe | cut -c 1-64)\"")]
pub struct Arguments {
    /// The sample's whole SHA-256
    hash: String,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// Only show what would be erased
    #[arg(long)]
    dry_run: bool,
    /// Stop waiting after this long. The erasure goes on
    #[arg(long, value_parser = duration, default_value = "5m")]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

pub async fn run(Arguments { hash, yes, dry_run, timeout, output }: Arguments, cluster: Cluster) -> Result<()> {
    let sha256 = hash.trim().to_lowercase();
    ensure!(
        is_sha256(&sha256),
        "give the sample's whole SHA-256, as 64 digits of hex; sandpool history -o json shows it"
    );
    ensure!(!cluster.all_namespaces, "a sample is erased from one namespace at a time; name it with -n");
    let (_, access) = cluster.connect_with_access().await?;
    let (namespace, path) = (&access.namespace, format!("/namespaces/{}/erasures/{sha256}", access.namespace));
    let ask = async |method| match access.ask::<Traces>(method, &path, &()).await {
        Err(error) if code(&error) == Some(403) => Err(error.context("this needs the role sandpool-erase")),
        traces => traces,
    };
    let mut traces = ask(Method::GET).await?;
    if traces.runs > 0 || traces.stored {
        let what = format!("the sample and its {} in namespace \"{namespace}\"", counted(traces.runs, "run"));
        if dry_run {
            return output.print(&traces, || vec![plain(format!("Would erase {what}."))]);
        }
        note(&format!("This erases {what}, and deletes all its jobs, even those that are running or have no run yet."));
        ensure!(yes || confirm("Erase it for good?")?, "nothing was erased; answer y, or pass --yes");
        traces = ask(Method::POST).await?;
    }
    let began = Instant::now();
    while traces.pending && !dry_run {
        let cure = "it goes on by itself once the controller and its file store work; run this again to see whether it is done";
        ensure!(began.elapsed() < timeout, "the erasure has not ended in {}; {cure}", span(timeout));
        tokio::time::sleep(POLL.pause(began.elapsed())).await;
        traces = ask(Method::GET).await.unwrap_or(traces);
    }
    let erased = traces
        .erased
        .as_ref()
        .with_context(|| format!("namespace \"{namespace}\" has nothing of that sample; check the hash and -n"))?;
    output.print(&traces, || {
        vec![plain(format!("The sample {} {erased}.", if traces.pending { "is being" } else { "was" }))]
    })
}
