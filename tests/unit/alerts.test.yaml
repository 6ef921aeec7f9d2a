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
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="db",condition="Frozen",workload="Deployment/web",node="a"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="db",condition="ThreadPinned",workload="Deployment/web",node="a"}', values: 1+0x20}
      - {series: 'podthaw_sidecar_problem_info{node="a",reason="Starved"}', values: 1+0x20}
      - {series: 'podthaw_degraded_info{part="the sidecar on c",reason="NoSidecar"}', values: 1+0x20}
      - {series: 'podthaw_stuck_pod_info{namespace="other",pod="old",pod_node="a",node="b",phase="Orphaned",detail="its cgroup is frozen"}', values: 1+0x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: PodthawDegraded}
      - eval_time: 20m
        alertname: PodthawDegraded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "podthaw may be missing pods or showing old figures. NoSidecar: the sidecar on c. Run: kubectl podthaw status"}
      - eval_time: 20m
        alertname: PodthawSidecarDegraded
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations: {summary: "The podthaw sidecar on a is degraded (Starved). Run: kubectl podthaw status --node a"}
      - {eval_time: 4m, alertname: PodStuckTerminating}
      - {eval_time: 10m, alertname: PodthawOperatorDown}
      - eval_time: 20m
        alertname: PodStuckTerminating
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, cause: Frozen}
            exp_annotations: {summary: "A pod in shop will not terminate (Frozen). Run: kubectl podthaw why -n shop"}
      - eval_time: 20m
        alertname: PodProcessesOrphaned
        exp_alerts:
          - exp_labels: {severity: critical, node: a}
            exp_annotations: {summary: "Processes on a have outlived their pod. other/old: its cgroup is frozen. Run: kubectl podthaw why -A --node a"}
      - eval_time: 20m
        alertname: PodThreadPinned
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: db}
            exp_annotations: {summary: "Pod shop/db has a thread that stays pinned to a core or at its CPU limit (Deployment/web on a). Run: kubectl podthaw inspect pod/db -n shop"}
      - eval_time: 20m
        alertname: PodFrozen
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: db}
            exp_annotations: {summary: "Pod shop/db is frozen and does no work (Deployment/web on a). Run: kubectl podthaw why pod/db -n shop"}
      - eval_time: 20m
        alertname: PodOOMKilled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: db}
            exp_annotations: {summary: "Pod shop/db had a process OOM-killed. Run: kubectl podthaw snapshots pod/db -n shop"}
      - eval_time: 20m
        alertname: PodthawSidecarNotSampling
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations: {summary: "The podthaw sidecar on a has stopped sampling, so the alerts about the conditions of its pods cannot fire. Run: kubectl podthaw status --node a"}
      - eval_time: 20m
        alertname: PodthawOperatorDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No podthaw operator leads, or it is not scraped, so stuck pods go unnoticed. Run: kubectl podthaw status"}
  - interval: 1m
    input_series:
      - {series: 'podthaw_pod_condition{namespace="shop",pod="nearmemorylimit",condition="NearMemoryLimit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="nearmemorylimit",condition="NearMemoryLimit",workload="Deployment/web",node="a",detail="files in a tmpfs take the memory"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="memorygrowing",condition="MemoryGrowing"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="memorygrowing",condition="MemoryGrowing",workload="Deployment/web",node="a",detail="its processes'' memory grows"}', values: 1+0x20}
      - {series: 'podthaw_pod_memory_seconds_to_limit{namespace="shop",pod="memorygrowing"}', values: 720+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="memorystalled",condition="MemoryStalled"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="memorystalled",condition="MemoryStalled",workload="Deployment/web",node="a",detail="the kernel slows it down at memory.high"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="tmpfsfull",condition="TmpfsFull"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="tmpfsfull",condition="TmpfsFull",workload="Deployment/web",node="a"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="nearopenfileslimit",condition="NearOpenFilesLimit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="nearopenfileslimit",condition="NearOpenFilesLimit",workload="Deployment/web",node="a",detail="a process has reached its limit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="neartasklimit",condition="NearTaskLimit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="neartasklimit",condition="NearTaskLimit",workload="Deployment/web",node="a",detail="it has reached its limit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="throttled",condition="Throttled"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="throttled",condition="Throttled",workload="Deployment/web",node="a",detail="its bursts reach the limit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="cpucontended",condition="CPUContended"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="cpucontended",condition="CPUContended",workload="Deployment/web",node="a",detail="the hypervisor withholds CPU time"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="iostalled",condition="IOStalled"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="iostalled",condition="IOStalled",workload="Deployment/web",node="a",detail="others keep the node''s disks busy"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="zombiespiling",condition="ZombiesPiling"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="zombiespiling",condition="ZombiesPiling",workload="Deployment/web",node="a",detail="their parent does not reap them"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="gpuidle",condition="GPUIdle"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="gpuidle",condition="GPUIdle",workload="Deployment/web",node="a"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="hung",condition="Hung"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="hung",condition="Hung",workload="Deployment/web",node="a",detail="an NFS server does not answer"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="deadmount",condition="DeadMount"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="deadmount",condition="DeadMount",workload="Deployment/web",node="a",detail="the program that served it is gone"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="nearportlimit",condition="NearPortLimit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="nearportlimit",condition="NearPortLimit",workload="Deployment/web",node="a",detail="short connections to one peer leave them in TIME-WAIT"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="listenoverflow",condition="ListenOverflow"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="listenoverflow",condition="ListenOverflow",workload="Deployment/web",node="a"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="peerunanswered",condition="PeerUnanswered"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="peerunanswered",condition="PeerUnanswered",workload="Deployment/web",node="a",detail="its connects time out"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="socketsleaking",condition="SocketsLeaking"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="socketsleaking",condition="SocketsLeaking",workload="Deployment/web",node="a",detail="those that it opened stay in CLOSE-WAIT"}', values: 1+0x20}
      # Killed before its first scrape, so its counter never rises.
      - {series: 'podthaw_pod_condition{namespace="shop",pod="job",condition="OOMKilled"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="job",condition="OOMKilled",workload="Deployment/web",node="a",detail="a container reached its memory limit"}', values: 1+0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: PodNearMemoryLimit}
      - eval_time: 20m
        alertname: PodNearMemoryLimit
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: nearmemorylimit}
            exp_annotations: {summary: "Pod shop/nearmemorylimit is near its memory limit: files in a tmpfs take the memory (Deployment/web on a). Run: kubectl podthaw describe pod/nearmemorylimit -n shop"}
      - eval_time: 20m
        alertname: PodMemoryGrowing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: memorygrowing}
            exp_annotations: {summary: "Pod shop/memorygrowing will run out of memory at this pace: its processes' memory grows (Deployment/web on a). Time left: 12m 0s. Run: kubectl podthaw describe pod/memorygrowing -n shop"}
      - {eval_time: 4m, alertname: PodMemoryStalled}
      - eval_time: 20m
        alertname: PodMemoryStalled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: memorystalled}
            exp_annotations: {summary: "Pod shop/memorystalled is stalled on memory: the kernel slows it down at memory.high (Deployment/web on a). Run: kubectl podthaw describe pod/memorystalled -n shop"}
      - {eval_time: 4m, alertname: PodTmpfsFull}
      - eval_time: 20m
        alertname: PodTmpfsFull
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: tmpfsfull}
            exp_annotations: {summary: "Pod shop/tmpfsfull has filled a tmpfs (Deployment/web on a). Run: kubectl podthaw describe pod/tmpfsfull -n shop"}
      - eval_time: 20m
        alertname: PodNearOpenFilesLimit
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: nearopenfileslimit}
            exp_annotations: {summary: "Pod shop/nearopenfileslimit is running out of file descriptors: a process has reached its limit (Deployment/web on a). Run: kubectl podthaw describe pod/nearopenfileslimit -n shop"}
      - eval_time: 20m
        alertname: PodNearTaskLimit
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: neartasklimit}
            exp_annotations: {summary: "Pod shop/neartasklimit is running out of PIDs: it has reached its limit (Deployment/web on a). Run: kubectl podthaw describe pod/neartasklimit -n shop"}
      - {eval_time: 4m, alertname: PodThrottled}
      - eval_time: 20m
        alertname: PodThrottled
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: throttled}
            exp_annotations: {summary: "Pod shop/throttled is held back by its CPU limit: its bursts reach the limit (Deployment/web on a). Run: kubectl podthaw describe pod/throttled -n shop"}
      - {eval_time: 4m, alertname: PodCPUContended}
      - eval_time: 20m
        alertname: PodCPUContended
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: cpucontended}
            exp_annotations: {summary: "Pod shop/cpucontended waits for a CPU: the hypervisor withholds CPU time (Deployment/web on a). Run: kubectl podthaw describe pod/cpucontended -n shop"}
      - {eval_time: 4m, alertname: PodIOStalled}
      - eval_time: 20m
        alertname: PodIOStalled
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: iostalled}
            exp_annotations: {summary: "Pod shop/iostalled waits for a disk: others keep the node's disks busy (Deployment/web on a). Run: kubectl podthaw describe pod/iostalled -n shop"}
      - {eval_time: 4m, alertname: PodZombiesPiling}
      - eval_time: 20m
        alertname: PodZombiesPiling
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: zombiespiling}
            exp_annotations: {summary: "Pod shop/zombiespiling is piling up zombies: their parent does not reap them (Deployment/web on a). Run: kubectl podthaw describe pod/zombiespiling -n shop"}
      - {eval_time: 4m, alertname: PodGPUIdle}
      - eval_time: 20m
        alertname: PodGPUIdle
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: gpuidle}
            exp_annotations: {summary: "Pod shop/gpuidle holds GPU memory and does no work (Deployment/web on a). Run: kubectl podthaw describe pod/gpuidle -n shop"}
      - eval_time: 1m
        alertname: PodHung
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: hung}
            exp_annotations: {summary: "Pod shop/hung waits for a filesystem or a device that hangs: an NFS server does not answer (Deployment/web on a). Run: kubectl podthaw why pod/hung -n shop"}
      - eval_time: 1m
        alertname: PodDeadMount
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: deadmount}
            exp_annotations: {summary: "Pod shop/deadmount has a mount that no longer works: the program that served it is gone (Deployment/web on a). Run: kubectl podthaw why pod/deadmount -n shop"}
      - eval_time: 1m
        alertname: PodNearPortLimit
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: nearportlimit}
            exp_annotations: {summary: "Pod shop/nearportlimit is running out of local ports: short connections to one peer leave them in TIME-WAIT (Deployment/web on a). Run: kubectl podthaw describe pod/nearportlimit -n shop"}
      - {eval_time: 4m, alertname: PodListenOverflow}
      - eval_time: 20m
        alertname: PodListenOverflow
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: listenoverflow}
            exp_annotations: {summary: "Pod shop/listenoverflow drops connections, since its listen queue is full (Deployment/web on a). Run: kubectl podthaw describe pod/listenoverflow -n shop"}
      - {eval_time: 4m, alertname: PodPeerUnanswered}
      - eval_time: 20m
        alertname: PodPeerUnanswered
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: peerunanswered}
            exp_annotations: {summary: "Pod shop/peerunanswered gets no answer from a peer or a DNS server: its connects time out (Deployment/web on a). Run: kubectl podthaw describe pod/peerunanswered -n shop"}
      - {eval_time: 4m, alertname: PodSocketsLeaking}
      - eval_time: 20m
        alertname: PodSocketsLeaking
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: socketsleaking}
            exp_annotations: {summary: "Pod shop/socketsleaking does not close its connections: those that it opened stay in CLOSE-WAIT (Deployment/web on a). Run: kubectl podthaw describe pod/socketsleaking -n shop"}
      - eval_time: 1m
        alertname: PodOOMKilled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: job}
            exp_annotations: {summary: "Pod shop/job had a process OOM-killed: a container reached its memory limit (Deployment/web on a). Run: kubectl podthaw snapshots pod/job -n shop"}
  - interval: 1m
    input_series:
      - {series: 'up{job="podthaw-system/podthaw",instance="a"}', values: 0+0x20}
      - {series: 'up{job="podthaw-system/podthaw",instance="b"}', values: 0+0x20}
      - {series: 'up{job="podthaw-system/podthaw",instance="c"}', values: 1+0x20}
      - {series: 'up{job="podthaw",instance="a"}', values: 0+0x20}
      - {series: 'up{job="not-podthaw",instance="a"}', values: 0+0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: PodthawNotScraped}
      - eval_time: 11m
        alertname: PodthawNotScraped
        exp_alerts:
          - exp_labels: {severity: warning, job: podthaw-system/podthaw}
            exp_annotations: {summary: "Prometheus cannot scrape 2 of podthaw's pods, so their alerts cannot fire. One is a. Its Targets page has the error. Run: kubectl podthaw status"}
          - exp_labels: {severity: warning, job: podthaw}
            exp_annotations: {summary: "Prometheus cannot scrape 1 of podthaw's pods, so their alerts cannot fire. One is a. Its Targets page has the error. Run: kubectl podthaw status"}
  - interval: 1m
    input_series:
      - {series: 'podthaw_pod_condition{namespace="shop",pod="db",condition="DiskFilling"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition_info{namespace="shop",pod="db",condition="DiskFilling",workload="Deployment/web",node="a",detail="it nears the pod''s ephemeral-storage limit"}', values: 1+0x20}
      - {series: 'podthaw_node_condition{node="diskfailing",condition="DiskFailing"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="diskfailing",condition="DiskFailing",detail="reason of DiskFailing"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="filesystemreadonly",condition="FilesystemReadOnly"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="filesystemreadonly",condition="FilesystemReadOnly",detail="reason of FilesystemReadOnly"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="kubeletunhealthy",condition="KubeletUnhealthy"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="kubeletunhealthy",condition="KubeletUnhealthy",detail="reason of KubeletUnhealthy"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="runtimeunhealthy",condition="RuntimeUnhealthy"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="runtimeunhealthy",condition="RuntimeUnhealthy",detail="reason of RuntimeUnhealthy"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="kerneloops",condition="KernelOops"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="kerneloops",condition="KernelOops",detail="reason of KernelOops"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="kernellockup",condition="KernelLockup"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="kernellockup",condition="KernelLockup",detail="reason of KernelLockup"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="hardwareerror",condition="HardwareError"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="hardwareerror",condition="HardwareError",detail="reason of HardwareError"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="netdevicestuck",condition="NetDeviceStuck"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="netdevicestuck",condition="NetDeviceStuck",detail="reason of NetDeviceStuck"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="interfacedown",condition="InterfaceDown"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="interfacedown",condition="InterfaceDown",detail="reason of InterfaceDown"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="neighbortablefull",condition="NeighborTableFull"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="neighbortablefull",condition="NeighborTableFull",detail="reason of NeighborTableFull"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="diskfilling",condition="DiskFilling"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="diskfilling",condition="DiskFilling",detail="reason of DiskFilling"}', values: _ 1+0x18}
      - {series: 'podthaw_node_seconds_to_limit{node="diskfilling",condition="DiskFilling"}', values: _ 600+0x18}
      - {series: 'podthaw_node_condition{node="inodesfilling",condition="InodesFilling"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="inodesfilling",condition="InodesFilling",detail="reason of InodesFilling"}', values: _ 1+0x18}
      - {series: 'podthaw_node_seconds_to_limit{node="inodesfilling",condition="InodesFilling"}', values: _ 600+0x18}
      - {series: 'podthaw_node_condition{node="lowmemory",condition="LowMemory"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="lowmemory",condition="LowMemory",detail="reason of LowMemory"}', values: _ 1+0x18}
      - {series: 'podthaw_node_seconds_to_limit{node="lowmemory",condition="LowMemory"}', values: _ 600+0x18}
      - {series: 'podthaw_node_condition{node="nearpidlimit",condition="NearPIDLimit"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="nearpidlimit",condition="NearPIDLimit",detail="reason of NearPIDLimit"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="nearfilehandlelimit",condition="NearFileHandleLimit"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="nearfilehandlelimit",condition="NearFileHandleLimit",detail="reason of NearFileHandleLimit"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="nearinotifylimit",condition="NearInotifyLimit"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="nearinotifylimit",condition="NearInotifyLimit",detail="reason of NearInotifyLimit"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="nearconntracklimit",condition="NearConntrackLimit"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="nearconntracklimit",condition="NearConntrackLimit",detail="reason of NearConntrackLimit"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="podaddressesleaked",condition="PodAddressesLeaked"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="podaddressesleaked",condition="PodAddressesLeaked",detail="reason of PodAddressesLeaked"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="taskshung",condition="TasksHung"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="taskshung",condition="TasksHung",detail="reason of TasksHung"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="cpucrowded",condition="CPUCrowded"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="cpucrowded",condition="CPUCrowded",detail="reason of CPUCrowded"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="clockoff",condition="ClockOff"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="clockoff",condition="ClockOff",detail="reason of ClockOff"}', values: _ 1+0x18}
      - {series: 'podthaw_node_condition{node="rebooted",condition="Rebooted"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition_info{node="rebooted",condition="Rebooted",detail="reason of Rebooted"}', values: _ 1+0x18}
    alert_rule_test:
      - eval_time: 1m
        alertname: PodDiskFilling
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: db}
            exp_annotations: {summary: "Pod shop/db is running out of disk space: it nears the pod's ephemeral-storage limit (Deployment/web on a). Run: kubectl podthaw describe pod/db -n shop"}
      - {eval_time: 0m, alertname: NodeDiskFailing}
      - eval_time: 1m
        alertname: NodeDiskFailing
        exp_alerts:
          - exp_labels: {severity: critical, node: diskfailing}
            exp_annotations: {summary: "A disk of diskfailing returns errors: reason of DiskFailing. Run: kubectl podthaw why node/diskfailing"}
      - {eval_time: 0m, alertname: NodeFilesystemReadOnly}
      - eval_time: 1m
        alertname: NodeFilesystemReadOnly
        exp_alerts:
          - exp_labels: {severity: critical, node: filesystemreadonly}
            exp_annotations: {summary: "A filesystem of filesystemreadonly has gone read-only: reason of FilesystemReadOnly. Run: kubectl podthaw why node/filesystemreadonly"}
      - {eval_time: 1m, alertname: NodeKubeletUnhealthy}
      - eval_time: 2m
        alertname: NodeKubeletUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, node: kubeletunhealthy}
            exp_annotations: {summary: "The kubelet on kubeletunhealthy does not work: reason of KubeletUnhealthy. Run: kubectl podthaw why node/kubeletunhealthy"}
      - {eval_time: 1m, alertname: NodeRuntimeUnhealthy}
      - eval_time: 2m
        alertname: NodeRuntimeUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, node: runtimeunhealthy}
            exp_annotations: {summary: "The container runtime on runtimeunhealthy does not work: reason of RuntimeUnhealthy. Run: kubectl podthaw why node/runtimeunhealthy"}
      - {eval_time: 0m, alertname: NodeKernelOops}
      - eval_time: 1m
        alertname: NodeKernelOops
        exp_alerts:
          - exp_labels: {severity: warning, node: kerneloops}
            exp_annotations: {summary: "The kernel of kerneloops has hit a bug: reason of KernelOops. Run: kubectl podthaw why node/kerneloops"}
      - {eval_time: 0m, alertname: NodeKernelLockup}
      - eval_time: 1m
        alertname: NodeKernelLockup
        exp_alerts:
          - exp_labels: {severity: warning, node: kernellockup}
            exp_annotations: {summary: "A CPU of kernellockup was stuck in the kernel: reason of KernelLockup. Run: kubectl podthaw why node/kernellockup"}
      - {eval_time: 0m, alertname: NodeHardwareError}
      - eval_time: 1m
        alertname: NodeHardwareError
        exp_alerts:
          - exp_labels: {severity: warning, node: hardwareerror}
            exp_annotations: {summary: "The hardware of hardwareerror reports errors: reason of HardwareError. Run: kubectl podthaw why node/hardwareerror"}
      - {eval_time: 2m, alertname: NodeNetDeviceStuck}
      - eval_time: 3m
        alertname: NodeNetDeviceStuck
        exp_alerts:
          - exp_labels: {severity: warning, node: netdevicestuck}
            exp_annotations: {summary: "The kernel of netdevicestuck cannot free a network device: reason of NetDeviceStuck. Run: kubectl podthaw why node/netdevicestuck"}
      - {eval_time: 2m, alertname: NodeInterfaceDown}
      - eval_time: 3m
        alertname: NodeInterfaceDown
        exp_alerts:
          - exp_labels: {severity: warning, node: interfacedown}
            exp_annotations: {summary: "A network interface of interfacedown is down, or does not send: reason of InterfaceDown. Run: kubectl podthaw why node/interfacedown"}
      - {eval_time: 0m, alertname: NodeNeighborTableFull}
      - eval_time: 1m
        alertname: NodeNeighborTableFull
        exp_alerts:
          - exp_labels: {severity: warning, node: neighbortablefull}
            exp_annotations: {summary: "The ARP or IPv6 neighbor table of neighbortablefull is full: reason of NeighborTableFull. Run: kubectl podthaw why node/neighbortablefull"}
      - {eval_time: 0m, alertname: NodeDiskFilling}
      - eval_time: 1m
        alertname: NodeDiskFilling
        exp_alerts:
          - exp_labels: {severity: warning, node: diskfilling}
            exp_annotations: {summary: "A disk of diskfilling is filling up: reason of DiskFilling. Time left: 10m 0s. Run: kubectl podthaw why node/diskfilling"}
      - {eval_time: 0m, alertname: NodeInodesFilling}
      - eval_time: 1m
        alertname: NodeInodesFilling
        exp_alerts:
          - exp_labels: {severity: warning, node: inodesfilling}
            exp_annotations: {summary: "A disk of inodesfilling is running out of inodes: reason of InodesFilling. Time left: 10m 0s. Run: kubectl podthaw why node/inodesfilling"}
      - {eval_time: 1m, alertname: NodeLowMemory}
      - eval_time: 2m
        alertname: NodeLowMemory
        exp_alerts:
          - exp_labels: {severity: warning, node: lowmemory}
            exp_annotations: {summary: "lowmemory is running out of memory: reason of LowMemory. Time left: 10m 0s. Run: kubectl podthaw why node/lowmemory"}
      - {eval_time: 0m, alertname: NodeNearPIDLimit}
      - eval_time: 1m
        alertname: NodeNearPIDLimit
        exp_alerts:
          - exp_labels: {severity: warning, node: nearpidlimit}
            exp_annotations: {summary: "nearpidlimit is running out of PIDs: reason of NearPIDLimit. Run: kubectl podthaw why node/nearpidlimit"}
      - {eval_time: 0m, alertname: NodeNearFileHandleLimit}
      - eval_time: 1m
        alertname: NodeNearFileHandleLimit
        exp_alerts:
          - exp_labels: {severity: warning, node: nearfilehandlelimit}
            exp_annotations: {summary: "nearfilehandlelimit is running out of file handles: reason of NearFileHandleLimit. Run: kubectl podthaw why node/nearfilehandlelimit"}
      - {eval_time: 2m, alertname: NodeNearInotifyLimit}
      - eval_time: 3m
        alertname: NodeNearInotifyLimit
        exp_alerts:
          - exp_labels: {severity: warning, node: nearinotifylimit}
            exp_annotations: {summary: "nearinotifylimit is running out of inotify instances or watches: reason of NearInotifyLimit. Run: kubectl podthaw why node/nearinotifylimit"}
      - {eval_time: 0m, alertname: NodeNearConntrackLimit}
      - eval_time: 1m
        alertname: NodeNearConntrackLimit
        exp_alerts:
          - exp_labels: {severity: warning, node: nearconntracklimit}
            exp_annotations: {summary: "The conntrack table of nearconntracklimit is nearly full: reason of NearConntrackLimit. Run: kubectl podthaw why node/nearconntracklimit"}
      - {eval_time: 5m, alertname: NodePodAddressesLeaked}
      - eval_time: 6m
        alertname: NodePodAddressesLeaked
        exp_alerts:
          - exp_labels: {severity: warning, node: podaddressesleaked}
            exp_annotations: {summary: "Pod addresses on podaddressesleaked are reserved for pods that are gone: reason of PodAddressesLeaked. Run: kubectl podthaw why node/podaddressesleaked"}
      - {eval_time: 0m, alertname: NodeTasksHung}
      - eval_time: 1m
        alertname: NodeTasksHung
        exp_alerts:
          - exp_labels: {severity: warning, node: taskshung}
            exp_annotations: {summary: "The kernel of taskshung reports tasks that hang: reason of TasksHung. Run: kubectl podthaw why node/taskshung"}
      - {eval_time: 15m, alertname: NodeCPUCrowded}
      - eval_time: 16m
        alertname: NodeCPUCrowded
        exp_alerts:
          - exp_labels: {severity: info, node: cpucrowded}
            exp_annotations: {summary: "The CPUs of cpucrowded are all busy, and pods wait for them: reason of CPUCrowded. Run: kubectl podthaw why node/cpucrowded"}
      - {eval_time: 5m, alertname: NodeClockOff}
      - eval_time: 6m
        alertname: NodeClockOff
        exp_alerts:
          - exp_labels: {severity: warning, node: clockoff}
            exp_annotations: {summary: "The clock of clockoff is off: reason of ClockOff. Run: kubectl podthaw why node/clockoff"}
      - {eval_time: 0m, alertname: NodeRebooted}
      - eval_time: 1m
        alertname: NodeRebooted
        exp_alerts:
          - exp_labels: {severity: info, node: rebooted}
            exp_annotations: {summary: "rebooted has restarted: reason of Rebooted. Run: kubectl podthaw why node/rebooted"}
  - interval: 1m
    input_series:
      - {series: 'podthaw_node_condition{condition="DiskFailing",node="blind"}', values: 1+0x5 stale}
      - {series: 'podthaw_node_condition{condition="DiskFailing",node="sick"}', values: 1+0x20}
      - {series: 'podthaw_node_condition{condition="DiskFailing",node="mended"}', values: 1+0x4 0 stale}
      - {series: 'podthaw_node_condition{condition="DiskFailing",node="gone"}', values: 1+0x5 stale}
      - {series: 'podthaw_sidecar_last_tick_age_seconds{node="blind"}', values: 1+0x20}
      - {series: 'podthaw_sidecar_last_tick_age_seconds{node="sick"}', values: 1+0x20}
      - {series: 'podthaw_sidecar_last_tick_age_seconds{node="mended"}', values: 1+0x20}
      - {series: 'podthaw_sidecar_last_tick_age_seconds{node="gone"}', values: 1+0x5 stale}
    alert_rule_test:
      - {eval_time: 7m, alertname: PodthawNodeCheckBlind}
      - eval_time: 10m
        alertname: PodthawNodeCheckBlind
        exp_alerts:
          - exp_labels: {severity: warning, node: blind, condition: DiskFailing}
            exp_annotations: {summary: "blind had DiskFailing, and may still: podthaw can no longer check it. Run: kubectl podthaw why node/blind"}
  # The first sample of a loop fires. Its cause changes, and its labels do not. It ends 15 minutes after the last crash.
  - interval: 1m
    input_series:
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Deployment/web",detail="container app exited by itself with code 1",node="a",instance="old"}', values: _ 3 3 stale}
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Deployment/web",detail="container app was OOM-killed at its memory limit of 32Mi",node="a",instance="old"}', values: _ _ _ 4+0x4 stale}
    alert_rule_test:
      - {eval_time: 0m, alertname: WorkloadCrashLooping}
      - eval_time: 1m
        alertname: WorkloadCrashLooping
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, workload: "Deployment/web"}
            exp_annotations: {summary: "Deployment/web in shop keeps crashing, at least 3 times so far. On a, container app exited by itself with code 1. Run: kubectl podthaw why Deployment/web -n shop --since 1h"}
      - eval_time: 3m
        alertname: WorkloadCrashLooping
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, workload: "Deployment/web"}
            exp_annotations: {summary: "Deployment/web in shop keeps crashing, at least 4 times so far. On a, container app was OOM-killed at its memory limit of 32Mi. Run: kubectl podthaw why Deployment/web -n shop --since 1h"}
      - eval_time: 16m
        alertname: WorkloadCrashLooping
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, workload: "Deployment/web"}
            exp_annotations: {summary: "Deployment/web in shop keeps crashing, at least 4 times so far. On a, container app was OOM-killed at its memory limit of 32Mi. Run: kubectl podthaw why Deployment/web -n shop --since 1h"}
      - {eval_time: 19m, alertname: WorkloadCrashLooping}
  # The sidecar is replaced, and counts from 1 again.
  - interval: 1m
    input_series:
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Deployment/web",detail="container app exited by itself with code 1",node="a",instance="old"}', values: 7 7 stale}
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Deployment/web",detail="container app exited by itself with code 1",node="a",instance="new"}', values: _x10 1+0x4 2+0x4 3+0x4 4+0x4 5+0x4 6+0x4}
    alert_rule_test:
      - eval_time: 9m
        alertname: WorkloadCrashLooping
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, workload: "Deployment/web"}
            exp_annotations: {summary: "Deployment/web in shop keeps crashing, at least 7 times so far. On a, container app exited by itself with code 1. Run: kubectl podthaw why Deployment/web -n shop --since 1h"}
      - eval_time: 14m
        alertname: WorkloadCrashLooping
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, workload: "Deployment/web"}
            exp_annotations: {summary: "Deployment/web in shop keeps crashing, at least 7 times so far. On a, container app exited by itself with code 1. Run: kubectl podthaw why Deployment/web -n shop --since 1h"}
      - eval_time: 33m
        alertname: WorkloadCrashLooping
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, workload: "Deployment/web"}
            exp_annotations: {summary: "Deployment/web in shop keeps crashing, at least 5 times so far. On a, container app exited by itself with code 1. Run: kubectl podthaw why Deployment/web -n shop --since 1h"}
  # Replicas that restart once or twice are quiet, as is a Job's second try. Three tries on two nodes are a loop.
  - interval: 1m
    input_series:
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Deployment/web",detail="container app exited by itself with code 1",node="a",instance="old"}', values: 2+0x4}
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Deployment/web",detail="container app exited by itself with code 1",node="b",instance="old"}', values: 1+0x4}
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Job/retried",detail="container app exited by itself with code 1",node="a",instance="old"}', values: 2+0x4}
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Job/import-*",detail="container app exited by itself with code 1",node="a",instance="old"}', values: 2+0x4}
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Job/import-*",detail="container app exited by itself with code 1",node="b",instance="old"}', values: 1+0x4}
      - {series: 'podthaw_workload_crashes{namespace="shop",workload="Rollout/api",detail="container app exited by itself with code 1",node="a",instance="old"}', values: 3+0x4}
    alert_rule_test:
      - eval_time: 3m
        alertname: WorkloadCrashLooping
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, workload: "Job/import-*"}
            exp_annotations: {summary: "Job/import-* in shop keeps crashing, at least 3 times so far. On a, container app exited by itself with code 1. Run: kubectl podthaw why -n shop --since 1h"}
          - exp_labels: {severity: warning, namespace: shop, workload: "Rollout/api"}
            exp_annotations: {summary: "Rollout/api in shop keeps crashing, at least 3 times so far. On a, container app exited by itself with code 1. Run: kubectl podthaw why -n shop --since 1h"}
  # One sample is enough, and the text outlives the series.
  - interval: 1m
    input_series:
      - {series: 'podthaw_workload_evicted_pods{namespace="shop",workload="Deployment/web",detail="the node ran short of memory",node="a",instance="old"}', values: _ 1 stale}
    alert_rule_test:
      - {eval_time: 0m, alertname: WorkloadEvicted}
      - eval_time: 1m
        alertname: WorkloadEvicted
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, workload: Deployment/web}
            exp_annotations: {summary: "The kubelet has evicted one or more pods of Deployment/web in shop. On a, the node ran short of memory. Run: kubectl podthaw why Deployment/web -n shop --since 1h"}
      - eval_time: 10m
        alertname: WorkloadEvicted
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, workload: Deployment/web}
            exp_annotations: {summary: "The kubelet has evicted one or more pods of Deployment/web in shop. On a, the node ran short of memory. Run: kubectl podthaw why Deployment/web -n shop --since 1h"}
      - {eval_time: 12m, alertname: WorkloadEvicted}
  # Each alert names the stuck pods of its own namespace and cause, with their nodes.
  - interval: 1m
    input_series:
      - {series: 'podthaw_stuck_pods{namespace="shop",phase="Stuck",cause="Frozen"}', values: 2+0x10}
      - {series: 'podthaw_stuck_pods{namespace="bank",phase="Stuck",cause="Frozen"}', values: 1+0x10}
      - {series: 'podthaw_stuck_pod_info{namespace="shop",pod="db-0",pod_node="a",node="operators",phase="Stuck",cause="Frozen",detail="its cgroup is frozen"}', values: 1+0x10}
      - {series: 'podthaw_stuck_pod_info{namespace="shop",pod="db-1",pod_node="b",node="operators",phase="Stuck",cause="Frozen",detail="its cgroup is frozen"}', values: 1+0x10}
      - {series: 'podthaw_stuck_pod_info{namespace="bank",pod="vault",pod_node="a",node="operators",phase="Stuck",cause="Frozen",detail="its cgroup is frozen"}', values: 1+0x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: PodStuckTerminating
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, cause: Frozen}
            exp_annotations: {summary: "2 pods in shop will not terminate (Frozen). db-0 on a: its cgroup is frozen. db-1 on b: its cgroup is frozen. Run: kubectl podthaw why -n shop"}
          - exp_labels: {severity: warning, namespace: bank, cause: Frozen}
            exp_annotations: {summary: "A pod in bank will not terminate (Frozen). vault on a: its cgroup is frozen. Run: kubectl podthaw why pod/vault -n bank"}
  # A job without honor_labels.
  - interval: 1m
    input_series:
      - {series: 'podthaw_pod_cpu_usage_seconds_total{job="podthaw",namespace="podthaw-system",exported_namespace="shop"}', values: 1+0x12}
      - {series: 'podthaw_pod_cpu_usage_seconds_total{job="right",namespace="shop"}', values: 1+0x12}
    alert_rule_test:
      - eval_time: 11m
        alertname: PodthawLabelsNotHonored
        exp_alerts:
          - exp_labels: {severity: warning, job: podthaw}
            exp_annotations: {summary: "The job podthaw renames the label namespace to exported_namespace, so podthaw's alerts name the wrong namespace and pod. Set honor_labels, or turn off the Prometheus resource's overrideHonorLabels. Run: kubectl podthaw why -A"}
