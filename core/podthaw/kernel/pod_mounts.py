"""Reads the mount table of any process. In a user namespace, a pod with no privileges can make it as long as it likes."""

import re

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import Mount

_MAX_MOUNTS, _MAX_BYTES = 10_000, 4 << 20
_WIDEST_TEXT = 16  # a stray byte becomes four characters, of up to four bytes each
# 36 35 0:52 / /data rw,relatime shared:1 - fuse.s3fs s3fs rw
_DEVICE = re.compile(rb"\d+ \d+ (\d+:\d+) ")


def devices_seen_by(tree: Tree, pid: int) -> set[str]:
    """Empty if the table cannot be read."""
    matches = map(_DEVICE.match, tree.lines(f"proc/{pid}/mountinfo"))
    return {match[1].decode() for match in matches if match}


def pod_mounts(tree: Tree, path: str) -> list[Mount] | None:
    """None if the table cannot be read, or is too long."""
    lines, size = [], 0
    for line in tree.lines(path):
        lines.append(line)
        size += len(line) if line.isascii() else _WIDEST_TEXT * len(line)
        if size > _MAX_BYTES or len(lines) > _MAX_MOUNTS:
            return None
    return parse.mountinfo(b"".join(lines))
