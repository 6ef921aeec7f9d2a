"""The first code that a visit runs on the node. It makes the streamed modules importable from memory, and starts them.

It arrives as source, and uses only modules that are built into Python: a stock image has no bytecode for its standard
library, so each other import costs a compilation.
"""

import marshal
import sys
import zlib
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import MAGIC_NUMBER


class MemoryImporter:
    def __init__(self, modules: "dict[str, tuple[bool, bytes]]", is_bytecode: bool) -> None:
        """`modules` tells by each one's name whether it is a package, and has its bytecode or its source."""
        self._modules = modules
        self._is_bytecode = is_bytecode

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in self._modules:
            return None
        return ModuleSpec(name, self, is_package=self._modules[name][0])  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: object) -> None:
        names = vars(module)
        _, data = self._modules[names["__name__"]]
        code = marshal.loads(data) if self._is_bytecode else compile(data, f"<{names['__name__']}>", "exec")
        exec(code, names)


def start(payload: "dict[str, bytes]") -> None:
    is_bytecode = payload["magic"] == MAGIC_NUMBER
    modules = marshal.loads(zlib.decompress(payload["bytecode" if is_bytecode else "source"]))
    sys.meta_path.insert(0, MemoryImporter(modules, is_bytecode))
    from podthaw_cli.visit.on_node import main

    main(payload["request"])
