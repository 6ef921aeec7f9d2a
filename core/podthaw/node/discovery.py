"""Finds pods and containers by walking the cgroup tree, since /proc/PID/cgroup depends on who reads it."""

import re
from collections.abc import Iterator

from msgspec import Struct, field

from podthaw.node.parse import path_text
from podthaw.node.tree import LiveTree, Tree

CGROUP_ROOT = "sys/fs/cgroup"
USAGE_CONTROLLERS = ("cpuacct", "cpu", "memory", "blkio", "pids", "freezer")
_V1_NAMES = (*USAGE_CONTROLLERS, "systemd", "unified")
_MAX_CGROUPS = 50_000
_MAX_DEPTH = 16
_MAX_CGROUPS_PER_ROOT = 4096

_UID = r"[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12}"
# With the systemd driver. The second form is a container that a runtime with the other driver put outside its pod.
#   kubepods-burstable-pod0b5c2a1e_7f3d_4c8a_9e21_5d6f7a8b9c0d.slice
#   kubepods-burstable-pod0b5c2a1e_7f3d_4c8a_9e21_5d6f7a8b9c0d.slice:cri-containerd:5a5a…
_SYSTEMD_POD = re.compile(rf"(?:.*-)?kubepods(?:-burstable|-besteffort)?-pod({_UID})\.slice(?::[\w-]+:(\w+))?")
#   pod0b5c2a1e-7f3d-4c8a-9e21-5d6f7a8b9c0d
_CGROUPFS_POD = re.compile(rf"pod({_UID})")
#   kubepods.slice/kubepods-burstable.slice, kubelet-kubepods.slice in kind, or kubepods/besteffort
_POD_PARENT = re.compile(
    r"(?:^|/)(?:(?:[^/]*-)?kubepods(?:-burstable|-besteffort)?\.slice|kubepods(?:/burstable|/besteffort)?)$"
)
#   kubelet.service, k3s-agent.service, or kubelet on Talos
_KUBELET_SERVICE = re.compile(r"^kubelet$|(?:kubelet|kubelite|k3s|k0s|rke2).*\.service$")
#   cri-containerd-5a5a….scope, crio-5a5a….scope, or the bare ID of 64 digits
_CONTAINER = re.compile(r"(?!crio-conmon-)(?:[a-z-]+[-_])?([0-9a-f]{64})(?:\.scope)?")
_KATA_OVERHEAD = (("kata_overhead", "{}"), ("kata.slice/kata-overhead.slice", "runtime-rs-{}.scope"))

Dirs = dict[str, str]  # one cgroup's folder, by controller


class CgroupLayout(Struct):
    """How the node's cgroup hierarchies are mounted."""

    version: str  # v1, v2 or hybrid
    hierarchies: dict[str, tuple[str, ...]]  # the controllers of each mount point

    @property
    def v2(self) -> bool:
        return self.version == "v2"

    def mount_of(self, controller: str) -> str | None:
        return next((mount for mount, controllers in self.hierarchies.items() if controller in controllers), None)


def detect_layout(tree: Tree, every_hierarchy: bool = False) -> CgroupLayout:
    names = sorted(tree.subdirs(CGROUP_ROOT) or [], key=len)
    mounts = {part: f"{CGROUP_ROOT}/{name}" for name in names for part in name.split(",") if part in _V1_NAMES}
    if tree.read(f"{CGROUP_ROOT}/cgroup.controllers") is not None or not mounts.keys() & set(USAGE_CONTROLLERS):
        return CgroupLayout("v2", {CGROUP_ROOT: USAGE_CONTROLLERS})
    hierarchies: dict[str, tuple[str, ...]] = {}
    for controller in _V1_NAMES if every_hierarchy else USAGE_CONTROLLERS:
        if mount := mounts.get(controller):
            hierarchies[mount] = (*hierarchies.get(mount, ()), controller)
    return CgroupLayout("hybrid" if "unified" in mounts else "v1", hierarchies)


class CgroupSubtree(Struct, frozen=True):
    """The top of a subtree that belongs to one pod, or that holds pods."""

    mount: str
    path: str
    container_id: str | None = None  # set for a container that lies outside its pod's cgroup


class MemberCgroup(Struct):
    """A cgroup at or below a root."""

    mount: str
    path: str
    container_id: str | None

    @property
    def name(self) -> str:
        """Its path within its hierarchy, as the evidence has it."""
        return path_text(self.path.removeprefix(self.mount))


class PodCgroups(Struct):
    uid: str
    roots: list[CgroupSubtree]
    dirs: Dirs = field(default_factory=dict)
    containers: dict[str, Dirs] = field(default_factory=dict)
    members: list[MemberCgroup] = field(default_factory=list)
    whole: bool = True  # every cgroup of the pod could be listed

    @property
    def scattered(self) -> bool:
        """With mismatched cgroup drivers, the pod's own cgroup is empty and its containers lie elsewhere."""
        return any(root.container_id for root in self.roots)


class FoundPods(Struct):
    """The result of one walk of the cgroup tree."""

    roots: dict[str, list[CgroupSubtree]] = field(default_factory=dict)  # by the pod's UID
    parents: list[CgroupSubtree] = field(default_factory=list)  # where new pods will appear
    unreadable: list[str] = field(default_factory=list)
    kubelet_services: list[str] = field(default_factory=list)  # judged by their names alone


def _pod_at(parent: str, name: str) -> tuple[str, str | None] | None:
    """If the cgroup is a pod's: the pod's UID, and the container's ID if the name has one."""
    if "pod" not in name:
        return None
    if match := _SYSTEMD_POD.fullmatch(name):
        return match[1].replace("_", "-"), match[2]
    if (match := _CGROUPFS_POD.fullmatch(name)) and _POD_PARENT.search(parent):
        return match[1], None
    return None


def holds_pods(path: str) -> bool:
    """Whether a cgroup is kubepods, or one of its QoS classes."""
    return bool(_POD_PARENT.search(path))


def owner_of_path(path: str) -> tuple[str | None, str | None]:
    """The outermost pod on a cgroup path, and the container in it."""
    parts = path.split("/")
    for index, name in enumerate(parts):
        if pod := _pod_at("/".join(parts[:index]), name):
            container = _CONTAINER.fullmatch(parts[index + 1]) if index + 1 < len(parts) else None
            return pod[0], pod[1] or (container[1] if container else None)
    return None, None


def pod_in_path(path: str) -> str | None:
    """The UID of the outermost pod on a cgroup path."""
    return owner_of_path(path)[0]


def find_pods(tree: Tree, layout: CgroupLayout) -> FoundPods:
    """The walk stops at each pod, so a container cannot pass a child cgroup off as another pod."""
    found = FoundPods()
    for mount in layout.hierarchies:
        queue = [(mount, 0)]
        for path, depth in queue:
            names = tree.subdirs(path) if depth < _MAX_DEPTH and len(queue) < _MAX_CGROUPS else None
            if names is None:
                found.unreadable.append(path)
            is_parent = holds_pods(path)
            for name in names or ():
                if pod := _pod_at(path, name):
                    found.roots.setdefault(pod[0], []).append(CgroupSubtree(mount, f"{path}/{name}", pod[1]))
                    is_parent = True
                else:
                    queue.append((f"{path}/{name}", depth + 1))
                    if _KUBELET_SERVICE.search(name):
                        found.kubelet_services.append(f"{path}/{name}")
            if is_parent:
                found.parents.append(CgroupSubtree(mount, path))
    return found


def pod_uids(tree: Tree) -> list[str]:
    """Every pod that has a cgroup in some hierarchy."""
    return list(find_pods(tree, detect_layout(tree, every_hierarchy=True)).roots)


def _with_kata_overhead(tree: Tree, pod: PodCgroups) -> Iterator[CgroupSubtree]:
    yield from pod.roots
    # Kata keeps its hypervisor outside the pod, under the ID of the sandbox.
    for mount in dict.fromkeys(root.mount for root in pod.roots):
        for parent, name in _KATA_OVERHEAD:
            if tree.is_dir(f"{mount}/{parent}"):
                paths = [f"{mount}/{parent}/{name.format(key)}" for key in pod.containers]
                yield from (CgroupSubtree(mount, path) for path in paths if tree.is_dir(path))


def list_pod(
    tree: Tree, layout: CgroupLayout, uid: str, roots: list[CgroupSubtree], limit: int = _MAX_CGROUPS_PER_ROOT
) -> PodCgroups:
    """Every cgroup of a pod, parents before children, up to `limit` for each root."""
    pod = PodCgroups(uid, roots)
    for root in _with_kata_overhead(tree, pod):
        controllers = layout.hierarchies[root.mount]
        if root in roots:
            dirs = pod.containers.setdefault(root.container_id, {}) if root.container_id else pod.dirs
            dirs.update({controller: root.path for controller in controllers if controller not in dirs})
        queue = [MemberCgroup(root.mount, root.path, root.container_id)]
        for member in queue:
            names = tree.subdirs(member.path)
            if names is None or len(queue) + len(names) > limit:
                pod.whole = False
            for name in (names or [])[: limit - len(queue)]:
                path = f"{member.path}/{name}"
                container_id = member.container_id
                if member is queue[0] and container_id is None and (match := _CONTAINER.fullmatch(name)):
                    container_id = match[1]
                    pod.containers.setdefault(container_id, {}).update(dict.fromkeys(controllers, path))
                queue.append(MemberCgroup(root.mount, path, container_id))
        pod.members += queue
    return pod


def is_as_listed(tree: LiveTree, pod: PodCgroups) -> bool:
    """Whether the pod still has exactly the cgroups that were listed. This is cheaper than listing them again.

    A cgroup's link count is 2, plus 1 for each child. So if all are there and the sum is right, none was added either.
    """
    links = [tree.link_count(member.path) for member in pod.members]
    return pod.whole and None not in links and sum(filter(None, links)) == 3 * len(links) - len(pod.roots)


def find_pod(tree: Tree, layout: CgroupLayout, uid: str) -> PodCgroups:
    """One pod's cgroups, by a walk of its own."""
    return list_pod(tree, layout, uid, find_pods(tree, layout).roots.get(uid, []))
