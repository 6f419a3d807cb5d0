//! `sandpool history` shows who had which VM, and when.

use crate::cli::shared::options::{Cluster, DatabaseUrl, moment};
use crate::cli::shared::terminal::{Output, cell, note, table, viewers};
use crate::store::history::{CallRecord, Filter, Record};
use crate::views::history::records;
use anyhow::Result;
use jiff::Timestamp;
use uuid::Uuid;

/// Show who had which VM, and when
#[derive(clap::Args)]
#[command(
    after_help = "A time is 2026-03-01T14:05:00Z, \"2026-03-01 14:05\" (local), or a duration before now. Times are shown in UTC.

Examples:
  sandpool history --vmid 9103 --at 2026-03-01T14:05:00Z
  sandpool history --sample 9f86d081 --since 7d
  sandpool history --vmid 9103 --calls"
)]
pub struct Arguments {
    /// Only the leases on this vmid
    #[arg(long)]
    vmid: Option<i32>,
    /// Only this pool's
    #[arg(long)]
    pool: Option<String>,
    /// Only those whose lease or VM was there at this time
    #[arg(long, value_parser = moment, conflicts_with = "since")]
    at: Option<Timestamp>,
    /// Only those that lasted until this time or later
    #[arg(long, value_parser = moment)]
    since: Option<Timestamp>,
    /// Only this sample's: its name, or the start of its SHA-256
    #[arg(long)]
    sample: Option<String>,
    /// Only samples and jobs whose name has this in it, in any case. In a long history it is slower than --sample
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Only this analysisId's
    #[arg(long)]
    analysis: Option<Uuid>,
    /// List what users ran, read and wrote in those VMs instead: the last 20 calls in each, or all with --analysis
    #[arg(long)]
    calls: bool,
    /// Show only the latest so many
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    database: DatabaseUrl,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let Arguments { vmid, pool, at, since, sample, search, analysis, calls, limit, output, database } = arguments;
    // A time in whole seconds, such as one from the table, stands for that whole second.
    let until = at.and_then(|at| {
        at.checked_add(jiff::SignedDuration::from_micros(if at.subsec_nanosecond() == 0 { 999_999 } else { 0 })).ok()
    });
    let namespace = cluster.only_namespace().map(Into::into);
    let filter = Filter { vmid, pool, namespace, analysis, sample, search, since: at.or(since), until, live: false };
    let mut records = match database.open()? {
        Some(database) => database.reader().await?.history(&filter, None, i64::from(limit) + 1).await?,
        None => records(&cluster.connect_with_access().await?.1, &filter, limit as usize + 1).await?,
    };
    if records.len() > limit as usize {
        note(&format!("Only the latest {limit} are shown; raise --limit for more."));
        records.pop();
    } else if records.is_empty() {
        note(&format!("No lease matches{}.", at.map(|at| format!(" at {at:.0}")).unwrap_or_default()));
    }
    records.reverse();
    output.print(&records, || match calls {
        _ if records.is_empty() => Vec::new(),
        true => table(["TIME", "VMID", "JOB", "USER", "CALL"], records.iter().flat_map(rows_of_calls)),
        false => {
            table(["VMID", "POOL", "GRANTED", "ENDED", "REASON", "HOLDER", "SAMPLE", "FILES"], records.iter().map(row))
        }
    })
}

fn rows_of_calls(lease: &Record) -> impl Iterator<Item = [String; 5]> {
    lease.calls.iter().flatten().map(|CallRecord { user, time, action }| {
        [format!("{time:.0}"), lease.vmid.to_string(), cell(lease.job.as_ref()), user.clone(), action.clone()]
    })
}

fn row(lease: &Record) -> [String; 8] {
    let time = |time: Timestamp| format!("{time:.0}");
    let parts = [&lease.namespace, &lease.job, &lease.stage];
    let job = parts.into_iter().flatten().cloned().reduce(|path, part| path + "/" + &part);
    let held = lease.held_at.map(|at| format!(", held from {}", time(at))).unwrap_or_default();
    let viewers = viewers(lease.consoles.as_deref().unwrap_or_default());
    let erased = lease.erased.as_ref().map(|erased| format!(", {erased}")).unwrap_or_default();
    let hash = lease.sample_sha256.as_ref().map(|hash| hash.chars().take(12).collect::<String>());
    [
        lease.vmid.to_string(),
        cell(lease.pool.as_ref()),
        time(lease.granted_at),
        cell(lease.ended_at.map(time)),
        format!("{}{held}{viewers}{erased}", lease.reason.as_deref().unwrap_or("(live)")),
        cell(job.or(lease.analysis_id.map(|id| id.to_string()))),
        cell(hash.into_iter().chain(lease.sample_name.clone()).reduce(|hash, name| hash + " " + &name)),
        cell(lease.files.as_ref().map(Vec::len)),
    ]
}
