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

-- What to tell a stage of which a need is not met; null if all are. A pool that does not exist yet may come to meet them.
CREATE FUNCTION sandpool.refusal(stage sandpool.stages) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF stage.needs IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT need ->> 'refusal' FROM jsonb_array_elements(stage.needs) need
            JOIN sandpool.pools ON name = need ->> 'pool' AND NOT deleting
            WHERE recipe ->> (need ->> 'feature') IS NULL LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION sandpool.hold(stage sandpool.stages, pool sandpool.pools) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF stage.namespace <> ALL (pool.namespaces) THEN
        RETURN 'NamespaceNotAllowed';
    ELSIF EXISTS (SELECT FROM public.vm_pool_leases
                  WHERE status = 'leased' AND analysis_id = stage.analysis_id AND guest_type = pool.guest_type)
       OR EXISTS (SELECT FROM sandpool.stages twin
                  WHERE (twin.analysis_id, twin.attempt, twin.name) = (stage.analysis_id, stage.attempt, stage.name)
                    AND (twin.state = 'granted' OR (twin.handed_over_at IS NOT NULL AND NOT twin.replayed))) THEN
        RETURN 'AnalysisBusy';
    ELSIF sandpool.refusal(stage) IS NOT NULL THEN
        RETURN 'InvalidSpec';
    END IF;
    RETURN NULL;
END $$;
