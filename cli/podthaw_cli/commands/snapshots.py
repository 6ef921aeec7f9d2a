"""`podthaw snapshots`: what ran in a pod just before an OOM kill, a sustained burn or a deletion."""

from podthaw.api.kinds import SNAPSHOT
from podthaw.usage import oom
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.render import tables
from podthaw_cli.render.output import cores, format_age, notify, print_items, print_table, say, size
from podthaw_cli.scope import Scope


def show_snapshots(scope: Scope, output: str | None) -> None:
    cluster = Cluster(scope)
    snapshots = sorted(cluster.snapshots(moved=True), key=lambda snapshot: snapshot.status.sampled_at or "")
    if output in ("json", "yaml"):
        print_items(SNAPSHOT, snapshots, output)
        return
    if not snapshots:
        notify(f"No snapshots {cluster.where}.")
    wide = output == "wide"
    for snapshot in snapshots:
        spec, status = snapshot.spec, snapshot.status
        used = f"{cores(tables.used_millicores(status))}, {size(tables.working_set_of(status))}"
        when = format_age(status.sampled_at, cluster.now())
        say(f"{spec.namespace}/{spec.pod_name} on {spec.node_name}: {spec.reason}, {when} ago ({used})")
        if status.oom:
            say(f"  {oom.describe_oom(status.oom)}")
        if (scope.pod or wide) and status.processes:
            print_table(tables.process_header(wide), tables.process_rows(status.processes, wide), indent="  ")
            if status.truncated:
                say("  The lightest processes are left out.")
