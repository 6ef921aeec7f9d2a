"""The cause words for a container's end."""

from podthaw.explain.finding import CauseWord


class ExitCause(CauseWord):
    OOM_KILLED = "OOMKilled"
    OOM_KILLED_BY_NODE = "OOMKilledWithoutLimit"
    COMPLETES = "ExitsWithSuccess"
    KILLED = "KilledBySignal"
    FAULT = "ProgramFault"
    LOST = "ContainerLost"
    FAILS = "ExitsWithError"
    # Only the node's record tells these.
    NODE_OUT_OF_MEMORY = "OOMKilledForNodeMemory"
    KILLED_BY_PROCESS = "KilledByProcess"
    KILLED_BY_PROBE = "KilledByProbe"
    GRACE_PERIOD = "KilledAfterGracePeriod"
    NODE_RESTARTED = "EndedByNodeRestart"
