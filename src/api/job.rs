//! The `AnalysisJob` resource. Doc comments here are what `kubectl explain` prints.

use super::conditions::{Condition, Time};
use super::containment::{Console, Hold, Screenshots};
use super::detonation::{Detonate, Disks, Observation};
use super::files::{File, Input, MissingFile, OutputFile};
use super::network::Gateway;
use super::pool::TemplateBuild;
use super::{DNS_LABEL, DNS_NAME, SHA256, never_observed, number};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
use std::borrow::Cow;
use uuid::Uuid;

pub const HEARTBEAT: &str = "sandpool.dev/heartbeat";
/// The controller sets this on a job whose worker has gone silent, to learn whether a heartbeat could be written.
pub const SILENT: &str = "sandpool.dev/silent";
const UUID: &str = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";
/// This counts only the characters of the long texts. `model::object_size` has the exact rule.
const FITS: &str = "self.map(s, (has(s.inputs) ? s.inputs.map(i, has(i.text) ? size(i.text) : 0).sum() : 0) \
    + (has(s.outputs) ? s.outputs.map(o, size(o.path)).sum() : 0) \
    + (has(s.exec) ? s.exec.command.map(w, size(w)).sum() + (has(s.exec.stdin) ? size(s.exec.stdin) : 0) : 0)).sum() <= 819200";

/// The annotation that ends a stage.
pub fn finish_annotation(stage: &str) -> String {
    format!("finish.sandpool.dev/{stage}")
}

/// What to run. Only `priority` and `ttlSecondsAfterFinished` can be changed.
#[skip_serializing_none]
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "sandpool.dev",
    version = "v1alpha1",
    kind = "AnalysisJob",
    namespaced,
    shortname = "aj",
    category = "sandpool",
    status = "AnalysisJobStatus",
    selectable = ".spec.sample.sha256",
    selectable = ".spec.profile",
    doc = "One analysis: stages that run in order, each on a fresh VM from a VmPool. Deleting the job ends its leases.",
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Stage", type_ = "string", json_path = ".status.stage"),
    printcolumn(name = "Vmid", type_ = "integer", json_path = ".status.vmid"),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.node"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.reason"),
    printcolumn(name = "Priority", type_ = "integer", json_path = ".spec.priority", priority = 1),
    printcolumn(name = "Profile", type_ = "string", json_path = ".spec.profile", priority = 1),
    printcolumn(name = "Analysis", type_ = "string", json_path = ".status.analysisId", priority = 1),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    validation = Rule::new("has(self.queueTimeoutSeconds) || !self.stages.exists(s, s.keep)")
        .message("required when a stage has keep, since jobs that hold one VM and wait for another can block each other")
        .field_path(".queueTimeoutSeconds"),
    validation = Rule::new("has(self.analysisId) == has(oldSelf.analysisId) && (!has(self.analysisId) || self.analysisId == oldSelf.analysisId)")
        .message("analysisId is immutable; create another job")
        .field_path(".analysisId"),
    validation = Rule::new("has(self.sample) == has(oldSelf.sample) && (!has(self.sample) || self.sample == oldSelf.sample)")
        .message("sample is immutable; create another job")
        .field_path(".sample"),
    validation = Rule::new("has(self.profile) == has(oldSelf.profile) && (!has(self.profile) || self.profile == oldSelf.profile)")
        .message("profile is immutable; create another job")
        .field_path(".profile"),
    validation = Rule::new("has(self.queueTimeoutSeconds) == has(oldSelf.queueTimeoutSeconds) && (!has(self.queueTimeoutSeconds) || self.queueTimeoutSeconds == oldSelf.queueTimeoutSeconds)")
        .message("queueTimeoutSeconds is immutable; create another job")
        .field_path(".queueTimeoutSeconds")
)]
#[serde(rename_all = "camelCase")]
pub struct AnalysisJobSpec {
    /// A UUID that names the analysis; default: the object's uid. A later job with the same id and attempt takes no VM and shows the recorded outcome.
    #[schemars(with = "Option<String>", length(max = 36), regex(pattern = UUID))]
    pub analysis_id: Option<Uuid>,
    /// Raise this, in a new job, to run an `analysisId` again on purpose.
    #[serde(default = "number::<1>")]
    #[schemars(range(min = 1, max = i32::MAX))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("attempt is immutable; create another job"))]
    pub attempt: i32,
    /// What is analysed. A `detonate` stage gets the file, and any other by listing it in `inputs`.
    pub sample: Option<Sample>,
    /// The AnalysisProfile that this was copied from. It is only a record: the job runs its own `stages`.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub profile: Option<String>,
    /// Higher is served first; among equals, the older job.
    #[serde(default)]
    #[schemars(range(min = -1000, max = 1000))]
    pub priority: i32,
    /// How many further VMs a stage tries when one fails before hand-over.
    #[serde(default = "number::<3>")]
    #[schemars(range(min = 0, max = 1000))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("backoffLimit is immutable; create another job"))]
    pub backoff_limit: i32,
    /// How long each stage may wait until work on its VM begins; each further try gets as long again. Default: for ever. Required if a stage has `keep`.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub queue_timeout_seconds: Option<i32>,
    /// Delete the job this long after it finished. Default: keep it. Under GitOps it applies only with an `analysisId`, since the job would be made and run again.
    #[schemars(range(min = 0, max = i32::MAX))]
    pub ttl_seconds_after_finished: Option<i32>,
    /// Run in order, each on a fresh VM.
    #[schemars(length(min = 1, max = 16))]
    #[x_kube(
        validation = Rule::new("self.all(a, self.exists_one(b, b.name == a.name))").message("stage names must be unique"),
        validation = Rule::new("self == oldSelf").message("stages is immutable; create another job"),
        validation = Rule::new(FITS).message("the stages are larger than 800 KiB; upload long texts, and name them by sha256")
    )]
    pub stages: Vec<Stage>,
}

impl AnalysisJob {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations().get(key).map(String::as_str)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.as_ref().and_then(|s| s.phase), Some(Phase::Succeeded | Phase::Failed))
    }
}

#[skip_serializing_none]
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Sample {
    /// The sample's SHA-256, in hex.
    #[schemars(length(max = 64), regex(pattern = SHA256))]
    pub sha256: Option<String>,
    /// The sample's file name.
    #[schemars(length(max = 1024))]
    pub name: Option<String>,
}

#[skip_serializing_none]
#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[x_kube(
    validation = Rule::new("(has(self.timed) ? 1 : 0) + (has(self.exec) ? 1 : 0) + (has(self.worker) ? 1 : 0) + (has(self.detonate) ? 1 : 0) == 1")
        .message("a stage needs exactly one of detonate, timed, exec and worker (write `worker: {}`, with the braces)")
)]
#[serde(rename_all = "camelCase")]
pub struct Stage {
    /// A DNS label, unique within the job.
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    pub name: String,
    /// The VmPool to lease from.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub pool: String,
    /// Start the sample, at most once, and watch the guest for a fixed time. The pool needs `guest.shell`.
    pub detonate: Option<Detonate>,
    /// The guest does its own work, for a fixed time.
    pub timed: Option<Timed>,
    /// Run a command through the QEMU guest agent, at most once.
    pub exec: Option<Exec>,
    /// A program outside uses the VM. It heartbeats by changing the annotation `sandpool.dev/heartbeat`, and ends the stage by setting `finish.sandpool.dev/<stage>` to `succeeded`, `failed` or `skip-rest`.
    pub worker: Option<Worker>,
    /// Keep this VM until the job finishes.
    #[serde(default)]
    pub keep: bool,
    /// Fail the stage this long after hand-over. Default: 3600 for `exec`, otherwise never.
    #[schemars(range(min = 1, max = i32::MAX))]
    pub timeout_seconds: Option<i32>,
    /// Shortens the pool's stale window for this worker. It never lengthens it.
    #[schemars(range(min = 2, max = i32::MAX))]
    pub stale_lease_seconds: Option<i32>,
    /// Files that the VM gets on a disc labelled SANDPOOL and, if its pool has `guest.shell`, in `workDir`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub inputs: Vec<Input>,
    /// Earlier stages whose disks the VM gets, read-only. The stage then runs even if one of those has failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 4))]
    pub disks: Vec<Disks>,
    /// A second VM in the stage's private network, which plays the internet and records it.
    pub gateway: Option<Gateway>,
    /// Files to read from the guest when the stage ends, also if it fails.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub outputs: Vec<OutputFile>,
    /// For how long the guest may be asked for them. Outages and waits for a turn do not count. Default: 300, or 20 if a `detonate` stage ends with its agent silent.
    #[schemars(range(min = 1, max = 86_400))]
    pub outputs_timeout_seconds: Option<i32>,
    /// Keep the frames of the VM's screen that differ, at most 200 and always the last, as the output `screenshots`.
    pub screenshots: Option<Screenshots>,
    /// Keep the VM after the stage, unplugged and paused, if its pool allows that.
    pub hold: Option<Hold>,
}

impl Stage {
    pub fn timeout(&self) -> Option<i32> {
        self.timeout_seconds.or(self.exec.as_ref().map(|_| 3600))
    }

    /// The stage's `inputs`, and the sample that a `detonate` stage has without saying so.
    pub(crate) fn all_inputs(&self) -> impl Iterator<Item = &Input> {
        static SAMPLE: Input = Input { sample: true, name: None, sha256: None, text: None, from: None };
        let is_implied = self.detonate.is_some() && !self.inputs.iter().any(|input| input.sample);
        self.inputs.iter().chain(is_implied.then_some(&SAMPLE))
    }

    /// The stage's `outputs`, and those of its gateway.
    pub(crate) fn all_outputs(&self) -> impl Iterator<Item = &OutputFile> {
        self.outputs.iter().chain(self.gateway.iter().flat_map(|gateway| &gateway.outputs))
    }

    /// The gateway in the form of a stage, since it has a pool, inputs and outputs by the same rules.
    pub(crate) fn gateway_as_stage(&self) -> Option<Self> {
        let Gateway { pool, inputs, outputs, .. } = self.gateway.clone()?;
        Some(Self { name: self.name.clone(), pool, inputs, outputs, ..Self::default() })
    }

    /// The stage, and then its gateway in the form of a stage.
    pub(crate) fn and_gateway(&self) -> impl Iterator<Item = Cow<'_, Self>> {
        std::iter::once(Cow::Borrowed(self)).chain(self.gateway_as_stage().map(Cow::Owned))
    }

    /// The pools from which the stage leases a VM.
    pub(crate) fn pools(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.pool).chain(self.gateway.iter().map(|gateway| &gateway.pool))
    }

    /// Whether the VM gets a disc. A stage with `disks` finds on it an account of the stages that they are from.
    pub(crate) fn has_disc(&self) -> bool {
        self.all_inputs().next().is_some() || !self.disks.is_empty()
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Timed {
    /// The stage succeeds this long after hand-over.
    #[schemars(range(min = 0, max = i32::MAX))]
    pub seconds: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Exec {
    /// The program and its arguments, which no shell interprets. `$(SAMPLE)` becomes the sample's path, if that is an input. Text that is not ASCII needs a pool with `guest.shell`.
    #[schemars(length(min = 1, max = 256), inner(length(max = 8192)))]
    pub command: Vec<String>,
    /// Text for the command's standard input.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 65_536))]
    pub stdin: String,
    /// Exit codes that end the job as succeeded and skip the later stages. Any other code but 0 fails it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub skip_rest_on_exit_codes: Vec<i64>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Worker {}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Queued,
    Provisioning,
    Running,
    Succeeded,
    Failed,
    Skipped,
}

/// A report on the job. Nothing in it ticks: it changes only when the job does.
#[skip_serializing_none]
#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct AnalysisJobStatus {
    /// The generation of the spec that is in force; -1 until the controller has seen the job.
    #[serde(default = "never_observed")]
    pub observed_generation: i64,
    /// `Queued`, `Provisioning`, `Running`, `Succeeded` or `Failed`.
    pub phase: Option<Phase>,
    /// Why the job waits or failed, as one word.
    pub reason: Option<String>,
    /// Why the job waits or failed, in plain words.
    pub message: Option<String>,
    /// The id under which the database knows the analysis.
    pub analysis_id: Option<String>,
    /// When the first stage was queued.
    pub start_time: Option<Time>,
    /// When the job finished.
    pub completion_time: Option<Time>,
    /// The current stage. Once the job has finished, the first that failed, or else the last that ran.
    pub stage: Option<String>,
    /// The current stage's VM, from hand-over until the stage ends.
    pub vmid: Option<i32>,
    /// The node of that VM.
    pub node: Option<String>,
    /// Why `ttlSecondsAfterFinished` is not applied.
    pub ttl_message: Option<String>,
    /// One entry per stage of the spec, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageStatus>,
    /// `VmReady`: the current stage has its VM. `Finished`: the job ended, either way. `Complete`: it succeeded. For GitOps tools, `Reconciling` until it finishes and `Stalled` if it failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

#[skip_serializing_none]
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct StageStatus {
    /// The stage's name.
    pub name: String,
    /// As the job's phase, or `Skipped`. Absent until the job reaches the stage.
    pub phase: Option<Phase>,
    /// Why the stage waits or failed.
    pub reason: Option<String>,
    /// The VM that was handed over. Once its lease has ended, the vmid serves others.
    pub vmid: Option<i32>,
    /// The node of that VM.
    pub node: Option<String>,
    /// What that VM was cloned from.
    pub template: Option<TemplateBuild>,
    /// What the guest reported, where the pool's readiness is `Address`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<Address>,
    /// The stale window of a worker's lease.
    pub stale_lease_seconds: Option<i32>,
    /// When the stage began to wait.
    pub queue_time: Option<Time>,
    /// How that VM came to be. For a warm one, this was before the stage.
    pub provisioning: Option<Provisioning>,
    /// When its VM was handed over.
    pub start_time: Option<Time>,
    /// When it ended.
    pub completion_time: Option<Time>,
    /// The tag of its private network.
    pub vlan: Option<i32>,
    /// The VM that was its gateway.
    pub gateway_vmid: Option<i32>,
    /// What the sample or the command, and its guest, were seen to do, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub observed: Vec<Observation>,
    /// Why the commands of `detonate.after` did not all succeed.
    pub after_message: Option<String>,
    /// The command's exit code.
    pub exit_code: Option<i64>,
    /// The signal, or Windows exception code, that ended the command.
    pub signal: Option<i64>,
    /// What the command printed. It comes from a guest that may run malware.
    pub output: Option<Output>,
    /// The outputs that are in the file store. `sandpool get` downloads them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<File>,
    /// Those that could not be had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_files: Vec<MissingFile>,
    /// Its VM is stopped, and stays leased for a later stage's `disks` or for a hold.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
    /// Its VM is held, and will be destroyed at this time.
    pub held_until: Option<Time>,
    /// Why a hold was not made, or is not as was asked for.
    pub hold_message: Option<String>,
    /// The last 20 consoles that were opened on its VM.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub consoles: Vec<Console>,
    /// The stage took no VM: this is the record of an earlier job with the same analysisId and attempt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replayed: bool,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Provisioning {
    /// When the clone began.
    pub clone_time: MicroTime,
    /// When the clone had ended, and the VM was to be started.
    pub power_on_time: MicroTime,
    /// When it had started.
    pub boot_time: MicroTime,
    /// When it met the pool's `readiness`.
    pub ready_time: MicroTime,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Address {
    /// An IPv4 or IPv6 address.
    pub ip: String,
    /// The MAC address of its interface.
    pub mac: String,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Output {
    /// The last 4 KiB of standard output, as UTF-8.
    pub stdout: String,
    /// The last 4 KiB of standard error, as UTF-8.
    pub stderr: String,
    /// This may not be all that was printed.
    pub truncated: bool,
}
