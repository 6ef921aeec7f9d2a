"""Becomes a tool, with limits: `python -I -S confine.py MEBIBYTES SECONDS SOCKETS MEASURED COMMAND...`.

It is a program of its own because a process with threads cannot safely do this between fork and exec.
"""

import ctypes
import os
import resource
import struct
import sys

_LARGEST_FILE_BYTES = 64 << 20
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _FILTER_MODE = 22, 38, 2
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _DENY = 0x7FFF0000, 0x00050001  # with EPERM
# Each architecture's audit number, its socket(2), and then ptrace, process_vm_writev, mount, umount2 and bpf.
_CALLS = {
    "x86_64": (0xC000003E, 41, (101, 311, 165, 166, 321)),
    "aarch64": (0xC00000B7, 198, (117, 271, 40, 39, 280)),
}
# On both: io_uring_setup, open_tree, move_mount, fsopen and pidfd_getfd.
_NEWER_CALLS = (425, 428, 429, 430, 438)
_X32_CALLS = 0x40000000


def _forbid_calls(sockets: bool) -> None:
    architecture, socket, others = _CALLS[os.uname().machine]
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _DENY), (_LOAD, 0, 0, 0)]
    steps += [(_IF_AT_LEAST, 0, 1, _X32_CALLS), (_RETURN, 0, 0, _DENY)]
    for number in (*others, *_NEWER_CALLS, *[socket] * (not sockets)):
        steps += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _DENY)]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    if prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(_PR_SET_SECCOMP, _FILTER_MODE, ctypes.addressof(program), 0, 0):
        raise OSError(ctypes.get_errno(), "the kernel takes no seccomp filter")


def _go_on_in_a_child() -> None:
    """The parent ends its standard error with the child's peak memory. The sidecar's own child inherits the sidecar's."""
    if child := os.fork():
        _, status, usage = os.wait4(child, 0)
        code = os.waitstatus_to_exitcode(status)
        if code:
            print(f"\nit was ended by signal {-code}" if code < 0 else f"\nstatus {code}", file=sys.stderr)
        print(f"\npeak KiB: {usage.ru_maxrss}", file=sys.stderr)
        sys.exit(1 if code else 0)


def main(mebibytes: str, seconds: str, sockets: str, measured: str, *command: str) -> None:
    if measured == "True":
        _go_on_in_a_child()
    for kind, most in (
        (resource.RLIMIT_DATA, int(mebibytes) << 20),
        (resource.RLIMIT_CPU, int(seconds)),  # which also holds if the sidecar dies first
        (resource.RLIMIT_FSIZE, _LARGEST_FILE_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (most, most))
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    _forbid_calls(sockets == "True")
    os.execvp(command[0], command)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, KeyError) as error:
        sys.exit(f"it cannot be confined: {error}")
