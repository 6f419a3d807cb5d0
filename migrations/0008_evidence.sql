-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

DROP FUNCTION IF EXISTS sandpool.intend_clone;

ALTER TABLE sandpool.stages
    ADD COLUMN asked_seconds double precision,         -- for how long its guest has been asked for its outputs
    ADD COLUMN may_be_paused boolean,                  -- its VM has had to wait while they were read
    ADD COLUMN looked_at timestamptz,                  -- when its screen was last looked at
    ADD COLUMN frames_gap text;                        -- why its screen first went unseen for a while

-- A name can pass from one namespace to another. What was stored under it before `since` is an earlier one's.
CREATE TABLE sandpool.namespaces (
    name  text PRIMARY KEY,
    uid   uuid,                                        -- null until the first leader has looked, and nil if there was none
    since timestamptz NOT NULL DEFAULT '-infinity'
);
INSERT INTO sandpool.namespaces (name)
SELECT namespace FROM sandpool.analyses UNION SELECT namespace FROM sandpool.files
UNION SELECT namespace FROM sandpool.lease_history WHERE namespace IS NOT NULL;

CREATE FUNCTION sandpool.namespace_since(text) RETURNS timestamptz LANGUAGE sql STABLE
RETURN coalesce((SELECT since FROM sandpool.namespaces WHERE name = $1), '-infinity');

ALTER TABLE sandpool.files
    ADD COLUMN stored_at timestamptz NOT NULL DEFAULT '-infinity';  -- when someone last sent all of its content

-- A pool with no isolation now has the strictest. It grants nothing until it has been surveyed, and its leases finish.
ALTER TABLE public.vm_pool_leases
    ADD COLUMN unchecked_lease uuid;                   -- the lease that was granted when its pool had no rule

SELECT set_config('sandpool.epoch', epoch::text, true) FROM sandpool.installation;
UPDATE public.vm_pool_leases SET unchecked_lease = lease_id FROM sandpool.pools
WHERE uid = pool_uid AND status = 'leased' AND recipe ->> 'isolation' IS NULL;
UPDATE sandpool.pools SET not_ready = 'NotIsolated' WHERE not_ready IS NULL AND recipe ->> 'isolation' IS NULL;
SELECT set_config('sandpool.epoch', '', true);
