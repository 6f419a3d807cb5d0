//! Stopping a local command together with all that it started, even if the process that started it is killed.

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use std::ffi::OsString;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

const GRACE: Duration = Duration::from_secs(5);

/// A helper process that stops a command once sandpool is gone, which it learns when its standard input closes.
pub struct Watchdog(Child);

impl Watchdog {
    pub fn start() -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        // The watchdog gets its own process group, so that a terminal's signals to sandpool do not reach it.
        command.arg("watchdog").process_group(0).kill_on_drop(true);
        Ok(Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }

    /// Starts a command. Its process waits in `sandpool launch` until the watchdog has its pid, so it never runs unwatched.
    pub async fn spawn(&mut self, command: &[OsString], variables: &[(&str, &str)]) -> Result<Child> {
        let (reader, mut go_ahead) = std::io::pipe()?;
        // The original is closed on exec, and a duplicate is not.
        let inherited = rustix::io::dup(reader)?;
        let mut launch = Command::new(std::env::current_exe()?);
        launch.args(["launch", &inherited.as_raw_fd().to_string(), "--"]).args(command);
        let child = launch.envs(variables.iter().copied()).spawn()?;
        if let Some((pipe, pid)) = self.0.stdin.as_mut().zip(child.id()) {
            pipe.write_all(pid.to_string().as_bytes()).await?;
        }
        go_ahead.write_all(b"go")?;
        Ok(child)
    }
}

#[derive(clap::Args)]
pub struct Launch {
    /// The descriptor of the pipe on which the go-ahead comes.
    pipe: i32,
    pub program: OsString,
    arguments: Vec<OsString>,
}

impl Launch {
    /// Runs `sandpool launch`, which becomes the command, and so returns only if that cannot be run.
    pub fn exec(&self) -> std::io::Error {
        match std::fs::read(format!("/dev/fd/{}", self.pipe)) {
            Ok(word) if word.is_empty() => std::io::Error::other("sandpool was killed"),
            Ok(_) => std::process::Command::new(&self.program).args(&self.arguments).exec(),
            Err(error) => std::io::Error::other(error),
        }
    }
}

/// Runs `sandpool watchdog`, which reads a pid until its standard input closes, and then stops that process's tree.
pub async fn watch() -> Result<()> {
    stop_tree(std::io::read_to_string(std::io::stdin())?.parse()?, Signal::TERM, async {}).await;
    Ok(())
}

pub async fn stop(child: &mut Child, signal: Signal) {
    if let Some(pid) = child.id() {
        stop_tree(pid as i32, signal, async { _ = child.wait().await }).await;
    }
}

/// Signals a process and all that it started, and kills those that are still there after a grace period.
async fn stop_tree(pid: i32, signal: Signal, reap: impl Future<Output = ()>) {
    let pids = signal_trees(Pid::from_raw(pid), signal);
    let survivors = || pids.iter().copied().filter(|pid| test_kill_process(*pid).is_ok());
    let ended = async {
        reap.await;
        while survivors().next().is_some() {
            sleep(Duration::from_millis(50)).await;
        }
    };
    if timeout(GRACE, ended).await.is_err() {
        signal_trees(survivors(), Signal::KILL);
    }
}

/// Signals some processes and their descendants, and returns them all.
fn signal_trees(roots: impl IntoIterator<Item = Pid>, signal: Signal) -> Vec<Pid> {
    let pids = Vec::from_iter(roots.into_iter().flat_map(pause_tree));
    pids.iter().for_each(|pid| _ = kill_process(*pid, signal));
    // Children resume first, since a parent such as `su` stops itself when it sees its child stopped.
    pids.iter().rev().for_each(|pid| _ = kill_process(*pid, Signal::CONT));
    pids
}

/// Pauses a process and its descendants, which only Linux lists, so that they start no more. The caller must resume them.
/// A process group would not do, since the command must stay in the terminal's foreground group.
fn pause_tree(pid: Pid) -> Vec<Pid> {
    _ = kill_process(pid, Signal::STOP);
    let threads = std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).into_iter().flatten().flatten();
    let listed: String =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()).collect();
    let children = listed.split_whitespace().flat_map(str::parse).filter_map(Pid::from_raw);
    [pid].into_iter().chain(children.flat_map(pause_tree)).collect()
}
