"""Records the node for a HistoryRequest that asks for a capture, which needs neither the kubelet nor the runtime.

It runs the same `podthaw capture -` that `kubectl exec` would, in a child, so the samples never swell the sidecar.
"""

import base64
import logging
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from podthaw.api.history import MAX_CAPTURE_BYTES, MAX_CAPTURE_SECONDS, AnswerStatus, CaptureSpec, HistoryRequest
from podthaw.kube.client import ApiError
from podthaw.kube.watch import start_thread
from podthaw.masking import mask
from podthaw.text import format_bytes
from podthaw_sidecar.context import SidecarContext

log = logging.getLogger(__name__)

_PART_BYTES = 512 << 10  # etcd takes 1.5 MB
_TIMEOUT_SECONDS = 200  # the operator deletes the request after 240

# Takes the part's number and how many parts there are. It returns False if that part exists already.
WriteAnswer = Callable[[int, int, AnswerStatus], bool]


def _record(root: str, spec: CaptureSpec) -> bytes:
    """The recording as a .tar.gz. Raises an OSError that says why there is none."""
    options = [f"--root={root}", f"--samples={spec.samples}", f"--interval={spec.interval_milliseconds / 1000}"]
    command = [str(Path(sys.executable).with_name("podthaw")), "capture", "-", *options]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        assert child.stdout and child.stderr
        deadline = threading.Timer(_TIMEOUT_SECONDS, child.kill)
        deadline.daemon = True
        deadline.start()
        packed = child.stdout.read(MAX_CAPTURE_BYTES + 1)
        if len(packed) > MAX_CAPTURE_BYTES:
            child.kill()
        errors = child.stderr.read()
        deadline.cancel()
    if len(packed) > MAX_CAPTURE_BYTES:
        raise OSError(f"the recording is larger than {format_bytes(MAX_CAPTURE_BYTES)}: take fewer samples")
    if child.returncode < 0:
        raise OSError(f"the recording was killed, for lack of memory or after {_TIMEOUT_SECONDS} s: take fewer samples")
    if child.returncode:
        raise OSError(mask(errors.decode(errors="replace")).strip().rpartition("\n")[2][:300])
    return packed


class Captures:
    """One at a time, in a thread of its own, so that the history is still answered."""

    def __init__(self, context: SidecarContext) -> None:
        self._context = context
        self._busy = threading.Lock()

    def begin(self, request: HistoryRequest, write: WriteAnswer) -> None:
        spec = request.spec.capture
        assert spec is not None
        if (spec.samples - 1) * spec.interval_milliseconds > 1000 * MAX_CAPTURE_SECONDS:
            problem = f"the samples may span at most {MAX_CAPTURE_SECONDS} s: take fewer"
        elif not self._busy.acquire(blocking=False):
            problem = "another capture of this node is under way: try again in a moment"
        else:
            start_thread("capture", partial(self._run, spec, write))
            return
        write(1, 1, AnswerStatus(problem=problem))

    def _run(self, spec: CaptureSpec, write: WriteAnswer) -> None:
        try:
            if not write(0, 0, AnswerStatus()):  # the recording may be what killed the last sidecar
                write(1, 1, AnswerStatus(problem="its sidecar restarted midway: try again, with fewer samples"))
                return
            try:
                packed = _record(self._context.sampler.tree.prefix, spec)
            except OSError as error:
                write(1, 1, AnswerStatus(problem=str(error)))
                return
            starts = range(0, len(packed), _PART_BYTES)
            for number, start in enumerate(starts, 1):
                write(number, len(starts), AnswerStatus(base64.b64encode(packed[start : start + _PART_BYTES]).decode()))
        except ApiError as error:
            log.warning("Cannot send a capture: %s", error)
        finally:
            self._busy.release()
