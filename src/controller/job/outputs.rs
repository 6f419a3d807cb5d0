//! Reading one of a stage's outputs into the file store.

use super::plan::outputs::{self, Wanted};
use super::{SOON, Then, Turn};
use crate::api::files::{DEFAULT_MAX_BYTES, File, MissingFile, OutputFile};
use crate::api::job::Stage;
use crate::guest::files::{Sink, Unread};
use crate::guest::screen::Camera;
use crate::model::files::SCREENSHOTS;
use crate::model::frames::Index;
use crate::model::identity::storable;
use crate::model::pace::backoff;
use crate::proxmox::Error;
use crate::store::stages::Gathered;
use crate::{library, objects};
use anyhow::Result;
use std::time::Duration;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;

/// A file's name in the store is its hash, so it waits in a nameless file until that is known.
type Spool = Sink<tokio::fs::File>;

fn missing(name: String, why: &str) -> Gathered {
    Gathered::Missing(MissingFile { name, message: storable(why) })
}

impl Turn<'_> {
    pub(super) async fn gather(self, stage: &Stage, wanted: Wanted) -> Result<Then> {
        self.jobs.wakeups.jobs.step_aside(self.row.job_uid);
        let name = wanted.name().to_owned();
        let gathered = match wanted {
            Wanted::Known { name, text } => self.store_text(name, text).await,
            Wanted::Screenshots => self.index_frames().await,
            Wanted::InGuest(output) => match self.read_in_time(stage, &output).await {
                Ok(spool) => self.store_spool(output.name, spool).await.map(Gathered::Stored),
                Err(why) => Ok(missing(output.name, &why)),
            },
        };
        match gathered {
            Ok(file) => Ok(Then::Plan(self.jobs.store.add_file(self.row, &file).await?)),
            Err(error @ library::Error::Store(objects::Error::TooLarge(_))) => {
                Ok(Then::Plan(self.jobs.store.add_file(self.row, &missing(name, &error.to_string())).await?))
            }
            Err(library::Error::Database(error)) => Err(error.into()),
            Err(library::Error::BeingRemoved) => self.wait_for_store().await,
            Err(error) => {
                self.store_failed(&error).await?;
                self.wait_for_store().await
            }
        }
    }

    /// The store's outage does not count against the time for reading.
    pub(super) async fn wait_for_store(self) -> Result<Then> {
        if let Some(verdict) = &self.row.verdict {
            self.jobs.store.wind_up(self.row, verdict).await?;
        }
        Ok(Then::Next(SOON))
    }

    async fn store_text(self, name: String, text: String) -> Result<Gathered, library::Error> {
        let bytes = text.len() as i64;
        let sha256 = self.jobs.library.put_bytes(&self.row.namespace, text.into()).await?;
        Ok(Gathered::Stored(File { name, sha256, bytes, truncated: false }))
    }

    /// Takes the last frame first.
    async fn index_frames(self) -> Result<Gathered, library::Error> {
        let (photographer, earlier) = (&self.jobs.photographer, self.row.frames.clone());
        let frames = match photographer.shoot(&mut Camera::default(), self.row).await {
            Ok(png) => photographer.keep(self.row, png).await?.and_then(|mut rows| rows.pop()?.frames).or(earlier),
            Err(unseen) if earlier.is_none() => return Ok(missing(SCREENSHOTS.into(), &unseen.to_string())),
            Err(_) => earlier,
        };
        let index = serde_json::json!(Index { frames: frames.unwrap_or_default() });
        self.store_text(SCREENSHOTS.into(), format!("{index:#}\n")).await
    }

    async fn store_spool(
        self,
        name: String,
        Sink { writer, digest, truncated, .. }: Spool,
    ) -> Result<File, library::Error> {
        let (sha256, chunks) = (digest.sha256(), ReaderStream::with_capacity(writer, 256 << 10));
        self.jobs.library.put(&self.row.namespace, &sha256, Box::pin(chunks)).await?;
        self.jobs.metrics.moved("out", digest.bytes);
        Ok(File { name, sha256, bytes: digest.bytes.cast_signed(), truncated })
    }

    /// Tries until the time for reading is up. An error says why the file is missing.
    async fn read_in_time(self, stage: &Stage, output: &OutputFile) -> Result<Spool, String> {
        let mut last_error = String::new();
        let keep_trying = async {
            let mut failures = 0;
            loop {
                match self.read(output).await {
                    Err(Unread::Proxmox(error)) => last_error = format!(": {}", error.advice()),
                    read => return read.map_err(|unread| unread.to_string()),
                }
                tokio::time::sleep(backoff(failures, Duration::from_secs(5))).await;
                failures += 1;
            }
        };
        let timely = tokio::time::timeout(outputs::time_left(stage, self.row), keep_trying).await;
        timely.unwrap_or_else(|_| Err(format!("it was not read within outputsTimeoutSeconds{last_error}")))
    }

    async fn read(self, output: &OutputFile) -> Result<Spool, Unread> {
        let leased = self.leased().await.map_err(Error::not_sent)?;
        let own = leased.find().await?.map_err(|why| Unread::Missing(why.message))?;
        let limit = output.max_bytes.map_or(DEFAULT_MAX_BYTES, i64::unsigned_abs).min(self.jobs.library.max_bytes);
        let mut spool = Sink::new(tokio::fs::File::from(tempfile::tempfile()?), limit);
        match self.row.command_ticket.as_ref().map(|ticket| &ticket.place).or(leased.pool.recipe.workplace.as_ref()) {
            Some(place) => leased.guest(&own).fetch(place, &output.path, output.archive, &mut spool).await?,
            None => leased.guest(&own).fetch_bare(&output.path, &mut spool).await?,
        }
        spool.writer.flush().await?;
        spool.writer.rewind().await?;
        Ok(spool)
    }
}
