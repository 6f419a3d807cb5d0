//! The last look at a guest, and the commands that a `detonate` stage runs after its watch.

use super::read::Reader;
use crate::controller::job::leased::{Leased, VmError};
use crate::controller::job::step::{AfterStep, Current};
use crate::controller::job::watching::{Look, SLOW_PAUSE};
use crate::model::files;
use crate::model::reasons::Failure;
use crate::model::timing::between;
use crate::model::watch::{Sight, Watch};
use crate::proxmox::ownership::OwnedVm;
use crate::store::phases::{Ending, HandOver, Outcome};
use anyhow::{Result, bail};
use jiff::Timestamp;
use std::time::{Duration, Instant};

/// Whether a stage that got this verdict at that time may have left something to be seen.
pub fn is_wanted(stage: Current, hand_over: &HandOver, verdict: &Ending, verdict_at: Timestamp) -> bool {
    let spec = stage.spec;
    let has_run_long = between(hand_over.at, verdict_at) >= SLOW_PAUSE;
    (spec.detonate.is_some() && verdict.reason != Some(Failure::NotStarted))
        || spec.timed.as_ref().is_some_and(|timed| timed.seconds > 0)
        || (spec.exec.is_some() && (verdict.outcome == Outcome::Failed || has_run_long))
}

impl Reader<'_> {
    pub async fn look_for_the_last_time(self) -> Result<AfterStep> {
        let watch = match self.try_last_look().await {
            Ok(watch) => watch,
            // What became of a sample is evidence, which an outage only delays.
            Err(error) if self.stage.spec.detonate.is_some() => {
                return self.delay(&format!("{error:#}"), Duration::ZERO).await;
            }
            Err(_) => Watch { is_over: true, ..self.collecting.watch.clone() },
        };
        let rows = self.jobs.ctx.store.note_watch(self.stage.row, &watch).await?;
        Ok(if watch.is_over { AfterStep::Replan(rows) } else { AfterStep::Retry(rows, Duration::from_secs(1)) })
    }

    async fn try_last_look(self) -> Result<Watch> {
        let (stage, watch, ticket) = (self.stage, &self.collecting.watch, self.collecting.command.ticket.as_ref());
        let look = Look { stage, watch, ticket, is_last: true, began: Instant::now() };
        let leased = self.jobs.leased(stage.row).await?;
        let own = match self.find(&leased).await {
            // The pool's sweep finds a VM that is gone, and ends its lease.
            Err(VmError::Unfit(_)) => return Ok(Watch { is_over: true, ..watch.clone() }),
            own => own?,
        };
        let (sight, watch) = look.take(&leased, &own).await?;
        let after_fault = match sight {
            Sight::Halted(state) => bail!(leased.halted(&state)),
            // The agent may only have missed this one call.
            Sight::Silent if !watch.is_silent() => return Ok(watch),
            sight => self.run_after(&leased, &own, &sight).await?,
        };
        Ok(Watch { is_over: true, after_fault, ..watch })
    }

    /// Runs the commands of `after`, if there are any. Returns why they did not all succeed.
    async fn run_after(self, leased: &Leased<'_>, own: &OwnedVm, sight: &Sight) -> Result<Option<String>> {
        let Current { job, spec, .. } = self.stage;
        let commands = spec.detonate.as_ref().map(|detonate| &detonate.after).filter(|after| !after.is_empty());
        let Some((commands, ticket)) = commands.zip(self.collecting.command.ticket.as_ref()) else { return Ok(None) };
        if !matches!(sight, Sight::Answers(_)) {
            return Ok(Some("the guest no longer answered".into()));
        }
        let sample = ticket.place.path(&files::sample_name(job.spec.sample.as_ref(), spec).unwrap_or_default());
        Ok(leased.guest(own).run_after(ticket, commands, &sample).await?)
    }
}
