"""What a command was asked about: where to read, which pods, a label selector, and the subject."""

from dataclasses import dataclass, replace
from pathlib import Path

THIS_NODE = "this node"  # shown where a recording or --local does not give the node's name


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
    visit: bool = False  # may send a privileged pod to nodes that have no sidecar
    visit_image: str | None = None  # None for the stock image
    visit_namespace: str | None = None  # of that pod. None for the default
    skips_logs: bool = False  # reads no container's log, and tells that it did not
    words: tuple[str, ...] = ()  # the subject as it was typed. `answer_about` sets `kind`, `name` and `pod` from it
    kind: str | None = None  # None if only a name was typed
    name: str | None = None  # None for all of the kind

    @property
    def workload(self) -> str | None:
        """Such as Deployment/web."""
        return None if self.kind in (None, "Pod", "Node") else f"{self.kind}/{self.name}"

    def on_named_node(self) -> "Scope":
        """For the subject node/NAME. This machine is the only node there, whatever it is called."""
        return replace(self, node=None if self.local else self.name or self.node, all_namespaces=True)
