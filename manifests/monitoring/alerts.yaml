# An alert's labels say only what it is about, so a cause that changes makes no new alert and pages nobody again.
# Its summary looks the cause up in another series, and is still a whole sentence with a command if there is none.
groups:
  - name: podthaw
    rules:
      - alert: PodStuckTerminating
        expr: sum by (namespace, cause) (podthaw_stuck_pods{phase!="Orphaned"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $subject := "" }}{{ if eq $value 1.0 }}A pod{{ else }}{{ $value }} pods{{ end }}
            in {{ $labels.namespace }} will not terminate ({{ or $labels.cause "not diagnosed yet" }}).
            {{- range printf "podthaw_stuck_pod_info{phase!='Orphaned',namespace=%q,cause=%q}" $labels.namespace $labels.cause | query | sortByLabel "pod" }}
            {{ .Labels.pod }}{{ with .Labels.pod_node }} on {{ . }}{{ end }}{{ with .Labels.detail }}: {{ . }}{{ end }}.
            {{- if eq $value 1.0 }}{{ $subject = printf "pod/%s " .Labels.pod }}{{ end }}{{ end }}
            Run: kubectl podthaw why {{ $subject }}-n {{ $labels.namespace }}
      - alert: PodProcessesOrphaned
        expr: max by (node) (podthaw_node_orphaned_processes) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            Processes on {{ $labels.node }} have outlived their pod.
            {{- range printf "podthaw_stuck_pod_info{phase='Orphaned',pod_node=%q}" $labels.node | query | sortByLabel "pod" }}
            {{ with .Labels.namespace }}{{ . }}/{{ end }}{{ .Labels.pod }}{{ with .Labels.detail }}: {{ . }}{{ end }}.{{ end }}
            Run: kubectl podthaw why -A --node {{ $labels.node }}
      - alert: WorkloadCrashLooping
        # Three crashes in a row, and it still crashes. A restarted sidecar counts from 1 again, so the first part looks
        # further back. A Job's retries are new pods on any node, so those are added up.
        expr: >-
          (
          max by (namespace, workload) (max_over_time(podthaw_workload_crashes[30m])) >= 3
          or sum by (namespace, workload) (
          max by (namespace, workload, node) (max_over_time(podthaw_workload_crashes{workload=~"(Cron)?Job/.+"}[30m]))
          ) >= 3
          ) and on (namespace, workload) last_over_time(podthaw_workload_crashes[10m])
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.workload }} in {{ $labels.namespace }} keeps crashing, at least {{ $value }} times so far.
            {{- range printf "topk(1, last_over_time(podthaw_workload_crashes{namespace=%q,workload=%q}[10m]))" $labels.namespace $labels.workload | query }}
            On {{ .Labels.node }}, {{ .Labels.detail }}.{{ end }}
            Run: kubectl podthaw why
            {{- if match "^(Pod|Deployment|StatefulSet|DaemonSet|ReplicaSet|Job|CronJob)/[^*]+$" $labels.workload }}
            {{ $labels.workload }}{{ end }} -n {{ $labels.namespace }} --since 1h
      - alert: WorkloadEvicted
        expr: max by (namespace, workload) (max_over_time(podthaw_workload_evicted_pods[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The kubelet has evicted one or more pods of {{ $labels.workload }} in {{ $labels.namespace }}.
            {{- range printf "topk(3, max by (node, detail) (max_over_time(podthaw_workload_evicted_pods{namespace=%q,workload=%q}[10m])))" $labels.namespace $labels.workload | query | sortByLabel "node" }}
            On {{ .Labels.node }}, {{ .Labels.detail }}.{{ end }}
            Run: kubectl podthaw why
            {{- if match "^(Pod|Deployment|StatefulSet|DaemonSet|ReplicaSet|Job|CronJob)/[^*]+$" $labels.workload }}
            {{ $labels.workload }}{{ end }} -n {{ $labels.namespace }} --since 1h
      - alert: PodThreadPinned
        expr: max by (namespace, pod) (podthaw_pod_thread_pinned) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} has a thread that stays pinned to a core or at its CPU limit
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='ThreadPinned',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw inspect pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodFrozen
        expr: max by (namespace, pod) (podthaw_pod_frozen) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} is frozen and does no work
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='Frozen',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw why pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodOOMKilled
        expr: >-
          max by (namespace, pod) (increase(podthaw_pod_oom_kills_total[10m])) > 0
          or max by (namespace, pod) (podthaw_pod_condition{condition="OOMKilled"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} had a process OOM-killed
            {{- range printf "topk(1, last_over_time(podthaw_pod_condition_info{condition='OOMKilled',namespace=%q,pod=%q}[15m]))" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw snapshots pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodNearMemoryLimit
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="NearMemoryLimit"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} is near its memory limit
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='NearMemoryLimit',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodMemoryGrowing
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="MemoryGrowing"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} will run out of memory at this pace
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='MemoryGrowing',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            {{- range printf "min(podthaw_pod_memory_seconds_to_limit{namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            Time left: {{ humanizeDuration .Value }}.{{ end }}
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodMemoryStalled
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="MemoryStalled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} is stalled on memory
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='MemoryStalled',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodTmpfsFull
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="TmpfsFull"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} has filled a tmpfs
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='TmpfsFull',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodNearOpenFilesLimit
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="NearOpenFilesLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} is running out of file descriptors
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='NearOpenFilesLimit',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodNearTaskLimit
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="NearTaskLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} is running out of PIDs
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='NearTaskLimit',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodThrottled
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="Throttled"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} is held back by its CPU limit
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='Throttled',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodCPUContended
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="CPUContended"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} waits for a CPU
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='CPUContended',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodIOStalled
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="IOStalled"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} waits for a disk
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='IOStalled',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodZombiesPiling
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="ZombiesPiling"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} is piling up zombies
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='ZombiesPiling',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodGPUIdle
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="GPUIdle"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} holds GPU memory and does no work
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='GPUIdle',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodHung
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="Hung"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} waits for a filesystem or a device that hangs
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='Hung',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw why pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodDeadMount
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="DeadMount"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} has a mount that no longer works
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='DeadMount',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw why pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodNearPortLimit
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="NearPortLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} is running out of local ports
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='NearPortLimit',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodListenOverflow
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="ListenOverflow"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} drops connections, since its listen queue is full
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='ListenOverflow',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodPeerUnanswered
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="PeerUnanswered"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} gets no answer from a peer or a DNS server
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='PeerUnanswered',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodSocketsLeaking
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="SocketsLeaking"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} does not close its connections
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='SocketsLeaking',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: PodDiskFilling
        expr: max by (namespace, pod) (podthaw_pod_condition{condition="DiskFilling"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} is running out of disk space
            {{- range printf "topk(1, podthaw_pod_condition_info{condition='DiskFilling',namespace=%q,pod=%q})" $labels.namespace $labels.pod | query }}
            {{- with .Labels.detail }}: {{ . }}{{ end }} ({{ .Labels.workload }} on {{ .Labels.node }}){{ end }}.
            Run: kubectl podthaw describe pod/{{ $labels.pod }} -n {{ $labels.namespace }}
      - alert: NodeDiskFailing
        expr: max by (node) (podthaw_node_condition{condition="DiskFailing"}) == 1
        labels: {severity: critical}
        annotations:
          summary: >-
            A disk of {{ $labels.node }} returns errors
            {{- range printf "topk(1, podthaw_node_condition_info{condition='DiskFailing',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeFilesystemReadOnly
        expr: max by (node) (podthaw_node_condition{condition="FilesystemReadOnly"}) == 1
        labels: {severity: critical}
        annotations:
          summary: >-
            A filesystem of {{ $labels.node }} has gone read-only
            {{- range printf "topk(1, podthaw_node_condition_info{condition='FilesystemReadOnly',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeKubeletUnhealthy
        expr: max by (node) (podthaw_node_condition{condition="KubeletUnhealthy"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            The kubelet on {{ $labels.node }} does not work
            {{- range printf "topk(1, podthaw_node_condition_info{condition='KubeletUnhealthy',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeRuntimeUnhealthy
        expr: max by (node) (podthaw_node_condition{condition="RuntimeUnhealthy"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            The container runtime on {{ $labels.node }} does not work
            {{- range printf "topk(1, podthaw_node_condition_info{condition='RuntimeUnhealthy',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeKernelOops
        expr: max by (node) (podthaw_node_condition{condition="KernelOops"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            The kernel of {{ $labels.node }} has hit a bug
            {{- range printf "topk(1, podthaw_node_condition_info{condition='KernelOops',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeKernelLockup
        expr: max by (node) (podthaw_node_condition{condition="KernelLockup"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            A CPU of {{ $labels.node }} was stuck in the kernel
            {{- range printf "topk(1, podthaw_node_condition_info{condition='KernelLockup',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeHardwareError
        expr: max by (node) (podthaw_node_condition{condition="HardwareError"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            The hardware of {{ $labels.node }} reports errors
            {{- range printf "topk(1, podthaw_node_condition_info{condition='HardwareError',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeNetDeviceStuck
        expr: max by (node) (podthaw_node_condition{condition="NetDeviceStuck"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            The kernel of {{ $labels.node }} cannot free a network device
            {{- range printf "topk(1, podthaw_node_condition_info{condition='NetDeviceStuck',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeInterfaceDown
        expr: max by (node) (podthaw_node_condition{condition="InterfaceDown"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            A network interface of {{ $labels.node }} is down, or does not send
            {{- range printf "topk(1, podthaw_node_condition_info{condition='InterfaceDown',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeNeighborTableFull
        expr: max by (node) (podthaw_node_condition{condition="NeighborTableFull"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            The ARP or IPv6 neighbor table of {{ $labels.node }} is full
            {{- range printf "topk(1, podthaw_node_condition_info{condition='NeighborTableFull',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeDiskFilling
        expr: max by (node) (podthaw_node_condition{condition="DiskFilling"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            A disk of {{ $labels.node }} is filling up
            {{- range printf "topk(1, podthaw_node_condition_info{condition='DiskFilling',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            {{- range printf "min(podthaw_node_seconds_to_limit{condition='DiskFilling',node=%q})" $labels.node | query }}
            Time left: {{ humanizeDuration .Value }}.{{ end }}
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeInodesFilling
        expr: max by (node) (podthaw_node_condition{condition="InodesFilling"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            A disk of {{ $labels.node }} is running out of inodes
            {{- range printf "topk(1, podthaw_node_condition_info{condition='InodesFilling',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            {{- range printf "min(podthaw_node_seconds_to_limit{condition='InodesFilling',node=%q})" $labels.node | query }}
            Time left: {{ humanizeDuration .Value }}.{{ end }}
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeLowMemory
        expr: max by (node) (podthaw_node_condition{condition="LowMemory"}) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.node }} is running out of memory
            {{- range printf "topk(1, podthaw_node_condition_info{condition='LowMemory',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            {{- range printf "min(podthaw_node_seconds_to_limit{condition='LowMemory',node=%q})" $labels.node | query }}
            Time left: {{ humanizeDuration .Value }}.{{ end }}
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeNearPIDLimit
        expr: max by (node) (podthaw_node_condition{condition="NearPIDLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.node }} is running out of PIDs
            {{- range printf "topk(1, podthaw_node_condition_info{condition='NearPIDLimit',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeNearFileHandleLimit
        expr: max by (node) (podthaw_node_condition{condition="NearFileHandleLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.node }} is running out of file handles
            {{- range printf "topk(1, podthaw_node_condition_info{condition='NearFileHandleLimit',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeNearInotifyLimit
        expr: max by (node) (podthaw_node_condition{condition="NearInotifyLimit"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.node }} is running out of inotify instances or watches
            {{- range printf "topk(1, podthaw_node_condition_info{condition='NearInotifyLimit',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeNearConntrackLimit
        expr: max by (node) (podthaw_node_condition{condition="NearConntrackLimit"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            The conntrack table of {{ $labels.node }} is nearly full
            {{- range printf "topk(1, podthaw_node_condition_info{condition='NearConntrackLimit',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodePodAddressesLeaked
        expr: max by (node) (podthaw_node_condition{condition="PodAddressesLeaked"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Pod addresses on {{ $labels.node }} are reserved for pods that are gone
            {{- range printf "topk(1, podthaw_node_condition_info{condition='PodAddressesLeaked',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeTasksHung
        expr: max by (node) (podthaw_node_condition{condition="TasksHung"}) == 1
        labels: {severity: warning}
        annotations:
          summary: >-
            The kernel of {{ $labels.node }} reports tasks that hang
            {{- range printf "topk(1, podthaw_node_condition_info{condition='TasksHung',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeCPUCrowded
        expr: max by (node) (podthaw_node_condition{condition="CPUCrowded"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            The CPUs of {{ $labels.node }} are all busy, and pods wait for them
            {{- range printf "topk(1, podthaw_node_condition_info{condition='CPUCrowded',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeClockOff
        expr: max by (node) (podthaw_node_condition{condition="ClockOff"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The clock of {{ $labels.node }} is off
            {{- range printf "topk(1, podthaw_node_condition_info{condition='ClockOff',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: NodeRebooted
        expr: max by (node) (podthaw_node_condition{condition="Rebooted"}) == 1
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.node }} has restarted
            {{- range printf "topk(1, podthaw_node_condition_info{condition='Rebooted',node=%q})" $labels.node | query }}: {{ .Labels.detail }}{{ end }}.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: PodthawNodeCheckBlind
        # An unchecked condition has no series, so its own alert resolves. A node that is gone has no sidecar either.
        expr: >-
          max by (node, condition) (last_over_time(podthaw_node_condition[1h])) == 1
          unless on (node, condition) podthaw_node_condition
          and on (node) podthaw_sidecar_last_tick_age_seconds
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.node }} had {{ $labels.condition }}, and may still: podthaw can no longer check it.
            Run: kubectl podthaw why node/{{ $labels.node }}
      - alert: PodthawSidecarNotSampling
        expr: max by (node) (podthaw_sidecar_last_tick_age_seconds) > 90
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            The podthaw sidecar on {{ $labels.node }} has stopped sampling, so the alerts about the conditions of its pods cannot fire.
            Run: kubectl podthaw status --node {{ $labels.node }}
      - alert: PodthawNotScraped
        # The PodMonitor's job is NAMESPACE/podthaw.
        expr: count by (job) (up{job=~"(.+/)?podthaw"} == 0) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Prometheus cannot scrape {{ $value }} of podthaw's pods, so their alerts cannot fire.
            {{- with printf "up{job=%q} == 0" $labels.job | query }}{{ with sortByLabel "instance" . | first }}
            One is {{ .Labels.instance }}{{ with .Labels.node }} on {{ . }}{{ end }}.{{ end }}{{ end }}
            Its Targets page has the error. Run: kubectl podthaw status
      - alert: PodthawLabelsNotHonored
        expr: count by (job) (podthaw_pod_cpu_usage_seconds_total{exported_namespace!=""}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The job {{ $labels.job }} renames the label namespace to exported_namespace, so podthaw's alerts name the wrong namespace and pod.
            Set honor_labels, or turn off the Prometheus resource's overrideHonorLabels. Run: kubectl podthaw why -A
      - alert: PodthawOperatorDown
        expr: absent(podthaw_operator_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            No podthaw operator leads, or it is not scraped, so stuck pods go unnoticed. Run: kubectl podthaw status
      - alert: PodthawDegraded
        expr: max(podthaw_degraded) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            podthaw may be missing pods or showing old figures.
            {{- range query "podthaw_degraded_info" | sortByLabel "part" }} {{ .Labels.reason }}: {{ .Labels.part }}.{{ end }}
            Run: kubectl podthaw status
      - alert: PodthawSidecarDegraded
        expr: max by (node) (podthaw_sidecar_degraded) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The podthaw sidecar on {{ $labels.node }} is degraded
            {{- range printf "podthaw_sidecar_problem_info{node=%q}" $labels.node | query | sortByLabel "reason" }} ({{ .Labels.reason }}){{ end }}.
            Run: kubectl podthaw status --node {{ $labels.node }}
