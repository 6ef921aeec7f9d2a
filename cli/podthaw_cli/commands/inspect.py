"""`podthaw inspect`."""

import os
import time
from pathlib import Path

from podthaw.api.inspection import InspectionPhase, InspectionSpec, PodInspection, Profile
from podthaw.api.kinds import INSPECTION
from podthaw.api.record import from_json
from podthaw.api.usage import UsageStatus
from podthaw.errors import UnusableInput
from podthaw_cli.render import tables
from podthaw_cli.render.flamegraph import draw
from podthaw_cli.render.output import as_document, cores, notify, print_document, print_table, say, share
from podthaw_cli.scope import Scope
from podthaw_cli.sources.cluster import Cluster

_BRIEF_ROWS = 10


def _run(cluster: Cluster, pod: str, seconds: int, timeout: int) -> PodInspection:
    metadata = {"generateName": f"{pod[:50].rstrip('.-')}-", "namespace": cluster.namespace}
    deadline = time.monotonic() + timeout
    with cluster.explaining():
        request = INSPECTION.document(metadata, spec=InspectionSpec(pod, seconds))
        inspection = from_json(
            cluster.client.request("POST", INSPECTION.path(namespace=cluster.namespace), request), PodInspection
        )
        path = INSPECTION.path(inspection.metadata.name, cluster.namespace)
        while not inspection.finished:
            if time.monotonic() > deadline:
                silent = f"the sidecar on {inspection.spec.node_name}" if inspection.spec.node_name else "the operator"
                why = " ".join(cluster.troubles([inspection.spec.node_name])) or "Run podthaw status."
                raise UnusableInput(f"{silent} did not answer in {timeout} s. {why}")
            time.sleep(0.5)
            inspection = from_json(cluster.client.request("GET", path), PodInspection)
    return inspection


def _print(usage: UsageStatus, profile: Profile, wide: bool) -> None:
    rows = None if wide else _BRIEF_ROWS
    say()
    print_table(tables.process_header(wide), tables.process_rows(usage.processes, wide))
    if any(process.threads > 1 for process in usage.processes):
        say()
        print_table(tables.THREAD_HEADER, tables.thread_rows(usage.processes)[:rows])
    if profile.functions:
        say()
        functions = [
            (share(f.samples, profile.samples), "kernel" if f.kernel else "user", f.name) for f in profile.functions
        ]
        print_table(("SAMPLES", "IN", "FUNCTION"), functions[:rows])
    if profile.syscalls:
        say()
        print_table(("CALLS", "SYSCALL"), [(f"{call.count:,}", call.name) for call in profile.syscalls[:rows]])
    if rows and max(len(tables.thread_rows(usage.processes)), len(profile.functions), len(profile.syscalls)) > rows:
        notify(f"Threads, functions and system calls are cut to {rows} rows. -o wide shows more.")


def show_inspection(scope: Scope, output: str | None, seconds: int, flamegraph: Path | None, timeout: int) -> None:
    if flamegraph and not os.access(flamegraph.parent, os.W_OK):
        raise UnusableInput(f"cannot write {flamegraph}: its folder is missing or read-only")
    cluster = Cluster(scope)
    inspection = _run(cluster, scope.pod or "", seconds, timeout)
    status = inspection.status
    if status.phase == InspectionPhase.FAILED or status.usage is None or status.profile is None:
        troubles = cluster.troubles([inspection.spec.node_name]) if inspection.spec.node_name else []
        raise UnusableInput(". ".join([status.verdict or "the inspection failed", *troubles]))
    title = f"{scope.pod} ({cores(tables.millicores_of(status.usage))}): {status.verdict}"
    if output in ("json", "yaml"):
        print_document(as_document(INSPECTION, inspection), output)
    else:
        say(title)
        _print(status.usage, status.profile, wide=output == "wide")
    if status.profile.note:
        notify(status.profile.note)
    if status.usage.truncated:
        notify("The lightest processes or threads were left out.")
    if flamegraph and not status.profile.stacks:
        notify("No stack was sampled, so there is no flame graph.")
    elif flamegraph:
        try:
            flamegraph.write_text(draw(status.profile.stacks, title), encoding="utf-8")
        except OSError as error:
            raise UnusableInput(f"cannot write {flamegraph}: {error.strerror}") from error
