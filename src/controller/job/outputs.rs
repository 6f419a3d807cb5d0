//! Reading one of a stage's outputs into the file store.
//!
//! Only the guest can lose an output. Whatever else goes wrong is a delay, which uses none of the guest's time.

use super::leased::Leased;
use super::pause::GRACE;
use super::plan::outputs::{self, Wanted};
use super::{Then, Turn};
use crate::api::files::{DEFAULT_MAX_BYTES, File, MissingFile, OutputFile};
use crate::controller::camera;
use crate::fleet::budget;
use crate::guest::screen::{Camera, Unseen};
use crate::guest::{Guest, Unfit};
use crate::model::digest::Digest;
use crate::model::files::SCREENSHOTS;
use crate::model::frames::{self, Index};
use crate::model::identity::storable;
use crate::model::pace::{Poll, between};
use crate::model::reasons::Class;
use crate::proxmox::{self, Cause};
use crate::runtime::queue::Next;
use crate::store::stages::{Gathered, StageRow};
use crate::{library, objects};
use anyhow::Result;
use std::time::{Duration, Instant};
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;

/// How long a transfer keeps its node's turn before the others get theirs.
const SLICE: Duration = Duration::from_secs(15);
const RETRY: Poll = Poll { fraction: 8, millis: 1000..=15_000 };
/// The least that a failed try costs the guest, so that its time runs out however fast it fails.
const LEAST_CHARGE: Duration = Duration::from_secs(1);

/// Why an output has not been stored.
enum Setback {
    /// Trying again would not help.
    Missing(String),
    /// The guest did not deliver, and may on another try.
    Guest(String),
    Outage(String),
    Store(library::Error),
}

impl From<library::Error> for Setback {
    fn from(error: library::Error) -> Self {
        match error {
            library::Error::Store(objects::Error::TooLarge(_)) => Self::Missing(error.to_string()),
            error => Self::Store(error),
        }
    }
}

impl From<std::io::Error> for Setback {
    fn from(error: std::io::Error) -> Self {
        Self::Outage(format!("the controller cannot write to its temporary folder: {error}"))
    }
}

impl From<Unfit> for Setback {
    fn from(unfit: Unfit) -> Self {
        let why = unfit.to_string();
        match unfit {
            Unfit::Failed(_) => Self::Missing(why),
            Unfit::Late => Self::Guest(why),
            Unfit::Proxmox(error) => match error.cause {
                Cause::Guest | Cause::Garbled | Cause::NotRunning | Cause::AgentNotConfigured => Self::Missing(why),
                _ if error.may_be_the_guests() => Self::Guest(why),
                _ => Self::Outage(why),
            },
        }
    }
}

fn outage(error: proxmox::Error) -> Setback {
    Setback::Outage(error.advice())
}

fn waited(row: &StageRow) -> Duration {
    between(row.verdict_at.unwrap_or(row.now), row.now)
}

/// A file's name in the store is its hash, so it waits in a nameless file until that is known.
struct Spool {
    content: tokio::fs::File,
    file: File,
}

impl Turn<'_> {
    /// The guest may be asked for `time_left`.
    pub(super) async fn gather(self, wanted: Wanted, time_left: Duration) -> Result<Then> {
        let Self { jobs, row, .. } = self;
        jobs.wakeups.jobs.step_aside(row.job_uid);
        let (name, mut asked) = (wanted.name().to_owned(), Duration::ZERO);
        let stored = match wanted {
            Wanted::Lost(MissingFile { message, .. }) => Err(Setback::Missing(message)),
            Wanted::Known { name, text } => self.store_text(name, text).await,
            Wanted::Screenshots => self.index_frames().await,
            Wanted::Declared(output) => self.fetch(&output, time_left, &mut asked).await,
            Wanted::Stream(output, expected) => match self.fetch(&output, time_left, &mut asked).await {
                Err(Setback::Missing(why)) => {
                    Err(Setback::Missing(format!("cannot read sandpool's copy in the guest: {why}")))
                }
                fetched => fetched.map(|file| outputs::judge_stream(file, &expected)),
            },
        };
        let gathered = match stored {
            Ok(file) => Gathered::Stored(file),
            Err(Setback::Missing(why)) => Gathered::Missing(MissingFile { name, message: storable(&why) }),
            Err(Setback::Guest(why)) => return self.delay(&why, asked.max(LEAST_CHARGE)).await,
            Err(Setback::Outage(why)) => return self.delay(&why, Duration::ZERO).await,
            Err(Setback::Store(library::Error::Database(error))) => return Err(error.into()),
            Err(Setback::Store(library::Error::BeingRemoved)) => return self.wait_for_store().await,
            Err(Setback::Store(error)) => {
                self.store_failed(&error).await?;
                return Ok(Then::Next(Next::Again));
            }
        };
        let rows = jobs.store.add_file(row, &gathered, asked).await?;
        jobs.metrics.gathered(&gathered);
        Ok(Then::Plan(rows))
    }

    async fn delay(self, why: &str, asked: Duration) -> Result<Then> {
        tracing::warn!("cannot read the outputs yet: {why}");
        let rows = self.jobs.store.note_delay(self.row, why, asked).await?;
        if !asked.is_zero() {
            return Ok(Then::Wait(rows, LEAST_CHARGE));
        }
        // The try that failed may itself have taken long.
        let waited = waited(rows.last().unwrap_or(self.row));
        if waited > GRACE {
            self.try_pause().await;
        }
        Ok(Then::Wait(rows, RETRY.pause(waited)))
    }

    pub(super) async fn wait_for_store(self) -> Result<Then> {
        self.try_pause().await;
        Ok(Then::Next(Next::After(RETRY.pause(waited(self.row)))))
    }

    async fn store_text(self, name: String, text: String) -> Result<File, Setback> {
        let bytes = text.len() as i64;
        let sha256 = self.paused_if_slow(self.jobs.library.put_bytes(&self.row.namespace, text.into())).await.0?;
        Ok(File { name, sha256, bytes, ..File::default() })
    }

    /// Takes the last frame first.
    async fn index_frames(self) -> Result<File, Setback> {
        let (photographer, earlier) = (&self.jobs.photographer, self.row.frames.clone().unwrap_or_default());
        let truncated = !frames::is_wanted(&earlier, "", false);
        let (frames, gap) = match photographer.shoot(&mut Camera::default(), self.row).await {
            Ok(png) => {
                let rows = self.paused_if_slow(photographer.keep(self.row, png)).await.0?;
                (rows.and_then(|mut rows| rows.pop()?.frames).unwrap_or(earlier), None)
            }
            Err(unseen) => {
                self.rule_out_outage(&unseen).await?;
                if earlier.is_empty() {
                    return Err(Setback::Missing(unseen.to_string()));
                }
                (earlier, Some(storable(&format!("it lacks the last frame: {unseen}"))))
            }
        };
        let index = serde_json::json!(Index { frames });
        let file = self.store_text(SCREENSHOTS.into(), format!("{index:#}\n")).await?;
        let wish = self.job.spec.stages.get(self.rows.len() - 1).and_then(|stage| stage.screenshots);
        let lapse = wish.zip(self.row.verdict_at).and_then(|(wish, end)| camera::lapse(self.row, wish, end));
        let gaps = [self.row.frames_gap.clone().or(lapse), gap].into_iter().flatten();
        Ok(File { truncated, ..file }.marked_incomplete(gaps.reduce(|first, last| format!("{first}; {last}"))))
    }

    async fn rule_out_outage(self, unseen: &Unseen) -> Result<(), Setback> {
        match unseen {
            Unseen::Absent(_) => Ok(()),
            Unseen::Proxmox(error) if error.class() == Class::Transient && !error.may_be_the_guests() => {
                Err(outage(error.clone()))
            }
            _ => self.reachable().await?.halt().await.map(drop),
        }
    }

    async fn reachable(&self) -> Result<Leased<'_>, Setback> {
        self.leased().await.map_err(|error| Setback::Outage(error.to_string()))
    }

    /// Adds the guest's time to `asked`.
    async fn fetch(self, output: &OutputFile, time_left: Duration, asked: &mut Duration) -> Result<File, Setback> {
        let leased = self.reachable().await?;
        let own = match self.row.may_be_paused {
            Some(_) => leased.find_running().await,
            None => leased.find().await.map(|found| found.map_err(|why| why.message)),
        };
        let own = own.map_err(outage)?.map_err(Setback::Missing)?;
        let guest = leased.guest(&own);
        guest.clock.allow(time_left);
        let read = leased.read(&guest, output).await;
        *asked = guest.clock.spent();
        let Spool { content, file } = match read {
            // Silence is the guest's doing only if Proxmox answers, and lets the guest run.
            Err(Setback::Guest(why)) => return Err(leased.halt().await?.map_or(Setback::Guest(why), Setback::Outage)),
            read => read?,
        };
        let chunks = Box::pin(ReaderStream::with_capacity(content, 256 << 10));
        self.paused_if_slow(self.jobs.library.put_evidence(&self.row.namespace, &file.sha256, chunks)).await.0?;
        self.jobs.metrics.moved("out", file.bytes.unsigned_abs());
        Ok(file)
    }
}

impl Leased<'_> {
    /// Why the host does not let the guest run, if it does not.
    async fn halt(&self) -> Result<Option<String>, Setback> {
        let Ok(own) = self.find().await.map_err(outage)? else { return Ok(None) };
        let state = self.connection.client.halt(&own.vm).await.map_err(outage)?;
        Ok(state.map(|state| {
            format!("Proxmox has halted VM {} ({state}); make room if its storage is full, and resume it", own.vm.vmid)
        }))
    }

    async fn read(&self, guest: &Guest<'_>, output: &OutputFile) -> Result<Spool, Setback> {
        let Turn { jobs, row, .. } = self.turn;
        let limit = output.max_bytes.map_or(DEFAULT_MAX_BYTES, i64::unsigned_abs).min(jobs.library.max_bytes);
        let place = row.command_ticket.as_ref().map(|ticket| &ticket.place).or(self.pool.recipe.workplace.as_ref());
        let (mut content, mut digest) = (tokio::fs::File::from(tempfile::tempfile()?), Digest::default());
        let (mut download, mut turn) = (guest.open(place, output, limit).await?, None::<(Instant, budget::Turn)>);
        while download.has_more {
            // A file of one piece does not wait behind long ones.
            if digest.bytes > 0 && turn.as_ref().is_none_or(|(since, _)| since.elapsed() > SLICE) {
                drop(turn.take());
                let granted = self.transfer_turn().await?;
                turn = Some((Instant::now(), granted));
            }
            let piece = guest.next_piece(&mut download).await?;
            digest.update(&piece);
            content.write_all(&piece).await?;
        }
        content.flush().await?;
        content.rewind().await?;
        let (name, bytes) = (output.name.clone(), digest.bytes.cast_signed());
        let file = File { name, sha256: digest.sha256(), bytes, truncated: download.truncated, incomplete: None };
        Ok(Spool { content, file: file.marked_incomplete(download.gap) })
    }

    async fn transfer_turn(&self) -> Result<budget::Turn, Setback> {
        let (turn, was_paused) = self.turn.paused_if_slow(self.turn.jobs.fleet.budget.transfer(&self.lease.node)).await;
        if was_paused {
            self.find_running().await.map_err(outage)?.map_err(Setback::Missing)?;
        }
        Ok(turn)
    }
}
