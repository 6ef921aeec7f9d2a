"""Where pods ran, by what the pods' own objects, the kubelets' Events and the history say."""

from collections.abc import Container, Iterable, Iterator

from podthaw.api.pods import Pod
from podthaw.api.record import Json, parse_time
from podthaw.rules.history.coverage import begins_at
from podthaw.rules.history.model import WHOLE, Report
from podthaw.rules.history.placements import Placement
from podthaw.rules.history.runs import workload_of

_STARTING_SECONDS = 60  # from its creation, for a pod whose status does not say when it started


def _started_at(pod: Pod) -> float | None:
    if pod.status.start_time:
        return pod.status.start_time.timestamp()
    created = pod.metadata.creation_timestamp
    return created.timestamp() + _STARTING_SECONDS if created else None


def from_pods(pods: Iterable[Pod], now: float) -> dict[str, Placement]:
    """By UID, those that have run."""
    found = {}
    for pod in pods:
        metadata, started_at, ended_at = pod.metadata, _started_at(pod), pod.finished_at
        if pod.spec.node_name and started_at is not None and any(status.ever_ran for status in pod.statuses):
            found[metadata.uid] = Placement(
                pod.spec.node_name,
                metadata.namespace or "default",
                int(min(started_at, ended_at or now)),
                None if ended_at is None else int(ended_at),
                metadata.name,
                pod.workload or f"Pod/{metadata.name}",
            )
    return found


def from_events(events: Iterable[Json], existing: Container[str], before: float) -> Iterator[Placement]:
    """The pods that are gone, and whose containers a kubelet started or stopped before that time."""
    for event in events:
        pod, node = event["involvedObject"], event.get("source", {}).get("host")
        if node and event.get("reason") in ("Started", "Killing") and pod.get("uid") not in existing:
            first = event.get("firstTimestamp") or event["metadata"]["creationTimestamp"]
            at, until = int(parse_time(first)), int(parse_time(event.get("lastTimestamp") or first))
            if at < before:
                yield Placement(node, pod.get("namespace", "default"), at, until, pod.get("name"))


def from_history(reports: Iterable[Report], known: Container[str]) -> Iterator[Placement]:
    """The other pods that were running when their node's history began, such as those deleted since."""
    for report in reports:
        begin = begins_at(report)
        for past in report.pasts:
            run, steps = past.run, past.steps.get(WHOLE)
            if begin is None or run.namespace is None or run.uid in known:
                continue
            started_at = run.started_at
            if started_at is None and steps and steps[0].at <= begin + 1:
                started_at = 0  # an older sidecar did not record it
            if started_at is not None and started_at < begin:
                until = steps[-1].until if steps else begin
                yield Placement(report.node, run.namespace, started_at, until, run.name, workload_of(run))
