"""Records what a backend answers while `why` runs on it, and replays that. `podthaw.bundle.answers` has the format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from podthaw.api.history import HistorySpec
from podthaw.api.kinds import NAMESPACES, POD, Kind
from podthaw.api.stuck import StuckPod
from podthaw.api.usage import NodeUsage, PodUsage, UsageStatus
from podthaw.bundle.answers import Answers, QueryKey, key_of
from podthaw.bundle.index import ObjectIndex
from podthaw.bundle.model import Get, ListAll, Query, ReadLog, Subject
from podthaw.bundle.recording import Recording
from podthaw.errors import UnusableInput
from podthaw.kube.objects import ApiObject
from podthaw.kube.pods import Pod
from podthaw.reading import NOT_SAVED, NOT_WORTH_TELLING, Reading, Unread
from podthaw_cli.backends.base import Backend, NoSuchPod, unmeasured_usage
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.backends.history import HistoryResult, NoHistory
from podthaw_cli.scope import Scope

LOGS_NOT_SAVED = Unread("logs", f"{NOT_SAVED}: capture takes them with --logs")


@dataclass
class Transcript:
    now: float | None
    reads_logs: bool = True
    readings: dict[QueryKey, Reading[Any]] = field(default_factory=dict)
    # Asking for the pods, the stuck ones or the flagged ones once for each scope keeps all answers of one moment.
    lists: dict[object, Any] = field(default_factory=dict)


class Recorder:
    """A Backend that passes each question on to another, once, and keeps the answer."""

    def __init__(self, backend: Backend, scope: Scope, transcript: Transcript) -> None:
        self._backend = backend
        self._selection = backend.namespace, scope.pod, scope.node, scope.selector
        self._transcript = transcript
        self.is_team = backend.is_team

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def about(self, scope: Scope) -> "Recorder":
        return Recorder(self._backend.about(scope), scope, self._transcript)

    def now(self) -> float | None:
        return self._backend.now() and self._transcript.now

    def estimated_now(self) -> float | None:
        return self._transcript.now

    def _once(self, method: str, *arguments: object) -> Any:
        lists, key = self._transcript.lists, (method, self._selection)
        if key not in lists:
            lists[key] = getattr(self._backend, method)(*arguments), self._backend.is_team
        result, is_team = lists[key]
        self.is_team |= is_team
        return result

    def pods(self) -> Any:
        return self._once("pods")

    def flagged(self) -> Any:
        return self._once("flagged")

    def stuck(self, pods: list[Pod] | None = None) -> Any:
        return self._once("stuck", pods)

    def past(self, spec: HistorySpec, timeout: float | None = None) -> HistoryResult:
        raise NoHistory(NOT_SAVED)

    def collect(self, queries: Sequence[Query[Any]]) -> list[Reading[Any]]:
        readings = self._transcript.readings
        withheld = set() if self._transcript.reads_logs else {q for q in queries if isinstance(q, ReadLog)}
        new = [query for query in queries if key_of(query) not in readings and query not in withheld]
        readings.update(zip(map(key_of, new), self._backend.collect(new), strict=True))
        return [LOGS_NOT_SAVED if query in withheld else readings[key_of(query)] for query in queries]


class AnsweredReplay(Replay):
    """Replays a recording that has answers. Of a whole node, the samples still give the usage and the stuck pods."""

    def __init__(self, recording: Recording, scope: Scope) -> None:
        assert recording.answers is not None
        self._answers: Answers = recording.answers
        cut = self._answers.cut
        self._is_cut = cut.namespace is not None
        if self._is_cut:
            if scope.namespace not in (None, cut.namespace) and not scope.all_namespaces:
                raise UnusableInput(f"the recording was cut to {cut}, so it cannot tell of {scope.namespace}")
            if cut.node and scope.node not in (None, cut.node):
                raise UnusableInput(f"the recording was cut to {cut}, so it cannot tell of {scope.node}")
            scope = replace(scope, namespace=cut.namespace, all_namespaces=False)
        super().__init__(recording, scope)
        if self._is_cut:
            self.is_team = self._answers.is_team
            self.home = self._answers.home or self.home
            self.unread = [*recording.incomplete, *self._answers.missing]
            is_cut = f"The recording was cut to {cut}. Names from outside it are replaced: other-1, other-2 and so on."
            self.notices = list(dict.fromkeys([is_cut, *self._answers.notices]))

    def about(self, scope: Scope) -> "AnsweredReplay":
        other = AnsweredReplay(self.recording, scope)
        other.is_saved = self.is_saved
        return other

    def as_it_was_asked(self, scope: Scope) -> tuple["AnsweredReplay", Scope]:
        """For `why`. With no subject it is about the cut, and its analyzers take the lists for whole if they were."""
        if not self._is_cut:
            return self, scope
        cut = self._answers.cut
        if cut.name and not scope.words:
            scope = replace(scope, words=(f"{cut.kind}/{cut.name}",))
        scope = replace(scope, namespace=cut.namespace, all_namespaces=False, node=scope.node or cut.node)
        backend = self.about(scope)
        backend.is_saved = self._answers.is_from_saved
        return backend, scope

    def now(self) -> float | None:
        if not self._is_cut:
            return super().now()
        return None if self._answers.is_time_estimated else self._answers.at

    def estimated_now(self) -> float | None:
        return self._answers.at if self._is_cut else super().estimated_now()

    @cached_property
    def _readings(self) -> dict[QueryKey, Reading[Any]]:
        return {answer.key: answer.reading for answer in self._answers.answers}

    def _from_a_whole_list(self, query: Get | ListAll) -> Reading[Any]:
        for namespace in (query.namespace, None):
            listed = self._readings.get(key_of(ListAll(query.kind, namespace)))
            if isinstance(listed, list) and not self._answers.is_from_saved:
                index = ObjectIndex(listed)
                return index.get(query.name, query.namespace) if isinstance(query, Get) else index.select(query)
        if isinstance(query, ListAll):
            return Unread(str(query), NOT_SAVED)
        named = Subject(query.kind.name, query.name, query.namespace)
        return self._objects.get(named, NOT_WORTH_TELLING)

    @cached_property
    def _objects(self) -> dict[Subject, ApiObject | Pod]:
        values = [value if isinstance(value, list) else [value] for value in self._readings.values()]
        found = [one for listed in (*values, self._answers.pods or ()) for one in listed]
        return {Subject.of_object(one)._replace(uid=None): one for one in found if isinstance(one, ApiObject | Pod)}

    def _read(self, query: Query[Any]) -> Reading[Any]:
        if (key := key_of(query)) in self._readings:
            return self._readings[key]
        if not self._is_cut:
            found = self._from_a_whole_list(query) if isinstance(query, Get) else None
            return found if isinstance(found, ApiObject | Pod) else super()._read(query)
        if isinstance(query, Get | ListAll):
            return self._from_a_whole_list(query)
        return LOGS_NOT_SAVED if isinstance(query, ReadLog) else Unread(str(query), NOT_SAVED)

    def pods(self) -> list[Pod] | None:
        """With the images, probes and messages that the recording's own list lacks."""
        if self.listed_pods is None:
            return None
        detailed = {pod.metadata.uid: pod for pod in self._answers.pods or ()}
        return [detailed.get(pod.metadata.uid, pod) for pod in self.listed_pods]

    def names(self, kind: Kind, namespace: str | None = None, name: str | None = None) -> list[Subject] | None:
        if self._is_cut and kind == NAMESPACES:
            return [Subject(kind.name, self.namespace or "")] if name in (None, self.namespace) else []
        found = super().names(kind, namespace, name) or []
        if kind not in (POD, NAMESPACES):
            found += [
                one
                for one in self._objects
                if one.kind == kind.name and name in (None, one.name) and namespace in (None, one.namespace)
            ]
        return list(dict.fromkeys(found))

    def _is_selected(self, uid: str) -> bool:
        return any(pod.metadata.uid == uid for pod in self.listed_pods or ())

    def flagged(self) -> dict[str, UsageStatus]:
        if not self._is_cut:
            return super().flagged()
        return {uid: status for uid, status in self._answers.flagged.items() if self._is_selected(uid)}

    def usages(self) -> list[PodUsage]:
        if not self._is_cut:
            return super().usages()
        self._require_named_pod(set(self._pods))
        measured = {usage.spec.pod_uid: usage for usage in self._answers.usages}
        running = [pod for pod in self.listed_pods or () if not pod.finished]
        return [measured.get(pod.metadata.uid) or unmeasured_usage(pod) for pod in running]

    def nodes(self, with_checks: bool = True) -> list[NodeUsage]:
        if not self._is_cut:
            return super().nodes(with_checks)
        return [usage for usage in self._answers.nodes if self._scope.node in (None, usage.metadata.name)]

    def stuck(self, pods: list[Pod] | None = None) -> list[StuckPod]:
        """A cut has the verdicts that were reached on the whole evidence. None is reached anew on a part of it."""
        if not self._is_cut:
            return super().stuck(pods)
        scope = self._scope
        records = [
            record
            for record in self._answers.stuck
            if scope.pod in (None, record.spec.pod_name)
            and scope.node in (None, record.spec.node_name)
            and (not scope.selector or self._is_selected(record.spec.pod_uid))
        ]
        if scope.pod and not (records or self.listed_pods):
            raise NoSuchPod(f"there is no pod {scope.pod} {self.where}, which was cut to {self._answers.cut}")
        return records


def as_it_was_asked(source: Backend, scope: Scope) -> tuple[Backend, Scope]:
    return source.as_it_was_asked(scope) if isinstance(source, AnsweredReplay) else (source, scope)
