//! Reading one of a stage's outputs into the file store.
//!
//! Only the guest can lose an output. Whatever else goes wrong is a delay, which uses none of the guest's time.

use super::outputs::{self, Wanted};
use super::pause::GRACE;
use crate::api::files::{DEFAULT_MAX_BYTES, File, MissingFile, OutputFile};
use crate::controller::job::Reconciler;
use crate::controller::job::leased::{Leased, VmError};
use crate::controller::job::step::{AfterStep, Current};
use crate::controller::screenshots;
use crate::guest::screen::{ScreenError, ScreenReader};
use crate::guest::{Guest, GuestError};
use crate::model::digest::Digest;
use crate::model::files::SCREENSHOTS;
use crate::model::frames::{self, Index};
use crate::model::reasons::Class;
use crate::model::timing::{Poll, between};
use crate::proxmox::Cause;
use crate::proxmox::ownership::OwnedVm;
use crate::store::evidence::{self, Asked};
use crate::store::phases::Collecting;
use crate::sync::Turn;
use crate::{bucket, file_store};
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
pub enum ReadError {
    /// Trying again would not help.
    Missing(String),
    /// The guest did not deliver, and may on another try.
    Guest(String),
    Outage(String),
    Store(file_store::Error),
}

impl From<file_store::Error> for ReadError {
    fn from(error: file_store::Error) -> Self {
        match error {
            file_store::Error::Store(bucket::Error::TooLarge(_)) => Self::Missing(error.to_string()),
            error => Self::Store(error),
        }
    }
}

impl From<std::io::Error> for ReadError {
    fn from(error: std::io::Error) -> Self {
        GuestError::Spool(error).into()
    }
}

impl From<GuestError> for ReadError {
    fn from(error: GuestError) -> Self {
        let why = error.to_string();
        match error {
            GuestError::Failed(_) => Self::Missing(why),
            GuestError::Late => Self::Guest(why),
            GuestError::Spool(_) => Self::Outage(why),
            GuestError::Proxmox(error) => match error.cause {
                Cause::Guest | Cause::Garbled | Cause::NotRunning | Cause::AgentNotConfigured => Self::Missing(why),
                _ if error.may_be_the_guests() => Self::Guest(why),
                _ => Self::Outage(why),
            },
        }
    }
}

impl From<VmError> for ReadError {
    fn from(error: VmError) -> Self {
        match error {
            VmError::Unfit(why) => Self::Missing(why.message),
            VmError::Proxmox(error) => Self::Outage(error.advice()),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub jobs: &'a Reconciler,
    pub stage: Current<'a>,
    pub collecting: &'a Collecting,
    /// Whether the VM to be asked is the gateway, and not the stage's own.
    pub is_of_gateway: bool,
}

impl<'a> Reader<'a> {
    /// Stores an output, lists it as missing, or notes why it must be tried again. The guest may be asked for `time_left`.
    pub async fn account_for(self, wanted: Wanted, time_left: Duration) -> Result<AfterStep> {
        let (ctx, row) = (&self.jobs.ctx, self.stage.row);
        ctx.wakeups.jobs.step_aside(row.job_uid);
        let (name, mut asked) = (wanted.name().to_owned(), Duration::ZERO);
        let stored = match wanted {
            Wanted::Lost(MissingFile { message, .. }) => Err(ReadError::Missing(message)),
            Wanted::Known { name, text } => self.store_text(name, text).await,
            Wanted::Screenshots => self.index_frames().await,
            Wanted::Declared(output) => self.fetch(&output, time_left, &mut asked).await,
            Wanted::OfGateway(output) => self.fetch_from_gateway(&output, time_left, &mut asked).await,
            Wanted::Stream(output, expected) => match self.fetch(&output, time_left, &mut asked).await {
                Err(ReadError::Missing(why)) => {
                    Err(ReadError::Missing(format!("cannot read sandpool's copy in the guest: {why}")))
                }
                fetched => fetched.map(|file| outputs::judge_stream(file, &expected)),
            },
        };
        let output = match stored {
            Ok(file) => Ok(file),
            Err(ReadError::Missing(why)) => Err(why),
            Err(error) => return self.try_again(error, asked).await,
        };
        let rows = ctx.store.add_output(row, &name, &output, self.charge(asked)).await?;
        ctx.metrics.collected(evidence::state(&output));
        Ok(AfterStep::Replan(rows))
    }

    pub async fn try_again(self, error: ReadError, asked: Duration) -> Result<AfterStep> {
        match error {
            ReadError::Missing(why) | ReadError::Guest(why) => self.delay(&why, asked.max(LEAST_CHARGE)).await,
            ReadError::Outage(why) => self.delay(&why, Duration::ZERO).await,
            ReadError::Store(file_store::Error::Database(error)) => Err(error.into()),
            ReadError::Store(file_store::Error::BeingRemoved) => self.wait_for_file_store().await,
            ReadError::Store(error) => self.jobs.ctx.file_store_failed(&error).await.map(|()| AfterStep::Reread),
        }
    }

    fn charge(self, time: Duration) -> Asked {
        if self.is_of_gateway {
            Asked { gateway: time, ..Asked::default() }
        } else {
            Asked { guest: time, ..Asked::default() }
        }
    }

    pub async fn delay(self, why: &str, asked: Duration) -> Result<AfterStep> {
        tracing::warn!("cannot read the outputs yet: {why}");
        let why = if self.is_of_gateway { &format!("at the gateway, {why}") } else { why };
        let rows = self.jobs.ctx.store.note_delay(self.stage.row, why, self.charge(asked)).await?;
        if !asked.is_zero() {
            return Ok(AfterStep::Retry(rows, LEAST_CHARGE));
        }
        // The clock is read from the new rows, since the try that failed may itself have taken long.
        let waited = between(self.collecting.verdict_at, rows.last().unwrap_or(self.stage.row).now);
        if waited > GRACE {
            self.jobs.try_pause(self.stage.row).await;
        }
        Ok(AfterStep::Retry(rows, RETRY.pause(waited)))
    }

    pub async fn wait_for_file_store(self) -> Result<AfterStep> {
        self.jobs.try_pause(self.stage.row).await;
        Ok(AfterStep::Wait(Some(RETRY.pause(between(self.collecting.verdict_at, self.stage.row.now)))))
    }

    async fn store_text(self, name: String, text: String) -> Result<File, ReadError> {
        let (row, bytes) = (self.stage.row, text.len() as i64);
        let put = self.jobs.ctx.file_store.put_bytes(row, text.into());
        Ok(File { name, sha256: self.jobs.paused_if_slow(row, put).await.0?, bytes, ..File::default() })
    }

    /// Takes the last frame, and stores the index of all frames.
    async fn index_frames(self) -> Result<File, ReadError> {
        let (ctx, row, Collecting { lease, screen, hand_over, verdict_at, .. }) =
            (&self.jobs.ctx, self.stage.row, self.collecting);
        let truncated = !frames::is_wanted(&screen.frames, "", false);
        let (frames, last_gap) = match screenshots::take(ctx, &mut ScreenReader::default(), lease).await {
            Ok(png) => (self.jobs.paused_if_slow(row, screenshots::store(ctx, row, screen, png)).await.0?, None),
            Err(error) => {
                self.rule_out_outage(&error).await?;
                if screen.frames.is_empty() {
                    return Err(ReadError::Missing(error.to_string()));
                }
                (screen.frames.clone(), Some(format!("it lacks the last frame: {error}")))
            }
        };
        let file = self.store_text(SCREENSHOTS.into(), format!("{:#}\n", serde_json::json!(Index { frames }))).await?;
        let late_gap =
            self.stage.spec.screenshots.and_then(|wish| screenshots::gap(screen, hand_over, wish, *verdict_at));
        let gaps = [screen.frames_gap.clone().or(late_gap), last_gap].into_iter().flatten();
        Ok(File { truncated, ..file }.marked_incomplete(gaps.reduce(|first, last| format!("{first}; {last}"))))
    }

    async fn rule_out_outage(self, error: &ScreenError) -> Result<(), ReadError> {
        match error {
            ScreenError::Absent(_) => Ok(()),
            ScreenError::Proxmox(error) if error.class() == Class::Transient && !error.may_be_the_guests() => {
                Err(ReadError::Outage(error.advice()))
            }
            _ => Ok(self.leased().await?.halted_by_host().await.map(drop)?),
        }
    }

    pub async fn leased(self) -> Result<Leased<'a>, ReadError> {
        let (jobs, row) = (self.jobs, self.stage.row);
        let leased = if self.is_of_gateway { jobs.leased_gateway(row).await } else { jobs.leased(row).await };
        leased.map_err(|error| ReadError::Outage(error.to_string()))
    }

    /// Finds the VM, and resumes it if it has had to wait.
    pub async fn find(self, leased: &Leased<'_>) -> Result<OwnedVm, VmError> {
        if self.collecting.may_be_paused { leased.find_running().await } else { leased.find().await }
    }

    /// Reads a file from the guest into the file store, and sets `asked` to the guest's time that this took.
    pub async fn fetch(
        self,
        output: &OutputFile,
        time_left: Duration,
        asked: &mut Duration,
    ) -> Result<File, ReadError> {
        let (ctx, row, leased) = (&self.jobs.ctx, self.stage.row, self.leased().await?);
        let own = self.find(&leased).await?;
        let guest = leased.guest(&own);
        guest.clock.allow(time_left);
        let spooled = self.spool(&leased, &guest, output).await;
        *asked = guest.clock.spent();
        let (content, file) = leased.unless_halted(spooled).await?;
        let chunks = Box::pin(ReaderStream::with_capacity(content, 256 << 10));
        self.jobs.paused_if_slow(row, ctx.file_store.put_evidence(row, &file.sha256, chunks)).await.0?;
        ctx.metrics.moved("out", file.bytes.unsigned_abs());
        Ok(file)
    }

    /// A file's name in the file store is its hash, so its content waits in a nameless file until that is known.
    async fn spool(
        self,
        leased: &Leased<'_>,
        guest: &Guest<'_>,
        output: &OutputFile,
    ) -> Result<(tokio::fs::File, File), ReadError> {
        let limit =
            output.max_bytes.map_or(DEFAULT_MAX_BYTES, i64::unsigned_abs).min(self.jobs.ctx.file_store.max_bytes);
        let of_command =
            self.collecting.command.ticket.as_ref().filter(|_| !self.is_of_gateway).map(|ticket| &ticket.place);
        let place = of_command.or(leased.lease.pool.recipe.work_folder.as_ref());
        let (mut content, mut digest) = (tokio::fs::File::from(tempfile::tempfile()?), Digest::default());
        let (mut download, mut turn) = (guest.open(place, output, limit).await?, None::<(Instant, Turn)>);
        while download.has_more() {
            // A file of one piece does not wait behind long ones.
            if download.is_long() && turn.as_ref().is_none_or(|(since, _)| since.elapsed() > SLICE) {
                drop(turn.take());
                let wait = self.jobs.ctx.fleet.budget.transfer(&leased.lease.node);
                let (granted, was_paused) = self.jobs.paused_if_slow(leased.row, wait).await;
                if was_paused {
                    leased.find_running().await?;
                }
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
        Ok((content, file.marked_incomplete(download.gap)))
    }
}

impl Leased<'_> {
    /// Silence is the guest's doing only if Proxmox answers, and lets the guest run. Otherwise it is an outage.
    pub(super) async fn unless_halted<T>(&self, answer: Result<T, ReadError>) -> Result<T, ReadError> {
        match answer {
            Err(ReadError::Guest(why)) => {
                Err(self.halted_by_host().await?.map_or(ReadError::Guest(why), ReadError::Outage))
            }
            answer => answer,
        }
    }
}
