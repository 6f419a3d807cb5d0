//! The database connections that statements take turns at.
//!
//! sqlx's pool pings each connection that comes back to it, and lends its connections in rotation. For a leader's many
//! small statements, that doubles the round trips and sends each to a server process whose caches are cold. So a leader
//! keeps a connection that has just answered, and the next statement gets the one that was used last.

use super::{Result, within};
use crate::sync::{Turn, lock};
use sqlx::pool::PoolConnection;
use sqlx::{PgPool, Postgres};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;

pub struct Connections {
    pool: PgPool,
    /// There is a turn for each connection. Statements wait here, since the pool knows nothing of those that are kept.
    turns: Arc<Semaphore>,
    /// The connections that are kept, each with the time of its last answer. The latest is last.
    kept: Mutex<Vec<(Instant, PoolConnection<Postgres>)>>,
    keep_for: Duration,
    /// Each statement that waits for the pool has a clone of this. Nothing is kept meanwhile, or it might wait in vain.
    waiters: Arc<()>,
}

/// A connection in use. Dropping it gives it back to the pool, which finds out whether it is still sound.
pub struct Borrowed<'a> {
    pub connection: PoolConnection<Postgres>,
    lender: &'a Connections,
    _turn: Turn,
}

impl Connections {
    pub fn new(pool: PgPool, keep_for: Duration) -> Self {
        let turns = Arc::new(Semaphore::new(pool.options().get_max_connections() as usize));
        Self { pool, turns, kept: Mutex::default(), keep_for, waiters: Arc::default() }
    }

    pub async fn borrow(&self) -> Result<Borrowed<'_>> {
        within(self.pool.options().get_acquire_timeout(), async {
            let turn = Turn::at(&self.turns).await;
            let connection = match self.take_kept() {
                Some(connection) => connection,
                None => {
                    let _waiting = self.waiters.clone();
                    // This future can make a connection. Unboxed, it would swell every future that runs a statement.
                    Box::pin(self.pool.acquire()).await?
                }
            };
            Ok(Borrowed { connection, lender: self, _turn: turn })
        })
        .await
    }

    fn take_kept(&self) -> Option<PoolConnection<Postgres>> {
        let mut kept = lock(&self.kept);
        kept.retain(|(answered_at, _)| answered_at.elapsed() < self.keep_for);
        kept.pop().map(|(_, connection)| connection)
    }
}

impl Borrowed<'_> {
    /// Gives back a connection whose statement has succeeded, and whose answer has been read to its end.
    pub fn give_back(self) {
        let Connections { kept, keep_for, waiters, .. } = self.lender;
        if !keep_for.is_zero() && Arc::strong_count(waiters) == 1 {
            lock(kept).push((Instant::now(), self.connection));
        }
    }
}

#[tokio::test]
async fn a_statement_that_waits_for_the_pool_gets_the_next_connection_that_answers() {
    let server = stack::Database::start().await;
    let pool = super::Database::parse(&server.url).unwrap().open(2, None);
    let _stuck_in_its_ping = pool.acquire().await.unwrap();
    let connections = Connections::new(pool, Duration::from_secs(60));
    let first = connections.borrow().await.unwrap();
    let mut second = Box::pin(connections.borrow());
    assert!(futures::poll!(&mut second).is_pending());
    first.give_back();
    assert_eq!(second.await.err().map(|error| error.to_string()), None);
}
