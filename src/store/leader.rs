//! Leadership, which is an advisory lock and an epoch, and the clock by which leases go stale.

use super::{DEADLINE, Database, Ended, Error, Result, Store, fetch, within};
use serde::Deserialize;
use sqlx::{PgConnection, postgres::PgListener};
use std::time::Duration;
use uuid::Uuid;

/// PostgreSQL frees the lock of a leader that has been silent for this long.
pub const LOCK_EXPIRY: Duration = Duration::from_secs(10);

/// The connection that takes and holds the lock. It never LISTENs, since that would keep it from looking idle.
pub struct Candidate(PgConnection);

#[derive(Deserialize, Clone, Copy, PartialEq)]
pub struct Term {
    pub installation: Uuid,
    epoch: i64,
}

pub struct Listener(PgListener);

impl Database {
    pub async fn candidate(&self) -> Result<Candidate> {
        let mut connection = self.connect().await?;
        let expiry = format!("{}s", LOCK_EXPIRY.as_secs());
        let settings = "SELECT set_config('idle_session_timeout', $1, false), set_config('lock_timeout', '7s', false)";
        within(DEADLINE, sql!(settings, expiry).execute(&mut connection)).await?;
        Ok(Candidate(connection))
    }

    /// Connections whose writes are refused once a later term has begun.
    pub fn leader_store(&self, term: Term) -> Store {
        self.open(8, Some(term.epoch))
    }

    /// Hears of the leases that other writers end.
    pub async fn listen(&self) -> Result<Listener> {
        let own = Self(self.0.clone().application_name("sandpool-listener")).open(1, None);
        within(DEADLINE, async {
            let mut listener = PgListener::connect_with(&own.pool).await?;
            listener.listen("sandpool").await?;
            Ok(Listener(listener))
        })
        .await
    }
}

impl Listener {
    pub async fn next(&mut self) -> Result<Ended> {
        loop {
            if let Ok(ended) = serde_json::from_str(self.0.recv().await?.payload()) {
                return Ok(ended);
            }
        }
    }
}

impl Candidate {
    pub async fn try_lock(&mut self) -> Result<bool> {
        Ok(fetch::<bool>(&mut self.0, sql!("SELECT to_json(pg_try_advisory_lock(1935765092, 1))")).await? == [true])
    }

    /// Shuts out every earlier leader. The epoch follows the clock, so that a restored database repeats none.
    pub async fn begin_term(&mut self) -> Result<Term> {
        let raise = "
            UPDATE sandpool.installation SET epoch = greatest(epoch + 1, (extract(epoch FROM now()) * 1e6)::bigint)
            FROM pg_advisory_xact_lock(1935765092, 2)
            RETURNING json_build_object('installation', id, 'epoch', epoch)";
        let term = fetch(&mut self.0, sql!(raise)).await?.pop();
        // A frozen listener would let the notification queue fill up.
        let end_listeners = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE application_name = 'sandpool-listener' AND datname = current_database() AND usename = current_user";
        within(DEADLINE, sql!(end_listeners).execute(&mut self.0)).await?;
        term.ok_or(Error::Unusable(
            "sandpool.installation is empty; restore it, or start from an empty database".into(),
        ))
    }

    /// Keeps the lock alive. False if the database was replaced under us.
    pub async fn renew(&mut self, term: Term) -> Result<bool> {
        let current = sql!("SELECT json_build_object('installation', id, 'epoch', epoch) FROM sandpool.installation");
        Ok(fetch::<Term>(&mut self.0, current).await? == [term])
    }
}

impl Store {
    /// Advances the clock by which leases go stale, and returns the pools that have a lease to reap or to heartbeat.
    /// The time since the last tick counts as an outage if the caller says so, or if it is longer than `longest_gap`.
    pub async fn tick(&self, after_outage: bool, longest_gap: Duration) -> Result<Vec<Uuid>> {
        let tick = "
            WITH outage AS (
                INSERT INTO sandpool.outages SELECT seen_at, now() FROM sandpool.installation
                WHERE epoch = sandpool.writer_epoch() AND seen_at < now() AND ($1 OR now() - seen_at > $2 * interval '1 second')
                ON CONFLICT DO NOTHING),
            clock AS (UPDATE sandpool.installation SET seen_at = now() WHERE epoch = sandpool.writer_epoch())
            SELECT to_json(uid) FROM sandpool.pools p WHERE EXISTS (
                SELECT FROM public.vm_pool_leases l WHERE pool_uid = p.uid AND status = 'leased'
                AND heartbeat_at < now() - coalesce(l.stale_seconds, p.stale_seconds / 3) * interval '1 second')";
        self.all(sql!(tick, after_outage, longest_gap.as_secs_f64())).await
    }
}
