//! `sandpool run` leases a VM for as long as a local command runs.

use super::lease::{Lease, LeaseOptions, Signals};
use super::process_tree::{Launch, Watchdog, stop};
use super::terminal_modes::TerminalModes;
use crate::api::job::AnalysisJobStatus;
use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::note;
use anyhow::{Context, Result};
use kube::ResourceExt;
use rustix::process::Signal;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

/// The exit code for sandpool's own failure. As in `docker run` and `timeout`, it differs from a command's usual codes.
pub const OWN_FAILURE: u8 = 125;

/// Lease a VM for as long as a local command runs
#[derive(clap::Args)]
#[command(after_help = "The command gets SANDPOOL_VMID, SANDPOOL_NODE, SANDPOOL_IP and SANDPOOL_ANALYSIS_ID.
SANDPOOL_IP is empty unless the pool's readiness is Address.
Exits with the command's code, or 125 if no lease could be had or it was lost.

Examples:
  sandpool run --pool windows -- ./detonate.sh invoice.exe
  sandpool run --pool linux --queue-timeout 10m -- sh -c 'ssh \"analyst@$SANDPOOL_IP\"'")]
pub struct Arguments {
    #[command(flatten)]
    lease_options: LeaseOptions,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<ExitCode> {
    let (lease, mut signals) = Lease::request(cluster.connect().await?, &arguments.lease_options, "run-", &[]).await?;
    let outcome = tokio::select! {
        status = lease.wait_for_vm() => async {
            execute(&lease, &status?, &arguments.command, &mut signals).await
        }.await,
        signal = signals.next() => Ok(exit_code_for(signal.as_raw())),
    };
    let ended = lease.end(matches!(outcome, Ok(0))).await;
    let code = outcome?;
    ended.map(|()| code.into())
}

/// Becomes the command, or else returns the code that a shell would give.
pub fn launch(command: &Launch) -> ExitCode {
    let error = command.exec();
    note(&format!("error: cannot run {}: {error}", command.program.display()));
    ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 })
}

fn exit_code_for(signal: i32) -> u8 {
    128u8.wrapping_add(signal as u8)
}

/// Runs the command while sending heartbeats, and returns its exit code. The command is stopped if the lease is lost.
async fn execute(lease: &Lease, status: &AnalysisJobStatus, command: &[OsString], signals: &mut Signals) -> Result<u8> {
    let stage = status.stages.first().context("the job's status has no stage")?;
    let (vmid, node) = (status.vmid.unwrap_or_default().to_string(), status.node.as_deref().unwrap_or_default());
    let ip = stage.addresses.first().map(|address| &*address.ip).unwrap_or_default();
    note(format!("{}: VM {vmid} on {node} {ip}", lease.job.name_any()).trim_end());
    let analysis = status.analysis_id.as_deref().unwrap_or_default();
    let variables =
        [("SANDPOOL_VMID", &*vmid), ("SANDPOOL_NODE", node), ("SANDPOOL_IP", ip), ("SANDPOOL_ANALYSIS_ID", analysis)];
    let modes = TerminalModes::save();
    let mut watchdog = Watchdog::start()?;
    let mut child = watchdog.spawn(command, &variables).await?;
    let lost = lease.heartbeat(status);
    tokio::pin!(lost);
    loop {
        tokio::select! {
            exit = child.wait() => {
                let exit = exit?;
                let code = exit.code().map_or_else(|| exit_code_for(exit.signal().unwrap_or(0)), |code| code as u8);
                // A script exits with such a code too, when a signal has ended its last command.
                if code > exit_code_for(0) {
                    modes.restore();
                }
                return Ok(code);
            }
            error = &mut lost => {
                stop(&mut child, Signal::TERM).await;
                modes.restore();
                return Err(error.context("the lease is lost, so the command was stopped"));
            }
            // A terminal has sent Ctrl-C to the command too, and an interactive one may well go on.
            signal = signals.next() => if signal != Signal::INT || !std::io::stdin().is_terminal() {
                stop(&mut child, signal).await;
                // A command that traps the signal exits normally, and may not have tidied up.
                modes.restore();
            }
        }
    }
}
