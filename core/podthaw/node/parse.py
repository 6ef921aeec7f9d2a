"""Parsers of the kernel's text formats. What is missing, cut short or garbled is None; nothing raises.

Formats: proc(5), and admin-guide/cgroup-v2 and admin-guide/cgroup-v1 in the kernel's documentation.
"""

import re
from collections.abc import Iterable

from podthaw.usage.samples import Mount, NetworkSample, Stat, Status

_NO_LIMIT = 1 << 62  # v1 writes "no limit" as the largest multiple of the page size
_LARGEST = 1 << 63  # the API server takes no larger integer, and a counter that large has wrapped
_SIGKILL_BIT = 1 << 8
_STAT = re.compile(
    rb"(\d{1,10}) \((.*)\) ([A-Za-z]) (\d{1,10}) (?:\S+ ){5}((?:\S+ ){4})"
    rb"(\d{1,15}) (\d{1,15}) (\d{1,15}) (\d{1,15}) \S+ (-?\d{1,2}) (\d{1,10}) \S+ (\d{1,18}) (\d{1,18}) (\d{1,14})\s",
    re.DOTALL,
)
_STATUS_LINE = re.compile(
    rb"^(Name|State|Tgid|PPid|TracerPid|NSpid|SigPnd|ShdPnd|CoreDumping|(?:non)?voluntary_ctxt_switches):[\t ](.*)$",
    re.MULTILINE,
)
_SOME_STALL, _FULL_STALL = re.compile(rb"some .*total=(\d+)\n"), re.compile(rb"\nfull .*total=(\d+)\n")
_STATM = re.compile(rb"\d+ (\d{1,14}) ")
_FRAME = re.compile(rb"^(?:\[<[0-9a-f]+>\] )?([A-Za-z_][\w.]*)", re.MULTILINE)
_MOUNT = re.compile(rb"^\d+ \d+ (\d+:\d+) (\S+) (\S+) \S+(?: \S+)*? - (\S+) (\S*)", re.MULTILINE)


Transfers = dict[str, tuple[int, int]]  # bytes read and written, by major:minor


def text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")


def path_text(path: str) -> str:
    """A path from the filesystem, with any bytes that are not UTF-8 as escapes."""
    return text(path.encode("utf-8", "surrogateescape"))


def number(data: bytes | None) -> int | None:
    digits = data.strip() if data else b""
    return value if digits.isdigit() and len(digits) <= 20 and (value := int(digits)) < _LARGEST else None


def limit(data: bytes | None) -> int | None:
    value = number(data)
    return value if value is not None and value < _NO_LIMIT else None


def keyed(data: bytes | None, key: bytes) -> int | None:
    """The value on the line `key value`."""
    if not data:
        return None
    key += b" "
    if data.startswith(key):
        start = len(key)
    elif (start := data.find(b"\n" + key) + 1) > 0:
        start += len(key)
    else:
        return None
    end = data.find(b"\n", start)
    return number(data[start:end]) if end > 0 else None  # with no newline the number may be cut short


def quota_millicores(quota: bytes | None, period: bytes | None) -> int | None:
    allowed, every = number(quota), number(period)
    return max(1, round(1000 * allowed / every)) if allowed and every else None


def stall_us(data: bytes | None) -> int | None:
    """The `some` total of a pressure file."""
    match = _SOME_STALL.match(data or b"")
    return number(match[1]) if match else None


def full_stall_us(data: bytes | None) -> int | None:
    """The `full` total. For the CPU it is there from Linux 5.13."""
    match = _FULL_STALL.search(data or b"")
    return number(match[1]) if match else None


def kernel_bytes(memory_stat: bytes | None) -> int | None:
    """From v2's memory.stat, which has the sum only from Linux 5.18."""
    if (whole := keyed(memory_stat, b"kernel")) is not None:
        return whole
    parts = [keyed(memory_stat, key) for key in (b"slab", b"kernel_stack", b"pagetables", b"percpu")]
    return None if parts[0] is None else sum(filter(None, parts))


def meminfo_bytes(meminfo: bytes | None, key: bytes) -> int | None:
    match = re.search(rb"(?m)^%b: +(\d{1,15}) kB$" % re.escape(key), meminfo or b"")
    return int(match[1]) << 10 if match else None


def cpu_ticks(proc_stat: bytes | None) -> tuple[int | None, int | None]:
    """Of all CPUs together: the time at work, and the time stolen by a hypervisor."""
    match = re.match(rb"cpu +((?:\d{1,15} ){7}\d{1,15})\s", proc_stat or b"")
    if match is None:
        return None, None
    user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, match[1].split())
    return user + nice + system + irq + softirq, steal


def run_delay_ns(schedstat: bytes | None) -> int | None:
    """How long a thread has waited for a CPU. A kernel that does not count writes zeros."""
    match = re.fullmatch(rb"[1-9]\d{0,18} (\d{1,18}) \d+\n", schedstat or b"")
    return int(match[1]) if match else None


def open_files_limit(limits: bytes | None) -> int | None:
    match = re.search(rb"\nMax open files +(\d{1,12}) ", limits or b"")
    return int(match[1]) if match else None


def network(dev: bytes | None, snmp: bytes | None) -> NetworkSample | None:
    """From net/dev and net/snmp."""
    rows = re.findall(rb"(?m)^ *([^\s:]+):((?: *\d{1,18}\b){16})\n", dev or b"")
    if not rows or len(rows) + 2 != len((dev or b"").splitlines()):
        return None
    counters = [list(map(int, numbers.split())) for name, numbers in rows if name != b"lo"]
    received, sent, dropped = (sum(row[i] for row in counters for i in columns) for columns in ((0,), (8,), (3, 11)))
    tcp = re.search(rb"(?m)^Tcp: (.*)\nTcp: (.*)\n", snmp or b"")
    again = dict(zip(tcp[1].split(), tcp[2].split(), strict=False)).get(b"RetransSegs") if tcp else None
    return NetworkSample(received, sent, dropped, number(again))


def _by_device(rows: Iterable[tuple[bytes, bytes, bytes]]) -> Transfers:
    found: Transfers = {}
    for device, read, written in rows:
        before = found.get(device.decode(), (0, 0))
        found[device.decode()] = before[0] + int(read or 0), before[1] + int(written or 0)
    return found


def io_by_device(data: bytes | None) -> Transfers | None:
    """From v2's io.stat. A device with no counters can lack its newline, and one that is gone is named (unknown)."""
    if data is None or not re.fullmatch(rb"(?:(?:(?:\d+:\d+|\(unknown\))[ -~]*|[ a-z]+=[ -~]*)?\n)*", data):
        return None
    return _by_device(re.findall(rb"(?<!\S)(\S{1,20}) +rbytes=(\d{1,18}) wbytes=(\d{1,18})\s", data))


def blkio_by_device(data: bytes | None) -> Transfers | None:
    if keyed(data, b"Total") is None:
        return None
    return _by_device(re.findall(rb"(?m)^([!-~]+) (?:Read (\d{1,18})|Write (\d{1,18}))\n", data or b""))


def _added_up(transfers: Transfers | None) -> tuple[int | None, int | None]:
    if transfers is None:
        return None, None
    return sum(read for read, _ in transfers.values()), sum(written for _, written in transfers.values())


def io_stat(data: bytes | None) -> tuple[int | None, int | None]:
    """The plain sum of all devices. `podthaw.node.cgroups` counts stacked ones once."""
    return _added_up(io_by_device(data))


def blkio_bytes(data: bytes | None) -> tuple[int | None, int | None]:
    return _added_up(blkio_by_device(data))


def pids(data: bytes | None) -> list[int] | None:
    words = (data or b"").split()
    if data is None or not all(word.isdigit() and len(word) <= 10 for word in words):
        return None
    return list(map(int, words))


def stat(data: bytes | None, page_size: int) -> Stat | None:
    # The name can hold anything, ") " included, so the pattern takes the last one that fits.
    match = _STAT.match(data) if data else None
    if match is None:
        return None
    pid, name, state, ppid, faults, user, system, c_user, c_system, nice, threads, start, vms, rss = match.groups()
    return Stat(
        int(pid),
        text(name),
        state.decode(),
        int(ppid),
        int(user),
        int(system),
        int(c_user) + int(c_system),
        int(nice),
        int(threads),
        int(start),
        int(vms),
        int(rss) * page_size,
        faults + rss,
    )


def resident_pages(statm: bytes | None) -> int | None:
    match = _STATM.match(statm or b"")
    return int(match[1]) if match else None


def status(data: bytes | None) -> Status | None:
    fields = dict(_STATUS_LINE.findall(data or b""))
    state = fields.get(b"State", b"").strip()[:1]
    if b"Name" not in fields or not state.isalpha():
        return None
    masks = [fields[key].strip() for key in (b"SigPnd", b"ShdPnd") if key in fields]
    pending = [bool(int(mask, 16) & _SIGKILL_BIT) for mask in masks if re.fullmatch(rb"[0-9a-f]{16,32}", mask)]
    switches = [number(fields.get(kind + b"voluntary_ctxt_switches")) for kind in (b"", b"non")]
    own_pids = fields.get(b"NSpid", b"").split()
    return Status(
        command=text(re.sub(rb"\\([n\\])", lambda m: b"\n" if m[1] == b"n" else b"\\", fields[b"Name"])),
        state=state.decode(),
        pid=number(fields.get(b"Tgid")),
        ppid=number(fields.get(b"PPid")),
        tracer_pid=number(fields.get(b"TracerPid")) or None,
        container_pid=number(own_pids[-1]) if own_pids else None,
        pid_nesting=len(own_pids) - 2 if own_pids else 0,
        kill_pending=True if any(pending) else False if len(pending) == 2 else None,
        core_dumping=number(fields.get(b"CoreDumping")) == 1,
        switches=None if switches[0] is None else switches[0] + (switches[1] or 0),
    )


def process_io(data: bytes | None) -> tuple[int, int] | None:
    read, written = keyed(data, b"read_bytes:"), keyed(data, b"write_bytes:")
    return None if read is None or written is None else (read, written)


def stack(data: bytes | None) -> tuple[str, ...]:
    """Function names, without offsets, modules or the compiler's suffixes such as .isra.0."""
    return tuple(name.decode().partition(".")[0][:80] for name in _FRAME.findall(data or b""))


def stack_modules(data: bytes | None) -> tuple[str, ...]:
    """The modules that a stack's functions belong to, innermost first."""
    return tuple(dict.fromkeys(name.decode() for name in re.findall(rb"(?m) \[(\w{1,60})[^]\n]*\]$", data or b"")))


def stall_percent(data: bytes | None, kind: bytes) -> float | None:
    """The 10-second average on the `some` or `full` line of a pressure file."""
    match = re.search(rb"(?m)^%b avg10=(\d{1,3}\.\d\d) " % kind, data or b"")
    return float(match[1]) if match else None


def wchan(data: bytes | None) -> str | None:
    return next(iter(stack(data)), None)


def _unescape(path: bytes) -> str:
    return text(re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), path))


def mountinfo(data: bytes | None) -> list[Mount] | None:
    """None unless every line parses: a mount that is missed would pass for one that is gone."""
    found = _MOUNT.findall(data or b"")
    if not found or len(found) != len((data or b"").strip().split(b"\n")):
        return None
    return [
        Mount(_unescape(path), text(kind), _unescape(source), device.decode(), _unescape(root))
        for device, root, path, kind, source in found
    ]


def uptime(data: bytes | None) -> float | None:
    match = re.match(rb"\d{1,10}(\.\d{1,9})?(?=\s|$)", data or b"")
    return float(match[0]) if match else None


def boot_time(proc_stat: bytes | None) -> int | None:
    seconds = keyed(proc_stat, b"btime")
    return seconds if seconds is not None and seconds < 1e11 else None


def cpu_count(proc_stat: bytes | None) -> int | None:
    return len(re.findall(rb"^cpu\d+ ", proc_stat or b"", re.MULTILINE)) or None
