-- Taking a sample out of the database. controller/erasure.rs has the order of the steps.

-- Removes all that the erasure's runs have stored, and marks their files for deletion. It does nothing, and returns false,
-- until each of those runs is among the `deleted` jobs and holds no VM. The files in `unlisted` go too, though no row
-- lists them. Those in `named` stay, and are given as NAMESPACE/SHA256.
CREATE OR REPLACE FUNCTION sandpool.scrub(wanted bigint, deleted uuid[], unlisted text[], named text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    erasure sandpool.erasures := (SELECT e FROM sandpool.erasures e WHERE id = wanted);
    since timestamptz := sandpool.namespace_since(erasure.namespace);
    -- This lock waits for the jobs that are just beginning to store a file, and makes later ones see is_scrubbed.
    jobs uuid[] := array(SELECT job_uid FROM sandpool.runs WHERE erasure_id = wanted AND NOT is_scrubbed FOR UPDATE);
    stage_ids bigint[] := array(SELECT id FROM sandpool.stages WHERE job_uid = ANY (jobs));
    outputs text[];
BEGIN
    IF NOT jobs <@ deleted OR EXISTS (SELECT FROM sandpool.stages WHERE id = ANY (stage_ids) AND closed_at IS NULL)
       OR EXISTS (SELECT FROM public.vm_pool_leases WHERE status = 'leased' AND stage_id = ANY (stage_ids)) THEN
        RETURN false;
    END IF;
    UPDATE sandpool.erasures SET scrubbed_at = now() WHERE id = wanted;
    UPDATE sandpool.runs SET is_scrubbed = true, job = 'erased' WHERE job_uid = ANY (jobs);

    WITH listed AS (DELETE FROM sandpool.evidence WHERE stage_id = ANY (stage_ids) RETURNING sha256),
        begun AS (DELETE FROM sandpool.evidence_writes WHERE job_uid = ANY (jobs) RETURNING sha256)
    SELECT array(TABLE listed UNION TABLE begun UNION SELECT unnest(unlisted)) INTO outputs;
    UPDATE sandpool.stages SET job = 'erased', (sample_name, message, result, heartbeat, addresses, watch, hold_message, frames_gap,
        needs, wanted_files, input_files) = (NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)
    WHERE id = ANY (stage_ids);
    WITH lease AS (
        UPDATE sandpool.lease_history SET job = 'erased', sample_name = NULL, message = NULL
        WHERE lower(sample_sha256) COLLATE "C" = erasure.sha256 AND sample_sha256 IS NOT NULL AND namespace = erasure.namespace
          AND coalesce(queued_at, granted_at) >= since RETURNING lease_id)
    UPDATE sandpool.calls SET action = 'erased' WHERE lease_id IN (TABLE lease);
    UPDATE public.analysis_jobs SET sample_name = NULL WHERE lower(sample_hash_sha256) = erasure.sha256 AND id IN (
        SELECT a.id FROM sandpool.runs r JOIN sandpool.analyses a ON a.id = r.analysis_id
        WHERE r.job_uid = ANY (jobs) AND a.own_row AND a.namespace = erasure.namespace AND a.created_at >= since);
    -- The sample itself goes even where it is another run's output.
    UPDATE sandpool.evidence e SET (state, sha256, bytes, cause) = ('missing', NULL, NULL, 'it has been erased')
    FROM sandpool.stages s WHERE e.sha256 = erasure.sha256 AND s.id = stage_id AND s.namespace = erasure.namespace
      AND s.queued_at >= since AND output IS NOT NULL;

    -- The files are locked before they are judged, so that a job which begins to store one is either seen or made to wait.
    INSERT INTO sandpool.files (namespace, sha256) SELECT erasure.namespace, unnest(unlisted || erasure.sha256) ON CONFLICT DO NOTHING;
    PERFORM FROM sandpool.files WHERE namespace = erasure.namespace AND sha256 = ANY (outputs || erasure.sha256) FOR UPDATE;
    UPDATE sandpool.files f SET doomed_at = now(), bytes = NULL, times_erased = times_erased + 1
    WHERE namespace = erasure.namespace AND sha256 = ANY (outputs || erasure.sha256) AND (stored_at >= since OR bytes IS NULL)
      AND (sha256 = erasure.sha256 OR NOT sandpool.is_named(f, named));
    RETURN true;
END $$;

-- Returns whether a stage has the file as an input or an output, or is storing it, or else whether it is among `named`.
CREATE OR REPLACE FUNCTION sandpool.is_named(f sandpool.files, named text[]) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT (f.namespace || '/' || f.sha256) IN (SELECT unnest(named))
        OR EXISTS (SELECT FROM sandpool.stages WHERE namespace = f.namespace AND input_files @> ARRAY[f.sha256])
        OR EXISTS (SELECT FROM sandpool.evidence e JOIN sandpool.stages s ON s.id = stage_id WHERE e.sha256 = f.sha256 AND namespace = f.namespace)
        OR EXISTS (SELECT FROM sandpool.evidence_writes JOIN sandpool.runs USING (job_uid) WHERE sha256 = f.sha256 AND namespace = f.namespace) $$;

-- Returns the erasure that forbids a new job to run: one of its sample that is under way, or one of its very analysis and attempt.
CREATE OR REPLACE FUNCTION sandpool.erasure_of(stage sandpool.stages) RETURNS sandpool.erasures LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT e FROM sandpool.erasures e WHERE namespace = stage.namespace AND sha256 = stage.sample_sha256
            AND (scrubbed_at IS NULL OR id IN (SELECT erasure_id FROM sandpool.runs WHERE (analysis_id, attempt) = (stage.analysis_id, stage.attempt)))
            ORDER BY id DESC LIMIT 1);
END $$;
