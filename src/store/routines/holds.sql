-- Gives a stage one of its pool's holds, unless it has one. Returns null on success, and otherwise the reason.
CREATE OR REPLACE FUNCTION sandpool.reserve_hold(wanted bigint, target uuid) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    pool sandpool.pools;
    others integer;
    sources integer;
BEGIN
    PERFORM pg_advisory_xact_lock(1935765092, 6);
    SELECT * INTO pool FROM sandpool.pools WHERE uid = target;
    SELECT count(*) INTO others FROM public.vm_pool_leases l JOIN sandpool.stages s ON s.id = stage_id
    WHERE pool_uid = target AND status = 'leased' AND l.vmid = s.vmid AND held_until IS NOT NULL AND s.id <> wanted;
    -- A stopped VM stays for as long as a VM that has its disks is held.
    SELECT count(*) INTO sources FROM public.vm_pool_leases l JOIN sandpool.stages s ON s.id = stage_id
    WHERE pool_uid = target AND status = 'leased' AND held_until IS NULL AND stopped IS NOT NULL
    AND EXISTS (SELECT FROM sandpool.stages WHERE job_uid = s.job_uid AND (id = wanted OR held_until > now()));
    IF pool.recipe ->> 'holds' IS NULL THEN
        RETURN format('pool "%s" allows no holds; set its spec.holds', pool.name);
    ELSIF others >= (pool.recipe #> '{holds,max}')::integer THEN
        RETURN format('pool "%s" is at its spec.holds.max of %s', pool.name, pool.recipe #> '{holds,max}');
    ELSIF NOT EXISTS (SELECT FROM public.vm_pool_leases WHERE pool_uid = target AND NOT draining AND vm_state <> 'blocked'
                      OFFSET others + sources + 1) THEN
        RETURN format('it would take the last slot of pool "%s"', pool.name);
    END IF;
    UPDATE sandpool.stages SET held_until = now() WHERE id = wanted AND state = 'running';
    RETURN NULL;
END $$;
