"""Reads the objects around a stuck pod from the API, as far as the reader's rights go."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import msgspec

from podthaw.api.kinds import POD, Kind
from podthaw.api.objects import ApiObject, DryRun, object_of
from podthaw.api.pods import Pod, pod_of
from podthaw.kube.client import ApiError, Client
from podthaw.kube.dry_run import dry_run
from podthaw.rules.chain.objects import Unreadable, is_plugin

T = TypeVar("T")

_SHARED_SECONDS = 15  # a crowd of stuck pods asks for the same namespace and the same node
_MOST_REMAINING = 20
_SLOW_SECONDS, _PATIENCE_SECONDS = 1, 20  # for one dry run, and for all the slow ones


class _Resource(Kind):
    """A kind whose plural is given, since only discovery knows a custom one's."""

    @property
    def plural(self) -> str:
        return self.name


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status in (0, 401):
            raise
        raise Unreadable(f"{what}: {'access denied' if error.status == 403 else f'HTTP {error.status}'}") from error
    except msgspec.ValidationError as error:
        raise Unreadable(f"{what}: {error}") from error


class LiveObjects:
    """For one thread."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._answers: dict[Hashable, Any] = {}
        self._expires_at = self._dry_run_seconds = 0.0

    def _shared(self, key: Hashable, read: Callable[[], T]) -> T:
        if time.monotonic() > self._expires_at:
            self._answers, self._expires_at = {}, time.monotonic() + _SHARED_SECONDS
        if key not in self._answers:
            self._answers[key] = read()
        answer: T = self._answers[key]
        return answer

    def get(self, kind: Kind, name: str, namespace: str | None = None) -> ApiObject | None:
        def read() -> ApiObject | None:
            document = self._client.get(kind, name, namespace)
            return None if document is None else object_of(document, kind.name)

        with _reading(f"the {kind.name} {name}"):
            return self._shared((kind, name, namespace), read)

    def pods_in(self, namespace: str) -> list[Pod]:
        with _reading(f"the pods of {namespace}"):
            return list(map(pod_of, self._client.items(POD, namespace)))

    def plugins_on(self, node: str) -> list[Pod]:
        # From the API server's cache, which has an index by node. Its store has none.
        documents = self._client.items(POD, fieldSelector=f"spec.nodeName={node}", resourceVersion="0", limit=None)
        with _reading(f"the pods on {node}"):
            return self._shared(node, lambda: list(filter(is_plugin, map(pod_of, documents))))

    def dry_run(self, pod: Pod) -> DryRun:
        """A webhook that hangs would otherwise cost its timeout for each pod."""
        if self._dry_run_seconds > _PATIENCE_SECONDS:
            raise Unreadable("admission, which was slow to answer for other pods")
        began = time.monotonic()
        try:
            return self._shared(("dry run", pod.metadata.uid), lambda: dry_run(self._client, pod))
        finally:
            if (seconds := time.monotonic() - began) > _SLOW_SECONDS:
                self._dry_run_seconds += seconds

    def remaining(self, resource: str, group: str, namespace: str) -> list[ApiObject]:
        with _reading(f"the {resource} of {namespace}"):
            version = (
                self._client.request("GET", f"/apis/{group}")["preferredVersion"]["groupVersion"] if group else "v1"
            )
            served = self._client.request("GET", f"/apis/{version}" if group else "/api/v1")["resources"]
            kind = next((entry["kind"] for entry in served if entry["name"] == resource), resource)
            documents = self._client.items(_Resource(version, resource), namespace, True, limit=_MOST_REMAINING)
            return [object_of({"metadata": d["metadata"]}, kind) for d in islice(documents, _MOST_REMAINING)]
