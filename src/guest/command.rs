//! A stage's command, in a guest that has a shell: any text arrives intact, and no lost reply loses anything.
//!
//! First the command is left in the guest, with a ticket. Then a script runs it if it can take the ticket, and
//! otherwise waits for the copy of itself that did. No ticket is written once one is in use, so the command runs
//! at most once, whatever becomes of replies, the guest's files or its memory.

use super::look::read_clock;
use super::script::{Script, complaint};
use super::{Guest, GuestError};
use crate::api::job::Exec;
use crate::api::pool::Shell;
use crate::model::digest::is_sha256;
use crate::model::text::{brief, posix_quoted};
use crate::model::work_folder::{Ticket, WorkFolder};
use crate::proxmox::replies::Exit;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::time::Duration;
use uuid::Uuid;

const PREPARE: Script = Script {
    posix: concat!(include_str!("scripts/prepare.sh"), include_str!("scripts/clock.sh")),
    powershell: concat!(include_str!("scripts/prepare.ps1"), include_str!("scripts/clock.ps1")),
};
const RUN: Script = Script { posix: include_str!("scripts/run.sh"), powershell: include_str!("scripts/run.ps1") };

/// The size of each part of a command. Even form-encoded, it fits the 64 KiB to which Proxmox VE 8 limits a request.
const PART_BYTES: usize = 24 << 10;

/// The time allowed for each part. PowerShell can take this long to start in a guest that has just booted.
const PATIENCE: Duration = Duration::from_secs(120);

impl Guest<'_> {
    /// Leaves the command in the guest without running it, and returns the ticket with which it can be run.
    pub async fn prepare(&self, work: &WorkFolder, lease: Uuid, exec: &Exec) -> Result<Ticket, GuestError> {
        let lines = lines_of(work.shell, &exec.command).into_iter().chain([exec.stdin.clone()]);
        self.leave(work, lease, &payload(lines)).await
    }

    pub(super) async fn leave(&self, work: &WorkFolder, lease: Uuid, payload: &str) -> Result<Ticket, GuestError> {
        self.leave_at(work, work.state_folder(lease), payload).await
    }

    pub(super) async fn make_folder(&self, work: &WorkFolder, folder: &str) -> Result<(), GuestError> {
        self.clock.allow(PATIENCE);
        let command = || PREPARE.command(work.shell, &[("state", folder), ("part", "made"), ("ticket", "")]);
        self.run_script(command, b"\n").await.map(drop)
    }

    pub(super) async fn leave_at(&self, work: &WorkFolder, state: String, payload: &str) -> Result<Ticket, GuestError> {
        let parts: Vec<&[u8]> = payload.as_bytes().chunks(PART_BYTES).collect();
        let (mut number, mut printed) = (Uuid::nil(), Vec::new());
        for (index, part) in parts.iter().enumerate() {
            let name = format!("part.{index:04}");
            let command = || {
                // Each try has a ticket of its own, so that one that arrives late cannot renew the one in use.
                number = Uuid::new_v4();
                let ticket = if index + 1 == parts.len() { number.to_string() } else { String::new() };
                PREPARE.command(work.shell, &[("state", &state), ("part", &name), ("ticket", &ticket)])
            };
            self.clock.allow(PATIENCE);
            printed = self.run_script(command, part).await?;
        }
        Ok(Ticket { place: work.clone(), state, number, clock: read_clock(&printed) })
    }
}

/// Returns the script that runs the prepared command, or waits for it, and then prints a report.
/// It keeps `limit` bytes of each stream.
pub fn runner(ticket: &Ticket, limit: u64) -> Vec<String> {
    let Ticket { place, state, number, .. } = ticket;
    let (ticket, limit) = (number.to_string(), limit.to_string());
    RUN.command(place.shell, &[("work", &place.folder), ("state", state), ("ticket", &ticket), ("limit", &limit)])
}

#[derive(Debug, PartialEq)]
pub struct Report {
    pub exit: Exit,
    /// The SHA-256 of all of stdout and of stderr, where that is known.
    pub hashes: [Option<String>; 2],
    /// Whether a child of the command still had stdout and stderr open.
    pub still_open: [bool; 2],
    /// What kept a user's call from its work.
    pub fault: Option<String>,
}

/// Reads how the command ended from the exit of its runner script, or else returns why that cannot be known.
pub fn read_report(runner: &Exit) -> Result<Report, String> {
    let report = String::from_utf8_lossy(&runner.stdout);
    if let Some((_, why)) = report.split_once("sandpool lost ") {
        return Err(brief(why.trim()));
    }
    let exit = || {
        let (_, fields) = report.split_once("sandpool exit ")?;
        let mut fields = fields.split('.').map(|field| field.replace(char::is_whitespace, ""));
        let code = fields.next()?.parse().ok()?;
        let mut stream = || BASE64_STANDARD.decode(fields.next()?).ok();
        let exit = Exit { code: Some(code), signal: None, stdout: stream()?, stderr: stream()? };
        let ends = [(); 2].map(|()| fields.next());
        let still_open = ends.each_ref().map(|end| end.as_deref() == Some("open"));
        let fault = fields
            .next()
            .and_then(|text| BASE64_STANDARD.decode(text).ok())
            .map(|text| brief(&String::from_utf8_lossy(&text)));
        Some(Report { exit, hashes: ends.map(|end| end.filter(|hash| is_sha256(hash))), still_open, fault })
    };
    exit().ok_or_else(|| complaint(runner))
}

/// Returns a command as the scripts read it: one line for a POSIX shell, and the program and its arguments for PowerShell.
pub(super) fn lines_of(shell: Shell, words: &[String]) -> Vec<String> {
    match (shell, words.split_first()) {
        (Shell::PowerShell, Some((program, arguments))) => {
            vec![program.clone(), Vec::from_iter(arguments.iter().map(|word| windows_quoted(word))).join(" ")]
        }
        _ => vec![format!("set -- {}", Vec::from_iter(words.iter().map(|word| posix_quoted(word))).join(" "))],
    }
}

/// Encodes each line in Base64, so that any text arrives intact.
pub(super) fn payload(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| BASE64_STANDARD.encode(line) + "\n").collect()
}

/// Quotes a word for a Windows program, which splits its command line itself. Backslashes are special only before a quote.
fn windows_quoted(word: &str) -> String {
    // `cmd /c` and its like do not know their own options in quotes.
    if !word.is_empty() && !word.contains(|c: char| c == '"' || c.is_whitespace()) {
        return word.into();
    }
    let doubled_at_end = |text: &str| format!("{text}{}", &text[text.trim_end_matches('\\').len()..]);
    format!("\"{}\"", Vec::from_iter(word.split('"').map(doubled_at_end)).join("\\\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_quoted_as_windows_programs_read_them() {
        for (word, quoted) in [
            ("/c", "/c"),
            ("", r#""""#),
            (r"C:\a\", r"C:\a\"),
            (r"C:\a b\", r#""C:\a b\\""#),
            (r#"say "a\"b"#, r#""say \"a\\\"b""#),
        ] {
            assert_eq!(windows_quoted(word), quoted);
        }
    }

    #[test]
    fn only_a_whole_report_counts_as_a_result() {
        let read = |text: &str| read_report(&Exit { code: Some(0), stdout: text.into(), ..Exit::default() });
        let exit = Exit { code: Some(-3), signal: None, stdout: b"hello".into(), stderr: Vec::new() };
        let (hash, hashes) = ("a".repeat(64), [Some("a".repeat(64)), None]);
        let report = format!("\u{feff}sandpool exit -3\r\n.aGVs\nbG8=\n.\n.\n{hash}.\nopen");
        assert_eq!(read(&report), Ok(Report { exit, hashes, still_open: [false, true], fault: None }));
        assert_eq!(read("sandpool lost it \u{1b}restarted\n"), Err("it  restarted".into()));
        for broken in ["", "sandpool exit 0", "sandpool exit x..", "sandpool exit 0.!.", "sandpool exit 0.aGk="] {
            assert_eq!(read(broken), Err("sandpool's script in the guest exited with code 0".into()), "{broken}");
        }
    }
}
