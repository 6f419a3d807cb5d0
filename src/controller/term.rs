//! One term of leadership: the loops are built, each with what it uses, and run until the term ends.

use super::camera::Photographer;
use super::discards::Discards;
use super::janitor::Janitor;
use super::schedule::Scheduler;
use super::{job, pool, vm};
use crate::api::job::Phase;
use crate::fleet::{
    Fleet,
    connections::{Connections, LastRead},
    health::Health,
};
use crate::library::Library;
use crate::namespaces::Namespaces;
use crate::runtime::leadership::{Mandate, Reach};
use crate::runtime::metrics::Metrics;
use crate::runtime::objects::Objects;
use crate::runtime::queue::{Lane, Next};
use crate::runtime::reporter::Reporter;
use crate::runtime::wakeups::Wakeups;
use crate::store::{self, Database, Leader, leader};
use anyhow::Result;
use kube::Api;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::SetOnce;
use tokio::time::sleep;
use tracing::{Instrument, field::Empty};
use uuid::Uuid;

/// What a controller has from start to exit, leader or not.
pub struct Controller {
    pub kube: kube::Client,
    pub database: Database,
    pub metrics: Arc<Metrics>,
    pub reach: Arc<Reach>,
    pub library: Library,
    pub namespaces: Namespaces,
    pub commands: Arc<job::Commands>,
    pub secrets: LastRead,
    /// Where the pools' Secrets are.
    pub namespace: String,
    pub resync: Duration,
    /// How long a clone whose reply was lost may take to appear.
    pub clone_settle: Duration,
    pub vmid_rest: Duration,
    pub retention_days: i32,
}

struct Term<'a> {
    controller: &'a Controller,
    store: Leader,
    objects: Arc<Objects>,
    wakeups: Arc<Wakeups>,
}

struct Loops {
    pools: Arc<pool::Reconciler>,
    surveyor: Arc<pool::Surveyor>,
    jobs: Arc<job::Reconciler>,
    driver: Arc<vm::Driver>,
    scheduler: Scheduler,
    janitor: Arc<Janitor>,
    photographer: Arc<Photographer>,
}

impl Controller {
    /// Returns when `stop` is set, or with the error that ends the term.
    pub async fn lead(&self, term: leader::Term, mandate: Arc<Mandate>, stop: &SetOnce<()>) -> Result<()> {
        let mut listener = self.database.listen().await?;
        self.namespaces.bind_migrated().await?;
        let objects = Arc::new(Objects::default());
        let wakeups = Arc::new(Wakeups::new(self.resync, objects.clone(), self.metrics.clone()));
        let told = wakeups.clone();
        let store = self.database.leader(term, move |change| told.changed(change));
        let this = Term { controller: self, store, objects, wakeups };
        let Loops { pools, surveyor, jobs, driver, scheduler, janitor, photographer } =
            this.loops(term.installation, mandate);
        let (objects, wakeups) = (&this.objects, &this.wakeups);

        // Before any job is told that there is no store. A slow store delays only the jobs that need it.
        let _ = tokio::time::timeout(Duration::from_secs(2), janitor.check_store()).await;
        let pool_loops = async {
            tokio::join!(objects.pools.listed(), objects.namespaces.listed());
            tokio::join!(
                wakeups.pools.run(|uid, _| this.account("pool", pools.clone().reconcile(uid))),
                wakeups.surveys.run(|uid, _| this.account("survey", surveyor.clone().survey(uid))),
                this.schedule(scheduler),
            )
        };
        let vm_loop = wakeups.vms.run(|vmid, failures| this.account("vm", driver.clone().drive(vmid, failures)));
        let disc_loop =
            wakeups.discs.run(|id, failures| this.account("disc", janitor.clone().delete_disc(id, failures)));
        let camera_loop = wakeups.cameras.run(|job, _| this.account("camera", photographer.clone().follow(job)));
        let job_loop = async {
            objects.jobs.listed().await;
            wakeups.jobs.run(|uid, _| this.account("job", jobs.clone().reconcile(uid))).await;
        };
        let other_writers = async {
            loop {
                wakeups.notified(listener.next().await?);
            }
        };
        // A command's pid or result that is on its way to the database cannot be had again.
        let wind_down = async {
            stop.wait().await;
            wakeups.jobs.close();
            sleep(Duration::from_secs(5)).await;
        };
        tokio::select! {
            lost = other_writers => lost,
            lost = this.keep_time() => lost,
            () = job_loop => Ok(()),
            () = wind_down => Ok(()),
            _ = async { tokio::join!(this.watch(), pool_loops, vm_loop, disc_loop, camera_loop, this.resync(), this.prune(&janitor), this.watch_store(&janitor)) } => Ok(()),
        }
    }
}

impl Term<'_> {
    fn loops(&self, installation: Uuid, mandate: Arc<Mandate>) -> Loops {
        let Self { controller, store, objects, wakeups } = self;
        let Controller { kube, metrics, resync, .. } = controller;
        let fleet = Arc::new(Fleet {
            installation,
            connections: Connections::new(
                kube.clone(),
                &controller.namespace,
                *resync * 3,
                mandate.clone(),
                controller.secrets.clone(),
            ),
            budget: Default::default(),
            operations: Default::default(),
            health: Health::new(*resync),
            forecasts: Default::default(),
        });
        let reporter = Reporter { kube: kube.clone(), mandate };
        let discards = Discards { store: store.clone(), fleet: fleet.clone(), reporter: reporter.clone() };
        let (orders, limits): (Arc<_>, Arc<_>) = Default::default();
        let surveyor = Arc::new(pool::Surveyor {
            store: store.clone(),
            fleet: fleet.clone(),
            objects: objects.clone(),
            wakeups: wakeups.clone(),
            reporter: reporter.clone(),
            resync: *resync,
            results: Default::default(),
        });
        let photographer = Arc::new(Photographer {
            store: store.clone(),
            fleet: fleet.clone(),
            objects: objects.clone(),
            library: controller.library.clone(),
        });
        Loops {
            scheduler: Scheduler::new(
                store.clone(),
                fleet.clone(),
                wakeups.clone(),
                Arc::clone(&orders),
                Arc::clone(&limits),
            ),
            pools: Arc::new(pool::Reconciler {
                store: store.clone(),
                fleet: fleet.clone(),
                objects: objects.clone(),
                wakeups: wakeups.clone(),
                reporter: reporter.clone(),
                metrics: metrics.clone(),
                limits: limits.clone(),
                surveyor: surveyor.clone(),
                memos: Default::default(),
                claiming: Default::default(),
            }),
            jobs: Arc::new(job::Reconciler {
                store: store.clone(),
                fleet: fleet.clone(),
                objects: objects.clone(),
                wakeups: wakeups.clone(),
                reporter: reporter.clone(),
                metrics: metrics.clone(),
                discards: discards.clone(),
                limits,
                commands: controller.commands.clone(),
                reach: controller.reach.clone(),
                library: controller.library.clone(),
                namespaces: controller.namespaces.clone(),
                photographer: photographer.clone(),
                stamped: Default::default(),
                setbacks: Default::default(),
            }),
            janitor: Arc::new(Janitor {
                store: store.clone(),
                fleet: fleet.clone(),
                objects: objects.clone(),
                reporter: reporter.clone(),
                library: controller.library.clone(),
                settle: controller.clone_settle,
            }),
            driver: Arc::new(vm::Driver {
                store: store.clone(),
                fleet,
                wakeups: wakeups.clone(),
                reporter,
                metrics: metrics.clone(),
                discards,
                orders,
                timers: vm::Timers {
                    resync: *resync,
                    clone_settle: controller.clone_settle,
                    vmid_rest: controller.vmid_rest,
                },
            }),
            surveyor,
            photographer,
        }
    }

    /// Counts a turn of a loop, and gives it a span, in which it records what it is about.
    fn account<F: Future<Output = Result<Next>>>(
        &self,
        name: &'static str,
        work: F,
    ) -> impl Future<Output = Result<Next>> + use<F> {
        let metrics = self.controller.metrics.clone();
        let turn = async move {
            let next = work.await;
            metrics.reconciled(name, next.is_ok());
            next.inspect_err(|error| tracing::warn!("will retry: {error:#}"))
        };
        turn.instrument(tracing::warn_span!("reconcile", "loop" = name, job = Empty, pool = Empty, vmid = Empty))
    }

    async fn schedule(&self, mut scheduler: Scheduler) {
        let (resync, mut failures) = (self.controller.resync, 0);
        loop {
            let next = self.account("schedule", scheduler.pass()).await;
            failures = if next.is_ok() { 0 } else { failures + 1 };
            match next {
                Ok(Next::Again) => {}
                Ok(Next::After(delay)) => scheduler.wait(delay.min(resync)).await,
                Ok(Next::Idle) => scheduler.wait(resync).await,
                Err(_) => sleep(crate::model::pace::backoff(failures, resync)).await,
            }
        }
    }

    async fn watch(&self) {
        let (Objects { pools, jobs, namespaces }, kube, wakeups) =
            (&*self.objects, &self.controller.kube, &self.wakeups);
        tokio::join!(
            pools.follow(Api::all(kube.clone()), |changed| changed
                .into_iter()
                .for_each(|(uid, _)| wakeups.pools.wake(uid))),
            jobs.follow(Api::all(kube.clone()), |changed| wakeups.jobs_changed(changed)),
            namespaces.follow(Api::all(kube.clone()), |_| wakeups.all_pools()),
        );
    }

    /// Runs the clock by which leases go stale, for as long as heartbeats can be seen in both places.
    /// It ends the term if the database has become read-only, since every loop would fail without end.
    async fn keep_time(&self) -> Result<()> {
        let mut after_outage = true;
        loop {
            let tick = async {
                self.controller.reach.probe().await?;
                // An API server that has restarted answers calls for some time before it serves watches,
                // and a worker that watches cannot yet know that it has a VM.
                let was_deaf = after_outage || !self.objects.jobs.is_watching();
                anyhow::Ok(self.store.tick(was_deaf, Duration::from_secs(2)).await?)
            };
            let due = match tick.await {
                Err(error) if error.downcast_ref().is_some_and(store::Error::is_read_only) => return Err(error),
                due => due,
            };
            after_outage = due.is_err();
            due.into_iter().flatten().for_each(|uid| self.wakeups.pools.wake(uid));
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Covers lost wake-ups, and finds the pools and jobs that vanished while nobody watched.
    async fn resync(&self) {
        loop {
            if let Err(error) = async { self.resync_pools().await.and(self.resync_jobs().await) }.await {
                tracing::warn!("cannot resync: {error:#}");
            }
            sleep(self.controller.resync).await;
        }
    }

    async fn resync_pools(&self) -> Result<()> {
        for vmid in self.store.unsettled_slots().await? {
            self.wakeups.vms.wake_if_idle(Lane::Urgent, vmid);
        }
        for spent in self.store.spent_discs(None).await? {
            self.wakeups.discs.wake_if_idle(Lane::Routine, spent.disc.id);
        }
        let cached = self.objects.pools.all().into_iter().map(|(uid, _)| uid);
        for uid in self.store.pool_uids().await?.into_iter().chain(cached) {
            self.wakeups.pools.wake_if_idle(Lane::Urgent, uid);
            self.wakeups.surveys.wake_if_idle(Lane::Urgent, uid);
        }
        Ok(())
    }

    async fn resync_jobs(&self) -> Result<()> {
        self.objects.jobs.listed().await;
        let mut open: HashMap<Uuid, bool> = self.store.open_jobs().await?.into_iter().collect();
        let mut without_pool = 0;
        for (uid, job) in self.objects.jobs.all() {
            without_pool += i64::from(job.lacks_pool);
            let settled = match open.remove(&uid) {
                Some(only_waits) => !job.is_readable || (only_waits && job.phase == Some(Phase::Queued)),
                None => job.is_over,
            };
            if !settled {
                self.wakeups.jobs.wake_unless_due(Lane::Routine, uid);
            }
        }
        self.controller.metrics.jobs_without_pool.set(without_pool);
        open.into_keys().for_each(|vanished| self.wakeups.jobs.wake_unless_due(Lane::Routine, vanished));
        Ok(())
    }

    async fn watch_store(&self, janitor: &Janitor) {
        loop {
            sleep(self.controller.resync).await;
            if let Err(error) = janitor.check_store().await {
                tracing::warn!("cannot check the file store: {error:#}");
            }
        }
    }

    async fn prune(&self, janitor: &Janitor) {
        loop {
            let prune = async {
                let pruned = self.store.prune(self.controller.retention_days, &self.objects.job_uids().await).await?;
                anyhow::Ok(pruned | janitor.remove_unused_files().await?)
            };
            let more = prune.await.inspect_err(|error| tracing::warn!("cannot prune: {error:#}")).unwrap_or(false);
            sleep(if more { Duration::from_secs(1) } else { self.controller.resync * 60 }).await;
        }
    }
}
