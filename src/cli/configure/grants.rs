//! `sandpool grants` prints the Proxmox commands that give a token the privileges that some pools need, and no more.

use super::review::Review;
use crate::api::job::Stage;
use crate::api::pool::VmPool;
use crate::cli::shared::terminal::{note, print_data};
use crate::model::needs::needs_agent;
use crate::model::privileges::{self, LOCAL_ZONE, NeededRole, PoolFacts, is_plain};
use anyhow::{Result, bail, ensure};
use kube::ResourceExt;
use std::collections::BTreeSet;
use std::path::PathBuf;

/// Print the Proxmox commands that give a token what these pools need, and no more
#[derive(clap::Args)]
#[command(after_help = "Run them as root on any node. What exists already is refused and left as it is.
Jobs and profiles among the files count too. Afterwards, sandpool doctor compares the token with the templates.

Examples:
  sandpool grants examples/profiles.yaml
  sandpool grants pools/ --storage ceph --pve 8 --allow screens")]
pub struct Arguments {
    /// Files, folders, or - for standard input
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// Proxmox VE's major version
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u8).range(8..=9))]
    pve: u8,
    /// Each storage that holds a disk of the templates
    #[arg(long, default_value = "local-lvm", value_delimiter = ',', value_parser = name)]
    storage: Vec<String>,
    /// Each mapping that the templates use, such as cpu/NAME for the CPU model custom-NAME
    #[arg(long, value_name = "KIND/NAME", value_delimiter = ',', value_parser = mapping)]
    mapping: Vec<String>,
    /// The SDN zone, if the pools' bridges are vnets
    #[arg(long, default_value = LOCAL_ZONE, value_parser = name)]
    zone: String,
    /// What jobs that are not among the files will do
    #[arg(long, value_delimiter = ',')]
    allow: Vec<Use>,
    /// The token's id
    #[arg(long, default_value = "sandpool@pve!controller", value_parser = token)]
    token: String,
}

#[derive(clap::ValueEnum, Clone, PartialEq)]
enum Use {
    /// Exec stages and outputs, in a pool with no shell
    Commands,
    /// Screenshots and consoles
    Screens,
    /// Stages with disks
    Disks,
}

fn name(text: &str) -> Result<String, &'static str> {
    is_plain(text, "").then(|| text.into()).ok_or("write its name as Proxmox shows it")
}

fn mapping(text: &str) -> Result<String, &'static str> {
    let is_mapping = text.split_once('/').is_some_and(|(kind, name)| is_plain(kind, "") && is_plain(name, ""));
    is_mapping.then(|| text.into()).ok_or("write it as cpu/NAME, pci/NAME, usb/NAME or dir/NAME")
}

fn token(text: &str) -> Result<String, &'static str> {
    let is_id = text
        .split_once('!')
        .is_some_and(|(user, name)| user.contains('@') && is_plain(user, "@") && is_plain(name, ""));
    is_id.then(|| text.into()).ok_or("write it as user@realm!name, without its secret")
}

pub fn run(arguments: Arguments) -> Result<()> {
    let review = Review::default().read(&arguments.paths)?;
    if let Some(fault) = review.findings.iter().find(|finding| finding.is_error()) {
        bail!("{}; sandpool check lists every fault", fault.line().1.replacen(": error", "", 1));
    }
    let (pools, stages) = (review.pools(), review.stages());
    ensure!(!pools.is_empty(), "there is no VmPool among those files");
    let needs = pools.iter().map(|pool| needs_of(pool, &stages, &arguments)).collect::<Result<Vec<_>>>()?;

    let (user, token) = arguments.token.split_once('!').unwrap_or_default();
    let mut lines = vec![format!("pveum user add {user}"), format!("pveum user token add {user} {token}")];
    // A nested resource pool needs its parents.
    let resource_pools = pools.iter().filter_map(|pool| pool.spec.proxmox.resource_pool.as_deref());
    let with_parents = resource_pools.flat_map(|name| name.match_indices('/').map(|(at, _)| &name[..at]).chain([name]));
    lines.extend(BTreeSet::from_iter(with_parents).iter().map(|name| format!("pveum pool add {name}")));
    let disc_storages = BTreeSet::from_iter(pools.iter().filter_map(|pool| pool.spec.disc_storage()));
    lines.extend(disc_storages.iter().map(|name| format!("pvesm add dir {name} --path /var/lib/{name} --content iso")));
    lines.extend(privileges::commands(needs.iter().flatten(), &arguments.token));
    print_data(&lines.join("\n"))?;
    note(&format!(
        "\nThese are for Proxmox VE {}, and for templates whose disks are on {}; see --pve and --storage.\n\
         The second command prints the token's secret, once.",
        arguments.pve,
        arguments.storage.join(" and ")
    ));
    Ok(())
}

fn needs_of(pool: &VmPool, jobs: &[&[Stage]], arguments: &Arguments) -> Result<Vec<NeededRole>> {
    let name = pool.name_any();
    ensure!(
        pool.spec.proxmox.resource_pool.is_some(),
        "pool \"{name}\" would need a token that can destroy every VM; set its spec.proxmox.resourcePool, such as to sandpool"
    );
    if let Some(storage) = pool.spec.disc_storage().filter(|storage| arguments.storage.contains(storage)) {
        bail!(
            "pool \"{name}\" would let the token delete every disk on {storage}; give spec.guest.discStorage a storage of its own"
        );
    }
    let any_stage =
        |does: fn(&Stage) -> bool| jobs.iter().copied().flatten().any(|stage| stage.pool == name && does(stage));
    let networks = pool.spec.isolation.iter().flat_map(|rule| &rule.networks);
    let around = PoolFacts {
        version: arguments.pve,
        storages: arguments.storage.iter().cloned().collect(),
        networks: networks.map(|network| (arguments.zone.clone(), network.clone())).collect(),
        mappings: arguments.mapping.iter().cloned().collect(),
        commands: arguments.allow.contains(&Use::Commands) || any_stage(needs_agent),
        screens: arguments.allow.contains(&Use::Screens) || any_stage(|stage| stage.screenshots.is_some()),
        reads_disks: arguments.allow.contains(&Use::Disks),
        lends_disks: arguments.allow.contains(&Use::Disks),
    };
    Ok(privileges::needs(&pool.spec, &around.with_disks_of(jobs, &name)))
}
