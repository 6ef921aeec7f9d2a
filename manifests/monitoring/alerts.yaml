groups:
  - name: podthaw
    rules:
      - alert: PodStuckTerminating
        expr: sum by (namespace, cause) (podthaw_stuck_pods{phase!="Orphaned"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pods in {{ $labels.namespace }} will not terminate ({{ $labels.cause }}). Run: podthaw why -n {{ $labels.namespace }}"
      - alert: PodProcessesOrphaned
        expr: max by (node) (podthaw_node_orphaned_processes) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Processes on {{ $labels.node }} have outlived their pod. Run: podthaw why -A"
      - alert: PodThreadPinned
        expr: max by (namespace, pod) (podthaw_pod_thread_pinned) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A thread stays pinned. Run: podthaw inspect -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodFrozen
        expr: max by (namespace, pod) (podthaw_pod_frozen) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is frozen and does no work."
      - alert: PodOOMKilled
        expr: >-
          max by (namespace, pod) (increase(podthaw_pod_oom_kills_total[10m])) > 0
          or max by (namespace, pod) (podthaw_pod_condition{condition="OOMKilled"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A process was OOM-killed. Run: podthaw snapshots -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodNearMemoryLimit
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="NearMemoryLimit"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A pod is near its memory limit. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodMemoryGrowing
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="MemoryGrowing"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A pod will run out of memory at this pace. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodMemoryStalled
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="MemoryStalled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A pod is stalled on memory. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodTmpfsFull
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="TmpfsFull"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A pod has filled a tmpfs. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodNearOpenFilesLimit
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="NearOpenFilesLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A pod is running out of file descriptors. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodNearTaskLimit
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="NearTaskLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A pod is running out of PIDs. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodThrottled
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="Throttled"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A pod is held back by its CPU limit. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodCPUContended
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="CPUContended"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A pod waits for a CPU. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodIOStalled
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="IOStalled"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A pod waits for a disk. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodZombiesPiling
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="ZombiesPiling"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A pod is piling up zombies. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodGPUIdle
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="GPUIdle"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A pod holds GPU memory and does no work. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodHung
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="Hung"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A process waits for a filesystem or a device that hangs. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodDeadMount
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="DeadMount"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A mount of a pod no longer works. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodNearPortLimit
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="NearPortLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A pod is running out of local ports. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodListenOverflow
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="ListenOverflow"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A pod drops connections, since its listen queue is full. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodPeerUnanswered
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="PeerUnanswered"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A pod gets no answer from a peer or a DNS server. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodSocketsLeaking
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="SocketsLeaking"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A pod does not close its connections. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: PodthawSidecarNotSampling
        expr: max by (node) (podthaw_sidecar_last_tick_age_seconds) > 90
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The podthaw sidecar on {{ $labels.node }} has stopped sampling."
      - alert: PodthawNotScraped
        # The PodMonitor's job is NAMESPACE/podthaw.
        expr: count by (job) (up{job=~"(.+/)?podthaw"} == 0) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus cannot scrape {{ $value }} of podthaw's pods, so their alerts cannot fire. Its Targets page has the error."
      - alert: PodthawOperatorDown
        expr: absent(podthaw_operator_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No podthaw operator leads, or it is not scraped, so stuck pods go unnoticed. Run: podthaw status"
      - alert: PodthawDegraded
        expr: max(podthaw_degraded) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "podthaw may be missing pods or showing old figures. Run: podthaw status"
      - alert: PodthawSidecarDegraded
        expr: max by (node) (podthaw_sidecar_degraded) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The podthaw sidecar on {{ $labels.node }} is degraded. Run: podthaw status --node {{ $labels.node }}"
