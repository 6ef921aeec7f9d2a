"""The kernel's lines about faults, in the forms of each architecture and age, and from names that imitate them."""

import pytest

from podthaw.api.ending import Fault
from podthaw.node.tree import LiveTree
from podthaw.reading import Unread
from podthaw.usage.fault_log import parse_fault
from podthaw_sidecar.sampler import oom
from tests.support.fake_node import put

# From a node with Linux 6.1.
REAL = (
    "sh[1326]: segfault at 7ffd0606ffd4 ip 000000000052b2c8 sp 00007ffd0606ffc0 error 6 in busybox[401000+184000] "
    "likely on CPU 1 (core 1, socket 0)"
)
SEGFAULT = ": segfault at 0 ip 00007f0000001139 sp 00007ffd1c2e9a10 error "


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (REAL, Fault("sh", "segfault", "0x7ffd0606ffd4", "Write", "busybox", mapping_offset="0x12a2c8")),
        (
            f"a b[1326]{SEGFAULT}4 in libc.so.6[27139,7f0000001000+1000] likely on CPU 0 (core 0, socket 0)",
            Fault("a b", "segfault", "0x0", "Read", "libc.so.6", offset="0x27139"),
        ),
        (f"jit[1326]{SEGFAULT}14", Fault("jit", "segfault", "0x0", "Execute")),
        (f"jump[1326]{SEGFAULT}14 in next.so[7f0000002000+1000]", Fault("jump", "segfault", "0x0", "Execute")),
        (
            "traps: app[1326] general protection ip:40150f sp:7ffc5e0 error:0 in app[401000+78000]",
            Fault("app", "general protection", library="app", mapping_offset="0x50f"),
        ),
        (
            "traps: app[1326] general protection fault ip:40150f sp:7ffc5e0 error:0",
            Fault("app", "general protection fault"),
        ),
        ("traps: app[1326] trap invalid opcode ip:4 sp:7 error:0", Fault("app", "invalid opcode")),
        ("traps: app[1326] trap divide error ip:4 sp:7 error:0", Fault("app", "divide error")),
        ("traps: app[1326] trap int3 ip:4 sp:7 error:0", Fault("app", "int3")),
        (
            "app[1326]: unhandled exception: DABT (lower EL), ESR 0x92000046, level 2 translation fault in app[400000+7d000]",
            Fault("app", "level 2 translation fault", access="Write", library="app"),
        ),
        (
            "app[1326]: unhandled exception: IABT (lower EL), ESR 0x0000000082000004, level 0 translation fault",
            Fault("app", "level 0 translation fault", access="Execute"),
        ),
        (
            "app[1326]: unhandled exception: undefined instruction in app[6d4,400000+7d000]",
            Fault("app", "undefined instruction", library="app", offset="0x6d4"),
        ),
    ],
)
def test_each_form_is_read(line, fault):
    logged = parse_fault(5, line)
    assert (logged.at, logged.kernel_pid, logged.fault) == (5, 1326, fault)


@pytest.mark.parametrize("name", ["x[1]: segfault ", "[1]", "traps: x[1] tra", r"\x0a" * 15, "", r"\x41[1]: segfa"])
@pytest.mark.parametrize("library", ["app", f"x[1]{SEGFAULT}4", "y[1] trap int3 ip:4 sp:7 error:0"])
def test_no_name_lays_a_fault_on_another_process(name, library):
    for line in (
        f"{name}[1326]{SEGFAULT}6 in {library}[7f0000001000+1000]",
        f"traps: {name}[1326] trap int3 ip:7f0000001001 sp:7 error:0 in {library}[7f0000001000+1000]",
    ):
        logged = parse_fault(0, line)
        assert (logged.kernel_pid, logged.fault.command, logged.fault.library) == (1326, name, library)


def test_a_line_that_only_quotes_a_fault_is_none():
    assert parse_fault(0, f"audit: type=1400 name=/tmp/x[1]{SEGFAULT}4") is None


def test_the_sidecar_keeps_the_kernels_recent_faults_and_says_when_it_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(oom.time, "clock_gettime", lambda _: oom.time.monotonic())
    forged = REAL.replace("1326", "7")
    records = f"6,1,1000000,-;{forged}\n12,2,990000000,-;{forged}\n6,3,990000000,-;{REAL}\n"
    put(tmp_path / "dev/kmsg", records)
    watch = oom.KillWatch(LiveTree(tmp_path), lambda: 1000)
    assert isinstance(watch.faults(), Unread)
    with pytest.raises(OSError, match="ended"):
        watch._follow_the_log()
    assert [fault.kernel_pid for fault in watch.faults()] == [1326]
