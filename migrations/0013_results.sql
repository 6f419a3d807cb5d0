-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

-- Each request to erase a sample from a namespace.
CREATE TABLE sandpool.erasures (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    namespace    text NOT NULL,
    sha256       text NOT NULL,
    requested_by text NOT NULL,
    requested_at timestamptz NOT NULL DEFAULT now(),
    scrubbed_at  timestamptz,                          -- the database has nothing more of it
    done_at      timestamptz                           -- nor has the file store
);
CREATE INDEX erasures_by_sample ON sandpool.erasures (namespace, sha256);
CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON sandpool.erasures
    WHEN (sandpool.writer_epoch() IS NOT NULL) EXECUTE FUNCTION sandpool.fence();

-- One row for each job, by which its stages are found once the job is gone.
CREATE TABLE sandpool.runs (
    job_uid       uuid PRIMARY KEY,
    namespace     text NOT NULL,
    job           text NOT NULL,
    analysis_id   uuid NOT NULL REFERENCES sandpool.analyses ON DELETE CASCADE,
    attempt       integer NOT NULL,
    sample_sha256 text COLLATE "C",
    profile       text,
    outline       jsonb,                               -- what each stage of the spec was to do
    queued_at     timestamptz NOT NULL DEFAULT now(),
    erasure_id    bigint REFERENCES sandpool.erasures,
    is_scrubbed   boolean NOT NULL DEFAULT false
);
INSERT INTO sandpool.runs (job_uid, namespace, job, analysis_id, attempt, sample_sha256, queued_at)
SELECT job_uid, namespace, job, analysis_id, attempt, lower(sample_sha256), queued_at FROM sandpool.stages
WHERE position = 0 AND analysis_id IN (SELECT id FROM sandpool.analyses);
CREATE INDEX runs_by_analysis ON sandpool.runs (analysis_id);
CREATE INDEX runs_by_job ON sandpool.runs (job);
CREATE INDEX runs_by_sample ON sandpool.runs (sample_sha256) WHERE sample_sha256 IS NOT NULL;
CREATE INDEX runs_by_erasure ON sandpool.runs (erasure_id) WHERE erasure_id IS NOT NULL;

-- Each file that a job has begun to store. A crash or a cancel can keep it from ever becoming a row of evidence.
CREATE TABLE sandpool.evidence_writes (
    job_uid uuid NOT NULL REFERENCES sandpool.runs ON DELETE CASCADE,
    sha256  text NOT NULL,
    PRIMARY KEY (job_uid, sha256)
);
CREATE INDEX evidence_writes_by_file ON sandpool.evidence_writes (sha256);

ALTER TABLE sandpool.files
    ADD COLUMN times_erased integer NOT NULL DEFAULT 0;  -- a write that sees this change takes its content back
CREATE INDEX files_being_erased ON sandpool.files (namespace) WHERE doomed_at IS NOT NULL AND times_erased > 0;

ALTER TABLE sandpool.stages
    ADD COLUMN template jsonb;                         -- the vmid and the fingerprint of what its VM was cloned from

CREATE INDEX lease_history_by_hash ON sandpool.lease_history ((lower(sample_sha256) COLLATE "C")) WHERE sample_sha256 IS NOT NULL;
-- A whole name can be too long for an index.
CREATE INDEX lease_history_by_name ON sandpool.lease_history (left(sample_name, 200)) WHERE sample_name IS NOT NULL;

-- What users have run, read and written in leased VMs.
CREATE TABLE sandpool.calls (
    lease_id uuid NOT NULL,
    id       uuid NOT NULL,                            -- chosen by the caller, who repeats it in a retry
    made_by  text NOT NULL,
    made_at  timestamptz NOT NULL DEFAULT now(),
    action   text NOT NULL,
    ticket   jsonb NOT NULL,                           -- the only right to run it that is ever used
    PRIMARY KEY (lease_id, id)
);

-- A stage's outputs as its status lists them; null if it has none.
CREATE FUNCTION sandpool.stored_outputs(stage bigint) RETURNS json LANGUAGE sql STABLE
RETURN (SELECT json_agg(json_build_object('name', output, 'sha256', sha256, 'bytes', bytes, 'truncated', state <> 'whole', 'incomplete', cause) ORDER BY id)
        FROM sandpool.evidence WHERE stage_id = stage AND output IS NOT NULL AND state <> 'missing');
CREATE FUNCTION sandpool.missing_outputs(stage bigint) RETURNS json LANGUAGE sql STABLE
RETURN (SELECT json_agg(json_build_object('name', output, 'message', cause) ORDER BY id)
        FROM sandpool.evidence WHERE stage_id = stage AND state = 'missing');
