"""Which part of the past a question is about.

The present is selected by asking the API for objects. A pod that is gone has no object, so the past is selected by what
its records keep: the namespace, the node, the pod's name and its workload.
"""

from collections.abc import Iterable
from typing import NamedTuple

from podthaw.api.kinds import CRON_JOB, DAEMON_SET, DEPLOYMENT, JOB, NODE, POD, REPLICA_SET, STATEFUL_SET
from podthaw.bundle.model import Bundle, Subject
from podthaw.history.endings import MANY_WORKLOADS, folded_workload, job_family
from podthaw.history.model import PodPast, PodRun
from podthaw.history.runs import workload_of
from podthaw.kube.pods import Pod

WORKLOADS = tuple(kind.name for kind in (DEPLOYMENT, STATEFUL_SET, DAEMON_SET, REPLICA_SET, JOB, CRON_JOB))
_GENERATED_LENGTH = 5  # of what generateName adds

NodePasts = list[tuple[str, PodPast]]  # each pod's past, with the name of its node


def owner_named(namespace: str | None, workload: str | None, pod_name: str) -> Subject:
    """`workload` is such as Deployment/web. A pod with none, or a static pod, stands for itself."""
    kind, _, name = (workload or "").partition("/")
    return Subject(kind, name, namespace) if name and kind != NODE.name else Subject(POD.name, pod_name, namespace)


def owner_of_run(run: PodRun) -> Subject:
    return owner_named(run.namespace, job_family(workload_of(run)), run.name)


def owner_of_pod(pod: Pod) -> Subject:
    """By the same rule as for a pod that is gone, so it makes no query."""
    return owner_named(pod.metadata.namespace, folded_workload(pod), pod.metadata.name)


def is_job_family(owner: Subject) -> bool:
    """Such as job/import-*, which stands for all Jobs whose names were generated from that stem."""
    return owner.kind == JOB.name and owner.name.endswith("*")


def job_in_family(family: Subject, pod_name: str) -> str:
    return pod_name[: len(family.name) - 1 + _GENERATED_LENGTH]


def has_many_workloads(owner: Subject) -> bool:
    """The record of what a node could not record one by one."""
    return f"{owner.kind}/{owner.name}" == MANY_WORKLOADS


class Focus(NamedTuple):
    """A field that is None rules nothing out."""

    namespace: str | None = None
    node: str | None = None
    pod: str | None = None
    kind: str | None = None  # of the workload
    name: str | None = None  # of the workload
    owners: frozenset[Subject] | None = None

    def has_owner(self, owner: Subject) -> bool:
        """Whether all its pods are in focus, but for their node and their name."""
        return (
            self.namespace in (None, owner.namespace)
            and self.kind in (None, owner.kind)
            and self.name in (None, owner.name)
            and (self.owners is None or owner in self.owners)
        )

    def has_all_of(self, owner: Subject) -> bool:
        is_that_pod = self.pod is None or (owner.kind, owner.name) == (POD.name, self.pod)
        return self.node is None and is_that_pod and self.has_owner(owner)

    def has(self, owner: Subject, pod_name: str, node: str | None) -> bool:
        if self.pod not in (None, pod_name) or self.node not in (None, node):
            return False
        # Records name the CronJob and the Deployment, and not the Job or the ReplicaSet between them and the pod.
        between = {CRON_JOB.name: JOB.name, DEPLOYMENT.name: REPLICA_SET.name}.get(owner.kind)
        if is_job_family(owner):
            parent = Subject(JOB.name, job_in_family(owner, pod_name), owner.namespace)
        else:
            parent = Subject(
                between or owner.kind, pod_name.rpartition("-")[0] if between else owner.name, owner.namespace
            )
        return self.has_owner(owner) or self.has_owner(parent)


def owners_among(subjects: Iterable[Subject], bundle: Bundle) -> frozenset[Subject]:
    """The workloads among the subjects, and those of the pods."""
    owners = set()
    for subject in subjects:
        if pod := bundle.pods.get(subject.uid or ""):
            owner = owner_of_pod(pod)
            owners.add(owner_named(owner.namespace, pod.workload, pod.metadata.name) if is_job_family(owner) else owner)
        elif subject.kind in WORKLOADS:
            owners.add(subject)
    return frozenset(owners)


def pods_in_focus(bundle: Bundle, focus: Focus) -> list[Pod]:
    """Of those that have been read."""
    return [pod for pod in bundle.pods.values() if focus.has(owner_of_pod(pod), pod.metadata.name, pod.spec.node_name)]


def pasts_in_focus(pasts: NodePasts, focus: Focus) -> NodePasts:
    return [
        (node, past)
        for node, past in pasts
        if past.run.namespace and focus.has(owner_of_run(past.run), past.run.name, node)
    ]
