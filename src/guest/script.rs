//! Running sandpool's own scripts in a guest. Each may be sent any number of times, so a lost reply costs only a repeat.

use super::calls::Purpose;
use super::{Guest, GuestError};
use crate::api::pool::Shell;
use crate::model::text::{brief, posix_quoted};
use crate::model::timing::Poll;
use crate::proxmox::replies::Exit;
use crate::proxmox::{Cause, text_tail};
use base64::prelude::{BASE64_STANDARD, Engine};
use std::time::Duration;

/// How often a script is sent before its lost results count as an error.
const TRIES: usize = 12;
const POLL: Poll = Poll { fraction: 4, millis: 10..=2000 };

/// One script, in the language of each shell.
pub struct Script {
    pub posix: &'static str,
    pub powershell: &'static str,
}

impl Script {
    /// Returns the command that runs the script. Values arrive as data, and must be ASCII: Proxmox corrupts anything else.
    pub fn command(&self, shell: Shell, variables: &[(&str, &str)]) -> Vec<String> {
        match shell {
            Shell::Posix => {
                let assign = |(name, value): &(&str, &str)| format!("{name}={}\n", posix_quoted(value));
                let text = format!("# sandpool\n{}{}", String::from_iter(variables.iter().map(assign)), self.posix);
                vec!["/bin/sh".into(), "-c".into(), text]
            }
            Shell::PowerShell => {
                let assign = |(name, value): &(&str, &str)| format!("${name} = '{}'\n", value.replace('\'', "''"));
                let text = String::from_iter(variables.iter().map(assign)) + self.powershell;
                let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
                let program = "powershell.exe -NoProfile -NonInteractive -InputFormat None -EncodedCommand";
                program.split(' ').map(Into::into).chain([BASE64_STANDARD.encode(utf16)]).collect()
            }
        }
    }
}

/// Describes how a script failed, with the end of its stderr.
pub fn complaint(exit: &Exit) -> String {
    let how = match (exit.signal, exit.code) {
        (Some(signal), _) => format!("was ended by signal {signal}"),
        (None, code) => format!("exited with code {}", code.unwrap_or(-1)),
    };
    let message = format!("sandpool's script in the guest {how}: {}", text_tail(&exit.stderr).0);
    brief(message.trim_end_matches([':', ' ', '\n']))
}

fn no_shell(command: &[String]) -> GuestError {
    let program = command.first().map_or("", |program| program);
    GuestError::Failed(format!(
        "the guest cannot start {program}, which spec.guest.shell names; most likely it has none"
    ))
}

impl Guest<'_> {
    /// Runs a script to its end, and again if its result is lost. `command` is asked anew for each try.
    pub(super) async fn run_script(
        &self,
        mut command: impl FnMut() -> Vec<String>,
        stdin: &[u8],
    ) -> Result<Vec<u8>, GuestError> {
        let pid = self.send_script(&mut command, stdin).await?;
        self.finish_script(pid, command, stdin).await
    }

    /// Starts a script, and returns its pid.
    pub(super) async fn send_script(
        &self,
        command: &mut impl FnMut() -> Vec<String>,
        stdin: &[u8],
    ) -> Result<i64, GuestError> {
        let send = || {
            let command = command();
            async move { self.client.exec(self.own, &command, stdin).await }
        };
        match self.ask(Purpose::Script, send).await {
            Err(GuestError::Proxmox(error)) if error.is(Cause::Garbled) => Err(no_shell(&command())),
            pid => pid,
        }
    }

    /// Waits for a script that has been started, and returns what it has printed.
    pub(super) async fn finish_script(
        &self,
        mut pid: i64,
        mut command: impl FnMut() -> Vec<String>,
        stdin: &[u8],
    ) -> Result<Vec<u8>, GuestError> {
        let mut tries = 1;
        loop {
            match self.await_exit(pid).await {
                Ok(exit) if exit.code == Some(0) => return Ok(exit.stdout),
                Ok(exit) => return Err(GuestError::Failed(complaint(&exit))),
                // The agent tells a result only once, and that reply was lost.
                Err(GuestError::Proxmox(error)) if error.is(Cause::PidUnknown) && tries < TRIES => tries += 1,
                Err(error) => return Err(error),
            }
            pid = self.send_script(&mut command, stdin).await?;
        }
    }

    async fn await_exit(&self, pid: i64) -> Result<Exit, GuestError> {
        let mut waited = Duration::ZERO;
        loop {
            let pause = POLL.pause(waited);
            tokio::time::sleep(pause).await;
            waited += pause;
            match self.ask(Purpose::Script, || self.client.exec_status(self.own, pid)).await? {
                Some(exit) => return Ok(exit),
                None => self.clock.charge(pause),
            }
        }
    }
}
