//! Whether a pool can make VMs, and where: its token, templates and nodes, as Proxmox has them.

use crate::api::pool::{Node, Template, VmPoolSpec};
use crate::proxmox::cluster::Inventory;
use crate::proxmox::qemu::{Config, Vm};
use crate::proxmox::{Client, Error};
use crate::store::pools::Source;
use std::collections::HashMap;
use std::time::Duration;

/// The part of a spec that a survey is about.
#[derive(Clone, PartialEq)]
pub struct Inputs {
    pub secret: String,
    template: Template,
    nodes: Vec<Node>,
}

impl Inputs {
    pub fn of(spec: &VmPoolSpec) -> Self {
        Self {
            secret: spec.proxmox.secret_ref.name.clone(),
            template: spec.template.clone(),
            nodes: spec.nodes.clone(),
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Survey {
    pub sources: Vec<Source>,
    pub nodes_down: Vec<String>,
    pub fault: Option<Fault>,
}

/// Why a pool is not ready.
#[derive(Clone, PartialEq)]
pub struct Fault {
    pub reason: &'static str,
    pub message: String,
    /// A person must act.
    pub stalled: bool,
}

impl Fault {
    pub fn stalled(reason: &'static str, message: String) -> Self {
        Self { reason, message, stalled: true }
    }
}

impl From<Fault> for Survey {
    fn from(fault: Fault) -> Self {
        Self { fault: Some(fault), ..Self::default() }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let (reason, cure) = match (&error, error.status()) {
            (Error::Untrusted(_), _) => (
                "CertificateUntrusted",
                "put the cluster's CA (/etc/pve/pve-root-ca.pem) in the Secret as ca.crt, and use a name in url that the certificate has",
            ),
            (_, Some(401)) => ("TokenRefused", "correct tokenId and tokenSecret in the Secret"),
            (_, Some(403)) => ("TokenRefused", "grant that privilege to both the token and its user"),
            _ => {
                return Self {
                    reason: "ProxmoxUnreachable",
                    message: format!("{error}; jobs wait until it answers"),
                    stalled: false,
                };
            }
        };
        Self::stalled(reason, format!("{error}; {cure}"))
    }
}

/// Also returns the inventory, if it could be had. One failed call is not yet an outage, so a second try follows.
pub async fn survey(client: &Client, inputs: &Inputs) -> (Survey, Option<Inventory>) {
    let mut inventory = None;
    let mut attempt = async || {
        let look = async {
            if !client.has_quorum().await? {
                // This also moves the client on to its next URL.
                client.is_free(crate::api::pool::MAX_VMID).await?;
            }
            sources(client, inputs, inventory.insert(client.inventory().await?)).await
        };
        let timely = tokio::time::timeout(Duration::from_secs(40), look).await;
        timely.unwrap_or_else(|_| Err(Error::Unknown("it took too long".into()).into()))
    };
    let survey = match attempt().await {
        Err(fault) if !fault.stalled => attempt().await,
        survey => survey,
    };
    (survey.unwrap_or_else(Survey::from), inventory)
}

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
            return Err(Fault::stalled(
                "NodeUnknown",
                format!("the cluster has no node \"{node}\", only {known}; correct spec.nodes"),
            ));
        }
        if let Some(down) = [node, &source.node].into_iter().find(|node| inventory.is_down(node)) {
            survey.nodes_down.push(down.into());
            continue;
        }
        let key = (template.vmid, &template.snapshot);
        if !configs.contains_key(&key) {
            configs.extend(read_template(client, &source, template).await?.map(|config| (key, config)));
        }
        match configs.get(&key) {
            None => survey.nodes_down.push(source.node),
            Some(config) => survey.sources.push(Source {
                node: node.into(),
                template: template.vmid,
                snapshot: template.snapshot.clone(),
                memory: config.memory_bytes(),
                template_node: source.node.clone(),
            }),
        }
    }
    survey.nodes_down.sort();
    survey.nodes_down.dedup();
    if survey.sources.is_empty() {
        let message = format!("no VM can be made while {} is down; jobs wait", survey.nodes_down.join(" or "));
        survey.fault = Some(Fault { reason: "NodeDown", message, stalled: false });
    }
    Ok(survey)
}

fn locate(vmid: i32, inventory: &Inventory) -> Result<Vm, Fault> {
    match inventory.guests.get(&vmid) {
        Some(guest) if guest.kind == "qemu" => Ok(Vm { node: guest.node.clone(), vmid }),
        Some(_) => Err(Fault::stalled(
            "TemplateUnusable",
            format!("vmid {vmid} is a container; name a VM template in spec.template"),
        )),
        None => Err(Fault::stalled(
            "TemplateMissing",
            format!(
                "Proxmox has no template {vmid}, or the token lacks VM.Audit on /vms/{vmid}; create it, or correct spec.template"
            ),
        )),
    }
}

/// `None` if its node has just gone down.
async fn read_template(client: &Client, source: &Vm, template: &Template) -> Result<Option<Config>, Fault> {
    let unusable = |why: &str| Err(Fault::stalled("TemplateUnusable", format!("vmid {} {why}", source.vmid)));
    let config = match client.config(source, None).await {
        Err(error) if error.node_is_down() => return Ok(None),
        config => config?,
    };
    match (config.template, template.snapshot.as_deref()) {
        (true, None) => Ok(Some(config)),
        (true, Some(_)) => unusable("is a template, and a template has no snapshots; remove spec.template.snapshot"),
        (false, None) => {
            unusable("is an ordinary VM; convert it to a template, or name a snapshot in spec.template.snapshot")
        }
        (false, Some(name)) => match client.config(source, Some(name)).await {
            Err(error) if error.says("does not exist") => {
                unusable(&format!("has no snapshot \"{name}\"; take it, or correct spec.template.snapshot"))
            }
            config => Ok(Some(config?)),
        },
    }
}
