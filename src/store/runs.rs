//! Finds the runs of a sample, an analysis or a job's name, for as long as history is kept.

use super::{Reader, Result};
use crate::model::identity::storable;
use crate::model::run::{Outline, Run};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;
use sqlx::query_scalar;
use uuid::Uuid;

/// A search for runs. A run must match one of the first four fields, and the namespace if that is set.
#[skip_serializing_none]
#[derive(Serialize, Deserialize, Default)]
pub struct RunFilter {
    /// The start of the sample's SHA-256.
    pub sample: Option<String>,
    pub analysis: Option<Uuid>,
    pub job: Option<String>,
    /// The uid of the job.
    pub uid: Option<Uuid>,
    pub namespace: Option<String>,
    /// How many of the latest matches to pass over.
    pub skip: Option<u32>,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(flatten)]
    run: Run,
    /// Runs from before outlines were kept have none.
    outline: Option<Vec<Outline>>,
}

impl Reader {
    /// Returns the latest `limit` matches, latest first.
    pub async fn runs(&self, filter: &RunFilter, limit: i64) -> Result<Vec<Run>> {
        let [sample, job] = [&filter.sample, &filter.job].map(|text| text.as_deref().map(storable));
        // A command's result is no JSON that PostgreSQL can read, since what a guest prints may have a NUL.
        let runs = query_scalar! {r#"
            SELECT json_strip_nulls(json_build_object('namespace', r.namespace, 'job', r.job, 'uid', r.job_uid, 'analysisId', r.analysis_id, 'attempt', r.attempt,
                'profile', profile, 'outline', outline, 'startTime', r.queued_at, 'completionTime', closed_at, 'stages', stages,
                'sample', CASE WHEN coalesce(r.sample_sha256, sample_name) IS NOT NULL THEN json_build_object('sha256', r.sample_sha256, 'name', sample_name) END,
                'phase', CASE WHEN closed_at IS NULL THEN 'Running' WHEN reasons IS NOT NULL OR is_cut_short THEN 'Failed' ELSE 'Succeeded' END,
                'reason', coalesce(reasons[1], CASE WHEN is_cut_short THEN 'LeaseReleased' END),
                'message', coalesce(messages[1], CASE WHEN is_cut_short THEN 'the job was deleted between two stages' END),
                'erased', (SELECT json_build_object('user', requested_by, 'time', requested_at) FROM sandpool.erasures WHERE id = erasure_id)))
            FROM (SELECT * FROM sandpool.runs
                  WHERE ((sample_sha256 >= lower($1) AND sample_sha256 < lower($1) || 'g') OR analysis_id = $2 OR job = $3 OR job_uid = $6)
                    AND namespace = coalesce($4, namespace) AND queued_at >= sandpool.namespace_since(namespace)
                  ORDER BY queued_at DESC LIMIT $5 OFFSET $7) r,
            LATERAL (
                SELECT max(s.closed_at) AS closed_at, max(s.sample_name) AS sample_name,
                    count(*) < jsonb_array_length(r.outline) AND bool_and(s.closed_at IS NOT NULL AND outcome = 'succeeded') AS is_cut_short,
                    array_agg(reason ORDER BY position) FILTER (WHERE outcome = 'failed') AS reasons,
                    array_agg(message ORDER BY position) FILTER (WHERE outcome = 'failed') AS messages,
                    json_agg(json_build_object('name', name, 'pool', pool, 'reason', reason, 'template', template, 'replayed', replayed,
                        'phase', CASE WHEN outcome = 'failed' THEN 'Failed' WHEN outcome IS NOT NULL THEN 'Succeeded'
                                      WHEN state = 'running' THEN 'Running' ELSE 'Queued' END,
                        'vmid', CASE WHEN handed_over_at IS NOT NULL THEN vmid END, 'node', CASE WHEN handed_over_at IS NOT NULL THEN node END,
                        'queueTime', s.queued_at, 'startTime', handed_over_at, 'completionTime', ended_at,
                        'exitCode', substring(result FROM '^\{"exit_code":(-?\d+)')::bigint,
                        'observed', watch -> 'observed', 'afterMessage', watch -> 'after_fault',
                        'files', sandpool.stored_outputs(s.id), 'missingFiles', sandpool.missing_outputs(s.id)) ORDER BY position) AS stages
                FROM sandpool.stages s WHERE s.job_uid = r.job_uid) of_stages
            ORDER BY r.queued_at DESC"#,
        sample, filter.analysis, job, filter.namespace.as_deref(), limit, filter.uid, i64::from(filter.skip.unwrap_or_default())};
        let whole = |Stored { run, outline }| if let Some(outline) = outline { run.completed_by(outline) } else { run };
        Ok(self.all(runs).await?.into_iter().map(whole).collect())
    }
}
