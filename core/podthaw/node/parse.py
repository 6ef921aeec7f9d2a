"""Parsers of the kernel's text formats. What is missing, cut short or garbled is None; nothing raises.

Formats: proc(5), and admin-guide/cgroup-v2 and admin-guide/cgroup-v1 in the kernel's documentation.
"""

import re
from collections.abc import Iterable

from podthaw.usage.samples import Mount, NetworkSample, Stat, Status

_NO_LIMIT = 1 << 62  # v1 writes "no limit" as the largest multiple of the page size
_MAX_INTEGER = 1 << 63  # the API server takes no larger integer, and a counter that large has wrapped
_SIGKILL_BIT = 1 << 8
# /proc/PID/stat. The name can hold anything, ") " included, so the pattern takes the last ") " that fits.
#   7 (nginx) S 1 7 7 0 -1 4194560 5 0 0 0 11 22 3 4 20 0 2 0 900 8192000 250 18446744073709551615 …
_STAT = re.compile(
    rb"(\d{1,10}) \((.*)\) ([A-Za-z]) (\d{1,10}) (?:\S+ ){5}((?:\S+ ){4})"
    rb"(\d{1,15}) (\d{1,15}) (\d{1,15}) (\d{1,15}) \S+ (-?\d{1,2}) (\d{1,10}) \S+ (\d{1,18}) (\d{1,18}) (\d{1,14})\s",
    re.DOTALL,
)
# /proc/PID/status, with a tab after each colon:
#   State:  S (sleeping)
#   NSpid:  4711    1
#   ShdPnd: 0000000000000100
_STATUS_LINE = re.compile(
    rb"^(Name|State|Tgid|PPid|TracerPid|NSpid|SigPnd|ShdPnd|CoreDumping|(?:non)?voluntary_ctxt_switches):[\t ](.*)$",
    re.MULTILINE,
)
# A pressure file:
#   some avg10=1.50 avg60=0.40 avg300=0.10 total=1234
#   full avg10=0.00 avg60=0.00 avg300=0.00 total=56
_SOME_STALL = re.compile(rb"some .*total=(\d+)\n")
_FULL_STALL = re.compile(rb"\nfull .*total=(\d+)\n")
# /proc/PID/statm, in pages:
#   2000 250 180 12 0 90 0
_STATM = re.compile(rb"\d+ (\d{1,14}) ")
# /proc/PID/stack. /proc/PID/wchan has only the name.
#   [<0>] rpc_wait_bit_killable+0xd/0x60 [sunrpc]
_FRAME = re.compile(rb"^(?:\[<[0-9a-f]+>\] )?([A-Za-z_][\w.]*)", re.MULTILINE)
# /proc/PID/mountinfo:
#   36 35 0:52 / /mnt/my\040data rw,relatime shared:1 - nfs4 files:/export rw,vers=4.2
_MOUNT = re.compile(rb"^\d+ \d+ (\d+:\d+) (\S+) (\S+) \S+(?: \S+)*? - (\S+) (\S*)( ro\b)?", re.MULTILINE)

Transfers = dict[str, tuple[int, int]]  # bytes read and written, by major:minor


def text(data: bytes, errors: str = "backslashreplace") -> str:
    """Decodes all that is read from a node. By default a byte that is not UTF-8 becomes an escape."""
    return data.decode("utf-8", errors)


def path_text(path: str) -> str:
    """A path from the filesystem, with any bytes that are not UTF-8 as escapes."""
    return text(path.encode("utf-8", "surrogateescape"))


def number(data: bytes | None) -> int | None:
    """From a file with one number, such as memory.current."""
    digits = data.strip() if data else b""
    return value if digits.isdigit() and len(digits) <= 20 and (value := int(digits)) < _MAX_INTEGER else None


def limit(data: bytes | None) -> int | None:
    """As `number`, but None for no limit, which is `max` on v2 and 9223372036854771712 on v1."""
    value = number(data)
    return value if value is not None and value < _NO_LIMIT else None


def keyed(data: bytes | None, key: bytes) -> int | None:
    """One value from a file such as memory.stat or cpu.stat:

    inactive_file 4096
    active_file 8192
    """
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
    """From the two halves of cpu.max, such as `20000 100000`, or from v1's two files."""
    quota_us, period_us = number(quota), number(period)
    return max(1, round(1000 * quota_us / period_us)) if quota_us and period_us else None


def stall_us(data: bytes | None) -> int | None:
    """The `some` total of a pressure file."""
    match = _SOME_STALL.match(data or b"")
    return number(match[1]) if match else None


def full_stall_us(data: bytes | None) -> int | None:
    """The `full` total. For the CPU it is there from Linux 5.13."""
    match = _FULL_STALL.search(data or b"")
    return number(match[1]) if match else None


def stall_percent(data: bytes | None, kind: bytes) -> float | None:
    """The 10-second average on the `some` or `full` line of a pressure file."""
    match = re.search(rb"(?m)^%b avg10=(\d{1,3}\.\d\d) " % kind, data or b"")
    return float(match[1]) if match else None


def kernel_bytes(memory_stat: bytes | None) -> int | None:
    """From v2's memory.stat, which has the sum only from Linux 5.18."""
    if (whole := keyed(memory_stat, b"kernel")) is not None:
        return whole
    parts = [keyed(memory_stat, key) for key in (b"slab", b"kernel_stack", b"pagetables", b"percpu")]
    return None if parts[0] is None else sum(filter(None, parts))


def meminfo_bytes(meminfo: bytes | None, key: bytes) -> int | None:
    """One line of /proc/meminfo, such as `MemAvailable:    8123456 kB`."""
    match = re.search(rb"(?m)^%b: +(\d{1,15}) kB$" % re.escape(key), meminfo or b"")
    return int(match[1]) << 10 if match else None


def cpu_ticks(proc_stat: bytes | None) -> tuple[int | None, int | None]:
    """The time at work and the time stolen by a hypervisor, of all CPUs together. From the first line of /proc/stat:

    cpu  4705 150 1120 16250 520 30 45 7 0 0
    """
    match = re.match(rb"cpu +((?:\d{1,15} ){7}\d{1,15})\s", proc_stat or b"")
    if match is None:
        return None, None
    user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, match[1].split())
    return user + nice + system + irq + softirq, steal


def run_delay_ns(schedstat: bytes | None) -> int | None:
    """How long a thread has waited for a CPU: the second number in `5000 1234 7`.

    A kernel that does not count writes zeros.
    """
    match = re.fullmatch(rb"[1-9]\d{0,18} (\d{1,18}) \d+\n", schedstat or b"")
    return int(match[1]) if match else None


def open_files_limit(limits: bytes | None) -> int | None:
    """The soft limit, from /proc/PID/limits:

    Max open files            1024                 524288               files
    """
    match = re.search(rb"\nMax open files +(\d{1,12}) ", limits or b"")
    return int(match[1]) if match else None


def network(dev: bytes | None, snmp: bytes | None) -> NetworkSample | None:
    """From net/dev, which has two lines of headings and then 8 counters for each direction, and from net/snmp:

    eth0: 1234 9 0 2 0 0 0 0 5678 7 0 3 0 0 0 0

    Tcp: RtoAlgorithm RtoMin … RetransSegs InErrs
    Tcp: 1 200 … 17 0
    """
    rows = re.findall(rb"(?m)^ *([^\s:]+):((?: *\d{1,18}\b){16})\n", dev or b"")
    if not rows or len(rows) + 2 != len((dev or b"").splitlines()):
        return None
    counters = [list(map(int, numbers.split())) for name, numbers in rows if name != b"lo"]
    received = sum(row[0] for row in counters)
    sent = sum(row[8] for row in counters)
    dropped = sum(row[3] + row[11] for row in counters)
    tcp = re.search(rb"(?m)^Tcp: (.*)\nTcp: (.*)\n", snmp or b"")
    retransmits = dict(zip(tcp[1].split(), tcp[2].split(), strict=False)).get(b"RetransSegs") if tcp else None
    return NetworkSample(received, sent, dropped, number(retransmits))


def _by_device(rows: Iterable[tuple[bytes, bytes, bytes]]) -> Transfers:
    found: Transfers = {}
    for device, read, written in rows:
        name = text(device)
        before = found.get(name, (0, 0))
        found[name] = before[0] + int(read or 0), before[1] + int(written or 0)
    return found


def io_by_device(data: bytes | None) -> Transfers | None:
    """From v2's io.stat. A device with no counters can lack its newline, and one that is gone is named (unknown).

    8:0 rbytes=4096 wbytes=8192 rios=1 wios=2 dbytes=0 dios=0
    7:0 8:16 rbytes=10 wbytes=20 rios=1 wios=2 dbytes=0 dios=0
    """
    if data is None or not re.fullmatch(rb"(?:(?:(?:\d+:\d+|\(unknown\))[ -~]*|[ a-z]+=[ -~]*)?\n)*", data):
        return None
    return _by_device(re.findall(rb"(?<!\S)(\S{1,20}) +rbytes=(\d{1,18}) wbytes=(\d{1,18})\s", data))


def blkio_by_device(data: bytes | None) -> Transfers | None:
    """From v1's blkio.throttle.io_service_bytes:

    8:0 Read 4096
    8:0 Write 8192
    Total 12288
    """
    if keyed(data, b"Total") is None:
        return None
    return _by_device(re.findall(rb"(?m)^([!-~]+) (?:Read (\d{1,18})|Write (\d{1,18}))\n", data or b""))


def pids(data: bytes | None) -> list[int] | None:
    """From cgroup.procs, which has one on each line, or a thread's `children`, such as `12 13 `."""
    words = (data or b"").split()
    if data is None or not all(word.isdigit() and len(word) <= 10 for word in words):
        return None
    return list(map(int, words))


def stat(data: bytes | None, page_size: int) -> Stat | None:
    match = _STAT.match(data) if data else None
    if match is None:
        return None
    pid, name, state, ppid, faults, user, system, c_user, c_system, nice, threads, start, vms, rss = match.groups()
    return Stat(
        int(pid),
        text(name),
        chr(state[0]),  # one ASCII letter, and this runs for each process every second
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
    kill_pending = None  # unknown, unless one mask has SIGKILL or both were read
    if any(pending) or len(pending) == 2:
        kill_pending = any(pending)
    voluntary = number(fields.get(b"voluntary_ctxt_switches"))
    involuntary = number(fields.get(b"nonvoluntary_ctxt_switches"))
    own_pids = fields.get(b"NSpid", b"").split()
    return Status(
        command=text(re.sub(rb"\\([n\\])", lambda m: b"\n" if m[1] == b"n" else b"\\", fields[b"Name"])),
        state=text(state),
        pid=number(fields.get(b"Tgid")),
        ppid=number(fields.get(b"PPid")),
        tracer_pid=number(fields.get(b"TracerPid")) or None,
        container_pid=number(own_pids[-1]) if own_pids else None,
        pid_nesting=len(own_pids) - 2 if own_pids else 0,
        kill_pending=kill_pending,
        core_dumping=number(fields.get(b"CoreDumping")) == 1,
        switches=None if voluntary is None else voluntary + (involuntary or 0),
    )


def process_io(data: bytes | None) -> tuple[int, int] | None:
    """The bytes read and written, from lines of /proc/PID/io such as `read_bytes: 4096`."""
    read, written = keyed(data, b"read_bytes:"), keyed(data, b"write_bytes:")
    return None if read is None or written is None else (read, written)


def stack(data: bytes | None) -> tuple[str, ...]:
    """Function names, without offsets, modules or the compiler's suffixes such as .isra.0."""
    return tuple(text(name).partition(".")[0][:80] for name in _FRAME.findall(data or b""))


def stack_modules(data: bytes | None) -> tuple[str, ...]:
    """The modules that a stack's functions belong to, innermost first.

    Each stands at the end of a line, as in `[sunrpc]`.
    """
    return tuple(dict.fromkeys(text(name) for name in re.findall(rb"(?m) \[(\w{1,60})[^]\n]*\]$", data or b"")))


def wchan(data: bytes | None) -> str | None:
    """The function in which a task sleeps, such as `do_epoll_wait`. The file holds `0` if the task runs."""
    return next(iter(stack(data)), None)


def _unescape(path: bytes) -> str:
    """mountinfo writes a space, a tab, a newline and a backslash in octal."""
    return text(re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), path))


def mountinfo(data: bytes | None) -> list[Mount] | None:
    """None unless every line parses: a mount that is missed would pass for one that is gone."""
    found = _MOUNT.findall(data or b"")
    if not found or len(found) != len((data or b"").strip().split(b"\n")):
        return None
    return [
        Mount(_unescape(path), text(kind), _unescape(source), text(device), _unescape(root), bool(read_only))
        for device, root, path, kind, source, read_only in found
    ]


def uptime(data: bytes | None) -> float | None:
    """The first number of /proc/uptime, such as `350735.47 234388.90`."""
    match = re.match(rb"\d{1,10}(\.\d{1,9})?(?=\s|$)", data or b"")
    return float(match[0]) if match else None


def boot_time(proc_stat: bytes | None) -> int | None:
    """From the line `btime 1700000000` of /proc/stat."""
    seconds = keyed(proc_stat, b"btime")
    return seconds if seconds is not None and seconds < 1e11 else None


def cpu_count(proc_stat: bytes | None) -> int | None:
    """/proc/stat has a line for each online CPU, such as `cpu0 4705 150 …`."""
    return len(re.findall(rb"^cpu\d+ ", proc_stat or b"", re.MULTILINE)) or None
