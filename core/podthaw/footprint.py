"""Keeps the memory of a program that runs for months close to what it uses."""

import ctypes
import gc
import threading
import time

_PR_SET_THP_DISABLE = 41
COLLECTION_SECONDS = 120


def refuse_huge_pages() -> None:
    """Where transparent huge pages are set to `always`, the kernel can give 2 MiB to a thread's stack that needs 12 KiB,
    and khugepaged fills in what the heaps have not used. Should the call fail, that costs only memory."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def collect_regularly() -> None:
    """Python keeps up to 2,000 freed tuples of each size, and only a full collection gives them back.
    A program that makes few cycles does not set one off by itself for hours."""

    def collect() -> None:
        while True:
            time.sleep(COLLECTION_SECONDS)
            gc.collect()

    gc.freeze()  # what was imported never becomes garbage, so collections need not walk it
    threading.Thread(target=collect, name="collections", daemon=True).start()
