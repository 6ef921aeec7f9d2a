"""The seccomp filter of an inspection's tools, on real processes."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from podthaw_sidecar.inspect import tools
from podthaw_sidecar.inspect.tools import Rights, ToolFailed, ToolRun

MACHINE = os.uname().machine
# From the kernel's tables, and not from libseccomp: on x86-64, and on arm64.
NUMBERS = {
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "mount": (165, 40),
    "umount2": (166, 39),
    "bpf": (321, 280),
    "io_uring_setup": (425, 425),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fsopen": (430, 430),
    "pidfd_getfd": (438, 438),
    "socket": (41, 198),
}
# Each script prints an errno, or 0. Every argument is invalid, so a call that gets past the filter does nothing.
CALL = """import ctypes
result = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, [{}] + [-1] * 6))
print(ctypes.get_errno() if result < 0 else 0)"""
X32_GETPID = CALL.format(0x40000000 | 39)
I386_GETPID = """import ctypes, mmap
code = mmap.mmap(-1, 8, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
code.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20; int 0x80; ret
result = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()
print(max(0, -result))"""


def python(script):
    return [sys.executable, "-I", "-S", "-c", script]


def call(name):
    return CALL.format(NUMBERS[name][("x86_64", "aarch64").index(MACHINE)])


def assert_the_filter_denies(script):
    """Compares it with the same script, with all the same rights, under no filter."""
    unfiltered = subprocess.run(python(script), capture_output=True, text=True)
    assert not unfiltered.stderr
    if unfiltered.returncode < 0 or int(unfiltered.stdout) == errno.EPERM:
        pytest.skip("this machine refuses the call even with no filter")
    assert int(ToolRun("it", python(script), Rights(64), 30).output()) == errno.EPERM


@pytest.fixture
def rights_kept(monkeypatch):
    """A missing capability gives EPERM too, which would hide a hole in the filter."""
    monkeypatch.setattr(tools, "_setpriv_command", lambda rights: [])


@pytest.mark.usefixtures("rights_kept")
@pytest.mark.parametrize("name", NUMBERS)
def test_the_call_is_denied(name):
    assert_the_filter_denies(call(name))


@pytest.mark.skipif(MACHINE != "x86_64", reason="only on x86-64 can a 64-bit process use another ABI")
@pytest.mark.usefixtures("rights_kept")
@pytest.mark.parametrize("script", [X32_GETPID, I386_GETPID], ids=["x32", "i386"])
def test_even_a_harmless_call_of_another_abi_is_denied(script):
    assert_the_filter_denies(script)


def test_a_tool_with_the_right_to_sockets_gets_one_and_is_still_filtered():
    script = "import socket; socket.socket(socket.AF_UNIX).close(); print(open('/proc/self/status').read())"
    status = ToolRun("it", python(f"{script}\n{call('ptrace')}"), Rights(64, sockets=True), 30).output()
    assert "NoNewPrivs:\t1" in status and int(status.split()[-1]) == errno.EPERM


@pytest.mark.usefixtures("rights_kept")
@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("confine._LIBSECCOMP = 'libmissing.so.2'", "libmissing.so.2: cannot open shared object file"),
        ("confine._FORBIDDEN_CALLS += ('too_new',)", "libseccomp cannot forbid too_new"),
        ("confine.forbid_calls(['seccomp', 'prctl'])", "the kernel takes no seccomp filter"),
    ],
    ids=["no library", "an unknown call", "the kernel refuses"],
)
def test_a_tool_that_cannot_be_confined_does_not_run(tmp_path, monkeypatch, fault, reason, measured):
    folder = str(Path(tools._CONFINE).parent)
    wrapper = tmp_path / "faulty.py"
    wrapper.write_text(f"import sys; sys.path.append({folder!r}); import confine; {fault}; confine.main(*sys.argv[1:])")
    monkeypatch.setattr(tools, "_CONFINE", str(wrapper))
    with pytest.raises(ToolFailed, match=f"^touch failed: it cannot be confined: {reason}.*$"):
        ToolRun("touch", ["touch", str(tmp_path / "ran")], Rights(64, measured=measured), 30).output()
    assert not (tmp_path / "ran").exists()
