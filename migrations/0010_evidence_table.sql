-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

-- What each stage has left behind: one row for each output, stored or missing, and one for each frame of its screen.
CREATE TABLE sandpool.evidence (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,  -- rises in the order of collection
    stage_id bigint NOT NULL REFERENCES sandpool.stages ON DELETE CASCADE,
    output   text,                                             -- the output's name; null for a frame
    taken_at timestamptz,                                      -- when a frame was taken, if that is known
    state    text NOT NULL CHECK (state IN ('whole', 'cut', 'incomplete', 'missing')),
    sha256   text CHECK ((sha256 IS NULL) = (state = 'missing')),
    bytes    bigint,
    cause    text,                                             -- why it is incomplete or missing
    UNIQUE (stage_id, output)
);

INSERT INTO sandpool.evidence (stage_id, output, state, sha256, bytes, cause)
SELECT id, file ->> 'name',
    CASE WHEN file ->> 'sha256' IS NULL THEN 'missing' WHEN file ->> 'incomplete' IS NOT NULL THEN 'incomplete'
         WHEN (file -> 'truncated')::boolean THEN 'cut' ELSE 'whole' END,
    file ->> 'sha256', (file -> 'bytes')::bigint, coalesce(file ->> 'incomplete', file ->> 'message')
FROM sandpool.stages, jsonb_array_elements(files) WITH ORDINALITY AS listed (file, number) ORDER BY id, number;

INSERT INTO sandpool.evidence (stage_id, taken_at, state, sha256, bytes)
SELECT id, (frame ->> 'time')::timestamptz, 'whole', frame ->> 'sha256', (frame -> 'bytes')::bigint
FROM sandpool.stages, jsonb_array_elements(frames) WITH ORDINALITY AS listed (frame, number) ORDER BY id, number;

-- A stage that has ended no longer lists its frames. They are those of its files that are neither inputs nor outputs.
-- A replay has the frames of the run that it shows.
INSERT INTO sandpool.evidence (stage_id, state, sha256, bytes)
SELECT s.id, 'whole', frame, (SELECT bytes FROM sandpool.files WHERE (namespace, sha256) = (s.namespace, frame))
FROM sandpool.stages s
JOIN sandpool.stages run ON (run.analysis_id, run.attempt, run.name) = (s.analysis_id, s.attempt, s.name)
    AND run.handed_over_at IS NOT NULL AND NOT run.replayed,
unnest(run.named_files) WITH ORDINALITY AS listed (frame, number)
WHERE s.state = 'ended' AND s.handed_over_at IS NOT NULL
  AND frame <> ALL (array_remove(run.wanted_files || run.sample_sha256, NULL))
  AND NOT coalesce(run.files, '[]') @> jsonb_build_array(jsonb_build_object('sha256', frame))
ORDER BY s.id, number;

CREATE INDEX evidence_by_file ON sandpool.evidence (sha256);
CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON sandpool.evidence
    WHEN (sandpool.writer_epoch() IS NOT NULL) EXECUTE FUNCTION sandpool.fence();

-- A stage's own row now keeps only its sample and its inputs in the file store.
UPDATE sandpool.stages SET named_files = nullif(array_remove(wanted_files || sample_sha256, NULL), '{}')
WHERE id IN (SELECT stage_id FROM sandpool.evidence);
ALTER TABLE sandpool.stages DROP COLUMN files, DROP COLUMN frames;
ALTER TABLE sandpool.stages RENAME named_files TO input_files;

-- "Hold" now means only a VM that is held after its stage, and "store" alone means only this database.
DROP FUNCTION sandpool.hold;
ALTER TABLE sandpool.stages RENAME hold TO deferral;
ALTER INDEX sandpool.stages_held RENAME TO stages_deferred;
ALTER TABLE sandpool.pools RENAME held_up_at TO stuck_since;
ALTER TABLE sandpool.stages RENAME needs_store TO needs_file_store;
ALTER TABLE sandpool.installation RENAME files_fault TO file_store_fault;
ALTER TABLE sandpool.turns RENAME TO last_grants;
ALTER TABLE sandpool.last_grants RENAME turn TO micros;
DROP FUNCTION IF EXISTS sandpool.missing_file;
