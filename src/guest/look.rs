//! What a guest's agent can tell of the guest. A look starts no program, except to learn whether Windows has restarted.

use super::calls::Purpose;
use super::script::Script;
use super::{Guest, GuestError};
use crate::api::pool::Shell;
use crate::model::watch::Answers;
use crate::model::work_folder::GuestClock;
use crate::proxmox::{self, Cause};
use std::time::Duration;

const CLOCK: Script = Script { posix: include_str!("scripts/clock.sh"), powershell: include_str!("scripts/clock.ps1") };
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const LONGEST_WORD: usize = 64;
/// How long a guest is given to run the clock's script, or to freeze.
const PATIENCE: Duration = Duration::from_secs(15);

/// What to ask beyond whether a disk is full.
pub struct Questions {
    /// The guest's shell, if it is to be asked whether it has restarted.
    pub boot: Option<Shell>,
    /// The file that has the sample's exit code once it has exited.
    pub exit_file: Option<String>,
    /// Whether the agent missed the previous look, and so is likely to miss this one.
    pub was_silent: bool,
}

impl Guest<'_> {
    /// Asks each question once. It fails if the agent does not answer, but not if it cannot tell.
    pub async fn answers(&self, questions: &Questions) -> proxmox::Result<Answers> {
        let purpose = if questions.was_silent { Purpose::Probe } else { Purpose::Script };
        let is_disk_full = or_default(self.ask_once(purpose, self.client.is_disk_full(self.own)).await)?;
        let exit_code = match &questions.exit_file {
            Some(path) => self.read_word(path).await?.and_then(|code| code.parse().ok()),
            None => None,
        };
        let boot = match questions.boot {
            Some(Shell::Posix) => self.read_word(BOOT_ID).await?,
            Some(shell) => {
                self.clock.allow(PATIENCE);
                self.run_script(|| CLOCK.command(shell, &[]), &[])
                    .await
                    .ok()
                    .and_then(|printed| read_clock(&printed).boot)
            }
            None => None,
        };
        Ok(Answers { boot, is_disk_full, exit_code })
    }

    /// Waits a while for the agent to answer.
    pub async fn await_agent(&self) -> Result<(), GuestError> {
        self.clock.allow(PATIENCE);
        self.ask(Purpose::Script, || self.client.ping(self.own)).await
    }

    /// Has the guest flush and freeze its file systems, and returns whether it has.
    pub async fn freeze(&self) -> proxmox::Result<bool> {
        self.clock.allow(PATIENCE);
        match self.ask(Purpose::Script, || self.client.freeze(self.own)).await {
            // A pool whose jobs run no command need not let its token into the guests.
            Err(GuestError::Proxmox(error)) if error.is(Cause::Forbidden) => Ok(false),
            Err(error) => error.of_the_guest().map(|_| false),
            Ok(is_frozen) => Ok(is_frozen),
        }
    }

    async fn read_word(&self, path: &str) -> proxmox::Result<Option<String>> {
        let read = self.ask_once(Purpose::Script, self.client.read_file(self.own, path, None, LONGEST_WORD));
        Ok(word(&String::from_utf8_lossy(&or_default(read.await)?.0)))
    }
}

/// An agent that reports an error has answered, and only cannot tell.
fn or_default<T: Default>(answer: proxmox::Result<T>) -> proxmox::Result<T> {
    answer.or_else(
        |error| if matches!(error.cause, Cause::Guest | Cause::Garbled) { Ok(T::default()) } else { Err(error) },
    )
}

fn word(text: &str) -> Option<String> {
    let is_plain = |word: &&str| word.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    Some(text.trim()).filter(|word| (1..=LONGEST_WORD).contains(&word.len())).filter(is_plain).map(Into::into)
}

/// Reads what the clock's script has printed.
pub fn read_clock(printed: &[u8]) -> GuestClock {
    let printed = String::from_utf8_lossy(printed);
    let (time, boot) = printed.split_once("sandpool clock ").unwrap_or_default().1.split_once(' ').unwrap_or_default();
    // A `date` that does not know %N prints it as it is.
    let time = time.trim_end_matches(['%', 'N']).parse().ok().filter(|time: &f64| time.is_finite());
    GuestClock { time, boot: word(boot) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_is_read_as_far_as_it_makes_sense() {
        for (printed, time, boot) in [
            ("sandpool clock 12.500000000 a1-b2\n", Some(12.5), Some("a1-b2")),
            ("\u{feff}sandpool clock 12.%N \r\n", Some(12.0), None),
            ("sandpool clock inf a\0b", None, None),
            ("", None, None),
        ] {
            assert_eq!(read_clock(printed.as_bytes()), GuestClock { time, boot: boot.map(Into::into) }, "{printed}");
        }
    }
}
