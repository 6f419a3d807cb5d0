-- A job's rows, as store/phases.rs reads them. Most functions here build the type of their name.
-- PostgreSQL sets up every branch of a query at each call, so a phase is a branch of PL/pgSQL, and pays only for its own data.

-- Returns each stage that a job has reached. The function is volatile, so that a statement that has changed the job can return
-- what the job has become. Those that it calls are stable, so that all see the same moment.
-- Without the setting, PostgreSQL would plan their queries anew at every call once the tables have grown.
CREATE OR REPLACE FUNCTION sandpool.job(wanted uuid) RETURNS json LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN json_strip_nulls(to_json(array(SELECT sandpool.stage_row(s) FROM sandpool.stages s WHERE job_uid = wanted ORDER BY position)));
END $$;

CREATE OR REPLACE FUNCTION sandpool.stage_row(stage sandpool.stages) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    slot public.vm_pool_leases;
    pool sandpool.pools;
    phase json;
    gateway json;
BEGIN
    IF stage.lease_id IS NOT NULL THEN
        SELECT * INTO slot FROM public.vm_pool_leases WHERE vmid = stage.vmid AND lease_id = stage.lease_id AND status = 'leased';
    END IF;
    IF slot.vmid IS NOT NULL THEN
        SELECT * INTO pool FROM sandpool.pools WHERE uid = slot.pool_uid;
    ELSIF stage.state IN ('waiting', 'granted') THEN
        SELECT * INTO pool FROM sandpool.pools WHERE name = stage.pool ORDER BY deleting LIMIT 1;
    END IF;
    IF stage.gateway_lease_id IS NOT NULL AND stage.state <> 'ended' THEN
        gateway := sandpool.gateway(stage);
    END IF;

    IF stage.state = 'waiting' THEN
        phase := json_build_object('waiting', sandpool.waiting(stage, pool));
    ELSIF stage.state = 'granted' AND slot.vm_state = 'ready' AND sandpool.is_gateway_ready(stage) THEN
        phase := json_build_object('preparing', sandpool.preparing(stage, slot, pool));
    ELSIF stage.state = 'granted' THEN
        phase := json_build_object('provisioning', sandpool.provisioning(stage, slot, pool));
    ELSIF stage.verdict IS NOT NULL THEN
        phase := json_build_object('collecting', sandpool.collecting(stage, slot, pool));
    ELSIF stage.state = 'running' THEN
        phase := json_build_object('running', sandpool.running(stage, slot, pool));
    ELSE
        phase := json_build_object('ended', sandpool.ended(stage, slot, pool));
    END IF;
    RETURN json_build_object('id', stage.id, 'job_uid', stage.job_uid, 'position', stage.position, 'namespace', stage.namespace,
        'job', stage.job, 'name', stage.name, 'pool', stage.pool, 'analysis_id', stage.analysis_id, 'lease_id', stage.lease_id,
        'gateway_pool', stage.gateway_pool, 'queued_at', stage.queued_at, 'now', now(), 'gateway', gateway, 'phase', phase);
END $$;

CREATE OR REPLACE FUNCTION sandpool.waiting(stage sandpool.stages, pool sandpool.pools) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    closed_pool json;
    missing_input text;
BEGIN
    IF stage.deferral IS NOT NULL THEN
        closed_pool := sandpool.closed_pool(stage);
    END IF;
    IF stage.deferral = 'InputMissing' THEN
        missing_input := sandpool.missing_input(stage);
    END IF;
    RETURN json_build_object('entry', sandpool.queue_entry(stage, pool), 'deferral', stage.deferral, 'due_deferral', sandpool.deferral(stage, pool),
        'earlier_run', sandpool.earlier_run(stage), 'closed_pool', closed_pool, 'missing_input', missing_input);
END $$;

CREATE OR REPLACE FUNCTION sandpool.provisioning(stage sandpool.stages, slot public.vm_pool_leases, pool sandpool.pools)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('entry', sandpool.queue_entry(stage, pool), 'lease', sandpool.lease_state(stage.lease_id, slot, pool));
END $$;

CREATE OR REPLACE FUNCTION sandpool.preparing(stage sandpool.stages, slot public.vm_pool_leases, pool sandpool.pools)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('entry', sandpool.queue_entry(stage, pool), 'lease', sandpool.lease(slot, pool),
        'disc', CASE WHEN stage.has_inputs THEN sandpool.disc(slot) END);
END $$;

CREATE OR REPLACE FUNCTION sandpool.running(stage sandpool.stages, slot public.vm_pool_leases, pool sandpool.pools)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('hand_over', sandpool.hand_over(stage, slot), 'lease', sandpool.lease_state(stage.lease_id, slot, pool),
        'heartbeat', stage.heartbeat, 'command', sandpool.command(stage), 'watch', stage.watch, 'screen', sandpool.screen(stage));
END $$;

CREATE OR REPLACE FUNCTION sandpool.collecting(stage sandpool.stages, slot public.vm_pool_leases, pool sandpool.pools)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('hand_over', sandpool.hand_over(stage, slot), 'lease', sandpool.lease_state(stage.lease_id, slot, pool),
        'verdict', stage.verdict, 'verdict_at', stage.verdict_at, 'command', sandpool.command(stage), 'watch', stage.watch,
        'asked_seconds', stage.asked_seconds, 'may_be_paused', stage.may_be_paused, 'delay', stage.message,
        'file_store_fault', (SELECT file_store_fault FROM sandpool.installation), 'outputs', sandpool.outputs(stage), 'screen', sandpool.screen(stage));
END $$;

CREATE OR REPLACE FUNCTION sandpool.ended(stage sandpool.stages, slot public.vm_pool_leases, pool sandpool.pools)
RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('hand_over', CASE WHEN stage.handed_over_at IS NOT NULL THEN sandpool.hand_over(stage, slot) END,
        'lease', sandpool.lease_state(CASE WHEN stage.closed_at IS NULL THEN stage.lease_id END, slot, pool),
        'outcome', stage.outcome, 'reason', stage.reason, 'message', stage.message, 'result', stage.result,
        'outputs', sandpool.outputs(stage), 'command', sandpool.command(stage), 'watch', stage.watch, 'replayed', stage.replayed,
        'is_original_open', CASE WHEN stage.replayed AND stage.stopped IS NOT NULL THEN sandpool.earlier_run(stage) -> 'is_open' END,
        'ended_at', stage.ended_at, 'closed_at', stage.closed_at, 'kept', stage.kept, 'stopped', stage.stopped,
        'held_until', stage.held_until, 'hold_message', stage.hold_message, 'hold_woken', stage.hold_woken);
END $$;

CREATE OR REPLACE FUNCTION sandpool.queue_entry(stage sandpool.stages, pool sandpool.pools) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('priority', stage.priority, 'waiting_since', stage.waiting_since, 'target', CASE WHEN pool.uid IS NOT NULL THEN pool END,
        'stuck_since', pool.stuck_since, 'refusal', sandpool.refusal(stage), 'last_failure', stage.message);
END $$;

CREATE OR REPLACE FUNCTION sandpool.earlier_run(stage sandpool.stages) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    run sandpool.stages;
BEGIN
    SELECT * INTO run FROM sandpool.stages
    WHERE (analysis_id, attempt, name) = (stage.analysis_id, stage.attempt, stage.name) AND handed_over_at IS NOT NULL AND NOT replayed;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    RETURN json_build_object('id', run.id, 'job', run.job, 'is_alike', run.fingerprint = stage.fingerprint,
        'has_ended', run.state = 'ended', 'is_open', run.closed_at IS NULL);
END $$;

-- The slot is null if the lease has ended. History then says why, unless `lease` is null, as it is once the job is over.
CREATE OR REPLACE FUNCTION sandpool.lease_state(lease uuid, slot public.vm_pool_leases, pool sandpool.pools) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    ending json;
BEGIN
    IF slot.vmid IS NOT NULL THEN
        RETURN json_build_object('live', sandpool.lease(slot, pool));
    ELSIF lease IS NOT NULL THEN
        SELECT json_build_object('reason', reason, 'message', message) INTO ending FROM sandpool.lease_history WHERE lease_id = lease;
    END IF;
    RETURN json_build_object('ended', coalesce(ending, '{}'));
END $$;

CREATE OR REPLACE FUNCTION sandpool.lease(slot public.vm_pool_leases, pool sandpool.pools) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('lease_id', slot.lease_id, 'pool', pool, 'vmid', slot.vmid, 'node', slot.node, 'guest_type', slot.guest_type,
        'acquired_at', slot.acquired_at, 'stale_seconds', slot.stale_seconds, 'vm_token', slot.vm_token, 'vm_revision', slot.vm_revision,
        'vm_ready', slot.vm_ready, 'vm_vlans', slot.vm_vlans, 'unchecked_lease', slot.unchecked_lease);
END $$;

CREATE OR REPLACE FUNCTION sandpool.disc(slot public.vm_pool_leases) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT to_json(d) FROM sandpool.discs d WHERE lease_id = slot.lease_id AND uploaded AND node = slot.node);
END $$;

CREATE OR REPLACE FUNCTION sandpool.gateway(stage sandpool.stages) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    slot public.vm_pool_leases;
    pool sandpool.pools;
BEGIN
    SELECT * INTO slot FROM public.vm_pool_leases WHERE vmid = stage.gateway_vmid AND lease_id = stage.gateway_lease_id AND status = 'leased';
    SELECT * INTO pool FROM sandpool.pools WHERE uid = slot.pool_uid;
    RETURN json_build_object('lease', sandpool.lease_state(stage.gateway_lease_id, slot, pool), 'disc', sandpool.disc(slot),
        'asked_seconds', CASE WHEN slot.vmid IS NOT NULL THEN stage.gateway_asked_seconds END);
END $$;

-- Returns whether the stage's gateway is ready, or the stage has none.
CREATE OR REPLACE FUNCTION sandpool.is_gateway_ready(stage sandpool.stages) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF stage.gateway_vmid IS NULL THEN
        RETURN true;
    END IF;
    RETURN EXISTS (SELECT FROM public.vm_pool_leases WHERE vmid = stage.gateway_vmid AND stage_id = stage.id AND vm_state = 'ready');
END $$;

CREATE OR REPLACE FUNCTION sandpool.hand_over(stage sandpool.stages, slot public.vm_pool_leases) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    consoles json;
BEGIN
    -- consoles_of is planned anew at each call, so it is called only if the lease has a console.
    IF EXISTS (SELECT FROM sandpool.consoles WHERE lease_id = stage.lease_id) THEN
        consoles := sandpool.consoles_of(stage.lease_id);
    END IF;
    RETURN json_build_object('at', stage.handed_over_at, 'vmid', stage.vmid, 'node', coalesce(slot.node, stage.node),
        'addresses', stage.addresses, 'provisioning', stage.provisioning, 'stale_seconds', stage.stale_seconds,
        'template', stage.template, 'vlan', stage.vlan, 'gateway_vmid', stage.gateway_vmid, 'consoles', consoles);
END $$;

CREATE OR REPLACE FUNCTION sandpool.command(stage sandpool.stages) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('tries', stage.command_tries, 'sent', stage.command_sent, 'pid', stage.command_pid, 'ticket', stage.command_ticket);
END $$;

CREATE OR REPLACE FUNCTION sandpool.screen(stage sandpool.stages) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    frames json[] := array(SELECT json_build_object('time', taken_at, 'sha256', sha256, 'bytes', bytes)
                           FROM sandpool.evidence WHERE stage_id = stage.id AND output IS NULL ORDER BY id);
BEGIN
    RETURN json_build_object('frames', frames, 'looked_at', stage.looked_at, 'frames_gap', stage.frames_gap);
END $$;

CREATE OR REPLACE FUNCTION sandpool.outputs(stage sandpool.stages) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- stored_outputs and missing_outputs are planned anew at each call, so they are called only if the stage has an output.
    IF NOT EXISTS (SELECT FROM sandpool.evidence WHERE stage_id = stage.id AND output IS NOT NULL) THEN
        RETURN '{}';
    END IF;
    RETURN json_build_object('files', sandpool.stored_outputs(stage.id), 'missing_files', sandpool.missing_outputs(stage.id));
END $$;
