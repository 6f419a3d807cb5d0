//! Requests to erase a sample, and the transitions that carry them out.

use super::history::ExternalWriter;
use super::{Leader, Reader, Result};
use crate::model::identity::storable;
use crate::model::run::Erased;
use serde::{Deserialize, Serialize};
use sqlx::{query, query_scalar};
use uuid::Uuid;

/// What a namespace has of a sample.
#[derive(Serialize, Deserialize, Debug)]
#[serde(rename_all = "camelCase")]
pub struct Traces {
    /// The runs that have not been erased. If nothing else is left of the sample, its jobs that have no run yet.
    pub runs: usize,
    /// Whether the file store has the sample, or a part of it.
    pub stored: bool,
    /// The latest request to erase it.
    pub erased: Option<Erased>,
    /// Whether a request has yet to be carried out.
    pub pending: bool,
}

#[derive(Deserialize)]
pub struct Erasure {
    pub id: i64,
    pub namespace: String,
    pub sha256: String,
    pub is_scrubbed: bool,
}

impl Reader {
    pub async fn traces(&self, namespace: &str, sha256: &str) -> Result<Traces> {
        let traces = query_scalar! {"
            WITH erasure AS (SELECT * FROM sandpool.erasures WHERE namespace = $1 AND sha256 = $2 AND requested_at >= sandpool.namespace_since($1))
            SELECT json_build_object(
                'runs', (SELECT count(*) FROM sandpool.runs WHERE namespace = $1 AND sample_sha256 = $2 AND NOT is_scrubbed AND queued_at >= since),
                'stored', EXISTS (SELECT FROM sandpool.files WHERE namespace = $1 AND sha256 = $2
                                  AND CASE WHEN bytes IS NULL THEN times_erased = 0 OR (doomed_at IS NULL AND used_at > now() - interval '22 hours')
                                           ELSE stored_at >= since END),
                'erased', (SELECT json_build_object('user', requested_by, 'time', requested_at) FROM erasure ORDER BY id DESC LIMIT 1),
                'pending', EXISTS (SELECT FROM erasure WHERE done_at IS NULL))
            FROM sandpool.namespace_since($1) since", namespace, sha256};
        self.one(traces).await
    }
}

impl ExternalWriter {
    /// Records a request, unless one is still to be begun, and notifies the leader.
    pub async fn request_erasure(&self, namespace: &str, sha256: &str, user: &str) -> Result<()> {
        let request = query! {"
            WITH erasure AS (
                INSERT INTO sandpool.erasures (namespace, sha256, requested_by) SELECT $1, $2, left($3, 253)
                WHERE NOT EXISTS (SELECT FROM sandpool.erasures WHERE namespace = $1 AND sha256 = $2 AND scrubbed_at IS NULL))
            SELECT FROM pg_notify('sandpool', json_build_object('erasure_in', $1::text)::text)", namespace, sha256, storable(user)};
        self.0.change(request).await.map(drop)
    }
}

impl Leader {
    pub async fn pending_erasures(&self) -> Result<Vec<Erasure>> {
        let pending = query_scalar! {"
        SELECT json_build_object('id', id, 'namespace', namespace, 'sha256', sha256, 'is_scrubbed', scrubbed_at IS NOT NULL)
        FROM sandpool.erasures WHERE done_at IS NULL ORDER BY id"};
        self.all(pending).await
    }

    /// Marks the sample's runs as this erasure's, and returns the uid and the name of each one's job.
    pub async fn mark_erased_runs(&self, erasure: &Erasure) -> Result<Vec<(Uuid, String)>> {
        let mark = query_scalar! {"
            UPDATE sandpool.runs r SET erasure_id = e.id FROM sandpool.erasures e
            WHERE e.id = $1 AND r.namespace = e.namespace AND sample_sha256 = e.sha256 AND NOT is_scrubbed
            AND queued_at >= sandpool.namespace_since(e.namespace) RETURNING json_build_array(job_uid, job)", erasure.id};
        self.all(mark).await
    }

    /// Returns false if it is too soon. `routines/erasures.sql` has the rest.
    pub async fn scrub(
        &self,
        erasure: &Erasure,
        deleted_jobs: &[Uuid],
        doomed: &[String],
        kept: &[String],
    ) -> Result<bool> {
        self.one(query_scalar!(
            "SELECT to_json(sandpool.scrub($1, $2, $3, $4))",
            erasure.id,
            deleted_jobs,
            doomed,
            kept
        ))
        .await
    }

    /// Returns one of the files that are to be erased. Nobody can store it anew until that is done.
    pub async fn next_erased_file(&self, erasure: &Erasure) -> Result<Option<String>> {
        let next = query_scalar! {"
            SELECT to_json(sha256) FROM sandpool.files WHERE namespace = $1 AND doomed_at IS NOT NULL AND times_erased > 0 LIMIT 1",
        erasure.namespace};
        self.first(next).await
    }

    /// Returns false, and has the erasure begin again, if a job of the sample has arrived since the scrub began.
    pub async fn finish_erasure(&self, erasure: &Erasure) -> Result<bool> {
        let finish = query_scalar! {"
            UPDATE sandpool.erasures SET scrubbed_at = CASE WHEN is_done THEN scrubbed_at END, done_at = CASE WHEN is_done THEN now() END
            FROM (SELECT NOT EXISTS (SELECT FROM sandpool.runs WHERE erasure_id = $1 AND NOT is_scrubbed) AS is_done) runs
            WHERE id = $1 RETURNING to_json(is_done)", erasure.id};
        self.one(finish).await
    }
}
