"""A container's last minute, from a pod's history that has gone on since."""

from podthaw.api.record import format_time
from podthaw.api.usage import Cpu, Memory, UsageStatus
from podthaw.kube.pods import pod_of
from podthaw.usage.conditions import MessageContext
from podthaw.usage.last_minute import last_minute, last_pids
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import CgroupSample, PodSample, ProcessSample, ProcessTable, Stat

MIB = 1 << 20
PIDS = {"old": 10, "new": 20, "other": 30}
NAMING = MessageContext(boot_time=1_800_000_000)


def play(seconds, millicores_at):
    """`millicores_at` gives the containers that are there in a second, and their use. Each tenth second is sampled."""
    history, used, periods = PodHistory(4, 30), {}, {}
    for at in range(1000, 1000 + seconds + 1):
        present = millicores_at(at - 1000)
        for key, millicores in present.items():
            used[key] = used.get(key, 0) + millicores * 1_000_000
            periods[key] = periods.get(key, 0) + 10
        history.add_cpu(at, whole := sum(used.values()))
        if at % 10:
            continue
        containers = {
            key: CgroupSample(
                used[key], periods[key], periods[key] // 2 if key == "old" else 0, 1000, None, PIDS[key] * MIB, MIB
            )
            for key in present
        }
        history.add_sample(PodSample(at, CgroupSample(whole, io_stall_us=at * 250_000), containers))
        processes = {
            PIDS[key]: ProcessSample(Stat(PIDS[key], key, "S", 1, used[key] // 10**7, 0, 0, 0, 1, 5, MIB, MIB), key)
            for key in present
        }
        counters = {None: whole} | {key: used[key] for key in present}
        history.add_table(ProcessTable(at, processes, dict.fromkeys(present, 1), True, counters))
    return history


def test_it_covers_a_minute_and_nothing_of_the_next_run_though_the_end_is_reported_late():
    def load(second):
        if second <= 104:
            return {"old": 800 if second == 103 else 200}
        return {"new": 900} if second > 105 else {}

    history = play(190, load)
    assert all("old" not in sample.containers for sample in history.samples)
    status = last_minute(history, "old", 1000, 1104.5, NAMING)
    assert status.window_seconds == 60
    assert (status.cpu.millicores, status.cpu.peak_millicores, status.cpu.throttled_percent) == (208, 800, 50)
    assert (status.cpu.limit_millicores, status.pressure.io_percent) == (1000, 25)
    assert status.memory.working_set_bytes == status.memory.highest_working_set_bytes == 10 * MIB
    assert [one.id for one in status.containers] == [one.command for one in status.processes] == ["old"]
    assert last_pids(history, "old") == {10}


def test_the_runtimes_init_is_not_taken_for_a_program_that_exits_at_once():
    history = play(5, lambda second: {"old": 200})
    assert last_minute(history, "old", 1000, 1001, NAMING).memory.working_set_bytes
    history.tables[0].processes[10].stat.command = "runc:[2:INIT]"
    assert last_minute(history, "old", 1000, 1001, NAMING) == UsageStatus()


def test_a_busy_neighbour_in_the_pod_is_not_counted():
    history = play(95, lambda second: {"other": 700 if second < 91 else 2000, "old": 100})
    status = last_minute(history, "old", 1000, 1094, NAMING)
    assert (status.cpu.millicores, status.cpu.peak_millicores) == (100, 100)
    assert status.window_seconds >= 40 and status.tasks.processes == 1


def test_a_pods_only_container_is_followed_to_its_end_also_where_the_sandbox_is_not_recognised():
    history = play(95, lambda second: {"other": 0, "old": 100 if second < 93 else 900})
    pod = pod_of({"metadata": {"name": "a", "uid": "u"}, "status": {"containerStatuses": [{"name": "app"}]}})
    assert last_minute(history, "old", 1000, 1094, NAMING._replace(pod=pod)).cpu.peak_millicores == 900


def test_an_idle_container_is_followed_to_its_end_while_its_neighbour_hardly_runs():
    history = play(99, lambda second: {"other": 1, "old": 0})
    assert last_minute(history, "old", 1000, 1099, NAMING).sampled_at == format_time(NAMING.boot_time + 1099)


def test_under_gvisor_the_pods_figures_stand_for_the_empty_cgroup():
    history = play(95, lambda second: {"other": 400, "old": 0})
    history.tables[-1].processes[PIDS["other"]].sandbox_runtime = True
    assert last_minute(history, "old", 1000, 1094, NAMING).cpu.millicores == 400


def test_a_run_too_short_to_be_sampled_has_its_limits():
    spec = {"containers": [{"name": "app", "resources": {"limits": {"cpu": "50m", "memory": "64Mi"}}}]}
    statuses = [{"name": "app", "containerID": "containerd://new"}]
    pod = pod_of({"metadata": {"name": "a", "uid": "u"}, "spec": spec, "status": {"containerStatuses": statuses}})
    status = last_minute(None, "new", 1031, 1033, NAMING._replace(pod=pod))
    assert (status.cpu, status.memory) == (Cpu(limit_millicores=50), Memory(limit_bytes=64 * MIB))


def test_a_short_run_does_not_take_in_the_one_before():
    history = play(75, lambda second: {"old": 900} if second < 60 else {"new": 50} if second > 62 else {})
    status = last_minute(history, "new", 1062, 1074, NAMING)
    assert (status.cpu.millicores, status.cpu.peak_millicores, status.window_seconds) == (50, 50, 11)
    assert status.cpu.throttled_percent is None  # one sample gives no rate


def test_a_run_that_was_not_sampled_near_its_end_has_no_figures():
    history = play(40, lambda second: {"old": 100})
    assert last_minute(history, "new", 1031, 1033, NAMING) == UsageStatus()
    assert last_minute(history, "old", 900, 950, NAMING) == UsageStatus()
    assert last_minute(history, "old", 1000, 1300, NAMING) == UsageStatus()


def test_what_is_kept_for_it_is_small_and_expires():
    history = play(400, lambda second: {"old" if second < 50 else "new": 100})
    assert history.before_the_end_of("old") is history and len(history.earlier_samples) <= 2
