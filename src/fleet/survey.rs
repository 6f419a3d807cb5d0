//! Whether a pool can make VMs, and where: its token, templates and nodes, as Proxmox has them.

use super::containment::Options;
use super::health;
use crate::api::containment::Isolation;
use crate::api::network::PARKING_VLAN;
use crate::api::pool::{Node, ReadyWhen, Template, VmPoolSpec};
use crate::api::sharing::{NodeState, NodeUse};
use crate::model::isolation;
use crate::model::reasons::{Class, PoolFault, Reason};
use crate::proxmox::Vm;
use crate::proxmox::cluster::Inventory;
use crate::proxmox::config::Config;
use crate::proxmox::{Cause, Client, Error};
use crate::store::pools::Source;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The part of a spec that a survey is about.
#[derive(Clone, PartialEq)]
pub struct Inputs {
    pub secret: String,
    template: Template,
    nodes: Vec<Node>,
    resource_pool: Option<String>,
    until: ReadyWhen,
    has_shell: bool,
    isolation: Option<Isolation>,
    spare_memory: i64,
}

impl Inputs {
    pub fn of(spec: &VmPoolSpec) -> Self {
        Self {
            secret: spec.proxmox.secret_ref.name.clone(),
            template: spec.template.clone(),
            nodes: spec.nodes.clone(),
            resource_pool: spec.proxmox.resource_pool.clone(),
            until: spec.readiness.until,
            isolation: spec.isolation.clone(),
            spare_memory: i64::from(spec.reserve.unwrap_or_default().memory_mib) << 20,
            has_shell: spec.guest.as_ref().is_some_and(|guest| guest.shell.is_some()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Survey {
    pub sources: Vec<Source>,
    pub nodes_down: Vec<String>,
    /// The state and the memory of each of the pool's nodes.
    pub nodes: Vec<NodeUse>,
    pub fault: Option<Fault>,
}

/// Why a pool is not ready.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: PoolFault,
    pub message: String,
}

impl Fault {
    pub fn new(reason: PoolFault, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn is_stalled(&self) -> bool {
        self.reason.class() == Class::Stalled
    }
}

impl From<Fault> for Survey {
    fn from(fault: Fault) -> Self {
        Self { fault: Some(fault), ..Self::default() }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let message = match error.cause {
            Cause::Unreachable => format!("{error}; jobs wait until it answers. Check url in the Secret"),
            _ => error.advice(),
        };
        Self { reason: health::reason(error.cause), message }
    }
}

/// Surveys a pool, and also returns the inventory if it could be had. One failed call is not yet an outage, so a
/// second try follows.
/// What another survey has read at `since` or later is not read again.
pub async fn survey(client: &Client, inputs: &Inputs, since: Instant) -> (Survey, Option<Arc<Inventory>>) {
    let mut inventory = None;
    let mut attempt = async |since| {
        let client = &client.sharing_since(since);
        let look = async {
            let seen = client.inventory().await?;
            let own_copies = inputs.nodes.iter().filter_map(|node| node.template.as_ref());
            for template in own_copies.chain([&inputs.template]).flat_map(|template| locate(template.vmid, &seen)) {
                client.add_quorum_template(template, inputs.resource_pool.clone());
            }
            client.require_quorum().await?;
            sources(client, inputs, inventory.insert(seen)).await
        };
        let timely = tokio::time::timeout(Duration::from_secs(40), look).await;
        timely.unwrap_or_else(|_| Err(Error::unknown("it took too long").into()))
    };
    let survey = match attempt(since).await {
        Err(fault) if !fault.is_stalled() => attempt(Instant::now()).await,
        survey => survey,
    };
    (survey.unwrap_or_else(Survey::from), inventory)
}

/// Finds the nodes on which the pool can make VMs, and the template for each.
async fn sources(client: &Client, inputs: &Inputs, inventory: &Inventory) -> Result<Survey, Fault> {
    let wanted: Vec<(Option<&str>, &Template)> = match &inputs.nodes[..] {
        [] => vec![(None, &inputs.template)],
        nodes => {
            nodes.iter().map(|node| (Some(&*node.name), node.template.as_ref().unwrap_or(&inputs.template))).collect()
        }
    };
    let mut survey = Survey::default();
    let mut configs = HashMap::new();
    for (node, template) in wanted {
        let source = locate(template.vmid, inventory)?;
        let node = node.unwrap_or(&source.node);
        if !inventory.nodes.contains_key(node) {
            let known = inventory.nodes.keys().cloned().collect::<Vec<_>>().join(", ");
            let message = format!("the cluster has no node \"{node}\", only {known}; correct spec.nodes");
            return Err(Fault::new(PoolFault::NodeUnknown, message));
        }
        let state = match inputs.nodes.iter().any(|listed| listed.name == node && listed.paused) {
            true => NodeState::Paused,
            false if inventory.is_in_maintenance(node) => NodeState::Maintenance,
            false if inventory.is_down(node) => NodeState::Down,
            false => NodeState::Active,
        };
        let memory_mib = inventory.nodes[node].maxmem.map(|bytes| bytes >> 20);
        survey.nodes.push(NodeUse { name: node.into(), state, memory_mib, ..NodeUse::default() });
        if matches!(state, NodeState::Paused | NodeState::Maintenance) {
            continue;
        }
        if let Some(down) = [node, &source.node].into_iter().find(|node| inventory.is_down(node)) {
            survey.nodes_down.push(down.into());
            continue;
        }
        let key = (template.vmid, &template.snapshot);
        if !configs.contains_key(&key) {
            configs.extend(check_template(client, inputs, &source, template).await?.map(|checked| (key, checked)));
        }
        match configs.get(&key) {
            None => survey.nodes_down.push(source.node),
            Some((_, sharing)) if node != source.node && !sharing.is_empty() && !sharing.iter().any(|n| n == node) => {
                let cure = "move it to shared storage, or give that node a copy in spec.nodes";
                return Err(unusable(&source, &format!("is on storage that node {node} does not share; {cure}")));
            }
            Some((config, sharing)) => survey.sources.push(Source {
                node: node.into(),
                template: template.vmid,
                snapshot: template.snapshot.clone(),
                fingerprint: config.fingerprint(),
                memory: config.memory_bytes(),
                spare_memory: inputs.spare_memory,
                storages: config.storages(),
                disk_nodes: BTreeSet::from_iter(sharing.iter().cloned().chain([node.into()])).into_iter().collect(),
                template_node: source.node.clone(),
            }),
        }
    }
    let too_large = |source: &Source| inventory.nodes[&source.node].maxmem.is_some_and(|total| source.room() > total);
    let fits_nowhere = survey.sources.len() == survey.nodes.len() && survey.sources.iter().all(too_large);
    if fits_nowhere && let Some(source) = survey.sources.first() {
        let message = format!(
            "vmid {} has more memory than any of its nodes has, less spec.reserve; give it less, or add a node",
            source.template
        );
        return Err(Fault::new(PoolFault::TemplateUnusable, message));
    }
    survey.nodes_down.sort();
    survey.nodes_down.dedup();
    if survey.sources.is_empty() && survey.nodes_down.is_empty() {
        let message = "every node is paused or in HA maintenance; jobs wait until one is back";
        survey.fault = Some(Fault::new(PoolFault::NodesPaused, message));
    } else if survey.sources.is_empty() {
        let message = format!("no VM can be made while {} is down; jobs wait", survey.nodes_down.join(" or "));
        survey.fault = Some(Fault::new(PoolFault::NodeDown, message));
    }
    Ok(survey)
}

fn locate(vmid: i32, inventory: &Inventory) -> Result<Vm, Fault> {
    match inventory.guests.get(&vmid) {
        Some(guest) if guest.kind == "qemu" => Ok(Vm { node: guest.node.clone(), vmid }),
        Some(_) => Err(Fault::new(
            PoolFault::TemplateUnusable,
            format!("vmid {vmid} is a container; name a VM template in spec.template"),
        )),
        None => Err(Fault::new(
            PoolFault::TemplateMissing,
            format!(
                "Proxmox has no template {vmid}, or the token lacks VM.Audit on /vms/{vmid}; create it, or correct spec.template"
            ),
        )),
    }
}

fn unusable(source: &Vm, why: &str) -> Fault {
    Fault::new(PoolFault::TemplateUnusable, format!("vmid {} {why}", source.vmid))
}

/// Checks that a template suits the pool. Returns its config and the nodes that share its storage, or `None` if its
/// node has just gone down.
async fn check_template(
    client: &Client,
    inputs: &Inputs,
    source: &Vm,
    template: &Template,
) -> Result<Option<(Config, Vec<String>)>, Fault> {
    let (vmid, snapshot) = (source.vmid, template.snapshot.as_deref());
    let refuse = |why: &str| Err(unusable(source, why));
    let current = match client.config(source, None).await {
        Err(error) if error.is(Cause::NodeDown) => return Ok(None),
        config => config?,
    };
    let config = match (current.template, snapshot) {
        (true, None) => current,
        (true, Some(_)) => {
            return refuse("is a template, and a template has no snapshots; remove spec.template.snapshot");
        }
        (false, None) => {
            return refuse("is an ordinary VM; convert it to a template, or name a snapshot in spec.template.snapshot");
        }
        (false, Some(name)) => match client.config(source, Some(name)).await {
            Err(error) if error.is(Cause::SnapshotMissing) => {
                return refuse(&format!("has no snapshot \"{name}\"; take it, or correct spec.template.snapshot"));
            }
            config => config?,
        },
    };
    if (inputs.until != ReadyWhen::Started || inputs.has_shell) && !config.has_agent() {
        return refuse(&format!(
            "has no guest agent, which spec.readiness or spec.guest needs; install one, and run: qm set {vmid} --agent 1"
        ));
    }
    if inputs.until == ReadyWhen::Address && !config.cards().iter().any(|card| card.plugged_in) {
        return refuse("has no network card that is plugged in, so no address; add one, or change spec.readiness");
    }
    let options = if snapshot.is_some() { Options::of_snapshot(&config) } else { Options::of(client, source).await? };
    let rule = isolation::with_vlans(inputs.isolation.clone().unwrap_or_default(), &[PARKING_VLAN]);
    if let Some(breach) = options.breach(client, &rule, source).await? {
        let message = match inputs.isolation {
            Some(_) => format!("template {vmid} breaks spec.isolation: {breach}; correct the template, or the rule"),
            None => format!(
                "with no spec.isolation a VM may have no network card and no way to the host, but in template {vmid}: {breach}; \
                 correct the template or, if samples may reach all that, add this to the pool's spec: {}",
                isolation::in_yaml(&options.least_rule())
            ),
        };
        return Err(Fault::new(PoolFault::NotIsolated, message));
    }
    if let Some(bridge) = rule.private.map(|private| private.bridge)
        && config.networks().iter().all(|network| network.bridge != bridge)
    {
        return refuse(&format!(
            "has no card on the private bridge; run: qm set {vmid} --net0 e1000,bridge={bridge},tag={PARKING_VLAN}"
        ));
    }
    let linkable = client.linkable(source, snapshot).await?;
    // A clone copies a TPM's state, so Proxmox's answer about linked clones does not count for a template with a TPM.
    if !linkable.possible && !config.options.contains_key("tpmstate0") {
        return refuse(
            "is on storage that cannot make linked clones of it; convert it to a template, which must not be on plain LVM",
        );
    }
    Ok(Some((config, linkable.nodes)))
}
