-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

ALTER TABLE sandpool.stages
    ADD COLUMN watch         jsonb,                           -- what has been seen of its guest
    ADD COLUMN stopped       jsonb,                           -- its VM was stopped, so that a later stage can read its disks
    ADD COLUMN readers       jsonb,                           -- those of it and the later stages that have `disks`
    ADD COLUMN claims        jsonb,                           -- if its disks are read, the slots that its job can come to need
    ADD COLUMN is_continuing boolean NOT NULL DEFAULT false;  -- its job has had a VM kept or stopped, and so goes first
CREATE INDEX stages_claiming ON sandpool.stages (job_uid)
    WHERE claims IS NOT NULL AND closed_at IS NULL AND state <> 'waiting' AND NOT replayed;
CREATE INDEX stages_continuing ON sandpool.stages (pool, priority DESC, created_at, arrival)
    WHERE state = 'waiting' AND deferral IS NULL AND is_continuing;

UPDATE sandpool.stages SET needs = replace(needs::text, '"kept_pool":', '"other_pool":')::jsonb
WHERE state <> 'ended' AND needs @? '$[*].kept_pool';
