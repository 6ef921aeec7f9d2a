"""What the stages that explain a pod share: its Events, node, owner and logs, and one way to word a finding."""

from collections.abc import Hashable, Iterable
from datetime import datetime
from functools import cached_property

from podthaw.api.evidence import Quote
from podthaw.api.kinds import CRON_JOB, JOB, NODE
from podthaw.api.record import unix_seconds
from podthaw.bundle.model import Bundle, ReadLog, Subject
from podthaw.explain.editing import fit_to_owner
from podthaw.explain.endings.records import EndingRecord, record_of
from podthaw.explain.finding import Certainty, Finding
from podthaw.explain.pod_status import last_exit
from podthaw.kube.nodes import Node
from podthaw.kube.objects import Event
from podthaw.kube.pods import ContainerStatus, Pod, controller_among
from podthaw.kube.workloads import Job
from podthaw.reading import Reading, value_or
from podthaw.remedy.commands import fill

_MAX_ALIKE = 3


def kubectl_name(subject: Subject) -> str:
    """Such as deployment/web."""
    return f"{subject.kind.lower()}/{subject.name}"


class PodContext:
    """Each property that reads the Bundle can cost a request, so look at the pod's own status first."""

    def __init__(self, pod: Pod, bundle: Bundle) -> None:
        self.pod = pod
        self.bundle = bundle
        self.subject = Subject.of_pod(pod)
        self.namespace = pod.metadata.namespace or "default"

    @cached_property
    def events(self) -> list[Event]:
        """Oldest first. Empty if they could not be read, which the answer then lists."""
        return value_or(self.bundle.events_of(self.pod), [])

    def events_with(self, *reasons: str, container: str | None = None) -> list[Event]:
        """Newest first. An Event that names no container is not ruled out by `container`."""
        return [
            event
            for event in reversed(self.events)
            if event.reason in reasons and (container is None or event.container in (None, container))
        ]

    @cached_property
    def node(self) -> Node | None:
        return self.bundle.find(Node, self.pod.spec.node_name)

    @cached_property
    def owner(self) -> Subject:
        """The object that people edit to change the pod: its workload, or else the pod itself."""
        kind, _, name = (self.pod.workload or "").partition("/")
        if not name or kind == NODE.name:  # a static pod's mirror is owned by its node
            return self.subject
        if kind == JOB.name and (job := self.bundle.find(Job, name, self.namespace)):
            parent = controller_among(job.metadata.owner_references)
            if parent and parent.kind == CRON_JOB.name:
                kind, name = parent.kind, parent.name
        return Subject(kind, name, self.pod.metadata.namespace)

    @property
    def is_named(self) -> bool:
        return self.bundle.asked_about == self.subject

    def examined_sibling(self, *symptoms: Hashable) -> Subject | None:
        """Of a controller's pods with the same symptoms, only the first few have their logs read.

        For a later one this gives the first, whose findings stand for it.
        """
        if (owner := self.pod.controller) is None:
            return None
        examined: list[Subject] = self.bundle.derive((PodContext, self.namespace, owner.name, *symptoms), list)
        if self.subject not in examined and len(examined) < _MAX_ALIKE:
            examined.append(self.subject)
        return None if self.subject in examined else examined[0]

    def ending_of(self, status: ContainerStatus) -> EndingRecord | None:
        """The node's record of the container's last ending. It costs a request only if the container has ended."""
        if (ended := last_exit(status)) is None:
            return None
        return record_of(self.bundle, self.pod, status.name, ended)

    def log(self, container: str, previous: bool = False, from_start: bool = False) -> Reading[list[Quote]]:
        return self.bundle.answer(ReadLog(self.namespace, self.pod.metadata.name, container, previous, from_start))

    def step(self, template: str, **values: str) -> str:
        """Fills in {pod}, {namespace}, {node}, {owner} and `values`, quoted for the shell."""
        own = {
            "pod": self.pod.metadata.name,
            "namespace": self.namespace,
            "node": self.pod.spec.node_name or "",
            "owner": kubectl_name(self.owner),
        }
        return fill(fit_to_owner(template, self.owner.kind, self.pod.mirror), own | values)

    def finding(
        self,
        cause: str,
        summary: str,
        next_step: str,
        *,
        quotes: Iterable[Quote] = (),
        is_likely: bool = False,
        since: datetime | None = None,
        subject: Subject | None = None,
        variant: str = "",
        group: str | None = None,
        caused_by: Subject | None = None,
        only_by: tuple[str, ...] = (),
    ) -> Finding:
        """About the pod's owner, unless `subject` is given, so that all its pods with this trouble are told once.

        It dates from when the pod stopped being ready, unless `since` is given.
        """
        ready = self.pod.ready_condition
        unready_since = ready.last_transition_time if ready and ready.status != "True" else None
        began = since or unready_since or (None if ready else self.pod.metadata.creation_timestamp)
        return Finding(
            subject or self.owner,
            cause,
            summary,
            next_step,
            quotes=list(quotes),
            certainty=Certainty.of(is_likely),
            since=unix_seconds(began),
            variant=variant,
            group=group,
            caused_by=caused_by,
            only_by=only_by,
        )
