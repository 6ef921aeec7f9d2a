"""Prints a pod's checkups for `describe`."""

from collections.abc import Iterator

from podthaw.api.checkup import Checkup, Listener
from podthaw.explain.probes.node_view import address_of, wait_in_words
from podthaw.text import printable
from podthaw_cli.render.output import format_age, say


def _listener(listener: Listener) -> str:
    notes = [f"{listener.queued} not accepted"] if listener.queued else []
    if listener.is_own is False:
        notes.append("not its own")
    return f"{address_of(listener)} ({', '.join(notes)})" if notes else address_of(listener)


def _rows(checkup: Checkup) -> Iterator[tuple[str, str]]:
    if checkup.listeners is None:
        yield "Listens", "not read"
    else:
        yield "Listens", ", ".join(map(_listener, checkup.listeners)) or "on no TCP port"
    if checkup.frozen:
        yield "State", "frozen"
    elif checkup.stopped:
        yield "State", f"{checkup.stopped} is stopped"
    shares = (
        ("throttled", checkup.throttled_time_percent),
        ("waits for a CPU", checkup.cpu_stall_percent),
        ("waits for memory", checkup.memory_stall_percent),
        ("waits for I/O", checkup.io_stall_percent),
    )
    if held := [f"{words} {percent}%" for words, percent in shares if percent]:
        yield "Held", ", ".join(held)
    if checkup.waits is None:
        yield "Threads", "not read"
    for wait in checkup.waits or ():
        yield "Threads", f"{wait_in_words(wait)} ({wait.standstill})"


def print_checkups(checkups: list[Checkup], now: float | None) -> None:
    for checkup in checkups:
        when = f"{format_age(checkup.at, now)} ago" if now else f"at {checkup.at}"
        say()
        say(printable(f"  Checkup of container {checkup.container}, {when}:"))
        for label, text in _rows(checkup):
            say(f"    {label:<9}{printable(text)}")
