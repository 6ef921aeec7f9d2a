"""Steps one StuckPod: reads the record and the cluster, asks the state machine, and makes the writes that it returns.

Every decision is made in `machine.py`, which is pure. This module has the clocks and the API calls around it. A step
reads the record, the pod and the PodRelease from the API server and not from a watch, which can lag behind the
operator's own last write. Events and related objects change slowly and cost more, so they come from a cache. The
namespace's annotations matter only before an action, so they are read when the machine asks for them.

The operator can die between any two writes, and `_write` orders them so that the next one can carry on. The status
is saved before the sidecar is asked to act, and before the operator acts itself. A PodRelease says what it approved
before anything is done for it, and is marked finished only once the StuckPod has the outcome. The team's diagnosis and
the Events come last, and are tried again if they fail.

Between steps a Reconciler holds the machine's `InMemoryState`, and what the queue and the metrics need to know of the
last step. All of that can be lost.
"""

import time

from msgspec.structs import replace

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import Json, from_json, parse_time
from podthaw.api.stuck import Evidence, Phase, StuckPod, StuckSpec, new_id
from podthaw.bundle.from_api import annotations_of_namespace, read_pod
from podthaw.bundle.model import Bundle
from podthaw.explain.terminating.team import for_the_team
from podthaw.remedy.policy import ActionLimiter, is_dry_run
from podthaw.remedy.urgency import Urgency, awaits_an_action, estimate_urgency
from podthaw_operator.context import OperatorContext
from podthaw_operator.releases.actions import change_pod
from podthaw_operator.releases.status import read_unfinished, write_status
from podthaw_operator.stuck import retention
from podthaw_operator.stuck.collector import CachingReader
from podthaw_operator.stuck.machine import State, Transition, next_transition
from podthaw_operator.stuck.observation import InMemoryState, Now, Observation, resolved_at
from podthaw_operator.stuck.writer import RecordWriter, TeamWriter

_RETRY_POST_SECONDS = 30


class Reconciler:
    def __init__(self, context: OperatorContext, limiter: ActionLimiter, document: Json) -> None:
        self._context = context
        self._client = context.client
        self._limiter = limiter
        self._name = document["metadata"]["name"]
        self.uid = document["metadata"]["uid"]
        self.spec = from_json(document["spec"], StuckSpec) if "spec" in document else None
        self.memory = InMemoryState()
        self.state: State | None = None
        self.urgency = Urgency.UNDECIDED
        self.awaits_the_sidecar = False
        self.labels: tuple[str, str] | None = None  # phase and cause, for metrics
        self._versions: list[str | None] = []  # the resourceVersions that the last step read and wrote
        self._posted: set[str] = set()  # the keys of the Events that were posted
        self._reader = CachingReader(context)
        self._team = TeamWriter(self._client)
        self._counted_earlier_actions = False

    @property
    def is_open(self) -> bool:
        return self.labels is None or self.labels[0] != Phase.RESOLVED

    def has_changed(self, version: str) -> bool:
        """False for a watch event that only echoes what the last step read or wrote."""
        return version not in self._versions

    def raise_urgency(self, evidence: Evidence | None = None) -> None:
        """Raise the urgency until the next step, if what the watches show may end in an action. Makes no request."""
        context = self._context
        uid = self.spec.pod_uid if self.spec else ""
        if context.releases_of(self._name):
            urgency = Urgency.DEFAULT_ACTION
        else:
            pod = context.terminating.get(uid)
            finalizers = pod.finalizers if pod else ()
            urgency = estimate_urgency(context.config.remediation, uid in context.frozen, finalizers, evidence)
        if urgency.ends_in_an_action:
            self.urgency = min(self.urgency, urgency)

    def step(self, min_probe_interval: float, yields_rate_limit: bool) -> float | None:
        """Returns the seconds until the next step, or None if the StuckPod is gone or retired.

        With `yields_rate_limit`, the rest of the rate limit is left to a more urgent StuckPod.
        """
        document = self._client.get(STUCK_POD, self._name)
        if document is None or document["metadata"]["uid"] != self.uid or retention.retired(document):
            return None
        writer = RecordWriter(self._client, document, self._posted)
        self.spec = writer.record.spec
        self._count_earlier_actions(writer.record)
        observation = self._observe(writer.record, min_probe_interval, yields_rate_limit)
        transition = next_transition(self.memory, observation, self._now())
        if transition.state is State.CHECKING_NAMESPACE:
            observation = replace(
                observation, namespace_annotations=annotations_of_namespace(self._client, self.spec.namespace)
            )
            transition = next_transition(self.memory, observation, self._now())
        if transition.state is State.DISCARDED:
            self._client.delete(STUCK_POD, self._name, None, self.uid)
            return None
        if transition.state is State.RETIRED:
            return self._retire(writer, transition, observation)
        self._write(writer, transition, observation)
        self.state = transition.state
        self.urgency = transition.urgency
        diagnosis = transition.status.diagnosis
        self.labels = (transition.status.phase or Phase.STUCK, diagnosis.cause if diagnosis else "")
        self._versions = [document["metadata"]["resourceVersion"], writer.record.metadata.resource_version]
        unanswered = self.memory.probes.unanswered_for(writer.record.status.evidence, time.monotonic())
        self.awaits_the_sidecar = unanswered is not None or writer.record.spec.request is not None
        if writer.sidecar_wrote:
            return 0
        if writer.events_pending or self._team.owes_a_write:
            return min(transition.wait_seconds, _RETRY_POST_SECONDS)
        return transition.wait_seconds

    def _retire(self, writer: RecordWriter, transition: Transition, observation: Observation) -> float | None:
        """Returns None once the record is retired, or else the seconds until the next try."""
        if observation.release and transition.release_status:
            write_status(self._client, observation.release, transition.release_status)
        writer.post_events()
        resolved = resolved_at(writer.record)
        expired = self._client.now() > resolved + self._context.config.retention.resolved_seconds
        if writer.bystander_events_pending and not expired:  # nothing looks at a retired record again
            return _RETRY_POST_SECONDS
        retention.retire(self._client, writer.record.metadata, resolved)
        return None

    def _now(self) -> Now:
        return Now(time.monotonic(), self._client.now())

    def _count_earlier_actions(self, record: StuckPod) -> None:
        """Count an earlier leader's actions of the last minute against the rate limit, at the first step."""
        if self._counted_earlier_actions:
            return
        now = self._now()
        for action in record.status.actions:
            if not action.refused_by_operator:
                at = now.monotonic - max(0, now.wall - parse_time(action.at))
                self._limiter.record(at, record.spec.node_name, is_dry_run(action))
        self._counted_earlier_actions = True

    def _observe(self, record: StuckPod, min_probe_interval: float, yields_rate_limit: bool) -> Observation:
        context = self._context
        spec = record.spec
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
        may_use_limit = release is not None or not yields_rate_limit
        return Observation(
            record=record,
            config=context.config,
            unused_id=new_id(),
            bundle=bundle,
            terminating_as=terminating and (terminating.namespace, terminating.name),
            orphaned=orphaned,
            reported_frozen=spec.pod_uid in context.frozen,
            nodes_healthy=context.nodes_healthy,
            within_rate_limit=may_use_limit
            and self._limiter.allows(time.monotonic(), spec.node_name, context.config.remediation, dry_run),
            min_probe_interval=min_probe_interval,
            release=release,
        )

    def _write(self, writer: RecordWriter, transition: Transition, observation: Observation) -> None:
        """The order of these writes matters: see the top of this file."""
        pod = observation.pod
        release = observation.release
        release_status = transition.release_status
        if release and release_status and not release_status.finished:
            write_status(self._client, release, release_status)
        if transition.withdraws_request:
            writer.request(None)
        if transition.probe_id:
            writer.ask(transition.probe_id)
        self.memory = transition.memory  # only now, since a probe that was never written must not be awaited
        if action := transition.request or transition.pod_change:
            self._limiter.record(time.monotonic(), writer.record.spec.node_name, action.dry_run)
        if transition.pod_change and pod:
            change_pod(self._context, writer, transition.status, pod, transition.pod_change)
        else:
            writer.save(transition.status)
        if transition.request:
            writer.request(transition.request)
        if release and release_status and release_status.finished:
            write_status(self._client, release, release_status)
        self._write_team_diagnosis(transition, observation)
        writer.post_events(self._team.latest)

    def _write_team_diagnosis(self, transition: Transition, observation: Observation) -> None:
        examination = transition.diagnosed
        status = transition.status
        if examination and status.diagnosis:
            will_act = awaits_an_action(status) and observation.config.remediation.mode == "Safe"
            team_diagnosis = for_the_team(examination, observation.record.spec, will_act)
            self._team.diagnosed(team_diagnosis, observation.min_probe_interval)
        if transition.state is not State.ACTING:  # other pods may wait for their action, and this one is about to go
            self._team.write(observation.pod)
