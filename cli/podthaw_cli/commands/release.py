"""`podthaw release`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NamedTuple

import click

from podthaw.api.kinds import RELEASE
from podthaw.api.release import PodRelease
from podthaw.api.stuck import Action, StuckPod
from podthaw.errors import UnusableInput
from podthaw.rules.actions.proposals import Member, Proposal, proposals_for, remedies_of
from podthaw.rules.text import listing
from podthaw_cli.commands.following import Follower
from podthaw_cli.render.output import as_document, notify, print_document, print_items, say
from podthaw_cli.render.remedies import full_name, question_lines
from podthaw_cli.render.stuck import print_stuck_pods
from podthaw_cli.scope import Scope, without_pod_prefix
from podthaw_cli.sources.cluster import Cluster
from podthaw_cli.sources.releases import Releases


class Wish(NamedTuple):
    action: str | None
    target: str | None


def _named(cluster: Cluster, records: list[StuckPod], name: str) -> StuckPod:
    """By its name, or by its UID, which is all that an orphan may have."""
    name = without_pod_prefix(name)
    found = [r for r in records if r.spec.pod_uid == name] or [
        r for r in records if r.spec.pod_name == name and cluster.namespace in (None, r.spec.namespace)
    ]
    if not found:
        raise UnusableInput(
            f"no pod {name} is stuck {cluster.where}: it gets a StuckPod once it is overdue, and podthaw why says more"
        )
    if len(found) > 1:
        raise UnusableInput(
            f"several stuck pods are called {name}: give the UID, {listing(r.spec.pod_uid for r in found)}"
        )
    return found[0]


def _choose(record: StuckPod, wish: Wish) -> Member | str:
    """The least destructive remedy that fits the wish, or why there is none."""
    name, diagnosis, remedies = full_name(record), record.status.diagnosis, remedies_of(record)
    if diagnosis is None:
        return f"{name} is not diagnosed yet: try again in a few seconds"
    if not remedies:
        return f"podthaw has no remedy for {name}. {diagnosis.summary} Next step: {diagnosis.next_step}"
    fitting = [r for r in remedies if wish.action in (None, r.action) and wish.target in (None, r.target)]
    if not fitting:
        offered = listing((f"--action {remedy.action} --target {remedy.target}" for remedy in remedies), 6)
        return f"that is not on offer for {name}, whose cause is {diagnosis.cause}: choose {offered}"
    if len(targets := [remedy.target for remedy in fitting if remedy.action == fitting[0].action]) > 1:
        return (
            f"{fitting[0].action} is offered for several targets of {name}: choose with --target, {listing(targets, 8)}"
        )
    return Member(record, fitting[0])


def _approved(proposal: Proposal, must_ask: bool) -> bool:
    for line in question_lines(proposal):
        say(line)
    if must_ask and not click.confirm("Go on?", default=False):
        say("Nothing was done.")
        return False
    return True


def _action_named(name: str | None) -> str | None:
    """One that this command line does not know may be a newer operator's."""
    return next((action for action in Action if name and action.lower() == name.lower()), name)


def _release(
    releases: Releases, proposals: list[Proposal], dry_run: bool, yes: bool, timeout: int
) -> tuple[list[PodRelease], bool]:
    follower, made, well = Follower(releases, say, timeout), list[PodRelease](), True
    for index, proposal in enumerate(proposals):
        click.echo(nl=bool(index))
        if not _approved(releases.with_current_claims(proposal), must_ask=not (yes or dry_run)):
            well = False
            continue
        ending = follower.run(proposal, dry_run)
        made, well = made + ending.releases, well and ending.well
        if ending.staying:
            click.echo()
            print_stuck_pods(ending.staying, releases.cluster.now(), wide=False)
    return made, well


def run_release(
    scope: Scope,
    pods: Sequence[str],
    every_pod: bool,
    action: str | None,
    target: str | None,
    dry_run: bool,
    yes: bool,
    timeout: int,
    output: str | None,
) -> int:
    if bool(pods) == every_pod:
        raise UnusableInput("name the pods to release, or give --all, and not both")
    cluster, wish = Cluster(scope), Wish(_action_named(action), target)
    releases = Releases(cluster)
    records = sorted(releases.open_records(), key=full_name)
    on_the_node = [record for record in records if scope.node in (None, record.spec.node_name)]
    named = {record.metadata.name: record for record in (_named(cluster, on_the_node, name) for name in pods)}
    wanted = named.values() if pods else [r for r in on_the_node if cluster.namespace in (None, r.spec.namespace)]
    choices = [_choose(record, wish) for record in wanted]
    left_out = [choice for choice in choices if isinstance(choice, str)]
    if pods and left_out:
        raise UnusableInput(left_out[0])
    proposals = proposals_for([choice for choice in choices if isinstance(choice, Member)], records)
    if proposals and not (yes or dry_run or sys.stdin.isatty()):
        remedy = proposals[0].members[0].remedy
        raise UnusableInput(f"there is no terminal to ask on: give --yes to {remedy.summary}, or --dry-run to see more")
    notify(*(f"Left out: {why}" for why in left_out), *([] if choices else [f"No stuck pods {cluster.where}."]))
    with redirect_stdout(sys.stderr if output else sys.stdout):  # which then carries the document alone
        made, well = _release(releases, proposals, dry_run, yes, timeout)
    if output and len(pods) != 1:
        print_items(RELEASE, made, output)
    elif output and made:
        print_document(as_document(RELEASE, made[0]), output)
    return 0 if well and not left_out else 1
