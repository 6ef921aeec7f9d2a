"""What to do about Hung and DeadMount, by the condition's reason.

The pod is not being deleted, so no step for Hung ends it, and a PodRelease is offered only for a repair.
"""

from typing import NamedTuple

from podthaw.remedy.commands import DEBUG_PREFIX
from podthaw.usage.hangs import MountFault


class Advice(NamedTuple):
    brief: str  # ends the condition's message
    step: str = ""  # takes its place in `why`. {blocker} is the server, the device or the mount point on the node
    is_shared: bool = False  # the blocker is a server, which is the same for pods on other nodes
    repair: str = ""  # takes the step's place for a pod that `podthaw release` acts on


RELEASE_COMMAND = "`kubectl podthaw release {pod} -n {namespace}`"
_UNFREEZE = f"`{DEBUG_PREFIX}fsfreeze -u {{blocker}}`"
_RESUME = f"`{DEBUG_PREFIX}dmsetup resume {{blocker}}`"
_KERNEL_LOG = f"`{DEBUG_PREFIX}dmesg`"
_GOES_ON = "The pod then goes on by itself, and a restart does not help before that."
_PLUGINS = "`kubectl get pods -A -o wide --field-selector spec.nodeName={node}`"
_RECREATE = "`kubectl delete pod {pod} -n {namespace}`, which ends its processes"
_NO_RESTART = "A container restart does not help, since it gets the same mount"
_SERVER = Advice(
    f"Bring the server back. {_GOES_ON}",
    f"Bring the server {{blocker}} back, or the way to it from {{node}}, which destroys nothing. {_GOES_ON}",
    is_shared=True,
)
_CHECK_THE_DISK = Advice(
    f"{_NO_RESTART}: repair the disk, and recreate the pod.",
    f"Find the error in {_KERNEL_LOG}, and repair the disk or the path to it. {_NO_RESTART}. The filesystem must be "
    f"unmounted and checked, so then recreate each pod that uses it: {_RECREATE}.",
)

ADVICE: dict[str, Advice] = {
    "NFS": _SERVER,
    "CIFS": _SERVER,
    "Ceph": _SERVER,
    "Server": _SERVER,
    "Tunnel": Advice(
        "That server is the CSI driver's own tunnel to the storage: restart the driver's node plugin.",
        f"The server on loopback is the CSI driver's own tunnel. Restart its node plugin, which is among {_PLUGINS}, and "
        "check its way to the storage. That interrupts the node's other mounts of this driver, and destroys nothing.",
    ),
    "FUSE": Advice(
        "Get the FUSE server to answer. Restarting it breaks the mount for all its users.",
        "Get the FUSE server of {blocker} to answer: resume it if it is stopped, and check its log and its way to the "
        f"storage. It may only be busy with one large upload or download. A CSI driver's is among {_PLUGINS}. Restarting "
        "it destroys unwritten data, and breaks the mount for all its users until they are recreated.",
    ),
    "Virtiofs": Advice("Restore the virtiofs server, which runs on the machine that hosts the node."),
    "FrozenFilesystem": Advice(
        f"Unfreeze it, unless a snapshot is still being taken. {_GOES_ON}",
        f"Unfreeze it: {_UNFREEZE}. This destroys any snapshot that is being taken of it. {_GOES_ON}",
        repair=f"A backup or a snapshot may be in progress, which unfreezing destroys. If none is: {RELEASE_COMMAND}, "
        f"which keeps the pod, or by hand {_UNFREEZE}. {_GOES_ON}",
    ),
    "SuspendedDevice": Advice(
        f"Resume it, unless a snapshot or a resize is still under way. {_GOES_ON}",
        f"Resume it: {_RESUME}. This can destroy the snapshot or resize for which it was suspended. {_GOES_ON}",
        repair=f"A backup, a snapshot or a resize may be in progress, which resuming can destroy. If none is: "
        f"{RELEASE_COMMAND}, which keeps the pod, or by hand {_RESUME}. {_GOES_ON}",
    ),
    "BlockDevice": Advice(
        "Look for I/O errors in the node's kernel log, and restore the path to the storage.",
        f"Look for I/O errors in {_KERNEL_LOG}, and restore the path to the storage. This destroys nothing. {_GOES_ON}",
    ),
    "SomeMount": Advice(f"Find out which filesystem or device of the pod does not answer, and restore it. {_GOES_ON}"),
    "GPU": Advice(
        "Look for the driver's errors in the node's kernel log. Usually only a reboot frees the thread.",
        f"Look for the driver's errors, such as Xid, in {_KERNEL_LOG}. If the wait does not end, drain and reboot {{node}}, "
        "which destroys the work of every pod on it.",
    ),
    "UnknownWait": Advice(
        "Read the node's kernel log. If the wait never ends, only a reboot frees the thread.",
        f"Read {_KERNEL_LOG}, and the stack in `kubectl podthaw inspect {{pod}} -n {{namespace}}`. If the wait never ends, "
        "only a reboot frees the thread.",
    ),
    "MountFromServer": Advice(
        "Check that the server is up, and that the node can reach it.",
        "Check that the server {blocker} is up, and that the firewall lets {node} reach it: port 2049 for NFS, 445 for "
        "SMB. The kubelet keeps trying, so the pod then starts by itself.",
        is_shared=True,
    ),
    "Mounting": Advice(
        "Check the node's way to that storage.",
        f"Check the way from {{node}} to that storage, and read {_KERNEL_LOG}. The kubelet keeps trying, so the pod then "
        "starts by itself.",
    ),
    MountFault.UNANSWERED: _SERVER,
    MountFault.DISCONNECTED: Advice(
        f"{_NO_RESTART}: have it mounted anew, as by recreating the pod.",
        f"{_NO_RESTART}. Recreate the pod: {_RECREATE}. If the mount is a hostPath, or pods share it, first unmount "
        "{blocker} on {node} and mount it anew. The server often ends because its CSI node plugin was restarted.",
    ),
    MountFault.STALE: Advice(
        f"{_NO_RESTART}: restore the export, or recreate the pod.",
        f"Export the same folder again on {{blocker}}, which mends the mount in place. If it was deleted or replaced, "
        f"recreate the pod: {_RECREATE}. {_NO_RESTART}.",
        is_shared=True,
    ),
    MountFault.SHUT_DOWN: _CHECK_THE_DISK,
    MountFault.READ_ONLY: _CHECK_THE_DISK,
    "LeftBehind": Advice(
        "The node no longer has that mount, so restarting the container helps: it then gets the node's current one.",
        "The node no longer has that mount, and a container gets the current one as it starts. So restart the container, "
        f"or recreate the pod: {_RECREATE}.",
    ),
}
