"""The rows of `inputs` in which the command reads a file. Each is a process of its own, measured by GNU time."""

import gzip
import os
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

from podthaw.bundle import archive
from podthaw.history import codec
from tests.support import costly_inputs
from tests.support.costly_inputs import array, write_archive
from tests.support.fake_node import BOOT_TIME, FakeNode
from tests.support.kube import BIN
from tests.support.sampling import uid

_POD = (
    b'{"kind":"Pod","metadata":{"name":"%b","namespace":"shop","uid":"u","deletionTimestamp":"2020-01-01T00:00:00Z"}}'
)
_CLOCK = {"0/proc/stat": b"btime %d\n" % BOOT_TIME}


class Cost(NamedTuple):
    status: int
    errors: list[str]
    seconds: float  # of CPU
    mib: float


def cost(*arguments):
    """Through GNU time, since a child of ours would inherit our peak."""
    command = ["time", "-f", "%U %S %M", BIN / "podthaw", *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    *lines, figures = result.stderr.splitlines()
    user, system, kib = map(float, figures.split())
    return Cost(result.returncode, [line for line in lines if "Command exited" not in line], user + system, kib / 1024)


class Row(NamedTuple):
    what: str
    write: object  # takes the path
    command: str = "top"
    refusal: str | None = None  # words of the one line that refuses the file. Without, it must be answered
    notice: str | None = None  # words that say what was left out. Without, nothing may be


def _archive(make_files):
    return lambda path: write_archive(path, make_files())


def _one(name, make_content):
    return _archive(lambda: {name: make_content()})


def _links(kilobytes):
    return lambda path: write_archive(path, *costly_inputs.linked_events(kilobytes))


def _history(change=lambda data: data, pods=10_000):
    return _archive(
        lambda: _CLOCK | {"history.json": change(codec.encode_reports([costly_inputs.largest_report(pods)]))}
    )


def _log(filler):
    files = {"pods.json": _POD % b"db-0", "kubelet.log": costly_inputs.long_log_line(filler)}
    return partial(write_archive, files=files)


def _bomb(path):
    path.write_bytes(gzip.compress(b" " * (1 << 20)) * 4096)


def _sparse(path):
    path.touch()
    os.truncate(path, 500 << 20)


def _large_node(path):
    """What capture writes of 110 pods with 550 processes and 3,300 threads, with as many samples as the format holds."""
    node = FakeNode(path.with_name("node"))
    for number in range(110):
        pids = range(1000 + 100 * number, 1050 + 100 * number, 10)
        node.pod(uid(number)).container("app").set_pids(*pids)
        for pid in pids:
            for tid in (None, *range(pid + 1, pid + 6)):
                node.process(pid, threads=6, tid=tid)
    subprocess.run(
        [BIN / "podthaw", "capture", first := path.with_name("first"), "--root", node.root, "--samples=1"],
        check=True,
        capture_output=True,
    )
    sample = {
        name[2:]: data for name, data in archive.read_files(first).items() if name.startswith("0/") and data is not None
    }
    files = {}
    for number in range(499_000 // len(sample)):
        for name, data in sample.items():
            has_changed = name.endswith(("stat", "status"))
            files[f"{number}/{name}"] = data + b" " * 200 + b"%d\n" % len(files) if has_changed else data
        files[f"{number}/proc/uptime"] = b"%d 1\n" % (1000 + 2 * number)
    write_archive(path, files)


ROWS = (
    Row(
        "A `history.json` of 20 MB",
        _one("history.json", lambda: costly_inputs.empty_reports(20)),
        notice="objects and arrays",
    ),
    Row("A `facts.json` of 30 MB", _one("facts.json", lambda: costly_inputs.empty_facts(30)), notice="larger than"),
    Row("2,000 hard links to one file of 1 MB", _links(1000), "why", "too large"),
    Row("2,000 hard links to one file of 100 kB", _links(100), "why", "500,000 objects"),
    Row(
        "A huge number in `history.json`",
        _history(lambda data: data.replace(b"2147483648", b"9" * 400), pods=1),
        "recommend",
        "out of range",
    ),
    Row("A lone surrogate in a pod's name", _one("pods.json", lambda: _POD % b"db-\\ud800"), "why -o yaml"),
    Row("A kubelet log line of 1.9 MB", _log("x"), "why"),
    Row("The same, full of passwords", _log("password=a "), "why"),
    Row(
        "A kubelet log line of 400 MB", _one("kubelet.log", lambda: bytes(400_000_000)), "why", notice="a line of over"
    ),
    Row(
        "1,000 files, each 2,000 folders deep",
        _archive(lambda: {f"0/proc/{n}/{'a/' * 2000}x": b"" for n in range(1000)}),
        "top",
        "too deep",
    ),
    Row("`a: ` and 20,000 `[`", _one("pods.json", lambda: b"a: " + b"[" * 20000), "top", "nest"),
    Row("30 million `{}`", _one("pods.json", lambda: array(b"{}", 30_000_000)), "top", "too many objects"),
    Row("10 million `{}` as events", _one("events.json", lambda: array(b"{}", 10_000_000)), "top", "too many objects"),
    Row(
        "10 million `{}` in one pod", _one("pods.json", lambda: b'{"a":%b}' % array(b"{}", 10_000_000)), "top", "8 MiB"
    ),
    Row("30 million YAML items", _one("pods.json", lambda: b"- a\n" * 30_000_000), "top", "too many objects"),
    Row("A YAML string of 500 MB", _one("pods.json", lambda: b"a: " + b"b" * 500_000_000), "top", "500 MiB of memory"),
    Row("4 GiB of spaces, as gzip", _bomb, "why", "too large"),
    Row("A sparse file of 500 MiB", _sparse, "why", "not a recording"),
    Row(
        "A `history.json` within its limits, of 13 million strings",
        _one(
            "history.json",
            lambda: (
                b'{"format":1,"reports":[["n",[[["u","s","p",null,{},{},{},null,%b]]]]]}' % array(b'"ab"', 13_000_000)
            ),
        ),
        "top",
        "500 MiB of memory",
    ),
    Row(
        "A pod with 2 million volumes",
        _one(
            "pods.json", lambda: b'{"metadata":{"name":"a","uid":"u"},"spec":{"volumes":%b}}' % array(b"{}", 2_000_000)
        ),
        "why",
    ),
    Row(
        "A dump of 500 MB, with 50,000 pods", lambda path: path.write_bytes(costly_inputs.pod_list(50_000, 9850)), "why"
    ),
    Row("The largest history that a node gives", _history(), "recommend"),
    Row("A node of 3,300 threads, with samples up to 500,000 files", _large_node),
)


def _is_as_expected(row, result):
    said = " ".join(result.errors)
    if row.refusal:
        return result.status == 2 and len(result.errors) == 1 and row.refusal in said
    return result.status == 0 and (row.notice in said if row.notice else "Not read" not in said)


def file_rows(folder, is_chosen):
    for row in (row for row in ROWS if is_chosen(row.what)):
        path = Path(folder, "input")
        row.write(path)
        result = cost(*row.command.split(), "--from", path)
        path.unlink()
        expected = "refused in one line" if row.refusal else "left out, and named" if row.notice else "answered"
        outcome = (
            expected if _is_as_expected(row, result) else f"FAILED with status {result.status}: {result.errors[-1:]}"
        )
        yield (
            f"{row.what}, with `{row.command}`",
            f"{result.mib:.0f} MiB, {result.seconds:.1f} s, {outcome}",
            f"500 MiB, {expected}",
        )
