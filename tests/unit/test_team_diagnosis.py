"""A namespace's team gets the real diagnosis, and no name from another namespace."""

import json
import re

import msgspec
import pytest
from msgspec.structs import replace

from podthaw.api.evidence import Blocked, Holder, Quote
from podthaw.api.record import Identity, format_time, to_json
from podthaw.api.stuck import ActionRecord, Bystander, Cause, StuckPod, StuckSpec, StuckStatus
from podthaw.api.usage import TeamDiagnosis
from podthaw.bundle.model import DryRun
from podthaw.explain.terminating import team
from podthaw.explain.terminating.diagnosis import examine
from podthaw.explain.terminating.team import BY_CAUSE, BY_STEP, FALLBACK_MESSAGE, for_the_team, requester_for
from podthaw.kube.client import ApiError
from podthaw.kube.pods import pod_of
from podthaw_cli.backends.team import as_of_now
from podthaw_operator.stuck import writer
from tests.support.coherence import STEPS
from tests.unit.test_recorded_cases import CASES
from tests.unit.test_safety_properties import case_of

THEIRS = "rival"  # in every planted name
NOW = 1_800_000_000
# Every command that a step may hold: it takes `view`, or the step says that it takes `edit`.
VIEW = re.compile(r"kubectl (describe pod|logs|podthaw why) \S+ -n \S+( -c \S+)?")
EDIT = re.compile(r"kubectl (patch|delete) pod \S+ -n \S+.*")


def told(case):
    metadata, node = case.pod.metadata, case.pod.spec.node_name
    examination = examine(case)
    return examination.diagnosis, for_the_team(
        examination, StuckSpec(metadata.name, metadata.uid, metadata.namespace, node)
    )


def planted(case):
    """Gives another namespace's name to everything that is not the pod's own."""
    evidence, facts = (msgspec.convert(to_json(part), type(part)) for part in (case.evidence, case.facts))
    their_pod = f"{THEIRS}/{THEIRS}-pod"
    for process in (*evidence.tracers, *(evidence.holders or ())):
        process.command, process.pod, process.pod_uid, process.unit = f"{THEIRS}-tool", their_pod, f"{THEIRS}-uid", None
    for process in filter(None, (other for task in evidence.tasks for other in (task.tracer, task.outside_parent))):
        process.command = f"{process.command}-{THEIRS}"
    for helper in evidence.mount_helpers:
        helper.command += f".{THEIRS}"
    for mount in evidence.mounts:
        mount.source = mount.source.replace("127.0.0.1", f"nfs.{THEIRS}.svc") + f"-{THEIRS}"
    for sharing in evidence.sharing:
        sharing.pods = [their_pod]
    for said in evidence.quotes:
        said.text += f" ({their_pod})"
    evidence.quotes.append(Quote("kernel", f"INFO: task {their_pod} blocked for more than 120 seconds"))
    evidence.unasked.append(their_pod)
    evidence.suspended_devices = [f"{name}-{THEIRS}" for name in evidence.suspended_devices]
    evidence.overload = evidence.overload and f"{evidence.overload}, most of it used by {their_pod}"
    for driver in facts.drivers:
        driver.name, driver.pod = f"{THEIRS}.{driver.name}", their_pod
    if facts.dry_run and facts.dry_run.refusal:
        facts.dry_run = DryRun(facts.dry_run.removes_finalizers, f'admission webhook "guard.{THEIRS}.svc" denied it')
    facts.network_pods, facts.servers = [their_pod], dict.fromkeys(facts.servers, f"nfs.{THEIRS}.svc")
    facts.blocks += [Blocked("PersistentVolumeClaim", "data", THEIRS), Blocked("VolumeAttachment", THEIRS)]
    facts.unasked.append(their_pod)
    events = [replace(event, message=f"{event.message} ({their_pod})") for event in case.events]
    troubles = [replace(trouble, message=f"{trouble.message} ({their_pod})") for trouble in case.node_troubles]
    return replace(case, evidence=evidence, facts=facts, events=events, node_troubles=troubles)


def assert_within_their_rights(step, namespace):
    for command in step.split("`")[1::2]:
        assert VIEW.fullmatch(command) or (EDIT.fullmatch(command) and f"the role edit in {namespace}" in step), step
        assert f" -n {namespace}" in command


@pytest.mark.parametrize(("name", "cause", "verdict"), [(row[0], row[2], row[4]) for row in CASES])
def test_every_real_recording_gives_the_real_diagnosis_and_no_planted_name(name, cause, verdict):
    case = case_of(name)
    full, team = told(case)
    assert (team.cause, team.force_delete, team.stage) == (cause, verdict, full.stage)
    assert team.summary != FALLBACK_MESSAGE.summary and "No cause" not in team.summary and team.next_step
    for variant in (planted(case), replace(planted(case), evidence=None)):
        full, team = told(variant)
        assert THEIRS in json.dumps(to_json(full)) and THEIRS not in json.dumps(to_json(team))
        assert_within_their_rights(team.next_step, case.pod.metadata.namespace)
    assert told(planted(case))[1].cause == cause


def test_every_sentence_belongs_to_a_real_step_and_stays_within_a_teams_rights():
    assert BY_STEP.keys() <= STEPS.keys() and BY_CAUSE.keys() <= set(Cause)
    for words in (*BY_STEP.values(), *BY_CAUSE.values(), team.HELD_BY_OWN_POD):
        assert "`" not in words.ask and (words.ask or words.own_step)
        assert_within_their_rights(words.own_step, "{namespace}")


@pytest.mark.parametrize("is_own", [True, False])
def test_a_holder_is_named_only_to_its_own_namespace(is_own):
    case = case_of("held-volume-v2")
    namespace = case.pod.metadata.namespace if is_own else THEIRS
    holder = Holder(77, "tail", case.evidence.holders[0].mount, "OpenFile", pod=f"{namespace}/backup", pod_uid="u")
    team = told(replace(case, evidence=replace(case.evidence, holders=[holder])))[1]
    assert "the volume data is still mounted" in team.summary
    assert ("backup" in team.summary, "kubectl delete pod backup" in team.next_step) == (is_own, is_own)
    assert ("Ask a cluster administrator" in team.next_step) != is_own


def test_a_requesters_service_account_is_named_only_to_its_own_namespace():
    account = "system:serviceaccount:shop-2:bot"
    assert requester_for("shop-2", account) == account and requester_for("shop", "alice") == "alice"
    assert requester_for("shop", account) == "a service account of another namespace"


def test_a_pod_that_a_remedy_harms_does_not_learn_another_namespaces_service_account(monkeypatch):
    messages, account = {}, f"system:serviceaccount:{THEIRS}:bot"
    monkeypatch.setattr(writer, "post_event", lambda _, pod, *more: messages.update({pod["namespace"]: more[-1]}))
    harmed = [Bystander(namespace, "web", namespace, "MountBroken") for namespace in ("shop", THEIRS)]
    action = ActionRecord("1", "AbortFuse", format_time(NOW), "Succeeded", "", requested_by=account, bystanders=harmed)
    record = StuckPod(Identity("db"), StuckSpec("db", "uid", THEIRS), StuckStatus(actions=[action]))
    assert writer.tell_bystanders(None, record, set())
    assert THEIRS not in messages["shop"] and account in messages[THEIRS]


def test_a_team_is_told_to_wait_where_podthaw_will_act():
    case = case_of("frozen-v1")
    step = for_the_team(examine(case), StuckSpec("db", "uid", "shop", "node1"), podthaw_will_act=True).next_step
    assert step.startswith("Wait: podthaw will try to release it. If it stays, ask a cluster administrator")


def safe(evidence_age, valid_for):
    times = {"evidence_sampled_at": NOW - evidence_age, "diagnosed_at": NOW - 700, "valid_until": NOW + valid_for}
    return TeamDiagnosis("Finalizer", "It waits.", "Safe", "", "", **{k: format_time(at) for k, at in times.items()})


def test_an_old_diagnosis_says_so_and_is_never_safe():
    assert as_of_now(safe(5, 1), NOW) == safe(5, 1)
    assert as_of_now(safe(601, 3000), NOW).force_delete == "Unknown"
    expired = as_of_now(safe(5, -1), NOW)
    assert expired.force_delete == "Unknown" and expired.summary.startswith(f"As of {format_time(NOW - 700)}")


class Api:
    def __init__(self, monkeypatch):
        self.second, self.written, self.owner, self.refusal = 0, [], "uid", None
        self.writer = writer.TeamWriter(self)
        monkeypatch.setattr(writer.time, "monotonic", self.now)

    def now(self):
        return NOW + self.second

    def get(self, kind, name, namespace):
        return {"metadata": {"uid": "usage"}, "spec": {"podUID": self.owner}}

    def apply(self, kind, document):
        if self.refusal:
            raise ApiError(self.refusal, "no")
        self.written.append(document["diagnosis"])

    def step(self, second, verdict="Safe", probe_interval=0):
        self.second = second
        self.writer.diagnosed(replace(safe(-second, 0), force_delete=verdict), probe_interval)
        self.writer.write(pod_of({"metadata": {"name": "p", "namespace": "shop", "uid": "uid"}}))


@pytest.mark.parametrize(("probe_interval", "writes"), [(60, 90), (900, 6)])
def test_it_stays_valid_for_hours_at_a_quarter_of_the_probes_writes(monkeypatch, probe_interval, writes):
    api = Api(monkeypatch)
    for second in range(0, 6 * 3600, probe_interval):
        api.step(second, probe_interval=probe_interval)
        assert api.written[-1]["validUntil"] > format_time(api.now() + probe_interval)
    assert len(api.written) == writes


def test_a_new_verdict_is_written_at_once_and_again_after_a_failure(monkeypatch):
    api = Api(monkeypatch)
    api.step(0)
    api.refusal = 429
    api.step(5, "Unsafe")
    assert api.writer.owes_a_write
    api.refusal = None
    api.step(10, "Unsafe")
    assert [written["forceDelete"] for written in api.written] == ["Safe", "Unsafe"] and not api.writer.owes_a_write


def test_the_podusage_of_an_earlier_pod_of_that_name_is_not_written_to(monkeypatch):
    api = Api(monkeypatch)
    api.owner = "earlier"
    api.step(0)
    assert not api.written and api.writer.owes_a_write
