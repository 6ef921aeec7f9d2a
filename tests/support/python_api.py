"""The Python names that programs can depend on, and the calls that they take.

`python -m tests.support.python_api`, run with a release's packages first on PYTHONPATH, adds that release's to
tests/released/python-api.json.
"""

import ast
import enum
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

PINNED = Path(__file__).parents[1] / "released/python-api.json"
PROGRAMS = ("podthaw_sidecar", "podthaw_operator", "podthaw_cli")


def _parameters(function):
    """Each as a letter for its kind, its name, and `=` if it has a default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a class with a builtin's constructor
        return []
    return [f"{'pa*k+'[p.kind]}:{p.name}{'=' * (p.default is not p.empty)}" for p in parameters]


def describe(value):
    """A list for what can be called, a string for an enum's value, and None for anything else."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else None
    callable_ = inspect.isroutine(value) or (inspect.isclass(value) and not issubclass(value, enum.Enum))
    return _parameters(value) if callable_ else None


def still_fits(released, today):
    """Whether every call that the released form took is still taken."""
    if not isinstance(released, list) or not isinstance(today, list):
        return released is None or released == today
    kept = all(new in (old, f"{old}=") for old, new in zip(released, today, strict=False))
    added = today[len(released) :]
    return kept and len(today) >= len(released) and all(new.endswith("=") or new[0] in "*+" for new in added)


def _defined_in(module):
    for node in ast.parse(inspect.getsource(module)).body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        names = [found.id for target in targets if target for found in ast.walk(target) if isinstance(found, ast.Name)]
        for name in [node.name] if hasattr(node, "name") else names:
            value = getattr(module, name)
            if not name.startswith("_") and name != "log" and type(value).__name__ != "TypeVar":
                yield name, value


def names_of(module_name):
    found = {}
    for name, value in _defined_in(importlib.import_module(module_name)):
        found[name] = describe(value)
        if inspect.isclass(value) and value.__module__ == module_name:
            members = [member for member in vars(value) if not member.startswith("_")]
            found |= {f"{name}.{member}": describe(getattr(value, member)) for member in members}
    return found


if __name__ == "__main__":
    package = importlib.import_module("podthaw")
    modules = [module.name for module in pkgutil.walk_packages(package.__path__, "podthaw.")]
    api = {name: names for name in modules if (names := names_of(name))}
    api |= {f"{program}.main": {"main": []} for program in PROGRAMS}
    for name, names in json.loads(PINNED.read_text()).items():
        api[name] = api.get(name, {}) | names
    rows = [f"{json.dumps(name)}: {json.dumps(names, sort_keys=True)}" for name, names in sorted(api.items())]
    PINNED.write_text("{\n" + ",\n".join(rows) + "\n}\n")
