//! A hold keeps a stage's VM after the stage, unplugged and paused.
//!
//! It begins as the last step of Collecting. From then on it follows its annotation, and a console wakes the VM, which stays
//! unplugged. The job's later stages go on meanwhile.

use super::Reconciler;
use super::leased::{Leased, VmError};
use crate::api::containment::{HoldWhen, hold_annotation};
use crate::api::job::{AnalysisJob, Stage};
use crate::fleet::containment;
use crate::model::reasons::Class;
use crate::model::timing::between;
use crate::proxmox::{self, Cause};
use crate::store::phases::{Ending, Outcome, Rows, StageRow};
use crate::store::pools::Pool;
use anyhow::Result;
use std::time::Duration;

#[derive(Debug)]
pub enum Step {
    Resize {
        seconds: i32,
        message: Option<String>,
    },
    /// Resume the VM for its console.
    Wake,
    End,
}

/// The seconds that the annotation asks for, or why it cannot be read.
fn annotated(job: &AnalysisJob, stage: &str) -> Option<Result<i32, String>> {
    let key = hold_annotation(stage);
    let seconds = job.annotation(&key)?.trim().parse::<u64>().map(|seconds| seconds.try_into().unwrap_or(i32::MAX));
    Some(seconds.map_err(|_| format!("{key} is not a whole number of seconds; correct it, or use sandpool hold")))
}

/// For how long the VM of a stage that ends in this way is to be held, or why it cannot be. `None` if nobody asks.
pub fn wish(job: &AnalysisJob, stage: &Stage, ending: &Ending) -> Option<Result<i32, String>> {
    let specified = stage.hold.filter(|hold| hold.when == HoldWhen::Always || ending.outcome == Outcome::Failed);
    let asked = match (annotated(job, &stage.name), specified) {
        (None | Some(Err(_)), Some(hold)) => Ok(hold.seconds),
        (annotated, _) => annotated.filter(|seconds| *seconds != Ok(0))?,
    };
    Some(if ending.keep { Err("the stage has keep, so its VM runs on until the job ends".into()) } else { asked })
}

/// A hold's length, and what to say of it. A hold that has `granted` seconds does not lose them to a change in its pool.
fn allowance(pool: &Pool, asked: i32, granted: i32) -> (i32, Option<String>) {
    let limit = pool.recipe.holds.map_or(0, |holds| holds.max_seconds).max(granted);
    let message = || format!("the hold is cut to {limit} seconds by spec.holds of pool \"{}\"", pool.name);
    (asked.min(limit), (asked > limit).then(message))
}

/// What the stage's held VM needs now, if it has one.
pub fn plan(job: &AnalysisJob, row: &StageRow) -> Option<Step> {
    let ended = row.ended()?;
    let (lease, until) = ended.hold()?;
    let granted = between(ended.ended_at, until).as_secs() as i32;
    let (seconds, message) = match annotated(job, &row.name) {
        Some(Ok(asked)) => allowance(&lease.pool, asked, granted),
        Some(Err(why)) => (granted, Some(why)),
        None => (granted, ended.hold_message.clone()),
    };
    // The times of consoles are the database's own, and not yet cut to seconds.
    let is_watched = ended.hand_over.iter().flat_map(|vm| &vm.consoles).any(|console| console.time.0 > ended.ended_at);
    if (seconds, &message) != (granted, &ended.hold_message) {
        Some(Step::Resize { seconds, message })
    } else if until <= row.now || job.metadata.deletion_timestamp.is_some() {
        Some(Step::End)
    } else {
        (is_watched && !ended.hold_woken).then_some(Step::Wake)
    }
}

/// The time until the first of a job's holds ends.
pub fn time_left(rows: &[StageRow]) -> Option<Duration> {
    rows.iter().filter_map(|row| Some(between(row.now, row.ended()?.hold()?.1))).min()
}

impl Reconciler {
    /// Unplugs and pauses the VM if its pool can spare it. Returns the ending with its hold, or with why there is none.
    pub(super) async fn begin_hold(&self, row: &StageRow, ending: Ending, asked: i32) -> Result<Ending> {
        let leased = self.leased(row).await?;
        let refusal = match self.ctx.store.reserve_hold(row, leased.lease.pool.uid).await? {
            None => set_paused(&leased, true).await?,
            refusal => refusal,
        };
        let (seconds, remark) = allowance(&leased.lease.pool, asked, 0);
        Ok(Ending { hold_seconds: refusal.is_none().then_some(seconds), hold_message: refusal.or(remark), ..ending })
    }

    pub(super) async fn tend_hold(&self, row: &StageRow, step: Step) -> Result<Rows> {
        Ok(match step {
            Step::Resize { seconds, message } => self.ctx.store.resize_hold(row, seconds, message.as_deref()).await?,
            Step::End => self.ctx.store.end_hold(row).await?,
            Step::Wake => {
                if let Some(why) = set_paused(&self.leased(row).await?, false).await? {
                    tracing::warn!("the held VM stays paused: {why}");
                }
                self.ctx.store.note_woken(row).await?
            }
        })
    }
}

/// Unplugs the VM, and then pauses or resumes it. Returns why that cannot be done; an error is worth another try.
async fn set_paused(leased: &Leased<'_>, paused: bool) -> proxmox::Result<Option<String>> {
    let client = &leased.connection.client;
    let attempt = async {
        let own = leased.find().await?;
        if let Some(why) = containment::unplug(client, &own).await? {
            return Ok(Some(why));
        }
        let task = if paused { client.pause(&own).await? } else { client.resume(&own).await? };
        Ok(client.finish(&task).await.map(|()| None)?)
    };
    match attempt.await {
        Ok(refusal) => Ok(refusal),
        Err(VmError::Unfit(why)) => Ok(Some(why.message)),
        Err(VmError::Proxmox(error)) if error.class() == Class::Transient && !error.is(Cause::NodeDown) => Err(error),
        Err(VmError::Proxmox(error)) => Ok(Some(error.advice())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn job(hold: Value, annotation: Option<&str>) -> AnalysisJob {
        let annotations = Value::from_iter(annotation.map(|value| ("hold.sandpool.dev/a", value)));
        let spec = json!({"stages": [{"name": "a", "pool": "p", "worker": {}, "hold": hold}]});
        serde_json::from_value(json!({"metadata": {"annotations": annotations}, "spec": spec})).unwrap()
    }

    #[test]
    fn the_annotation_overrides_the_spec() {
        let (on_failure, always) = (json!({"seconds": 9}), json!({"when": "Always", "seconds": 9}));
        for (hold, annotation, outcome, expected) in [
            (&on_failure, None, Outcome::Failed, "Some(Ok(9))"),
            (&on_failure, None, Outcome::Succeeded, "None"),
            (&always, None, Outcome::SkipRest, "Some(Ok(9))"),
            (&always, Some("0"), Outcome::Failed, "None"),
            (&always, Some("2h"), Outcome::Failed, "Some(Ok(9))"),
            (&Value::Null, Some(" 5\n"), Outcome::Succeeded, "Some(Ok(5))"),
            (&Value::Null, Some("2h"), Outcome::Failed, "Some(Err(\"hold.sandpool.dev/a is not a whole number"),
        ] {
            let job = job(hold.clone(), annotation);
            let wish = format!("{:?}", wish(&job, &job.spec.stages[0], &Ending::of(outcome)));
            assert!(wish.starts_with(expected), "{hold} {annotation:?}: {wish}");
        }
    }
}
