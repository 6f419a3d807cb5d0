//! Calls to a guest's agent that are safe to repeat, and the clock that runs only while the guest is being asked.

use super::Guest;
use crate::model::timing::backoff;
use crate::proxmox::{self, Cause, Delivery, Error};
use crate::sync::{Turn, lock};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A call is given up only after it has failed `TRIES` times, and for as long as `PERSISTENCE`.
const TRIES: u32 = 4;
const PERSISTENCE: Duration = Duration::from_secs(20);
/// A call is given up sooner in an outage of Proxmox, which the caller waits out with the VM paused.
const PERSISTENCE_IN_OUTAGE: Duration = Duration::from_secs(3);
/// The longest that Proxmox waits for an agent. The rest of a longer call was spent in Proxmox.
const LONGEST_ANSWER: Duration = Duration::from_secs(5);

/// Why work in a guest was not done.
#[derive(Debug, thiserror::Error)]
pub enum GuestError {
    #[error("{}", .0.in_plain_words())]
    Proxmox(#[from] Error),
    /// The guest has said why, and trying again would not help.
    #[error("{0}")]
    Failed(String),
    #[error("the guest took too long")]
    Late,
    #[error("the controller cannot write to its temporary folder: {0}")]
    Spool(#[from] std::io::Error),
}

impl GuestError {
    /// Separates what the guest may have caused, as words, from a fault of Proxmox's, which is worth another try.
    pub fn of_the_guest(self) -> proxmox::Result<String> {
        use Cause::*;
        match self {
            Self::Proxmox(error)
                if !error.may_be_the_guests()
                    && !matches!(error.cause, Guest | Garbled | NotRunning | AgentNotConfigured) =>
            {
                Err(error)
            }
            error => Ok(error.to_string()),
        }
    }
}

/// Which of a node's turns a call waits for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Script,
    Read,
    /// A call to an agent that is likely to be silent.
    Probe,
}

/// How long a guest has been asked, and may be. Waiting for a turn or for Proxmox does not count.
#[derive(Default)]
pub struct Clock {
    spent: Mutex<Duration>,
    limit: Mutex<Duration>,
}

impl Clock {
    /// Allows the guest this much more time, in place of any earlier limit.
    pub fn allow(&self, time: Duration) {
        *lock(&self.limit) = self.spent() + time;
    }

    pub fn spent(&self) -> Duration {
        *lock(&self.spent)
    }

    pub(super) fn charge(&self, time: Duration) {
        *lock(&self.spent) += time;
    }

    fn is_up(&self) -> bool {
        self.spent() >= *lock(&self.limit)
    }
}

fn is_worth_retrying(error: &Error, was_garbled: bool) -> bool {
    match error.cause {
        Cause::Unreachable | Cause::Busy | Cause::AgentSilent | Cause::AgentTimeout => true,
        // A worker of Proxmox's that dies looks the same, but not twice in a row.
        Cause::Garbled => !was_garbled,
        Cause::Other => error.delivery == Delivery::Refused(500),
        _ => false,
    }
}

/// Returns whether it is certain that the call waited for the guest.
fn reached_the_guest<T>(answer: &proxmox::Result<T>) -> bool {
    use Cause::*;
    let Err(error) = answer else { return true };
    matches!(error.cause, AgentSilent | AgentTimeout | PidUnknown | Guest | Garbled)
}

impl Guest<'_> {
    /// Makes a call, and repeats it for a while if the failure may be transient. A busy guest misses many calls.
    pub(super) async fn ask<T, F>(&self, purpose: Purpose, mut call: impl FnMut() -> F) -> Result<T, GuestError>
    where
        F: Future<Output = proxmox::Result<T>>,
    {
        let (mut failures, mut failing_for, spent_before) = (0, Duration::ZERO, self.clock.spent());
        let mut was_garbled = false;
        if self.clock.is_up() {
            return Err(GuestError::Late);
        }
        loop {
            let turn = self.turn_to(purpose).await;
            let began = Instant::now();
            let answer = match self.confirm().await {
                Ok(()) => self.timed(call()).await,
                Err(error) => Err(error),
            };
            drop(turn);
            let error = match answer {
                Err(error) if is_worth_retrying(&error, was_garbled) && !self.clock.is_up() => error,
                answer => return Ok(answer?),
            };
            was_garbled = error.is(Cause::Garbled);
            let persistence = if error.is_outage() { PERSISTENCE_IN_OUTAGE } else { PERSISTENCE };
            if failures + 1 >= TRIES && failing_for + began.elapsed() >= persistence {
                // A guest that makes every reply go astray must not get time without end.
                if error.may_be_the_guests() {
                    self.clock.charge(PERSISTENCE.saturating_sub(self.clock.spent() - spent_before));
                }
                return Err(error.into());
            }
            tokio::time::sleep(backoff(failures, Duration::from_secs(1))).await;
            (failures, failing_for) = (failures + 1, failing_for + began.elapsed());
        }
    }

    pub(super) async fn ask_once<T>(
        &self,
        purpose: Purpose,
        call: impl Future<Output = proxmox::Result<T>>,
    ) -> proxmox::Result<T> {
        let _turn = self.turn_to(purpose).await;
        self.confirm().await?;
        call.await
    }

    async fn turn_to(&self, purpose: Purpose) -> Turn {
        match purpose {
            Purpose::Script => self.budget.call(&self.own.vm.node).await,
            Purpose::Read => self.budget.read(&self.own.vm.node).await,
            Purpose::Probe => self.budget.probe(&self.own.vm.node).await,
        }
    }

    async fn timed<T>(&self, call: impl Future<Output = proxmox::Result<T>>) -> proxmox::Result<T> {
        let began = Instant::now();
        let answer = call.await;
        if reached_the_guest(&answer) {
            self.clock.charge(began.elapsed().min(LONGEST_ANSWER));
        }
        answer
    }
}
