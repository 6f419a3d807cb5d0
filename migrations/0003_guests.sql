-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

ALTER TABLE sandpool.pools
    ADD COLUMN trouble text;                           -- why its VMs keep failing to come; unlike not_ready, it stops no try

ALTER TABLE sandpool.stages
    ADD COLUMN waiting_since  timestamptz,             -- what the queue timeout counts from, if not from queued_at
    ADD COLUMN needs          jsonb,                   -- what this stage and the later ones ask of their pools
    ADD COLUMN command_ticket jsonb,                   -- set with command_sent, if a script runs the command
    ADD COLUMN provisioning   jsonb;                   -- when each step of making its VM began

ALTER TABLE public.vm_pool_leases
    ADD COLUMN vm_cloned_at timestamptz;
