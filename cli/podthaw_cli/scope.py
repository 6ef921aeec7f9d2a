"""What a command was asked about."""

from dataclasses import dataclass
from pathlib import Path

UNNAMED_NODE = "this node"


def without_pod_prefix(text: str) -> str:
    """`kubectl get -o name` prints pod/NAME."""
    kind, _, name = text.partition("/")
    return name if name and kind.lower() in ("po", "pod", "pods") else text


@dataclass(frozen=True)
class Scope:
    """Where to read, and which pods."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    all_namespaces: bool = False
    selector: str | None = None
    node: str | None = None
    pod: str | None = None
    local: bool = False
    recording: Path | None = None
    root: str = "/"
    as_user: str | None = None
    as_groups: tuple[str, ...] = ()
    as_uid: str | None = None
