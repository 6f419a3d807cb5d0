-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

-- Each VLAN of a private bridge. It is free while it has no members.
CREATE TABLE sandpool.vlans (
    bridge  text NOT NULL,
    tag     integer NOT NULL,
    members integer NOT NULL DEFAULT 0,
    PRIMARY KEY (bridge, tag)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX vlans_free ON sandpool.vlans (bridge, tag) WHERE members = 0;

-- Each VM that may be in a VLAN. The row outlasts the VM's lease, and even its slot, until the VM is known to be gone.
CREATE TABLE sandpool.vlan_members (
    vmid   integer NOT NULL,
    token  uuid NOT NULL,
    bridge text NOT NULL,
    tag    integer NOT NULL,
    PRIMARY KEY (vmid, token, bridge, tag)
);
CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON sandpool.vlan_members
    WHEN (sandpool.writer_epoch() IS NOT NULL) EXECUTE FUNCTION sandpool.fence();

CREATE FUNCTION sandpool.count_vlan_member() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'INSERT' THEN
        INSERT INTO sandpool.vlans AS v VALUES (NEW.bridge, NEW.tag, 1) ON CONFLICT (bridge, tag) DO UPDATE SET members = v.members + 1;
    ELSE
        UPDATE sandpool.vlans SET members = members - 1 WHERE (bridge, tag) = (OLD.bridge, OLD.tag);
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER count_member AFTER INSERT OR DELETE ON sandpool.vlan_members FOR EACH ROW EXECUTE FUNCTION sandpool.count_vlan_member();

ALTER TABLE public.vm_pool_leases
    ADD COLUMN vm_vlans integer[] NOT NULL DEFAULT '{}';  -- the VM's own tag, and then that of the stage whose gateway it is

ALTER TABLE sandpool.stages
    ADD COLUMN vlan                  integer,
    ADD COLUMN retains_vm            boolean NOT NULL DEFAULT false,  -- its VM is to be kept or stopped, for a later stage
    ADD COLUMN gateway_pool          text,
    ADD COLUMN gateway_lease_id      uuid,
    ADD COLUMN gateway_vmid          integer,
    ADD COLUMN gateway_asked_seconds double precision;                -- for how long its gateway has been asked for outputs

DROP FUNCTION IF EXISTS sandpool.carry_out, sandpool.write_slot;
