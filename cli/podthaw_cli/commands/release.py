"""`podthaw release`: chooses a remedy for each stuck pod, asks for approval, and follows the pods until they are gone.

The command does nothing to a pod itself. It creates a PodRelease, which the operator and the sidecar check and carry out.
`Follower` waits for each PodRelease to end, and then for its pods to go. The live view uses it too.
A node or a running pod goes to `repair.py`.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import NamedTuple

import click

from podthaw.api.kinds import NODE, POD, RELEASE
from podthaw.api.release import PodRelease, ReleasePhase, ReleaseSpec
from podthaw.api.stuck import Action, ActionRecord, Cause, Phase, Reason, StuckPod
from podthaw.bundle.model import Subject
from podthaw.errors import UnusableInput
from podthaw.explain.terminating.diagnosis import KERNEL_CAUSES
from podthaw.text import count, listing
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.backends.releases import POLL_SECONDS, Releases
from podthaw_cli.commands.lookup import Takes, scope_of, wrong_kind
from podthaw_cli.commands.release_steps import ask_approval, await_end, choose_remedy, require_a_terminal
from podthaw_cli.commands.repair import Repair
from podthaw_cli.commands.suggestions import as_typed, did_you_mean, near_hint, near_names, scope_hint, with_hint
from podthaw_cli.proposals import PodRemedy, Proposal, proposals_for, remedies_of
from podthaw_cli.render.output import as_document, notify, print_document, print_items, say
from podthaw_cli.render.remedies import bystander_lines, full_pod_name, question_lines
from podthaw_cli.render.stuck_pods import print_stuck_pods
from podthaw_cli.scope import Scope
from podthaw_cli.subjects import SHORT_NAMES, TypedSubject, known_kind, parse_subject, unknown_kind

_PASSING_SECONDS = 25  # the kubelet's retries pass through other causes on their way
_LASTING_CAUSES = (*KERNEL_CAUSES, Cause.FINALIZER, Cause.ADMISSION_BLOCKED)


class ReleaseResult(NamedTuple):
    releases: list[PodRelease]
    staying: list[StuckPod]
    succeeded: bool


def _diagnosed_since(record: StuckPod, release: PodRelease, action_at: str) -> bool:
    """Whether the diagnosis is newer than the action."""
    status = record.status
    busy = any(condition.reason in (Reason.RELEASING, Reason.APPROVED) for condition in status.conditions)
    has_new_evidence = status.evidence is None or (status.evidence.sampled_at or "") > action_at
    only_the_object_changed = release.spec.action in (Action.REMOVE_FINALIZERS, Action.FORCE_DELETE)
    return not busy and (has_new_evidence or only_the_object_changed)


def _reason_key(record: StuckPod) -> object:
    """Changes when the pod is held by something else."""
    diagnosis = record.status.diagnosis
    return record.metadata.name, (diagnosis.cause, diagnosis.blocker) if diagnosis else None


def _will_stay(record: StuckPod, for_a_new_reason: bool, seconds: float) -> bool:
    """The old reason proves nothing at first: the operator keeps it on record while the kubelet cleans up."""
    if record.status.diagnosis and record.status.diagnosis.cause in _LASTING_CAUSES and for_a_new_reason:
        return True
    return seconds > _PASSING_SECONDS and any(remedy.action != Action.FORCE_DELETE for remedy in remedies_of(record))


def _how_many_stay(proposal: Proposal, staying: int) -> str:
    pods = len(proposal.members)
    if pods == 1:
        subject = "Its processes are" if proposal.members[0].record.status.phase == Phase.ORPHANED else "The pod is"
        return f"{subject} {'still there' if staying else 'gone'}"
    if not staying:
        return f"All {pods} pods are gone"
    return f"{staying} of the {pods} pods {'stays' if staying == 1 else 'stay'}"


class Follower:
    """Creates the PodReleases of an approved proposal, and follows them and their pods to the end."""

    def __init__(self, releases: Releases, tell: Callable[[str], None], timeout: float) -> None:
        """`timeout` is for each release to end, and again for the pods to go."""
        self._releases = releases
        self._tell = tell
        self._timeout = timeout

    def run(self, proposal: Proposal, dry_run: bool) -> ReleaseResult:
        """The releases are made one by one, so that none goes stale behind the rate limit and a failure stops the rest."""
        began = time.monotonic()
        ended: list[PodRelease] = []
        to_release = proposal.members[:1] if proposal.one_action else proposal.members
        for done, member in enumerate(to_release, 1):
            if ended and self._current(member.record) is None:
                continue
            release = self._await_end(member, dry_run)
            ended.append(release)
            succeeded = release.status.phase == ReleasePhase.SUCCEEDED
            pod = f"{full_pod_name(member.record)}: " if len(to_release) > 1 else ""
            phase = "" if succeeded else f"{release.status.phase}. "
            self._tell(f"{pod}{phase}{release.status.detail}")
            self._tell_of_bystanders(member.record, release)
            if not succeeded and self._current(member.record):  # a pod that went by itself meanwhile is no failure
                if done < len(to_release):
                    self._tell(f"Nothing was asked for the other {count(len(to_release) - done, 'pod')}.")
                return ReleaseResult(ended, [], succeeded=False)
        if dry_run:
            return ReleaseResult(ended, [], succeeded=True)
        staying = self._await_pods(proposal, ended[0])
        self._tell(f"{_how_many_stay(proposal, len(staying))}, after {time.monotonic() - began:.0f} s.")
        return ReleaseResult(ended, staying, succeeded=not staying)

    def _action_of(self, known: StuckPod, release: PodRelease) -> ActionRecord | None:
        record = self._releases.record(known)
        if record is None:
            return None
        return next((action for action in record.status.actions if action.id == release.action_id), None)

    def _tell_of_bystanders(self, known: StuckPod, release: PodRelease) -> None:
        if action := self._action_of(known, release):
            for line in bystander_lines(action):
                self._tell(line)

    def _current(self, known: StuckPod) -> StuckPod | None:
        """The StuckPod as it is now, or None once the pod is gone."""
        record = self._releases.record(known)
        if record is None:
            raise UnusableInput(f"the StuckPod {known.metadata.name} was deleted, so the pod cannot be followed")
        return None if record.status.phase == Phase.RESOLVED else record

    def _await_end(self, member: PodRemedy, dry_run: bool) -> PodRelease:
        record = member.record
        release = self._releases.create(ReleaseSpec(record.metadata.name, record.spec.pod_uid), member.remedy, dry_run)
        return await_end(self._releases, release, record.spec.node_name, self._tell, self._timeout)

    def _await_pods(self, proposal: Proposal, release: PodRelease) -> list[StuckPod]:
        """Waits for the pods to go. Returns those that stay for a reason that will not pass, or beyond the timeout."""
        action = self._action_of(proposal.members[0].record, release)
        action_at = action.at if action else ""
        left = [member.record for member in proposal.members]
        began = time.monotonic()
        old_reasons = set(map(_reason_key, left))
        first_seen: dict[object, float] = {}  # by reason
        while left := list(filter(None, map(self._current, left))):
            now = time.monotonic()
            staying = 0
            for record in left:
                if not _diagnosed_since(record, release, action_at):
                    continue
                reason = _reason_key(record)
                is_new = reason not in old_reasons
                is_first_sight = reason not in first_seen
                lasted = now - first_seen.setdefault(reason, now)
                if _will_stay(record, is_new, lasted):
                    staying += 1
                elif is_new and is_first_sight and record.status.diagnosis and len(proposal.members) == 1:
                    self._tell(f"Waiting for the kubelet. {record.status.diagnosis.summary}")
            if staying == len(left) or now - began > self._timeout:
                break
            time.sleep(POLL_SECONDS * max(1, len(left) / 10))
        return left


def _named_pods(words: Sequence[str]) -> list[TypedSubject]:
    """As with kubectl, one kind can stand before several names."""
    if len(words) > 1 and known_kind(words[0]):
        return [parse_subject([words[0], word]) for word in words[1:]]
    return [TypedSubject(name=word) if known_kind(word) else parse_subject([word]) for word in words]


def _not_stuck(cluster: Cluster, scope: Scope, records: list[StuckPod]) -> str:
    """It only suggests. Nothing is released but by its exact name."""
    name = scope.name or ""
    stuck = [Subject(POD.name, record.spec.pod_name, record.spec.namespace) for record in records]
    here = [pod for pod in stuck if cluster.namespace in (None, pod.namespace)]
    near = near_names(name, (pod.name for pod in here))
    choices = [pod for pod in stuck if pod.name == name] or [pod for each in near for pod in here if pod.name == each]
    refusal = (
        f"no pod {name} is stuck {cluster.where}: it gets a StuckPod once it is overdue, and podthaw why says more"
    )
    if cluster.names(POD, cluster.namespace, name):
        return refusal
    hint = did_you_mean([as_typed(pod, cluster.namespace) for pod in choices])
    return with_hint(refusal, hint or scope_hint(cluster, scope))


def _find_record(source: Cluster, whole: Scope, records: list[StuckPod], typed: TypedSubject) -> StuckPod:
    """Finds a pod by its name or by its UID, which is all that an orphan may have."""
    scope = scope_of(whole, typed)
    cluster, name = source.about(scope), typed.name
    if typed.kind and typed.kind not in SHORT_NAMES:
        raise unknown_kind(typed.kind)
    if typed.kind not in (None, POD.name):
        if any((r.spec.namespace, r.spec.pod_name) == (typed.prefix, name) for r in records):
            raise UnusableInput(f"{typed.prefix} is also a kind, so name that pod as pod/{name} -n {typed.prefix}")
        raise UnusableInput(wrong_kind(cluster, scope, Takes("release", (POD.name, NODE.name))))
    found = [r for r in records if r.spec.pod_uid == name] or [
        r for r in records if r.spec.pod_name == name and cluster.namespace in (None, r.spec.namespace)
    ]
    if not found:
        raise UnusableInput(_not_stuck(cluster, scope, records))
    if len(found) > 1:
        raise UnusableInput(
            f"several stuck pods are called {name}: give the UID, {listing(r.spec.pod_uid for r in found)}"
        )
    return found[0]


def _choose(record: StuckPod, action: str | None, target: str | None) -> PodRemedy | str:
    """The least destructive remedy that fits --action and --target, or why there is none."""
    name = full_pod_name(record)
    diagnosis = record.status.diagnosis
    remedies = remedies_of(record)
    if diagnosis is None:
        return f"{name} is not diagnosed yet: try again in a few seconds"
    if not remedies:
        return f"podthaw has no remedy for {name}. {diagnosis.summary} Next step: {diagnosis.next_step}"
    chosen = choose_remedy(remedies, name, action, target, diagnosis.cause)
    return chosen if isinstance(chosen, str) else PodRemedy(record, chosen)


def _to_repair(releases: Releases, whole: Scope, records: list[StuckPod], typed: TypedSubject) -> ReleaseSpec | None:
    """The node or the running pod that was named. None for a stuck pod, and for a name that `_find_record` refuses."""
    name = typed.name or ""
    if typed.kind == NODE.name:
        if any((r.spec.namespace, r.spec.pod_name) == (typed.prefix, name) for r in records):
            return None
        if node := releases.node_to_repair(name):
            return node
        raise UnusableInput(with_hint(f"there is no node {name}", near_hint(releases.cluster, NODE, name)))
    if typed.kind not in (None, POD.name):
        return None
    namespace = releases.cluster.about(scope_of(whole, typed)).namespace
    is_stuck = any(name == r.spec.pod_uid or (namespace, name) == (r.spec.namespace, r.spec.pod_name) for r in records)
    pod = releases.pod_to_repair(namespace, name) if namespace and not is_stuck else None
    return pod if pod and whole.node in (None, pod.node_name) else None


def _action_named(name: str | None) -> str | None:
    """Corrects the case of a known action. An unknown name passes as it is, since a newer operator may offer it."""
    return next((action for action in Action if name and action.lower() == name.lower()), name)


def _release(
    releases: Releases, proposals: list[Proposal], dry_run: bool, yes: bool, timeout: int
) -> tuple[list[PodRelease], bool]:
    """Returns the PodReleases that were made, and whether every proposal was approved and succeeded."""
    follower = Follower(releases, say, timeout)
    made: list[PodRelease] = []
    succeeded = True
    for index, proposal in enumerate(proposals):
        if index:
            click.echo()
        if not ask_approval(question_lines(releases.with_current_claims(proposal)), must_ask=not (yes or dry_run)):
            succeeded = False
            continue
        result = follower.run(proposal, dry_run)
        made += result.releases
        succeeded = succeeded and result.succeeded
        if result.staying:
            click.echo()
            print_stuck_pods(result.staying, releases.cluster.now(), wide=False)
    return made, succeeded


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
        raise UnusableInput("name the pods or the node to release, or give --all, and not both")
    named_pods = _named_pods(pods)
    cluster = Cluster(scope)
    releases = Releases(cluster)
    records = sorted(releases.open_records(), key=full_pod_name)
    on_the_node = [record for record in records if scope.node in (None, record.spec.node_name)]
    to_repair = {typed: found for typed in named_pods if (found := _to_repair(releases, scope, records, typed))}
    if pods:
        named = [_find_record(cluster, scope, on_the_node, typed) for typed in named_pods if typed not in to_repair]
        wanted = list({record.metadata.name: record for record in named}.values())
    else:
        wanted = [record for record in on_the_node if cluster.namespace in (None, record.spec.namespace)]
    choices = [_choose(record, _action_named(action), target) for record in wanted]
    left_out = [choice for choice in choices if isinstance(choice, str)]
    if pods and left_out:
        raise UnusableInput(left_out[0])
    proposals = proposals_for([choice for choice in choices if isinstance(choice, PodRemedy)], records)
    if proposals and not (yes or dry_run):
        require_a_terminal(proposals[0].members[0].remedy)
    repairs = [Repair(releases, subject, _action_named(action), target, timeout) for subject in to_repair.values()]
    notify(*(f"Left out: {why}" for why in left_out))
    if not choices and not repairs:
        notify(with_hint(f"No stuck pods {cluster.where}.", scope_hint(cluster, scope)))
    with redirect_stdout(sys.stderr if output else sys.stdout):  # with -o, stdout carries only the document
        made, succeeded = _release(releases, proposals, dry_run, yes, timeout)
        for repair in repairs:
            release, worked = repair.run(dry_run, yes)
            if release:
                made.append(release)
            succeeded = succeeded and worked
    if output and len(named_pods) != 1:
        print_items(RELEASE, made, output)
    elif output and made:
        print_document(as_document(RELEASE, made[0]), output)
    return 0 if succeeded and not left_out else 1
