//! The ways in which a test can make a call go wrong.

use std::sync::Arc;
use std::time::Duration;

/// A kind of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    Clone,
    /// A VM's `feature`, which says whether it can be cloned.
    Feature,
    ReadConfig,
    WriteConfig,
    ReadPending,
    Firewall,
    Bridges,
    VncProxy,
    VncSocket,
    Start,
    Stop,
    Suspend,
    Resume,
    Destroy,
    /// A VM's `status/current`.
    Status,
    TaskStatus,
    TaskLog,
    NextId,
    Resources,
    /// The node list, or one node's status.
    Nodes,
    ClusterStatus,
    AgentPing,
    AgentInterfaces,
    FileSystems,
    Freeze,
    Exec,
    ExecStatus,
    FileRead,
    FileWrite,
    Upload,
    ListImages,
    DeleteImage,
    Other,
}

/// A way in which a call goes wrong.
/// `TaskError` and the variants after it stay queued until a call gets as far as starting a task.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The reply is a 596, and the action is not run.
    LoseRequest,
    /// The action runs, but the reply is a 596.
    LoseReply,
    /// The action runs, and then the connection dies.
    DropConnection,
    /// A 596 is sent at once, and the action runs after this long.
    RunLate(Duration),
    /// The reply has this status and message, and the action is not run.
    Refuse(u16, String),
    /// The task fails with this cause and cleans up after itself.
    TaskError(String),
    /// A clone fails. A destroy only warns, and leaks its disk.
    StorageLockTimeout,
    /// A destroy ends in `WARNINGS: 1`.
    LeakDisk,
    /// A destroy logs that it left a disk, and ends in `OK`.
    LeakDiskQuietly,
    /// The task runs, and is forgotten the moment it ends.
    ExpireTask,
    /// A clone or destroy fails, leaving a locked stub that no token can remove.
    StuckLock,
}

impl Fault {
    fn strikes_in_task(&self) -> bool {
        use Fault::*;
        matches!(self, TaskError(_) | StorageLockTimeout | LeakDisk | LeakDiskQuietly | ExpireTask | StuckLock)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Moment {
    /// The request has been read and not acted on.
    Before,
    /// The request has been acted on, though its task may still run, and the reply is unsent.
    After,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Proceed,
    /// Go no further, and cut the connection.
    Drop,
}

/// A callback that sees each request's kind and the vmid that it concerns.
pub type Observer = Arc<dyn Fn(Call, Option<u32>, Moment) -> Verdict + Send + Sync>;

#[derive(Default)]
pub(super) struct Faults {
    queue: Vec<Queued>,
    /// When each fault struck, at which call, and for which vmid.
    pub fired: Vec<(jiff::Timestamp, Call, Option<u32>)>,
    /// Calls of these kinds to these nodes get no answer for now.
    pub hanging: Vec<(Call, String)>,
}

struct Queued {
    call: Call,
    vmid: Option<u32>,
    fault: Fault,
    times: usize,
}

impl Faults {
    pub fn push(&mut self, call: Call, vmid: Option<u32>, fault: Fault, times: usize) {
        if times > 0 {
            self.queue.push(Queued { call, vmid, fault, times });
        }
    }

    pub fn clear(&mut self) {
        self.queue.clear();
    }

    /// Fires the first fault queued for this call, if this is where it strikes: in the task, or else in transit.
    pub fn take(&mut self, call: Call, vmid: Option<u32>, in_task: bool) -> Option<Fault> {
        let applies = |q: &Queued| q.call == call && (q.vmid.is_none() || q.vmid == vmid);
        let index = self.queue.iter().position(applies)?;
        let queued = &mut self.queue[index];
        if queued.fault.strikes_in_task() != in_task {
            return None;
        }
        self.fired.push((jiff::Timestamp::now(), call, vmid));
        queued.times -= 1;
        Some(match queued.times {
            0 => self.queue.remove(index).fault,
            _ => queued.fault.clone(),
        })
    }
}
