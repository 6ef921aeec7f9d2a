"""The cause words for nodes, for drains, and for pods that their node ended or refused."""

from podthaw.api.node_health import KUBELET_UNHEALTHY, RUNTIME_UNHEALTHY
from podthaw.explain.finding import CauseWord


class NodeCause(CauseWord):
    KUBELET_NOT_REPORTING = "KubeletNotReporting"
    KUBELET_IGNORES_PODS = "KubeletIgnoresPods"
    KUBELET_RESTARTING = "KubeletRestarting"
    NODES_UNREACHABLE = "NodesUnreachable"
    CONTAINER_RUNTIME_DOWN = "ContainerRuntimeDown"
    PLEG_UNHEALTHY = "PLEGUnhealthy"
    NETWORK_PLUGIN_NOT_READY = "NodeNetworkNotReady"
    SHUT_DOWN = "NodeShutDown"
    NOT_READY = "NodeNotReady"
    RECOVERED = "NodeWasNotReady"
    GONE = "NodeGone"
    DISK_PRESSURE = "NodeDiskPressure"
    MEMORY_PRESSURE = "NodeMemoryPressure"
    PID_PRESSURE = "NodePIDPressure"
    NETWORK_UNAVAILABLE = "NodeNetworkUnavailable"
    PROBLEM = "NodeProblem"
    NOT_INITIALIZED = "NodeNotInitialized"


# For `only_by`: what can keep a node from being Ready.
NOT_READY_CAUSES = (
    KUBELET_UNHEALTHY,
    RUNTIME_UNHEALTHY,
    NodeCause.KUBELET_NOT_REPORTING,
    NodeCause.KUBELET_RESTARTING,
    NodeCause.NODES_UNREACHABLE,
    NodeCause.CONTAINER_RUNTIME_DOWN,
    NodeCause.PLEG_UNHEALTHY,
    NodeCause.NETWORK_PLUGIN_NOT_READY,
    NodeCause.SHUT_DOWN,
    NodeCause.NOT_READY,
)


class DrainCause(CauseWord):
    BUDGET_ALLOWS_NO_EVICTION = "BudgetAllowsNoEviction"
    BUDGET_LACKS_HEALTHY_PODS = "BudgetLacksHealthyPods"
    BUDGET_CANNOT_COUNT = "BudgetCannotCount"
    BUDGETS_OVERLAP = "BudgetsOverlap"
    UNFINISHED = "DrainUnfinished"
    NEEDS_FLAGS = "DrainNeedsFlags"


class EvictionCause(CauseWord):
    OWN_USE = "EvictedForOwnUse"
    STORAGE_LIMIT = "EvictedOverStorageLimit"
    EMPTY_DIR_LIMIT = "EvictedOverEmptyDirLimit"
    BY_TAINT = "EvictedByTaint"
    EVICTED = "Evicted"
    PREEMPTED = "Preempted"
    DEADLINE = "PodDeadlineExceeded"
    REJECTED_NO_ROOM = "RejectedForLackOfRoom"
    REJECTED_WRONG_NODE = "RejectedOnWrongNode"
    REJECTED_DEVICE = "RejectedForDevice"
    REJECTED = "RejectedByKubelet"
