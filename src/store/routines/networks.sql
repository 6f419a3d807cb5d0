-- Private networks: the VLANs that are free, and when a stage can have its gateway.

CREATE OR REPLACE FUNCTION sandpool.private_bridge(recipe jsonb) RETURNS text LANGUAGE sql IMMUTABLE
RETURN recipe #>> '{isolation,private,bridge}';

-- Returns the lowest free tags in a pool's range, at most `most` of them.
CREATE OR REPLACE FUNCTION sandpool.free_vlans(recipe jsonb, most integer) RETURNS integer[] LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    private_bridge text := sandpool.private_bridge(recipe);
    lowest integer := recipe #> '{isolation,private,vlans,min}';
    highest integer := recipe #> '{isolation,private,vlans,max}';
BEGIN
    RETURN array(SELECT tag FROM sandpool.vlans WHERE bridge = private_bridge AND members = 0 AND tag BETWEEN lowest AND highest
                 ORDER BY tag LIMIT most);
END $$;

-- Returns whether a VM of one pool reaches a VM of the other on any node.
CREATE OR REPLACE FUNCTION sandpool.span_nodes(recipe jsonb, other jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN coalesce((recipe #> '{isolation,private,spansNodes}')::boolean AND (other #> '{isolation,private,spansNodes}')::boolean, false);

-- Returns whether two pools can never have VMs that reach each other. Nothing is known against a pool that has no nodes yet.
CREATE OR REPLACE FUNCTION sandpool.are_apart(recipe jsonb, other jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN NOT sandpool.span_nodes(recipe, other) AND '[]' NOT IN (recipe -> 'nodes', other -> 'nodes')
    AND NOT recipe -> 'nodes' ?| array(SELECT jsonb_array_elements_text(other -> 'nodes'));

-- Returns whether the stage's gateway pool could not serve it even with a slot to spare.
CREATE OR REPLACE FUNCTION sandpool.lacks_gateway(stage sandpool.stages, pool sandpool.pools) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    nodes text[] := sandpool.allowed_nodes(stage, pool);
BEGIN
    RETURN EXISTS (
        SELECT FROM sandpool.pools g WHERE name = stage.gateway_pool AND NOT deleting
        AND (paused OR not_ready IS NOT NULL OR sandpool.quota(recipe, stage.namespace) = 0
             OR (nodes <> '{}' AND NOT sandpool.span_nodes(recipe, pool.recipe)
                 AND NOT EXISTS (SELECT FROM jsonb_array_elements(recipe -> 'sources') place WHERE place ->> 'node' = ANY (nodes)))));
END $$;
