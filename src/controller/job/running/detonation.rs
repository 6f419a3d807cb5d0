//! A `detonate` stage: its sample is started at most once, and then its guest is watched.
//!
//! The ticket is committed, and the marker's count raised, before the launch is sent. From then on the sample may have
//! been started, and a guest that gives no answer counts as having started it.

use crate::api::detonation::{Detonate, Observed};
use crate::controller::job::Reconciler;
use crate::controller::job::leased::{Leased, VmError};
use crate::controller::job::step::{AfterStep, Current};
use crate::guest::GuestError;
use crate::guest::launch::Launch;
use crate::model::files;
use crate::model::marker::Marker;
use crate::model::reasons::Failure;
use crate::model::timing::left;
use crate::model::work_folder::Ticket;
use crate::proxmox::ownership::OwnedVm;
use crate::store::phases::{Ending, Running};
use anyhow::{Result, bail};
use jiff::Timestamp;
use std::time::{Duration, Instant};

#[derive(Debug, PartialEq)]
pub enum Due {
    Launch,
    /// The watch goes on for this long, and the guest is looked at meanwhile.
    Watch(Duration),
    End,
}

pub fn due(detonate: &Detonate, Running { watch, .. }: &Running, now: Timestamp) -> Due {
    let Some(started) = watch.started_at else { return Due::Launch };
    match left(started + watch.halted_for, detonate.seconds, now) {
        _ if watch.has(Observed::PoweredOff) => Due::End,
        // A launch with no answer may never have arrived, so the stage does not end before the guest has been seen.
        _ if watch.awaits_answer && watch.looked_at.is_none() => Due::Watch(Duration::MAX),
        _ if watch.awaits_answer && watch.silent_since.is_none() => Due::Launch,
        Duration::ZERO => Due::End,
        left => Due::Watch(left),
    }
}

/// Adds a doubtful start to the ending of a stage whose launch may have been sent, and has had no answer.
pub fn with_launch(ending: Ending, Running { watch, command, .. }: &Running, now: Timestamp) -> Ending {
    if command.ticket.is_none() || watch.started_at.is_some() || ending.reason == Some(Failure::NotStarted) {
        return ending;
    }
    let doubt = "the guest did not confirm it before the stage ended";
    Ending { watch: Some(watch.clone().started(now, Some(doubt.into())).into()), ..ending }
}

pub struct Detonation<'a> {
    pub jobs: &'a Reconciler,
    pub stage: Current<'a>,
    pub running: &'a Running,
}

impl Detonation<'_> {
    pub async fn launch(&self, detonate: &Detonate) -> Result<AfterStep> {
        let (began, leased) = (Instant::now(), self.jobs.leased(self.stage.row).await?);
        let own = match leased.find().await {
            Ok(own) => own,
            Err(VmError::Unfit(why)) => return leased.discard(&why).await,
            Err(VmError::Proxmox(error)) => return Err(error.into()),
        };
        if own.marker.command > self.running.command.tries {
            let message = "the sample was launched, but the database has forgotten it";
            return self.jobs.end(self.stage, &Ending::failure(Failure::ResultLost, message)).await;
        }
        let Some(ticket) = &self.running.command.ticket else {
            return self.leave_in_guest(&leased, &own, detonate).await;
        };
        let doubt = match self.send(&leased, &own, ticket).await? {
            Launch::Started => None,
            Launch::Unconfirmed(why) => {
                Some(format!("the guest did not confirm it: {}", unless_halted(&leased, why).await?))
            }
            Launch::Refused(why) => return self.not_started(&why).await,
        };
        let watch = self.running.watch.clone().started(self.stage.row.now + began.elapsed(), doubt);
        Ok(AfterStep::Replan(self.jobs.ctx.store.note_watch(self.stage.row, &watch).await?))
    }

    async fn leave_in_guest(&self, leased: &Leased<'_>, own: &OwnedVm, detonate: &Detonate) -> Result<AfterStep> {
        let Current { job, spec, row, .. } = self.stage;
        let Some(place) = &leased.lease.pool.recipe.work_folder else {
            return self.not_started("its pool has lost its spec.guest.shell").await;
        };
        let sample = place.path(&files::sample_name(job.spec.sample.as_ref(), spec).unwrap_or_default());
        match leased.guest(own).prepare_launch(place, leased.lease.id, detonate, &sample).await {
            Ok(ticket) => {
                self.jobs.ctx.store.intend_command(row, self.running.command.tries, Some(&ticket)).await?;
                Ok(AfterStep::Reread)
            }
            Err(error) => self.not_started(&blame_the_guest(leased, error).await?).await,
        }
    }

    async fn send(&self, leased: &Leased<'_>, own: &OwnedVm, ticket: &Ticket) -> Result<Launch> {
        let (guest, tries) = (leased.guest(own), self.running.command.tries);
        if own.marker.command < tries {
            // A guest that is down already has not been brought down by the sample.
            if let Err(error) = guest.await_agent().await {
                return Ok(Launch::Refused(blame_the_guest(leased, error).await?));
            }
            leased.write_marker(own, Marker { command: tries, ..own.marker.clone() }).await?;
        }
        Ok(guest.launch(ticket, leased.lease.pool.recipe.user.as_deref()).await?)
    }

    async fn not_started(&self, why: &str) -> Result<AfterStep> {
        let ending = Ending::failure(Failure::NotStarted, format!("the sample was not started: {why}"));
        self.jobs
            .end(self.stage, &Ending { watch: Some(self.running.watch.clone().not_started().into()), ..ending })
            .await
    }
}

/// Returns the error in words if the guest is at fault. It fails if Proxmox is, so that the step is tried again.
async fn blame_the_guest(leased: &Leased<'_>, error: GuestError) -> Result<String> {
    unless_halted(leased, error.of_the_guest()?).await
}

async fn unless_halted(leased: &Leased<'_>, why: String) -> Result<String> {
    match leased.halted_by_host().await? {
        Some(halted) => bail!(halted),
        None => Ok(why),
    }
}
