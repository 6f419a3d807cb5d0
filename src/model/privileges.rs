//! What a pool needs of Proxmox's token, and no more. `sandpool grants` prints this, and `doctor` checks it.

use super::disks;
use crate::api::containment::Network;
use crate::api::job::Stage;
use crate::api::pool::{ReadyWhen, VmPoolSpec};
use std::collections::{BTreeMap, BTreeSet};

/// A Proxmox role. A name always stands for the same privileges, so granting one takes nothing from another pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Role {
    pub name: &'static str,
    pub privileges: &'static [&'static str],
}

const fn role(name: &'static str, privileges: &'static [&'static str]) -> Role {
    Role { name, privileges }
}

pub const CLONES: Role = role("SandpoolClones", &["VM.Allocate", "VM.Audit", "VM.Config.Options", "VM.PowerMgmt"]);
pub const ISO_IMAGES: Role =
    role("SandpoolIsoImages", &["Datastore.Allocate", "Datastore.AllocateTemplate", "Datastore.Audit"]);
const TEMPLATE: Role = role("SandpoolTemplate", &["VM.Audit", "VM.Clone"]);
const CLONE_SPACE: Role = role("SandpoolCloneSpace", &["Datastore.AllocateSpace"]);
const STORAGE_USE: Role = role("SandpoolStorageUse", &["Datastore.Audit"]);
const NETWORK: Role = role("SandpoolNetwork", &["SDN.Use"]);
const MAPPING: Role = role("SandpoolMapping", &["Mapping.Use"]);
const AUDIT: Role = role("SandpoolAudit", &["Sys.Audit"]);
const AGENT: Role = role("SandpoolAgent", &["VM.GuestAgent.Unrestricted"]);
const AGENT_PING: Role = role("SandpoolAgentPing", &["VM.GuestAgent.Audit"]);
const AGENT_OF_VE_8: Role = role("SandpoolMonitor", &["VM.Monitor"]);
const DRIVE: Role = role("SandpoolDrive", &["VM.Config.CDROM"]);
const DISKS: Role = role("SandpoolDisks", &["VM.Config.Disk"]);
const SCREEN: Role = role("SandpoolScreen", &["VM.Console"]);
const CARDS: Role = role("SandpoolCards", &["VM.Config.Network"]);

/// The facts that decide a pool's privileges and that its spec does not give.
#[derive(Clone, Default)]
pub struct PoolFacts {
    /// Proxmox's major version.
    pub version: u8,
    /// The storages of the templates' disks.
    pub storages: BTreeSet<String>,
    /// The networks of the templates' cards, each with its SDN zone.
    pub networks: Vec<(String, Network)>,
    /// The resource mappings that the templates use, each as `KIND/NAME`.
    pub mappings: BTreeSet<String>,
    /// Whether the pool's jobs run commands or read outputs, which they can do without a shell.
    pub commands: bool,
    /// Whether the pool's jobs take screenshots, or people open consoles.
    pub screens: bool,
    /// Whether the pool's stages have `disks`.
    pub reads_disks: bool,
    /// Whether the disks of the pool's VMs are read by later stages.
    pub lends_disks: bool,
}

impl PoolFacts {
    /// Adds what these stages, which are those of whole jobs or profiles, do with disks in the pool of this name.
    pub fn with_disks_of(self, jobs: &[&[Stage]], pool: &str) -> Self {
        let any = |does: fn(&Stage, &[Stage]) -> bool| {
            jobs.iter().any(|stages| stages.iter().any(|stage| stage.pool == pool && does(stage, stages)))
        };
        let reads_disks = self.reads_disks || any(|stage, _| !stage.disks.is_empty());
        let lends_disks = self.lends_disks || any(|stage, stages| disks::is_read(&stage.name, stages));
        Self { reads_disks, lends_disks, ..self }
    }
}

/// The zone of every bridge that is no SDN vnet.
pub const LOCAL_ZONE: &str = "localnetwork";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NeededRole {
    pub path: String,
    pub role: Role,
    /// The field or feature that needs the role.
    pub purpose: &'static str,
    /// Whether the pool works without the role, though not as well.
    pub is_advice: bool,
}

impl NeededRole {
    /// Returns the role's privileges that `granted` does not cover.
    pub fn lacking(&self, granted: &BTreeSet<String>) -> Vec<&'static str> {
        let is_covered = self.role == AGENT_PING && AGENT.privileges.iter().all(|name| granted.contains(*name));
        self.role.privileges.iter().copied().filter(|name| !is_covered && !granted.contains(*name)).collect()
    }
}

/// Returns the ACL path of the pool's VMs. With no resource pool, that path covers every VM.
pub fn clones_path(spec: &VmPoolSpec) -> String {
    spec.proxmox.resource_pool.as_ref().map_or("/vms".into(), |name| format!("/pool/{name}"))
}

/// Returns the ACL path of a bridge that is no SDN vnet. A grant on it covers every tag.
pub fn bridge_path(bridge: &str) -> String {
    format!("/sdn/zones/{LOCAL_ZONE}/{bridge}")
}

pub fn needs(spec: &VmPoolSpec, around: &PoolFacts) -> Vec<NeededRole> {
    let (mut needs, clones) = (Vec::new(), clones_path(spec));
    let mut need = |applies: bool, purpose, role, path: &str| {
        needs.extend(applies.then(|| NeededRole { path: path.into(), role, purpose, is_advice: false }));
    };
    let (guest, reserve) = (spec.guest.clone().unwrap_or_default(), spec.reserve.unwrap_or_default());
    let [agent, ping] = if around.version < 9 { [AGENT_OF_VE_8; 2] } else { [AGENT, AGENT_PING] };
    let uses_agent = guest.shell.is_some() || around.commands;

    need(true, "every pool", CLONES, &clones);
    for vmid in spec.template_vmids() {
        need(true, "spec.template", TEMPLATE, &format!("/vms/{vmid}"));
    }
    for path in around.storages.iter().map(|storage| format!("/storage/{storage}")) {
        need(true, "a disk of the template", CLONE_SPACE, &path);
        need(reserve.storage_percent > 0, "spec.reserve.storagePercent", STORAGE_USE, &path);
        need(around.lends_disks, "a stage's disks", STORAGE_USE, &path);
    }
    for (zone, Network { bridge, vlan }) in &around.networks {
        let tag = vlan.map(|tag| format!("/{tag}")).unwrap_or_default();
        need(true, "a card of the template", NETWORK, &format!("/sdn/zones/{zone}/{bridge}{tag}"));
    }
    if let Some(private) = spec.private_network() {
        need(true, "spec.isolation.private", NETWORK, &bridge_path(&private.bridge));
        need(true, "spec.isolation.private", CARDS, &clones);
    }
    for mapping in &around.mappings {
        // Proxmox VE 8 lets anyone use a custom CPU model.
        let is_guarded = around.version >= 9 || !mapping.starts_with("cpu/");
        need(is_guarded, "the template's hardware", MAPPING, &format!("/mapping/{mapping}"));
    }
    need(uses_agent, if guest.shell.is_some() { "spec.guest.shell" } else { "an exec stage" }, agent, &clones);
    need(!uses_agent && spec.readiness.until != ReadyWhen::Started, "spec.readiness", ping, &clones);
    if let Some(storage) = &guest.disc_storage {
        need(true, "spec.guest.discStorage", DRIVE, &clones);
        need(true, "spec.guest.discStorage", ISO_IMAGES, &format!("/storage/{storage}"));
    }
    need(around.reads_disks || around.lends_disks, "a stage's disks", DISKS, &clones);
    need(spec.holds.is_some(), "spec.holds", CARDS, &clones);
    need(spec.holds.is_some(), "spec.holds", SCREEN, &clones);
    need(spec.holds.is_none() && around.screens, "a screenshot", SCREEN, &clones);
    need(spec.isolation.as_ref().is_some_and(|rule| rule.firewall), "spec.isolation.firewall", AUDIT, "/");
    let is_advice = reserve.memory_mib == 0;
    let purpose = if is_advice { "placing VMs by free memory" } else { "spec.reserve.memoryMiB" };
    needs.push(NeededRole { path: "/nodes".into(), role: AUDIT, purpose, is_advice });
    needs
}

/// Returns the `pveum` commands that meet these needs for a token, whose id must pass `is_plain`.
/// They grant each role to the token's user too, since a token has only the privileges that its user has.
pub fn commands<'a>(needs: impl IntoIterator<Item = &'a NeededRole>, token: &str) -> Vec<String> {
    let mut by_path = BTreeMap::<&str, BTreeSet<Role>>::new();
    for need in needs {
        by_path.entry(&need.path).or_default().insert(need.role);
    }
    let roles = BTreeSet::from_iter(by_path.values().flatten());
    let add = |role: &&Role| format!("pveum role add {} --privs '{}'", role.name, role.privileges.join(" "));
    let user = token.split('!').next().unwrap_or_default();
    let grant = |(path, roles): (&&str, &BTreeSet<Role>)| {
        let names = Vec::from_iter(roles.iter().map(|role| role.name)).join(",");
        // A role on `/` must not propagate, since it would reach every object of the cluster.
        let scope = if *path == "/" { " --propagate 0" } else { "" };
        format!("pveum acl modify {} --roles {names} --users {user} --tokens '{token}'{scope}", word(path))
    };
    roles.iter().map(add).chain(by_path.iter().map(grant)).collect()
}

/// Quotes a path for a shell if need be, since part of it may come from a template's config.
fn word(text: &str) -> String {
    if is_plain(text, "/") { text.into() } else { super::text::posix_quoted(text) }
}

/// Returns whether a text is not empty and has only letters, digits, `._-` and the characters in `others`.
pub fn is_plain(text: &str, others: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c) || others.contains(c))
}
