//! Which namespace each name stands for, and since when. What is older under that name is an earlier namespace's.

use super::{Database, Reader, Result};
use serde::{Deserialize, Serialize};
use sqlx::{query, query_scalar};
use uuid::Uuid;

/// The bindings of names to namespaces, which any replica may write.
#[derive(Clone)]
pub struct Bindings(Reader);

/// What the earlier namespaces of a name have left.
#[derive(Serialize, Deserialize, Debug, Default, PartialEq)]
pub struct Inheritance {
    pub files: usize,
    pub leases: usize,
    pub analyses: usize,
}

impl Database {
    pub fn bindings(&self) -> Bindings {
        Bindings(self.lazy_reader())
    }
}

impl Bindings {
    pub async fn bind(&self, name: &str, uid: Uuid) -> Result<()> {
        // As a rule nothing has changed, and the first condition then spares the write.
        let bind = query! {"
            INSERT INTO sandpool.namespaces AS n (name, uid)
            SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM sandpool.namespaces WHERE (name, uid) = ($1, $2))
            ON CONFLICT (name) DO UPDATE SET uid = $2, since = CASE WHEN n.uid <> $2 THEN now() ELSE n.since END", name, uid};
        self.0.change(bind).await.map(drop)
    }

    pub async fn unbound(&self) -> Result<Vec<String>> {
        self.0.all(query_scalar!("SELECT to_json(name) FROM sandpool.namespaces WHERE uid IS NULL")).await
    }

    pub async fn bind_if_unbound(&self, name: &str, uid: Uuid) -> Result<()> {
        let bind = query! {"UPDATE sandpool.namespaces SET uid = $2 WHERE name = $1 AND uid IS NULL", name, uid};
        self.0.change(bind).await.map(drop)
    }

    pub async fn adopt(&self, name: &str, dry_run: bool) -> Result<Inheritance> {
        let adopt = query_scalar! {"
            WITH adopted AS (UPDATE sandpool.namespaces SET since = '-infinity' WHERE name = $1 AND NOT $2)
            SELECT json_build_object(
                'files', (SELECT count(*) FROM sandpool.files WHERE namespace = $1 AND bytes IS NOT NULL AND stored_at < since),
                'leases', (SELECT count(*) FROM sandpool.lease_history WHERE namespace = $1 AND queued_at < since),
                'analyses', (SELECT count(*) FROM sandpool.analyses WHERE namespace = $1 AND created_at < since))
            FROM sandpool.namespace_since($1) since", name, dry_run};
        self.0.one(adopt).await
    }
}
