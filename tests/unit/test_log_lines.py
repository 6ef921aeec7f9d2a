"""The log formats of each platform, errors of an unknown form, and lines of any length."""

import io
import os
import subprocess
import sys
import time
import tracemalloc

import pytest

from podthaw.api.record import format_time
from podthaw.node import logs
from podthaw.node.log_lines import MAX_ERROR_LINES, known_kernel_lines, known_lines, known_lines_backwards, quotes_about
from tests.support.fake_node import container_id, put
from tests.support.in_process import in_process
from tests.support.log_samples import KILL, SANDBOX, STOP_FAILED, UID, klog, kubelet_json, logfmt, runtime_json

OTHER_UID = UID.replace("0b", "ff")


def read(*lines):
    return known_lines((None, line) for text in lines for line in text.split("\n"))


def diagnosis_with_log(scene, *lines):
    """Of a pod that is Safe to delete by force, but for these lines."""
    list(scene.samples())
    scene.witnesses()
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    put(scene.folder / "kubelet.log", "\n".join(lines))
    return scene.diagnosis()


@pytest.mark.parametrize(
    ("line", "about", "ending"),
    [
        (klog(f"error killing terminating pod: {KILL}"), UID, 'the reason"'),
        (kubelet_json(f"error killing terminating pod: [{KILL}]"), UID, 'the reason"]'),
        (klog("unable to read pod status prior to final pod termination: the reason"), UID, "the reason"),
        (klog("unable to get pod prior to final pod termination: the reason"), UID, "the reason"),
        (
            logfmt(f"Stopping container {SANDBOX} with stop signal(15) timed out. Killing...", level="warning"),
            SANDBOX[:12],
            "Killing...",
        ),
        (runtime_json(STOP_FAILED, "the reason"), SANDBOX[:12], "the reason"),
        (klog(KILL + "\nmore" * 5000), UID, "more"),
    ],
    ids=["1.36", "1.36 as JSON", "1.36 status", "1.36 pod", "CRI-O 1.33", "Talos", "thousands of lines"],
)
def test_a_known_error_in_each_platforms_form(line, about, ending):
    [found] = read(line)
    assert found.about == [about] and found.quote.text.endswith(ending) and not found.quote.unrecognised


def test_the_prefix_of_1_36_changes_no_diagnosis(scene):
    error = KILL.replace("the reason", "failed to destroy network for sandbox")
    list(scene.samples())
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    answers = []
    for prefix in ("", "error killing terminating pod: "):
        put(scene.folder / "kubelet.log", klog(prefix + error))
        diagnosis = scene.diagnosis()
        answers.append((diagnosis["cause"], diagnosis["summary"], diagnosis["forceDelete"]))
    assert answers[0] == answers[1] and answers[0][0] == "NetworkTeardown"


def test_two_pods_with_the_same_error_in_json_are_both_told():
    lines = read(*(kubelet_json("detected running containers [a] here", uid) for uid in (UID, OTHER_UID)))
    assert [line.about for line in lines] == [[UID], [OTHER_UID]]


def test_talos_log_is_dated_by_its_json_and_read_across_a_rotation(tmp_path):
    now = int(time.time())
    ages = {"old": 3600, "before": 60, "after": 5}
    lines = {name: runtime_json(STOP_FAILED, name, format_time(now - age)) + "\n" for name, age in ages.items()}
    put(tmp_path / "cri.log.1", lines["old"] + lines["before"])
    put(tmp_path / "cri.log", lines["after"])

    def found():
        return [(line.quote.text, line.quote.at) for line in known_lines_backwards(logs.file_backwards(path))]

    path = f"{tmp_path}/cri.log"
    assert found() == [(name, format_time(now - ages[name])) for name in ("before", "after")]
    os.utime(f"{path}.1", (now - 3600, now - 3600))
    assert [text for text, _ in found()] == ["after"]


def test_what_talosctl_prints_is_read_with_its_time(scene):
    recent = kubelet_json(KILL, at=1_767_601_000)
    old = kubelet_json("mounted volumes=[data]: long ago", at=1_767_000_000)
    list(scene.samples())
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    put(scene.folder / "kubelet.log", f"192.0.2.1: {old}\n192.0.2.1: {recent}\n")
    assert [said["text"] for said in scene.diagnosis()["quotes"]] == [KILL]


def test_an_unknown_error_is_kept_masked_and_cut_at_a_spec():
    [line] = read(klog("a new step failed: token=hunter2 for &Container{Name:app,Args:[hunter2]}"))
    assert line.quote.text == "a new step failed: token=*** for [the rest could hold a secret]"
    assert (line.quote.source, line.quote.unrecognised, line.quote.incidental) == ("kubelet", True, False)


def test_an_unknown_error_of_the_kubelet_is_told_and_counts_against_safe(scene):
    diagnosis = diagnosis_with_log(scene, klog("release user namespace: password=hunter2: device busy"))
    told = "the kubelet reports: release user namespace: password=***: device busy"
    assert (diagnosis["cause"], diagnosis["forceDelete"]) == ("Unknown", "Unknown")
    assert diagnosis["summary"].endswith(told) and diagnosis["forceDeleteReason"].endswith(told)
    assert [(said["source"], said["unrecognised"]) for said in diagnosis["quotes"]] == [("kubelet", True)]


def test_other_errors_that_mention_the_pod_are_told_with_their_program(scene):
    runtime = logfmt(f"failed to release the lease of {container_id('app')}", "token=hunter2 was refused")
    diagnosis_with_log(scene, runtime, klog("it is too late", "Failed to tell the device plugin"))
    printed = in_process("why", "--from", scene.folder).out
    assert f"(runtime) failed to release the lease of {container_id('app')}: token=*** was refused" in printed
    assert "(kubelet) Failed to tell the device plugin: it is too late" in printed
    assert "Force delete: Safe" in printed


@pytest.mark.parametrize(
    "line",
    [
        klog('failed to "StartContainer" for "app": P=hunter2'),
        klog("command 'backup hunter2' exited with 1", "PreStop hook failed"),
        klog("hunter2", "Probe errored"),
        klog("rpc error: code = NotFound desc = gone", "DeleteContainer returned error"),
        klog("hunter2", "It is only told").replace("E1225", "I1225"),
        logfmt(f'ExecSync for "{SANDBOX}" failed', "hunter2"),
        logfmt(f'ContainerStatus for "{SANDBOX}" failed', "no such container: not found"),
        logfmt("an error about no container", "hunter2"),
    ],
)
def test_errors_that_quote_a_containers_commands_or_that_every_removal_brings_are_left(line):
    assert read(line) == []


def test_incidental_errors_crowd_out_no_other():
    noise = [klog(f"error {number}", "It failed") for number in range(2 * MAX_ERROR_LINES)]
    quotes = quotes_about(read(klog("an error of tomorrow"), *noise), {UID})
    assert [said.text for said in quotes] == ["It failed: error 798", "It failed: error 799", "an error of tomorrow"]


def peak_mebibytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] >> 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("filler", ["x", '"', "a b "], ids=["plain", "escapes", "words"])
@pytest.mark.parametrize(
    "form", [klog, kubelet_json, lambda text: logfmt(STOP_FAILED, text)], ids=["klog", "JSON", "logfmt"]
)
def test_a_very_long_line_takes_little_memory_and_keeps_its_reason(tmp_path, form, filler):
    line = form(f"{KILL} {filler * (200_000 // len(filler))} the end").replace("1790766762", str(int(time.time())))
    put(tmp_path / "log", f"{line}\n")
    [found], peak = peak_mebibytes(lambda: known_lines_backwards(logs.file_backwards(f"{tmp_path}/log")))
    assert found.quote.text.endswith("the end") and peak < 4


def test_a_saved_line_of_1_9_megabytes(scene):
    diagnosis, peak = peak_mebibytes(lambda: diagnosis_with_log(scene, klog(f"new {'x' * 1_900_000} the end")))
    assert diagnosis["forceDelete"] == "Unknown" and peak < 30


def test_a_saved_line_past_the_limit_is_named_and_the_next_is_read(scene):
    assert diagnosis_with_log(scene, klog("x" * 5_000_000), klog("an error of tomorrow"))["forceDelete"] == "Unknown"
    assert "kubelet.log has a line of over 2 MiB" in in_process("why", "--from", scene.folder).err


def test_a_saved_log_is_not_held_whole():
    def entries():
        yield None, klog(KILL)
        yield from ((None, f"chatter {number} {'x' * 1000}") for number in range(20_000))
        yield None, klog(KILL, uid=OTHER_UID)

    lines, peak = peak_mebibytes(lambda: known_lines(entries()))
    assert [line.about for line in lines] == [[UID], [OTHER_UID]] and peak < 8


def test_a_line_that_journald_broke_is_joined(tmp_path, monkeypatch):
    line, most = klog(f"{KILL} {'x' * 100_000} the end"), 48 << 10
    parts = ["an earlier line", *(line[start : start + most] for start in range(0, len(line), most))]
    put(tmp_path / "journal", "".join(f"2026-12-25T10:00:00+0000 node1 kubelet[8]: {part}\n" for part in parts[::-1]))
    put(tmp_path / "usr/bin/journalctl", "")
    popen, cat = subprocess.Popen, [sys.executable, "-c", f"print(open('{tmp_path}/journal').read(), end='')"]
    monkeypatch.setattr(subprocess, "Popen", lambda command, **options: popen(cat, **options))
    assert [text for _, text in logs.journal_backwards(f"{tmp_path}/")] == [line, "an earlier line"]


def test_the_kernels_log_is_not_held_whole():
    entries = ((None, f"nfs: server s{number} not responding {'x' * 900}") for number in range(10_000))
    lines, peak = peak_mebibytes(lambda: known_kernel_lines(entries))
    assert lines[-1].about == ["server s9999"] and peak < 2


@pytest.mark.parametrize("stamp", ["9999-12-31T23:59:59-23:59", "0001-01-01T00:00:00+23:59", "2026-13-45T00:00:00Z"])
def test_a_time_that_cannot_be_counts_as_unknown(stamp):
    log = io.StringIO(f"{stamp} node1 kubelet[8]: {klog(KILL)}\n{runtime_json(STOP_FAILED, 'the reason', stamp)}\n")
    assert [line.quote.at for line in known_lines(logs.saved_entries(log, pytest.fail))] == [None, None]
