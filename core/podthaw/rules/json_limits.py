"""Limits on JSON that is decoded whole. Two bytes of it can become a record of 500, so its size alone is no limit."""

from typing import NamedTuple


class JsonLimits(NamedTuple):
    mebibytes: int
    containers: int  # objects and arrays

    @property
    def max_bytes(self) -> int:
        return self.mebibytes << 20

    def excess(self, data: bytes) -> str | None:
        """A clause that names the limit which the data is past, if any."""
        if len(data) > self.max_bytes:
            return f"it is larger than {self.mebibytes} MiB"
        if data.count(b"{") + data.count(b"[") > self.containers:
            return f"it holds more than {self.containers:,} objects and arrays"
        return None
