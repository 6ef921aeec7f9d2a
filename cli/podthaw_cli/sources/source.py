"""What the commands read from: the cluster, this machine or a recording."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from podthaw.api.history import HistorySpec
from podthaw.api.pods import Pod
from podthaw.api.stuck import StuckPod
from podthaw.api.usage import NodeUsage, PodSnapshot, PodUsage
from podthaw.rules.chain.objects import Objects
from podthaw.rules.history.placements import Leak
from podthaw_cli.scope import Scope
from podthaw_cli.sources.past import Answers


class Source(Protocol):
    notices: list[str]  # what the user should know about the answers so far; a caller that repeats clears them
    where: str  # completes "No pods ..."
    namespace: str | None  # None for all
    is_saved: bool
    is_team: bool  # the user may not read StuckPods, and is given no step that takes an administrator. Set by stuck()
    listed_pods: list[Pod] | None  # in scope and in any phase, as of the last usages(); None if a recording has none
    unread: Sequence[str]  # why pods may be missing from a recording

    @property
    def home(self) -> str:
        """podthaw's own namespace."""

    def explaining(self) -> AbstractContextManager[None]:
        """Turns a failure to read into one line that says what to do."""

    def about(self, scope: Scope) -> "Source":
        """The same cluster or recording, with another selection."""

    def has_pod(self, full_name: str) -> bool:
        """Whether it takes this NAMESPACE/NAME for a pod's name, as only a recording does."""

    def now(self) -> float | None: ...

    def usages(self) -> list[PodUsage]: ...

    def finished(self, since: float) -> list[PodUsage]:
        """One for each pod that ran, has ended since then, and is still there."""

    def unsampled(self) -> list[PodUsage]:
        """One for each pod that runs by its status, and that usages() leaves out."""

    def leaks(self, answers: Answers) -> list[Leak]:
        """Those that may be of the namespace in scope, whether or not stuck() may show them."""

    def past(self, spec: HistorySpec) -> Answers:
        """Raises NoHistory where there is none to ask for."""

    def nodes(self) -> list[NodeUsage]:
        """Those in scope, as far as the user may read them."""

    def stuck(self) -> list[StuckPod]: ...

    def harm_done_to(self, pod: Pod) -> list[str]:
        """What another pod's remedy has done to this one, and how it recovers, for as long as the Events last."""

    def objects(self) -> Objects: ...

    def terminating_namespaces(self) -> list[str]: ...

    def snapshots(self, moved: bool = False) -> list[PodSnapshot]: ...

    def oom_killed(self, since: float | None = None) -> list[tuple[str | None, str]]:
        """Namespace and name of the pods whose own status tells of an OOM kill."""
