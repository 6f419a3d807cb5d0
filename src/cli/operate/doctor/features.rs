//! Doctor's checks of optional features: the access API, the file store, profiles, disc storage and network isolation.

use super::{Findings, subject_of};
use crate::api::network::PrivateNetwork;
use crate::api::pool::VmPool;
use crate::api::profile::AnalysisProfile;
use crate::kubernetes::access::Access;
use crate::kubernetes::{call, code};
use crate::proxmox::Client;
use crate::proxmox::network::Bridge;
use crate::store::pools::Source;
use crate::views::submission::JobTemplate;
use hyper::Method;
use k8s_openapi::api::admissionregistration::v1::ValidatingAdmissionPolicyBinding;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde::de::IgnoredAny;
use std::collections::BTreeSet;

/// Checks the access API and the file store. Returns whether there is a file store, if that can be told.
pub async fn check_access(access: &Access, pools: &[VmPool], findings: &mut Findings) -> Option<bool> {
    let is_needed = pools.iter().any(|pool| pool.spec.disc_storage().is_some());
    let no_query = [(); 0];
    match access.ask::<IgnoredAny>(Method::GET, "", &no_query).await {
        Ok(_) => {
            findings.add("ok", "access API", "answers");
            access.staleness().await.into_iter().for_each(|why| findings.add("fault", "controller", why));
        }
        Err(error) if code(&error) == Some(404) && !is_needed => return Some(false),
        Err(error) => {
            let cure = "see kubectl describe apiservice v1alpha1.access.sandpool.dev";
            let message = format!("{}; {cure}", error.to_string().trim_end_matches("; try sandpool doctor"));
            findings.add("fault", "access API", message);
            return None;
        }
    }
    let no_file = format!("/namespaces/{}/files/{:064}/proxy", access.namespace, 0);
    let Err(error) = access.ask::<IgnoredAny>(Method::GET, &no_file, &no_query).await else { return Some(true) };
    match code(&error) {
        Some(404) => findings.add("ok", "file store", "answers"),
        Some(501) if !is_needed => findings.add("warning", "file store", "there is none, so no file can be analysed"),
        _ => findings.cannot_tell("file store", &error),
    }
    code(&error).filter(|code| [404, 501].contains(code)).map(|code| code == 404)
}

/// Checks that the chart's admission policy is bound. Without it, whoever may create a job can have that job print
/// any stored file.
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

/// Checks that the pools can serve each profile, such as that a Windows pool which detonates has a user.
pub fn check_profiles(profiles: &[AnalysisProfile], pools: &[VmPool], findings: &mut Findings) {
    for profile in profiles {
        if let Err(error) = JobTemplate::of(&profile.spec).and_then(|template| template.check(pools)) {
            let subject = format!("profile {}/{}", profile.namespace().unwrap_or_default(), profile.name_any());
            findings.add("warning", &subject, error.to_string());
        }
    }
}

/// Checks that the pool's disc storage is usable on each node, and has nothing else that the token could delete.
pub async fn check_disc_storage(client: &Client, pool: &VmPool, sources: &[Source], findings: &mut Findings) {
    let subject = &subject_of(pool);
    let Some(storage) = pool.spec.disc_storage() else { return };
    for Source { node, .. } in sources {
        if let Ok(Some(row)) = client.storage(node, storage).await
            && row.content.split(',').any(|content| content != "iso")
        {
            let message = format!(
                "storage {storage} on {node} is for {}, all of which the token can use and delete; give sandpool a storage for iso alone",
                row.content
            );
            findings.add("warning", subject, message);
        }
        match async { client.room_for_images(node, storage).await.and(client.images(node, storage).await) }.await {
            Err(error) => {
                let message = format!("cannot use spec.guest.discStorage on {node}: {}", error.advice());
                findings.add("fault", subject, message);
            }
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

/// Checks each bridge that the pool allows, on each node, for ways in which a guest could reach beyond it.
pub async fn check_isolation(client: &Client, pool: &VmPool, sources: &[Source], findings: &mut Findings) {
    let subject = &subject_of(pool);
    let isolation = pool.spec.isolation.clone().unwrap_or_default();
    for Source { node, .. } in sources.iter().filter(|_| !isolation.networks.is_empty() || isolation.private.is_some())
    {
        let bridges = match client.bridges(node).await {
            Ok(bridges) => bridges,
            Err(error) => {
                return findings.add("skipped", subject, format!("cannot list the bridges of {node}: {error}"));
            }
        };
        if let Some(private) = &isolation.private {
            let (verdict, finding) =
                judge_private_bridge(bridges.iter().find(|bridge| bridge.iface == private.bridge), private);
            findings.add(verdict, subject, format!("the private bridge {} on {node} {finding}", private.bridge));
        }
        for name in BTreeSet::from_iter(isolation.networks.iter().map(|network| &network.bridge)) {
            let is_tagged = isolation.networks.iter().any(|network| network.bridge == *name && network.vlan.is_some());
            let (verdict, finding) = judge_bridge(bridges.iter().find(|bridge| bridge.iface == *name), is_tagged);
            findings.add(verdict, subject, format!("bridge {name} on {node} {finding}"));
        }
    }
}

fn judge_private_bridge(bridge: Option<&Bridge>, private: &PrivateNetwork) -> (&'static str, String) {
    let Some(bridge) = bridge else { return ("fault", "does not exist, or the token lacks SDN.Use on it".into()) };
    let faults = [
        (!bridge.bridge_vlan_aware).then(|| "is not VLAN-aware".into()),
        bridge.cidr.as_ref().or(bridge.cidr6.as_ref()).map(|address| format!("gives the host the address {address}")),
        match (bridge.ports(), private.spans_nodes) {
            (Some(ports), false) => Some(format!("has the port {ports}, though spansNodes is not set")),
            (None, true) => Some("has no port, though spansNodes is set".into()),
            _ => None,
        },
    ];
    match Vec::from_iter(faults.into_iter().flatten()) {
        faults if faults.is_empty() => ("ok", "is VLAN-aware, and shows no address of the host".into()),
        faults => ("fault", format!("{}; see docs/proxmox.md for a private bridge", faults.join(", and "))),
    }
}

fn judge_bridge(bridge: Option<&Bridge>, is_tagged: bool) -> (&'static str, String) {
    let Some(bridge) = bridge else { return ("warning", "does not exist, or the token lacks SDN.Use on it".into()) };
    let ports = bridge.ports();
    if is_tagged && bridge.kind == "bridge" && !bridge.bridge_vlan_aware && ports.is_none() {
        let cure = "add bridge-vlan-aware yes to it, or take the tag from the template and from spec.isolation";
        return ("fault", format!("has no port and is not VLAN-aware, so no VM with a tag can start on it; {cure}"));
    }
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
