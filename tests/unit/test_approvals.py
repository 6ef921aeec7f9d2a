"""PodReleases in the state machine, on evidence that real nodes gave and on random evidence."""

from collections import Counter
from functools import cache
from types import SimpleNamespace
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from podthaw.api.config import AutomaticAction, ConfigSpec, Remediation
from podthaw.api.evidence import RuntimeObject, Sharing
from podthaw.api.record import Identity, format_time
from podthaw.api.release import PodRelease, Reach, ReleaseSpec
from podthaw.api.stuck import Action, ActionRecord, RemedyRecord, StuckPod, StuckSpec
from podthaw.bundle.case import Case
from podthaw.bundle.model import NodeState
from podthaw.explain.terminating.diagnosis import examine
from podthaw.node.evidence import compare_samples
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.commands.release import Follower
from podthaw_cli.proposals import PodRemedy, Proposal, proposals_for
from podthaw_cli.scope import Scope
from podthaw_operator.stuck.machine import State
from podthaw_operator.stuck.observation import InMemoryState
from tests.support.witnesses import WITNESSED
from tests.unit.test_lifecycle import START, Life
from tests.unit.test_policy import NAMES, random_state, rarely
from tests.unit.test_recorded_cases import CASES, FOLDER

UID = "aaaaaaaa-1111-4222-8333-444455556666"
RECORDED = [
    "frozen-v1",
    "finalizer-v2",
    "runtime-hung-v2",
    "held-volume-v2",
    "nfs-unmount-v2",
    "starved-v2",
    "fsfreeze-v2",
]
RECORDED += ["suspended-device-v2", "fuse-v2", "traced-v2", "poststart-v2", "prestop-v2", "stopped-shim-v2"]
# No recording offers ForceDelete or RemoveSandbox. These are a running pod whose tasks are gone, by its sandboxes.
EMPTIED = {"nothing left": [], "sandbox left": [RuntimeObject("5a" * 6, "Ready")]}
RECORDED += EMPTIED


@cache
def recorded(name):
    if name in EMPTIED:
        evidence = recorded("finalizer-v2")[1]
        runtime = replace(evidence.runtime, sandboxes=EMPTIED[name])
        return recorded("stopped-shim-v2")[0], replace(evidence, runtime=runtime)
    replay = Replay.of_file(FOLDER / f"{name}.tar.gz", Scope(pod=next(case[1] for case in CASES if case[0] == name)))
    [pod] = [pod for pod in replay.pods() if pod.deadline is not None]
    evidence = replay.evidence([pod.cgroup_uid])[pod.cgroup_uid]
    # That recording is older than the sources that Safe needs once a test undoes the kubelet's last delete.
    return pod, replace(evidence, **WITNESSED) if name == "finalizer-v2" else evidence


class Asked(Life):
    """Also keeps a PodRelease, as the API server would."""

    def __init__(self, name, **remediation):
        super().__init__(**remediation)
        pod, self.evidence = recorded(name)
        metadata = replace(
            pod.metadata, name="db", namespace="shop", deletion_timestamp=self.world["pod"].metadata.deletion_timestamp
        )
        self.world["pod"] = replace(pod, metadata=metadata, spec=replace(pod.spec, node_name="node"))
        self.record.spec.pod_uid, self.record.metadata.uid, self.release = pod.metadata.uid, "record", None
        self.step()
        self.look()
        self.step(1)

    def look(self, waited=600):
        probe = self.record.spec.probe_id
        self.record.status.evidence = replace(
            self.evidence, id=f"at-{self.seconds}", probe_id=probe, kubelet_waited_seconds=waited
        )

    def approve(self, action, age=0, **changes):
        identity = Identity(
            "r", f"release-{next(self._ids)}", creation_timestamp=format_time(START + self.seconds - age)
        )
        self.release = PodRelease(
            identity, replace(ReleaseSpec("shop.db", self.record.spec.pod_uid, action), **changes)
        )

    def step(self, after=0, **changes):
        release = getattr(self, "release", None)
        state = super().step(after, release=None if release is None or release.finished else release, **changes)
        if self.last.release_status and state is not State.CHECKING_NAMESPACE:
            self.release = replace(release, status=self.last.release_status)
        return state

    def share(self, pods):
        self.evidence = replace(self.evidence, sharing=[Sharing(mount.device, pods) for mount in self.evidence.mounts])

    @property
    def phase(self):
        return self.release.status.phase


def test_from_the_approval_to_the_next_cause():
    life = Asked("fuse-v2")
    assert life.reason == "NeedsApproval"
    life.approve("AbortFuse")
    assert (life.step(31), life.phase, life.reason) == (State.HOLDING_A_RELEASE, "Pending", "Approved")
    life.look()
    assert (life.step(1), life.phase, life.last.request.target) == (State.ACTING, "Running", "/mnt/fuse")
    life.end_action("Succeeded")
    life.record.status.actions[-1].release = "r"
    assert (life.step(1), life.phase) == (State.AWAITING_CLEAN_UP, "Succeeded")
    assert life.step(20) is State.AWAITING_FRESH_EVIDENCE and life.last.probe_id and life.reason == "Releasing"
    life.evidence = recorded("traced-v2")[1]
    life.look()
    assert (life.step(1), life.record.status.diagnosis.cause) == (State.REPORTING, "Traced")


def test_what_was_approved_is_what_the_record_said_then():
    life = Asked("fuse-v2")
    life.share(["shop/web-1"])
    life.look()
    life.step(1)
    life.approve("AbortFuse")
    life.share(["shop/web-1", "bank/secret"])
    life.look()
    life.step(1)
    assert life.phase == "Refused" and "1 pod more" in life.release.status.detail and not life.last.request
    assert "secret" not in str(life.record.status.actions)  # which become Events in the pod's namespace


@pytest.mark.parametrize("hold", [{"nodes_healthy": False}, {"within_rate_limit": False}])
def test_the_limits_hold_a_release_until_it_is_stale(hold):
    life = Asked("fuse-v2")
    life.approve("AbortFuse")
    assert (life.step(1, **hold), life.phase, life.last.request) == (State.HOLDING_A_RELEASE, "Pending", None)
    life.step(300)
    assert life.phase == "Refused" and "gone stale" in life.release.status.detail


@pytest.mark.parametrize(
    ("name", "action", "waits"),
    [
        ("prestop-v2", "KillHook", True),
        ("poststart-v2", "KillHook", False),
        ("stopped-shim-v2", "ResumeProcess", False),
        ("finalizer-v2", "RemoveFinalizers", False),
    ],
)
def test_only_what_could_cut_a_grace_period_short_waits_for_it(name, action, waits):
    life = Asked(name)
    life.approve(action)
    life.look(waited=3 if name == "stopped-shim-v2" else 0)
    life.world["pod"].metadata.deletion_grace_period_seconds = 1 if name == "stopped-shim-v2" else 30
    assert life.step(1) is (State.HOLDING_A_RELEASE if waits else State.ACTING)


def test_a_release_that_the_node_was_asked_for_is_not_called_refused_nor_asked_of_a_new_record():
    life = Asked("fuse-v2")
    life.approve("AbortFuse")
    life.step(1)
    life.record = StuckPod(replace(life.record.metadata, uid="anew"), replace(life.record.spec, request=None))
    life.step(1)
    assert (life.phase, life.last.request) == (
        "Failed",
        None,
    ) and "may have been carried out" in life.release.status.detail


def random_config(random):
    automatic = [action for action in get_args(AutomaticAction) if random.random() < 0.3]
    mode = random.choice(["Off", "DryRun", *["Safe"] * 6])
    return Remediation(
        mode, rarely(random), rarely(random), ["example.com/backup"] * rarely(random), automatic=automatic
    )


def random_request(random, life):
    remedies = life.record.status.diagnosis.remedies if life.record.status.diagnosis else []
    remedy = (
        random.choice(remedies)
        if remedies and not rarely(random)
        else RemedyRecord(random.choice([*Action, "Reboot"]), "/", "", "")
    )
    changes = {"target": random.choice([remedy.target, remedy.target, None]), "dry_run": rarely(random)}
    wrong = {"target": "1", "pod_uid": UID, "reach": Reach(["shop/a"]), "age": 301}
    life.approve(remedy.action, **changes | {key: value for key, value in wrong.items() if rarely(random)})
    return remedies


def random_change(random, life):
    if rarely(random):
        life.evidence = recorded(random.choice(RECORDED))[1]
    elif rarely(random):
        life.evidence = compare_samples("id", state := random_state(random), state, NAMES)
    if random.random() < 0.3:
        life.share(random.choice([None, [], [], ["shop/a"], ["shop/a", "shop/b"]]))
    if rarely(random):
        life.memory = InMemoryState()
    if random.random() < 0.04:
        life.world |= {"pod": None, "terminating_as": None, "orphaned": True}
    life.world["namespace_annotations"] = {"podthaw.dev/remediation": "off"} if rarely(random) else {}


def assert_approved(life, remedy, shown, dry_run):
    spec = life.release.spec
    assert (spec.action, spec.pod_uid) == (remedy.action, life.record.spec.pod_uid) and spec.target in (
        None,
        remedy.target,
    )
    assert START + life.seconds - life.release.created_at <= 300 and (dry_run or not spec.dry_run)
    [then] = [r for r in shown if (r.action, r.target) == (remedy.action, remedy.target)]
    allowed = spec.reach or then
    assert allowed.whole_node or (
        set(remedy.affects) <= set(allowed.affects)
        and not remedy.whole_node
        and remedy.affects_unknown <= allowed.affects_unknown
    )


def assert_automatic(life, remedy, config):
    switches = {"KillAndThaw": True, "Kill": config.kill_unkilled, "ForceDelete": config.force_delete}
    if remedy.action == "RemoveFinalizers":
        assert remedy.target in config.removable_finalizers
    else:
        assert switches.get(remedy.action) or remedy.action in config.automatic
    assert life.world["pod"] and not (remedy.affects or remedy.affects_unknown or remedy.whole_node)


def test_no_action_that_was_not_offered_and_approved_and_none_outside_its_target():
    seen = Counter()

    @settings(max_examples=600)
    @given(st.randoms(use_true_random=True))
    def check(random):
        life, config, shown, ended = Asked(random.choice(RECORDED), mode="Off"), random_config(random), [], set()
        life.world["config"] = ConfigSpec(remediation=config)
        for _ in range(8):
            if (life.release is None or life.release.finished) and random.random() < 0.6:
                shown = random_request(random, life)
            random_change(random, life)
            if not rarely(random):
                life.look(random.choice([0, 600, 600]))
            life.step(random.choice([1, 1, 12, 50]))
            if (asked := life.last.request or life.last.pod_change) is None:
                continue
            pod, evidence = life.world["pod"], life.record.status.evidence
            case = Case(pod, evidence, NodeState.READY, [], 60 + life.seconds) if pod else Case(None, evidence)
            target = asked.target if life.last.request else asked.target[0]
            offered = examine(
                replace(case, uid=life.record.spec.pod_uid, node_name="node", orphaned=pod is None)
            ).diagnosis.remedies
            [remedy] = [r for r in offered if (r.action, r.target) == (asked.action, target)]
            assert (
                config.mode != "Off"
                and (asked.dry_run or config.mode == "Safe")
                and not life.world["namespace_annotations"]
            )
            assert asked.id not in ended and (life.last.request or len(asked.target) == 1)
            assert_approved(life, remedy, shown, asked.dry_run) if asked.release else assert_automatic(
                life, remedy, config
            )
            seen[asked.action, bool(asked.release)] += 1
            if life.last.pod_change or not rarely(random):
                outcome = random.choice(["Succeeded", "Failed"])
                life.record.status.actions.append(ActionRecord(asked.id, asked.action, format_time(START), outcome, ""))
                ended.add(asked.id)

    check()
    assert {action for action, approved in seen if approved} == set(Action) - {Action.THAW}  # for no stuck pod
    assert {action for action, approved in seen if not approved} == set(get_args(AutomaticAction))


def stuck(name, node, action, target, **reach):
    diagnosis = replace(
        examine(Case(uid=UID, node_name=node)).diagnosis,
        group=node,
        remedies=[RemedyRecord(action, target, "", "", **reach)],
    )
    record = StuckPod(Identity(name), StuckSpec(name, name, "shop", node))
    record.status.diagnosis = diagnosis
    return PodRemedy(record, diagnosis.remedies[0])


@pytest.mark.parametrize(
    ("first", "second", "together", "unasked_too"),
    [
        (("n", "RestartService", "containerd.service"), ("n", "RestartService", "containerd.service"), True, True),
        (("n", "RestartService", "containerd.service"), ("m", "RestartService", "containerd.service"), False, False),
        (("n", "AbortFuse", "/a"), ("n", "AbortFuse", "/b"), False, False),
        (("n", "Kill", "a"), ("n", "Kill", "b"), True, False),
        (("n", "RemoveFinalizers", "x"), ("n", "RemoveFinalizers", "y"), False, False),
    ],
)
def test_one_question_for_a_group_and_no_pod_joins_it_that_was_not_named_unless_the_action_frees_it_anyway(
    first, second, together, unasked_too
):
    one, two = stuck("a", *first), stuck("b", *second)
    assert len(proposals_for([one, two], [])) == (1 if together else 2)
    assert proposals_for([one], [one.record, two.record])[0].members == [one, two][: 1 + unasked_too]


def test_pods_that_each_have_their_own_path_to_one_fuse_connection_are_one_group():
    one, two = (
        stuck("a", "n", "AbortFuse", "/a", affects=["shop/b"]),
        stuck("b", "n", "AbortFuse", "/b", affects=["shop/a"]),
    )
    assert proposals_for([one], [two.record])[0].members == [one, two]


@pytest.mark.parametrize(("now_recorded", "stays_at_once"), [("fuse-v2", False), ("traced-v2", True)])
def test_a_cause_that_is_only_kept_on_record_is_not_told_as_the_next_one(now_recorded, stays_at_once):
    before, record = Asked("fuse-v2").record, Asked(now_recorded).record
    record.status.evidence.sampled_at, looks = format_time(START), []
    cluster = SimpleNamespace(record=lambda _: looks.append(1) or (record if len(looks) < 4 else resolved))
    resolved, release = (
        replace(record, status=replace(record.status, phase="Resolved")),
        PodRelease(Identity("r"), ReleaseSpec("a", UID, "AbortFuse")),
    )
    proposal = Proposal([PodRemedy(before, before.status.diagnosis.remedies[0])])
    assert Follower(cluster, print, 60)._await_pods(proposal, release) == [record] * stays_at_once
