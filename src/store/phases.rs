//! A stage as the store hands it out: what every stage has, and the data of the one phase that it is in.
//!
//! `routines/phases.sql` builds these types key by key, and leaves out whatever is null. So a new field needs a key there.

use super::files::Disc;
use super::pools::Pool;
use super::slots::Ready;
use crate::api::containment::Console;
use crate::api::files::{File, MissingFile};
use crate::api::pool::TemplateBuild;
use crate::model::frames::Frame;
use crate::model::identity::storable;
use crate::model::reasons::{Failure, Wait};
use crate::model::watch::Watch;
use crate::model::work_folder::Ticket;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A job has one row for each stage that it has reached, in order. All but the last have ended.
pub type Rows = Vec<StageRow>;

#[derive(Deserialize, Clone, Debug)]
pub struct StageRow {
    pub id: i64,
    pub job_uid: Uuid,
    pub position: usize,
    pub namespace: String,
    pub job: String,
    pub name: String,
    pub pool: String,
    pub analysis_id: Uuid,
    /// The lease that the stage has, or that it had when it ended.
    pub lease_id: Option<Uuid>,
    pub gateway_pool: Option<String>,
    pub queued_at: Timestamp,
    /// The time of this reading, by the database's clock.
    pub now: Timestamp,
    /// The stage's gateway, from its grant until the stage ends.
    pub gateway: Option<Gateway>,
    pub phase: StagePhase,
}

#[derive(Deserialize, Clone, Debug)]
pub struct Gateway {
    pub lease: LeaseState,
    /// The disc with the gateway's inputs, once it has been uploaded.
    pub disc: Option<Disc>,
    /// For how long the gateway has been asked for its outputs.
    #[serde(default)]
    pub asked_seconds: f64,
}

#[derive(Deserialize, Clone, Debug)]
#[serde(rename_all = "lowercase")]
#[expect(clippy::large_enum_variant, reason = "a row is read for one step, and a box would be in the way of patterns")]
pub enum StagePhase {
    Waiting(Waiting),
    Provisioning(Provisioning),
    Preparing(Preparing),
    Running(Running),
    Collecting(Collecting),
    Ended(Ended),
}

/// The stage is in its pool's queue.
#[derive(Deserialize, Clone, Debug)]
pub struct Waiting {
    pub entry: QueueEntry,
    /// Why the scheduler passes over the stage, as last recorded.
    pub deferral: Option<Wait>,
    /// What `deferral` should be now.
    pub due_deferral: Option<Wait>,
    pub earlier_run: Option<EarlierRun>,
    /// The pool of a later stage that cannot serve the job, and the reason.
    pub closed_pool: Option<(String, Wait)>,
    /// The SHA-256 of an input that has not been uploaded.
    pub missing_input: Option<String>,
}

/// The stage has a lease, and the VM loop is making its VM.
#[derive(Deserialize, Clone, Debug)]
pub struct Provisioning {
    pub entry: QueueEntry,
    pub lease: LeaseState,
}

/// The VM is ready, and is being checked, stamped and given its inputs.
#[derive(Deserialize, Clone, Debug)]
pub struct Preparing {
    pub entry: QueueEntry,
    pub lease: Lease,
    /// The disc with the stage's inputs, once it has been uploaded.
    pub disc: Option<Disc>,
}

/// The VM has been handed over, and the stage does its work.
#[derive(Deserialize, Clone, Debug)]
pub struct Running {
    pub hand_over: HandOver,
    pub lease: LeaseState,
    /// The last value of the worker's heartbeat annotation that was recorded.
    pub heartbeat: Option<String>,
    pub command: Command,
    #[serde(default)]
    pub watch: Watch,
    pub screen: Screen,
}

/// The stage's verdict is known, and its outputs are being read.
#[derive(Deserialize, Clone, Debug)]
pub struct Collecting {
    pub hand_over: HandOver,
    pub lease: LeaseState,
    pub verdict: Ending,
    pub verdict_at: Timestamp,
    pub command: Command,
    #[serde(default)]
    pub watch: Watch,
    /// For how long the guest has been asked for its outputs.
    #[serde(default)]
    pub asked_seconds: f64,
    #[serde(default)]
    pub may_be_paused: bool,
    /// Why the next output has not been read yet.
    pub delay: Option<String>,
    pub file_store_fault: Option<Wait>,
    pub outputs: Outputs,
    pub screen: Screen,
}

/// The stage is over. Its lease has ended too, unless its VM is kept, held or stopped.
#[derive(Deserialize, Clone, Debug)]
pub struct Ended {
    pub hand_over: Option<HandOver>,
    pub lease: LeaseState,
    pub outcome: Outcome,
    pub reason: Option<Failure>,
    pub message: Option<String>,
    /// The command's result, as JSON.
    pub result: Option<String>,
    pub outputs: Outputs,
    pub command: Command,
    #[serde(default)]
    pub watch: Watch,
    pub replayed: bool,
    /// For the replay of a stage whose VM was stopped: whether the job that ran it is still at work.
    #[serde(default)]
    pub is_original_open: bool,
    pub ended_at: Timestamp,
    /// When the whole job was over.
    pub closed_at: Option<Timestamp>,
    /// Whether the VM is to run on until the job is over.
    pub kept: bool,
    pub stopped: Option<Stopped>,
    held_until: Option<Timestamp>,
    pub hold_message: Option<String>,
    /// Whether a console has had the held VM resumed.
    #[serde(default)]
    pub hold_woken: bool,
}

/// The disks of a VM that has been stopped, so that a later stage can read them.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Stopped {
    /// Their keys in the VM's config.
    pub drives: Vec<String>,
    /// The nodes that can use them.
    pub nodes: Vec<String>,
}

/// What a stage has from joining the queue until its hand-over. It returns to its place if its VM fails.
#[derive(Deserialize, Clone, Debug)]
pub struct QueueEntry {
    pub priority: i32,
    /// What the queue timeout counts from, if not from the time of queueing.
    pub waiting_since: Option<Timestamp>,
    /// The pool of the lease, or else the one that the stage names, if it exists.
    pub target: Option<Pool>,
    /// Since when that pool has been unable to finish a VM.
    pub stuck_since: Option<Timestamp>,
    /// Why a pool can never serve this stage or a later one.
    pub refusal: Option<String>,
    /// Why the stage's previous VM was given up.
    pub last_failure: Option<String>,
}

/// A lease can be ended under its stage: by the reaper, by the loss of its VM, or through SQL.
#[derive(Deserialize, Clone, Debug)]
#[serde(rename_all = "lowercase")]
pub enum LeaseState {
    Live(Box<Lease>),
    /// The reason and the message are those in history.
    Ended {
        reason: Option<String>,
        message: Option<String>,
    },
}

/// `handed_over_vm` reads this type too, straight from a lease's row.
#[derive(Deserialize, Clone, Debug)]
pub struct Lease {
    #[serde(rename = "lease_id")]
    pub id: Uuid,
    pub pool: Pool,
    pub vmid: i32,
    pub node: String,
    pub guest_type: String,
    pub acquired_at: Timestamp,
    /// The stale window in force. There is none while the controller heartbeats the lease.
    pub stale_seconds: Option<i32>,
    pub vm_token: Option<Uuid>,
    pub vm_revision: Option<String>,
    pub vm_ready: Option<Ready>,
    /// The VM's own tag, and then that of the stage whose gateway it is.
    #[serde(default)]
    pub vm_vlans: Vec<i32>,
    /// The lease that was granted on this slot when its pool had no isolation.
    pub unchecked_lease: Option<Uuid>,
}

/// Another job's stage that got a VM under the same `analysisId`, attempt and stage name.
#[derive(Deserialize, Clone, Debug)]
pub struct EarlierRun {
    pub id: i64,
    pub job: String,
    /// Whether it had the same sample and did the same work.
    pub is_alike: bool,
    pub has_ended: bool,
}

/// The moment from which a stage never runs again, and the VM that it got.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(default)]
pub struct HandOver {
    pub at: Timestamp,
    pub vmid: Option<i32>,
    pub node: Option<String>,
    pub template: Option<TemplateBuild>,
    pub vlan: Option<i32>,
    pub gateway_vmid: Option<i32>,
    /// Pairs of an IP address and a MAC address.
    pub addresses: Vec<(String, String)>,
    /// When the VM began to be cloned, started and booted, and when it was ready.
    pub provisioning: Option<[Timestamp; 4]>,
    /// The stale window of a worker stage.
    pub stale_seconds: Option<i32>,
    /// The consoles that have been opened on the VM since.
    pub consoles: Vec<Console>,
}

/// How far an `exec` stage's command has got, or the launch of a `detonate` stage's sample.
#[derive(Deserialize, Clone, Debug)]
pub struct Command {
    pub tries: i32,
    /// Whether the command may have reached the guest.
    pub sent: bool,
    pub pid: Option<i64>,
    /// A command that a script runs has a ticket from the moment that it counts as sent.
    pub ticket: Option<Ticket>,
}

/// What has been seen of the VM's screen.
#[derive(Deserialize, Clone, Debug)]
pub struct Screen {
    #[serde(default)]
    pub frames: Vec<Frame>,
    pub looked_at: Option<Timestamp>,
    /// Why the screen first went unseen for a while.
    pub frames_gap: Option<String>,
}

/// The outputs that are accounted for, in the order of their collection.
#[derive(Deserialize, Clone, Debug, Default)]
#[serde(default)]
pub struct Outputs {
    pub files: Vec<File>,
    pub missing_files: Vec<MissingFile>,
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Succeeded,
    SkipRest,
    Failed,
}

/// How a stage is to end. It is stored while the stage collects, so a field that is added needs a default.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Ending {
    pub outcome: Outcome,
    pub reason: Option<Failure>,
    pub message: Option<String>,
    /// The command's result, as JSON.
    pub result: Option<String>,
    /// Whether the lease goes on until the job is over.
    pub keep: bool,
    /// A hand-over that a restored database has forgotten. Recording it keeps the stage from running again.
    pub forgotten_hand_over: Option<Box<HandOver>>,
    /// If the VM has been stopped for its disks, the lease goes on until they have been read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped: Option<Stopped>,
    /// The watch, if the stage's end adds to it. It goes into the stage's row, and is not read back from here.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub watch: Option<Box<Watch>>,
    /// If the VM has been unplugged and paused for a hold, the lease goes on for this long.
    pub hold_seconds: Option<i32>,
    pub hold_message: Option<String>,
}

impl Ending {
    pub fn of(outcome: Outcome) -> Self {
        let (reason, message, result, keep, forgotten_hand_over, stopped, watch, hold_seconds, hold_message) =
            Default::default();
        Self { outcome, reason, message, result, keep, forgotten_hand_over, stopped, watch, hold_seconds, hold_message }
    }

    pub fn failure(reason: Failure, message: impl AsRef<str>) -> Self {
        Self { reason: Some(reason), message: Some(storable(message.as_ref())), ..Self::of(Outcome::Failed) }
    }
}

impl StageRow {
    pub fn ended(&self) -> Option<&Ended> {
        if let StagePhase::Ended(ended) = &self.phase { Some(ended) } else { None }
    }

    /// The stage's lease, while that is live.
    pub fn lease(&self) -> Option<&Lease> {
        match &self.phase {
            StagePhase::Waiting(_) => None,
            StagePhase::Preparing(preparing) => Some(&preparing.lease),
            StagePhase::Provisioning(Provisioning { lease, .. })
            | StagePhase::Running(Running { lease, .. })
            | StagePhase::Collecting(Collecting { lease, .. })
            | StagePhase::Ended(Ended { lease, .. }) => lease.live(),
        }
    }

    /// The lease of the stage's gateway, while that is live.
    pub fn gateway_lease(&self) -> Option<&Lease> {
        self.gateway.as_ref()?.lease.live()
    }

    pub fn queue_entry(&self) -> Option<&QueueEntry> {
        match &self.phase {
            StagePhase::Waiting(Waiting { entry, .. })
            | StagePhase::Provisioning(Provisioning { entry, .. })
            | StagePhase::Preparing(Preparing { entry, .. }) => Some(entry),
            _ => None,
        }
    }

    pub fn hand_over(&self) -> Option<&HandOver> {
        match &self.phase {
            StagePhase::Waiting(_) | StagePhase::Provisioning(_) | StagePhase::Preparing(_) => None,
            StagePhase::Running(Running { hand_over, .. }) | StagePhase::Collecting(Collecting { hand_over, .. }) => {
                Some(hand_over)
            }
            StagePhase::Ended(ended) => ended.hand_over.as_ref(),
        }
    }

    /// Whether the stage's job is over, and the stage holds no VM.
    pub fn is_settled(&self) -> bool {
        self.ended().is_some_and(|ended| ended.closed_at.is_some() && !ended.has_idle_vm())
    }

    pub fn has_failed(&self) -> bool {
        self.ended().is_some_and(|ended| ended.outcome == Outcome::Failed)
    }

    pub fn watch(&self) -> Option<&Watch> {
        match &self.phase {
            StagePhase::Waiting(_) | StagePhase::Provisioning(_) | StagePhase::Preparing(_) => None,
            StagePhase::Running(Running { watch, .. })
            | StagePhase::Collecting(Collecting { watch, .. })
            | StagePhase::Ended(Ended { watch, .. }) => Some(watch),
        }
    }
}

impl Ended {
    /// The lease of a VM that is held, and when the hold ends.
    pub fn hold(&self) -> Option<(&Lease, Timestamp)> {
        self.lease.live().zip(self.held_until)
    }

    /// The lease of a VM that is stopped, and its disks.
    pub fn stopped_vm(&self) -> Option<(&Lease, &Stopped)> {
        self.lease.live().zip(self.stopped.as_ref())
    }

    /// Whether the stage has a VM that is held or stopped. Such a VM can outlast the job.
    pub fn has_idle_vm(&self) -> bool {
        self.hold().is_some() || self.stopped_vm().is_some()
    }
}

impl LeaseState {
    pub fn live(&self) -> Option<&Lease> {
        if let Self::Live(lease) = self { Some(lease) } else { None }
    }
}

impl Outputs {
    pub fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.name == name) || self.missing_files.iter().any(|file| file.name == name)
    }
}
