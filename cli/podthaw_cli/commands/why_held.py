"""`podthaw why namespace/NAME` and `podthaw why pvc/NAME`."""

import click
from msgspec.structs import replace

from podthaw.api.kinds import NAMESPACES, POD, STUCK_POD, Kind
from podthaw.api.objects import ApiObject, Blocker
from podthaw.api.record import to_json
from podthaw.api.stuck import StuckPod
from podthaw.errors import UnusableInput
from podthaw.rules.chain.claim import PROTECTION, claim_blockers
from podthaw.rules.chain.namespace import namespace_blockers
from podthaw.rules.chain.objects import Unreadable
from podthaw_cli.render.output import as_document, duration, notify, print_document, say
from podthaw_cli.render.stuck import print_line, print_stuck_pods
from podthaw_cli.sources.source import Source

_MOST_SHOWN = 20


def _find(source: Source, kind: Kind, name: str) -> ApiObject:
    try:
        found = source.objects().get(kind, name, source.namespace if kind.namespaced else None)
    except Unreadable as error:
        if str(error):
            raise UnusableInput(f"cannot read {error}") from error
        found = None
    if found is None:
        raise UnusableInput(
            f"there is no {kind.name} {name}{f' {source.where}' if kind.namespaced or source.is_saved else ''}"
        )
    return found


def _stuck_pods(source: Source) -> list[StuckPod]:
    """Whoever may not list pods still learns of the rest, and is told that the pods were not read."""
    try:
        return source.stuck()
    except UnusableInput:
        return []


def _with_team_step(blocker: Blocker) -> Blocker:
    """Says whose step it is, for a user who has rights in one namespace at most."""
    if not blocker.name:  # it could not be read, and its step says whom to ask
        return blocker
    if blocker.namespace is None or blocker.finalizers == [PROTECTION]:
        return replace(blocker, next_step=f"Ask a cluster administrator for this: {blocker.next_step}")
    note = f"Changing or deleting it takes the role edit in {blocker.namespace}: if you lack that, ask whoever has it."
    return replace(blocker, next_step=f"{blocker.next_step} {note}")


def _print(found: ApiObject, blockers: list[Blocker], records: list[StuckPod], source: Source, wide: bool) -> None:
    now = source.now()
    since, subject = found.metadata.deletion_timestamp, f"The {found.kind} {found.metadata.name}"
    if since is None:
        say(f"{subject} is not being deleted.{' It is in use:' * bool(blockers)}")
    else:
        how_long = f"for {duration(now - since.timestamp())}" if now else f"since {since:%Y-%m-%d %H:%M:%S %Z}"
        say(f"{subject} has been terminating {how_long}{'. This holds it:' if blockers else '.'}")
    explained = {record.spec.pod_name for record in records}
    others = [blocker for blocker in blockers if blocker.kind != POD.name or blocker.name not in explained]
    for blocker in others if wide else others[:_MOST_SHOWN]:
        click.echo()
        say(f"{blocker.kind} {'/'.join(filter(None, [blocker.namespace, blocker.name]))}")
        print_line("Why", blocker.summary)
        print_line("Next step", blocker.next_step)
    if not wide and len(others) > _MOST_SHOWN:
        say(f"And {len(others) - _MOST_SHOWN} more, which -o wide shows.")
    if records:
        click.echo()
        print_stuck_pods(records, now, wide, source.is_saved)


def show_what_holds(source: Source, kind: Kind, name: str, output: str | None) -> None:
    with source.explaining():
        found, records, unasked = _find(source, kind, name), _stuck_pods(source), list[str]()
        diagnoses = {record.spec.pod_uid: record.status.diagnosis for record in records if record.status.diagnosis}
        follow = namespace_blockers if kind is NAMESPACES else claim_blockers
        blockers = follow(found, source.objects(), diagnoses, unasked)
    holding = {(blocker.namespace, blocker.name) for blocker in blockers if blocker.kind == POD.name}
    records = [record for record in records if (record.spec.namespace, record.spec.pod_name) in holding]
    if source.is_team:
        diagnosed = {(POD.name, record.spec.pod_name) for record in records}
        blockers = [b if (b.kind, b.name) in diagnosed else _with_team_step(b) for b in blockers]
    if output in ("json", "yaml"):
        items = [as_document(STUCK_POD, record) for record in records]
        print_document({"items": items, "blockers": list(map(to_json, blockers))}, output)
    else:
        _print(found, blockers, records, source, output == "wide")
    notify(*(f"Could not read {what}." for what in unasked), *(source.notices if holding or source.is_saved else ()))
