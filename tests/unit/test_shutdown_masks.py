"""Why a container does not stop, from real processes that get a real SIGTERM as PID 1 of a namespace of their own."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from podthaw.explain.endings.shutdown import StopEvidence, explain_shutdown, shutdown_in_words
from podthaw.kube.pods import pod_of
from podthaw.node.stopping import read_stopping
from podthaw.node.tree import LiveTree
from tests.support.kube import TOP, until

POD = pod_of({"metadata": {"name": "web", "uid": "u"}, "spec": {"containers": [{"name": "app"}]}})
AS_PID_1 = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child")
READY = "print('ready', flush=True); time.sleep(60)"


def python(setup="pass"):
    return [sys.executable, "-ISc", f"import signal, time; {setup}; {READY}"]


@pytest.fixture(scope="module")
def sigwait(tmp_path_factory):
    program = tmp_path_factory.mktemp("programs") / "waiter"
    subprocess.run(["cc", "-o", program, TOP / "tests/programs/sigwait.c"], check=True)
    return str(program)


def shutdown_of(command, number=signal.SIGTERM, as_pid_1=True):
    if as_pid_1 and subprocess.run([*AS_PID_1, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    with subprocess.Popen([*AS_PID_1, *command] if as_pid_1 else command, stdout=subprocess.PIPE) as started:
        first = psutil.Process(started.pid)
        try:
            assert started.stdout.readline() == b"ready\n"
            first = first.children()[0] if as_pid_1 else first
            until(lambda: all(p.status() == "sleeping" for p in (first, *first.children(recursive=True))))
            time.sleep(0.03)  # a process's start is known only to the hundredth of a second
            asked_at = time.clock_gettime(time.CLOCK_BOOTTIME) - 0.01
            os.kill(first.pid, number)
            time.sleep(0.2)
            pids = sorted(process.pid for process in (first, *first.children(recursive=True)))
            return explain_shutdown(StopEvidence(POD, "app", read_stopping(LiveTree(), pids), 30, asked_at))
        finally:
            for process in (*first.children(recursive=True), first):
                with suppress(psutil.Error):
                    process.kill()
            started.kill()


@pytest.mark.parametrize(
    ("command", "reason", "words"),
    [
        (["sh", "-c", "echo ready; sleep 60; :"], "NoSignalHandler", "PID 1 (sh) of container app has no handler"),
        (["bash", "-c", "echo ready; sleep 60; :"], "NoSignalHandler", "Add a trap for SIGTERM"),
        (python(), "NoSignalHandler", "an init such as tini"),
        (python("signal.signal(15, signal.SIG_IGN)"), "SignalIgnored", "ignores SIGTERM"),
        (["sh", "-c", "trap '' TERM; echo ready; sleep 60; :"], "SignalIgnored", "ignores SIGTERM"),
        (["sh", "-c", '"$@"; :', "-", *python()], "SignalNotPassedOn", "has no handler for SIGTERM, and does not pass"),
        (["bash", "-c", 'trap exit TERM; "$@"; :', "-", *python()], "SignalNotPassedOn", "catches SIGTERM, and does"),
        (["bash", "-c", "trap exit TERM; echo ready; sleep 60; :"], "SignalNotPassedOn", "only between commands"),
        (["bash", "-c", "trap 'sleep 50' TERM; sleep 60 & echo ready; wait"], "SlowShutdown", "its shutdown is slow"),
        (python("signal.signal(15, lambda *_: time.sleep(50))"), "SlowShutdown", "or its handler does not end it"),
    ],
)
def test_what_pid_1_does_with_sigterm(command, reason, words):
    shutdown = shutdown_of(command)
    assert shutdown.reason == reason and words in " ".join(shutdown_in_words(shutdown))


def test_a_shell_that_passes_the_signal_on_is_not_blamed():
    slow = python("signal.signal(15, lambda *_: time.sleep(50))")
    shutdown = shutdown_of(["bash", "-c", "trap 'kill $child; wait' TERM; \"$@\" & child=$!; wait", "-", *slow])
    assert (shutdown.reason, shutdown.is_likely) == ("SlowShutdown", True)


@pytest.mark.parametrize(
    ("how", "reason"), [("sigwait", "SlowShutdown"), ("signalfd", "SlowShutdown"), ("block", "SignalBlocked")]
)
def test_a_program_that_waits_for_the_signal_needs_no_handler(sigwait, how, reason):
    assert shutdown_of([sigwait, how]).reason == reason


def test_a_stopped_process_is_not_its_handlers_fault():
    shutdown = shutdown_of(python("signal.signal(15, print)"), signal.SIGSTOP)
    assert (shutdown.reason, shutdown.hindrance) == ("CannotRun", "Stopped")


def test_outside_pid_1_no_handler_means_that_no_signal_has_come():
    assert shutdown_of(python(), 0, as_pid_1=False).reason is None
    ignoring = shutdown_of(python("signal.signal(15, signal.SIG_IGN)"), as_pid_1=False)
    assert ignoring.reason == "SignalIgnored" and "PID 1" not in shutdown_in_words(ignoring)[0]
