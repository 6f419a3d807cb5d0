//! Carries out the requests to erase a sample. Each step can be repeated, so a new leader goes on where the last one died.
//!
//! ```text
//! requested ─▶ its jobs are deleted ─▶ their leases end ─▶ scrubbed from the database ─▶ its files are deleted ─▶ done
//! ```
//!
//! Until the scrub, a new job of the sample fails at once. A write to the file store that spans the scrub is taken back.

use super::garbage::GarbageCollector;
use crate::kubernetes::{call, code};
use crate::store::erasures::Erasure;
use anyhow::Result;
use kube::api::{DeleteParams, Preconditions};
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
        if !erasure.is_scrubbed {
            let deleted = self.delete_jobs(erasure).await?;
            if !store.scrub(erasure, &deleted, &self.named_outside_the_database().await?).await? {
                return Ok(false);
            }
        }
        while let Some(sha256) = store.next_erased_file(erasure).await? {
            if let Some(bucket) = &self.ctx.file_store.bucket {
                bucket.delete(&erasure.namespace, &sha256).await?;
            }
            store.file_erased(erasure, &sha256).await?;
        }
        store.finish_erasure(erasure).await?;
        self.ctx.metrics.erasures.inc();
        Ok(true)
    }

    /// Deletes the sample's jobs, whose specs and statuses have its name and what it printed. Returns their uids.
    async fn delete_jobs(&self, erasure: &Erasure) -> Result<Vec<Uuid>> {
        let (jobs, api) =
            (self.ctx.store.mark_erased_runs(erasure).await?, self.ctx.reporter.job_api(&erasure.namespace));
        for (uid, name) in jobs.iter().filter(|(uid, _)| self.ctx.objects.jobs.cached(*uid).is_some()) {
            let only_this = Preconditions { uid: Some(uid.to_string()), resource_version: None };
            self.ctx.reporter.may_write()?;
            match call(api.delete(name, &DeleteParams::default().preconditions(only_this))).await {
                Err(error) if !matches!(code(&error), Some(404 | 409)) => return Err(error),
                _ => {}
            }
        }
        Ok(jobs.into_iter().map(|(uid, _)| uid).collect())
    }
}
