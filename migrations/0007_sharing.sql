-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

ALTER TABLE sandpool.stages
    ADD COLUMN later_pools text[];                     -- those of the job's later stages
CREATE INDEX stages_by_turn ON sandpool.stages (pool, namespace, priority DESC, created_at, arrival)
    WHERE state = 'waiting' AND hold IS NULL;

ALTER TABLE public.vm_pool_leases
    ADD COLUMN vm_namespace text;                      -- of the job that has or had the VM; it counts only while there is one

SELECT set_config('sandpool.epoch', epoch::text, true) FROM sandpool.installation;
UPDATE public.vm_pool_leases SET vm_namespace = namespace FROM sandpool.stages WHERE id = stage_id;
SELECT set_config('sandpool.epoch', '', true);

-- When each namespace was last served by a pool that shares.
CREATE TABLE sandpool.turns (
    pool_uid  uuid NOT NULL REFERENCES sandpool.pools ON DELETE CASCADE,
    namespace text NOT NULL,
    turn      bigint NOT NULL,                         -- microseconds since 1970
    PRIMARY KEY (pool_uid, namespace)
);
