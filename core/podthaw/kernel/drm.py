"""One client of a GPU, from the drm-* keys of a descriptor's fdinfo. The kernel describes them in drm-usage-stats.rst."""

import re
from typing import NamedTuple

_KEY = re.compile(rb"^drm-([\w-]+):\s*(\S+)(?: (\w+))?$", re.MULTILINE)
_UNITS = {b"KiB": 1 << 10, b"MiB": 1 << 20}
_ON_THE_CARD = ("vram", "local")


class DrmClient(NamedTuple):
    device: str
    id: int
    busy: dict[str, int]  # by engine: nanoseconds, or cycles where `elapsed` has that engine
    elapsed: dict[str, int]
    capacity: dict[str, int]  # how many engines of that kind there are
    memory_bytes: int | None


def parse_client(fdinfo: bytes | None) -> DrmClient | None:
    found = _KEY.findall(fdinfo or b"")
    words = {key.decode(): value.decode(errors="replace") for key, value, _ in found}
    numbers = {key.decode(): int(value) * _UNITS.get(unit, 1) for key, value, unit in found if value.isdigit()}
    if "client-id" not in numbers or "driver" not in words:
        return None

    def group(prefix: str) -> dict[str, int]:
        return {key.removeprefix(prefix): value for key, value in numbers.items() if key.startswith(prefix)}

    elapsed = group("total-cycles-")
    engines = {name: ns for name, ns in group("engine-").items() if not name.startswith("capacity-")}
    regions = group("resident-") or group("memory-")
    own = [size for name, size in regions.items() if name.startswith(_ON_THE_CARD)] or list(regions.values())
    return DrmClient(
        "-".join(filter(None, [words["driver"], words.get("pdev")])),
        numbers["client-id"],
        group("cycles-") if elapsed else engines,
        elapsed,
        group("engine-capacity-"),
        sum(own) if own else None,
    )


def percent_between(before: DrmClient, after: DrmClient, seconds: float) -> int | None:
    """Of its busiest kind of engine. A counter may fall back for a while, and that interval has no figure."""
    shares = []
    for engine in after.busy.keys() & before.busy.keys():
        whole = after.elapsed[engine] - before.elapsed.get(engine, 0) if engine in after.elapsed else seconds * 1e9
        if whole <= 0 or (used := after.busy[engine] - before.busy[engine]) < 0:
            return None
        shares.append(used / whole / (after.capacity.get(engine) or 1))
    return min(100, round(100 * max(shares))) if shares else None


def at_its_highest(before: DrmClient, after: DrmClient) -> DrmClient:
    """What the next reading is measured from: the kernel asks that a counter which fell back be held until it catches up."""
    return after._replace(busy={engine: max(used, before.busy.get(engine, 0)) for engine, used in after.busy.items()})
