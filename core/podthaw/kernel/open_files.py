"""Counts a process's file descriptors."""

import os
from itertools import islice

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import ProcessSample

_MOST_LISTED = 70_000  # a tenth of a second, and enough for the common limit of 65,536


def _count(folder: str) -> bytes | None:
    """From Linux 6.2 the folder's size is the count. A plain folder's size means something else."""
    info = os.stat(folder)
    if info.st_size and info.st_blksize == 1024 and not info.st_blocks:
        return b"%d\n" % info.st_size
    with os.scandir(folder) as entries:
        listed = sum(1 for _ in islice(entries, _MOST_LISTED + 1))
    return b"%d\n" % listed if listed <= _MOST_LISTED else None


def add_open_files(tree: Tree, sample: ProcessSample, before: ProcessSample | None) -> None:
    """The limit seldom changes, so it is read again only when the count has."""
    folder = f"proc/{sample.stat.pid}"
    sample.open_files = parse.number(tree.measure(f"{folder}/fd-count", lambda: _count(f"{tree.prefix}{folder}/fd")))
    if before and before.open_files == sample.open_files and before.stat.command == sample.stat.command:
        sample.open_files_limit = before.open_files_limit
    elif sample.open_files is not None:
        sample.open_files_limit = parse.open_files_limit(tree.read(f"{folder}/limits"))
