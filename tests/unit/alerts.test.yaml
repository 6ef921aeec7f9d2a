rule_files: [../../manifests/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'podthaw_stuck_pods{namespace="shop",phase="Stuck",cause="Frozen"}', values: 1+0x20}
      - {series: 'podthaw_stuck_pods{namespace="other",phase="Orphaned",cause="Unknown"}', values: 1+0x20}
      - {series: 'podthaw_node_orphaned_processes{node="a"}', values: 2+0x20}
      - {series: 'podthaw_node_orphaned_processes{node="b"}', values: 0+0x20}
      - {series: 'podthaw_pod_thread_pinned{namespace="shop",pod="db"}', values: 1+0x20}
      - {series: 'podthaw_pod_thread_pinned{namespace="shop",pod="web"}', values: 1+0x5 0+0x15}
      - {series: 'podthaw_pod_frozen{namespace="shop",pod="db"}', values: 1+0x20}
      - {series: 'podthaw_pod_frozen{namespace="shop",pod="web"}', values: 0+0x20}
      - {series: 'podthaw_pod_oom_kills_total{namespace="shop",pod="db"}', values: 0+0x14 1+0x6}
      - {series: 'podthaw_pod_oom_kills_total{namespace="shop",pod="web"}', values: 3+0x20}
      - {series: 'podthaw_sidecar_last_tick_age_seconds{node="a"}', values: 0+60x20}
      - {series: 'podthaw_sidecar_last_tick_age_seconds{node="b"}', values: 1+0x20}
      - {series: podthaw_operator_leader, values: 1+0x5 0+0x15}
      - {series: podthaw_degraded, values: 0+0x10 1+0x10}
      - {series: 'podthaw_sidecar_degraded{node="a"}', values: 1+0x20}
      - {series: 'podthaw_sidecar_degraded{node="b"}', values: 0+0x17 1+0x3}
    alert_rule_test:
      - {eval_time: 12m, alertname: PodthawDegraded}
      - eval_time: 20m
        alertname: PodthawDegraded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "podthaw may be missing pods or showing old figures. Run: podthaw status"}
      - eval_time: 20m
        alertname: PodthawSidecarDegraded
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations: {summary: "The podthaw sidecar on a is degraded. Run: podthaw status --node a"}
      - {eval_time: 4m, alertname: PodStuckTerminating}
      - {eval_time: 10m, alertname: PodthawOperatorDown}
      - eval_time: 20m
        alertname: PodStuckTerminating
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, cause: Frozen}
            exp_annotations: {summary: "Pods in shop will not terminate (Frozen). Run: podthaw why -n shop"}
      - eval_time: 20m
        alertname: PodProcessesOrphaned
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations: {summary: "Processes on a have outlived their pod. Run: podthaw why -A"}
      - eval_time: 20m
        alertname: PodThreadPinned
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: db}
            exp_annotations: {summary: "A thread stays pinned. Run: podthaw inspect -n shop db"}
      - eval_time: 20m
        alertname: PodFrozen
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: db}
            exp_annotations: {summary: shop/db is frozen and does no work.}
      - eval_time: 20m
        alertname: PodOOMKilled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: db}
            exp_annotations: {summary: "A process was OOM-killed. Run: podthaw snapshots -n shop db"}
      - eval_time: 20m
        alertname: PodthawSidecarNotSampling
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations: {summary: The podthaw sidecar on a has stopped sampling.}
      - eval_time: 20m
        alertname: PodthawOperatorDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No podthaw operator leads, so stuck pods go unnoticed."}
