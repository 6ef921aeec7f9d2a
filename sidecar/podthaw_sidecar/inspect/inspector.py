"""Works through this node's PodInspections, one at a time."""

import logging
from collections.abc import Callable
from functools import partial

from podthaw.api.config import InspectionSettings
from podthaw.api.inspection import (
    ARGUMENTS_ANNOTATION,
    JVMS_ANNOTATION,
    InspectionPhase,
    InspectionStatus,
    PodInspection,
    why_turned_off,
)
from podthaw.api.kinds import INSPECTION, NAMESPACES
from podthaw.api.record import Json, from_json, to_json
from podthaw.kube.client import ApiError
from podthaw.kube.pods import Pod
from podthaw.kube.watch import WatchCache
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import pod_in_path
from podthaw.node.tree import DeadlineTree
from podthaw_sidecar.context import Context
from podthaw_sidecar.inspect.profiler import Inspection, Permits
from podthaw_sidecar.pods import LocalPods

log = logging.getLogger(__name__)
_MOST_WAITING = 4  # for each namespace, so that one team cannot keep the others waiting


class Inspector:
    def __init__(self, context: Context, pods: LocalPods, wake: Callable[[], None]) -> None:
        self._context, self._pods = context, pods
        self._done: set[str] = set()
        self.cache = WatchCache(
            context.client, INSPECTION, self._pending, lambda *_: wake(), labelSelector=context.selector
        )

    def _pending(self, document: Json) -> PodInspection | None:
        request = from_json(document, PodInspection)
        return None if request.finished or request.spec.node_name != self._context.node else request

    def step(self) -> None:
        pending = sorted(self.cache.values(), key=lambda request: request.metadata.creation_timestamp or "")
        self._done &= {request.metadata.uid for request in pending}
        queues: dict[str | None, list[PodInspection]] = {}
        for request in pending if self._pods.cache.listed else ():
            if request.metadata.uid not in self._done:
                queues.setdefault(request.metadata.namespace, []).append(request)
        for queue in queues.values():
            for request in queue[_MOST_WAITING:]:
                self._fail(
                    request, f"{_MOST_WAITING} inspections of this namespace already wait on this node; try again later"
                )
            self._inspect(queue[0])

    def _inspect(self, request: PodInspection) -> None:
        if not self._context.configured:
            self._fail(request, "the sidecar has no settings yet: try again, or run podthaw status")
            return
        config = self._context.read_config()
        if reason := why_turned_off(config):
            self._fail(request, reason)
            return
        sampler, wanted = self._context.sampler, (request.metadata.namespace, request.spec.pod_name)
        # The namespace is the inspection's own, which is all that keeps a team to its own pods.
        pod = next(
            (p for p in self._pods.by_cgroup.values() if (p.metadata.namespace, p.metadata.name) == wanted), None
        )
        view = sampler.view
        sampled = view.pods.get(pod.cgroup_uid) if pod else None
        if pod is None or sampled is None:
            self._fail(request, f"the pod {request.spec.pod_name} is not running on the node {self._context.node}")
        elif self._report(request, InspectionStatus(InspectionPhase.RUNNING)):
            reader, roots = CgroupReader(sampler.tree, view.layout), list(sampled.roots)
            details = self._context.boot_time, self._permits(pod, config.inspection), partial(self._stranger, pod)
            self._report(request, Inspection(reader, pod, roots, *details).run(request.spec.seconds))

    def _permits(self, pod: Pod, settings: InspectionSettings) -> Permits:
        namespace = self._context.client.get(NAMESPACES, pod.metadata.namespace or "")
        annotations = namespace["metadata"].get("annotations", {}) if namespace else {}
        return Permits(
            settings.arguments or annotations.get(ARGUMENTS_ANNOTATION) == "true",
            settings.jvms or annotations.get(JVMS_ANNOTATION) == "true",
        )

    def _stranger(self, asker: Pod, pid: int) -> str | None:
        """A tenant is shown no name from another namespace."""
        tree = DeadlineTree(self._context.sampler.tree)
        stat, cgroups = parse.stat(tree.read(f"proc/{pid}/stat"), tree.page_size), tree.read(f"proc/{pid}/cgroup")
        if stat is None or cgroups is None:
            return None
        paths = [line.split(":", 2)[-1] for line in parse.text(cgroups).splitlines()]
        if (uid := next(filter(None, map(pod_in_path, paths)), None)) is None:
            may_be_a_pod = any(".." in path for path in paths)  # seen from another cgroup namespace
            return "a process outside the pod" if may_be_a_pod else f"{stat.command} (PID {pid}) on the node"
        pod = self._context.pod_of(uid)
        if pod is None or pod.metadata.namespace != asker.metadata.namespace:
            return "a pod in another namespace"
        return f"{stat.command} (PID {pid}) in the pod {pod.metadata.name}"

    def _fail(self, request: PodInspection, reason: str) -> None:
        self._report(request, InspectionStatus(InspectionPhase.FAILED, verdict=reason))

    def _report(self, request: PodInspection, status: InspectionStatus) -> bool:
        written = True
        try:
            self._context.write_status(INSPECTION, to_json(request.metadata), to_json(status))
        except ApiError as error:
            if not error.about_one_object:
                raise
            log.info("Cannot write to the PodInspection %s: %s", request.metadata.name, error)
            written = False
        if not written or status.phase != InspectionPhase.RUNNING:
            self._done.add(request.metadata.uid)
        return written
