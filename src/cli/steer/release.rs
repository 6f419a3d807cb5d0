//! `sandpool release` ends leases and holds at once. The VMs of jobs are destroyed with their outputs unread.

use crate::api::containment::hold_annotation;
use crate::api::job::AnalysisJob;
use crate::cli::inspect::status::leases_table;
use crate::cli::shared::options::{self, Cluster};
use crate::cli::shared::terminal::{self, Output, counted, note};
use crate::kubernetes::{annotate, code};
use crate::model::finish;
use crate::views::actions;
use crate::views::fleet::{LiveLease, live_leases};
use crate::views::history::leases_through_sql;
use anyhow::{Result, ensure};
use kube::{Api, ResourceExt};

/// End leases and holds at once: their VMs are destroyed unread, and jobs that were using them fail
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true))]
#[command(
    after_help = "To end a stage and keep its evidence, use sandpool stop.\n\nExamples:\n  sandpool release invoice-exe-k2m8x\n  sandpool release --vmid 9103\n  sandpool release --pool windows --dry-run"
)]
pub struct Arguments {
    /// The leases of this job
    #[arg(group = "which")]
    job: Option<String>,
    /// The lease on this vmid
    #[arg(long, group = "which")]
    vmid: Option<i32>,
    /// Every lease of this pool, in every namespace unless -n names one
    #[arg(long, group = "which")]
    pool: Option<String>,
    /// Only show what would end
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    output: Output,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    let pool = match &arguments.pool {
        Some(name) => Some(options::find_pool(&options::pools(&kube).await?, name)?.name_any()),
        None => None,
    };
    let mut jobs = match &arguments.job {
        Some(name) => vec![cluster.job(&kube, name).await?],
        None => cluster.jobs_of_pools(&kube).await?,
    };
    let selected = |lease: &LiveLease| {
        pool.as_ref().is_none_or(|pool| lease.pool == *pool)
            && arguments.vmid.is_none_or(|vmid| lease.vmid == Some(vmid))
    };
    let is_held = |lease: &LiveLease| lease.held_until.is_some();
    let holds_of = |job: &AnalysisJob| {
        let held = live_leases(job).into_iter().filter(|lease| is_held(lease) && selected(lease));
        Vec::from_iter(held.map(|lease| (job.clone(), lease)))
    };
    let holds: Vec<(AnalysisJob, LiveLease)> = jobs.iter().flat_map(holds_of).collect();
    jobs.retain(|job| {
        // A job that is named must not go on, even if a held VM is all that it has just now.
        let is_named = arguments.job.is_some() && !job.is_finished();
        live_leases(job).iter().any(|lease| is_named || (!is_held(lease) && selected(lease)))
    });
    let mut sql_leases = if arguments.job.is_none() {
        leases_through_sql(&access, cluster.only_namespace(), pool.as_deref()).await
    } else {
        Vec::new()
    };
    sql_leases.retain(selected);
    ensure!(
        jobs.len() + holds.len() + sql_leases.len() > 0,
        "no job holds such a lease; sandpool status POOL lists the leases, and kubectl delete removes a job that waits"
    );

    // A job that fails loses all its leases, so all are shown.
    let job_leases: Vec<LiveLease> = jobs.iter().flat_map(live_leases).filter(|lease| !is_held(lease)).collect();
    let leases = Vec::from_iter(job_leases.iter().chain(holds.iter().map(|(_, lease)| lease)).chain(&sql_leases));
    arguments.output.print(&leases, || leases_table(leases.iter().copied()))?;
    let effect = describe(jobs.len(), job_leases.len() + holds.len(), sql_leases.len());
    jobs.iter().for_each(warn_of_losses);
    if arguments.dry_run {
        note(&format!("This would {effect}."));
        return Ok(());
    }
    ensure!(
        arguments.yes || terminal::confirm(&format!("This will {effect}. Go ahead?"))?,
        "nothing was released; answer y, or pass --yes"
    );
    let mut failures = 0;
    for job in &jobs {
        let stage = job.status.as_ref().and_then(|status| status.stage.as_deref()).unwrap_or_default();
        let outcome = match actions::end(&kube, job, stage, finish::RELEASED).await {
            Ok(updated) if updated.is_finished() => "had already finished".into(),
            Ok(_) => "released".into(),
            Err(error) if code(&error) == Some(404) => "already deleted".into(),
            Err(error) => {
                failures += 1;
                error.to_string()
            }
        };
        note(&format!("{}/{}: {outcome}", job.namespace().unwrap_or_default(), job.name_any()));
    }
    for (job, lease) in &holds {
        let ended =
            annotate(&Api::namespaced(kube.clone(), &lease.namespace), job, &[(&hold_annotation(&lease.stage), "0")])
                .await;
        failures += usize::from(ended.is_err());
        let outcome = ended.map_or_else(|error| error.to_string(), |_| "hold ended".into());
        note(&format!("{}/{}: {outcome}", lease.namespace, lease.job));
    }
    for LiveLease { pool, vmid, since, .. } in &sql_leases {
        let (path, query) = (format!("/vmpools/{pool}/release"), serde_json::json!({"vmid": vmid, "grantedAt": since}));
        let released = access.ask::<serde::de::IgnoredAny>(hyper::Method::POST, &path, &query).await;
        failures += usize::from(released.is_err());
        let outcome = released.map_or_else(|error| error.to_string(), |_| "released".into());
        note(&format!("vmid {}: {}", terminal::cell(*vmid), outcome));
    }
    ensure!(failures == 0, "{} could not be released", counted(failures, "holder"));
    Ok(())
}

/// Says what a release does, in words that follow "This will".
fn describe(jobs: usize, vms: usize, sql_leases: usize) -> String {
    let effects = [
        (jobs > 0).then(|| format!("fail {}", counted(jobs, "job"))),
        (vms > 0).then(|| format!("destroy {}", counted(vms, "VM"))),
        (sql_leases > 0).then(|| format!("end {} taken through SQL, whose VMs stay", counted(sql_leases, "lease"))),
    ];
    Vec::from_iter(effects.into_iter().flatten()).join(" and ")
}

fn warn_of_losses(job: &AnalysisJob) {
    let (name, namespace) = (job.name_any(), job.namespace().unwrap_or_default());
    for loss in actions::losses_by_cancel(job) {
        note(&format!("{name}: {loss}. To keep that: sandpool -n {namespace} stop {name}"));
    }
}
