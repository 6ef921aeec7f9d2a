"""What the errors of each stage of a teardown mean, and the step that each calls for.

The first pattern of a table that matches counts. Errors of the node's own disk are in `disks`, and come before these.
"""

import re
from typing import NamedTuple

from podthaw.explain.patterns import PatternTable
from podthaw.explain.storage.errors import BACKEND_DENIED, BACKEND_UNREACHABLE, DRIVER_SECRET
from podthaw.explain.terminating.steps import NextStep, on_the_node


class Meaning(NamedTuple):
    clause: str  # for the summary
    step: NextStep
    restart_helps: bool = False  # a restart of the program that reports the error


_NODE_EXHAUSTED = NextStep(
    "NodeExhausted",
    "Find the pod that has used it up, with `kubectl podthaw why node/{node}`, and stop that. The kubelet then retries.",
)
# fork/exec /usr/bin/runc: resource temporarily unavailable        open /proc/1/stat: too many open files in system
_EXHAUSTION = [
    (
        r"(?:fork/exec \S+|pthread_create failed|fork): resource temporarily unavailable|failed to create new OS thread",
        Meaning("the node has no PID left for a new process", _NODE_EXHAUSTED),
    ),
    (r"too many open files in system", Meaning("the node has run out of file handles", _NODE_EXHAUSTED)),
    (r"cannot allocate memory", Meaning("the node has run out of memory", _NODE_EXHAUSTED)),
]

# Stopping the containers and the sandbox

_SIGNAL_DENIED = NextStep(
    "SignalDenied",
    f"Look for apparmor=DENIED or avc: denied in {on_the_node('dmesg')}. On Ubuntu 23.10 and later, upgrade containerd, "
    "whose old profile refuses signals from runc. This destroys nothing, but holds only for containers that start "
    "after the profile is loaded again. Until then, a `kill -9` from the node gets through.",
)
_OCI_RUNTIME_MISSING = NextStep(
    "OciRuntimeMissing",
    "Put the program back on {node} where the error looks for it; an upgrade or an uninstall has taken it away. "
    "This destroys nothing, and the kubelet then retries.",
)
_RUNTIME_NEEDS_RESTART = NextStep(
    "RuntimeNeedsRestart", "Restart the runtime on {node}, which destroys open exec and log streams."
)
_TOO_MANY_CONTAINERS = NextStep(
    "TooManyContainers",
    "Remove ended containers on {node} with `crictl rm`, and find the workload that leaves so many. "
    "This destroys their logs and writable layers.",
)
STOP_ERRORS = PatternTable(
    [
        # unknown error after kill: runc did not terminate successfully: exit status 1: unable to signal init: permission denied
        (
            r"(?:unable to signal init|signaling init process caused|send signal to pidfd)\W+permission denied",
            Meaning("a security profile, usually AppArmor's, refuses the runtime's signal", _SIGNAL_DENIED),
        ),
        *_EXHAUSTION,
        # exec: "runc": executable file not found in $PATH        fork/exec /usr/bin/crun: no such file or directory
        (
            r"executable file not found|fork/exec \S+: no such file|binary not installed",
            Meaning("the program that the runtime stops containers with is missing", _OCI_RUNTIME_MISSING),
        ),
        # failed to kill container "5a5a…": ttrpc: closed: unknown
        (
            r"ttrpc: closed|dial unix \S*/containerd/s/\w+: connect",
            Meaning("the runtime has lost its connection to the pod's shim", _RUNTIME_NEEDS_RESTART, True),
        ),
        (r"too many open files", Meaning("the runtime is at its limit of open files", _RUNTIME_NEEDS_RESTART, True)),
        (
            r"message larger than max",
            Meaning("the runtime's list of containers is too long for the kubelet to take", _TOO_MANY_CONTAINERS),
        ),
    ],
    re.IGNORECASE,
)

# Tearing down the network

_CNI_TOKEN = NextStep("CniToken", "The plugin's pod writes a new token when it starts.")
_CNI_FORBIDDEN = NextStep(
    "CniForbidden",
    "Apply the plugin's manifest again, in the version that runs, which restores its ServiceAccount and ClusterRole. "
    "This destroys nothing.",
)
_CNI_FILES = NextStep(
    "CniFiles",
    "The plugin's pod writes its program and its files in /etc/cni/net.d when it starts.",
)
_CNI_AGENT = NextStep("CniAgent", "The agent has to run on {node} before any pod there can go.")
_CNI_NO_API = NextStep(
    "CniNoApi",
    "Restore the way from {node} to the address in the error. If it is a Service's, check kube-proxy there, and that no "
    "HTTP proxy in the runtime's environment catches it. This destroys nothing.",
)
_CNI_CERTIFICATE = NextStep(
    "CniCertificate",
    "Check the clock of {node}, and that NO_PROXY in the runtime's environment covers the API server. If the cluster's "
    "CA has changed, the plugin's pod writes the new one when it starts.",
)
_CNI_CACHE = NextStep(
    "CniCache",
    f"Find the file with {on_the_node('find /var/lib/cni /etc/cni/net.d -type f -size 0')}, and remove it. This "
    "destroys the plugin's note of one pod, whose address can then leak.",
)
_CNI_DEFINITION = NextStep(
    "CniDefinition",
    "Create the NetworkAttachmentDefinition again until its pods are gone. This destroys nothing.",
)
_CNI_VERSION = NextStep(
    "CniVersion",
    "Upgrade the programs in /opt/cni/bin on {node}, or lower cniVersion in /etc/cni/net.d. This destroys nothing.",
)
_CNI_IPTABLES = NextStep(
    "CniIptables",
    f"Check that {on_the_node('iptables -w 5 -t nat -S')} works, and in the same mode, nft or legacy, as when the pod "
    "started. This destroys nothing.",
)
_CNI_SLOW = NextStep(
    "CniSlow",
    "It usually waits for its agent, a lock or the API server. Read its log, in /var/log on {node} or in its pod, and see "
    "whether the node is short of memory: `kubectl podthaw why node/{node}`. This destroys nothing.",
)
_AGENT_DOWN = Meaning("its agent on the node does not answer", _CNI_AGENT, True)
NETWORK_ERRORS = PatternTable(
    [
        *_EXHAUSTION,
        # error getting ClusterInformation: connection is unauthorized: clusterinformations… is forbidden: User …
        (r"is forbidden: User", Meaning("its ServiceAccount lacks a right", _CNI_FORBIDDEN)),
        (r"unauthorized|provide credentials", Meaning("the API server no longer takes its token", _CNI_TOKEN, True)),
        (r"x509: ", Meaning("it does not trust the certificate that it is shown", _CNI_CERTIFICATE, True)),
        # failed to find plugin "calico" in path [/opt/cni/bin]
        (r"failed to find plugin", Meaning("its program is missing from the node", _CNI_FILES, True)),
        (
            r"cni plugin not initialized|cni config uninitialized|no (?:network config|CNI configuration)|NetworkPluginNotReady"
            r"|(?:calico/nodename|subnet\.env|kubeconfig): no such file",
            Meaning("its configuration is missing from the node", _CNI_FILES, True),
        ),
        # dial unix /var/run/cilium/cilium.sock: connect: no such file        dial tcp 127.0.0.1:50051: connect: …
        (r"dial unix |dial tcp (?:127\.0\.0\.1|localhost|\[::1\]):|is the agent running|http://dummy/", _AGENT_DOWN),
        # Get "https://10.96.0.1:443/apis/crd.projectcalico.org/v1/clusterinformations/default": dial tcp …
        (
            r"dial tcp |TLS handshake timeout|\b(?:Get|Put|Post|Delete) \W*https://",
            Meaning("it cannot reach the API server or its datastore", _CNI_NO_API),
        ),
        (
            r"network-attachment-definition.{0,200}not found|cannot find a network-attachment-definition",
            Meaning("a NetworkAttachmentDefinition of the pod was deleted before it", _CNI_DEFINITION),
        ),
        (
            r"unexpected end of JSON input|invalid character '\W*x00",
            Meaning("a file of its state is empty or cut short, as after a crash or a full disk", _CNI_CACHE),
        ),
        (
            r"incompatible CNI versions|unsupported CNI result version|does not support config version",
            Meaning("its program is older than its configuration", _CNI_VERSION),
        ),
        (r"ip6?tables|xtables lock", Meaning("it fails to remove the pod's iptables rules", _CNI_IPTABLES)),
        (
            r"signal: killed|deadline exceeded|context canceled|timed out",
            Meaning("it does not finish in the time that it gets", _CNI_SLOW),
        ),
    ],
    re.IGNORECASE,
)

# Unmounting a volume

_MOUNT_IS_DEAD = NextStep(
    "MountIsDead",
    "The mount cannot recover, and whatever unmounts it fails on it first. Find it with "
    f"{on_the_node('grep {uid} /proc/mounts')}, and run `umount -l` on it there. This destroys data that was not written.",
)
_MOUNTED_ELSEWHERE = NextStep(
    "MountedElsewhere",
    "Find the process that still sees it mounted, usually a container that mounts the kubelet's folder without "
    f"""propagation: {on_the_node('''sh -c 'grep -l "$0" /proc/[0-9]*/mountinfo' {uid}''')}. Restart that, which """
    "destroys its unsaved state.",
)
_HELD = NextStep(
    "HeldOutOfSight",
    f"Find the mount with {on_the_node('grep {uid} /proc/mounts')}, and its holder with `fuser -m` there, which destroys "
    "nothing. Stop that process, and the kubelet then unmounts it.",
)
_NOT_MOUNTED = NextStep(
    "NotMounted",
    "Unmounting is no use. Upgrade the driver, or the kubelet for a built-in volume, to one that takes this for success. "
    "Until then, mount an empty tmpfs on the volume's folder on {node}, so that the next try has something to unmount. "
    "This destroys nothing.",
)
_IMMUTABLE = NextStep(
    "ImmutableFile",
    "Clear the flag with `chattr -i -a` on that file and its folder on {node}. The kubelet then deletes the file, "
    "which destroys it.",
)
_ACCESS_LOST = NextStep(
    "AccessLost",
    "Give {node} its access to the share back, by the export's rules or the share's credentials. This destroys nothing.",
)
_CALL_PENDING = NextStep(
    "CallPending",
    "The plugin takes no other call for the volume until that one ends, so check that the storage answers.",
)
_VOLUME_UNKNOWN = NextStep(
    "VolumeUnknownToDriver",
    "If the volume was deleted at the storage's side, create it there again under the same ID, or upgrade the driver to "
    "one that unmounts without looking it up. This destroys nothing.",
)
_VOLUME_PLUGIN_MISSING = NextStep(
    "VolumePluginMissing",
    "Put the FlexVolume driver or the program that the error names back on {node}. This destroys nothing.",
)
_DRIVER_CREDENTIALS = NextStep("DriverCredentials", f"{BACKEND_DENIED.step} This destroys nothing.")
_DRIVER_SECRET = NextStep("DriverSecret", f"{DRIVER_SECRET.step} This destroys nothing.")
_DRIVER_CUT_OFF = NextStep("DriverCutOff", f"{BACKEND_UNREACHABLE.step} This destroys nothing.")
DEVICE_FAILED = NextStep(
    "DeviceFailed",
    "Restore the disk or the way to it from {node}, which destroys nothing. If it is lost, find its mounts with "
    f"{on_the_node('grep {uid} /proc/mounts')}, and run `umount -l` on each there. This destroys data that was not "
    "written, so check the filesystem before it is used again.",
)
DEAD_MOUNT = Meaning("the mount is dead, since its FUSE process or its share is gone", _MOUNT_IS_DEAD)
IO_ERROR = Meaning("its filesystem returns I/O errors", DEVICE_FAILED)
_ANY_UNMOUNT = [
    *_EXHAUSTION,
    (r"stale (?:nfs )?file handle|transport endpoint is not connected|host is down", DEAD_MOUNT),
    (r"input/output error|structure needs cleaning", IO_ERROR),
    # rpc error: code = Aborted desc = an operation with the given Volume ID pvc-1 already exists
    (
        r"code = Aborted|operation .{0,200}already (?:exists|in progress)",
        Meaning("an earlier call for the volume still hangs inside its plugin", _CALL_PENDING, True),
    ),
    (
        r"no volume plugin matched|executable file not found|driver call failed.{0,300}no such file",
        Meaning("the program that unmounts it is missing from the node", _VOLUME_PLUGIN_MISSING),
    ),
    # unlinkat /var/lib/kubelet/pods/UID/volumes/kubernetes.io~empty-dir/data/file: operation not permitted
    (
        r"(?:unlinkat|remove) \S+: operation not permitted",
        Meaning("a file in it is probably marked immutable", _IMMUTABLE),
    ),
    (
        r"stat \S+: (?:permission denied|key has expired|required key not available)",
        Meaning("its server no longer lets the node look at it", _ACCESS_LOST),
    ),
    (DRIVER_SECRET.pattern.pattern, Meaning(DRIVER_SECRET.meaning, _DRIVER_SECRET)),
    (BACKEND_DENIED.pattern.pattern, Meaning(BACKEND_DENIED.meaning, _DRIVER_CREDENTIALS)),
    (BACKEND_UNREACHABLE.pattern.pattern, Meaning(BACKEND_UNREACHABLE.meaning, _DRIVER_CUT_OFF)),
    (
        r"code = NotFound desc = (?!.{0,200}not mounted)|volume \S{0,200} ?(?:was )?(?:not found|does not exist)",
        Meaning("its driver no longer knows the volume", _VOLUME_UNKNOWN),
    ),
]
MOUNTED_ERRORS = PatternTable(_ANY_UNMOUNT, re.IGNORECASE)
# For a volume that is not seen to be mounted.
UNMOUNTED_ERRORS = PatternTable(
    [
        # umount: /var/lib/kubelet/pods/UID/volumes/kubernetes.io~nfs/data: not mounted.
        (
            r"not mounted|not a mount ?point|no mount point specified|u(?:n)?mount\b[^:]{0,400}: invalid argument",
            Meaning("it is not mounted any more, and whatever unmounts it takes that for a failure", _NOT_MOUNTED),
        ),
        (
            r"(?:unlinkat|remove|rename|rmdir) .{1,800}: device or resource busy",
            Meaning("its folder is still a mount point in another mount namespace", _MOUNTED_ELSEWHERE),
        ),
        (r"(?:target|device) is busy", Meaning("a process or another mount keeps it busy", _HELD)),
        *_ANY_UNMOUNT,
    ],
    re.IGNORECASE,
)

# Deleting the object

_KUBELET_CUT_OFF = NextStep(
    "KubeletCutOff",
    "Restore the way from {node} to the API server, and check `kubectl get --raw '/readyz?verbose'`. This destroys "
    "nothing, and the kubelet then retries.",
)
_KUBELET_REFUSED = NextStep(
    "KubeletRefused",
    "Renew the kubelet's client certificate on {node}, and check that it is made out to system:node: and the node's "
    "name. This destroys nothing.",
)
_ETCD_FULL = NextStep(
    "EtcdFull", "Compact and defragment etcd, and run `etcdctl alarm disarm`. This destroys only old revisions."
)
LAST_STEP_ERRORS = PatternTable(
    [
        (r"database space exceeded", Meaning("etcd is over its quota", _ETCD_FULL)),
        (
            r"status for pod: .*(?:Unauthorized|is forbidden|provide credentials|x509: )",
            Meaning("the kubelet and the API server do not accept each other's credentials", _KUBELET_REFUSED),
        ),
        (
            r"status for pod: .*(?:dial tcp|etcdserver: |too many requests|TLS handshake timeout)",
            Meaning("the API server does not take the kubelet's last delete", _KUBELET_CUT_OFF),
        ),
    ],
    re.IGNORECASE,
)
