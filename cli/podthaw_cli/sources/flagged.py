"""The pods' figures, with what their own objects say is wrong. The objects are newer than any PodUsage."""

from msgspec.structs import replace

from podthaw.api.pods import Pod
from podthaw.api.record import Condition
from podthaw.api.usage import STUCK_TERMINATING, PodUsage
from podthaw.errors import UnusableInput
from podthaw.rules.usage.pod_state import state_conditions, with_states
from podthaw_cli.sources.records import NoSuchPod, unmeasured
from podthaw_cli.sources.source import Source

NOT_FLAGGED = "Pods that are stuck, crashing or not ready are not flagged here, since that takes the pods' objects."


def _stuck(conditions: list[Condition]) -> list[Condition]:
    return [condition for condition in conditions if condition.type == STUCK_TERMINATING]


def flagged(usage: PodUsage, pod: Pod, now: float | None) -> PodUsage:
    # Only the sidecar knows a stuckAfterSeconds that is shorter than the default.
    states = _stuck(usage.status.conditions) or state_conditions(pod, now)
    return replace(usage, status=with_states(usage.status, states))


def _unmeasured_but_shown(source: Source, in_any_phase: bool) -> list[Pod]:
    now = source.now()
    return [pod for pod in source.listed_pods or () if in_any_phase or _stuck(state_conditions(pod, now))]


def flagged_usages(source: Source, in_any_phase: bool = False) -> list[PodUsage]:
    """The running pods and the stuck ones, whose containers may have ended. `in_any_phase` adds all the others."""
    try:
        usages = source.usages()
    except UnusableInput as error:
        names_no_running_pod = isinstance(error, NoSuchPod) or source.is_saved
        if not (names_no_running_pod and _unmeasured_but_shown(source, in_any_phase)):
            raise
        usages = []
    measured = {usage.spec.pod_uid for usage in usages}
    usages += [unmeasured(p) for p in _unmeasured_but_shown(source, in_any_phase) if p.metadata.uid not in measured]
    now, pods = source.now(), {pod.metadata.uid: pod for pod in source.listed_pods or ()}
    return [flagged(usage, pod, now) if (pod := pods.get(usage.spec.pod_uid)) else usage for usage in usages]
