"""Chooses the source that a command's options name."""

from podthaw.errors import UnusableInput
from podthaw_cli.scope import Scope
from podthaw_cli.sources.source import Source


def open_source(scope: Scope) -> Source:
    """Each is imported on use: a node may lack the Kubernetes client, which is also slow to load."""
    if scope.local and scope.recording is not None:
        raise UnusableInput("give --local or --from, not both")
    if not scope.local and scope.recording is None:
        from podthaw_cli.sources.cluster import Cluster

        return Cluster(scope)
    from podthaw_cli.sources.replay import Local, Replay

    return Replay.of_file(scope.recording, scope) if scope.recording is not None else Local(scope)
