"""How endings are named, folded, paced and capped. tests/cluster/test_ending_records.py has a real API server."""

import time
from collections import Counter, deque
from types import SimpleNamespace

import msgspec
import pytest

from podthaw.api.kinds import EVENT
from podthaw.api.record import from_json, parse_time
from podthaw.api.usage import Container, Cpu, PodSnapshot, Process
from podthaw.history.endings import MANY_WORKLOADS, add, fold, folded_workload, workload_label
from podthaw.kube.client import ApiError
from podthaw.usage.budget import ENDING_SHARE, REPEATED_KILL_SHARE, WriteBudget
from podthaw_operator.endings import Stored, over_the_cap
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.publish import snapshots as publishing
from podthaw_sidecar.publish.endings import EndingPublisher
from tests.support.ending_records import ended, pod_of

NOON = parse_time("2026-12-29T12:00:00Z")


class Node:
    """A publisher on a clock of its own. It is also the API server, whose operator keeps up unless told otherwise."""

    home = "podthaw-system"
    agent = "podthaw-sidecar"

    def __init__(self, monkeypatch, per_second):
        self.seconds = 0.0
        monkeypatch.setattr(time, "monotonic", lambda: self.seconds)
        self.stored, self.events, self.written_at = {}, [], []
        self.loses_answers = 0
        self.operator_is_up = True
        self.context = SidecarContext(self, "node", None, budget=WriteBudget(per_second, 0, 1))
        self.publisher = EndingPublisher(self.context, self)

    def now(self):
        return NOON + self.seconds

    def unfolded_endings(self):
        labels = [] if self.operator_is_up else [one["metadata"]["labels"] for one in self.stored.values()]
        return {one["podthaw.dev/ending"]: one["podthaw.dev/namespace"] for one in labels}

    def create(self, kind, document):
        self.context.budget.spend(self.seconds)
        self.written_at.append(self.seconds)
        if kind == EVENT:
            self.events.append(document)
            return document
        if document["metadata"]["name"] in self.stored:
            return None
        self.stored[document["metadata"]["name"]] = document
        if self.loses_answers:
            self.loses_answers -= 1
            raise ApiError(0, "timed out")
        return document

    def end(self, pod, **details):
        self.publisher.add(pod, ended(pod, at=self.now(), **details))

    def run(self, seconds, each_step=lambda: None):
        for _ in range(seconds // 2):
            each_step()
            self.publisher.step()
            self.seconds += 2

    def snapshots(self):
        return [from_json(document, PodSnapshot) for document in self.stored.values()]

    def counts(self):
        counts = Counter()
        for one in fold(self.snapshots()):
            counts[one.spec.namespace, one.spec.workload] += one.status.ending.count
        return counts


@pytest.fixture
def node(monkeypatch):
    return Node(monkeypatch, per_second=0.18)  # the default budget, among 100 nodes


@pytest.mark.parametrize(
    ("owner", "workload"),
    [
        (None, "Pod/pod"),
        ("StatefulSet/db", "StatefulSet/db"),
        (f"Job/backup-{int(NOON) // 60}", "CronJob/backup"),
        ("Job/migrate-20261229", "Job/migrate-20261229"),
        ("Job/import-x7k2p", "Job/import-*"),
        ("Job/import-users", "Job/import-users"),
        ("Job/import-24567", "Job/import-24567"),
        ("StatefulSet/db-x7k2p", "StatefulSet/db-x7k2p"),
    ],
)
def test_the_workload_that_an_ending_folds_under(owner, workload):
    assert folded_workload(pod_of("pod", owner, created=NOON)) == workload


def test_any_workload_has_a_label_of_its_own():
    workloads = ["Deployment/web", "Job/a-*", "Job/b-*", MANY_WORKLOADS, "Pod/" + "x" * 250, "Kind with spaces/é"]
    labels = [workload_label(workload) for workload in workloads]
    assert labels[0] == "Deployment.web" and len(set(labels)) == len(labels)
    assert all(label.isalnum() and label.isascii() and len(label) <= 63 for label in labels[1:])


def test_causes_that_one_sentence_cannot_tell_stay_apart(node):
    pod = pod_of("db-0", "StatefulSet/db")
    for _ in range(2):
        node.end(pod, exit_code=1)
        node.end(pod, exit_code=2)
        node.end(pod, by="LivenessProbe", reason="Deadlocked", exit_code=137)
        node.end(pod, by="LivenessProbe", reason="Throttled", exit_code=137)
        node.end(pod, by="OOMKiller", exit_code=137)
    node.run(300)
    assert [one.status.ending.count for one in fold(node.snapshots())] == [2] * 5
    assert len(node.events) == 4  # an OOM kill has an Event of its own


def test_a_crash_loop_is_written_at_once_and_then_ever_more_rarely(node):
    pods = [pod_of(f"db-{number}", "StatefulSet/db") for number in range(50)]
    turns = deque(pods)

    def one_more():
        turns.rotate()
        node.end(turns[0])

    node.run(3600, one_more)
    node.run(130)
    assert node.written_at[0] == 0 and len(node.written_at) < 40 and len(node.events) == 1
    assert node.counts() == {("shop", "StatefulSet/db"): 1800}
    [record] = fold(reversed(node.snapshots()))
    assert record.spec.pod_name == turns[0].metadata.name == record.status.ending.recent[-1].pod_name
    assert parse_time(record.status.ending.first_at) == NOON and len(record.status.ending.recent) == 10


def test_a_storm_keeps_to_its_share_loses_no_count_and_lets_another_namespace_through(node):
    names = iter(range(10**6))

    def five_bare_pods():
        for _ in range(5):
            node.end(pod_of(f"runner-{next(names)}", namespace="ci"))

    node.run(600, five_bare_pods)
    operator_writes = 2 * len(node.stored)
    assert len(node.written_at) + operator_writes <= ENDING_SHARE * 0.18 * 600 + 28
    assert len(node.publisher._series) < 100
    assert node.context.may_write()  # for a PodUsage

    node.end(pod_of("db-0", "StatefulSet/db"))
    node.run(2, five_bare_pods)
    assert node.counts()["shop", "StatefulSet/db"] == 1

    node.run(4000)
    assert node.counts().total() == 1506 and node.counts()["ci", MANY_WORKLOADS] > 1400


def test_without_an_operator_a_node_stops_writing_and_keeps_room_for_other_namespaces(monkeypatch):
    node = Node(monkeypatch, per_second=18)
    node.operator_is_up = False
    for number in range(100):
        node.end(pod_of(f"runner-{number}", namespace="ci"))
    node.run(600)
    node.end(pod_of("db-0", "StatefulSet/db"))
    node.run(2)
    assert Counter(one.spec.namespace for one in node.snapshots()) == {"ci": 20, "shop": 1}
    node.operator_is_up = True
    node.run(600)
    assert node.counts().total() == 101


def test_a_write_whose_answer_is_lost_counts_once(node):
    pod = pod_of("db-0", "StatefulSet/db")
    for _ in range(3):
        node.end(pod)
        node.loses_answers = 1
        with pytest.raises(ApiError):
            node.run(200)
        node.run(200)
    assert node.counts().total() == 3


def test_what_waits_is_written_when_the_sidecar_stops(node):
    pod = pod_of("db-0", "StatefulSet/db")
    node.end(pod)
    node.run(2)
    node.end(pod)
    node.run(2)
    assert node.counts().total() == 1
    node.publisher.flush(5)
    assert node.counts().total() == 2


def test_an_old_ending_gets_a_record_and_no_event(node):
    pod = pod_of("db-0")
    node.publisher.add(pod, ended(pod, at=node.now() - 7200))
    node.run(2)
    assert node.stored and not node.events


def test_a_cap_of_0_writes_nothing(node):
    node.context.settings.config.retention.endings_per_cluster = 0
    node.end(pod_of("db-0"))
    node.run(10)
    assert not node.written_at


def test_a_record_is_small_and_keeps_the_container_that_ended(node):
    pod = pod_of("db-0")
    status = ended(pod)
    status.containers = [Container(id=str(n), name=f"busy-{n}", cpu=Cpu(millicores=100)) for n in range(15)]
    status.containers.append(Container(id="a", name="app"))
    status.processes = [Process(pid, 1, "worker", "S", 0, 1, 1 << 20, 1 << 30, 10, 10) for pid in range(200)]
    node.publisher.add(pod, status)
    node.run(2)
    [record] = node.snapshots()
    assert "app" in [container.name for container in record.status.containers]
    assert len(msgspec.json.encode(record)) < 2500


def test_a_part_counts_once_also_if_it_is_in_the_record_or_told_again(node):
    pod = pod_of("db-0", "StatefulSet/db")
    for _ in range(3):
        node.end(pod)
        node.run(130)
    record, first, second = node.snapshots()
    again = msgspec.structs.replace(second, spec=msgspec.structs.replace(second.spec, parts=["another"]))
    [folded] = fold([second, again, first, add(record, first)])
    assert folded.status.ending.count == 3 and folded.metadata.name == record.metadata.name


def test_a_snapshot_that_tells_of_another_namespace_is_dropped(node):
    node.end(pod_of("db-0"))
    node.run(2)
    [record] = node.snapshots()
    for namespace, is_kept in (("shop", True), ("podthaw-system", True), ("tenant", False)):
        record.metadata.namespace = namespace
        assert bool(fold([record])) == is_kept


def test_the_namespace_with_the_most_records_loses_its_oldest():
    def records(tenant, times):
        return [Stored(tenant, f"{tenant}-{at}", f"{tenant}-{at}", "", None, at, True) for at in times]

    stored = records("shop", [1, 2]) + records("ci", range(100, 110))
    assert over_the_cap(stored, 12) == []
    assert [one.name for one in over_the_cap(stored, 9)] == ["ci-100", "ci-101", "ci-102"]
    assert {one.name for one in set(stored) - set(over_the_cap(stored, 2))} == {"shop-2", "ci-109"}


def test_a_crash_loop_of_oom_kills_keeps_to_its_share_and_delays_no_other_workload(node, monkeypatch):
    kills, taken = deque(), []
    node.context.sampler = SimpleNamespace(kills=SimpleNamespace(killed=kills))
    pods = {"loop": pod_of("db-0", "StatefulSet/db"), "other": pod_of("web")}
    snapshots = SimpleNamespace(
        has_kill=lambda *_: False, take_kill=lambda pod, *_: taken.append(pod.metadata.name), write_kills=lambda: None
    )
    monkeypatch.setattr(publishing, "oom_of", lambda *_: SimpleNamespace(at=None, memory=None))
    monkeypatch.setattr(publishing, "describe_oom", lambda _: "killed")
    publisher = publishing.KillPublisher(node.context, SimpleNamespace(by_cgroup=pods), snapshots)

    def kill(uid):
        kills.append(SimpleNamespace(uid=uid, history=None, kill=SimpleNamespace(key=str(node.seconds), counted=1)))
        publisher.step()

    node.run(3600, lambda: kill("loop"))
    assert 10 < len(taken) == len(node.events) <= (REPEATED_KILL_SHARE * 0.18 * 3600 + 20) / 3
    assert node.context.may_write()
    kill("other")
    assert "web" in taken
