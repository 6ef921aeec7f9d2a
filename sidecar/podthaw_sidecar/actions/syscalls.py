"""The system calls that can hang, or that need another mount namespace. Run as a program, by `children.system_call`.

It uses the standard library alone, so it needs no tool on the node and starts quickly. A failure is one line of output.
"""

import ctypes
import errno
import fcntl
import os
import struct
import sys

_CLONE_NEWNS = 0x20000
_MNT_FORCE, _MNT_DETACH, _UMOUNT_NOFOLLOW = 1, 2, 8
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
_FITHAW = 0xC0045878
_DM_DEV_SUSPEND = 0xC138FD06  # resumes the device, unless the suspend flag is set
_DM_IOCTL = struct.Struct("=10IQ128s136x")  # version, size and start of the data, five unused words, device, name
_libc = ctypes.CDLL(None, use_errno=True)


def _raise_on_error(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _enter_mount_namespace(process: str) -> None:
    _raise_on_error(_libc.setns(os.open(f"{process}/ns/mnt", os.O_RDONLY), _CLONE_NEWNS))


def unmount(process: str, path: str, method: str) -> None:
    """`method` is the value of an UnmountMethod, which this program cannot import."""
    _enter_mount_namespace(process)
    flags = _UMOUNT_NOFOLLOW
    if method == "force":
        flags |= _MNT_FORCE | _MNT_DETACH
    _raise_on_error(_libc.umount2(os.fsencode(path), flags))


def _device_of(descriptor: int) -> str | None:
    """The file's device as the mount table has it, which on btrfs is not what stat says."""
    with open(f"/proc/self/fdinfo/{descriptor}") as info:
        mount_id = next(line.split()[1] for line in info if line.startswith("mnt_id:"))
    with open("/proc/self/mountinfo", errors="replace") as table:
        return next((fields[2] for fields in map(str.split, table) if fields[:1] == [mount_id]), None)


def unfreeze(process: str, path: str, device: str) -> None:
    _enter_mount_namespace(process)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if _device_of(descriptor) != device:
        raise OSError(errno.EXDEV, "another filesystem is mounted there now")
    try:
        fcntl.ioctl(descriptor, _FITHAW, 0)
    except OSError as error:
        raise OSError(error.errno, "it is not frozen" if error.errno == errno.EINVAL else error.strerror) from None


def resume_device(control: str, name: str) -> None:
    request = _DM_IOCTL.pack(4, 0, 0, _DM_IOCTL.size, _DM_IOCTL.size, *[0] * 6, os.fsencode(name))
    fcntl.ioctl(os.open(control, os.O_RDWR), _DM_DEV_SUSPEND, bytearray(request))


def abort_fuse(folder: str, connection: str) -> None:
    """For a node that has not mounted fusectl. The mount is made in a namespace that ends with this process."""
    _raise_on_error(_libc.unshare(_CLONE_NEWNS))
    _raise_on_error(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None))
    _raise_on_error(_libc.mount(b"none", os.fsencode(folder), b"fusectl", ctypes.c_ulong(0), None))
    os.write(os.open(f"{folder}/{connection}/abort", os.O_WRONLY), b"1")


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except OSError as failure:
        sys.exit(failure.strerror)
