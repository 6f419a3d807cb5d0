//! Clearing away what transfers leave: discs in Proxmox, and files that nothing names. It also watches the file store.

use crate::fleet::Fleet;
use crate::library::Library;
use crate::model::files;
use crate::model::reasons::{Notice, Wait};
use crate::proxmox::Cause;
use crate::runtime::cache::Form;
use crate::runtime::objects::{KeptJob, Objects};
use crate::runtime::queue::Next;
use crate::runtime::reporter::Reporter;
use crate::store::Leader;
use crate::store::files::SpentDisc;
use anyhow::Result;
use kube::ResourceExt;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

/// Failures in a row after which a disc that cannot be deleted is told of.
const PATIENCE: u32 = 5;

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
        // A storage that cannot hold images never got this one.
        if let Some(error) = deleted.err().filter(|error| spent.uploaded || !error.is(Cause::StorageUnsuitable)) {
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
        self.objects.jobs.listed().await;
        let jobs = self.objects.jobs.all();
        let named = tokio::task::spawn_blocking(move || named_by(&jobs)).await?;
        let (doomed, more) = self.store.doom_files(&named).await?;
        for (namespace, sha256) in doomed {
            self.library.remove(&namespace, &sha256).await?;
        }
        if !more {
            bucket.remove_parts(Duration::from_secs(600)).await;
        }
        Ok(more)
    }
}

/// A finished job can outlast its rows. This takes seconds if there are very many.
fn named_by(jobs: &[(Uuid, KeptJob)]) -> Vec<String> {
    let mut named = Vec::new();
    for object in jobs.iter().filter_map(|(_, job)| job.object()) {
        let Ok(job) = &object.0 else { continue };
        let inputs = files::stored_inputs(&job.spec, &job.spec.stages, |_| Vec::new());
        let outputs = job.status.iter().flat_map(|status| &status.stages).flat_map(|stage| &stage.files);
        let hashes = inputs.iter().chain(outputs.map(|file| &file.sha256));
        named.extend(hashes.map(|sha256| format!("{}/{sha256}", job.namespace().unwrap_or_default())));
    }
    named
}
