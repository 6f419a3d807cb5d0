//! `sandpool exec` runs a command in a job's VM.

use super::calls::{Outcome, Vm, Whom};
use crate::cli::shared::options::{Cluster, duration};
use crate::cli::shared::terminal::{note, printable};
use crate::model::live::{Action, Call, Exit, FaultKind};
use anyhow::Result;
use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

/// Run a command in a job's VM
#[derive(clap::Args)]
#[command(
    after_help = "The command runs at most once, and what it prints comes when it has ended. No shell interprets its words.
It exits with the command's code, or with 124 on a timeout, 126 if the program may not be run, 127 if there is
none, and 125 on any other failure. It needs the role sandpool-exec.

Examples:
  sandpool exec by-worker -- uname -a
  sandpool exec by-worker --stdin --timeout 30s -- sh <script.sh"
)]
pub struct Arguments {
    /// The job's name
    job: String,
    #[command(flatten)]
    whom: Whom,
    /// The folder to run in [default: the pool's guest.workDir]
    #[arg(long)]
    cwd: Option<String>,
    /// A variable for the command; may be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// End the command and its children after this long [default: never]
    #[arg(long, value_parser = duration)]
    timeout: Option<Duration>,
    /// Read standard input to its end, and give it to the command
    #[arg(long, short = 'i')]
    stdin: bool,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

pub async fn run(
    Arguments { job, whom, cwd, env, timeout, stdin, command }: Arguments,
    cluster: Cluster,
) -> Result<ExitCode> {
    let vm = Vm::of(&cluster, &job, whom).await?;
    // A retry needs the input again.
    let mut input = stdin.then(tempfile::NamedTempFile::new).transpose()?;
    input.as_mut().map(|file| std::io::copy(&mut std::io::stdin(), file)).transpose()?;
    let timeout_seconds = timeout.map(|timeout| timeout.as_secs_f64().ceil() as u32);
    let call = Call { cwd, env: env.into_iter().collect(), timeout_seconds, ..Call::new(Action::Command(command)) };
    let Outcome { end, stdout, stderr } = vm.call(call, input.as_ref().map(|file| file.path())).await?;
    relay(stdout, std::io::stdout())?;
    relay(stderr, std::io::stderr())?;
    let fault = match end {
        Ok(Exit { truncated: true, code }) => anyhow::bail!(
            "the command exited with {code}, but what it printed was cut at its limit; have it write a file"
        ),
        Ok(Exit { code, .. }) => return Ok(u8::try_from(code).unwrap_or(u8::MAX).into()),
        Err(fault) => fault,
    };
    note(&format!("error: {fault}"));
    Ok(ExitCode::from(match fault.kind {
        FaultKind::TimedOut => 124,
        FaultKind::PermissionDenied => 126,
        FaultKind::NotFound => 127,
        _ => super::run::OWN_FAILURE,
    }))
}

/// Passes on a stream byte for byte, unless a terminal would act on what a guest has put in it.
fn relay(mut stream: File, mut target: impl Write + IsTerminal) -> std::io::Result<()> {
    if !target.is_terminal() {
        return std::io::copy(&mut stream, &mut target).and(target.flush());
    }
    BufReader::new(stream).split(b'\n').try_for_each(|line| {
        let line = String::from_utf8_lossy(&line?).into_owned();
        writeln!(target, "{}", Vec::from_iter(line.trim_end_matches('\r').split('\t').map(printable)).join("\t"))
    })
}
