//! A child process with a log file, which can be signalled and started again.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Pid, Signal, kill_process};

use crate::until;

pub(crate) struct Process {
    name: String,
    log: PathBuf,
    command: Mutex<Command>,
    child: Mutex<Child>,
}

impl Process {
    pub fn spawn(mut command: Command, group: i32, log: PathBuf) -> Self {
        let file = File::options().create(true).append(true).open(&log);
        let file = file.expect("cannot open a log file");
        command
            .process_group(group)
            .stdin(Stdio::null())
            .stdout(file.try_clone().expect("cannot share a log file"))
            .stderr(file);
        Self {
            name: command.get_program().display().to_string(),
            log,
            child: Mutex::new(launch(&mut command)),
            command: Mutex::new(command),
        }
    }

    pub fn pid(&self) -> u32 {
        lock(&self.child).id()
    }

    pub fn log(&self) -> String {
        read_log(&self.log)
    }

    pub fn signal(&self, signal: Signal) {
        // The pid cannot be reused until it is reaped, and reaping needs this lock.
        let mut child = lock(&self.child);
        if let Ok(None) = child.try_wait() {
            let _ = kill_process(Pid::from_child(&child), signal);
        }
    }

    pub fn kill(&self) {
        let mut child = lock(&self.child);
        let _ = child.kill();
        let _ = child.wait();
    }

    pub fn restart(&self) {
        self.kill();
        let child = launch(&mut lock(&self.command));
        *lock(&self.child) = child;
    }

    pub fn status(&self) -> Option<ExitStatus> {
        let status = lock(&self.child).try_wait();
        status.expect("cannot wait for a child")
    }

    pub async fn exited(&self) -> ExitStatus {
        until(&format!("{} to exit", self.name), async || self.status()).await
    }

    /// Waits for `probe`, but fails at once, with the log, if the process ends first.
    pub async fn until<T>(&self, what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
        until(what, async || {
            if let Some(status) = self.status() {
                let (name, log) = (&self.name, tail(&self.log));
                panic!("{name} ended ({status}) while waiting for: {what}\n{log}");
            }
            probe().await
        })
        .await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn launch(command: &mut Command) -> Child {
    command.spawn().unwrap_or_else(|error| {
        let program = command.get_program().display();
        panic!("cannot start {program}: {error}; scripts/test puts the servers on PATH")
    })
}

/// Ignores poisoning, because clean-up has to work after a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub(crate) fn tail(path: &Path) -> String {
    let log = read_log(path);
    let lines: Vec<_> = log.lines().collect();
    lines[lines.len().saturating_sub(40)..].join("\n")
}
