//! `sandpool doctor --try` takes one VM through its whole life and times each step. It uses a real job, so it meets
//! what other jobs will meet.

use super::Findings;
use crate::api::job::{AnalysisJob, AnalysisJobStatus, Phase, StageStatus};
use crate::api::pool::{ReadyWhen, VmPool};
use crate::cli::interact::lease::verdict;
use crate::cli::shared::terminal::{note, span};
use crate::cli::shared::transfer::{self, LocalFile};
use crate::kubernetes::{access::Access, call};
use crate::model::marker::Marker;
use crate::model::reasons::{Class, Reason, Wait};
use crate::model::timing::between;
use crate::proxmox::Client;
use crate::proxmox::Vm;
use anyhow::{Result, bail};
use kube::{Api, ResourceExt};
use serde_json::json;
use std::time::{Duration, Instant};
use tokio::time::sleep;

/// The time limit for each of three waits: for a slot, for the command and for the destroy.
const MAX_WAIT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(100);

struct Trial<'a> {
    subject: String,
    findings: &'a mut Findings,
    /// The access API's client, and the hash of the test file that goes into the VM and back.
    files: Option<(&'a Access, String)>,
}

pub async fn run(
    jobs: &Api<AnalysisJob>,
    pool: &VmPool,
    proxmox: Option<&Client>,
    files: Option<&Access>,
    findings: &mut Findings,
) {
    let mut trial = Trial { subject: format!("try {}", pool.name_any()), findings, files: None };
    if let Err(error) = trial.run(jobs, pool, proxmox, files).await {
        trial.findings.add("fault", &trial.subject, error.to_string());
    }
}

fn job_for(pool: &VmPool, file: Option<&str>) -> Result<AnalysisJob> {
    let has_shell = pool.spec.shell().is_some();
    let mut stage = json!({"name": "try", "pool": pool.name_any(), "timeoutSeconds": MAX_WAIT.as_secs()});
    match has_shell || pool.spec.readiness.until != ReadyWhen::Started {
        // Every operating system has `hostname`.
        true => stage["exec"] = json!({"command": ["hostname"]}),
        false => stage["timed"] = json!({"seconds": 0}),
    }
    if let Some(sha256) = file {
        stage["inputs"] = json!([{"name": "doctor.bin", "sha256": sha256}]);
        stage["outputs"] = json!([{"name": "back", "path": "doctor.bin"}]);
    }
    let spec = json!({
        "backoffLimit": 0, "queueTimeoutSeconds": MAX_WAIT.as_secs(), "ttlSecondsAfterFinished": 600, "stages": [stage],
    });
    Ok(serde_json::from_value(json!({"metadata": {"generateName": "doctor-"}, "spec": spec}))?)
}

impl<'a> Trial<'a> {
    async fn run(
        &mut self,
        jobs: &Api<AnalysisJob>,
        pool: &VmPool,
        proxmox: Option<&Client>,
        files: Option<&'a Access>,
    ) -> Result<()> {
        let takes_files = pool.spec.shell().is_some() && pool.spec.disc_storage().is_some();
        if let Some(access) = files.filter(|_| takes_files) {
            self.files = Some((access, self.upload(access).await?));
        }
        let job = job_for(pool, self.files.as_ref().map(|(_, sha256)| &**sha256))?;
        let job = call(jobs.create(&Default::default(), &job)).await?;
        note(&format!("Trying pool {} with job {} ...", pool.name_any(), job.name_any()));
        let tried = tokio::select! {
            tried = self.follow(jobs, &job, proxmox) => tried,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
        };
        // Deleting the job ends any lease that it still has. If the delete fails, the job's own time limits do that.
        let _ = call(jobs.delete(&job.name_any(), &Default::default())).await;
        tried
    }

    fn record_step(&mut self, name: &str, took: Duration, detail: &str) {
        let line = format!("{name:8} {:>6}  {detail}", span(took));
        self.findings.add("ok", &self.subject, line.trim_end());
    }

    async fn upload(&mut self, access: &Access) -> Result<String> {
        let (began, file) = (Instant::now(), tempfile::NamedTempFile::new()?);
        std::fs::write(&file, Vec::from_iter((0..65_536).flat_map(|_| uuid::Uuid::new_v4().into_bytes())))?;
        let local = LocalFile::read(file.path())?;
        transfer::upload(access, &local).await?;
        self.record_step("upload", began.elapsed(), "1 MiB of random bytes");
        Ok(local.sha256)
    }

    async fn download(&mut self, status: &AnalysisJobStatus) -> Result<()> {
        let (Some((access, sent)), Some(Phase::Succeeded)) = (&self.files, status.phase) else { return Ok(()) };
        let (began, mut files) = (Instant::now(), status.stages.iter().flat_map(|stage| &stage.files));
        let Some(file) = files.find(|file| file.sha256 == *sent) else { bail!("the file came back changed") };
        transfer::download(access, &access.namespace, file, &mut tempfile::tempfile()?).await?;
        self.record_step("download", began.elapsed(), "the file went into the VM and came back whole");
        Ok(())
    }

    async fn follow(&mut self, jobs: &Api<AnalysisJob>, job: &AnalysisJob, proxmox: Option<&Client>) -> Result<()> {
        let created = Instant::now();
        let status = wait_for(jobs, job, |status| status.stages.iter().any(|stage| stage.start_time.is_some())).await?;
        let handed_over = Instant::now();
        let stage = status.stages.first().cloned().unwrap_or_default();
        let Some(vm) = stage.vmid.zip(stage.node.clone()).map(|(vmid, node)| Vm { node, vmid }) else {
            bail!("got no VM: {}", verdict(&status));
        };
        self.record_provisioning(&stage, &vm);
        self.record_step("lease", handed_over - created, "from the job's creation until it had the VM");

        let status = wait_for(jobs, job, |_| false).await?;
        let finished = Instant::now();
        match status.stages.first().and_then(|stage| stage.output.as_ref()) {
            _ if status.phase == Some(Phase::Failed) => self.findings.add("fault", &self.subject, verdict(&status)),
            Some(output) => {
                let printed = output.stdout.lines().next().unwrap_or_default();
                self.record_step("command", finished - handed_over, &format!("hostname printed \"{printed}\""));
            }
            None => self.findings.add("skipped", &self.subject, "command: the pool does not ask for a guest agent"),
        }

        self.download(&status).await?;

        let Some(proxmox) = proxmox else {
            self.findings.add("skipped", &self.subject, "destroy: this takes the pool's Secret to see");
            return Ok(());
        };
        while !is_gone(proxmox, &vm, job).await {
            if finished.elapsed() > MAX_WAIT {
                bail!("VM {} is still there after {}; see sandpool status", vm.vmid, span(MAX_WAIT));
            }
            sleep(POLL).await;
        }
        self.record_step("destroy", finished.elapsed(), &format!("VM {} is gone", vm.vmid));
        Ok(())
    }

    fn record_provisioning(&mut self, stage: &StageStatus, vm: &Vm) {
        let Some(times) = &stage.provisioning else { return };
        let was_warm = stage.queue_time.as_ref().is_some_and(|queued| times.ready_time.0 < queued.0);
        let place =
            format!("VM {} on {}{}", vm.vmid, vm.node, if was_warm { ", made earlier and kept warm" } else { "" });
        let address = stage.addresses.first().map(|address| format!("at {}", address.ip)).unwrap_or_default();
        self.record_step("clone", between(times.clone_time.0, times.power_on_time.0), &place);
        self.record_step("start", between(times.power_on_time.0, times.boot_time.0), "");
        self.record_step("boot", between(times.boot_time.0, times.ready_time.0), &address);
    }
}

/// Waits for a status that is `wanted` or final. A wait that only a person can end is an error.
async fn wait_for(
    jobs: &Api<AnalysisJob>,
    job: &AnalysisJob,
    wanted: impl Fn(&AnalysisJobStatus) -> bool,
) -> Result<AnalysisJobStatus> {
    let began = Instant::now();
    loop {
        let job = call(jobs.get(&job.name_any())).await?;
        let status = job.status.clone().unwrap_or_default();
        if job.is_finished() || wanted(&status) {
            return Ok(status);
        }
        match status.reason.as_deref().and_then(Wait::named) {
            None if status.phase.is_none() && began.elapsed() > MAX_WAIT / 4 => {
                bail!("the controller has not seen the job; see whether a replica leads, in the pods' logs")
            }
            Some(Wait::NamespaceNotAllowed) => bail!("{}; name another with --job-namespace", verdict(&status)),
            Some(wait) if wait.class() == Class::Stalled => bail!("got no VM: {}", verdict(&status)),
            _ => sleep(POLL).await,
        }
    }
}

/// Returns whether the job's VM has been destroyed. The vmid may already have the next VM, so the stamp is compared.
async fn is_gone(proxmox: &Client, vm: &Vm, job: &AnalysisJob) -> bool {
    let stamp = format!("{}/{}/try", job.namespace().unwrap_or_default(), job.name_any());
    match proxmox.config(vm, None).await {
        Ok(config) => Marker::find(&config.description).is_some_and(|marker| marker.job != Some(stamp)),
        Err(_) => proxmox.seems_free(vm.vmid).await == Ok(true),
    }
}
