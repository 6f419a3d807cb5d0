//! `sandpool status` shows every pool, or one pool with its leases.

use crate::api::pool::VmPoolStatus;
use crate::api::sharing::{NamespaceUse, NodeUse};
use crate::cli::shared::options::{self, Cluster};
use crate::cli::shared::terminal::{self, Line, Output, Tone, cell, plain, table};
use crate::views::fleet::{LiveLease, Problem, Summary, live_leases, missing_pools, stale_warning};
use crate::views::history::leases_through_sql;
use anyhow::Result;
use serde::Serialize;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

/// Show the pools, or who holds the VMs of one
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sandpool status\n  sandpool status windows --watch")]
pub struct Arguments {
    /// Also list this pool's leases, in every namespace unless -n names one
    pool: Option<String>,
    /// Keep the display up to date
    #[arg(long, short)]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize, PartialEq)]
struct Report {
    /// The reason why the other fields may be out of date.
    #[serde(skip_serializing_if = "Option::is_none")]
    stale: Option<String>,
    pools: Vec<Summary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    leases: Option<Vec<LiveLease>>,
    #[serde(rename = "missingPools", skip_serializing_if = "Vec::is_empty")]
    missing_pools: Vec<String>,
}

pub fn leases_table<'a>(leases: impl IntoIterator<Item = &'a LiveLease>) -> Vec<Line> {
    let row = |l: &LiveLease| {
        let (job, since) = (l.holder(), cell(l.since.map(terminal::age)));
        let until = l.held_until.map(|until| format!(" until {until}")).unwrap_or_default();
        let state = format!("{}{until}{}", l.state, terminal::viewers(&l.consoles));
        [cell(l.vmid), cell(l.node.as_ref()), job, l.stage.clone(), state, since, cell(l.sample.as_ref())]
    };
    table(["VMID", "NODE", "JOB", "STAGE", "STATE", "FOR", "SAMPLE"], leases.into_iter().map(row))
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (kube, access) = cluster.connect_with_access().await?;
    // Finding missing pools takes a list of every job, so --watch caches the answer.
    let mut cached_missing: Option<(Instant, Vec<String>)> = None;
    let mut observe = async || {
        let (pools, stale) = (options::pools(&kube).await?, access.staleness().await);
        let Some(name) = &arguments.pool else {
            if cached_missing.as_ref().is_none_or(|(at, _)| at.elapsed() > Duration::from_secs(30)) {
                cached_missing = Some((Instant::now(), missing_pools(&cluster.visible_jobs(&kube).await, &pools)));
            }
            let missing_pools = cached_missing.iter().flat_map(|(_, found)| found.clone()).collect();
            return Ok(Report { stale, pools: pools.iter().map(Summary::of).collect(), leases: None, missing_pools });
        };
        let pool = Summary::of(options::find_pool(&pools, name)?);
        let jobs = cluster.jobs_of_pools(&kube).await?;
        let mut leases: Vec<_> = jobs.iter().flat_map(live_leases).filter(|lease| lease.pool == pool.name).collect();
        leases.extend(leases_through_sql(&access, cluster.only_namespace(), Some(&pool.name)).await);
        leases.sort_by_key(|lease| lease.vmid.unwrap_or(i32::MAX));
        anyhow::Ok(Report { stale, pools: vec![pool], leases: Some(leases), missing_pools: Vec::new() })
    };
    let redraws = arguments.watch && arguments.output.is_text() && std::io::stdout().is_terminal();
    let mut shown = None;
    loop {
        match observe().await {
            Err(error) if shown.is_some() => terminal::note(&format!("{error:#}; still trying")),
            Err(error) => return Err(error),
            Ok(report) if redraws || shown.as_ref() != Some(&report) => {
                if redraws {
                    write!(std::io::stdout(), "\x1b[H\x1b[2J")?;
                } else if shown.is_some() {
                    terminal::print(&[plain(arguments.output.separator())])?;
                }
                arguments.output.print(&report, || text(&report))?;
                shown = Some(report);
            }
            Ok(_) => {}
        }
        if !arguments.watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn text(report: &Report) -> Vec<Line> {
    if report.pools.is_empty() {
        return vec![plain("There are no pools. Apply a VmPool, such as those in examples/pools.yaml.")];
    }
    let row = |pool: &Summary| {
        let Summary { name, vmid_range, status, .. } = pool;
        let (state, leased) = (cell(pool.state()), format!("{}/{}", status.leased, pool.slots()));
        let (warm, queued) = (status.warm.to_string(), status.queued.to_string());
        [name.clone(), vmid_range.to_string(), usage_bar(status), leased, warm, queued, state]
    };
    let mut lines =
        table(["POOL", "VMIDS", "USAGE", "LEASED", "WARM", "QUEUED", "STATE"], report.pools.iter().map(row));
    let missing = report.missing_pools.iter().map(|problem| (Tone::Bad, problem.clone()));
    // Advice that rests on old figures would send the reader the wrong way.
    let problems: Vec<Line> = match &report.stale {
        Some(why) => vec![(Tone::Bad, stale_warning(why))],
        None => report.pools.iter().flat_map(problems).chain(missing).collect(),
    };
    if !problems.is_empty() {
        lines.extend([plain("")].into_iter().chain(problems));
    }
    if let Some((leases, pool)) = report.leases.as_ref().zip(report.pools.first()) {
        lines.extend(usage_tables(pool));
        lines.push(plain(""));
        lines.extend(if leases.is_empty() { vec![plain("No job here holds a VM.")] } else { leases_table(leases) });
        if pool.status.leased as usize > leases.len() {
            lines.push(plain("Leases that you may not see, or that -n leaves out, are not listed."));
        }
    }
    lines
}

/// Returns the tables of a pool's use by node and by namespace, leaving out an empty one.
fn usage_tables(pool: &Summary) -> Vec<Line> {
    let node = |node: &NodeUse| {
        [node.name.clone(), format!("{:?}", node.state), node.vms.to_string(), node.leased.to_string()]
    };
    let namespace = |used: &NamespaceUse| {
        let entitlement = pool.shares.as_ref().map(|shares| shares.entitlement(&used.name));
        let (max, weight) =
            (entitlement.and_then(|entitlement| entitlement.max), entitlement.map(|entitlement| entitlement.weight));
        [used.name.clone(), used.leased.to_string(), used.queued.to_string(), cell(max), cell(weight)]
    };
    let tables = [
        table(["NODE", "STATE", "VMS", "LEASED"], pool.status.nodes.iter().map(node)),
        table(["NAMESPACE", "LEASED", "QUEUED", "MAX", "WEIGHT"], pool.status.namespaces.iter().map(namespace)),
    ];
    tables.into_iter().filter(|table| table.len() > 1).flat_map(|table| [plain("")].into_iter().chain(table)).collect()
}

/// Draws a pool's slots: `#` leased, `!` blocked, `+` warm, `.` the rest. A count above zero gets at least one mark.
fn usage_bar(status: &VmPoolStatus) -> String {
    let share = |count: i32| (count.max(0) as usize * 16).div_ceil(status.capacity.max(1) as usize).min(16);
    let used = [("#", status.leased), ("!", status.blocked), ("+", status.warm)]
        .map(|(mark, count)| mark.repeat(share(count)));
    format!("[{:.<16.16}]", used.concat())
}

fn problems(pool: &Summary) -> Vec<Line> {
    let line = |Problem { grave, message }| {
        (if grave { Tone::Bad } else { Tone::Warning }, format!("{}: {message}", pool.name))
    };
    pool.problems().into_iter().map(line).collect()
}
