"""Holds Ctrl-C, SIGTERM and SIGHUP back until every visit has removed its Job.

Python raises KeyboardInterrupt only in the main thread, and at any line, also in the middle of a clean-up. So the
signals are only noted here, and each visit looks for them between its steps.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.1  # how often a waiting visit looks
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_received: list[int] = []


def _note(number: int, frame: object) -> None:
    _received.append(number)


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Acts on a signal only at the end of the block. For visits in threads, put it around them in the main thread."""
    if threading.current_thread() is not threading.main_thread() or _note in map(signal.getsignal, _SIGNALS):
        yield
        return
    heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores SIGHUP
    earlier = {number: signal.signal(number, _note) for number in heeded}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if _received:
            first = _received[0]
            _received.clear()
            raise KeyboardInterrupt if first == signal.SIGINT else SystemExit(128 + first)


def raise_if_interrupted() -> None:
    if _received:
        raise KeyboardInterrupt


def is_interrupted_twice() -> bool:
    return len(_received) > 1
