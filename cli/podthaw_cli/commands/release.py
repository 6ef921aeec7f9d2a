"""MERGED"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import NamedTuple

import click

from podthaw.api.kinds import RELEASE
from podthaw.api.release import PodRelease, ReleasePhase
from podthaw.api.stuck import Action, Cause, Phase, Reason, StuckPod
from podthaw.errors import UnusableInput
from podthaw.explain.terminating.diagnosis import KERNEL_CAUSES
from podthaw.text import count, listing
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.backends.releases import Releases
from podthaw_cli.proposals import Member, Proposal, proposals_for, remedies_of
from podthaw_cli.render.findings import print_stuck_pods
from podthaw_cli.render.output import as_document, notify, print_document, print_items, say
from podthaw_cli.render.remedies import bystander_lines, full_name, question_lines
from podthaw_cli.scope import Scope, without_pod_prefix

# MERGED: Creates the PodReleases of an approved proposal, and follows them and their pods to the end.

_POLL_SECONDS = 0.5
_QUIET_SECONDS = 5  # for which a release may be pending before the reason is told
_PASSING_SECONDS = 25  # the kubelet's retries pass through other causes on their way
_LASTING_CAUSES = (*KERNEL_CAUSES, Cause.FINALIZER, Cause.ADMISSION_BLOCKED)


class Ending(NamedTuple):
    releases: list[PodRelease]
    staying: list[StuckPod]
    well: bool


def _diagnosed_since(record: StuckPod, release: PodRelease, action_at: str) -> bool:
    status = record.status
    busy = any(condition.reason in (Reason.RELEASING, Reason.APPROVED) for condition in status.conditions)
    looked = status.evidence is None or (status.evidence.sampled_at or "") > action_at
    only_the_object_changed = release.spec.action in (Action.REMOVE_FINALIZERS, Action.FORCE_DELETE)
    return not busy and (looked or only_the_object_changed)


def _reason(record: StuckPod) -> object:
    diagnosis = record.status.diagnosis
    return record.metadata.name, diagnosis and (diagnosis.cause, diagnosis.blocker)


def _will_stay(record: StuckPod, for_a_new_reason: bool, seconds: float) -> bool:
    """The old reason proves nothing at first: the operator keeps it on record while the kubelet cleans up."""
    if record.status.diagnosis and record.status.diagnosis.cause in _LASTING_CAUSES and for_a_new_reason:
        return True
    return seconds > _PASSING_SECONDS and any(remedy.action != Action.FORCE_DELETE for remedy in remedies_of(record))


def _how_many_stay(proposal: Proposal, staying: int) -> str:
    if (pods := len(proposal.members)) > 1:
        return f"{staying} of the {pods} pods stay{'s' * (staying == 1)}" if staying else f"All {pods} pods are gone"
    subject = "Its processes are" if proposal.members[0].record.status.phase == Phase.ORPHANED else "The pod is"
    return f"{subject} {'still there' if staying else 'gone'}"


class Follower:
    def __init__(self, releases: Releases, tell: Callable[[str], None], timeout: float) -> None:
        """`timeout` is for each release to end, and again for the pods to go."""
        self._releases, self._tell, self._timeout = releases, tell, timeout

    def run(self, proposal: Proposal, dry_run: bool) -> Ending:
        """One after another, so that none goes stale behind the rate limit, and a failure stops the rest."""
        began, ended = time.monotonic(), list[PodRelease]()
        asking = proposal.members[:1] if proposal.one_action else proposal.members
        for done, member in enumerate(asking, 1):
            if ended and self._current(member.record) is None:
                continue
            ended.append(release := self._await_end(member, dry_run))
            lead = f"{full_name(member.record)}: " if len(asking) > 1 else ""
            worked = release.status.phase == ReleasePhase.SUCCEEDED
            self._tell(f"{lead}{'' if worked else f'{release.status.phase}. '}{release.status.detail}")
            self._tell_of_bystanders(member.record, release)
            if not worked and self._current(member.record):  # one that went by itself meanwhile is no failure
                if done < len(asking):
                    self._tell(f"Nothing was asked for the other {count(len(asking) - done, 'pod')}.")
                return Ending(ended, [], False)
        if dry_run:
            return Ending(ended, [], True)
        staying = self._await_pods(proposal, ended[0])
        self._tell(f"{_how_many_stay(proposal, len(staying))}, after {time.monotonic() - began:.0f} s.")
        return Ending(ended, staying, not staying)

    def _tell_of_bystanders(self, known: StuckPod, release: PodRelease) -> None:
        record = self._releases.record(known)
        for action in record.status.actions if record else ():
            if action.id == release.action_id:
                for line in bystander_lines(action):
                    self._tell(line)

    def _current(self, known: StuckPod) -> StuckPod | None:
        """None once the pod is gone."""
        record = self._releases.record(known)
        if record is None:
            raise UnusableInput(f"the StuckPod {known.metadata.name} was deleted, so the pod cannot be followed")
        return None if record.status.phase == Phase.RESOLVED else record

    def _await_end(self, member: Member, dry_run: bool) -> PodRelease:
        release, began, told = self._releases.create(member.record, member.remedy, dry_run), time.monotonic(), None
        try:
            while not (release := self._releases.release(release)).finished:
                waited, status = time.monotonic() - began, release.status
                if waited > self._timeout:
                    raise UnusableInput(self._give_up(member, release))
                if waited > _QUIET_SECONDS and status.phase == ReleasePhase.PENDING and status.detail != told:
                    self._tell(told := status.detail or "")
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            self._tell(f"{self._withdraw(release)}.")
            raise
        return release

    def _withdraw(self, release: PodRelease) -> str:
        """So that nothing happens behind the back of someone who has stopped watching."""
        name = release.metadata.name
        if self._releases.release(release).status.phase not in (None, ReleasePhase.PENDING):
            return f"It has begun; see kubectl get podrelease {name}"
        self._releases.withdraw(release)
        return f"The PodRelease {name} was withdrawn"

    def _give_up(self, member: Member, release: PodRelease) -> str:
        why = release.status.detail or "The operator has not answered."
        troubles = self._releases.cluster.troubles([member.record.spec.node_name])
        return " ".join([f"no outcome in {self._timeout:.0f} s.", why, *troubles, self._withdraw(release)])

    def _await_pods(self, proposal: Proposal, release: PodRelease) -> list[StuckPod]:
        """Those that stay: for a reason that will not pass, or beyond the timeout."""
        first = self._releases.record(proposal.members[0].record)
        action_at = next((a.at for a in (first.status.actions if first else ()) if a.id == release.action_id), "")
        left, began, since = [member.record for member in proposal.members], time.monotonic(), dict[object, float]()
        before = set(map(_reason, left))
        while left := list(filter(None, map(self._current, left))):
            now, settled = time.monotonic(), 0
            for record in (record for record in left if _diagnosed_since(record, release, action_at)):
                is_new, lasted = (reason := _reason(record)) not in since, now - since.setdefault(reason, now)
                if _will_stay(record, reason not in before, lasted):
                    settled += 1
                elif is_new and reason not in before and record.status.diagnosis and len(proposal.members) == 1:
                    self._tell(f"Waiting for the kubelet. {record.status.diagnosis.summary}")
            if settled == len(left) or now - began > self._timeout:
                break
            time.sleep(_POLL_SECONDS * max(1, len(left) / 10))
        return left


# MERGED: `podthaw release`.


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
