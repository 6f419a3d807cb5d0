-- Rules that bind every writer, and the grant.
-- Locks are taken in one order: analysis_jobs, then a stage, then a lease.

-- A leader's connections carry its epoch in the setting `sandpool.epoch`; nobody else's do.
CREATE FUNCTION sandpool.writer_epoch() RETURNS bigint LANGUAGE sql STABLE
RETURN nullif(current_setting('sandpool.epoch', true), '')::bigint;

-- Refuses the writes of a deposed leader. Takeover takes the same lock exclusively, so it waits for writes under way.
CREATE FUNCTION sandpool.fence() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(1935765092, 2);
    IF sandpool.writer_epoch() IS DISTINCT FROM (SELECT epoch FROM sandpool.installation) THEN
        RAISE 'another controller has taken over';
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON sandpool.pools
    WHEN (sandpool.writer_epoch() IS NOT NULL) EXECUTE FUNCTION sandpool.fence();
CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON sandpool.stages
    WHEN (sandpool.writer_epoch() IS NOT NULL) EXECUTE FUNCTION sandpool.fence();
CREATE TRIGGER sandpool_fence BEFORE INSERT OR UPDATE OR DELETE ON public.vm_pool_leases
    WHEN (sandpool.writer_epoch() IS NOT NULL) EXECUTE FUNCTION sandpool.fence();

-- How long a lease has been silent while a leader was there to hear it.
CREATE FUNCTION sandpool.silence(heartbeat_at timestamptz) RETURNS interval LANGUAGE sql STABLE
RETURN (SELECT seen_at FROM sandpool.installation) - heartbeat_at
     - (SELECT coalesce(sum(ended_at - greatest(began_at, heartbeat_at)), interval '0')
        FROM sandpool.outages WHERE ended_at > heartbeat_at);

-- Why a writer other than the controller may not make this change; null if it may.
CREATE FUNCTION sandpool.objection(was public.vm_pool_leases, wanted public.vm_pool_leases) RETURNS text
LANGUAGE plpgsql AS $$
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

-- Guards a pool's rows against other writers, and writes every ended lease to history.
-- A forbidden change is skipped, not raised: SandGNAT's workers read "no row" as "try the next vmid".
CREATE FUNCTION sandpool.guard_lease() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

CREATE TRIGGER sandpool_guard_update BEFORE UPDATE ON public.vm_pool_leases FOR EACH ROW
    WHEN (OLD.pool_uid IS NOT NULL AND (sandpool.writer_epoch() IS NULL OR (OLD.status = 'leased' AND NEW.status <> 'leased')))
    EXECUTE FUNCTION sandpool.guard_lease();
CREATE TRIGGER sandpool_guard_delete BEFORE DELETE ON public.vm_pool_leases FOR EACH ROW
    WHEN (OLD.pool_uid IS NOT NULL AND sandpool.writer_epoch() IS NULL) EXECUTE FUNCTION sandpool.guard_lease();

-- Why this stage cannot be served although its pool can serve others; null if it can.
CREATE FUNCTION sandpool.hold(stage sandpool.stages, pool sandpool.pools) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF stage.namespace <> ALL (pool.namespaces) THEN
        RETURN 'NamespaceNotAllowed';
    ELSIF EXISTS (SELECT FROM public.vm_pool_leases
                  WHERE status = 'leased' AND analysis_id = stage.analysis_id AND guest_type = pool.guest_type)
       OR EXISTS (SELECT FROM sandpool.stages twin
                  WHERE (twin.analysis_id, twin.attempt, twin.name) = (stage.analysis_id, stage.attempt, stage.name)
                    AND (twin.state = 'granted' OR (twin.handed_over_at IS NOT NULL AND NOT twin.replayed))) THEN
        RETURN 'AnalysisBusy';
    END IF;
    RETURN NULL;
END $$;

-- Gives a free slot to the head of a pool's queue, and returns whom to tell; null if nobody can be served.
-- A head that turns out not to be eligible is put on hold instead, and returned without a vmid.
-- The settings pin the plans to the partial indexes, whatever the tables' sizes were when they were planned.
CREATE FUNCTION sandpool.grant_next(pool_name text) RETURNS jsonb LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off AS $$
DECLARE
    target sandpool.pools;
    head sandpool.stages;
    slot integer;
    lease uuid := gen_random_uuid();
    granted_at timestamptz;
BEGIN
    SELECT * INTO target FROM sandpool.pools p WHERE name = pool_name AND NOT deleting AND NOT paused AND not_ready IS NULL;
    -- Locks are writes, so take none for a full pool.
    PERFORM FROM public.vm_pool_leases
    WHERE pool_uid = target.uid AND status <> 'leased' AND NOT draining AND vm_state NOT IN ('dirty', 'blocked')
    ORDER BY CASE vm_state WHEN 'ready' THEN 0 WHEN 'starting' THEN 1 WHEN 'cloning' THEN 2 WHEN 'pending' THEN 3 ELSE 4 END
    LIMIT 1;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;

    SELECT * INTO head FROM sandpool.stages WHERE pool = pool_name AND state = 'waiting' AND hold IS NULL
    ORDER BY priority DESC, created_at, arrival LIMIT 1 FOR UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    head.hold := sandpool.hold(head, target);
    IF head.hold IS NOT NULL THEN
        UPDATE sandpool.stages SET hold = head.hold WHERE id = head.id;
        RETURN jsonb_build_object('job_uid', head.job_uid);
    END IF;
    PERFORM FROM public.analysis_jobs WHERE id = head.analysis_id FOR KEY SHARE;
    IF NOT FOUND THEN
        -- Someone deleted it. Without it the foreign key would fail this grant, and all behind it, for ever.
        INSERT INTO public.analysis_jobs (id, sample_hash_sha256, sample_name, status)
        VALUES (head.analysis_id, coalesce(head.sample_sha256, ''), head.sample_name, 'queued');
        UPDATE sandpool.analyses SET own_row = true WHERE id = head.analysis_id;
    END IF;

    SELECT vmid INTO slot FROM public.vm_pool_leases
    WHERE pool_uid = target.uid AND status <> 'leased' AND NOT draining AND vm_state NOT IN ('dirty', 'blocked')
      AND coalesce(vm_revision, target.revision) = target.revision
    ORDER BY CASE vm_state WHEN 'ready' THEN 0 WHEN 'starting' THEN 1 WHEN 'cloning' THEN 2 WHEN 'pending' THEN 3 ELSE 4 END,
             released_at NULLS FIRST, vmid
    LIMIT 1 FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    UPDATE sandpool.stages SET state = 'granted', lease_id = lease, vmid = slot WHERE id = head.id;
    -- Not now(): the slot may have become free after this transaction began, and history must show no overlap.
    granted_at := clock_timestamp();
    UPDATE public.vm_pool_leases
    SET status = 'leased', analysis_id = head.analysis_id, guest_type = target.guest_type, acquired_at = granted_at,
        heartbeat_at = granted_at, released_at = NULL, lease_id = lease, stage_id = head.id, needs_agent = head.needs_agent,
        -- A warm VM whose agent has never been asked is not ready for a command, and gets the full time to become so.
        vm_state = CASE WHEN vm_state = 'absent' THEN 'pending'
                        WHEN vm_state = 'ready' AND head.needs_agent AND NOT (vm_ready -> 'agent')::boolean THEN 'starting'
                        ELSE vm_state END,
        vm_started_at = CASE WHEN vm_state = 'ready' THEN now() ELSE vm_started_at END
    WHERE vmid = slot;
    RETURN (SELECT jsonb_build_object('job_uid', head.job_uid, 'vmid', slot, 'warm', vm_state = 'ready')
            FROM public.vm_pool_leases WHERE vmid = slot);
END $$;
