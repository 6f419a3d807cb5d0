//! What doctor checks only for those who use it.

use super::Findings;
use crate::api::pool::{VmPool, VmPoolSpec};
use crate::kubernetes::access::Access;
use crate::kubernetes::{call, code};
use crate::proxmox::Client;
use crate::proxmox::network::Bridge;
use crate::store::pools::Source;
use hyper::Method;
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicyBinding;
use kube::Api;
use kube::api::ListParams;
use serde::de::IgnoredAny;
use std::collections::BTreeSet;

pub struct Privilege {
    pub feature: &'static str,
    pub name: &'static str,
    pub path: String,
}

fn disc_storage(spec: &VmPoolSpec) -> Option<&String> {
    spec.guest.as_ref()?.disc_storage.as_ref()
}

/// Those that the pool's features add. `clones` is the path under which its VMs are.
pub fn privileges(spec: &VmPoolSpec, clones: &str, sources: &[Source]) -> Vec<Privilege> {
    let mut needed = Vec::new();
    let mut need = |feature, name, path: &str| needed.push(Privilege { feature, name, path: path.into() });
    if let Some(storage) = disc_storage(spec) {
        need("spec.guest.discStorage", "VM.Config.CDROM", clones);
        for name in ["Datastore.AllocateTemplate", "Datastore.Allocate", "Datastore.Audit"] {
            need("spec.guest.discStorage", name, &format!("/storage/{storage}"));
        }
    }
    let reserve = spec.reserve.unwrap_or_default();
    if reserve.memory_mib > 0 {
        need("spec.reserve.memoryMiB", "Sys.Audit", "/nodes");
    }
    for storage in
        BTreeSet::from_iter(sources.iter().flat_map(|source| &source.storages).filter(|_| reserve.storage_percent > 0))
    {
        need("spec.reserve.storagePercent", "Datastore.Audit", &format!("/storage/{storage}"));
    }
    if spec.holds.is_some() {
        need("spec.holds", "VM.Config.Network", clones);
        need("spec.holds", "VM.Console", clones);
    }
    if spec.isolation.as_ref().is_some_and(|isolation| isolation.firewall) {
        need("spec.isolation.firewall", "Sys.Audit", "/");
    }
    needed
}

/// Returns whether files can be used.
pub async fn check_access(access: &Access, pools: &[VmPool], findings: &mut Findings) -> bool {
    let is_needed = pools.iter().any(|pool| disc_storage(&pool.spec).is_some());
    let nothing = [(); 0];
    match access.ask::<IgnoredAny>(Method::GET, "", &nothing).await {
        Ok(_) => findings.add("ok", "access API", "answers"),
        Err(error) if code(&error) == Some(404) && !is_needed => return false,
        Err(error) => {
            let cure = "see kubectl describe apiservice v1alpha1.access.sandpool.dev";
            findings.add(
                "fault",
                "access API",
                format!("{}; {cure}", error.to_string().trim_end_matches("; try sandpool doctor")),
            );
            return false;
        }
    }
    let no_file = format!("/namespaces/{}/files/{:064}/proxy", access.namespace, 0);
    let Err(error) = access.ask::<IgnoredAny>(Method::GET, &no_file, &nothing).await else { return true };
    match code(&error) {
        Some(404) => findings.add("ok", "file store", "answers"),
        Some(501) if !is_needed => findings.add("ok", "file store", "none is configured, and no pool takes inputs"),
        _ => findings.cannot_tell("file store", &error),
    }
    code(&error) == Some(404)
}

/// Without the chart's policy, whoever may create a job can have it print any stored file.
pub async fn check_file_policy(kube: &kube::Client, findings: &mut Findings) {
    let bindings = Api::<ValidatingAdmissionPolicyBinding>::all(kube.clone());
    match call(bindings.list_metadata(&ListParams::default().labels("sandpool.dev/policy=stored-files"))).await {
        Err(error) => findings.cannot_tell("file policy", &error),
        Ok(found) if found.items.is_empty() => {
            let message =
                "none is bound, so a job can name files that its author may not read; install sandpool's chart";
            findings.add("warning", "file policy", message);
        }
        Ok(_) => findings.add("ok", "file policy", "only those who may read files can name one in a job"),
    }
}

pub async fn check_disc_storage(
    client: &Client,
    pool: &VmPool,
    sources: &[Source],
    subject: &str,
    findings: &mut Findings,
) {
    let Some(storage) = disc_storage(&pool.spec) else { return };
    for Source { node, .. } in sources {
        match client.images(node, storage).await {
            Err(error) => findings.add(
                "fault",
                subject,
                format!("cannot use spec.guest.discStorage on {node}: {}", error.advice()),
            ),
            Ok(names) if names.iter().all(|name| name.starts_with("sandpool-")) => {}
            Ok(_) => {
                let message = format!(
                    "storage {storage} on {node} has other images, which the token can delete; give sandpool a storage of its own"
                );
                findings.add("warning", subject, message);
            }
        }
    }
}

pub async fn check_isolation(
    client: &Client,
    pool: &VmPool,
    sources: &[Source],
    subject: &str,
    findings: &mut Findings,
) {
    let isolation = pool.spec.isolation.clone().unwrap_or_default();
    for Source { node, .. } in sources.iter().filter(|_| !isolation.networks.is_empty()) {
        let bridges = match client.bridges(node).await {
            Ok(bridges) => bridges,
            Err(error) => {
                return findings.add("skipped", subject, format!("cannot list the bridges of {node}: {error}"));
            }
        };
        for name in BTreeSet::from_iter(isolation.networks.iter().map(|network| &network.bridge)) {
            let (verdict, finding) = judge_bridge(bridges.iter().find(|bridge| bridge.iface == *name));
            findings.add(verdict, subject, format!("bridge {name} on {node} {finding}"));
        }
    }
}

fn judge_bridge(bridge: Option<&Bridge>) -> (&'static str, String) {
    let Some(bridge) = bridge else { return ("warning", "does not exist, or the token lacks SDN.Use on it".into()) };
    let ports = Some(bridge.bridge_ports.trim()).filter(|ports| !["", "none"].contains(ports));
    let uplink = ports.map(|ports| format!("has the uplink {ports}, so guests reach whatever that does"));
    let address = bridge
        .cidr
        .iter()
        .chain(&bridge.cidr6)
        .map(|address| format!("gives the host the address {address}, which guests can reach"));
    match Vec::from_iter(uplink.into_iter().chain(address)) {
        ways if ways.is_empty() => ("ok", "shows no uplink and no address of the host".into()),
        ways => ("warning", format!("{}; see docs/proxmox.md for one that does not", ways.join(", and "))),
    }
}
