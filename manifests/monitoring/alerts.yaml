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
      - alert: PodDiskFilling
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="DiskFilling"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A pod is running out of disk space. Run: podthaw describe -n {{ $labels.namespace }} {{ $labels.pod }}"
      - alert: NodeDiskFailing
        expr: max by (node) (podthaw_node_condition{condition="DiskFailing"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "A disk of {{ $labels.node }} returns errors. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeFilesystemReadOnly
        expr: max by (node) (podthaw_node_condition{condition="FilesystemReadOnly"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "A filesystem of {{ $labels.node }} has gone read-only. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeKubeletUnhealthy
        expr: max by (node) (podthaw_node_condition{condition="KubeletUnhealthy"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The kubelet on {{ $labels.node }} does not work. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeRuntimeUnhealthy
        expr: max by (node) (podthaw_node_condition{condition="RuntimeUnhealthy"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The container runtime on {{ $labels.node }} does not work. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeKernelOops
        expr: max by (node) (podthaw_node_condition{condition="KernelOops"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "The kernel of {{ $labels.node }} has hit a bug. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeKernelLockup
        expr: max by (node) (podthaw_node_condition{condition="KernelLockup"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A CPU of {{ $labels.node }} was stuck in the kernel. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeHardwareError
        expr: max by (node) (podthaw_node_condition{condition="HardwareError"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "The hardware of {{ $labels.node }} reports errors. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeNetDeviceStuck
        expr: max by (node) (podthaw_node_condition{condition="NetDeviceStuck"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The kernel of {{ $labels.node }} cannot free a network device. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeInterfaceDown
        expr: max by (node) (podthaw_node_condition{condition="InterfaceDown"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A network interface of {{ $labels.node }} is down, or does not send. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeNeighborTableFull
        expr: max by (node) (podthaw_node_condition{condition="NeighborTableFull"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "The ARP or IPv6 neighbor table of {{ $labels.node }} is full. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeDiskFilling
        expr: max by (node) (podthaw_node_condition{condition="DiskFilling"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A disk of {{ $labels.node }} is filling up. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeInodesFilling
        expr: max by (node) (podthaw_node_condition{condition="InodesFilling"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "A disk of {{ $labels.node }} is running out of inodes. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeLowMemory
        expr: max by (node) (podthaw_node_condition{condition="LowMemory"}) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is running out of memory. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeNearPIDLimit
        expr: max by (node) (podthaw_node_condition{condition="NearPIDLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is running out of PIDs. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeNearFileHandleLimit
        expr: max by (node) (podthaw_node_condition{condition="NearFileHandleLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is running out of file handles. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeNearInotifyLimit
        expr: max by (node) (podthaw_node_condition{condition="NearInotifyLimit"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is running out of inotify instances or watches. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeNearConntrackLimit
        expr: max by (node) (podthaw_node_condition{condition="NearConntrackLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "The conntrack table of {{ $labels.node }} is nearly full. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodePodAddressesLeaked
        expr: max by (node) (podthaw_node_condition{condition="PodAddressesLeaked"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pod addresses on {{ $labels.node }} are reserved for pods that are gone. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeTasksHung
        expr: max by (node) (podthaw_node_condition{condition="TasksHung"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "The kernel of {{ $labels.node }} reports tasks that hang. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeCPUCrowded
        expr: max by (node) (podthaw_node_condition{condition="CPUCrowded"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The CPUs of {{ $labels.node }} are all busy, and pods wait for them. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeClockOff
        expr: max by (node) (podthaw_node_condition{condition="ClockOff"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The clock of {{ $labels.node }} is off. Run: podthaw why node/{{ $labels.node }}"
      - alert: NodeRebooted
        expr: max by (node) (podthaw_node_condition{condition="Rebooted"}) == 1
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.node }} has restarted. Run: podthaw why node/{{ $labels.node }}"
      - alert: PodthawNodeCheckBlind
        # An unchecked condition has no series, so its own alert resolves. A node that is gone has no sidecar either.
        expr: >-
          max by (node, condition) (last_over_time(podthaw_node_condition[1h])) == 1
          unless on (node, condition) podthaw_node_condition
          and on (node) podthaw_sidecar_last_tick_age_seconds
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} had {{ $labels.condition }}, and may still: podthaw can no longer check it. Run: podthaw why node/{{ $labels.node }}"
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
