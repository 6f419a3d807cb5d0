-- A leader of an earlier version knows nothing of what follows, so its term ends here.
UPDATE sandpool.installation SET epoch = epoch + 1 FROM pg_advisory_xact_lock(1935765092, 2);

ALTER TABLE sandpool.installation
    ADD COLUMN files_fault text DEFAULT 'FilesNotConfigured';  -- why jobs that need the file store wait; null if they need not

CREATE TABLE sandpool.files (
    namespace text NOT NULL,
    sha256    text NOT NULL,
    bytes     bigint,                                  -- null until it is all there
    used_at   timestamptz NOT NULL DEFAULT now(),
    doomed_at timestamptz,                             -- its content is being deleted
    PRIMARY KEY (namespace, sha256)
);
CREATE INDEX files_by_use ON sandpool.files (used_at);

-- Each ISO image that may exist in Proxmox. Its id is in its name.
CREATE TABLE sandpool.discs (
    id         uuid PRIMARY KEY,
    pool_uid   uuid NOT NULL REFERENCES sandpool.pools ON DELETE CASCADE,
    node       text NOT NULL,
    storage    text NOT NULL,
    vmid       integer,
    lease_id   uuid,                                   -- null once it is spent, as it also is when the slot has moved on
    uploaded   boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX discs_by_lease ON sandpool.discs (lease_id);
CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON sandpool.discs
    WHEN (sandpool.writer_epoch() IS NOT NULL) EXECUTE FUNCTION sandpool.fence();

ALTER TABLE sandpool.stages
    ADD COLUMN has_inputs   boolean,
    ADD COLUMN needs_store  boolean,                   -- it or a later stage does
    ADD COLUMN wanted_files text[],                    -- what it and the later stages get from the store
    ADD COLUMN named_files  text[],                    -- all that is kept in the store for its sake
    ADD COLUMN verdict      jsonb,                     -- how it will end, once its outputs have been read
    ADD COLUMN verdict_at   timestamptz,
    ADD COLUMN files        jsonb;                     -- each output, stored or missing
CREATE INDEX stages_by_file ON sandpool.stages USING gin (named_files) WHERE named_files IS NOT NULL;

CREATE INDEX lease_history_by_grant ON sandpool.lease_history (granted_at, vmid);
