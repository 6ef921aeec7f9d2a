"""What the commands read from: the cluster, this machine or a recording."""

from typing import Protocol

from podthaw.api.stuck import StuckPod
from podthaw.api.usage import PodSnapshot, PodUsage


class Source(Protocol):
    notices: list[str]  # what the user should know about the answers so far; a caller that repeats clears them
    where: str  # completes "No pods ..."

    def now(self) -> float | None: ...

    def usages(self) -> list[PodUsage]: ...

    def stuck(self) -> list[StuckPod]: ...

    def snapshots(self) -> list[PodSnapshot]: ...

    def oom_killed(self) -> list[tuple[str | None, str]]:
        """Namespace and name of the pods whose own status tells of an OOM kill."""
