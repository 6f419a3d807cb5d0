//! Running sandpool's own scripts in a guest. Each may be sent any number of times, so a lost reply costs only a repeat.

use super::Guest;
use crate::api::pool::Shell;
use crate::model::pace::Poll;
use crate::proxmox::replies::Exit;
use crate::proxmox::{self, Cause, Fate, brief, text_tail};
use base64::prelude::{BASE64_STANDARD, Engine};
use std::time::{Duration, Instant};

/// How often a script is sent before its lost replies count as an error.
pub const TRIES: usize = 12;
const POLL: Poll = Poll { fraction: 4, millis: 10..=2000 };

/// One script, in the language of each shell.
pub struct Script {
    pub posix: &'static str,
    pub powershell: &'static str,
}

/// Why a script did not do its work.
#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    #[error(transparent)]
    Proxmox(#[from] proxmox::Error),
    /// It ran, and this is how it failed.
    #[error("{0}")]
    Failed(String),
}

impl Script {
    /// The command that runs it. Values must be ASCII, since Proxmox corrupts anything else. They arrive as data.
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

pub fn posix_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// How a script ended that should have ended otherwise.
pub fn complaint(exit: &Exit) -> String {
    let how = match (exit.signal, exit.code) {
        (Some(signal), _) => format!("was ended by signal {signal}"),
        (None, code) => format!("exited with code {}", code.unwrap_or(-1)),
    };
    brief(
        format!("sandpool's script in the guest {how}: {}", text_tail(&exit.stderr).0)
            .trim_end_matches([':', ' ', '\n']),
    )
}

impl Guest<'_> {
    /// Runs a script to its end, and again if a reply is lost. `command` is asked anew for each try.
    pub(super) async fn run_script(
        &self,
        mut command: impl FnMut() -> Vec<String>,
        stdin: &[u8],
        patience: Duration,
    ) -> Result<Vec<u8>, Unfit> {
        let mut tries = 1;
        loop {
            match self.try_script(&command(), stdin, patience).await {
                Ok(exit) if exit.code == Some(0) => return Ok(exit.stdout),
                Ok(exit) => return Err(Unfit::Failed(complaint(&exit))),
                Err(Unfit::Proxmox(error)) if is_lost_reply(&error) && tries < TRIES => tries += 1,
                Err(unfit) => return Err(unfit),
            }
        }
    }

    async fn try_script(&self, command: &[String], stdin: &[u8], patience: Duration) -> Result<Exit, Unfit> {
        let (began, mut lost_in_a_row) = (Instant::now(), 0);
        let pid = {
            let _turn = self.turn().await?;
            self.client.exec(self.vm, command, stdin).await?
        };
        while began.elapsed() < patience {
            tokio::time::sleep(POLL.pause(began.elapsed())).await;
            let _turn = self.budget.call(&self.vm.node).await;
            match self.client.exec_status(self.vm, pid).await {
                Ok(Some(exit)) => return Ok(exit),
                Ok(None) => lost_in_a_row = 0,
                // If that reply had the result, the next says that the pid is unknown.
                Err(error) if is_lost_reply(&error) && !error.is(Cause::PidUnknown) && lost_in_a_row < TRIES => {
                    lost_in_a_row += 1
                }
                Err(error) => return Err(error.into()),
            }
        }
        Err(Unfit::Failed(format!("sandpool's script in the guest did not end in {} seconds", patience.as_secs())))
    }
}

pub fn is_lost_reply(error: &proxmox::Error) -> bool {
    error.fate == Fate::Unknown || matches!(error.cause, Cause::AgentTimeout | Cause::PidUnknown)
}
