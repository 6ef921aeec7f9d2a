"""PIDs, file handles and inotify that a node runs out of."""

from collections.abc import Iterator, Sequence

from podthaw.api.node_health import NEAR_FILE_HANDLE_LIMIT, NEAR_INOTIFY_LIMIT, NEAR_PID_LIMIT, Culprit, NodeFinding
from podthaw.explain.node_health.holders import blamed, culprit_of, restart_step, who_holds
from podthaw.reading import Unread
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import ROOT, Counted, Holder, InotifyFacts, InotifyUser

_AT_LIMIT_SHARE = 0.99  # a count that is held at its limit dips below it between two failures


def _culprits(holders: Sequence[Holder], used: int, noun: str, scene: NodeScene) -> list[Culprit]:
    return [culprit_of(holder, f"{holder.amount:,} {noun}", scene) for holder in blamed(holders, used)]


def _step(holders: Sequence[Holder], used: int, remedy: str, scene: NodeScene) -> str:
    if named := blamed(holders, used):
        return f"If that is a leak, {restart_step(named[0], scene)}. Otherwise {remedy}."
    return f"To make room, {remedy}."


def _raise_sysctl(name: str, limit: int, factor: int = 2) -> str:
    return f"raise the limit on the node: `sysctl -w {name}={factor * limit}`"


def _counted(kind: str, facts: Counted, noun: str, harm: str, remedy: str, scene: NodeScene) -> NodeFinding:
    at_limit = facts.used >= _AT_LIMIT_SHARE * facts.limit
    subject = "The node's pods use" if facts.pods_only else "The node uses"
    return NodeFinding(
        kind,
        "AtLimit" if at_limit else "NearLimit",
        f"{subject} {facts.used:,} of the {facts.limit:,} {noun} that {facts.name} allows. "
        f"{who_holds(facts.holders, facts.used, scene)} {'So' if at_limit else 'At the limit,'} {harm}.",
        _step(facts.holders, facts.used, remedy, scene),
        likely=facts.is_rough,
        warning=not at_limit,
        culprits=_culprits(facts.holders, facts.used, noun, scene),
        whole_node=True,
    )


def pids(facts: Counted, scene: NodeScene) -> Iterator[NodeFinding]:
    if not facts.confirmed:
        return
    if facts.pods_only:
        harm, remedy = (
            "no pod can start a process or a thread",
            "reserve fewer PIDs in the kubelet's systemReserved and kubeReserved",
        )
    else:
        harm = "nothing on the node can start a process or a thread, not even the kubelet"
        remedy = f"raise the sysctl {facts.name} on the node"
    finding = _counted(NEAR_PID_LIMIT, facts, "PIDs", harm, remedy, scene)
    finding.next_step += " The kubelet's podPidsLimit keeps one pod from taking them all."
    yield finding


def file_handles(facts: Counted, scene: NodeScene) -> Iterator[NodeFinding]:
    if facts.confirmed:
        harm = 'only a privileged process can open a file or a socket, and others get "Too many open files in system"'
        remedy = _raise_sysctl(facts.name, facts.limit)
        yield _counted(NEAR_FILE_HANDLE_LIMIT, facts, "file handles", harm, remedy, scene)


def _inotify_finding(user: InotifyUser, complete: bool, scene: NodeScene) -> NodeFinding:
    noun = "watches" if user.of_watches else "instances"
    setting = f"fs.inotify.max_user_{noun}"
    name = "Root" if user.uid == ROOT else f"User ID {user.uid}"
    at_limit = user.refused or user.used >= user.limit
    if at_limit:
        summary = f"{name} has used up its {user.limit:,} inotify {noun} ({setting})."
    else:
        summary = f"{name} uses {user.used:,} of its {user.limit:,} inotify {noun} ({setting})."
    used = max(user.used, user.limit) if at_limit else user.used
    is_partial = user.refused and 2 * user.used < user.limit
    if is_partial:
        why = "the others may be outside the node, if that is a container" if complete else "the count ran out of time"
        summary += f" Only {user.used:,} were found in its processes; {why}."
    if not is_partial or blamed(user.holders, used):
        summary += f" {who_holds(user.holders, used, scene)}"
    error = "no space left on device" if user.of_watches else "too many open files"
    who = (
        "the kubelet, `kubectl logs -f` and pods that run as root" if user.uid == ROOT else "pods that run as that user"
    )
    summary += f' {"So" if at_limit else "At the limit,"} {who} fail to watch files, with "{error}".'
    culprits = _culprits(user.holders, used, f"inotify {noun}", scene)
    return NodeFinding(
        NEAR_INOTIFY_LIMIT,
        "AtLimit" if at_limit else "NearLimit",
        summary,
        _step(user.holders, used, _raise_sysctl(setting, user.limit, factor=4), scene),
        about=f"{noun} of user {user.uid}",
        likely=is_partial,
        warning=not at_limit,
        culprits=culprits,
        victims=[] if user.uid == ROOT else [scene.pod_name(uid) for uid in user.pod_uids],
        whole_node=user.uid == ROOT,
    )


def inotify(facts: InotifyFacts, scene: NodeScene) -> Iterator[NodeFinding | Unread]:
    for user in facts.near:
        yield _inotify_finding(user, facts.complete, scene)
    if not (facts.near or facts.complete):
        yield Unread(NEAR_INOTIFY_LIMIT, "the node's descriptors could not all be read in time")
