//! `sandpool size` replays a pool's history at other sizes, to find the size that the pool needs.

use crate::api::pool::MAX_SLOTS;
use crate::cli::shared::options::{Cluster, DatabaseUrl, duration, moment, pool_name};
use crate::cli::shared::terminal::{Line, Output, Tone, counted, note, plain, print_data, span, table};
use crate::views::sizing::{Advice, Prediction, Question, advise};
use anyhow::{Context, Result};
use jiff::Timestamp;
use std::time::Duration;

/// Replay a pool's history at other sizes, to find the one it needs
#[derive(clap::Args)]
#[command(after_help = "A wait is the time until a job has a slot. It leaves out the clone and boot that follow.

Example:
  sandpool size windows --target-wait 2m")]
pub struct Arguments {
    /// The pool's name
    pool: String,
    /// 95% of jobs should wait no longer than this
    #[arg(long, value_parser = duration, default_value = "60s")]
    target_wait: Duration,
    /// Replay the leases since this time, or this long ago
    #[arg(long, value_parser = moment, default_value = "30d")]
    since: Timestamp,
    /// Also show these sizes
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(i32).range(1..=MAX_SLOTS as i64))]
    sizes: Vec<i32>,
    /// Print only the change to the pool, as a patch for Git
    #[arg(long, conflicts_with = "output")]
    patch: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    database: DatabaseUrl,
}

pub async fn run(arguments: Arguments, cluster: Cluster) -> Result<()> {
    let (pool, sizes) =
        (pool_name(&arguments.pool)?, Vec::from_iter(arguments.sizes.iter().map(i32::to_string)).join(","));
    let question = Question {
        since: Some(arguments.since),
        target_wait_seconds: Some(arguments.target_wait.as_secs_f64()),
        sizes,
    };
    let advice = match arguments.database.open()? {
        Some(database) => {
            let store = database.reader().await?;
            advise(pool, &store.pools_in_service().await?, &store.demand(pool, arguments.since).await?, &question)?
        }
        None => {
            let (_, access) = cluster.connect_with_access().await?;
            access.ask(hyper::Method::GET, &format!("/vmpools/{pool}/sizing"), &question).await?
        }
    };
    if advice.period_seconds < 86_400.0 {
        let period = span(Duration::from_secs_f64(advice.period_seconds));
        note(&format!(
            "These jobs arrived within {period}, so the advice holds for that load, which may not be typical."
        ));
    }
    if arguments.patch {
        return print_data(&advice.patch.context("no range of that size is free")?);
    }
    arguments.output.print(&advice, || text(&advice))
}

fn text(advice: &Advice) -> Vec<Line> {
    let time = |seconds| span(Duration::from_secs_f64(seconds));
    let longest = advice.predictions.iter().map(|p| p.p95_wait_seconds).fold(f64::MIN_POSITIVE, f64::max);
    let row = |p: &Prediction| {
        let marks = [(advice.current_size, " <- now"), (advice.recommended_size, " <- recommended")];
        let marks: String = marks.iter().filter(|(size, _)| *size == p.size).map(|(_, mark)| *mark).collect();
        let bar = "#".repeat((p.p95_wait_seconds / longest * 30.0).ceil() as usize);
        [p.size.to_string(), time(p.mean_wait_seconds), time(p.p95_wait_seconds), (bar + &marks).trim().into()]
    };
    let mut lines = vec![
        plain(format!("Waits for a slot of pool {}, replaying {} leases:", advice.pool, advice.leases)),
        plain(""),
    ];
    lines.extend(table(["SLOTS", "MEAN", "P95", ""], advice.predictions.iter().map(row)));
    let size = counted(advice.recommended_size as usize, "slot");
    let at_that_size = advice.predictions.iter().find(|prediction| prediction.size == advice.recommended_size);
    let p95_wait = at_that_size.map(|prediction| prediction.p95_wait_seconds);
    let verdict = match p95_wait.filter(|wait| *wait > advice.target_wait_seconds) {
        None => (Tone::Good, format!("With {size}, 95% of jobs wait at most {}.", time(advice.target_wait_seconds))),
        Some(wait) => (
            Tone::Warning,
            format!(
                "No size meets the target, since spec.sharing's limits make jobs wait {}. Beyond {size}, none helps.",
                time(wait)
            ),
        ),
    };
    lines.extend([plain(""), verdict]);
    lines.extend(advice.recommended_warm.zip(advice.making_seconds).map(|(warm, making)| {
        plain(format!(
            "A VM takes {} to make. With warm: {warm}, 95% of jobs that get a slot at once find one ready.",
            time(making)
        ))
    }));
    if let Some(bytes) = advice.memory_bytes {
        lines.push(plain(format!("In full use they take {:.1} GiB of RAM.", bytes as f64 / f64::from(1 << 30))));
    }
    if let Some(range) = &advice.vmid_range {
        lines.push(plain(format!("No other pool uses vmidRange: {{min: {}, max: {}}}", range.min, range.max)));
    }
    lines
}
