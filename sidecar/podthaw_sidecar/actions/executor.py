"""An executor carries out one action. `runner.executor_of` says which class each action has.

The runner takes it through these stages, and nothing changes on the node before the third:

    __init__     finds the target on the node, and may refuse by raising Impossible
    plan         says what will be done, which goes on record. A dry run ends here
    carry_out    acts
    verify       waits for the effect, once `under_way` is False

If the sidecar dies in between, the next one finds the record and calls `resume`, which does not repeat the action.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

from podthaw.api.stuck import Bystander, Evidence, Outcome
from podthaw.errors import first_line
from podthaw.kube.pods import Pod
from podthaw.node.tree import LiveTree
from podthaw.remedy.model import Remedy, RemedyTarget

TargetT = TypeVar("TargetT", bound=RemedyTarget)


class Permit(NamedTuple):
    """Permission to carry out one remedy. The remedy and the pod are as the sidecar itself found them."""

    pod_uid: str  # empty for the repair of a daemon
    pod: Pod | None  # as last seen, for an orphan
    remedy: Remedy
    evidence: Evidence
    rejected_after_a_restart: Callable[[], list[Pod]]  # asks the API which pods a restarted kubelet would kill
    bystanders: list[Bystander]
    dry_run: bool = False
    requested_by: str | None = None


class RecordedAction(NamedTuple):
    """What the StuckPod records of an action that has been started."""

    pod_uid: str
    target: str
    seconds_ago: float


class ActionResult(NamedTuple):
    outcome: Outcome
    detail: str


class Impossible(Exception):
    """The node shows that the action must not be done. Raised before anything is changed."""

    def __init__(self, reason: str, would_harm: Sequence[Bystander] = ()) -> None:
        """The reason goes into an Event in the stuck pod's namespace, so other pods are named only in `would_harm`."""
        super().__init__(reason)
        self.would_harm = list(would_harm)


class Executor(ABC):
    """One permitted action."""

    verify_seconds: float = 5

    @abstractmethod
    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        """Changes nothing, and may raise Impossible."""

    @abstractmethod
    def plan(self) -> str:
        """Completes "About to …" and "Would …", and changes nothing. It names no other pod, since it goes into an Event."""

    @abstractmethod
    def carry_out(self) -> None: ...

    def under_way(self) -> bool:
        """True while a slow action goes on after `carry_out`. It is then verified later, and holds up no other pod."""
        return False

    @abstractmethod
    def verify(self, deadline: float) -> ActionResult:
        """Waits for the effect until `deadline`, which is on the monotonic clock."""

    @classmethod
    @abstractmethod
    def resume(cls, tree: LiveTree, begun: RecordedAction) -> ActionResult:
        """Closes an action that an earlier sidecar began. There is no permit any more, so it destroys nothing."""


class SingleStep(Executor, Generic[TargetT]):
    """An action that is one step, which fails with an OSError."""

    leaves_a_trace = True  # True if `missing_effect` can tell after a restart whether the action was done

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        self.tree = tree
        self.permit = permit
        self.target = cast(TargetT, permit.remedy.target)  # each action has one type of target
        self._began = time.monotonic()
        self._done = ""
        self._error: OSError | Impossible | None = None

    @abstractmethod
    def act(self) -> str:
        """Returns what it did, as a sentence with no full stop."""

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: RecordedAction) -> str | None:
        """Says what shows that the action has not worked yet. By default, it has worked if it did not fail."""
        return None

    def carry_out(self) -> None:
        try:
            self._done = self.act()
        except (OSError, Impossible) as error:
            self._error = error

    def _effect_still_missing(self) -> str | None:
        begun = RecordedAction(self.permit.pod_uid, self.target.name, time.monotonic() - self._began)
        return self.missing_effect(self.tree, begun)

    def verify(self, deadline: float) -> ActionResult:
        if isinstance(self._error, Impossible):
            return ActionResult(Outcome.REFUSED, str(self._error))
        if self._error:
            return ActionResult(
                Outcome.FAILED, f"Could not {self.plan()}: {self._error.strerror or first_line(self._error)}."
            )
        while (missing := self._effect_still_missing()) and time.monotonic() < deadline:
            time.sleep(0.25)
        if missing:
            return ActionResult(Outcome.FAILED, f"{self._done}, but {missing}.")
        return ActionResult(Outcome.SUCCEEDED, f"{self._done}.")

    @classmethod
    def resume(cls, tree: LiveTree, begun: RecordedAction) -> ActionResult:
        if not cls.leaves_a_trace:
            return ActionResult(
                Outcome.INTERRUPTED, "The sidecar restarted midway. The next diagnosis tells whether it took effect."
            )
        if missing := cls.missing_effect(tree, begun):
            return ActionResult(Outcome.INTERRUPTED, f"The sidecar restarted midway, and {missing}.")
        return ActionResult(Outcome.SUCCEEDED, "The sidecar restarted midway; the action has taken effect.")
