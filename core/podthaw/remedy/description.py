"""Describes a remedy for whoever approves it: what it does, what it destroys, and how to do the same by hand."""

from podthaw.api.stuck import Action, Harm, RemedyRecord
from podthaw.bundle.case import Case
from podthaw.node.services import AGENT_UNITS, Manager, daemon_of, holds_the_kubelet
from podthaw.remedy.bystanders import harm_of
from podthaw.remedy.catalog import ACTIONS, Component
from podthaw.remedy.commands import (
    adapt_by_hand,
    fill,
    from_a_pod,
    has_all_values,
    pod_placeholders,
    services_of,
    socket_of,
)
from podthaw.remedy.model import FrozenTarget, Remedy, ServiceTarget, UnmountTarget
from podthaw.text import clip, listing, printable

_UNCLEAN_CRIO = (
    "If crio does not stop in time, systemd kills it; from 1.31 it then checks its storage, and wipes all images and "
    "containers if it cannot repair it."
)


def _destroys(remedy: Remedy) -> str:
    """The catalog's sentence, and what this target adds to it."""
    sentences = [ACTIONS[remedy.action].destroys]
    if isinstance(remedy.target, ServiceTarget):
        if remedy.target.is_down:
            sentences = ["Nothing by itself, since it does not run."]
        if remedy.target.name in AGENT_UNITS:
            sentences.append("The kubelet and the runtime both restart with it.")
        elif not holds_the_kubelet(remedy.target.name):
            sentences.append("On some systems, such as OpenShift, the kubelet restarts with it.")
        sentences.append(
            "A restarted kubelet before 1.35 takes pods with a readiness probe out of their Services for a moment. "
            "It also kills pods whose node selector, affinity or tolerations no longer match; podthaw refuses if there is one."
        )
        if daemon_of(remedy.target.name) == "crio":
            sentences.append(_UNCLEAN_CRIO)
    elif remedy.action is Action.UNMOUNT and harm_of(remedy) is Harm.MOUNT_BROKEN:
        sentences.append(
            "The filesystem is shut down for every pod that shares it, and stays so after its server is back, "
            "until it is mounted anew and those pods are recreated."
        )
    elif remedy.action is Action.UNMOUNT and harm_of(remedy) is Harm.REQUESTS_FAILED:
        sentences.append("The pending reads and writes of every pod that shares the filesystem fail.")
    elif isinstance(remedy.target, FrozenTarget) and remedy.target.pod_uid:
        sentences.append("A signal that was sent meanwhile, as after a failed liveness probe, then takes effect.")
    if remedy.pending_kills:
        pids = listing(map(str, remedy.pending_kills), 5)
        sentences.append(f"PID {pids} has been sent SIGKILL already, and ends as soon as it can run.")
    return " ".join(sentences)


def _by_hand(case: Case, remedy: Remedy, values: dict[str, str]) -> str | None:
    entry = ACTIONS[remedy.action]
    if isinstance(entry.by_hand, str):
        usual = entry.by_hand
    else:
        assert isinstance(remedy.target, UnmountTarget)
        usual = entry.by_hand[remedy.target.method]
    command = adapt_by_hand(usual, remedy, case)
    values = values | {"endpoint": f"unix://{socket_of(case)}"}
    if command is None or not has_all_values(command, values):
        return None
    filled = fill(command, values, is_a_command=True)
    if entry.carried_out_by is Component.SIDECAR and services_of(case).manager == Manager.TALOS:
        return from_a_pod(filled, values["node"])
    return filled


def describe_remedy(case: Case, remedy: Remedy) -> RemedyRecord:
    # These find the pod's cgroups under either driver: systemd writes _ for each - of the UID.
    in_cgroups = {"uid_pattern": f"*pod{case.uid.replace('-', '?')}*", "uid_start": f"pod{case.uid[:8]}"}
    values = pod_placeholders(case) | remedy.target.placeholders | in_cgroups | {"target": remedy.target.name}
    return RemedyRecord(
        remedy.action,
        remedy.target.name,
        clip(printable(ACTIONS[remedy.action].summary.format_map(values)), 700),
        _destroys(remedy),
        remedy.affects or [],
        affects_unknown=remedy.affects is None,
        whole_node=remedy.whole_node,
        by_hand=_by_hand(case, remedy, values),
        id=remedy.id,
    )
