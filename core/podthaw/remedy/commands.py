"""Makes the commands in next steps and remedies ready to paste.

They are written for a node with systemd, a shell and the usual tools, and are first adapted to the node's platform.
Talos has none of the three. Bottlerocket has no shell, and systemctl works there only from its admin container.

Their placeholders are filled in last, quoted for the shell, since a pod can choose some of the values.
"""

import re
import shlex
from string import Formatter

from podthaw.api.stuck import Action, NodeServices
from podthaw.bundle.case import Case
from podthaw.node.services import DISTRIBUTION_SOCKETS, STANDARD_SOCKETS, Manager, kubelet_unit
from podthaw.remedy.model import FrozenTarget, Remedy

# In the evidence a long name is cut, and a byte that is not text becomes an escape that a real name could hold too.
_INEXACT = re.compile(r"…|\\x[89a-f][0-9a-f]")
_MAX_VALUE_LENGTH = 1000
UNNAMED_NODE = "the node"  # of a recording with no objects

DEBUG_PREFIX = "kubectl debug node/{node} -it --profile=sysadmin --image=busybox -- nsenter -t 1 -m -- "
KUBELET_LOG = "`kubectl debug node/{node} -it --image=busybox -- chroot /host journalctl -u kubelet --grep {uid}`"
LIST_HOLDERS = "fuser -vm"
# Runs the image's own static tools among the node's mounts. The outer shell must stay, since they are reached through it.
_BUSYBOX = """sh -c 'PATH=/proc/$$/root/bin:$PATH; nsenter -t 1 -m -- "$@"; exit' sh """
# Talos admits a privileged pod only in kube-system.
_BUSYBOX_PREFIX = "kubectl debug node/{node} -n kube-system -it --profile=sysadmin --image=busybox:musl -- " + _BUSYBOX
_RKE2 = "/var/lib/rancher/rke2"


def services_of(case: Case) -> NodeServices:
    """The node's services as seen on it, or else as its object suggests, or else those of an ordinary node."""
    seen = case.evidence.services if case.evidence else None
    return seen or case.node_services or NodeServices(Manager.SYSTEMD)


def socket_of(case: Case) -> str | None:
    """The runtime's socket as seen on the node, or else the usual one of the node's distribution."""
    if case.evidence and case.evidence.runtime:
        return case.evidence.runtime.socket
    unit = services_of(case).distribution_unit or ""
    return next((socket for prefix, socket in DISTRIBUTION_SOCKETS.items() if unit.startswith(prefix)), None)


def in_the_admin_container(command: str) -> str:
    return f"`sudo sheltie {command}` in the admin container of {{node}}"


def _kubelet_log(services: NodeServices) -> str:
    unit = kubelet_unit(services)
    if services.manager == Manager.TALOS:
        return "`talosctl -n {node} logs kubelet | grep {uid}`"
    if services.manager == Manager.BOTTLEROCKET:  # whose journalctl is built without --grep
        return in_the_admin_container("journalctl -u kubelet | grep {uid}")
    if unit is None:
        return "look for {uid} in the log of whatever starts the kubelet on {node}"
    if unit.startswith("rke2-"):
        return KUBELET_LOG.replace("journalctl -u kubelet --grep {uid}", f"grep {{uid}} {_RKE2}/agent/logs/kubelet.log")
    name = shlex.quote(unit.removesuffix(".service")).replace("{", "{{").replace("}", "}}")
    return KUBELET_LOG.replace("-u kubelet", f"-u {name}")


def adapt_step(text: str, services: NodeServices | None) -> str:
    """Rewrites a next step for the node's platform. Call it before the placeholders are filled in."""
    services = services or NodeServices(Manager.SYSTEMD)
    if services.manager in (Manager.TALOS, Manager.BOTTLEROCKET):
        text = text.replace(DEBUG_PREFIX, _BUSYBOX_PREFIX).replace(LIST_HOLDERS, "fuser -m")
    return text.replace(KUBELET_LOG, _kubelet_log(services))


def _crictl(case: Case) -> str:
    socket = socket_of(case)
    is_rke2 = (services_of(case).distribution_unit or "").startswith("rke2-")
    program = f"{_RKE2}/bin/crictl" if is_rke2 else "crictl"
    return program if socket is None or socket in STANDARD_SOCKETS else f"{program} -r {{endpoint}}"


def adapt_by_hand(command: str, remedy: Remedy, case: Case) -> str | None:
    """As `adapt_step`, for a remedy's command. None if the node has no way to run it."""
    manager = services_of(case).manager
    if remedy.action is Action.REMOVE_SANDBOX:
        return None if manager in (Manager.TALOS, Manager.BOTTLEROCKET) else command.replace("crictl", _crictl(case))
    if manager == Manager.TALOS and remedy.action in (Action.RESUME_PROCESS, Action.THAW) and remedy.whole_node:
        return None  # no pod starts while the kubelet or the runtime is stopped
    if isinstance(remedy.target, FrozenTarget) and manager == Manager.SYSTEMD:
        # Whoever froze it goes on taking it for frozen, unless it thaws it too.
        if remedy.target.unit:
            return f"systemctl thaw {{unit}}; {command}"
        if remedy.target.container_ids:
            return f"ctr -n k8s.io task resume {{container}} || {command}"
    return command


def from_a_pod(command: str, node: str) -> str:
    """Wraps a shell command so that it runs from a debug pod, for a node that has no shell."""
    return f"{_BUSYBOX_PREFIX.format(node=shlex.quote(node))}sh -c {shlex.quote(command)}"


def pod_placeholders(case: Case) -> dict[str, str]:
    values = {"node": case.node_name or UNNAMED_NODE, "uid": case.uid}
    if case.pod:
        values |= {"pod": case.pod.metadata.name, "namespace": case.pod.metadata.namespace or "default"}
    return values


def _quote(value: str) -> str:
    """Quotes for the shell, on one line of printable text. A backtick is escaped, since it would seem to end the command."""
    if value is UNNAMED_NODE:
        return value
    if value.isprintable() and "`" not in value:
        return shlex.quote(value)
    plain = (char if char.isprintable() and char not in "\\'`" else _octal(char) for char in value)
    return f"$'{''.join(plain)}'"


def _octal(char: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in char.encode(errors="replace"))


def _placeholders(text: str) -> list[str]:
    return [name for _, name, _, _ in Formatter().parse(text) if name]


def has_all_values(text: str, values: dict[str, str]) -> bool:
    return all(values.get(name) for name in _placeholders(text))


def fill(text: str, values: dict[str, str], is_a_command: bool = False) -> str:
    """Fills in the placeholders. A value is never cut: one that is unknown or inexact becomes its name in capitals."""
    names = {name: values.get(name) or "" for name in _placeholders(text)}
    inexact = [name for name, value in names.items() if _INEXACT.search(value) or len(value) > _MAX_VALUE_LENGTH]
    filled = {name: _quote(value) if value and name not in inexact else name.upper() for name, value in names.items()}
    text = text.format_map(filled)
    if not inexact:
        return text
    note = f"Fill in {' and '.join(map(str.upper, inexact))} yourself: the name is too long, or not text."
    return f"{text} # {note}" if is_a_command else f"{text} {note}"
