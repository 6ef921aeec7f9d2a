"""Fills in the placeholders of next steps and commands, quoted for the shell."""

import re
import shlex
from string import Formatter

from podthaw.bundle.case import Case

# In the evidence a long name is cut, and a byte that is not text becomes an escape that a real name could hold too.
_INEXACT = re.compile(r"…|\\x[89a-f][0-9a-f]")
_LONGEST_VALUE = 1000
UNNAMED_NODE = "the node"  # of a recording with no objects


def pod_placeholders(case: Case) -> dict[str, str]:
    values = {"node": case.node_name or UNNAMED_NODE, "uid": case.uid}
    if case.pod:
        values |= {"pod": case.pod.metadata.name, "namespace": case.pod.metadata.namespace or "default"}
    return values


def _quote(value: str) -> str:
    """For the shell, on one line of printable text. A backtick would seem to end the command."""
    if value is UNNAMED_NODE:
        return value
    if value.isprintable() and "`" not in value:
        return shlex.quote(value)
    plain = (char if char.isprintable() and char not in "\\'`" else _octal(char) for char in value)
    return f"$'{''.join(plain)}'"


def _octal(char: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in char.encode(errors="replace"))


def _placeholders(text: str) -> list[str]:
    return [name for _, name, _, _ in Formatter().parse(text) if name]


def fits(text: str, values: dict[str, str]) -> bool:
    return all(values.get(name) for name in _placeholders(text))


def fill(text: str, values: dict[str, str], is_a_command: bool = False) -> str:
    """A pod can choose some of the values. One that is unknown or inexact is its name in capitals, and is never cut."""
    names = {name: values.get(name) or "" for name in _placeholders(text)}
    inexact = [name for name, value in names.items() if _INEXACT.search(value) or len(value) > _LONGEST_VALUE]
    filled = {name: _quote(value) if value and name not in inexact else name.upper() for name, value in names.items()}
    note = f"{' #' * is_a_command} Fill in {' and '.join(map(str.upper, inexact))} yourself: the name is too long, or not text."
    return text.format_map(filled) + (note if inexact else "")
