//! `sandpool console` relays the screen, keyboard and mouse of a job's VM to a local VNC viewer.

use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::{self, note, plain};
use crate::kubernetes::access::Access;
use crate::wire::rfb;
use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_URL_SAFE, Engine};
use kube::ResourceExt;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::process::Stdio;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};

/// The number of wrong passwords after which the command gives up.
const GUESSES: usize = 5;

/// Use the screen, keyboard and mouse of a job's VM, in a VNC viewer
#[derive(clap::Args)]
#[command(after_help = "It listens on 127.0.0.1 for one viewer, and ends when that leaves or the lease ends.
A held VM is woken, and stays unplugged. The job's status records who opened the console.

Example:
  sandpool console invoice-exe-k2m8x")]
pub struct Arguments {
    /// The job's name
    job: String,
    /// [default: the latest that has a VM]
    #[arg(long)]
    stage: Option<String>,
    #[command(flatten)]
    viewing: ViewerOptions,
}

#[derive(clap::Args)]
pub struct ViewerOptions {
    /// The port to listen on [default: a free one]
    #[arg(long)]
    port: Option<u16>,
    /// Only print the address and the password
    #[arg(long)]
    no_viewer: bool,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let job = cluster.job(&kube, &arguments.job).await?;
    let namespace = job.namespace().unwrap_or_default();
    arguments.viewing.serve(&access, &namespace, &job.name_any(), arguments.stage.as_deref()).await
}

impl ViewerOptions {
    pub async fn serve(&self, access: &Access, namespace: &str, job: &str, stage: Option<&str>) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port.unwrap_or(0))).await;
        let listener = listener.context("cannot listen on that port; choose another --port")?;
        let mut display = access.console(namespace, job, stage).await?;
        // A VNC password has eight characters, which is six bytes in base64.
        let (port, password) =
            (listener.local_addr()?.port(), BASE64_URL_SAFE.encode(&uuid::Uuid::new_v4().as_bytes()[..6]));
        terminal::print(&[plain(format!("Address:  vnc://127.0.0.1:{port}")), plain(format!("Password: {password}"))])?;
        let started = if self.no_viewer { None } else { start_viewer(port, &password) };
        if started.is_none() {
            note("Connect a VNC viewer to that address. The password works once.");
        }
        let mut viewer = tokio::select! {
            viewer = admit_one(listener, &password) => viewer?,
            _ = display.read_u8() => bail!("the console has ended, as it does when its lease ends or a hold begins"),
        };
        // Either side may leave by cutting its connection.
        let _ = rfb::relay(&mut viewer, &mut display).await;
        note("The console has ended.");
        Ok(())
    }
}

/// Returns the first viewer that gives the password, which is needed since other local users can reach the port too.
async fn admit_one(listener: TcpListener, password: &str) -> Result<TcpStream> {
    let mut guesses = 0;
    while guesses < GUESSES {
        let (mut viewer, _) = listener.accept().await?;
        viewer.set_nodelay(true)?;
        match rfb::admit(&mut viewer, Some(password)).await {
            Ok(()) => return Ok(viewer),
            Err(error) => guesses += usize::from(error.kind() == ErrorKind::PermissionDenied),
        }
    }
    bail!("a wrong password was given {GUESSES} times; run the command again")
}

/// Starts a VNC viewer, if one is installed. The password goes in an environment variable, which TigerVNC reads and
/// other users cannot. Other viewers ask for the password.
fn start_viewer(port: u16, password: &str) -> Option<Child> {
    let is_mac = cfg!(target_os = "macos");
    let has_desktop = is_mac || ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    let (address, url) = (format!("127.0.0.1::{port}"), format!("vnc://127.0.0.1:{port}"));
    let viewers =
        [("vncviewer", &address), ("remote-viewer", &url)].into_iter().chain(is_mac.then_some(("open", &url)));
    viewers.filter(|_| has_desktop).find_map(|(program, target)| {
        let mut viewer = Command::new(program);
        viewer.arg(target).env("VNC_PASSWORD", password);
        viewer.stdin(Stdio::null()).stdout(Stdio::null()).kill_on_drop(true).spawn().ok()
    })
}
