"""Remembers which writes the API server refuses, for as long as it does."""

import threading
import time
from typing import NamedTuple

from podthaw.api.health import RefusedWrite
from podthaw.rules.text import clip, printable

_REMEMBERED_SECONDS = 180  # longer than any writer waits to try again
_MOST_REMEMBERED, _MOST_SHOWN = 256, 8
_PASSING_TRIES = 3  # a busy or failing server refuses anything now and then


def resource_of(path: str) -> tuple[str, str | None]:
    """The plural and the namespace in an API path."""
    parts = path.split("/")[3 if path.startswith("/api/") else 4 :]
    if len(parts) > 2 and parts[0] == "namespaces":
        return parts[2], parts[1]
    return next(iter(parts), ""), None


class _Refusal(NamedTuple):
    at: float
    code: int
    message: str
    tries: int


class Refusals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_request: dict[tuple[str, str], _Refusal] = {}

    def accepted(self, method: str, path: str) -> None:
        with self._lock:
            self._by_request.pop((method, path), None)

    def refused(self, method: str, path: str, code: int, message: str) -> None:
        # Races with a deletion are ordinary, and a refused action on a pod is told in its StuckPod.
        if code in (404, 409) or "being terminated" in message or resource_of(path)[0] == "pods":
            return
        with self._lock:
            earlier = self._by_request.pop((method, path), None)
            tries = earlier.tries + 1 if earlier else 1
            self._by_request[method, path] = _Refusal(time.monotonic(), code, clip(printable(message), 400), tries)
            if len(self._by_request) > _MOST_REMEMBERED:
                del self._by_request[next(iter(self._by_request))]

    def current(self) -> list[RefusedWrite]:
        """One for each resource and namespace, with the latest reason."""
        found: dict[tuple[str, str | None], RefusedWrite] = {}
        with self._lock:
            oldest = time.monotonic() - _REMEMBERED_SECONDS
            self._by_request = {key: refusal for key, refusal in self._by_request.items() if refusal.at > oldest}
            for (_, path), refusal in self._by_request.items():
                key = resource, namespace = resource_of(path)
                tries = refusal.tries + (found[key].count if key in found else 0)
                found[key] = RefusedWrite(resource, refusal.code, refusal.message, tries, namespace)
        lasting = [w for w in found.values() if w.count >= _PASSING_TRIES or (w.code < 500 and w.code != 429)]
        return sorted(lasting, key=lambda write: (write.resource, write.namespace or ""))[:_MOST_SHOWN]
