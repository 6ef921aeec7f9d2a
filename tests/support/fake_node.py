"""Builds a node's /proc and cgroup tree out of plain files."""

import hashlib
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

BOOT_TIME = 1_767_600_000
V1_MOUNTS = ("cpu,cpuacct", "memory", "blkio", "pids", "freezer")
V1_PARTS = ("total_rss", "total_cache", "total_shmem", "total_inactive_file")
ROOT_MOUNT = "1 0 254:1 / / rw - ext4 /dev/vda rw\n"


def container_id(name):
    return hashlib.sha256(name.encode()).hexdigest()


def put(path, text):
    """Whole or not at all, as the kernel would show it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    draft.write_bytes(text if isinstance(text, bytes) else str(text).encode())
    os.replace(draft, path)


def _frame(frame):
    function, space, module = frame.partition(" ")
    return f"[<0>] {function}+0x1a/0x40{space}{module}\n"


class Cgroup:
    def __init__(self, node, path):
        self.node, self.path, self._frozen = node, path, False
        self.set_pids()
        self.set_cpu(0)
        self.set_memory(0)
        self.set_freezer("THAWED")

    def folder(self, mount):
        return self.node.root / "sys/fs/cgroup" / ("" if self.node.v2 else mount) / self.path

    def write(self, mount, **files):
        for name, text in files.items():
            put(self.folder(mount) / name.replace("_", ".", 1), text)

    def child(self, name):
        return Cgroup(self.node, f"{self.path}/{name}")

    def container(self, name):
        key = container_id(name)
        return self.child(f"cri-containerd-{key}.scope" if self.node.driver == "systemd" else key)

    def set_pids(self, *pids):
        for mount in V1_MOUNTS[:1] if self.node.v2 else V1_MOUNTS:
            self.write(mount, cgroup_procs="".join(f"{pid}\n" for pid in pids))
        self.set_populated(bool(pids))

    def set_populated(self, populated):
        self._populated = populated
        if self.node.v2:
            self.write("", cgroup_events=f"populated {int(populated)}\nfrozen {int(self._frozen)}\n")

    def set_cpu(self, seconds, periods=0, throttled=0, throttled_seconds=None):
        stat = f"nr_periods {periods}\nnr_throttled {throttled}\n"
        if throttled_seconds is not None:
            key, factor = ("throttled_usec", 1e6) if self.node.v2 else ("throttled_time", 1e9)
            stat += f"{key} {round(throttled_seconds * factor)}\n"
        if self.node.v2:
            self.write("", cpu_stat=f"usage_usec {round(seconds * 1e6)}\n{stat}")
        else:
            self.write("cpu,cpuacct", cpuacct_usage=f"{round(seconds * 1e9)}\n", cpu_stat=stat)

    def set_quota(self, millicores):
        if self.node.v2:
            self.write("", cpu_max=f"{millicores * 100} 100000\n")
        else:
            self.write("cpu,cpuacct", cpu_cfs_quota_us=f"{millicores * 100}\n", cpu_cfs_period_us="100000\n")

    def set_memory(self, usage, inactive=0, limit=None, oom_kills=0):
        if self.node.v2:
            stat = f"anon {usage // 2}\nfile {inactive}\ninactive_anon 7\ninactive_file {inactive}\n"
            self.write("", memory_current=f"{usage}\n", memory_stat=stat, memory_max=f"{limit or 'max'}\n")
            self.write("", memory_events=f"oom 0\noom_kill {oom_kills}\n")
        else:
            stat = f"rss 1\ninactive_file 1\ntotal_cache {inactive}\ntotal_rss {usage // 2}\ntotal_inactive_file {inactive}\n"
            self.write("memory", memory_usage_in_bytes=f"{usage}\n", memory_stat=stat)
            self.write("memory", memory_limit_in_bytes=f"{limit or 9223372036854771712}\n")
            self.write("memory", memory_oom_control=f"oom_kill_disable 0\nunder_oom 0\noom_kill {oom_kills}\n")

    def set_parts(self, anon=0, cache=0, shmem=0, slab=0, limit=None):
        """Bytes. The cache is active, and the slab reclaimable."""
        self.set_memory(anon + cache + shmem + slab, limit=limit)
        names = ("anon", "file", "shmem", "inactive_file") if self.node.v2 else V1_PARTS
        stat = dict(zip(names, (anon, cache + shmem, shmem, 0), strict=True))
        stat |= {"slab": slab, "slab_reclaimable": slab, "sock": 0} if self.node.v2 else {}
        self.write("memory", memory_stat="".join(f"{key} {value}\n" for key, value in stat.items()))
        if not self.node.v2:
            put(self.folder("memory") / "memory.kmem.usage_in_bytes", f"{slab}\n")

    def set_stall(self, resource, seconds):
        lines = (
            f"{kind} avg10=0.00 avg60=0.00 avg300=0.00 total={round(seconds * 1e6)}\n" for kind in ("some", "full")
        )
        put(self.folder("") / f"{resource}.pressure", "".join(lines))

    def set_freezer(self, state, own=True):
        itself = int(own and state != "THAWED")
        if self.node.v2:
            self._frozen = state == "FROZEN"
            self.write("", cgroup_freeze=f"{itself}\n")
            self.set_populated(self._populated)
        else:
            self.write("freezer", freezer_state=f"{state}\n", freezer_self_freezing=f"{itself}\n")

    def remove(self):
        for mount in V1_MOUNTS:
            shutil.rmtree(self.folder(mount), ignore_errors=True)


class FakeNode:
    def __init__(self, root, version="v2", driver="systemd", uptime=1000.0, kind=False, real_proc=False):
        self.root, self.v2, self.driver, self.kind = Path(root), version == "v2", driver, kind
        cgroups = self.root / "sys/fs/cgroup"
        if self.v2:
            put(cgroups / "cgroup.controllers", "cpu memory io pids\n")
        if version == "hybrid":
            put(cgroups / "unified/cgroup.controllers", "")
        for mount in V1_MOUNTS:
            (cgroups / ("" if self.v2 else mount) / self._top()).mkdir(parents=True, exist_ok=True)
        if real_proc:
            (self.root / "proc").symlink_to("/proc")
        else:
            self.set_cpu(0.08)
            put(self.root / "proc/uptime", f"{uptime:.2f} 0.00\n")
            self.set_mounts()

    def _top(self):
        if self.driver == "systemd":
            return "kubelet.slice/kubelet-kubepods.slice" if self.kind else "kubepods.slice"
        return "kubelet/kubepods" if self.kind else "kubepods"

    def pod(self, uid, qos="burstable"):
        if self.driver != "systemd":
            return Cgroup(self, "/".join(filter(None, [self._top(), qos, f"pod{uid}"])))
        stem = "-".join(filter(None, ["kubelet" * self.kind, "kubepods", qos]))
        return Cgroup(
            self,
            "/".join(filter(None, [self._top(), qos and f"{stem}.slice", f"{stem}-pod{uid.replace('-', '_')}.slice"])),
        )

    def set_cpu(self, busy, stolen=0):
        """Seconds, of its four CPUs together."""
        cpus = "".join(f"cpu{n} 1 0 1 1 0 0 0 0 0 0\n" for n in range(4))
        put(
            self.root / "proc/stat",
            f"cpu  {round(100 * busy)} 0 0 4 0 0 0 {round(100 * stolen)} 0 0\n{cpus}btime {BOOT_TIME}\n",
        )

    def all_pods(self):
        return Cgroup(self, self._top())

    def service(self, name):
        return Cgroup(self, f"system.slice/{name}")

    def set_network(self, pid, namespace, received=0, sent=0, dropped=0, retransmits=0):
        link = self.root / f"proc/{pid}/ns/net"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(f"net:[{namespace}]")
        rows = [("lo", 999_999 * received, 0, 999_999 * sent), ("eth0", received, dropped, sent)]
        dev = "".join(f"{name:>6}: {rx} 1 0 {lost} 0 0 0 0 {tx} 1 0 0 0 0 0 0\n" for name, rx, lost, tx in rows)
        put(self.root / f"proc/{pid}/net/dev", f"Inter-| Receive | Transmit\n face |bytes|bytes\n{dev}")
        put(self.root / f"proc/{pid}/net/snmp", f"Tcp: MaxConn OutSegs RetransSegs\nTcp: -1 7 {retransmits}\n")

    def set_mounts(self, *mounts, pid=1):
        """Each is a path, a type and a source."""
        lines = [
            f"{n} 1 0:{n} / {path} rw - {kind} {source} rw,key=hunter2\n"
            for n, (path, kind, source) in enumerate(mounts, 50)
        ]
        put(self.root / f"proc/{pid}/mountinfo", ROOT_MOUNT + "".join(lines))

    def process(
        self, pid, name="app", state="S", ppid=1, user=0, system=0, children=0, start=100, threads=1, tid=None,
        wchan="0", stack=(), kill=False, tracer=0, switches=1, dumping=0, inner=None, nested=None, rss=250 * 4096,
        oom_score=None, on_the_node=False,
    ):  # fmt: skip
        """Times are in seconds. With `tid` it is a further thread. `nested` is its PID in a namespace of its own."""
        nested = f"\t{nested}" if nested else ""
        pids = f"{pid}" if on_the_node else f"{pid}\t{inner or pid}{nested}"
        if oom_score is not None:
            put(self.root / f"proc/{pid}/oom_score_adj", f"{oom_score}\n")
        name = name if isinstance(name, bytes) else name.encode()
        ticks = " ".join(str(round(100 * seconds)) for seconds in (user, system, children, 0))
        rest = f"{state} {ppid} 1 1 0 -1 0 0 0 0 0 {ticks} 20 0 {threads} 0 {100 * start} 4096000 {rss // 4096} 18446744073709551615 0\n"
        status = (
            f"State:\t{state} (?)\nTgid:\t{pid}\nPPid:\t{ppid}\nTracerPid:\t{tracer}\nNSpid:\t{pids}\n"
            f"CoreDumping:\t{dumping}\nSigPnd:\t{0:016x}\nShdPnd:\t{256 * kill:016x}\n"
            f"voluntary_ctxt_switches:\t{switches}\nnonvoluntary_ctxt_switches:\t0\n"
        )
        for folder in [f"proc/{pid}/task/{tid or pid}", *([] if tid else [f"proc/{pid}"])]:
            put(self.root / folder / "stat", b"%d (%s) %s" % (tid or pid, name, rest.encode()))
            put(self.root / folder / "status", b"Name:\t%s\n%s" % (name.replace(b"\n", b"\\n"), status.encode()))
            put(self.root / folder / "wchan", wchan)
            put(self.root / folder / "stack", "".join(map(_frame, stack)))
            put(self.root / folder / "cmdline", "app\0--password=hunter2\0")

    def daemon(self, pid, name, cgroup, **facts):
        """A process of the node. Its cgroup is named as the sidecar sees it from a cgroup namespace."""
        self.process(pid, name, on_the_node=True, **facts)
        put(self.root / f"proc/{pid}/cgroup", f"0::/../../../../{cgroup}\n")
        self.set_mounts(pid=pid)

    def zombies(self, parent, pids, cgroup):
        for pid in pids:
            self.process(pid, "child", "Z", ppid=parent)
            put(self.root / f"proc/{pid}/cgroup", f"0::/{cgroup.path}\n")
        put(self.root / f"proc/{parent}/task/{parent}/children", " ".join(map(str, pids)))

    def disk(self, number, slaves=(), partitions=None):
        """`slaves` and `partitions` map names to device numbers."""
        folder = self.root / "sys/dev/block" / number
        put(folder / "dev", f"{number}\n")
        for path, numbers in ((folder / "slaves", dict(slaves)), (folder, partitions or {})):
            for other, its_number in numbers.items():
                put(path / other / "dev", f"{its_number}\n")

    @contextmanager
    def hanging(self, *paths):
        """Reads of these files block, as they do on a wedged process."""
        for pipe in (pipes := [self.root / path for path in paths]):
            pipe.parent.mkdir(parents=True, exist_ok=True)
            pipe.unlink(missing_ok=True)
            os.mkfifo(pipe)
        try:
            yield
        finally:
            for pipe in pipes:
                descriptor = os.open(pipe, os.O_RDWR)
                pipe.unlink()
                os.close(descriptor)
