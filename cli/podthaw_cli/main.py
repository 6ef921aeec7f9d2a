"""Declares the commands. Each imports its implementation when it runs, so that --help and completion stay quick."""

import gc
import sys
from pathlib import Path
from typing import Any

import click

from podthaw.program import run
from podthaw_cli.help import CommandGroup
from podthaw_cli.options import (
    ALL_NAMESPACES_OPTIONS,
    CONNECTION_OPTIONS,
    FROM_OPTIONS,
    NAMESPACE_OPTIONS,
    NODE_OPTIONS,
    OFFLINE_OPTIONS,
    ROOT_OPTIONS,
    SELECTION_OPTIONS,
    VISIT_OPTIONS,
    Seconds,
    WholeSeconds,
    at_option,
    from_option,
    output_option,
    pod_arguments,
    scoped,
    subject_argument,
)
from podthaw_cli.scope import Scope

# At Python's default of 700, a fifth of the time for 10,000 pods goes to looking for cycles, which records do not form.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@scoped(*CONNECTION_OPTIONS, *NAMESPACE_OPTIONS, *ALL_NAMESPACES_OPTIONS)
@click.version_option(package_name="podthaw", message="podthaw %(version)s")
def podthaw(scope: Scope) -> None:
    """Say why a pod, a workload or a node is broken, and what to do about it. Start with why, which needs nothing
    installed in the cluster.

    With podthaw installed, it also shows what a pod uses, down to the thread, and releases pods that are stuck.
    """
    # kubectl also takes these options before the command, so they become the command's defaults.
    context = click.get_current_context()
    context.default_map = {
        context.invoked_subcommand or "": {key: value for key, value in context.params.items() if value}
    }


@podthaw.command()
@subject_argument("[POD | KIND/NAME | KIND]")
@scoped(*CONNECTION_OPTIONS, *SELECTION_OPTIONS, *OFFLINE_OPTIONS, *VISIT_OPTIONS)
@output_option
@click.option("--containers", is_flag=True, help="One row for each container.")
@click.option("--processes", is_flag=True, help="The process tree of each pod.")
@click.option("--threads", is_flag=True, help="One row for each thread.")
@click.option("--group-by", type=click.Choice(["workload", "namespace", "node"]), help="Add the pods up.")
@click.option("--sort-by", type=click.Choice(["cpu", "memory", "name"]), default="cpu", help="Default: cpu.")
@click.option("-w", "--watch", is_flag=True, help="Repeat until interrupted.")
@at_option
def top(scope: Scope, **options: Any) -> None:
    """Show usage by node, workload, pod, container, process or thread."""
    from podthaw_cli.commands.top import show_top

    show_top(scope, **options)


@podthaw.command()
@subject_argument("POD | node/NAME", required=True)
@scoped(*CONNECTION_OPTIONS, *NAMESPACE_OPTIONS, *OFFLINE_OPTIONS, *VISIT_OPTIONS)
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Default: sentences, and then tables.")
def describe(scope: Scope, output: str | None) -> None:
    """Say why a pod is hung, slow, growing or killed, and then give its figures.

    With node/NAME, say what uses that node.
    """
    from podthaw_cli.commands.describe import show_description

    show_description(scope, output)


@podthaw.command()
@subject_argument("POD | KIND/NAME", required=True)
@scoped(*CONNECTION_OPTIONS, *NAMESPACE_OPTIONS, *FROM_OPTIONS)
@click.option(
    "--since", metavar="TIME", help="Such as 2h, 03:10 or 2026-01-31T03:10Z. Default: an hour before --until."
)
@click.option("--until", metavar="TIME", help="Default: now.")
@click.option(
    "--step", metavar="LENGTH", help="The length of a step, such as 1m, where the node still has that detail."
)
@click.option("-o", "--output", type=click.Choice(["json", "yaml", "csv"]), help="Default: charts.")
def history(scope: Scope, **options: Any) -> None:
    """Chart a pod's past, with its peaks, kills, restarts and conditions, also when it is gone.

    In place of POD, give a workload such as deployment/NAME, or node/NAME.
    """
    from podthaw_cli.commands.history import show_history

    show_history(scope, **options)


@podthaw.command()
@subject_argument("[POD | KIND/NAME | KIND]")
@scoped(*CONNECTION_OPTIONS, *SELECTION_OPTIONS, *FROM_OPTIONS)
@click.option("--since", default="14d", metavar="TIME", help="Default: 14d.")
@click.option("--min-span", default="1d", metavar="LENGTH", help="Lower nothing on less healthy running. Default: 1d.")
@click.option("-o", "--output", type=click.Choice(["json", "yaml", "wide", "patch"]), help="Default: a table.")
def recommend(scope: Scope, **options: Any) -> None:
    """Suggest requests and limits from what each workload's containers have used. It changes nothing."""
    from podthaw_cli.commands.recommend import show_recommendations

    show_recommendations(scope, **options)


@podthaw.command()
@subject_argument("[NAME | KIND/NAME | KIND]")
@scoped(*CONNECTION_OPTIONS, *SELECTION_OPTIONS, *OFFLINE_OPTIONS, *VISIT_OPTIONS)
@click.option(
    "-o",
    "--output",
    type=click.Choice(["json", "yaml", "wide", "markdown"]),
    help="Default: sentences. markdown is one page for a ticket.",
)
@click.option("--since", metavar="TIME", help="Add past trouble and a timeline, since then. Such as 12h or 03:10.")
@click.option("-w", "--watch", is_flag=True, help="Ask again until interrupted, and print the answer when it changes.")
def why(scope: Scope, **options: Any) -> None:
    """Say what is broken, why, and what to do.

    Name a pod, a workload, a Service, a claim, a namespace or a node, or nothing for all that is in scope.
    With podthaw in the cluster, it also says who ended a container, even if the pod is gone.
    """
    from podthaw_cli.commands.why import show_why

    show_why(scope, **options)


@podthaw.command()
@pod_arguments
@scoped(*CONNECTION_OPTIONS, *NAMESPACE_OPTIONS, *ALL_NAMESPACES_OPTIONS, *NODE_OPTIONS)
@click.option("--all", "every_pod", is_flag=True, help="Every stuck pod of the namespace, in place of names.")
@click.option("--action", metavar="ACTION", help="The remedy, such as AbortFuse. Default: the least destructive.")
@click.option("--target", metavar="TARGET", help="Which one, where an action is offered for several.")
@click.option("--dry-run", is_flag=True, help="Have the node make every check, and say what it would do.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option(
    "--timeout",
    type=WholeSeconds(1),
    default=180,
    metavar="LENGTH",
    help="For the action, and again for its effect. Default: 3m.",
)
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Also print the PodRelease.")
def release(scope: Scope, **options: Any) -> int:
    """Show the remedy for a pod or a node, ask, and have it carried out. Exit 1 unless it helps.

    A stuck pod is followed until it is gone. A running pod is thawed, or its filesystem or device is, and is kept.
    With node/NAME, the kubelet or the runtime is resumed, started or restarted, and no pod is deleted.
    """
    from podthaw_cli.commands.release import run_release

    return run_release(scope, **options)


@podthaw.command()
@subject_argument("POD", required=True)
@scoped(*CONNECTION_OPTIONS, *NAMESPACE_OPTIONS)
@output_option
@click.option(
    "--seconds", type=WholeSeconds(1, 30), default=5, metavar="LENGTH", help="How long to watch the pod. Default: 5s."
)
@click.option("--flamegraph", type=click.Path(path_type=Path, dir_okay=False), help="Also draw the stacks to this SVG.")
@click.option("--speedscope", type=click.Path(path_type=Path, dir_okay=False), help="Also write them for speedscope.")
@click.option("--pprof", type=click.Path(path_type=Path, dir_okay=False), help="Also write them for pprof.")
@click.option("--timeout", type=WholeSeconds(1), default=180, metavar="LENGTH", help="When to give up. Default: 3m.")
def inspect(scope: Scope, **options: Any) -> None:
    """Profile a pod for a few seconds, and say what it is doing."""
    from podthaw_cli.commands.inspect import show_inspection

    show_inspection(scope, **options)


@podthaw.command()
@subject_argument("[POD | KIND/NAME]")
@scoped(*CONNECTION_OPTIONS, *NAMESPACE_OPTIONS, *ALL_NAMESPACES_OPTIONS, *FROM_OPTIONS)
@output_option
def snapshots(scope: Scope, output: str | None) -> None:
    """Show how containers ended, and what ran just before a kill or a burn."""
    from podthaw_cli.commands.snapshots import show_snapshots

    show_snapshots(scope, output)


@podthaw.command()
@scoped(*CONNECTION_OPTIONS, *SELECTION_OPTIONS, *OFFLINE_OPTIONS)
@click.option("--max-cpu", metavar="QUANTITY", help="A budget for each pod's 15-second average, such as 500m.")
@click.option("--max-memory", metavar="QUANTITY", help="A budget for each pod's working set, such as 256Mi.")
@click.option(
    "--fail-on",
    metavar="CONDITIONS",
    multiple=True,
    help="Also fail on these, such as Throttled,MemoryGrowing, or on all. nodes adds every condition of the pods' nodes.",
)
@click.option(
    "--ignore",
    metavar="WORDS",
    multiple=True,
    help="Leave out these causes or kinds, such as ImageNotFound,CronJob. why leaves out all of why's findings, "
    "and history passes on what the API alone shows.",
)
@click.option("--since", metavar="TIME", help="Judge all that ran since then. Default: the history's last 6h.")
@click.option("--allow-empty", is_flag=True, help="Pass if no pod is in scope, which is otherwise exit 2.")
@click.option("--junit", type=click.Path(path_type=Path, dir_okay=False), help="Also write JUnit XML to this file.")
@click.option("--markdown", type=click.Path(path_type=Path, dir_okay=False), help="Also add a summary to this file.")
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Default: a report.")
def check(scope: Scope, **options: Any) -> int:
    """Exit 1 on a finding of why, or if a pod leaked, was OOM-killed, crash-looped, went over a budget or ran unseen."""
    from podthaw_cli.commands.check import run_check

    return run_check(scope, **options)


@podthaw.command("status")
@scoped(*CONNECTION_OPTIONS, click.option("--node", metavar="NAME", help="Only this node's sidecar."))
@output_option
def status_command(scope: Scope, output: str | None) -> int:
    """Say whether podthaw itself can be trusted right now. Exit 1 if not."""
    from podthaw_cli.commands.status import show_status

    return show_status(scope, output)


@podthaw.command()
@scoped(*CONNECTION_OPTIONS, *SELECTION_OPTIONS, *OFFLINE_OPTIONS)
@at_option
def live(scope: Scope, at: str | None) -> None:
    """Browse nodes, pods, processes and threads as they change, or play a recording."""
    from podthaw_cli.commands.live import show_live

    show_live(scope, at)


@podthaw.command("capture")
@click.argument("path", type=click.Path(path_type=Path, allow_dash=True, readable=False))
@subject_argument("[POD | KIND/NAME]")
@scoped(
    *CONNECTION_OPTIONS,
    click.option("-n", "--namespace", metavar="NAME", help="Record only this namespace, or the workload in it."),
    *ROOT_OPTIONS,
    *VISIT_OPTIONS,
)
@click.option("--node", "from_node", metavar="NAME", help="Record this whole node, or with -n only the pods on it.")
@click.option("--local", "here", is_flag=True, help="Record this machine, which is the default.")
@from_option("original", "Copy a recording, stripping its objects, or cut it. - is standard input.")
@click.option("--samples", type=click.IntRange(1, 600), default=2, help="Default: 2.")
@click.option("--interval", type=Seconds(0.1, 600), default=2.0, metavar="LENGTH", help="Between samples. Default: 2s.")
@click.option("--since", metavar="TIME", help="Take the nodes' history along, such as 2h of it.")
@click.option("--logs", "with_logs", is_flag=True, help="With -n or a workload, add the logs that why reads, masked.")
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Default: a sentence.")
def capture_command(scope: Scope, **options: Any) -> None:
    """Write a recording to a folder, a .tar.gz, or with - to standard output.

    With -n, a workload or a pod, it holds what why needs for that, and no name from outside it. That takes only the
    rights that why does. With --node alone it holds a whole node, and with neither this machine.
    """
    from podthaw_cli.commands.capture import write_capture

    write_capture(scope, **options)


@podthaw.command()
@scoped(*CONNECTION_OPTIONS)
@click.option("--image", metavar="NAME", help="podthaw's image. Default: the one that is installed.")
@click.option(
    "--mode", type=click.Choice(["Off", "DryRun", "Safe"]), help="Of remediation. Default: the present one, or Safe."
)
@click.option(
    "--image-pull-secret", "pull_secrets", metavar="NAME", multiple=True, help="Default: the present ones. Repeatable."
)
@click.option("--timeout", type=WholeSeconds(0), default=600, metavar="LENGTH", help="0 does not wait. Default: 10m.")
def install(scope: Scope, **options: Any) -> int:
    """Install or upgrade podthaw with kubectl apply, and wait for it. Exit 1 unless it gets ready."""
    from podthaw_cli.commands.install import run_install

    return run_install(scope, **options)


@podthaw.command()
@scoped(*CONNECTION_OPTIONS)
@click.option("--keep-history", is_flag=True, help="Leave each node's history on its disk.")
@click.option("--image", metavar="NAME", help="For the pods that delete the history. Default: the sidecars'.")
@click.option(
    "--history-path", "history_paths", metavar="DIR", multiple=True, help="A further folder of history. Repeatable."
)
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--timeout", type=WholeSeconds(1), default=300, metavar="LENGTH", help="For each node. Default: 5m.")
def uninstall(scope: Scope, **options: Any) -> int:
    """Remove podthaw, its records, and its history on every node. Exit 1 if a node was not reached."""
    from podthaw_cli.commands.uninstall import run_uninstall

    return run_uninstall(scope, **options)


@podthaw.command()
@scoped(
    *CONNECTION_OPTIONS,
    click.option("-n", "--namespace", metavar="NAME", help="For a call that names none. Default: the context's."),
    from_option("recording", "Answer from a recording, or saved objects."),
    click.option("--no-logs", "skips_logs", is_flag=True, help="Read no container's log."),
)
def mcp(scope: Scope) -> None:
    """Serve read-only tools to an assistant, over the Model Context Protocol on standard input and output.

    The tools are findings, usage, history, endings and recommendations. They use your own rights, and cannot release,
    visit or inspect. What they answer, which includes quotes from containers' logs, goes to the model's provider.
    """
    from podthaw.extras import require_extra

    require_extra("mcp")
    from podthaw_cli.mcp.server import serve

    serve(scope)


@podthaw.command(options_metavar="")
@click.argument("from_k9s", nargs=-1, metavar="")
def k9s(from_k9s: tuple[str, ...]) -> None:
    """Print a plugin file for k9s, which puts why, history and inspect on Shift-Y, Shift-H and Shift-E.

    Save it in ~/.config/k9s/plugins, or on macOS in ~/Library/Application Support/k9s/plugins.
    """
    from podthaw_cli.commands.k9s import answer_key, print_plugin

    if from_k9s:
        answer_key(from_k9s)
    else:
        print_plugin()


@podthaw.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script that completes podthaw in the shell."""
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(podthaw, {}, "podthaw", "_PODTHAW_COMPLETE").source())


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a name may not fit the locale
    as_plugin = Path(sys.argv[0]).name.startswith("kubectl-")
    sys.exit(run(podthaw, "kubectl podthaw" if as_plugin else "podthaw"))
