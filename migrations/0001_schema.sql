-- The two tables in `public` have SandGNAT's shape, and may exist already with live leases in them.

CREATE TABLE IF NOT EXISTS public.analysis_jobs (
    id                 uuid PRIMARY KEY,
    sample_hash_sha256 text NOT NULL,
    sample_name        text,
    status             text NOT NULL CHECK (status IN ('queued', 'running', 'completed', 'failed', 'quarantined')),
    submitted_at       timestamptz DEFAULT now(),
    started_at         timestamptz,
    completed_at       timestamptz
);

CREATE TABLE IF NOT EXISTS public.vm_pool_leases (
    vmid         integer PRIMARY KEY,
    node         text NOT NULL,
    analysis_id  uuid REFERENCES public.analysis_jobs (id) ON DELETE SET NULL,
    status       text NOT NULL CHECK (status IN ('leased', 'released', 'orphaned')),
    acquired_at  timestamptz NOT NULL DEFAULT now(),
    heartbeat_at timestamptz NOT NULL DEFAULT now(),
    released_at  timestamptz,
    guest_type   text NOT NULL DEFAULT 'windows'
);

CREATE TABLE sandpool.installation (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    id       uuid NOT NULL DEFAULT gen_random_uuid(),  -- in the marker of every VM
    epoch    bigint NOT NULL DEFAULT 0,                -- raised by each new leader
    seen_at  timestamptz NOT NULL DEFAULT now()        -- when a leader last saw both Kubernetes and this database
);
INSERT INTO sandpool.installation DEFAULT VALUES;

-- Times in which heartbeats could not be seen.
CREATE TABLE sandpool.outages (
    began_at timestamptz PRIMARY KEY,
    ended_at timestamptz NOT NULL
);

-- The part of each VmPool that grants and clean-up need, so that neither depends on a valid spec.
CREATE TABLE sandpool.pools (
    uid           uuid PRIMARY KEY,
    name          text NOT NULL,
    guest_type    text NOT NULL,
    vmid_min      integer NOT NULL,
    vmid_max      integer NOT NULL,
    stale_seconds integer NOT NULL,
    namespaces    text[],                              -- null: all
    paused        boolean NOT NULL,
    deleting      boolean NOT NULL,
    not_ready     text,                                -- why it cannot make VMs
    revision      text NOT NULL,                       -- a VM of another revision is outdated
    recipe        jsonb NOT NULL,
    failures      integer NOT NULL DEFAULT 0,          -- provisioning failures in a row
    last_failure  text,
    retry_at      timestamptz
);
CREATE UNIQUE INDEX pools_by_name ON sandpool.pools (name) WHERE NOT deleting;

-- Ranges that admission has promised and the API server may not have stored yet.
CREATE TABLE sandpool.reservations (
    pool_uid   uuid NOT NULL,
    generation bigint NOT NULL,
    claim      jsonb NOT NULL,
    expires_at timestamptz NOT NULL DEFAULT now() + interval '120 seconds'
);

CREATE TABLE sandpool.analyses (
    id         uuid PRIMARY KEY,
    namespace  text NOT NULL,                          -- the first to use this id
    own_row    boolean NOT NULL,                       -- we inserted its analysis_jobs row, so we may change it
    created_at timestamptz NOT NULL DEFAULT now()
);

-- One row per stage that a job has reached: its place in the queue, then the record of its hand-over.
CREATE TABLE sandpool.stages (
    id             bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_uid        uuid NOT NULL,
    position       integer NOT NULL,
    namespace      text NOT NULL,
    job            text NOT NULL,
    name           text NOT NULL,
    pool           text NOT NULL,
    analysis_id    uuid NOT NULL,
    attempt        integer NOT NULL,
    sample_sha256  text,
    sample_name    text,
    fingerprint    bytea NOT NULL,                     -- of the sample and the stage's spec
    priority       integer NOT NULL,
    created_at     timestamptz NOT NULL,               -- of the job, in whole seconds
    arrival        bigint NOT NULL,                    -- orders the jobs of one second
    needs_agent    boolean NOT NULL,
    tries_left     integer NOT NULL,
    state          text NOT NULL DEFAULT 'waiting' CHECK (state IN ('waiting', 'granted', 'running', 'ended')),
    hold           text,                               -- why a waiting stage is not eligible
    lease_id       uuid,
    vmid           integer,
    node           text,
    addresses      jsonb,
    stale_seconds  integer,
    heartbeat      text,                               -- the annotation's last value
    command_tries  integer NOT NULL DEFAULT 0,
    command_sent   boolean NOT NULL DEFAULT false,
    command_pid    bigint,
    outcome        text CHECK (outcome IN ('succeeded', 'skip-rest', 'failed')),
    reason         text,
    message        text,
    result         text,                               -- JSON; jsonb cannot hold the NULs in a guest's output
    kept           boolean NOT NULL DEFAULT false,     -- ended, but its lease lasts until the job closes
    replayed       boolean NOT NULL DEFAULT false,
    queued_at      timestamptz NOT NULL DEFAULT now(),
    handed_over_at timestamptz,
    ended_at       timestamptz,
    closed_at      timestamptz,                        -- the job is over and holds nothing
    UNIQUE (job_uid, position)
);
CREATE INDEX stages_eligible ON sandpool.stages (pool, priority DESC, created_at, arrival)
    WHERE state = 'waiting' AND hold IS NULL;
CREATE INDEX stages_held ON sandpool.stages (pool, hold) WHERE state = 'waiting' AND hold IS NOT NULL;
CREATE INDEX stages_open ON sandpool.stages (id) WHERE closed_at IS NULL;
CREATE INDEX stages_by_analysis ON sandpool.stages (analysis_id);
CREATE UNIQUE INDEX stages_run_once ON sandpool.stages (analysis_id, attempt, name)
    WHERE state = 'granted' OR (handed_over_at IS NOT NULL AND NOT replayed);

CREATE TABLE sandpool.lease_history (
    lease_id       uuid PRIMARY KEY,
    vmid           integer NOT NULL,
    node           text,
    pool           text,
    guest_type     text NOT NULL,
    template_vmid  integer,
    namespace      text,
    job            text,
    stage          text,
    analysis_id    uuid,
    sample_sha256  text,
    sample_name    text,
    reason         text NOT NULL,
    message        text,
    queued_at      timestamptz,
    granted_at     timestamptz NOT NULL,
    handed_over_at timestamptz,
    ended_at       timestamptz NOT NULL DEFAULT now(),
    destroyed_at   timestamptz
);
CREATE INDEX lease_history_by_end ON sandpool.lease_history (ended_at);

ALTER TABLE public.vm_pool_leases
    DROP CONSTRAINT IF EXISTS vm_pool_leases_guest_type_check,
    ADD COLUMN pool_uid        uuid REFERENCES sandpool.pools,  -- null: in no pool, and none of our business
    ADD COLUMN draining        boolean NOT NULL DEFAULT false,
    ADD COLUMN lease_id        uuid,                   -- lasts until the lease has ended and its VM is gone
    ADD COLUMN stage_id        bigint,                 -- set while the lease is the controller's
    ADD COLUMN stale_seconds   integer,                -- null while the controller heartbeats
    ADD COLUMN needs_agent     boolean NOT NULL DEFAULT false,
    ADD COLUMN end_reason      text,                   -- these two pass from the ending statement to history
    ADD COLUMN end_message     text,
    ADD COLUMN vm_state        text NOT NULL DEFAULT 'absent'
        CHECK (vm_state IN ('absent', 'pending', 'cloning', 'starting', 'ready', 'dirty', 'blocked')),
    ADD COLUMN vm_token        uuid,                   -- set while a VM of ours may exist
    ADD COLUMN vm_template     integer,
    ADD COLUMN vm_revision     text,
    ADD COLUMN vm_memory       bigint,
    ADD COLUMN vm_created_at   timestamptz,
    ADD COLUMN vm_clone_open   boolean NOT NULL DEFAULT false,  -- the clone call may still take effect
    ADD COLUMN vm_task         text,
    ADD COLUMN vm_started_at   timestamptz,
    ADD COLUMN vm_ready        jsonb,                  -- what the readiness check saw
    ADD COLUMN problem         text,                   -- why the slot is blocked, or its VM is not coming or going
    ADD COLUMN problem_message text,
    -- Updates far outnumber rows, so leave room in each page and vacuum early.
    SET (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02);

-- SandGNAT's index of this name leaves out guest_type, and so forbids a Linux and a Windows lease together.
DROP INDEX IF EXISTS public.uq_pool_active_analysis;
CREATE UNIQUE INDEX uq_pool_active_analysis ON public.vm_pool_leases (analysis_id, guest_type) WHERE status = 'leased';
CREATE INDEX IF NOT EXISTS idx_pool_analysis ON public.vm_pool_leases (analysis_id);
-- Free slots, best first: a warm VM, one on its way, then the slot that has been idle longest.
CREATE INDEX vm_pool_leases_free ON public.vm_pool_leases
    (pool_uid, (CASE vm_state WHEN 'ready' THEN 0 WHEN 'starting' THEN 1 WHEN 'cloning' THEN 2 WHEN 'pending' THEN 3 ELSE 4 END),
     released_at NULLS FIRST, vmid)
    WHERE status <> 'leased' AND NOT draining AND vm_state NOT IN ('dirty', 'blocked');
CREATE INDEX vm_pool_leases_in_use ON public.vm_pool_leases (pool_uid, vm_state) WHERE vm_state <> 'absent';
CREATE INDEX vm_pool_leases_live ON public.vm_pool_leases (pool_uid) WHERE status = 'leased';
CREATE INDEX vm_pool_leases_draining ON public.vm_pool_leases (pool_uid) WHERE draining;
