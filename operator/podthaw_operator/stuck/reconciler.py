"""One StuckPod. Each step observes afresh, asks the state machine, and writes what that answers."""

import time

from msgspec.structs import replace

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import Json, from_json, parse_time
from podthaw.api.stuck import Evidence, Phase, StuckPod, StuckSpec, new_id
from podthaw.bundle.from_api import annotations_of_namespace, read_pod
from podthaw.bundle.model import Bundle
from podthaw.explain.terminating.team import for_the_team
from podthaw.remedy.policy import ActionLimiter, is_rehearsal
from podthaw.remedy.urgency import Urgency, awaits_an_action, urgency_at_a_glance
from podthaw_operator.context import Context
from podthaw_operator.releases.actions import change_pod
from podthaw_operator.releases.status import read_unfinished, write_status
from podthaw_operator.stuck import retention
from podthaw_operator.stuck.collector import CachingReader
from podthaw_operator.stuck.machine import advance
from podthaw_operator.stuck.observation import Now, Observation, State, Timers, Transition, resolved_at
from podthaw_operator.stuck.writer import RecordWriter, TeamWriter

_ANNOUNCE_AGAIN_SECONDS = 30


class Reconciler:
    def __init__(self, context: Context, limiter: ActionLimiter, document: Json) -> None:
        self._context, self._client, self._limiter = context, context.client, limiter
        self._name, self.uid = document["metadata"]["name"], document["metadata"]["uid"]
        self.spec = from_json(document["spec"], StuckSpec) if "spec" in document else None
        self.timers = Timers()
        self.state: State | None = None
        self.urgency = Urgency.UNDECIDED
        self.awaits_the_sidecar = False
        self.labels: tuple[str, str] | None = None  # phase and cause, for metrics
        self._versions: list[str | None] = []
        self._posted: set[str] = set()
        self._reader = CachingReader(context)
        self._team = TeamWriter(self._client)
        self._counted_earlier_actions = False

    @property
    def open(self) -> bool:
        return self.labels is None or self.labels[0] != Phase.RESOLVED

    def is_news(self, version: str) -> bool:
        return version not in self._versions

    def glance(self, evidence: Evidence | None = None) -> None:
        """Moves it ahead, until its next step, if what the watches deliver may end in an action."""
        context, uid = self._context, self.spec.pod_uid if self.spec else ""
        finalizers = pod.finalizers if (pod := context.terminating.get(uid)) else ()
        urgency = urgency_at_a_glance(context.config.remediation, uid in context.frozen, finalizers, evidence)
        urgency = Urgency.DEFAULT_ACTION if context.releases_of(self._name) else urgency
        if urgency.ends_in_an_action:
            self.urgency = min(self.urgency, urgency)

    def step(self, least_probe_interval: float, gives_way: bool) -> float | None:
        """Returns the seconds until the next step, or None if there is no next.

        With `gives_way`, what is left of the limit on actions is for a more urgent StuckPod.
        """
        document = self._client.get(STUCK_POD, self._name)
        if document is None or document["metadata"]["uid"] != self.uid or retention.retired(document):
            return None
        writer = RecordWriter(self._client, document, self._posted)
        self.spec = writer.record.spec
        self._count_earlier_actions(writer.record)
        seen = self._observe(writer.record, least_probe_interval, gives_way)
        transition = advance(self.timers, seen, self._now())
        if transition.state is State.CHECKING_NAMESPACE:
            seen = replace(seen, namespace_annotations=annotations_of_namespace(self._client, self.spec.namespace))
            transition = advance(self.timers, seen, self._now())
        if transition.state is State.DISCARDED:
            self._client.delete(STUCK_POD, self._name, None, self.uid)
            return None
        if transition.state is State.RETIRED:
            if seen.release and transition.release_status:
                write_status(self._client, seen.release, transition.release_status)
            writer.announce()
            resolved = resolved_at(writer.record)
            expired = self._client.now() > resolved + self._context.config.retention.resolved_seconds
            if writer.owes_bystanders and not expired:  # nothing looks at a retired record again
                return _ANNOUNCE_AGAIN_SECONDS
            retention.retire(self._client, writer.record.metadata, resolved)
            return None
        self._write(writer, transition, seen)
        self.state, self.urgency, diagnosis = transition.state, transition.urgency, transition.status.diagnosis
        self.labels = (transition.status.phase or Phase.STUCK, diagnosis.cause if diagnosis else "")
        self._versions = [document["metadata"]["resourceVersion"], writer.record.metadata.resource_version]
        unanswered = self.timers.probes.unanswered_for(writer.record.status.evidence, time.monotonic())
        self.awaits_the_sidecar = unanswered is not None or writer.record.spec.request is not None
        if writer.missed_news:
            return 0
        if writer.owes_events or self._team.owes_a_write:
            return min(transition.wait_seconds, _ANNOUNCE_AGAIN_SECONDS)
        return transition.wait_seconds

    def _now(self) -> Now:
        return Now(time.monotonic(), self._client.now())

    def _count_earlier_actions(self, record: StuckPod) -> None:
        """What an earlier leader did in the last minute counts against the limits too."""
        now = self._now()
        earlier = () if self._counted_earlier_actions else record.status.actions
        for action in (action for action in earlier if not action.refused_by_operator):
            at = now.monotonic - max(0, now.wall - parse_time(action.at))
            self._limiter.record(at, record.spec.node_name, is_rehearsal(action))
        self._counted_earlier_actions = True

    def _observe(self, record: StuckPod, least_probe_interval: float, gives_way: bool) -> Observation:
        context, spec = self._context, record.spec
        terminating = context.terminating.get(spec.pod_uid)
        orphaned = spec.pod_uid in context.orphans
        worth_reading = terminating or orphaned or record.status.phase != Phase.RESOLVED
        pod = read_pod(self._client, spec) if worth_reading else None
        bundle = Bundle(evidence_node=spec.node_name)
        if pod:
            bundle.collect_pod(self._reader, pod)
        releases = (read_unfinished(self._client, cached) for cached in context.releases_of(self._name))
        release = next(filter(None, releases), None)
        dry_run = context.config.remediation.mode == "DryRun" or (release is not None and release.spec.dry_run)
        return Observation(
            record=record,
            config=context.config,
            unused_id=new_id(),
            bundle=bundle,
            terminating_as=terminating and (terminating.namespace, terminating.name),
            orphaned=orphaned,
            reported_frozen=spec.pod_uid in context.frozen,
            nodes_healthy=context.nodes_healthy,
            within_rate_limit=(release is not None or not gives_way)
            and self._limiter.allows(time.monotonic(), spec.node_name, context.config.remediation, dry_run),
            least_probe_interval=least_probe_interval,
            release=release,
        )

    def _write(self, writer: RecordWriter, transition: Transition, seen: Observation) -> None:
        # What a release waits for is on record before anything is done for it, and its end only after the StuckPod has it.
        pod, release, progress = seen.pod, seen.release, transition.release_status
        if release and progress and not progress.finished:
            write_status(self._client, release, progress)
        if transition.withdraws_request:
            writer.request(None)
        if transition.probe_id:
            writer.ask(transition.probe_id)
        self.timers = transition.timers  # only now, since a probe that was never written must not be awaited
        if action := transition.request or transition.pod_change:
            self._limiter.record(time.monotonic(), writer.record.spec.node_name, action.dry_run)
        if transition.pod_change and pod:
            change_pod(self._context, writer, transition.status, pod, transition.pod_change)
        else:
            writer.save(transition.status)
        if transition.request:
            writer.request(transition.request)
        if release and progress and progress.finished:
            write_status(self._client, release, progress)
        self._tell_the_team(transition, seen)
        writer.announce(self._team.latest)

    def _tell_the_team(self, transition: Transition, seen: Observation) -> None:
        examination, status = transition.diagnosed, transition.status
        if examination and status.diagnosis:
            will_act = awaits_an_action(status) and seen.config.remediation.mode == "Safe"
            told = for_the_team(examination, seen.record.spec, will_act)
            self._team.diagnosed(told, seen.least_probe_interval)
        if transition.state is not State.ACTING:  # other pods may wait for their action, and this one is about to go
            self._team.write(seen.pod)
