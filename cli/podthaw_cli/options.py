"""The options that the commands share, with kubectl's names and meanings."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any

import click

from podthaw.errors import UnusableInput, first_line
from podthaw.memory import COMMAND_GROWTH, COMMAND_MEBIBYTES, memory_cap
from podthaw_cli.scope import Scope
from podthaw_cli.subjects import known_kind
from podthaw_cli.times import seconds_in

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _pod_names(context: click.Context, _: click.Parameter, prefix: str) -> list[str]:
    from podthaw_cli.backends.cluster import Cluster  # on use, so that --help stays quick

    if any(known_kind(word) != "Pod" for word in context.params.get("words") or ()):
        return []
    given = {name: context.params.get(name) for name in ("kubeconfig", "context", "namespace", "as_user")}
    try:
        return [name for name in Cluster(Scope(**given)).pod_names() if name.startswith(prefix)]  # type: ignore[arg-type]
    except UnusableInput:
        return []


def subject_argument(metavar: str, required: bool = False) -> Decorator:
    """`podthaw_cli.subjects` has its forms."""
    return click.argument("words", nargs=-1, required=required, metavar=metavar, shell_complete=_pod_names)


def _as_seconds(value: Any, kind: click.IntRange | click.FloatRange, parameter: click.Parameter | None) -> float:
    try:
        seconds: float | None = float(value)
    except ValueError:
        seconds = seconds_in(value)
    if seconds is None or not math.isfinite(seconds):
        kind.fail(f"give seconds, or a length of time such as 90s or 3m, and not {value!r}", parameter)
    return seconds


class WholeSeconds(click.IntRange):
    """A number of seconds, or a length such as 3m."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(math.ceil(_as_seconds(value, self, param)), param, ctx)


class Seconds(click.FloatRange):
    """A number of seconds, or a length such as 500ms."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(_as_seconds(value, self, param), param, ctx)


pod_arguments = click.argument("pods", nargs=-1, metavar="[POD]...", shell_complete=_pod_names)
CONNECTION_OPTIONS = (
    click.option("--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, or ~/.kube/config."),
    click.option("--context", metavar="NAME", help="The kubeconfig's context to use."),
    click.option("--as", "as_user", metavar="USER", help="Impersonate this user."),
    click.option(
        "--as-group", "as_groups", metavar="GROUP", multiple=True, help="Impersonate this group too. Repeatable."
    ),
    click.option("--as-uid", metavar="UID", help="Impersonate this UID too."),
)
NAMESPACE_OPTIONS = (
    click.option("-n", "--namespace", metavar="NAME", help="Default: the context's; all for --local and --from."),
)
ALL_NAMESPACES_OPTIONS = (click.option("-A", "--all-namespaces", is_flag=True, help="Pods of every namespace."),)
NODE_OPTIONS = (click.option("--node", metavar="NAME", help="Only pods on this node."),)
SELECTION_OPTIONS = (
    *NAMESPACE_OPTIONS,
    *ALL_NAMESPACES_OPTIONS,
    click.option("-l", "--selector", metavar="QUERY", help="Only pods with these labels, such as app=web."),
    *NODE_OPTIONS,
)
ROOT_OPTIONS = (click.option("--root", default="/", metavar="DIR", help="Where this machine's proc and sys are."),)


def from_option(parameter: str, help_text: str) -> Decorator:
    path = click.Path(path_type=Path, allow_dash=True, readable=False)
    return click.option("--from", parameter, type=path, metavar="PATH", help=help_text)


FROM_OPTIONS = (from_option("recording", "Read a recording, or saved objects. - is standard input."),)
OFFLINE_OPTIONS = (
    click.option("--local", is_flag=True, help="Read this machine, not the cluster."),
    *FROM_OPTIONS,
    *ROOT_OPTIONS,
)
VISIT_OPTIONS = (
    click.option(
        "--visit", is_flag=True, help="Where a node has no sidecar, read it with a short-lived privileged pod."
    ),
    click.option("--visit-image", metavar="IMAGE", help="For that pod. Default: a stock Python image."),
    click.option("--visit-namespace", metavar="NAME", help="Where to create that pod. Default: kube-system."),
)
at_option = click.option("--at", metavar="TIME", help="Go back to that time, such as 2h, 03:10 or 2026-01-31T03:10Z.")
output_option = click.option("-o", "--output", type=click.Choice(["json", "yaml", "wide"]), help="Default: a table.")


@contextmanager
def limits_for_file(recording: str) -> Iterator[None]:
    """Turns too much memory, or an absurd number, into an error. A file that is valid in its format can cause both."""
    refusal = (
        f"{recording} is too large: answering from it would take more than {COMMAND_MEBIBYTES} MiB of memory. "
        "Save one node or namespace, or take fewer samples"
    )
    try:
        with memory_cap(COMMAND_GROWTH, refusal):
            yield
    except OverflowError as error:
        raise UnusableInput(
            f"{recording} holds a number or a time that is out of range: {first_line(error)}"
        ) from error


def _check_visit(scope: Scope, values: dict[str, Any]) -> None:
    """A visit is privileged, so nothing but --visit itself starts one."""
    if not scope.visit:
        for option, value in (("--visit-image", scope.visit_image), ("--visit-namespace", scope.visit_namespace)):
            if value is not None:
                raise UnusableInput(f"{option} does nothing without --visit, which sends a privileged pod to the node")
    elif scope.recording or values.get("original"):
        raise UnusableInput("--visit reads a cluster's nodes, and --from a file: give only one")
    elif scope.local or values.get("here"):
        raise UnusableInput("--visit reads a cluster's nodes, and --local this machine: give only one")
    elif values.get("at"):
        raise UnusableInput("a visit sees a node as it is now, so it does not go with --at")
    elif values.get("watch"):
        raise UnusableInput("a visit looks once, so it does not go with --watch")


def scoped(*options: Decorator) -> Decorator:
    """Adds the options, and hands their values to the command as one Scope."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def with_scope(**values: Any) -> Any:
            scope = Scope(**{field.name: values.pop(field.name) for field in fields(Scope) if field.name in values})
            _check_visit(scope, values)
            if (recording := scope.recording or values.get("original")) is None:
                return command(scope, **values)
            is_standard_input = str(recording) == "-"
            if is_standard_input and sys.stdin and sys.stdin.isatty():
                click.echo("Paste the objects, and then press Ctrl-D.", err=True)
            with limits_for_file("standard input" if is_standard_input else str(recording)):
                return command(scope, **values)

        decorated: Callable[..., Any] = with_scope
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate
