"""Leader election on a Lease. Expiry is timed on the observer's own clock, so no two clocks are compared."""

import time
import uuid
from datetime import UTC, datetime

from podthaw.api.kinds import LEASE
from podthaw.kube.client import ApiError, Client

_DURATION_SECONDS = 15
_SAFE_SECONDS = 10  # the holder stops well before another may take over
RENEW_SECONDS = 3


class Leadership:
    def __init__(self, client: Client, name: str, namespace: str, holder: str) -> None:
        self._client = client
        self._name = name
        self._namespace = namespace
        self._identity = f"{holder}_{uuid.uuid4().hex[:8]}"
        self._seen: tuple[str, float] | None = None  # the Lease's resourceVersion, and when that was first seen
        self._held_until = 0.0
        self.annotations: dict[str, str] = {}  # written with each renewal

    @property
    def held(self) -> bool:
        return time.monotonic() < self._held_until

    def renew(self) -> None:
        """Renew the Lease, or take it if it is free or has not changed for its whole duration."""
        began = time.monotonic()
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "renewTime": datetime.fromtimestamp(self._client.now(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        lease = self._client.get(LEASE, self._name, self._namespace)
        if lease is None:
            if self._seen and not self.held and began - self._seen[1] < _DURATION_SECONDS:
                return  # deleted under its holder, who may not know yet
            won = self._client.create(
                LEASE,
                LEASE.document(
                    {"name": self._name, "namespace": self._namespace, "annotations": self.annotations}, spec=spec
                ),
            )
        else:
            version = lease["metadata"]["resourceVersion"]
            if self._seen is None or self._seen[0] != version:
                self._seen = version, time.monotonic()
            held_by_another = lease["spec"].get("holderIdentity") not in (None, "", self._identity)
            if held_by_another and began - self._seen[1] < _DURATION_SECONDS:
                self._held_until = 0
                return
            try:
                annotations = lease["metadata"].get("annotations", {}) | self.annotations
                metadata = lease["metadata"] | {"annotations": annotations}
                won = self._client.replace(LEASE, lease | {"metadata": metadata, "spec": spec})
            except ApiError as error:
                if error.status != 409:
                    raise
                return
        if won:
            self._held_until = began + _SAFE_SECONDS
