"""`podthaw why`."""

from dataclasses import replace

from podthaw.api.kinds import CLAIM, NAMESPACES, POD, STUCK_POD
from podthaw.errors import UnusableInput
from podthaw.rules.text import listing
from podthaw_cli.commands.why_held import show_what_holds
from podthaw_cli.render.output import notify, print_items
from podthaw_cli.render.stuck import full_name as full_name
from podthaw_cli.render.stuck import print_stuck_pods
from podthaw_cli.scope import Scope
from podthaw_cli.sources.opening import open_source
from podthaw_cli.sources.source import Source

_SHORT_NAMES = {POD: "po", NAMESPACES: "ns", CLAIM: "pvc"}
_KINDS = {name: kind for kind, short in _SHORT_NAMES.items() for name in (short, kind.name.lower(), kind.plural)}


def _show_pods(source: Source, scope: Scope, output: str | None) -> None:
    records = sorted(source.stuck(), key=full_name)
    if output in ("json", "yaml"):
        print_items(STUCK_POD, records, output)
    elif records:
        print_stuck_pods(records, source.now(), output == "wide", source.is_saved)
    elif scope.pod:
        notify(f"The pod {scope.pod} is not stuck terminating. For what else may be wrong, use: podthaw describe")
    else:
        sees_no_more = scope.all_namespaces or scope.local or scope.recording or source.is_team
        hint = "" if sees_no_more else " Use -A for every namespace."
        notify(f"No stuck pods {source.where}.{hint}")
    if not scope.pod and (names := source.terminating_namespaces()):
        notify(
            f"Namespaces being deleted: {listing(names, 5)}. See what holds one with: podthaw why namespace/{names[0]}"
        )
    notify(*source.notices)


def show_why(scope: Scope, output: str | None) -> None:
    source = open_source(scope)
    prefix, _, name = (scope.pod or "").partition("/")
    # In a recording a pod can also be given as NAMESPACE/NAME, and its namespace can be called ns.
    kind = _KINDS.get(prefix.lower()) if name and not source.has_pod(scope.pod or "") else None
    if kind is None:
        _show_pods(source, scope, output)
    elif kind is POD:
        scope = replace(scope, pod=name)
        _show_pods(source.about(scope), scope, output)
    elif scope.local:
        raise UnusableInput(f"a {kind.name} is in the API and not on this machine: leave out --local")
    else:
        namespace = name if kind is NAMESPACES else scope.namespace
        everything = replace(scope, pod=None, namespace=namespace, all_namespaces=False, selector=None, node=None)
        show_what_holds(source.about(everything), kind, name, output)
