"""The two programs that run in a visit's pod, as processes."""

import subprocess
import sys

import pytest

from podthaw_cli.visit.job import lifeline_command
from podthaw_cli.visit.lifeline import BEAT

ECHO = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()); sys.exit(3)"
FOR_GOOD = "import time; print('started', flush=True); time.sleep(60)"


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(role, *arguments):
        _, *options, script, _, _ = lifeline_command(role)
        script = script.replace(
            "\nif __name__", "\nEXEC_WAIT_SECONDS = SILENCE_SECONDS = 1.5\n_LINGER_SECONDS = 0\nif __name__"
        )
        command = [sys.executable, *options, script, role, tmp_path / "fifo", *arguments]
        pipe = subprocess.PIPE
        processes.append(subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def test_the_command_gets_its_input_without_the_beats(start):
    relay = start("relay", "5", sys.executable, "-c", ECHO)
    relay.stdin.write(b"in\0pu" + BEAT * 3)
    assert relay.stdout.read() == b"in\0pu" and relay.wait(5) == 3
    assert set(relay.stderr.read()) == set(BEAT)


@pytest.mark.parametrize("closes", [True, False])
def test_all_ends_when_the_client_goes_or_falls_silent(start, closes):
    hold = start("hold")
    relay = start("relay", "1000000", sys.executable, "-c", FOR_GOOD)
    relay.stdin.write(bytes(1_000_000))  # which the command never reads
    assert relay.stdout.readline() == b"started\n"
    if closes:
        relay.stdin.close()
    assert relay.wait(5) == 1 and hold.wait(5) == 0
    assert relay.stdout.read() == b""  # the command held this pipe too


def test_the_pod_ends_if_no_exec_comes(start):
    assert start("hold").wait(5) == 0
