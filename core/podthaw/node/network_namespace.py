"""Runs a function in another network namespace."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_CLONE_NEWNET = 0x40000000


def in_network_namespace(path: str, function: Callable[[], T], seconds: float) -> T | None:
    """On a thread that ends there. None if the namespace cannot be entered, at an OSError, or after `seconds`."""
    import ctypes  # most sidecars never get here

    results: list[T] = []

    def run() -> None:
        with suppress(OSError), open(path, "rb") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0:
                results.append(function())

    thread = threading.Thread(target=run, name="network-namespace", daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None
