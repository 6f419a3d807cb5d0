//! Waiting for a task, which is where most of Proxmox's work is done and most of its errors arise.

use super::{Client, Error, Result};
use crate::model::text::brief;
use crate::model::timing::Poll;
use crate::sync::lock;
use serde::Deserialize;
use std::time::{Duration, Instant};

const LONGEST_TASK: Duration = Duration::from_secs(600);
/// How often a task is polled. Each poll occupies one of the node's three API workers.
const POLL: Poll = Poll { fraction: 16, millis: 20..=2000 };
const LONGEST_RISE: Duration = Duration::from_millis(250);

fn node_of(upid: &str) -> &str {
    upid.split(':').nth(1).unwrap_or_default()
}

/// Returns how long the next task of a kind is left alone, given the latest age at which this one was seen running.
/// The pause rises slowly and falls quickly, and is no longer than any other, since the next task may be
/// another pool's and much quicker.
fn next_first_pause(pause: Duration, seen_running: Option<Duration>) -> Duration {
    match seen_running {
        Some(age) => (age * 7 / 8).min(pause + LONGEST_RISE).min(POLL.pause(Duration::MAX)),
        None => Duration::from_millis(pause.as_millis() as u64 / 2),
    }
}

impl Client {
    /// Waits for a task to succeed, with or without warnings.
    pub async fn finish(&self, upid: &str) -> Result<()> {
        self.verdict(upid).await.map(drop)
    }

    /// Waits for a destroy to succeed. Returns what it says of disks that it may have left.
    pub async fn finish_destroy(&self, upid: &str) -> Result<Option<String>> {
        let verdict = self.verdict(upid).await?;
        let log = self.log(upid).await;
        // Some failures to free a disk are only logged, and the task ends in OK.
        let is_warning = |line: &String| line.starts_with("WARN") || line.contains("Could not remove");
        let warnings: Vec<String> = [verdict].into_iter().chain(log).filter(is_warning).collect();
        Ok((!warnings.is_empty()).then(|| brief(&warnings.join("; "))))
    }

    /// Returns a task's log, or nothing if it cannot be read, since the task's verdict stands without it.
    async fn log(&self, upid: &str) -> Vec<String> {
        #[derive(Deserialize)]
        struct Line {
            t: String,
        }
        let path = ["nodes", node_of(upid), "tasks", upid, "log"];
        let log = self.get::<Vec<Line>>("task", &path, &[("limit", "500")]).await.unwrap_or_default();
        log.into_iter().map(|line| line.t).collect()
    }

    /// Makes the error of a failed task. If QEMU failed, the verdict has only its exit code, so the log is added.
    async fn failure(&self, upid: &str, verdict: &str) -> Error {
        let mut lines = if verdict.contains("QEMU exited") { self.log(upid).await } else { Vec::new() };
        lines.retain(|line| !line.starts_with("TASK ERROR"));
        Error::of_task(&[&[verdict.into()], &lines[..]].concat().join(": "))
    }

    async fn verdict(&self, upid: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct Status {
            exitstatus: Option<String>,
        }
        let (started, kind) = (Instant::now(), upid.split(':').nth(5).unwrap_or_default());
        let first_pause = lock(&self.first_pauses).get(kind).copied().unwrap_or_default();
        if !first_pause.is_zero() {
            tokio::time::sleep(first_pause).await;
        }
        let mut seen_running = None;
        while started.elapsed() < LONGEST_TASK {
            let status: Status = self.get("task", &["nodes", node_of(upid), "tasks", upid, "status"], &[]).await?;
            if let Some(verdict) = status.exitstatus {
                lock(&self.first_pauses).insert(kind.into(), next_first_pause(first_pause, seen_running));
                let succeeded = verdict == "OK" || verdict.starts_with("WARNINGS");
                return if succeeded { Ok(verdict) } else { Err(self.failure(upid, &verdict).await) };
            }
            seen_running = Some(started.elapsed());
            tokio::time::sleep(POLL.pause(started.elapsed())).await;
        }
        Err(Error::unknown(format!("task {upid} is still running after ten minutes")))
    }
}

#[test]
fn a_task_is_first_polled_shortly_before_its_kind_has_been_ending() {
    for (pause, seen_running, expected) in [
        (0, None, 0),
        (0, Some(60_000), 250),
        (800, Some(960), 840),
        (1900, Some(60_000), 2000),
        (800, None, 400),
        (1, None, 0),
    ] {
        let next = next_first_pause(Duration::from_millis(pause), seen_running.map(Duration::from_millis));
        assert_eq!(next, Duration::from_millis(expected));
    }
}
