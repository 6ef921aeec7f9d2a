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
            exp_annotations: {summary: "No podthaw operator leads, or it is not scraped, so stuck pods go unnoticed. Run: podthaw status"}
  - interval: 1m
    input_series:
      - {series: 'podthaw_pod_condition{namespace="shop",pod="nearmemorylimit",condition="NearMemoryLimit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="memorygrowing",condition="MemoryGrowing"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="memorystalled",condition="MemoryStalled"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="tmpfsfull",condition="TmpfsFull"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="nearopenfileslimit",condition="NearOpenFilesLimit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="neartasklimit",condition="NearTaskLimit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="throttled",condition="Throttled"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="cpucontended",condition="CPUContended"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="iostalled",condition="IOStalled"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="zombiespiling",condition="ZombiesPiling"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="gpuidle",condition="GPUIdle"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="hung",condition="Hung"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="deadmount",condition="DeadMount"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="nearportlimit",condition="NearPortLimit"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="listenoverflow",condition="ListenOverflow"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="peerunanswered",condition="PeerUnanswered"}', values: 1+0x20}
      - {series: 'podthaw_pod_condition{namespace="shop",pod="socketsleaking",condition="SocketsLeaking"}', values: 1+0x20}
      # Killed before its first scrape, so its counter never rises.
      - {series: 'podthaw_pod_condition{namespace="shop",pod="job",condition="OOMKilled"}', values: 1+0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: PodNearMemoryLimit}
      - eval_time: 20m
        alertname: PodNearMemoryLimit
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: nearmemorylimit}
            exp_annotations: {summary: "A pod is near its memory limit. Run: podthaw describe -n shop nearmemorylimit"}
      - eval_time: 20m
        alertname: PodMemoryGrowing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: memorygrowing}
            exp_annotations: {summary: "A pod will run out of memory at this pace. Run: podthaw describe -n shop memorygrowing"}
      - {eval_time: 4m, alertname: PodMemoryStalled}
      - eval_time: 20m
        alertname: PodMemoryStalled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: memorystalled}
            exp_annotations: {summary: "A pod is stalled on memory. Run: podthaw describe -n shop memorystalled"}
      - {eval_time: 4m, alertname: PodTmpfsFull}
      - eval_time: 20m
        alertname: PodTmpfsFull
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: tmpfsfull}
            exp_annotations: {summary: "A pod has filled a tmpfs. Run: podthaw describe -n shop tmpfsfull"}
      - eval_time: 20m
        alertname: PodNearOpenFilesLimit
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: nearopenfileslimit}
            exp_annotations: {summary: "A pod is running out of file descriptors. Run: podthaw describe -n shop nearopenfileslimit"}
      - eval_time: 20m
        alertname: PodNearTaskLimit
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: neartasklimit}
            exp_annotations: {summary: "A pod is running out of PIDs. Run: podthaw describe -n shop neartasklimit"}
      - {eval_time: 4m, alertname: PodThrottled}
      - eval_time: 20m
        alertname: PodThrottled
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: throttled}
            exp_annotations: {summary: "A pod is held back by its CPU limit. Run: podthaw describe -n shop throttled"}
      - {eval_time: 4m, alertname: PodCPUContended}
      - eval_time: 20m
        alertname: PodCPUContended
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: cpucontended}
            exp_annotations: {summary: "A pod waits for a CPU. Run: podthaw describe -n shop cpucontended"}
      - {eval_time: 4m, alertname: PodIOStalled}
      - eval_time: 20m
        alertname: PodIOStalled
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: iostalled}
            exp_annotations: {summary: "A pod waits for a disk. Run: podthaw describe -n shop iostalled"}
      - {eval_time: 4m, alertname: PodZombiesPiling}
      - eval_time: 20m
        alertname: PodZombiesPiling
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: zombiespiling}
            exp_annotations: {summary: "A pod is piling up zombies. Run: podthaw describe -n shop zombiespiling"}
      - {eval_time: 4m, alertname: PodGPUIdle}
      - eval_time: 20m
        alertname: PodGPUIdle
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: gpuidle}
            exp_annotations: {summary: "A pod holds GPU memory and does no work. Run: podthaw describe -n shop gpuidle"}
      - eval_time: 1m
        alertname: PodHung
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: hung}
            exp_annotations: {summary: "A process waits for a filesystem or a device that hangs. Run: podthaw describe -n shop hung"}
      - eval_time: 1m
        alertname: PodDeadMount
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: deadmount}
            exp_annotations: {summary: "A mount of a pod no longer works. Run: podthaw describe -n shop deadmount"}
      - eval_time: 1m
        alertname: PodNearPortLimit
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: nearportlimit}
            exp_annotations: {summary: "A pod is running out of local ports. Run: podthaw describe -n shop nearportlimit"}
      - {eval_time: 4m, alertname: PodListenOverflow}
      - eval_time: 20m
        alertname: PodListenOverflow
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: listenoverflow}
            exp_annotations: {summary: "A pod drops connections, since its listen queue is full. Run: podthaw describe -n shop listenoverflow"}
      - {eval_time: 4m, alertname: PodPeerUnanswered}
      - eval_time: 20m
        alertname: PodPeerUnanswered
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: peerunanswered}
            exp_annotations: {summary: "A pod gets no answer from a peer or a DNS server. Run: podthaw describe -n shop peerunanswered"}
      - {eval_time: 4m, alertname: PodSocketsLeaking}
      - eval_time: 20m
        alertname: PodSocketsLeaking
        exp_alerts:
          - exp_labels: {severity: info, namespace: shop, pod: socketsleaking}
            exp_annotations: {summary: "A pod does not close its connections. Run: podthaw describe -n shop socketsleaking"}
      - eval_time: 1m
        alertname: PodOOMKilled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: job}
            exp_annotations: {summary: "A process was OOM-killed. Run: podthaw snapshots -n shop job"}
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
            exp_annotations: {summary: "Prometheus cannot scrape 2 of podthaw's pods, so their alerts cannot fire. Its Targets page has the error."}
          - exp_labels: {severity: warning, job: podthaw}
            exp_annotations: {summary: "Prometheus cannot scrape 1 of podthaw's pods, so their alerts cannot fire. Its Targets page has the error."}
  - interval: 1m
    input_series:
      - {series: 'podthaw_pod_condition{namespace="shop",pod="db",condition="DiskFilling"}', values: 1+0x20}
      - {series: 'podthaw_node_condition{node="diskfailing",condition="DiskFailing"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="filesystemreadonly",condition="FilesystemReadOnly"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="kubeletunhealthy",condition="KubeletUnhealthy"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="runtimeunhealthy",condition="RuntimeUnhealthy"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="kerneloops",condition="KernelOops"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="kernellockup",condition="KernelLockup"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="hardwareerror",condition="HardwareError"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="netdevicestuck",condition="NetDeviceStuck"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="interfacedown",condition="InterfaceDown"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="neighbortablefull",condition="NeighborTableFull"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="diskfilling",condition="DiskFilling"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="inodesfilling",condition="InodesFilling"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="lowmemory",condition="LowMemory"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="nearpidlimit",condition="NearPIDLimit"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="nearfilehandlelimit",condition="NearFileHandleLimit"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="nearinotifylimit",condition="NearInotifyLimit"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="nearconntracklimit",condition="NearConntrackLimit"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="podaddressesleaked",condition="PodAddressesLeaked"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="taskshung",condition="TasksHung"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="cpucrowded",condition="CPUCrowded"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="clockoff",condition="ClockOff"}', values: 0 1+0x18 0}
      - {series: 'podthaw_node_condition{node="rebooted",condition="Rebooted"}', values: 0 1+0x18 0}
    alert_rule_test:
      - eval_time: 1m
        alertname: PodDiskFilling
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, pod: db}
            exp_annotations: {summary: "A pod is running out of disk space. Run: podthaw describe -n shop db"}
      - {eval_time: 0m, alertname: NodeDiskFailing}
      - eval_time: 1m
        alertname: NodeDiskFailing
        exp_alerts:
          - exp_labels: {severity: critical, node: diskfailing}
            exp_annotations: {summary: "A disk of diskfailing returns errors. Run: podthaw why node/diskfailing"}
      - {eval_time: 0m, alertname: NodeFilesystemReadOnly}
      - eval_time: 1m
        alertname: NodeFilesystemReadOnly
        exp_alerts:
          - exp_labels: {severity: critical, node: filesystemreadonly}
            exp_annotations: {summary: "A filesystem of filesystemreadonly has gone read-only. Run: podthaw why node/filesystemreadonly"}
      - {eval_time: 1m, alertname: NodeKubeletUnhealthy}
      - eval_time: 2m
        alertname: NodeKubeletUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, node: kubeletunhealthy}
            exp_annotations: {summary: "The kubelet on kubeletunhealthy does not work. Run: podthaw why node/kubeletunhealthy"}
      - {eval_time: 1m, alertname: NodeRuntimeUnhealthy}
      - eval_time: 2m
        alertname: NodeRuntimeUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, node: runtimeunhealthy}
            exp_annotations: {summary: "The container runtime on runtimeunhealthy does not work. Run: podthaw why node/runtimeunhealthy"}
      - {eval_time: 0m, alertname: NodeKernelOops}
      - eval_time: 1m
        alertname: NodeKernelOops
        exp_alerts:
          - exp_labels: {severity: warning, node: kerneloops}
            exp_annotations: {summary: "The kernel of kerneloops has hit a bug. Run: podthaw why node/kerneloops"}
      - {eval_time: 0m, alertname: NodeKernelLockup}
      - eval_time: 1m
        alertname: NodeKernelLockup
        exp_alerts:
          - exp_labels: {severity: warning, node: kernellockup}
            exp_annotations: {summary: "A CPU of kernellockup was stuck in the kernel. Run: podthaw why node/kernellockup"}
      - {eval_time: 0m, alertname: NodeHardwareError}
      - eval_time: 1m
        alertname: NodeHardwareError
        exp_alerts:
          - exp_labels: {severity: warning, node: hardwareerror}
            exp_annotations: {summary: "The hardware of hardwareerror reports errors. Run: podthaw why node/hardwareerror"}
      - {eval_time: 2m, alertname: NodeNetDeviceStuck}
      - eval_time: 3m
        alertname: NodeNetDeviceStuck
        exp_alerts:
          - exp_labels: {severity: warning, node: netdevicestuck}
            exp_annotations: {summary: "The kernel of netdevicestuck cannot free a network device. Run: podthaw why node/netdevicestuck"}
      - {eval_time: 2m, alertname: NodeInterfaceDown}
      - eval_time: 3m
        alertname: NodeInterfaceDown
        exp_alerts:
          - exp_labels: {severity: warning, node: interfacedown}
            exp_annotations: {summary: "A network interface of interfacedown is down, or does not send. Run: podthaw why node/interfacedown"}
      - {eval_time: 0m, alertname: NodeNeighborTableFull}
      - eval_time: 1m
        alertname: NodeNeighborTableFull
        exp_alerts:
          - exp_labels: {severity: warning, node: neighbortablefull}
            exp_annotations: {summary: "The ARP or IPv6 neighbor table of neighbortablefull is full. Run: podthaw why node/neighbortablefull"}
      - {eval_time: 0m, alertname: NodeDiskFilling}
      - eval_time: 1m
        alertname: NodeDiskFilling
        exp_alerts:
          - exp_labels: {severity: warning, node: diskfilling}
            exp_annotations: {summary: "A disk of diskfilling is filling up. Run: podthaw why node/diskfilling"}
      - {eval_time: 0m, alertname: NodeInodesFilling}
      - eval_time: 1m
        alertname: NodeInodesFilling
        exp_alerts:
          - exp_labels: {severity: warning, node: inodesfilling}
            exp_annotations: {summary: "A disk of inodesfilling is running out of inodes. Run: podthaw why node/inodesfilling"}
      - {eval_time: 1m, alertname: NodeLowMemory}
      - eval_time: 2m
        alertname: NodeLowMemory
        exp_alerts:
          - exp_labels: {severity: warning, node: lowmemory}
            exp_annotations: {summary: "lowmemory is running out of memory. Run: podthaw why node/lowmemory"}
      - {eval_time: 0m, alertname: NodeNearPIDLimit}
      - eval_time: 1m
        alertname: NodeNearPIDLimit
        exp_alerts:
          - exp_labels: {severity: warning, node: nearpidlimit}
            exp_annotations: {summary: "nearpidlimit is running out of PIDs. Run: podthaw why node/nearpidlimit"}
      - {eval_time: 0m, alertname: NodeNearFileHandleLimit}
      - eval_time: 1m
        alertname: NodeNearFileHandleLimit
        exp_alerts:
          - exp_labels: {severity: warning, node: nearfilehandlelimit}
            exp_annotations: {summary: "nearfilehandlelimit is running out of file handles. Run: podthaw why node/nearfilehandlelimit"}
      - {eval_time: 2m, alertname: NodeNearInotifyLimit}
      - eval_time: 3m
        alertname: NodeNearInotifyLimit
        exp_alerts:
          - exp_labels: {severity: warning, node: nearinotifylimit}
            exp_annotations: {summary: "nearinotifylimit is running out of inotify instances or watches. Run: podthaw why node/nearinotifylimit"}
      - {eval_time: 0m, alertname: NodeNearConntrackLimit}
      - eval_time: 1m
        alertname: NodeNearConntrackLimit
        exp_alerts:
          - exp_labels: {severity: warning, node: nearconntracklimit}
            exp_annotations: {summary: "The conntrack table of nearconntracklimit is nearly full. Run: podthaw why node/nearconntracklimit"}
      - {eval_time: 5m, alertname: NodePodAddressesLeaked}
      - eval_time: 6m
        alertname: NodePodAddressesLeaked
        exp_alerts:
          - exp_labels: {severity: warning, node: podaddressesleaked}
            exp_annotations: {summary: "Pod addresses on podaddressesleaked are reserved for pods that are gone. Run: podthaw why node/podaddressesleaked"}
      - {eval_time: 0m, alertname: NodeTasksHung}
      - eval_time: 1m
        alertname: NodeTasksHung
        exp_alerts:
          - exp_labels: {severity: warning, node: taskshung}
            exp_annotations: {summary: "The kernel of taskshung reports tasks that hang. Run: podthaw why node/taskshung"}
      - {eval_time: 15m, alertname: NodeCPUCrowded}
      - eval_time: 16m
        alertname: NodeCPUCrowded
        exp_alerts:
          - exp_labels: {severity: info, node: cpucrowded}
            exp_annotations: {summary: "The CPUs of cpucrowded are all busy, and pods wait for them. Run: podthaw why node/cpucrowded"}
      - {eval_time: 5m, alertname: NodeClockOff}
      - eval_time: 6m
        alertname: NodeClockOff
        exp_alerts:
          - exp_labels: {severity: warning, node: clockoff}
            exp_annotations: {summary: "The clock of clockoff is off. Run: podthaw why node/clockoff"}
      - {eval_time: 0m, alertname: NodeRebooted}
      - eval_time: 1m
        alertname: NodeRebooted
        exp_alerts:
          - exp_labels: {severity: info, node: rebooted}
            exp_annotations: {summary: "rebooted has restarted. Run: podthaw why node/rebooted"}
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
            exp_annotations: {summary: "blind had DiskFailing, and may still: podthaw can no longer check it. Run: podthaw why node/blind"}
