//! The catalogue of the file store, and the discs on which files travel.

use super::change::Change;
use super::pools::Pool;
use super::{Database, Leader, Reader, Result};
use crate::model::reasons::{Reason, Wait};
use serde::Deserialize;
use sqlx::{query, query_scalar};
use uuid::Uuid;

/// The writes about files that any replica may make.
#[derive(Clone)]
pub struct Catalogue(Reader);

impl Database {
    pub fn catalogue(&self) -> Catalogue {
        Catalogue(self.lazy_reader())
    }
}

/// What someone has done with a file.
#[derive(Clone, Copy)]
pub enum FileUse {
    BeganToSend,
    /// All of the file's bytes were sent, which shows that the sender's namespace has it by right.
    Sent(u64),
    /// The file was found in the file store, with this size.
    Found(u64),
}

impl Catalogue {
    /// Records that a file is in use. Returns false while the file is being deleted.
    pub async fn note(&self, namespace: &str, sha256: &str, how: FileUse) -> Result<bool> {
        let (bytes, is_sent) = match how {
            FileUse::BeganToSend => (None, false),
            FileUse::Sent(bytes) => (Some(bytes.cast_signed()), true),
            FileUse::Found(bytes) => (Some(bytes.cast_signed()), false),
        };
        let note = query! {"
            INSERT INTO sandpool.files AS f (namespace, sha256, bytes, stored_at) VALUES ($1, $2, $3, CASE WHEN $4 THEN now() ELSE '-infinity' END)
            ON CONFLICT (namespace, sha256) DO UPDATE
            SET bytes = coalesce($3, f.bytes), stored_at = greatest(f.stored_at, excluded.stored_at), used_at = now(), doomed_at = NULL
            WHERE f.doomed_at IS NULL OR f.doomed_at < now() - interval '5 minutes'", namespace, sha256, bytes, is_sent};
        self.0.change(note).await
    }

    /// Returns whether the file might belong only to an earlier namespace of the same name.
    pub async fn is_inherited(&self, namespace: &str, sha256: &str) -> Result<bool> {
        let inherited = query_scalar! {"
            SELECT to_json(coalesce((SELECT stored_at FROM sandpool.files WHERE namespace = $1 AND sha256 = $2), '-infinity')
                < sandpool.namespace_since($1))", namespace, sha256};
        self.0.one(inherited).await
    }

    /// Returns whether all of a file has been stored.
    pub async fn has(&self, namespace: &str, sha256: &str) -> Result<bool> {
        let has = query_scalar! {"SELECT to_json(EXISTS (SELECT FROM sandpool.files WHERE namespace = $1 AND sha256 = $2 AND bytes IS NOT NULL))",
        namespace, sha256};
        self.0.one(has).await
    }

    pub async fn forget(&self, namespace: &str, sha256: &str) -> Result<()> {
        let forget = query! {"DELETE FROM sandpool.files WHERE namespace = $1 AND sha256 = $2", namespace, sha256};
        self.0.change(forget).await.map(drop)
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
pub struct UnusedDisc {
    #[serde(flatten)]
    pub disc: Disc,
    pub pool: Pool,
    pub uploaded: bool,
    pub age_seconds: f64,
}

impl Leader {
    pub async fn set_file_store_fault(&self, fault: Option<Wait>) -> Result<bool> {
        let set = query! {"UPDATE sandpool.installation SET file_store_fault = $1 WHERE epoch = sandpool.writer_epoch() AND file_store_fault IS DISTINCT FROM $1",
        fault.map(Reason::name)};
        self.change(set).await
    }

    pub async fn file_store_fault(&self) -> Result<Option<Wait>> {
        self.first(query_scalar!("SELECT to_json(file_store_fault) FROM sandpool.installation")).await
    }

    /// Judges a batch of the files that have not been used for a day. One that a stage names, or that is among `named`,
    /// counts as used now. Returns the others, now marked for deletion, as namespaces and hashes,
    /// and whether there may be more.
    pub async fn mark_unused_files(&self, named: &[String]) -> Result<(Vec<(String, String)>, bool)> {
        let doom = query_scalar! {"
            WITH old AS (
                SELECT namespace, sha256, (namespace || '/' || sha256) IN (SELECT unnest($1::text[])) OR EXISTS (
                    SELECT FROM sandpool.stages s WHERE s.namespace = f.namespace AND input_files @> ARRAY[sha256]) OR EXISTS (
                    SELECT FROM sandpool.evidence e JOIN sandpool.stages s ON s.id = stage_id
                    WHERE e.sha256 = f.sha256 AND s.namespace = f.namespace) AS named
                FROM sandpool.files f WHERE used_at < now() - interval '1 day' LIMIT 200 FOR UPDATE SKIP LOCKED),
            judged AS (
                UPDATE sandpool.files f SET used_at = CASE WHEN named THEN now() ELSE used_at END,
                    doomed_at = CASE WHEN NOT named THEN now() END, bytes = CASE WHEN named THEN bytes END
                FROM old WHERE (f.namespace, f.sha256) = (old.namespace, old.sha256) RETURNING old.*)
            SELECT json_build_array(array(SELECT json_build_array(namespace, sha256) FROM judged WHERE NOT named), EXISTS (SELECT FROM judged))",
        named};
        self.one(doom).await
    }

    pub async fn has_unused_files(&self) -> Result<bool> {
        self.one(query_scalar!(
            "SELECT to_json(EXISTS (SELECT FROM sandpool.files WHERE used_at < now() - interval '1 day'))"
        ))
        .await
    }

    /// Returns those of `jobs` that have no stage row to protect their files from the garbage collector.
    pub async fn jobs_without_rows(&self, jobs: &[Uuid]) -> Result<Vec<Uuid>> {
        let without = query_scalar! {"SELECT to_json(uid) FROM unnest($1::uuid[]) uid WHERE NOT EXISTS (SELECT FROM sandpool.stages WHERE job_uid = uid)",
        jobs};
        self.all(without).await
    }

    /// Records a disc before it is uploaded, and retires the lease's earlier discs.
    pub async fn intend_disc(&self, disc: &Disc, pool: &Pool, vmid: i32, lease: Uuid) -> Result<()> {
        self.retire_discs(lease).await?;
        let intend = query! {"INSERT INTO sandpool.discs (id, pool_uid, node, storage, vmid, lease_id) VALUES ($1, $2, $3, $4, $5, $6)",
        disc.id, pool.uid, &disc.node, &disc.storage, vmid, lease};
        self.change(intend).await.map(drop)
    }

    pub async fn disc_uploaded(&self, disc: &Disc) -> Result<()> {
        self.change(query!("UPDATE sandpool.discs SET uploaded = true WHERE id = $1", disc.id)).await.map(drop)
    }

    pub async fn retire_discs(&self, lease: Uuid) -> Result<()> {
        let retire =
            query_scalar!("UPDATE sandpool.discs SET lease_id = NULL WHERE lease_id = $1 RETURNING to_json(id)", lease);
        let retired: Vec<Uuid> = self.all(retire).await?;
        self.announce(retired.into_iter().map(Change::DiscUnused));
        Ok(())
    }

    /// Records a disc of ours that has been found, unless it is known.
    pub async fn adopt_disc(&self, disc: &Disc, pool: &Pool) -> Result<bool> {
        let adopt = query! {"INSERT INTO sandpool.discs (id, pool_uid, node, storage, uploaded) VALUES ($1, $2, $3, $4, true) ON CONFLICT DO NOTHING",
        disc.id, pool.uid, &disc.node, &disc.storage};
        self.change_and_announce(adopt, Change::DiscUnused(disc.id)).await
    }

    /// Returns the discs that no VM needs, or only the one with `id`.
    pub async fn unused_discs(&self, id: Option<Uuid>) -> Result<Vec<UnusedDisc>> {
        let unused = query_scalar! {"
            SELECT to_json(r) FROM (
                SELECT d.*, to_json(p) AS pool, extract(epoch FROM now() - created_at) AS age_seconds
                FROM sandpool.discs d JOIN sandpool.pools p ON p.uid = pool_uid WHERE ($1::uuid IS NULL OR id = $1)
                AND NOT EXISTS (SELECT FROM public.vm_pool_leases l WHERE l.vmid = d.vmid AND l.lease_id = d.lease_id)) r", id};
        self.all(unused).await
    }

    pub async fn forget_disc(&self, unused: &UnusedDisc) -> Result<()> {
        let changed = Change::VmChanged { pool: unused.pool.uid, job: None };
        let forget = query!("DELETE FROM sandpool.discs WHERE id = $1", unused.disc.id);
        self.change_and_announce(forget, changed).await.map(drop)
    }
}
