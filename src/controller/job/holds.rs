//! A hold keeps a stage's VM after the stage, unplugged and paused.
//!
//! It begins as the last step of Collecting. From then on it follows its annotation, and a console wakes the VM, which stays
//! unplugged. The job's later stages go on meanwhile. A VM whose disks one of those reads is stopped instead, and stays so.

use super::leased::{Leased, VmError};
use super::{Reconciler, sources};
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
    /// End the hold but not the lease, since a later stage needs the VM's disks.
    Drop,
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
fn allowance(pool: &Pool, asked: i32, granted: i32, is_stopped: bool) -> (i32, Option<String>) {
    let limit = pool.recipe.holds.map_or(0, |holds| holds.max_seconds).max(granted);
    let cut =
        (asked > limit).then(|| format!("the hold is cut to {limit} seconds by spec.holds of pool \"{}\"", pool.name));
    let stopped =
        is_stopped.then(|| "the VM is stopped rather than paused, since a later stage reads its disks".into());
    (asked.min(limit), cut.into_iter().chain(stopped).reduce(|first, second| format!("{first}; {second}")))
}

/// What the stage's held VM needs now, if it has one.
pub fn plan(job: &AnalysisJob, rows: &[StageRow], row: &StageRow) -> Option<Step> {
    let ended = row.ended()?;
    let (lease, until) = ended.hold()?;
    let granted = between(ended.ended_at, until).as_secs() as i32;
    let (seconds, message) = match annotated(job, &row.name) {
        Some(Ok(asked)) => allowance(&lease.pool, asked, granted, ended.stopped.is_some()),
        Some(Err(why)) => (granted, Some(why)),
        None => (granted, ended.hold_message.clone()),
    };
    // The times of consoles are the database's own, and not yet cut to seconds.
    let is_watched = ended.hand_over.iter().flat_map(|vm| &vm.consoles).any(|console| console.time.0 > ended.ended_at);
    if (seconds, &message) != (granted, &ended.hold_message) {
        Some(Step::Resize { seconds, message })
    } else if until <= row.now || job.metadata.deletion_timestamp.is_some() {
        Some(if ended.stopped.is_some() && sources::is_needed(job, rows, row) { Step::Drop } else { Step::End })
    } else {
        (is_watched && !ended.hold_woken && ended.stopped.is_none()).then_some(Step::Wake)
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
            None => unplug(&leased, if ending.stopped.is_some() { Then::Nothing } else { Then::Pause }).await?,
            refusal => refusal,
        };
        let (seconds, remark) = allowance(&leased.lease.pool, asked, 0, ending.stopped.is_some());
        Ok(Ending { hold_seconds: refusal.is_none().then_some(seconds), hold_message: refusal.or(remark), ..ending })
    }

    pub(super) async fn tend_hold(&self, row: &StageRow, step: Step) -> Result<Rows> {
        Ok(match step {
            Step::Resize { seconds, message } => self.ctx.store.resize_hold(row, seconds, message.as_deref()).await?,
            Step::End => self.ctx.store.end_idle_lease(row).await?,
            Step::Drop => self.ctx.store.drop_hold(row).await?,
            Step::Wake => {
                if let Some(why) = unplug(&self.leased(row).await?, Then::Resume).await? {
                    tracing::warn!("the held VM stays paused: {why}");
                }
                self.ctx.store.note_woken(row).await?
            }
        })
    }
}

/// What is done with a VM once it is unplugged.
enum Then {
    Pause,
    Resume,
    Nothing,
}

/// Returns why the VM cannot be unplugged, paused or resumed. An error is worth another try.
async fn unplug(leased: &Leased<'_>, then: Then) -> proxmox::Result<Option<String>> {
    let client = &leased.connection.client;
    let attempt = async {
        let own = leased.find().await?;
        if let Some(why) = containment::unplug(client, &own).await? {
            return Ok(Some(why));
        }
        let task = match then {
            Then::Pause => client.pause(&own).await?,
            Then::Resume => client.resume(&own).await?,
            Then::Nothing => return Ok(None),
        };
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
