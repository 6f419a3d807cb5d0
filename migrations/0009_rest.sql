-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

-- On Proxmox VE 9, a VM that starts just after its vmid's last one has stopped can stall for 30 seconds.
ALTER TABLE public.vm_pool_leases
    ADD COLUMN resting_since timestamptz;              -- when the last VM on this vmid had stopped

-- Of a VM that another writer made, only the end of its lease is known.
DROP INDEX public.vm_pool_leases_empty;
CREATE INDEX vm_pool_leases_empty ON public.vm_pool_leases (pool_uid, greatest(released_at, resting_since) NULLS FIRST, vmid)
    WHERE status <> 'leased' AND NOT draining AND vm_state = 'absent';
