//! Starting a sample, detached and at most once. It is left in the guest with a ticket, as a command is.

use super::command::{lines_of, payload};
use super::script::Script;
use super::{Guest, GuestError};
use crate::api::detonation::{Detonate, Words};
use crate::api::files::DEFAULT_MAX_BYTES;
use crate::api::pool::Shell;
use crate::model::files::{SAMPLE, with_sample};
use crate::model::text::brief;
use crate::model::work_folder::{Ticket, WorkFolder};
use crate::proxmox;
use std::time::Duration;
use uuid::Uuid;

const LAUNCH: Script = Script {
    posix: concat!(include_str!("scripts/each.sh"), include_str!("scripts/launch.sh")),
    powershell: concat!(include_str!("scripts/each.ps1"), include_str!("scripts/launch.ps1")),
};
const AFTER: Script = Script {
    posix: concat!(include_str!("scripts/each.sh"), include_str!("scripts/after.sh")),
    powershell: concat!(include_str!("scripts/each.ps1"), include_str!("scripts/after.ps1")),
};

/// The time for a user's logon and the commands of `before`.
const LAUNCH_TIME: Duration = Duration::from_secs(600);
const AFTER_TIME: Duration = Duration::from_secs(120);

#[derive(Debug, PartialEq)]
pub enum Launch {
    Started,
    /// The sample has not been started, for this reason.
    Refused(String),
    /// The guest has given no answer, for this reason. A sample that has been started can cause that.
    Unconfirmed(String),
}

/// Returns the folder for what the launcher must find again. Under Linux it is in memory, where neither a full disk nor
/// the loss of the work folder affects it.
fn notes(ticket: &Ticket) -> String {
    match ticket.place.shell {
        Shell::Posix => format!("/dev/shm/sandpool-{}", ticket.number.simple()),
        Shell::PowerShell => ticket.state.clone(),
    }
}

/// Returns the file that has the sample's exit code once it has exited.
pub fn exit_file(ticket: &Ticket) -> String {
    format!("{}{}exit", notes(ticket), ticket.place.separator())
}

fn lines_of_each(shell: Shell, commands: &[Words], sample: &str) -> Vec<String> {
    commands.iter().flat_map(|words| lines_of(shell, &with_sample(&words.0, sample))).collect()
}

impl Guest<'_> {
    /// Leaves the commands in the guest without running them. `sample` is the sample's path there.
    pub async fn prepare_launch(
        &self,
        work: &WorkFolder,
        lease: Uuid,
        detonate: &Detonate,
        sample: &str,
    ) -> Result<Ticket, GuestError> {
        let command = if detonate.command.is_empty() { vec![SAMPLE.into()] } else { detonate.command.clone() };
        let commands = [&[Words(command)], &detonate.before[..]].concat();
        let lines = std::iter::once(sample.into()).chain(lines_of_each(work.shell, &commands, sample));
        self.leave(work, lease, &payload(lines)).await
    }

    /// Runs the commands of `before` and starts the sample, or learns how that went if an earlier try has done so.
    pub async fn launch(&self, ticket: &Ticket, user: Option<&str>) -> proxmox::Result<Launch> {
        let (Ticket { place, state, number, .. }, notes) = (ticket, notes(ticket));
        let (number, limit) = (number.to_string(), DEFAULT_MAX_BYTES.to_string());
        let variables = [
            ("work", &*place.folder),
            ("state", state),
            ("notes", &notes),
            ("ticket", &number),
            ("user", user.unwrap_or_default()),
            ("limit", &limit),
        ];
        self.clock.allow(LAUNCH_TIME);
        match self.run_script(|| LAUNCH.command(place.shell, &variables), &[]).await {
            Ok(answer) => Ok(read_answer(&answer)),
            // The launcher is still at work, so it has not come to the sample.
            Err(GuestError::Late) => Ok(Launch::Refused("the commands of before did not end in time".into())),
            Err(error) => error.of_the_guest().map(Launch::Unconfirmed),
        }
    }

    /// Runs the commands of `after`, at most once in each boot. Returns why they did not all succeed, if they did not.
    pub async fn run_after(
        &self,
        ticket: &Ticket,
        commands: &[Words],
        sample: &str,
    ) -> proxmox::Result<Option<String>> {
        let (place, notes) = (&ticket.place, notes(ticket));
        let command = || AFTER.command(place.shell, &[("work", &place.folder), ("notes", &notes)]);
        self.clock.allow(AFTER_TIME);
        match self.run_script(command, payload(lines_of_each(place.shell, commands, sample)).as_bytes()).await {
            Ok(fault) => Ok(Some(brief(String::from_utf8_lossy(&fault).trim())).filter(|fault| !fault.is_empty())),
            Err(error) => error.of_the_guest().map(Some),
        }
    }
}

fn read_answer(answer: &[u8]) -> Launch {
    // Only the first words are the script's own. A reason can quote the sample.
    match String::from_utf8_lossy(answer).split_once("sandpool ").unwrap_or_default().1.trim() {
        "started" => Launch::Started,
        answer => match answer.strip_prefix("refused ") {
            Some(why) => Launch::Refused(brief(why)),
            None => Launch::Unconfirmed("the guest has restarted, or sandpool's files in it are gone".into()),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_cannot_turn_a_refusal_into_a_start() {
        let why = "its interpreter sandpool started";
        assert_eq!(read_answer(format!("sandpool refused {why}\n").as_bytes()), Launch::Refused(why.into()));
        assert_eq!(read_answer("\u{feff}sandpool started\r\n".as_bytes()), Launch::Started);
        assert!(matches!(read_answer(b""), Launch::Unconfirmed(_)));
    }
}
