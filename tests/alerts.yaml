# promtool test rules tests/alerts.yaml
rule_files: [../charts/sandpool/files/alerts.yaml]
tests:
  - name: a failover is no alarm, a long gap is
    interval: 1m
    input_series:
      - {series: 'sandpool_leader{pod="a"}', values: 1x4 0x20}
      - {series: 'sandpool_leader{pod="b"}', values: 0x5 1x4 0x15}
    alert_rule_test:
      - {alertname: SandpoolNoLeader, eval_time: 8m}
      - alertname: SandpoolNoLeader
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No replica leads, so no VM is handed out or destroyed."}

  - name: a pool is too small if it stays saturated, even with a lull, and not after one burst
    interval: 1m
    input_series:
      - {series: 'sandpool_pool_condition{pool="small", condition="Saturated"}', values: 0x9 1x14 0 1x30}
      - {series: 'sandpool_pool_condition{pool="burst", condition="Saturated"}', values: 0x19 1x9 0x30}
    alert_rule_test:
      - {alertname: SandpoolPoolTooSmall, eval_time: 25m}
      - alertname: SandpoolPoolTooSmall
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, pool: small}
            exp_annotations: {summary: Pool small is over 80% leased and jobs are piling up.}

  - name: each trouble of a pool has its alert, and a sound pool has none
    interval: 1m
    input_series:
      - {series: 'sandpool_pool_condition{pool="bad", condition="Ready"}', values: 0x30}
      - {series: 'sandpool_pool_condition{pool="good", condition="Ready"}', values: 1x17 0 0 1x10}
      - {series: 'sandpool_pool_condition{pool="bad", condition="Degraded"}', values: 1x30}
      - {series: 'sandpool_pool_condition{pool="good", condition="Degraded"}', values: 0x30}
      - {series: 'sandpool_pool_oldest_wait_seconds{pool="bad"}', values: 3000+60x30}
      - {series: 'sandpool_pool_oldest_wait_seconds{pool="good"}', values: 0+60x30}
      - {series: 'sandpool_lease_ends_total{pool="bad", reason="LeaseExpired"}', values: 0+1x30}
      - {series: 'sandpool_lease_ends_total{pool="good", reason="LeaseExpired"}', values: 0x9 1x20}
      - {series: 'sandpool_lease_ends_total{pool="good", reason="Succeeded"}', values: 0+9x30}
      - {series: 'sandpool_destroy_warnings_total{pool="bad"}', values: 0x9 1x20}
      - {series: 'sandpool_destroy_warnings_total{pool="good"}', values: 0x30}
    alert_rule_test:
      - alertname: SandpoolPoolNotReady
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: critical, pool: bad}
            exp_annotations: {summary: Pool bad cannot make VMs.}
      - alertname: SandpoolPoolDegraded
        eval_time: 19m
        exp_alerts:
          - exp_labels: &warning {severity: warning, pool: bad}
            exp_annotations: {summary: "Pool bad has blocked slots, a node down or failing clones."}
      - alertname: SandpoolJobsWaitLong
        eval_time: 19m
        exp_alerts:
          - {exp_labels: *warning, exp_annotations: {summary: A job has waited over an hour for pool bad.}}
      - alertname: SandpoolLeasesExpiring
        eval_time: 19m
        exp_alerts:
          - {exp_labels: *warning, exp_annotations: {summary: Workers of pool bad keep going silent.}}
      - alertname: SandpoolDiskLeaked
        eval_time: 19m
        exp_alerts:
          - {exp_labels: *warning, exp_annotations: {summary: A destroyed VM of pool bad may have left its disk behind.}}

  - name: a shared fleet's troubles have to last
    interval: 1m
    input_series:
      - {series: 'sandpool_pool_condition{pool="taker", condition="Reconciling"}', values: 1x400}
      - {series: 'sandpool_pool_storage_full{pool="full"}', values: 1x400}
      - {series: sandpool_jobs_without_pool, values: 2x400}
    alert_rule_test:
      - {alertname: SandpoolHandOverStuck, eval_time: 5h}
      - {alertname: SandpoolStorageFull, eval_time: 4m}
      - alertname: SandpoolHandOverStuck
        eval_time: 370m
        exp_alerts:
          - exp_labels: {severity: warning, pool: taker}
            exp_annotations: {summary: Pool taker still waits for the vmids that it takes from another.}
      - alertname: SandpoolStorageFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, pool: full}
            exp_annotations: {summary: "The storage of pool full is full, or below its reserve."}
      - alertname: SandpoolJobsWithoutPool
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Jobs wait for a pool that does not exist.}
