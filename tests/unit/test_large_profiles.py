"""Long names, much output and few samples: the function that is blamed is the one that had the CPU."""

import subprocess
import sys

import pytest

from podthaw.api.inspection import Function, Profile
from podthaw.api.usage import Cpu, UsageStatus
from podthaw_sidecar.inspect import perf, symbols
from podthaw_sidecar.inspect.summary import activity_verdict
from podthaw_sidecar.inspect.tools import Rights, ToolFailed, ToolRun
from tests.support.inspecting import local_pod, require_perf


def profile_of(*stacks):
    lines = [line for stack in stacks for line in (" 7/7 ", *(f"\t 10 {frame}" for frame in stack), "")]
    notes = []
    return perf.summarise_samples(perf.parse_samples(map(str.encode, lines), notes), {}), notes


def inspect_recursion(folder, name):
    """A real process that spins in a function of that name, 60 calls deep in another."""
    require_perf()
    source = f"""volatile long n;
        void {name}(void) {{ for (;;) n++; }}
        void down{name}(int depth) {{ if (depth) down{name}(depth - 1); else {name}(); }}
        int main(void) {{ down{name}(60); }}"""
    (folder / "hot.c").write_text(source)
    subprocess.run(["cc", "-O0", "-fno-omit-frame-pointer", "-o", folder / "hot", folder / "hot.c"], check=True)
    with local_pod(folder, folder / "hot") as pod:
        status = pod.inspect(2)
    assert status.profile.source == "perf", status.profile.note
    return status


def test_a_real_function_with_a_very_long_name_in_more_output_than_a_file_may_hold(tmp_path):
    name = "hot" + "x" * 40_000  # perf prints 2.4 MB for each sample
    status = inspect_recursion(tmp_path, name)
    top = status.profile.functions[0]
    assert top.name.startswith("hotxxx") and top.caller.startswith("downhot") and status.profile.note is None
    assert status.profile.stacks[0].frames[1] == "(outer frames left out)"


@pytest.mark.slow
def test_it_is_told_when_perf_stops_early(tmp_path, monkeypatch):
    monkeypatch.setattr(perf, "_MAX_DATA_BYTES", 4096)
    assert "perf stopped early" in inspect_recursion(tmp_path, "hot").profile.note


def test_long_names_that_differ_only_far_behind_are_two_functions():
    stacks = [(f"f<{'T, ' * 400}{last}>(int) (/app)", "main (/app)") for last in "AAB"]
    assert [(f.name[:4], f.samples, f.caller) for f in profile_of(*stacks)[0].functions] == [
        ("f<T,", 2, "main"),
        ("f<T,", 1, "main"),
    ]


def test_a_frame_that_cannot_be_read_is_not_charged_to_its_caller():
    profile, _ = profile_of(("half a line", "main (/app)"), ())
    assert [(f.name, f.samples) for f in profile.functions] == [("[unknown]", 2)]
    assert profile.stacks[0].frames[-2:] == ["main", "[unknown]"]


def test_a_binary_that_was_replaced_keeps_its_functions_names():
    assert profile_of(["parse (/app (deleted))"])[0].functions[0].name == "parse"


def test_a_long_python_name_or_path():
    [frames] = symbols.parse_stacks([f"main (a.py:1);{'f' * 30_000} ({'d/' * 400}a;b.py:2) 20".encode()])
    assert [(frame.function[:4], frame.line) for frame in frames] == [("ffff", 2), ("main", 1)]


def test_it_is_told_when_samples_are_left_out(monkeypatch):
    monkeypatch.setattr(perf, "_MAX_BYTES", 2600)
    profile, [note] = profile_of(*([f"f{number} (/app)"] for number in range(9)))
    assert profile.samples == 3 and "first 3 samples" in note


def test_a_tools_output_is_whole_or_the_tool_has_failed():
    def run(script, seconds=30, **options):
        return ToolRun("it", [sys.executable, "-I", "-c", script], Rights(64), seconds, **options)

    with pytest.raises(ToolFailed, match="printed more than 1 MiB"):
        run("print('x' * (1 << 20))").output()
    for script, seconds, words in (
        ("print(1); exit(3)", 30, "status 3"),
        ("import time; time.sleep(60)", 0.5, "in time"),
    ):
        with pytest.raises(ToolFailed, match=words):
            list((piped := run(script, seconds, piped=True)).lines())
        piped.end()


@pytest.mark.parametrize(
    ("millicores", "total", "functions", "verdict"),
    [
        (30, 15, [("f", False, 15)], "busy in user code, most in `f` (15 of only 15 samples"),
        (30, 1, [("[app]", False, 1)], "busy in user code, most in app, which has no symbols (1 of only 1 sample;"),
        (30, 15, [("copy", True, 15)], "busy partly in the kernel, most in `copy` (15 of only 15"),
        (900, 400, [("copy", True, 220), ("f", False, 9)], "busy partly in the kernel, most in `copy` (55%"),
        (None, 400, [("f", False, 400)], "spinning in user code in `f` (100% of samples). The pod's CPU use could not"),
        (30, 8, [("f", False, 2), ("g", False, 2)], "cannot tell: it uses 30m, and perf took only 8 samples"),
    ],
)
def test_the_verdict_agrees_with_the_table(millicores, total, functions, verdict):
    profile = Profile("perf", None, total, [Function(*function) for function in functions])
    assert activity_verdict(UsageStatus(window_seconds=5, cpu=Cpu(millicores)), profile)[1].startswith(verdict)
