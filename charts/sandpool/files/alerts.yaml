# Each alert has an entry in docs/runbook.md.
groups:
  - name: sandpool
    rules:
      - alert: SandpoolNoLeader
        expr: absent(sandpool_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica leads, so no VM is handed out or destroyed.
      - alert: SandpoolPoolNotReady
        expr: max by (pool) (sandpool_pool_condition{condition="Ready"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} cannot make VMs.
      - alert: SandpoolPoolTooSmall
        # Saturated: over 80% of the slots are leased and jobs wait. The average lets a queue empty now and then.
        expr: avg_over_time(max by (pool) (sandpool_pool_condition{condition="Saturated"})[15m:1m]) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} is over 80% leased and jobs are piling up.
      - alert: SandpoolPoolDegraded
        expr: max by (pool) (sandpool_pool_condition{condition="Degraded"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} has blocked slots, a node down or failing clones.
      - alert: SandpoolJobsWaitLong
        expr: max by (pool) (sandpool_pool_oldest_wait_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job has waited over an hour for pool {{ $labels.pool }}.
      - alert: SandpoolLeasesExpiring
        expr: sum by (pool) (increase(sandpool_lease_ends_total{reason="LeaseExpired"}[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Workers of pool {{ $labels.pool }} keep going silent.
      - alert: SandpoolDiskLeaked
        expr: sum by (pool) (increase(sandpool_destroy_warnings_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A destroyed VM of pool {{ $labels.pool }} may have left its disk behind.
      - alert: SandpoolHandOverStuck
        expr: max by (pool) (sandpool_pool_condition{condition="Reconciling"}) == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} still waits for the vmids that it takes from another.
      - alert: SandpoolStorageFull
        expr: max by (pool) (sandpool_pool_storage_full) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The storage of pool {{ $labels.pool }} is full, or below its reserve.
      - alert: SandpoolJobsWithoutPool
        expr: max(sandpool_jobs_without_pool) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Jobs wait for a pool that does not exist.
