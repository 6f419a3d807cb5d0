//! The watch over a stage's guest: what has been observed, and what each further look adds to that.

use super::timing::between;
use crate::api::conditions::time;
use crate::api::detonation::{Observation, Observed};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A sound agent misses a call now and then, but not all of them for this long.
const SILENCE: Duration = Duration::from_secs(10);
/// A guest that shuts down or boots is silent too, for up to this long.
const SHUTDOWN_AND_BOOT: Duration = Duration::from_secs(120);
/// A guest can restart without end, and its job's status cannot grow so.
const MOST_REPEATS: usize = 5;

/// What one look shows.
#[derive(Clone, Debug, PartialEq)]
pub enum Sight {
    PoweredOff,
    /// The host does not let the guest run, and has it in this state.
    Halted(String),
    /// The VM runs, and has no agent that could be asked.
    Running,
    /// The VM runs, and its agent does not answer.
    Silent,
    Answers(Answers),
}

/// What the agent says, as far as it can tell.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answers {
    /// A text that changes whenever the guest boots.
    pub boot: Option<String>,
    pub is_disk_full: bool,
    pub exit_code: Option<i64>,
}

/// A stage's row holds this as JSON, so a field that is added needs a default.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(default)]
pub struct Watch {
    pub observed: Vec<Observation>,
    pub started_at: Option<Timestamp>,
    /// Whether the launch has had no answer, and is to be sent once more if the agent answers a look.
    pub awaits_answer: bool,
    pub looked_at: Option<Timestamp>,
    pub boot: Option<String>,
    pub silent_since: Option<Timestamp>,
    /// For how long the host has not let the guest run. That is no time in which the sample was watched.
    pub halted_for: Duration,
    /// Whether the last look has been taken.
    pub is_over: bool,
    /// Why the commands of `after` did not all succeed.
    pub after_fault: Option<String>,
    /// Whether the guest has flushed and frozen its file systems, for a later stage's `disks`.
    pub is_frozen: bool,
    /// Whether the gateway's `stop` has been dealt with, and why it failed if it did.
    pub is_gateway_stopped: bool,
    pub gateway_fault: Option<String>,
}

impl Watch {
    pub fn has(&self, what: Observed) -> bool {
        self.observed.iter().any(|observation| observation.what == what)
    }

    /// Whether the agent has been silent for long enough to count, and still is.
    pub fn is_silent(&self) -> bool {
        self.silent_since.zip(self.looked_at).is_some_and(|(since, until)| between(since, until) >= SILENCE)
    }

    /// Notes the start. `doubt` says why the guest did not confirm it. A start that is confirmed only at the second try
    /// may have happened only then, so the watch begins anew.
    pub fn started(mut self, at: Timestamp, doubt: Option<String>) -> Self {
        self.awaits_answer = doubt.is_some() && self.started_at.is_none();
        self.started_at = self.started_at.filter(|_| doubt.is_some()).or(Some(at));
        self.add(observation(Observed::Started, at));
        self.observed
            .iter_mut()
            .filter(|seen| seen.what == Observed::Started)
            .for_each(|seen| seen.message = doubt.clone());
        self
    }

    /// Notes that the sample was never started, though a launch that had no answer may have counted as a start.
    pub fn not_started(mut self) -> Self {
        self.observed.retain(|seen| seen.what != Observed::Started);
        Self { started_at: None, ..self }
    }

    pub fn exited(mut self, at: Timestamp, exit_code: Option<i64>, message: Option<String>) -> Self {
        self.add(Observation { exit_code, message, ..observation(Observed::Exited, at) });
        self
    }

    /// Returns the watch as it is after a look.
    pub fn after(mut self, sight: &Sight, now: Timestamp) -> Self {
        let (was_silent, previous_look) = (self.is_silent(), self.looked_at.or(self.started_at));
        match sight {
            Sight::PoweredOff => self.went_down(Observed::PoweredOff, now),
            Sight::Halted(_) => self.halted_for += between(previous_look.unwrap_or(now), now),
            Sight::Running | Sight::Silent => {}
            Sight::Answers(Answers { boot, is_disk_full, exit_code }) => {
                if exit_code.is_some() {
                    self = self.exited(now, *exit_code, None);
                }
                if boot.is_some()
                    && std::mem::replace(&mut self.boot, boot.clone()).is_some_and(|was| Some(was) != *boot)
                {
                    self.went_down(Observed::Restarted, now);
                }
                if *is_disk_full {
                    self.add(observation(Observed::DiskFull, now));
                }
            }
        }
        self.silent_since = (*sight == Sight::Silent).then(|| self.silent_since.unwrap_or(now));
        self.looked_at = Some(now);
        if let Some(since) = self.silent_since.filter(|_| self.is_silent() && !was_silent) {
            self.add(observation(Observed::AgentSilent, since));
        }
        self
    }

    /// Notes a restart or a power-off, in place of the silence that it explains.
    fn went_down(&mut self, how: Observed, now: Timestamp) {
        if self.is_silent() && self.silent_since.is_some_and(|since| between(since, now) < SHUTDOWN_AND_BOOT) {
            self.observed.pop_if(|last| last.what == Observed::AgentSilent);
        }
        self.add(observation(how, now));
    }

    fn add(&mut self, new: Observation) {
        let most = if matches!(new.what, Observed::Restarted | Observed::AgentSilent) { MOST_REPEATS } else { 1 };
        if self.observed.iter().filter(|earlier| earlier.what == new.what).count() < most {
            self.observed.push(new);
        }
    }
}

fn observation(what: Observed, at: Timestamp) -> Observation {
    Observation { what, time: time(at), exit_code: None, message: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks every five seconds. Each character is a sight: a digit is an answer from the boot of that number.
    fn watch(sights: &str) -> Watch {
        let answers = |boot: char| Answers { boot: Some(boot.into()), ..Answers::default() };
        let sight = |symbol| match symbol {
            '.' => Sight::Silent,
            'o' => Sight::PoweredOff,
            'h' => Sight::Halted("paused".into()),
            'x' => Sight::Answers(Answers { exit_code: Some(3), ..answers('1') }),
            'f' => Sight::Answers(Answers { is_disk_full: true, ..Answers::default() }),
            boot => Sight::Answers(answers(boot)),
        };
        let looks = sights.chars().zip((5..).step_by(5));
        looks.fold(Watch::default().started(Timestamp::UNIX_EPOCH, None), |watch, (symbol, second)| {
            watch.after(&sight(symbol), Timestamp::constant(second, 0))
        })
    }

    #[test]
    fn looks_add_up_to_observations() {
        let long_silence = format!("1{}2", ".".repeat(30));
        for (sights, expected) in [
            ("111", ""),
            ("1xx", "Exited@10"),
            ("1..1.1", ""),
            ("1.....", "AgentSilent@10"),
            ("1...1...", "AgentSilent@10 AgentSilent@30"),
            ("1....2", "Restarted@30"),
            ("1....oo", "PoweredOff@30"),
            ("1...1o", "AgentSilent@10 PoweredOff@30"),
            (&long_silence, "AgentSilent@10 Restarted@160"),
            ("1ff2", "DiskFull@10 Restarted@20"),
            ("1..h..", ""),
            ("12345678", "Restarted@10 Restarted@15 Restarted@20 Restarted@25 Restarted@30"),
        ] {
            let observed = watch(sights).observed.into_iter().skip(1);
            let outline = Vec::from_iter(observed.map(|seen| format!("{:?}@{}", seen.what, seen.time.0.as_second())));
            assert_eq!(outline.join(" "), expected, "{sights}");
        }
    }

    #[test]
    fn time_in_which_the_host_halts_the_guest_is_counted() {
        assert_eq!(watch("h1hh1").halted_for, Duration::from_secs(15));
    }
}
