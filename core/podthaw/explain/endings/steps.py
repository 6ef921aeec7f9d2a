"""What to do about an ending.

A step is a template with {pod}, {namespace}, {node}, {owner} and {container}. It has no text of the pod's own.
"""

from podthaw.api.ending import EndedBy, EndingReason
from podthaw.api.usage import UsageStatus
from podthaw.explain.endings.shutdown import shutdown_in_words
from podthaw.explain.probes.node_view import probe_step
from podthaw.kube.pods import ContainerStatus
from podthaw.usage.oom import FOR_A_MEMORY_VOLUME, oom_step

_LOG = ": `kubectl logs {pod} -n {namespace} -c {container}`"
_PREVIOUS_LOG = ": `kubectl logs {pod} -n {namespace} -c {container} --previous`"
_LOST_LOG = " in your log store, since a node keeps only the last runs of pods that still exist"
_LIMIT_THE_VOLUME = "Give the memory emptyDir a sizeLimit well below the memory limit."
_NODE = "`kubectl describe node {node}`"
_RAISE_MEMORY = "If it outgrows that too, look for a leak, or a heap setting above the limit."

_BY_REASON: dict[str | None, str] = {
    EndingReason.COMPLETED: "Give it a command that stays in the foreground, and does not daemonize. If it is meant to finish, run it as a Job.",
    EndingReason.ABORT: f"A program says why before it aborts, so read its last output{_LOG}.",
    EndingReason.BUS_ERROR: "See whether /dev/shm or the disk of a mapped file is full, or whether such a file was cut short.",
    EndingReason.ILLEGAL_INSTRUCTION: "Use a build that suits the CPU of {node}, or keep {owner} to nodes that have the instructions it needs.",
    EndingReason.FORBIDDEN_SYSCALL: "Find the system call in the audit log of {node}, and allow it in the seccomp profile of {owner}, or avoid it.",
    EndingReason.POD_LIMIT: f"Raise the memory limits in {{owner}}. An emptyDir in memory counts too. {_RAISE_MEMORY}",
    EndingReason.NODE_MEMORY: f"Set a memory request in {{owner}} that covers what it uses, and a limit. See what else fills the node: {_NODE}.",
    EndingReason.NODE_PRESSURE: f"Pods that use more than they request are evicted first, so raise the request in {{owner}} to what it uses. See what fills the node: {_NODE}.",
    EndingReason.STORAGE_LIMIT: "Raise that limit in {owner}, or have the program clean up what it writes. Data that must grow belongs on a PersistentVolumeClaim.",
    EndingReason.EVICTION_API: "The audit log names who evicted it. A PodDisruptionBudget limits how many pods go at once.",
    EndingReason.TAINT: f"See who tainted the node and why: {_NODE}. If the pod should stay there, give {{owner}} a toleration.",
    EndingReason.POD_GC: "The cloud provider or the autoscaler of {node} knows why it went.",
    EndingReason.FROM_CONTAINER: "Look in its entrypoint, its exec probes and its own watchdog for what sends that signal, or for a `kubectl exec` at that time.",
    EndingReason.FROM_POD: "The pod shares its process namespace. Find out why the other container sends that signal.",
    EndingReason.FROM_OTHER_POD: "Only a pod with hostPID can send that signal, such as a security agent or a chaos tool. Ask who runs one on {node}.",
    EndingReason.FROM_NODE: "Ask who runs that process on {node}. The node's journal shows what its unit or login session did at that time.",
    EndingReason.THROUGH_RUNTIME: "Look in the journal of {node} for who asked the runtime: crictl, ctr, an agent, or the kubelet.",
    EndingReason.POST_START_HOOK: "Fix the postStart hook of container {container} in {owner}. The pod's FailedPostStartHook Event has its error.",
    EndingReason.SANDBOX_CHANGED: "Look in the journal of {node} for why the pause container or the pod's network went away.",
    EndingReason.CONTAINER_LOST: "Look in the journal of {node} for a restart of the container runtime, or a shim that died.",
    EndingReason.STOPPED_BY_KUBELET: "Look in the kubelet's journal on {node} for why it ended the pod.",
    EndingReason.NOT_TRACED: f"Read its last output{_LOG}. The sidecar on {{node}} names the sender only while it runs and can trace signals.",
    EndingReason.NO_SENDER: "Look in the kernel log of {node} for an OOM kill, and at the program's resource limits, such as its CPU time.",
}
_BY_ENDER: dict[str, str] = {
    EndedBy.FAULT: f"It is a bug in the program or a native library. Try another version of the image, and read its last output{_LOG}.",
    EndedBy.OOM_KILLER: f"Raise the memory limit of container {{container}} in {{owner}}. {_RAISE_MEMORY}",
    EndedBy.EVICTION: f"See what the node was short of: {_NODE}.",
    EndedBy.PREEMPTION: "If it must not give way, give {owner} a higher PriorityClass. Otherwise add room to the cluster.",
    EndedBy.DEADLINE: "Raise or remove activeDeadlineSeconds in the pod template of {owner}, or find why it takes that long.",
    EndedBy.GRACE_PERIOD: "Make it exit on SIGTERM, or raise terminationGracePeriodSeconds in {owner} if it needs the time.",
    EndedBy.NODE_RESTART: "If that was not planned, see why {node} stopped: a spot instance, an update, a kernel panic or the power.",
}


def _literal(text: str) -> str:
    """Another module's step can hold a process's name, which must not become a placeholder or a command."""
    return text.replace("{", "(").replace("}", ")")


def _step(status: UsageStatus) -> str:
    ending = status.ending
    if ending is None:
        return ""
    if ending.by in (EndedBy.LIVENESS_PROBE, EndedBy.STARTUP_PROBE):
        return probe_step(ending.reason)
    if ending.by == EndedBy.GRACE_PERIOD and ending.shutdown and ending.shutdown.reason:
        return _literal(shutdown_in_words(ending.shutdown)[1]) or _BY_ENDER[ending.by]
    if ending.by == EndedBy.OOM_KILLER and status.oom and (step := oom_step(status.oom)):
        return step
    return _BY_REASON.get(ending.reason) or _BY_ENDER.get(ending.by) or f"Read its last output{_LOG}."


def ending_step(status: UsageStatus, container: ContainerStatus | None = None) -> str:
    """The template of the next step. `container` is given if its pod still exists, and that ending is its last."""
    step = _step(status)
    if container is None:
        return step.replace(_LOG, _LOST_LOG).replace(FOR_A_MEMORY_VOLUME, _LIMIT_THE_VOLUME)
    return step if container.state.terminated else step.replace(_LOG, _PREVIOUS_LOG)
