//! The catalogue of the file store, and the discs on which files travel.

use super::change::Change;
use super::pools::Pool;
use super::{Database, Leader, Reader, Result};
use crate::model::reasons::{Reason, Wait};
use serde::Deserialize;
use uuid::Uuid;

/// What any replica may write about files.
#[derive(Clone)]
pub struct Catalogue(Reader);

impl Database {
    pub fn catalogue(&self) -> Catalogue {
        Catalogue(self.lazy_reader())
    }
}

/// What someone has done with a file.
#[derive(Clone, Copy)]
pub enum Use {
    BeganToSend,
    /// All of its bytes, which shows that the sender's namespace has it by right.
    Sent(u64),
    /// It is in the store, with this size.
    Found(u64),
}

impl Catalogue {
    /// Notes that a file is in use. False while it is being deleted.
    pub async fn note(&self, namespace: &str, sha256: &str, how: Use) -> Result<bool> {
        let note = "
            INSERT INTO sandpool.files AS f (namespace, sha256, bytes, stored_at) VALUES ($1, $2, $3, CASE WHEN $4 THEN now() ELSE '-infinity' END)
            ON CONFLICT (namespace, sha256) DO UPDATE
            SET bytes = coalesce($3, f.bytes), stored_at = greatest(f.stored_at, excluded.stored_at), used_at = now(), doomed_at = NULL
            WHERE f.doomed_at IS NULL OR f.doomed_at < now() - interval '5 minutes' RETURNING 'true'::json";
        let (bytes, is_sent) = match how {
            Use::BeganToSend => (None, false),
            Use::Sent(bytes) => (Some(bytes.cast_signed()), true),
            Use::Found(bytes) => (Some(bytes.cast_signed()), false),
        };
        Ok(self.0.first(sql!(note, namespace, sha256, bytes, is_sent)).await?.unwrap_or(false))
    }

    /// Whether a file under this name could be one that only an earlier namespace of the name had.
    pub async fn is_inherited(&self, namespace: &str, sha256: &str) -> Result<bool> {
        let inherited = "
            SELECT to_json(coalesce((SELECT stored_at FROM sandpool.files WHERE namespace = $1 AND sha256 = $2), '-infinity')
                < sandpool.namespace_since($1))";
        self.0.one(sql!(inherited, namespace, sha256)).await
    }

    /// Whether all of a file has been stored.
    pub async fn has(&self, namespace: &str, sha256: &str) -> Result<bool> {
        let has = "SELECT to_json(EXISTS (SELECT FROM sandpool.files WHERE namespace = $1 AND sha256 = $2 AND bytes IS NOT NULL))";
        self.0.one(sql!(has, namespace, sha256)).await
    }

    pub async fn forget(&self, namespace: &str, sha256: &str) -> Result<()> {
        let forget = "DELETE FROM sandpool.files WHERE namespace = $1 AND sha256 = $2";
        self.0.all::<()>(sql!(forget, namespace, sha256)).await.map(drop)
    }
}

#[derive(Deserialize, Clone, Debug, Default)]
pub struct Disc {
    pub id: Uuid,
    pub node: String,
    pub storage: String,
}

/// A disc that no VM needs.
#[derive(Deserialize)]
pub struct SpentDisc {
    #[serde(flatten)]
    pub disc: Disc,
    pub pool: Pool,
    pub uploaded: bool,
    pub age_seconds: f64,
}

impl Leader {
    pub async fn set_files_fault(&self, fault: Option<Wait>) -> Result<bool> {
        let set = "UPDATE sandpool.installation SET files_fault = $1 WHERE epoch = sandpool.writer_epoch() AND files_fault IS DISTINCT FROM $1";
        self.change(sql!(set, fault.map(Reason::name))).await
    }

    pub async fn files_fault(&self) -> Result<Option<Wait>> {
        self.first(sql!("SELECT to_json(files_fault) FROM sandpool.installation")).await
    }

    /// A batch of the files that have not been used for a day, as namespaces and hashes. Those that a stage names,
    /// or that are among `named`, count as used now. The others are doomed, and returned.
    pub async fn doom_files(&self, named: &[String]) -> Result<(Vec<(String, String)>, bool)> {
        let doom = "
            WITH old AS (
                SELECT namespace, sha256, (namespace || '/' || sha256) IN (SELECT unnest($1::text[])) OR EXISTS (
                    SELECT FROM sandpool.stages s WHERE s.namespace = f.namespace AND named_files @> ARRAY[sha256]) AS named
                FROM sandpool.files f WHERE used_at < now() - interval '1 day' LIMIT 200 FOR UPDATE SKIP LOCKED),
            judged AS (
                UPDATE sandpool.files f SET used_at = CASE WHEN named THEN now() ELSE used_at END,
                    doomed_at = CASE WHEN NOT named THEN now() END, bytes = CASE WHEN named THEN bytes END
                FROM old WHERE (f.namespace, f.sha256) = (old.namespace, old.sha256) RETURNING old.*)
            SELECT json_build_array(array(SELECT json_build_array(namespace, sha256) FROM judged WHERE NOT named), EXISTS (SELECT FROM judged))";
        self.one(sql!(doom, named)).await
    }

    pub async fn has_idle_files(&self) -> Result<bool> {
        self.one(sql!("SELECT to_json(EXISTS (SELECT FROM sandpool.files WHERE used_at < now() - interval '1 day'))"))
            .await
    }

    /// Those of these jobs whose files no row keeps.
    pub async fn jobs_without_rows(&self, jobs: &[Uuid]) -> Result<Vec<Uuid>> {
        let without = "SELECT to_json(uid) FROM unnest($1::uuid[]) uid WHERE NOT EXISTS (SELECT FROM sandpool.stages WHERE job_uid = uid)";
        self.all(sql!(without, jobs)).await
    }

    /// Records a disc before it is uploaded. The lease's earlier ones are spent.
    pub async fn intend_disc(&self, disc: &Disc, pool: &Pool, vmid: i32, lease: Uuid) -> Result<()> {
        self.spend_discs(lease).await?;
        let intend =
            "INSERT INTO sandpool.discs (id, pool_uid, node, storage, vmid, lease_id) VALUES ($1, $2, $3, $4, $5, $6)";
        self.change(sql!(intend, disc.id, pool.uid, &disc.node, &disc.storage, vmid, lease)).await.map(drop)
    }

    pub async fn disc_uploaded(&self, disc: &Disc) -> Result<()> {
        self.change(sql!("UPDATE sandpool.discs SET uploaded = true WHERE id = $1", disc.id)).await.map(drop)
    }

    pub async fn spend_discs(&self, lease: Uuid) -> Result<()> {
        let spent = self
            .all(sql!("UPDATE sandpool.discs SET lease_id = NULL WHERE lease_id = $1 RETURNING to_json(id)", lease));
        self.tell(spent.await?.into_iter().map(Change::DiscSpent));
        Ok(())
    }

    /// Records a disc of ours that has been found, unless it is known.
    pub async fn adopt_disc(&self, disc: &Disc, pool: &Pool) -> Result<bool> {
        let adopt = "INSERT INTO sandpool.discs (id, pool_uid, node, storage, uploaded) VALUES ($1, $2, $3, $4, true) ON CONFLICT DO NOTHING";
        self.change_and_tell(sql!(adopt, disc.id, pool.uid, &disc.node, &disc.storage), Change::DiscSpent(disc.id))
            .await
    }

    /// One of them, or all.
    pub async fn spent_discs(&self, id: Option<Uuid>) -> Result<Vec<SpentDisc>> {
        let spent = "
            SELECT to_json(r) FROM (
                SELECT d.*, to_json(p) AS pool, extract(epoch FROM now() - created_at) AS age_seconds
                FROM sandpool.discs d JOIN sandpool.pools p ON p.uid = pool_uid WHERE ($1::uuid IS NULL OR id = $1)
                AND NOT EXISTS (SELECT FROM public.vm_pool_leases l WHERE l.vmid = d.vmid AND l.lease_id = d.lease_id)) r";
        self.all(sql!(spent, id)).await
    }

    pub async fn forget_disc(&self, spent: &SpentDisc) -> Result<()> {
        let changed = Change::VmChanged { pool: spent.pool.uid, holder: None };
        self.change_and_tell(sql!("DELETE FROM sandpool.discs WHERE id = $1", spent.disc.id), changed).await.map(drop)
    }
}
