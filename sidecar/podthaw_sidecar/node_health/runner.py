"""Runs the node's checks, and holds their latest results.

Each check has a thread of its own, since a reader can hang for good on a dead disk or a silent daemon. Such a check
becomes unchecked once its facts are too old, and the others go on. Nothing here needs the kubelet or the runtime.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from podthaw.api.kinds import LEASE, NODE, NODE_USAGE
from podthaw.api.node_health import CPU_CROWDED, KUBELET_UNHEALTHY, RUNTIME_UNHEALTHY, NodeFinding
from podthaw.api.record import from_json, parse_time
from podthaw.api.stuck import NodeServices
from podthaw.api.usage import NodeStatus
from podthaw.bundle.node_readers import READERS, NodeReader
from podthaw.explain.node_health.checks import CHECKS, NodeCheck
from podthaw.explain.node_health.report import CheckResult, not_checked, run_analyzer, with_checks
from podthaw.kube.client import ApiError
from podthaw.kube.watch import start_thread
from podthaw.masking import mask
from podthaw.reading import Reading, Unread
from podthaw.usage.node_checks import KubeletLease, NodeScene
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.node_health.tracker import FindingTracker
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.sampler.loop import clock

log = logging.getLogger(__name__)

_LATE_SECONDS = 75  # past the time when the next read was due, facts are too old
_POSTPONE_SECONDS = 30  # the longest that a starved sidecar puts off a read
_MIN_GAP_SECONDS = 0.5
_NEVER_POSTPONED = {KUBELET_UNHEALTHY, RUNTIME_UNHEALTHY, CPU_CROWDED}
_NOT_READ_YET = "it has not been read yet"


class _RunningCheck:
    def __init__(self, check: NodeCheck[Any], reader: NodeReader[Any]) -> None:
        self.check = check
        self.reader = reader
        self.facts: Reading[Any] = Unread(_NOT_READ_YET)
        self.result = not_checked(check, _NOT_READ_YET)
        self.read_began = float("-inf")  # of the read that gave `facts`
        self.expires_at = float("inf")
        self.asked = threading.Event()
        self.last_error = ""


class NodeHealth:
    def __init__(self, context: SidecarContext, pods: LocalPods, checks: Sequence[NodeCheck[Any]] = CHECKS) -> None:
        self._context = context
        self._pods = pods
        self._running = {check.name: _RunningCheck(check, READERS[check.name]()) for check in checks}
        self._tracker = FindingTracker()
        self._services: NodeServices | None = None
        self._changed = threading.Condition()  # guards the tracker and the results
        self._joined_at: float | None = None
        self._recalled = False
        self._started = False
        self.on_finding: Callable[[], None] = lambda: None
        if disks := self._running.get("disks"):
            context.sampler.disks.latest = lambda: disks.facts  # with no lock, which the sampler must not wait for
        context.node_findings = self.with_ended

    def resume(self) -> None:
        """Call it before the NodeUsage is first written, and again until the pods are listed: a finding needs their names."""
        if not self._recalled:
            self._recalled = True
            self._recall()
        if self._pods.cache.listed and not self._started:
            self._started = True
            for name, running in self._running.items():
                running.expires_at = clock() + _LATE_SECONDS
                start_thread(f"check-{name}", partial(self._run, running))

    def _recall(self) -> None:
        context = self._context
        own = f"metadata.name={context.node}"  # a sidecar may list, but not get
        try:
            if node := context.client.get(NODE, context.node):
                self._joined_at = parse_time(node["metadata"]["creationTimestamp"])
            for document in context.client.items(NODE_USAGE, fieldSelector=own, resourceVersion="0", limit=None):
                status = from_json(document.get("status", {}), NodeStatus)
                if status.sampled_at:
                    with self._changed:
                        self._tracker.recall(status.findings, parse_time(status.sampled_at), context.boot_time)
        except (ApiError, msgspec.ValidationError, ValueError) as error:
            log.warning("Cannot read the node's earlier findings: %s", error)

    def facts(self, name: str) -> Reading[Any]:
        """The check's latest facts, unless they are too old."""
        with self._changed:
            self._expire()
            return self._running[name].facts

    def check_now(self, name: str, wait_seconds: float = 0) -> Reading[Any]:
        """Has the check read again at once. Returns the facts of a read that began after this call, if it ends in time."""
        running = self._running[name]
        asked_at = clock()
        running.asked.set()
        with self._changed:
            if self._changed.wait_for(lambda: running.read_began >= asked_at, wait_seconds):
                return running.facts
        return Unread(f"the check of {name}", f"it gave no answer in {wait_seconds:g} s")

    @property
    def findings(self) -> list[NodeFinding]:
        """What is wrong now, the gravest first."""
        return [finding for finding in self.with_ended() if finding.ended_at is None]

    def with_ended(self) -> list[NodeFinding]:
        with self._changed:
            self._expire()
            return self._tracker.findings(self._context.client.now())

    def add_to(self, status: NodeStatus) -> NodeStatus:
        """The status, with what the checks say."""
        now = parse_time(status.sampled_at) if status.sampled_at else self._context.client.now()
        with self._changed:
            self._expire()
            results = [(running.check, running.result) for running in self._running.values()]
            return with_checks(status, self._tracker.findings(now), results, now)

    def _expire(self) -> None:
        for running in self._running.values():
            if clock() > running.expires_at:
                running.expires_at = float("inf")
                why = f"the check of {running.check.name} has stopped answering"
                self._store(running, Unread(why), not_checked(running.check, why))

    def _store(self, running: _RunningCheck, facts: Reading[Any], result: CheckResult) -> None:
        running.facts = facts
        running.result = result
        self._tracker.update(running.check.name, running.check.types, result, self._context.client.now())

    def scene(self) -> NodeScene:
        """It only refers to what the sampler and the watch hold, so its cost does not grow with the pods."""
        context = self._context
        with self._changed:
            raised = self._tracker.raised
        return NodeScene(
            context.node,
            clock(),
            context.boot_time,
            self._pods.by_cgroup,
            context.sampler.view.frame,
            context.sampler.surroundings,
            self._services,
            raised,
            clock_skew=context.clock_skew,
            joined_at=self._joined_at,
            starved=context.sampler.is_starved,
            kubelet_lease=self._kubelet_lease,
            last_known=self._pods.last_known,
            home=context.client.home,
        )

    def _kubelet_lease(self) -> KubeletLease | None:
        try:
            spec = (self._context.client.get(LEASE, self._context.node, "kube-node-lease") or {})["spec"]
            return KubeletLease(parse_time(spec["renewTime"]), spec["leaseDurationSeconds"])
        except (ApiError, KeyError, ValueError):
            return None

    def _read(self, running: _RunningCheck) -> tuple[Reading[Any], CheckResult]:
        sampler = self._context.sampler
        check = running.check
        try:
            facts = running.reader.read(sampler.tree, sampler.view.layout, self.scene())
            if not isinstance(facts, Unread):
                self._services = check.services(facts) or self._services
            return facts, run_analyzer(check, facts, self.scene())
        except Exception as error:
            if repr(error) != running.last_error:
                log.exception("The check of %s failed", check.name)
            running.last_error = repr(error)
            why = f"the check of {check.name} failed with {type(error).__name__}: {mask(str(error))}"
            return Unread(why), not_checked(check, why)

    def _run(self, running: _RunningCheck) -> None:
        while True:
            running.asked.clear()
            began = clock()
            facts, result = self._read(running)
            seconds = max(_MIN_GAP_SECONDS, running.reader.seconds)
            with self._changed:
                is_news = bool(result.findings or running.result.findings)
                running.read_began = began
                running.expires_at = clock() + seconds + _LATE_SECONDS
                self._store(running, facts, result)
                self._changed.notify_all()
            if is_news:
                self.on_finding()
            running.asked.wait(seconds)
            if self._context.sampler.is_starved and not _NEVER_POSTPONED.intersection(running.check.types):
                running.asked.wait(_POSTPONE_SECONDS)
