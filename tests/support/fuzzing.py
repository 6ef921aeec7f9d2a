"""The fuzzer's targets. Each takes any bytes, raises if podthaw fails on them, and has inputs to start from."""

import gzip
import io
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from podthaw.api.evidence import MAX_QUOTE_LENGTH
from podthaw.api.record import to_json
from podthaw.bundle import archive
from podthaw.bundle.recording import unpack_recording
from podthaw.errors import UnusableInput
from podthaw.history import codec
from podthaw.masking import mask
from podthaw.node.log_lines import known_kernel_lines, known_lines
from podthaw_cli.main import podthaw
from podthaw_sidecar.inspect import perf, symbols
from podthaw_sidecar.inspect.tools import ToolFailed
from tests.support import costly_inputs
from tests.support.kube import TOP
from tests.support.log_samples import LINES
from tests.support.parsers import PARSERS, check_parsers
from tests.support.secrets import FORMS

RECORDINGS = ("nfs-unmount-v2", "csi-fails-v2", "frozen-v1", "webhook-v2", "full-shm-v2")
PERF_OUTPUT = (
    b" 7/8 \n\tffffffff81000010 copy ([kernel.kallsyms])\n\t 4010 f(int) const (/app/server (deleted))\n\n"
    b" 7/7 \n\t 10 JS:*f file:///a.js:3:4 (/tmp/perf-7.map)\n\t 20 int A.b(long) (/tmp/perf-7.map)\n"
    b"\t 30 [unknown] (/usr/bin/python3.11)\n\n",
    b" 7/7 \n\t 30 [unknown] (/usr/bin/python3.11)\n\n<module> (a.py:1);f (a.py:2) 20\n",
    b"12,,raw_syscalls:sys_enter,5,100.00,,\n7,,syscalls:sys_enter_read,5,100.00,,\n",
)


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]


def check_masker(data):
    masked = mask(data.decode(errors="replace"))
    assert mask(masked) == masked


def check_log_lines(data):
    entries = [(None, line) for line in data.decode(errors="replace").split("\n")]
    for line in (*known_lines(entries), *known_kernel_lines(entries)):
        assert line.quote.text.isprintable() and len(line.quote.text) <= MAX_QUOTE_LENGTH


def check_perf_output(data):
    lines = data.split(b"\n")
    perf.parse_counts(data.decode(errors="backslashreplace"))
    found = perf.parse_samples(lines, [])
    with suppress(ToolFailed):
        if (stacks := symbols.parse_stacks(lines)).total():
            found = symbols.with_python_stacks(found, 7, stacks)
    profile = perf.summarise_samples(found, {})
    assert sum(function.samples for function in profile.functions) <= profile.samples
    assert len(json.dumps(to_json(profile), ensure_ascii=False).encode()) < 500_000


def check_archive(data):
    with tempfile.NamedTemporaryFile() as file, suppress(UnusableInput):
        Path(file.name).write_bytes(data)
        unpack_recording(archive.read_files(Path(file.name)), "it")


def _archives():
    files = {"pods.json": costly_inputs.pod_list(1, padding=1), "a" * 120: b""}
    with tempfile.TemporaryDirectory() as folder:
        packed = costly_inputs.write_archive(Path(folder, "r"), files, {"link": "pods.json"}).read_bytes()
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as writer:
        writer.writestr("a/pods.json", files["pods.json"])
    dump = b"==== START logs for a ====\nx\n==== END logs for a ====\nkind: Pod\nmetadata: {name: a, uid: b}\n"
    return [packed, gzip.decompress(packed), zipped.getvalue(), files["pods.json"], dump]


def _only_about(pod, entries):
    """Without the other pods, the services and the processes of no interest, which would make each run slow."""
    spellings = pod.cgroup_uid, pod.cgroup_uid.replace("-", "_")
    own = {path for path in entries if any(uid in path for uid in spellings)}
    pids = {"1"} | {path.split("/")[2] for path in entries if path.endswith("/stack")}
    for path in own:
        if path.endswith("cgroup.procs"):
            pids.update(entries[path].decode().split())

    def is_kept(path):
        if process := re.match(r"\d+/proc/(\d+)/", path):
            return process[1] in pids
        return path in own or not re.search(r"pod[0-9a-f]{8}|system\.slice", path)

    return {path: data for path, data in entries.items() if is_kept(path)}


@cache
def recording(name):
    """One pod of a real recording, and its name. It gets a history that ends when the recording does."""
    entries = archive.read_files(TOP / f"tests/recordings/{name}.tar.gz")
    whole = unpack_recording(entries, name)
    pod = next((pod for pod in whole.pods if pod.deadline), whole.pods[0])
    entries = _only_about(pod, entries) | {"pods.json": json.dumps([to_json(pod)]).encode()}
    report = costly_inputs.largest_report(pods=2, until=int(whole.wall_time))
    own = report.pasts[0].run
    own.uid, own.namespace, own.name = pod.metadata.uid, pod.metadata.namespace, pod.metadata.name
    report.pasts[1].run.namespace, report.node = None, pod.spec.node_name
    return entries | {"history.json": codec.encode_reports([report])}, pod.metadata.name


def commands(pod):
    return [
        *(["why", "-o", output] for output in ("wide", "json", "yaml")),
        *(["top", *options] for options in (["-o", "yaml"], ["-o", "wide"], ["--threads"], ["--at", "30m"])),
        ["describe", pod],
        *(["history", pod, "--since=3h", *options] for options in ([], ["-o", "csv"], ["-o", "json"], ["--step=2h"])),
        *(["recommend", "--min-span=1s", "-o", output] for output in ("wide", "json", "patch")),
        *(["check", "--since=2h", *options] for options in ([], ["-o", "json"])),
        ["capture", "-"],
    ]


def answer(entries, arguments):
    """Runs the command on those files. It may refuse them. What it prints must be text, and its JSON must be JSON."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with (
        patch.object(archive, "read_files", lambda path: entries),
        redirect_stdout(out),
        redirect_stderr(io.StringIO()),
    ):
        try:
            podthaw.main([*arguments, "--from", "it"], standalone_mode=False)
        except UnusableInput:
            return
    if "json" in arguments:
        json.loads(out.buffer.getvalue(), parse_constant=_no_json)


def _no_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def check_recording(data):
    """The first byte chooses a real recording, the second a command. Then comes a path, and on the next line its content."""
    if len(data) > 2:
        entries, pod = recording(RECORDINGS[data[0] % len(RECORDINGS)])
        name, _, content = data[2:].partition(b"\n")
        choices = commands(pod)
        answer(entries | {os.fsdecode(name): content}, choices[data[1] % len(choices)])


def _recording_seeds():
    """Each JSON file of each recording, one kernel file of each name, and a history for each command."""
    seeds = {}
    for number, name in enumerate(RECORDINGS):
        entries, pod = recording(name)
        for path, data in entries.items():
            if path == "history.json":
                seeds |= {command: (number, command, path, data) for command in range(len(commands(pod)))}
            elif data:
                key = (name, path) if path.endswith(".json") else path.rpartition("/")[2]
                seeds[key] = number, len(seeds) % len(commands(pod)), path, data
    return [bytes([number, command]) + path.encode() + b"\n" + data for number, command, path, data in seeds.values()]


TARGETS = {
    "kernel": Target(check_parsers, lambda: [example for _, example, _ in PARSERS]),
    "masker": Target(check_masker, lambda: [form.replace("{}", "hunter2X9").encode() for form in FORMS]),
    "logs": Target(check_log_lines, lambda: [line.encode() for line in LINES]),
    "perf": Target(check_perf_output, lambda: list(PERF_OUTPUT)),
    "archives": Target(check_archive, _archives),
    "recordings": Target(check_recording, _recording_seeds),
}
