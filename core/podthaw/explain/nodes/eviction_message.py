"""Parses the message that the kubelet gives a pod which it evicts, or ends for the node's shutdown."""

import re

from podthaw.api.ending import Eviction
from podthaw.kube.pod_spec import is_in_bytes, parse_quantity

_QUANTITY = r"(\d{1,20}(?:\.\d{1,9})?[A-Za-z]{0,2})"

# The node was low on resource: ephemeral-storage. Threshold quantity: 2Gi, available: 1843Mi. Container app was using
# 64Ki, request is 0, has larger consumption of ephemeral-storage.
LOW_ON = re.compile(r"The node was low on resource: \[?([\w-]{1,40})")
THRESHOLD = re.compile(rf"Threshold quantity: {_QUANTITY}, available: {_QUANTITY}")
# Before 1.26: Container app was using 64Ki, which exceeds its request of 0.
USE = re.compile(
    rf"(Container|Pod) (\S{{1,253}}) was using {_QUANTITY}, (?:request is|which exceeds its request of) {_QUANTITY}"
)
# Pod was rejected: The node had condition: [DiskPressure].
HAD_CONDITION = re.compile(r"The node had condition: \[?(\w{1,40})")
# Usage of EmptyDir volume "cache" exceeds the limit "500Mi".
EMPTY_DIR = re.compile(rf'Usage of EmptyDir volume "([^"]{{1,253}})" exceeds the limit "{_QUANTITY}"')
# Container app exceeded its local ephemeral storage limit "1Gi".
CONTAINER_LIMIT = re.compile(rf'Container (\S{{1,253}}) exceeded its local ephemeral storage limit "{_QUANTITY}"')
# Pod ephemeral local storage usage exceeds the total limit of containers 1Gi.
POD_LIMIT = re.compile(rf"ephemeral local storage usage exceeds the total limit of containers {_QUANTITY}")

# Terminated: Pod was terminated in response to imminent node shutdown.
# NodeShutdown: Pod was rejected as the node is shutting down.
# Before 1.22, Shutdown: Node is shutting, evicting pods
SHUTDOWN_REASONS = ("Shutdown", "NodeShutdown")
SHUTDOWN_WORDS = ("node shutdown", "node is shutting")

_STORAGE = "ephemeral-storage"
_MAX_BYTES = 1 << 62


def _bytes(quantity: str) -> int | None:
    amount = parse_quantity(quantity)
    return round(amount) if amount is not None and amount < _MAX_BYTES else None


def eviction_of(message: str) -> Eviction | None:
    """The facts of the message, and none of its text. None for a message of another form."""
    if match := EMPTY_DIR.search(message):
        return Eviction(_STORAGE, volume=match[1], limit_bytes=_bytes(match[2]))
    if match := CONTAINER_LIMIT.search(message):
        return Eviction(_STORAGE, container=match[1], limit_bytes=_bytes(match[2]))
    if match := POD_LIMIT.search(message):
        return Eviction(_STORAGE, limit_bytes=_bytes(match[1]))
    low_on = LOW_ON.search(message)
    if low_on is None:
        return None
    eviction = Eviction(low_on[1])
    if not is_in_bytes(low_on[1]):  # PIDs or inodes
        return eviction
    if match := THRESHOLD.search(message):
        eviction.threshold_bytes = _bytes(match[1])
        eviction.available_bytes = _bytes(match[2])
    if uses := USE.findall(message):
        kind, name, used, request = max(uses, key=lambda use: _bytes(use[2]) or 0)
        eviction.container = name if kind == "Container" else None
        eviction.used_bytes = _bytes(used)
        eviction.request_bytes = _bytes(request)
    return eviction
