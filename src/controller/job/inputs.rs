//! A stage's inputs: onto a disc before the VM is touched, and into the VM only once it is stamped.

use super::leased::Leased;
use super::{Then, Turn};
use crate::api::job::Stage;
use crate::fleet::health::Step;
use crate::fleet::ownership::Own;
use crate::guest::{Unfit, disc};
use crate::library::{self, Library};
use crate::model::digest::{Digest, sha256};
use crate::model::files::{self, Content};
use crate::model::reasons::{Class, Wait};
use crate::objects;
use crate::proxmox::config::EMPTY_DRIVE;
use crate::proxmox::storage::{Image, volume};
use crate::proxmox::{self, Cause, Fate};
use crate::runtime::queue::Next;
use crate::store::files::Disc;
use crate::store::slots::Discard;
use anyhow::Result;
use futures::TryStreamExt;
use std::io;
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

/// Why no disc could be made.
enum Unmade {
    /// The file with this hash is gone from the store, or spoilt.
    Lost(String),
    Store(library::Error),
    Local(io::Error),
}

impl From<io::Error> for Unmade {
    fn from(error: io::Error) -> Self {
        Self::Local(error)
    }
}

impl Turn<'_> {
    fn inputs(self, stage: &Stage) -> Vec<(String, Content)> {
        files::inputs(&self.job.spec, stage, |name| super::files_of(self.rows, name))
    }

    pub(super) async fn make_disc(self, stage: &Stage) -> Result<Then> {
        let (leased, jobs) = (self.leased().await?, self.jobs);
        let (pool, node) = (leased.pool, &leased.lease.node);
        let (client, storage) = (&leased.connection.client, pool.recipe.disc_storage.clone().unwrap_or_default());
        let _turn = jobs.fleet.budget.upload(node).await;
        let room = match client.room_for_images(node, &storage).await {
            Ok(room) => room,
            Err(error) => return leased.held_up(Step::Upload, error).await,
        };
        let image = match burn(&jobs.library, &self.row.namespace, self.inputs(stage)).await {
            Ok(image) => image,
            Err(unmade) => return leased.discard(&self.without_disc(unmade).await?).await,
        };
        if let Err(error) = image.fits(room, &storage) {
            return leased.held_up(Step::Upload, error).await;
        }
        let disc = Disc { id: Uuid::new_v4(), node: node.clone(), storage };
        jobs.store.intend_disc(&disc, pool, leased.lease.vmid, self.lease_id()).await?;
        let uploaded = match client.upload_image(node, &disc.storage, &jobs.fleet.disc_name(disc.id), &image).await {
            // The privilege may have gone since the look above.
            Err(error) if error.fate == Fate::Refused(400) => {
                client.room_for_images(node, &disc.storage).await.and(Err(error))
            }
            uploaded => uploaded,
        };
        match uploaded {
            Ok(()) => jobs.fleet.health.worked(pool.uid, Step::Upload, node),
            Err(error) if error.class() == Class::Definite => {
                return leased.discard(&Discard::spending(format!("cannot upload its disc: {error}"))).await;
            }
            Err(error) => return leased.held_up(Step::Upload, error).await,
        }
        jobs.metrics.moved("in", image.bytes);
        jobs.store.disc_uploaded(&disc).await?;
        Ok(Then::Next(Next::Again))
    }

    /// A job that has to wait for a file does so in the queue, and not with a VM.
    async fn without_disc(self, unmade: Unmade) -> Result<Discard> {
        Ok(match unmade {
            Unmade::Lost(sha256) => {
                self.jobs.library.remove(&self.row.namespace, &sha256).await?;
                Discard::because(format!("the file {sha256} is gone from the store, or spoilt"))
            }
            Unmade::Store(error) => {
                self.store_failed(&error).await?;
                Discard::because(error.to_string())
            }
            Unmade::Local(error) => {
                Discard::spending(format!("the controller cannot make a disc in its temporary folder: {error}"))
            }
        })
    }

    pub(super) async fn store_failed(self, error: &library::Error) -> Result<()> {
        tracing::warn!("{error}");
        let fault = if matches!(error, library::Error::NotConfigured) {
            Wait::FilesNotConfigured
        } else {
            Wait::FilesUnavailable
        };
        self.jobs.store.set_files_fault(Some(fault)).await?;
        Ok(())
    }
}

async fn burn(library: &Library, namespace: &str, inputs: Vec<(String, Content)>) -> Result<Image, Unmade> {
    let mut files = Vec::new();
    for (name, content) in inputs {
        let mut file = tokio::fs::File::from(tempfile::tempfile()?);
        match content {
            Content::Text(text) => file.write_all(text.as_bytes()).await?,
            Content::Stored(sha256) => download(library, namespace, &sha256, &mut file).await?,
        }
        file.flush().await?;
        files.push((name, file.into_std().await));
    }
    Ok(tokio::task::spawn_blocking(|| disc::burn(files)).await.map_err(io::Error::other)??)
}

async fn download(library: &Library, namespace: &str, sha256: &str, file: &mut tokio::fs::File) -> Result<(), Unmade> {
    let unmade = |error| match error {
        library::Error::Store(objects::Error::Missing) => Unmade::Lost(sha256.into()),
        error => Unmade::Store(error),
    };
    let broke_off = |error: io::Error| unmade(objects::Error::Unavailable(error.to_string()).into());
    let bytes = library.size(namespace, sha256).await.map_err(unmade)?;
    let (mut chunks, mut digest) =
        (library.read(namespace, sha256, 0..bytes).await.map_err(unmade)?, Digest::default());
    while let Some(chunk) = chunks.try_next().await.map_err(broke_off)? {
        digest.update(&chunk);
        file.write_all(&chunk).await?;
    }
    if digest.sha256() == sha256 { Ok(()) } else { Err(Unmade::Lost(sha256.into())) }
}

impl Leased<'_> {
    /// Puts the disc in the drive. With a shell, its files are copied and it is taken out again.
    pub async fn deliver(&self, stage: &Stage, disc: &Disc) -> proxmox::Result<Result<(), Discard>> {
        let image = volume(&disc.storage, &self.turn.jobs.fleet.disc_name(disc.id));
        let own = match self.load_drive(disc, &format!("{image},media=cdrom")).await? {
            Ok(own) => own,
            Err(why) => return Ok(Err(why)),
        };
        let Some(place) = &self.pool.recipe.workplace else { return Ok(Ok(())) };
        let with_hash = |(name, content)| match content {
            Content::Text(text) => (name, sha256(text)),
            Content::Stored(sha256) => (name, sha256),
        };
        let files: Vec<_> = self.turn.inputs(stage).into_iter().map(with_hash).collect();
        let why = match self.guest(&own).copy_from_disc(place, self.turn.lease_id(), &files).await {
            Ok(()) => return Ok(self.load_drive(disc, EMPTY_DRIVE).await?.map(drop)),
            Err(Unfit::Proxmox(error)) if error.class() != Class::Definite && !error.is(Cause::AgentSilent) => {
                return Err(error);
            }
            Err(unfit) => unfit,
        };
        Ok(Err(Discard::spending(format!("VM {} could not copy its inputs: {why}", own.vm.vmid))))
    }

    /// Only on a VM that has just been seen to be ours and stamped for this stage.
    async fn load_drive(&self, disc: &Disc, medium: &str) -> proxmox::Result<Result<Own, Discard>> {
        let replace = |why: &str| Discard::spending(format!("VM {} {why}", self.lease.vmid));
        let own = match self.find().await? {
            Ok(own) if own.marker.job == Some(self.stamp_text()) => own,
            Ok(_) => return Ok(Err(replace("has lost its stamp"))),
            Err(why) => return Ok(Err(why)),
        };
        let Some(drive) = own.config.disc_drive(&disc.storage) else {
            return Ok(Err(replace("has no empty CD drive")));
        };
        match self.connection.client.configure(&own.vm, &own.config, &[(drive, medium)]).await {
            Err(error) if error.class() == Class::Definite => {
                Ok(Err(replace(&format!("cannot change its disc: {error}"))))
            }
            loaded => loaded.map(|()| Ok(own)),
        }
    }
}
