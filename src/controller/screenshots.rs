//! The screenshot loop takes the frames of running stages. It has a queue of its own, so that a slow display delays no stage.
//!
//! ```text
//! the stage runs ─▶ look at the screen ─▶ store the frame if it differs ─▶ sleep `everySeconds`
//!                          ▲                                                     │
//!                          └─────────────────────────────────────────────────────┘
//! ```
//!
//! The loop ends when the stage stops running. The job loop takes the last frame, as it collects.

use super::context::Context;
use crate::api::containment::Screenshots;
use crate::file_store;
use crate::guest::screen::{Display, ScreenError, ScreenReader};
use crate::model::digest::sha256;
use crate::model::frames::{self, Frame};
use crate::model::timing::{between, seconds};
use crate::proxmox;
use crate::runtime::queue::Next;
use crate::store::phases::{HandOver, LeaseState, Running, Screen, StagePhase, StageRow};
use anyhow::Result;
use jiff::Timestamp;
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

/// A look may be this late without being a gap, since it may have to wait for other screens or for a new leader.
const SLACK: Duration = Duration::from_secs(15);

/// Describes the gap, if nobody has looked at the screen for much longer than was asked.
pub fn gap(screen: &Screen, hand_over: &HandOver, wish: Screenshots, until: Timestamp) -> Option<String> {
    let since = screen.looked_at.unwrap_or(hand_over.at);
    (between(since, until) > seconds(wish.every_seconds) + SLACK)
        .then(|| format!("no frame was taken from {since:.0} to {until:.0}: the controller or its database was down"))
}

/// Takes the frames of a job's current stage, all but the last.
pub async fn follow(ctx: Arc<Context>, job: Uuid) -> Result<Next> {
    let (mut reader, mut followed) = (ScreenReader::default(), None);
    loop {
        let rows = ctx.store.stages(job).await?;
        let Some(row @ StageRow { phase: StagePhase::Running(running), .. }) = rows.last() else {
            return Ok(Next::Idle);
        };
        let object = ctx.objects.jobs.get(job);
        let wish = object.and_then(|object| object.0.as_ref().ok()?.spec.stages.get(row.position)?.screenshots);
        let Some(wish) = wish else { return Ok(Next::Idle) };
        if *followed.get_or_insert(row.id) != row.id {
            return Ok(Next::Again);
        }
        let miss = look(&ctx, &mut reader, row, running).await?;
        ctx.store.note_look(row, gap(&running.screen, &running.hand_over, wish, row.now).or(miss).as_deref()).await?;
        tokio::time::sleep(seconds(wish.every_seconds)).await;
    }
}

/// Takes a frame if there is room for one. Returns why it was missed, if it was.
async fn look(ctx: &Context, reader: &mut ScreenReader, row: &StageRow, running: &Running) -> Result<Option<String>> {
    if !frames::is_wanted(&running.screen.frames, "", false) {
        return Ok(None);
    }
    let why = match take(ctx, reader, &running.lease).await {
        Err(error) => error.to_string(),
        Ok(png) => match store(ctx, row, &running.screen, png).await {
            Ok(_) => return Ok(None),
            Err(file_store::Error::Database(error)) => return Err(error.into()),
            Err(_) => "the file store was down or full".into(),
        },
    };
    Ok(Some(format!("frames were missed from {:.0} on: {why}", row.now)))
}

/// Takes a screenshot of a lease's VM, as a PNG.
pub async fn take(ctx: &Context, reader: &mut ScreenReader, lease: &LeaseState) -> Result<Vec<u8>, ScreenError> {
    let lease = lease.live().ok_or(ScreenError::Absent("the lease has ended".into()))?;
    let connection = ctx.fleet.connections.get(&lease.pool.recipe.secret).await.map_err(proxmox::Error::not_sent)?;
    reader.screenshot(&Display { client: &connection.client, installation: ctx.fleet.installation, lease }).await
}

/// Stores a screenshot as a frame, if it differs from the one before. Returns the frames of a stage that collects.
pub async fn store(
    ctx: &Context,
    row: &StageRow,
    screen: &Screen,
    png: Vec<u8>,
) -> Result<Vec<Frame>, file_store::Error> {
    let frame = Frame { time: row.now, sha256: sha256(&png), bytes: png.len() as i64 };
    if frames::is_wanted(&screen.frames, &frame.sha256, matches!(row.phase, StagePhase::Collecting(_))) {
        ctx.file_store.put_bytes(row, png).await?;
        if let Some(StagePhase::Collecting(now)) = ctx.store.add_frame(row, &frame).await?.pop().map(|row| row.phase) {
            return Ok(now.screen.frames);
        }
    }
    Ok(screen.frames.clone())
}
