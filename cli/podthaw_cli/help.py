"""What --help prints beyond the options: the order of the commands, their whole summaries, and examples."""

import inspect

import click

# In the order of the list of commands. The empty name is podthaw itself.
EXAMPLES = {
    "": {
        "why": "what is broken in this namespace",
        "why -A": "in the whole cluster",
        "why deploy/web": "with one workload",
        "why --help": "more on one command",
    },
    "why": {
        "why -A": "all that is broken, the gravest first",
        "why shop/db-0": "one pod, as NAMESPACE/NAME, also if it is gone",
        "why deploy web -n shop": "one workload; also svc/web, pvc/data, ns/shop or node/node1",
        "why nodes": "every object of a kind",
        "why web --since 12h": "also trouble that is over, with a timeline",
        "why -A --visit": "also what the nodes' kernels say, with nothing installed",
        "why --from dump.tar.gz": "from saved objects; - reads them from a pipe",
    },
    "check": {
        "check -A": "exit 1 if anything is wrong",
        "check --since 1h --max-memory 256Mi": "also a budget, for all that ran in the last hour",
    },
    "release": {
        "release db-0": "show the remedy, and ask",
        "release node/worker-1": "bring back its kubelet or runtime",
        "release --all -n shop --dry-run": "what would be done for each stuck pod",
    },
    "top": {
        "top -A --sort-by memory": "every pod, the largest first",
        "top deploy/web --containers": "the containers of one workload",
        "top pod db-0 --threads": "the threads of one pod",
        "top nodes": "whole nodes",
        "top --visit": "with nothing installed, through a short-lived pod",
        "top -A --at 03:10": "as it was then",
    },
    "describe": {"describe db-0": "why it hangs or is slow", "describe node/node1": "what uses that node"},
    "inspect": {
        "inspect db-0": "what it is doing now",
        "inspect db-0 --seconds 20s --flamegraph db.svg": "for longer, with a flame graph",
    },
    "history": {
        "history db-0 --since 03:00 --until 03:10": "ten minutes of one pod",
        "history deploy/web --since 1d -o csv": "a day of one workload",
    },
    "recommend": {
        "recommend -A": "for every workload",
        "recommend deploy/web -o patch": "as a patch for kubectl",
    },
    "snapshots": {
        "snapshots -A": "list them",
        "snapshots db-0": "those of one pod, with its processes",
        "snapshots deploy/web": "those of a workload, also of pods that are gone",
    },
    "live": {"live -A": "browse the cluster", "live --from node1.tar.gz": "play a recording"},
    "capture": {
        "capture node1.tar.gz --node node1 --since 2h": "record a node, with its history",
        "capture clean.tar.gz --from node1.tar.gz": "strip a recording before you share it",
    },
    "status": {"status": "the operator and every node", "status --node node1 -o wide": "one node, in detail"},
    "install": {
        "install --image IMAGE": "install or upgrade",
        "install --mode DryRun --timeout 3m": "only report what it would remedy",
    },
    "uninstall": {"uninstall": "remove all of it", "uninstall --keep-history": "leave the history on the nodes"},
    "mcp": {
        "mcp --context staging": "the command for an assistant's list of MCP servers",
        "mcp --no-logs": "and keep containers' logs from the model",
        "mcp --from node1.tar.gz": "answer from a recording",
    },
    "k9s": {"k9s": "save it with: podthaw k9s > ~/.config/k9s/plugins/podthaw.yaml"},
    "completion": {"completion bash": "load it with: source <(podthaw completion bash)"},
}


def _write_examples(name: str, context: click.Context, formatter: click.HelpFormatter) -> None:
    program = context.find_root().info_name
    with formatter.section("Examples"):
        formatter.write_dl([(f"{program} {words}", what) for words, what in EXAMPLES[name].items()], col_max=44)


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_examples(self.name or "", ctx, formatter)
        super().format_options(ctx, formatter)


class CommandGroup(click.Group):
    command_class = _Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self.commands, key=list(EXAMPLES).index)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """click would cut each summary at the end of the line."""
        helps = {name: inspect.cleandoc(self.commands[name].help or "") for name in self.list_commands(ctx)}
        with formatter.section("Commands"):
            formatter.write_dl([(name, text.partition("\n\n")[0]) for name, text in helps.items()])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        _write_examples("", ctx, formatter)
        self.format_commands(ctx, formatter)
        click.Command.format_options(self, ctx, formatter)
