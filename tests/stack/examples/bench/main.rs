//! Measures sandpool, each figure beside its baseline. Run it with `scripts/bench`.

mod autoscale;
mod calls;
mod chart;
mod cluster;
mod detonation;
mod finished;
mod grant;
mod guest;
mod history;
mod latency;
mod load;
mod operations;
mod page;
mod report;
mod requests;
mod rig;
mod script;
mod transfers;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use report::Report;

/// Benchmarks sandpool against real Kubernetes and PostgreSQL and a simulated Proxmox.
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Args {
    /// What to measure [default: everything]
    parts: Vec<Part>,
    /// Only show that the benchmark works. The figures mean nothing.
    #[arg(long)]
    tiny: bool,
    /// Where to write performance.json and performance.svg. Parts that are not measured stay as they are there.
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// The sandpool program, which the script builds.
    #[arg(long, hide = true)]
    binary: PathBuf,
}

#[derive(ValueEnum, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    #[default]
    Grant,
    Latency,
    Throughput,
    Requests,
    Idle,
    Scale,
    Crowd,
    Finished,
    Transfers,
    Guest,
    Detonation,
    Cluster,
    Exec,
    History,
    Failover,
    Sizing,
    Autoscale,
    Page,
    Soak,
}

impl Args {
    fn size<T>(&self, full: T, tiny: T) -> T {
        if self.tiny { tiny } else { full }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let mut report = Report::new()?;
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        eprintln!("Measuring: {part:?}");
        report.part = *part;
        match part {
            Part::Grant => grant::measure(&args, &mut report).await?,
            Part::Latency => latency::measure(&args, &mut report).await?,
            Part::Throughput => load::throughput(&args, &mut report).await?,
            Part::Idle => operations::idle(&args, &mut report).await?,
            Part::Scale => load::scale(&args, &mut report).await?,
            Part::Requests => requests::measure(&args, &mut report).await?,
            Part::Crowd => load::crowd(&args, &mut report).await?,
            Part::Finished => finished::measure(&args, &mut report).await?,
            Part::Cluster => cluster::measure(&args, &mut report).await?,
            Part::Transfers => transfers::measure(&args, &mut report).await?,
            Part::Guest => guest::measure(&args, &mut report).await?,
            Part::Detonation => detonation::measure(&args, &mut report).await?,
            Part::Exec => calls::measure(&args, &mut report).await?,
            Part::History => history::measure(&args, &mut report).await?,
            Part::Failover => operations::failover(&args, &mut report).await,
            Part::Sizing => operations::sizing(&args, &mut report).await?,
            Part::Autoscale => autoscale::measure(&args, &mut report).await?,
            Part::Page => page::measure(&args, &mut report).await?,
            Part::Soak => load::soak(&args, &mut report).await?,
        }
    }
    if let Ok(earlier) = std::fs::read(args.out.join("performance.json")) {
        report.complete_from(serde_json::from_slice(&earlier)?);
    }
    print!("{}", report.table());
    let json = serde_json::to_string_pretty(&report)?;
    std::fs::create_dir_all(&args.out)?;
    std::fs::write(args.out.join("performance.svg"), chart::draw(&serde_json::from_str(&json)?))?;
    std::fs::write(args.out.join("performance.json"), json + "\n")?;
    Ok(())
}
