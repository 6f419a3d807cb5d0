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
CREATE FUNCTION sandpool.grant_next(pool_name text) RETURNS jsonb
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET enable_sort TO 'off'
    AS $$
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
SET default_tablespace = '';
SET default_table_access_method = heap;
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
    failures integer DEFAULT 0 NOT NULL,
    last_failure text,
    retry_at timestamp with time zone
);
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
    CONSTRAINT stages_outcome_check CHECK ((outcome = ANY (ARRAY['succeeded'::text, 'skip-rest'::text, 'failed'::text]))),
    CONSTRAINT stages_state_check CHECK ((state = ANY (ARRAY['waiting'::text, 'granted'::text, 'running'::text, 'ended'::text])))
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
    END IF;
    RETURN NULL;
END $$;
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
    CONSTRAINT vm_pool_leases_status_check CHECK ((status = ANY (ARRAY['leased'::text, 'released'::text, 'orphaned'::text]))),
    CONSTRAINT vm_pool_leases_vm_state_check CHECK ((vm_state = ANY (ARRAY['absent'::text, 'pending'::text, 'cloning'::text, 'starting'::text, 'ready'::text, 'dirty'::text, 'blocked'::text])))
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
CREATE TABLE sandpool.installation (
    only_row boolean DEFAULT true NOT NULL,
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    epoch bigint DEFAULT 0 NOT NULL,
    seen_at timestamp with time zone DEFAULT now() NOT NULL,
    CONSTRAINT installation_only_row_check CHECK (only_row)
);
CREATE TABLE sandpool.outages (
    began_at timestamp with time zone NOT NULL,
    ended_at timestamp with time zone NOT NULL
);
CREATE FUNCTION sandpool.silence(heartbeat_at timestamp with time zone) RETURNS interval
    LANGUAGE sql STABLE
    RETURN (((SELECT installation.seen_at FROM sandpool.installation) - heartbeat_at) - (SELECT COALESCE(sum((outages.ended_at - GREATEST(outages.began_at, silence.heartbeat_at))), '00:00:00'::interval) AS "coalesce" FROM sandpool.outages WHERE (outages.ended_at > silence.heartbeat_at)));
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
ALTER TABLE sandpool.stages ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME sandpool.stages_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
COPY public.analysis_jobs (id, sample_hash_sha256, sample_name, status, submitted_at, started_at, completed_at) FROM stdin;
6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	completed	2026-12-26 21:40:37.622327+00	2026-12-26 21:40:38.487972+00	2026-12-26 21:40:39.626547+00
e1dd506d-eb17-48f8-a65a-6bf32c961a71		\N	running	2026-12-26 21:40:40.255051+00	2026-12-26 21:40:40.441995+00	\N
5d2985da-2a6a-4c61-878b-3518f173d234		\N	queued	2026-12-26 21:40:41.640265+00	\N	\N
501f1b0f-f08c-433b-a025-c6880194094d		\N	completed	2026-12-26 21:40:41.844115+00	2026-12-26 21:40:41.967456+00	2026-12-26 21:40:42.079333+00
73d53756-721f-4190-9c9b-9c652992db38		\N	queued	2026-12-26 21:40:42.4056+00	\N	\N
\.
COPY public.vm_pool_leases (vmid, node, analysis_id, status, acquired_at, heartbeat_at, released_at, guest_type, pool_uid, draining, lease_id, stage_id, stale_seconds, needs_agent, end_reason, end_message, vm_state, vm_token, vm_template, vm_revision, vm_memory, vm_created_at, vm_clone_open, vm_task, vm_started_at, vm_ready, problem, problem_message) FROM stdin;
9200	pve2	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	released	2026-12-26 21:40:37.798463+00	2026-12-26 21:40:38.487972+00	2026-12-26 21:40:38.89018+00	linux	36e0ed40-3c24-4fc6-9272-67e774d9c9bf	f	\N	\N	\N	f	\N	\N	absent	\N	\N	\N	\N	\N	f	\N	\N	\N	\N	\N
9201	pve1	e1dd506d-eb17-48f8-a65a-6bf32c961a71	leased	2026-12-26 21:40:40.272176+00	2026-12-26 21:40:40.441995+00	\N	linux	36e0ed40-3c24-4fc6-9272-67e774d9c9bf	f	865ca781-6671-4d74-88e2-642907472cd7	3	\N	f	\N	\N	ready	f3ecec40-f5c4-4bbc-8153-d46e517de24a	9001	[{"vmid":9000},[{"name":"pve1","template":{"vmid":9001}},{"name":"pve2"}],"Address"]	1073741824	2026-12-26 21:40:37.985735+00	f	\N	2026-12-26 21:40:40.267692+00	{"at": "2026-12-26T21:40:38.454805+00:00", "agent": true, "digest": "000000000000000000000000885c4ef318ae6de6", "addresses": [["10.0.0.4", "bc:24:11:00:00:04"]]}	\N	\N
9300	pve1	73d53756-721f-4190-9c9b-9c652992db38	leased	2026-12-26 21:40:42.412733+00	2026-12-26 21:40:42.412733+00	\N	slow	0a9f692e-862b-4c51-adc4-d9ed20f305d4	f	12244dbe-741d-4595-95fd-2d703cbfac9c	7	\N	f	\N	\N	pending	\N	\N	\N	\N	\N	f	\N	\N	\N	\N	\N
9100	pve1	e1dd506d-eb17-48f8-a65a-6bf32c961a71	leased	2026-12-26 21:40:40.696877+00	2026-12-26 21:40:41.488873+00	\N	windows	b272a08b-1c5a-45a7-81ac-30dea6070fb3	f	4086f4b2-73fd-4472-8c67-f05e73d104cf	4	1800	f	\N	\N	ready	e684b50b-c27d-46ac-b7cb-5a3ffd2cd710	9000	[{"vmid":9000},[],"Started"]	1073741824	2026-12-26 21:40:40.787589+00	f	\N	2026-12-26 21:40:41.223607+00	{"at": "2026-12-26T21:40:41.223607+00:00", "agent": false, "digest": "0000000000000000000000002e528a36cd6ff4fc", "addresses": []}	\N	\N
9202	pve2	501f1b0f-f08c-433b-a025-c6880194094d	released	2026-12-26 21:40:41.854585+00	2026-12-26 21:40:41.967456+00	2026-12-26 21:40:42.009375+00	linux	36e0ed40-3c24-4fc6-9272-67e774d9c9bf	f	ea43a308-4a07-48bf-9eb3-7dc901b041f8	\N	\N	f	\N	\N	dirty	5af06877-f93c-4181-a3c0-2a7a08c623cc	9000	[{"vmid":9000},[{"name":"pve1","template":{"vmid":9001}},{"name":"pve2"}],"Address"]	1073741824	2026-12-26 21:40:40.497018+00	f	\N	2026-12-26 21:40:41.853177+00	{"at": "2026-12-26T21:40:40.88169+00:00", "agent": true, "digest": "0000000000000000000000004a495d9328eac7a5", "addresses": [["10.0.0.6", "bc:24:11:00:00:06"]]}	\N	\N
9203	pve2	\N	released	2026-12-26 21:40:37.778156+00	2026-12-26 21:40:37.778156+00	\N	linux	36e0ed40-3c24-4fc6-9272-67e774d9c9bf	f	\N	\N	\N	f	\N	\N	ready	abf46d6f-6978-497f-b52e-e2ce16c91156	9000	[{"vmid":9000},[{"name":"pve1","template":{"vmid":9001}},{"name":"pve2"}],"Address"]	1073741824	2026-12-26 21:40:42.197884+00	f	\N	2026-12-26 21:40:42.588578+00	{"at": "2026-12-26T21:40:42.608492+00:00", "agent": true, "digest": "000000000000000000000000609b730b79ce9ab0", "addresses": [["10.0.0.8", "bc:24:11:00:00:08"]]}	\N	\N
\.
COPY sandpool.analyses (id, namespace, own_row, created_at) FROM stdin;
6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	default	t	2026-12-26 21:40:37.622327+00
e1dd506d-eb17-48f8-a65a-6bf32c961a71	default	t	2026-12-26 21:40:40.255051+00
5d2985da-2a6a-4c61-878b-3518f173d234	default	t	2026-12-26 21:40:41.640265+00
501f1b0f-f08c-433b-a025-c6880194094d	default	t	2026-12-26 21:40:41.844115+00
73d53756-721f-4190-9c9b-9c652992db38	default	t	2026-12-26 21:40:42.4056+00
\.
COPY sandpool.installation (only_row, id, epoch, seen_at) FROM stdin;
t	92720faa-b4f3-489a-91f2-1740a5fc157a	1798321236481571	2026-12-26 21:40:42.391766+00
\.
COPY sandpool.lease_history (lease_id, vmid, node, pool, guest_type, template_vmid, namespace, job, stage, analysis_id, sample_sha256, sample_name, reason, message, queued_at, granted_at, handed_over_at, ended_at, destroyed_at) FROM stdin;
70a2a6e7-9d6a-40a3-85d3-022550cdc759	9200	pve2	linux	linux	9000	default	finished	static	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	Succeeded	\N	2026-12-26 21:40:37.622327+00	2026-12-26 21:40:37.798463+00	2026-12-26 21:40:38.487972+00	2026-12-26 21:40:38.89018+00	2026-12-26 21:40:39.270278+00
46d8d1ee-bdff-49d0-9b42-634a71853102	9100	pve1	windows	windows	9000	default	finished	detonate	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	Succeeded	\N	2026-12-26 21:40:38.925014+00	2026-12-26 21:40:38.949822+00	2026-12-26 21:40:39.482424+00	2026-12-26 21:40:39.563672+00	2026-12-26 21:40:39.881758+00
ea43a308-4a07-48bf-9eb3-7dc901b041f8	9202	pve2	linux	linux	9000	default	dirty	run	501f1b0f-f08c-433b-a025-c6880194094d	\N	\N	Succeeded	\N	2026-12-26 21:40:41.844115+00	2026-12-26 21:40:41.854585+00	2026-12-26 21:40:41.967456+00	2026-12-26 21:40:42.009375+00	\N
\.
COPY sandpool.migrations (version, description, installed_on, success, checksum, execution_time) FROM stdin;
1	schema	2026-12-26 21:40:36.271634+00	t	\\x924b63ce4c70da81d5d1bc602c68b5f74a59aa2503ea414e421ebc125a037ef18e24286e3bf35745b9c530d0b1cf34ff	60433196
2	rules	2026-12-26 21:40:36.271634+00	t	\\x0a45e2039e1fc357a3d52f95101dd7f78619fd1e248e8d595f8bbf5b7d6c36d50c93ab0cf3cab38edd136e5c1a63d37b	14600853
\.
COPY sandpool.outages (began_at, ended_at) FROM stdin;
2026-12-26 21:40:36.271634+00	2026-12-26 21:40:36.745646+00
2026-12-26 21:40:36.745646+00	2026-12-26 21:40:37.98529+00
\.
COPY sandpool.pools (uid, name, guest_type, vmid_min, vmid_max, stale_seconds, namespaces, paused, deleting, not_ready, revision, recipe, failures, last_failure, retry_at) FROM stdin;
b272a08b-1c5a-45a7-81ac-30dea6070fb3	windows	windows	9100	9100	1800	\N	f	f	\N	[{"vmid":9000},[],"Started"]	{"secret": "proxmox", "sources": [{"node": "pve1", "memory": 1073741824, "snapshot": null, "template": 9000, "template_node": "pve1"}], "name_prefix": "sandpool", "resource_pool": null, "max_operations": 4, "wait_for_agent": false, "wait_for_address": false, "ready_timeout_seconds": 300}	0	\N	\N
36e0ed40-3c24-4fc6-9272-67e774d9c9bf	linux	linux	9200	9203	600	\N	f	f	\N	[{"vmid":9000},[{"name":"pve1","template":{"vmid":9001}},{"name":"pve2"}],"Address"]	{"secret": "proxmox", "sources": [{"node": "pve2", "memory": 1073741824, "snapshot": null, "template": 9000, "template_node": "pve1"}, {"node": "pve1", "memory": 1073741824, "snapshot": null, "template": 9001, "template_node": "pve1"}], "name_prefix": "sandpool", "resource_pool": null, "max_operations": 4, "wait_for_agent": true, "wait_for_address": true, "ready_timeout_seconds": 300}	0	\N	\N
0a9f692e-862b-4c51-adc4-d9ed20f305d4	slow	slow	9300	9300	1800	\N	f	f	\N	[{"vmid":9000},[],"Started"]	{"secret": "proxmox", "sources": [{"node": "pve1", "memory": 1073741824, "snapshot": null, "template": 9000, "template_node": "pve1"}], "name_prefix": "sandpool", "resource_pool": null, "max_operations": 4, "wait_for_agent": false, "wait_for_address": false, "ready_timeout_seconds": 300}	0	\N	\N
\.
COPY sandpool.reservations (pool_uid, generation, claim, expires_at) FROM stdin;
\.
COPY sandpool.stages (id, job_uid, "position", namespace, job, name, pool, analysis_id, attempt, sample_sha256, sample_name, fingerprint, priority, created_at, arrival, needs_agent, tries_left, state, hold, lease_id, vmid, node, addresses, stale_seconds, heartbeat, command_tries, command_sent, command_pid, outcome, reason, message, result, kept, replayed, queued_at, handed_over_at, ended_at, closed_at) FROM stdin;
7	73d53756-721f-4190-9c9b-9c652992db38	0	default	granted	run	slow	73d53756-721f-4190-9c9b-9c652992db38	1	\N	\N	\\x5fd51d51728e3e1d290234e74d9c8c2d088125090a07ece5e5f4d8a80cec6ff3	0	2026-12-26 21:40:42+00	200	f	3	granted	\N	12244dbe-741d-4595-95fd-2d703cbfac9c	9300	\N	\N	\N	\N	0	f	\N	\N	\N	\N	\N	f	f	2026-12-26 21:40:42.4056+00	\N	\N	\N
1	ecd3e2be-91d4-4ecc-b2d9-d09c9b64a1b1	0	default	finished	static	linux	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	1	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	\\x1a8a1adcc7003057d9403f2d6e7360a04dbb678f287ffe91201ff5f4133123a7	0	2026-12-26 21:40:37+00	178	t	3	ended	\N	70a2a6e7-9d6a-40a3-85d3-022550cdc759	9200	pve2	[["10.0.0.3", "bc:24:11:00:00:03"]]	\N	\N	1	t	1001	succeeded	\N	\N	{"exit_code":0,"signal":null,"output":{"stdout":"�","stderr":"","truncated":false}}	f	f	2026-12-26 21:40:37.622327+00	2026-12-26 21:40:38.487972+00	2026-12-26 21:40:38.89018+00	2026-12-26 21:40:39.626547+00
2	ecd3e2be-91d4-4ecc-b2d9-d09c9b64a1b1	1	default	finished	detonate	windows	6f1c2a94-3b7e-4d58-9a10-52c7e8d0b3f6	1	9f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d0819f86d081	счёт.exe	\\x7203ec111b5152dd32332394605461c714c2d4e1f0ef87be6cc716578d379293	0	2026-12-26 21:40:37+00	178	f	3	ended	\N	46d8d1ee-bdff-49d0-9b42-634a71853102	9100	pve1	[]	\N	\N	0	f	\N	succeeded	\N	\N	\N	f	f	2026-12-26 21:40:38.925014+00	2026-12-26 21:40:39.482424+00	2026-12-26 21:40:39.563672+00	2026-12-26 21:40:39.626547+00
3	e1dd506d-eb17-48f8-a65a-6bf32c961a71	0	default	running	static	linux	e1dd506d-eb17-48f8-a65a-6bf32c961a71	1	\N	\N	\\x48d23239ad74965cc0d74bf7f7845c7c5719a8fcd1dd9301f5407d970fdfb802	0	2026-12-26 21:40:40+00	189	f	3	ended	\N	865ca781-6671-4d74-88e2-642907472cd7	9201	pve1	[["10.0.0.4", "bc:24:11:00:00:04"]]	\N	\N	0	f	\N	succeeded	\N	\N	\N	t	f	2026-12-26 21:40:40.255051+00	2026-12-26 21:40:40.441995+00	2026-12-26 21:40:40.616302+00	\N
4	e1dd506d-eb17-48f8-a65a-6bf32c961a71	1	default	running	work	windows	e1dd506d-eb17-48f8-a65a-6bf32c961a71	1	\N	\N	\\xd062d1acf121b938af1b341ff15eb13434727aa47a81a982d7db13f329eba0a3	0	2026-12-26 21:40:40+00	189	f	3	running	\N	4086f4b2-73fd-4472-8c67-f05e73d104cf	9100	pve1	[]	1800	\N	0	f	\N	\N	\N	\N	\N	f	f	2026-12-26 21:40:40.681038+00	2026-12-26 21:40:41.282277+00	\N	\N
5	5d2985da-2a6a-4c61-878b-3518f173d234	0	default	queued	run	windows	5d2985da-2a6a-4c61-878b-3518f173d234	1	\N	\N	\\xe26da8b7c2b49440e1a9b5a7fb10ae2ced5261acfa74fe43ce9cdeb300ccf7d2	0	2026-12-26 21:40:41+00	194	f	3	waiting	\N	\N	\N	\N	\N	\N	\N	0	f	\N	\N	\N	\N	\N	f	f	2026-12-26 21:40:41.640265+00	\N	\N	\N
6	501f1b0f-f08c-433b-a025-c6880194094d	0	default	dirty	run	linux	501f1b0f-f08c-433b-a025-c6880194094d	1	\N	\N	\\x52f9ba66fc8952ee3cfaabc4ff0949749eaac42a4d2cc1ae8b17c871b46bc833	0	2026-12-26 21:40:41+00	198	f	3	ended	\N	ea43a308-4a07-48bf-9eb3-7dc901b041f8	9202	pve2	[["10.0.0.6", "bc:24:11:00:00:06"]]	\N	\N	0	f	\N	succeeded	\N	\N	\N	f	f	2026-12-26 21:40:41.844115+00	2026-12-26 21:40:41.967456+00	2026-12-26 21:40:42.009375+00	2026-12-26 21:40:42.079333+00
\.
SELECT pg_catalog.setval('sandpool.stages_id_seq', 7, true);
ALTER TABLE ONLY public.analysis_jobs
    ADD CONSTRAINT analysis_jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.vm_pool_leases
    ADD CONSTRAINT vm_pool_leases_pkey PRIMARY KEY (vmid);
ALTER TABLE ONLY sandpool.analyses
    ADD CONSTRAINT analyses_pkey PRIMARY KEY (id);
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
CREATE INDEX idx_pool_analysis ON public.vm_pool_leases USING btree (analysis_id);
CREATE UNIQUE INDEX uq_pool_active_analysis ON public.vm_pool_leases USING btree (analysis_id, guest_type) WHERE (status = 'leased'::text);
CREATE INDEX vm_pool_leases_draining ON public.vm_pool_leases USING btree (pool_uid) WHERE draining;
CREATE INDEX vm_pool_leases_free ON public.vm_pool_leases USING btree (pool_uid, (
CASE vm_state
    WHEN 'ready'::text THEN 0
    WHEN 'starting'::text THEN 1
    WHEN 'cloning'::text THEN 2
    WHEN 'pending'::text THEN 3
    ELSE 4
END), released_at NULLS FIRST, vmid) WHERE ((status <> 'leased'::text) AND (NOT draining) AND (vm_state <> ALL (ARRAY['dirty'::text, 'blocked'::text])));
CREATE INDEX vm_pool_leases_in_use ON public.vm_pool_leases USING btree (pool_uid, vm_state) WHERE (vm_state <> 'absent'::text);
CREATE INDEX vm_pool_leases_live ON public.vm_pool_leases USING btree (pool_uid) WHERE (status = 'leased'::text);
CREATE INDEX lease_history_by_end ON sandpool.lease_history USING btree (ended_at);
CREATE UNIQUE INDEX pools_by_name ON sandpool.pools USING btree (name) WHERE (NOT deleting);
CREATE INDEX stages_by_analysis ON sandpool.stages USING btree (analysis_id);
CREATE INDEX stages_eligible ON sandpool.stages USING btree (pool, priority DESC, created_at, arrival) WHERE ((state = 'waiting'::text) AND (hold IS NULL));
CREATE INDEX stages_held ON sandpool.stages USING btree (pool, hold) WHERE ((state = 'waiting'::text) AND (hold IS NOT NULL));
CREATE INDEX stages_open ON sandpool.stages USING btree (id) WHERE (closed_at IS NULL);
CREATE UNIQUE INDEX stages_run_once ON sandpool.stages USING btree (analysis_id, attempt, name) WHERE ((state = 'granted'::text) OR ((handed_over_at IS NOT NULL) AND (NOT replayed)));
CREATE TRIGGER sandpool_fence BEFORE INSERT OR DELETE OR UPDATE ON public.vm_pool_leases FOR EACH STATEMENT WHEN ((sandpool.writer_epoch() IS NOT NULL)) EXECUTE FUNCTION sandpool.fence();
CREATE TRIGGER sandpool_guard_delete BEFORE DELETE ON public.vm_pool_leases FOR EACH ROW WHEN (((old.pool_uid IS NOT NULL) AND (sandpool.writer_epoch() IS NULL))) EXECUTE FUNCTION sandpool.guard_lease();
CREATE TRIGGER sandpool_guard_update BEFORE UPDATE ON public.vm_pool_leases FOR EACH ROW WHEN (((old.pool_uid IS NOT NULL) AND ((sandpool.writer_epoch() IS NULL) OR ((old.status = 'leased'::text) AND (new.status <> 'leased'::text))))) EXECUTE FUNCTION sandpool.guard_lease();
CREATE TRIGGER fence BEFORE INSERT OR DELETE OR UPDATE ON sandpool.pools FOR EACH STATEMENT WHEN ((sandpool.writer_epoch() IS NOT NULL)) EXECUTE FUNCTION sandpool.fence();
CREATE TRIGGER fence BEFORE INSERT OR DELETE OR UPDATE ON sandpool.stages FOR EACH STATEMENT WHEN ((sandpool.writer_epoch() IS NOT NULL)) EXECUTE FUNCTION sandpool.fence();
ALTER TABLE ONLY public.vm_pool_leases
    ADD CONSTRAINT vm_pool_leases_analysis_id_fkey FOREIGN KEY (analysis_id) REFERENCES public.analysis_jobs(id) ON DELETE SET NULL;
ALTER TABLE ONLY public.vm_pool_leases
    ADD CONSTRAINT vm_pool_leases_pool_uid_fkey FOREIGN KEY (pool_uid) REFERENCES sandpool.pools(uid);
