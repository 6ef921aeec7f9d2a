"""`podthaw describe`: gathers what is known of one pod or node. render/description.py puts it in words."""

from dataclasses import replace

import msgspec

from podthaw.api.kinds import NODE, NODE_USAGE, POD, POD_USAGE
from podthaw.api.record import Condition, unix_seconds
from podthaw.api.release import BROKEN_BY_RELEASE
from podthaw.api.stuck import Diagnosis
from podthaw.api.usage import CPU_CONTENDED, IO_STALLED, OOM_KILLED, PodSnapshot, PodUsage
from podthaw.bundle.model import Bundle
from podthaw.errors import UnusableInput
from podthaw.explain.engine import settle
from podthaw.explain.pod_context import PodContext
from podthaw.explain.running.peers import SOCKET_CONDITIONS
from podthaw.explain.running.published import summary_and_step
from podthaw.explain.terminating.grace import grace_left, lingering_in_words, still_lingering
from podthaw.kube.pods import Pod
from podthaw.text import format_bytes
from podthaw.usage import oom
from podthaw.usage.node import consumer_io_rate, millicores_over_request
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import Backend, NoSuchPod, flagged_usages, with_pod_states
from podthaw_cli.commands.lookup import Takes, answer_about
from podthaw_cli.commands.top_nodes import node_usages
from podthaw_cli.commands.visiting import offer_visit_for_missing_figures, offering_a_visit, visit_for_figures
from podthaw_cli.freshness import is_doubtful
from podthaw_cli.render.description import consumer_name, over_their_share, paragraph, print_node, print_pod
from podthaw_cli.render.endings import last_ending_of
from podthaw_cli.render.output import notify, print_items, say
from podthaw_cli.scope import Scope
from podthaw_cli.times import with_local_times

_TAKES = Takes("describe", (POD.name, NODE.name))


def _last_kill(snapshots: list[PodSnapshot]) -> list[str]:
    found = [snapshot.status.oom for snapshot in snapshots if snapshot.status.oom]
    return [f"Its last OOM kill: {oom.describe_oom(max(found, key=lambda kill: kill.at or ''))}"] if found else []


def _about_termination(diagnosis: Diagnosis) -> list[str]:
    return [
        f"It is terminating ({diagnosis.cause}): {diagnosis.summary} podthaw why says more.",
        f"Force delete: {diagnosis.force_delete}. {diagnosis.force_delete_reason}",
        f"Next step: {diagnosis.next_step}",
    ]


def _neighbours(backend: Backend, scope: Scope, usage: PodUsage) -> list[str]:
    """Names the pods of other namespaces that compete with this one. Only the NodeUsage has those names."""
    flags = {condition.type for condition in usage.status.conditions} & {CPU_CONTENDED, IO_STALLED}
    if not flags:
        return []
    nodes = backend.about(replace(scope, pod=None, node=usage.spec.node_name)).nodes(with_checks=False)
    if not nodes and backend.is_team:
        return ["Which pods of other namespaces compete with it is in the NodeUsage, which you may not read."]
    sentences = []
    for node in nodes:
        status = node.status
        if is_doubtful(status, backend.now()):
            continue
        foreign = [pod for pod in status.heaviest_pods if pod.namespace != usage.metadata.namespace]
        is_crowded_out = CPU_CONTENDED in flags and any(millicores_over_request(pod) > 0 for pod in foreign)
        if is_crowded_out and (sentence := over_their_share(status)):
            sentences.append(sentence)
        writer = max(status.heaviest_pods, key=consumer_io_rate, default=None)
        if IO_STALLED in flags and writer and writer in foreign and consumer_io_rate(writer):
            rate = format_bytes(consumer_io_rate(writer))
            sentences.append(f"The pod that uses the disks most is {consumer_name(writer)} ({rate} a second).")
    return sentences


def _with_named_peers(backend: Backend, usage: PodUsage, pod: Pod) -> PodUsage:
    """Gives each condition about sockets its peers' names and its next step. Without one, nothing is asked."""
    bundle = Bundle(backend.now(), is_saved=backend.is_saved, usage={pod.metadata.uid: usage.status})

    def named(index: int) -> Condition:
        condition = usage.status.conditions[index]
        if condition.type not in SOCKET_CONDITIONS:
            return condition
        return msgspec.structs.replace(
            condition, message=" ".join(summary_and_step(PodContext(pod, bundle), condition))
        )

    if not any(condition.type in SOCKET_CONDITIONS for condition in usage.status.conditions):
        return usage
    conditions = settle(range(len(usage.status.conditions)), named, bundle, backend.collect)
    status = msgspec.structs.replace(usage.status, conditions=list(conditions.values()))
    return msgspec.structs.replace(usage, status=status)


def _print_pod(backend: Backend, scope: Scope, usage: PodUsage, pod: Pod | None) -> None:
    uid = usage.spec.pod_uid
    troubles = []
    for record in backend.stuck():
        if record.spec.pod_uid == uid and record.status.diagnosis:
            troubles += _about_termination(record.status.diagnosis)
    snapshots = [one for one in backend.snapshots() if one.spec.namespace == usage.metadata.namespace]
    kills = _last_kill([snapshot for snapshot in snapshots if snapshot.spec.pod_uid == uid])
    created_at = unix_seconds(pod.metadata.creation_timestamp) if pod else None
    last = last_ending_of(usage.metadata.name, snapshots, since=created_at or 0)
    remarks = last.sentences(backend.now(), bool(kills)) if last else []
    if not any(condition.type == OOM_KILLED for condition in usage.status.conditions):
        remarks += kills
    remarks += _neighbours(backend, scope, usage)
    if pod:
        if state := grace_left(pod, backend.now()):
            lingering = map(lingering_in_words, still_lingering(pod, usage.status.shutdowns))
            remarks.insert(0, " ".join([f"It is {state}.", *(" ".join(words) for words in lingering)]))
        troubles += [f"{BROKEN_BY_RELEASE}: {message}" for message in backend.harm_done_to(pod)]
        usage = _with_named_peers(backend, usage, pod)
    print_pod(usage, pod, backend.now(), troubles, remarks)
    if last:
        last.print_last_minute()


def _describe_pod(backend: Backend, scope: Scope, output: str | None) -> None:
    visit_for_figures(backend, scope)
    try:
        usages = flagged_usages(backend, in_any_phase=True)
    except NoSuchPod:
        if output:
            raise
        snapshots = backend.snapshots(moved=True)
        kills = _last_kill([snapshot for snapshot in snapshots if snapshot.spec.pod_name == scope.pod])
        last = last_ending_of(scope.pod or "", snapshots)
        sentences = (last.sentences(backend.now(), bool(kills)) if last else []) + kills
        if not sentences:
            raise
        say(f"No pod {scope.pod} runs {backend.where}.")
        for sentence in sentences:
            paragraph(with_local_times(sentence))
        if last:
            last.print_last_minute()
        return
    offer_visit_for_missing_figures(backend, usages)
    pods = {pod.metadata.uid: pod for pod in backend.listed_pods or ()}
    if any(pod.finished for pod in pods.values()):
        final = {usage.spec.pod_uid: usage for usage in backend.finished(0)}
        usages = [
            with_pod_states(final[uid], pods[uid], backend.now()) if (uid := usage.spec.pod_uid) in final else usage
            for usage in usages
        ]
    if output:
        print_items(POD_USAGE, usages, output)
        return
    for usage in usages:
        _print_pod(backend, scope, usage, pods.get(usage.spec.pod_uid))


def _flagged_pods(backend: Backend) -> list[PodUsage]:
    try:
        return [usage for usage in flagged_usages(backend) if usage.status.conditions]
    except UnusableInput as error:
        backend.notices.append(f"The node's pods are not listed: {error}")
        return []


def _describe_node(backend: Backend, scope: Scope, output: str | None) -> None:
    visit_for_figures(backend, scope)
    nodes = node_usages(backend, scope)
    if output:
        print_items(NODE_USAGE, nodes, output)
    else:
        print_node(nodes[0], backend.now(), _flagged_pods(backend))


def show_description(scope: Scope, output: str | None) -> None:
    def describe(backend: Backend, asked: Scope) -> None:
        if asked.kind == NODE.name:
            backend = backend.about(asked.on_named_node())
            with offering_a_visit(backend, asked.on_named_node()):
                _describe_node(backend, asked.on_named_node(), output)
        else:
            with offering_a_visit(backend, asked):
                _describe_pod(backend, asked, output)
        notify(*dict.fromkeys(backend.notices))

    answer_about(open_backend(scope), scope, _TAKES, describe)
