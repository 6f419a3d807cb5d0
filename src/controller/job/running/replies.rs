//! What to make of each reply about a stage's command.

use crate::api::job::{Output, Stage};
use crate::controller::job::step::{CommandResult, success};
use crate::guest::command::{Report, read_report};
use crate::model::digest::sha256;
use crate::model::reasons::Failure::{CommandFailed, ResultLost, VmLost};
use crate::proxmox::replies::Exit;
use crate::proxmox::{self, Cause, Delivery, Error, text_tail};
use crate::store::phases::{Command, Ending, Outcome, Running};
use jiff::Timestamp;
use std::fmt::Display;

/// The cure for the losses that only a pool with no shell has.
const USE_A_SHELL: &str = "with spec.guest.shell in its pool, a lost reply loses no result";

/// What has happened to a command. Proxmox says each of these only once.
#[derive(Clone, Debug)]
pub enum CommandEvent {
    Started(i64),
    /// No pid is of any use, and the command can safely be sent again.
    Resend,
    Ended(Ending),
}

/// An event that the database does not have yet, and the try at the command that it belongs to.
#[derive(Clone, Debug)]
pub struct UnsavedEvent {
    pub event: CommandEvent,
    pub of_try: i32,
}

impl UnsavedEvent {
    /// If `command` does not show as sent, it was read before the try that the event is of.
    pub fn new(event: CommandEvent, command: &Command) -> Self {
        Self { event, of_try: command.tries + i32::from(!command.sent) }
    }

    /// A write whose reply was lost may have saved the event, and another leader may have gone on from there.
    pub fn is_outdated(&self, command: &Command) -> bool {
        command.tries > self.of_try
    }
}

#[derive(Debug)]
pub enum Reaction {
    Record(CommandEvent),
    StillRunning,
    /// Try again, unless the agent has been silent for too long. Then the stage ends in this way.
    Retry(Error, fn(String) -> Ending),
}

fn end(ending: Ending) -> Reaction {
    Reaction::Record(CommandEvent::Ended(ending))
}

pub fn not_started(why: impl Display) -> Ending {
    Ending::failure(CommandFailed, format!("the command could not be started: {why}"))
}

pub fn pid_lost() -> Ending {
    Ending::failure(
        ResultLost,
        format!("the command may have been sent, but its pid was lost; it is not sent again; {USE_A_SHELL}"),
    )
}

fn gone(why: impl Display) -> Ending {
    Ending::failure(ResultLost, format!("the command was started, but the guest no longer has its result: {why}"))
}

fn refusal(error: &Error) -> Option<Ending> {
    match (error.cause, error.delivery) {
        (Cause::NotRunning, _) => Some(Ending::failure(VmLost, "the VM stopped before the command could be started")),
        // A worker of Proxmox's that dies gives the same answer.
        (Cause::Garbled, _) => Some(Ending::failure(
            CommandFailed,
            format!("the command most likely could not be started: {}", error.in_plain_words()),
        )),
        (Cause::Guest | Cause::Forbidden, _) | (_, Delivery::Refused(400 | 501)) => {
            Some(not_started(error.in_plain_words()))
        }
        _ => None,
    }
}

/// The reaction to an error after which the command has certainly not run: it is tried again, unless that is hopeless.
pub fn not_sent(error: Error) -> Reaction {
    refusal(&error).map_or(Reaction::Retry(error, not_started), end)
}

/// Whether a command that was sent with no script certainly did not reach the guest.
pub fn never_arrived(error: &Error) -> bool {
    error.was_not_passed_on() || error.is(Cause::AgentSilent)
}

pub fn bare_sent(sent: proxmox::Result<i64>) -> Reaction {
    match sent {
        Ok(pid) => Reaction::Record(CommandEvent::Started(pid)),
        Err(error) if never_arrived(&error) => not_sent(error),
        Err(error) => end(refusal(&error).unwrap_or_else(|| {
            let why = error.in_plain_words();
            Ending::failure(
                ResultLost,
                format!("the command may have been sent, and is not sent again: {why}; {USE_A_SHELL}"),
            )
        })),
    }
}

pub fn runner_sent(sent: proxmox::Result<i64>) -> Reaction {
    match sent {
        Ok(pid) => Reaction::Record(CommandEvent::Started(pid)),
        Err(error) if matches!(error.cause, Cause::Forbidden | Cause::NotRunning | Cause::Guest) => {
            end(gone(error.in_plain_words()))
        }
        Err(error) => Reaction::Retry(error, gone),
    }
}

pub fn polled(stage: &Stage, scripted: bool, answer: proxmox::Result<Option<Exit>>) -> Reaction {
    match answer {
        Ok(Some(exit)) if scripted => end(read_report(&exit).map_or_else(gone, |report| verdict(stage, report))),
        Ok(Some(exit)) => {
            // The agent has had these streams itself, where the command could not change them.
            let hashes = [&exit.stdout, &exit.stderr].map(|stream| Some(sha256(stream)));
            end(verdict(stage, Report { exit, hashes, still_open: [false; 2], fault: None }))
        }
        Ok(None) => Reaction::StillRunning,
        Err(error) if error.is(Cause::PidUnknown) && scripted => Reaction::Record(CommandEvent::Resend),
        Err(error) if error.is(Cause::PidUnknown) => end(gone(format!("{}; {USE_A_SHELL}", error.in_plain_words()))),
        Err(error) if error.is(Cause::NotRunning) => end(gone(error.in_plain_words())),
        Err(error) => Reaction::Retry(error, gone),
    }
}

/// Adds to a stage's ending what has been seen of its command, if it has one that was started.
pub fn with_command(ending: Ending, running: &Running, now: Timestamp) -> Ending {
    let result = ending.result.as_deref().and_then(|json| serde_json::from_str::<CommandResult>(json).ok());
    let started = || running.watch.clone().started(running.hand_over.at, None);
    let watch = match result {
        Some(CommandResult { exit_code, signal, .. }) => {
            started().exited(now, exit_code, signal.map(|signal| format!("it was ended by signal {signal}")))
        }
        None if running.command.pid.is_some() => started(),
        None => return ending,
    };
    Ending { watch: Some(watch.into()), ..ending }
}

fn verdict(stage: &Stage, Report { exit, hashes, still_open, .. }: Report) -> Ending {
    let Exit { code, signal, stdout, stderr } = exit;
    let skips = |code| stage.exec.as_ref().is_some_and(|exec| exec.skip_rest_on_exit_codes.contains(&code));
    let ending = match (code, signal) {
        (_, Some(signal)) => Ending::failure(CommandFailed, format!("the command was ended by signal {signal}")),
        (Some(code), _) if skips(code) => success(stage, Outcome::SkipRest),
        (Some(0), _) => success(stage, Outcome::Succeeded),
        (Some(code), _) => Ending::failure(CommandFailed, format!("the command exited with code {code}")),
        (None, None) => Ending::failure(ResultLost, "the guest agent did not say how the command ended"),
    };
    let is_all = hashes == [&stdout, &stderr].map(|stream| Some(sha256(stream)));
    let ((stdout, out_cut), (stderr, err_cut)) = (text_tail(&stdout), text_tail(&stderr));
    let output = Some(Output { stdout, stderr, truncated: out_cut || err_cut || !is_all });
    let result = CommandResult { exit_code: code, signal, output, hashes, still_open };
    Ending { result: Some(serde_json::json!(result).to_string()), ..ending }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_not_saved_once_the_command_has_been_tried_again() {
        let command = |tries, sent| Command { tries, sent, pid: None, ticket: None };
        let resend = UnsavedEvent::new(CommandEvent::Resend, &command(0, false));
        for (now, outdated) in [(command(1, true), false), (command(1, false), false), (command(2, true), true)] {
            assert_eq!(resend.is_outdated(&now), outdated, "{now:?}");
        }
    }

    #[test]
    fn a_command_is_tried_again_only_if_it_cannot_run_twice() {
        let outline = |reaction| match reaction {
            Reaction::Record(CommandEvent::Ended(ending)) => format!("{:?}", ending.reason.unwrap()),
            Reaction::Retry(..) => "retry".into(),
            other => format!("{other:?}"),
        };
        for (delivery, cause, bare, scripted) in [
            (Delivery::NotSent, Cause::Unreachable, "retry", "retry"),
            (Delivery::Refused(500), Cause::AgentSilent, "retry", "retry"),
            (Delivery::Refused(500), Cause::AgentTimeout, "ResultLost", "retry"),
            (Delivery::Unknown, Cause::Unreachable, "ResultLost", "retry"),
            (Delivery::Refused(500), Cause::Guest, "CommandFailed", "ResultLost"),
            (Delivery::Refused(596), Cause::Garbled, "CommandFailed", "retry"),
            (Delivery::Refused(500), Cause::NotRunning, "VmLost", "ResultLost"),
        ] {
            let sent = || Err(Error::of(delivery, cause));
            assert_eq!([outline(bare_sent(sent())), outline(runner_sent(sent()))], [bare, scripted], "{cause:?}");
        }
    }
}
