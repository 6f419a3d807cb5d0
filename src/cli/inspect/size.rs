//! `sandpool size` replays a pool's history at other sizes, to find the size that the pool needs.

use crate::api::pool::MAX_SLOTS;
use crate::cli::shared::options::{Cluster, DatabaseUrl, duration, moment, pool_name};
use crate::cli::shared::terminal::{Line, Output, Tone, note, plain, print_data, table};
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
    advice.caveat().inspect(|caveat| note(caveat));
    if arguments.patch {
        advice.about_the_patch().iter().for_each(|remark| note(remark));
        return print_data(&advice.patch.context("no range of that size is free")?);
    }
    arguments.output.print(&advice, || text(&advice))
}

fn text(advice: &Advice) -> Vec<Line> {
    let longest = advice.predictions.iter().map(|p| p.p95_wait_seconds).fold(f64::MIN_POSITIVE, f64::max);
    let row = |p: &Prediction| {
        let marks = String::from_iter(advice.marks(p.size).iter().map(|mark| format!(" <- {mark}")));
        let [mean, p95] = p.waits();
        let bar = "#".repeat((p.p95_wait_seconds / longest * 30.0).ceil() as usize);
        [p.size.to_string(), mean, p95, (bar + &marks).trim().into()]
    };
    let mut lines = vec![
        plain(format!("Waits for a slot of pool {}, replaying {} leases:", advice.pool, advice.leases)),
        plain(""),
    ];
    lines.extend(table(["SLOTS", "MEAN", "P95", ""], advice.predictions.iter().map(row)));
    lines.extend([plain(""), (if advice.meets_target() { Tone::Good } else { Tone::Warning }, advice.verdict())]);
    lines.extend(advice.needs().into_iter().map(plain));
    lines
}
