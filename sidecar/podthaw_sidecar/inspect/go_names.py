"""Names addresses in a stripped Go binary, from the table that Go's runtime needs for its own stack traces.

It runs as a program with no rights: the binary is its standard input, and its arguments are offsets in that file.
It prints a line of JSON, [OFFSET, NAME], for each name that it finds, and nothing if the binary is not Go's.
"""

import json
import mmap
import struct
import sys
from bisect import bisect_right
from collections.abc import Iterator

from elftools.elf.elffile import ELFFile

# The magic numbers that begin the table, by the version of Go.
_SINCE_1_18 = (0xFFFFFFF0, 0xFFFFFFF1)
_SINCE_1_16 = 0xFFFFFFFA
_HEADERS = [struct.pack("<IH", magic, 0) for magic in (*_SINCE_1_18, _SINCE_1_16)]
_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab")
_TEXT_IN_MODULE = 22 * 8  # runtime.moduledata's field `text`


def _table_offset(elf: ELFFile, data: mmap.mmap) -> int | None:
    if section := next(filter(None, map(elf.get_section_by_name, _SECTIONS)), None):
        return int(section["sh_offset"])
    # An external linker merges the table into .data.rel.ro.
    if elf.get_section_by_name(".go.buildinfo") and (merged := elf.get_section_by_name(".data.rel.ro")):
        span = merged["sh_offset"], merged["sh_offset"] + merged["sh_size"]
        found = (data.find(header + bytes([quantum, 8]), *span) for header in _HEADERS for quantum in (1, 4))
        return next((offset for offset in found if offset >= 0), None)
    return None


def _text_address(elf: ELFFile, data: mmap.mmap, stated: int, length: int) -> int:
    """Where Go's code starts. `stated` is from the table, which since Go 1.26 has 0 there."""
    if not stated and (module := elf.get_section_by_name(".go.module")):
        [stated] = struct.unpack_from("<Q", data, module["sh_offset"] + _TEXT_IN_MODULE)
    text = elf.get_section_by_name(".text")
    if not stated and not (text and abs(text["sh_size"] - length) < 64):  # or else C code may stand before Go's
        raise ValueError("the start of its Go code is unknown")
    return stated or int(text["sh_addr"] if text else 0)


def names_at(elf: ELFFile, data: mmap.mmap, offsets: list[int]) -> Iterator[tuple[int, str]]:
    if (table := _table_offset(elf, data)) is None:
        return
    magic, pointer_size, functions = struct.unpack_from("<I3xBQ", data, table)
    if pointer_size != 8 or magic not in (*_SINCE_1_18, _SINCE_1_16):
        raise ValueError("it is not a 64-bit binary of Go 1.16 or later")
    is_new = magic in _SINCE_1_18
    *stated, names, _, _, _, index = struct.unpack_from("<6Q" if is_new else "<5Q", data, table + 24)
    row = struct.Struct("<II" if is_new else "<QQ")  # a function's address, and the offset of its record
    index += table

    def entry(number: int) -> int:
        return int(row.unpack_from(data, index + number * row.size)[0])

    base = _text_address(elf, data, stated[0], entry(functions)) if is_new else 0
    for segment in elf.iter_segments("PT_LOAD"):
        for offset in (o for o in offsets if 0 <= o - segment["p_offset"] < segment["p_filesz"]):
            address = offset - segment["p_offset"] + segment["p_vaddr"] - base
            if 0 <= (number := bisect_right(range(functions + 1), address, key=entry) - 1) < functions:
                function = index + row.unpack_from(data, index + number * row.size)[1]
                start = table + names + struct.unpack_from("<i", data, function + row.size // 2)[0]
                yield offset, data[start : start + 2000].partition(b"\0")[0].decode(errors="replace")


if __name__ == "__main__":
    try:
        with mmap.mmap(0, 0, prot=mmap.PROT_READ) as mapped:
            for pair in names_at(ELFFile(sys.stdin.buffer), mapped, list(map(int, sys.argv[1:]))):
                print(json.dumps(pair))
    except Exception as error:
        sys.exit(str(error) or type(error).__name__)
