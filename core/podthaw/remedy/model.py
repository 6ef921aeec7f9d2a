"""A remedy is an action and its target.

A rule suggests remedies, and the catalog decides which of them are allowed. A StuckPod and a PodRelease carry only the
target's name and the remedy's id. The sidecar finds the whole target again in its own evidence before it acts.
"""

import json
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from podthaw.api.record import digest
from podthaw.api.stuck import Action


class TargetIdentity(NamedTuple):
    """What decides the effect of an action beside its target's name: a PID can be reused, and a path mounted anew."""

    command: str = ""
    how: str = ""
    device: str = ""


class RemedyTarget(Struct, frozen=True):
    @property
    def name(self) -> str:
        """The target as a StuckPod and a PodRelease name it."""
        raise NotImplementedError

    @property
    def identity(self) -> TargetIdentity:
        return TargetIdentity()

    @property
    def placeholders(self) -> dict[str, str]:
        """The values for the catalog's sentences and commands."""
        return {}


def freezer_placeholders(cgroup: str, is_v2: bool) -> dict[str, str]:
    if is_v2:
        folder, file, thawed = f"/sys/fs/cgroup{cgroup}", "cgroup.freeze", "0"
    else:
        folder, file, thawed = f"/sys/fs/cgroup/freezer{cgroup}", "freezer.state", "THAWED"
    return {"folder": folder, "file": f"{folder}/{file}", "thawed": thawed}


class PodTarget(RemedyTarget, frozen=True):
    uid: str
    pids: tuple[int, ...] = ()
    frozen_cgroup: str | None = None
    is_cgroup_v2: bool = False

    @property
    def name(self) -> str:
        return self.uid

    @property
    def placeholders(self) -> dict[str, str]:
        freezer = freezer_placeholders(self.frozen_cgroup, self.is_cgroup_v2) if self.frozen_cgroup is not None else {}
        return {"pids": " ".join(map(str, self.pids)), **freezer}


class ProcessTarget(RemedyTarget, frozen=True):
    pid: int
    command: str
    description: str  # such as "gdb (PID 812) of the pod shop/debugger"
    held_mount: str | None = None  # the mount point that it keeps busy
    held_device: str = ""

    @property
    def name(self) -> str:
        return str(self.pid)

    @property
    def identity(self) -> TargetIdentity:
        return TargetIdentity(command=self.command, device=self.held_device)

    @property
    def placeholders(self) -> dict[str, str]:
        return {"pid": str(self.pid), "process": self.description}


class HookTarget(RemedyTarget, frozen=True):
    container: str
    hook: str  # preStop or postStart
    container_on_node: str  # its short ID, as long as the kubelet has not published the container
    pid: int

    @property
    def name(self) -> str:
        return f"{self.container}/{self.hook}"

    @property
    def placeholders(self) -> dict[str, str]:
        return {"container": self.container, "hook": self.hook, "pid": str(self.pid)}


class LimitTarget(RemedyTarget, frozen=True):
    """The cgroup of a killed task that a limit keeps from exiting."""

    cgroup: str
    is_memory: bool  # or else the CPU quota
    is_cgroup_v2: bool

    @property
    def name(self) -> str:
        return self.cgroup

    @property
    def placeholders(self) -> dict[str, str]:
        if self.is_cgroup_v2:
            top = "/sys/fs/cgroup"
            no_limit = "max"
            files = "memory.max memory.high" if self.is_memory else "cpu.max"
        else:
            top = "/sys/fs/cgroup/memory" if self.is_memory else "/sys/fs/cgroup/cpu"
            no_limit = "-1"
            files = "memory.limit_in_bytes" if self.is_memory else "cpu.cfs_quota_us"
        return {"cgroup": self.cgroup, "top": top, "files": files, "none": no_limit}


class MountTarget(RemedyTarget, frozen=True):
    path: str
    device: str
    fuse_connection: str = ""

    @property
    def name(self) -> str:
        return self.path

    @property
    def identity(self) -> TargetIdentity:
        return TargetIdentity(device=self.device)

    @property
    def placeholders(self) -> dict[str, str]:
        return {"mount": self.path, "connection": self.fuse_connection}


class UnmountMethod(StrEnum):
    PLAIN = "plain"
    FORCE = "force"
    ABANDON = "abandon"  # kills a umount that waits for a dead server


class UnmountTarget(RemedyTarget, frozen=True):
    path: str
    method: UnmountMethod
    device: str = ""  # unknown once a hung umount has taken it out of the mount table
    filesystem: str = ""
    umount_pid: int | None = None

    @property
    def name(self) -> str:
        return self.path

    @property
    def identity(self) -> TargetIdentity:
        return TargetIdentity(how=self.method, device=self.device)

    @property
    def placeholders(self) -> dict[str, str]:
        return {"mount": self.path, "pid": "" if self.umount_pid is None else str(self.umount_pid)}


class DeviceTarget(RemedyTarget, frozen=True):
    device: str  # its name in the device mapper

    @property
    def name(self) -> str:
        return self.device

    @property
    def identity(self) -> TargetIdentity:
        return TargetIdentity(device=self.device)

    @property
    def placeholders(self) -> dict[str, str]:
        return {"device": self.device}


class ServiceTarget(RemedyTarget, frozen=True):
    unit: str
    is_down: bool = False  # it has no process, so the restart only starts it

    @property
    def name(self) -> str:
        return self.unit

    @property
    def identity(self) -> TargetIdentity:
        return TargetIdentity(how="start" if self.is_down else "")

    @property
    def placeholders(self) -> dict[str, str]:
        return {"unit": self.unit, "verb": "start" if self.is_down else "restart"}


class FrozenTarget(RemedyTarget, frozen=True):
    """The cgroups of a running pod or of a daemon that were frozen themselves."""

    cgroups: tuple[str, ...]  # in the freezer's hierarchy
    is_cgroup_v2: bool
    description: str
    pod_uid: str | None = None
    unit: str | None = None  # a daemon's, since systemd may have frozen it
    container_ids: tuple[str, ...] = ()  # those that containerd may have paused

    @property
    def name(self) -> str:
        return self.pod_uid or self.cgroups[0]

    @property
    def identity(self) -> TargetIdentity:
        return TargetIdentity(how=" ".join(self.cgroups))

    @property
    def placeholders(self) -> dict[str, str]:
        values = {"frozen": self.description, "unit": self.unit or "", "container": "".join(self.container_ids[:1])}
        return values | freezer_placeholders(self.cgroups[0], self.is_cgroup_v2) if len(self.cgroups) == 1 else values


def removal_patch(finalizer: str) -> str:
    """A strategic merge patch that takes away this one finalizer."""
    return json.dumps({"metadata": {"$deleteFromPrimitiveList/finalizers": [finalizer]}}, separators=(",", ":"))


class FinalizerTarget(RemedyTarget, frozen=True):
    finalizer: str

    @property
    def name(self) -> str:
        return self.finalizer

    @property
    def placeholders(self) -> dict[str, str]:
        return {"patch": removal_patch(self.finalizer)}


class Remedy(Struct, frozen=True):
    action: Action
    target: RemedyTarget
    affects: list[str] | None = []  # the other pods that it reaches. None if the search for them did not finish
    whole_node: bool = False
    pending_kills: tuple[int, ...] = ()  # the PIDs of a running pod that a SIGKILL ends as soon as they can run

    @property
    def id(self) -> str:
        """A PodRelease is pinned to this, so it must stay the same from release to release."""
        parts = [self.action, self.target.name, *self.target.identity, *self.pending_kills]
        return digest(ascii([str(part) for part in parts]))
