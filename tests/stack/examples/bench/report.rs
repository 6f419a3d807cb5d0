//! The figures, and whether each meets its target.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::Part;

#[derive(Serialize, Deserialize, Default)]
pub struct Report {
    /// The part of the benchmark that is being measured.
    #[serde(skip)]
    pub part: Part,
    pub hardware: String,
    pub figures: Vec<Figure>,
    /// For each pool size: its slots, the milliseconds of sandpool's grant, and those of SandGNAT's upsert loop.
    pub grants: Vec<(i32, f64, f64)>,
    pub soak: Vec<Sample>,
}

#[derive(Serialize, Deserialize)]
pub struct Figure {
    part: Part,
    measure: String,
    unit: String,
    value: f64,
    baseline: Option<f64>,
    target: Target,
    met: bool,
}

#[derive(Serialize, Deserialize, Clone, Copy)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// The figure has no target, and only explains another figure.
    None,
    AtMost(f64),
    /// An upper bound on the value divided by its baseline. `AtLeastTimes` is a lower bound on the same ratio.
    AtMostTimes(f64),
    AtLeastTimes(f64),
    TimesFaster(f64),
    WithinPercent(f64),
}

#[derive(Serialize, Deserialize, Clone, Copy)]
pub struct Sample {
    pub seconds: f64,
    pub jobs: u64,
    pub memory_mib: f64,
    pub open_files: f64,
    /// The lease table's largest size since the previous sample.
    pub table_kib: f64,
}

impl Report {
    pub fn new() -> Result<Self> {
        let field = |file: &str, key: &str| -> Result<String> {
            let text = std::fs::read_to_string(file)?;
            Ok(text.lines().find_map(|line| line.strip_prefix(key)?.split(':').nth(1)).unwrap_or("?").trim().into())
        };
        let (processor, memory) = (field("/proc/cpuinfo", "model name")?, field("/proc/meminfo", "MemTotal")?);
        let cores = std::thread::available_parallelism()?;
        Ok(Self { hardware: format!("{cores} cores of {processor}, {memory}"), ..Self::default() })
    }

    pub fn add(&mut self, measure: &str, unit: &str, value: f64, baseline: impl Into<Option<f64>>, target: Target) {
        let baseline = baseline.into();
        let ratio = value / baseline.unwrap_or(1.0);
        let met = match target {
            Target::None => true,
            Target::AtMost(limit) => value <= limit,
            Target::AtMostTimes(limit) => ratio <= limit,
            Target::AtLeastTimes(limit) => ratio >= limit,
            Target::TimesFaster(factor) => ratio * factor <= 1.0,
            Target::WithinPercent(percent) => (ratio - 1.0).abs() * 100.0 <= percent,
        };
        let figure =
            Figure { part: self.part, measure: measure.into(), unit: unit.into(), value, baseline, target, met };
        eprint!("{}", figure.row());
        self.figures.push(figure);
    }

    /// Takes from an earlier report the parts that this one lacks.
    pub fn complete_from(&mut self, mut earlier: Self) {
        earlier.figures.retain(|old| self.figures.iter().all(|new| new.part != old.part));
        self.figures.extend(earlier.figures);
        self.figures.sort_by_key(|figure| figure.part);
        if self.grants.is_empty() {
            self.grants = earlier.grants;
        }
        if self.soak.is_empty() {
            self.soak = earlier.soak;
        }
    }

    pub fn table(&self) -> String {
        let rows: String = self.figures.iter().map(Figure::row).collect();
        format!(
            "| Measure | sandpool | Baseline | Ratio | Target | Met |\n|---|--:|--:|--:|---|---|\n{rows}\n{}\n",
            self.hardware
        )
    }
}

impl Figure {
    fn row(&self) -> String {
        let Self { measure, unit, value, baseline, target, met, .. } = self;
        let amount = |value| format!("{} {unit}", rounded(value)).trim().to_owned();
        let ratio = baseline.map(|baseline| match target {
            Target::TimesFaster(_) => format!("{}× faster", rounded(baseline / value)),
            _ => format!("{:.2}×", value / baseline),
        });
        let met = match (target, met) {
            (Target::None, _) => "",
            (_, true) => "yes",
            (_, false) => "**no**",
        };
        let target = match target {
            Target::None => String::new(),
            Target::AtMost(limit) => format!("≤ {limit} {unit}"),
            Target::AtMostTimes(limit) => format!("≤ {limit}×"),
            Target::AtLeastTimes(limit) => format!("≥ {limit}×"),
            Target::TimesFaster(factor) => format!("≥ {factor}× faster"),
            Target::WithinPercent(percent) => format!("± {percent}%"),
        };
        let (baseline, ratio) = (baseline.map(amount).unwrap_or_default(), ratio.unwrap_or_default());
        format!("| {measure} | {} | {baseline} | {ratio} | {} | {met} |\n", amount(*value), target.trim())
    }
}

/// Formats a value to three significant digits, or as a whole number.
pub fn rounded(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) };
    format!("{value:.*}", decimals as usize)
}

pub fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}
