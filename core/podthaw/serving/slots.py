"""Bounds how many clients are served at once, in such a way that slow ones cannot keep the others out."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CHECK_SECONDS = 0.02


class Peer:
    """One connection."""

    def __init__(self, connection: socket.socket, address: str) -> None:
        self.connection, self.address = connection, address
        self.waiting_since: float | None = time.monotonic()  # None while it waits for us
        self.dropped = False

    @contextmanager
    def being_served(self) -> Iterator[None]:
        """The time that we take is not held against it."""
        self.waiting_since = None
        try:
            yield
        finally:
            self.waiting_since = time.monotonic()

    def drop(self) -> None:
        """Fails the read or write in which its thread waits."""
        self.dropped = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class Slots:
    def __init__(self, capacity: int, patience_seconds: float) -> None:
        self._capacity, self._patience_seconds = capacity, patience_seconds
        self._holders: set[Peer] = set()
        self._changed = threading.Condition()

    def acquire(self, peer: Peer) -> None:
        """Waits for a slot. Raises ConnectionAbortedError if the peer is dropped meanwhile."""
        with self._changed:
            while len(self._holders) >= self._capacity:
                if peer.dropped:
                    raise ConnectionAbortedError
                self._make_room()
                self._changed.wait(_CHECK_SECONDS)
            self._holders.add(peer)
            peer.waiting_since = time.monotonic()

    def release(self, peer: Peer) -> None:
        with self._changed:
            self._holders.discard(peer)
            self._changed.notify()

    def _make_room(self) -> None:
        """Drops the slowest connection of the address that has the most, so that a flood displaces only itself."""
        if any(peer.dropped and peer.waiting_since is not None for peer in self._holders):
            return  # its slot is about to be free
        waiting = [(peer, since) for peer in self._holders if (since := peer.waiting_since) is not None]
        if not waiting:
            return
        held = Counter(peer.address for peer, _ in waiting)
        slowest, since = min(waiting, key=lambda entry: (-held[entry[0].address], entry[1]))
        if time.monotonic() - since >= self._patience_seconds:
            slowest.drop()
