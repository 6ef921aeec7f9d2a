"""`podthaw why`."""

from dataclasses import replace

from podthaw.api.kinds import CLAIM, NAMESPACES, STUCK_POD
from podthaw.rules.text import listing
from podthaw_cli.commands.why_held import show_what_holds
from podthaw_cli.render.output import notify, print_items
from podthaw_cli.render.stuck import full_name as full_name
from podthaw_cli.render.stuck import print_stuck_pods
from podthaw_cli.scope import Scope
from podthaw_cli.sources.opening import open_source
from podthaw_cli.sources.source import Source

_KINDS = dict.fromkeys(("namespace", "namespaces", "ns"), NAMESPACES) | dict.fromkeys(
    ("pvc", "pvcs", "persistentvolumeclaim", "persistentvolumeclaims"), CLAIM
)
_POD = ("pod", "pods", "po")


def _show_pods(source: Source, scope: Scope, output: str | None) -> None:
    records = sorted(source.stuck(), key=full_name)
    if output in ("json", "yaml"):
        print_items(STUCK_POD, records, output)
    elif records:
        print_stuck_pods(records, source.now(), wide=output == "wide")
    elif scope.pod:
        notify(f"The pod {scope.pod} is not stuck terminating.")
    else:
        hint = "" if scope.all_namespaces or scope.local or scope.recording else " Use -A for every namespace."
        notify(f"No stuck pods {source.where}.{hint}")
    if not scope.pod and (names := source.terminating_namespaces()):
        notify(
            f"Namespaces being deleted: {listing(names, 5)}. See what holds one with: podthaw why namespace/{names[0]}"
        )
    notify(*source.notices)


def show_why(scope: Scope, output: str | None) -> None:
    prefix, _, name = (scope.pod or "").partition("/")
    kind = _KINDS.get(prefix.lower())
    if name and (kind or prefix.lower() in _POD) and not _is_a_recorded_pod(scope):
        if kind:
            return show_what_holds(scope, kind, name, output)
        scope = replace(scope, pod=name)
    return _show_pods(open_source(scope), scope, output)


def _is_a_recorded_pod(scope: Scope) -> bool:
    """In a recording a pod can be given as NAMESPACE/NAME, and its namespace can be called ns."""
    if scope.recording is None:
        return False
    from podthaw_cli.sources.replay import Replay

    return Replay.of_file(scope.recording, scope).has_pod(scope.pod or "")
