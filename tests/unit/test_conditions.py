"""What `describe`, `top` and `check` say of a running pod, on recordings of plain files."""

import json

import pytest

from podthaw.api.usage import Consumer, Cpu, Memory
from podthaw.usage.node import NodeLoad, node_status
from podthaw.usage.samples import CgroupSample, NodeSample
from tests.support.fake_node import put
from tests.support.in_process import in_process

MIB = 1 << 20
OTHER = "77777777-1111-4222-8333-444455556666"


def running(scene, **options):
    scene.folder.mkdir(exist_ok=True)
    scene.save("pods.json", scene.pod())
    for index, node, pod, app in scene.samples(**options):
        node.process(100, "server", inner=1)
        app.set_pids(100)
        yield index, node, pod, app


def describe(scene, name="db-0"):
    return in_process("describe", name, "--from", scene.folder).out


def flags(scene):
    items = {item["metadata"]["name"]: item["status"] for item in scene.items("top")}
    return {c["type"]: c["reason"] for c in items["db-0"].get("conditions", ())}


def test_a_pod_above_memory_high_is_stalled_and_not_idle(scene):
    for index, _, pod, app in running(scene):
        app.set_parts(anon=64 * MIB)
        app.write("", memory_high=f"{40 * MIB}\n")
        pod.set_stall("memory", 9.5 * index)
    assert "stalled on memory 95% of the time. Container app uses 64Mi against a memory.high of 40Mi" in describe(scene)
    top = in_process("top", "--from", scene.folder).out
    assert "MemoryStalled" in top and "Idle" not in top


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_kernels_memory_is_named_and_a_cache_of_names_is_not_near_the_limit(scene, version):
    for _, _, pod, app in running(scene, version=version):
        for cgroup in (pod, app):
            cgroup.set_parts(anon=10 * MIB, slab=1590 * MIB, limit=1610 * MIB)
    words = "The kernel's own memory makes up 1590Mi of the working set of 1600Mi"
    assert words in describe(scene) and words in in_process("top", "--from", scene.folder).err and not flags(scene)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_tmpfs_that_fills_the_pod_is_named_and_is_not_cache(scene, version):
    for _, node, pod, app in running(scene, version=version):
        for cgroup in (pod, app):
            cgroup.set_parts(anon=MIB, cache=2 * MIB, shmem=64 * MIB, limit=70 * MIB)
        node.set_mounts(("/dev/shm", "tmpfs", "shm"), ("/fuse", "fuse", "x"), ("/fuse/tmp", "tmpfs", "x"), pid=100)
        for minor, used in ((50, 64), (52, 65)):  # the second lies behind a mount that could hang
            put(node.root / f"proc/100/tmpfs-0-{minor}", f"used {used * MIB}\nsize {used * MIB}\n")
    memory = scene.usage()["memory"]
    assert (memory["cacheBytes"], memory["shmemBytes"]) == (2 * MIB, 64 * MIB)
    assert [tmpfs["path"] for tmpfs in memory["tmpfs"]] == ["/dev/shm"]
    assert flags(scene) == {"NearMemoryLimit": "Tmpfs", "TmpfsFull": "Full"}
    assert "The tmpfs /dev/shm holds 64Mi of 64Mi" in describe(scene)


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(
    ("used", "periods", "throttled", "lost", "expected"),
    [(0.6, 60, 30, 2, {"Throttled": "Bursts"}), (2, 100, 100, 8, {"Throttled": "AtLimit"}), (0.05, 4, 2, 0.1, {})],
)
def test_a_quota_is_not_taken_for_a_crowded_node(scene, version, used, periods, throttled, lost, expected):
    for index, node, pod, app in running(scene, version=version):
        node.set_cpu(38 * index)
        pod.set_cpu(used * index)
        app.set_quota(200)
        app.set_cpu(used * index, periods * index, throttled * index, lost * index)
        put(node.root / "proc/100/task/100/schedstat", f"1 {round(lost * index * 1e9)} 1\n")
        if node.v2:
            pod.set_stall("cpu", lost * index)
    assert flags(scene) == expected


def beside_a_hog(scene, version, namespace, node_seconds=39):
    for index, node, pod, _ in running(scene, version=version):
        node.set_cpu(node_seconds * index)
        pod.set_cpu(index)
        node.pod(OTHER).set_cpu(0.7 * node_seconds * index)
        node.service("backup.service").set_cpu(0.2 * node_seconds * index)
        put(node.root / "proc/100/task/100/schedstat", f"1 {index * 6 * 10**9} 1\n")
        if node.v2:
            pod.set_stall("cpu", 6 * index)
    requests = {"resources": {"requests": {"cpu": "100m"}}}
    scene.save("pods.json", scene.pod(), scene.pod(name="hog", namespace=namespace, uid=OTHER, container=requests))


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(("namespace", "name"), [("shop", "the pod hog"), ("secret", "a pod in another namespace")])
def test_a_crowded_node_names_those_over_their_share_but_none_of_another_namespace(scene, version, namespace, name):
    beside_a_hog(scene, version, namespace)
    [item] = scene.items("describe", "db-0")
    [condition] = item["status"]["conditions"]
    assert "waits for a CPU 60% of the time" in condition["message"] and "secret" not in json.dumps(item)
    assert f"{name} (2730m on a request of 100m) and the service backup.service (780m)" in condition["message"]
    assert ("secret/hog (2730m" in describe(scene)) == (namespace == "secret")


def test_a_wait_on_a_node_with_free_cpus_is_not_contention(scene):
    beside_a_hog(scene, "v2", "shop", node_seconds=10)
    assert not flags(scene)


def test_steal_is_told_from_both(scene):
    for index, node, pod, _ in running(scene):
        node.set_cpu(6 * index, stolen=4 * index)
        pod.set_cpu(5 * index)
    assert flags(scene) == {"CPUContended": "Steal"} and "The hypervisor withholds 40%" in describe(scene)


@pytest.mark.parametrize(("own_mib", "expected"), [(1, {"IOStalled": "BusyDisk"}), (2000, {})])
def test_a_wait_for_the_disk_names_the_heaviest_user_unless_that_is_the_pods_own_work(scene, own_mib, expected):
    for index, node, pod, _ in running(scene):
        pod.set_stall("io", 7 * index)
        for cgroup, mib in ((pod, own_mib), (node.service("backup.service"), 900)):
            cgroup.write("", io_stat=f"8:0 rbytes={mib * MIB * index} wbytes=0 rios=1\n")
    assert flags(scene) == expected
    assert ("by the service backup.service (90Mi a second)" if expected else "waits for disk I/O 70%") in describe(
        scene
    )
    assert "Nothing is wrong" not in describe(scene)


def test_descriptors_pids_and_zombies_name_their_process(scene):
    for _, node, pod, app in running(scene):
        put(node.root / "proc/100/fd-count", "1020\n")
        put(node.root / "proc/100/limits", "Limit Soft Hard\nMax open files            1024      4096     files\n")
        node.zombies(100, range(200, 260), app)
        pod.write("", pids_current="61\n", pids_max="64\n")
    text = describe(scene)
    assert "server (PID 100) in container app has 1,020 of its 1,024 file descriptors open" in text
    assert "The pod uses 61 of its 64 PIDs" in text and "Zombies take 60 of them" in text
    assert "60 zombies, each of which keeps a PID. server (PID 100) in container app does not reap" in text
    assert scene.usage()["tasks"]["limit"] == 64


@pytest.mark.parametrize("on_the_hosts_network", [False, True])
def test_traffic_leaves_out_loopback_and_is_absent_on_the_hosts_network(scene, on_the_hosts_network):
    for index, node, _, _ in running(scene):
        node.set_network(100, 7, received=10_000 * index, sent=5000 * index, dropped=index, retransmits=20 * index)
        for pid, namespace in ((1, 1), (100, 1 if on_the_hosts_network else 7)):
            put(node.root / f"proc/{pid}/ns/net-link", f"net:[{namespace}]")
        (node.root / "proc/100/ns/net").unlink()
    figures = {"receiveBytesPerSecond": 1000, "transmitBytesPerSecond": 500}
    figures |= {"droppedPacketsPerMinute": 6, "retransmitsPerMinute": 120}
    assert scene.usage().get("network") == (None if on_the_hosts_network else figures)
    assert ("6 dropped packets and 120 TCP retransmits a minute" in describe(scene)) != on_the_hosts_network


@pytest.mark.parametrize(("version", "driver"), [("v2", "systemd"), ("v1", "systemd"), ("v2", "cgroupfs")])
@pytest.mark.parametrize("kind", [False, True])
def test_pods_services_and_the_kernel_add_up_to_the_node(scene, version, driver, kind):
    for index, node, _, _ in running(scene, version=version, driver=driver, kind=kind):
        node.set_cpu(20 * index)
        put(
            node.root / "proc/meminfo",
            "MemTotal: 4194304 kB\nMemFree: 1048576 kB\nMemAvailable: 2097152 kB\nInactive(file): 1048576 kB\n",
        )
        burner = node.service("burner.service")
        for cgroup, seconds, mib in ((node.all_pods(), 12, 1500), (burner, 5, 300)):
            cgroup.set_cpu(seconds * index)
            cgroup.set_memory(mib * MIB)
        burner.set_pids(50)
        node.process(50, "mine\x1br", user=5 * index)
    text = describe(scene, "node/node1")
    assert "uses 2000m, which is 50% of its 4 CPUs: pods 1200m, services 500m and kernel 300m." in text
    assert "burner.service uses 500m, 500m of it in mine\\x1br (PID 50)." in text
    assert "It has 2048Mi of 4096Mi available. In use: pods 1500Mi, services 300Mi and kernel 248Mi." in text
    assert scene.items("describe", "node/node1")[0]["kind"] == "NodeUsage"


def check(scene, *arguments, status):
    result = in_process("check", "--from", scene.folder, *arguments, status=status)
    return result.out + result.err


def test_check_fails_on_a_condition_only_when_asked_and_never_passes_one_that_it_could_not_judge(scene):
    for index, _, pod, _ in running(scene):
        pod.set_stall("memory", 9 * index)
    assert "0 problems" in check(scene, status=0)
    assert "stalled on memory 90%" in check(scene, "--fail-on", "throttled,MemoryStalled", status=1)
    assert "0 problems" in check(scene, "--fail-on", "Throttled", status=0)
    assert "NotMeasured" in check(scene, "--fail-on", "MemoryGrowing", status=1)
    everything = check(scene, "--fail-on", "all", status=1)
    assert "1 problem." in everything and "MemoryGrowing in 1 pod" in everything
    assert "not 'Slow'" in check(scene, "--fail-on", "Slow", status=2)


def test_describe_does_not_call_an_idle_pod_healthy_or_what_it_could_not_check_fine(scene):
    list(running(scene))
    text = describe(scene, "pod/db-0")
    assert "Nothing is wrong among what was checked" in text and "one that is deadlocked" in text
    assert "Not checked, for lack of figures or of time: DeadMount, MemoryGrowing, MemoryStalled" in text


def test_a_node_never_uses_more_than_its_cpus_nor_a_process_more_than_its_service(scene):
    for index, node, _, _ in running(scene):
        node.set_cpu(45 * index)
        (service := node.service("burner.service")).set_cpu(5 * index)
        service.set_pids(50)
        node.process(50, "miner", user=5.2 * index)
    text = describe(scene, "node/node1")
    assert "uses 4000m, which is 100% of its 4 CPUs" in text and "uses 500m, 500m of it in miner" in text


@pytest.mark.parametrize("command", ["top", "describe"])
def test_a_pod_is_also_given_as_kubectl_prints_its_name(scene, command):
    list(running(scene))
    plain, *prefixed = (
        in_process(command, name, "--from", scene.folder).out for name in ("db-0", "pod/db-0", "po/db-0")
    )
    assert "db-0" in plain and prefixed == [plain, plain]


def test_a_node_lists_its_busiest_pod_also_if_that_keeps_to_its_request():
    small = [Consumer(f"small-{n}", cpu=Cpu(10), memory=Memory(100 * MIB)) for n in range(9)]
    large = Consumer("large", cpu=Cpu(8000, request_millicores=8000), memory=Memory(MIB))
    around = NodeLoad(pods={consumer.name: consumer for consumer in (*small, large)})
    sample = NodeSample(0, 16, CgroupSample(), None, None, None, CgroupSample(), {}, {})
    assert large in node_status([sample], around, lambda uid: None).heaviest_pods
