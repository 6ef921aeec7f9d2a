"""What a node runs out of. Real processes hold a little, and a fake node's limits are set just above that."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import pytest

from podthaw.bundle.node_readers import READERS
from podthaw.explain.node_health.checks import CHECKS
from podthaw.explain.node_health.report import run_analyzer
from podthaw.node import cri
from podthaw.node.discovery import detect_layout
from podthaw.node.limits import inotify
from podthaw.node.tree import LiveTree
from podthaw.reading import Unread
from podthaw.usage.node_checks import NodeScene
from podthaw_sidecar.sampler import node as node_sampler
from podthaw_sidecar.trimming import trimmed_pod
from tests.support.fake_node import BOOT_TIME, FakeNode, container_id, put
from tests.support.grpc_server import serving
from tests.support.in_process import in_process
from tests.support.kernel_log import kill_records
from tests.support.sampling import uid
from tests.support.simulation import MIB, SimulatedNode
from tests.support.workloads import build_workloads

GIB = 1 << 30


@pytest.fixture(scope="module")
def hoard(tmp_path_factory):
    return build_workloads(tmp_path_factory.mktemp("hoard"), "hoard")


class Rig:
    def __init__(self, folder, hoard, version="v2"):
        self.node, self.hoard = FakeNode(folder, version), hoard
        self.root, self.pods, self.started, self.readers = self.node.root, {}, [], {}
        self.at, self.raised = 1000, frozenset()

    def set(self, path, value):
        put(self.root / "proc" / path, f"{value}\n")

    def pod(self, name, ip=None, memory=None, phase="Running"):
        key = uid(len(self.pods))
        container = {"name": "app", "resources": {"requests": {"memory": memory} if memory else {}}}
        document = {"metadata": {"name": name, "namespace": "shop", "uid": key}, "spec": {"containers": [container]}}
        document["metadata"]["ownerReferences"] = [{"kind": "StatefulSet", "name": name, "controller": True}]
        self.pods[key] = trimmed_pod(document | {"status": {"phase": phase, "podIP": ip}})
        return self.node.pod(key)

    def start(self, cgroup, *arguments, before=(), **environment):
        """A real process, which the fake node shows in that cgroup with its children."""
        command = [*before, self.hoard, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)
        self.started.append(process)
        assert process.stdout.readline() == b"holding\n"
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        for pid in (process.pid, *children):
            put(self.root / f"proc/{pid}/cgroup", f"0::/{cgroup.path}\n")
            for name in ("status", "fd", "fdinfo", "task", "ns", "net"):
                (self.root / f"proc/{pid}/{name}").symlink_to(f"/proc/{pid}/{name}")
        cgroup.set_pids(process.pid)
        return process.pid

    def read(self, name, times=1, thorough=False, seconds=15):
        """The findings of the last read, from facts that have been through a recording's encoding."""
        check = next(check for check in CHECKS if check.name == name)
        reader, tree = self.readers.setdefault(name, READERS[name]()), LiveTree(str(self.root))
        for _ in range(times):
            self.at += seconds
            scene = NodeScene("node1", self.at, BOOT_TIME, self.pods, raised=self.raised)
            facts = reader.read(tree, detect_layout(tree), scene._replace(pods={}) if thorough else scene, thorough)
            if not isinstance(facts, Unread):
                facts = msgspec.json.decode(msgspec.json.encode(facts), type=check.facts)
            findings, self.unchecked, *_ = run_analyzer(check, facts, scene)
            self.raised = frozenset(finding.type for finding in findings)
        for finding in findings:
            print(finding.summary, finding.next_step, sep="\n  ")
        return findings


@pytest.fixture
def rig(tmp_path, hoard, request):
    rig = Rig(tmp_path, hoard, getattr(request, "param", "v2"))
    yield rig
    for process in rig.started:
        process.kill()
        process.communicate()


def blamed(finding):
    return [(culprit.pod.name if culprit.pod else culprit.unit, culprit.command) for culprit in finding.culprits]


@pytest.mark.parametrize("name", ["memory", "pids", "file-handles", "inotify", "conntrack", "addresses"])
def test_what_cannot_be_read_is_unchecked(rig, name):
    assert not rig.read(name) and rig.unchecked


def set_tasks(rig, used, pid_max=4194304, threads_max=1000):
    rig.set("loadavg", f"0.20 0.18 0.12 1/{used} 11206")
    rig.set("sys/kernel/pid_max", pid_max)
    rig.set("sys/kernel/threads-max", threads_max)


@pytest.mark.parametrize("rig", ["v1", "v2"], indirect=True)
def test_pids_are_flagged_at_the_second_read_and_clear_lower(rig):
    pod, service = rig.pod("spawner"), rig.node.service("containerd.service")
    pid = rig.start(pod, "threads", 199)
    pod.write("pids", pids_current="200\n")
    service.write("pids", pids_current="20\n")
    set_tasks(rig, 260, threads_max=300)
    assert not rig.read("pids", 2) and not rig.unchecked
    set_tasks(rig, 280, threads_max=300)
    assert not rig.read("pids")
    [finding] = rig.read("pids")
    assert (finding.reason, finding.warning, blamed(finding)) == ("NearLimit", True, [("spawner", "threads")])
    assert "280 of the 300 PIDs that kernel.threads-max" in finding.summary
    assert f"pod shop/spawner, with 200, in threads (PID {pid})" in finding.summary
    set_tasks(rig, 260, threads_max=300)
    assert rig.read("pids")
    set_tasks(rig, 230, threads_max=300)
    assert not rig.read("pids")


def test_zombies_that_fill_the_limit_of_all_pods_name_their_parent(rig):
    pod = rig.pod("careless")
    pid = rig.start(pod, "zombies", 59)
    pod.write("pids", pids_current="60\n")
    rig.node.service("containerd.service").write("pids", pids_current="500\n")
    rig.node.all_pods().write("pids", pids_current="64\n", pids_max="64\n")
    set_tasks(rig, 600)
    [finding] = rig.read("pids", thorough=True)
    assert (finding.reason, finding.warning, blamed(finding)) == ("AtLimit", False, [("careless", "zombies")])
    assert f"zombies that zombies (PID {pid}) does not reap" in finding.summary


def test_nobody_is_blamed_for_pids_that_are_spread_thin(rig):
    rig.pod("small").write("pids", pids_current="900\n")
    set_tasks(rig, 32468, pid_max=32768, threads_max=100000)
    [finding] = rig.read("pids", 2)
    assert finding.reason == "AtLimit" and not finding.culprits and "kubectl delete" not in finding.next_step


def test_file_handles_name_who_opened_them_and_not_who_inherited_many(rig):
    rig.start(rig.pod("leaky"), "files", 300)
    rig.start(rig.pod("prefork"), "files", 50, CHILDREN="12")
    rig.set("sys/fs/file-nr", "400\t0\t9223372036854775807")
    assert not rig.read("file-handles", 2) and not rig.unchecked
    rig.set("sys/fs/file-nr", "400\t0\t420")
    [finding] = rig.read("file-handles", 2)
    assert blamed(finding) == [("leaky", "files")] and "with 303, in files (PID" in finding.summary


def set_inotify(rig, instances=128, watches=8192):
    rig.set("sys/fs/inotify/max_user_instances", instances)
    rig.set("sys/fs/inotify/max_user_watches", watches)


def test_a_sweep_finds_a_new_holder_of_watches_and_sees_it_go(rig, tmp_path_factory):
    set_inotify(rig, watches=100)
    assert not rig.read("inotify") and not rig.unchecked
    rig.start(rig.pod("watcher"), "watches", 95, tmp_path_factory.mktemp("watched"))
    [finding] = rig.read("inotify")
    assert blamed(finding) == [("watcher", "watches")] and "uses 95 of its 100 inotify watches" in finding.summary
    rig.started[0].kill()
    rig.started[0].wait()
    assert not rig.read("inotify")


@pytest.mark.parametrize("has_kcmp", [True, False])
def test_an_inherited_instance_counts_once(rig, monkeypatch, has_kcmp):
    if not has_kcmp:
        monkeypatch.setattr(inotify, "_KCMP", {})
    rig.start(rig.pod("prefork"), "instances", 4, CHILDREN="5")
    set_inotify(rig, instances=10)
    assert not rig.read("inotify", 3)
    set_inotify(rig, instances=4)
    [finding] = rig.read("inotify")
    assert finding.reason == "AtLimit" and finding.culprits[0].detail == "4 inotify instances"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to change its user")
def test_each_user_has_a_limit_of_its_own(rig):
    rig.start(rig.pod("tenant"), "instances", 9, AS_USER="54321")
    rig.start(rig.pod("other"), "instances", 6)
    set_inotify(rig, instances=10)
    [finding] = rig.read("inotify")
    assert finding.about == "instances of user 54321" and not finding.whole_node
    assert [victim.name for victim in finding.victims] == ["tenant"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to change its user")
def test_the_sweep_keeps_to_its_budget_and_returns_soonest_to_another_users_holder(rig, monkeypatch):
    cgroup = rig.pod("crowd")
    for _ in range(30):
        rig.start(cgroup, "files", 100)
    tenant = rig.start(rig.pod("tenant"), "instances", 1, AS_USER="54321")
    set_inotify(rig)
    rig.read("inotify")
    reader, read = rig.readers["inotify"], []
    original = reader._read_process
    monkeypatch.setattr(
        reader, "_read_process", lambda tree, pid, *rest: read.append(pid) or original(tree, pid, *rest)
    )
    assert not rig.read("inotify", 10, seconds=30)
    assert read.count(tenant) >= 8 and 10 <= len(read) - read.count(tenant) <= 20


def test_a_refusal_is_told_even_if_the_holder_is_out_of_sight(rig, monkeypatch):
    set_inotify(rig)
    rig.start(rig.pod("innocent"), "instances", 2)
    assert not rig.read("inotify")
    monkeypatch.setattr(inotify, "probe", lambda: inotify._Limit(0, False))
    [finding] = rig.read("inotify")
    assert finding.reason == "AtLimit" and finding.whole_node and not finding.culprits


def test_a_capture_keeps_the_holder_for_a_replay(rig, tmp_path_factory):
    pid = rig.start(rig.pod("leaky"), "instances", 10)
    set_inotify(rig, instances=10)
    path = tmp_path_factory.mktemp("capture") / "node.tar.gz"
    in_process("capture", path, "--root", rig.root, "--samples=1")
    [usage] = json.loads(in_process("top", "nodes", "--from", path, "-o", "json").out)["items"]
    [finding] = [one for one in usage["status"]["findings"] if one["type"] == "NearInotifyLimit"]
    assert (finding["culprits"][0]["pod"]["uid"], finding["culprits"][0]["pid"]) == (uid(0), pid)


def needs(*command):
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs {command}")


@pytest.mark.parametrize("depth", [1, 2])
def test_a_user_namespace_is_charged_to_the_user_who_made_it(rig, depth):
    """As a browser's sandbox or a rootless builder is. The user cannot reach the test's folder, so it is given a descriptor."""
    as_user = ("setpriv", "--reuid=54321", "--regid=54321", "--clear-groups", *("unshare", "-Ur") * depth)
    needs(*as_user, "true")
    (rig.root / "proc/1/ns").symlink_to("/proc/self/ns")
    launch = ("sh", "-c", f'exec 3<"$0"; exec {" ".join(as_user)} /proc/self/fd/3 "$@"')
    rig.start(rig.pod("builder"), "instances", 9, before=launch)
    set_inotify(rig, instances=10)
    [finding] = rig.read("inotify")
    assert finding.about == "instances of user 54321" and not finding.whole_node


@pytest.mark.parametrize("noun", ["instances", "watches"])
def test_the_probe_tells_which_limit_the_kernel_enforces(noun):
    """In a user namespace of its own, which has limits of its own."""
    lower = f"echo 0 > /proc/sys/user/max_inotify_{noun}"
    needs("unshare", "-Ur", "sh", "-c", lower)
    script = "from podthaw.node.limits.inotify import probe; print(tuple(probe()))"
    output = subprocess.check_output(["unshare", "-Ur", "sh", "-ec", f'{lower}; "$0" -c "$1"', sys.executable, script])
    assert output.decode() == f"(0, {noun == 'watches'})\n"
    assert inotify.probe() is None


@pytest.mark.parametrize("files", [("net", "ns"), ("ns",)], ids=["procfs", "netlink"])
def test_real_tracked_connections_name_their_pod_and_destination(rig, files):
    track = "ip link set lo up; iptables -A OUTPUT -m conntrack --ctstate NEW"
    needs("unshare", "-n", "sh", "-ec", f"{track}; test -e /proc/net/nf_conntrack")
    own_network = ("unshare", "-n", "sh", "-ec", f'{track}; exec "$@"', "-")
    pid = rig.start(rig.pod("chatty", "127.0.0.1"), "flows", 95, "127.0.0.53", before=own_network)
    for name in files:
        (rig.root / "proc/1" / name).symlink_to(f"/proc/{pid}/{name}")
    rig.set("sys/net/netfilter/nf_conntrack_max", 1000)
    assert not rig.read("conntrack", 2) and not rig.unchecked
    rig.set("sys/net/netfilter/nf_conntrack_max", 100)
    [finding] = rig.read("conntrack", 2)
    assert finding.warning and finding.culprits[0].pod.name == "chatty" and "tracks 95 connections" in finding.summary
    assert "come from pod shop/chatty (127.0.0.1), and 100% go from there to 127.0.0.53:9999 (UDP)" in finding.summary


def set_conntrack(rig, entries, dropped=0, clashes=0, evicted=0, pid=1):
    header = "entries clashres found new invalid ignore delete chainlength insert insert_failed drop early_drop"
    row = f"{entries:08x} " + "00000000 " * 8 + f"{clashes:08x} {dropped + clashes:08x} {evicted:08x}"
    rig.set(f"{pid}/net/stat/nf_conntrack", f"{header}\n{row}\n{row}")
    rig.set("sys/net/netfilter/nf_conntrack_max", 100)


def test_clashes_are_no_overflow_and_a_flood_from_outside_names_the_pod_behind_the_service(rig):
    rig.pod("web", "10.244.0.7")
    entry = "ipv4 2 tcp 6 99 TIME_WAIT src=192.0.2.{0} dst=10.0.0.1 sport=4 dport=30080 src=10.244.0.7 dst=192.0.2.{0} sport=80"
    rig.set("1/net/nf_conntrack", "\n".join(entry.format(number) for number in range(95)))
    set_conntrack(rig, 95)
    rig.read("conntrack")
    set_conntrack(rig, 95, clashes=7)
    assert rig.read("conntrack")[0].reason == "NearLimit"
    set_conntrack(rig, 95, dropped=20, clashes=7)
    [finding] = rig.read("conntrack")
    assert finding.reason == "AtLimit" and "dropped 40 packets in the last 15 seconds" in finding.summary
    assert "100% of them go to pod shop/web" in finding.summary
    set_conntrack(rig, 95, dropped=30, clashes=7, evicted=5)
    rig.set("sys/net/netfilter/nf_conntrack_max", 200)
    assert not rig.read("conntrack")
    set_conntrack(rig, 20, dropped=30, clashes=7, evicted=9)
    assert "was a moment ago" in rig.read("conntrack")[0].summary


def test_a_capture_finds_a_pods_own_full_table_and_its_ipv6_address(rig):
    rig.pod("meshed").set_pids(50)
    rig.node.set_network(1, 1)
    rig.node.set_network(50, 2)
    set_conntrack(rig, 10)
    set_conntrack(rig, 100, pid=50)
    own, peer = (f"fd00:{'0000:' * 6}000{last}" for last in (5, 9))
    rig.set("50/net/if_inet6", f"{own.replace(':', '')} 02 40 00 80     eth0")
    rig.set("50/net/nf_conntrack", f"ipv6 10 udp 17 9 src={own} dst={peer} sport=4 dport=53 src={peer} dst={own} x")
    [finding] = rig.read("conntrack", thorough=True)
    assert not finding.whole_node and [victim.name for victim in finding.victims] == ["meshed"]
    assert "pod shop/meshed (fd00::5)" in finding.summary and "[fd00::9]:53" in finding.summary


def reserve(rig, address, sandbox, age=600, network="pods"):
    put(path := rig.root / "var/lib/cni/networks" / network / address, f"{container_id(sandbox)}\r\neth0")
    os.utime(path, (time.time() - age,) * 2)


@pytest.fixture
def runtime(rig):
    """A runtime with two sandboxes. The list gains an entry each time that they are listed."""
    rig.pod("web", "10.244.0.2")
    reserve(rig, "10.244.0.2", "web")
    ipam = {"type": "host-local", "ranges": [[{"subnet": "10.244.0.0/28"}]]}
    put(rig.root / "etc/cni/net.d/10.conflist", json.dumps({"name": "pods", "plugins": [{"ipam": ipam}]}))
    calls = []

    def sandboxes(_):
        calls.append(1)
        return cri.Sandboxes([cri.Sandbox(container_id(name), cri.SandboxMetadata(name)) for name in ("web", "ending")])

    routes = {"Version": lambda _: cri.Version("containerd"), "Status": lambda _: cri.StatusResponse()}
    routes |= {"ListContainers": lambda _: cri.Containers(), "ListPodSandbox": sandboxes}
    (rig.root / "run/crio").mkdir(parents=True)
    with serving() as serve:
        serve(
            rig.root / "run/crio/crio.sock",
            {f"/runtime.v1.RuntimeService/{m}": (cri.Empty, a) for m, a in routes.items()},
        )
        yield calls


def test_a_second_address_a_new_sandbox_and_podmans_network_are_no_leak_and_ask_no_runtime(rig, runtime):
    reserve(rig, "fd00::2", "web")
    for number in range(3, 15):
        reserve(rig, f"10.244.0.{number}", f"new{number}", age=20)
    for number in range(2, 40):
        reserve(rig, f"10.88.0.{number}", f"podman{number}", network="podman")
    assert not rig.read("addresses", 2) and not rig.unchecked and not runtime
    assert not rig.read("addresses", thorough=True, seconds=1000)


def test_an_address_of_a_container_that_runs_or_one_that_is_set_aside_is_no_leak(rig, runtime):
    """The runtime has lost its record of the first kind, or another runtime shares the network."""
    for number in range(3, 7):
        reserve(rig, f"10.244.0.{number}", f"unlisted{number}")
        rig.set(f"{100 + number}/cgroup", f"0::/machine.slice/libpod-{container_id(f'unlisted{number}')}.scope")
        put(path := rig.root / f"var/lib/cni/networks/pods/10.244.0.{number + 4}", "router\r\neth0")
        os.utime(path, (0, 0))
    assert not rig.read("addresses", 2) and not rig.unchecked


def test_leaked_addresses_are_counted_against_the_range(rig, runtime):
    reserve(rig, "10.244.0.3", "ending")
    for number in range(4, 10):
        reserve(rig, f"10.244.0.{number}", f"gone{number}")
    [finding] = rig.read("addresses", 3)
    assert finding.warning and "6 of the 8 pod addresses" in finding.summary and "5 of 13 left" in finding.summary
    assert len(runtime) == 1
    for number in range(10, 15):
        reserve(rig, f"10.244.0.{number}", f"gone{number}")
    rig.pod("waiting", phase="Pending")
    [finding] = rig.read("addresses")
    assert finding.reason == "Exhausted" and [victim.name for victim in finding.victims] == ["waiting"]
    (rig.root / "run/crio/crio.sock").unlink()
    assert not rig.read("addresses", seconds=1000) and "runtime" in rig.unchecked["PodAddressesLeaked"]


def set_memory(rig, anonymous, active=0, kernel=0, kills=0):
    """Of 8Gi, in MiB. The rest is inactive cache."""
    inactive = 8192 - anonymous - active - kernel
    sizes = {"MemTotal": 8192, "MemAvailable": active + inactive, "AnonPages": anonymous, "Buffers": 0}
    sizes |= {"Cached": active + inactive, "Inactive(file)": inactive, "SwapFree": 0}
    rig.set("meminfo", "\n".join(f"{name}: {size << 10} kB" for name, size in sizes.items()))
    rig.set("vmstat", f"oom_kill {kills}")


def holding(rig, cgroup, pid, name, size):
    cgroup.set_parts(anon=size)
    cgroup.set_pids(pid)
    rig.set(f"{pid}/status", f"Name:\t{name}\nUid:\t0\t0\t0\t0\nVmRSS:\t{size >> 10} kB\nThreads:\t1")


@pytest.fixture
def kubelet(rig):
    rig.node.daemon(9, "kubelet", "system.slice/kubelet.service")
    rig.set("9/cmdline", "kubelet\0--eviction-hard=memory.available<200Mi\0")
    holding(rig, rig.pod("db", memory="5Gi"), 20, "postgres", 4 * GIB)


@pytest.mark.parametrize("rig", ["v1", "v2"], indirect=True)
def test_low_memory_blames_who_exceeds_its_request_and_tells_the_time_left(rig, kubelet):
    holding(rig, rig.pod("leaky", memory="256Mi"), 21, "java", 3 * GIB)
    for used in (7000, 7150, 7300):
        set_memory(rig, used)
        assert not rig.read("memory")
    set_memory(rig, 7450)
    [finding] = rig.read("memory")
    assert finding.warning and blamed(finding) == [("leaky", "java")] and finding.seconds_left == 54
    assert "742Mi of 8192Mi memory available, and the kubelet evicts pods below 200Mi" in finding.summary
    set_memory(rig, 8100)
    [finding] = rig.read("memory")
    assert (finding.reason, finding.warning, finding.seconds_left) == ("BelowThreshold", False, None)


def test_a_node_that_is_packed_within_its_requests_is_well_until_little_is_left(rig, kubelet):
    holding(rig, rig.node.service("k3s.service"), 30, "k3s", GIB)
    for used in (7400, 7403, 7406, 7409, 7412, 7415):
        set_memory(rig, used)
        assert not rig.read("memory") and not rig.unchecked
    assert rig.readers["memory"].seconds == 20
    holding(rig, rig.pod("new"), 21, "java", 1200 * MIB)
    set_memory(rig, 7850)
    [finding] = rig.read("memory")
    assert (finding.reason, finding.seconds_left, blamed(finding)[0]) == ("NearThreshold", None, ("new", "java"))


def test_active_cache_is_no_shortage_until_the_kubelet_evicts_for_it(rig, kubelet):
    set_memory(rig, 2000, active=5800)
    assert not rig.read("memory", 3)
    set_memory(rig, 2000, active=6100)
    [finding] = rig.read("memory")
    assert "active page cache" in finding.summary and not finding.culprits


@pytest.mark.parametrize("rig", ["v1", "v2"], indirect=True)
def test_the_limit_of_all_pods_counts_too(rig, kubelet):
    set_memory(rig, 4500)
    rig.node.all_pods().set_parts(anon=4 * GIB, limit=4400 * MIB)
    [finding] = rig.read("memory", 2)
    assert "The node's pods have 304Mi of 4400Mi" in finding.summary


def test_a_node_wide_kill_names_the_victim_and_the_one_to_blame(rig, kubelet):
    victim, backup = rig.pod("small"), rig.node.service("backup.service")
    holding(rig, backup, 30, "tar", 3 * GIB)
    set_memory(rig, 3000)
    assert not rig.read("memory")
    own_limits = [kill_records(1020, [(7, "app", 900)], c.path, c.path) for c in (victim, backup)]
    put(rig.root / "dev/kmsg", b"".join(own_limits) + kill_records(1028, [(8, "worker", 51200)], victim.path))
    set_memory(rig, 3000, kills=3)
    [finding] = rig.read("memory", 2)
    assert (finding.reason, blamed(finding)) == ("OOMKill", [("backup.service", "tar")])
    assert [one.name for one in finding.victims] == ["small"] and "such kill" not in finding.summary
    assert "killed worker (PID 8) of pod shop/small, which held 50Mi" in finding.summary
    assert not rig.read("memory", seconds=600)


def test_a_kill_without_the_kernels_log_is_unchecked(rig, kubelet):
    set_memory(rig, 3000)
    rig.read("memory")
    set_memory(rig, 3000, kills=1)
    assert not rig.read("memory") and "LowMemory" in rig.unchecked


def test_a_nodes_memory_peaks_name_their_pod_or_service_and_process(tmp_path, monkeypatch):
    with SimulatedNode(tmp_path) as node:
        monkeypatch.setattr(node_sampler, "clock", lambda: node.now)
        reader = node_sampler.NodeReader(node.sampler, node.pods.by_cgroup.get)
        node.context.pod_of = lambda key: node.pods.by_cgroup.get(key)
        pod, service = node.pod("web"), node.tree.service("backup.service")
        service.set_pids(30)
        for in_pod, in_service in ((10, 10), (3000, 10), (10, 10), (10, 2000), (10, 10)):
            pod.main.memory, pod.main.millicores = in_pod * MIB, 30
            service.set_memory(in_service * MIB)
            node.tree.process(30, "tar", rss=in_service * MIB)
            free = (7900 - in_pod - in_service) << 10
            put(node.tree.root / "proc/meminfo", f"MemTotal: {8 << 20} kB\nMemFree: {free} kB\nInactive(file): 0 kB\n")
            node.run(10)
            reader.status(BOOT_TIME)
            node.record()
            node.run(2)
        recording = node.save()
    text = in_process("history", "--from", recording, "node/node1").out
    assert "server (PID 100) in pod shop/web, 3000Mi" in text and "tar (PID 30) in backup.service, 2000Mi" in text
