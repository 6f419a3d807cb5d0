//! Standing by, taking the lead, and giving it up.

use super::context::Context;
use super::{Controller, lock, metrics::Metrics, term};
use crate::proxmox::Supervisor;
use crate::store::Error;
use crate::store::leader::{Candidate, LOCK_EXPIRY, Term};
use anyhow::{Result, anyhow, ensure};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

/// The right to write to Proxmox and Kubernetes, which cannot check an epoch as the database does.
/// It runs out by the clock, before the lock does, so that it has also run out in a process that was frozen.
pub struct Mandate {
    until: Mutex<Instant>,
    metrics: Arc<Metrics>,
}

impl Mandate {
    fn renew(&self, asked_at: Instant) {
        *lock(&self.until) = asked_at + LOCK_EXPIRY - Duration::from_secs(2);
    }
}

impl Supervisor for Mandate {
    fn may_write(&self) -> bool {
        Instant::now() < *lock(&self.until)
    }

    fn called(&self, call: &'static str, outcome: &'static str, took: Duration) {
        self.metrics.called(call, outcome, took);
    }
}

impl Controller {
    /// Leads whenever it can, until `stop` is set or the database proves unusable.
    pub async fn run(&self, migrated: &SetOnce<()>, stop: &SetOnce<()>) -> Result<()> {
        let mut last_failure = String::new();
        loop {
            let elected = tokio::select! {
                elected = self.stand_by(migrated) => elected,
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
                    let ended = self.lead(candidate, term, stop).await;
                    self.metrics.stand_by();
                    let Err(error) = ended else { return Ok(()) };
                    tracing::warn!("no longer the leader: {error:#}");
                }
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn stand_by(&self, migrated: &SetOnce<()>) -> Result<(Candidate, Term), Error> {
        self.database.migrate().await?;
        let _ = migrated.set(());
        let mut candidate = self.database.candidate().await?;
        if !candidate.try_lock().await? {
            tracing::info!("standing by: another replica leads");
            while !candidate.try_lock().await? {
                sleep(Duration::from_millis(250)).await;
            }
            // A newer replica may have migrated the database meanwhile.
            self.database.migrate().await?;
        }
        let term = candidate.begin_term().await?;
        Ok((candidate, term))
    }

    async fn lead(&self, mut candidate: Candidate, term: Term, stop: &SetOnce<()>) -> Result<()> {
        let mandate = Arc::new(Mandate { until: Mutex::new(Instant::now()), metrics: self.metrics.clone() });
        let mut renew = async || {
            let asked_at = Instant::now();
            let renewal = timeout(LOCK_EXPIRY / 2, candidate.renew(term)).await.map_err(|_| anyhow!(Error::Timeout))?;
            ensure!(renewal?, "the database has been replaced");
            mandate.renew(asked_at);
            Ok(())
        };
        let listener = self.database.listen().await?;
        renew().await?;
        self.metrics.leader.set(1);
        tracing::info!(installation = %term.installation, "leading");

        let context = Arc::new(Context::new(self.clone(), term, mandate.clone()));
        let keep_lock = async {
            loop {
                sleep(Duration::from_secs(1)).await;
                renew().await?;
            }
        };
        let ended = tokio::select! {
            lost = keep_lock => lost,
            ended = term::serve(context, listener, stop) => ended,
        };
        *lock(&mandate.until) = Instant::now();
        ended
    }
}
