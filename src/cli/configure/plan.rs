//! `sandpool plan` says what applying manifests would change, and whether they would be refused.

use super::review::{Finding, Review};
use crate::api::job::AnalysisJob;
use crate::api::pool::VmPool;
use crate::cli::shared::options::{self, Cluster};
use crate::cli::shared::terminal::{self, Line, Output, Tone, counted, plain};
use crate::views::changes::{Change, Comparison, named};
use crate::views::fleet::{LiveLease, live_leases};
use crate::views::history::leases_through_sql;
use anyhow::{Result, ensure};
use serde::Serialize;
use std::path::PathBuf;

/// Say what applying manifests would do, and whether it would be refused
#[derive(clap::Args)]
#[command(
    after_help = "Changes nothing. Exits with 1 if an apply would be refused, in any order or in a GitOps tool's dry run.
A pool that is only in the cluster stays; one that is only in --from is deleted.

Examples:
  sandpool plan pools/
  sandpool plan pools/ --from main/pools/ -o markdown"
)]
pub struct Arguments {
    /// Files, folders, or - for standard input
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// Compare with these manifests, and ask no cluster
    #[arg(long, value_name = "OLD-PATH")]
    from: Vec<PathBuf>,
    /// markdown suits a pull request
    #[arg(long, short, value_parser = ["markdown", "json", "yaml"])]
    output: Option<String>,
}

/// What the manifests are compared with: the cluster, or the manifests of `--from`.
struct Before {
    pools: Vec<VmPool>,
    jobs: Vec<AnalysisJob>,
    leases: Vec<LiveLease>,
    namespace: String,
}

#[derive(Serialize)]
struct Plan {
    findings: Vec<Finding>,
    changes: Vec<Change>,
    memory: Option<String>,
}

async fn before(from: &[PathBuf], cluster: &Cluster) -> Result<Before> {
    if from.is_empty() {
        let (kube, access) = cluster.connect_with_access().await?;
        let (pools, jobs) = (options::pools(&kube).await?, cluster.visible_jobs(&kube).await);
        let mut leases: Vec<LiveLease> = jobs.iter().flat_map(live_leases).collect();
        leases.extend(leases_through_sql(&access, cluster.only_namespace(), None).await);
        return Ok(Before { pools, jobs, leases, namespace: access.namespace });
    }
    let old = Review::default().read(from)?;
    // An old manifest with a fault could not have been applied, so it is reported and its object counts as absent.
    old.findings.iter().for_each(|finding| terminal::note(&format!("--from {}", finding.line().1)));
    Ok(Before { pools: old.pools(), jobs: old.jobs(), leases: Vec::new(), namespace: "default".into() })
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let before = before(&arguments.from, &cluster).await?;
    let mut review = Review::after(&before.pools, &before.jobs, &before.namespace).read(&arguments.paths)?;
    ensure!(
        !review.seen.is_nothing() || !review.findings.is_empty(),
        "found no pool, job or profile; each needs apiVersion: sandpool.dev/v1alpha1 and a kind"
    );
    // A manifest that is refused leaves its pool as it is.
    let prunes = !arguments.from.is_empty() && !review.findings.iter().any(Finding::is_error);
    let mut after = review.pools();
    let untouched = Vec::from_iter(before.pools.iter().filter(|old| !prunes && named(&after, old).is_none()).cloned());
    review.compare_pools();
    review.compare_jobs(&untouched);
    after.extend(untouched);

    let comparison = Comparison { old: &before.pools, new: &after, leases: &before.leases };
    let plan = Plan { findings: review.findings, changes: comparison.changes(), memory: comparison.memory() };
    match arguments.output.as_deref() {
        Some("markdown") => terminal::print(&markdown(&plan))?,
        _ => Output::of(arguments.output).print(&plan, || text(&plan))?,
    }
    let faults = plan.findings.iter().filter(|finding| finding.is_error()).count();
    let refusals = faults + plan.changes.iter().filter(|change| change.refusal.is_some()).count();
    ensure!(refusals == 0, "this would be refused or could not work, for {}", counted(refusals, "reason"));
    Ok(())
}

fn text(plan: &Plan) -> Vec<Line> {
    let mut lines = Vec::from_iter(plan.findings.iter().map(Finding::line));
    for Change { pool, action, refusal, effects } in &plan.changes {
        lines.push((Tone::Heading, format!("{action} pool {pool}")));
        lines.extend(refusal.iter().map(|refusal| (Tone::Bad, format!("  REFUSED: {refusal}"))));
        lines.extend(effects.iter().map(|effect| plain(format!("  {effect}"))));
    }
    lines.extend(plan.changes.is_empty().then(|| plain("No pool changes.")));
    let unknown = "The RAM is not known: only a pool's status has its template's and its nodes'.";
    lines.push(plain(plan.memory.as_deref().unwrap_or(unknown)));
    lines
}

/// Returns the lines of `text` as Markdown, with every character escaped that could be read as markup.
fn markdown(plan: &Plan) -> Vec<Line> {
    let escape = |c: char| if r"\`*_[]<>&|~@#!".contains(c) { format!("\\{c}") } else { c.into() };
    let mut lines = vec![plain("### sandpool plan")];
    for (tone, line) in text(plan) {
        let (is_item, line) = (line.starts_with(' '), String::from_iter(line.trim().chars().map(escape)));
        let line = if matches!(tone, Tone::Heading | Tone::Bad) { format!("**{line}**") } else { line };
        lines.extend(if is_item { vec![plain(format!("- {line}"))] } else { vec![plain(""), plain(line)] });
    }
    lines
}
