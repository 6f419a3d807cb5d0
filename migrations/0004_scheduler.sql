-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

-- All waiting is in the queue. A stage that waits in a slot goes back to its place there.
SELECT set_config('sandpool.epoch', epoch::text, true) FROM sandpool.installation;
UPDATE public.vm_pool_leases SET status = 'released', end_reason = 'Requeued' WHERE vm_state = 'pending' AND status = 'leased';
UPDATE public.vm_pool_leases SET vm_state = 'absent', problem = NULL, problem_message = NULL WHERE vm_state = 'pending';
UPDATE sandpool.stages SET state = 'waiting', lease_id = NULL, vmid = NULL
WHERE state = 'granted' AND lease_id IN (SELECT lease_id FROM sandpool.lease_history WHERE reason = 'Requeued' AND ended_at = now());
SELECT set_config('sandpool.epoch', '', true);

ALTER TABLE public.vm_pool_leases
    DROP CONSTRAINT vm_pool_leases_vm_state_check,
    ADD CHECK (vm_state IN ('absent', 'cloning', 'starting', 'ready', 'dirty', 'blocked'));
ALTER TABLE sandpool.pools DROP COLUMN failures, DROP COLUMN last_failure, DROP COLUMN retry_at,
    ADD COLUMN held_up_at timestamptz;                 -- since when it can finish no VM

DROP FUNCTION sandpool.grant_next;
DROP INDEX public.vm_pool_leases_free;
CREATE INDEX vm_pool_leases_empty ON public.vm_pool_leases (pool_uid, released_at NULLS FIRST, vmid)
    WHERE status <> 'leased' AND NOT draining AND vm_state = 'absent';
CREATE INDEX vm_pool_leases_spare ON public.vm_pool_leases (pool_uid)
    WHERE status <> 'leased' AND vm_state IN ('cloning', 'starting', 'ready');

ALTER TABLE sandpool.installation ADD COLUMN leader uuid;  -- the process that began the latest term
-- The run of the server in which that term began. A crash empties it, and a restart makes it differ.
CREATE UNLOGGED TABLE sandpool.server_run (started_at timestamptz NOT NULL);
