"""Inputs that are small, or that any pod can produce, and that once took much memory. For the tests and the bench."""

import io
import json
import subprocess
import tarfile
import tracemalloc
from itertools import count

from podthaw.history.model import (
    WHOLE,
    Distributions,
    HistoryMark,
    HistoryStep,
    NodeHistory,
    PodPast,
    PodRun,
    RecordedProcess,
    RequestsAndLimits,
)
from tests.support.fake_node import BOOT_TIME

WIDE_NAME = "😀".encode() + b"\xff" * 900  # Python holds it in 14 kB: four characters a byte, and four bytes each

# perf reads a JIT map whole, and this one has as many MB as the argument says. The loop runs in anonymous memory, as JIT code does.
JIT_WITH_A_HUGE_MAP = """
import ctypes, mmap, os, sys
with open(f"/tmp/perf-{os.getpid()}.map", "w") as names:
    for number in range(int(sys.argv[1]) * 100):
        print(f"{0x1000 + 16 * number:x} 10 {number}{'x' * 10_000}", file=names)
code = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
code.write({"x86_64": b"\\xeb\\xfe", "aarch64": b"\\0\\0\\0\\x14"}[os.uname().machine])  # a jump to itself
print("ready", flush=True)
ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()
"""


def write_archive(path, files, links=None):
    """A recording of one nearly empty sample, with those files, and hard links by name to their targets."""
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, data in ({"0/proc/uptime": b"1 1\n"} | files).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for name, target in (links or {}).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.LNKTYPE, target
            archive.addfile(member)
    return path


def array(item, times):
    return b"[" + (item + b",") * (times - 1) + item + b"]"


def empty_reports(megabytes):
    return b'{"format":1,"reports":%b}' % array(b'[""]', megabytes * 200_000)


def empty_facts(megabytes):
    return b"{%b}" % b",".join(b'"%07d":{}' % number for number in range(megabytes * 1_000_000 // 13))


def linked_events(kilobytes, links=2000):
    """As the arguments of `write_archive`."""
    events = array(b'{"kind":"Event"}', kilobytes * 1000 // 17)
    return {"a.json": events}, {f"{number}.json": "a.json" for number in range(links)}


def largest_report(pods=10_000, until=BOOT_TIME):
    """As much as a node answers with: so many pods, and four steps for each, with their processes."""
    seen = [
        RecordedProcess(4_000_000 + n, "java", 1500, 1 << 30, False, "a" * 12, 3_999_999, "S", 0, 90, 1 << 34)
        for n in range(5)
    ]
    at = until - 7200
    steps = [
        HistoryStep(t, t + 3600, 3600, 123.456, 1500, t, 1400, 1 << 30, 1 << 31, t, 36000, 900, seen, seen[0])
        for t in (at, at + 3600)
    ]
    spread = Distributions(dict.fromkeys(range(100, 160), 120), dict.fromkeys(range(300, 330), 240))
    marks = [HistoryMark("Restarted", "app", at, at, "The container app was restarted.")] * 3
    pasts = [
        PodPast(
            PodRun(
                f"uid-{n}",
                "shop",
                f"job-{n}",
                "Job/job",
                {"app": "job"},
                {"a" * 12: "app"},
                {"app": RequestsAndLimits(100, 200)},
            ),
            {WHOLE: steps, "app": steps},
            marks,
            {"app": spread},
        )
        for n in range(pods)
    ]
    return NodeHistory("node1", pasts, [(at, until)])


def pod_list(pods, padding):
    """As kubectl saves it. The padding stands for all that podthaw does not keep of a pod."""
    spec = {"containers": [{"name": "app", "env": [{"name": "A", "value": "x" * padding}]}]}
    items = (
        json.dumps({"kind": "Pod", "metadata": {"name": f"p-{n}", "namespace": "shop", "uid": f"u-{n}"}, "spec": spec})
        for n in range(pods)
    )
    return f'{{"kind": "List", "items": [{",".join(items)}]}}'.encode()


def perf_output(samples, frame):
    """What perf script prints for samples of 49 frames. `frame` makes each line from a running number."""
    numbers = count()
    for sample in range(samples):
        yield b" 7/%d " % sample
        yield from (b"\t 10 " + frame(next(numbers)) for _ in range(49))
        yield b""


def build_recursion(folder, functions=1, name=WIDE_NAME):
    """A program that goes 120 calls deep, again and again, by a random path through functions of that name."""
    numbers = range(functions)
    declarations = b"".join(b'void f%d(int) __asm__("\\"%b%d\\"");\n' % (n, name, n) for n in numbers)
    table = b"void (*all[])(int) = {%b};\n" % b",".join(b"f%d" % n for n in numbers)
    body = (
        b"(int depth) { if (depth) all[random() %% %d](depth - 1); else for (n = 0; n < 300000; n++); }\n" % functions
    )
    definitions = b"".join(b"void f%d%b" % (n, body) for n in numbers)
    source = b"long random(void); volatile long n;\n" + declarations + table + definitions
    (folder / "deep.c").write_bytes(source + b"int main(void) { for (;;) f0(120); }\n")
    subprocess.run(["cc", "-O0", "-fno-omit-frame-pointer", "-o", folder / "deep", folder / "deep.c"], check=True)
    return folder / "deep"


def stuffed_pod(name, items):
    """A pod that the API server accepts, with that many of each thing of which podthaw keeps a record."""
    numbers = range(items)
    owners = [{"apiVersion": "v1", "kind": "A", "name": f"o{n}", "uid": str(n)} for n in numbers]
    owners.append({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-5d", "uid": "r", "controller": True})
    metadata = {
        "name": name,
        "namespace": "default",
        "labels": {f"l{n}": "ab" for n in numbers},
        "finalizers": [f"a.b/f{n}" for n in numbers],
        "ownerReferences": owners,
    }
    spec = {
        "containers": [{"name": f"c{n}", "image": "a", "resources": {"requests": {"cpu": "1m"}}} for n in numbers],
        "volumes": [{"name": f"v{n}", "persistentVolumeClaim": {"claimName": f"v{n}"}} for n in numbers],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def peak_of(work):
    """Its result, and the most bytes that Python had allocated for it."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def long_log_line(filler, pod_uid="u"):
    """An error of the kubelet's about shop/db-0, of 1.9 MB."""
    start = 'E1225 10:00:00.000000     812 pod_workers.go:1301] "Error syncing pod, skipping" err="failed to \\"KillContainer\\" '
    return f'{start}{filler * (1_900_000 // len(filler))}" pod="shop/db-0" podUID="{pod_uid}"\n'.encode()
