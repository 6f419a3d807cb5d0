//! `sandpool doctor` checks an installation, from the CRDs to each pool's Proxmox, and says how to mend each fault.

mod features;
mod next_step;
mod token;
mod trial;

use crate::api::conditions::holding;
use crate::api::job::{AnalysisJob, Stage};
use crate::api::pool::{MAX_VMID, VmPool};
use crate::api::profile::AnalysisProfile;
use crate::cli::shared::options::{self, Cluster};
use crate::cli::shared::terminal::{Output, Tone, counted, plain};
use crate::fleet::connections::{Unusable, credentials};
use crate::fleet::survey::{Inputs, survey};
use crate::kubernetes::{call, code};
use crate::model::lints;
use crate::model::marker::Marker;
use crate::model::reasons::PoolFault;
use crate::proxmox::Vm;
use crate::proxmox::cluster::Inventory;
use crate::proxmox::{Client, Supervisor};
use crate::views::fleet::missing_pools;
use anyhow::{Result, ensure};
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};
use next_step::{Installation, Progress};
use serde::Serialize;
use serde_json::json;
use std::sync::Arc;
use std::time::Instant;

/// Check an installation, and say how to mend each fault and what to do next
#[derive(clap::Args)]
#[command(after_help = "Changes nothing, unless given --try. Exits with 1 if it finds a fault.
-n names the controller's namespace; the default is that of the webhook's Service.

Examples:
  sandpool doctor
  sandpool doctor --try windows
  kubectl -n sandpool exec deploy/sandpool -- sandpool doctor    # if only the cluster can reach Proxmox")]
pub struct Arguments {
    /// Also take one of this pool's VMs through its whole life, as a job, and time each step
    #[arg(long = "try", value_name = "POOL")]
    trial: Option<String>,
    /// The namespace for that job [default: the context's, or that of -n]
    #[arg(long, requires = "trial")]
    job_namespace: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Finding {
    verdict: &'static str,
    subject: String,
    message: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, verdict: &'static str, subject: &str, message: impl Into<String>) {
        self.0.push(Finding { verdict, subject: subject.into(), message: message.into() });
    }

    fn faults(&self) -> usize {
        self.0.iter().filter(|finding| finding.verdict == "fault").count()
    }

    /// Records a check that could not be made. A 403 counts as skipped, since it does not show that anything is broken.
    fn cannot_tell(&mut self, subject: &str, error: &anyhow::Error) {
        self.add(if code(error) == Some(403) { "skipped" } else { "fault" }, subject, error.to_string());
    }
}

/// Returns the subject under which the findings about a pool are listed.
fn subject_of(pool: &VmPool) -> String {
    format!("pool {}", pool.name_any())
}

/// Forbids the Proxmox client to change anything.
struct ReadOnly;

impl Supervisor for ReadOnly {
    fn may_write(&self) -> bool {
        false
    }
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let mut findings = Findings::default();
    let jobs =
        call(Api::<AnalysisJob>::default_namespaced(kube.clone()).list_metadata(&ListParams::default().limit(1))).await;
    let pools = options::pools(&kube).await;
    let profiles = options::list::<AnalysisProfile>(Api::all(kube.clone()), ListParams::default()).await.ok();
    let mut progress = Progress::Unknown;
    match (&pools, jobs) {
        (Err(error), _) => findings.add("fault", "CRDs", error.to_string()),
        (_, Err(error)) if code(&error) == Some(404) => {
            findings.add("fault", "CRDs", "the cluster has no analysisjobs; install sandpool's chart")
        }
        (Ok(pools), _) => {
            findings.add("ok", "CRDs", "installed");
            let namespace = check_webhook(&kube, &mut findings).await;
            let namespace = cluster.namespace.or(namespace);
            let jobs = options::list(Api::all(kube.clone()), ListParams::default()).await.unwrap_or_default();
            missing_pools(&jobs, pools).into_iter().for_each(|problem| findings.add("fault", "jobs", problem));
            let has_file_store = features::check_access(&access, pools, &mut findings).await;
            if has_file_store == Some(true) {
                features::check_file_policy(&kube, &mut findings).await;
            }
            let (namespace, profiles) = (namespace.as_deref(), profiles.as_deref());
            progress = Installation { namespace, has_file_store, pools, profiles }.progress(&kube).await;
            let profiles = profiles.unwrap_or_default();
            features::check_profiles(profiles, pools, &mut findings);
            let of_jobs = jobs.iter().filter(|job| !job.is_finished()).map(|job| &job.spec.stages[..]);
            let uses = Vec::from_iter(of_jobs.chain(profiles.iter().map(|profile| &profile.spec.stages[..])));
            for pool in pools {
                check_pool(&kube, namespace, pool, &uses, &mut findings).await;
            }
            if let Some(name) = &arguments.trial {
                let pool = options::find_pool(pools, name)?;
                let mut access = access.clone();
                access.namespace = arguments.job_namespace.clone().unwrap_or(access.namespace);
                let jobs = Api::namespaced(kube.clone(), options::object_name(&access.namespace, &[])?);
                // These findings are dropped, since `check_pool` has already reported any failure to connect.
                let proxmox = connect(&kube, namespace, pool, &mut Findings::default()).await;
                trial::run(
                    &jobs,
                    pool,
                    proxmox.as_ref(),
                    (has_file_store == Some(true)).then_some(&access),
                    &mut findings,
                )
                .await;
            }
        }
    }
    progress.add_next_step(&mut findings);
    let line = |Finding { verdict, subject, message }: &Finding| match *verdict {
        "fault" => (Tone::Bad, format!("FAULT    {subject}: {message}")),
        "ok" => plain(format!("ok       {subject}: {message}")),
        "next" => (Tone::Good, format!("next     {subject}: {message}")),
        _ => (Tone::Warning, format!("{verdict:8} {subject}: {message}")),
    };
    arguments.output.print(&findings.0, || findings.0.iter().map(line).collect())?;
    let faults = findings.faults();
    ensure!(faults == 0, "found {}", counted(faults, "fault"));
    Ok(())
}

/// Checks that the webhook is registered and answers a dry run. Returns the namespace of the webhook's Service.
async fn check_webhook(kube: &kube::Client, findings: &mut Findings) -> Option<String> {
    let configurations = call(Api::<ValidatingWebhookConfiguration>::all(kube.clone()).list(&Default::default())).await;
    let configurations = configurations.inspect_err(|error| findings.cannot_tell("webhook", error)).ok()?;
    let mut webhooks = configurations.into_iter().flat_map(|configuration| configuration.webhooks.unwrap_or_default());
    let Some(webhook) = webhooks.find(|webhook| {
        webhook.rules.iter().flatten().flat_map(|rule| rule.resources.iter().flatten()).any(|r| r == "vmpools")
    }) else {
        let message = "none is registered, so overlapping pools are not refused; install sandpool's chart";
        findings.add("fault", "webhook", message);
        return None;
    };
    let spec = json!({"guestType": "probe", "vmidRange": {"min": MAX_VMID, "max": MAX_VMID}, "template": {"vmid": MAX_VMID - 1}});
    let probe: VmPool = serde_json::from_value(json!({"metadata": {"generateName": "doctor-"}, "spec": spec})).ok()?;
    match call(Api::all(kube.clone()).create(&PostParams { dry_run: true, field_manager: None }, &probe)).await {
        Err(error) if code(&error) == Some(403) => findings.cannot_tell("webhook", &error),
        Err(error) if !error.to_string().contains("of pool") && !error.to_string().contains("overlaps") => {
            let message = format!("{error}; see whether the controller's pods are ready, and read their logs");
            findings.add("fault", "webhook", message);
        }
        _ => findings.add("ok", "webhook", "answers"),
    }
    Some(webhook.client_config.service?.namespace)
}

/// `uses` has the stages of every profile and unfinished job.
async fn check_pool(
    kube: &kube::Client,
    namespace: Option<&str>,
    pool: &VmPool,
    uses: &[&[Stage]],
    findings: &mut Findings,
) {
    let (subject, status) = (&subject_of(pool), pool.status.clone().unwrap_or_default());
    let before = findings.0.len();
    lints::of_pool(&pool.name_any(), &pool.spec).into_iter().for_each(|lint| findings.add("warning", subject, lint));
    if let Some(client) = connect(kube, namespace, pool, findings).await {
        check_proxmox(&client, pool, uses, findings).await;
    }

    // The controller's own status is reported only where it adds to the findings above.
    if !pool.is_observed() {
        let message = "the controller has not seen its latest spec; see whether a replica leads, in the pods' logs";
        findings.add("fault", subject, message);
    }
    let found_no_fault = findings.0[before..].iter().all(|finding| finding.verdict != "fault");
    let unready = status.conditions.iter().find(|c| c.type_ == "Ready" && c.status != "True");
    let failing =
        holding(&status.conditions, "Degraded").filter(|c| !["NodeDown", "SlotsBlocked"].contains(&&*c.reason));
    for condition in unready.filter(|_| found_no_fault).into_iter().chain(failing) {
        findings.add("fault", subject, format!("the controller reports: {}", condition.message));
    }
    for slot in &status.blocked_slots {
        findings.add("fault", subject, &slot.message);
    }
}

/// Makes a read-only Proxmox client from the pool's Secret, or records why it cannot.
async fn connect(
    kube: &kube::Client,
    known_namespace: Option<&str>,
    pool: &VmPool,
    findings: &mut Findings,
) -> Option<Client> {
    let subject = &subject_of(pool);
    let name = pool.spec.proxmox.secret_ref.name.clone();
    let namespace = known_namespace.unwrap_or(kube.default_namespace());
    let secret = call(Api::<Secret>::namespaced(kube.clone(), namespace).get_opt(&name)).await;
    let client = match secret.inspect_err(|error| findings.cannot_tell(subject, error)).ok()? {
        // Advice to create the Secret in a guessed namespace could put the token where others can read it.
        None if known_namespace.is_none() => {
            let message =
                format!("namespace {namespace:?} has no Secret {name:?}; name the controller's namespace with -n");
            findings.add("skipped", subject, message);
            return None;
        }
        None => Err(Unusable::Missing { name, namespace: namespace.into() }),
        Some(secret) => credentials(&secret)
            .and_then(|c| Client::new(&c, Arc::new(ReadOnly)))
            .map_err(|fault| Unusable::Invalid { name, fault }),
    };
    client.inspect_err(|unusable| findings.add("fault", subject, unusable.to_string())).ok()
}

async fn check_proxmox(client: &Client, pool: &VmPool, uses: &[&[Stage]], findings: &mut Findings) {
    let subject = &subject_of(pool);
    let (survey, inventory) = survey(client, &Inputs::of(&pool.spec), Instant::now()).await;
    match survey.fault {
        Some(fault) if fault.reason == PoolFault::ProxmoxUnreachable => {
            let hint = "If only the cluster can reach Proxmox, run doctor in the controller's pod";
            findings.add("fault", subject, format!("{}. {hint}", fault.message));
        }
        Some(fault) => findings.add("fault", subject, fault.message),
        None => findings.add("ok", subject, "Proxmox accepts the token and has the template"),
    }
    for node in survey.nodes_down {
        findings.add("warning", subject, format!("node {node} is down; start it, or take it out of spec.nodes"));
    }
    let Some(inventory) = inventory else { return };
    if let Err(error) = token::check(client, pool, &survey.sources, uses, findings).await {
        findings.add("fault", subject, format!("cannot read the token's privileges: {error}"));
    }
    features::check_disc_storage(client, pool, &survey.sources, findings).await;
    features::check_isolation(client, pool, &survey.sources, findings).await;
    check_guests(client, pool, &inventory, subject, findings).await;
}

/// Warns of guests in the pool's range that have no marker and that the controller has not reported.
async fn check_guests(client: &Client, pool: &VmPool, inventory: &Inventory, subject: &str, findings: &mut Findings) {
    let reported =
        |vmid: i32| pool.status.iter().flat_map(|status| &status.blocked_slots).any(|slot| slot.vmid == vmid);
    let mut strangers = Vec::new();
    for (&vmid, guest) in
        inventory.guests.iter().filter(|(vmid, guest)| pool.spec.vmids().contains(**vmid) && guest.lock.is_none())
    {
        let is_ours = async || match client.config(&Vm { node: guest.node.clone(), vmid }, None).await {
            Ok(config) => {
                !config.template && Marker::find(&config.description).is_some_and(|marker| marker.vmid == vmid)
            }
            // An unreadable guest has just been destroyed, or its node is down.
            Err(_) => true,
        };
        if !reported(vmid) && (guest.kind != "qemu" || !is_ours().await) {
            strangers.push(vmid);
        }
    }
    if !strangers.is_empty() {
        let message = format!(
            "the guests {strangers:?} are in its range and not sandpool's; unless SandGNAT holds them, remove them or move the range"
        );
        findings.add("warning", subject, message);
    }
}
