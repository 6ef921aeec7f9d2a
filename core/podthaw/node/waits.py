"""What kernel stacks and process names mean. To teach podthaw a new wait, add a row to `WAITS`.

The patterns match the function names of /proc/PID/stack, as `parse.stack` gives them:

    rpc_wait_bit_killable, __rpc_execute, rpc_execute, rpc_run_task, nfs4_do_call_sync, …
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

KUBELETS = ("kubelet", "kubelite", "hyperkube", "k3s", "k3s-server", "k3s-agent")  # the programs that hold one
RUNTIMES = ("containerd", "crio")
CONMON = "conmon"


class WaitKind(NamedTuple):
    blocker: str
    symbols: re.Pattern[str]  # matched against the start of every frame, since the top one is often generic
    filesystems: tuple[str, ...]
    waiting_for: str
    spins: bool = False  # the task can be running, with another stack each time


def _any(*prefixes: str) -> re.Pattern[str]:
    return re.compile("|".join(prefixes))


# The first row that matches wins: a write to a frozen or remote filesystem can pass through the block layer too.
WAITS = (
    WaitKind("GPU", _any("uvm_", "nv_", r"_nv\d+", "nvidia_", "os_acquire_", "amdgpu_", "kfd_", "dma_fence_"), (), "the GPU driver", True),
    WaitKind("FrozenFilesystem", _any("percpu_rwsem_wait$", "__sb_start_write", "sb_start_"), ("ext", "xfs", "btrfs", "f2fs"), "a frozen filesystem"),
    WaitKind("NFS", _any("rpc_wait", "__rpc_execute", "rpc_execute", "rpc_run_task", "nfs[34]?_", "__nfs_"), ("nfs",), "an NFS server"),
    WaitKind("CIFS", _any("cifs_", "smb2_", "SMB2_", "wait_for_response$", "compound_send_recv"), ("cifs", "smb3"), "an SMB server"),
    WaitKind("Ceph", _any("ceph_", "__ceph_", "rbd_"), ("ceph",), "a Ceph cluster"),
    # fuse_dev_* is a server that waits for work, which is healthy.
    WaitKind("FUSE", _any("request_wait_answer", "_?_?fuse_(?!dev_)"), ("fuse", "virtiofs"), "a FUSE server"),
    WaitKind(
        "BlockDevice",
        _any(
            *("io_schedule", "blk_", "__bio_queue_enter", "submit_bio_wait", "dm_", "md_", "jbd2_", "xlog_"),
            *("wait_transaction_locked", "__wait_on_buffer", "bit_wait_io", "folio_wait_", "wait_on_page_"),
            *("__iomap_dio_rw", "__?blkdev_", "blkdev_", "rq_qos_wait", "balance_dirty_pages"),
        ),
        ("ext", "xfs", "btrfs", "f2fs"),
        "a block device",
    ),
)  # fmt: skip

# percpu_rwsem_wait also guards forks and cgroup moves, which have nothing to do with a filesystem.
_NOT_A_FILESYSTEM = _any("cgroup_", "cpus_read_lock", "copy_process", "exit_signals")
_REFRIGERATOR = _any("__refrigerator")
_EXITING = _any("zap_pid_ns_processes")
_MEMORY_STARVED = _any("mem_cgroup_handle_over_high", "__mem_cgroup_handle_over_high", "mem_cgroup_oom_synchronize")
_FREEZABLE = _any(
    *("__refrigerator", "do_freezer_trap", "get_signal", "hrtimer_nanosleep", "do_nanosleep", "do_wait", "futex_"),
    *("ep_poll", "do_epoll", "do_sys_poll", "do_select", "pipe_read"),
    *("sigsuspend", "__do_sys_pause", "do_sigtimedwait"),
)
# How a wchan begins for nearly every thread that is well. It spares a sweep the read of its status.
ORDINARY_WAITS = (
    *(b"futex_", b"__futex_", b"ep_poll", b"do_epoll", b"do_sys_poll", b"do_poll", b"do_select", b"poll_schedule"),
    *(b"hrtimer_nanosleep", b"do_nanosleep", b"do_wait", b"do_sigtimedwait", b"sigsuspend", b"__do_sys_pause"),
    *(b"pipe_read", b"anon_pipe_read", b"inet_csk_accept", b"sk_wait_data", b"unix_stream_read"),
)
_VFORK = _any("wait_for_vfork_done", "kernel_clone$", "_?do_fork$")
_FILE_LOCK = _any(
    "fcntl_setlk", r"__\w+_sys_flock", "fuse_setlk", "nfs4_proc_lock$", "nfs_flock", "nlmclnt_", "ceph_f?lock$"
)
_CORE_DUMP = _any("coredump_task_exit", "coredump_wait")


def _has(symbols: re.Pattern[str], wchan: str | None, stack: Sequence[str]) -> bool:
    return any(symbols.match(frame) for frame in (wchan or "", *stack))


def wait_of(wchan: str | None, stack: Sequence[str]) -> WaitKind | None:
    wait = next((wait for wait in WAITS if _has(wait.symbols, wchan, stack)), None)
    if wait and wait.blocker == "FrozenFilesystem" and _has(_NOT_A_FILESYSTEM, wchan, stack):
        return None
    return wait


def server_wait(wchan: str | None, stack: Sequence[str]) -> WaitKind | None:
    """A wait for a file server. Unlike one for a device, it can be interruptible, and can wake to retry."""
    wait = wait_of(wchan, stack)
    return wait if wait and wait.blocker in ("NFS", "CIFS", "Ceph", "FUSE") else None


def is_by_design(wchan: str | None, stack: Sequence[str]) -> bool:
    """True for a wait that a running task may stay in: for a file's lock, its vfork child, or its process's core dump."""
    innermost = wchan or next(iter(stack), "")
    return bool(_VFORK.match(innermost)) or _has(_FILE_LOCK, wchan, stack) or _has(_CORE_DUMP, wchan, stack)


def awaits_its_namespace(wchan: str | None, stack: Sequence[str]) -> bool:
    """True for a container's init that is exiting and waits for its other processes.

    That is a symptom, never the cause.
    """
    return _has(_EXITING, wchan, stack)


def starved_of_memory(wchan: str | None, stack: Sequence[str]) -> bool:
    return _has(_MEMORY_STARVED, wchan, stack)


def freezable(wchan: str | None, stack: Sequence[str]) -> bool:
    """True if a frozen task can have this stack.

    From Linux 6.1 it keeps showing the ordinary wait in which it was frozen.
    """
    return _has(_FREEZABLE, wchan, stack)


def in_the_refrigerator(wchan: str | None, stack: Sequence[str]) -> bool:
    """True if the task is in __refrigerator, where the v1 freezer parks it."""
    return _has(_REFRIGERATOR, wchan, stack)


def is_shim(command: str | None) -> bool:
    return (command or "").startswith(("containerd-shim", CONMON))


def is_part_of_the_node(pid: int, command: str | None) -> bool:
    """True for a process that no remedy may kill. A name is enough: a process that borrows one is merely spared."""
    helpers = ("dockerd", "cri-dockerd", "k0s", "rke2", "runc", "crun", "podthaw-sidecar")
    return pid <= 1 or is_shim(command) or command in (*KUBELETS, *RUNTIMES, *helpers)
