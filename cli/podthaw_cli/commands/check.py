"""`podthaw check`: reads the options, collects a CheckBundle, and reports what check_rules.py and `why` find."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from string import ascii_letters

from podthaw.api.ending import EndedBy
from podthaw.api.history import HistorySpec
from podthaw.api.kinds import NODE, POD
from podthaw.api.node_health import NODE_CONDITIONS
from podthaw.api.record import format_time, parse_time
from podthaw.api.usage import (
    CONDITIONS,
    CRASH_LOOPING,
    FAILED,
    NOT_READY,
    RESTARTED,
    PodSnapshot,
    SnapshotReason,
    UsageStatus,
)
from podthaw.bundle.model import Subject
from podthaw.errors import UnusableInput
from podthaw.explain.finding import Finding
from podthaw.history.coverage import HoleCause
from podthaw.history.model import WHOLE
from podthaw.kube.pod_spec import parse_quantity
from podthaw.kube.pods import Pod
from podthaw.reading import Unread
from podthaw.text import count, join_with_and
from podthaw_cli.backends import open_backend
from podthaw_cli.backends.base import NOT_INSTALLED, Backend, has_finished_since, require_clock
from podthaw_cli.backends.history import NoHistory, hole_notices
from podthaw_cli.backends.team import LIMITED_VIEW
from podthaw_cli.commands.check_nodes import NODE_WORDS, node_problems
from podthaw_cli.commands.check_rules import (
    NOT_MEASURED,
    CheckBundle,
    Criteria,
    check_findings,
    failing_holes,
    is_scope_empty,
    present_states,
    unjudged_conditions,
)
from podthaw_cli.commands.check_why import Ignored, joined, node_notices, parse_ignored, unread_lists, unused_notices
from podthaw_cli.commands.investigation import Investigation
from podthaw_cli.commands.suggestions import scope_hint, with_hint
from podthaw_cli.freshness import is_doubtful
from podthaw_cli.render.check import as_junit, as_markdown, print_check
from podthaw_cli.render.explanation import caveats
from podthaw_cli.render.output import notify
from podthaw_cli.render.tables import used_millicores
from podthaw_cli.scope import Scope
from podthaw_cli.times import local_time, parse_moment

_DEFAULT_SPAN_SECONDS = 6 * 3600  # as long as a snapshot is kept
_OPTIONAL_STATES = (FAILED, RESTARTED, NOT_READY)  # not part of `all`, since sound tests cause them too
_MAX_PLAIN_CPUS = 64  # a larger number with no unit has lost its m
_MIN_PLAIN_BYTES = 1 << 20  # a smaller number with no unit has lost its Mi
_MAX_BYTES = 64 << 40


def _quantity(flag: str, text: str, example: str) -> tuple[float, str, str]:
    """The quantity's value, and its number and unit as they were typed."""
    if not (value := parse_quantity(text)):
        raise UnusableInput(f"{flag} takes a quantity such as {example}, not {text!r}")
    number = text.rstrip(ascii_letters)
    return value, number, text.removeprefix(number)


def _millicores(text: str) -> int:
    """Kubernetes takes any unit for any resource, and a budget of 100M CPUs would pass every pod."""
    cpus, number, unit = _quantity("--max-cpu", text, "500m")
    if unit not in ("", "m", "u", "n"):
        raise UnusableInput(f"--max-cpu {text} is {cpus:,.0f} CPUs: did you mean {number}m?")
    if not unit and cpus > _MAX_PLAIN_CPUS:
        raise UnusableInput(
            f"--max-cpu {text} is {cpus:,.0f} CPUs: write {number}m, or {cpus * 1000:.0f}m if you mean it"
        )
    if cpus < 0.001:
        raise UnusableInput(f"--max-cpu {text} is less than 1m, a thousandth of a CPU")
    return round(cpus * 1000)


def _bytes(text: str) -> int:
    value, number, unit = _quantity("--max-memory", text, "256Mi")
    if unit in ("m", "u", "n") or value < 1 or (not unit and value < _MIN_PLAIN_BYTES):
        raise UnusableInput(f"--max-memory {text} is {value:g} bytes: did you mean {number}Mi?")
    if value > _MAX_BYTES:
        raise UnusableInput(f"--max-memory {text} is more than any node has: give a quantity such as 256Mi")
    return round(value)


def _criteria(max_cpu: str | None, max_memory: str | None, fail_on: Sequence[str]) -> Criteria:
    known = (*CONDITIONS, CRASH_LOOPING, *_OPTIONAL_STATES)
    by_lowercase = {condition.lower(): condition for condition in known}
    words = [word.strip() for text in fail_on for word in text.split(",")]
    failing = {CRASH_LOOPING}
    named = set()
    node_words = {word.lower(): kind for word, kind in NODE_WORDS.items()}
    of_nodes: set[str] = set()
    named_of_nodes = set()
    for word in words:
        if word.lower() == "all":
            failing.update(CONDITIONS)
        elif word.lower() in by_lowercase:
            named.add(by_lowercase[word.lower()])
        elif word.lower() == "nodes":
            of_nodes.update(NODE_CONDITIONS)
        elif word.lower() in node_words:
            named_of_nodes.add(node_words[word.lower()])
        else:
            raise UnusableInput(
                f"--fail-on takes all, or some of {', '.join(known)}; "
                f"or nodes, or a node's condition such as KubeletUnhealthy; not {word!r}"
            )
    return Criteria(
        max_millicores=None if max_cpu is None else _millicores(max_cpu),
        max_memory_bytes=None if max_memory is None else _bytes(max_memory),
        fail_on=failing | named,
        required=named,
        of_nodes=frozenset(of_nodes | named_of_nodes),
        required_of_nodes=frozenset(named_of_nodes),
    )


class _Collector:
    """Fills a CheckBundle. A pod becomes a subject through its history, its figures, a snapshot or its object."""

    def __init__(self, backend: Backend, bundle: CheckBundle, has_since: bool, needs_history: bool) -> None:
        self._backend = backend
        self._bundle = bundle
        self._has_since = has_since
        self._needs_history = needs_history
        self._oom_endings: list[PodSnapshot] = []

    def _lack_history(self, error: NoHistory) -> None:
        if not self._needs_history:
            self._backend.notices.append(f"Leaked processes and deleted pods are not checked, because {error}.")
        elif self._has_since:
            raise error
        elif not self._backend.is_saved:
            self._bundle.history_unread = Unread("the history", str(error))

    def history(self) -> None:
        """A recording with no history is a moment, and is judged as one. A cluster has a past, seen or not."""
        bundle = self._bundle
        try:
            bundle.history = self._backend.past(HistorySpec(format_time(bundle.start), placements=True))
        except NoHistory as error:
            self._lack_history(error)
        for _, past in bundle.history.pasts():
            bundle.add_subject(past.run.uid, past.run.namespace, past.run.name)
            bundle.pasts[past.run.uid] = past

    def _add_lifetime_usage(self, uid: str, status: UsageStatus) -> None:
        """A status covers the pod's whole life. So with --since it counts only for a pod that has no history."""
        past = self._bundle.pasts.get(uid)
        if not (self._has_since and past and past.steps.get(WHOLE)):
            self._bundle.lifetime_usage.setdefault(uid, []).append(status)

    def usage(self) -> None:
        backend, bundle = self._backend, self._bundle
        for usage in (*backend.usages(), *backend.finished(bundle.start), *backend.unsampled()):
            uid = usage.spec.pod_uid
            bundle.add_subject(uid, usage.metadata.namespace, usage.metadata.name)
            if not is_doubtful(usage.status, bundle.now):
                bundle.usage[uid] = usage.status
                self._add_lifetime_usage(uid, usage.status)

    def snapshots(self) -> None:
        bundle = self._bundle
        for snapshot in self._backend.snapshots():
            spec, status = snapshot.spec, snapshot.status
            if spec.reason == SnapshotReason.ENDED:  # its figures are of one moment of one of its pods
                if status.ending and status.ending.by == EndedBy.OOM_KILLER:
                    self._oom_endings.append(snapshot)
                continue
            has_figures = used_millicores(status) is not None
            if spec.reason != SnapshotReason.OOM_KILL and not has_figures:
                continue
            if self._has_since and parse_time(status.sampled_at or format_time(0)) < bundle.start:
                continue
            uid = spec.pod_uid
            if uid not in bundle.subjects:
                bundle.add_subject(uid, spec.namespace, spec.pod_name)
                bundle.gone.add(uid)
            bundle.snapshots.setdefault(uid, []).append(snapshot)
            # A snapshot of a pod that still runs is from earlier, and alone must not pass for a measurement of it.
            if has_figures and (uid in bundle.gone or uid in bundle.lifetime_usage):
                self._add_lifetime_usage(uid, status)

    def without_podthaw(self) -> list[Pod]:
        """Each pod that ran is a subject with no figures, which meets no budget."""
        backend, bundle = self._backend, self._bundle
        backend.notices[:] = [notice for notice in backend.notices if notice not in (NOT_INSTALLED, LIMITED_VIEW)]
        self._lack_history(NoHistory("podthaw is not installed in this cluster"))
        pods = backend.pods() or []
        for pod in pods:
            if (pod.spec.node_name and not pod.finished) or has_finished_since(pod, bundle.start):
                bundle.add_subject(pod.metadata.uid, pod.metadata.namespace, pod.metadata.name)
        return pods

    def pod_objects(self, pods: Sequence[Pod], criteria: Criteria) -> None:
        """A pod that never ran is checked only if its state fails the check."""
        bundle = self._bundle
        for pod in pods:
            metadata = pod.metadata
            bundle.pods[metadata.uid] = pod
            if any(state.cause in criteria.fail_on for state in present_states(Subject.of_pod(pod), bundle)):
                bundle.add_subject(metadata.uid, metadata.namespace, metadata.name)

    def oom_kills(self) -> None:
        """The backend gives these by name. Of several pods with one name, the last that was found is the present one."""
        bundle = self._bundle
        uids = {(subject.namespace, subject.name): uid for uid, subject in bundle.subjects.items()}
        for namespace, name in self._backend.oom_killed(bundle.start if self._has_since else None):
            uid = uids.get((namespace, name))
            if uid is None:
                uid = f"{namespace}/{name}"  # stands in for the UID
                bundle.add_subject(uid, namespace, name)
                bundle.gone.add(uid)
            bundle.oom_killed.add(uid)

    def oom_endings(self) -> None:
        """These tell of kills whose pod, and even whose node, is gone. A record has the UID of only its last pod."""
        bundle, scope = self._bundle, self._bundle.scope
        uids = {(subject.namespace, subject.name): uid for uid, subject in bundle.subjects.items()}
        for snapshot in self._oom_endings:
            spec = snapshot.spec
            assert snapshot.status.ending is not None
            for ended in snapshot.status.ending.recent:
                is_in_scope = scope.pod in (None, ended.pod_name) and scope.node in (None, ended.node_name)
                if not is_in_scope or parse_time(ended.at) < bundle.start:
                    continue
                uid = uids.get((spec.namespace, ended.pod_name), f"{spec.namespace}/{ended.pod_name}")
                if ended.pod_name == spec.pod_name:
                    uid = spec.pod_uid
                if uid not in bundle.subjects:
                    if scope.selector:
                        continue  # its labels are not known
                    bundle.add_subject(uid, spec.namespace, ended.pod_name)
                    bundle.gone.add(uid)
                    uids.setdefault((spec.namespace, ended.pod_name), uid)
                bundle.oom_killed.add(uid)

    def coverage(self, until: float) -> None:
        backend, bundle = self._backend, self._bundle
        bundle.leaks = backend.leaks(bundle.history)
        bundle.all_holes = bundle.history.holes(bundle.start, until)
        home = backend.home if bundle.namespace is None else None
        bundle.holes = failing_holes(bundle.all_holes, bundle.history, home, self._has_since)
        bundle.unread_files = list(backend.unread)


def _collect(backend: Backend, scope: Scope, criteria: Criteria, since: str | None, ignored: Ignored) -> CheckBundle:
    stuck = backend.stuck()  # first, since that also tells the API server's time, and whether the user is a team
    if since is None:
        until = backend.now() or 0
        start = max(0, int(until) - _DEFAULT_SPAN_SECONDS)
    else:
        until = require_clock(backend)
        start = parse_moment("--since", since, until)
    bundle = CheckBundle(
        scope=scope, namespace=backend.namespace, start=start, is_team=backend.is_team, stuck_pods=stuck
    )
    collector = _Collector(backend, bundle, has_since=since is not None, needs_history=not ignored.history)
    if backend.lacks_podthaw():
        bundle.now = backend.now()
        collector.pod_objects(collector.without_podthaw(), criteria)
    else:
        collector.history()
        bundle.now = backend.estimated_now()
        collector.usage()
        if not backend.is_saved:  # saved records reach back for days, and to nodes that were not recorded
            collector.snapshots()
        collector.pod_objects(backend.listed_pods or (), criteria)
    collector.oom_endings()
    collector.oom_kills()
    collector.coverage(until)
    return bundle


def _nothing_matches(backend: Backend, scope: Scope, span: str) -> str:
    labels = f" with the labels {scope.selector}" if scope.selector else ""
    node = f" on the node {scope.node}" if scope.node else ""
    where = backend.where
    if backend.is_saved and backend.namespace:
        where = f"in the namespace {backend.namespace} {where}"
    return f"no pod{labels} ran{node} {where}{span}: look for a typo, or give --allow-empty if that is expected"


def _notices(bundle: CheckBundle, criteria: Criteria, has_since: bool) -> list[str]:
    """What was not seen, and yet does not fail the check."""
    notices = []
    optional = criteria.fail_on - criteria.required
    skipped = Counter(cause for uid in bundle.subjects for cause in optional & unjudged_conditions(uid, bundle))
    if skipped:
        counts = [f"{cause} in {count(pods, 'pod')}" for cause, pods in sorted(skipped.items())]
        notices.append(f"Not checked: {join_with_and(counts)}.")
    notices += hole_notices(
        hole for hole in bundle.all_holes if hole.cause == HoleCause.GAP and hole not in bundle.holes
    )
    if has_since or any(hole.cause == HoleCause.LATE_START for hole in bundle.all_holes):
        notices += bundle.history.late_start(bundle.start)
    return notices


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UnusableInput(f"cannot write {path}: {error.strerror}") from error


def run_check(
    scope: Scope,
    max_cpu: str | None,
    max_memory: str | None,
    output: str | None,
    fail_on: Sequence[str] = (),
    since: str | None = None,
    junit: Path | None = None,
    markdown: Path | None = None,
    allow_empty: bool = False,
    ignore: Sequence[str] = (),
) -> int:
    criteria = _criteria(max_cpu, max_memory, fail_on)
    ignored = parse_ignored(ignore)
    backend = open_backend(scope)
    bundle = _collect(backend, scope, criteria, since, ignored)
    findings = check_findings(bundle, criteria)

    has_since = since is not None
    is_empty = is_scope_empty(bundle, findings)
    checked = list(bundle.subjects.values())
    notices = _notices(bundle, criteria, has_since)
    of_nodes = list(node_problems(backend, bundle, criteria))
    if not ignored.why:
        explanation = Investigation(backend, scope, reads_logs=False).of_scope(bundle.stuck_pods)
        unread = list(unread_lists(explanation, backend.namespace))
        findings = [*joined(findings, explanation, ignored, bundle.start if has_since else None), *unread]
        checked += [
            Subject.of_pod(pod) for pod in bundle.pods.values() if not pod.finished
        ]  # also those that never ran
        is_empty = is_empty and not (checked or explanation.findings or unread)
        notices += unused_notices(explanation) + node_notices(explanation, of_nodes + findings) + caveats(explanation)
    told = {(finding.subject.name, finding.cause) for finding in of_nodes if finding.cause != NOT_MEASURED}
    findings = [f for f in findings if f.subject.kind != NODE.name or (f.subject.name, f.cause) not in told]
    findings = [finding for finding in (*of_nodes, *findings) if finding.cause not in ignored.causes]

    span = f" since {local_time(bundle.start)}" if has_since else ""
    refusal = None
    if is_empty and not allow_empty:
        refusal = with_hint(_nothing_matches(backend, scope, span), scope_hint(backend, scope))
        findings.insert(0, Finding(Subject(POD.name, "", backend.namespace), NOT_MEASURED, refusal))

    # Pods that had the same name in turn, as a StatefulSet's do, count as one.
    pods = list(dict.fromkeys(subject._replace(uid=None) for subject in checked))
    summary = f"Checked {count(len(pods), 'pod')} {backend.where}{span}: {count(len(findings), 'problem')}."
    notices += dict.fromkeys(backend.notices)
    if not refusal:
        print_check(findings, len(pods), bundle.start if has_since else None, summary, output)
        notify(*notices)
    # The files are written after a refusal too, so that CI does not show an older report.
    if junit:
        _write(junit, as_junit(findings, pods, notices), "w")
    if markdown:
        _write(markdown, as_markdown(findings, summary, notices), "a")
    if refusal:
        raise UnusableInput(refusal)
    return 1 if findings else 0
