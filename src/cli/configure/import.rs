//! `sandpool import` turns SandGNAT's `.env` into a Windows pool and a Linux pool, and prints the next steps.

use super::review::Review;
use crate::api::containment::Network;
use crate::cli::shared::manifest::{Rules, read_lossily};
use crate::cli::shared::options::Cluster;
use crate::cli::shared::terminal::{note, print_data, to_yaml};
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use std::path::PathBuf;

/// Turn SandGNAT's .env into the two pools
#[derive(clap::Args)]
#[command(after_help = "Prints the pools on stdout and the next steps on stderr, and never a secret.

Example:
  sandpool import /opt/sandgnat/.env --bridge vmbr9 > pools.yaml")]
pub struct Arguments {
    /// SandGNAT's .env, or - for standard input
    file: PathBuf,
    /// The sources are ordinary VMs, not templates, so clone them from SandGNAT's snapshots
    #[arg(long)]
    snapshots: bool,
    /// The bridge that the templates' network cards are on. Without it, the pools allow no card
    #[arg(long)]
    bridge: Option<String>,
    /// The VLAN tag that those cards have
    #[arg(long, requires = "bridge", value_parser = clap::value_parser!(i32).range(1..=4094))]
    vlan: Option<i32>,
    /// The format of the pools
    #[arg(long, short, value_parser = ["yaml", "json"], default_value = "yaml")]
    output: String,
}

/// The text of a `.env` file. Only the lines of the variables that are asked for are parsed, so no other line can
/// fail the import or be shown.
struct Env(String);

impl Env {
    /// Returns a variable's value. The last assignment counts, and an empty one counts as none.
    fn text(&self, name: &str) -> Result<Option<String>> {
        let sets_it = |line: &&str| {
            let mut words =
                line.split(|c: char| !c.is_ascii_alphanumeric() && !"_#".contains(c)).filter(|word| !word.is_empty());
            words.find(|word| *word != "export").is_some_and(|word| word.eq_ignore_ascii_case(name))
        };
        let Some((index, line)) = self.0.lines().enumerate().filter(|(_, line)| sets_it(line)).last() else {
            return Ok(None);
        };
        let number = index + 1;
        // dotenvy would expand a `$VARIABLE` from this process's environment, or to nothing.
        if line.split('#').next().is_some_and(|assignment| assignment.contains('$')) {
            bail!("line {number}: {name} refers to another variable; write its value there");
        }
        match dotenvy::from_read_iter(line.as_bytes()).next() {
            Some(Ok((_, value))) if value.contains('\u{fffd}') => {
                bail!("line {number}: {name} is not UTF-8; save the file as UTF-8")
            }
            Some(Ok((key, value))) if key == name => {
                Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty()))
            }
            _ => bail!("line {number}: cannot read it; write {name}=value, in capitals, with quotes around any spaces"),
        }
    }

    fn number(&self, name: &str, default: i64) -> Result<i64> {
        let parse = |text: String| {
            text.replace('_', "").parse().ok().with_context(|| format!("{name} is {text:?}; write a whole number"))
        };
        self.text(name)?.map_or(Ok(default), parse)
    }
}

pub fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let in_file = || arguments.file.display().to_string();
    let env = Env(read_lossily(&arguments.file).with_context(in_file)?.0.replace("\r\n", "\n").replace('\r', "\n"));
    let network = arguments.bridge.clone().map(|bridge| Network { bridge, vlan: arguments.vlan });
    let defaults = pools(&Env(String::new()), arguments.snapshots, network.as_ref()).ok();
    let defaults =
        defaults.context("--bridge is not the name of a bridge; give one such as vmbr9, and its tag with --vlan")?;
    let pools = pools(&env, arguments.snapshots, network.as_ref()).with_context(in_file)?;
    let steps = next_steps(&env, cluster.namespace.as_deref().unwrap_or("sandpool"), arguments.snapshots)
        .with_context(in_file)?;
    if pools == defaults {
        note("The file changes none of SandGNAT's pool settings, so these are its defaults.\n");
    }
    print_data(&match &*arguments.output {
        "json" => serde_json::to_string_pretty(&json!({"apiVersion": "v1", "kind": "List", "items": pools}))?,
        _ => pools.iter().map(to_yaml).collect::<Result<Vec<_>>>()?.join("---\n"),
    })?;
    note(&steps);
    if network.is_none() {
        note(
            "\nThese pools allow no network card, and stall if their templates have one. To name its bridge,\nimport again with --bridge.",
        );
    }
    Ok(())
}

fn pools(env: &Env, snapshots: bool, network: Option<&Network>) -> Result<Vec<Value>> {
    let (mut pools, mut review, mut rules) = (Vec::new(), Review::default(), Rules::new());
    for (name, of_range, of_source, first, template, stale_seconds, name_prefix) in [
        ("windows", "", "PROXMOX_", 9100, 9000, 1800, "sandgnat"),
        ("linux", "LINUX_", "LINUX_", 9200, 9001, 600, "sandgnat-static"),
    ] {
        let setting = |name: &str, default| env.number(&format!("{of_range}VM_POOL_{name}"), default);
        let mut spec = json!({
            "guestType": name,
            "vmidRange": {"min": setting("VMID_MIN", first)?, "max": setting("VMID_MAX", first + 99)?},
            "template": {"vmid": env.number(&format!("{of_source}TEMPLATE_VMID"), template)?},
            "staleLeaseSeconds": setting("STALE_LEASE_SECONDS", stale_seconds)?,
            // SandGNAT's guests take any job as soon as they boot.
            "warm": 0,
            "readiness": {"timeoutSeconds": env.number("PROXMOX_CLONE_BOOT_TIMEOUT_SECONDS", 120)?},
            "proxmox": {"namePrefix": name_prefix, "resourcePool": "sandpool"},
        });
        if snapshots {
            spec["template"]["snapshot"] =
                json!(env.text(&format!("{of_source}CLEAN_SNAPSHOT"))?.unwrap_or("clean".into()));
        }
        if let Some(network) = network {
            spec["isolation"] = json!({"networks": [network]});
        }
        if let Some(node) = env.text("PROXMOX_NODE")? {
            spec["nodes"] = json!([{"name": node}]);
        }
        let pool =
            json!({"apiVersion": "sandpool.dev/v1alpha1", "kind": "VmPool", "metadata": {"name": name}, "spec": spec});
        review.add(&mut rules, "", pool.clone())?;
        if let Some(finding) = review.findings.first() {
            bail!(
                "pool {name} would be refused ({}); see {of_range}VM_POOL_*, {of_source}TEMPLATE_VMID and PROXMOX_NODE",
                finding.message
            );
        }
        pools.push(pool);
    }
    review.compare_pools();
    if let Some(finding) = review.findings.last() {
        bail!("the pools would be refused ({}); see VM_POOL_VMID_* and LINUX_VM_POOL_VMID_*", finding.message);
    }
    Ok(pools)
}

fn next_steps(env: &Env, namespace: &str, snapshots: bool) -> Result<String> {
    let quoted = |text: String| crate::model::text::posix_quoted(&text);
    // Anything before an @ in the host would be a password, so it is dropped.
    let host = env.text("PROXMOX_HOST")?.and_then(|host| Some(host.rsplit('@').next()?.to_owned()));
    let url = quoted(host.unwrap_or("YOUR-NODE".into()));
    let verifies = env
        .text("PROXMOX_VERIFY_SSL")?
        .is_none_or(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
    let trust = if verifies { "--from-file=ca.crt=pve-root-ca.pem" } else { "--from-literal=insecureSkipVerify=true" };
    let snapshots = match snapshots {
        true => "",
        false => {
            "\nThe pools name no snapshot, since a Proxmox template cannot have one. If your sources are\nordinary VMs, import again with --snapshots."
        }
    };
    Ok(format!(
        r#"
Next, give sandpool a token that reaches only its own VMs. This prints the commands to run on a node:

  sandpool grants pools.yaml

Put the token's secret in token.txt. Then, in a shell that has the file's variables:

  kubectl create namespace {namespace}
  kubectl -n {namespace} create secret generic proxmox \
    --from-literal=url={url} --from-literal=tokenId='sandpool@pve!controller' \
    --from-file=tokenSecret=token.txt {trust}
  printf %s "$DATABASE_URL" | kubectl -n {namespace} create secret generic sandgnat-database --from-file=url=/dev/stdin

The chart must use SandGNAT's database: with two, each would destroy or block the other's VMs.

  helm install sandpool charts/sandpool -n {namespace} --set image.repository=YOUR-REGISTRY/sandpool \
    --set database.external.secretName=sandgnat-database
{snapshots}"#
    ))
}
