"""The kernel log's lines about a program's fault."""

from msgspec import Struct

from podthaw.api.ending import Fault


class LoggedFault(Struct, frozen=True):
    at: float  # seconds since boot
    kernel_pid: int  # of the thread
    fault: Fault
