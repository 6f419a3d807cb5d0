//! Whether a stage's VM is to be held, and what a hold needs next.

use super::Step;
use crate::api::containment::{HoldWhen, hold_annotation};
use crate::api::job::{AnalysisJob, Stage};
use crate::model::pace::between;
use crate::store::stages::{Ending, Outcome, StageRow};
use std::time::Duration;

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
pub fn allowance(row: &StageRow, asked: i32, granted: i32) -> (i32, Option<String>) {
    let limit =
        row.target.as_ref().and_then(|pool| pool.recipe.holds).map_or(0, |holds| holds.max_seconds).max(granted);
    let message = || format!("the hold is cut to {limit} seconds by spec.holds of pool \"{}\"", row.pool);
    (asked.min(limit), (asked > limit).then(message))
}

pub fn next<'a>(job: &AnalysisJob, rows: &[StageRow]) -> Option<Step<'a>> {
    rows.iter().enumerate().find_map(|(position, row)| {
        let (until, began) = (row.hold_end()?, row.ended_at?);
        let granted = between(began, until).as_secs() as i32;
        let (seconds, message) = match annotated(job, &row.name) {
            Some(Ok(asked)) => allowance(row, asked, granted),
            Some(Err(why)) => (granted, Some(why)),
            None => (granted, row.hold_message.clone()),
        };
        // The times of consoles are the database's own, and not yet cut to seconds.
        let is_watched = row.consoles.iter().flatten().any(|console| console.time.0 > began);
        if (seconds, &message) != (granted, &row.hold_message) {
            Some(Step::ResizeHold { position, seconds, message })
        } else if until <= row.now || job.metadata.deletion_timestamp.is_some() {
            Some(Step::EndHold(position))
        } else {
            (is_watched && row.hold_woken.is_none()).then_some(Step::Wake(position))
        }
    })
}

/// Until the first of a job's holds ends.
pub fn time_left(rows: &[StageRow]) -> Option<Duration> {
    rows.iter().filter_map(|row| Some(between(row.now, row.hold_end()?))).min()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::containment::Holds;
    use crate::store::pools::Pool;
    use crate::store::stages::{Lease, State};
    use jiff::Timestamp;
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

    #[test]
    fn a_hold_follows_its_annotation_within_the_pools_limit() {
        let at = |second| Timestamp::constant(second, 0);
        for (annotation, limit, now, expected) in [
            (None, 100, 49, "None"),
            (None, 10, 49, "None"),
            (None, 100, 50, "Some(EndHold(0))"),
            (Some("80"), 100, 50, "Some(ResizeHold { position: 0, seconds: 80, message: None"),
            (Some("800"), 100, 0, "Some(ResizeHold { position: 0, seconds: 100, message: Some"),
            (Some("800"), 10, 0, "Some(ResizeHold { position: 0, seconds: 50, message: Some"),
            (Some("0"), 100, 0, "Some(ResizeHold { position: 0, seconds: 0, message: None"),
        ] {
            let mut pool = Pool::default();
            pool.recipe.holds = Some(Holds { max_seconds: limit, max: 1 });
            let (ended_at, held_until, lease, target) = (Some(at(0)), Some(at(50)), Some(Lease::default()), Some(pool));
            let row = StageRow {
                name: "a".into(),
                state: State::Ended,
                now: at(now),
                ended_at,
                held_until,
                lease,
                target,
                ..StageRow::default()
            };
            let planned = format!("{:?}", next(&job(Value::Null, annotation), &[row]));
            assert!(planned.starts_with(expected), "{annotation:?} {limit} {now}: {planned}");
        }
    }
}
