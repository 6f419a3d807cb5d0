-- Why a stage cannot be served, and the transitions of a job that take several steps.

-- Returns the refusal for a need of the stage that is not met; null if all are. A pool that does not exist yet causes
-- no refusal, since it may come to meet them.
CREATE OR REPLACE FUNCTION sandpool.refusal(stage sandpool.stages) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF stage.needs IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN coalesce(
        (SELECT need ->> 'refusal' FROM jsonb_array_elements(stage.needs) need
         JOIN sandpool.pools p ON p.name = need ->> 'pool' AND NOT p.deleting
         LEFT JOIN sandpool.pools other ON other.name = need ->> 'other_pool' AND NOT other.deleting
         WHERE CASE WHEN need ->> 'feature' = 'same_proxmox' THEN p.recipe -> 'secret' <> other.recipe -> 'secret'
                    WHEN need ->> 'feature' = 'same_bridge'
                        THEN other.uid IS NOT NULL AND (sandpool.private_bridge(p.recipe) = sandpool.private_bridge(other.recipe)) IS NOT TRUE
                    WHEN need ->> 'feature' = 'same_node' THEN sandpool.are_apart(p.recipe, other.recipe)
                    WHEN need ? 'other_pool' THEN p.guest_type = other.guest_type
                    WHEN need ? 'slots' THEN p.vmid_max - p.vmid_min + 1 < (need -> 'slots')::integer
                    WHEN need ->> 'feature' = 'desktop' THEN p.recipe #>> '{workplace,shell}' = 'PowerShell' AND p.recipe ->> 'user' IS NULL
                    ELSE p.recipe ->> (need ->> 'feature') IS NULL END LIMIT 1),
        CASE WHEN stage.readers IS NOT NULL THEN sandpool.disks_refusal(stage) END);
END $$;

-- Returns the pool of a later stage or a gateway that would leave the job waiting, and why. No VM is spent on a job that cannot finish.
CREATE OR REPLACE FUNCTION sandpool.closed_pool(stage sandpool.stages) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF stage.later_pools IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT json_build_array(wanted, CASE WHEN uid IS NULL THEN 'PoolNotFound' ELSE 'NamespaceNotAllowed' END)
            FROM unnest(stage.later_pools) wanted LEFT JOIN sandpool.pools ON name = wanted AND NOT deleting
            WHERE uid IS NULL OR stage.namespace <> ALL (namespaces) LIMIT 1);
END $$;

-- Returns the SHA-256 of an input that the stage waits for; null if all are stored.
CREATE OR REPLACE FUNCTION sandpool.missing_input(stage sandpool.stages) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT (SELECT wanted FROM unnest(stage.wanted_files) wanted WHERE NOT EXISTS (
    SELECT FROM sandpool.files WHERE namespace = stage.namespace AND sha256 = wanted AND bytes IS NOT NULL
    AND stored_at >= sandpool.namespace_since(stage.namespace)) LIMIT 1) $$;

-- Returns why this stage cannot be served although its pool can serve others; null if it can.
CREATE OR REPLACE FUNCTION sandpool.deferral(stage sandpool.stages, pool sandpool.pools) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF stage.namespace <> ALL (pool.namespaces) THEN
        RETURN 'NamespaceNotAllowed';
    ELSIF EXISTS (SELECT FROM public.vm_pool_leases
                  WHERE status = 'leased' AND analysis_id = stage.analysis_id AND guest_type = pool.guest_type)
       OR EXISTS (SELECT FROM sandpool.stages other
                  WHERE (other.analysis_id, other.attempt, other.name) = (stage.analysis_id, stage.attempt, stage.name)
                    AND (other.state = 'granted' OR (other.handed_over_at IS NOT NULL AND NOT other.replayed))) THEN
        RETURN 'AnalysisBusy';
    ELSIF sandpool.refusal(stage) IS NOT NULL THEN
        RETURN 'InvalidSpec';
    ELSIF sandpool.closed_pool(stage) IS NOT NULL THEN
        RETURN sandpool.closed_pool(stage) ->> 1;
    END IF;
    IF stage.readers IS NOT NULL THEN
        -- A source that was replayed has no VM. The job that ran it may still run this stage too.
        IF EXISTS (SELECT FROM sandpool.stages source WHERE job_uid = stage.job_uid AND replayed
                   AND stage.readers -> 0 ->> 'stage' = stage.name AND sandpool.reads(stage.readers -> 0, source.name)) THEN
            RETURN 'AnalysisBusy';
        ELSIF pool.recipe -> 'sources' <> '[]' AND sandpool.allowed_nodes(stage, pool) = '{}' THEN
            RETURN 'DisksUnreachable';
        END IF;
    END IF;
    IF stage.gateway_pool IS NOT NULL THEN
        IF sandpool.lacks_gateway(stage, pool) THEN
            RETURN 'GatewayUnavailable';
        END IF;
    END IF;
    IF stage.needs_file_store THEN
        RETURN coalesce((SELECT file_store_fault FROM sandpool.installation),
                        CASE WHEN sandpool.missing_input(stage) IS NOT NULL THEN 'InputMissing' END);
    END IF;
    RETURN NULL;
END $$;

-- Queues a stage, unless it has a row, and may grant it a warm VM. Returns null if it had a row, and otherwise an object
-- with what grant_at_once has returned.
CREATE OR REPLACE FUNCTION sandpool.join_queue(fields jsonb, identity text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    stage sandpool.stages := jsonb_populate_record(NULL::sandpool.stages, fields);
    analysis sandpool.analyses;
    erasure sandpool.erasures;
BEGIN
    IF EXISTS (SELECT FROM sandpool.stages WHERE job_uid = stage.job_uid AND position = stage.position) THEN
        RETURN NULL;
    END IF;
    IF stage.position = 0 AND stage.sample_sha256 IS NOT NULL THEN
        erasure := sandpool.erasure_of(stage);
    END IF;
    IF erasure.id IS NOT NULL THEN
        stage.sample_name := NULL;
    END IF;
    INSERT INTO public.analysis_jobs (id, sample_hash_sha256, sample_name, status)
    VALUES (stage.analysis_id, coalesce(stage.sample_sha256, ''), stage.sample_name, 'queued') ON CONFLICT DO NOTHING;
    INSERT INTO sandpool.analyses AS a (id, namespace, own_row) VALUES (stage.analysis_id, stage.namespace, FOUND)
    ON CONFLICT (id) DO UPDATE SET own_row = a.own_row OR excluded.own_row RETURNING * INTO analysis;

    IF analysis.namespace <> stage.namespace THEN
        stage.message := 'this analysisId belongs to another namespace; choose a new one';
    ELSIF analysis.created_at < sandpool.namespace_since(stage.namespace) THEN
        stage.message := 'this analysisId belongs to an earlier namespace of this name; choose a new one, '
            || 'or have an administrator run: sandpool adopt ' || stage.namespace;
    ELSIF erasure.id IS NOT NULL THEN
        stage.reason := 'Erased';
        stage.message := format('its sample was erased by %s; to analyse it again, submit it as a new analysis', erasure.requested_by);
    END IF;
    IF stage.message IS NOT NULL THEN
        SELECT 'ended', 'failed', coalesce(stage.reason, 'InvalidSpec'), now() INTO stage.state, stage.outcome, stage.reason, stage.ended_at;
    ELSIF analysis.own_row AND analysis.created_at < now() THEN
        -- A new attempt opens the analysis again. A replay does not.
        UPDATE public.analysis_jobs SET status = 'queued', completed_at = NULL
        WHERE id = analysis.id AND status IN ('completed', 'failed') AND NOT EXISTS (
            SELECT FROM sandpool.stages WHERE analysis_id = analysis.id AND attempt = stage.attempt AND handed_over_at IS NOT NULL);
    END IF;
    IF stage.position > 0 THEN
        SELECT arrival INTO stage.arrival FROM sandpool.stages WHERE job_uid = stage.job_uid AND position = 0;
    ELSE
        INSERT INTO sandpool.runs (job_uid, namespace, job, analysis_id, attempt, sample_sha256, profile, outline, erasure_id)
        VALUES (stage.job_uid, stage.namespace, stage.job, stage.analysis_id, stage.attempt, stage.sample_sha256, fields ->> 'profile',
            fields -> 'outline', erasure.id) ON CONFLICT DO NOTHING;
    END IF;
    INSERT INTO sandpool.stages (job_uid, position, namespace, job, name, pool, analysis_id, attempt, sample_sha256, sample_name,
        fingerprint, priority, created_at, arrival, needs_agent, needs, tries_left, state, outcome, reason, message, ended_at,
        has_inputs, needs_file_store, wanted_files, later_pools, input_files, readers, claims, is_continuing, retains_vm, gateway_pool)
    VALUES (stage.job_uid, stage.position, stage.namespace, stage.job, stage.name, stage.pool, stage.analysis_id, stage.attempt,
        stage.sample_sha256, stage.sample_name, sha256(convert_to(identity, 'UTF8')), stage.priority, stage.created_at, stage.arrival,
        stage.needs_agent, stage.needs, stage.tries_left, coalesce(stage.state, 'waiting'), stage.outcome, stage.reason,
        stage.message, stage.ended_at, stage.has_inputs, stage.needs_file_store, nullif(stage.wanted_files, '{}'), nullif(stage.later_pools, '{}'),
        nullif(array_remove(stage.wanted_files || stage.sample_sha256, NULL), '{}'), nullif(stage.readers, '[]'), stage.claims,
        stage.is_continuing, stage.retains_vm, stage.gateway_pool) RETURNING * INTO stage;
    RETURN json_build_object('granted', CASE WHEN (fields -> 'may_take_spare')::boolean THEN sandpool.grant_at_once(stage) END);
END $$;

-- Closes a job whose stages have all ended: settles its analysis, and frees the VMs that it kept. Returns their leases.
CREATE OR REPLACE FUNCTION sandpool.close_job(last sandpool.stages, succeeded boolean) RETURNS SETOF json LANGUAGE plpgsql AS $$
BEGIN
    -- A stage with `disks` can succeed after an earlier one has failed.
    IF succeeded AND last.position > 0 THEN
        succeeded := NOT EXISTS (SELECT FROM sandpool.stages WHERE job_uid = last.job_uid AND outcome = 'failed');
    END IF;
    UPDATE public.analysis_jobs SET status = CASE WHEN succeeded THEN 'completed' ELSE 'failed' END, completed_at = now()
    WHERE id = last.analysis_id AND status IN ('queued', 'running')
      AND (SELECT own_row AND namespace = last.namespace FROM sandpool.analyses WHERE id = last.analysis_id)
      AND NOT EXISTS (SELECT FROM sandpool.stages WHERE analysis_id = last.analysis_id AND state <> 'ended');
    -- A statement that writes costs much even if it finds no row, and end_stage has closed the only stage of most jobs.
    IF last.position = 0 AND last.closed_at IS NOT NULL AND NOT last.kept THEN
        RETURN;
    END IF;
    RETURN QUERY
        WITH stage AS (UPDATE sandpool.stages SET closed_at = now() WHERE job_uid = last.job_uid AND state = 'ended' RETURNING *)
        UPDATE public.vm_pool_leases l SET status = 'released', end_reason = 'Succeeded'
        FROM stage WHERE kept AND l.vmid = stage.vmid AND stage_id = stage.id
        RETURNING json_build_object('pool_uid', pool_uid, 'pool', pool, 'vmid', l.vmid, 'reason', 'Succeeded');
END $$;

-- Ends a stage that has this lease or none, and the lease with it unless its VM is kept, held or stopped.
-- Its gateway's lease always ends. Returns the leases that ended.
CREATE OR REPLACE FUNCTION sandpool.end_stage(wanted bigint, lease uuid, ending jsonb, closes boolean) RETURNS SETOF json
LANGUAGE plpgsql AS $$
DECLARE
    forgotten jsonb := ending -> 'forgotten_hand_over';
    stage sandpool.stages;
    slot public.vm_pool_leases;
BEGIN
    SELECT * INTO stage FROM sandpool.stages WHERE id = wanted AND state <> 'ended' AND lease_id IS NOT DISTINCT FROM lease FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    SELECT * INTO slot FROM public.vm_pool_leases WHERE vmid = stage.vmid AND stage_id = stage.id FOR UPDATE;
    UPDATE sandpool.stages SET state = 'ended', deferral = NULL, verdict = NULL, outcome = ending ->> 'outcome', reason = ending ->> 'reason',
        message = ending ->> 'message', result = ending ->> 'result', kept = (ending -> 'keep')::boolean, ended_at = now(),
        handed_over_at = coalesce(handed_over_at, (forgotten ->> 'at')::timestamptz),
        vmid = coalesce((forgotten ->> 'vmid')::integer, vmid), node = coalesce(forgotten ->> 'node', slot.node, node),
        addresses = coalesce(forgotten -> 'addresses', addresses), hold_message = ending ->> 'hold_message',
        watch = coalesce(ending -> 'watch', watch), stopped = ending -> 'stopped',
        closed_at = CASE WHEN closes THEN now() END, held_until = now() + (ending ->> 'hold_seconds')::integer * interval '1 second'
    WHERE id = wanted RETURNING * INTO stage;

    IF stage.gateway_vmid IS NOT NULL THEN
        RETURN QUERY
            UPDATE public.vm_pool_leases SET status = 'released', end_reason = coalesce(stage.reason, 'Succeeded'), end_message = stage.message
            WHERE vmid = stage.gateway_vmid AND stage_id = stage.id
            RETURNING json_build_object('pool_uid', pool_uid, 'pool', stage.gateway_pool, 'vmid', vmid, 'reason', coalesce(stage.reason, 'Succeeded'));
    END IF;
    -- A stopped VM's cards have been parked. If it kept its tag, stopped VMs could take all that their readers need.
    IF stage.stopped IS NOT NULL AND slot.vm_vlans <> '{}' THEN
        UPDATE public.vm_pool_leases SET vm_vlans = '{}' WHERE vmid = slot.vmid;
        DELETE FROM sandpool.vlan_members WHERE vmid = slot.vmid AND token = slot.vm_token;
    END IF;
    IF stage.kept THEN
        UPDATE public.vm_pool_leases SET stale_seconds = NULL WHERE vmid = slot.vmid;
    ELSIF stage.held_until IS NOT NULL OR stage.stopped IS NOT NULL THEN
        -- The analysis may go on to another VM of this guest type.
        UPDATE public.vm_pool_leases SET analysis_id = NULL, vm_memory = CASE WHEN stage.stopped IS NULL THEN vm_memory END WHERE vmid = slot.vmid;
    ELSE
        RETURN QUERY
            UPDATE public.vm_pool_leases SET status = 'released', end_reason = coalesce(stage.reason, 'Succeeded'), end_message = stage.message
            WHERE vmid = slot.vmid
            RETURNING json_build_object('pool_uid', pool_uid, 'pool', stage.pool, 'vmid', vmid, 'reason', coalesce(stage.reason, 'Succeeded'));
    END IF;
    IF closes THEN
        RETURN QUERY SELECT sandpool.close_job(stage, stage.outcome <> 'failed');
    END IF;
END $$;
