"""`podthaw why`."""

import click

from podthaw.api.kinds import STUCK_POD
from podthaw.api.stuck import Diagnosis, Phase, StuckPod, TaskEvidence
from podthaw.rules.text import count, listing
from podthaw_cli.render.output import age, notify, paint, print_items, print_table, say
from podthaw_cli.scope import Scope
from podthaw_cli.sources.opening import open_source

_BRIEF_TASKS = 6


def full_name(record: StuckPod) -> str:
    return "/".join(filter(None, [record.spec.namespace, record.spec.pod_name]))


def _line(label: str, text: str) -> None:
    say(f"  {label + ':':<14}{text}")


def _print_tasks(tasks: list[TaskEvidence], stacks: bool) -> None:
    kill = {True: "pending", False: "no", None: None}
    rows = [(t.container, t.pid, t.tid, t.state, kill[t.kill_pending], t.wchan, t.command) for t in tasks]
    print_table(("CONTAINER", "PID", "TID", "STATE", "SIGKILL", "WAITS-IN", "COMMAND"), rows, indent="    ")
    by_stack: dict[tuple[str, ...], list[str]] = {}
    for task in tasks if stacks else ():
        by_stack.setdefault(tuple(task.stack), []).append(str(task.tid))
    for stack, tids in by_stack.items():
        if stack:
            say(f"    Kernel stack of {listing(tids, 8)}: {' < '.join(stack)}")


def _print_case(record: StuckPod, diagnosis: Diagnosis, now: float | None, detailed: bool) -> None:
    status, evidence = record.status, record.status.evidence
    _line("Why", diagnosis.summary)
    _line(
        "Held up at",
        (diagnosis.stage or "-") + (f" (also: {', '.join(diagnosis.other_causes)})" if diagnosis.other_causes else ""),
    )
    if status.phase != Phase.RESOLVED:
        click.echo(
            f"  Force delete: {paint(diagnosis.force_delete if diagnosis.force_delete.isalpha() else '?')}", nl=False
        )
        say(f". {diagnosis.force_delete_reason}")
        _line("Next step", diagnosis.next_step)
    for condition in status.conditions:
        _line("podthaw", condition.message)
    for action in status.actions if detailed else status.actions[-1:]:
        _line("Action", f"{action.action} {age(action.at, now)} ago: {action.outcome}. {action.detail}")
    if evidence is None:
        _line("Evidence", "none from the node")
        return
    tasks = count(evidence.task_count, "task") if evidence.task_count is not None else "tasks not all listed"
    _line("Evidence", f"{age(evidence.sampled_at, now)} old, {tasks}" + "".join(f"; {gap}" for gap in evidence.gaps))
    if shown := evidence.tasks if detailed else [task for task in evidence.tasks if not task.sandbox][:_BRIEF_TASKS]:
        _print_tasks(shown, stacks=detailed)
    if detailed and evidence.truncated:
        say("    The evidence lists only the most telling tasks, cgroups and mounts.")


def show_why(scope: Scope, output: str | None) -> None:
    source = open_source(scope)
    records = sorted(source.stuck(), key=full_name)
    if output in ("json", "yaml"):
        print_items(STUCK_POD, records, output)
    elif not records:
        hint = "" if scope.all_namespaces or scope.local or scope.recording else " Use -A for every namespace."
        notify(
            f"The pod {scope.pod} is not stuck terminating." if scope.pod else f"No stuck pods {source.where}.{hint}"
        )
    else:
        groups: dict[object, list[StuckPod]] = {}
        for record in records:
            shared = record.status.diagnosis and record.status.diagnosis.group
            groups.setdefault(shared if shared and output != "wide" else id(record), []).append(record)
        for index, members in enumerate(sorted(groups.values(), key=len, reverse=True)):
            first, diagnosis = members[0], members[0].status.diagnosis
            click.echo(nl=bool(index))
            if len(members) > 1 and diagnosis:
                say(f"{len(members)} pods, {diagnosis.group}")
                _line("Pods", listing(map(full_name, members), 20))
                _line("For example", full_name(first))
            else:
                where = f" on {first.spec.node_name}" if first.spec.node_name else ""
                say(
                    f"{full_name(first)}{where}: {diagnosis.cause if diagnosis else 'not diagnosed'} ({first.status.phase})"
                )
            if diagnosis:
                _print_case(first, diagnosis, source.now(), detailed=output == "wide" or len(records) == 1)
    notify(*source.notices)
