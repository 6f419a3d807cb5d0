//! `sandpool ui` serves the web view on 127.0.0.1, and opens it in a browser.

use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::{self, note, plain};
use crate::ui::{self, SessionKey};
use anyhow::{Context, Result};
use std::io::Write;
use std::net::Ipv4Addr;
use std::process::Stdio;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

/// See the fleet, submit files and watch jobs in a browser
#[derive(clap::Args)]
#[command(after_help = "The page acts with your kubeconfig. Its address holds a secret, which is new at each launch.
It shows the jobs of every namespace if you may see them, unless -n names one.

Example:
  sandpool ui")]
pub struct Arguments {
    /// A fixed port on 127.0.0.1, so that bookmarks last. Not for a machine that others use [default: a free one]
    #[arg(long)]
    port: Option<u16>,
    /// Only print the address
    #[arg(long)]
    no_open: bool,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    // The default is a random port, since another user could listen on a known one with a page of their own, and read
    // the next session key from the browser's storage for that port.
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, arguments.port.unwrap_or_default())).await;
    let listener = listener.context("cannot listen on that port; choose another --port")?;
    let session_key = SessionKey::new(listener.local_addr()?.port());
    terminal::print(&[plain(session_key.address())])?;
    let _page = if arguments.no_open {
        None
    } else {
        open(&session_key).inspect_err(|_| note("Open that address in a browser.")).ok()
    };
    note("Ctrl-C stops serving it.");
    let (mut terminate, one_namespace) = (signal(SignalKind::terminate())?, cluster.only_namespace().is_some());
    tokio::select! {
        served = ui::serve(listener, session_key, kube, access, one_namespace) => served,
        _ = tokio::signal::ctrl_c() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

/// Opens the web view in a browser. The address goes in a private file, since other users can read arguments.
fn open(session_key: &SessionKey) -> Result<NamedTempFile> {
    let mut page = NamedTempFile::with_suffix(".html")?;
    write!(page, r#"<!doctype html><meta http-equiv="refresh" content="0; url={}">"#, session_key.address())?;
    let opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    tokio::process::Command::new(opener).arg(page.path()).stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
    Ok(page)
}
