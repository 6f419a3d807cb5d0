//! Stopping a local command together with all that it started, even if the process that started it is killed.

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use std::process::Stdio;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

const GRACE: Duration = Duration::from_secs(5);

/// A process that stops a command once this one is gone. It learns of that by the end of a pipe.
pub struct Watchdog(Child);

impl Watchdog {
    pub fn start() -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        // A group of its own, so that what a terminal sends to ours spares it.
        command.arg("watchdog").process_group(0).kill_on_drop(true);
        Ok(Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }

    pub async fn guard(&mut self, command: &Child) -> Result<()> {
        if let Some((pipe, pid)) = self.0.stdin.as_mut().zip(command.id()) {
            pipe.write_all(pid.to_string().as_bytes()).await?;
        }
        Ok(())
    }
}

/// `sandpool watchdog`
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
    let process_tree = with_descendants(pid);
    let send = |signal| {
        process_tree
            .iter()
            .filter_map(|pid| Pid::from_raw(*pid))
            .filter(|pid| kill_process(*pid, signal).is_ok())
            .count()
    };
    send(signal);
    let ended = async {
        reap.await;
        // Continuing a process that runs does nothing but tell that it is there.
        while send(Signal::CONT) > 0 {
            sleep(Duration::from_millis(50)).await;
        }
    };
    if timeout(GRACE, ended).await.is_err() {
        send(Signal::KILL);
    }
}

/// Not a process group, since the command must stay in the terminal's foreground one. Only Linux lists children.
fn with_descendants(pid: i32) -> Vec<i32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()).collect();
    [pid].into_iter().chain(children.split_whitespace().flat_map(str::parse).flat_map(with_descendants)).collect()
}
