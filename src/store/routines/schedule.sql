-- What the scheduler sees, and how its decisions are carried out.
-- The settings pin the plans to the partial indexes, whatever the tables' sizes were when they were planned.
-- Left to choose, PostgreSQL plans a query with a LIMIT anew for each call, which takes longer than to run it.

CREATE OR REPLACE FUNCTION sandpool.is_paused(recipe jsonb, node text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN coalesce(recipe -> 'paused_nodes' ? node, false);

-- Returns a slot as store/slots.rs reads it. `stage` is the stage that holds its lease, or null.
CREATE OR REPLACE FUNCTION sandpool.slot_row(l public.vm_pool_leases, pool sandpool.pools, stage sandpool.stages) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('vmid', l.vmid, 'node', l.node, 'leased', l.status = 'leased', 'lease_id', l.lease_id,
        'unchecked_lease', l.unchecked_lease, 'needs_agent', l.needs_agent, 'vm_state', l.vm_state, 'vm_token', l.vm_token,
        'vm_template', l.vm_template, 'vm_created_at', l.vm_created_at, 'vm_cloned_at', l.vm_cloned_at, 'vm_clone_open', l.vm_clone_open,
        'vm_task', l.vm_task, 'vm_started_at', l.vm_started_at, 'vm_ready', l.vm_ready, 'vm_vlans', l.vm_vlans, 'released_at', l.released_at,
        'resting_since', l.resting_since, 'problem', l.problem, 'problem_message', l.problem_message,
        'job_uid', stage.job_uid, 'handed_over', stage.handed_over_at IS NOT NULL, 'pool', pool, 'now', now());
END $$;

CREATE OR REPLACE FUNCTION sandpool.slot(wanted integer) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT sandpool.slot_row(l, p, s) FROM public.vm_pool_leases l JOIN sandpool.pools p ON p.uid = pool_uid
            LEFT JOIN sandpool.stages s ON id = stage_id WHERE l.vmid = wanted);
END $$;

-- Returns a waiting stage that is tied to other VMs, as the planner sees it.
CREATE OR REPLACE FUNCTION sandpool.queued_with_ties(s sandpool.stages, pool sandpool.pools) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN json_build_object('id', s.id, 'priority', s.priority, 'created_at', s.created_at, 'arrival', s.arrival, 'namespace', s.namespace,
        'nodes', CASE WHEN s.readers IS NOT NULL THEN nullif(sandpool.allowed_nodes(s, pool), '{}') END,
        'is_crowded_out', CASE WHEN s.claims IS NULL THEN false ELSE NOT sandpool.claims_fit(s) END,
        'is_continuing', s.is_continuing, 'retains_for', CASE WHEN s.retains_vm THEN s.later_pools END, 'gateway_pool', s.gateway_pool,
        'is_ineligible', CASE WHEN s.gateway_pool IS NULL THEN false ELSE sandpool.deferral(s, pool) IS NOT NULL END);
END $$;

-- Returns a waiting stage as the planner sees it. Most want just one VM on any node, and the scheduler reads many at each pass,
-- so those get no more than their place in the queue.
CREATE OR REPLACE FUNCTION sandpool.queued(s sandpool.stages, pool sandpool.pools) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN s.readers IS NOT NULL OR s.claims IS NOT NULL OR s.is_continuing OR s.retains_vm OR s.gateway_pool IS NOT NULL
        THEN sandpool.queued_with_ties(s, pool)
        ELSE json_build_object('id', s.id, 'priority', s.priority, 'created_at', s.created_at, 'arrival', s.arrival, 'namespace', s.namespace) END $$;

-- For a pool with fair share, returns the namespaces at their max, and the `depth` that are served next, each with the front of
-- its queue. The first `depth` grants all come from those. The order is that of model/fair_share.rs.
CREATE OR REPLACE FUNCTION sandpool.tenants(target sandpool.pools, depth integer) RETURNS json LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = on SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    named jsonb := target.recipe #> '{shares,named}';
    usual_max integer := target.recipe #>> '{shares,default,max}';
    usual_weight float8 := target.recipe #> '{shares,default,weight}';
BEGIN
    RETURN (
        -- The recursion takes one step through the index for each namespace, however many of its jobs wait.
        WITH RECURSIVE waiting (name) AS (
            (SELECT namespace FROM sandpool.stages WHERE pool = target.name AND state = 'waiting' AND deferral IS NULL ORDER BY namespace LIMIT 1)
            UNION ALL
            SELECT namespace FROM waiting, LATERAL (
                SELECT namespace FROM sandpool.stages WHERE pool = target.name AND state = 'waiting' AND deferral IS NULL
                AND namespace > waiting.name ORDER BY namespace LIMIT 1) following),
        standing AS (
            SELECT name, sum(waits) > 0 AS waits, sum(leases) AS leases, sum(slots) AS slots, max(micros) AS last_grant FROM (
                SELECT name, 1 AS waits, 0 AS leases, 0 AS slots, 0::bigint AS micros FROM waiting
                UNION ALL
                SELECT vm_namespace, 0, (status = 'leased')::integer, 1, 0::bigint FROM public.vm_pool_leases
                WHERE pool_uid = target.uid AND vm_state <> 'absent' AND vm_namespace IS NOT NULL AND problem IS NULL
                UNION ALL
                SELECT namespace, 0, 0, 0, micros FROM sandpool.last_grants WHERE pool_uid = target.uid) parts
            GROUP BY name),
        judged AS (
            SELECT *, coalesce(leases >= CASE WHEN named ? name THEN (named -> name ->> 'max')::integer ELSE usual_max END, false) AS at_max
            FROM standing),
        next AS (
            SELECT name, leases, slots, last_grant FROM judged WHERE waits AND NOT at_max
            ORDER BY slots / coalesce((named -> name -> 'weight')::float8, usual_weight), last_grant, name LIMIT depth)
        SELECT json_build_object('at_max', array(SELECT name FROM judged WHERE at_max), 'next', array(
            SELECT json_build_object('namespace', name, 'standing', to_json(next), 'front', array(
                SELECT sandpool.queued(s, target)
                FROM sandpool.stages s WHERE pool = target.name AND namespace = next.name AND state = 'waiting' AND deferral IS NULL
                ORDER BY priority DESC, created_at, arrival LIMIT depth)) FROM next)));
END $$;

-- Returns the node of each spare VM that a pool can grant, ready or on its way. The readiest come first.
CREATE OR REPLACE FUNCTION sandpool.spares(pool sandpool.pools) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN array(SELECT node FROM public.vm_pool_leases WHERE pool_uid = pool.uid AND status <> 'leased'
                 AND vm_state IN ('cloning', 'starting', 'ready') AND NOT draining AND vm_revision = pool.revision
                 AND NOT sandpool.is_paused(pool.recipe, node) ORDER BY array_position('{ready,starting,cloning}', vm_state), vm_created_at);
END $$;

-- Returns the front of each queue, and what there is to serve it with. The cost grows with neither a queue nor a range.
CREATE OR REPLACE FUNCTION sandpool.queues(depth integer) RETURNS json LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        WITH queue AS MATERIALIZED (
            SELECT to_json(p) AS pool, greatest((recipe -> 'warm')::integer, (recipe #> '{autoscale,max}')::integer, 0) AS warm,
                CASE WHEN recipe ->> 'shares' IS NOT NULL THEN sandpool.tenants(p, depth / 4) END AS tenants,
                array(SELECT sandpool.queued(s, p) FROM sandpool.stages s
                      WHERE pool = p.name AND state = 'waiting' AND deferral IS NULL AND is_continuing
                      ORDER BY priority DESC, created_at, arrival LIMIT depth) AS continuing,
                array(SELECT sandpool.queued(s, p) FROM sandpool.stages s
                      WHERE pool = p.name AND state = 'waiting' AND deferral IS NULL AND recipe ->> 'shares' IS NULL
                      ORDER BY priority DESC, created_at, arrival LIMIT depth) AS front,
                sandpool.spares(p) AS spares,
                CASE WHEN sandpool.private_bridge(recipe) IS NULL THEN '{}' ELSE sandpool.free_vlans(recipe, depth) END AS free_vlans,
                (SELECT count(*) FROM (SELECT FROM public.vm_pool_leases WHERE pool_uid = p.uid AND status <> 'leased'
                 AND NOT draining AND vm_state = 'absent' ORDER BY greatest(released_at, resting_since) NULLS FIRST, vmid LIMIT depth) first) AS empty
            FROM sandpool.pools p WHERE NOT deleting AND NOT paused AND not_ready IS NULL)
        SELECT json_build_object('pools', array(SELECT to_json(queue) FROM queue), 'placed', array(
            SELECT json_build_object('vmid', vmid, 'node', node, 'memory', vm_memory, 'used', status = 'leased' OR vm_state = 'dirty',
                'age', extract(epoch FROM now() - coalesce(vm_started_at, now())))
            FROM public.vm_pool_leases WHERE vm_state <> 'absent' AND vm_memory IS NOT NULL
            AND EXISTS (SELECT FROM queue WHERE json_array_length(tenants -> 'next') > 0 OR (empty > 0 AND cardinality(front) + warm > cardinality(spares))
                OR EXISTS (SELECT FROM unnest(continuing || front) stage WHERE coalesce(stage ->> 'nodes', stage ->> 'gateway_pool') IS NOT NULL)))));
END $$;

-- Locks the slot that has rested longest, and returns it with the intent to clone. Its vmid is null if there is none,
-- or if the clone's tag is not free.
CREATE OR REPLACE FUNCTION sandpool.slot_with_clone(target sandpool.pools, clone jsonb) RETURNS public.vm_pool_leases
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    slot public.vm_pool_leases;
BEGIN
    SELECT * INTO slot FROM public.vm_pool_leases WHERE pool_uid = target.uid AND status <> 'leased' AND NOT draining
    AND vm_state = 'absent' AND vmid BETWEEN target.vmid_min AND target.vmid_max
    ORDER BY greatest(released_at, resting_since) NULLS FIRST, vmid LIMIT 1 FOR UPDATE SKIP LOCKED;
    slot.node := clone #>> '{source,node}';
    slot.resting_since := greatest(slot.released_at, slot.resting_since);
    slot.vm_state := 'cloning';
    slot.vm_token := (clone ->> 'token')::uuid;
    slot.vm_template := (clone #> '{source,template}')::integer;
    slot.vm_memory := (clone #> '{source,memory}')::bigint;
    slot.vm_revision := target.revision;
    slot.vm_created_at := clock_timestamp();
    slot.vm_clone_open := true;
    slot.vm_namespace := NULL;
    slot.vm_vlans := '{}';
    IF sandpool.private_bridge(target.recipe) IS NOT NULL THEN
        SELECT ARRAY[tag] INTO slot.vm_vlans FROM sandpool.vlans
        WHERE bridge = sandpool.private_bridge(target.recipe) AND tag = (clone ->> 'vlan')::integer AND members = 0;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
    END IF;
    RETURN slot;
END $$;

-- Writes a locked slot's clone and its lease at once, since each write of a lease row is a tenth of a grant's time.
CREATE OR REPLACE FUNCTION sandpool.write_slot(slot public.vm_pool_leases, target sandpool.pools, head sandpool.stages)
RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    UPDATE public.vm_pool_leases
    SET node = slot.node, vm_state = slot.vm_state, vm_token = slot.vm_token, vm_template = slot.vm_template,
        vm_memory = slot.vm_memory, vm_revision = slot.vm_revision, vm_created_at = slot.vm_created_at,
        vm_clone_open = slot.vm_clone_open, vm_namespace = slot.vm_namespace, vm_started_at = slot.vm_started_at,
        status = slot.status, analysis_id = slot.analysis_id, guest_type = slot.guest_type, acquired_at = slot.acquired_at,
        heartbeat_at = slot.heartbeat_at, released_at = slot.released_at, lease_id = slot.lease_id, stage_id = slot.stage_id,
        needs_agent = slot.needs_agent, resting_since = slot.resting_since, vm_vlans = slot.vm_vlans
    WHERE vmid = slot.vmid;
    IF slot.vm_vlans <> '{}' THEN
        INSERT INTO sandpool.vlan_members SELECT slot.vmid, slot.vm_token, sandpool.private_bridge(target.recipe), unnest(slot.vm_vlans)
        ON CONFLICT DO NOTHING;
    END IF;
    IF slot.stage_id IS NOT NULL AND target.recipe ->> 'shares' IS NOT NULL THEN
        INSERT INTO sandpool.last_grants VALUES (target.uid, slot.vm_namespace, extract(epoch FROM slot.acquired_at) * 1e6)
        ON CONFLICT (pool_uid, namespace) DO UPDATE SET micros = excluded.micros;
    END IF;
    RETURN json_build_object('slot', sandpool.slot_row(slot, target, head));
END $$;

-- Returns the pool of a VM that the scheduler has chosen. Its uid is null if the pool has changed since.
CREATE OR REPLACE FUNCTION sandpool.chosen_pool(choice jsonb) RETURNS sandpool.pools LANGUAGE plpgsql STABLE AS $$
DECLARE
    pool sandpool.pools;
BEGIN
    SELECT * INTO pool FROM sandpool.pools WHERE uid = (choice ->> 'pool')::uuid AND revision = choice ->> 'revision'
    AND NOT deleting AND NOT paused AND not_ready IS NULL;
    RETURN pool;
END $$;

-- Locks the slot of a clone or of a spare VM, and returns it as leased to the stage. Its vmid is null if there is none.
CREATE OR REPLACE FUNCTION sandpool.leased_slot(target sandpool.pools, choice jsonb, head sandpool.stages, needs_agent boolean)
RETURNS public.vm_pool_leases LANGUAGE plpgsql AS $$
DECLARE
    slot public.vm_pool_leases;
BEGIN
    IF choice ->> 'clone' IS NOT NULL THEN
        slot := sandpool.slot_with_clone(target, choice -> 'clone');
    ELSE
        SELECT * INTO slot FROM public.vm_pool_leases WHERE pool_uid = target.uid AND status <> 'leased'
        AND vm_state IN ('cloning', 'starting', 'ready') AND NOT draining AND vm_revision = target.revision
        AND vmid BETWEEN target.vmid_min AND target.vmid_max AND NOT sandpool.is_paused(target.recipe, node) AND node = choice ->> 'node'
        ORDER BY array_position('{ready,starting,cloning}', vm_state), vm_created_at LIMIT 1 FOR UPDATE SKIP LOCKED;
    END IF;
    slot.status := 'leased';
    slot.lease_id := gen_random_uuid();
    slot.stage_id := head.id;
    slot.analysis_id := head.analysis_id;
    slot.guest_type := target.guest_type;
    slot.vm_namespace := head.namespace;
    -- now() would be too early: the slot may have become free after this transaction began, and history must show no overlap.
    slot.acquired_at := clock_timestamp();
    slot.heartbeat_at := slot.acquired_at;
    slot.released_at := NULL;
    slot.needs_agent := needs_agent;
    -- A warm VM whose agent has never been asked is not ready for a command, and gets the full time to become so.
    IF slot.vm_state = 'ready' THEN
        slot.vm_started_at := now();
        IF slot.needs_agent AND NOT (slot.vm_ready -> 'agent')::boolean THEN
            slot.vm_state := 'starting';
        END IF;
    END IF;
    RETURN slot;
END $$;

-- Carries out one decision: a VM for a stage and another for its gateway, or a clone for no stage yet. Returns each slot, or
-- nothing if the decision no longer applies. A stage that turns out not to be eligible is deferred, and its job is returned.
CREATE OR REPLACE FUNCTION sandpool.carry_out(decision jsonb) RETURNS SETOF json LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off AS $$
DECLARE
    target sandpool.pools := sandpool.chosen_pool(decision);
    head sandpool.stages;
    slot public.vm_pool_leases;
    gateway_target sandpool.pools;
    gateway public.vm_pool_leases;
BEGIN
    IF target.uid IS NULL THEN
        RETURN;
    ELSIF decision ->> 'stage' IS NULL THEN
        -- The plan may have counted on a stage to take a spare, and that stage has turned out not to be eligible.
        IF cardinality(sandpool.spares(target)) >= (decision -> 'spares_wanted')::integer THEN
            RETURN;
        END IF;
        slot := sandpool.slot_with_clone(target, decision -> 'clone');
        IF slot.vmid IS NOT NULL THEN
            RETURN NEXT sandpool.write_slot(slot, target, NULL);
        END IF;
        RETURN;
    END IF;

    SELECT * INTO head FROM sandpool.stages WHERE id = (decision -> 'stage')::bigint FOR UPDATE;
    IF head.state IS DISTINCT FROM 'waiting' THEN
        RETURN;
    END IF;
    head.deferral := sandpool.deferral(head, target);
    IF head.deferral IS NOT NULL THEN
        UPDATE sandpool.stages SET deferral = head.deferral WHERE id = head.id;
        RETURN NEXT json_build_object('deferred', head.job_uid);
        RETURN;
    END IF;
    IF head.readers IS NOT NULL THEN
        -- An earlier decision of the same pass may have claimed the last slot.
        IF decision ->> 'node' <> ALL (sandpool.allowed_nodes(head, target)) OR (head.claims IS NOT NULL AND NOT sandpool.claims_fit(head)) THEN
            RETURN;
        END IF;
    END IF;
    PERFORM FROM public.analysis_jobs WHERE id = head.analysis_id FOR KEY SHARE;
    IF NOT FOUND THEN
        -- Someone deleted the analysis. Without its row the foreign key would fail this grant, and all behind it, for ever.
        INSERT INTO public.analysis_jobs (id, sample_hash_sha256, sample_name, status)
        VALUES (head.analysis_id, coalesce(head.sample_sha256, ''), head.sample_name, 'queued');
        UPDATE sandpool.analyses SET own_row = true WHERE id = head.analysis_id;
    END IF;

    slot := sandpool.leased_slot(target, decision, head,
        head.needs_agent OR ((head.has_inputs IS TRUE OR head.gateway_pool IS NOT NULL) AND target.recipe ->> 'workplace' IS NOT NULL));
    IF head.gateway_pool IS NOT NULL THEN
        gateway_target := sandpool.chosen_pool(decision -> 'gateway');
        gateway := sandpool.leased_slot(gateway_target, decision -> 'gateway', head, true);
        -- An analysis may have only one lease of a guest type, and the gateway's may be that of its stage.
        gateway.analysis_id := NULL;
        gateway.vm_vlans := gateway.vm_vlans || slot.vm_vlans;
    END IF;
    IF slot.vmid IS NULL OR (head.gateway_pool IS NOT NULL AND gateway.vmid IS NULL) THEN
        RETURN;
    END IF;
    UPDATE sandpool.stages SET state = 'granted', deferral = NULL, lease_id = slot.lease_id, vmid = slot.vmid,
        gateway_lease_id = gateway.lease_id, gateway_vmid = gateway.vmid WHERE id = head.id;
    RETURN NEXT sandpool.write_slot(slot, target, head);
    IF gateway.vmid IS NOT NULL THEN
        RETURN NEXT sandpool.write_slot(gateway, gateway_target, head);
    END IF;
END $$;

-- Gives a warm VM to a stage that has just been queued, if the scheduler would have nothing to weigh: the stage needs one VM
-- on any node, its pool has no fair share, and no other stage waits for that pool or for a pair of VMs on its bridge.
-- Returns what carry_out does, or null if the stage is left to the scheduler.
CREATE OR REPLACE FUNCTION sandpool.grant_at_once(head sandpool.stages) RETURNS json LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    decision jsonb;
BEGIN
    IF head.readers IS NOT NULL OR head.retains_vm OR head.gateway_pool IS NOT NULL THEN
        RETURN NULL;
    END IF;
    SELECT jsonb_build_object('stage', head.id, 'pool', p.uid, 'revision', p.revision, 'node', node) INTO decision
    FROM sandpool.pools p JOIN public.vm_pool_leases ON pool_uid = p.uid
    WHERE p.name = head.pool AND NOT p.deleting AND p.recipe ->> 'shares' IS NULL AND status <> 'leased' AND vm_state = 'ready'
    AND NOT draining AND vm_revision = p.revision AND NOT sandpool.is_paused(p.recipe, node)
    AND NOT EXISTS (
        SELECT FROM sandpool.pools rival, LATERAL (
            SELECT FROM sandpool.stages WHERE pool = rival.name AND state = 'waiting' AND deferral IS NULL AND id <> head.id LIMIT 1) waiting
        WHERE rival.name = p.name OR sandpool.private_bridge(rival.recipe) = sandpool.private_bridge(p.recipe))
    ORDER BY vm_created_at LIMIT 1;
    RETURN CASE WHEN FOUND THEN (SELECT sandpool.carry_out(decision)) END;
END $$;
