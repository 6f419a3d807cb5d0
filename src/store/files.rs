//! The catalogue of the file store, and the discs on which files travel.
//!
//! | A file's row | `bytes` | `doomed_at` | `times_erased` |
//! |---|---|---|---|
//! | Is being written for the first time | null | null | 0 |
//! | Is stored | set | null | any |
//! | Is being deleted, so that no write may begin | null | set | any |
//! | Has been erased, and stays an hour to stop the writes that were under way | null | null | more than 0 |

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

/// A write that has begun. It has the number of times that the file had been erased by then.
#[derive(Deserialize, Clone, Copy)]
pub struct Write(i32);

impl Catalogue {
    /// Records that a file is about to be written, by a user or for a job. Returns `None` while the file is being
    /// deleted, or if that job's sample has been erased.
    pub async fn begin_write(&self, namespace: &str, sha256: &str, job: Option<Uuid>) -> Result<Option<Write>> {
        let begin = query_scalar! {"
            WITH run AS (SELECT job_uid, is_scrubbed FROM sandpool.runs WHERE job_uid = $3 FOR SHARE),
            begun AS (INSERT INTO sandpool.evidence_writes SELECT job_uid, $2 FROM run WHERE NOT is_scrubbed ON CONFLICT DO NOTHING)
            INSERT INTO sandpool.files AS f (namespace, sha256) SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM run WHERE is_scrubbed)
            ON CONFLICT (namespace, sha256) DO UPDATE SET used_at = now(), doomed_at = NULL
            WHERE f.doomed_at IS NULL OR (f.doomed_at < now() - interval '5 minutes' AND f.times_erased = 0)
            RETURNING to_json(times_erased)", namespace, sha256, job};
        self.0.first(begin).await
    }

    /// Records that all of a file's bytes were sent, which shows that the sender's namespace has it by right.
    /// Returns false if the file has been erased or marked for deletion meanwhile, and not stored again. The caller
    /// must then delete it. That counts as another erasure, since it may also delete what another writer has just sent.
    pub async fn end_write(
        &self,
        namespace: &str,
        sha256: &str,
        Write(times_erased): Write,
        bytes: u64,
    ) -> Result<bool> {
        let end = query_scalar! {"
            INSERT INTO sandpool.files AS f (namespace, sha256, bytes, stored_at) VALUES ($1, $2, $3, now())
            ON CONFLICT (namespace, sha256) DO UPDATE
            SET (bytes, doomed_at, times_erased, stored_at, used_at) = (
                SELECT CASE WHEN is_valid THEN $3 END, CASE WHEN NOT is_valid THEN now() END, f.times_erased + (NOT is_valid)::integer,
                    now(), CASE WHEN is_valid THEN now() ELSE now() - interval '23 hours' END
                FROM (SELECT f.bytes IS NOT NULL OR (f.times_erased = $4 AND f.doomed_at IS NULL) AS is_valid) write)
            RETURNING to_json(bytes IS NOT NULL)", namespace, sha256, bytes.cast_signed(), times_erased};
        self.0.one(end).await
    }

    /// Records that an erased file's content is gone. Its row counts as unused in an hour, and the content is then
    /// deleted once more, in case a writer that was under way has died before it could take that back.
    pub async fn erased(&self, namespace: &str, sha256: &str) -> Result<()> {
        let erased = query! {"UPDATE sandpool.files SET doomed_at = NULL, used_at = now() - interval '23 hours' WHERE namespace = $1 AND sha256 = $2",
        namespace, sha256};
        self.0.change(erased).await.map(drop)
    }

    /// Records that a stored file is in use. Returns false if it is no longer stored.
    pub async fn touch(&self, namespace: &str, sha256: &str) -> Result<bool> {
        let touch = query!(
            "UPDATE sandpool.files SET used_at = now() WHERE namespace = $1 AND sha256 = $2 AND bytes IS NOT NULL",
            namespace,
            sha256
        );
        self.0.change(touch).await
    }

    /// Returns whether the file has been erased, or might belong only to an earlier namespace of the same name.
    pub async fn is_hidden(&self, namespace: &str, sha256: &str) -> Result<bool> {
        let hidden = query_scalar! {"
            SELECT to_json(coalesce(max(stored_at), '-infinity') < sandpool.namespace_since($1) OR bool_or(times_erased > 0 AND bytes IS NULL) IS TRUE)
            FROM sandpool.files WHERE namespace = $1 AND sha256 = $2", namespace, sha256};
        self.0.one(hidden).await
    }

    /// Returns whether all of a file has been stored.
    pub async fn has(&self, namespace: &str, sha256: &str) -> Result<bool> {
        let has = query_scalar! {"SELECT to_json(EXISTS (SELECT FROM sandpool.files WHERE namespace = $1 AND sha256 = $2 AND bytes IS NOT NULL))",
        namespace, sha256};
        self.0.one(has).await
    }

    /// Records that a file's content is gone. The row of one that has been erased stays until it is unused.
    pub async fn forget(&self, namespace: &str, sha256: &str) -> Result<()> {
        let forget = query! {"
            WITH gone AS (
                DELETE FROM sandpool.files WHERE namespace = $1 AND sha256 = $2 AND (times_erased = 0 OR used_at < now() - interval '1 day')
                RETURNING sha256)
            UPDATE sandpool.files SET bytes = NULL WHERE namespace = $1 AND sha256 = $2 AND NOT EXISTS (TABLE gone)", namespace, sha256};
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
                SELECT namespace, sha256, (bytes IS NOT NULL OR times_erased = 0) AND sandpool.is_named(f, $1) AS named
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
