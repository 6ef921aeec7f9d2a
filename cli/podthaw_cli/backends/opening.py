"""Chooses the source that a command's options name."""

from podthaw.errors import UnusableInput
from podthaw_cli.backends.base import Source
from podthaw_cli.scope import Scope


def open_source(scope: Scope, for_figures: bool = False) -> Source:
    """Each is imported on use: a node may lack the Kubernetes client, which is also slow to load."""
    if scope.local and scope.recording is not None:
        raise UnusableInput("give --local or --from, not both")
    if not scope.local and scope.recording is None:
        from podthaw_cli.backends.cluster import Cluster

        return Cluster(scope)
    from podthaw_cli.backends.bundle import Local, Replay

    if scope.recording is None:
        return Local(scope)
    replay = Replay.of_file(scope.recording, scope)
    if for_figures and not replay.recording.samples:
        raise UnusableInput("saved objects hold no usage: that takes a recording, which podthaw capture makes")
    return replay
