//! All SQL. Each method is a named transition whose precondition is part of its statement,
//! so acting on an outdated observation changes nothing.

/// A statement and its parameters.
macro_rules! sql {
    ($statement:expr $(, $parameter:expr)* $(,)?) => { sqlx::query($statement)$(.bind($parameter))* };
}

pub mod history;
pub mod leader;
pub mod pools;
pub mod reservations;
pub mod schema;
pub mod slots;
pub mod stages;

use serde::{Deserialize, de::DeserializeOwned};
use sqlx::postgres::{PgArguments, PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, PgConnection, PgExecutor, PgPool, Postgres, Row, types::Json};
use std::time::Duration;
use uuid::Uuid;

const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("PostgreSQL: {0}")]
    Sql(sqlx::Error),
    #[error("PostgreSQL did not answer in time")]
    Timeout,
    /// Retrying cannot help.
    #[error("cannot use this database, and changed nothing in it: {0}")]
    Unusable(String),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

pub type Result<T> = std::result::Result<T, Error>;
type Query<'a> = sqlx::query::Query<'a, Postgres, PgArguments>;

/// A lease that has just ended, and whom that concerns.
#[derive(Deserialize, Debug)]
pub struct Ended {
    pub pool_uid: Uuid,
    pub pool: String,
    pub vmid: i32,
    pub job_uid: Option<Uuid>,
    pub reason: String,
}

/// Where the database is. Deliberately not `Debug`: it holds the password.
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
        Ok(Self(options.application_name("sandpool").disable_statement_logging()))
    }

    async fn connect(&self) -> Result<PgConnection> {
        within(Duration::from_secs(5), async {
            let mut connection = self.0.connect().await?;
            configure(&mut connection, None).await?;
            Ok(connection)
        })
        .await
    }

    /// Connections for anyone but the leader.
    pub fn store(&self) -> Store {
        self.open(4, None)
    }

    /// Connections for a command, which fails at once and with the cause where a controller would wait.
    pub async fn reader(&self) -> Result<Store> {
        let migrated = sql!("SELECT to_json(to_regclass('sandpool.lease_history') IS NOT NULL)");
        match fetch::<bool>(&mut self.connect().await?, migrated).await?[..] {
            [true] => Ok(self.open(1, None)),
            _ => Err(Error::Unusable("no controller has ever run on it; give the URL that the controller has".into())),
        }
    }

    fn open(&self, connections: u32, epoch: Option<i64>) -> Store {
        let options = PgPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(Duration::from_secs(8))
            // A leader's connections die together with its term.
            .test_before_acquire(epoch.is_none())
            .after_connect(move |connection, _| Box::pin(configure(connection, epoch)));
        Store { pool: options.connect_lazy_with(self.0.clone()) }
    }
}

/// The timeouts keep a frozen process from holding locks.
async fn configure(connection: &mut PgConnection, epoch: Option<i64>) -> sqlx::Result<()> {
    let settings = "SELECT set_config('idle_in_transaction_session_timeout', '5s', false),
        set_config('lock_timeout', '3s', false), set_config('jit', 'off', false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('client_min_messages', 'warning', false), set_config('sandpool.epoch', $1, false)";
    sql!(settings, epoch.map(|epoch| epoch.to_string()).unwrap_or_default()).execute(connection).await.map(drop)
}

#[derive(Clone)]
pub struct Store {
    pool: PgPool,
}

impl Store {
    /// Whether the statement changed a row.
    async fn change(&self, query: Query<'_>) -> Result<bool> {
        Ok(within(DEADLINE, query.execute(&self.pool)).await?.rows_affected() > 0)
    }

    async fn all<T: DeserializeOwned>(&self, query: Query<'_>) -> Result<Vec<T>> {
        fetch(&self.pool, query).await
    }

    async fn first<T: DeserializeOwned>(&self, query: Query<'_>) -> Result<Option<T>> {
        Ok(self.all(query).await?.pop())
    }

    async fn one<T: DeserializeOwned>(&self, query: Query<'_>) -> Result<T> {
        self.first(query).await?.ok_or(Error::Sql(sqlx::Error::RowNotFound))
    }
}

/// Statements return one JSON value per row, which lets a row nest others. NULL counts as no row.
async fn fetch<T: DeserializeOwned>(executor: impl PgExecutor<'_>, query: Query<'_>) -> Result<Vec<T>> {
    let rows = within(DEADLINE, query.fetch_all(executor)).await?;
    let values = rows.iter().filter_map(|row| row.try_get::<Option<Json<T>>, _>(0).transpose());
    values.map(|value| Ok(value?.0)).collect()
}

async fn within<T>(deadline: Duration, call: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(deadline, call).await.map_err(|_| Error::Timeout)??)
}

/// Text as PostgreSQL can hold it, which is without NUL.
pub fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}
