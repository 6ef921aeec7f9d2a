"""Hands a key or a certificate to ssl, which loads them only from a path."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def as_file(data: bytes) -> Iterator[Path]:
    """On Linux the file is in memory, so the operator needs no writable folder. Elsewhere it is removed at once."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("pem"), "wb", buffering=0) as file:
            file.write(data)
            yield Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.TemporaryDirectory() as folder:  # which only this user can enter
            path = Path(folder, "pem")
            path.write_bytes(data)
            yield path
