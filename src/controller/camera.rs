//! The screenshots of running stages. It has a queue of its own, so that a slow display delays no stage.

use crate::fleet::Fleet;
use crate::guest::screen::{Camera, Display, Unseen};
use crate::library::{self, Library};
use crate::model::frames::{self, Frame};
use crate::model::pace::seconds;
use crate::proxmox;
use crate::runtime::objects::Objects;
use crate::runtime::queue::Next;
use crate::store::Leader;
use crate::store::stages::{Rows, StageRow, State};
use anyhow::Result;
use std::sync::Arc;
use uuid::Uuid;

pub struct Photographer {
    pub store: Leader,
    pub fleet: Arc<Fleet>,
    pub objects: Arc<Objects>,
    pub library: Library,
}

impl Photographer {
    /// Takes the frames of a job's current stage, all but the last.
    pub async fn follow(self: Arc<Self>, job: Uuid) -> Result<Next> {
        let (mut camera, mut followed) = (Camera::default(), None);
        loop {
            let rows = self.store.stages(job).await?;
            let running = rows.last().filter(|row| row.state == State::Running && row.verdict.is_none());
            let wish =
                self.objects.jobs.get(job).and_then(|object| {
                    object.0.as_ref().ok()?.spec.stages.get(rows.len().checked_sub(1)?)?.screenshots
                });
            let Some((row, wish)) = running.zip(wish) else { return Ok(Next::Idle) };
            if *followed.get_or_insert(row.id) != row.id {
                return Ok(Next::Again);
            }
            if frames::is_wanted(row.frames.as_deref().unwrap_or_default(), "", false) {
                match self.shoot(&mut camera, row).await {
                    Ok(png) => _ = self.keep(row, png).await?,
                    // The last frame's failure is the one that the status tells.
                    Err(unseen) => tracing::debug!(job = row.job, "no screenshot: {unseen}"),
                }
            }
            tokio::time::sleep(seconds(wish.every_seconds)).await;
        }
    }

    pub async fn shoot(&self, camera: &mut Camera, row: &StageRow) -> Result<Vec<u8>, Unseen> {
        let (lease, pool) =
            row.lease.as_ref().zip(row.target.as_ref()).ok_or(Unseen::Absent("the lease has ended".into()))?;
        let connection = self.fleet.connections.get(&pool.recipe.secret).await.map_err(proxmox::Error::not_sent)?;
        camera.shoot(&Display { client: &connection.client, installation: self.fleet.installation, lease }).await
    }

    /// Returns the job's rows, if that changed them.
    pub async fn keep(&self, row: &StageRow, png: Vec<u8>) -> Result<Option<Rows>, library::Error> {
        let frame = Frame { time: row.now, sha256: crate::model::digest::sha256(&png), bytes: png.len() as i64 };
        if !frames::is_wanted(row.frames.as_deref().unwrap_or_default(), &frame.sha256, row.verdict.is_some()) {
            return Ok(None);
        }
        self.library.put_bytes(&row.namespace, png).await?;
        Ok(Some(self.store.add_frame(row, &frame).await?))
    }
}
