//! `sandpool run`

use super::family::{Watchdog, stop};
use super::options::{self, Cluster, duration};
use super::terminal::note;
use crate::api::job::{AnalysisJob, AnalysisJobStatus, HEARTBEAT, Phase, finish_annotation};
use crate::kubernetes::{annotate, call, code};
use crate::model::pace::Poll;
use anyhow::{Context, Result, anyhow, bail};
use kube::{Api, ResourceExt};
use rustix::process::Signal;
use serde_json::json;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;
use tokio::process::Command;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep, timeout_at};

/// As `docker run` and `timeout` do, so that it can be told from the command's own codes.
pub const OWN_FAILURE: u8 = 125;
const STAGE: &str = "run";

/// Lease a VM for as long as a local command runs
#[derive(clap::Args)]
#[command(after_help = "The command gets SANDPOOL_VMID, SANDPOOL_NODE, SANDPOOL_IP and SANDPOOL_ANALYSIS_ID.
SANDPOOL_IP is empty unless the pool's readiness is Address.
Exits with the command's code, or 125 if no lease could be had or it was lost.

Examples:
  sandpool run --pool windows -- ./detonate.sh invoice.exe
  sandpool run --pool linux --queue-timeout 10m -- sh -c 'ssh \"analyst@$SANDPOOL_IP\"'")]
pub struct Arguments {
    /// The pool to lease from
    #[arg(long, short)]
    pool: String,
    /// From -1000 to 1000; higher is served first
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Give up after waiting this long for a VM [default: never]
    #[arg(long, value_parser = duration)]
    queue_timeout: Option<Duration>,
    /// Stop the command after this long [default: never]
    #[arg(long, value_parser = duration)]
    timeout: Option<Duration>,
    /// If this program is killed, the command is stopped at once, and the VM freed after this long
    #[arg(long, value_parser = duration, default_value = "60s")]
    stale_after: Duration,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

struct Signals([unix::Signal; 3]);

impl Signals {
    async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! { _ = interrupt.recv() => Signal::INT, _ = terminate.recv() => Signal::TERM, _ = hangup.recv() => Signal::HUP }
    }
}

struct Lease {
    jobs: Api<AnalysisJob>,
    job: AnalysisJob,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<ExitCode> {
    let kube = cluster.connect().await?;
    // A worker may have no right to see pools.
    let pool = match options::pools(&kube).await {
        Err(error) if code(&error) == Some(403) => arguments.pool.clone(),
        pools => options::find_pool(&pools?, &arguments.pool)?.name_any(),
    };
    let seconds = |duration: Duration| duration.as_secs_f64().ceil() as i32;
    let job = json!({
        "metadata": {"generateName": "run-"},
        "spec": {
            "priority": arguments.priority,
            "queueTimeoutSeconds": arguments.queue_timeout.map(seconds),
            "ttlSecondsAfterFinished": 3600,
            "stages": [{
                "name": STAGE, "pool": pool, "worker": {},
                "timeoutSeconds": arguments.timeout.map(seconds), "staleLeaseSeconds": seconds(arguments.stale_after),
            }],
        },
    });
    // Before the job exists, so that no signal can leave it behind.
    let mut signals = Signals([
        unix::signal(SignalKind::interrupt())?,
        unix::signal(SignalKind::terminate())?,
        unix::signal(SignalKind::hangup())?,
    ]);
    let jobs = Api::default_namespaced(kube);
    let lease = Lease { job: call(jobs.create(&Default::default(), &serde_json::from_value(job)?)).await?, jobs };

    let outcome = tokio::select! {
        status = lease.hand_over() => async { lease.hold(&status?, &arguments.command, &mut signals).await }.await,
        signal = signals.next() => Ok(by_signal(signal.as_raw())),
    };
    let ended = lease.end(matches!(outcome, Ok(0))).await;
    let code = outcome?;
    ended.map(|()| code.into())
}

fn by_signal(signal: i32) -> u8 {
    128u8.wrapping_add(signal as u8)
}

fn verdict(status: &AnalysisJobStatus) -> String {
    format!(
        "{} ({})",
        status.message.as_deref().unwrap_or("the stage was ended"),
        status.reason.as_deref().unwrap_or("Succeeded")
    )
}

impl Lease {
    /// Reports progress until the job has its VM.
    async fn hand_over(&self) -> Result<AnalysisJobStatus> {
        let (name, began, mut shown) = (self.job.name_any(), Instant::now(), String::new());
        loop {
            sleep(Poll { fraction: 8, millis: 30..=500 }.pause(began.elapsed())).await;
            let progress = match call(self.jobs.get(&name)).await.map(|job| job.status.unwrap_or_default()) {
                Err(error) if matches!(code(&error), Some(401 | 403 | 404)) => return Err(error),
                Err(error) => format!("{error}; still trying"),
                Ok(status) => match status.phase {
                    Some(Phase::Running) => return Ok(status),
                    Some(Phase::Queued) => format!("waiting: {}", verdict(&status)),
                    Some(Phase::Provisioning) => status.message.unwrap_or("preparing a VM".into()),
                    Some(_) => bail!("job {name} got no VM: {}", verdict(&status)),
                    None if began.elapsed() > Duration::from_secs(3) => {
                        "waiting for the controller; try sandpool doctor".into()
                    }
                    None => continue,
                },
            };
            if progress != shown {
                note(&format!("{name}: {progress}"));
                shown = progress;
            }
        }
    }

    async fn hold(&self, status: &AnalysisJobStatus, command: &[OsString], signals: &mut Signals) -> Result<u8> {
        let stage = status.stages.first().context("the job's status has no stage")?;
        let (vmid, node) = (status.vmid.unwrap_or_default().to_string(), status.node.as_deref().unwrap_or_default());
        let ip = stage.addresses.first().map(|address| &*address.ip).unwrap_or_default();
        note(format!("{}: VM {vmid} on {node} {ip}", self.job.name_any()).trim_end());
        let analysis = status.analysis_id.as_deref().unwrap_or_default();
        let variables = [
            ("SANDPOOL_VMID", &*vmid),
            ("SANDPOOL_NODE", node),
            ("SANDPOOL_IP", ip),
            ("SANDPOOL_ANALYSIS_ID", analysis),
        ];
        let mut watchdog = Watchdog::start()?;
        let mut child = match Command::new(&command[0]).args(&command[1..]).envs(variables).spawn() {
            Ok(child) => child,
            Err(error) => {
                note(&format!("error: cannot run {}: {error}", command[0].display()));
                return Ok(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 });
            }
        };
        watchdog.guard(&child).await?;
        let lost = self.heartbeat(Duration::from_secs(stage.stale_lease_seconds.unwrap_or(2).unsigned_abs().into()));
        tokio::pin!(lost);
        loop {
            tokio::select! {
                exit = child.wait() => return Ok(exit.map(|exit| exit.code().map_or_else(|| by_signal(exit.signal().unwrap_or(0)), |code| code as u8))?),
                error = &mut lost => {
                    stop(&mut child, Signal::TERM).await;
                    return Err(error.context("the lease is lost, so the command was stopped"));
                }
                // A terminal has sent Ctrl-C to the command too, and an interactive one may well go on.
                signal = signals.next() => if signal != Signal::INT || !std::io::stdin().is_terminal() {
                    stop(&mut child, signal).await;
                }
            }
        }
    }

    /// Returns when the lease is lost, or may be: after a silent window the vmid could be another job's.
    async fn heartbeat(&self, window: Duration) -> anyhow::Error {
        let mut good_until = Instant::now() + window;
        for beat in 1u64.. {
            let sent_at = Instant::now();
            match timeout_at(good_until, annotate(&self.jobs, &self.job, HEARTBEAT, &beat.to_string())).await {
                Ok(Ok(job)) if job.is_finished() => return anyhow!(verdict(&job.status.unwrap_or_default())),
                Ok(Ok(_)) => good_until = sent_at + window,
                Ok(Err(error)) if matches!(code(&error), Some(404 | 409 | 422)) => {
                    return anyhow!("the job was deleted");
                }
                _ if Instant::now() >= good_until => break,
                _ => {}
            }
            sleep((window / 5).min(Duration::from_secs(2))).await;
        }
        anyhow!("no heartbeat has reached Kubernetes for {} seconds", window.as_secs())
    }

    /// Fails only if the lease turns out to have been lost before a command that succeeded had ended.
    async fn end(&self, succeeded: bool) -> Result<()> {
        match annotate(&self.jobs, &self.job, &finish_annotation(STAGE), if succeeded { "succeeded" } else { "failed" })
            .await
        {
            Ok(AnalysisJob { status: Some(status), .. }) if succeeded && status.phase == Some(Phase::Failed) => {
                bail!("the lease was lost before the command ended: {}", verdict(&status))
            }
            Err(error) if code(&error) != Some(404) => {
                note(&format!("cannot end the lease, so it will go stale: {error}"))
            }
            _ => {}
        }
        Ok(())
    }
}
