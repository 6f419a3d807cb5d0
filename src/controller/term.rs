//! One term of leadership: the loops are built around one context, and run until the term ends.

use super::context::{Context, Timers};
use super::garbage::GarbageCollector;
use super::schedule::Scheduler;
use super::{job, pool, screenshots, vm};
use crate::api::job::Phase;
use crate::file_store::FileStore;
use crate::fleet::connections::{Connections, LastRead};
use crate::fleet::{Fleet, budget::Budget, health::Health};
use crate::namespaces::Namespaces;
use crate::runtime::leadership::{ApiServerProbe, WriteDeadline};
use crate::runtime::metrics::Metrics;
use crate::runtime::objects::Objects;
use crate::runtime::queue::{Lane, Next};
use crate::runtime::reporter::Reporter;
use crate::runtime::wakeups::Wakeups;
use crate::store::{self, Database, leader::Term};
use anyhow::Result;
use kube::Api;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::SetOnce;
use tokio::time::sleep;
use tracing::{Instrument, field::Empty};
use uuid::Uuid;

/// A resync looks at only so many of the jobs that wait, picked at random, since there can be a hundred thousand.
const WAITING_JOBS_PER_RESYNC: usize = 16;

/// What a controller has from start to exit, leader or not.
pub struct Controller {
    pub kube: kube::Client,
    pub database: Database,
    pub metrics: Arc<Metrics>,
    pub api_server: Arc<ApiServerProbe>,
    pub file_store: FileStore,
    pub namespaces: Namespaces,
    pub commands: Arc<job::CommandMemory>,
    pub secrets: LastRead,
    /// The access API's calls to guests take from this too.
    pub budget: Arc<Budget>,
    /// The namespace of the pools' Secrets.
    pub namespace: String,
    pub timers: Timers,
    pub retention_days: i32,
}

/// The tasks of a leader that belong to no one loop.
struct Housekeeping<'a> {
    controller: &'a Controller,
    ctx: &'a Context,
    garbage: &'a GarbageCollector,
}

impl Controller {
    fn context(&self, term: Term, write_deadline: Arc<WriteDeadline>) -> Context {
        let (Self { kube, metrics, namespace, secrets, .. }, resync) = (self, self.timers.resync);
        let objects = Arc::new(Objects::default());
        let wakeups = Arc::new(Wakeups::new(resync, objects.clone(), metrics.clone()));
        let listener = wakeups.clone();
        let connections =
            Connections::new(kube.clone(), namespace, resync * 3, write_deadline.clone(), secrets.clone());
        Context {
            store: self.database.leader(term, move |change| listener.changed(change)),
            file_store: self.file_store.clone(),
            fleet: Fleet {
                installation: term.installation,
                connections,
                budget: self.budget.clone(),
                operations: Default::default(),
                health: Health::new(resync),
                forecasts: Default::default(),
                boots: Default::default(),
            },
            objects,
            wakeups,
            reporter: Reporter { kube: kube.clone(), write_deadline },
            metrics: metrics.clone(),
            limits: Default::default(),
            orders: Default::default(),
            timers: self.timers,
        }
    }

    /// Runs the loops. Returns when `stop` is set, or with the error that ends the term.
    pub async fn lead(&self, term: Term, write_deadline: Arc<WriteDeadline>, stop: &SetOnce<()>) -> Result<()> {
        let mut listener = self.database.listen().await?;
        self.namespaces.bind_migrated().await?;
        let ctx = Arc::new(self.context(term, write_deadline));
        let Context { objects, wakeups, .. } = &*ctx;
        let surveyor = Arc::new(pool::Surveyor { ctx: ctx.clone(), results: Default::default() });
        let (memos, claiming, stamped, unreported, failures) = Default::default();
        let pools = Arc::new(pool::Reconciler { ctx: ctx.clone(), surveyor: surveyor.clone(), memos, claiming });
        let (commands, api_server, namespaces) =
            (self.commands.clone(), self.api_server.clone(), self.namespaces.clone());
        let jobs = Arc::new(job::Reconciler {
            ctx: ctx.clone(),
            commands,
            api_server,
            namespaces,
            stamped,
            unreported,
            failures,
        });
        let driver = Arc::new(vm::Driver { ctx: ctx.clone() });
        let garbage = Arc::new(GarbageCollector { ctx: ctx.clone() });
        let this = Housekeeping { controller: self, ctx: &ctx, garbage: &garbage };

        // The file store is checked first, so that no job is wrongly told that there is none.
        // The check has a timeout, since a slow file store must not delay the jobs that do not need it.
        let _ = tokio::time::timeout(Duration::from_secs(2), garbage.check_file_store()).await;
        let pool_loops = async {
            tokio::join!(objects.pools.listed(), objects.namespaces.listed());
            tokio::join!(
                wakeups.pools.run(|uid, _| this.traced("pool", pools.clone().reconcile(uid))),
                wakeups.surveys.run(|uid, _| this.traced("survey", surveyor.clone().survey(uid))),
                this.schedule(Scheduler::new(ctx.clone())),
            )
        };
        let vm_loop = wakeups.vms.run(|vmid, failures| this.traced("vm", driver.clone().drive(vmid, failures)));
        let disc_loop =
            wakeups.discs.run(|id, failures| this.traced("disc", garbage.clone().delete_disc(id, failures)));
        let screenshot_loop =
            wakeups.screenshots.run(|job, _| this.traced("camera", screenshots::follow(ctx.clone(), job)));
        let job_loop = async {
            objects.jobs.listed().await;
            wakeups.jobs.run(|uid, _| this.traced("job", jobs.clone().reconcile(uid))).await;
        };
        let housekeeping =
            async { tokio::join!(this.watch(), this.resync(), this.prune(), this.erase(), this.watch_file_store()) };
        let external_writers = async {
            loop {
                wakeups.notified(listener.next().await?);
            }
        };
        // Running job passes get time to end, since a pid or result on its way to the database cannot be had again.
        let wind_down = async {
            stop.wait().await;
            wakeups.jobs.close();
            sleep(Duration::from_secs(5)).await;
        };
        tokio::select! {
            lost = external_writers => lost,
            lost = this.run_lease_clock() => lost,
            () = job_loop => Ok(()),
            () = wind_down => Ok(()),
            _ = async { tokio::join!(housekeeping, pool_loops, vm_loop, disc_loop, screenshot_loop) } => Ok(()),
        }
    }
}

impl Housekeeping<'_> {
    /// Counts one pass of a loop in the metrics, and gives the pass a span in which to record its job, pool and vmid.
    fn traced<F: Future<Output = Result<Next>>>(
        &self,
        name: &'static str,
        work: F,
    ) -> impl Future<Output = Result<Next>> + use<F> {
        let metrics = self.controller.metrics.clone();
        let pass = async move {
            let next = work.await;
            metrics.reconciled(name, next.is_ok());
            next.inspect_err(|error| tracing::warn!("will retry: {error:#}"))
        };
        pass.instrument(tracing::warn_span!("reconcile", "loop" = name, job = Empty, pool = Empty, vmid = Empty))
    }

    async fn schedule(&self, mut scheduler: Scheduler) {
        let (resync, mut failures) = (self.ctx.timers.resync, 0);
        loop {
            let began = Instant::now();
            let next = self.traced("schedule", scheduler.pass()).await;
            failures = if next.is_ok() { 0 } else { failures + 1 };
            match next {
                Ok(Next::Again) => {}
                Ok(Next::After(delay)) => scheduler.wait(delay.min(resync), began.elapsed()).await,
                Ok(Next::Idle) => scheduler.wait(resync, began.elapsed()).await,
                Err(_) => sleep(crate::model::timing::backoff(failures, resync)).await,
            }
        }
    }

    /// Keeps the caches up to date, and wakes the loops that each change concerns.
    async fn watch(&self) {
        let (Objects { pools, jobs, namespaces }, kube, wakeups) =
            (&*self.ctx.objects, &self.controller.kube, &self.ctx.wakeups);
        tokio::join!(
            pools.follow(Api::all(kube.clone()), |changed| changed
                .into_iter()
                .for_each(|(uid, _)| wakeups.pools.wake(uid))),
            jobs.follow(Api::all(kube.clone()), |changed| wakeups.jobs_changed(changed)),
            namespaces.follow(Api::all(kube.clone()), |_| wakeups.all_pools()),
        );
    }

    /// Runs the clock by which leases go stale, for as long as both Kubernetes and the database can show heartbeats.
    /// It ends the term if the database has become read-only, since every loop would fail without end.
    async fn run_lease_clock(&self) -> Result<()> {
        let mut after_outage = true;
        loop {
            let tick = async {
                self.controller.api_server.probe().await?;
                // An API server that has restarted answers calls for some time before it serves watches,
                // and a worker that watches cannot yet know that it has a VM.
                let is_outage = after_outage || !self.ctx.objects.jobs.is_watching();
                anyhow::Ok(self.ctx.store.tick(is_outage, Duration::from_secs(2)).await?)
            };
            let due = match tick.await {
                Err(error) if error.downcast_ref().is_some_and(store::Error::is_read_only) => return Err(error),
                due => due,
            };
            after_outage = due.is_err();
            due.into_iter().flatten().for_each(|uid| self.ctx.wakeups.pools.wake(uid));
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Covers lost wake-ups, and finds the pools and jobs that vanished while nobody watched.
    async fn resync(&self) {
        loop {
            if let Err(error) = async { self.resync_pools().await.and(self.resync_jobs().await) }.await {
                tracing::warn!("cannot resync: {error:#}");
            }
            sleep(self.ctx.timers.resync).await;
        }
    }

    async fn resync_pools(&self) -> Result<()> {
        for vmid in self.ctx.store.unsettled_slots().await? {
            self.ctx.wakeups.vms.wake_if_idle(Lane::Urgent, vmid);
        }
        for unused in self.ctx.store.unused_discs(None).await? {
            self.ctx.wakeups.discs.wake_if_idle(Lane::Routine, unused.disc.id);
        }
        let cached = self.ctx.objects.pools.all().into_iter().map(|(uid, _)| uid);
        for uid in self.ctx.store.pool_uids().await?.into_iter().chain(cached) {
            self.ctx.wakeups.pools.wake_if_idle(Lane::Urgent, uid);
            self.ctx.wakeups.surveys.wake_if_idle(Lane::Urgent, uid);
        }
        Ok(())
    }

    async fn resync_jobs(&self) -> Result<()> {
        self.ctx.objects.jobs.listed().await;
        let mut open: HashMap<Uuid, bool> = self.ctx.store.open_jobs().await?.into_iter().collect();
        let wake = |uid| self.ctx.wakeups.jobs.wake_unless_due(Lane::Routine, uid);
        let (mut without_pool, mut waiting) = (0, Vec::new());
        for (uid, job) in self.ctx.objects.jobs.all() {
            without_pool += i64::from(job.lacks_pool);
            match open.remove(&uid) {
                Some(_) if !job.is_readable => {}
                Some(true) if job.phase == Some(Phase::Queued) => waiting.push(uid),
                None if job.is_over => {}
                _ => wake(uid),
            }
        }
        self.controller.metrics.jobs_without_pool.set(without_pool);
        fastrand::choose_multiple(waiting, WAITING_JOBS_PER_RESYNC).into_iter().for_each(wake);
        // The jobs that are left have vanished from Kubernetes.
        open.into_keys().for_each(wake);
        Ok(())
    }

    async fn watch_file_store(&self) {
        loop {
            sleep(self.ctx.timers.resync).await;
            if let Err(error) = self.garbage.check_file_store().await {
                tracing::warn!("cannot check the file store: {error:#}");
            }
        }
    }

    async fn erase(&self) {
        self.ctx.objects.jobs.listed().await;
        loop {
            let erased = self
                .garbage
                .erase_samples()
                .await
                .inspect_err(|error| tracing::warn!("cannot erase a sample yet: {error:#}"));
            let pause = if matches!(erased, Ok(true)) { Duration::from_millis(500) } else { self.ctx.timers.resync };
            let _ = tokio::time::timeout(pause, self.ctx.wakeups.erasures.notified()).await;
        }
    }

    async fn prune(&self) {
        loop {
            let prune = async {
                let pruned =
                    self.ctx.store.prune(self.controller.retention_days, &self.ctx.objects.job_uids().await).await?;
                anyhow::Ok(pruned | self.garbage.remove_unused_files().await?)
            };
            let more = prune.await.inspect_err(|error| tracing::warn!("cannot prune: {error:#}")).unwrap_or(false);
            sleep(if more { Duration::from_secs(1) } else { self.ctx.timers.resync * 60 }).await;
        }
    }
}
