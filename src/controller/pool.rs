//! The pool loop reaps a pool's stale leases, and then brings its stored spec, slots and status in line with its VmPool.
//!
//! ```text
//! new ─▶ finalizer set ─▶ surveyed ─▶ stored ─▶ in service ─▶ deleting ─▶ forgotten ─▶ finalizer removed
//!                            ▲        slots       │           slots drain as their leases end and
//!                            │        claimed     │           their VMs go, or they are abandoned
//!                            └────────────────────┘
//!                  the spec changes; slots that leave the range drain
//! ```
//!
//! No state is recorded as such: on each pass, `plan.rs` compares the VmPool with the store and lists the steps that
//! are missing. `surveyor.rs` asks Proxmox, `reap.rs` finds stale leases, and `status.rs` works out the status.

mod census;
mod plan;
mod reap;
mod status;
mod surveyor;

pub use surveyor::Surveyor;

use super::context::Context;
use super::limits::WaitReasons;
use crate::api::conditions::holding;
use crate::api::pool::{FINALIZER, VmPool, VmPoolSpec, VmPoolStatus, VmidRange};
use crate::fleet::survey::Fault;
use crate::kubernetes::{self, call, code};
use crate::model::ranges::Claim;
use crate::model::reasons::{Notice, PoolFault, Reason};
use crate::runtime::cache::Object;
use crate::runtime::queue::{Lane, Next};
use crate::store::pools::Pool;
use crate::sync::lock;
use anyhow::Result;
use jiff::Timestamp;
use kube::api::Patch;
use kube::core::{Selector, SelectorExt};
use kube::{Resource, ResourceExt};
use plan::{Spec, Step};
use serde_json::json;
use status::Facts;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use uuid::Uuid;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub struct Reconciler {
    pub ctx: Arc<Context>,
    pub surveyor: Arc<Surveyor>,
    pub memos: Mutex<HashMap<Uuid, Memo>>,
    /// A pass has this lock from its check for overlapping pools until it has claimed its slots.
    pub claiming: tokio::sync::Mutex<()>,
}

/// What one pass over a pool remembers for the next, to save repeated work. Losing it is harmless.
#[derive(Clone, Default)]
pub struct Memo {
    /// The generation up to which the pool's admission reservations have been deleted.
    superseded: i64,
    /// The pool and its limit, as its waiting jobs were last told of them.
    announced: Option<(Pool, WaitReasons)>,
    /// The reason why no job gets a new VM, as of the last pass. It is stored so that the pool's jobs show it too.
    standstill: Option<PoolFault>,
    /// The last status that was written, and the time of that write.
    written: Option<(Instant, VmPoolStatus)>,
}

impl Reconciler {
    pub async fn reconcile(self: Arc<Self>, uid: Uuid) -> Result<Next> {
        let mut memo = lock(&self.memos).get(&uid).cloned().unwrap_or_default();
        let next = self.pass(uid, &mut memo).await;
        if self.ctx.objects.pools.get(uid).is_none() && matches!(next, Ok(Next::Idle)) {
            lock(&self.memos).remove(&uid);
            self.surveyor.forget(uid);
            self.ctx.fleet.forecasts.forget(uid);
            self.ctx.fleet.boots.forget(uid);
        } else {
            lock(&self.memos).insert(uid, memo);
        }
        next
    }

    async fn pass(&self, uid: Uuid, memo: &mut Memo) -> Result<Next> {
        let stored = self.ctx.store.pool(uid).await?;
        if let Some(pool) = &stored {
            tracing::Span::current().record("pool", &pool.name);
            self.reap(pool).await?;
        }
        let object = self.ctx.objects.pools.get(uid);
        if object.is_none() && self.exists(stored.as_ref()).await? {
            return Ok(Next::After(REPORT_INTERVAL));
        }
        let meta = object.as_ref().map(|object| object.meta());
        let generation = meta.map_or(i64::MAX, |meta| meta.generation.unwrap_or_default());
        if memo.superseded < generation {
            self.ctx.store.supersede_reservations(uid, generation).await?;
            memo.superseded = generation;
        }
        let counts = self.ctx.store.count(uid).await?;

        let mut claiming = Some(self.claiming.lock().await);
        let (wanted, survey) = plan::wanted(uid, self.spec(uid, object.as_ref()).await?, stored.as_ref());
        let deleting = meta.is_none_or(|meta| meta.deletion_timestamp.is_some());
        let wanted = wanted.map(|pool| Pool { deleting, trouble: memo.standstill, ..pool });
        let warm_target = wanted.as_ref().map_or(0, |pool| self.ctx.fleet.forecasts.target(pool, counts.spares));
        let steps = plan::steps(meta, stored.as_ref(), wanted.as_ref(), &counts, warm_target);
        let (pool, mut changed) = (wanted.unwrap_or_default(), false);
        if stored.is_some_and(|old| old.revision != pool.revision) {
            self.ctx.fleet.health.recovered(uid);
        }
        for step in &steps {
            claiming.take_if(|_| !step.takes_vmids());
            changed |= self.take(step, object.as_ref(), &pool).await?;
        }
        drop(claiming);
        self.wake_waiting_jobs(&pool, memo).await?;
        if changed {
            return Ok(Next::Again);
        }

        let Some((object, survey)) = object.zip(survey) else { return Ok(Next::Idle) };
        let nodes: Vec<&str> = pool.recipe.sources.iter().map(|source| &*source.node).collect();
        let (trouble, failing) = (self.ctx.fleet.health.trouble(uid, &nodes), self.ctx.fleet.health.keeps_failing(uid));
        let (shortage, at_max) = (self.ctx.limits.of(uid), self.ctx.limits.wait_reasons(uid).at_max.len());
        let facts = Facts { pool, counts, survey, trouble, failing, shortage, warm_target, at_max };
        memo.standstill = facts.standstill().map(|fault| fault.reason);
        let postponed = self.report(&object, &facts, memo).await?;
        // The loop polls, since nothing announces that a row is unlocked, a trouble is forgotten or demand has fallen.
        let recipe = &facts.pool.recipe;
        let may_shrink =
            recipe.autoscale.is_some_and(|autoscale| warm_target > recipe.warm.max(autoscale.min as usize));
        let unfinished = !steps.is_empty() || deleting || may_shrink || facts.pool.trouble.is_some();
        Ok(match facts.pool.trouble == memo.standstill || facts.pool.uid != uid {
            true => Next::after(postponed.or(unfinished.then_some(REPORT_INTERVAL))),
            false => Next::Again,
        })
    }

    /// Takes one step of the plan. Returns whether the step changed anything.
    async fn take(&self, step: &Step, object: Option<&Object<VmPool>>, pool: &Pool) -> Result<bool> {
        match (step, object) {
            (Step::Drain, _) => return Ok(self.ctx.store.drain_slots(pool.uid).await?),
            (Step::Claim, _) => return Ok(self.ctx.store.claim_slots(pool).await?),
            (Step::DropDrained, _) => return Ok(self.ctx.store.drop_clean_slots(pool.uid).await?),
            (Step::RetireSpares { keep }, _) => return Ok(self.ctx.store.retire_spares(pool, *keep).await?),
            (Step::SetFinalizer(wanted), Some(object)) => return self.set_finalizer(object, *wanted).await,
            (Step::SetFinalizer(_), None) => return Ok(false),
            (Step::Save, _) => {
                self.ctx.fleet.operations.resize(pool);
                self.ctx.store.save_pool(pool).await?;
            }
            (Step::Abandon, _) => {
                let left = self.ctx.store.abandon(pool).await?;
                if !left.is_empty() {
                    let note = format!("VMs may remain on the vmids {left:?}");
                    self.ctx.reporter.warn_of_pool(pool, Notice::Abandoned, &note);
                }
            }
            (Step::Forget, _) => {
                self.ctx.store.forget_pool(pool.uid).await?;
                self.ctx.metrics.forget_pool(&pool.name);
            }
        }
        Ok(true)
    }

    /// Returns whether a stored pool's VmPool still exists. It asks the API server, since the cache may be behind.
    async fn exists(&self, stored: Option<&Pool>) -> Result<bool> {
        let Some(pool) = stored.filter(|pool| !pool.deleting) else { return Ok(false) };
        let live = call(self.ctx.reporter.pool_api().get_metadata_opt(&pool.name)).await?;
        Ok(live.is_some_and(|live| kubernetes::uid(&live) == Some(pool.uid)))
    }

    async fn spec<'a>(&self, uid: Uuid, object: Option<&'a Object<VmPool>>) -> Result<Spec<'a>> {
        let pool = match object.map(|object| &object.0) {
            None => return Ok(Spec::Gone),
            Some(Err(invalid)) => return Ok(Spec::Unreadable(&invalid.error)),
            Some(Ok(pool)) => pool,
        };
        let Some(mut survey) = self.surveyor.result(uid, &pool.spec) else { return Ok(Spec::Unsurveyed(pool)) };
        let namespaces = self.namespaces(&pool.spec).unwrap_or_else(|fault| {
            survey.fault = Some(fault);
            Some(Vec::new())
        });
        if pool.meta().deletion_timestamp.is_none() {
            survey.fault = self.overlap(uid, &pool.spec).await?.or(self.intrusion(pool)).or(survey.fault);
        }
        let givers =
            pool.spec.vmid_range.take_from.iter().map(|name| (name.clone(), self.withheld(uid, &pool.spec, name)));
        Ok(Spec::Surveyed { pool, survey, namespaces, givers: givers.collect() })
    }

    /// Returns the part of the taker's range that the pool `giver`, named in its `takeFrom`, has yet to drop.
    fn withheld(&self, taker: Uuid, spec: &VmPoolSpec, giver: &str) -> Option<VmidRange> {
        let mut others = self.ctx.objects.pools.all().into_iter().filter(|(uid, _)| *uid != taker);
        let (_, giver) =
            others.find(|(_, pool)| pool.name_any() == giver && pool.meta().deletion_timestamp.is_none())?;
        giver.0.as_ref().ok()?.spec.vmids().shared_with(spec.vmids())
    }

    /// Returns the names of the namespaces that a pool selects, or `None` if it selects all.
    fn namespaces(&self, spec: &VmPoolSpec) -> Result<Option<Vec<String>>, Fault> {
        let selector = Selector::try_from(spec.namespace_selector.clone().unwrap_or_default());
        let selector =
            selector.map_err(|e| Fault::new(PoolFault::InvalidSpec, format!("correct spec.namespaceSelector: {e}")))?;
        Ok((!selector.selects_all()).then(|| {
            let all = self.ctx.objects.namespaces.all();
            let selected = all.into_iter().filter(|(_, namespace)| selector.matches(namespace.labels()));
            let mut names: Vec<String> = selected.map(|(_, namespace)| namespace.name_any()).collect();
            names.sort();
            names
        }))
    }

    /// Finds another pool on this one's private bridge. Admission does not see one that is being deleted, and may still have VMs.
    fn intrusion(&self, pool: &VmPool) -> Option<Fault> {
        let claim = |pool: &VmPool| Claim::of(&pool.name_any(), &pool.spec);
        let own = Some(claim(pool)).filter(|own| own.private_bridge.is_some())?;
        let fault = self
            .ctx
            .objects
            .pools
            .all()
            .iter()
            .find_map(|(_, other)| own.intrusion_by(&claim(other.0.as_ref().ok()?)))?;
        Some(Fault::new(PoolFault::NotIsolated, fault))
    }

    /// Finds an overlap of ranges that got past admission. Slots that their pool is about to give up do not count.
    async fn overlap(&self, uid: Uuid, spec: &VmPoolSpec) -> Result<Option<Fault>> {
        let range = &spec.vmid_range;
        Ok(self.ctx.store.overlapping_pools(uid, range.min, range.max).await?.iter().find_map(|other_pool| {
            let cached = self.ctx.objects.pools.get(other_pool.uid);
            let object = cached.filter(|object| object.meta().deletion_timestamp.is_none())?;
            let claimed = VmidRange { min: other_pool.min, max: other_pool.max };
            let shared = object.0.as_ref().map_or(Some(claimed), |pool| pool.spec.vmids().shared_with(claimed))?;
            let message = format!("vmids {shared} belong to pool \"{}\"; change spec.vmidRange", object.name_any());
            (!range.take_from.contains(&object.name_any())).then(|| Fault::new(PoolFault::RangeOverlap, message))
        }))
    }

    /// Wakes the waiting jobs whose status may no longer say why they wait.
    async fn wake_waiting_jobs(&self, pool: &Pool, memo: &mut Memo) -> Result<()> {
        let wait_reasons = self.ctx.limits.wait_reasons(pool.uid);
        let pool_differs = memo.announced.as_ref().is_none_or(|(known, _)| plan::concerns_waiting_jobs(known, pool));
        if pool_differs || memo.announced.as_ref().is_some_and(|(_, known)| wait_reasons.is_news_after(known)) {
            let shows_it = |job: Uuid| {
                let object = self.ctx.objects.jobs.get(job)?;
                let limit = wait_reasons.for_namespace(object.meta().namespace.as_deref()?)?;
                Some(object.0.as_ref().ok()?.status.as_ref()?.reason.as_deref()? == limit.wait().name())
            };
            // A job whose task is running may be about to write an earlier limit.
            let knows = |job| !pool_differs && shows_it(job) == Some(true) && !self.ctx.wakeups.jobs.is_running(job);
            for job in self.ctx.store.waiting_jobs(&pool.name).await?.into_iter().filter(|job| !knows(*job)) {
                self.ctx.wakeups.jobs.wake_in(Lane::Routine, job);
            }
        }
        memo.announced = Some((pool.clone(), wait_reasons));
        Ok(())
    }

    /// Adds or removes the finalizer. Returns whether another pass is needed at once, which it never is after a
    /// removal. A removal also succeeds if the pool is gone and the cache has yet to hear of that.
    async fn set_finalizer(&self, object: &Object<VmPool>, wanted: bool) -> Result<bool> {
        let others = object.finalizers().iter().map(String::as_str).filter(|finalizer| *finalizer != FINALIZER);
        let finalizers: Vec<&str> = others.chain(wanted.then_some(FINALIZER)).collect();
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": finalizers}}));
        self.ctx.reporter.may_write()?;
        match call(self.ctx.reporter.pool_api().patch(&object.name_any(), &Default::default(), &patch)).await {
            Err(error) if !wanted && code(&error) == Some(404) => Ok(false),
            written => Ok(self.ctx.objects.pools.written(written?) && wanted),
        }
    }

    /// Writes the status at most once a second. Returns how long a change has to wait for that.
    async fn report(&self, object: &Object<VmPool>, facts: &Facts, memo: &mut Memo) -> Result<Option<Duration>> {
        if facts.pool.deleting && facts.counts.slots + facts.counts.draining + facts.counts.discs == 0 {
            return Ok(None);
        }
        let remembered = memo.written.as_ref().map(|(_, status)| status);
        let previous = object.0.as_ref().map_or(remembered, |pool| pool.status.as_ref()).cloned().unwrap_or_default();
        let status = facts.status(&previous, object.meta().generation.unwrap_or_default(), Timestamp::now());
        self.ctx.metrics.pool(&object.name_any(), &status, &facts.counts, facts.at_max);
        if status == previous {
            return Ok(None);
        }
        if let Some(pause) = memo.written.as_ref().and_then(|(at, _)| REPORT_INTERVAL.checked_sub(at.elapsed())) {
            return Ok(Some(pause));
        }
        let written = self.ctx.reporter.write_status(self.ctx.reporter.pool_api(), object, &status).await?;
        let has_news = written.is_some_and(|written| self.ctx.objects.pools.written(written));
        for kind in ["Stalled", "Degraded"] {
            let was = holding(&previous.conditions, kind).map(|condition| &condition.reason);
            if let Some(new) = holding(&status.conditions, kind).filter(|condition| Some(&condition.reason) != was) {
                self.ctx.reporter.warn::<VmPool>(object.meta(), &new.reason, &new.message);
            }
        }
        memo.written = Some((Instant::now(), status));
        Ok(has_news.then_some(Duration::ZERO))
    }
}
