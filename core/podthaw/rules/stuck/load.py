"""When a whole node counts as starved. One pod that hits its own limit, or hangs on its own disk, must not."""

from podthaw.rules.samples import LoadSample
from podthaw.rules.text import count

_RUNNABLE_PER_CPU = 6  # each then gets a sixth of a CPU, and a teardown of 5 s takes the 30 that count as stuck
_CPU_STALL_PERCENT, _MEMORY_STALL_PERCENT, _IO_STALL_PERCENT = 80, 20, 50
_SCARCE_MEMORY_PERCENT = 5
_BUSY_DISK_KIB = 1024  # between two samples


def overload(before: LoadSample | None, after: LoadSample | None) -> str | None:
    if before is None or after is None:
        return None
    available, stall = after.available_percent, after.memory_stall_percent or 0
    if available is not None and available < _SCARCE_MEMORY_PERCENT and stall >= _MEMORY_STALL_PERCENT:
        return f"memory: {available:.0f}% is available, and all tasks wait for it {stall:.0f}% of the time"
    runnable = min(before.runnable or 0, after.runnable or 0)
    lasting = after.cpu_stall_percent is None or after.cpu_stall_percent >= _CPU_STALL_PERCENT
    if after.cpus and runnable >= _RUNNABLE_PER_CPU * after.cpus and lasting:
        return f"CPU: {count(runnable, 'task')} compete for {count(after.cpus, 'CPU')}"
    paged = 0 if before.paged_kib is None or after.paged_kib is None else after.paged_kib - before.paged_kib
    if (stall := after.io_stall_percent or 0) >= _IO_STALL_PERCENT and paged >= _BUSY_DISK_KIB:
        return f"disk time: all tasks wait for I/O {stall:.0f}% of the time"
    return None
