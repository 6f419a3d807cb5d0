//! Doctor's check that the Proxmox token has the privileges that a pool needs, and not too many.

use super::{Findings, subject_of};
use crate::api::job::Stage;
use crate::api::pool::VmPool;
use crate::model::privileges::{self, CLONES, LOCAL_ZONE, NeededRole, PoolFacts};
use crate::proxmox::Vm;
use crate::proxmox::{Client, Result};
use crate::store::pools::Source;
use kube::ResourceExt;
use std::collections::BTreeSet;

const USE_A_RESOURCE_POOL: &str = "set spec.proxmox.resourcePool, and run what sandpool grants prints for the pool";

pub async fn check(
    client: &Client,
    pool: &VmPool,
    sources: &[Source],
    uses: &[&[Stage]],
    findings: &mut Findings,
) -> Result<()> {
    let (spec, subject) = (&pool.spec, &subject_of(pool));
    let (around, unlisted) = surroundings(client, sources).await?;
    let around = around.with_disks_of(uses, &pool.name_any());
    let mut needs = privileges::needs(spec, &around);
    // The pool's jobs may or may not run commands, so a privilege that only commands need is advice, not a fault.
    let for_commands = privileges::needs(spec, &PoolFacts { commands: true, ..around });
    let only_for_commands =
        Vec::from_iter(for_commands.into_iter().filter(|need| needs.iter().all(|known| known.role != need.role)));
    needs.extend(only_for_commands.into_iter().map(|need| NeededRole { is_advice: true, ..need }));

    let mut is_enough = true;
    for need in &needs {
        let lacking = need.lacking(&client.privileges(&need.path).await?);
        if lacking.is_empty() || has_each_tag(client, pool, need).await? {
            continue;
        }
        let cure = match &*need.path {
            "/vms" => format!("do not grant that, but {USE_A_RESOURCE_POOL}"),
            _ => format!("as root on a node: {}", privileges::commands([need], client.token_id()).join("; ")),
        };
        let message = format!("{} needs {} on {}; {cure}", need.purpose, lacking.join(", "), need.path);
        findings.add(if need.is_advice { "warning" } else { "fault" }, subject, message);
        is_enough &= need.is_advice;
    }
    for bridge in unlisted.iter().filter(|_| is_enough) {
        let cure = "if it is an SDN vnet, run what sandpool grants --zone ZONE prints";
        let message = format!("the template's bridge {bridge} is missing or closed to the token; {cure}");
        findings.add("fault", subject, message);
    }
    if is_enough && unlisted.is_empty() {
        findings.add("ok", subject, "the token may clone, start, stop and destroy");
    }
    if client.privileges("/vms").await?.contains(CLONES.privileges[0]) {
        let cure = if spec.proxmox.resource_pool.is_some() {
            "use one that has only what sandpool grants prints"
        } else {
            USE_A_RESOURCE_POOL
        };
        findings.add("warning", subject, format!("the token can destroy every VM of the cluster; {cure}"));
    }
    Ok(())
}

/// Returns whether the need is for a private bridge, and the token has been granted its tags one by one instead.
/// Only both ends of the range are asked for.
async fn has_each_tag(client: &Client, pool: &VmPool, need: &NeededRole) -> Result<bool> {
    let private = pool.spec.private_network().filter(|private| need.path == privileges::bridge_path(&private.bridge));
    let Some(vlans) = private.map(|private| private.vlans) else { return Ok(false) };
    let is_granted = async |tag: i32| {
        client.privileges(&format!("{}/{tag}", need.path)).await.map(|granted| need.lacking(&granted).is_empty())
    };
    Ok(is_granted(vlans.min).await? && is_granted(vlans.max).await?)
}

/// Reads the storages, mappings and networks that the templates use. Also returns the templates' bridges that the
/// token is not shown, each with its node.
async fn surroundings(client: &Client, sources: &[Source]) -> Result<(PoolFacts, BTreeSet<String>)> {
    let mut unlisted = BTreeSet::new();
    let mut around = PoolFacts { version: client.version().await?, ..PoolFacts::default() };
    for Source { node, template, template_node, snapshot, .. } in sources {
        let config = client.config(&Vm { node: template_node.clone(), vmid: *template }, snapshot.as_deref()).await?;
        around.storages.extend(config.storages());
        around.mappings.extend(config.mappings());
        // The listing has only the vnets that the token may use, and does not name their zones.
        let bridges = client.bridges(node).await?;
        for network in config.networks() {
            let listed = bridges.iter().find(|bridge| bridge.iface == network.bridge);
            unlisted.extend(listed.is_none().then(|| format!("{} on {node}", network.bridge)));
            let is_vnet = listed.is_some_and(|bridge| bridge.kind == "vnet");
            let place = (LOCAL_ZONE.to_owned(), network);
            if !is_vnet && !around.networks.contains(&place) {
                around.networks.push(place);
            }
        }
    }
    Ok((around, unlisted))
}
