//! Stopping a local command together with all that it started, even if the process that started it is killed.

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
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

    pub async fn guard(&mut self, command: &Child) -> Result<()> {
        if let Some((pipe, pid)) = self.0.stdin.as_mut().zip(command.id()) {
            pipe.write_all(pid.to_string().as_bytes()).await?;
        }
        Ok(())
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
    let pids = Vec::from_iter(with_descendants(pid).into_iter().filter_map(Pid::from_raw));
    let send = |signal| pids.iter().filter(|pid| kill_process(**pid, signal).is_ok()).count();
    send(signal);
    let ended = async {
        reap.await;
        // SIGCONT does nothing to a running process, so it serves to count those that still exist.
        while send(Signal::CONT) > 0 {
            sleep(Duration::from_millis(50)).await;
        }
    };
    if timeout(GRACE, ended).await.is_err() {
        send(Signal::KILL);
    }
}

/// Returns a pid and its descendants, which only Linux lists. A process group would not do, since the command must
/// stay in the terminal's foreground group.
fn with_descendants(pid: i32) -> Vec<i32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()).collect();
    [pid].into_iter().chain(children.split_whitespace().flat_map(str::parse).flat_map(with_descendants)).collect()
}
