//! Brings an empty database, SandGNAT's, or an earlier sandpool's up to date: all of it or nothing.

use super::{DEADLINE, Database, Error, JsonQuery, Result, fetch, within};
use sqlx::{Connection, PgConnection, migrate::MigrateError};
use sqlx::{query, query_scalar};
use std::time::Duration;

/// Lists the ways in which tables that exist already differ from SandGNAT's.
fn mismatches() -> JsonQuery<'static> {
    query_scalar! {"
        WITH needed (tab, col, type, is_key) AS (VALUES
            ('analysis_jobs', 'id', 'uuid', true), ('analysis_jobs', 'sample_hash_sha256', 'text', false),
            ('analysis_jobs', 'sample_name', 'text', false), ('analysis_jobs', 'status', 'text', false),
            ('analysis_jobs', 'started_at', 'timestamptz', false), ('analysis_jobs', 'completed_at', 'timestamptz', false),
            ('vm_pool_leases', 'vmid', 'integer', true), ('vm_pool_leases', 'node', 'text', false),
            ('vm_pool_leases', 'analysis_id', 'uuid', false), ('vm_pool_leases', 'status', 'text', false),
            ('vm_pool_leases', 'acquired_at', 'timestamptz', false), ('vm_pool_leases', 'heartbeat_at', 'timestamptz', false),
            ('vm_pool_leases', 'released_at', 'timestamptz', false), ('vm_pool_leases', 'guest_type', 'text', false)),
        present AS (
            SELECT tab, attname::text AS col, atttypid, attnotnull AND NOT atthasdef AND attidentity = '' AS required,
                   EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary AND indkey::text = attnum::text) AS is_key
            FROM (SELECT DISTINCT tab FROM needed) tables
            JOIN pg_attribute ON attrelid = to_regclass('public.' || tab) AND attnum > 0 AND NOT attisdropped)
        SELECT to_json(tab || '.' || col || CASE
            WHEN p.col IS NULL THEN ' is missing'
            WHEN n.col IS NULL THEN CASE WHEN required THEN ' is required and has no default' END
            WHEN atttypid <> type::regtype THEN format(' is %s, not %s', atttypid::regtype, type)
            WHEN n.is_key AND NOT p.is_key THEN ' is not the primary key' END)
        FROM needed n FULL JOIN present p USING (tab, col)
        WHERE to_regclass('public.' || tab) IS NOT NULL ORDER BY tab, col"}
}

const NEEDED_RIGHTS: &str = "sandpool's user must own both tables and be allowed to create a schema";

/// Lists the grants that the user lacks. From PostgreSQL 15 on, only the database's owner may create tables in `public`.
fn missing_grants() -> JsonQuery<'static> {
    query_scalar! {"
        SELECT to_json(format('GRANT CREATE ON DATABASE %I TO %I;', current_database(), current_user))
        WHERE NOT has_database_privilege(current_database(), 'CREATE')
        UNION ALL
        SELECT to_json(format('GRANT USAGE, CREATE ON SCHEMA public TO %I;', current_user)) FROM pg_namespace
        WHERE nspname = 'public' AND NOT (has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE'))"}
}

impl Database {
    pub async fn migrate(&self) -> Result<()> {
        self.refuse_transaction_pooling().await?;
        match self.migrate_in_one_transaction().await {
            Err(Error::Unusable(cause)) if cause.contains(NEEDED_RIGHTS) => {
                let grants: Vec<String> = fetch(&mut self.connect().await?, missing_grants()).await?;
                Err(Error::Unusable(match grants.is_empty() {
                    true => cause,
                    false => format!("its user lacks a right; as the database's owner, run: {}", grants.join(" ")),
                }))
            }
            outcome => outcome,
        }
    }

    async fn migrate_in_one_transaction(&self) -> Result<()> {
        let mut connection = self.connect().await?;
        let mut transaction = within(DEADLINE, connection.begin()).await?;
        within(DEADLINE, query!("SELECT FROM pg_advisory_xact_lock(1935765092, 4)").execute(&mut *transaction)).await?;
        refuse_mismatches(&mut transaction).await?;

        let mut migrator = sqlx::migrate!();
        migrator.create_schema("sandpool");
        migrator.dangerous_set_table_name("sandpool.migrations");
        migrator.set_locking(false);
        let run = tokio::time::timeout(Duration::from_secs(600), migrator.run(&mut *transaction));
        run.await.map_err(|_| Error::Timeout)?.map_err(classify)?;
        within(DEADLINE, transaction.commit()).await
    }
}

async fn refuse_mismatches(connection: &mut PgConnection) -> Result<()> {
    let version = query_scalar!("SELECT to_json(current_setting('server_version_num')::integer / 10000)");
    if let [version @ ..14] = fetch::<i32>(&mut *connection, version).await?[..] {
        return Err(Error::Unusable(format!("it is PostgreSQL {version}, and sandpool needs 14 or later")));
    }
    let mismatches: Vec<String> = fetch(connection, mismatches()).await?;
    if mismatches.is_empty() {
        return Ok(());
    }
    Err(Error::Unusable(format!(
        "it has a table of another shape than SandGNAT's ({}); use an empty database, or apply all of SandGNAT's migrations first",
        mismatches.join("; ")
    )))
}

fn classify(error: MigrateError) -> Error {
    match error {
        MigrateError::VersionMissing(version) => Error::Unusable(format!(
            "a newer sandpool has applied migration {version} to it; run that version or a later one"
        )),
        MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _) => {
            // SQLSTATE classes 23 and 42: the data, the schema or our rights are in the way.
            let code = cause.as_database_error().and_then(|e| e.code());
            if code.is_some_and(|code| code.starts_with("23") || code.starts_with("42")) {
                Error::Unusable(format!("{cause}; {NEEDED_RIGHTS}"))
            } else {
                cause.into()
            }
        }
        other => Error::Unusable(other.to_string()),
    }
}
