"""What `inspect` says of real processes that are not on the CPU."""

import os
import re
import sys

import pytest

from tests.support.inspecting import PROGRAMS, local_pod
from tests.support.kube import until

ADDRESS, PID = r"127\.0\.0\.1:\d+", r"\(PID \d+\)"
CASES = {
    "flock": ("Blocked", rf"waits for a lock on /\S+/lock that holder {PID} holds"),
    "lockf": ("Blocked", rf"waits for a lock on /\S+/lock that holder {PID} holds"),
    "recv": ("Waiting", rf"waits for data from {ADDRESS}, which is database {PID}\. The kernel cannot tell"),
    "recv_with_timeout": ("Waiting", rf"waits for data from {ADDRESS}, which is database"),
    "send": ("Blocked", rf"waits for {ADDRESS}, which is database {PID} to read what it has sent"),
    "accept": ("Idle", r"waits for clients on TCP port \d+$"),
    "event_loop": ("Idle", r"waits for clients on TCP port \d+$"),
    "full_pipe": ("Blocked", rf"waits for reader {PID} to empty a full pipe"),
    "sendfile_to_pipe": ("Blocked", rf"waits for reader {PID} to empty a full pipe"),
    "sendfile_to_socket": ("Blocked", rf"waits for {ADDRESS}, which is database {PID} to read what it has sent"),
    "splice_from_socket": ("Waiting", rf"waits for data from {ADDRESS}, which is database"),
    "splice_from_pipe": ("Idle", rf"waits for a pipe that writer {PID} writes to"),
    "tee_to_pipe": ("Blocked", rf"waits for reader {PID} to empty a full pipe"),
    "child": ("Idle", rf"worker {PID} waits for a timer"),
    "python_locks": ("Deadlocked", r"unless it is meant .* 2 threads of \S+ .* a futex that no thread is left to wake"),
    "mutexes": ("Deadlocked", r"^deadlocked: .*a mutex that thread \d+ .*, and thread \d+ .*a mutex that thread"),
    "one_future": ("Idle", r"^idle or blocked, which look the same here: .* a futex that never woke"),
}


@pytest.fixture(autouse=True)
def without_perf(monkeypatch):
    monkeypatch.setattr("podthaw_sidecar.inspect.tools.shutil.which", lambda *_, **__: None)


def at_rest(pod):
    def used():
        return [(process.pid, process.num_ctx_switches(), process.status()) for process in pod.processes]

    seen = []
    until(lambda: seen.append(used()) or (seen[-3:] == [seen[-1]] * 3 and seen[-1][0][2] == "sleeping"))


SLOW = ("sendfile_to_socket", "splice_from_pipe", "tee_to_pipe")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] if case in SLOW else []) for case in CASES]
)
def test_a_wait_is_named(case, tmp_path):
    if case.endswith("_socket") and os.geteuid() != 0:
        pytest.skip("only root can read a kernel stack")
    with local_pod(
        tmp_path, sys.executable, PROGRAMS / "waits.py", case, *[tmp_path / "lock"] * ("lock" in case[:5])
    ) as pod:
        at_rest(pod)
        status = pod.inspect()
    activity, words = CASES[case]
    assert status.activity == activity and re.search(words, status.verdict), status.verdict
    assert case != "child" or any("its child worker" in wait.waits_for for wait in status.profile.thread_waits)


def test_a_lock_whose_taker_has_ended_is_traced_to_the_process_that_has_the_file(tmp_path):
    script = f"(exec 9>{tmp_path}/lock; flock 9; touch {tmp_path}/taken; exec sleep 600) & until [ -e {tmp_path}/taken ]; do :; done; exec flock {tmp_path}/lock true"
    with local_pod(tmp_path, "sh", "-c", script) as pod:
        at_rest(pod)
        assert re.search(rf"^blocked: flock {PID} waits for a lock .* that sleep {PID} holds", pod.inspect().verdict)
