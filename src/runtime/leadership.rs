//! Leader election: each replica stands by until it has PostgreSQL's advisory lock, and then leads for one term.
//!
//! ```text
//! migrate ─▶ stand by ─▶ locked ─▶ leading ─▶ stopped
//!    ▲       tries the   after a     │ renews its write deadline every second
//!    │       lock every  restart of  │
//!    │       250 ms      PostgreSQL, │
//!    │                   may wait    │
//!    └───────────────────────────────┘
//!    a renewal or the term fails, or the leader cannot reach Kubernetes and another replica can
//! ```
//!
//! The wait after a restart lets the last leader's write deadline pass. An unusable database ends the election for good.

use super::metrics::Metrics;
use crate::api::pool::VmPool;
use crate::kubernetes::call;
use crate::proxmox::Supervisor;
use crate::store::leader::{Candidate, LOCK_EXPIRY, Term};
use crate::store::{Database, Error};
use crate::sync::lock;
use anyhow::{Result, anyhow, ensure};
use kube::api::{Api, ListParams};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

/// How long after asking for a renewal a leader may write to Proxmox and Kubernetes.
const WRITE_WINDOW: Duration = LOCK_EXPIRY.saturating_sub(Duration::from_secs(2));
/// How long a leader goes without Kubernetes before it gives way to a replica that has it.
const GIVE_WAY_AFTER: Duration = Duration::from_secs(3);

/// The right to write to Proxmox and Kubernetes, which cannot check an epoch as the database does.
/// It runs out by the clock, before the lock does, so that it has also run out in a process that was frozen.
pub struct WriteDeadline {
    until: Mutex<Instant>,
    metrics: Arc<Metrics>,
}

impl Supervisor for WriteDeadline {
    fn may_write(&self) -> bool {
        Instant::now() < *lock(&self.until)
    }

    fn called(&self, call: &'static str, outcome: &'static str, took: Duration) {
        self.metrics.called(call, outcome, took);
    }
}

/// Finds out, and remembers, whether this replica can reach the API server.
pub struct ApiServerProbe {
    pools: Api<VmPool>,
    lost_at: Mutex<Option<Instant>>,
}

impl ApiServerProbe {
    pub fn new(kube: kube::Client) -> Self {
        Self { pools: Api::all(kube), lost_at: Mutex::default() }
    }

    pub async fn probe(&self) -> Result<()> {
        let answer = call(self.pools.list_metadata(&ListParams::default().limit(1))).await;
        let mut lost_at = lock(&self.lost_at);
        *lost_at = answer.is_err().then(|| lost_at.unwrap_or_else(Instant::now));
        answer.map(drop)
    }

    /// Returns whether the API server answered the last probe.
    pub fn answers(&self) -> bool {
        lock(&self.lost_at).is_none()
    }

    fn lost_for(&self) -> Duration {
        lock(&self.lost_at).map(|at| at.elapsed()).unwrap_or_default()
    }
}

pub struct Election {
    pub database: Database,
    pub metrics: Arc<Metrics>,
    pub api_server: Arc<ApiServerProbe>,
}

impl Election {
    /// Runs `serve` whenever this replica leads, until `stop` is set or the database proves unusable.
    pub async fn run(
        &self,
        migrated: &SetOnce<()>,
        stop: &SetOnce<()>,
        serve: impl AsyncFn(Term, Arc<WriteDeadline>) -> Result<()>,
    ) -> Result<()> {
        let (process, mut last_failure) = (Uuid::new_v4(), String::new());
        loop {
            let elected = tokio::select! {
                elected = self.stand_by(process, migrated) => elected,
                never = self.keep_probing() => never,
                _ = stop.wait() => return Ok(()),
            };
            match elected {
                Err(error @ Error::Unusable(_)) => return Err(error.into()),
                Err(error) if error.to_string() == last_failure => {}
                Err(error) => {
                    last_failure = error.to_string();
                    tracing::warn!("waiting for the database: {error}");
                }
                Ok((candidate, term)) => {
                    last_failure.clear();
                    let ended = self.lead(candidate, term, &serve).await;
                    self.metrics.stand_by();
                    let Err(error) = ended else { return Ok(()) };
                    tracing::warn!("no longer the leader: {error:#}");
                }
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn keep_probing<T>(&self) -> T {
        loop {
            let _ = self.api_server.probe().await;
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Migrates the database, waits for the lock, and begins a term.
    async fn stand_by(&self, process: Uuid, migrated: &SetOnce<()>) -> Result<(Candidate, Term), Error> {
        self.database.migrate().await?;
        let _ = migrated.set(());
        let mut candidate = self.database.candidate().await?;
        let connected_at = Instant::now();
        if !self.try_lock(&mut candidate).await? {
            tracing::info!("standing by: another replica leads");
            self.wait_for_lock(&mut candidate).await?;
            // A newer replica may have migrated the database meanwhile.
            self.database.migrate().await?;
        }
        // The last leader renewed its write deadline before any restart, and so before this connection was made.
        let overlap = WRITE_WINDOW.saturating_sub(connected_at.elapsed());
        if !overlap.is_zero() && candidate.follows_a_restart(process).await? {
            tracing::info!(
                "PostgreSQL has restarted; waiting {overlap:.0?} for the last leader's right to write to end"
            );
            sleep(overlap).await;
        }
        let term = candidate.begin_term(process).await?;
        Ok((candidate, term))
    }

    /// Tries to take the lock. A replica that cannot reach Kubernetes does so only if no other can reach it, since
    /// VMs must still be destroyed.
    async fn try_lock(&self, candidate: &mut Candidate) -> Result<bool, Error> {
        let may_lead = self.api_server.answers() || !candidate.another_can_lead().await?;
        Ok(may_lead && candidate.try_lock().await?)
    }

    async fn wait_for_lock(&self, candidate: &mut Candidate) -> Result<(), Error> {
        let mut declared = false;
        loop {
            let locked = self.try_lock(candidate).await?;
            let fit = !locked && self.api_server.answers();
            if std::mem::replace(&mut declared, fit) != fit {
                candidate.declare_can_lead(fit).await?;
            }
            if locked {
                return Ok(());
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn lead(
        &self,
        mut candidate: Candidate,
        term: Term,
        serve: &impl AsyncFn(Term, Arc<WriteDeadline>) -> Result<()>,
    ) -> Result<()> {
        let write_deadline =
            Arc::new(WriteDeadline { until: Mutex::new(Instant::now()), metrics: self.metrics.clone() });
        renew(&mut candidate, term, &write_deadline).await?;
        self.metrics.leader.set(1);
        tracing::info!(installation = %term.installation, "leading");

        let renew_lock = async {
            loop {
                sleep(Duration::from_secs(1)).await;
                renew(&mut candidate, term, &write_deadline).await?;
                let gives_way = self.api_server.lost_for() >= GIVE_WAY_AFTER && candidate.another_can_lead().await?;
                ensure!(!gives_way, "another replica can reach Kubernetes, and this one cannot");
            }
        };
        let ended = tokio::select! {
            lost = renew_lock => lost,
            ended = serve(term, write_deadline.clone()) => ended,
        };
        *lock(&write_deadline.until) = Instant::now();
        ended
    }
}

/// Confirms the term with the database, and moves the write deadline on.
async fn renew(candidate: &mut Candidate, term: Term, write_deadline: &WriteDeadline) -> Result<()> {
    let asked_at = Instant::now();
    let renewal = timeout(LOCK_EXPIRY / 2, candidate.renew(term)).await.map_err(|_| anyhow!(Error::Timeout))?;
    ensure!(renewal?, "the database has been replaced or migrated");
    *lock(&write_deadline.until) = asked_at + WRITE_WINDOW;
    Ok(())
}
