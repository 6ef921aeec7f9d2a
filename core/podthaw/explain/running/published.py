"""Turns the conditions that podthaw's sidecar has published for a pod into findings."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from podthaw.api import usage
from podthaw.api.record import Condition, parse_time
from podthaw.explain.finding import Finding
from podthaw.explain.pod_context import PodContext
from podthaw.explain.running.disks import DISK_STEPS
from podthaw.explain.running.hang_steps import RELEASE_COMMAND
from podthaw.explain.running.peers import SOCKET_CONDITIONS, NamedPeers
from podthaw.kube.pods import Pod, opted_out
from podthaw.text import printable
from podthaw.usage.oom import FOR_A_MEMORY_VOLUME, FOR_DIRTY_PAGES

# These keep a process from answering in time.
_SLOWING = (usage.FROZEN, usage.MEMORY_STALLED, usage.THROTTLED, usage.CPU_CONTENDED, usage.IO_STALLED)
# A pod that works well can have these conditions, or these reasons for one.
_HARMLESS_TYPES = (usage.THREAD_PINNED, usage.GPU_IDLE)
_EASING, _BURSTS = "Easing", "Bursts"

# The last sentence of a message, if it is advice: "… It uses all of that. Raise the limit."
_ADVICE = re.compile(r"(?:Raise|Restart|Mount|No request or limit helps|If it should be)\b")
_MEMORY_STEPS = (FOR_DIRTY_PAGES, FOR_A_MEMORY_VOLUME)
_INSPECT = "See what its processes do: `kubectl podthaw inspect {pod} -n {namespace}`."
_THAW = (
    "A backup or a checkpoint may be in progress, which a thaw destroys: `kubectl podthaw describe {pod} -n {namespace}` "
    f"says since when. If none is, thaw it with {RELEASE_COMMAND}, which keeps the pod."
)
_STEPS = {
    usage.FROZEN: "Find out who froze it, such as a checkpoint or a pause in the runtime, and have them thaw it. "
    "`kubectl podthaw describe {pod} -n {namespace}` says since when.",
    usage.OOM_KILLED: "Raise the memory limit, or make the process use less. "
    "`kubectl podthaw describe {pod} -n {namespace}` shows what held the memory.",
    usage.NEAR_MEMORY_LIMIT: "Raise the memory limit of {owner}, or free what holds the memory.",
    usage.MEMORY_GROWING: "Find the leak, and replace the pod before its memory runs out. A higher limit only buys time.",
    usage.MEMORY_STALLED: "See who uses the node's memory: `kubectl podthaw top -A --node {node}`. Move them, or this pod.",
    usage.DISK_FILLING: "`kubectl podthaw describe {pod} -n {namespace}` shows what its files take.",
    usage.NEAR_TASK_LIMIT: "Stop what piles up processes or threads, or raise the limit on PIDs.",
    usage.NEAR_PORT_LIMIT: "Make the client reuse a bounded pool of connections, and close those that it is done with. "
    "Replacing the pod frees the ports for now, and a wider sysctl net.ipv4.ip_local_port_range only buys time.",
    usage.LISTEN_OVERFLOW: "See why it does not accept: `kubectl podthaw inspect {pod} -n {namespace}`. If it is busy, add "
    "replicas or CPU. If it overflows only in bursts, raise the app's listen backlog, which net.core.somaxconn caps.",
    usage.PEER_UNANSWERED: "Check that the peer is up, and that no NetworkPolicy or firewall drops the packets.",
    usage.SOCKETS_LEAKING: "Find the code that does not close them, often an error path or a response body that is never "
    "closed. `kubectl podthaw inspect {pod} -n {namespace}` shows whether its threads hang instead. Replacing the pod frees them for now.",
    usage.IO_STALLED: "Move the pod or the disk's heaviest users to another node, or give it a faster disk.",
    usage.ZOMBIES_PILING: "Make the parent wait for its children, or start it under an init such as tini.",
}


def _conditions(context: PodContext) -> list[Condition]:
    """The gravest first."""
    status = context.bundle.usage.get(context.pod.metadata.uid)
    if status is None:
        return []
    return [c for c in status.conditions if c.status == "True" and c.type not in usage.POD_STATES]


def may_be_repaired(pod: Pod) -> bool:
    """Whether `podthaw release` acts on the running pod, as far as its own object tells."""
    return pod.deadline is None and not pod.mirror and not opted_out(pod.metadata.annotations)


def summary_and_step(context: PodContext, condition: Condition) -> tuple[str, str]:
    message = printable(condition.message) or usage.CONDITIONS.get(condition.type, "")
    if condition.type in SOCKET_CONDITIONS:
        peers = NamedPeers(context, condition)
        return peers.with_names(message), peers.step() or context.step(_STEPS[condition.type])
    if condition.type == usage.FROZEN and may_be_repaired(context.pod):
        return message, context.step(_THAW)
    if condition.type == usage.DISK_FILLING and condition.reason in DISK_STEPS:
        return message, context.step(DISK_STEPS[condition.reason])
    facts, _, last = message.rpartition(". ")
    if (
        facts and (last in _MEMORY_STEPS or _ADVICE.match(last)) and "`" not in last
    ):  # a process's name must not pass for a command
        return f"{facts}.", last
    return message, context.step(_STEPS.get(condition.type, _INSPECT))


def slowing_condition(context: PodContext, container: str) -> Condition | None:
    """The gravest condition that can explain why the container answers late, or starts slowly."""
    others = [f"ontainer {spec.name} " for spec in context.pod.spec.all_containers if spec.name != container]
    for condition in _conditions(context):
        if condition.type in _SLOWING and not any(other in condition.message for other in others):
            return condition
    return None


def oom_kill_in_words(context: PodContext) -> str:
    """What the sidecar saw of a recent OOM kill in the pod: the victim, the limit and the memory. Empty if nothing."""
    return next((printable(c.message) for c in _conditions(context) if c.type == usage.OOM_KILLED), "")


def without_memory_step(message: str) -> tuple[str, str | None]:
    """The facts of an OOM kill, and the step that its dirty pages or its memory emptyDir call for."""
    step = next((step for step in _MEMORY_STEPS if message.endswith(step)), None)
    return message.removesuffix(step or "").rstrip(), step


def _is_trouble(condition: Condition) -> bool:
    return condition.type not in _HARMLESS_TYPES and condition.reason not in (_EASING, _BURSTS)


def _since(condition: Condition) -> float | None:
    try:
        return parse_time(condition.last_transition_time)
    except ValueError:
        return None


def condition_finding(context: PodContext, condition: Condition, summary: str, step: str) -> Finding:
    if context.owner != context.subject:  # the figures and PIDs are those of this one pod
        summary = f"In pod {context.pod.metadata.name}: {summary}"
    finding = context.finding(printable(condition.type), summary, step)
    if condition.type in SOCKET_CONDITIONS and _is_trouble(condition):
        caused_by, only_by = NamedPeers(context, condition).to_follow()
        finding = replace(finding, caused_by=caused_by, only_by=only_by)
    return replace(finding, since=_since(condition), reason=condition.reason)


def _finding(context: PodContext, condition: Condition) -> Finding:
    return condition_finding(context, condition, *summary_and_step(context, condition))


def usage_conditions(context: PodContext) -> Iterator[Finding]:
    for condition in _conditions(context):
        if _is_trouble(condition) or context.bundle.asked_about == context.subject:
            yield _finding(context, condition)


def socket_findings(context: PodContext) -> list[Finding]:
    return [_finding(context, c) for c in _conditions(context) if c.type in SOCKET_CONDITIONS and _is_trouble(c)]
