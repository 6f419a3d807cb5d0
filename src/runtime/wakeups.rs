//! The loops' queues, and the one place that decides whom a change concerns.

use super::cache::Form;
use super::metrics::Metrics;
use super::objects::{CachedJob, Objects};
use super::queue::{Lane, Queue};
use crate::api::job::Phase;
use crate::store::change::{Change, EndedLease, Notification};
use crate::sync::lock;
use kube::{Resource, ResourceExt};
use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;
use uuid::Uuid;

/// How long a pool's recount waits. The counts change with every lease, so one recount covers many changes.
const POOL_DELAY: Duration = Duration::from_millis(500);
/// A job whose VM is ready this soon after its grant skips the status `Provisioning`.
const PROVISIONING_DELAY: Duration = Duration::from_millis(250);

/// Why the scheduler may have something to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SchedulerEvent {
    /// A stage was queued in the pool of this name.
    Queued(String),
    /// A pool has lost a warm VM to a job.
    SpareTaken,
    SlotFreed(Uuid),
    LeaseEnded(Uuid),
    Anything,
}

pub struct Wakeups {
    pub pools: Queue<Uuid>,
    pub surveys: Queue<Uuid>,
    pub jobs: Queue<Uuid>,
    pub vms: Queue<i32>,
    pub discs: Queue<Uuid>,
    /// The screenshot loop's queue, by the job's uid.
    pub screenshots: Queue<Uuid>,
    pub erasures: Notify,
    scheduler_events: Mutex<HashSet<SchedulerEvent>>,
    scheduler_woken: Notify,
    /// The settled slots that the VM loop is to compare with Proxmox all the same.
    suspects: Mutex<HashSet<i32>>,
    objects: Arc<Objects>,
    metrics: Arc<Metrics>,
}

impl Wakeups {
    pub fn new(resync: Duration, objects: Arc<Objects>, metrics: Arc<Metrics>) -> Self {
        Self {
            pools: Queue::new(resync),
            surveys: Queue::new(resync),
            jobs: Queue::new(resync),
            vms: Queue::new(resync * 3),
            discs: Queue::new(resync * 3),
            screenshots: Queue::new(resync * 3),
            erasures: Notify::new(),
            scheduler_events: Mutex::default(),
            scheduler_woken: Notify::new(),
            suspects: Mutex::default(),
            objects,
            metrics,
        }
    }

    /// Wakes the loops that a change made by this leader concerns.
    pub fn changed(&self, change: Change) {
        match change {
            Change::PoolSaved => self.wake_scheduler(SchedulerEvent::Anything),
            Change::SlotsClaimed(pool) => {
                self.surveys.wake(pool);
                self.wake_scheduler(SchedulerEvent::Anything);
            }
            Change::SlotsGivenUp => self.all_pools(),
            Change::Queued(pool) => {
                self.recount_named(&pool);
                self.wake_scheduler(SchedulerEvent::Queued(pool));
            }
            Change::Recount(pool) => self.recount_named(&pool),
            Change::Deferred(job) => self.jobs.wake(job),
            Change::Granted { pool, job, ready: true, .. } | Change::VmChanged { pool, job } => {
                job.into_iter().for_each(|job| self.jobs.wake(job));
                self.recount(pool);
            }
            Change::Granted { pool, vmid, job, ready: false } => {
                // The slot's order has a permit, for which every running task may be waiting.
                self.vms.wake_in(Lane::Reserved, vmid);
                job.into_iter().for_each(|job| self.jobs.wake_within(PROVISIONING_DELAY, job));
                self.recount(pool);
            }
            Change::SpareTaken { pool, vmid, ready } => {
                if !ready {
                    self.vms.wake(vmid);
                }
                self.recount(pool);
                self.wake_scheduler(SchedulerEvent::SpareTaken);
            }
            Change::VmDiscarded { pool, vmid } => {
                self.vms.wake(vmid);
                self.recount(pool);
                self.wake_scheduler(SchedulerEvent::Anything);
            }
            Change::SlotEmptied(pool) => {
                self.recount(pool);
                self.wake_scheduler(SchedulerEvent::SlotFreed(pool));
            }
            Change::DiscUnused(disc) => self.discs.wake(disc),
            Change::LeaseEnded(ended) => self.lease_ended(ended),
        }
    }

    fn lease_ended(&self, EndedLease { pool_uid, pool, vmid, job_uid, reason }: EndedLease) {
        tracing::debug!(pool, vmid, reason, "lease ended");
        if self.objects.pools.get(pool_uid).is_some_and(|known| known.name_any() == pool) {
            self.metrics.lease_ended(&pool, &reason);
        }
        self.vms.wake(vmid);
        job_uid.into_iter().for_each(|job| self.jobs.wake(job));
        self.recount(pool_uid);
        self.wake_scheduler(SchedulerEvent::LeaseEnded(pool_uid));
    }

    /// Wakes the loops that a notification from PostgreSQL concerns.
    pub fn notified(&self, notification: Notification) {
        match notification {
            // The lease may have had no VM of ours, so its slot may be empty already.
            Notification::LeaseEnded(ended) => {
                self.wake_scheduler(SchedulerEvent::SlotFreed(ended.pool_uid));
                self.lease_ended(ended);
            }
            Notification::ConsoleOpened { console_of } => self.jobs.wake(console_of),
            Notification::ErasureRequested { erasure_in } => {
                tracing::info!(namespace = erasure_in, "a sample is to be erased");
                self.erasures.notify_one();
            }
        }
    }

    /// Wakes the jobs that have changed. After a listing, those that would be served first are woken first.
    pub fn jobs_changed(&self, mut jobs: Vec<(Uuid, CachedJob)>) {
        jobs.retain(|(_, job)| job.finished().is_none_or(|finished| finished.expires_at.is_some()));
        jobs.sort_unstable_by_key(|(_, job)| {
            (job.is_over, std::cmp::Reverse(job.priority), job.created_at, job.version())
        });
        for (uid, job) in jobs {
            let has_vm = matches!(job.phase, Some(Phase::Provisioning | Phase::Running));
            self.jobs.wake_in(if has_vm { Lane::Urgent } else { Lane::Routine }, uid);
        }
    }

    /// Wakes a pool soon, because something that its status shows has changed.
    pub fn recount(&self, pool: Uuid) {
        self.pools.wake_within(POOL_DELAY, pool);
    }

    fn recount_named(&self, name: &str) {
        let named = self.objects.pools.all().into_iter().filter(|(_, pool)| pool.meta().name.as_deref() == Some(name));
        named.for_each(|(uid, _)| self.recount(uid));
    }

    pub fn all_pools(&self) {
        self.objects.pools.all().into_iter().for_each(|(uid, _)| self.pools.wake(uid));
    }

    pub fn wake_scheduler(&self, event: SchedulerEvent) {
        lock(&self.scheduler_events).insert(event);
        self.scheduler_woken.notify_one();
    }

    /// Waits for events for the scheduler, and takes them.
    pub async fn scheduler_events(&self) -> HashSet<SchedulerEvent> {
        self.scheduler_woken.notified().await;
        std::mem::take(&mut lock(&self.scheduler_events))
    }

    /// Asks the VM loop to compare a slot with Proxmox, even if the slot is settled.
    pub fn suspect(&self, vmid: i32) {
        lock(&self.suspects).insert(vmid);
        self.vms.wake(vmid);
    }

    pub fn take_suspicion(&self, vmid: i32) -> bool {
        lock(&self.suspects).remove(&vmid)
    }
}
