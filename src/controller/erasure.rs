//! Carries out the requests to erase a sample. Each step can be repeated, so a new leader goes on where the last one died.
//!
//! ```text
//! requested ─▶ its jobs are deleted ─▶ their leases end ─▶ scrubbed from the database ─▶ its files are deleted ─▶ done
//! ```
//!
//! Until the scrub, a new job of the sample fails at once. The scrub waits for each job that has yet to be queued, which
//! would otherwise store the sample's name afterwards. A write to the file store that spans the scrub is taken back.

use super::garbage::GarbageCollector;
use crate::api::job::AnalysisJob;
use crate::kubernetes::{call, code, list_where, uid};
use crate::store::erasures::Erasure;
use anyhow::Result;
use kube::api::{DeleteParams, Preconditions};
use kube::{Api, ResourceExt};
use uuid::Uuid;

impl GarbageCollector {
    /// Takes each erasure as far as it can go. Returns whether any has to wait.
    pub async fn erase_samples(&self) -> Result<bool> {
        let mut outcome = Ok(false);
        for erasure in self.ctx.store.pending_erasures().await? {
            let is_done = self.erase(&erasure).await;
            outcome = outcome.and_then(|any_waits| Ok(any_waits | !is_done?));
        }
        outcome
    }

    async fn erase(&self, erasure: &Erasure) -> Result<bool> {
        let store = &self.ctx.store;
        // A job that finished after the backup of a restored database has no rows, so only its status lists its outputs.
        let is_finished_of_sample = |job: &AnalysisJob| job.is_finished() && is_of_sample(job, erasure);
        let (unrecorded, others): (Vec<_>, _) =
            self.jobs_without_rows().await?.into_iter().partition(is_finished_of_sample);
        if !erasure.is_scrubbed {
            let unfinished = self.unfinished_jobs(erasure).await?;
            let jobs = store.mark_erased_runs(erasure).await?;
            self.delete_jobs(erasure, &jobs).await?;
            let (deleted, mut outputs) = (Vec::from_iter(jobs.iter().map(|(uid, _)| *uid)), Vec::new());
            if unfinished.iter().any(|job| !deleted.contains(job)) {
                return Ok(false);
            }
            for job in &unrecorded {
                outputs.extend(self.outputs_of(job).await?);
            }
            if !store.scrub(erasure, &deleted, &outputs, &self.named_outside_the_database(&others).await?).await? {
                return Ok(false);
            }
        }
        let unrecorded = Vec::from_iter(unrecorded.iter().filter_map(|job| Some((uid(job)?, job.name_any()))));
        self.delete_jobs(erasure, &unrecorded).await?;
        while let Some(sha256) = store.next_erased_file(erasure).await? {
            self.ctx.file_store.erase(&erasure.namespace, &sha256).await?;
        }
        let is_done = store.finish_erasure(erasure).await?;
        self.ctx.metrics.erasures.inc_by(is_done.into());
        Ok(is_done)
    }

    /// Asks the API server for the sample's jobs that have not finished, since a watch can lag without any sign of it.
    async fn unfinished_jobs(&self, erasure: &Erasure) -> Result<Vec<Uuid>> {
        let api = Api::namespaced(self.ctx.reporter.kube.clone(), &erasure.namespace);
        let is_wanted = |job: &AnalysisJob| !job.is_finished() && is_of_sample(job, erasure);
        Ok(list_where(api, Default::default(), is_wanted).await?.iter().filter_map(uid).collect())
    }

    /// Deletes the sample's jobs, whose specs and statuses have its name and what it printed.
    async fn delete_jobs(&self, erasure: &Erasure, jobs: &[(Uuid, String)]) -> Result<()> {
        let api = self.ctx.reporter.job_api(&erasure.namespace);
        for (uid, name) in jobs.iter().filter(|(uid, _)| self.ctx.objects.jobs.cached(*uid).is_some()) {
            let only_this = Preconditions { uid: Some(uid.to_string()), resource_version: None };
            self.ctx.reporter.may_write()?;
            match call(api.delete(name, &DeleteParams::default().preconditions(only_this))).await {
                Err(error) if !matches!(code(&error), Some(404 | 409)) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

fn is_of_sample(job: &AnalysisJob, erasure: &Erasure) -> bool {
    let sha256 = job.spec.sample.as_ref().and_then(|sample| sample.sha256.as_ref());
    job.metadata.namespace.as_ref() == Some(&erasure.namespace)
        && sha256.is_some_and(|sha256| sha256.eq_ignore_ascii_case(&erasure.sha256))
}
