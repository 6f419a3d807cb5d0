-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

ALTER TABLE sandpool.stages
    ADD COLUMN held_until   timestamptz,               -- its lease outlasts it; before it has ended, that is only reserved
    ADD COLUMN hold_message text,
    ADD COLUMN hold_woken   boolean,
    ADD COLUMN frames       jsonb;                     -- its screenshots so far
CREATE INDEX stages_with_hold ON sandpool.stages (lease_id) WHERE held_until IS NOT NULL;

CREATE TABLE sandpool.consoles (
    lease_id  uuid NOT NULL,
    opened_by text NOT NULL,
    opened_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX consoles_by_lease ON sandpool.consoles (lease_id, opened_at);

-- The last 20 of a lease, earliest first; null if it had none.
CREATE FUNCTION sandpool.consoles_of(lease uuid) RETURNS json LANGUAGE sql STABLE
RETURN (SELECT json_agg(json_build_object('user', opened_by, 'time', opened_at) ORDER BY opened_at)
        FROM (SELECT * FROM sandpool.consoles WHERE lease_id = lease ORDER BY opened_at DESC LIMIT 20) latest);
