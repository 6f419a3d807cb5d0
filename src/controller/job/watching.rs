//! Looks at a stage's guest, while the stage runs and once more when it has its verdict.
//!
//! A `detonate` stage is looked at every few seconds, and a `timed` one less often. An `exec` stage asks its agent all the
//! time anyway, so it gets only the last look. `model/watch.rs` turns what is seen into observations.

use super::leased::Leased;
use super::step::Current;
use crate::api::detonation::Observed;
use crate::api::pool::Shell;
use crate::guest::launch::exit_file;
use crate::guest::look::Questions;
use crate::model::timing::{Poll, between};
use crate::model::watch::{Sight, Watch};
use crate::model::work_folder::Ticket;
use crate::proxmox::ownership::OwnedVm;
use crate::proxmox::qemu::Power;
use crate::proxmox::{self, Cause};
use crate::store::phases::Running;
use jiff::Timestamp;
use std::time::{Duration, Instant};

const DETONATION_POLL: Poll = Poll { fraction: 4, millis: 500..=5000 };
/// The pause between other looks. It also holds for a silent agent, since asking that occupies one of Proxmox's workers.
pub const SLOW_PAUSE: Duration = Duration::from_secs(10);

/// How often a Linux guest that has answered every look is asked whether it has restarted. That read takes one of
/// Proxmox's workers three times as long as the rest of a look.
const BOOT_ID_SECONDS: i64 = 15;

/// Returns the time until a running stage's next look, if it is to have one.
pub fn next_look(stage: Current, Running { watch, hand_over, lease, .. }: &Running) -> Option<Duration> {
    let since = watch.looked_at.or(watch.started_at).unwrap_or(hand_over.at);
    let pause = match (watch.started_at, &stage.spec.timed) {
        _ if watch.has(Observed::PoweredOff) => return None,
        (Some(started), _) if !watch.is_silent() => DETONATION_POLL.pause(between(started, since)),
        // The first look learns which boot this is.
        (_, Some(_)) if watch.looked_at.is_none() && lease.live()?.pool.recipe.work_folder.is_some() => Duration::ZERO,
        (Some(_), _) | (_, Some(_)) => SLOW_PAUSE,
        (None, None) => return None,
    };
    Some(pause.saturating_sub(between(since, stage.row.now)))
}

/// One look at the guest of a stage.
pub struct Look<'a> {
    pub stage: Current<'a>,
    pub watch: &'a Watch,
    pub ticket: Option<&'a Ticket>,
    pub is_last: bool,
    /// When the stage's row was read, near enough.
    pub began: Instant,
}

impl Look<'_> {
    /// Returns what is seen, and the watch with that in it.
    pub async fn take(&self, leased: &Leased<'_>, own: &OwnedVm) -> proxmox::Result<(Sight, Watch)> {
        let sight = self.sight(leased, own).await?;
        let boot = self.watch.boot.clone().or(self.ticket.and_then(|ticket| ticket.clock.boot.clone()));
        let watch = Watch { boot, ..self.watch.clone() }.after(&sight, self.stage.row.now + self.began.elapsed());
        Ok((sight, watch))
    }

    async fn sight(&self, leased: &Leased<'_>, own: &OwnedVm) -> proxmox::Result<Sight> {
        let has_agent = leased.lease.vm_ready.as_ref().is_some_and(|ready| ready.agent);
        if has_agent {
            match leased.guest(own).answers(&self.questions(leased)).await {
                Ok(answers) => return Ok(Sight::Answers(answers)),
                Err(error) if error.may_be_the_guests() || error.is(Cause::NotRunning) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(match leased.connection.client.power(&own.vm).await? {
            Power::Off => Sight::PoweredOff,
            Power::Halted(state) => Sight::Halted(state),
            Power::On if has_agent => Sight::Silent,
            Power::On => Sight::Running,
        })
    }

    fn questions(&self, leased: &Leased<'_>) -> Questions {
        let Self { stage, watch, ticket, is_last, .. } = *self;
        let place = ticket.map(|ticket| &ticket.place).or(leased.lease.pool.recipe.work_folder.as_ref());
        let was_silent = watch.silent_since.is_some();
        // Windows can be asked only by starting PowerShell, and cannot restart between two looks that it answers.
        let is_worth_a_program = was_silent || is_last || (ticket.is_none() && watch.looked_at.is_none());
        let period = |time: Timestamp| time.as_second() / BOOT_ID_SECONDS;
        let is_worth_a_read = watch.looked_at.map(period) != Some(period(stage.row.now));
        let awaits_exit = stage.spec.detonate.is_some() && !watch.has(Observed::Exited);
        Questions {
            boot: place
                .map(|place| place.shell)
                .filter(|shell| is_worth_a_program || (*shell == Shell::Posix && is_worth_a_read)),
            exit_file: ticket.filter(|_| awaits_exit).map(exit_file),
            was_silent,
        }
    }
}
