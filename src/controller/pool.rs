//! The pool reconciler: reaps, then keeps a pool's stored spec, slots, warm VMs and status in line with its VmPool.

mod plan;
mod reap;
pub mod survey;
mod sweep;

use super::cache::Object;
use super::connections::Unusable;
use super::context::Context;
use super::lock;
use super::queue::Next;
use crate::api::conditions::holding;
use crate::api::pool::{ABANDON, FINALIZER, VmPool, VmPoolSpec, VmPoolStatus, VmidRange};
use crate::kubernetes::{self, call, code};
use crate::store::pools::{Counts, Pool};
use anyhow::Result;
use jiff::Timestamp;
use kube::api::Patch;
use kube::core::{Selector, SelectorExt};
use kube::{Resource, ResourceExt};
use serde_json::json;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use survey::{Fault, Inputs, Survey};
use uuid::Uuid;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub struct Reconciler {
    ctx: Arc<Context>,
    surveys: Mutex<HashMap<Uuid, (Inputs, Survey)>>,
    memos: Mutex<HashMap<Uuid, Memo>>,
    /// Held from looking for rivals until the slots are claimed.
    claiming: tokio::sync::Mutex<()>,
}

/// Spares repeated work. Losing it is harmless.
#[derive(Clone, Default)]
struct Memo {
    superseded: i64,
    /// The pool as its waiting jobs were last told of it.
    announced: Option<Pool>,
    /// The slots may not match the range.
    misfit: bool,
    counted_at: Option<Instant>,
    /// What the last count showed, for the pool's jobs to say too.
    standstill: Option<&'static str>,
    status: Option<VmPoolStatus>,
}

impl Reconciler {
    pub fn new(ctx: Arc<Context>) -> Self {
        Self { ctx, surveys: Mutex::default(), memos: Mutex::default(), claiming: Default::default() }
    }

    pub async fn reconcile(&self, uid: Uuid) -> Next {
        let mut memo = lock(&self.memos).get(&uid).cloned().unwrap_or_default();
        let next = self.pass(uid, &mut memo).await;
        if self.ctx.pools.get(uid).is_none() && matches!(next, Ok(None)) {
            lock(&self.memos).remove(&uid);
            lock(&self.surveys).remove(&uid);
        } else {
            lock(&self.memos).insert(uid, memo);
        }
        next
    }

    async fn pass(&self, uid: Uuid, memo: &mut Memo) -> Next {
        let Context { store, .. } = &*self.ctx;
        let stored = store.pool(uid).await?;
        if let Some(pool) = &stored {
            reap::reap(&self.ctx, pool).await?;
        }
        let object = self.ctx.pools.get(uid);
        if object.is_none() && self.exists(stored.as_ref()).await? {
            return Ok(Some(REPORT_INTERVAL));
        }
        let generation = object.as_ref().map_or(i64::MAX, |object| object.meta().generation.unwrap_or_default());
        if memo.superseded < generation {
            store.supersede_reservations(uid, generation).await?;
            memo.superseded = generation;
        }
        let deleting = object.as_ref().is_none_or(|object| object.meta().deletion_timestamp.is_some());
        if let Some(object) = object.as_ref().filter(|_| !deleting || stored.is_none()) {
            self.set_finalizer(object, !deleting).await?;
        }
        if deleting && stored.is_none() {
            return Ok(None);
        }

        let claiming = self.claiming.lock().await;
        let (wanted, survey) = self.wanted(uid, object.as_ref(), stored.as_ref()).await?;
        let Some(pool) = wanted.map(|pool| Pool { deleting, trouble: memo.standstill.map(Into::into), ..pool }) else {
            drop(claiming);
            if let Some((object, survey)) = object.zip(survey) {
                self.report(&object, &Pool::default(), &Counts::default(), &survey, memo).await?;
            }
            return Ok(None);
        };
        if stored.as_ref() != Some(&pool) {
            memo.misfit |= stored.is_none_or(|old| {
                (old.vmid_min, old.vmid_max, old.deleting) != (pool.vmid_min, pool.vmid_max, deleting)
            });
            store.save_pool(&pool).await?;
        }
        if memo.misfit {
            store.drain_slots(uid).await?;
            if plan::may_claim(&pool) && store.claim_slots(&pool).await? {
                self.ctx.survey_queue.wake(uid);
            }
        }
        drop(claiming);

        if deleting
            && object
                .as_ref()
                .and_then(|o| o.annotations().get(ABANDON))
                .is_some_and(|v| v.trim().eq_ignore_ascii_case("true"))
        {
            self.abandon(&pool).await?;
        }
        self.serve(&pool, object.as_ref().and_then(|object| Some(object.0.as_ref().ok()?.spec.warm)), memo).await?;
        if deleting && store.forget_pool(uid).await? {
            self.ctx.controller.metrics.forget_pool(&pool.name);
            return Ok(Some(Duration::ZERO));
        }

        if let Some(pause) = memo.counted_at.and_then(|at| REPORT_INTERVAL.checked_sub(at.elapsed())) {
            return Ok(Some(pause));
        }
        let counts = store.count(uid).await?;
        memo.misfit = counts.misplaced > 0 || (plan::may_claim(&pool) && counts.slots != plan::range(&pool).size());
        if let Some((object, survey)) = object.zip(survey) {
            self.report(&object, &pool, &counts, &survey, memo).await?;
        }
        memo.counted_at = Some(Instant::now());
        if pool.trouble.as_deref() != memo.standstill {
            return Ok(Some(Duration::ZERO));
        }
        Ok((memo.misfit || deleting || pool.trouble.is_some()).then_some(REPORT_INTERVAL))
    }

    /// Asks the API server, since the cache may be behind.
    async fn exists(&self, stored: Option<&Pool>) -> Result<bool> {
        let Some(pool) = stored.filter(|pool| !pool.deleting) else { return Ok(false) };
        let live = call(self.ctx.pool_api().get_metadata_opt(&pool.name)).await?;
        Ok(live.is_some_and(|live| kubernetes::uid(&live) == Some(pool.uid)))
    }

    /// What should be stored, and what there is to report. A new template is in force only once it has been surveyed.
    async fn wanted(
        &self,
        uid: Uuid,
        object: Option<&Object<VmPool>>,
        stored: Option<&Pool>,
    ) -> Result<(Option<Pool>, Option<Survey>)> {
        let pool = match object.map(|object| &object.0) {
            None => return Ok((stored.cloned(), None)),
            Some(Ok(pool)) => pool,
            Some(Err(invalid)) => {
                let survey = Survey::from(Fault::stalled(
                    "InvalidSpec",
                    format!("cannot read this pool ({}); correct it", invalid.error),
                ));
                let pool = stored.map(|pool| Pool { not_ready: Some("InvalidSpec".into()), ..pool.clone() });
                return Ok((pool, Some(survey)));
            }
        };
        let surveyed = lock(&self.surveys).get(&uid).filter(|(inputs, _)| *inputs == Inputs::of(&pool.spec)).cloned();
        let Some((_, mut survey)) = surveyed else {
            self.ctx.survey_queue.wake_if_idle(super::queue::Lane::Urgent, uid);
            return Ok((stored.cloned(), None));
        };
        let namespaces = self.namespaces(&pool.spec).unwrap_or_else(|fault| {
            survey.fault = Some(fault);
            Some(Vec::new())
        });
        if pool.meta().deletion_timestamp.is_none() {
            survey.fault = self.overlap(uid, pool.spec.vmid_range).await?.or(survey.fault);
        }
        Ok((Some(plan::record(uid, pool, &survey, namespaces)), Some(survey)))
    }

    fn namespaces(&self, spec: &VmPoolSpec) -> Result<Option<Vec<String>>, Fault> {
        let selector = Selector::try_from(spec.namespace_selector.clone().unwrap_or_default());
        let selector =
            selector.map_err(|e| Fault::stalled("InvalidSpec", format!("correct spec.namespaceSelector: {e}")))?;
        Ok((!selector.selects_all()).then(|| {
            let selected =
                self.ctx.namespaces.all().into_iter().filter(|(_, namespace)| selector.matches(namespace.labels()));
            let mut names: Vec<String> = selected.map(|(_, namespace)| namespace.name_any()).collect();
            names.sort();
            names
        }))
    }

    /// An overlap that got past admission. Slots that their pool is about to give up are simply waited for.
    async fn overlap(&self, uid: Uuid, range: VmidRange) -> Result<Option<Fault>> {
        Ok(self.ctx.store.rivals(uid, range.min, range.max).await?.iter().find_map(|rival| {
            let object = self.ctx.pools.get(rival.uid).filter(|object| object.meta().deletion_timestamp.is_none())?;
            let held = VmidRange { min: rival.min, max: rival.max };
            let shared = object.0.as_ref().map_or(Some(held), |pool| pool.spec.vmid_range.shared_with(held))?;
            let message = format!("vmids {shared} belong to pool \"{}\"; change spec.vmidRange", object.name_any());
            Some(Fault::stalled(plan::OVERLAP, message))
        }))
    }

    /// Waiting jobs are served before warm VMs are asked for.
    async fn serve(&self, pool: &Pool, warm: Option<i32>, memo: &mut Memo) -> Result<()> {
        let Context { store, vm_queue, job_queue, .. } = &*self.ctx;
        if store.drop_clean_slots(pool.uid).await? {
            self.ctx.wake_pools();
        }
        self.ctx.grant(&pool.name, None).await?;
        if memo.announced.as_ref().is_none_or(|announced| plan::concerns_waiting_jobs(announced, pool)) {
            store
                .waiting_jobs(&pool.name)
                .await?
                .into_iter()
                .for_each(|uid| job_queue.wake_in(super::queue::Lane::Routine, uid));
            memo.announced = Some(pool.clone());
        }
        let warm = warm.filter(|_| !pool.paused && !pool.deleting).unwrap_or(0);
        store.retire_spares(pool, warm).await?.into_iter().for_each(|vmid| vm_queue.wake(vmid));
        if warm > 0 && pool.not_ready.is_none() {
            store.request_spares(pool, warm).await?.into_iter().for_each(|vmid| vm_queue.wake(vmid));
        }
        Ok(())
    }

    async fn abandon(&self, pool: &Pool) -> Result<()> {
        let (ended, left) = self.ctx.store.abandon(pool).await?;
        self.ctx.leases_ended(ended);
        if !left.is_empty() {
            self.ctx.warn_of_pool(pool, "Abandoned", &format!("VMs may remain on the vmids {left:?}"));
        }
        self.ctx.wake_pools();
        Ok(())
    }

    async fn set_finalizer(&self, object: &Object<VmPool>, wanted: bool) -> Result<()> {
        let mut finalizers = object.finalizers().to_vec();
        if finalizers.iter().any(|finalizer| finalizer == FINALIZER) == wanted {
            return Ok(());
        }
        finalizers.retain(|finalizer| finalizer != FINALIZER);
        finalizers.extend(wanted.then(|| FINALIZER.into()));
        let patch =
            Patch::Merge(json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": finalizers}}));
        self.ctx.may_write()?;
        match call(self.ctx.pool_api().patch(&object.name_any(), &Default::default(), &patch)).await {
            Err(error) if !wanted && code(&error) == Some(404) => {}
            written => _ = self.ctx.pools.written(written?),
        }
        self.ctx.wake_pool_named(&object.name_any());
        Ok(())
    }

    async fn report(
        &self,
        object: &Object<VmPool>,
        pool: &Pool,
        counts: &Counts,
        survey: &Survey,
        memo: &mut Memo,
    ) -> Result<()> {
        let previous =
            object.0.as_ref().map_or(memo.status.as_ref(), |pool| pool.status.as_ref()).cloned().unwrap_or_default();
        let generation = object.meta().generation.unwrap_or_default();
        let nodes: Vec<&str> = pool.recipe.sources.iter().map(|source| &*source.node).collect();
        let trouble = self.ctx.health.trouble(pool.uid, &nodes);
        memo.standstill = plan::standstill(counts, trouble.as_ref()).map(|fault| fault.reason);
        let status = plan::status(&previous, generation, pool, counts, survey, trouble.as_ref(), Timestamp::now());
        let holds = |kind: &str| holding(&status.conditions, kind).is_some();
        self.ctx.controller.metrics.pool(&object.name_any(), status.capacity, counts, holds);
        if status == previous {
            return Ok(());
        }
        let written = self.ctx.write_status(self.ctx.pool_api(), object, &status).await?;
        if written.is_some_and(|written| self.ctx.pools.written(written)) {
            self.ctx.wake_pool_named(&object.name_any());
        }
        for kind in ["Stalled", "Degraded"] {
            let was = holding(&previous.conditions, kind).map(|condition| &condition.reason);
            if let Some(new) = holding(&status.conditions, kind).filter(|condition| Some(&condition.reason) != was) {
                self.ctx.warn::<VmPool>(object.meta(), &new.reason, &new.message);
            }
        }
        memo.status = Some(status);
        Ok(())
    }

    /// Asks Proxmox what the pool needs to know. It has its own queue, so that a slow Proxmox delays no reaping.
    pub async fn survey(self: Arc<Self>, uid: Uuid) -> Next {
        let Some(object) = self.ctx.pools.get(uid) else { return Ok(None) };
        let Ok(pool) = &object.0 else { return Ok(None) };
        let inputs = Inputs::of(&pool.spec);
        let (survey, seen) = match self.ctx.proxmox.reload(&inputs.secret).await {
            Err(error @ Unusable::Unread(_)) => return Err(error.into()),
            Err(error @ Unusable::Missing { .. }) => (Fault::stalled("SecretMissing", error.to_string()).into(), None),
            Err(error @ Unusable::Invalid { .. }) => (Fault::stalled("SecretInvalid", error.to_string()).into(), None),
            Ok(connection) => {
                let (survey, inventory) = survey::survey(&connection.client, &inputs).await;
                (survey, inventory.map(|inventory| (connection, inventory)))
            }
        };
        let surveyed = (inputs, survey);
        if lock(&self.surveys).insert(uid, surveyed.clone()).as_ref() != Some(&surveyed) {
            self.ctx.pool_queue.wake(uid);
        }
        if let Some((connection, inventory)) = seen
            && let Some(stored) = self.ctx.store.pool(uid).await?
        {
            sweep::sweep(&self.ctx, &stored, &connection, &inventory).await?;
        }
        let inputs_now = self.ctx.pools.get(uid).and_then(|object| Some(Inputs::of(&object.0.as_ref().ok()?.spec)));
        Ok(inputs_now.filter(|now| *now != surveyed.0).map(|_| Duration::ZERO))
    }
}
