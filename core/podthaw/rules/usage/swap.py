"""How far swap puts off an OOM kill."""

from podthaw.rules.samples import PodSample
from podthaw.rules.usage.node import Surroundings


def swap_room(sample: PodSample, container_id: str | None, node: Surroundings) -> int:
    """How much more of a container, or with None of the pod, can go to swap. Swap that is unknown counts as none.

    The kubelet limits only the containers' swap, so for the pod it is its largest container that decides.
    """
    if container_id:
        own = sample.containers[container_id]
    else:
        own = max(sample.containers.values(), key=lambda c: c.swappable_bytes, default=sample.pod)
    if own.swap_room_bytes is None:
        return 0
    bounds = (own.swap_room_bytes, sample.pod.swap_room_bytes, node.swap_free_bytes)
    return min(bound for bound in bounds if bound is not None)
