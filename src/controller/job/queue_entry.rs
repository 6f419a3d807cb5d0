//! The rules that hold in all three phases before the hand-over, while a stage still has its place in the queue. No I/O.

use super::step::{Current, Plan};
use crate::model::reasons::Failure;
use crate::model::timing::{between, left};
use crate::store::phases::{Ending, QueueEntry, StageRow};
use std::time::Duration;

/// Ends a stage that can never be served or has waited too long, and passes on a change of priority.
pub fn check<Step>(stage: Current, entry: &QueueEntry) -> Option<Plan<Step>> {
    let Current { job, row, rows, .. } = stage;
    let wanted_type = entry.target.as_ref().map(|pool| &pool.guest_type);
    let is_in_the_way = |row: &&StageRow| {
        row.ended().is_some_and(|ended| ended.kept)
            && row.lease().is_some_and(|lease| Some(&lease.guest_type) == wanted_type)
    };
    let clash = rows.iter().find(is_in_the_way).map(|kept| {
        format!("stage \"{}\" keeps a VM of the guest type that this stage asks for; remove keep", kept.name)
    });
    if let Some(refusal) = clash.as_ref().or(entry.refusal.as_ref()) {
        return Some(Plan::End(Ending::failure(Failure::InvalidSpec, refusal)));
    }
    if let (Some(Duration::ZERO), Some(seconds)) = (time_left(stage, entry), job.spec.queue_timeout_seconds) {
        let message = format!("pool \"{}\" had no VM for this stage within {seconds} seconds", row.pool);
        return Some(Plan::End(Ending::failure(Failure::QueueTimeout, message)));
    }
    (entry.priority != job.spec.priority).then_some(Plan::Requeue(None))
}

/// Whether the stage's pool can finish no VM. A stage with a lease then counts as queued again.
pub fn is_pool_stuck(entry: &QueueEntry) -> bool {
    entry.target.as_ref().is_some_and(|pool| !pool.deleting && (pool.trouble.is_some() || pool.not_ready.is_some()))
}

/// What is left of `queueTimeoutSeconds`. That clock stands still while work on the stage's VM goes on.
pub fn time_left(Current { job, row, .. }: Current, entry: &QueueEntry) -> Option<Duration> {
    let seconds = job.spec.queue_timeout_seconds.filter(|_| row.lease().is_none() || is_pool_stuck(entry))?;
    let working = row.lease().zip(entry.stuck_since).map(|(lease, until)| between(lease.acquired_at, until));
    Some(left(entry.waiting_since.unwrap_or(row.queued_at) + working.unwrap_or_default(), seconds, row.now))
}
