"""Packs the installed modules that the collector imports, for `importer` to load on the node.

Bytecode is the same on every system and architecture, and saves the node most of its start-up time. It fits only one
minor version of Python, so the source goes along for any other.
"""

import marshal
import re
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, find_spec
from pathlib import Path

from podthaw.errors import UnusableInput

_ENTRY = "podthaw_cli.visit.on_node"
_STAND_INS = {"msgspec": "podthaw_cli.visit.msgspec_stand_in", "psutil": "podthaw_cli.visit.psutil_stand_in"}
# All pure Python. PyYAML does without its C extension.
LIBRARIES = ("hpack", "pure_protobuf", "typing_extensions", "yaml")
_MARSHAL_VERSION = 4  # which every supported Python reads
# At any depth, since some modules are imported on use:
#   from podthaw.node import fuse, parse
_OWN_IMPORT = re.compile(rb"^ *from (podthaw[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_TYPE_CHECKING = re.compile(rb"\nif TYPE_CHECKING:.*(?:\n    .*)+")


@cache
def _top_file(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise UnusableInput(f"a visit sends the source of {name} to the node, and this installation lacks it")
    return Path(spec.origin or "")


def _own_file(name: str) -> Path | None:
    """Without importing the module's parents. None for a name that is not a module's."""
    top, *rest = name.split(".")
    folder = _top_file(top).parent.joinpath(*rest)
    for path in (folder / "__init__.py", folder.with_suffix(".py")):
        if name.islower() and path.is_file():  # macOS and Windows would find clock.py for a class Clock
            return path
    return None


def _own_files() -> dict[str, Path]:
    files: dict[str, Path] = {}
    waiting = [_ENTRY]
    seen = set()
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        if path := _own_file(name):
            files[name] = path
            waiting.append(name.rpartition(".")[0] or name)
            for module, members in _OWN_IMPORT.findall(_TYPE_CHECKING.sub(b"", path.read_bytes())):
                waiting.append(module.decode())
                waiting += [(module + b"." + member).decode() for member in re.findall(rb"\w+", members)]
    return files


def _library_files(name: str) -> Iterator[tuple[str, Path]]:
    top = _top_file(name)
    for path in top.parent.rglob("*.py") if top.name == "__init__.py" else ():
        parts = path.relative_to(top.parent).with_suffix("").parts
        yield ".".join((name, *parts)).removesuffix(".__init__"), path
    yield name, top


def module_files() -> dict[str, Path]:
    """By the name under which the node imports each."""
    files = _own_files() | {name: _top_file(stand_in) for name, stand_in in _STAND_INS.items()}
    for library in LIBRARIES:
        files.update(_library_files(library))
    return files


def _packed(modules: dict[str, tuple[bool, bytes]]) -> bytes:
    return zlib.compress(marshal.dumps(modules, _MARSHAL_VERSION), 1)


@cache
def _code() -> dict[str, bytes]:
    """The same for each node."""
    source, bytecode = {}, {}
    for name, path in module_files().items():
        is_package = path.name == "__init__.py"
        source[name] = is_package, path.read_bytes()
        bytecode[name] = is_package, marshal.dumps(SourceFileLoader(name, str(path)).get_code(name))
    return {
        "importer": Path(__file__).with_name("importer.py").read_bytes(),
        "magic": MAGIC_NUMBER,
        "bytecode": _packed(bytecode),
        "source": _packed(source),
    }


def pack(request: bytes) -> bytes:
    return marshal.dumps(_code() | {"request": request}, _MARSHAL_VERSION)
