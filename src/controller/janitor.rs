//! Clearing away what transfers leave: discs in Proxmox, and files that nothing names. It also watches the file store.

use crate::api::files::File;
use crate::api::job::AnalysisJob;
use crate::api::profile::AnalysisProfile;
use crate::fleet::Fleet;
use crate::kubernetes::list;
use crate::library::{self, Library};
use crate::model::files;
use crate::model::frames::{Frame, Index};
use crate::model::reasons::{Notice, Wait};
use crate::objects;
use crate::proxmox::Cause;
use crate::runtime::cache::Form;
use crate::runtime::objects::Objects;
use crate::runtime::queue::Next;
use crate::runtime::reporter::Reporter;
use crate::store::Leader;
use crate::store::files::SpentDisc;
use anyhow::Result;
use futures::TryStreamExt;
use kube::{Api, ResourceExt};
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

/// Failures in a row after which a disc that cannot be deleted is told of.
const PATIENCE: u32 = 5;
const LONGEST_INDEX: u64 = 1 << 20;

pub struct Janitor {
    pub store: Leader,
    pub fleet: Arc<Fleet>,
    pub objects: Arc<Objects>,
    pub reporter: Reporter,
    pub library: Library,
    /// How long an upload whose reply was lost may take to appear.
    pub settle: Duration,
}

impl Janitor {
    pub async fn delete_disc(self: Arc<Self>, id: Uuid, failures: u32) -> Result<Next> {
        let Some(spent) = self.store.spent_discs(Some(id)).await?.pop() else { return Ok(Next::Idle) };
        let (SpentDisc { disc, pool, .. }, name) = (&spent, self.fleet.disc_name(id));
        tracing::Span::current().record("pool", &pool.name);
        let connection = self.fleet.connections.get(&pool.recipe.secret).await?;
        let deleted = connection.client.delete_image(&disc.node, &disc.storage, &name).await;
        // A storage that refuses this has most likely refused the upload too. So it must not hold up the pool's deletion.
        let was_refused = |cause| !spent.uploaded && matches!(cause, Cause::StorageUnsuitable | Cause::Forbidden);
        let refusal = deleted.as_ref().err().filter(|error| error.is(Cause::Forbidden)).map(|error| error.to_string());
        if let Some(error) = deleted.err().filter(|error| !was_refused(error.cause)) {
            if failures == PATIENCE {
                let note = format!(
                    "cannot delete {name} from {} on {}, and will keep trying: {}",
                    disc.storage,
                    disc.node,
                    error.advice()
                );
                self.reporter.warn_of_pool(pool, Notice::LeakedDisk, &note);
            }
            return Err(error.into());
        }
        if !spent.uploaded && spent.age_seconds < self.settle.as_secs_f64() {
            return Ok(Next::After(self.settle));
        }
        if let Some(refusal) = refusal {
            let note =
                format!("{name} may be left on {} on {}, and cannot be deleted: {refusal}", disc.storage, disc.node);
            self.reporter.warn_of_pool(pool, Notice::LeakedDisk, &note);
        }
        self.store.forget_disc(&spent).await?;
        Ok(Next::Idle)
    }

    /// Says whether jobs that need the store must wait. A store that is thought to be sound is left alone.
    pub async fn check_store(&self) -> Result<()> {
        let fault = match &self.library.bucket {
            None => Some(Wait::FilesNotConfigured),
            Some(_) if self.store.files_fault().await?.is_none() => return Ok(()),
            Some(bucket) => bucket
                .probe()
                .await
                .inspect_err(|error| tracing::warn!("{error}"))
                .err()
                .map(|_| Wait::FilesUnavailable),
        };
        Ok(self.store.set_files_fault(fault).await.map(drop)?)
    }

    /// Removes a batch of the files that are a day old and that nothing names. Returns whether there may be more.
    pub async fn remove_unused_files(&self) -> Result<bool> {
        let Some(bucket) = &self.library.bucket else { return Ok(false) };
        let (doomed, more) = match self.store.has_idle_files().await? {
            true => {
                let named = [self.named_by_jobs_alone().await?, self.named_by_profiles().await?].concat();
                self.store.doom_files(&named).await?
            }
            false => (Vec::new(), false),
        };
        for (namespace, sha256) in doomed {
            self.library.remove(&namespace, &sha256).await?;
        }
        if !more {
            bucket.remove_parts(Duration::from_secs(600)).await;
        }
        Ok(more)
    }

    /// The files, as `NAMESPACE/SHA256`, of the few jobs that have no rows to name them, as after a restore.
    async fn named_by_jobs_alone(&self) -> Result<Vec<String>> {
        let mut named = Vec::new();
        for uid in self.store.jobs_without_rows(&self.objects.job_uids().await).await? {
            let Some(kept) = self.objects.jobs.kept(uid) else { continue };
            let object = match kept.finished() {
                Some(finished) => finished.fetch(&self.reporter.kube, uid).await?,
                None => kept.object(),
            };
            if let Some(job) = object.as_ref().and_then(|object| object.0.as_ref().ok()) {
                let namespace = job.namespace().unwrap_or_default();
                named
                    .extend(self.files_of(job, &namespace).await?.iter().map(|sha256| format!("{namespace}/{sha256}")));
            }
        }
        Ok(named)
    }

    async fn named_by_profiles(&self) -> Result<Vec<String>> {
        let mut named = Vec::new();
        for profile in list::<AnalysisProfile>(Api::all(self.reporter.kube.clone()), Default::default()).await? {
            let namespace = profile.namespace().unwrap_or_default();
            let inputs = profile.spec.stages.into_iter().flat_map(|stage| stage.inputs);
            named.extend(inputs.filter_map(|input| Some(format!("{namespace}/{}", input.sha256?.to_lowercase()))));
        }
        Ok(named)
    }

    async fn files_of(&self, job: &AnalysisJob, namespace: &str) -> Result<Vec<String>> {
        let mut hashes = files::stored_inputs(&job.spec, &job.spec.stages, |_| Vec::new());
        for file in job.status.iter().flat_map(|status| &status.stages).flat_map(|stage| &stage.files) {
            hashes.push(file.sha256.clone());
            if file.name == files::SCREENSHOTS {
                hashes.extend(self.frames_in(namespace, file).await?.into_iter().map(|frame| frame.sha256));
            }
        }
        Ok(hashes)
    }

    /// An index is the controller's own work, and not a guest's.
    async fn frames_in(&self, namespace: &str, index: &File) -> Result<Vec<Frame>> {
        let length = index.bytes.unsigned_abs().min(LONGEST_INDEX);
        let chunks = match self.library.read(namespace, &index.sha256, 0..length).await {
            Err(library::Error::Store(objects::Error::Missing)) => return Ok(Vec::new()),
            chunks => chunks?,
        };
        let content = chunks.map_ok(Vec::from).try_concat().await?;
        Ok(serde_json::from_slice(&content).map(|Index { frames }| frames).unwrap_or_default())
    }
}
