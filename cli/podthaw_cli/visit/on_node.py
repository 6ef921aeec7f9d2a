"""What a visit runs on the node: a capture, whose recording goes to stdout as a .tar.gz.

This module and all that it imports are streamed to a stock Python. So they may use only the standard library,
`payload.LIBRARIES`, and the parts of msgspec and psutil that their stand-ins have.
"""

import os
import select
import signal
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import NoReturn

import msgspec

from podthaw.api.record import POD_UID_VARIABLE
from podthaw.bundle.capture import pack_samples, record_node
from podthaw.errors import UnusableInput, first_line
from podthaw.kube.pods import Pod
from podthaw.node.discovery import CGROUP_ROOT, pod_in_path
from podthaw.node.threads import pod_of_process
from podthaw.node.tree import LiveTree

FAILURE = "podthaw-failure: "  # begins the one line that takes the place of a recording
MAX_ANSWER_BYTES = 32 << 20
_STDOUT = 1
_BLOCK = 512
_NAME_BYTES = 100


class VisitRequest(msgspec.Struct):
    samples: int = 2
    interval: float = 1.5
    pods: list[Pod] = []  # of the node, as the API has them: the check of the disks needs their limits
    root: str = "/"


class _WithoutPod(LiveTree):
    """Hides one pod's cgroups."""

    def __init__(self, root: str, uid: str | None) -> None:
        super().__init__(root)
        self._uid = uid

    def subdirs(self, path: str) -> list[str] | None:
        names = super().subdirs(path)
        if not (names and self._uid and path.startswith(CGROUP_ROOT)):
            return names
        return [name for name in names if "pod" not in name or pod_in_path(f"{path}/{name}") != self._uid]


def _tar_member(name: bytes, kind: bytes, data: bytes) -> bytes:
    """A header in GNU's format, and the data. With tarfile, the 12,000 files of a full node take 0.7 s more CPU."""
    fields = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (0o755, 0, 0, len(data), 0)  # mode, user, group, size and time
    before = name[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0") + fields
    after = kind + bytes(_NAME_BYTES) + b"ustar  \0"
    checksum = b"%06o\0 " % sum(before + b" " * 8 + after)
    return (before + checksum + after).ljust(_BLOCK, b"\0") + data + bytes(-len(data) % _BLOCK)


def _tar(entries: Mapping[str, bytes | None]) -> Iterator[bytes]:
    for path, data in entries.items():
        name = path.encode(errors="surrogateescape")
        if len(name) > _NAME_BYTES:
            yield _tar_member(b"././@LongLink", b"L", name + b"\0")
        yield _tar_member(name, b"5" if data is None else b"0", data or b"")
    yield bytes(2 * _BLOCK)


def _record(request: VisitRequest) -> bytes:
    own_pod = os.environ.get(POD_UID_VARIABLE) or pod_of_process(LiveTree(request.root), os.getpid())
    samples = record_node(_WithoutPod(request.root, own_pod), request.samples, request.interval, request.pods)
    gzip = zlib.compressobj(3, wbits=31)
    answer = b"".join(map(gzip.compress, _tar(pack_samples(samples)))) + gzip.flush()
    if len(answer) > MAX_ANSWER_BYTES:
        raise UnusableInput(f"the recording is larger than {MAX_ANSWER_BYTES >> 20} MiB: take fewer samples")
    return answer


def _answer(request: bytes) -> bytes:
    try:
        return _record(msgspec.json.decode(request, type=VisitRequest))
    except UnusableInput as error:
        return _failure(str(error))
    except Exception as error:
        return _failure(f"the collector failed with {type(error).__name__}: {first_line(error)}")


def _failure(why: str) -> bytes:
    return f"{FAILURE}{why}\n".encode(errors="replace")


def _exit(to_parent: int) -> NoReturn:
    """A thread that is stuck in the kernel would keep the descriptors open, and the runtime waits for them to close."""
    os.closerange(0, to_parent + 1)
    os._exit(0)


def _exit_when_closed(to_parent: int) -> NoReturn:
    poll = select.poll()
    for output in (_STDOUT, to_parent):
        poll.register(output, 0)  # an error or a hang-up is reported unasked
    poll.poll()
    _exit(to_parent)


def _work(request: bytes, to_parent: int) -> NoReturn:
    try:
        threading.Thread(target=_exit_when_closed, args=(to_parent,), daemon=True).start()
        sys.stdout.buffer.write(_answer(request))
        sys.stdout.buffer.flush()
    finally:
        _exit(to_parent)


def main(request: bytes) -> NoReturn:
    """A process with a thread that is stuck in the kernel cannot end. So a child does the reading, and this one ends
    once the child has closed its pipe. The loader has set an alarm for the deadline."""
    seconds = signal.alarm(0)
    from_child, to_parent = os.pipe()
    if os.fork() == 0:
        signal.alarm(seconds + 1)
        os.close(from_child)
        _work(request, to_parent)
    os.close(to_parent)
    if not select.select([from_child], [], [], seconds)[0]:
        signal.alarm(1)  # stdout may be full
        os.write(_STDOUT, _failure("the collector ran out of time: the node may be starved of CPU or disk I/O"))
    os._exit(0)
