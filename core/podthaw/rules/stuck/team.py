"""The diagnosis as the pod's own namespace may read it.

It is built from an allow-list, and nothing is scrubbed. Enum values of the full diagnosis choose fixed sentences, and
`_own_names` is the only source of names for them. So a new detail in a summary, a quote or a remedy cannot reach a tenant.
"""

import re

from podthaw.api.findings import Blocked
from podthaw.api.kinds import CLAIM, NAMESPACES, STATEFUL_SET
from podthaw.api.stuck import Cause, Diagnosis, Safety, StuckSpec, TaskEvidence
from podthaw.api.usage import TeamDiagnosis
from podthaw.rules.stuck import team_words
from podthaw.rules.stuck.case import Case, Finding, NodeState, name_processes
from podthaw.rules.stuck.causes.blocked_io import known_wait
from podthaw.rules.stuck.causes.finalizer import owner_of, removal_patch
from podthaw.rules.stuck.causes.table import RULES
from podthaw.rules.stuck.causes.unknown import unknown
from podthaw.rules.stuck.steps import fill
from podthaw.rules.stuck.team_words import Words
from podthaw.rules.text import clip, listing, printable
from podthaw.rules.waits import WAITS

_NODE_WIDE = (Cause.NODE_UNREACHABLE, Cause.RUNTIME_DOWN, Cause.NODE_OVERLOADED)
_SERVICE_ACCOUNT = "system:serviceaccount:"
_SHOW_THE_REST = "With their rights, `kubectl podthaw why {pod} -n {namespace}` gives the details and the remedy."
# /var/lib/kubelet/pods/UID/volumes/kubernetes.io~csi/NAME/mount, or .../pods/UID/volume-subpaths/NAME/app/0
_VOLUME_FOLDER = re.compile(r"/pods/([^/]+)/(?:volumes/[^/]+|volumeDevices/[^/]+|volume-subpaths)/([^/]+)")


def requester_for(namespace: str | None, user: str | None) -> str | None:
    """The user's name as that namespace may see it. A service account's holds the name of its own namespace."""
    if user and user.startswith(_SERVICE_ACCOUNT) and not user.startswith(f"{_SERVICE_ACCOUNT}{namespace}:"):
        return "a service account of another namespace"
    return user


def _words(case: Case, cause: str, finding: Finding, namespace: str | None) -> Words:
    if finding.step == "HeldByPod" and finding.values.get("other_namespace") == namespace:
        return team_words.HELD_BY_OWN_POD
    if cause == Cause.UNKNOWN:
        if case.pod is None:
            return team_words.ORPHANED
        if case.pod.mirror:
            return team_words.MIRROR
        if (case.overdue_seconds or 0) < 0:
            return team_words.IN_GRACE_PERIOD
    return team_words.BY_STEP.get(finding.step) or team_words.BY_CAUSE.get(Cause(cause), team_words.OTHER)


def _tasks_at_fault(case: Case, cause: str) -> list[TaskEvidence]:
    tasks = []
    if cause == Cause.BLOCKED_IO:
        tasks = [task for task in case.tasks if task.steady and (task.state == "D" or known_wait(case, task))]
    elif cause == Cause.TRACED:
        tasks = [task for task in case.tasks if task.state == "t" or task.tracer]
    elif cause == Cause.CORE_DUMP:
        tasks = [task for task in case.tasks if task.core_dumping]
    elif cause in (Cause.STARVED, Cause.STUCK_IN_KERNEL):
        tasks = [task for task in case.live_tasks if task.kill_pending]
    return tasks or case.live_tasks or case.tasks


def _volume(case: Case, finding: Finding) -> str:
    """Named only if its folder lies in the pod's own."""
    match = _VOLUME_FOLDER.search(finding.blocker)
    if match and case.pod and match[1] == case.pod.cgroup_uid:
        return f"the volume {match[2]}"
    return "one of its filesystems"


def _unseen(case: Case) -> str:
    if case.evidence:
        return ""
    node_state = ", and the node's state could not be read" if case.node is NodeState.UNKNOWN else ""
    return f"; there is no fresh evidence from the node{node_state}"


def _own_names(case: Case, cause: str, finding: Finding, spec: StuckSpec) -> dict[str, str]:
    """Every value that a sentence can hold. A finding's value is taken only if the pod's own object has it too."""
    pod = case.pod
    finalizers = pod.metadata.finalizers if pod else []
    containers = {status.name for status in pod.statuses} if pod else set()
    container, _, hook = finding.blocker.partition("/")
    container = container if container in containers else ""
    holder_is_own = finding.values.get("other_namespace") == spec.namespace
    waits = {wait.blocker: wait.waiting_for for wait in WAITS}
    return {
        "pod": spec.pod_name,
        "namespace": spec.namespace or "",
        "node": spec.node_name or "",
        "processes": name_processes(_tasks_at_fault(case, cause)) or "its processes",
        "container": container,
        "hook": f"{hook} hook of container {container}" if container and hook in ("preStop", "postStart") else "hook",
        "volume": _volume(case, finding),
        "holder": finding.values.get("other_pod", "") if holder_is_own else "",
        "wait": waits.get(finding.blocker, "a filesystem"),
        "finalizers": listing(f"the finalizer {name} (usually removed by {owner_of(name)})" for name in finalizers),
        "patch": removal_patch(finalizers[0]) if finalizers else "",
        "unseen": _unseen(case),
    }


def _next_step(case: Case, words: Words, names: dict[str, str], podthaw_will_act: bool) -> str:
    own_step = "Wait: podthaw will try to release it." if podthaw_will_act else words.own_step
    sentences = [fill(own_step, names)] if own_step else []
    if words.ask:
        lead = "If it stays, ask" if own_step else "Ask"
        sentences += [f"{lead} a cluster administrator to {words.ask.format_map(names)}.", fill(_SHOW_THE_REST, names)]
    if claims := [claim.name for claim in case.facts.deleted_claims]:
        sentences.append(f"The claim {listing(claims)} may be deleted with the pod, and its data with it.")
    return " ".join(sentences)


def _reason(case: Case, verdict: str) -> str:
    if verdict == Safety.REFUSED:
        return "It will not help: a forced delete passes through the same admission."
    if verdict == Safety.SAFE:
        reason = "Nothing of the pod is left on the node." if case.evidence else "The pod was never scheduled."
    elif case.evidence is None:
        reason = "There is no fresh evidence from the node, so the pod's processes may still run."
    elif verdict != Safety.UNSAFE:
        reason = "podthaw cannot rule out that something of the pod is left on the node."
    elif case.evidence.task_count != 0 and not case.no_task_left:
        reason = "Processes of the pod are still on the node, and a replacement could start beside them."
    else:
        reason = "The node still holds the pod's sandbox, mounts or devices, which a replacement could collide with."
    if case.pod and case.pod.metadata.finalizers:
        reason += " Force deletion will not remove the pod while it has a finalizer."
    return reason


def _is_own(blocked: Blocked, namespace: str | None) -> bool:
    if blocked.kind == NAMESPACES.name:
        return blocked.name == namespace
    return blocked.kind in (CLAIM.name, STATEFUL_SET.name) and blocked.namespace == namespace


def _group(case: Case, cause: str, node: str | None) -> str | None:
    if cause == Cause.FINALIZER and case.pod:
        return f"{cause}: {case.pod.metadata.finalizers[0]}"
    return f"{cause}: {node}" if cause in _NODE_WIDE else None


def for_the_team(case: Case, diagnosis: Diagnosis, spec: StuckSpec, podthaw_will_act: bool = False) -> TeamDiagnosis:
    """`diagnosis` must be that of `case`."""
    cause, rule = diagnosis.cause, RULES.get(Cause(diagnosis.cause))
    finding = (rule(case) if rule else None) or unknown(case, orphaned=case.pod is None)
    words, names = _words(case, cause, finding, spec.namespace), _own_names(case, cause, finding, spec)
    return TeamDiagnosis(
        cause=cause,
        summary=clip(printable(words.summary.format_map(names)), 1000),
        force_delete=diagnosis.force_delete,
        force_delete_reason=_reason(case, diagnosis.force_delete),
        next_step=_next_step(case, words, names, podthaw_will_act),
        stage=diagnosis.stage,
        group=_group(case, cause, spec.node_name),
        other_causes=diagnosis.other_causes,
        blocks=[blocked for blocked in diagnosis.blocks if _is_own(blocked, spec.namespace)],
        evidence_sampled_at=case.evidence.sampled_at if case.evidence else None,
    )
