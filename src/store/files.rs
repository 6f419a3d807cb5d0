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

impl Catalogue {
    /// Notes that a file is in use, and its size if it is all there. False while it is being deleted.
    pub async fn note(&self, namespace: &str, sha256: &str, bytes: Option<u64>) -> Result<bool> {
        let note = "
            INSERT INTO sandpool.files AS f (namespace, sha256, bytes) VALUES ($1, $2, $3)
            ON CONFLICT (namespace, sha256) DO UPDATE SET bytes = coalesce($3, f.bytes), used_at = now(), doomed_at = NULL
            WHERE f.doomed_at IS NULL OR f.doomed_at < now() - interval '5 minutes' RETURNING 'true'::json";
        Ok(self.0.first(sql!(note, namespace, sha256, bytes.map(u64::cast_signed))).await?.unwrap_or(false))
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
