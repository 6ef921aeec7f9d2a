"""Parses the kernel log's lines about a program's fault.

They come from arch/x86/mm/fault.c, arch/x86/kernel/traps.c and arch/arm64/kernel/traps.c. The kernel logs only a fault that
the program does not handle, at most 10 in 5 seconds, and on arm64 only if the sysctl debug.exception-trace is 1.

A program chooses its thread's name and its files' names. A thread's name has at most 15 bytes, and the kernel's own text
after it is longer than that. So a pattern that is anchored at the start cannot be made to take another PID.
"""

import re

from msgspec import Struct

from podthaw.api.ending import Fault
from podthaw.text import clip

_MAX_LINE = 1024
_MAX_LIBRARY = 80
# The log shows a byte that is not printable ASCII as \xNN.
_THREAD = r"(?P<command>(?:\\x[0-9a-f]{2}|(?!\\x[0-9a-f]{2}).){0,15})\[(?P<pid>\d{1,10})\]"
_HEX = "[0-9a-f]{1,16}"

# app[4242]: segfault at 0 ip 000055d0c0a01139 sp 00007ffd1c2e9a10 error 6 in app[55d0c0a01000+1000] likely on CPU 1 (core 1, socket 0)
_SEGFAULT = re.compile(
    rf"{_THREAD}: (?P<kind>segfault) at (?P<address>{_HEX}) ip (?P<ip>{_HEX}) sp {_HEX} error (?P<error>{_HEX})"
)
# traps: app[4242] general protection fault ip:7f3a1c22650f sp:7ffc5e0 error:0 in libc.so.6[7f3a1c226000+155000]
# traps: app[4242] trap invalid opcode ip:401620 sp:7ffc5e0 error:0 in app[401000+78000]
# Older kernels say "general protection", with no "fault".
_TRAP = re.compile(
    rf"traps: {_THREAD} (?:trap )?(?P<kind>[a-z][a-z0-9 ]{{2,40}}) ip:(?P<ip>{_HEX}) sp:{_HEX} error:{_HEX}"
)
# app[4242]: unhandled exception: DABT (lower EL), ESR 0x0000000092000046, level 2 translation fault in app[400000+7d000]
# app[4242]: unhandled exception: undefined instruction in app[400000+7d000]
_ARM64 = re.compile(
    rf"{_THREAD}: unhandled exception: (?:[\w ()/-]{{1,40}}, ESR 0x(?P<esr>{_HEX}), )?"
    r"(?P<kind>[\w ()/,-]{1,60}?)(?= in |$)"
)
# What follows on each of those lines, if a file holds the code. Newer kernels put the offset in the file first.
#  in libc.so.6[7f3a1c226000+155000]
#  in libc.so.6[2650f,7f3a1c226000+155000]
_MAPPING = re.compile(rf" in (?P<file>.+)\[(?:(?P<offset>{_HEX}),)?(?P<start>{_HEX})\+(?P<size>{_HEX})\]")

# The bits of an x86 page fault's error code.
_X86_WRITE, _X86_FETCH = 0x2, 0x10
# arm64's syndrome register: the class of the exception in its bits 26 to 31, and for a data abort whether it was a write.
_ARM64_INSTRUCTION_ABORT, _ARM64_DATA_ABORT, _ARM64_WRITE = 0x20, 0x24, 0x40


class LoggedFault(Struct, frozen=True):
    at: float  # seconds since boot
    kernel_pid: int  # of the thread
    fault: Fault


def _x86_access(error: int) -> str:
    if error & _X86_FETCH:
        return "Execute"
    return "Write" if error & _X86_WRITE else "Read"


def _arm64_access(syndrome: int) -> str | None:
    exception_class = syndrome >> 26 & 0x3F
    if exception_class == _ARM64_INSTRUCTION_ABORT:
        return "Execute"
    if exception_class == _ARM64_DATA_ABORT:
        return "Write" if syndrome & _ARM64_WRITE else "Read"
    return None


def _add_mapping(fault: Fault, rest: str, instruction: str | None) -> None:
    mapping = _MAPPING.match(rest)
    if mapping is None:
        return
    fault.library = clip(mapping["file"], _MAX_LIBRARY)
    if mapping["offset"]:
        fault.offset = f"0x{mapping['offset']}"
    elif instruction:
        offset = int(instruction, 16) - int(mapping["start"], 16)
        if 0 <= offset < int(mapping["size"], 16):
            fault.mapping_offset = hex(offset)
        else:  # older kernels name the next mapping after a jump to an address that has none
            fault.library = None


def parse_fault(at: float, text: str) -> LoggedFault | None:
    """None for any other line."""
    text = text[:_MAX_LINE]
    line = _SEGFAULT.match(text) or _TRAP.match(text) or _ARM64.match(text)
    if line is None:
        return None
    fields = line.groupdict()
    fault = Fault(fields["command"], fields["kind"])
    if address := fields.get("address"):
        fault.address = f"0x{address}"
        fault.access = _x86_access(int(fields["error"], 16))
    elif syndrome := fields.get("esr"):
        fault.access = _arm64_access(int(syndrome, 16))
    _add_mapping(fault, text[line.end() :], fields.get("ip"))
    return LoggedFault(at, int(fields["pid"]), fault)
