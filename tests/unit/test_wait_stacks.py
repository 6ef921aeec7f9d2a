"""Waits that only the kernel stack tells, on a /proc of plain files. tests/node has a real FUSE mount that hangs."""

import os

import pytest

from podthaw.api.inspection import Profile, Wait
from podthaw.api.usage import Cpu, Process, UsageStatus
from podthaw.node.tree import LiveTree
from podthaw_sidecar.inspect.sleepers import WaitReader, read_sleeper
from podthaw_sidecar.inspect.summary import activity_verdict
from podthaw_sidecar.inspect.waits import PodThreads, thread_waits
from tests.support.fake_node import put

PIPE, FUSE_FILE, DISK_FILE = 3, 4, 5
# The numbers on x86-64 and on arm64, and the first arguments.
CALLS = {
    "read": (0, 63, FUSE_FILE),
    "read a disk": (0, 63, DISK_FILE),
    "write": (1, 64, PIPE),
    "sendfile": (40, 71, PIPE, FUSE_FILE),
    "splice": (275, 76, FUSE_FILE, 0, PIPE),
    "copy_file_range": (326, 285, FUSE_FILE, 0, DISK_FILE),
    "flock": (73, 32, FUSE_FILE),
    "futex": (202, 98, 4096),
    "io_uring_enter": (426, 426, 9),
}
FUSE = "request_wait_answer fuse_simple_request fuse_direct_io fuse_file_read_iter"  # as in the recording fuse-v2
PAGE = "folio_wait_bit_common filemap_get_pages filemap_splice_read"


def wait_in(root, call, stack, state="S"):
    task, frames = root / "proc/7/task/7", stack.split()
    on_x86, on_arm, *arguments = CALLS.get(call, (None, None))
    number = on_x86 if os.uname().machine == "x86_64" else on_arm
    words = " ".join(map(hex, [*arguments, *[0] * 6][:6]))
    put(task / "syscall", f"{f'{number} {words}' if call else -1} 0x7ffc00000000 0x7f0000000000\n")
    put(task / "status", f"Name:\tapp\nState:\t{state} (sleeping)\nTgid:\t7\nPid:\t7\nPPid:\t1\n")
    put(task / "wchan", frames[0] if frames else "0")
    put(task / "stack", "".join(f"[<0>] {frame}+0x1/0x2\n" for frame in frames))
    mounts = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:52 / /data rw shared:1 - fuse.s3fs s3fs rw\n"
    put(root / "proc/7/mountinfo", mounts)
    (root / "proc/7/fd").mkdir()
    for descriptor, target, mount in ((PIPE, "pipe:[9]", 9), (FUSE_FILE, "/data/file", 2), (DISK_FILE, "/copy", 1)):
        (root / f"proc/7/fd/{descriptor}").symlink_to(target)
        put(root / f"proc/7/fdinfo/{descriptor}", f"flags:\t02\nmnt_id:\t{mount}\n")
    sleeper = read_sleeper(tree := LiveTree(root), 7, 7)
    WaitReader(tree, [7]).complete(sleeper)
    sleeper.woke = False
    [wait] = thread_waits(PodThreads([sleeper], {7: Process(7, 1, "app", state, 0, 2, 0, 0, 0, 0)}, lambda pid: None))
    return f"{wait.standstill}: {wait.waits_for}"


@pytest.mark.parametrize("state", ["S", "D"])
@pytest.mark.parametrize("call", ["sendfile", "splice", "copy_file_range", "read"])
@pytest.mark.parametrize("stack", [FUSE, PAGE])
def test_a_hung_fuse_server_is_named_with_its_file(tmp_path, call, stack, state):
    assert wait_in(tmp_path, call, stack, state) == f"Blocked: a FUSE server, in {stack.split()[0]} on /data/file"


@pytest.mark.parametrize(
    ("call", "stack", "words"),
    [
        ("write", "handle_userfault handle_mm_fault pipe_write", "Blocked: a userfaultfd handler"),
        ("write", f"{FUSE} handle_mm_fault pipe_write", "Blocked: a FUSE server"),
        ("write", "seccomp_do_user_notification __seccomp_filter", "Blocked: a seccomp supervisor"),
        ("read", "fanotify_handle_event fsnotify vfs_read", "Blocked: a fanotify listener"),
        ("futex", "do_freezer_trap get_signal", "Blocked: its cgroup to be thawed"),
        ("flock", "request_wait_answer fuse_setlk", "Blocked: a FUSE server to grant a lock on /data/file"),
        (None, f"{FUSE} handle_mm_fault", "Blocked: a FUSE server"),
        ("read a disk", PAGE, "Blocked: a block device, in folio_wait_bit_common on /copy"),
        ("sendfile", "", "Unclear: either end of a copy from /data/file to pipe:[9]"),
    ],
)
def test_the_stack_overrules_the_system_call(tmp_path, call, stack, words):
    assert wait_in(tmp_path, call, stack).startswith(words)


@pytest.mark.parametrize(
    ("call", "stack"),
    [
        ("read", "fuse_dev_do_read fuse_dev_read"),
        ("io_uring_enter", "io_schedule io_cqring_wait"),
        ("read", "kfd_wait_on_events"),
    ],
)
def test_a_healthy_wait_for_work_is_not_blocked(tmp_path, call, stack):
    assert wait_in(tmp_path, call, stack).startswith("Unclear")


def test_a_page_that_a_server_is_to_fill_is_no_wait_on_disk():
    profile = Profile("proc", waits=[Wait("folio_wait_bit_common", 1, "FUSE")])
    assert activity_verdict(UsageStatus(cpu=Cpu(0)), profile)[1].startswith("waiting on a FUSE server")
