//! A user's call in a leased VM. Reading and writing a file are commands too, with the file as their output or input.
//!
//! It is left in the guest with a ticket, as a stage's command is. The vmid's next VM has no such ticket, so a request
//! that Proxmox delivers late runs nothing there.

use super::calls::Purpose;
use super::command::{Report, lines_of, payload, read_report, runner};
use super::script::Script;
use super::{Guest, GuestError};
use crate::api::files::OutputFile;
use crate::api::pool::Shell;
use crate::model::digest::{Digest, sha256};
use crate::model::live::{Action, Call, Event, Exit, Fault, FaultKind};
use crate::model::text::posix_quoted;
use crate::model::work_folder::{Ticket, WorkFolder};
use crate::proxmox::{Cause, replies, writable_length};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc::Sender;

const CALL: Script = Script { posix: include_str!("scripts/call.sh"), powershell: include_str!("scripts/call.ps1") };
const ACT: &str = include_str!("scripts/act.sh");
const REMOVE: Script = Script {
    posix: r#"rm -rf "$copies" ${stream:+"$stream"}"#,
    powershell: "Remove-Item -Recurse -Force -ErrorAction Ignore -LiteralPath (@($copies, $stream) -ne ''); exit 0",
};

/// The most bytes of each stream that the report of a command has.
const TAIL_BYTES: usize = 4100;
/// The most bytes of input for one call to the agent.
const PIECE_BYTES: u64 = 42 << 10;
/// A call lasts until its own timeout or the end of its lease, and not by the guest's clock.
const UNLIMITED: Duration = Duration::from_secs(u32::MAX as u64);

/// Where in the guest one try at a call keeps its files.
pub struct Place {
    pub work: WorkFolder,
    pub state: String,
}

impl From<GuestError> for Fault {
    fn from(error: GuestError) -> Self {
        let kind = match &error {
            GuestError::Proxmox(error)
                if !matches!(error.cause, Cause::Guest | Cause::NotRunning | Cause::Forbidden) =>
            {
                FaultKind::Unavailable
            }
            GuestError::Spool(_) => FaultKind::Unavailable,
            _ => FaultKind::Failed,
        };
        kind.because(error)
    }
}

impl Guest<'_> {
    /// Leaves a call's input in the guest, in pieces. Returns its SHA-256.
    pub async fn leave_input(
        &self,
        place: &Place,
        mut input: impl AsyncRead + Unpin,
        limit: u64,
    ) -> Result<String, Fault> {
        self.make_folder(&place.work, &place.state).await?;
        self.clock.allow(UNLIMITED);
        let mut digest = Digest::default();
        loop {
            let mut piece = Vec::new();
            let read = (&mut input).take(PIECE_BYTES).read_to_end(&mut piece).await;
            if read.map_err(|error| FaultKind::Unavailable.because(format!("the input broke off: {error}")))? == 0 {
                return Ok(digest.sha256());
            }
            if digest.bytes + piece.len() as u64 > limit {
                return Err(FaultKind::TooLarge.because(format!("the input is larger than the limit of {limit} bytes")));
            }
            for part in piece.chunks(writable_length(&piece)) {
                let path = format!("{}{}in.{:012}", place.state, place.work.separator(), digest.bytes);
                self.ask(Purpose::Read, || self.client.write_file(self.own, &path, part)).await?;
                digest.update(part);
            }
        }
    }

    /// Leaves a call in the guest without running it. `input` is the SHA-256 of the input that has been left there.
    pub async fn leave_call(
        &self,
        place: &Place,
        call: &Call,
        input: Option<&str>,
        limit: u64,
    ) -> Result<Ticket, Fault> {
        let (shell, (verb, words)) = (place.work.shell, call.action.parts());
        let [id, seconds] =
            [call.id.to_string(), call.timeout_seconds.map(|seconds| seconds.to_string()).unwrap_or_default()];
        let (user, cwd) = (call.user.as_deref().unwrap_or_default(), call.cwd.as_deref().unwrap_or_default());
        let variables = [
            ("state", &*place.state),
            ("id", &id),
            ("user", user),
            ("seconds", &seconds),
            ("sha256", input.unwrap_or_default()),
        ];
        let words = lines_of(shell, words);
        let request = match shell {
            Shell::PowerShell => {
                json!({"verb": verb, "words": words, "cwd": cwd, "env": call.env, "limit": limit}).to_string()
            }
            Shell::Posix => {
                let exports = String::from_iter(
                    call.env.iter().map(|(name, value)| format!("export {name}={}; ", posix_quoted(value))),
                );
                let (folder, words) = (posix_quoted(cwd), words.concat());
                format!(
                    "verb={verb} limit={limit} folder={folder}\nset_environment() {{ {exports}:; }}\n{words}\n{ACT}"
                )
            }
        };
        let lines = lines_of(shell, &CALL.command(shell, &variables)).into_iter().chain([request]);
        Ok(self.leave_at(&place.work, place.state.clone(), &payload(lines)).await?)
    }

    /// Runs the call that has this ticket, or waits for it if an earlier try has started it, and sends what it printed.
    pub async fn finish_call(
        &self,
        ticket: &Ticket,
        call: &Call,
        limit: u64,
        events: &Sender<Event>,
    ) -> Result<Exit, Fault> {
        self.clock.allow(UNLIMITED);
        let stdout = self.run_script(|| runner(ticket, limit), &[]).await?;
        let Report { exit, hashes: [out_hash, err_hash], fault, .. } =
            read_report(&replies::Exit { code: Some(0), stdout, ..Default::default() })
                .map_err(|why| FaultKind::ResultLost.because(format!("its result is lost: {why}")))?;
        let timeout = match fault.map(|text| read_fault(&text, call)) {
            Some(fault) if fault.kind != FaultKind::TimedOut => return Err(fault),
            timeout => timeout,
        };
        let is_read = matches!(call.action, Action::Read(_));
        let streams = [
            Stream { name: "stdout", tail: exit.stdout, sha256: out_hash, event: Event::Stdout },
            Stream { name: "stderr", tail: exit.stderr, sha256: err_hash, event: Event::Stderr },
        ];
        let mut truncated = false;
        for stream in streams {
            truncated |= self.send_stream(ticket, stream, limit, is_read, events).await?;
        }
        match (timeout, exit.code.unwrap_or(-1)) {
            (Some(timeout), _) => Err(timeout),
            _ if is_read && truncated => {
                Err(FaultKind::TooLarge.because(format!("the file is larger than the limit of {limit} bytes")))
            }
            (_, code) if code == 0 || matches!(call.action, Action::Command(_)) => Ok(Exit { code, truncated }),
            (_, code) => {
                Err(FaultKind::Failed.because(format!("sandpool's script in the guest exited with code {code}")))
            }
        }
    }

    /// Returns whether the stream was cut at the limit. A command's stream stays in the guest, for a retry to find.
    async fn send_stream(
        &self,
        ticket: &Ticket,
        stream: Stream,
        limit: u64,
        removes: bool,
        events: &Sender<Event>,
    ) -> Result<bool, Fault> {
        let send = async |piece: Vec<u8>| {
            if !piece.is_empty() {
                let _ = events.send((stream.event)(BASE64_STANDARD.encode(piece))).await;
            }
        };
        let changed = || {
            FaultKind::ResultLost
                .because(format!("its {} was not kept whole; the guest's disk may be full", stream.name))
        };
        let differs = |actual: String| stream.sha256.as_ref().is_some_and(|printed| *printed != actual);
        if stream.tail.len() < TAIL_BYTES && (stream.tail.len() as u64) <= limit {
            if differs(sha256(&stream.tail)) {
                return Err(changed());
            }
            send(stream.tail.clone()).await;
            return Ok(false);
        }
        // The copies of other calls, and of the stage's outputs, are out of the way in other folders.
        let own_folder = WorkFolder { shell: ticket.place.shell, folder: ticket.state.clone() };
        let output = OutputFile { path: stream.name.into(), ..OutputFile::default() };
        let (mut download, mut digest) = (self.open(Some(&own_folder), &output, limit).await?, Digest::default());
        while download.has_more() {
            let piece = self.next_piece(&mut download).await?;
            digest.update(&piece);
            send(piece).await;
        }
        let (copies, spent) =
            (own_folder.path(".sandpool"), if removes { own_folder.path(stream.name) } else { String::new() });
        self.run_script(|| REMOVE.command(own_folder.shell, &[("copies", &copies), ("stream", &spent)]), &[]).await?;
        if !download.truncated && differs(digest.sha256()) { Err(changed()) } else { Ok(download.truncated) }
    }
}

struct Stream {
    name: &'static str,
    tail: Vec<u8>,
    /// The hash of all that was printed, unless a child still has the stream open.
    sha256: Option<String>,
    event: fn(String) -> Event,
}

/// Reads what the guest's scripts have written of a fault: its kind, and then its cause. A guest cannot claim a kind that
/// only the controller can know, since callers act on those.
pub fn read_fault(text: &str, call: &Call) -> Fault {
    use FaultKind::*;
    let (kind, why) = text.split_once(' ').unwrap_or(("", text));
    let of_guests = [NotFound, IsAFolder, PermissionDenied, NoSuchUser, TimedOut, TooLarge];
    let kind = of_guests.into_iter().find(|known| format!("{known:?}") == kind).unwrap_or(Failed);
    let subject = call.action.parts().1.first().map_or("", String::as_str);
    kind.because(format!("{subject}: {why}"))
}
