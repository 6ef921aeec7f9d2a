"""Pods in their grace period: the rule with a trace of the signals, the sidecar's looks, and the commands' answers."""

import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from podthaw.api.record import SIDECAR_LABELS, Identity, format_time, from_json
from podthaw.api.shutdown import ForceDeleted, Shutdown, ShutdownReason
from podthaw.api.usage import NodeSpec, NodeStatus, NodeUsage
from podthaw.explain.endings.shutdown import StopEvidence, explain_shutdown, shutdown_in_words
from podthaw.explain.terminating.grace import force_deleted
from podthaw.kube.objects import Event
from podthaw.kube.pods import pod_of
from podthaw.usage.signals import ContainerSignals, SentSignal, SignalSender
from podthaw.usage.stopping import SignalMasks, StoppingProcess
from podthaw_sidecar.endings import shutdowns as watching
from podthaw_sidecar.endings.force_deleted import ForceDeletions
from tests.support.fake_node import container_id, put
from tests.support.in_process import in_process
from tests.support.sampling import Rig, uid

TERM, QUIT = 1 << 14, 1 << 2
RUNC = SignalSender(50, "runc", is_runtime=True)
HOOK = {"lifecycle": {"preStop": {"sleep": {"seconds": 25}}}}
RUNNING = {"name": "app", "containerID": f"containerd://{container_id('app')}", "state": {"running": {}}}


def pod(container=None, init=(), deleted=True):
    metadata = {"name": "web", "uid": uid(0)} | ({"deletionTimestamp": format_time(1030)} if deleted else {})
    spec = {"containers": [{"name": "app", **(container or {})}], "initContainers": list(init)}
    return pod_of({"metadata": metadata, "spec": spec, "status": {"containerStatuses": [RUNNING]}})


def process(command, caught=0, ignored=0, pid=100, state="S"):
    masks, is_first = SignalMasks(caught, ignored, 0, 0), pid == 100
    return StoppingProcess(pid, 9 if is_first else 100, command, state, masks, 5, is_first, is_first)


def sent(number=15, dropped=False, at=1000, pid=100, sender=RUNC):
    return SentSignal(at, number, sender, "x", pid, pid == 100, dropped)


def explained(processes, *signals, of=None, container="app", **more):
    evidence = StopEvidence(of or pod(), container, processes, 30, 1000, ContainerSignals(signals), **more)
    return explain_shutdown(evidence)


def test_an_images_own_stop_signal_is_the_one_that_counts():
    shutdown = explained([process("nginx", caught=QUIT)], sent(3))
    assert (shutdown.reason, shutdown.signal) == ("SlowShutdown", "SIGQUIT")
    assert explained([process("nginx", caught=TERM)], sent(3, dropped=True)).reason == "NoSignalHandler"


def test_without_a_trace_the_specs_stop_signal_counts():
    quits = pod({"lifecycle": {"stopSignal": "SIGQUIT"}})
    assert explained([process("server", caught=QUIT)], of=quits).reason == "SlowShutdown"


@pytest.mark.parametrize("ignored", [0, TERM])
def test_a_program_that_drops_its_handler_once_it_has_the_signal_is_only_slow(ignored):
    assert explained([process("server", ignored=ignored)], sent()).reason == "SlowShutdown"


def test_a_handler_that_only_raises_the_signal_again_is_none():
    again = sent(dropped=True, at=1000.1, sender=SignalSender(100))
    assert explained([process("node")], sent(), again).reason == "NoSignalHandler"


def test_the_signal_is_followed_through_an_init_or_a_shell():
    forwarded = sent(dropped=True, pid=101, sender=SignalSender(100))
    for first in (process("tini"), process("bash", caught=TERM)):
        shutdown = explained([first, process("java", ignored=TERM, pid=101)], sent(), forwarded)
        assert (shutdown.reason, shutdown.command) == ("SignalIgnored", "java")
    kept = explained([process("bash", caught=TERM), process("java", caught=TERM, pid=101)], sent())
    assert (kept.reason, kept.child, kept.is_likely) == ("SignalNotPassedOn", "java", False)


def test_a_trap_that_starts_a_command_in_the_tick_of_the_signal_is_slow():
    cleanup = replace(process("sleep", pid=102), started_at=1000)
    processes = [process("sh", caught=TERM), process("sleep", pid=101), cleanup]
    assert explained(processes, sent(at=1000.004)).reason == "SlowShutdown"


def test_a_server_whose_workers_get_no_signal_is_no_wrapper():
    processes = [process("postgres", caught=TERM), process("postgres", pid=101)]
    assert explained(processes, sent()).reason == "SlowShutdown"


def test_only_work_confirms_a_slow_shutdown():
    server = [process("server", caught=TERM)]
    assert explained(server, sent(), millicores=0).is_likely
    assert "was still at work, using 400m" in shutdown_in_words(explained(server, sent(), millicores=400))[0]


def test_a_hook_is_blamed_while_it_runs_and_if_it_took_most_of_the_time():
    server, hooked = [process("server", caught=TERM)], pod(HOOK)
    assert explained(server, of=hooked).reason == "PreStopHook"
    assert "took 25 seconds of the grace" in shutdown_in_words(explained(server, sent(at=1025), of=hooked))[0]
    assert explained(server, sent(at=1005), of=hooked).reason == "SlowShutdown"
    assert explained([process("sh")], sent(at=1025, dropped=True), of=hooked).reason == "NoSignalHandler"


def test_a_native_sidecar_waits_for_the_others():
    with_proxy = pod(init=[{"name": "proxy", "restartPolicy": "Always"}])
    untraced = StopEvidence(with_proxy, "proxy", [process("envoy")], 30)
    assert explain_shutdown(untraced).reason == "StoppedLast"


def test_a_frozen_or_blocked_process_is_not_its_handlers_fault():
    blocked = [process("server", caught=TERM, state="D")]
    assert explained(blocked, sent()).reason == "SlowShutdown"  # every process passes through D
    assert explained(blocked, sent(), was_blocked=frozenset({100})).hindrance == "Uninterruptible"
    assert explained([process("sh")], sent(), is_frozen=True).hindrance == "Frozen"


@pytest.mark.parametrize("reason", [*ShutdownReason, None, "OfALaterVersion"])
def test_every_reason_has_words_and_a_name_stays_text(reason):
    sentence, _ = shutdown_in_words(Shutdown("app", reason, "\x1b[2J", "\x1b[2J"))
    assert "ontainer app" in sentence and sentence.isprintable() and "None" not in sentence


def with_masks(node, pid, name, caught=0, **facts):
    node.process(pid, name, **facts)
    for path in (node.root / f"proc/{pid}/status", node.root / f"proc/{pid}/task/{pid}/status"):
        put(path, f"{path.read_text()}SigBlk:\t{0:016x}\nSigIgn:\t{0:016x}\nSigCgt:\t{caught:016x}\n")


@pytest.fixture(params=["v1", "v2"])
def rig(tmp_path, monkeypatch, request):
    rig = Rig(tmp_path, monkeypatch, request.param)
    monkeypatch.setattr(watching, "clock", lambda: rig.now)
    with_masks(rig.node, 100, "sh", inner=1)
    rig.app.set_pids(100)
    rig.tick()
    context = SimpleNamespace(sampler=rig.sampler, pod_of=lambda _: pod(deleted=False), boot_time=0)
    rig.shutdowns = watching.Shutdowns(context)
    return rig


def looks(rig, seconds):
    """The seconds from now at which the process was read."""
    found = []
    for second in range(1, seconds + 1):
        rig.tick()
        rig.reads.clear()
        rig.shutdowns.step()
        if "proc/100/task/100/status" in rig.reads:
            found.append(second)
    return found


def test_a_deleted_pod_is_read_three_times_published_once_it_lingers_and_remembered(rig):
    rig.shutdowns.pod_changed(pod(deleted=False), pod())
    assert looks(rig, 4) == [1] and not rig.shutdowns.lingering
    assert looks(rig, 26) == [1, 25]
    assert [shutdown.reason for shutdown in rig.shutdowns.lingering[uid(0)]] == ["NoSignalHandler"]
    rig.app.remove()
    looks(rig, 12)
    assert not rig.shutdowns.lingering and rig.shutdowns.of(container_id("app")).reason == "NoSignalHandler"


def test_a_probes_kill_is_read_too_and_a_prompt_stop_is_not(rig):
    rig.shutdowns.asked_to_stop(uid(0), container_id("app"))
    rig.app.set_pids()
    assert looks(rig, 2) == [] and rig.shutdowns.of(container_id("app")) is None and rig.shutdowns.loop.seconds > 60
    rig.app.set_pids(100)
    rig.shutdowns.asked_to_stop(uid(0), container_id("app"))
    assert looks(rig, 2) == [1] and rig.shutdowns.of(container_id("app")).command == "sh"


def test_a_signal_through_the_runtime_that_no_kill_follows_was_no_stop(rig):
    rig.shutdowns.asked_to_stop(uid(0), container_id("app"))
    looks(rig, 10)
    assert rig.shutdowns.lingering
    looks(rig, 90)
    assert not rig.shutdowns.lingering and rig.shutdowns.loop.seconds > 60


@pytest.mark.parametrize(("labels", "is_told"), [(SIDECAR_LABELS, False), ({}, True)])
def test_podthaws_own_rollout_is_no_force_deletion(labels, is_told):
    gone = pod(deleted=False)
    gone.metadata.labels = labels
    deletions = ForceDeletions(SimpleNamespace(client=SimpleNamespace(now=lambda: 0, home=gone.metadata.namespace)))
    deletions.pod_changed(gone, None)
    assert bool(deletions._gone) == is_told


def in_grace(scene, caught=0, overdue=-6):
    for _, node, _, app in scene.samples():
        with_masks(node, 100, "bash", caught, inner=1)
        with_masks(node, 101, "sleep", ppid=100, start=1005)
        app.set_pids(100, 101)
    scene.save("pods.json", scene.pod(overdue=overdue))


def why(scene, *arguments):
    return json.loads(in_process("why", *arguments, "-n", "shop", "--from", scene.folder, "-o", "json").out)


@pytest.mark.parametrize("named", [[], ["db-0"]])
def test_a_pod_in_its_grace_period_is_not_stuck_and_says_why_it_takes_so_long(scene, named):
    in_grace(scene)
    answer = why(scene, *named)
    [finding] = answer["findings"]
    assert not answer["items"] and finding["cause"] == "NoSignalHandler"
    assert "not stuck: its grace period of 30 seconds has 6 seconds to go. PID 1 (bash)" in finding["summary"]
    assert "Do not force-delete" in finding["nextStep"]


def test_no_command_calls_it_stuck(scene):
    in_grace(scene)
    for command in (["describe", "db-0"], ["top"], ["check"], ["why", "db-0"]):
        said = in_process(*command, "-n", "shop", "--from", scene.folder)
        assert "stuck" not in (said.out + said.err).replace("not stuck", "").lower()
    assert "has no handler for SIGTERM" in in_process("describe", "db-0", "--from", scene.folder).out


def test_an_orderly_shutdown_is_told_only_of_a_named_pod(scene):
    in_grace(scene, caught=TERM)
    assert not why(scene)["findings"]
    assert [(f["cause"], f["certainty"]) for f in why(scene, "db-0")["findings"]] == [("SlowShutdown", "Likely")]


def test_past_its_deadline_it_is_stuck_and_unsafe_to_force(scene):
    in_grace(scene, overdue=100)
    assert scene.diagnosis()["forceDelete"] == "Unsafe"


@pytest.mark.parametrize(
    ("valid_until", "is_listed", "certainties"),
    [(2100, True, ["Confirmed"]), (2100, False, []), (1900, False, ["Likely"]), (None, False, ["Likely"])],
)
def test_an_old_event_of_a_force_deletion_counts_unless_the_nodes_know_better(valid_until, is_listed, certainties):
    event = from_json({"involvedObject": {"uid": "u", "name": "db-0"}, "lastTimestamp": format_time(1000)}, Event)
    listed = [ForceDeleted("u", "db-0", 1, "", "")] if is_listed else []
    status = NodeStatus(valid_until=format_time(valid_until or 0), force_deleted_pods=listed)
    nodes = [NodeUsage(Identity("node1"), NodeSpec("node1"), status)] if valid_until else []
    assert [finding.certainty for finding in force_deleted([event], nodes, 2000)] == certainties
