"""Which remedies a finding leads to, and in what words."""

from podthaw.api.record import digest
from podthaw.api.stuck import Action, Diagnosis, Harm, Remedy
from podthaw.rules.actions.harm import harm_of
from podthaw.rules.actions.table import ACTIONS, ActionEntry, Program
from podthaw.rules.services import AGENT_UNITS, Manager, daemon_of, holds_the_kubelet
from podthaw.rules.stuck.case import Case, Finding, Offer
from podthaw.rules.stuck.platforms import adapt_by_hand, from_a_pod, services_of, socket_of
from podthaw.rules.stuck.steps import fill, fits
from podthaw.rules.text import clip, printable

# The values of an offer that decide what is done: a PID can be reused, and a path can be mounted anew.
_IDENTIFYING_VALUES = ("command", "how", "device")
_UNCLEAN_CRIO = (
    "If crio does not stop in time, systemd kills it; from 1.31 it then checks its storage, and wipes all images and "
    "containers if it cannot repair it."
)


def _applies(entry: ActionEntry, case: Case, uid: str, orphaned: bool) -> bool:
    if entry.action is Action.KILL_ORPHANS:
        return orphaned and "-" in uid  # a static pod's UID is a hash, and it needs no object
    if orphaned:
        return entry.target is None
    if case.pod is None:  # a recording without objects
        return entry.carried_out_by is Program.SIDECAR
    # Where a finalizer holds the pod, force deletion would do nothing.
    return not (case.pod.mirror or (entry.action is Action.FORCE_DELETE and case.pod.metadata.finalizers))


def offers_of(case: Case, diagnosis: Diagnosis, finding: Finding, uid: str, orphaned: bool) -> list[Offer]:
    """Least destructive first."""
    found, pids = [], " ".join(map(str, sorted({task.pid for task in case.live_tasks})))
    for entry in ACTIONS.values():
        if (
            diagnosis.cause in entry.causes
            and _applies(entry, case, uid, orphaned)
            and entry.proof.holds(case, diagnosis)
        ):
            named = [offer for offer in finding.offers if offer.action is entry.action]
            found += named or ([Offer(entry.action, uid, finding.values | {"pids": pids})] if entry.target else [])
    return found


def _id_of(offer: Offer) -> str:
    parts = [offer.action, offer.target, *(offer.values.get(name, "") for name in _IDENTIFYING_VALUES)]
    return digest(ascii([str(part) for part in parts]))


def _destroys(offer: Offer) -> str:
    """The table's sentence, and what this target adds to it."""
    sentences = [ACTIONS[offer.action].destroys]
    if offer.action is Action.RESTART_SERVICE:
        if offer.target in AGENT_UNITS:
            sentences.append("The kubelet and the runtime both restart with it.")
        elif not holds_the_kubelet(offer.target):
            sentences.append("On some systems, such as OpenShift, the kubelet restarts with it.")
        sentences.append(
            "A restarted kubelet before 1.35 takes pods with a readiness probe out of their Services for a moment. "
            "It also kills pods whose node selector or affinity no longer matches; podthaw refuses if there is one."
        )
        if daemon_of(offer.target) == "crio":
            sentences.append(_UNCLEAN_CRIO)
    elif offer.action is Action.UNMOUNT and harm_of(offer) is Harm.MOUNT_BROKEN:
        sentences.append(
            "The filesystem is shut down for every pod that shares it, and stays so after its server is back, "
            "until it is mounted anew and those pods are recreated."
        )
    elif offer.action is Action.UNMOUNT and harm_of(offer) is Harm.REQUESTS_FAILED:
        sentences.append("The pending reads and writes of every pod that shares the filesystem fail.")
    return " ".join(sentences)


def _by_hand(case: Case, offer: Offer, values: dict[str, str]) -> str | None:
    entry = ACTIONS[offer.action]
    if entry.by_hand is None:
        return None
    usual = entry.by_hand if isinstance(entry.by_hand, str) else entry.by_hand[values["how"]]
    command, values = adapt_by_hand(usual, offer, case), values | {"endpoint": f"unix://{socket_of(case)}"}
    if command is None or not fits(command, values):
        return None
    filled = fill(command, values, is_a_command=True)
    if entry.carried_out_by is Program.SIDECAR and services_of(case).manager == Manager.TALOS:
        return from_a_pod(filled, values["node"])
    return filled


def as_remedy(case: Case, offer: Offer, pod_values: dict[str, str]) -> Remedy:
    entry, uid = ACTIONS[offer.action], pod_values["uid"]
    in_cgroups = {
        "uid_pattern": f"*pod{uid.replace('-', '?')}*",
        "uid_start": f"pod{uid[:8]}",
    }  # systemd writes _ for -
    values = pod_values | offer.values | in_cgroups | {"target": offer.target}
    return Remedy(
        offer.action,
        offer.target,
        clip(printable(entry.remedy.format_map(values)), 700),
        _destroys(offer),
        offer.affects or [],
        affects_unknown=offer.affects is None,
        whole_node=offer.whole_node,
        by_hand=_by_hand(case, offer, values),
        id=_id_of(offer),
    )
