//! All SQL. Each method of [`Leader`] is a named transition. Where an outdated observation could do harm, the
//! precondition is part of the statement. A transition that another loop waits for announces what it has changed.
//!
//! The compiler checks each statement and the types of its parameters against the schema, as `.sqlx/` describes it.
//! After a change to any SQL, run `scripts/sql` to bring that folder up to date.
//!
//! `migrations/` has the tables, and the triggers that bind every writer. `routines/` has the functions that only the
//! leader calls, which each leader installs as its term begins.

/// Builds a statement that makes a change to a stage, and then reads its job's rows. In the SQL, `$1` is the job's uid and `$2`
/// the stage's id. Named steps, as in a `WITH` clause, may come before the change.
macro_rules! change_job {
    ($change:literal, $row:ident $(, $parameter:expr)*) => {
        change_job!("nothing AS (SELECT)" then $change, $row $(, $parameter)*)
    };
    ($steps:literal then $change:literal, $row:ident $(, $parameter:expr)*) => {
        query_scalar! {
            "WITH " + $steps + ", changed AS (" + $change + " RETURNING 1) SELECT sandpool.job($1) FROM (SELECT count(*) FROM changed) c",
            $row.job_uid, $row.id $(, $parameter)*
        }
    };
}

/// Builds a statement that ends leases, returns each as JSON in the column `lease`, and then reads the job's rows.
/// `$1` and `$2` are as for `change_job!`.
macro_rules! end_leases {
    ($end:literal, $row:ident $(, $parameter:expr)*) => {
        query_scalar! {
            "WITH ended AS (" + $end + ") SELECT json_build_array(leases, sandpool.job($1))
            FROM (SELECT coalesce(json_agg(lease), '[]') AS leases FROM ended) every",
            $row.job_uid, $row.id $(, $parameter)*
        }
    };
}

mod calls;
pub mod change;
mod connections;
pub mod erasures;
pub mod evidence;
pub mod files;
pub mod history;
mod holds;
pub mod leader;
pub mod namespaces;
pub mod phases;
pub mod pools;
pub mod reaping;
pub mod reservations;
pub mod runs;
pub mod schedule;
mod schema;
pub mod screens;
pub mod slot_states;
pub mod slots;
pub mod stages;
#[cfg(test)]
mod tests;
pub mod vlans;

use change::Change;
use connections::Connections;
use futures::TryStreamExt;
use serde::de::DeserializeOwned;
use sqlx::Connection;
use sqlx::postgres::{PgArguments, PgConnectOptions, PgPoolOptions, PgSslMode};
use sqlx::{ConnectOptions, PgConnection, PgExecutor, PgPool, Postgres, Row, types::Json};
use sqlx::{query, query_scalar};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("PostgreSQL: {0}")]
    Sql(Arc<sqlx::Error>),
    #[error("PostgreSQL did not answer in time")]
    Timeout,
    /// The database is unfit for sandpool in a way that retrying cannot cure.
    #[error("cannot use this database, and changed nothing in it: {0}")]
    Unusable(String),
}

impl Error {
    /// Whether the database answered, but with something that sandpool cannot read.
    pub fn is_unreadable(&self) -> bool {
        matches!(self, Self::Sql(error) if matches!(**error, sqlx::Error::ColumnDecode { .. }))
    }

    pub fn is_read_only(&self) -> bool {
        let Self::Sql(error) = self else { return false };
        error.as_database_error().and_then(|error| error.code()).as_deref() == Some("25006")
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error.into())
    }
}

pub type Result<T> = std::result::Result<T, Error>;
type Query<'a> = sqlx::query::Query<'a, Postgres, PgArguments>;
/// A statement that returns one JSON value per row, which lets a row nest others.
type JsonQuery<'a> = sqlx::query::QueryScalar<'a, Postgres, Option<serde_json::Value>, PgArguments>;

/// The database's address and login. The type is deliberately not `Debug`, since it contains the password.
#[derive(Clone)]
pub struct Database(PgConnectOptions);

impl Database {
    pub fn parse(url: &str) -> std::result::Result<Self, String> {
        let url = url.trim();
        let cure = "write it as postgres://user:password@host:5432/database, percent-encoding the password";
        // SQLAlchemy's `postgresql+driver://` names the same database.
        if !url.starts_with("postgres") {
            return Err(format!("the database URL is not a PostgreSQL URL; {cure}"));
        }
        let options: PgConnectOptions =
            url.parse().map_err(|e| format!("the database URL is invalid ({e}); {cure}"))?;
        let has_authority = url.contains("sslrootcert=") || std::env::var_os("PGSSLROOTCERT").is_some();
        let mode = ssl_mode(options.get_ssl_mode(), PgConnectOptions::new().get_ssl_mode(), has_authority);
        let options = options.ssl_mode(mode);
        // PgBouncer refuses a client that sets extra_float_digits, and its default is exact.
        Ok(Self(options.extra_float_digits(None).application_name("sandpool").disable_statement_logging()))
    }

    async fn connect(&self) -> Result<PgConnection> {
        within(Duration::from_secs(5), async {
            let mut connection = self.0.connect().await?;
            configure(&mut connection, None).await?;
            Ok(connection)
        })
        .await
    }

    /// Fails behind a pooler that lends a server per transaction, which would pass the leader's lock from client to client.
    /// Such a pooler gives itself away by serving one client from two processes, or two clients from one.
    async fn refuse_transaction_pooling(&self) -> Result<()> {
        let served_by = within(Duration::from_secs(10), async {
            let mut clients = [self.0.connect().await?, self.0.connect().await?];
            let mut served_by = [BTreeSet::new(), BTreeSet::new()];
            for client in [0, 0, 1, 1, 0, 1, 0] {
                // The statement is not prepared, so that nothing is left on a server that others share.
                let row = sqlx::raw_sql("SELECT pg_backend_pid()").fetch_one(&mut clients[client]).await?;
                served_by[client].insert(row.try_get::<i32, _>(0)?);
            }
            for client in clients {
                client.close().await?;
            }
            Ok(served_by)
        });
        let cure = "set PgBouncer's pool_mode to session, or connect directly";
        match served_by.await? {
            [first, second] if first.len() == 1 && second.len() == 1 && first != second => Ok(()),
            _ => Err(Error::Unusable(format!(
                "it is reached through transaction pooling, which breaks the leader's lock; {cure}"
            ))),
        }
    }

    pub fn lazy_reader(&self) -> Reader {
        Reader::of(self.open(4, None), Duration::ZERO)
    }

    /// Connects for a CLI command. It fails at once and with the cause, where a controller would wait.
    pub async fn reader(&self) -> Result<Reader> {
        self.refuse_transaction_pooling().await?;
        let migrated = query_scalar!("SELECT to_json(to_regclass('sandpool.lease_history') IS NOT NULL)");
        match fetch::<bool>(&mut self.connect().await?, migrated).await?[..] {
            [true] => Ok(Reader::of(self.open(1, None), Duration::ZERO)),
            _ => Err(Error::Unusable("no controller has ever run on it; give the URL that the controller has".into())),
        }
    }

    fn open(&self, connections: u32, epoch: Option<i64>) -> PgPool {
        let options = PgPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(Duration::from_secs(8))
            // A leader's connections die together with its term.
            .test_before_acquire(epoch.is_none())
            .after_connect(move |connection, _| Box::pin(configure(connection, epoch)));
        options.connect_lazy_with(self.0.clone())
    }
}

/// Picks the TLS mode. A URL cannot turn off the check that `PGSSLMODE` asks for.
/// As in libpq, `require` checks the certificate if a CA is given.
fn ssl_mode(of_url: PgSslMode, of_environment: PgSslMode, has_authority: bool) -> PgSslMode {
    match (of_url, of_environment) {
        (PgSslMode::VerifyFull, _) | (_, PgSslMode::VerifyFull) => PgSslMode::VerifyFull,
        (_, PgSslMode::VerifyCa) => PgSslMode::VerifyCa,
        (PgSslMode::Require, _) if has_authority => PgSslMode::VerifyCa,
        _ => of_url,
    }
}

/// Applies sandpool's session settings. The timeouts stop a frozen process from blocking others with its locks.
async fn configure(connection: &mut PgConnection, epoch: Option<i64>) -> sqlx::Result<()> {
    let settings = query! {"
        SELECT FROM set_config('idle_in_transaction_session_timeout', '5s', false) a, set_config('lock_timeout', '3s', false) b,
            set_config('jit', 'off', false) c, set_config('default_transaction_isolation', 'read committed', false) d,
            set_config('client_min_messages', 'warning', false) e, set_config('sandpool.epoch', $1, false) f",
    epoch.map(|epoch| epoch.to_string()).unwrap_or_default()};
    settings.execute(connection).await.map(drop)
}

/// The queries that any replica, or a CLI command, may run.
#[derive(Clone)]
pub struct Reader(Arc<Connections>);

/// The transitions that only the leader may make. They are refused once a later term has begun.
#[derive(Clone)]
pub struct Leader {
    reader: Reader,
    listener: Arc<dyn Fn(Change) + Send + Sync>,
    /// How many times `waiting_jobs` has begun. From this, `enqueue` learns that a list may lack its stage.
    queue_listings: Arc<AtomicU64>,
}

impl std::ops::Deref for Leader {
    type Target = Reader;

    fn deref(&self) -> &Reader {
        &self.reader
    }
}

impl Leader {
    /// Announces `change` if the statement changed a row.
    async fn change_and_announce(&self, query: Query<'_>, change: Change) -> Result<bool> {
        let changed = self.change(query).await?;
        self.announce(changed.then_some(change));
        Ok(changed)
    }

    fn announce(&self, changes: impl IntoIterator<Item = Change>) {
        changes.into_iter().for_each(&*self.listener);
    }
}

impl Reader {
    fn of(pool: PgPool, keep_for: Duration) -> Self {
        Self(Arc::new(Connections::new(pool, keep_for)))
    }

    async fn all<T: DeserializeOwned>(&self, query: JsonQuery<'_>) -> Result<Vec<T>> {
        let mut borrowed = self.0.borrow().await?;
        let rows = fetch(&mut *borrowed.connection, query).await?;
        borrowed.give_back();
        Ok(rows)
    }

    /// Runs a statement that returns no rows, and says whether it changed any.
    async fn change(&self, query: Query<'_>) -> Result<bool> {
        let mut borrowed = self.0.borrow().await?;
        let done = within(DEADLINE, query.execute(&mut *borrowed.connection)).await?;
        borrowed.give_back();
        Ok(done.rows_affected() > 0)
    }

    async fn first<T: DeserializeOwned>(&self, query: JsonQuery<'_>) -> Result<Option<T>> {
        Ok(self.all(query).await?.pop())
    }

    async fn one<T: DeserializeOwned>(&self, query: JsonQuery<'_>) -> Result<T> {
        self.first(query).await?.ok_or_else(|| sqlx::Error::RowNotFound.into())
    }
}

/// Decodes each row straight from its bytes, with no `Value` in between. NULL counts as no row.
async fn fetch<T: DeserializeOwned>(executor: impl PgExecutor<'_>, query: JsonQuery<'_>) -> Result<Vec<T>> {
    let values = executor.fetch(query).try_filter_map(|row| std::future::ready(row.try_get::<Option<Json<T>>, _>(0)));
    within(DEADLINE, values.map_ok(|value| value.0).try_collect()).await
}

async fn within<T>(deadline: Duration, call: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(deadline, call).await.map_err(|_| Error::Timeout)??)
}
