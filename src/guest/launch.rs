//! Starting a sample, detached and at most once, and the commands around it. It is left in the guest with a ticket, as a
//! command is.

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
const ONCE: Script = Script {
    posix: concat!(include_str!("scripts/each.sh"), include_str!("scripts/once.sh")),
    powershell: concat!(include_str!("scripts/each.ps1"), include_str!("scripts/once.ps1")),
};

/// The time for a user's logon and the commands of `before`. After that, the launcher starts nothing.
const BEFORE_TIME: Duration = Duration::from_secs(600);
/// The time for the start itself.
const START_TIME: Duration = Duration::from_secs(180);
const ONCE_TIME: Duration = Duration::from_secs(120);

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
        let [number, limit, patience] =
            [number.to_string(), DEFAULT_MAX_BYTES.to_string(), BEFORE_TIME.as_secs().to_string()];
        let variables = [
            ("work", &*place.folder),
            ("state", state),
            ("notes", &notes),
            ("ticket", &number),
            ("user", user.unwrap_or_default()),
            ("limit", &limit),
            ("patience", &patience),
        ];
        self.clock.allow(BEFORE_TIME + START_TIME);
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
        let lines = lines_of_each(ticket.place.shell, commands, sample);
        self.run_once(&ticket.place, &notes(ticket), lines).await.or_else(|error| error.of_the_guest().map(Some))
    }

    /// Runs a gateway's command of this name, at most once. Returns why it failed, if it did.
    pub async fn run_in_gateway(
        &self,
        place: &WorkFolder,
        lease: Uuid,
        name: &str,
        command: &[String],
    ) -> Result<Option<String>, GuestError> {
        let notes = format!("{}{}{name}", place.state_folder(lease), place.separator());
        self.run_once(place, &notes, lines_of(place.shell, command)).await
    }

    /// Runs commands in order, unless the folder `notes` shows that this has been done. Returns why one failed, if one did.
    async fn run_once(
        &self,
        place: &WorkFolder,
        notes: &str,
        lines: Vec<String>,
    ) -> Result<Option<String>, GuestError> {
        let command = || ONCE.command(place.shell, &[("work", &place.folder), ("notes", notes)]);
        self.clock.allow(ONCE_TIME);
        let fault = self.run_script(command, payload(lines).as_bytes()).await?;
        Ok(Some(brief(String::from_utf8_lossy(&fault).trim())).filter(|fault| !fault.is_empty()))
    }
}

pub fn read_answer(answer: &[u8]) -> Launch {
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
    fn no_shell_takes_a_failed_start_for_a_start() {
        let program = std::fs::read("/bin/true").unwrap();
        let mut without_loader = program.clone();
        let loader = program.windows(3).position(|bytes| bytes == b"/ld").unwrap();
        without_loader[loader + 1] = b'x';
        let of_false_class = [&program[..4], &[1], &program[5..]].concat();
        let cases: [(&[u8], &str); 6] = [
            (&program, "sandpool started"),
            (&of_false_class, "sandpool started"),
            (&without_loader, "the loader that it asks for"),
            (&program[..100], "headers are damaged"),
            (b"\x1f\x8b\x08\0\0", "neither a program nor a script"),
            (b"#!/usr/bin/env -S A=b nosuch -x\n", "its interpreter, nosuch;"),
        ];
        for (shell, (content, expected)) in
            ["/bin/sh", "/bin/bash"].into_iter().flat_map(|shell| cases.map(|case| (shell, case)))
        {
            let folder = tempfile::tempdir().unwrap();
            let (work, sample) = (folder.path().to_str().unwrap(), folder.path().join("s.sh").display().to_string());
            let lines = [vec![sample.clone()], lines_of(Shell::Posix, std::slice::from_ref(&sample))].concat();
            std::fs::write(folder.path().join("content"), content).unwrap();
            std::fs::write(folder.path().join("part.0"), payload(lines)).unwrap();
            let notes = format!("{work}/notes");
            let variables = [
                ("work", work),
                ("state", work),
                ("notes", &notes),
                ("ticket", "1"),
                ("user", ""),
                ("limit", "512"),
                ("patience", "60"),
            ];
            let launcher = LAUNCH.command(Shell::Posix, &variables)[2].replace("-- /bin/sh", &format!("-- {shell}"));
            let script = format!("install content s.sh; cat /proc/sys/kernel/random/boot_id >ticket.1\n{launcher}");
            let printed =
                std::process::Command::new(shell).args(["-c", &script]).current_dir(work).output().unwrap().stdout;
            assert!(
                String::from_utf8_lossy(&printed).contains(expected),
                "{shell}: {}",
                String::from_utf8_lossy(&printed)
            );
        }
    }

    #[test]
    fn a_sample_cannot_turn_a_refusal_into_a_start() {
        let why = "its interpreter sandpool started";
        assert_eq!(read_answer(format!("sandpool refused {why}\n").as_bytes()), Launch::Refused(why.into()));
        assert_eq!(read_answer("\u{feff}sandpool started\r\n".as_bytes()), Launch::Started);
        assert!(matches!(read_answer(b""), Launch::Unconfirmed(_)));
    }
}
