//! Whether the token has what a pool needs, and whether it has too much.

use super::Findings;
use crate::api::pool::VmPoolSpec;
use crate::model::privileges::{self, CLONES, LOCAL_ZONE, Need, Surroundings};
use crate::proxmox::qemu::Vm;
use crate::proxmox::{Client, Result};
use crate::store::pools::Source;

const USE_A_RESOURCE_POOL: &str = "set spec.proxmox.resourcePool, and run what sandpool grants prints for the pool";

pub async fn check(
    client: &Client,
    spec: &VmPoolSpec,
    sources: &[Source],
    subject: &str,
    findings: &mut Findings,
) -> Result<()> {
    let around = surroundings(client, sources).await?;
    let mut needs = privileges::needs(spec, &around);
    // Whether its jobs run commands is not known.
    let for_commands = privileges::needs(spec, &Surroundings { commands: true, ..around });
    let only_for_commands =
        Vec::from_iter(for_commands.into_iter().filter(|need| needs.iter().all(|known| known.role != need.role)));
    needs.extend(only_for_commands.into_iter().map(|need| Need { is_advice: true, ..need }));

    let mut is_enough = true;
    for need in &needs {
        let lacking = need.lacking(&client.privileges(&need.path).await?);
        if lacking.is_empty() {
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
    if is_enough {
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

async fn surroundings(client: &Client, sources: &[Source]) -> Result<Surroundings> {
    let mut around = Surroundings { version: client.version().await?, ..Surroundings::default() };
    for Source { node, template, template_node, snapshot, .. } in sources {
        let config = client.config(&Vm { node: template_node.clone(), vmid: *template }, snapshot.as_deref()).await?;
        around.storages.extend(config.storages());
        around.mappings.extend(config.mappings());
        // The listing has only the vnets that the token may use, and does not name their zones.
        let bridges = client.bridges(node).await?;
        for network in config.networks() {
            let is_vnet = bridges.iter().any(|bridge| bridge.iface == network.bridge && bridge.kind == "vnet");
            let place = (LOCAL_ZONE.to_owned(), network);
            if !is_vnet && !around.networks.contains(&place) {
                around.networks.push(place);
            }
        }
    }
    Ok(around)
}
