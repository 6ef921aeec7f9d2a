"""The tools that name code, on real processes. tests/node has Go, Java and Node in containers."""

import gzip
import json
import shutil
import subprocess
import sys

import pytest

from podthaw.api.inspection import Stack
from podthaw_cli.render import profiles
from podthaw_sidecar.inspect import go_names, symbols, tools
from podthaw_sidecar.inspect.perf import Samples, StackFrame, Trace, parse_samples, summarise_samples
from podthaw_sidecar.inspect.tools import Rights, ToolFailed, ToolRun
from tests.support.inspecting import PROGRAMS, local_pod, require_perf
from tests.support.kube import until


def parsed(text):
    return parse_samples(text.encode().split(b"\n"), [])


def confined(script, seconds=30, mebibytes=64):
    return ToolRun("it", [sys.executable, "-I", "-c", script], Rights(mebibytes), seconds).output()


def test_a_tool_has_a_deadline_a_memory_cap_no_ptrace_no_socket_and_is_not_root():
    with pytest.raises(ToolFailed, match="did not finish in time"):
        confined("import time; time.sleep(600)", 1)
    attempts = "bytearray(200 << 20)", "__import__('socket').socket()"
    for attempt, error in zip(attempts, ("MemoryError", "PermissionError"), strict=True):
        assert confined(f"try: {attempt}\nexcept {error}: print('refused')") == "refused\n"
    assert confined("import ctypes; print(ctypes.CDLL(None).ptrace(0, 0, 0, 0))") == "-1\n"
    status = confined("print(open('/proc/self/status').read())")
    assert "CapEff:\t0000000000000000" in status and "Uid:\t0\t" not in status


def test_a_binary_that_is_not_gos_or_is_cut_short_gives_no_names_and_one_line(tmp_path):
    def names(data):
        (tmp_path / "binary").write_bytes(data)
        with open(tmp_path / "binary", "rb") as binary:
            command = [sys.executable, go_names.__file__, "4096"]
            return subprocess.run(command, stdin=binary, capture_output=True, text=True)

    with open(shutil.which("sh"), "rb") as shell:
        whole = shell.read()
    assert names(whole).stdout == "" and names(whole).returncode == 0
    for data in (b"", b"text", whole[:200]):
        assert (result := names(data)).returncode == 1 and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("spy_works", [True, False])
def test_python_is_named_and_without_py_spy_the_answer_is_perfs_with_a_note(tmp_path, monkeypatch, spy_works):
    require_perf()
    if not spy_works:
        monkeypatch.setattr(symbols, "find_program", lambda _: tools.find_program("false"))
    with local_pod(tmp_path, sys.executable, PROGRAMS / "billing.py", "--queue=a", "--password=hunter2") as pod:
        until(lambda: pod.process.cpu_times().user > 0.3)
        status = pod.inspect(4, arguments=spy_works)
    assert status.profile.source == "perf", status.profile.note
    top = status.profile.functions[0]
    if spy_works:
        assert (top.name, top.file, top.caller) == ("parse_invoice", "billing.py", "handle_request") and top.line in (
            9,
            10,
        )
        assert status.usage.processes[0].arguments[-2:] == ["--queue=a", "--password=***"]
    else:
        assert "are not named: py-spy failed" in status.profile.note and top.samples
        assert not status.usage.processes[0].arguments


def test_python_takes_the_interpreters_samples_and_leaves_the_kernels_and_a_librarys():
    def trace(name, binary, kernel=False, pid=7):
        return Trace(pid, pid, (StackFrame(name, binary, kernel),))

    samples = Samples({trace(None, "/usr/bin/python3.11"): 90, trace("dgemm", "/x/libopenblas.so"): 7})
    samples |= {trace("copy_user", "[kernel.kallsyms]", True): 3, trace(None, "/usr/bin/python3.11", pid=8): 5}
    stacks = symbols.parse_stacks(
        b"py-spy> Sampling\n<module> (a.py:1);f (a.py:2) 20\n<module> (a.py:1);g (b (1).py:5) 10\n 4\n".split(b"\n")
    )
    functions = summarise_samples(symbols.with_python_stacks(samples, 7, stacks), {}).functions
    assert [(f.name, f.file, f.samples) for f in functions] == [
        ("f", "a.py", 60), ("g", "b (1).py", 30), ("dgemm", None, 7), ("[python3.11]", None, 5), ("copy_user", None, 3),
    ]  # fmt: skip


def test_names_from_perf_maps_and_without_symbols():
    lines = (
        "7f01 JS:*parseInvoice /app/billing.js:1:22 (/tmp/perf-7.map)",
        "7f02 long shop.Billing.parseInvoice(int) (/tmp/perf-7.map)",
        "7f03 [unknown] (/tmp/perf-7.map)",
        "1234 (/app/server)",
    )
    [trace] = parsed("  7/8 \n" + "".join(f"\t{line}\n" for line in lines))
    labels = ["parseInvoice (/app/billing.js:1)", "shop.Billing.parseInvoice", "[JIT code]", "[server]"]
    assert (trace.pid, trace.tid, [frame.label for frame in trace.frames]) == (7, 8, labels)


@pytest.mark.parametrize(
    ("below", "caller"),
    [
        ("Interpreter", None),
        ("Builtins_InterpreterEntryTrampoline", None),
        ("void Interpreter.run()", "Interpreter.run"),
    ],
)
def test_a_runtimes_glue_is_not_named_as_the_caller(below, caller):
    samples = parsed(f"  7/8 \n\t7f01 long Billing.parse(int) (/tmp/perf-7.map)\n\t7f02 {below} (/tmp/perf-7.map)\n")
    assert summarise_samples(samples, {}).functions[0].caller == caller


def test_exports_keep_every_stack_and_a_pods_text_as_text():
    stacks = [Stack(["main", "handle (a.py:3)", "parse\x1b (a.py:9)"], 30), Stack(["main", "read_[k]"], 3)]
    document = json.loads(profiles.as_speedscope(stacks, "web"))
    frames, [profile] = document["shared"]["frames"], document["profiles"]
    assert [frames[n] for n in profile["samples"][0]][1:] == [
        {"name": "handle", "file": "a.py", "line": 3},
        {"name": "parse\\x1b", "file": "a.py", "line": 9},
    ]
    assert profile["weights"][0] == 10 * profile["weights"][1]
    read = profiles._Profile.loads(gzip.decompress(profiles.as_pprof(stacks, "web")))
    innermost = [read.strings[read.functions[sample.locations[0] - 1].name] for sample in read.samples]
    assert read.strings[0] == "" and innermost == ["parse\\x1b", "read_[k]"]
