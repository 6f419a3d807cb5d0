//! The garbage collector deletes what transfers leave behind: discs in Proxmox, and files that nothing names. It also
//! finds out when a failed file store works again.
//!
//! ```text
//! disc        in use ─▶ unused, once its lease has left the slot ─▶ deleted in Proxmox ─▶ forgotten
//!                         ▲                                            │
//!                         └─ the delete failed, or an upload of unknown outcome may still arrive
//!
//! file        named ─▶ a day old and named by nothing ─▶ marked ─▶ removed
//!
//! file store  working ─▶ failed, so jobs that need it wait ─▶ a probe succeeds ─▶ working
//! ```

use super::context::Context;
use crate::api::files::File;
use crate::api::job::{AnalysisJob, Stage};
use crate::api::profile::AnalysisProfile;
use crate::bucket;
use crate::file_store;
use crate::kubernetes::list;
use crate::model::files;
use crate::model::frames::{Frame, Index};
use crate::model::reasons::{Notice, Wait};
use crate::proxmox::Cause;
use crate::runtime::cache::Form;
use crate::runtime::queue::Next;
use crate::store::files::UnusedDisc;
use anyhow::Result;
use futures::TryStreamExt;
use kube::{Api, ResourceExt};
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

/// The number of failures in a row after which a disc that cannot be deleted is reported in an Event.
const FAILURES_BEFORE_WARNING: u32 = 5;
/// The most bytes that are read of an index of screenshots.
const LONGEST_INDEX: u64 = 1 << 20;

pub struct GarbageCollector {
    pub ctx: Arc<Context>,
}

impl GarbageCollector {
    /// Deletes an unused disc from Proxmox, and then forgets it.
    pub async fn delete_disc(self: Arc<Self>, id: Uuid, failures: u32) -> Result<Next> {
        let Some(unused) = self.ctx.store.unused_discs(Some(id)).await?.pop() else { return Ok(Next::Idle) };
        let (UnusedDisc { disc, pool, .. }, name) = (&unused, self.ctx.fleet.disc_name(id));
        tracing::Span::current().record("pool", &pool.name);
        let connection = self.ctx.fleet.connections.get(&pool.recipe.secret).await?;
        let deleted = connection.client.delete_image(&disc.node, &disc.storage, &name).await;
        // A storage that refuses the delete most likely refused the upload, so it must not delay a pool's deletion.
        let was_refused = |cause| !unused.uploaded && matches!(cause, Cause::StorageUnsuitable | Cause::Forbidden);
        let refusal = deleted.as_ref().err().filter(|error| error.is(Cause::Forbidden)).map(|error| error.to_string());
        if let Some(error) = deleted.err().filter(|error| !was_refused(error.cause)) {
            if failures == FAILURES_BEFORE_WARNING {
                let note = format!(
                    "cannot delete {name} from {} on {}, and will keep trying: {}",
                    disc.storage,
                    disc.node,
                    error.advice()
                );
                self.ctx.reporter.warn_of_pool(pool, Notice::LeakedDisk, &note);
            }
            return Err(error.into());
        }
        if !unused.uploaded && unused.age_seconds < self.ctx.timers.clone_settle.as_secs_f64() {
            return Ok(Next::After(self.ctx.timers.clone_settle));
        }
        if let Some(refusal) = refusal {
            let note =
                format!("{name} may be left on {} on {}, and cannot be deleted: {refusal}", disc.storage, disc.node);
            self.ctx.reporter.warn_of_pool(pool, Notice::LeakedDisk, &note);
        }
        self.ctx.store.forget_disc(&unused).await?;
        Ok(Next::Idle)
    }

    /// Records whether jobs that need the file store must wait. The file store is probed only after it has failed.
    pub async fn check_file_store(&self) -> Result<()> {
        let fault = match &self.ctx.file_store.bucket {
            None => Some(Wait::FilesNotConfigured),
            Some(_) if self.ctx.store.file_store_fault().await?.is_none() => return Ok(()),
            Some(bucket) => {
                let probed = bucket.probe().await.inspect_err(|error| tracing::warn!("{error}"));
                probed.is_err().then_some(Wait::FilesUnavailable)
            }
        };
        Ok(self.ctx.store.set_file_store_fault(fault).await.map(drop)?)
    }

    /// Removes a batch of the files that are a day old and that nothing names. Returns whether there may be more.
    pub async fn remove_unused_files(&self) -> Result<bool> {
        let Some(bucket) = &self.ctx.file_store.bucket else { return Ok(false) };
        let (unused, more) = match self.ctx.store.has_unused_files().await? {
            true => {
                let named = self.named_outside_the_database(&self.jobs_without_rows().await?).await?;
                self.ctx.store.mark_unused_files(&named).await?
            }
            false => (Vec::new(), false),
        };
        for (namespace, sha256) in unused {
            self.ctx.file_store.remove(&namespace, &sha256).await?;
        }
        if !more {
            bucket.remove_parts(Duration::from_secs(600)).await;
        }
        Ok(more)
    }

    /// Returns the files, as `NAMESPACE/SHA256`, that are to be kept for a profile or one of `jobs`.
    pub(super) async fn named_outside_the_database(&self, jobs: &[AnalysisJob]) -> Result<Vec<String>> {
        let mut named = self.named_by_profiles().await?;
        for job in jobs {
            let inputs = files::stored_inputs(&job.spec, &job.spec.stages, |_| Vec::new());
            let (namespace, hashes) = (job.namespace().unwrap_or_default(), [inputs, self.outputs_of(job).await?]);
            named.extend(hashes.iter().flatten().map(|sha256| format!("{namespace}/{sha256}")));
        }
        Ok(named)
    }

    /// Returns the few jobs that have no rows to name their files, as after a restore.
    pub(super) async fn jobs_without_rows(&self) -> Result<Vec<AnalysisJob>> {
        let mut jobs = Vec::new();
        for uid in self.ctx.store.jobs_without_rows(&self.ctx.objects.job_uids().await).await? {
            let Some(cached) = self.ctx.objects.jobs.cached(uid) else { continue };
            let object = match cached.finished() {
                Some(finished) => finished.fetch(&self.ctx.reporter.kube, uid).await?,
                None => cached.object(),
            };
            jobs.extend(object.and_then(|object| object.0.clone().ok()));
        }
        Ok(jobs)
    }

    async fn named_by_profiles(&self) -> Result<Vec<String>> {
        let mut named = Vec::new();
        for profile in list::<AnalysisProfile>(Api::all(self.ctx.reporter.kube.clone()), Default::default()).await? {
            let namespace = profile.namespace().unwrap_or_default();
            let inputs =
                profile.spec.stages.iter().flat_map(Stage::and_gateway).flat_map(|stage| stage.into_owned().inputs);
            named.extend(inputs.filter_map(|input| Some(format!("{namespace}/{}", input.sha256?.to_lowercase()))));
        }
        Ok(named)
    }

    pub(super) async fn outputs_of(&self, job: &AnalysisJob) -> Result<Vec<String>> {
        let (namespace, mut hashes) = (&job.namespace().unwrap_or_default(), Vec::new());
        for file in job.status.iter().flat_map(|status| &status.stages).flat_map(|stage| &stage.files) {
            hashes.push(file.sha256.clone());
            if file.name == files::SCREENSHOTS {
                hashes.extend(self.frames_in(namespace, file).await?.into_iter().map(|frame| frame.sha256));
            }
        }
        Ok(hashes)
    }

    /// Reads the frames that an index of screenshots lists. The controller wrote the index, so no guest controls it.
    async fn frames_in(&self, namespace: &str, index: &File) -> Result<Vec<Frame>> {
        let length = index.bytes.unsigned_abs().min(LONGEST_INDEX);
        let chunks = match self.ctx.file_store.read(namespace, &index.sha256, 0..length).await {
            Err(file_store::Error::Store(bucket::Error::Missing)) => return Ok(Vec::new()),
            chunks => chunks?,
        };
        let content = chunks.map_ok(Vec::from).try_concat().await?;
        Ok(serde_json::from_slice(&content).map(|Index { frames }| frames).unwrap_or_default())
    }
}
