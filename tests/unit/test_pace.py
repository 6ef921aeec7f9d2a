"""A steady pod is read less often, and that costs no figure its accuracy."""

import random

import pytest

from podthaw.history.model import WHOLE
from tests.support.simulation import MIB, SimulatedNode


@pytest.fixture
def node(tmp_path):
    with SimulatedNode(tmp_path, nodes=1) as node:
        yield node


@pytest.fixture
def web(node):
    pod = node.pod("web")
    pod.main.millicores, pod.worker = 30, pod.spawn("worker", millicores=15)
    node.run(60)
    return pod


def usage(node, pod):
    return node.context.usage(node.sampler.history(pod.uid), None)


def test_a_steady_pod_has_its_processes_read_about_every_ten_seconds_and_their_averages_are_right(node, web):
    read_at = set()
    for _ in range(60):
        node.run(1)
        read_at.add(node.sampler.history(web.uid).tables[-1].at)
        status = usage(node, web)
        assert node.now - max(read_at) <= 10 and status.cpu.millicores == status.containers[0].cpu.millicores == 45
        assert [process.millicores for process in status.processes] == pytest.approx([30, 15], abs=1)
    assert len(read_at) <= 10


def test_each_second_of_a_steady_pod_names_its_busiest_process(node, web):
    steps = node.past("web", seconds=30).steps[WHOLE]
    assert len(steps) == 30 and {step.busiest[0].command for step in steps} == {"server"}
    assert [step.busiest[0].millicores for step in steps] == pytest.approx([30] * 30, abs=5)


@pytest.mark.parametrize("wait", range(0, 10, 3))
@pytest.mark.parametrize("millicores", [150, 900])
def test_a_burst_of_one_second_is_not_laid_at_the_door_of_the_process_that_worked_before(node, web, wait, millicores):
    node.run(wait)
    web.worker.millicores += millicores
    node.run(1)
    web.worker.millicores -= millicores
    node.run(20)
    peak = max(node.past("web").steps[WHOLE], key=lambda step: step.peak_millicores or 0)
    assert peak.peak_millicores == 45 + millicores and peak.busiest[0].command == "worker"
    assert peak.busiest[0].millicores == pytest.approx(15 + millicores, abs=25)


def test_a_process_that_takes_much_memory_and_no_cpu_is_listed_at_once(node, web):
    web.spawn("cache", memory=50 * MIB)
    node.run(1)
    assert "cache" in [process.command for process in usage(node, web).processes]


@pytest.mark.parametrize("wait", range(5))
def test_a_peak_of_memory_between_two_samples_is_known_within_five_seconds(node, web, wait):
    node.run(wait)
    web.touch_memory(200 * MIB)
    node.run(5)
    assert usage(node, web).memory.highest_working_set_bytes == 200 * MIB


def test_a_thread_at_a_small_limit_is_pinned_on_time_and_stays_so(node):
    pod = node.pod("small")
    pod.app.set_quota(50)
    pod.main.millicores = 50
    node.run(65)
    for _ in range(30):
        node.run(1)
        assert "ThreadPinned" in [condition.type for condition in usage(node, pod).conditions]


@pytest.mark.parametrize("seed", range(3))
def test_the_published_figure_follows_any_new_level_within_two_windows(node, web, seed):
    chance = random.Random(seed)
    for _ in range(5):
        web.main.millicores = chance.choice([0, 20, 60, 100, 170, 300])
        node.run(40)
        published = node.api.statuses["web"]["cpu"]["millicores"]
        assert published == pytest.approx(web.main.millicores + 15, rel=0.1, abs=15)


def run_jobs(node, count):
    for number in range(count):
        job = node.pod(f"job-{number}")
        node.run(2)
        job.finish()
    node.run(4)


def test_among_many_brief_jobs_a_pod_is_first_written_when_it_ends_lasts_or_is_hot(node):
    node.run(5)
    run_jobs(node, 22)
    brief, lasting, hot = (node.pod(name) for name in ("brief", "lasting", "hot"))
    brief.main.millicores, lasting.main.millicores, hot.main.millicores = 45, 45, 900
    node.run(6)
    assert node.api.statuses.keys() & {"brief", "lasting", "hot"} == {"hot"}
    brief.finish()
    node.run(7)
    assert node.api.statuses["brief"]["finishedAt"] and node.api.statuses["lasting"]["cpu"]["millicores"] == 45


@pytest.mark.parametrize(("jobs", "seconds_since"), [(10, 0), (22, 60)])
def test_few_or_past_jobs_hold_up_no_new_pod(node, jobs, seconds_since):
    node.run(5)
    run_jobs(node, jobs)
    node.run(seconds_since)
    node.pod("new")
    node.run(6)
    assert "new" in node.api.statuses


@pytest.mark.parametrize(("containers", "samples"), [(1, 6), (20, 2)])
def test_a_pod_of_many_containers_must_use_more_to_be_read_as_often(node, containers, samples):
    pod = node.pod("many")
    pod.main.millicores, read_at = 250, set()
    for number in range(1, containers):
        pod.cgroup.container(f"other-{number}")
    node.run(60)
    for _ in range(60):
        node.run(1)
        read_at.add(node.sampler.history(pod.uid).samples[-1].at)
        assert usage(node, pod).cpu.millicores == 250
    assert len(read_at) in (samples, samples + 1)
