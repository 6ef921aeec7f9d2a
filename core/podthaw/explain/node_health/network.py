"""Tracked connections and pod addresses that a node runs out of."""

import shlex
from collections.abc import Iterator

from podthaw.api.node_health import NEAR_CONNTRACK_LIMIT, POD_ADDRESSES_LEAKED, Culprit, NodeFinding
from podthaw.explain.node_health.holders import pod_words
from podthaw.text import as_text, count, duration_in_words
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import AddressFacts, ConntrackFacts, ConntrackTable, Flows

_MIN_FLOW_SHARE = 0.25  # nobody is blamed for less of the table


def _flow_culprit(uid: str, detail: str, scene: NodeScene) -> Culprit:
    """The table does not tell the process, unless the pod has only one."""
    frame = scene.frame_of(uid)
    own = [process.stat for process in frame.pod.processes if not process.is_infra] if frame else []
    pid, command = (own[0].pid, own[0].command) if len(own) == 1 else (None, None)
    return Culprit(scene.pod_name(uid), pid=pid, command=command, detail=detail)


def _whose_connections(table: ConntrackTable, scene: NodeScene) -> tuple[str, list[Culprit]]:
    if not table.sampled:
        return "Whose they are could not be read.", []

    def share(entries: int) -> str:
        return f"{entries / table.sampled:.0%}"

    def address_words(flows: Flows) -> str:
        if flows.pod_uid:
            return f"{pod_words(flows.pod_uid, scene)} ({flows.address})"
        return f"{flows.address}, which is no pod's own address on this node"

    sender, receiver = table.senders[0], table.receivers[0]
    enough = _MIN_FLOW_SHARE * table.sampled
    of_what = "of them" if table.sampled >= 0.9 * table.entries else f"of a sample of {table.sampled:,}"
    if sender.entries >= enough and (sender.pod_uid or not (receiver.pod_uid and receiver.entries >= enough)):
        flows, way = sender, "from"
        sentence = f"{share(flows.entries)} {of_what} come from {address_words(flows)}, and {share(flows.peer_entries)} go from there to {flows.peer}."
    elif receiver.entries >= enough:
        flows, way = receiver, "to"
        sentence = f"{share(flows.entries)} {of_what} go to {address_words(flows)}, whose busiest client, {flows.peer}, has {share(flows.peer_entries)}."
    else:
        return (
            f"No address has a quarter of them: the heaviest, {address_words(sender)}, has {share(sender.entries)}.",
            [],
        )
    detail = f"{share(flows.entries)} of the tracked connections are {way} it"
    return sentence, [_flow_culprit(flows.pod_uid, detail, scene)] if flows.pod_uid else []


def conntrack(facts: ConntrackFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    for table in facts.tables:
        where = f"The network namespace of {pod_words(table.pod_uid, scene)}" if table.pod_uid else "The node"
        whose, culprits = _whose_connections(table, scene)
        who = "that pod's new connections" if table.pod_uid else "any pod's new connections and DNS lookups"
        if table.dropped:
            harm = f"The kernel dropped {count(table.dropped, 'packet')} in the last {duration_in_words(table.seconds)}, so {who} can time out."
        elif table.overflowed:
            harm = f"The table is full, or was a moment ago, so {who} can time out."
        else:
            harm = f"At the limit, the kernel drops {who}."
        raise_it = (
            f"the limit on the node: `sysctl -w net.netfilter.nf_conntrack_max={2 * facts.limit}`. "
            "kube-proxy can reset it when it starts, so raise its conntrack.maxPerCore too."
        )
        yield NodeFinding(
            NEAR_CONNTRACK_LIMIT,
            "AtLimit" if table.overflowed else "NearLimit",
            f"{where} tracks {table.entries:,} connections, and nf_conntrack_max is {facts.limit:,}. {whose} {harm}",
            f"Have those connections reused, as with a pool or keep-alive. Or raise {raise_it}"
            if culprits
            else f"Raise {raise_it}",
            about=table.pod_uid,
            warning=not table.overflowed,
            culprits=culprits,
            victims=[scene.pod_name(table.pod_uid)] if table.pod_uid else [],
            whole_node=table.pod_uid is None,
        )


def _release_command(folder: str, socket: str | None) -> str:
    """It spares a sandbox that the runtime lists, that has a process or that is being made, and a file that holds no ID.

    A file is removed only once grep has named it, so a step that fails removes nothing.
    """
    endpoint = f" -r {shlex.quote(f'unix://{socket}')}" if socket else ""
    return (
        f'listed=$(crictl{endpoint} pods -q) && [ -n "$listed" ] && '
        "running=$(grep -hosE '[0-9a-f]{64}' /proc/[0-9]*/cgroup | sort -u) && [ -n \"$running\" ] && "
        f"find {shlex.quote(folder)} -type f -name '[0-9a-f]*[.:]*' -mmin +5 | xargs -r grep -lE '^[0-9a-f]{{64}}' | "
        'xargs -r grep -LF -e "$listed" -e "$running" | xargs -r rm'
    )


def addresses(facts: AddressFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    for found in (one for one in facts.ranges if one.is_notable):
        left = None if found.size is None else max(0, found.size - found.reserved)
        summary = (
            f"Sandboxes that are gone still hold {found.leaked:,} of the {found.reserved:,} pod addresses that are reserved in "
            f"{as_text(found.folder)}, such as {found.examples[0]}. "
        )
        if left is None:
            summary += "The size of the range is not in the CNI configuration, so how many are left is unknown."
        elif left:
            summary += f"{found.subnet} has {left:,} of {found.size:,} left, and after those no new pod can start."
        else:
            summary += f"{found.subnet} has none left, so no new pod can start."
        if 2 * found.before_boot > found.leaked:
            summary += " No pod is to blame: most were reserved before the node last restarted."
        else:
            summary += (
                " No pod is to blame: the runtime removed the sandboxes without the network plugin releasing them."
            )
        waiting = [
            scene.pod_name(uid)
            for uid, pod in scene.pods.items()
            if pod.status.phase == "Pending"
            and not (pod.spec.host_network or pod.status.pod_ip or pod.sandbox_ready_at)
        ]
        yield NodeFinding(
            POD_ADDRESSES_LEAKED,
            "Exhausted" if left == 0 else "Leaked",
            summary,
            f"Release them on the node: `{_release_command(found.folder, facts.socket)}`",
            about=f"{found.folder} ({'IPv6' if found.is_ipv6 else 'IPv4'})",
            warning=left != 0,
            victims=waiting if left == 0 else [],
        )
