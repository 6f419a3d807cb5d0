-- Where, and when, the stages may run that have `disks` or whose disks are read. model/disks.rs explains the terms.

-- Returns the nodes of a reader's pool that can reach the disks of all its sources, or null while that pool's nodes are
-- not known. A source that has no VM yet may run on any node of its own pool, and nothing is known against one that is down.
CREATE OR REPLACE FUNCTION sandpool.reader_nodes(of_job uuid, reader jsonb) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT array(
        SELECT node.value FROM jsonb_array_elements_text(p.recipe -> 'nodes') node WHERE NOT EXISTS (
            SELECT FROM jsonb_array_elements(reader -> 'sources') source WHERE NOT coalesce(
                (SELECT s.stopped -> 'nodes' ? node.value FROM sandpool.stages s WHERE job_uid = of_job AND name = source ->> 'stage'),
                (SELECT recipe -> 'sources' @> jsonb_build_array(jsonb_build_object('disk_nodes', jsonb_build_array(node.value)))
                     OR jsonb_array_length(recipe -> 'sources') < greatest(jsonb_array_length(recipe -> 'nodes'), 1)
                 FROM sandpool.pools WHERE name = source ->> 'pool' AND NOT deleting AND recipe ? 'nodes'))))
        FROM sandpool.pools p WHERE name = reader ->> 'pool' AND NOT deleting AND recipe -> 'nodes' <> '[]');
END $$;

-- Returns the nodes on which a stage's VM can be made now, given the stages with which it shares disks.
CREATE OR REPLACE FUNCTION sandpool.allowed_nodes(stage sandpool.stages, pool sandpool.pools) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN array(
        SELECT place ->> 'node' FROM jsonb_array_elements(pool.recipe -> 'sources') place WHERE NOT EXISTS (
            SELECT FROM jsonb_array_elements(stage.readers) reader, coalesce(sandpool.reader_nodes(stage.job_uid, reader), '{}') nodes
            WHERE CASE WHEN reader ->> 'stage' = stage.name THEN place ->> 'node' <> ALL (nodes)
                       WHEN sandpool.reads(reader, stage.name) THEN (place -> 'disk_nodes' ?| nodes) IS NOT TRUE END));
END $$;

CREATE OR REPLACE FUNCTION sandpool.reads(reader jsonb, source text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN reader -> 'sources' @> jsonb_build_array(jsonb_build_object('stage', source));

-- Returns the most VMs that a namespace may have in a pool, or null if there is no limit.
CREATE OR REPLACE FUNCTION sandpool.quota(recipe jsonb, namespace text) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN (coalesce(recipe #> ARRAY['shares', 'named', namespace], recipe #> '{shares,default}') ->> 'max')::integer;

-- Returns why the job can never have its disks read, in ways that a manifest does not show; null if it can.
CREATE OR REPLACE FUNCTION sandpool.disks_refusal(stage sandpool.stages) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT format('stage "%s" reads disks that no node of pool "%s" can reach; give the pools a node in common, or shared storage',
                       reader ->> 'stage', reader ->> 'pool')
         FROM jsonb_array_elements(stage.readers) reader WHERE sandpool.reader_nodes(stage.job_uid, reader) = '{}' LIMIT 1),
        (SELECT format('the job needs %s VMs of pool "%s" at once, since a VM whose disks are read stays leased; ask for a higher max in its spec.sharing',
                       sources + passes::integer, name)
         FROM sandpool.pools, jsonb_to_record(stage.claims -> name) claim (sources integer, passes boolean)
         WHERE NOT deleting AND sandpool.quota(recipe, stage.namespace) BETWEEN 1 AND sources + passes::integer - 1 LIMIT 1));
END $$;

-- Returns whether a source may be granted: if its job has begun, or if its claims fit beside those of the jobs that have
-- and the VMs that finished jobs hold, both in each pool and in its namespace's share of that.
CREATE OR REPLACE FUNCTION sandpool.claims_fit(stage sandpool.stages) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH begun AS MATERIALIZED (
            SELECT DISTINCT ON (job_uid) job_uid, namespace, claims FROM sandpool.stages
            WHERE claims IS NOT NULL AND closed_at IS NULL AND state <> 'waiting' AND NOT replayed)
        SELECT EXISTS (SELECT FROM begun WHERE job_uid = stage.job_uid) OR NOT EXISTS (
            SELECT FROM sandpool.pools p, LATERAL (
                SELECT sum(sources) + max(passes::integer) AS slots,
                    sum(sources) FILTER (WHERE is_own) + max(passes::integer) FILTER (WHERE is_own) AS own_slots
                FROM (SELECT namespace = stage.namespace AS is_own, claims FROM begun UNION ALL SELECT true, stage.claims) job,
                    jsonb_to_record(claims -> p.name) claim (sources integer, passes boolean)) claimed,
            LATERAL (
                SELECT count(*) AS slots, count(*) FILTER (WHERE namespace = stage.namespace) AS own_slots
                FROM public.vm_pool_leases JOIN sandpool.stages s ON s.id = stage_id
                WHERE pool_uid = p.uid AND status = 'leased' AND closed_at IS NOT NULL) held
            WHERE stage.claims ? p.name AND NOT deleting
            AND (claimed.own_slots + held.own_slots > sandpool.quota(recipe, stage.namespace) OR claimed.slots + held.slots > (
                SELECT count(*) FROM (SELECT FROM public.vm_pool_leases WHERE vmid BETWEEN vmid_min AND vmid_max
                                      AND pool_uid = p.uid AND vm_state <> 'blocked' LIMIT claimed.slots + held.slots) in_service))));
END $$;
