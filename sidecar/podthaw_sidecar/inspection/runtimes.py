"""What language a process runs, as far as its mappings tell."""

import re
from enum import Enum, auto
from typing import NamedTuple

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree


class Runtime(Enum):
    PYTHON = auto()
    JVM = auto()
    NODE = auto()
    NATIVE = auto()


_SIGNS = {
    Runtime.JVM: re.compile(rb"/libjvm\.so$"),
    Runtime.PYTHON: re.compile(rb"/(?:lib)?python[23][.\d]*[dmtu]?(?:\.so[.\d]*)?$"),
    Runtime.NODE: re.compile(rb"/(?:node|nodejs|libnode\.so[.\d]*)$"),
}


class Program(NamedTuple):
    pid: int
    command: str
    runtime: Runtime

    def __str__(self) -> str:
        return f"{self.command} (PID {self.pid})"


def runtime_of(tree: Tree, pid: int) -> Runtime:
    """The read can hang."""
    found = set()
    for line in tree.lines(f"proc/{pid}/maps"):
        name = line[line.rfind(b"/") :]
        found |= {kind for kind, sign in _SIGNS.items() if sign.match(name)}
    return next((kind for kind in _SIGNS if kind in found), Runtime.NATIVE)


def catches(tree: Tree, pid: int, signal: int) -> bool:
    caught = re.search(r"^SigCgt:\s*([0-9a-f]+)$", parse.text(tree.read(f"proc/{pid}/status") or b""), re.MULTILINE)
    return bool(caught and int(caught[1], 16) >> (signal - 1) & 1)
