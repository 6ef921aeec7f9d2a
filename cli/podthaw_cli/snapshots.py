"""`podthaw snapshots`."""

from podthaw.api.kinds import SNAPSHOT
from podthaw_cli import tables
from podthaw_cli.options import Scope
from podthaw_cli.output import age, cores, notify, print_items, print_table, say, size


def show_snapshots(scope: Scope, output: str | None) -> None:
    cluster = scope.cluster()
    snapshots = sorted(cluster.snapshots(), key=lambda snapshot: snapshot.status.sampled_at or "")
    if output in ("json", "yaml"):
        print_items(SNAPSHOT, snapshots, output)
        return
    if not snapshots:
        notify(f"No snapshots {cluster.where}.")
    for snapshot in snapshots:
        spec, status, wide = snapshot.spec, snapshot.status, output == "wide"
        used = f"{cores(tables.millicores_of(status))}, {size(tables.working_set_of(status))}"
        say(
            f"{spec.namespace}/{spec.pod_name} on {spec.node_name}: {spec.reason}, {age(status.sampled_at, cluster.now())} ago ({used})"
        )
        if scope.pod or wide:
            print_table(tables.process_header(wide), tables.process_rows(status.processes, wide), indent="  ")
