"""Tells since when the kubelet has been alive, from renewals of its Lease as this process sees them."""

from podthaw.api.kinds import LEASE
from podthaw.kube.client import Client
from podthaw_sidecar.sampling.sampler import clock

POLL_SECONDS = 3
_SILENCE_SECONDS = 16  # the kubelet renews every 10 s


class KubeletWatch:
    def __init__(self, client: Client, node: str) -> None:
        self._client, self._node = client, node
        self._renewal: str | None = None
        self._polled_at = self._renewed_at = float("-inf")
        self._alive_since = 0.0

    def poll(self) -> None:
        lease, now = self._client.get(LEASE, self._node, "kube-node-lease"), clock()
        renewal = lease and lease["spec"].get("renewTime")
        # After a gap in the polls, a new renewal could be of any age.
        if renewal != self._renewal and renewal and now - self._polled_at < 2 * POLL_SECONDS:
            if now - self._renewed_at > _SILENCE_SECONDS:
                self._alive_since = now
            self._renewed_at = now
        self._renewal, self._polled_at = renewal or None, now

    def waited_seconds(self, deletion_seen: float | None) -> int:
        """How long the kubelet is proven to have lived since the deletion: up to its last renewal."""
        if deletion_seen is None or clock() - self._renewed_at > _SILENCE_SECONDS:
            return 0
        return max(0, int(self._renewed_at - max(deletion_seen, self._alive_since)))
