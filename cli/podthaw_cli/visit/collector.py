"""The call that makes a stock Python record its node, and the recording in its answer.

    collector    the command and its stdin. The command is `python3 -c` with a loader of a few lines
    payload      that stdin: the sidecar's readers, as they are installed here
    importer     imports them from memory on the node
    on_node      runs them, and writes the recording to stdout

The collector writes no file. It ends at its deadline, or as soon as its stdout is closed.
"""

import io
import math
import sys
from typing import NamedTuple

import msgspec

from podthaw.bundle import archive
from podthaw.bundle.checks import CHECKS_SECONDS
from podthaw.bundle.recording import Recording, unpack_recording
from podthaw.errors import UnusableInput
from podthaw.masking import mask
from podthaw.text import printable
from podthaw_cli.visit import payload
from podthaw_cli.visit.on_node import FAILURE
from podthaw_cli.visit.on_node import VisitRequest as VisitRequest

# The same minor version as ours can run our bytecode.
DEFAULT_IMAGE = f"docker.io/library/python:3.{sys.version_info.minor}-slim"

_SETUP_SECONDS = 60  # to start, to survey the disks, to wait out a hang and to send the answer, on a starved node
_SAMPLE_SECONDS = 20
_GZIP = b"\x1f\x8b"
# Its arguments are the length of stdin, which not every exec protocol can close, and the deadline. It must parse on any
# Python 3. The default action of SIGALRM ends the process whatever its threads wait for.
_LOADER = f"""\
import marshal, sys, _signal
size, seconds = map(int, sys.argv[1:])
_signal.alarm(seconds)
try:
    if sys.version_info < (3, 11):
        sys.exit(print("{FAILURE}the image has Python %d.%d, and a visit needs 3.11 or later: name another with --visit-image" % sys.version_info[:2]))
    data = sys.stdin.buffer.read(size)
    if len(data) < size:
        sys.exit(print("{FAILURE}the collector did not arrive whole: try again"))
    payload = marshal.loads(data)
    exec(payload["importer"])
    start(payload)
except Exception as error:
    print("{FAILURE}the image's Python %d.%d cannot run the collector (%r): name another with --visit-image" % (*sys.version_info[:2], error))
"""


class Call(NamedTuple):
    command: list[str]
    stdin: bytes
    seconds: float  # after which the command ends by itself


def collector_call(request: VisitRequest) -> Call:
    stdin = payload.pack(msgspec.json.encode(request))
    seconds = math.ceil(_SETUP_SECONDS + request.samples * (_SAMPLE_SECONDS + request.interval) + CHECKS_SECONDS)
    # Isolated from the image's environment and site-packages, with no bytecode written, and UTF-8 in any locale.
    command = ["python3", "-I", "-S", "-B", "-X", "utf8", "-c", _LOADER, str(len(stdin)), str(seconds)]
    return Call(command, stdin, seconds)


def recording_of(stdout: bytes, node: str) -> Recording:
    """Only the node's samples and checks. A node has no say about the API's objects, so any others are dropped."""
    if not stdout.startswith(_GZIP):
        line = printable(mask(stdout[:2000].decode(errors="replace").strip().partition("\n")[0], 400))
        if line.startswith(FAILURE):
            raise UnusableInput(f"the visit to {node} failed: {line.removeprefix(FAILURE)}")
        if line:
            raise UnusableInput(f"the visit to {node} answered {line!r} in place of a recording: check --visit-image")
        raise UnusableInput(f"the visit to {node} ended with no answer, as when it runs out of time or memory")
    source = f"the answer from {node}"
    samples = unpack_recording(archive.read_tar(io.BytesIO(stdout), source), source).samples
    if not samples:
        raise UnusableInput(f"{source} has no samples: check --visit-image")
    return Recording(samples)
