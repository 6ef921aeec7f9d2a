"""A value, or the reason why there is none.

A read that fails must never pass for an empty answer: "no pod uses the claim" and "you may not list pods" call for
different steps. So a reader returns `Reading[T]`, and mypy makes each caller deal with `Unread` before it can use the value.
"""

from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from msgspec import Struct

T = TypeVar("T")


class Unread(Struct, frozen=True):
    what: str  # such as "the pods of shop"
    why: str = ""  # such as "access denied"

    def __str__(self) -> str:
        return f"{self.what}: {self.why}" if self.why else self.what


Reading: TypeAlias = T | Unread

# For a gap that would be noise to the user, such as each object that a saved file happens to lack.
NOT_WORTH_TELLING = Unread("")
NOT_SAVED = "not saved"  # why saved files cannot answer a query
DENIED = "access denied"
NO_PODTHAW = "podthaw is not installed"


def value_or(reading: Reading[T], default: T) -> T:
    return default if isinstance(reading, Unread) else reading


def unread_among(readings: Iterable[object]) -> list[str]:
    """What to tell the user of the readings that failed, each once."""
    failed = (reading for reading in readings if isinstance(reading, Unread) and reading != NOT_WORTH_TELLING)
    return list(dict.fromkeys(map(str, failed)))
