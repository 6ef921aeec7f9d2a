"""The kernel's log. /dev/kmsg gives one record for each read, and reading it takes none away from others."""

import os
import re
import select
from collections.abc import Iterator
from typing import Self

_MOST_RECORDS = 50_000
_RECORD = re.compile(rb"(?m)^[0-7],\d+,(\d{1,18}),[^;\n]*;(.*)$")  # a higher priority was written by a program


class KernelLog:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)
        self.ended = False  # only a plain file does

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def wait(self, seconds: float | None) -> bool:
        """Whether there is more to read."""
        return not self.ended and bool(self._poll.poll(None if seconds is None else 1000 * seconds))

    def records(self) -> Iterator[tuple[float, str]]:
        """Those not read yet, each with its seconds since boot. Control characters stay as the kernel escapes them."""
        for _ in range(_MOST_RECORDS):
            try:
                data = os.read(self._descriptor, 65536)
            except BrokenPipeError:  # records were overwritten meanwhile
                continue
            except BlockingIOError:
                return
            if not data:
                self.ended = True
                return
            for microseconds, text in _RECORD.findall(data):
                yield int(microseconds) / 1e6, text.replace(b"\\x5c", b"\\").decode(errors="replace")
