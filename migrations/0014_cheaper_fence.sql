-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

-- The conditions of the triggers call this function, and PostgreSQL prepares those anew for each statement that writes.
-- It would parse and inline a function in SQL each time, which takes a sixth of a small write. One in PL/pgSQL stays compiled.
CREATE OR REPLACE FUNCTION sandpool.writer_epoch() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN nullif(pg_catalog.current_setting('sandpool.epoch', true), '')::pg_catalog.int8;
END $$;

-- The leader installs this routine with other parameters.
DROP FUNCTION IF EXISTS sandpool.write_slot;
