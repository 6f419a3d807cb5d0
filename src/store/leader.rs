//! Leadership, which is an advisory lock and an epoch.
//!
//! The advisory locks of the class 1935765092 are: 1 the lead, 2 the fence, 3 admission, 4 migration, 5, which each
//! stand-by shares while it is fit to lead, and 6 the count of holds.

use super::change::{Change, Notification};
use super::{DEADLINE, Database, Error, Leader, Reader, Result, fetch, within};
use serde::Deserialize;
use sqlx::{PgConnection, postgres::PgListener};
use sqlx::{query, query_scalar};
use std::sync::Arc;
use std::time::Duration;
use uuid::Uuid;

const ROUTINES: &str = concat!(
    include_str!("routines/disks.sql"),
    include_str!("routines/erasures.sql"),
    include_str!("routines/holds.sql"),
    include_str!("routines/jobs.sql"),
    include_str!("routines/networks.sql"),
    include_str!("routines/phases.sql"),
    include_str!("routines/schedule.sql")
);

/// PostgreSQL frees the lock of a leader that has been silent for this long.
pub const LOCK_EXPIRY: Duration = Duration::from_secs(10);

/// The connection that takes and owns the leader's lock. It never LISTENs, since it would then never look idle.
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
        let settings = query! {"SELECT FROM set_config('idle_session_timeout', $1, false) a, set_config('lock_timeout', '7s', false) b",
        expiry};
        within(DEADLINE, settings.execute(&mut connection)).await?;
        Ok(Candidate(connection))
    }

    pub fn leader(&self, term: Term, listener: impl Fn(Change) + Send + Sync + 'static) -> Leader {
        let reader = Reader::of(self.open(8, Some(term.epoch)), Duration::from_secs(1));
        Leader { reader, listener: Arc::new(listener), queue_listings: Arc::default() }
    }

    /// Subscribes to the notifications of other writers.
    pub async fn listen(&self) -> Result<Listener> {
        let connections = Self(self.0.clone().application_name("sandpool-listener")).open(1, None);
        within(DEADLINE, async {
            let mut listener = PgListener::connect_with(&connections).await?;
            listener.listen("sandpool").await?;
            Ok(Listener(listener))
        })
        .await
    }
}

impl Listener {
    pub async fn next(&mut self) -> Result<Notification> {
        loop {
            if let Ok(notification) = serde_json::from_str(self.0.recv().await?.payload()) {
                return Ok(notification);
            }
        }
    }
}

impl Candidate {
    async fn ask(&mut self, query: super::JsonQuery<'_>) -> Result<bool> {
        Ok(fetch::<bool>(&mut self.0, query).await? == [true])
    }

    pub async fn try_lock(&mut self) -> Result<bool> {
        self.ask(query_scalar!("SELECT to_json(pg_try_advisory_lock(1935765092, 1))")).await
    }

    /// Tells the other replicas whether this one could do a leader's work. Call it only when that changes.
    pub async fn declare_can_lead(&mut self, fit: bool) -> Result<()> {
        let declare = query_scalar! {"SELECT to_json(CASE WHEN $1 THEN pg_try_advisory_lock_shared(1935765092, 5)
        ELSE pg_advisory_unlock_shared(1935765092, 5) END)", fit};
        self.ask(declare).await.map(drop)
    }

    pub async fn another_can_lead(&mut self) -> Result<bool> {
        let another = query_scalar! {"
            SELECT to_json(EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (1935765092, 5, 2)
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND pid <> pg_backend_pid()))"};
        self.ask(another).await
    }

    /// Returns whether the last leader was another process, which may have lost its lock to a restart of PostgreSQL.
    pub async fn follows_a_restart(&mut self, process: Uuid) -> Result<bool> {
        let follows = query_scalar! {"
            SELECT to_json(leader <> $1 AND NOT EXISTS (SELECT FROM sandpool.server_run WHERE started_at = pg_postmaster_start_time()))
            FROM sandpool.installation", process};
        self.ask(follows).await
    }

    /// Shuts out every earlier leader. The epoch follows the clock, so that a restored database repeats none.
    pub async fn begin_term(&mut self, process: Uuid) -> Result<Term> {
        within(DEADLINE, sqlx::raw_sql(ROUTINES).execute(&mut self.0)).await?;
        let raise = query_scalar! {"
            WITH earlier AS (DELETE FROM sandpool.server_run), run AS (INSERT INTO sandpool.server_run SELECT pg_postmaster_start_time())
            UPDATE sandpool.installation SET epoch = greatest(epoch + 1, (extract(epoch FROM now()) * 1e6)::bigint), leader = $1
            FROM pg_advisory_xact_lock(1935765092, 2)
            RETURNING json_build_object('installation', id, 'epoch', epoch)", process};
        let term = fetch(&mut self.0, raise).await?.pop();
        // A frozen listener would let the notification queue fill up.
        let end_listeners = query_scalar! {"SELECT to_json(pg_terminate_backend(pid)) FROM pg_stat_activity
        WHERE application_name = 'sandpool-listener' AND datname = current_database() AND usename = current_user"};
        self.ask(end_listeners).await?;
        term.ok_or(Error::Unusable(
            "sandpool.installation is empty; restore it, or start from an empty database".into(),
        ))
    }

    /// Keeps the lock alive. Returns false if the database has been replaced during the term.
    pub async fn renew(&mut self, term: Term) -> Result<bool> {
        let current =
            query_scalar!("SELECT json_build_object('installation', id, 'epoch', epoch) FROM sandpool.installation");
        Ok(fetch::<Term>(&mut self.0, current).await? == [term])
    }
}
