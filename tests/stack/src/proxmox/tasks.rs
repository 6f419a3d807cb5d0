//! Tasks, which outlive the request that began them, and the locks that they contend for.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::TOKEN_ID;
use super::faults::{Call, Fault};
use super::params::Params;
use super::reply::{Failure, Reply};
use super::routes::Request;
use super::settings::{Settings, pause};
use super::state::Cluster;

const FINISHED_TASKS_KEPT: usize = 5000;
pub const VM_LOCK_WAIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Tasks {
    by_upid: HashMap<String, Task>,
    finished: VecDeque<String>,
    last_pid: u32,
    locks: HashMap<Lock, Arc<Mutex<()>>>,
}

struct Task {
    node: String,
    pid: u32,
    started: i64,
    kind: &'static str,
    id: u32,
    subject: Option<u32>,
    log: Vec<String>,
    exit_status: Option<String>,
}

#[derive(PartialEq, Eq, Hash)]
enum Lock {
    Vm(String, u32),
    /// The storage lock of one node, or of the whole cluster.
    Storage(Option<String>),
}

/// How a task ends badly.
pub enum Ending {
    Error(String),
    /// The task failed. The first text is its verdict, and the second is the cause, which only its log has.
    Logged(String, String),
    /// The task did its work, but logged this warning.
    Warning(String),
    /// A warning as older versions log it, with no effect on the task's verdict.
    Remark(String),
    Killed,
}

impl From<String> for Ending {
    fn from(error: String) -> Self {
        Self::Error(error)
    }
}

/// What the body of a task works with.
pub struct Worker {
    pub cluster: Cluster,
    pub node: String,
    pub vmid: u32,
    pub settings: Settings,
    pub fault: Option<Fault>,
}

/// Runs `body` in the background and returns its UPID.
pub fn spawn<F>(cluster: &Cluster, request: &Request, kind: &'static str, body: impl FnOnce(Worker) -> F) -> Value
where
    F: Future<Output = Result<(), Ending>> + Send + 'static,
{
    let Request { call, vmid, subject, .. } = *request;
    let (node, started) = (request.node.clone(), jiff::Timestamp::now().as_second());
    let operations = usize::from(matches!(call, Call::Clone | Call::Destroy));
    let mut state = cluster.state();
    let fault = if request.faulted { None } else { state.faults.take(call, subject, true) };
    let settings = state.settings.clone();
    let mut log = Vec::new();
    if let Some(newid) = subject.filter(|_| call == Call::Clone && settings.version >= 9) {
        log.push(format!("creating a clone of VM {vmid} with ID {newid}"));
    }
    log.extend((call == Call::Destroy).then(|| format!("purging VM {vmid} from related configurations..")));
    state.operations.raise(operations);
    state.tasks.last_pid += 1;
    let pid = state.tasks.last_pid;
    let upid = format!("UPID:{node}:{pid:08X}:{pid:08X}:{started:08X}:{kind}:{vmid}:{TOKEN_ID}:");
    let exit_status = None;
    let task = Task { node: node.clone(), pid, started, kind, id: vmid, subject, log, exit_status };
    state.tasks.by_upid.insert(upid.clone(), task);
    drop(state);

    let expire = matches!(fault, Some(Fault::ExpireTask));
    let work = body(Worker { cluster: cluster.clone(), node, vmid, settings, fault });
    let (cluster, reply) = (cluster.clone(), upid.as_str().into());
    tokio::spawn(async move {
        let outcome = work.await;
        let mut state = cluster.state();
        state.operations.lower(operations);
        if expire {
            state.tasks.by_upid.remove(&upid);
        }
        state.tasks.finish(upid, outcome);
    });
    reply
}

impl Tasks {
    pub fn subject(&self, upid: &str) -> Option<u32> {
        self.by_upid.get(upid)?.subject
    }

    pub fn status(&self, node: &str, upid: &str) -> Reply {
        let task = self.find(node, upid)?;
        let (user, token) = TOKEN_ID.split_once('!').unwrap_or_default();
        let mut status = json!({
            "upid": upid,
            "node": node,
            "pid": task.pid,
            "pstart": task.pid,
            "starttime": task.started,
            "type": task.kind,
            "id": task.id.to_string(),
            "user": user,
            "tokenid": token,
            "status": "running",
        });
        if let Some(exit_status) = &task.exit_status {
            status["status"] = "stopped".into();
            status["exitstatus"] = exit_status.as_str().into();
        }
        Ok(status)
    }

    pub fn log(&self, node: &str, upid: &str, params: &Params) -> Reply {
        let start = params.number("start").unwrap_or(0) as usize;
        let limit = match params.number("limit").unwrap_or(50) {
            0 => usize::MAX,
            limit => limit as usize,
        };
        let lines = self.find(node, upid)?.log.iter().zip(1..).skip(start).take(limit);
        Ok(lines.map(|(text, number)| json!({"n": number, "t": text})).collect())
    }

    fn find(&self, node: &str, upid: &str) -> Result<&Task, Failure> {
        let task = self.by_upid.get(upid).filter(|task| task.node == node);
        task.ok_or_else(|| Failure::parameter("upid", "no such task"))
    }

    fn finish(&mut self, upid: String, outcome: Result<(), Ending>) {
        let Some(task) = self.by_upid.get_mut(&upid) else { return };
        let (exit_status, lines) = match outcome {
            Ok(()) => ("OK".into(), vec!["TASK OK".into()]),
            Err(Ending::Remark(remark)) => ("OK".into(), vec![remark, "TASK OK".into()]),
            Err(Ending::Warning(warning)) => {
                ("WARNINGS: 1".into(), vec![format!("WARN: {warning}"), "TASK WARNINGS: 1".into()])
            }
            Err(Ending::Error(error)) => (error.clone(), vec![format!("TASK ERROR: {error}")]),
            Err(Ending::Logged(error, cause)) => (error.clone(), vec![cause, format!("TASK ERROR: {error}")]),
            Err(Ending::Killed) => ("unexpected status".into(), Vec::new()),
        };
        task.log.extend(lines);
        task.exit_status = Some(exit_status);
        self.finished.push_back(upid);
        if self.finished.len() > FINISHED_TASKS_KEPT
            && let Some(oldest) = self.finished.pop_front()
        {
            self.by_upid.remove(&oldest);
        }
    }
}

impl Worker {
    pub fn injected_error(&self) -> Result<(), String> {
        match &self.fault {
            Some(Fault::TaskError(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Makes or frees a volume, which one task at a time may do on a storage.
    pub async fn use_storage(&self) -> Result<(), String> {
        let Settings { shared_storage, storage_lock_wait, storage_lock_hold, .. } = self.settings;
        let lock = Lock::Storage((!shared_storage).then(|| self.node.clone()));
        if !matches!(self.fault, Some(Fault::StorageLockTimeout))
            && let Some(_held) = self.cluster.acquire(lock, storage_lock_wait).await
        {
            pause(storage_lock_hold).await;
            return Ok(());
        }
        let storage = self.settings.storage();
        Err(if shared_storage {
            format!("cfs-lock 'storage-{storage}' error: got lock request timeout")
        } else {
            format!("can't lock file '/var/lock/pve-manager/pve-storage-{storage}' - got timeout")
        })
    }
}

impl Cluster {
    pub async fn lock_vm(&self, node: &str, vmid: u32, wait: Duration) -> Result<OwnedMutexGuard<()>, String> {
        self.acquire(Lock::Vm(node.into(), vmid), wait)
            .await
            .ok_or_else(|| format!("can't lock file '/var/lock/qemu-server/lock-{vmid}.conf' - got timeout"))
    }

    async fn acquire(&self, lock: Lock, wait: Duration) -> Option<OwnedMutexGuard<()>> {
        let lock = self.state().tasks.locks.entry(lock).or_default().clone();
        tokio::time::timeout(wait, lock.lock_owned()).await.ok()
    }
}
