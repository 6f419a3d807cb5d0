//! A stage's inputs: onto a disc before the VM is touched, and into the VM only once it is stamped.

use super::disks;
use crate::bucket;
use crate::controller::job::Reconciler;
use crate::controller::job::leased::{Leased, VmError};
use crate::controller::job::step::{AfterStep, Current, files_of};
use crate::file_store::{self, FileStore};
use crate::fleet::health::Activity;
use crate::guest::{GuestError, disc};
use crate::model::digest::Digest;
use crate::model::disks::ACCOUNT;
use crate::model::files::{self, Content};
use crate::model::reasons::Class;
use crate::proxmox::config::EMPTY_DRIVE;
use crate::proxmox::ownership::OwnedVm;
use crate::proxmox::storage::{Image, volume};
use crate::proxmox::{Cause, Delivery};
use crate::store::files::Disc;
use crate::store::slots::Discard;
use anyhow::Result;
use futures::TryStreamExt;
use std::io;
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

/// Why no disc could be made.
enum DiscError {
    /// The file with this hash is gone from the file store, or spoilt.
    Lost(String),
    FileStore(file_store::Error),
    Local(io::Error),
}

impl From<io::Error> for DiscError {
    fn from(error: io::Error) -> Self {
        Self::Local(error)
    }
}

/// Returns the inputs of the stage's own VM or of its gateway, whichever `leased` is.
fn inputs(stage: Current, leased: &Leased) -> Vec<(String, Content)> {
    let gateway = stage.spec.gateway_as_stage().filter(|_| leased.is_gateway());
    let spec = gateway.as_ref().unwrap_or(stage.spec);
    let mut inputs = files::inputs(&stage.job.spec, spec, |name| files_of(stage.rows, name));
    inputs.extend(spec.disks.first().map(|_| (ACCOUNT.into(), Content::Text(disks::account(stage)))));
    inputs
}

impl Reconciler {
    pub(super) async fn make_disc(&self, stage: Current<'_>, leased: &Leased<'_>) -> Result<AfterStep> {
        let (ctx, namespace) = (&self.ctx, &stage.row.namespace);
        let (pool, node) = (&leased.lease.pool, &leased.lease.node);
        let (client, storage) = (&leased.connection.client, pool.recipe.disc_storage.clone().unwrap_or_default());
        let _turn = ctx.fleet.budget.upload(node).await;
        let room = match client.room_for_images(node, &storage).await {
            Ok(room) => room,
            Err(error) => return leased.recover(Activity::Upload, error).await,
        };
        let image = match make_image(&ctx.file_store, namespace, inputs(stage, leased)).await {
            Ok(image) => image,
            Err(disc_error) => return leased.discard(&self.without_disc(namespace, disc_error).await?).await,
        };
        if let Err(error) = image.fits(room, &storage) {
            return leased.recover(Activity::Upload, error).await;
        }
        let disc = Disc { id: Uuid::new_v4(), node: node.clone(), storage };
        ctx.store.intend_disc(&disc, pool, leased.lease.vmid, leased.lease.id).await?;
        let uploaded = match client.upload_image(node, &disc.storage, &ctx.fleet.disc_name(disc.id), &image).await {
            // The privilege may have gone since the look above.
            Err(error) if error.delivery == Delivery::Refused(400) => {
                client.room_for_images(node, &disc.storage).await.and(Err(error))
            }
            uploaded => uploaded,
        };
        match uploaded {
            Ok(()) => ctx.fleet.health.worked(pool.uid, Activity::Upload, node),
            Err(error) if error.class() == Class::Definite => {
                return leased.discard(&Discard::costing_a_try(format!("cannot upload its disc: {error}"))).await;
            }
            Err(error) => return leased.recover(Activity::Upload, error).await,
        }
        ctx.metrics.moved("in", image.bytes);
        ctx.store.disc_uploaded(&disc).await?;
        Ok(AfterStep::Reread)
    }

    /// Gives the reason for letting the VM go, since a job that has to wait for a file does so in the queue.
    async fn without_disc(&self, namespace: &str, disc_error: DiscError) -> Result<Discard> {
        Ok(match disc_error {
            DiscError::Lost(sha256) => {
                self.ctx.file_store.remove(namespace, &sha256).await?;
                Discard::because(format!("the file {sha256} is gone from the store, or spoilt"))
            }
            DiscError::FileStore(error) => {
                self.ctx.file_store_failed(&error).await?;
                Discard::because(error.to_string())
            }
            DiscError::Local(error) => {
                Discard::costing_a_try(format!("the controller cannot make a disc in its temporary folder: {error}"))
            }
        })
    }
}

async fn make_image(
    file_store: &FileStore,
    namespace: &str,
    inputs: Vec<(String, Content)>,
) -> Result<Image, DiscError> {
    let mut files = Vec::new();
    for (name, content) in inputs {
        let mut file = tokio::fs::File::from(tempfile::tempfile()?);
        match content {
            Content::Text(text) => file.write_all(text.as_bytes()).await?,
            Content::Stored(sha256) => download(file_store, namespace, &sha256, &mut file).await?,
        }
        file.flush().await?;
        files.push((name, file.into_std().await));
    }
    Ok(tokio::task::spawn_blocking(|| disc::write_iso(files)).await.map_err(io::Error::other)??)
}

async fn download(
    file_store: &FileStore,
    namespace: &str,
    sha256: &str,
    file: &mut tokio::fs::File,
) -> Result<(), DiscError> {
    let disc_error = |error| match error {
        file_store::Error::Store(bucket::Error::Missing) => DiscError::Lost(sha256.into()),
        error => DiscError::FileStore(error),
    };
    let broke_off = |error: io::Error| disc_error(bucket::Error::Unavailable(error.to_string()).into());
    let bytes = file_store.size(namespace, sha256).await.map_err(disc_error)?;
    let (mut chunks, mut digest) =
        (file_store.read(namespace, sha256, 0..bytes).await.map_err(disc_error)?, Digest::default());
    while let Some(chunk) = chunks.try_next().await.map_err(broke_off)? {
        digest.update(&chunk);
        file.write_all(&chunk).await?;
    }
    if digest.sha256() == sha256 { Ok(()) } else { Err(DiscError::Lost(sha256.into())) }
}

impl Leased<'_> {
    /// Puts the disc in the drive. With a shell, its files are copied and it is taken out again.
    pub(super) async fn deliver(&self, stage: Current<'_>, disc: &Disc) -> Result<(), VmError> {
        let image = volume(&disc.storage, &self.jobs.ctx.fleet.disc_name(disc.id));
        let own = self.load_drive(disc, &format!("{image},media=cdrom")).await?;
        let Some(place) = &self.lease.pool.recipe.work_folder else { return Ok(()) };
        let files = Vec::from_iter(inputs(stage, self).into_iter().map(|(name, content)| (name, content.sha256())));
        match self.guest(&own).copy_from_disc(place, self.lease.id, &files).await {
            Ok(()) => self.load_drive(disc, EMPTY_DRIVE).await.map(drop),
            Err(GuestError::Proxmox(error)) if error.class() != Class::Definite && !error.is(Cause::AgentSilent) => {
                Err(error.into())
            }
            Err(why) => Err(self.unfit(&format!("could not copy its inputs: {why}"))),
        }
    }

    /// Changes the disc, but only in a VM that has just been seen to be ours and stamped for this stage.
    async fn load_drive(&self, disc: &Disc, medium: &str) -> Result<OwnedVm, VmError> {
        let own = self.find_stamped().await?;
        let drive = own.config.disc_drive(&disc.storage).ok_or_else(|| self.unfit("has no empty CD drive"))?;
        match self.connection.client.configure(&own, &[(drive, medium)]).await {
            Err(error) if error.class() == Class::Definite => {
                Err(self.unfit(&format!("cannot change its disc: {error}")))
            }
            loaded => Ok(loaded.map(|()| own)?),
        }
    }
}
