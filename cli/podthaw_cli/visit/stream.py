"""Runs a command in the pod of a visit with `kubectl exec`, whose output, unlike attach's, reaches no log.

This is the client's end of the lifeline: see lifeline.py.
"""

import subprocess
import threading
import time
from contextlib import suppress
from io import FileIO

from podthaw.masking import mask
from podthaw.text import clip
from podthaw_cli.backends.installation import kubectl_command
from podthaw_cli.scope import Scope
from podthaw_cli.visit.collector import Call
from podthaw_cli.visit.interrupts import POLL_SECONDS, raise_if_interrupted
from podthaw_cli.visit.job import CONTAINER, VisitJob, lifeline_command
from podthaw_cli.visit.lifeline import BEAT, SILENCE_SECONDS
from podthaw_cli.visit.on_node import MAX_ANSWER_BYTES
from podthaw_cli.visit.preflight import CannotVisit

_KILLED = 137
_CHECK_EXEC = "Check that kubectl exec works for pods of this node"


class _Output(threading.Thread):
    """Reads a pipe to its end."""

    def __init__(self, pipe: FileIO) -> None:
        super().__init__(daemon=True)
        self._pipe = pipe
        self.data = bytearray()
        self.heard_at = time.monotonic()
        self.start()

    def run(self) -> None:
        with self._pipe:
            while chunk := self._pipe.read(1 << 16):
                self.data += chunk
                self.heard_at = time.monotonic()


def _feed(pipe: FileIO, data: bytes) -> None:
    with suppress(OSError), pipe:  # until kubectl has ended
        unsent = memoryview(data)
        while unsent:
            unsent = unsent[pipe.write(unsent) :]
        while True:
            pipe.write(BEAT)
            time.sleep(1)


def _explain_exit(status: int, stderr: bytes) -> str:
    lines = mask(stderr.replace(BEAT, b"").decode(errors="replace")).strip().splitlines()
    lines = [line for line in lines if not line.startswith("command terminated with exit code")]  # kubectl's own
    detail = clip(lines[-1], 400).rstrip(".") if lines else f"exit code {status}"
    if status == _KILLED:
        return "the collector was killed: it ran out of memory, or its pod was evicted or deleted. Try again"
    if BEAT not in stderr:
        return f"exec into its pod failed ({detail}). {_CHECK_EXEC}"
    return f"the collector did not finish ({detail})"


def run_in_pod(scope: Scope, job: VisitJob, pod: str, call: Call) -> bytes:
    remote = [*lifeline_command("relay"), str(len(call.stdin)), *call.command]
    command = kubectl_command(scope, "exec", "-i", "-n", job.namespace, pod, "-c", CONTAINER, "--", *remote)
    pipe = subprocess.PIPE
    try:
        kubectl = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise CannotVisit(job, f"kubectl does not start ({error.strerror})") from error
    try:
        assert isinstance(kubectl.stdout, FileIO) and isinstance(kubectl.stderr, FileIO)
        stdout = _Output(kubectl.stdout)
        stderr = _Output(kubectl.stderr)
        threading.Thread(target=_feed, args=(kubectl.stdin, call.stdin), daemon=True).start()
        deadline = time.monotonic() + SILENCE_SECONDS + call.seconds
        while kubectl.poll() is None or stdout.is_alive() or stderr.is_alive():
            raise_if_interrupted()
            if time.monotonic() - max(stdout.heard_at, stderr.heard_at) > SILENCE_SECONDS:
                what = "the connection to its pod was lost" if BEAT in stderr.data else "exec into its pod hangs"
                raise CannotVisit(job, f"{what}, with no answer in {SILENCE_SECONDS} s. {_CHECK_EXEC}")
            if max(len(stdout.data), len(stderr.data)) > MAX_ANSWER_BYTES:
                raise CannotVisit(job, f"its pod sends more than {MAX_ANSWER_BYTES >> 20} MiB: check --visit-image")
            if time.monotonic() > deadline:
                raise CannotVisit(job, f"the collector did not finish in {call.seconds:.0f} s")
            time.sleep(POLL_SECONDS)
    finally:
        kubectl.kill()
        kubectl.wait()
    raise_if_interrupted()  # Ctrl-C also ends kubectl, which is then no error
    if kubectl.returncode:
        raise CannotVisit(job, _explain_exit(kubectl.returncode, bytes(stderr.data)))
    return bytes(stdout.data)
