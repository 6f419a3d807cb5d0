//! The annotation that has a job's VM held for a given time from now.

use crate::api::containment::hold_annotation;
use crate::api::job::{AnalysisJob, Stage, StageStatus};
use crate::api::pool::VmPool;
use crate::model::timing::{between, seconds, span};
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kube::ResourceExt;
use std::time::Duration;

pub struct Request<'a> {
    pub stage: &'a Stage,
    pub is_held: bool,
    pub key: String,
    pub seconds: u64,
}

/// Works out the annotation that holds a VM for `length`. It is for the stage that is named, or else the latest that is
/// held, or else the current one. A stage that has not ended gets the whole time once it has.
pub fn request<'a>(job: &'a AnalysisJob, named: Option<&str>, length: Duration) -> Result<Request<'a>> {
    let shown = |stage: &Stage| job.status.as_ref()?.stages.iter().find(|shown| shown.name == stage.name);
    let held_since = |stage: &Stage| {
        shown(stage).and_then(|shown: &StageStatus| shown.held_until.as_ref().and(shown.completion_time.clone()))
    };
    let is_to_come =
        |stage: &&Stage| !job.is_finished() && shown(stage).is_none_or(|shown| shown.completion_time.is_none());
    let mut stages = job.spec.stages.iter().filter(|stage| named.is_none_or(|name| stage.name == name));
    let stage = stages.clone().rfind(|stage| held_since(stage).is_some()).or_else(|| stages.find(is_to_come));
    let stage = stage
        .context("the job has no such VM any more; to hold one on failure, use submit --hold or a stage's hold")?;
    let elapsed = held_since(stage).map(|since| between(since.0, Timestamp::now()));
    let seconds = if length.is_zero() { 0 } else { (elapsed.unwrap_or_default() + length).as_secs() };
    Ok(Request { stage, is_held: elapsed.is_some(), key: hold_annotation(&stage.name), seconds })
}

impl Request<'_> {
    /// Fails if the stage's pool would refuse the hold.
    pub fn check(&self, pools: &[VmPool]) -> Result<()> {
        let pool = &self.stage.pool;
        if self.seconds > 0 {
            let holds = super::find_pool(pools, ResourceExt::name_any, pool)?.spec.holds;
            let holds = holds.with_context(|| format!("pool \"{pool}\" allows no holds; set its spec.holds"))?;
            let limit = seconds(holds.max_seconds);
            ensure!(
                self.seconds <= limit.as_secs(),
                "pool \"{pool}\" holds a VM for at most {} after its stage; ask for less",
                span(limit)
            );
        }
        Ok(())
    }
}
