//! Reaping: orphans the leases whose workers have stopped sending heartbeats.
//!
//! A worker's silence counts only if it could have been heard. So halfway through its window, and at its end, the
//! controller writes to the job as the worker would. If that is refused, the window starts anew.

use super::Reconciler;
use crate::api::job::{HEARTBEAT, SILENT, finish_annotation};
use crate::kubernetes::{call, lacks_right, uid};
use crate::model::identity::storable;
use crate::model::reasons::Notice;
use crate::store::pools::Pool;
use crate::store::reaping::{Holder, SilentLease};
use anyhow::Result;
use kube::api::{ObjectMeta, Patch};
use kube::{Resource, ResourceExt};
use serde_json::json;

#[derive(Debug, PartialEq)]
enum Verdict<'a> {
    /// The job is gone or its worker has finished, so the job loop ends the lease, for the right reason.
    Finished,
    /// The job has this new heartbeat.
    Heard(&'a str),
    /// The job cannot be written, so its worker could not have sent a heartbeat.
    Excused,
    NotYet,
    Stale,
}

/// Judges a silent lease. `job` must be read live, since a heartbeat may not have reached the cache or the job loop.
fn verdict<'a>(lease: &SilentLease, holder: &Holder, job: Option<&'a ObjectMeta>, writable: bool) -> Verdict<'a> {
    let annotation = |key: &str| job?.annotations.as_ref()?.get(key);
    match annotation(HEARTBEAT) {
        _ if job.is_none() || annotation(&finish_annotation(&holder.name)).is_some() => Verdict::Finished,
        Some(value) if Some(storable(value)) != holder.heartbeat => Verdict::Heard(value),
        _ if !writable => Verdict::Excused,
        _ if lease.overdue => Verdict::Stale,
        _ => Verdict::NotYet,
    }
}

impl Reconciler {
    pub(super) async fn reap(&self, pool: &Pool) -> Result<()> {
        for lease in self.ctx.store.silent_leases(pool).await? {
            let is_stale = match &lease.holder {
                None => Ok(lease.overdue),
                Some(holder) => self.is_stale(pool, &lease, holder).await,
            };
            match is_stale {
                Ok(true) if self.ctx.store.orphan(pool, &lease).await? => {
                    tracing::info!(vmid = lease.vmid, "reaped a stale lease")
                }
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!(vmid = lease.vmid, "cannot tell whether the lease is stale, so it stays: {error:#}");
                    break;
                }
            }
        }
        Ok(())
    }

    async fn is_stale(&self, pool: &Pool, lease: &SilentLease, holder: &Holder) -> Result<bool> {
        let note = format!("for {} window since {}", if lease.overdue { "its whole" } else { "half its" }, lease.since);
        let cached = self.ctx.objects.jobs.get(holder.job_uid);
        if !lease.overdue && cached.is_some_and(|job| job.annotations().get(SILENT) == Some(&note)) {
            return Ok(false);
        }
        self.ctx.reporter.may_write()?;
        let api = self.ctx.reporter.job_api(&holder.namespace);
        let patch = Patch::Merge(json!({"metadata": {"uid": holder.job_uid, "annotations": {SILENT: note}}}));
        let (job, refusal) = match call(api.patch_metadata(&holder.job, &Default::default(), &patch)).await {
            Ok(job) => (Some(job), None),
            // If the controller's own role lacks the right, that says nothing about whether the worker could write.
            Err(error) => {
                (call(api.get_metadata_opt(&holder.job)).await?, Some(error).filter(|error| !lacks_right(error)))
            }
        };
        let job = job.filter(|job| uid(job) == Some(holder.job_uid));
        match verdict(lease, holder, job.as_ref().map(Resource::meta), refusal.is_none()) {
            Verdict::Stale => return Ok(true),
            Verdict::NotYet => {}
            Verdict::Finished => self.ctx.wakeups.jobs.wake(holder.job_uid),
            Verdict::Heard(value) => self.ctx.store.heartbeat(holder.id, Some(value)).await?,
            Verdict::Excused => {
                self.ctx.store.heartbeat(holder.id, None).await?;
                let why = refusal.map(|error| error.to_string()).unwrap_or_default();
                let note = format!(
                    "job {} cannot be written, so its silent lease on vmid {} stays: {why}",
                    holder.job, lease.vmid
                );
                self.ctx.reporter.warn_of_pool(pool, Notice::WritesRefused, &note);
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_window_of_silence_that_could_have_been_broken_is_stale() {
        let holder = Holder { name: "work".into(), heartbeat: Some("1".into()), ..Holder::default() };
        for (annotations, overdue, writable, expected) in [
            (json!({HEARTBEAT: "1"}), true, true, Verdict::Stale),
            (json!({}), true, true, Verdict::Stale),
            (json!({HEARTBEAT: "1"}), false, true, Verdict::NotYet),
            (json!({HEARTBEAT: "1"}), true, false, Verdict::Excused),
            (json!({HEARTBEAT: "2"}), true, true, Verdict::Heard("2")),
            (json!({"finish.sandpool.dev/work": "failed"}), true, true, Verdict::Finished),
        ] {
            let job = serde_json::from_value(json!({"annotations": annotations})).unwrap();
            assert_eq!(
                verdict(&SilentLease { overdue, ..SilentLease::default() }, &holder, Some(&job), writable),
                expected
            );
        }
    }
}
