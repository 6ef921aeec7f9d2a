"""Who ended a container. The signals have the shapes that the tracer gave on a real node."""

import re
import subprocess
import sys
from itertools import product

import pytest
from msgspec.structs import replace

from podthaw.api.checkup import Checkup, Listener
from podthaw.api.ending import EndedBy, Ending, EndingReason, Fault
from podthaw.api.record import Condition, format_time, from_json, to_json
from podthaw.api.shutdown import Shutdown
from podthaw.api.usage import Memory, Oom, UsageStatus, Victim
from podthaw.explain.endings.attribution import attribute, needs_events
from podthaw.explain.endings.evidence import EndingEvidence
from podthaw.explain.endings.steps import ending_step
from podthaw.explain.endings.wording import ending_in_words
from podthaw.kube.objects import Event
from podthaw.kube.pods import Terminated, pod_of
from podthaw.reading import Unread
from podthaw.usage.fault_log import LoggedFault
from podthaw.usage.signals import ContainerSignals, FatalSignal, SentSignal, SignalSender

BOOT, END = 1_800_000_000, 1000
RUNC = SignalSender(50, "runc", "containerd-shim", is_runtime=True)
HOST = SignalSender(60, "kill", "sh", "/system.slice/ssh.service")
INIT = SignalSender(10, "app", pod_uid="own", container_id="c1")
CHILD = SignalSender(11, "timeout", pod_uid="own", container_id="c1")
SIBLING = SignalSender(12, "pkill", pod_uid="own", container_id="c2")
AGENT = SignalSender(70, "secret-agent", "secret-parent", "/kubepods/podother", "other", "c9")
UNTRACED = Unread("who sent a signal", "no tracefs")
PROBE = {"httpGet": {"port": 8080, "path": "/healthz"}}
LIVENESS = {"livenessProbe": PROBE}
KILLING = "Container app failed liveness probe, will be restarted"
TIMEOUT = 'Liveness probe failed: Get "http://10.0.0.7:8080/healthz": context deadline exceeded (hunter2)'
EMPTY_DIR = 'Usage of EmptyDir volume "cache" exceeds the limit "500Mi". '
LOW_ON_MEMORY = (
    "The node was low on resource: memory. Threshold quantity: 100Mi, available: 90Mi. Container app was using 600Mi, "
    "request is 0, has larger consumption of memory. hunter2"
)
NULL_WRITE = LoggedFault(END, 4010, Fault("app", "segfault", "0x18", "Write", "libx.so", "0x1139"))


def ago(seconds):
    return format_time(BOOT + END - seconds)


def sent(number, sender, before=0.01, to_init=True, dropped=False):
    return SentSignal(
        END - before, number, sender, "app" if to_init else "worker", 10 if to_init else 20, to_init, dropped
    )


def fatal(number=11, before=0.01, to_init=True):
    return FatalSignal(END - before, number, True, 10 if to_init else 20, 4010, to_init)


def exited(*signals, killed=False, complete=True):
    of_sort = [tuple(s for s in signals if isinstance(s, sort)) for sort in (SentSignal, FatalSignal)]
    return ContainerSignals(*of_sort, END, killed, complete)


def died(*signals):
    return exited(*signals, killed=True)


def event(reason, message, before=1, count=1):
    about = {} if reason == "Evicted" else {"fieldPath": "spec.containers{app}"}
    fields = {"reason": reason, "message": message, "lastTimestamp": ago(before), "count": count}
    return from_json({"involvedObject": about, **fields}, Event)


def oom(before=0, container="app"):
    memory = Memory(rss_bytes=63 << 20)
    return UsageStatus(
        oom=Oom(ago(before), "Container", 64 << 20, container, [Victim(20, "worker", 60 << 20)], None, memory)
    )


def sibling_runs():
    return {"containerStatuses": [{"name": "proxy", "state": {"running": {}}}]}


def case(code, signals, *, ran=100, why=None, app=None, spec=None, status=None, deleted=None, disruption=None, **more):
    metadata = {"name": "web", "uid": "own", "namespace": "shop", "annotations": more.pop("annotations", {})}
    if deleted is not None:
        metadata |= {"deletionTimestamp": ago(deleted - 30), "deletionGracePeriodSeconds": 30}
    status = dict(status or {})
    if disruption:
        status["conditions"] = [{"type": "DisruptionTarget", "status": "True", "reason": disruption}]
    spec = {"containers": [{"name": "app", **(app or {})}], **(spec or {})}
    times = {"startedAt": ago(ran), "finishedAt": ago(0)}
    terminated = from_json({"exitCode": code, "reason": why, "containerID": "containerd://c1", **times}, Terminated)
    pod = pod_of({"metadata": metadata, "spec": spec, "status": status})
    fields = {"usage": UsageStatus(), "faults": [], "pod_of": lambda uid: None} | more
    return EndingEvidence(pod, "app", terminated, BOOT + fields.pop("boot", 0), signals=signals, **fields)


def words(evidence):
    return ending_in_words(replace(evidence.usage, ending=attribute(evidence)))


JOB = {"restartPolicy": "Never"}
SIDECAR = {"containers": [{"name": "main"}], "initContainers": [{"name": "app", "restartPolicy": "Always"}]}
MAIN_IS_DONE = {
    "containerStatuses": [{"name": "main", "state": {"terminated": {"exitCode": 0, "finishedAt": ago(31)}}}]
}
OBEYED = exited(sent(15, RUNC))
FORCED = died(sent(15, RUNC, 30, dropped=True), sent(9, RUNC))
HOOK = {"lifecycle": {"preStop": {"exec": {}}}}
STOPPING = event("Killing", "Stopping container app")
NO_GRACE = {"terminationGracePeriodSeconds": 0}
MIRROR = {"kubernetes.io/config.mirror": "own"}
RESTARTING_ALL = {"conditions": [{"type": "AllContainersRestarting", "status": "True"}]}

GOOD = {
    "a Job succeeds": case(0, exited(), spec=JOB),
    "an init container succeeds": case(0, UNTRACED, spec={"containers": [], "initContainers": [{"name": "app"}]}),
    "a deletion is obeyed": case(143, died(sent(15, RUNC)), deleted=1, app=LIVENESS),
    "with code 1": case(1, OBEYED, deleted=1),
    "untraced": case(143, UNTRACED, deleted=1),
    "on a node whose clock is behind": case(0, OBEYED, deleted=-90, app=LIVENESS),
    "leftovers are killed": case(0, exited(sent(15, RUNC), sent(9, RUNC, -0.1, to_init=False)), deleted=1),
    "the signal is passed on": case(143, exited(sent(15, RUNC, 1), sent(15, INIT, to_init=False)), deleted=1),
    "a hook ends it": case(0, exited(sent(3, CHILD)), deleted=2, app=HOOK),
    "a new image": case(143, OBEYED, was_replaced=True),
    "a sidecar at its pod's end": case(137, FORCED, spec=SIDECAR | JOB, status=MAIN_IS_DONE),
    "by its Event": case(137, FORCED, spec=SIDECAR | JOB, events=[event("Killing", "Stopping container app", 30)]),
    "a Job stops its helper": case(0, exited(sent(15, SIBLING)), spec=JOB),
    "a Job outlives a killed child": case(0, exited(sent(9, HOST, 1, to_init=False)), spec=JOB),
    "a Job outlives an OOM kill": case(0, exited(), spec=JOB, why="OOMKilled", usage=oom(60)),
    "a Job ends before an eviction": case(0, exited(), spec=JOB, status={"reason": "Evicted"}),
    "it never ran": case(128, UNTRACED, why="StartError"),
    "a debug container": replace(case(130, exited()), container="debugger"),
    "a force deletion": case(None, UNTRACED, is_gone=True),
    "a pod that wants no grace, as podthaw's own": case(None, FORCED, is_gone=True, spec=NO_GRACE),
    "and untraced": case(137, UNTRACED, deleted=30, spec=NO_GRACE),
    "a force deletion long after a child's OOM kill": case(None, died(), is_gone=True, usage=oom(60), app=HOOK),
    "a stop whose sender was gone too soon": case(0, exited(sent(15, SignalSender(50))), deleted=1),
    "a bystander of RestartAllContainers": case(137, died(sent(9, RUNC)), why="RestartingAllContainers", app=LIVENESS),
    "while it is under way": case(137, UNTRACED, status=RESTARTING_ALL),
    "a static pod's new file, untraced": case(0, UNTRACED, events=[STOPPING], annotations=MIRROR),
}
# The evidence, and then by, the reason, and words of the message. A question mark stands for is_likely.
BAD = {
    "OOM": (case(137, died(), why="OOMKilled", usage=oom()), "OOMKiller ContainerLimit", "memory limit of 64Mi"),
    "OOM of a shell's child": (case(137, exited(), usage=oom()), "OOMKiller ContainerLimit", "chose worker"),
    "OOM by the runtime alone": (case(137, UNTRACED, why="OOMKilled"), "OOMKiller None", "OOM-killed"),
    "OOM and another code": (case(1, exited(), usage=oom(1)), "OOMKiller ContainerLimit?", "probably"),
    "OOM while deleted": (case(137, died(sent(15, RUNC, 5)), deleted=5, usage=oom()), "OOMKiller ContainerLimit", ""),
    "an old OOM": (case(1, exited(), why="OOMKilled", usage=oom(60)), "Itself Error", "OOM-killed earlier"),
    "a neighbour's OOM": (case(137, exited(), usage=oom(container="other")), "Itself Error", "called exit"),
    "kill after an OOM": (case(137, died(sent(9, HOST)), why="OOMKilled", usage=oom(3)), "Process FromNode", ""),
    "kill": (
        case(137, died(sent(9, HOST))),
        "Process FromNode",
        "kill (PID 60, child of sh) on the node, in ssh.service",
    ),
    "kill of a child": (case(137, exited(sent(9, HOST, to_init=False))), "Process FromNode", "process worker got"),
    "own kill": (case(137, exited(sent(9, CHILD, to_init=False))), "Process FromContainer?", "same container"),
    "TERM obeyed": (case(0, exited(sent(15, HOST))), "Process FromNode", "(exit code 0) by SIGTERM"),
    "TERM dropped": (case(1, exited(sent(15, HOST, dropped=True))), "Itself Error", ""),
    "a sent SIGSEGV": (case(139, died(sent(11, HOST), fatal())), "Process FromNode", "SIGSEGV from kill"),
    "crictl stop": (case(137, FORCED), "Process ThroughRuntime", "SIGKILL 30 seconds later"),
    "exit 137": (case(137, exited()), "Itself Error", "looks like SIGKILL"),
    "and an exec probe's timeout": (case(137, exited(sent(9, RUNC, to_init=False))), "Itself Error", ""),
    "and an old kill": (case(137, exited(sent(9, HOST, 60, to_init=False))), "Itself Error", ""),
    "137 untraced": (case(137, UNTRACED), "Unknown NotTraced", "or exited with that code itself"),
    "137 with lost records": (case(137, exited(complete=False)), "Unknown NotTraced", ""),
    "killed by the kernel": (case(152, died()), "Unknown NoSender", "SIGXCPU"),
    "255 is no signal": (case(255, UNTRACED), "Itself Error", ""),
    "segfault": (
        case(139, died(fatal()), faults=[NULL_WRITE]),
        "Fault Segfault",
        "write to address 0x18 (a null pointer), in libx.so at offset 0x1139",
    ),
    "of a child": (case(139, exited(fatal(to_init=False)), faults=[NULL_WRITE]), "Fault Segfault", "0x18"),
    "unlogged": (case(139, died(fatal()), faults=[replace(NULL_WRITE, kernel_pid=5)]), "Fault Segfault", "no address"),
    "while deleted": (case(139, died(sent(15, RUNC, 1), fatal()), deleted=1), "Fault Segfault", ""),
    "by the log": (case(139, UNTRACED, faults=[NULL_WRITE], pids=frozenset({4010})), "Fault Segfault", "libx.so"),
    "a stranger's line": (case(139, UNTRACED, faults=[NULL_WRITE]), "Unknown NotTraced", ""),
    "abort as PID 1": (case(139, died(sent(6, INIT, 0.02, dropped=True), fatal())), "Fault Abort", "drops a PID 1's"),
    "exit 139": (case(139, exited(), faults=[NULL_WRITE]), "Itself Error", "looks like SIGSEGV"),
    "a clean exit": (case(0, exited(), app=LIVENESS), "Itself Completed", "meant to keep running"),
    "a clean exit untraced": (case(0, UNTRACED, app=LIVENESS, events=UNTRACED), "Itself Completed?", "may have obeyed"),
    "a crash before a deletion": (case(1, exited(), deleted=-20), "Itself Error", ""),
    "a sidecar's crash": (case(1, exited(), spec=SIDECAR | JOB, status=MAIN_IS_DONE), "Itself Error", ""),
    "liveness": (
        case(0, OBEYED, app=LIVENESS, events=[event("Unhealthy", TIMEOUT), event("Killing", KILLING)]),
        "LivenessProbe None",
        "(HTTP GET /healthz on port 8080), which got no answer in 1 second. It exited with code 0 on SIGTERM",
    ),
    "liveness in a Job, which the kubelet tells as the pod's end": (
        case(0, OBEYED, app=LIVENESS, spec=JOB, events=[event("Unhealthy", TIMEOUT, count=3), STOPPING]),
        "LivenessProbe None",
        "got no answer",
    ),
    "and with failures dropped": (
        case(0, OBEYED, app=LIVENESS, spec=JOB, events=[event("Unhealthy", TIMEOUT, 40), STOPPING]),
        "LivenessProbe None?",
        "probably",
    ),
    "and with no failure": (case(0, OBEYED, app=LIVENESS, spec=JOB, events=[STOPPING]), "Unknown StoppedByKubelet", ""),
    "liveness untraced": (
        case(0, UNTRACED, app=LIVENESS, events=[event("Killing", KILLING)]),
        "LivenessProbe None",
        "",
    ),
    "liveness of a sidecar": (
        case(0, OBEYED, app=LIVENESS, events=[event("Killing", "Init container app failed liveness probe")]),
        "LivenessProbe None",
        "",
    ),
    "on another port": (
        case(0, OBEYED, app=LIVENESS, checkup=Checkup("app", ago(1), [Listener("::", 9090)], [], is_idle=True)),
        "LivenessProbe WrongPort?",
        "listened on port 9090",
    ),
    "Events dropped": (
        case(137, FORCED, app=LIVENESS, events=[event("Killing", KILLING, 100, count=25)]),
        "LivenessProbe None?",
        "probably",
    ),
    "an old Event": (case(1, exited(), app=LIVENESS, events=[event("Killing", KILLING, 100)]), "Itself Error", ""),
    "Events complete": (
        case(0, OBEYED, app=LIVENESS, events=[event("Started", "", 100)]),
        "Process ThroughRuntime",
        "",
    ),
    "too soon for a probe": (case(0, OBEYED, app=LIVENESS, ran=5), "Process ThroughRuntime", ""),
    "startup": (case(0, OBEYED, app=LIVENESS | {"startupProbe": PROBE}, had_started=False), "StartupProbe None?", ""),
    "started": (case(0, OBEYED, app=LIVENESS | {"startupProbe": PROBE}, had_started=True), "LivenessProbe None?", ""),
    "postStart": (case(0, OBEYED, ran=0, events=[event("FailedPostStartHook", "", 0)]), "Process PostStartHook", ""),
    "emptyDir": (
        case(0, OBEYED, status={"reason": "Evicted", "message": EMPTY_DIR}),
        "Eviction StorageLimit",
        "emptyDir cache outgrew its sizeLimit of 500Mi",
    ),
    "by its Event": (case(0, OBEYED, app=LIVENESS, events=[event("Evicted", EMPTY_DIR)]), "Eviction StorageLimit", ""),
    "pressure": (
        case(137, UNTRACED, status={"reason": "Evicted", "message": LOW_ON_MEMORY}),
        "Eviction NodePressure",
        "low on memory, with 90Mi left of the 100Mi that must stay free. Container app used 600Mi, with no request",
    ),
    "drain": (case(0, OBEYED, deleted=1, disruption="EvictionByEvictionAPI"), "Eviction EvictionAPI", "drain"),
    "a stale condition": (case(0, OBEYED, disruption="EvictionByEvictionAPI"), "Process ThroughRuntime", ""),
    "taint": (case(0, OBEYED, deleted=1, disruption="DeletionByTaintManager"), "Eviction Taint", "NoExecute"),
    "preempted": (case(0, OBEYED, deleted=1, disruption="PreemptionByScheduler"), "Preemption Scheduler", ""),
    "by the kubelet": (case(0, OBEYED, status={"reason": "Preempting"}), "Preemption CriticalPod", ""),
    "deadline": (
        case(137, FORCED, spec={"activeDeadlineSeconds": 70}, status={"reason": "DeadlineExceeded"}),
        "Deadline None",
        "activeDeadlineSeconds of 70",
    ),
    "grace": (
        case(137, FORCED, deleted=30, shutdown=Shutdown("app", "SignalIgnored", "app")),
        "GracePeriod SignalIgnored",
        "grace period of 30 seconds",
    ),
    "grace untraced": (case(137, UNTRACED, deleted=30), "GracePeriod None?", ""),
    "grace of a gone pod": (case(None, FORCED, is_gone=True), "GracePeriod None", ""),
    "reboot": (case(255, UNTRACED, why="Unknown", ran=END + 500), "NodeRestart Reboot", "booted since"),
    "reboot under CRI-O": (case(255, UNTRACED, why="Error", ran=END + 500, boot=END - 20), "NodeRestart Reboot?", ""),
    "a machine that was paused": (case(137, UNTRACED, ran=END + 500), "Unknown NotTraced", ""),
    "what set off RestartAllContainers": (case(3, exited(), status=RESTARTING_ALL), "Itself Error", ""),
    "a crash long after an ignored stop": (
        case(1, exited(sent(15, RUNC, 600)), ran=900, app=LIVENESS),
        "Itself Error",
        "",
    ),
    "a probe with a longer grace period": (
        case(
            0, exited(sent(15, RUNC, 80)), ran=900, app={"livenessProbe": PROBE | {"terminationGracePeriodSeconds": 90}}
        ),
        "LivenessProbe None?",
        "on SIGTERM",
    ),
    "the kubelet ends an unready pod": (
        case(0, OBEYED, app=LIVENESS, events=[event("Unhealthy", "Readiness probe failed: ", count=20), STOPPING]),
        "Unknown StoppedByKubelet",
        "",
    ),
    "liveness of a container that is never restarted": (
        case(0, OBEYED, app=LIVENESS | JOB, events=[event("Unhealthy", TIMEOUT, count=3), STOPPING]),
        "LivenessProbe None",
        "",
    ),
    "untraced, while the eviction waits for a sibling": (
        case(0, UNTRACED, status=sibling_runs(), events=[event("Evicted", EMPTY_DIR)]),
        "Eviction StorageLimit",
        "",
    ),
    "lost": (case(255, UNTRACED, why="Unknown"), "Unknown ContainerLost", "No reboot"),
    "a clock set forward": (case(137, exited(), ran=END + 5), "Itself Error", ""),
    "node shutdown": (
        case(
            0,
            OBEYED,
            status={"reason": "Terminated", "message": "Pod was terminated in response to imminent node shutdown."},
        ),
        "NodeRestart NodeShutdown",
        "shutdown of its node",
    ),
}


@pytest.mark.parametrize("name", GOOD)
def test_a_good_ending_is_none_and_lists_no_events_needlessly(name):
    assert attribute(GOOD[name]) is None
    assert needs_events(GOOD[name]) == bool(GOOD[name].events)


@pytest.mark.parametrize("name", BAD)
def test_a_bad_ending_is_laid_on_its_cause(name):
    evidence, verdict, expected_words = BAD[name]
    ending, message = attribute(evidence), words(evidence)
    print(message)
    assert f"{ending.by} {ending.reason}{'?' if ending.is_likely else ''}" == verdict
    assert (ending.count, ending.at, ending.first_at) == (1, ago(0), ago(0))
    assert expected_words in message and "None" not in message
    assert len(re.findall(r"\.(?: |$)", message)) <= 3
    assert "hunter2" not in f"{message} {to_json(ending)}"


@pytest.mark.parametrize("name", BAD)
def test_events_are_asked_for_wherever_they_change_the_answer(name):
    evidence = BAD[name][0]
    without = replace(evidence, events=None)
    assert needs_events(without) or attribute(without) == attribute(evidence)


@pytest.mark.parametrize("name", ["OOM", "kill", "exit 137", "segfault", "a clean exit", "drain", "emptyDir", "grace"])
def test_events_are_not_listed_where_the_kernel_or_the_pod_decides(name):
    assert not needs_events(BAD[name][0])


@pytest.mark.parametrize(
    "name", [name for name, (evidence, *_) in BAD.items() if 128 < (evidence.terminated.exit_code or 0) < 255]
)
def test_without_the_trace_a_signals_code_is_never_the_programs_own(name):
    assert attribute(replace(BAD[name][0], signals=UNTRACED)).by != "Itself"


@pytest.mark.parametrize(("namespace", "is_named"), [("shop", True), ("security", False), (None, False)])
def test_a_sender_is_named_only_within_its_namespace(namespace, is_named):
    other = namespace and pod_of({"metadata": {"name": "secret-pod", "uid": "other", "namespace": namespace}})
    evidence = case(137, died(sent(9, AGENT)), pod_of=lambda uid: other)
    ending = attribute(evidence)
    assert ending.reason == "FromOtherPod"
    assert ("secret" in f"{to_json(ending)} {words(evidence)}", ending.sender.pid == 70) == (is_named, is_named)


def test_a_sender_in_no_known_cgroup_may_be_another_tenants():
    assert "secret" not in words(case(137, died(sent(9, SignalSender(70, "secret-agent", "secret-parent")))))


def test_a_processes_name_stays_text():
    name = "`rm`\x1b[2J\n"
    shutdown = Shutdown("app", "SignalNotPassedOn", name, name)
    grace = case(137, FORCED, deleted=30, shutdown=replace(shutdown, command=name, child=name))
    step = ending_step(UsageStatus(ending=attribute(grace)))
    for text in (words(case(137, died(sent(9, replace(HOST, command=name))))), words(grace), step):
        assert text.isprintable() and "rm" in text and "`" not in text


def test_times_are_the_api_servers_on_a_node_whose_clock_is_behind():
    def behind(evidence):
        return replace(evidence, boot_time=BOOT + 600, clock_skew=600)

    assert attribute(behind(case(143, UNTRACED, deleted=-599))) is None
    ending = attribute(behind(BAD["liveness untraced"][0]))
    assert (ending.by, ending.is_likely, ending.at, ending.started_at) == ("LivenessProbe", False, ago(-600), ago(-500))


def test_an_end_with_no_time_is_dated_to_when_it_was_noticed():
    evidence = case(137, UNTRACED, why="ContainerStatusUnknown", status={"reason": "Evicted"}, noticed_at=END)
    assert attribute(replace(evidence, terminated=replace(evidence.terminated, finished_at=None))).at == ago(0)


def test_a_crash_tells_what_ran_short():
    usage = UsageStatus(conditions=[Condition("NearOpenFilesLimit", "True", "Near", "", ago(20))])
    assert words(case(1, exited(), usage=usage)).endswith("was running out of file descriptors.")


def test_any_record_has_words_and_a_step():
    for by, reason in product([*EndedBy, "Newer"], [*EndingReason, None, "Newer"]):
        status = UsageStatus(ending=Ending("app", ago(0), by, 1, ago(0), reason, exit_code=1, signal="SIGKILL"))
        assert ending_in_words(status).startswith("Container app")
        assert ending_step(status).format(pod="p", namespace="n", node="m", owner="o", container="c").endswith(".")


def test_the_rules_import_no_analyzer():
    script = "import sys, podthaw.explain.endings.attribution, podthaw.explain.endings.wording; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"podthaw.explain.pod_context", "podthaw.explain.finding", "podthaw.bundle.model"} & set(modules)
