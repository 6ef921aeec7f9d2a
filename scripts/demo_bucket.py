"""For the demo: a FUSE server on /mnt/bucket that takes every read and answers none. It ends when its connection is aborted."""

import ctypes
import os
import struct
from contextlib import suppress

MOUNT = b"/mnt/bucket"
LOOKUP, FORGET, GETATTR, OPEN, READ, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42
ROOT, FILE, DIRECT_IO, NOT_IMPLEMENTED, DETACH = 1, 2, 1, -38, 2


def attributes(node: int) -> bytes:
    mode = 0o40755 if node == ROOT else 0o100644
    return struct.pack("=6Q10I", node, 9, 0, 0, 0, 0, 0, 0, 0, mode, 1, 0, 0, 0, 0, 0)


def serve(device: int) -> None:
    while request := os.read(device, 1 << 20):
        _, operation, unique, node = struct.unpack_from("=IIQQ", request)
        if operation in (READ, INTERRUPT, FORGET, BATCH_FORGET):
            continue
        reply = {
            INIT: struct.pack("=4I2HI", 7, 22, 0, 0, 0, 0, 4096),
            LOOKUP: struct.pack("=4Q2I", FILE, 0, 60, 60, 0, 0) + attributes(FILE),
            GETATTR: struct.pack("=Q2I", 60, 0, 0) + attributes(node),
            OPEN: struct.pack("=Q2I", 0, DIRECT_IO, 0),
        }.get(operation, b"")
        os.write(device, struct.pack("=IiQ", 16 + len(reply), 0 if reply else NOT_IMPLEMENTED, unique) + reply)


if __name__ == "__main__":
    libc, device = ctypes.CDLL(None, use_errno=True), os.open("/dev/fuse", os.O_RDWR)
    libc.umount2(MOUNT, DETACH)  # of an earlier run
    os.makedirs(MOUNT, exist_ok=True)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    if libc.mount(b"bucket", MOUNT, b"fuse.bucket", ctypes.c_ulong(0), options):
        raise OSError(ctypes.get_errno(), "cannot mount")
    print("mounted", flush=True)
    with suppress(OSError):
        serve(device)
    libc.umount2(MOUNT, DETACH)
