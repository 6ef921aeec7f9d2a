"""`recommend` does no harm: what it takes to lower an amount, and that its advice settles."""

import json
import random

import pytest
import yaml
from msgspec.structs import astuple, replace

from podthaw.history.model import RESTART_MARK, HistoryMark, NodeHistory, RequestsAndLimits
from podthaw_cli.sizing import recommendations
from tests.support.in_process import in_process
from tests.support.pasts import DAY, HOUR, MIB, add_container, past_of, sizes
from tests.support.simulation import SimulatedNode

NOW = 1_767_601_000  # of a new SimulatedNode
WEB, ROOMY = "Deployment/web", sizes((1000, 2000), (1024, 2048))


@pytest.fixture
def node(tmp_path):
    with SimulatedNode(tmp_path) as node:
        yield node


@pytest.fixture
def save(node):
    def save(*pasts, others=(), recorded=((NOW - 14 * DAY, NOW),)):
        return node.save(reports=[NodeHistory("node1", list(pasts), list(recorded)), *others])

    return save


def advice(recording, *arguments, container="app"):
    items = json.loads(in_process("recommend", "--from", recording, *arguments, "-o", "json").out)["items"]
    [item] = [item for item in items if item["container"] == container]
    return item


def after(item):
    """The amounts once the advice is followed."""
    return item.get("recommended", item["current"])


def lowers_nothing(item):
    old, new = item["current"], after(item)
    adds_a_limit = {"limitBytes", "limitMillicores"} & (new.keys() - old.keys())
    return not adds_a_limit and all(new[key] >= value for key, value in old.items())


def kill(at, limit=None):
    return HistoryMark("OOMKilled", str(at), at, at, "Killed.", "", "app", limit and limit * MIB)


def restart(at, reason="Error", container="app"):
    return HistoryMark(RESTART_MARK, str(at), at, at, "Ended.", reason, container)


def runs(*endings, workload="CronJob/x"):
    """One every minute, the last a minute ago."""
    found = []
    for minutes_ago, ending in zip(range(len(endings), 0, -1), endings, strict=True):
        until = NOW - 60 * minutes_ago
        job = workload if workload != "CronJob/x" else f"Job/x-{until // 60}"
        found.append(past_of(job, until, 3, ROOMY, ending=ending))
    return found


def test_a_healthy_day_or_three_runs_that_succeeded_lower_the_amounts(save):
    for pasts in ([past_of(WEB, NOW, DAY, ROOMY)], runs("Failed", *["Succeeded"] * 3)):
        assert after(advice(save(*pasts))) == {
            "requestMillicores": 23, "limitMillicores": 1000, "requestBytes": 57 * MIB, "limitBytes": 65 * MIB
        }  # fmt: skip


TOO_LITTLE = {
    "a Job that fails three times": lambda: runs(*["Failed"] * 3, workload="Job/x"),
    "a CronJob that has begun to fail": lambda: runs(*["Succeeded"] * 3, "Failed"),
    "three evicted pods": lambda: runs(*["Failed"] * 3, workload=WEB),
    "three replicas that exited with 0 when their node shut down": lambda: runs(*["Succeeded"] * 3, workload=WEB),
    "a quiet hour with no limit": lambda: [past_of(WEB, NOW, HOUR + 1, sizes())],
    "three replicas for nine hours": lambda: [past_of(WEB, NOW, 9 * HOUR, ROOMY) for _ in range(3)],
    "a day in a crash loop": lambda: [past_of(WEB, NOW, 2 * DAY, ROOMY, marks=[restart(NOW - 300)])],
    "a day beside a container that crashes": lambda: [
        past_of(WEB, NOW, 2 * DAY, ROOMY, marks=[restart(NOW - 300, container="other")])
    ],
    "a day that ended in an eviction": lambda: [past_of(WEB, NOW - 60, 2 * DAY, ROOMY, ending="Failed")],
    "a day of never being Ready": lambda: [past_of(WEB, NOW, 2 * DAY, ROOMY, unready=True)],
    "an hour of being Ready": lambda: [past_of(WEB, NOW, 2 * DAY, ROOMY, unready=False, ready_at=NOW - HOUR)],
    "a leak": lambda: [
        past_of(WEB, NOW, 2 * DAY, ROOMY, marks=[HistoryMark("MemoryGrowing", "1", NOW - DAY, NOW, "")])
    ],
    "a frozen pod": lambda: [
        past_of(WEB, NOW, 2 * DAY, ROOMY, marks=[HistoryMark("Frozen", "1", NOW - 2 * DAY, NOW, "")])
    ],
}


@pytest.mark.parametrize("case", TOO_LITTLE)
def test_nothing_is_lowered_and_no_limit_is_added_after(save, case):
    item = advice(save(*TOO_LITTLE[case]()))
    assert lowers_nothing(item) and "Nothing is lowered" in item["notes"][-1]


def test_min_span_shortens_the_day_but_excuses_no_failure(save):
    assert after(advice(save(past_of(WEB, NOW, 300, ROOMY)), "--min-span=3m"))["limitBytes"] == 65 * MIB
    assert lowers_nothing(advice(save(*runs(*["Failed"] * 3)), "--min-span=1s"))


def test_raising_takes_no_day(save):
    item = advice(save(past_of(WEB, NOW, 60, sizes((2000, None), (64, 128)), mebibytes=120)))
    assert after(item) == {"requestMillicores": 2000, "requestBytes": 140 * MIB, "limitBytes": 160 * MIB}


@pytest.mark.parametrize(
    ("pods", "pod_seconds", "own_seconds", "lowered"),
    [(3, 20, 20, False), (1, DAY, DAY, True), (3, DAY, 5, True), (1, DAY, 5, False)],
)
def test_a_native_sidecar_or_an_init_container_waits_for_its_pods_day(save, pods, pod_seconds, own_seconds, lowered):
    size = sizes(mebibytes=(1024, 1024), is_init=True)
    pasts = [
        add_container(past_of(WEB, NOW, pod_seconds, ROOMY), "init", size, 1, 20, 0, own_seconds) for _ in range(pods)
    ]
    assert after(advice(save(*pasts), container="init"))["limitBytes"] == (26 if lowered else 1024) * MIB


@pytest.mark.parametrize("young_seconds", [30, 300, 2 * HOUR])
def test_a_young_busy_pod_is_not_starved_for_an_old_idle_one(save, young_seconds):
    item = advice(save(past_of(WEB, NOW, 2 * DAY, ROOMY), past_of(WEB, NOW, young_seconds, ROOMY, 900, 800)))
    assert after(item)["requestMillicores"] >= 1000 and after(item)["requestBytes"] >= 900 * MIB


def test_a_pod_that_did_nothing_but_start_raises_no_cpu_request(save):
    item = advice(save(past_of(WEB, NOW, 2 * DAY, ROOMY), past_of(WEB, NOW, 30, ROOMY, 2000, throttled=0.9)))
    assert after(item)["requestMillicores"] == 1000 and after(item)["limitMillicores"] < 4000


@pytest.mark.parametrize(
    "other",
    [
        NodeHistory("node2", problem="its store fails"),
        NodeHistory("node2", recorded=[(NOW - 14 * DAY, NOW)], truncated=True),
        NodeHistory("node2", recorded=[(NOW - 14 * DAY, NOW)], lost=[(NOW - 3 * DAY, NOW - 2 * DAY)]),
        NodeHistory("node2", recorded=[(NOW - 14 * DAY, NOW - 9 * HOUR), (NOW - HOUR, NOW)]),
    ],
)
def test_nothing_is_lowered_while_a_node_is_missing(save, other):
    item = advice(save(past_of(WEB, NOW, 2 * DAY, ROOMY), others=[other]))
    assert lowers_nothing(item) and "node2" in item["notes"][-1]


def test_the_restart_of_a_sidecar_is_no_missing_node(save):
    recorded = [(NOW - 14 * DAY, NOW - HOUR), (NOW - HOUR + 30, NOW)]
    assert after(advice(save(past_of(WEB, NOW, 2 * DAY, ROOMY), recorded=recorded)))["limitBytes"] == 65 * MIB


@pytest.mark.parametrize("part", [("idle",), ("--node=node1",), ("-l", "role=idle")])
def test_a_workload_is_not_lowered_for_a_part_of_its_pods(save, part):
    idle = past_of(WEB, NOW, 2 * DAY, ROOMY, name="idle", labels={"role": "idle"})
    busy = NodeHistory("node2", [past_of(WEB, NOW, 2 * DAY, ROOMY, 900, 900)], [(NOW - 14 * DAY, NOW)])
    assert after(advice(save(idle, others=[busy]), *part))["limitBytes"] > 1100 * MIB


@pytest.mark.parametrize("limit", [400, 4000])
def test_throttling_at_an_earlier_limit_does_not_double_the_present_one(save, limit):
    old = past_of(WEB, NOW - HOUR, DAY, sizes((100, limit // 2)), limit // 2, throttled=0.5, ending="Deleted")
    assert after(advice(save(old)))["limitMillicores"] == limit
    item = advice(save(old, past_of(WEB, NOW, HOUR, sizes((100, limit)), limit // 2)))
    assert after(item)["limitMillicores"] == limit and "Raise the limit" not in str(item.get("notes"))


def test_nor_does_it_in_a_pod_that_was_resized_in_place(node):
    pod = node.pod("web")
    for limit, throttled in ((2000, 0.5), (4000, 0)):
        pod.main.millicores, pod.throttled_share = 2000, throttled
        for cgroup in (pod.cgroup, pod.app):
            cgroup.set_quota(limit)
        node.run(90)
        pod.throttled_share = 0
        node.run(15)
        assert after(advice(node.save(), "--min-span=1m"))["limitMillicores"] == 4000


@pytest.mark.parametrize("mark", [kill(NOW - 3 * DAY), kill(NOW - 3 * DAY, 200), restart(NOW - 3 * DAY, "OOMKilled")])
def test_a_kill_counts_at_the_limit_of_its_time(save, mark):
    old = past_of(WEB, NOW - 2 * DAY, 2 * DAY, sizes(mebibytes=(200, 200)), marks=[mark], ending="Deleted")
    item = advice(save(old, past_of(WEB, NOW, 2 * DAY, sizes(mebibytes=(1024, 1024)))))
    assert after(item)["limitBytes"] == 300 * MIB and "200Mi" in item["notes"][0] and "1024Mi" not in item["notes"][0]


def test_a_kill_before_the_sidecar_began_raises_the_limit(node):
    node.stop_sidecar()
    pod = node.pod("web")
    pod.limit_bytes, pod.main.memory, pod.main.millicores = 400 * MIB, 100 * MIB, 10
    pod.restart("OOMKilled")
    node.run(100)
    node.start_sidecar()
    node.run(90)
    item = advice(node.save(), "--min-span=1m")
    assert after(item)["limitBytes"] == 600 * MIB and item["used"]["oomKills"] == 1


def test_the_node_records_how_long_a_pod_has_been_ready(node):
    pod = node.pod("web")
    pod.main.millicores = 10
    for ready, seconds, lowered in ((False, 90, False), (True, 30, False), (True, 60, True)):
        pod.document["status"]["containerStatuses"][0]["ready"] = ready
        node.tell(pod)
        node.run(seconds)
        assert ("limitBytes" in after(advice(node.save(), "--min-span=1m"))) == lowered


@pytest.mark.parametrize(
    ("job", "created_at", "workload"),
    [
        ("migrate-20261229", None, "Job/migrate-20261229"),
        ("migrate-29122026", NOW, "Job/migrate-29122026"),
        (f"report-{NOW // 60}", NOW, "CronJob/report"),
    ],
)
def test_a_date_in_a_jobs_name_makes_no_cron_job(save, job, created_at, workload):
    past = past_of(f"Job/{job}", NOW, DAY, ROOMY, **({"created_at": created_at} if created_at else {}))
    assert advice(save(past))["workload"] == workload


def test_a_patch_carries_the_caveats_of_the_table(save):
    recording = save(past_of(WEB, NOW, 300, ROOMY), others=[NodeHistory("node2", recorded=[(NOW - DAY, NOW)])])
    table = in_process("recommend", "--from", recording, "--min-span=3m").out
    patch = in_process("recommend", "--from", recording, "--min-span=3m", "-o", "patch")
    comments = " ".join(line.removeprefix("# ") for line in patch.out.splitlines() if line.startswith("#"))
    assert all("daily peak" in text for text in (table, comments, patch.err))
    assert yaml.safe_load(patch.out)["kind"] == "Deployment"


def test_a_patch_names_only_what_changes_and_rounds_no_amount_that_stays(save):
    size = RequestsAndLimits(1000, None, 1_000_000, 1_000_000_000)
    patch = yaml.safe_load(in_process("recommend", "--from", save(past_of(WEB, NOW, 60, size)), "-o", "patch").out)
    [container] = patch["spec"]["template"]["spec"]["containers"]
    assert container["resources"] == {"requests": {"memory": "57Mi"}, "limits": {"memory": "1000000000"}}


@pytest.mark.parametrize("workload", ["Job/migrate", None, "Rollout/web"])
def test_where_no_patch_can_be_applied_none_is_printed_and_the_amounts_are_told(save, workload):
    result = in_process("recommend", "--from", save(past_of(workload, NOW, DAY, ROOMY)), "-o", "patch", status=2)
    assert not result.out and "limits.memory: 65Mi" in result.err


def random_size(chance):
    def pair(*choices):
        request, limit = sorted(chance.choices(choices, k=2))
        return chance.choice([(None, None), (request, None), (request, limit)])

    return sizes(pair(5, 125, 333, 1000, 4001), pair(8, 101, 777, 4096))


def random_pasts(chance):
    pasts, workload = [], chance.choice([WEB, "Job/x"])
    for _ in range(chance.randint(1, 4)):
        until, seconds = NOW - chance.choice([0, HOUR, 3 * DAY]), chance.choice([5, 200, HOUR, 2 * DAY])
        marks = chance.choice([[], [], [], [kill(until - 1)], [kill(until - seconds, 150)], [restart(until - 1)]])
        use = chance.randint(0, 3000), chance.randint(1, 3000), chance.choice([0, 0, 0.5])
        ending = chance.choice(["Succeeded", "Succeeded", "Failed", "Deleted"]) if until < NOW else None
        pasts.append(past_of(workload, until, seconds, random_size(chance), *use, marks, ending=ending))
    return pasts


def applied(item):
    """As `-o patch` does it, which adds no CPU limit."""
    new = item.recommended or item.current
    return RequestsAndLimits(*astuple(new if item.current.limit_millicores else replace(new, limit_millicores=None)))


def test_applying_the_advice_and_asking_again_changes_nothing():
    chance, changed = random.Random(30), 0
    for _ in range(1500):
        pasts = random_pasts(chance)
        [first] = recommendations(pasts, DAY, unseen=lambda *_: None, template_of=lambda *_: None)
        size = applied(first)
        changed += size != RequestsAndLimits(*astuple(first.current))
        for request, limit in (astuple(size)[:2], astuple(size)[2:4]):
            assert limit is None or request <= limit
        pasts.append(past_of(pasts[0].run.workload, NOW + 1, 1, size, millicores=0, mebibytes=1))  # the new pod
        [second] = recommendations(pasts, DAY, unseen=lambda *_: None, template_of=lambda *_: None)
        assert RequestsAndLimits(*astuple(second.current)) == applied(second) == size
    assert changed > 1000
