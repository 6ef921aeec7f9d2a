"""`podthaw describe`."""

from dataclasses import replace

from podthaw.api.kinds import NODE_USAGE, POD_USAGE
from podthaw.api.release import BROKEN_BY_RELEASE
from podthaw.api.stuck import Diagnosis
from podthaw.api.usage import CPU_CONTENDED, IO_STALLED, OOM_KILLED, PodSnapshot, PodUsage
from podthaw.errors import UnusableInput
from podthaw.text import amount
from podthaw.usage import oom
from podthaw.usage.node import io_of, over_its_share
from podthaw_cli.backends.base import NoSuchPod, Source, flagged, flagged_usages
from podthaw_cli.backends.opening import open_source
from podthaw_cli.render import description
from podthaw_cli.render.description import paragraph, print_node, print_pod
from podthaw_cli.render.output import notify, print_items, say
from podthaw_cli.scope import Scope, without_pod_prefix
from podthaw_cli.times import is_doubtful

_NODE_PREFIXES = ("node/", "nodes/", "no/")


def _last_kill(snapshots: list[PodSnapshot]) -> list[str]:
    found = [snapshot.status.oom for snapshot in snapshots if snapshot.status.oom]
    return [f"Its last OOM kill: {oom.in_words(max(found, key=lambda oom: oom.at or ''))}"] if found else []


def _about_termination(diagnosis: Diagnosis) -> list[str]:
    return [
        f"It is terminating ({diagnosis.cause}): {diagnosis.summary} podthaw why says more.",
        f"Force delete: {diagnosis.force_delete}. {diagnosis.force_delete_reason}",
        f"Next step: {diagnosis.next_step}",
    ]


def _neighbours(source: Source, scope: Scope, usage: PodUsage) -> list[str]:
    """The names that a PodUsage leaves out, for whoever may read the node's figures."""
    flags = {c.type for c in usage.status.conditions} & {CPU_CONTENDED, IO_STALLED}
    nodes = source.about(replace(scope, pod=None, node=usage.spec.node_name)).nodes() if flags else []
    sentences: list[str] = []
    if flags and not nodes and source.is_team:
        sentences.append("Which pods of other namespaces compete with it is in the NodeUsage, which you may not read.")
    for status in (node.status for node in nodes if not is_doubtful(node.status, source.now())):
        writer = max(status.heaviest_pods, key=io_of, default=None)
        strangers = [pod for pod in status.heaviest_pods if pod.namespace != usage.metadata.namespace]
        if CPU_CONTENDED in flags and any(over_its_share(pod) > 0 for pod in strangers):
            sentences += filter(None, [description.over_their_share(status)])
        if IO_STALLED in flags and writer and writer in strangers and io_of(writer):
            sentences.append(
                f"The pod that uses the disks most is {description.full_name(writer)} ({amount(io_of(writer))} a second)."
            )
    return sentences


def _describe_pod(source: Source, scope: Scope, output: str | None) -> None:
    try:
        usages = flagged_usages(source, in_any_phase=True)
    except NoSuchPod:
        if output or not (sentences := _last_kill(source.snapshots(moved=True))):
            raise
        say(f"No pod {scope.pod} runs {source.where}.")
        paragraph(sentences[0])
        return
    pods = {pod.metadata.uid: pod for pod in source.listed_pods or ()}
    if any(pod.finished for pod in pods.values()):
        final = {usage.spec.pod_uid: usage for usage in source.finished(0)}
        usages = [
            flagged(final[uid], pods[uid], source.now()) if (uid := usage.spec.pod_uid) in final else usage
            for usage in usages
        ]
    if output:
        print_items(POD_USAGE, usages, output)
        return
    for usage in usages:
        stuck = [
            sentence
            for record in source.stuck()
            if record.spec.pod_uid == usage.spec.pod_uid and record.status.diagnosis
            for sentence in _about_termination(record.status.diagnosis)
        ]
        told = any(condition.type == OOM_KILLED for condition in usage.status.conditions)
        own = [] if told else [s for s in source.snapshots() if s.spec.pod_uid == usage.spec.pod_uid]
        last = _last_kill(own) + _neighbours(source, scope, usage)
        pod = pods.get(usage.spec.pod_uid)
        harm = [f"{BROKEN_BY_RELEASE}: {message}" for message in source.harm_done_to(pod)] if pod else []
        print_pod(usage, pod, source.now(), stuck + harm, last)


def _flagged(source: Source) -> list[PodUsage]:
    try:
        return [usage for usage in flagged_usages(source) if usage.status.conditions]
    except UnusableInput as error:
        source.notices.append(f"The node's pods are not listed: {error}")
        return []


def _describe_node(scope: Scope, output: str | None) -> Source:
    offline = scope.local or scope.recording is not None
    source = open_source(replace(scope, node=None) if scope.local else scope, for_figures=True)
    if not (nodes := source.nodes()):
        why = "" if offline else ": the node has no sidecar, or you may not read NodeUsages"
        raise UnusableInput(f"there are no figures of the node {scope.node} {source.where}{why}")
    if output:
        print_items(NODE_USAGE, nodes, output)
    else:
        print_node(nodes[0], source.now(), _flagged(source))
    return source


def show_description(scope: Scope, output: str | None) -> None:
    name = scope.pod or ""
    if name.startswith(_NODE_PREFIXES):
        if not (node := name.partition("/")[2]):
            raise UnusableInput("give the node's name, as in node/worker-1")
        source = _describe_node(replace(scope, pod=None, node=node, all_namespaces=True), output)
    else:
        scope = replace(scope, pod=without_pod_prefix(name))
        _describe_pod(source := open_source(scope), scope, output)
    notify(*dict.fromkeys(source.notices))
