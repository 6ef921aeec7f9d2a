"""Where the chain's objects come from: the API, or saved files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from podthaw.api.kinds import Kind
from podthaw.api.objects import ApiObject
from podthaw.api.pods import Pod


class Unreadable(Exception):
    """Whether it exists is not known. The message says what and why, and is empty for what merely was not saved."""


class Objects(Protocol):
    """Each method can raise Unreadable."""

    def get(self, kind: Kind, name: str, namespace: str | None = None) -> ApiObject | None: ...

    def pods_in(self, namespace: str) -> list[Pod]: ...

    def plugins_on(self, node: str) -> list[Pod]:
        """The node's pods that mount a plugin's folder."""

    def remaining(self, resource: str, group: str, namespace: str) -> list[ApiObject]:
        """Some objects of a resource, by metadata alone."""


def is_plugin(pod: Pod) -> bool:
    """Only a DaemonSet's pod counts, since a next step can say to delete it."""
    return (pod.workload or "").startswith("DaemonSet/") and any(volume.host_path for volume in pod.spec.volumes)


@contextmanager
def noting(unasked: list[str]) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        if str(error) and str(error) not in unasked:
            unasked.append(str(error))
