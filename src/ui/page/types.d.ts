// The page's own types.

type Child = Node | string | number | false | null | undefined | Child[];
/** `key` tells an element from its siblings, and `share` is its length, from 0 to 1, for the style sheet. */
type Extras = { key?: string | number; share?: number };
type Widget<T> = { element: HTMLElement; show?: (data: T) => void };
type Row = { key: string | number; cells: Child[] };
type Query = Record<string, string | number | null | undefined>;
type Control = HTMLInputElement | HTMLSelectElement;
type Task = { text: string; ariaLabel: string; run: () => Promise<void> };
/** `base` is the path of the job's namespace on the server, and `path` is the job's. */
type JobContext = { namespace: string; base: string; path: string; uid: string; rights: Rights };

// What the server sends. Most have a Rust type of the same name in `views` or `store`.

type Phase = "Queued" | "Provisioning" | "Running" | "Succeeded" | "Failed" | "Skipped";
type SlotState = "leased" | "held" | "preparing" | "warm" | "cleaning" | "blocked" | "free";
type Rights = Record<"create" | "annotate" | "upload" | "download" | "screenshot" | "console", boolean>;

type SlotRun = { state: SlotState; first: number | null; count: number };
type Summary = {
  name: string;
  vmidRange: { min: number; max: number };
  free: number;
  leased: number;
  queued: number;
  warm: number;
  warmTarget: number;
  nodes?: { name: string; state: string; vms: number; leased: number }[];
  namespaces?: { name: string; leased: number; queued: number }[];
};
type Pool = {
  summary: Summary;
  size: number;
  state: string | null;
  problems: { grave: boolean; message: string }[];
  slots: SlotRun[];
  /** The entitlement of each of the summary's namespaces. */
  terms: ({ max: number | null; weight: number } | null)[];
};
type Fleet = { pools: Pool[]; missingPools: string[]; stale: string | null; limit: string | null; unseenJobs: number };

type Match = { uid: string; namespace: string; name: string; sample?: string; phase?: Phase; stage?: string; reason?: string; created: string };
type Found = { total: number; skipped: number; jobs: Match[] };
type Profile = { name: string; description?: string; fault?: string };

type Output = { name: string; sha256: string; bytes: number; truncated: boolean; incomplete?: string };
type Stage = {
  name: string;
  phase?: Phase;
  vmid?: number;
  node?: string;
  exitCode?: number;
  heldUntil?: string;
  replayed?: boolean;
  output?: { stdout: string; stderr: string; truncated: boolean };
  files?: Output[];
};
type Span = { activity: string; start: string; end: string | null };
type Action = { kind: "cancel" | "stop" | "hold" | "retime" | "release"; stage: string };
type Offer = { action: Action; effect: string[] };
type Explanation = {
  job: string;
  phase?: Phase;
  reason?: string;
  message?: string;
  poolMessage?: string;
  share?: string;
  remarks: string[];
  advice: string;
};
type Account = { stage: string; heading: string; events: { time: string; after: string; what: string }[] };
type VmScreen = { stage: string; vmid: number; state: "running" | "kept" | "held" | "stopped" | "gone"; remark: string };
type Job = {
  uid: string;
  /** The server's time, while the job goes on. */
  now: string | null;
  sample: { name?: string; sha256?: string } | null;
  profile: string | null;
  templates: string;
  erased: string | null;
  start: string | null;
  hasStarted: boolean | null;
  accounts: Account[];
  gaps: string[];
  report: { sha256?: string; absence?: string } | null;
  stale: string | null;
  place: string | null;
  why: Explanation;
  stages: Stage[];
  timelines: Span[][];
  screens: VmScreen[];
  actions: Offer[];
};
type Section = { heading: string; all: number; total: number; skipped: number; rows: string[][] };
type SampleRun = {
  uid: string;
  namespace: string;
  job: string;
  name: string | null;
  profile: string | null;
  templates: string;
  startTime: string | null;
  phase: Phase | null;
  result: string;
  observed: string;
};
type Frame = { time: string; sha256: string };

type Lease = {
  vmid: number;
  pool?: string;
  namespace?: string;
  job?: string;
  jobUid?: string;
  stage?: string;
  analysisId?: string;
  sampleName?: string;
  sampleSha256?: string;
  reason?: string;
  grantedAt: string;
  endedAt?: string;
  heldAt?: string;
  erased?: { user: string };
  consoles?: { user: string }[];
};
type Advice = {
  leases: number;
  verdict: string;
  meetsTarget: boolean;
  needs: string[];
  caveat: string | null;
  patch: string | null;
  aboutThePatch: string[];
  sizes: { size: number; waits: string[]; p95WaitSeconds: number; marks: string[] }[];
  periods: { start: number; mostSlotsUsed: number; p95WaitSeconds: number }[];
};
