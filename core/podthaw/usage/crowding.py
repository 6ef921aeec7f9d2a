"""Who takes a node's CPUs while they are all busy, and who waits for them."""

from msgspec import Struct


class HeavyUser(Struct, frozen=True):
    name: str  # a pod's UID, or a service's cgroup
    is_pod: bool
    millicores: int
    request_millicores: int = 0
    pid: int | None = None  # of its busiest process
    command: str | None = None


class Crowding(Struct, frozen=True):
    capacity_millicores: int
    millicores: int
    steal_percent: int | None = None  # only if it is high
    since: float | None = None  # from when the CPUs were all busy, or stolen. None unless that has lasted
    heavy_users: list[HeavyUser] = []  # the most over their request first
    waiting_pods: list[str] = []
