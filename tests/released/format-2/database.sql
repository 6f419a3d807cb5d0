SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET transaction_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA sandpool;
CREATE FUNCTION sandpool.carry_out(decision jsonb) RETURNS json
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    AS $$
DECLARE
    target sandpool.pools;
    head sandpool.stages;
    slot public.vm_pool_leases;
BEGIN
    SELECT * INTO target FROM sandpool.pools WHERE uid = (decision ->> 'pool')::uuid AND revision = decision ->> 'revision'
    AND NOT deleting AND NOT paused AND not_ready IS NULL;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF decision ->> 'stage' IS NULL THEN
        slot := sandpool.slot_with_clone(target, decision -> 'clone');
        RETURN CASE WHEN slot.vmid IS NOT NULL THEN sandpool.write_slot(slot) END;
    END IF;
    SELECT * INTO head FROM sandpool.stages WHERE id = (decision -> 'stage')::bigint FOR UPDATE;
    IF head.state IS DISTINCT FROM 'waiting' THEN
        RETURN NULL;
    END IF;
    head.hold := sandpool.hold(head, target);
    IF head.hold IS NOT NULL THEN
        UPDATE sandpool.stages SET hold = head.hold WHERE id = head.id;
        RETURN json_build_object('deferred', head.job_uid);
    END IF;
    PERFORM FROM public.analysis_jobs WHERE id = head.analysis_id FOR KEY SHARE;
    IF NOT FOUND THEN
        -- Someone deleted it. Without it the foreign key would fail this grant, and all behind it, for ever.
        INSERT INTO public.analysis_jobs (id, sample_hash_sha256, sample_name, status)
        VALUES (head.analysis_id, coalesce(head.sample_sha256, ''), head.sample_name, 'queued');
        UPDATE sandpool.analyses SET own_row = true WHERE id = head.analysis_id;
    END IF;
    IF decision ->> 'clone' IS NOT NULL THEN
        slot := sandpool.slot_with_clone(target, decision -> 'clone');
    ELSE
        SELECT * INTO slot FROM public.vm_pool_leases WHERE pool_uid = target.uid AND status <> 'leased'
        AND vm_state IN ('cloning', 'starting', 'ready') AND NOT draining AND vm_revision = target.revision
        AND vmid BETWEEN target.vmid_min AND target.vmid_max AND NOT sandpool.is_paused(target.recipe, node)
        ORDER BY array_position('{ready,starting,cloning}', vm_state), vm_created_at LIMIT 1 FOR UPDATE SKIP LOCKED;
    END IF;
    IF slot.vmid IS NULL THEN
        RETURN NULL;
    END IF;
    slot.status := 'leased';
    slot.lease_id := gen_random_uuid();
    slot.stage_id := head.id;
    slot.analysis_id := head.analysis_id;
    slot.guest_type := target.guest_type;
    slot.vm_namespace := head.namespace;
    -- Not now(): the slot may have become free after this transaction began, and history must show no overlap.
    slot.acquired_at := clock_timestamp();
    slot.heartbeat_at := slot.acquired_at;
    slot.released_at := NULL;
    slot.needs_agent := head.needs_agent OR (head.has_inputs IS TRUE AND target.recipe ->> 'workplace' IS NOT NULL);
    -- A warm VM whose agent has never been asked is not ready for a command, and gets the full time to become so.
    IF slot.vm_state = 'ready' THEN
        slot.vm_started_at := now();
        IF slot.needs_agent AND NOT (slot.vm_ready -> 'agent')::boolean THEN
            slot.vm_state := 'starting';
        END IF;
    END IF;
    UPDATE sandpool.stages SET state = 'granted', hold = NULL, lease_id = slot.lease_id, vmid = slot.vmid WHERE id = head.id;
    IF target.recipe ->> 'shares' IS NOT NULL THEN
        INSERT INTO sandpool.turns VALUES (target.uid, head.namespace, extract(epoch FROM slot.acquired_at) * 1e6)
        ON CONFLICT (pool_uid, namespace) DO UPDATE SET turn = excluded.turn;
    END IF;
    RETURN sandpool.write_slot(slot);
END $$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE sandpool.stages (
    id bigint NOT NULL,
    job_uid uuid NOT NULL,
    "position" integer NOT NULL,
    namespace text NOT NULL,
    job text NOT NULL,
    name text NOT NULL,
    pool text NOT NULL,
    analysis_id uuid NOT NULL,
    attempt integer NOT NULL,
    sample_sha256 text,
    sample_name text,
    fingerprint bytea NOT NULL,
    priority integer NOT NULL,
    created_at timestamp with time zone NOT NULL,
    arrival bigint NOT NULL,
    needs_agent boolean NOT NULL,
    tries_left integer NOT NULL,
    state text DEFAULT 'waiting'::text NOT NULL,
    hold text,
    lease_id uuid,
    vmid integer,
    node text,
    addresses jsonb,
    stale_seconds integer,
    heartbeat text,
    command_tries integer DEFAULT 0 NOT NULL,
    command_sent boolean DEFAULT false NOT NULL,
    command_pid bigint,
    outcome text,
    reason text,
    message text,
    result text,
    kept boolean DEFAULT false NOT NULL,
    replayed boolean DEFAULT false NOT NULL,
    queued_at timestamp with time zone DEFAULT now() NOT NULL,
    handed_over_at timestamp with time zone,
    ended_at timestamp with time zone,
    closed_at timestamp with time zone,
    waiting_since timestamp with time zone,
    needs jsonb,
    command_ticket jsonb,
    provisioning jsonb,
    has_inputs boolean,
    needs_store boolean,
    wanted_files text[],
    named_files text[],
    verdict jsonb,
    verdict_at timestamp with time zone,
    files jsonb,
    held_until timestamp with time zone,
    hold_message text,
    hold_woken boolean,
    frames jsonb,
    later_pools text[],
    CONSTRAINT stages_outcome_check CHECK ((outcome = ANY (ARRAY['succeeded'::text, 'skip-rest'::text, 'failed'::text]))),
    CONSTRAINT stages_state_check CHECK ((state = ANY (ARRAY['waiting'::text, 'granted'::text, 'running'::text, 'ended'::text])))
);
CREATE FUNCTION sandpool.close_job(last sandpool.stages, succeeded boolean) RETURNS SETOF json
    LANGUAGE plpgsql
    AS $$
BEGIN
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
CREATE FUNCTION sandpool.closed_pool(stage sandpool.stages) RETURNS json
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    IF stage.later_pools IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT json_build_array(wanted, CASE WHEN uid IS NULL THEN 'PoolNotFound' ELSE 'NamespaceNotAllowed' END)
            FROM unnest(stage.later_pools) wanted LEFT JOIN sandpool.pools ON name = wanted AND NOT deleting
            WHERE uid IS NULL OR stage.namespace <> ALL (namespaces) LIMIT 1);
END $$;
CREATE TABLE sandpool.consoles (
    lease_id uuid NOT NULL,
    opened_by text NOT NULL,
    opened_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE FUNCTION sandpool.consoles_of(lease uuid) RETURNS json
    LANGUAGE sql STABLE
    RETURN (SELECT json_agg(json_build_object('user', latest.opened_by, 'time', latest.opened_at) ORDER BY latest.opened_at) AS json_agg FROM (SELECT consoles.lease_id, consoles.opened_by, consoles.opened_at FROM sandpool.consoles WHERE (consoles.lease_id = consoles_of.lease) ORDER BY consoles.opened_at DESC LIMIT 20) latest);
CREATE FUNCTION sandpool.end_stage(wanted bigint, lease uuid, ending jsonb, closes boolean) RETURNS SETOF json
    LANGUAGE plpgsql
    AS $$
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
    UPDATE sandpool.stages SET state = 'ended', hold = NULL, verdict = NULL, outcome = ending ->> 'outcome', reason = ending ->> 'reason',
        message = ending ->> 'message', result = ending ->> 'result', kept = (ending -> 'keep')::boolean, ended_at = now(),
        handed_over_at = coalesce(handed_over_at, (forgotten ->> 'at')::timestamptz),
        vmid = coalesce((forgotten ->> 'vmid')::integer, vmid), node = coalesce(forgotten ->> 'node', slot.node, node),
        addresses = coalesce(forgotten -> 'addresses', addresses), frames = NULL, hold_message = ending ->> 'hold_message',
        closed_at = CASE WHEN closes THEN now() END, held_until = now() + (ending ->> 'hold_seconds')::integer * interval '1 second'
    WHERE id = wanted RETURNING * INTO stage;
    IF stage.kept THEN
        UPDATE public.vm_pool_leases SET stale_seconds = NULL WHERE vmid = slot.vmid;
    ELSIF stage.held_until IS NOT NULL THEN
        -- The analysis may go on to another VM of this guest type.
        UPDATE public.vm_pool_leases SET analysis_id = NULL WHERE vmid = slot.vmid;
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
CREATE FUNCTION sandpool.enqueue(fields jsonb, identity text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    stage sandpool.stages := jsonb_populate_record(NULL::sandpool.stages, fields);
    analysis sandpool.analyses;
BEGIN
    IF EXISTS (SELECT FROM sandpool.stages WHERE job_uid = stage.job_uid AND position = stage.position) THEN
        RETURN false;
    END IF;
    INSERT INTO public.analysis_jobs (id, sample_hash_sha256, sample_name, status)
    VALUES (stage.analysis_id, coalesce(stage.sample_sha256, ''), stage.sample_name, 'queued') ON CONFLICT DO NOTHING;
    INSERT INTO sandpool.analyses AS a (id, namespace, own_row) VALUES (stage.analysis_id, stage.namespace, FOUND)
    ON CONFLICT (id) DO UPDATE SET own_row = a.own_row OR excluded.own_row RETURNING * INTO analysis;
    IF analysis.namespace <> stage.namespace THEN
        SELECT 'ended', 'failed', 'InvalidSpec', 'this analysisId belongs to another namespace; choose a new one', now()
        INTO stage.state, stage.outcome, stage.reason, stage.message, stage.ended_at;
    ELSIF analysis.own_row AND analysis.created_at < now() THEN
        -- A new attempt opens the analysis again. A replay does not.
        UPDATE public.analysis_jobs SET status = 'queued', completed_at = NULL
        WHERE id = analysis.id AND status IN ('completed', 'failed') AND NOT EXISTS (
            SELECT FROM sandpool.stages WHERE analysis_id = analysis.id AND attempt = stage.attempt AND handed_over_at IS NOT NULL);
    END IF;
    IF stage.position > 0 THEN
        SELECT arrival INTO stage.arrival FROM sandpool.stages WHERE job_uid = stage.job_uid AND position = 0;
    END IF;
    INSERT INTO sandpool.stages (job_uid, position, namespace, job, name, pool, analysis_id, attempt, sample_sha256, sample_name,
        fingerprint, priority, created_at, arrival, needs_agent, needs, tries_left, state, outcome, reason, message, ended_at,
        has_inputs, needs_store, wanted_files, later_pools, named_files)
    VALUES (stage.job_uid, stage.position, stage.namespace, stage.job, stage.name, stage.pool, stage.analysis_id, stage.attempt,
        stage.sample_sha256, stage.sample_name, sha256(convert_to(identity, 'UTF8')), stage.priority, stage.created_at, stage.arrival,
        stage.needs_agent, stage.needs, stage.tries_left, coalesce(stage.state, 'waiting'), stage.outcome, stage.reason,
        stage.message, stage.ended_at, stage.has_inputs, stage.needs_store, nullif(stage.wanted_files, '{}'), nullif(stage.later_pools, '{}'),
        nullif(array_remove(stage.wanted_files || stage.sample_sha256, NULL), '{}'));
    RETURN true;
END $$;
CREATE FUNCTION sandpool.fence() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(1935765092, 2);
    IF sandpool.writer_epoch() IS DISTINCT FROM (SELECT epoch FROM sandpool.installation) THEN
        RAISE 'another controller has taken over';
    END IF;
    RETURN NULL;
END $$;
CREATE FUNCTION sandpool.guard_lease() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    outsider boolean := sandpool.writer_epoch() IS NULL;
    wanted public.vm_pool_leases := NEW;
    pool sandpool.pools;
    stage sandpool.stages;
    objection text;
    retaken boolean;
BEGIN
    IF outsider THEN
        objection := CASE WHEN TG_OP = 'DELETE' THEN 'the slot belongs to a pool; shrink or delete the pool'
                          ELSE sandpool.objection(OLD, wanted) END;
        IF objection IS NOT NULL THEN
            RAISE WARNING 'sandpool: vmid % is unchanged: %', OLD.vmid, objection;
            RETURN NULL;
        END IF;
        -- Only SandGNAT's columns are theirs to set.
        NEW := OLD;
        NEW.analysis_id := wanted.analysis_id;
        NEW.status := wanted.status;
        NEW.acquired_at := wanted.acquired_at;
        NEW.heartbeat_at := wanted.heartbeat_at;
        NEW.released_at := wanted.released_at;
        NEW.guest_type := wanted.guest_type;
        NEW.node := CASE WHEN OLD.vm_state = 'absent' THEN wanted.node ELSE OLD.node END;
    END IF;
    retaken := outsider AND NEW.status = 'leased' AND (
        OLD.status <> 'leased' OR (NEW.acquired_at, NEW.guest_type) <> (OLD.acquired_at, OLD.guest_type)
        OR (NEW.analysis_id IS NOT NULL AND NEW.analysis_id IS DISTINCT FROM OLD.analysis_id));
    SELECT * INTO pool FROM sandpool.pools WHERE uid = OLD.pool_uid;
    IF OLD.status = 'leased' AND (NEW.status <> 'leased' OR retaken) THEN
        IF outsider THEN
            NEW.end_reason := CASE NEW.status WHEN 'released' THEN 'LeaseReleased' ELSE 'LeaseExpired' END;
            NEW.end_message := format('the lease was %s through SQL', CASE NEW.status WHEN 'leased' THEN 'taken over' ELSE NEW.status END);
        END IF;
        SELECT * INTO stage FROM sandpool.stages WHERE id = OLD.stage_id;
        IF NOT FOUND THEN
            SELECT sample_hash_sha256, sample_name INTO stage.sample_sha256, stage.sample_name
            FROM public.analysis_jobs WHERE id = OLD.analysis_id;
        END IF;
        INSERT INTO sandpool.lease_history (lease_id, vmid, node, pool, guest_type, template_vmid, namespace, job, stage,
            analysis_id, sample_sha256, sample_name, reason, message, queued_at, granted_at, handed_over_at)
        VALUES (OLD.lease_id, OLD.vmid, nullif(OLD.node, ''), pool.name, OLD.guest_type, OLD.vm_template, stage.namespace,
            stage.job, stage.name, coalesce(stage.analysis_id, OLD.analysis_id), stage.sample_sha256, stage.sample_name,
            NEW.end_reason, NEW.end_message, stage.queued_at, OLD.acquired_at,
            CASE WHEN OLD.stage_id IS NULL THEN OLD.acquired_at WHEN stage.vmid = OLD.vmid THEN stage.handed_over_at END);
        IF outsider THEN
            PERFORM pg_notify('sandpool', json_build_object('pool_uid', pool.uid, 'pool', pool.name, 'vmid', OLD.vmid,
                'job_uid', stage.job_uid, 'reason', NEW.end_reason)::text);
        END IF;
        NEW.vm_state := CASE WHEN NEW.vm_state = 'pending' THEN 'absent'
                             WHEN NEW.vm_state IN ('cloning', 'starting', 'ready') THEN 'dirty' ELSE NEW.vm_state END;
        IF NEW.vm_state <> 'blocked' THEN
            NEW.problem := NULL;
            NEW.problem_message := NULL;
        END IF;
        IF NEW.vm_token IS NULL THEN
            NEW.lease_id := NULL;
        END IF;
        IF NOT retaken THEN
            NEW.released_at := coalesce(NEW.released_at, now());
            NEW.guest_type := pool.guest_type;
        END IF;
        NEW.stage_id := NULL;
        NEW.stale_seconds := NULL;
        NEW.needs_agent := false;
        NEW.end_reason := NULL;
        NEW.end_message := NULL;
    END IF;
    IF retaken THEN
        NEW.lease_id := gen_random_uuid();
        NEW.stale_seconds := pool.stale_seconds;
    END IF;
    RETURN NEW;
END $$;
CREATE TABLE sandpool.pools (
    uid uuid NOT NULL,
    name text NOT NULL,
    guest_type text NOT NULL,
    vmid_min integer NOT NULL,
    vmid_max integer NOT NULL,
    stale_seconds integer NOT NULL,
    namespaces text[],
    paused boolean NOT NULL,
    deleting boolean NOT NULL,
    not_ready text,
    revision text NOT NULL,
    recipe jsonb NOT NULL,
    trouble text,
    held_up_at timestamp with time zone
);
CREATE FUNCTION sandpool.hold(stage sandpool.stages, pool sandpool.pools) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $$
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
    ELSIF sandpool.closed_pool(stage) IS NOT NULL THEN
        RETURN sandpool.closed_pool(stage) ->> 1;
    ELSIF stage.needs_store THEN
        RETURN coalesce((SELECT files_fault FROM sandpool.installation),
                        CASE WHEN sandpool.missing_file(stage) IS NOT NULL THEN 'InputMissing' END);
    END IF;
    RETURN NULL;
END $$;
CREATE FUNCTION sandpool.is_paused(recipe jsonb, node text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN COALESCE(((recipe -> 'paused_nodes'::text) ? node), false);
CREATE FUNCTION sandpool.job(wanted uuid) RETURNS json
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN (SELECT coalesce(json_agg(r ORDER BY position), '[]') FROM (
        SELECT s.*, now(), to_json(p) AS target, p.held_up_at,
            CASE WHEN s.state = 'waiting' THEN sandpool.hold(s, p) END AS due_hold,
            CASE WHEN s.state IN ('waiting', 'granted') THEN sandpool.refusal(s) END AS refusal,
            CASE WHEN s.hold IS NOT NULL THEN sandpool.closed_pool(s) END AS closed_pool,
            CASE WHEN s.hold = 'InputMissing' THEN sandpool.missing_file(s) END AS missing_file,
            CASE WHEN s.verdict IS NOT NULL THEN (SELECT files_fault FROM sandpool.installation) END AS files_fault,
            CASE WHEN s.has_inputs AND s.state = 'granted' THEN
                (SELECT to_json(d) FROM sandpool.discs d WHERE lease_id = s.lease_id AND uploaded AND node = l.node) END AS disc,
            CASE WHEN l.vmid IS NOT NULL THEN to_json(l) END AS lease,
            -- That function is planned anew at each call.
            CASE WHEN s.handed_over_at IS NOT NULL AND (SELECT true FROM sandpool.consoles WHERE lease_id = s.lease_id LIMIT 1)
                 THEN sandpool.consoles_of(s.lease_id) END AS consoles,
            CASE WHEN l.vmid IS NULL AND s.closed_at IS NULL THEN
                (SELECT json_build_array(reason, message) FROM sandpool.lease_history WHERE lease_id = s.lease_id) END AS lease_end,
            CASE WHEN s.state = 'waiting' THEN
                (SELECT json_build_object('id', id, 'job', job, 'alike', fingerprint = s.fingerprint, 'ended', state = 'ended')
                 FROM sandpool.stages WHERE (analysis_id, attempt, name) = (s.analysis_id, s.attempt, s.name)
                 AND handed_over_at IS NOT NULL AND NOT replayed) END AS twin
        FROM sandpool.stages s
        LEFT JOIN public.vm_pool_leases l ON l.vmid = s.vmid AND l.lease_id = s.lease_id AND l.status = 'leased'
        LEFT JOIN LATERAL (SELECT * FROM sandpool.pools WHERE (s.state <> 'ended' OR l.vmid IS NOT NULL)
            AND coalesce(uid = l.pool_uid, name = s.pool) ORDER BY deleting LIMIT 1) p ON true
        WHERE job_uid = wanted) r);
END $$;
CREATE FUNCTION sandpool.missing_file(stage sandpool.stages) RETURNS text
    LANGUAGE sql STABLE
    AS $$
    SELECT (SELECT wanted FROM unnest(stage.wanted_files) wanted WHERE NOT EXISTS (
    SELECT FROM sandpool.files WHERE namespace = stage.namespace AND sha256 = wanted AND bytes IS NOT NULL) LIMIT 1) $$;
CREATE TABLE public.vm_pool_leases (
    vmid integer NOT NULL,
    node text NOT NULL,
    analysis_id uuid,
    status text NOT NULL,
    acquired_at timestamp with time zone DEFAULT now() NOT NULL,
    heartbeat_at timestamp with time zone DEFAULT now() NOT NULL,
    released_at timestamp with time zone,
    guest_type text DEFAULT 'windows'::text NOT NULL,
    pool_uid uuid,
    draining boolean DEFAULT false NOT NULL,
    lease_id uuid,
    stage_id bigint,
    stale_seconds integer,
    needs_agent boolean DEFAULT false NOT NULL,
    end_reason text,
    end_message text,
    vm_state text DEFAULT 'absent'::text NOT NULL,
    vm_token uuid,
    vm_template integer,
    vm_revision text,
    vm_memory bigint,
    vm_created_at timestamp with time zone,
    vm_clone_open boolean DEFAULT false NOT NULL,
    vm_task text,
    vm_started_at timestamp with time zone,
    vm_ready jsonb,
    problem text,
    problem_message text,
    vm_cloned_at timestamp with time zone,
    vm_namespace text,
    CONSTRAINT vm_pool_leases_status_check CHECK ((status = ANY (ARRAY['leased'::text, 'released'::text, 'orphaned'::text]))),
    CONSTRAINT vm_pool_leases_vm_state_check CHECK ((vm_state = ANY (ARRAY['absent'::text, 'cloning'::text, 'starting'::text, 'ready'::text, 'dirty'::text, 'blocked'::text])))
)
WITH (fillfactor='70', autovacuum_vacuum_scale_factor='0.02');
CREATE FUNCTION sandpool.objection(was public.vm_pool_leases, wanted public.vm_pool_leases) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    -- Deleting an analysis clears analysis_id through the foreign key. That is no change of holder.
    takes boolean := wanted.status = 'leased' AND (
        was.status <> 'leased' OR (wanted.acquired_at, wanted.guest_type) <> (was.acquired_at, was.guest_type)
        OR (wanted.analysis_id IS DISTINCT FROM was.analysis_id
            AND (wanted.analysis_id IS NOT NULL OR EXISTS (SELECT FROM public.analysis_jobs WHERE id = was.analysis_id))));
BEGIN
    IF wanted.vmid <> was.vmid THEN
        RETURN 'a slot keeps its vmid';
    ELSIF was.status = 'leased' AND (takes OR wanted.status = 'orphaned') THEN
        IF was.stage_id IS NOT NULL THEN
            RETURN 'the controller holds this lease; to end it, set status to released';
        ELSIF now() - was.heartbeat_at <= was.stale_seconds * interval '1 second' THEN
            RETURN format('the lease is inside its own window of %s seconds', was.stale_seconds);
        END IF;
    END IF;
    IF NOT takes THEN
        RETURN NULL;
    ELSIF was.vm_state <> 'absent' OR was.draining THEN
        RETURN 'the slot has a VM of the controller, or is blocked or draining';
    ELSIF EXISTS (SELECT FROM public.vm_pool_leases WHERE status = 'leased' AND vmid <> was.vmid
                  AND analysis_id = wanted.analysis_id AND guest_type = wanted.guest_type) THEN
        RETURN 'the analysis already holds a lease of this guest type';
    END IF;
    RETURN NULL;
END $$;
CREATE FUNCTION sandpool.queues(depth integer) RETURNS json
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
BEGIN
    RETURN (
        WITH line AS MATERIALIZED (
            SELECT to_json(p) AS pool, greatest((recipe -> 'warm')::integer, (recipe #> '{autoscale,max}')::integer, 0) AS warm,
                CASE WHEN recipe ->> 'shares' IS NOT NULL THEN sandpool.tenants(p, depth / 4) END AS tenants,
                array(SELECT json_build_object('id', id, 'priority', priority, 'created_at', created_at, 'arrival', arrival)
                      FROM sandpool.stages WHERE pool = p.name AND state = 'waiting' AND hold IS NULL AND recipe ->> 'shares' IS NULL
                      ORDER BY priority DESC, created_at, arrival LIMIT depth) AS heads,
                (SELECT count(*) FROM public.vm_pool_leases WHERE pool_uid = p.uid AND status <> 'leased'
                 AND vm_state IN ('cloning', 'starting', 'ready') AND NOT draining AND vm_revision = p.revision
                 AND NOT sandpool.is_paused(p.recipe, node)) AS spares,
                (SELECT count(*) FROM (SELECT FROM public.vm_pool_leases WHERE pool_uid = p.uid AND status <> 'leased'
                 AND NOT draining AND vm_state = 'absent' ORDER BY released_at NULLS FIRST, vmid LIMIT depth) first) AS empty
            FROM sandpool.pools p WHERE NOT deleting AND NOT paused AND not_ready IS NULL)
        SELECT json_build_object('lines', array(SELECT to_json(line) FROM line), 'placed', array(
            SELECT json_build_object('vmid', vmid, 'node', node, 'memory', vm_memory, 'used', status = 'leased' OR vm_state = 'dirty',
                'age', extract(epoch FROM now() - coalesce(vm_started_at, now())))
            FROM public.vm_pool_leases WHERE vm_state <> 'absent' AND vm_memory IS NOT NULL
            AND EXISTS (SELECT FROM line WHERE empty > 0 AND (cardinality(heads) + warm > spares OR json_array_length(tenants -> 'next') > 0)))));
END $$;
CREATE FUNCTION sandpool.refusal(stage sandpool.stages) RETURNS text
    LANGUAGE plpgsql STABLE
    AS $$
BEGIN
    IF stage.needs IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT need ->> 'refusal' FROM jsonb_array_elements(stage.needs) need
            JOIN sandpool.pools ON name = need ->> 'pool' AND NOT deleting
            WHERE CASE WHEN need ? 'kept_pool'
                       THEN guest_type = (SELECT guest_type FROM sandpool.pools WHERE name = need ->> 'kept_pool' AND NOT deleting)
                       ELSE recipe ->> (need ->> 'feature') IS NULL END LIMIT 1);
END $$;
CREATE FUNCTION sandpool.reserve_hold(wanted bigint, target uuid) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    pool sandpool.pools;
    others integer;
BEGIN
    PERFORM pg_advisory_xact_lock(1935765092, 6);
    SELECT * INTO pool FROM sandpool.pools WHERE uid = target;
    SELECT count(*) INTO others FROM public.vm_pool_leases l JOIN sandpool.stages s ON s.id = stage_id
    WHERE pool_uid = target AND status = 'leased' AND held_until IS NOT NULL AND s.id <> wanted;
    IF pool.recipe ->> 'holds' IS NULL THEN
        RETURN format('pool "%s" allows no holds; set its spec.holds', pool.name);
    ELSIF others >= (pool.recipe #> '{holds,max}')::integer THEN
        RETURN format('pool "%s" is at its spec.holds.max of %s', pool.name, pool.recipe #> '{holds,max}');
    ELSIF NOT EXISTS (SELECT FROM public.vm_pool_leases WHERE pool_uid = target AND NOT draining AND vm_state <> 'blocked'
                      OFFSET others + 1) THEN
        RETURN format('it would take the last slot of pool "%s"', pool.name);
    END IF;
    UPDATE sandpool.stages SET held_until = now() WHERE id = wanted AND state = 'running';
    RETURN NULL;
END $$;
CREATE TABLE sandpool.installation (
    only_row boolean DEFAULT true NOT NULL,
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    epoch bigint DEFAULT 0 NOT NULL,
    seen_at timestamp with time zone DEFAULT now() NOT NULL,
    leader uuid,
    files_fault text DEFAULT 'FilesNotConfigured'::text,
    CONSTRAINT installation_only_row_check CHECK (only_row)
);
CREATE TABLE sandpool.outages (
    began_at timestamp with time zone NOT NULL,
    ended_at timestamp with time zone NOT NULL
);
CREATE FUNCTION sandpool.silence(heartbeat_at timestamp with time zone) RETURNS interval
    LANGUAGE sql STABLE
    RETURN (((SELECT installation.seen_at FROM sandpool.installation) - heartbeat_at) - (SELECT COALESCE(sum((outages.ended_at - GREATEST(outages.began_at, silence.heartbeat_at))), '00:00:00'::interval) AS "coalesce" FROM sandpool.outages WHERE (outages.ended_at > silence.heartbeat_at)));
CREATE FUNCTION sandpool.slot(wanted integer) RETURNS json
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN (SELECT to_json(r) FROM (
        SELECT l.*, status = 'leased' AS leased, job_uid, handed_over_at IS NOT NULL AS handed_over, to_json(p) AS pool, now()
        FROM public.vm_pool_leases l JOIN sandpool.pools p ON p.uid = pool_uid LEFT JOIN sandpool.stages ON id = stage_id
        WHERE l.vmid = wanted) r);
END $$;
CREATE FUNCTION sandpool.slot_with_clone(target sandpool.pools, clone jsonb) RETURNS public.vm_pool_leases
    LANGUAGE plpgsql
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    slot public.vm_pool_leases;
BEGIN
    SELECT * INTO slot FROM public.vm_pool_leases WHERE pool_uid = target.uid AND status <> 'leased' AND NOT draining
    AND vm_state = 'absent' AND vmid BETWEEN target.vmid_min AND target.vmid_max
    ORDER BY released_at NULLS FIRST, vmid LIMIT 1 FOR UPDATE SKIP LOCKED;
    slot.node := clone #>> '{source,node}';
    slot.vm_state := 'cloning';
    slot.vm_token := (clone ->> 'token')::uuid;
    slot.vm_template := (clone #> '{source,template}')::integer;
    slot.vm_memory := (clone #> '{source,memory}')::bigint;
    slot.vm_revision := target.revision;
    slot.vm_created_at := clock_timestamp();
    slot.vm_clone_open := true;
    slot.vm_namespace := NULL;
    RETURN slot;
END $$;
CREATE FUNCTION sandpool.tenants(target sandpool.pools, depth integer) RETURNS json
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'on'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
DECLARE
    named jsonb := target.recipe #> '{shares,named}';
    usual jsonb := target.recipe #> '{shares,default}';
BEGIN
    RETURN (
        -- One step through the index for each namespace, however many of its jobs wait.
        WITH RECURSIVE waiting (name) AS (
            (SELECT namespace FROM sandpool.stages WHERE pool = target.name AND state = 'waiting' AND hold IS NULL ORDER BY namespace LIMIT 1)
            UNION ALL
            SELECT (SELECT namespace FROM sandpool.stages WHERE pool = target.name AND state = 'waiting' AND hold IS NULL
                    AND namespace > waiting.name ORDER BY namespace LIMIT 1) FROM waiting WHERE name IS NOT NULL),
        standing AS (
            SELECT name, sum(waits) > 0 AS waits, sum(leases) AS leases, sum(slots) AS slots, max(turn) AS last_turn FROM (
                SELECT name, 1 AS waits, 0 AS leases, 0 AS slots, 0 AS turn FROM waiting WHERE name IS NOT NULL
                UNION ALL
                SELECT vm_namespace, 0, (status = 'leased')::integer, 1, 0 FROM public.vm_pool_leases
                WHERE pool_uid = target.uid AND vm_state <> 'absent' AND vm_namespace IS NOT NULL AND problem IS NULL
                UNION ALL
                SELECT namespace, 0, 0, 0, turn FROM sandpool.turns WHERE pool_uid = target.uid) parts
            GROUP BY name),
        judged AS (
            SELECT *, coalesce(leases >= (coalesce(named -> name, usual) ->> 'max')::integer, false) AS at_max FROM standing),
        next AS (
            SELECT name, leases, slots, last_turn FROM judged WHERE waits AND NOT at_max
            ORDER BY slots / (coalesce(named -> name, usual) -> 'weight')::float8, last_turn, name LIMIT depth)
        SELECT json_build_object('at_max', array(SELECT name FROM judged WHERE at_max), 'next', array(
            SELECT json_build_object('namespace', name, 'standing', to_json(next), 'heads', array(
                SELECT json_build_object('id', id, 'priority', priority, 'created_at', created_at, 'arrival', arrival)
                FROM sandpool.stages WHERE pool = target.name AND namespace = next.name AND state = 'waiting' AND hold IS NULL
                ORDER BY priority DESC, created_at, arrival LIMIT depth)) FROM next)));
END $$;
CREATE FUNCTION sandpool.write_slot(slot public.vm_pool_leases) RETURNS json
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE public.vm_pool_leases
    SET node = slot.node, vm_state = slot.vm_state, vm_token = slot.vm_token, vm_template = slot.vm_template,
        vm_memory = slot.vm_memory, vm_revision = slot.vm_revision, vm_created_at = slot.vm_created_at,
        vm_clone_open = slot.vm_clone_open, vm_namespace = slot.vm_namespace, vm_started_at = slot.vm_started_at,
        status = slot.status, analysis_id = slot.analysis_id, guest_type = slot.guest_type, acquired_at = slot.acquired_at,
        heartbeat_at = slot.heartbeat_at, released_at = slot.released_at, lease_id = slot.lease_id, stage_id = slot.stage_id,
        needs_agent = slot.needs_agent
    WHERE vmid = slot.vmid;
    RETURN json_build_object('slot', sandpool.slot(slot.vmid));
END $$;
CREATE FUNCTION sandpool.writer_epoch() RETURNS bigint
    LANGUAGE sql STABLE
    RETURN (NULLIF(current_setting('sandpool.epoch'::text, true), ''::text))::bigint;
CREATE TABLE public.analysis_jobs (
    id uuid NOT NULL,
    sample_hash_sha256 text NOT NULL,
    sample_name text,
    status text NOT NULL,
    submitted_at timestamp with time zone DEFAULT now(),
    started_at timestamp with time zone,
    completed_at timestamp with time zone,
    CONSTRAINT analysis_jobs_status_check CHECK ((status = ANY (ARRAY['queued'::text, 'running'::text, 'completed'::text, 'failed'::text, 'quarantined'::text])))
);
CREATE TABLE sandpool.analyses (
    id uuid NOT NULL,
    namespace text NOT NULL,
    own_row boolean NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE sandpool.discs (
    id uuid NOT NULL,
    pool_uid uuid NOT NULL,
    node text NOT NULL,
    storage text NOT NULL,
    vmid integer,
    lease_id uuid,
    uploaded boolean DEFAULT false NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE sandpool.files (
    namespace text NOT NULL,
    sha256 text NOT NULL,
    bytes bigint,
    used_at timestamp with time zone DEFAULT now() NOT NULL,
    doomed_at timestamp with time zone
);
CREATE TABLE sandpool.lease_history (
    lease_id uuid NOT NULL,
    vmid integer NOT NULL,
    node text,
    pool text,
    guest_type text NOT NULL,
    template_vmid integer,
    namespace text,
    job text,
    stage text,
    analysis_id uuid,
    sample_sha256 text,
    sample_name text,
    reason text NOT NULL,
    message text,
    queued_at timestamp with time zone,
    granted_at timestamp with time zone NOT NULL,
    handed_over_at timestamp with time zone,
    ended_at timestamp with time zone DEFAULT now() NOT NULL,
    destroyed_at timestamp with time zone
);
CREATE TABLE sandpool.migrations (
    version bigint NOT NULL,
    description text NOT NULL,
    installed_on timestamp with time zone DEFAULT now() NOT NULL,
    success boolean NOT NULL,
    checksum bytea NOT NULL,
    execution_time bigint NOT NULL
);
CREATE TABLE sandpool.reservations (
    pool_uid uuid NOT NULL,
    generation bigint NOT NULL,
    claim jsonb NOT NULL,
    expires_at timestamp with time zone DEFAULT (now() + '00:02:00'::interval) NOT NULL
);
CREATE UNLOGGED TABLE sandpool.server_run (
    started_at timestamp with time zone NOT NULL
);
ALTER TABLE sandpool.stages ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME sandpool.stages_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE sandpool.turns (
    pool_uid uuid NOT NULL,
    namespace text NOT NULL,
    turn bigint NOT NULL
);
COPY public.analysis_jobs (id, sample_hash_sha256, sample_name, status, submitted_at, started_at, completed_at) FROM stdin;
6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	completed	2026-12-30 01:29:06.056041+00	2026-12-30 01:29:06.542659+00	2026-12-30 01:29:06.753881+00
c90d4857-3870-46c7-a388-974d2a2b4b30		\N	running	2026-12-30 01:29:06.989721+00	2026-12-30 01:29:07.05647+00	\N
5540c297-3992-498d-980a-b079755e7efb		\N	queued	2026-12-30 01:29:07.248621+00	\N	\N
0b5e7c1d-8a42-4f63-b9d0-7e3a1c6f2d85	d433fc0175dc1ef86686763f79a02f91c649afb99cff6712f2e7923859a1850a	s	completed	2026-12-30 01:29:07.480398+00	2026-12-30 01:29:07.630795+00	2026-12-30 01:29:07.719171+00
c170c5d6-91a0-454a-882b-0aa9bdcb0cbe		\N	failed	2026-12-30 01:29:07.823945+00	2026-12-30 01:29:07.942847+00	2026-12-30 01:29:08.103847+00
dcf8ce1a-2c4f-466a-a2f5-d242ebeada5b		\N	running	2026-12-30 01:29:08.164667+00	2026-12-30 01:29:08.298038+00	\N
b14863ea-5d81-475a-ad3e-966f3b3f0922		\N	completed	2026-12-30 01:29:08.211593+00	2026-12-30 01:29:08.348083+00	2026-12-30 01:29:08.359754+00
453e3df2-cda5-4f73-8f72-28aa269551d6		\N	completed	2026-12-30 01:29:08.474058+00	2026-12-30 01:29:08.510304+00	2026-12-30 01:29:08.521515+00
fbe3ac57-feae-494c-b02b-4e0838d098b6		\N	queued	2026-12-30 01:29:08.570673+00	\N	\N
fc7a5c44-3e5a-4e82-890c-fb9d3ddf98d7		\N	running	2026-12-30 01:29:08.58918+00	2026-12-30 01:29:08.735425+00	\N
\.
COPY public.vm_pool_leases (vmid, node, analysis_id, status, acquired_at, heartbeat_at, released_at, guest_type, pool_uid, draining, lease_id, stage_id, stale_seconds, needs_agent, end_reason, end_message, vm_state, vm_token, vm_template, vm_revision, vm_memory, vm_created_at, vm_clone_open, vm_task, vm_started_at, vm_ready, problem, problem_message, vm_cloned_at, vm_namespace) FROM stdin;
9200	pve2	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	released	2026-12-30 01:29:06.492945+00	2026-12-30 01:29:06.542659+00	2026-12-30 01:29:06.60979+00	linux	13e35a41-bf5d-44ff-a8a9-ad52f6c8d565	f	\N	\N	\N	f	\N	\N	absent	\N	\N	\N	\N	\N	f	\N	\N	\N	\N	\N	\N	default
9405		\N	released	2026-12-30 01:29:06.295478+00	2026-12-30 01:29:06.295478+00	\N	lab	dccf464d-a14c-4968-904e-9ea2860efe04	f	\N	\N	\N	f	\N	\N	absent	\N	\N	\N	\N	\N	f	\N	\N	\N	\N	\N	\N	\N
9201	pve1	c90d4857-3870-46c7-a388-974d2a2b4b30	leased	2026-12-30 01:29:07.013374+00	2026-12-30 01:29:07.05647+00	\N	linux	13e35a41-bf5d-44ff-a8a9-ad52f6c8d565	f	4d6c4a57-04ad-4c49-a7cc-513efd19ef73	3	\N	f	\N	\N	ready	75293569-a788-4a03-89c6-3fbba14db690	9001	[{"vmid":9000},[{"name":"pve1","template":{"vmid":9001}},{"name":"pve2"}],"Address"]	1073741824	2026-12-30 01:29:06.500619+00	f	\N	2026-12-30 01:29:07.010421+00	{"at": "2026-12-30T01:29:06.719603+00:00", "agent": true, "digest": "000000000000000000000000e13da8ac6a03cc87", "addresses": [["10.0.0.4", "bc:24:11:00:00:04"]], "provisioning": ["2026-12-30T01:29:06.500619+00:00", "2026-12-30T01:29:06.549062+00:00", "2026-12-30T01:29:06.584088+00:00", "2026-12-30T01:29:06.719603+00:00"]}	\N	\N	2026-12-30 01:29:06.549062+00	default
9400	pve1	0b5e7c1d-8a42-4f63-b9d0-7e3a1c6f2d85	released	2026-12-30 01:29:07.497117+00	2026-12-30 01:29:07.630795+00	2026-12-30 01:29:07.719171+00	lab	dccf464d-a14c-4968-904e-9ea2860efe04	f	\N	\N	\N	f	\N	\N	absent	\N	\N	\N	\N	\N	f	\N	\N	\N	\N	\N	\N	default
9100	pve1	c90d4857-3870-46c7-a388-974d2a2b4b30	leased	2026-12-30 01:29:07.102188+00	2026-12-30 01:29:07.217628+00	\N	windows	df30cd4e-b49e-4e3b-8ef9-ba0342410fd9	f	b414d524-acda-4ad8-af01-180fb19672cb	4	1800	f	\N	\N	ready	41111ad5-fc5f-4632-9c37-775ad4aa516e	9000	[{"vmid":9000},[],"Started"]	1073741824	2026-12-30 01:29:07.102+00	f	\N	2026-12-30 01:29:07.177882+00	{"at": "2026-12-30T01:29:07.177882+00:00", "agent": false, "digest": "000000000000000000000000ae685ebe101a5d5c", "addresses": [], "provisioning": ["2026-12-30T01:29:07.102+00:00", "2026-12-30T01:29:07.146712+00:00", "2026-12-30T01:29:07.177882+00:00", "2026-12-30T01:29:07.177882+00:00"]}	\N	\N	\N	default
9401	pve1	\N	leased	2026-12-30 01:29:07.835135+00	2026-12-30 01:29:07.942847+00	\N	lab	dccf464d-a14c-4968-904e-9ea2860efe04	f	f66251bf-8a3c-41d4-9679-abd43227caf7	7	\N	t	\N	\N	ready	cb746280-77df-4515-92a3-e7e7b10bb35d	9000	[{"vmid":9000},[],"Started"]	1073741824	2026-12-30 01:29:07.835081+00	f	\N	2026-12-30 01:29:07.908067+00	{"at": "2026-12-30T01:29:07.923699+00:00", "agent": true, "digest": "000000000000000000000000d83f70fbf3778590", "addresses": [], "provisioning": ["2026-12-30T01:29:07.835081+00:00", "2026-12-30T01:29:07.872822+00:00", "2026-12-30T01:29:07.908067+00:00", "2026-12-30T01:29:07.923699+00:00"]}	\N	\N	2026-12-30 01:29:07.872822+00	default
9402	pve1	dcf8ce1a-2c4f-466a-a2f5-d242ebeada5b	leased	2026-12-30 01:29:08.178475+00	2026-12-30 01:29:08.31924+00	\N	lab	dccf464d-a14c-4968-904e-9ea2860efe04	f	f462d78c-b494-427a-9ad9-5950d54cfd02	8	1800	f	\N	\N	ready	e2ddf141-3dae-4e63-9cf2-fcf856f20931	9000	[{"vmid":9000},[],"Started"]	1073741824	2026-12-30 01:29:08.178424+00	f	\N	2026-12-30 01:29:08.275531+00	{"at": "2026-12-30T01:29:08.275531+00:00", "agent": false, "digest": "00000000000000000000000001b7ebf1e01a0e55", "addresses": [], "provisioning": ["2026-12-30T01:29:08.178424+00:00", "2026-12-30T01:29:08.236091+00:00", "2026-12-30T01:29:08.275531+00:00", "2026-12-30T01:29:08.275531+00:00"]}	\N	\N	\N	default
9403	pve1	b14863ea-5d81-475a-ad3e-966f3b3f0922	released	2026-12-30 01:29:08.226253+00	2026-12-30 01:29:08.348083+00	2026-12-30 01:29:08.359754+00	lab	dccf464d-a14c-4968-904e-9ea2860efe04	f	\N	\N	\N	f	\N	\N	absent	\N	\N	\N	\N	\N	f	\N	\N	\N	\N	\N	\N	gone
9203	pve2	\N	released	2026-12-30 01:29:06.188201+00	2026-12-30 01:29:06.188201+00	\N	linux	13e35a41-bf5d-44ff-a8a9-ad52f6c8d565	f	\N	\N	\N	f	\N	\N	ready	55a1da80-8c14-4ff2-82ca-ba9fc1613ab6	9000	[{"vmid":9000},[{"name":"pve1","template":{"vmid":9001}},{"name":"pve2"}],"Address"]	1073741824	2026-12-30 01:29:08.490326+00	f	\N	2026-12-30 01:29:08.592208+00	{"at": "2026-12-30T01:29:08.624744+00:00", "agent": true, "digest": "00000000000000000000000017a825f7cf2bcdac", "addresses": [["10.0.0.12", "bc:24:11:00:00:0c"]], "provisioning": ["2026-12-30T01:29:08.490326+00:00", "2026-12-30T01:29:08.540011+00:00", "2026-12-30T01:29:08.592208+00:00", "2026-12-30T01:29:08.624744+00:00"]}	\N	\N	2026-12-30 01:29:08.540011+00	\N
9300	pve1	fbe3ac57-feae-494c-b02b-4e0838d098b6	leased	2026-12-30 01:29:08.595468+00	2026-12-30 01:29:08.595468+00	\N	slow	4ab813f0-d9d5-4d0f-aebd-4aa3cfd8f303	f	5fe10012-eddb-494a-8fe3-e9d0be66182c	11	\N	f	\N	\N	starting	63c23091-95b1-42d5-97a0-4bd6b0fb7d09	9000	[{"vmid":9000},[],"Started"]	1073741824	2026-12-30 01:29:08.595417+00	f	\N	\N	\N	\N	\N	2026-12-30 01:29:08.652883+00	default
9202	pve2	453e3df2-cda5-4f73-8f72-28aa269551d6	released	2026-12-30 01:29:08.48726+00	2026-12-30 01:29:08.510304+00	2026-12-30 01:29:08.521515+00	linux	13e35a41-bf5d-44ff-a8a9-ad52f6c8d565	f	5b3aaf3c-3997-4094-bf28-345b101593c7	\N	\N	f	\N	\N	dirty	5a4f33b5-78e8-43e4-b79d-c4f1ca83a102	9000	[{"vmid":9000},[{"name":"pve1","template":{"vmid":9001}},{"name":"pve2"}],"Address"]	1073741824	2026-12-30 01:29:07.017303+00	f	\N	2026-12-30 01:29:08.484504+00	{"at": "2026-12-30T01:29:07.242645+00:00", "agent": true, "digest": "000000000000000000000000e58661c1684a4f0d", "addresses": [["10.0.0.6", "bc:24:11:00:00:06"]], "provisioning": ["2026-12-30T01:29:07.017303+00:00", "2026-12-30T01:29:07.077321+00:00", "2026-12-30T01:29:07.112835+00:00", "2026-12-30T01:29:07.242645+00:00"]}	CleanupFailing	cannot destroy VM 9202 on pve2, and will keep trying: Proxmox answered 500: got timeout	2026-12-30 01:29:07.077321+00	default
9404	pve1	fc7a5c44-3e5a-4e82-890c-fb9d3ddf98d7	leased	2026-12-30 01:29:08.610624+00	2026-12-30 01:29:08.735425+00	\N	lab	dccf464d-a14c-4968-904e-9ea2860efe04	f	98c3e5dd-d48e-4e12-9c87-bfbabb243a8f	12	\N	t	\N	\N	ready	2b7d65dd-dd07-43cf-8eef-cb9b1c5705e6	9000	[{"vmid":9000},[],"Started"]	1073741824	2026-12-30 01:29:08.61057+00	f	\N	2026-12-30 01:29:08.695617+00	{"at": "2026-12-30T01:29:08.712026+00:00", "agent": true, "digest": "0000000000000000000000007b6ad0b179177bbc", "addresses": [], "provisioning": ["2026-12-30T01:29:08.61057+00:00", "2026-12-30T01:29:08.655998+00:00", "2026-12-30T01:29:08.695617+00:00", "2026-12-30T01:29:08.712026+00:00"]}	\N	\N	2026-12-30 01:29:08.655998+00	default
\.
COPY sandpool.analyses (id, namespace, own_row, created_at) FROM stdin;
6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	default	t	2026-12-30 01:29:06.056041+00
c90d4857-3870-46c7-a388-974d2a2b4b30	default	t	2026-12-30 01:29:06.989721+00
5540c297-3992-498d-980a-b079755e7efb	default	t	2026-12-30 01:29:07.248621+00
0b5e7c1d-8a42-4f63-b9d0-7e3a1c6f2d85	default	t	2026-12-30 01:29:07.480398+00
c170c5d6-91a0-454a-882b-0aa9bdcb0cbe	default	t	2026-12-30 01:29:07.823945+00
dcf8ce1a-2c4f-466a-a2f5-d242ebeada5b	default	t	2026-12-30 01:29:08.164667+00
b14863ea-5d81-475a-ad3e-966f3b3f0922	gone	t	2026-12-30 01:29:08.211593+00
453e3df2-cda5-4f73-8f72-28aa269551d6	default	t	2026-12-30 01:29:08.474058+00
fbe3ac57-feae-494c-b02b-4e0838d098b6	default	t	2026-12-30 01:29:08.570673+00
fc7a5c44-3e5a-4e82-890c-fb9d3ddf98d7	default	t	2026-12-30 01:29:08.58918+00
\.
COPY sandpool.consoles (lease_id, opened_by, opened_at) FROM stdin;
\.
COPY sandpool.discs (id, pool_uid, node, storage, vmid, lease_id, uploaded, created_at) FROM stdin;
\.
COPY sandpool.files (namespace, sha256, bytes, used_at, doomed_at) FROM stdin;
default	ae145fcd29a71b21cd2987576ce1b2823efc2d1f75372a76be5011e39dadbe3c	182	2026-12-30 01:29:07.686565+00	\N
default	d433fc0175dc1ef86686763f79a02f91c649afb99cff6712f2e7923859a1850a	17	2026-12-30 01:29:07.707265+00	\N
gone	f3aa9fcb0e62e034a1aed132247ecb9d9ec0d2e342006321a4e541b258ce8f46	23	2026-12-30 01:29:08.196943+00	\N
default	84e88c5f2b271645ff5e50bc8b8e6653482c10abc3d7a30889755a2b4f75874c	273	2026-12-30 01:29:08.351813+00	\N
\.
COPY sandpool.installation (only_row, id, epoch, seen_at, leader, files_fault) FROM stdin;
t	c580943b-43a0-4429-8bd9-b1aad2ad952e	1798594145702778	2026-12-30 01:29:09.89372+00	d5b555f4-0382-4c89-b9e6-35195fb1dca0	\N
\.
COPY sandpool.lease_history (lease_id, vmid, node, pool, guest_type, template_vmid, namespace, job, stage, analysis_id, sample_sha256, sample_name, reason, message, queued_at, granted_at, handed_over_at, ended_at, destroyed_at) FROM stdin;
cfb1be1d-2f6e-4002-bb06-190652e07497	9200	pve2	linux	linux	9000	default	finished	static	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	Succeeded	\N	2026-12-30 01:29:06.056041+00	2026-12-30 01:29:06.492945+00	2026-12-30 01:29:06.542659+00	2026-12-30 01:29:06.60979+00	2026-12-30 01:29:06.703526+00
52630c18-0853-4c44-9608-bfd314dc9daa	9100	pve1	windows	windows	9000	default	finished	detonate	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	Succeeded	\N	2026-12-30 01:29:06.628892+00	2026-12-30 01:29:06.651625+00	2026-12-30 01:29:06.734701+00	2026-12-30 01:29:06.753881+00	2026-12-30 01:29:06.848682+00
dd9f914c-1fe4-4959-a87f-9321ea84243c	9400	pve1	lab	lab	9000	default	with-files	run	0b5e7c1d-8a42-4f63-b9d0-7e3a1c6f2d85	d433fc0175dc1ef86686763f79a02f91c649afb99cff6712f2e7923859a1850a	s	Succeeded	\N	2026-12-30 01:29:07.480398+00	2026-12-30 01:29:07.497117+00	2026-12-30 01:29:07.630795+00	2026-12-30 01:29:07.719171+00	2026-12-30 01:29:07.813052+00
47b0de3c-a1d8-475a-b7c7-0cd092a6c1c2	9403	pve1	lab	lab	9000	gone	past	run	b14863ea-5d81-475a-ad3e-966f3b3f0922	\N	\N	Succeeded	\N	2026-12-30 01:29:08.211593+00	2026-12-30 01:29:08.226253+00	2026-12-30 01:29:08.348083+00	2026-12-30 01:29:08.359754+00	2026-12-30 01:29:08.451697+00
5b3aaf3c-3997-4094-bf28-345b101593c7	9202	pve2	linux	linux	9000	default	dirty	run	453e3df2-cda5-4f73-8f72-28aa269551d6	\N	\N	Succeeded	\N	2026-12-30 01:29:08.474058+00	2026-12-30 01:29:08.48726+00	2026-12-30 01:29:08.510304+00	2026-12-30 01:29:08.521515+00	\N
\.
COPY sandpool.migrations (version, description, installed_on, success, checksum, execution_time) FROM stdin;
1	schema	2026-12-30 01:29:05.500953+00	t	\\x924b63ce4c70da81d5d1bc602c68b5f74a59aa2503ea414e421ebc125a037ef18e24286e3bf35745b9c530d0b1cf34ff	44981184
2	rules	2026-12-30 01:29:05.500953+00	t	\\x0a45e2039e1fc357a3d52f95101dd7f78619fd1e248e8d595f8bbf5b7d6c36d50c93ab0cf3cab38edd136e5c1a63d37b	19771243
3	guests	2026-12-30 01:29:05.500953+00	t	\\x36e55977d2a8978e171d41d4ab3c4d3062dc9695e334ca16d833a0dca4dc6905c80cc7ca3971f9635187016f8f32e7c0	4979723
4	scheduler	2026-12-30 01:29:05.500953+00	t	\\x5bdca93ed178ef029a4a889725a1c0c22f4a4f0ccc30986d968a7a5d2c16fca20f46232ce50736cf7bba4fdc46216ddc	19082196
5	files	2026-12-30 01:29:05.500953+00	t	\\x10a5df567b53801a7764c42a8a3d9bac059748c3216e4bacb9aba926b23f34eb801b41f77e0b7b63d20ec663405d2038	14364924
6	containment	2026-12-30 01:29:05.500953+00	t	\\xfcc976badff905763775b798ab206c752b060c5b41d371d48e12a3b259ac2f48a3e70e2c0f2206d0f60517b7f465a8bc	9957964
7	sharing	2026-12-30 01:29:05.500953+00	t	\\xe28fccd65f0727a3e3e0c429b2336b544a9f1d572ad1686540e92e9426cd2e8f7659dbee20d960cf6a1381fd7e3010c8	6711335
\.
COPY sandpool.outages (began_at, ended_at) FROM stdin;
2026-12-30 01:29:05.500953+00	2026-12-30 01:29:05.829868+00
2026-12-30 01:29:05.829868+00	2026-12-30 01:29:06.862485+00
\.
COPY sandpool.pools (uid, name, guest_type, vmid_min, vmid_max, stale_seconds, namespaces, paused, deleting, not_ready, revision, recipe, trouble, held_up_at) FROM stdin;
13e35a41-bf5d-44ff-a8a9-ad52f6c8d565	linux	linux	9200	9203	600	\N	f	f	\N	[{"vmid":9000},[{"name":"pve1","template":{"vmid":9001}},{"name":"pve2"}],"Address"]	{"warm": 1, "holds": null, "givers": [], "secret": "proxmox", "shares": null, "sources": [{"node": "pve2", "memory": 1073741824, "snapshot": null, "storages": ["ceph"], "template": 9000, "spare_memory": 0, "template_node": "pve1"}, {"node": "pve1", "memory": 1073741824, "snapshot": null, "storages": ["ceph"], "template": 9001, "spare_memory": 0, "template_node": "pve1"}], "autoscale": null, "isolation": {"firewall": false, "networks": [{"bridge": "vmbr9"}]}, "workplace": null, "name_prefix": "sandpool", "disc_storage": null, "paused_nodes": [], "resource_pool": null, "max_operations": 4, "wait_for_agent": true, "wait_for_address": true, "ready_timeout_seconds": 300, "spare_storage_percent": 0}	\N	\N
df30cd4e-b49e-4e3b-8ef9-ba0342410fd9	windows	windows	9100	9100	1800	\N	f	f	\N	[{"vmid":9000},[],"Started"]	{"warm": 0, "holds": null, "givers": [], "secret": "proxmox", "shares": null, "sources": [{"node": "pve1", "memory": 1073741824, "snapshot": null, "storages": ["ceph"], "template": 9000, "spare_memory": 0, "template_node": "pve1"}], "autoscale": null, "isolation": null, "workplace": null, "name_prefix": "sandpool", "disc_storage": null, "paused_nodes": [], "resource_pool": null, "max_operations": 4, "wait_for_agent": false, "wait_for_address": false, "ready_timeout_seconds": 300, "spare_storage_percent": 0}	\N	\N
dccf464d-a14c-4968-904e-9ea2860efe04	lab	lab	9400	9405	1800	\N	f	f	\N	[{"vmid":9000},[],"Started"]	{"warm": 0, "holds": {"max": 1, "maxSeconds": 2592000}, "givers": [], "secret": "proxmox", "shares": null, "sources": [{"node": "pve1", "memory": 1073741824, "snapshot": null, "storages": ["ceph"], "template": 9000, "spare_memory": 0, "template_node": "pve1"}], "autoscale": null, "isolation": {"firewall": false, "networks": [{"bridge": "vmbr9"}]}, "workplace": null, "name_prefix": "sandpool", "disc_storage": "discs", "paused_nodes": [], "resource_pool": null, "max_operations": 4, "wait_for_agent": false, "wait_for_address": false, "ready_timeout_seconds": 300, "spare_storage_percent": 0}	\N	\N
4ab813f0-d9d5-4d0f-aebd-4aa3cfd8f303	slow	slow	9300	9300	1800	\N	f	f	\N	[{"vmid":9000},[],"Started"]	{"warm": 0, "holds": null, "givers": [], "secret": "proxmox", "shares": null, "sources": [{"node": "pve1", "memory": 1073741824, "snapshot": null, "storages": ["ceph"], "template": 9000, "spare_memory": 0, "template_node": "pve1"}], "autoscale": null, "isolation": null, "workplace": null, "name_prefix": "sandpool", "disc_storage": null, "paused_nodes": [], "resource_pool": null, "max_operations": 4, "wait_for_agent": false, "wait_for_address": false, "ready_timeout_seconds": 300, "spare_storage_percent": 0}	\N	\N
\.
COPY sandpool.reservations (pool_uid, generation, claim, expires_at) FROM stdin;
\.
COPY sandpool.server_run (started_at) FROM stdin;
2026-12-30 01:29:03.219903+00
\.
COPY sandpool.stages (id, job_uid, "position", namespace, job, name, pool, analysis_id, attempt, sample_sha256, sample_name, fingerprint, priority, created_at, arrival, needs_agent, tries_left, state, hold, lease_id, vmid, node, addresses, stale_seconds, heartbeat, command_tries, command_sent, command_pid, outcome, reason, message, result, kept, replayed, queued_at, handed_over_at, ended_at, closed_at, waiting_since, needs, command_ticket, provisioning, has_inputs, needs_store, wanted_files, named_files, verdict, verdict_at, files, held_until, hold_message, hold_woken, frames, later_pools) FROM stdin;
1	c49ca7c3-5e35-4394-a22e-6e0a2f9ca6da	0	default	finished	static	linux	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	1	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	\\x1a8a1adcc7003057d9403f2d6e7360a04dbb678f287ffe91201ff5f4133123a7	0	2026-12-30 01:29:06+00	211	t	3	ended	\N	cfb1be1d-2f6e-4002-bb06-190652e07497	9200	pve2	[["10.0.0.3", "bc:24:11:00:00:03"]]	\N	\N	1	t	1001	succeeded	\N	\N	{"exit_code":0,"output":{"stderr":"","stdout":"é","truncated":false},"signal":null}	f	f	2026-12-30 01:29:06.056041+00	2026-12-30 01:29:06.542659+00	2026-12-30 01:29:06.60979+00	2026-12-30 01:29:06.753881+00	\N	\N	\N	["2026-12-30T01:29:06.236321+00:00", "2026-12-30T01:29:06.357196+00:00", "2026-12-30T01:29:06.437431+00:00", "2026-12-30T01:29:06.465965+00:00"]	f	f	\N	{9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081}	\N	\N	\N	\N	\N	\N	\N	{windows}
2	c49ca7c3-5e35-4394-a22e-6e0a2f9ca6da	1	default	finished	detonate	windows	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	1	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	\\x7203ec111b5152dd32332394605461c714c2d4e1f0ef87be6cc716578d379293	0	2026-12-30 01:29:06+00	211	f	3	ended	\N	52630c18-0853-4c44-9608-bfd314dc9daa	9100	pve1	[]	\N	\N	0	f	\N	succeeded	\N	\N	\N	f	f	2026-12-30 01:29:06.628892+00	2026-12-30 01:29:06.734701+00	2026-12-30 01:29:06.753881+00	2026-12-30 01:29:06.753881+00	\N	\N	\N	["2026-12-30T01:29:06.651403+00:00", "2026-12-30T01:29:06.691074+00:00", "2026-12-30T01:29:06.72011+00:00", "2026-12-30T01:29:06.72011+00:00"]	f	f	\N	{9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081}	\N	\N	\N	\N	\N	\N	\N	\N
3	c90d4857-3870-46c7-a388-974d2a2b4b30	0	default	running	static	linux	c90d4857-3870-46c7-a388-974d2a2b4b30	1	\N	\N	\\x48d23239ad74965cc0d74bf7f7845c7c5719a8fcd1dd9301f5407d970fdfb802	0	2026-12-30 01:29:06+00	221	f	3	ended	\N	4d6c4a57-04ad-4c49-a7cc-513efd19ef73	9201	pve1	[["10.0.0.4", "bc:24:11:00:00:04"]]	\N	\N	0	f	\N	succeeded	\N	\N	\N	t	f	2026-12-30 01:29:06.989721+00	2026-12-30 01:29:07.05647+00	2026-12-30 01:29:07.06827+00	\N	\N	[{"pool": "windows", "feature": "other_guest_type", "refusal": "stage \\"static\\" keeps a VM of the guest type that stage \\"work\\" asks for; remove keep", "kept_pool": "linux"}]	\N	["2026-12-30T01:29:06.500619+00:00", "2026-12-30T01:29:06.549062+00:00", "2026-12-30T01:29:06.584088+00:00", "2026-12-30T01:29:06.719603+00:00"]	f	f	\N	\N	\N	\N	\N	\N	\N	\N	\N	{windows}
4	c90d4857-3870-46c7-a388-974d2a2b4b30	1	default	running	work	windows	c90d4857-3870-46c7-a388-974d2a2b4b30	1	\N	\N	\\xd062d1acf121b938af1b341ff15eb13434727aa47a81a982d7db13f329eba0a3	0	2026-12-30 01:29:06+00	221	f	3	running	\N	b414d524-acda-4ad8-af01-180fb19672cb	9100	pve1	[]	1800	\N	0	f	\N	\N	\N	\N	\N	f	f	2026-12-30 01:29:07.080669+00	2026-12-30 01:29:07.194728+00	\N	\N	\N	[{"pool": "windows", "feature": "other_guest_type", "refusal": "stage \\"static\\" keeps a VM of the guest type that stage \\"work\\" asks for; remove keep", "kept_pool": "linux"}]	\N	["2026-12-30T01:29:07.102+00:00", "2026-12-30T01:29:07.146712+00:00", "2026-12-30T01:29:07.177882+00:00", "2026-12-30T01:29:07.177882+00:00"]	f	f	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N
5	5540c297-3992-498d-980a-b079755e7efb	0	default	queued	run	windows	5540c297-3992-498d-980a-b079755e7efb	1	\N	\N	\\xe26da8b7c2b49440e1a9b5a7fb10ae2ced5261acfa74fe43ce9cdeb300ccf7d2	0	2026-12-30 01:29:07+00	223	f	3	waiting	\N	\N	\N	\N	\N	\N	\N	0	f	\N	\N	\N	\N	\N	f	f	2026-12-30 01:29:07.248621+00	\N	\N	\N	\N	\N	\N	\N	f	f	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N
6	4569474b-7a52-4326-8029-d427e69a7975	0	default	with-files	run	lab	0b5e7c1d-8a42-4f63-b9d0-7e3a1c6f2d85	1	d433fc0175dc1ef86686763f79a02f91c649afb99cff6712f2e7923859a1850a	s	\\x3389f54b22a7c0872d3228127b610988bd81e46a368caf07d2ec8f109ec0256d	0	2026-12-30 01:29:07+00	227	t	3	ended	\N	dd9f914c-1fe4-4959-a87f-9321ea84243c	9400	pve1	[]	\N	\N	0	f	\N	succeeded	\N	\N	\N	f	f	2026-12-30 01:29:07.480398+00	2026-12-30 01:29:07.630795+00	2026-12-30 01:29:07.719171+00	2026-12-30 01:29:07.719171+00	\N	[{"pool": "lab", "feature": "disc_storage", "refusal": "stage \\"run\\" has inputs, which travel on a disc; set spec.guest.discStorage in pool \\"lab\\""}]	\N	["2026-12-30T01:29:07.496986+00:00", "2026-12-30T01:29:07.533852+00:00", "2026-12-30T01:29:07.565985+00:00", "2026-12-30T01:29:07.584749+00:00"]	t	t	{d433fc0175dc1ef86686763f79a02f91c649afb99cff6712f2e7923859a1850a}	{d433fc0175dc1ef86686763f79a02f91c649afb99cff6712f2e7923859a1850a,d433fc0175dc1ef86686763f79a02f91c649afb99cff6712f2e7923859a1850a,84e88c5f2b271645ff5e50bc8b8e6653482c10abc3d7a30889755a2b4f75874c,ae145fcd29a71b21cd2987576ce1b2823efc2d1f75372a76be5011e39dadbe3c,d433fc0175dc1ef86686763f79a02f91c649afb99cff6712f2e7923859a1850a}	\N	2026-12-30 01:29:07.647948+00	[{"name": "screenshots", "bytes": 182, "sha256": "ae145fcd29a71b21cd2987576ce1b2823efc2d1f75372a76be5011e39dadbe3c", "truncated": false}, {"name": "back", "bytes": 17, "sha256": "d433fc0175dc1ef86686763f79a02f91c649afb99cff6712f2e7923859a1850a", "truncated": false}]	\N	\N	\N	\N	\N
7	c170c5d6-91a0-454a-882b-0aa9bdcb0cbe	0	default	held	run	lab	c170c5d6-91a0-454a-882b-0aa9bdcb0cbe	1	\N	\N	\\x9c25686f70f62631863690eb7b32fd17e691f12349869f443c4c737c5a03e5d9	0	2026-12-30 01:29:07+00	229	t	3	ended	\N	f66251bf-8a3c-41d4-9679-abd43227caf7	9401	pve1	[]	\N	\N	1	t	1001	failed	CommandFailed	the command exited with code 3	{"exit_code":3,"output":{"stderr":"","stdout":"","truncated":false},"signal":null}	f	f	2026-12-30 01:29:07.823945+00	2026-12-30 01:29:07.942847+00	2026-12-30 01:29:08.103847+00	2026-12-30 01:29:08.103847+00	\N	\N	\N	["2026-12-30T01:29:07.835081+00:00", "2026-12-30T01:29:07.872822+00:00", "2026-12-30T01:29:07.908067+00:00", "2026-12-30T01:29:07.923699+00:00"]	f	f	\N	\N	\N	2026-12-30 01:29:08.036233+00	\N	2027-01-29 01:29:08.103847+00	\N	\N	\N	\N
8	dcf8ce1a-2c4f-466a-a2f5-d242ebeada5b	0	default	filmed	work	lab	dcf8ce1a-2c4f-466a-a2f5-d242ebeada5b	1	\N	\N	\\xc4c6e9075d3b73a14ee03727ec51c34e902ca583d9aa24be8a711b8b3adae929	0	2026-12-30 01:29:08+00	235	f	3	running	\N	f462d78c-b494-427a-9ad9-5950d54cfd02	9402	pve1	[]	1800	\N	0	f	\N	\N	\N	\N	\N	f	f	2026-12-30 01:29:08.164667+00	2026-12-30 01:29:08.298038+00	\N	\N	\N	\N	\N	["2026-12-30T01:29:08.178424+00:00", "2026-12-30T01:29:08.236091+00:00", "2026-12-30T01:29:08.275531+00:00", "2026-12-30T01:29:08.275531+00:00"]	f	t	\N	{84e88c5f2b271645ff5e50bc8b8e6653482c10abc3d7a30889755a2b4f75874c}	\N	\N	\N	\N	\N	\N	[{"time": "2026-12-30T01:29:08.305857Z", "bytes": 273, "sha256": "84e88c5f2b271645ff5e50bc8b8e6653482c10abc3d7a30889755a2b4f75874c"}]	\N
9	b14863ea-5d81-475a-ad3e-966f3b3f0922	0	gone	past	run	lab	b14863ea-5d81-475a-ad3e-966f3b3f0922	1	\N	\N	\\x67e953a8514a86d81a368a587b20e4e6d3d2ddb584f0b90d51f47f417e3bd822	0	2026-12-30 01:29:08+00	237	f	3	ended	\N	47b0de3c-a1d8-475a-b7c7-0cd092a6c1c2	9403	pve1	[]	\N	\N	0	f	\N	succeeded	\N	\N	\N	f	f	2026-12-30 01:29:08.211593+00	2026-12-30 01:29:08.348083+00	2026-12-30 01:29:08.359754+00	2026-12-30 01:29:08.359754+00	\N	\N	\N	["2026-12-30T01:29:08.226203+00:00", "2026-12-30T01:29:08.273386+00:00", "2026-12-30T01:29:08.321972+00:00", "2026-12-30T01:29:08.321972+00:00"]	f	f	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N
10	453e3df2-cda5-4f73-8f72-28aa269551d6	0	default	dirty	run	linux	453e3df2-cda5-4f73-8f72-28aa269551d6	1	\N	\N	\\x52f9ba66fc8952ee3cfaabc4ff0949749eaac42a4d2cc1ae8b17c871b46bc833	0	2026-12-30 01:29:08+00	241	f	3	ended	\N	5b3aaf3c-3997-4094-bf28-345b101593c7	9202	pve2	[["10.0.0.6", "bc:24:11:00:00:06"]]	\N	\N	0	f	\N	succeeded	\N	\N	\N	f	f	2026-12-30 01:29:08.474058+00	2026-12-30 01:29:08.510304+00	2026-12-30 01:29:08.521515+00	2026-12-30 01:29:08.521515+00	\N	\N	\N	["2026-12-30T01:29:07.017303+00:00", "2026-12-30T01:29:07.077321+00:00", "2026-12-30T01:29:07.112835+00:00", "2026-12-30T01:29:07.242645+00:00"]	f	f	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N
11	fbe3ac57-feae-494c-b02b-4e0838d098b6	0	default	granted	run	slow	fbe3ac57-feae-494c-b02b-4e0838d098b6	1	\N	\N	\\x5fd51d51728e3e1d290234e74d9c8c2d088125090a07ece5e5f4d8a80cec6ff3	0	2026-12-30 01:29:08+00	243	f	3	granted	\N	5fe10012-eddb-494a-8fe3-e9d0be66182c	9300	\N	\N	\N	\N	0	f	\N	\N	\N	\N	\N	f	f	2026-12-30 01:29:08.570673+00	\N	\N	\N	\N	\N	\N	\N	f	f	\N	\N	\N	\N	\N	\N	\N	\N	\N	\N
12	fc7a5c44-3e5a-4e82-890c-fb9d3ddf98d7	0	default	collecting	run	lab	fc7a5c44-3e5a-4e82-890c-fb9d3ddf98d7	1	\N	\N	\\xe1d4c7b4dfe1331bdff7dbf9496d78f7a0e2b5b82303177d170206fbb1fd58ec	0	2026-12-30 01:29:08+00	244	t	3	running	\N	98c3e5dd-d48e-4e12-9c87-bfbabb243a8f	9404	pve1	[]	\N	\N	0	f	\N	\N	\N	\N	\N	f	f	2026-12-30 01:29:08.58918+00	2026-12-30 01:29:08.735425+00	\N	\N	\N	\N	\N	["2026-12-30T01:29:08.61057+00:00", "2026-12-30T01:29:08.655998+00:00", "2026-12-30T01:29:08.695617+00:00", "2026-12-30T01:29:08.712026+00:00"]	f	t	\N	\N	{"keep": false, "reason": null, "result": null, "message": null, "outcome": "succeeded", "hold_message": null, "hold_seconds": null, "forgotten_hand_over": null}	2026-12-30 01:29:10.752345+00	\N	\N	\N	\N	\N	\N
\.
COPY sandpool.turns (pool_uid, namespace, turn) FROM stdin;
\.
SELECT pg_catalog.setval('sandpool.stages_id_seq', 12, true);
ALTER TABLE ONLY public.analysis_jobs
    ADD CONSTRAINT analysis_jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.vm_pool_leases
    ADD CONSTRAINT vm_pool_leases_pkey PRIMARY KEY (vmid);
ALTER TABLE ONLY sandpool.analyses
    ADD CONSTRAINT analyses_pkey PRIMARY KEY (id);
ALTER TABLE ONLY sandpool.discs
    ADD CONSTRAINT discs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY sandpool.files
    ADD CONSTRAINT files_pkey PRIMARY KEY (namespace, sha256);
ALTER TABLE ONLY sandpool.installation
    ADD CONSTRAINT installation_pkey PRIMARY KEY (only_row);
ALTER TABLE ONLY sandpool.lease_history
    ADD CONSTRAINT lease_history_pkey PRIMARY KEY (lease_id);
ALTER TABLE ONLY sandpool.migrations
    ADD CONSTRAINT migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY sandpool.outages
    ADD CONSTRAINT outages_pkey PRIMARY KEY (began_at);
ALTER TABLE ONLY sandpool.pools
    ADD CONSTRAINT pools_pkey PRIMARY KEY (uid);
ALTER TABLE ONLY sandpool.stages
    ADD CONSTRAINT stages_job_uid_position_key UNIQUE (job_uid, "position");
ALTER TABLE ONLY sandpool.stages
    ADD CONSTRAINT stages_pkey PRIMARY KEY (id);
ALTER TABLE ONLY sandpool.turns
    ADD CONSTRAINT turns_pkey PRIMARY KEY (pool_uid, namespace);
CREATE INDEX idx_pool_analysis ON public.vm_pool_leases USING btree (analysis_id);
CREATE UNIQUE INDEX uq_pool_active_analysis ON public.vm_pool_leases USING btree (analysis_id, guest_type) WHERE (status = 'leased'::text);
CREATE INDEX vm_pool_leases_draining ON public.vm_pool_leases USING btree (pool_uid) WHERE draining;
CREATE INDEX vm_pool_leases_empty ON public.vm_pool_leases USING btree (pool_uid, released_at NULLS FIRST, vmid) WHERE ((status <> 'leased'::text) AND (NOT draining) AND (vm_state = 'absent'::text));
CREATE INDEX vm_pool_leases_in_use ON public.vm_pool_leases USING btree (pool_uid, vm_state) WHERE (vm_state <> 'absent'::text);
CREATE INDEX vm_pool_leases_live ON public.vm_pool_leases USING btree (pool_uid) WHERE (status = 'leased'::text);
CREATE INDEX vm_pool_leases_spare ON public.vm_pool_leases USING btree (pool_uid) WHERE ((status <> 'leased'::text) AND (vm_state = ANY (ARRAY['cloning'::text, 'starting'::text, 'ready'::text])));
CREATE INDEX consoles_by_lease ON sandpool.consoles USING btree (lease_id, opened_at);
CREATE INDEX discs_by_lease ON sandpool.discs USING btree (lease_id);
CREATE INDEX files_by_use ON sandpool.files USING btree (used_at);
CREATE INDEX lease_history_by_end ON sandpool.lease_history USING btree (ended_at);
CREATE INDEX lease_history_by_grant ON sandpool.lease_history USING btree (granted_at, vmid);
CREATE UNIQUE INDEX pools_by_name ON sandpool.pools USING btree (name) WHERE (NOT deleting);
CREATE INDEX stages_by_analysis ON sandpool.stages USING btree (analysis_id);
CREATE INDEX stages_by_file ON sandpool.stages USING gin (named_files) WHERE (named_files IS NOT NULL);
CREATE INDEX stages_by_turn ON sandpool.stages USING btree (pool, namespace, priority DESC, created_at, arrival) WHERE ((state = 'waiting'::text) AND (hold IS NULL));
CREATE INDEX stages_eligible ON sandpool.stages USING btree (pool, priority DESC, created_at, arrival) WHERE ((state = 'waiting'::text) AND (hold IS NULL));
CREATE INDEX stages_held ON sandpool.stages USING btree (pool, hold) WHERE ((state = 'waiting'::text) AND (hold IS NOT NULL));
CREATE INDEX stages_open ON sandpool.stages USING btree (id) WHERE (closed_at IS NULL);
CREATE UNIQUE INDEX stages_run_once ON sandpool.stages USING btree (analysis_id, attempt, name) WHERE ((state = 'granted'::text) OR ((handed_over_at IS NOT NULL) AND (NOT replayed)));
CREATE INDEX stages_with_hold ON sandpool.stages USING btree (lease_id) WHERE (held_until IS NOT NULL);
CREATE TRIGGER sandpool_fence BEFORE INSERT OR DELETE OR UPDATE ON public.vm_pool_leases FOR EACH STATEMENT WHEN ((sandpool.writer_epoch() IS NOT NULL)) EXECUTE FUNCTION sandpool.fence();
CREATE TRIGGER sandpool_guard_delete BEFORE DELETE ON public.vm_pool_leases FOR EACH ROW WHEN (((old.pool_uid IS NOT NULL) AND (sandpool.writer_epoch() IS NULL))) EXECUTE FUNCTION sandpool.guard_lease();
CREATE TRIGGER sandpool_guard_update BEFORE UPDATE ON public.vm_pool_leases FOR EACH ROW WHEN (((old.pool_uid IS NOT NULL) AND ((sandpool.writer_epoch() IS NULL) OR ((old.status = 'leased'::text) AND (new.status <> 'leased'::text))))) EXECUTE FUNCTION sandpool.guard_lease();
CREATE TRIGGER fence BEFORE INSERT OR DELETE OR UPDATE ON sandpool.discs FOR EACH STATEMENT WHEN ((sandpool.writer_epoch() IS NOT NULL)) EXECUTE FUNCTION sandpool.fence();
CREATE TRIGGER fence BEFORE INSERT OR DELETE OR UPDATE ON sandpool.pools FOR EACH STATEMENT WHEN ((sandpool.writer_epoch() IS NOT NULL)) EXECUTE FUNCTION sandpool.fence();
CREATE TRIGGER fence BEFORE INSERT OR DELETE OR UPDATE ON sandpool.stages FOR EACH STATEMENT WHEN ((sandpool.writer_epoch() IS NOT NULL)) EXECUTE FUNCTION sandpool.fence();
ALTER TABLE ONLY public.vm_pool_leases
    ADD CONSTRAINT vm_pool_leases_analysis_id_fkey FOREIGN KEY (analysis_id) REFERENCES public.analysis_jobs(id) ON DELETE SET NULL;
ALTER TABLE ONLY public.vm_pool_leases
    ADD CONSTRAINT vm_pool_leases_pool_uid_fkey FOREIGN KEY (pool_uid) REFERENCES sandpool.pools(uid);
ALTER TABLE ONLY sandpool.discs
    ADD CONSTRAINT discs_pool_uid_fkey FOREIGN KEY (pool_uid) REFERENCES sandpool.pools(uid) ON DELETE CASCADE;
ALTER TABLE ONLY sandpool.turns
    ADD CONSTRAINT turns_pool_uid_fkey FOREIGN KEY (pool_uid) REFERENCES sandpool.pools(uid) ON DELETE CASCADE;
