"""Figures, from kernel files to JSON."""

import pytest

from tests.support.fake_node import Cgroup, FakeNode, container_id, put
from tests.support.in_process import in_process

OTHER = "99999999-1111-4222-8333-444455556666"


@pytest.mark.parametrize("version", ["v1", "v2", "hybrid"])
@pytest.mark.parametrize("driver", ["systemd", "cgroupfs"])
@pytest.mark.parametrize(("qos", "kind"), [("", False), ("burstable", True), ("besteffort", False), ("", True)])
def test_every_layout_gives_the_same_figures(scene, version, driver, qos, kind):
    for index in range(2):
        node = FakeNode(scene.folder / str(index), version, driver, 1000 + 10 * index, kind)
        pod = node.pod(scene.uid, qos)
        app = pod.container("app")
        for cgroup in (pod, app):
            cgroup.set_cpu(5 + 2 * index, periods=100 * index, throttled=25 * index)
            cgroup.set_memory(9000, inactive=1000, limit=1 << 20 if cgroup is app else None)
        app.set_quota(200)
        app.set_pids(7)
        node.process(7, user=1 + 1.5 * index, system=0.5 * index, inner=1)
    scene.save("pods.json", scene.pod(container={"resources": {"requests": {"cpu": "0.1", "memory": "1Ki"}}}))
    usage = scene.usage()
    assert (usage["cpu"]["millicores"], usage["cpu"]["throttledPercent"], usage["cpu"]["requestMillicores"]) == (
        200,
        25,
        100,
    )
    assert (usage["sampledAt"], usage["windowSeconds"]) == ("2026-01-05T08:16:50Z", 10)
    assert (usage["memory"]["workingSetBytes"], usage["memory"]["rssBytes"], usage["memory"]["oomKills"]) == (
        8000,
        4500,
        0,
    )
    assert not {"limitBytes", "swapBytes"} & usage["memory"].keys()
    [container], [process] = usage["containers"], usage["processes"]
    assert (container["name"], container["id"], container["cpu"]["millicores"]) == ("app", container_id("app"), 200)
    assert (container["memory"]["limitBytes"], container["cpu"]["limitMillicores"]) == (1 << 20, 200)
    assert (process["millicores"], process["containerPID"], process["rssBytes"], process["container"]) == (
        200,
        1,
        1024000,
        "app",
    )


@pytest.mark.parametrize("second_start", [100, 1005], ids=["counter reset", "PID reuse"])
def test_pid_36350_never_reads_minus_seven_cores(scene, second_start):
    for index, node, _, app in scene.samples(seconds=957):
        app.set_pids(36350)
        node.process(36350, user=(2500.95, 0.0)[index], system=(4487.06, 0.03)[index], start=(100, second_start)[index])
    assert scene.usage()["processes"][0].get("millicores") == (0 if second_start == 1005 else None)


@pytest.mark.parametrize(("seconds", "millicores"), [((50, 1, 3), 200), ((1, 9e6, 9e6 + 1), 100), ((1, 2, 0), None)])
def test_a_counter_that_falls_or_leaps_starts_a_new_baseline(scene, seconds, millicores):
    for index, _, pod, _ in scene.samples(3):
        pod.set_cpu(seconds[index])
    assert scene.usage()["cpu"].get("millicores") == millicores


def test_exec_and_a_step_of_the_wall_clock_change_no_rate(scene):
    for index, node, pod, app in scene.samples():
        put(node.root / "proc/stat", f"btime {1_700_000_000 - 600 * index}\n")
        pod.set_cpu(5 * index)
        app.set_pids(7)
        node.process(7, name=("sh", "java")[index], user=5 * index)
    usage = scene.usage()
    assert (usage["cpu"]["millicores"], usage["processes"][0]["millicores"], usage["processes"][0]["command"]) == (
        500,
        500,
        "java",
    )


def test_a_restarted_container_has_no_rate_from_its_predecessor(scene):
    for index, _, pod, app in scene.samples():
        app.remove()
        pod.container(f"instance-{index}").set_cpu(100 * index)
    assert "millicores" not in scene.usage()["containers"][0].get("cpu", {})


def test_own_share_subtree_threads_and_short_lived_children_add_up(scene):
    for index, node, pod, app in scene.samples():
        for cgroup in (pod, app):
            cgroup.set_cpu(13 * index)
        app.set_pids(7, 8)
        node.process(7, "sh", children=500 * index)  # it also reaped a child that had run for long
        node.process(8, b"a) R (\n\xff", ppid=7, user=10 * index, threads=2, state="D")
        node.process(8, b"a) R (\n\xff", tid=8, user=0.5 * index)
        node.process(8, "queue", tid=9, user=9.5 * index)
    usage = scene.usage()
    child, parent = usage["processes"]
    assert (
        child["command"],
        child["millicores"],
        child["hottestThread"]["name"],
        child["hottestThread"]["millicores"],
    ) == ("a) R (\n\\xff", 1000, "queue", 950)
    assert (parent["millicores"], parent["shortLivedMillicores"], parent["treeMillicores"]) == (0, 300, 1300)
    assert usage["cpu"]["shortLivedMillicores"] == 300
    assert usage["tasks"] == {"processes": 2, "threads": 3, "uninterruptible": 1, "stopped": 0, "zombie": 0}


@pytest.mark.parametrize(
    ("per_sample", "pattern"),
    [
        ([0] * 13, "Idle"),
        ([1] * 13, "Active"),
        ([0] * 12 + [10], "Spike"),
        ([10] * 13, "Sustained"),
        ([10, 0] * 6 + [10], "Spike"),
    ],
)
def test_patterns(scene, per_sample, pattern):
    for index, _, pod, _ in scene.samples(14):
        pod.set_cpu(sum(per_sample[:index]))
    cpu = scene.usage()["cpu"]
    assert (cpu["pattern"], "since" in cpu) == (pattern, pattern in ("Spike", "Sustained"))
    assert cpu["average1mMillicores"] == round(sum(per_sample[-6:]) / 60 * 1000) and "average5mMillicores" not in cpu


def test_what_cannot_be_read_is_absent(scene):
    for index, _, pod, app in scene.samples():
        pod.set_cpu(index)
        app.set_pids(7)
        for cgroup in (pod, app):
            cgroup.write("", memory_stat="anon 12", memory_events="\0\xff", cpu_pressure="")
    usage = scene.usage()
    assert usage["cpu"]["millicores"] == 100 and usage["tasks"] == {"processes": 1}
    assert not {"memory", "pressure", "io", "processes"} & usage.keys() and "shortLivedMillicores" not in usage["cpu"]


def test_io_and_pressure(scene):
    for index, _, pod, _ in scene.samples():
        pod.write(
            "",
            io_stat=f"7:0 \n8:0 8:16 rbytes={1000 * index} wbytes=5 rios=1\n9:0 rbytes={500 * index} wbytes=0 rios=1\n",
        )
        pod.write("", cpu_pressure=f"some avg10=0.00 avg60=0.00 avg300=0.00 total={2_500_000 * index}\n")
    usage = scene.usage()
    assert (usage["io"], usage["pressure"]) == (
        {"readBytesPerSecond": 150, "writeBytesPerSecond": 0},
        {"cpuPercent": 25},
    )


def test_crio_crun_threaded_cgroups_and_a_container_that_poses_as_a_pod(scene):
    for _, node, pod, app in scene.samples():
        app.remove()
        pod.child(f"crio-conmon-{container_id('app')}.scope").set_pids(5)
        inner = pod.child(f"crio-{container_id('app')}.scope").child("container")
        inner.child(f"kubepods-pod{OTHER.replace('-', '_')}.slice").set_pids(6)
        (inner.folder("") / "cgroup.procs").unlink()
        inner.write("", cgroup_threads="7\n")
        for pid in (5, 6, 7):
            node.process(pid)
    usage = scene.usage()
    assert [c["tasks"]["processes"] for c in usage["containers"]] == [2] and usage["tasks"]["processes"] == 3


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_containers_outside_their_pods_cgroup(scene, version):
    for index, node, _, app in scene.samples(version=version):
        app.remove()
        name = f"kubepods-burstable-pod{scene.uid.replace('-', '_')}.slice:cri-containerd:{container_id('app')}"
        stray = Cgroup(node, f"system.slice/containerd.service/{name}")
        stray.set_cpu(3 * index)
        stray.set_memory(4096)
        stray.set_pids(7)
        if version == "v1":
            stray.folder("memory").rename(stray.folder("memory").parents[2] / name)
        node.process(7)
    usage = scene.usage()
    assert (usage["cpu"]["millicores"], usage["memory"]["workingSetBytes"], usage["tasks"]["processes"]) == (
        300,
        4096,
        1,
    )


@pytest.mark.parametrize("overhead", ["kata_overhead/{}", "kata.slice/kata-overhead.slice/runtime-rs-{}.scope"])
def test_kata_overhead_and_a_static_pods_hash(scene, overhead):
    for index in range(2):
        node = FakeNode(scene.folder / str(index), driver="cgroupfs", uptime=1000 + index)
        node.pod("f" * 32).child(f"kata_{container_id('vm')}")
        Cgroup(node, overhead.format(container_id("vm"))).set_pids(7)
        node.process(7, "qemu-system-x86")
    scene.save(
        "pods.json",
        scene.pod(annotations={"kubernetes.io/config.mirror": "f" * 32, "kubernetes.io/config.hash": "f" * 32}),
    )
    [item] = scene.items("top")
    assert (item["metadata"]["name"], item["status"]["processes"][0]["pid"]) == ("db-0", 7)


LVM = {"253:0": {"sda2": "8:2"}}


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(
    ("slaves", "written", "total"),
    [
        (LVM, {"253:0": 100, "8:0": 100}, 100),
        (LVM, {"253:0": 100, "8:0": 130}, 130),
        (LVM, {"253:0": 100, "8:0": 100, "8:16": 100}, 200),
        (LVM | {"253:1": {"sda2": "8:2"}}, {"253:0": 100, "253:1": 50, "8:0": 150}, 150),
        ({"9:0": {"sda": "8:0", "sdb": "8:16"}}, {"9:0": 100, "8:0": 100, "8:16": 100}, 100),
        ({"9:0": {"sda": "8:0", "sdb": "8:16"}}, {"9:0": 100, "8:0": 60, "8:16": 40}, 100),
        (LVM | {"253:2": {"dm-0": "253:0"}}, {"253:2": 100, "8:0": 90}, 100),
        ({}, {"253:0": 100, "8:0": 100}, 200),
        (None, {"253:0": 100, "7:0": 100, "8:0": 30}, 130),
        (None, {"8:0": 100, "8:16": 100}, 200),
    ],
    ids=[
        "LVM",
        "and directly",
        "and another disk",
        "two volumes",
        "mirror",
        "stripe",
        "three layers",
        "virtio",
        "no sysfs",
        "two disks",
    ],
)
def test_io_on_stacked_devices_counts_once(scene, version, slaves, written, total):
    for index, node, pod, _ in scene.samples(version=version):
        for number in written.keys() | slaves.keys() if slaves is not None else ():
            node.disk(number, slaves.get(number, ()), {"sda2": "8:2"} if number == "8:0" else None)
        counters = {number: 10 * index * rate for number, rate in written.items()}
        pod.write("blkio", io_stat="".join(f"{number} rbytes=0 wbytes={n} rios=0\n" for number, n in counters.items()))
        v1 = "".join(f"{number} Read 0\n{number} Write {n}\n" for number, n in counters.items())
        put(pod.folder("blkio") / "blkio.throttle.io_service_bytes", f"{v1}Total 1\n")
    assert scene.usage()["io"]["writeBytesPerSecond"] == total
    in_process("capture", scene.folder.with_name("copy"), "--from", scene.folder)
    scene.folder = scene.folder.with_name("copy")
    assert scene.usage()["io"]["writeBytesPerSecond"] == total


@pytest.mark.parametrize(
    ("of_root", "of_pod", "shown"), [(0, 0, None), (4096, 0, 0), (0, 100, 100)], ids=["uncounted", "idle", "limited"]
)
def test_io_that_a_v1_kernel_does_not_count_is_unknown(scene, of_root, of_pod, shown):
    def counters(written):
        return f"254:0 Read 0\n254:0 Write {written}\n254:0 Total {written}\nTotal {written}\n"

    for index, node, pod, _ in scene.samples(version="v1"):
        put(node.root / "sys/fs/cgroup/blkio/blkio.throttle.io_service_bytes", counters(of_root))
        put(pod.folder("blkio") / "blkio.throttle.io_service_bytes_recursive", counters(10 * (index + 1) * of_pod))
    assert scene.usage().get("io", {}).get("writeBytesPerSecond") == shown
    in_process("capture", scene.folder.with_name("copy"), "--from", scene.folder)
    scene.folder = scene.folder.with_name("copy")
    assert scene.usage().get("io", {}).get("writeBytesPerSecond") == shown


def test_a_device_that_is_gone_costs_no_figure(scene):
    for index, _, pod, _ in scene.samples():
        pod.write(
            "", io_stat=f"7:1 7:0 rbytes={10000 * index} wbytes=0 rios=1\n(unknown) rbytes=0 wbytes={500 * index} \n"
        )
    assert scene.usage()["io"] == {"readBytesPerSecond": 1000, "writeBytesPerSecond": 50}


def test_the_empty_cgroup_of_crios_sandbox_is_no_container(scene):
    for _, node, pod, app in scene.samples():
        app.set_pids(7)
        node.process(7)
        pod.child(f"crio-{container_id('sandbox')}")
    scene.save("pods.json", scene.pod())
    assert [container["name"] for container in scene.usage()["containers"]] == ["app"]


def test_a_request_for_the_whole_pod_replaces_the_containers_sum(scene):
    list(scene.samples())
    pod = scene.pod(container={"resources": {"requests": {"cpu": "100m", "memory": "1Mi"}}})
    pod["spec"]["resources"] = {"requests": {"cpu": "1"}}
    scene.save("pods.json", pod)
    usage = scene.usage()
    assert (usage["cpu"]["requestMillicores"], usage["memory"]["requestBytes"]) == (1000, 1 << 20)
    assert usage["containers"][0]["cpu"]["requestMillicores"] == 100


@pytest.mark.parametrize(
    ("name", "first_argument", "sandboxed"),
    [
        ("exe", "runsc-sandbox", True),
        ("containerd-shim", "/opt/kata/bin/containerd-shim-kata-v2", True),
        ("exe", "/proc/self/exe", False),
        ("containerd-shim", "/usr/bin/containerd-shim-runc-v2", False),
    ],
)
def test_a_container_inside_a_sandbox_has_no_figures_rather_than_zeros(scene, name, first_argument, sandboxed):
    for index in range(2):
        node = FakeNode(scene.folder / str(index), uptime=1000 + index)
        pod = node.pod(scene.uid)
        pod.container("app").set_memory(0)
        pod.container("sandbox").set_pids(7)
        node.process(7, name)
        (node.root / "proc/7/cmdline").write_text(f"{first_argument}\0--password=hunter2\0")
    scene.save("pods.json", scene.pod())
    [item] = scene.items("top")
    app = next(container for container in item["status"]["containers"] if container.get("name") == "app")
    assert ("memory" not in app) == sandboxed
