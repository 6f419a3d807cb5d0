//! The screenshots of running stages. It has a queue of its own, so that a slow display delays no stage.

use crate::api::containment::Screenshots;
use crate::fleet::Fleet;
use crate::guest::screen::{Camera, Display, Unseen};
use crate::library::{self, Library};
use crate::model::frames::{self, Frame};
use crate::model::pace::{between, seconds};
use crate::proxmox;
use crate::runtime::objects::Objects;
use crate::runtime::queue::Next;
use crate::store::Leader;
use crate::store::stages::{Rows, StageRow, State};
use anyhow::Result;
use jiff::Timestamp;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

/// A look may have to wait for other screens, or for a new leader.
const SLACK: Duration = Duration::from_secs(15);

pub struct Photographer {
    pub store: Leader,
    pub fleet: Arc<Fleet>,
    pub objects: Arc<Objects>,
    pub library: Library,
}

/// Says so if nobody has looked at the stage's screen for much longer than was asked.
pub fn lapse(row: &StageRow, wish: Screenshots, until: Timestamp) -> Option<String> {
    let since = row.looked_at.or(row.handed_over_at)?;
    (between(since, until) > seconds(wish.every_seconds) + SLACK)
        .then(|| format!("no frame was taken from {since:.0} to {until:.0}: the controller or its database was down"))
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
            let miss = self.look(&mut camera, row).await?;
            self.store.note_look(row, lapse(row, wish, row.now).or(miss).as_deref()).await?;
            tokio::time::sleep(seconds(wish.every_seconds)).await;
        }
    }

    /// Takes a frame if there is room for one. Returns why it was missed, if it was.
    async fn look(&self, camera: &mut Camera, row: &StageRow) -> Result<Option<String>> {
        if !frames::is_wanted(row.frames.as_deref().unwrap_or_default(), "", false) {
            return Ok(None);
        }
        let why = match self.shoot(camera, row).await {
            Err(unseen) => unseen.to_string(),
            Ok(png) => match self.keep(row, png).await {
                Ok(_) => return Ok(None),
                Err(library::Error::Database(error)) => return Err(error.into()),
                Err(_) => "the file store was down or full".into(),
            },
        };
        Ok(Some(format!("frames were missed from {:.0} on: {why}", row.now)))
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
