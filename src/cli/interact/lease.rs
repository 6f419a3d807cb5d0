//! The lease behind `sandpool run` and `sandpool shell`: a job of one stage, whose worker is this process.

use crate::api::files::Input;
use crate::api::job::{AnalysisJob, AnalysisJobStatus, HEARTBEAT, Phase, finish_annotation};
use crate::cli::shared::options::{self, duration};
use crate::cli::shared::terminal::note;
use crate::kubernetes::{annotate, call, code};
use crate::model::timing::{self, Poll};
use anyhow::{Result, anyhow, bail};
use kube::{Api, ResourceExt};
use rustix::process::Signal;
use serde_json::json;
use std::time::Duration;
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep, timeout_at};

const STAGE: &str = "run";

#[derive(clap::Args)]
pub struct LeaseOptions {
    /// The pool to lease from
    #[arg(long, short)]
    pool: String,
    /// From -1000 to 1000; higher is served first
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Give up after waiting this long for a VM [default: never]
    #[arg(long, value_parser = duration)]
    queue_timeout: Option<Duration>,
    /// End the lease after this long [default: never]
    #[arg(long, value_parser = duration)]
    timeout: Option<Duration>,
    /// If this program is killed, the VM is freed after this long
    #[arg(long, value_parser = duration, default_value = "60s")]
    stale_after: Duration,
}

pub struct Signals([unix::Signal; 3]);

impl Signals {
    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! { _ = interrupt.recv() => Signal::INT, _ = terminate.recv() => Signal::TERM, _ = hangup.recv() => Signal::HUP }
    }
}

pub struct Lease {
    jobs: Api<AnalysisJob>,
    pub job: AnalysisJob,
}

/// Returns a job's message, with its reason in brackets.
pub fn verdict(status: &AnalysisJobStatus) -> String {
    let message = status.message.as_deref().unwrap_or("the stage was ended");
    format!("{} ({})", message, status.reason.as_deref().unwrap_or("Succeeded"))
}

impl Lease {
    /// Creates the job that asks for a VM. Also returns the signals that should end the lease.
    pub async fn request(
        kube: kube::Client,
        lease_options: &LeaseOptions,
        prefix: &str,
        inputs: &[Input],
    ) -> Result<(Self, Signals)> {
        // A worker may have no right to see pools.
        let pool = match options::pools(&kube).await {
            Err(error) if code(&error) == Some(403) => lease_options.pool.clone(),
            pools => options::find_pool(&pools?, &lease_options.pool)?.name_any(),
        };
        let seconds = |duration: Duration| duration.as_secs_f64().ceil() as i32;
        let job = json!({
            "metadata": {"generateName": prefix},
            "spec": {
                "priority": lease_options.priority,
                "queueTimeoutSeconds": lease_options.queue_timeout.map(seconds),
                "ttlSecondsAfterFinished": 3600,
                "stages": [{
                    "name": STAGE, "pool": pool, "worker": {},
                    "inputs": inputs,
                    "timeoutSeconds": lease_options.timeout.map(seconds), "staleLeaseSeconds": seconds(lease_options.stale_after),
                }],
            },
        });
        // The handlers are installed before the job exists, so that no signal can leave the job behind.
        let signals = Signals([
            unix::signal(SignalKind::interrupt())?,
            unix::signal(SignalKind::terminate())?,
            unix::signal(SignalKind::hangup())?,
        ]);
        let jobs = Api::default_namespaced(kube);

        let job = call(jobs.create(&Default::default(), &serde_json::from_value(job)?)).await?;
        Ok((Self { jobs, job }, signals))
    }

    /// Reports progress until the job has its VM.
    pub async fn wait_for_vm(&self) -> Result<AnalysisJobStatus> {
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

    /// Sends heartbeats until the lease is lost, or may be: once none has arrived for the stage's `staleLeaseSeconds`,
    /// the vmid could be another job's.
    pub async fn heartbeat(&self, status: &AnalysisJobStatus) -> anyhow::Error {
        let window = timing::seconds(status.stages.first().and_then(|stage| stage.stale_lease_seconds).unwrap_or(2));
        let mut good_until = Instant::now() + window;
        for beat in 1u64.. {
            let sent_at = Instant::now();
            match timeout_at(good_until, annotate(&self.jobs, &self.job, &[(HEARTBEAT, &beat.to_string())])).await {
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

    /// Ends the lease. Fails only if the command succeeded but the lease turns out to have been lost before it ended.
    pub async fn end(&self, succeeded: bool) -> Result<()> {
        let outcome = if succeeded { "succeeded" } else { "failed" };
        match annotate(&self.jobs, &self.job, &[(&finish_annotation(STAGE), outcome)]).await {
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
