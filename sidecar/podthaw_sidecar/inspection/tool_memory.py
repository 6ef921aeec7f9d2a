"""Divides among the tools the memory that the sidecar's own limit leaves.

The tools run in the sidecar's cgroup. On cgroup v2 the kubelet sets memory.oom.group there, so if they reached its limit,
the kernel would kill the sidecar with them, whatever their oom_score_adj. So the caps of all tools that run add up to
less than the limit, and a tool that wants more than its cap gets ENOMEM instead.
"""

from subprocess import Popen

from podthaw.memory_limits import MIB, own_cgroup_memory

# All in MiB.
LEAST_CAP = 16  # perf and py-spy start in 12
_DEFAULT_LIMIT = 384  # for a sidecar that has no limit
_SIDECAR_RESERVE = 160  # the most that any input makes the sidecar take
_SIDECAR_GROWTH = 64  # a sidecar that is larger for its node's size can still grow by this much
_BESIDE_THE_CAP = 4  # a tool's stack and page tables, which RLIMIT_DATA does not count

_caps: dict[Popen[bytes], int] = {}  # a tool that was killed counts until it has exited


def _spare() -> int:
    for process in [process for process in _caps if process.poll() is not None]:
        del _caps[process]
    limit, reserve = _DEFAULT_LIMIT, _SIDECAR_RESERVE
    if memory := own_cgroup_memory():
        limit, reserve = memory.limit // MIB, max(reserve, memory.held // MIB + _SIDECAR_GROWTH)
    return limit - reserve - sum(cap + _BESIDE_THE_CAP for cap in _caps.values())


def cap_for(wanted: int, shares: int = 1) -> int | None:
    """For the next of `shares` tools that will run side by side. None if there is too little for it to start."""
    spare = _spare()
    if spare - _BESIDE_THE_CAP < LEAST_CAP:
        return None
    return min(wanted, max(LEAST_CAP, spare // shares - _BESIDE_THE_CAP))


def charge(process: Popen[bytes], cap: int) -> None:
    _caps[process] = cap
