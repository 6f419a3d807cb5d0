//! The annotation that has a job's VM held for a given time from now.

use super::usable::{self, UsablePool};
use crate::api::containment::{HoldWhen, hold_annotation};
use crate::api::job::{AnalysisJob, Stage, StageStatus};
use crate::api::pool::VmPool;
use crate::kubernetes::{access::Access, list};
use crate::model::timing::{between, seconds, span};
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kube::Api;
use std::time::Duration;

/// What a hold keeps of a VM that is stopped for a later stage.
pub const ONLY_ITS_DISKS: &str = "A later stage reads this VM's disks, so it is stopped when its stage ends. A hold then keeps its disks and its slot, but not its memory, and it has no console.";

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

/// Returns the hold that a stage's VM is to get when the stage ends, as its length and the case in which it applies.
pub fn awaited(job: &AnalysisJob, stage: &Stage) -> Option<(Duration, HoldWhen)> {
    let shown = job.status.iter().flat_map(|status| &status.stages).find(|shown| shown.name == stage.name);
    let is_to_come = !job.is_finished() && shown.is_none_or(|shown| shown.completion_time.is_none());
    let asked = job.annotation(&hold_annotation(&stage.name)).and_then(|text| text.trim().parse().ok());
    let specified = stage.hold.map(|hold| (seconds(hold.seconds), hold.when));
    let hold = asked.map(|asked| (Duration::from_secs(asked), HoldWhen::Always)).or(specified);
    hold.filter(|(length, _)| is_to_come && !stage.keep && !length.is_zero())
}

impl Request<'_> {
    /// Fails if the hold would be refused as things stand. For a user who can learn nothing of pools, it does not.
    pub async fn check(&self, kube: &kube::Client, access: &Access, namespace: &str) -> Result<()> {
        let pools = match list::<VmPool>(Api::all(kube.clone()), Default::default()).await {
            Ok(pools) => pools.iter().map(UsablePool::of).collect(),
            Err(_) => usable::pools(access, namespace).await.unwrap_or_default(),
        };
        self.check_against(pools.iter().find(|pool| pool.pool == self.stage.pool))
    }

    fn check_against(&self, pool: Option<&UsablePool>) -> Result<()> {
        if self.seconds == 0 {
            return Ok(());
        }
        ensure!(!self.stage.keep, "the stage has keep, so its VM runs on until the job ends, and cannot be held");
        let Some(UsablePool { pool, holds, held, slots, .. }) = pool else { return Ok(()) };
        let holds = holds.with_context(|| format!("pool \"{pool}\" allows no holds; set its spec.holds"))?;
        let limit = seconds(holds.max_seconds);
        ensure!(
            self.seconds <= limit.as_secs(),
            "pool \"{pool}\" holds a VM for at most {} after its stage; ask for less",
            span(limit)
        );
        if !self.is_held {
            ensure!(
                *held < holds.max,
                "pool \"{pool}\" is at its spec.holds.max of {}; release a held VM first",
                holds.max
            );
            ensure!(
                held + 1 < *slots,
                "a hold would take the last slot of pool \"{pool}\"; release a held VM, or widen the pool"
            );
        }
        Ok(())
    }
}
