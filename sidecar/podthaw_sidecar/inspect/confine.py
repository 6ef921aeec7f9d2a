"""Sets resource limits and a seccomp filter on itself, and then execs a tool.

    python -I -S confine.py MEBIBYTES SECONDS SOCKETS MEASURED COMMAND...

It is a program of its own because a process with threads cannot safely do this between fork and exec. If any step fails,
it prints one line and the tool does not run.
"""

import ctypes
import os
import resource
import sys
from collections.abc import Iterable

_MAX_FILE_BYTES = 64 << 20
_FORBIDDEN_CALLS = (
    *("ptrace", "process_vm_writev", "pidfd_getfd"),
    *("mount", "umount", "umount2", "open_tree", "move_mount", "fsopen"),
    "bpf",
    "io_uring_setup",  # seccomp does not see what a ring does, such as opening a socket
)

_LIBSECCOMP = "libseccomp.so.2"
# From seccomp.h.
_SCMP_ACT_ALLOW = 0x7FFF0000
_SCMP_ACT_EPERM = 0x00050001  # SCMP_ACT_ERRNO(EPERM)
_SCMP_FLTATR_ACT_BADARCH = 2


def _check(result: int, step: str) -> None:
    """libseccomp returns a negative errno."""
    if result < 0:
        raise OSError(f"libseccomp cannot {step}: {os.strerror(-result)}")


def forbid_calls(names: Iterable[str]) -> None:
    """Makes these system calls fail with EPERM, in this process and all that it starts. It also sets no_new_privs."""
    library = ctypes.CDLL(_LIBSECCOMP)
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_SCMP_ACT_ALLOW))
    if not context:
        raise OSError("libseccomp cannot create a filter")
    # The filter knows only the native ABI. Every call of another one, such as i386, x32 or 32-bit Arm, gets this action.
    _check(library.seccomp_attr_set(context, _SCMP_FLTATR_ACT_BADARCH, _SCMP_ACT_EPERM), "forbid other ABIs")
    for name in names:
        number = library.seccomp_syscall_resolve_name(name.encode())  # -1 for an unknown name, which fails below
        _check(library.seccomp_rule_add_array(context, _SCMP_ACT_EPERM, number, 0, None), f"forbid {name}")
    if library.seccomp_load(context) < 0:  # libseccomp replaces the kernel's errno with one of its own
        raise OSError("the kernel takes no seccomp filter")


def _fork_and_measure() -> None:
    """Returns only in the child. The parent waits for it, and prints its peak memory as the last line of standard error.

    The sidecar cannot measure this itself: a direct child of the sidecar inherits the sidecar's peak.
    """
    child = os.fork()
    if child == 0:
        return
    _, status, usage = os.wait4(child, 0)
    code = os.waitstatus_to_exitcode(status)
    if code:
        print(f"\nit was ended by signal {-code}" if code < 0 else f"\nstatus {code}", file=sys.stderr)
    print(f"\npeak KiB: {usage.ru_maxrss}", file=sys.stderr)
    sys.exit(1 if code else 0)


def _set_limits(mebibytes: int, cpu_seconds: int) -> None:
    for kind, limit in (
        (resource.RLIMIT_DATA, mebibytes << 20),
        (resource.RLIMIT_CPU, cpu_seconds),  # ends the tool even if the sidecar dies first
        (resource.RLIMIT_FSIZE, _MAX_FILE_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (limit, limit))
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def main(mebibytes: str, seconds: str, sockets: str, measured: str, *command: str) -> None:
    try:
        if measured == "True":
            _fork_and_measure()
        _set_limits(int(mebibytes), int(seconds))
        forbid_calls(_FORBIDDEN_CALLS if sockets == "True" else (*_FORBIDDEN_CALLS, "socket"))
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"it cannot be confined: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
