// What the server sends. The Rust types of the same names are in `views` and `store`.

type Child = Node | string | number | false | null | undefined | Child[];
type Phase = "Queued" | "Provisioning" | "Running" | "Succeeded" | "Failed" | "Skipped";
type SlotState = "leased" | "held" | "preparing" | "warm" | "cleaning" | "blocked" | "free";
type Rights = Record<"create" | "annotate" | "upload" | "download" | "screenshot" | "console", boolean>;
type Scope = { namespace: string; showsAll: boolean };

type Run = { state: SlotState; first: number | null; count: number };
type Summary = {
  name: string;
  vmidRange: { min: number; max: number };
  capacity: number;
  leased: number;
  queued: number;
  warm: number;
  warmTarget: number;
  conditions?: { type: string; status: string; reason: string }[];
  nodes?: { name: string; state: string; vms: number; leased: number }[];
  namespaces?: { name: string; leased: number; queued: number }[];
};
type Pool = {
  summary: Summary;
  problems: { grave: boolean; message: string }[];
  slots: Run[];
  /** The entitlement of each of the summary's namespaces. */
  terms: ({ max: number | null; weight: number } | null)[];
};
type Fleet = { pools: Pool[]; missingPools: string[] };

type Match = { namespace: string; name: string; sample?: string; phase?: Phase; stage?: string; reason?: string; created: string };
type Found = { total: number; jobs: Match[] };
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
  missingFiles?: { name: string; message: string }[];
};
type Span = { activity: string; start: string; end: string | null };
type Action = { kind: "cancel" | "stop" | "hold" | "retime" | "release"; stage: string };
type Explanation = {
  phase?: Phase;
  reason?: string;
  message?: string;
  poolMessage?: string;
  queue?: { first: number; last: number; length: number };
  share?: string;
  remarks: string[];
  advice: string;
};
type Job = {
  uid: string;
  sample?: { name?: string; sha256?: string };
  why: Explanation;
  stages: Stage[];
  timelines: Span[][];
  hasScreen: boolean;
  actions: Action[];
};
type Frame = { time: string; sha256: string };

type Lease = {
  vmid: number;
  pool?: string;
  namespace?: string;
  job?: string;
  stage?: string;
  analysisId?: string;
  sampleName?: string;
  sampleSha256?: string;
  reason?: string;
  grantedAt: string;
  endedAt?: string;
  heldAt?: string;
  consoles?: { user: string }[];
};
type Advice = {
  leases: number;
  currentSize: number;
  recommendedSize: number;
  recommendedWarm: number | null;
  memoryBytes: number | null;
  patch: string | null;
  predictions: { size: number; meanWaitSeconds: number; p95WaitSeconds: number }[];
  periods: { start: number; mostSlotsUsed: number; p95WaitSeconds: number }[];
};
