//! The `VmPool` resource. Doc comments here are what `kubectl explain` prints.

use super::containment::{Holds, Isolation};
use super::network::PrivateNetwork;
use super::sharing::{Autoscale, NamespaceUse, NodeUse, Reserve, Sharing};
use super::{DNS_LABEL, DNS_NAME, conditions::Condition, never_observed, number};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
use std::fmt;

pub const FINALIZER: &str = "sandpool.dev/drain";
pub const ABANDON: &str = "sandpool.dev/abandon";
pub const MIN_VMID: i32 = 100;
pub const MAX_VMID: i32 = 999_999_999;
pub const MAX_SLOTS: i32 = 100_000;

/// Which vmids the pool may use, and what it clones onto them.
#[skip_serializing_none]
#[derive(CustomResource, KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "sandpool.dev",
    version = "v1alpha1",
    kind = "VmPool",
    shortname = "vmp",
    category = "sandpool",
    status = "VmPoolStatus",
    doc = "A range of Proxmox vmids. Each vmid is a slot that holds one disposable VM for one stage of one AnalysisJob at a time.",
    scale(spec_replicas_path = ".spec.warm", status_replicas_path = ".status.warm"),
    printcolumn(name = "Guest", type_ = "string", json_path = ".spec.guestType"),
    printcolumn(name = "From", type_ = "integer", json_path = ".spec.vmidRange.min"),
    printcolumn(name = "To", type_ = "integer", json_path = ".spec.vmidRange.max"),
    printcolumn(name = "Leased", type_ = "integer", json_path = ".status.leased"),
    printcolumn(name = "Free", type_ = "integer", json_path = ".status.free"),
    printcolumn(name = "Warm", type_ = "integer", json_path = ".status.warm"),
    printcolumn(name = "Queued", type_ = "integer", json_path = ".status.queued"),
    printcolumn(name = "Blocked", type_ = "integer", json_path = ".status.blocked"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(
    validation = Rule::new("self.template.vmid < self.vmidRange.min || self.template.vmid > self.vmidRange.max")
        .message("the template lies inside vmidRange; move the range or the template")
        .field_path(".template.vmid"),
    validation = Rule::new("!has(self.nodes) || self.nodes.all(n, !has(n.template) || n.template.vmid < self.vmidRange.min || n.template.vmid > self.vmidRange.max)")
        .message("a node's template lies inside vmidRange; move the range or the template")
        .field_path(".nodes")
)]
#[serde(rename_all = "camelCase")]
pub struct VmPoolSpec {
    /// What the VMs run, such as `windows` or `linux`. An analysis holds at most one lease per guest type. Immutable.
    #[schemars(length(max = 63), regex(pattern = DNS_LABEL))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("guestType is immutable; create another pool"))]
    pub guest_type: String,
    /// The pool's vmids, both ends included. Growing takes effect at once; vmids that leave the range drain first.
    pub vmid_range: PoolRange,
    /// What every VM is a linked clone of. A change replaces the warm VMs and spares running leases.
    pub template: Template,
    /// A worker that sends no heartbeat for this long loses its lease. Default: 600 for `linux`, otherwise 1800.
    #[schemars(range(min = 2, max = i32::MAX))]
    pub stale_lease_seconds: Option<i32>,
    /// How many booted, unleased VMs to keep ready, up to the free slots. `kubectl scale` sets this.
    #[serde(default)]
    #[schemars(range(min = 0, max = MAX_SLOTS))]
    pub warm: i32,
    /// Lets the number of warm VMs follow the arrivals: up at once, down slowly. `warm` is then a further floor.
    pub autoscale: Option<Autoscale>,
    /// Serves the waiting namespace that has the fewest VMs per weight. Default: one queue for all, by priority and age.
    pub sharing: Option<Sharing>,
    /// The memory and storage that the pool leaves free on each node.
    pub reserve: Option<Reserve>,
    /// Grant no leases and keep no warm VMs. Running leases finish.
    #[serde(default)]
    pub paused: bool,
    /// Where VMs may run. Default: the template's node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    #[x_kube(validation = Rule::new("self.all(a, self.exists_one(b, b.name == a.name))").message("node names must be unique"))]
    pub nodes: Vec<Node>,
    /// When a started VM can be handed over.
    #[serde(default)]
    pub readiness: Readiness,
    /// What sandpool may count on inside the guests.
    pub guest: Option<GuestSettings>,
    /// What a VM may be connected to. One that breaks this is never started or handed out, and is stopped if it runs. Default: no network card, and no way to the host.
    pub isolation: Option<Isolation>,
    /// Lets jobs have their VMs held after a stage, unplugged and paused. Default: no holds.
    pub holds: Option<Holds>,
    /// The namespaces whose jobs may lease from this pool. Default: all.
    pub namespace_selector: Option<LabelSelector>,
    /// How to reach Proxmox and what to call the VMs.
    #[serde(default)]
    pub proxmox: ProxmoxSettings,
}

impl VmPool {
    /// Whether the controller has seen the latest spec.
    pub(crate) fn is_observed(&self) -> bool {
        self.status.as_ref().map(|status| status.observed_generation) == self.metadata.generation
    }
}

impl VmPoolSpec {
    pub(crate) fn disc_storage(&self) -> Option<&String> {
        self.guest.as_ref()?.disc_storage.as_ref()
    }

    pub(crate) fn private_network(&self) -> Option<&PrivateNetwork> {
        self.isolation.as_ref()?.private.as_ref()
    }

    pub(crate) fn shell(&self) -> Option<Shell> {
        self.guest.as_ref()?.shell
    }

    pub fn vmids(&self) -> VmidRange {
        VmidRange { min: self.vmid_range.min, max: self.vmid_range.max }
    }

    pub fn stale_seconds(&self) -> i32 {
        self.stale_lease_seconds.unwrap_or(if self.guest_type == "linux" { 600 } else { 1800 })
    }

    pub fn template_vmids(&self) -> Vec<i32> {
        let own_copies = self.nodes.iter().filter_map(|node| node.template.as_ref());
        let mut vmids: Vec<i32> = own_copies.chain([&self.template]).map(|template| template.vmid).collect();
        vmids.sort_unstable();
        vmids.dedup();
        vmids
    }
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
#[x_kube(
    validation = Rule::new("self.min <= self.max").message("min must not be greater than max; swap them"),
    validation = Rule::new("self.max - self.min < 100000").message("a pool has at most 100000 slots; narrow the range or split the pool")
)]
pub struct PoolRange {
    /// The first vmid.
    #[schemars(range(min = MIN_VMID, max = MAX_VMID))]
    pub min: i32,
    /// The last vmid. A pool has at most 100000.
    #[schemars(range(min = MIN_VMID, max = MAX_VMID))]
    pub max: i32,
    /// The pools whose ranges this one may overlap, so that one commit can move a boundary. It gets each vmid once the other has dropped it and it is clean.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(length(max = 253), regex(pattern = DNS_NAME)))]
    pub take_from: Vec<String>,
}

/// Both ends count.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct VmidRange {
    pub min: i32,
    pub max: i32,
}

impl VmidRange {
    pub fn size(self) -> i32 {
        self.max.saturating_sub(self.min).saturating_add(1)
    }

    pub fn contains(self, vmid: i32) -> bool {
        (self.min..=self.max).contains(&vmid)
    }

    /// The parts of it that are outside `other`.
    pub fn without(self, other: Self) -> Vec<Self> {
        let below = Self { max: self.max.min(other.min.saturating_sub(1)), ..self };
        let above = Self { min: self.min.max(other.max.saturating_add(1)), ..self };
        [below, above].into_iter().filter(|part| part.min <= part.max).collect()
    }

    pub fn shared_with(self, other: Self) -> Option<Self> {
        let shared = Self { min: self.min.max(other.min), max: self.max.min(other.max) };
        (shared.min <= shared.max).then_some(shared)
    }
}

impl fmt::Display for VmidRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.min == self.max { write!(f, "{}", self.min) } else { write!(f, "{}-{}", self.min, self.max) }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Template {
    /// A Proxmox template. It must lie outside the range of every pool.
    #[schemars(range(min = MIN_VMID, max = MAX_VMID))]
    pub vmid: i32,
    /// The snapshot to clone, where the source is an ordinary VM. A Proxmox template has no snapshots.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 40), regex(pattern = "^[A-Za-z][A-Za-z0-9_-]+$"))]
    pub snapshot: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Node {
    /// The node's name in Proxmox.
    #[schemars(length(max = 63), regex(pattern = "^[A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?$"))]
    pub name: String,
    /// This node's own copy of the template, for local storage. Without it, the pool's template must be on shared storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<Template>,
    /// It gets no new VMs and loses its warm ones, as in HA maintenance. Its leases finish.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Readiness {
    /// `Started`: QEMU runs. `GuestAgent`: the guest agent answers. `Address`: the agent reports an IP address, which the job's status then shows.
    pub until: ReadyWhen,
    /// A VM that is not ready this long after it started is replaced, which counts against the job's `backoffLimit`.
    #[schemars(range(min = 1, max = 86_400))]
    pub timeout_seconds: i32,
}

impl Default for Readiness {
    fn default() -> Self {
        Self { until: ReadyWhen::Started, timeout_seconds: 300 }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum ReadyWhen {
    Started,
    GuestAgent,
    Address,
}

#[skip_serializing_none]
#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[x_kube(
    validation = Rule::new("!has(self.workDir) || has(self.shell)")
        .message("workDir is where the shell works; set shell too")
        .field_path(".workDir"),
    validation = Rule::new("!has(self.user) || has(self.shell)")
        .message("a script starts the sample as that user; set shell too")
        .field_path(".user"),
    validation = Rule::new("!has(self.workDir) || !has(self.shell) || self.shell != 'Posix' || self.workDir.startsWith('/')")
        .message("with the shell Posix, workDir must begin with /")
        .field_path(".workDir")
)]
#[serde(rename_all = "camelCase")]
pub struct GuestSettings {
    /// `Posix` or `PowerShell`. With one, a small script runs each command: any text arrives intact, and a lost reply loses nothing. Default: none, and the agent runs the command itself.
    pub shell: Option<Shell>,
    /// Where commands run: an absolute path in ASCII, created if need be. Default: `/var/tmp/sandpool`, or `C:\sandpool` for PowerShell.
    #[schemars(length(max = 128), regex(pattern = r"^(/|[A-Za-z]:\\)[ -~]*$"))]
    pub work_dir: Option<String>,
    /// A Proxmox storage for ISO images that nothing else uses. A stage's `inputs` travel there as a disc.
    #[schemars(length(max = 64), regex(pattern = "^[A-Za-z][A-Za-z0-9._-]*[A-Za-z0-9]$"))]
    pub disc_storage: Option<String>,
    /// The account as which `detonate` starts a sample. On Windows it is required, and must log on by itself. Default: the guest agent's.
    #[schemars(length(max = 64), regex(pattern = r"^[A-Za-z0-9_][A-Za-z0-9._ \\-]*$"))]
    pub user: Option<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum Shell {
    Posix,
    PowerShell,
}

#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct ProxmoxSettings {
    /// A Secret in the controller's namespace, with `url`, `tokenId`, `tokenSecret`, and optionally `ca.crt` or `insecureSkipVerify`. Immutable, but its content may change.
    #[x_kube(validation = Rule::new("self.name == oldSelf.name").message("secretRef is immutable; edit the Secret itself, or create another pool"))]
    #[serde(default = "default_secret")]
    pub secret_ref: SecretRef,
    /// The Proxmox resource pool that clones join. Without one, the token must be allowed to destroy every VM.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), regex(pattern = "^[A-Za-z0-9._-]+(/[A-Za-z0-9._-]+){0,2}$"))]
    pub resource_pool: Option<String>,
    /// VMs are named `<namePrefix>-<vmid>`.
    #[schemars(length(max = 53), regex(pattern = "^[A-Za-z0-9][-A-Za-z0-9]*$"))]
    #[serde(default = "default_prefix")]
    pub name_prefix: String,
    /// How many clones and destroys, together, the pool runs at once.
    #[schemars(range(min = 1, max = 256))]
    #[serde(default = "number::<4>")]
    pub max_concurrent_operations: i32,
}

fn default_secret() -> SecretRef {
    SecretRef { name: "proxmox".into() }
}

fn default_prefix() -> String {
    "sandpool".into()
}

impl Default for ProxmoxSettings {
    fn default() -> Self {
        Self {
            secret_ref: default_secret(),
            resource_pool: None,
            name_prefix: default_prefix(),
            max_concurrent_operations: 4,
        }
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = DNS_NAME))]
    pub name: String,
}

/// A report on the pool, written at most once a second.
#[derive(KubeSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct VmPoolStatus {
    /// The generation of the spec that is in force; -1 until the controller has seen the pool.
    #[serde(default = "never_observed")]
    pub observed_generation: i64,
    /// The size of the range.
    #[serde(default)]
    pub capacity: i32,
    /// Slots under lease, draining ones included.
    #[serde(default)]
    pub leased: i32,
    /// Those of them whose VM is held after its stage.
    #[serde(default)]
    pub held: i32,
    /// Slots that can be granted now, warm ones included.
    #[serde(default)]
    pub free: i32,
    /// Booted, unleased VMs.
    #[serde(default)]
    pub warm: i32,
    /// How many of those the pool is to have now.
    #[serde(default)]
    pub warm_target: i32,
    /// The pool's templates, as they were last seen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub templates: Vec<TemplateBuild>,
    /// The tags of `isolation.private` that no VM has, of this pool or another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_vlans: Option<i32>,
    /// Jobs that wait for this pool.
    #[serde(default)]
    pub queued: i32,
    /// Slots whose used VM is being destroyed.
    #[serde(default)]
    pub cleaning: i32,
    /// Slots that left the range and are not clean yet.
    #[serde(default)]
    pub draining: i32,
    /// VMs made from an earlier template or list of nodes. At 0, the old template can go.
    #[serde(default)]
    pub outdated: i32,
    /// Slots that are out of service.
    #[serde(default)]
    pub blocked: i32,
    /// The first 20 blocked slots.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocked_slots: Vec<BlockedSlot>,
    /// The 50 namespaces that use the pool most.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<NamespaceUse>,
    /// The pool's nodes, and any other that has its VMs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeUse>,
    /// The stale window in force.
    #[serde(default)]
    pub stale_lease_seconds: i32,
    /// `Ready`: the pool is sound. `Stalled`: a person must act. `Saturated`: over 80% is leased and jobs wait. `Degraded`: slots are blocked, a node is down or provisioning keeps failing. `Reconciling`: it waits for vmids from a pool in `takeFrom`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    pub conditions: Vec<Condition>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct BlockedSlot {
    /// The slot.
    pub vmid: i32,
    /// `ForeignGuest`, `StuckLock`, `LeftoverVolume` or `CleanupFailing`.
    pub reason: String,
    /// What is in the way, and the cure.
    pub message: String,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TemplateBuild {
    /// The template's vmid.
    pub vmid: i32,
    /// A hash of its config, without its notes and tags. It changes when the template is rebuilt or reconfigured.
    pub fingerprint: String,
}
