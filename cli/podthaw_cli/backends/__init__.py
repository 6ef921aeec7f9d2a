"""Where the commands read from: the cluster, this machine or a recording. `base.Backend` is what each offers."""

from typing import TYPE_CHECKING

from podthaw.errors import UnusableInput
from podthaw_cli.scope import Scope

if TYPE_CHECKING:
    from podthaw_cli.backends.base import Backend

NO_USAGE = "saved objects hold no usage: that takes a recording, which podthaw capture makes"
_CUT_WITHOUT_USAGE = (
    "the recording was cut where no sidecar measured its pods, so it holds no usage: capture takes --visit"
)


def open_backend(scope: Scope, for_figures: bool = False) -> "Backend":
    """The backend that the options name. `for_figures` refuses a recording that holds only saved objects.

    Each backend is imported on use: a node may lack the Kubernetes client, which is also slow to load.
    """
    if scope.local and scope.recording is not None:
        raise UnusableInput("give --local or --from, not both")
    if scope.visit:
        from podthaw_cli.backends.visit import VisitingCluster

        return VisitingCluster(scope)
    if not scope.local and scope.recording is None:
        from podthaw_cli.backends.cluster import Cluster

        return Cluster(scope)
    from podthaw_cli.backends.bundle import Local, Replay

    if scope.recording is None:
        return Local(scope)
    replay = Replay.of_file(scope.recording, scope)
    if answers := replay.recording.answers:
        from podthaw_cli.backends.answers import AnsweredReplay

        replay = AnsweredReplay(replay.recording, scope)
    if for_figures and not (replay.recording.samples or (answers and answers.usages)):
        raise UnusableInput(_CUT_WITHOUT_USAGE if answers else NO_USAGE)
    return replay
