"""What POD, KIND/NAME or node/NAME stands for."""

import re
from typing import NamedTuple

from podthaw.errors import UnusableInput

_KINDS = {
    "Pod": ("po",),
    "Node": ("no",),
    "Deployment": ("deploy",),
    "StatefulSet": ("sts",),
    "DaemonSet": ("ds",),
    "ReplicaSet": ("rs",),
    "Job": (),
    "CronJob": ("cj",),
}
_SPELLINGS = {word: kind for kind, short in _KINDS.items() for word in (kind.lower(), f"{kind.lower()}s", *short)}


class Target(NamedTuple):
    kind: str
    name: str

    @property
    def workload(self) -> str | None:
        return None if self.kind in ("Pod", "Node") else f"{self.kind}/{self.name}"

    @property
    def pod(self) -> str | None:
        return self.name if self.kind == "Pod" else None


def parse_target(text: str) -> Target:
    kind, _, name = text.rpartition("/")
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", name) or not re.fullmatch(r"[\w.]{0,60}", kind):
        raise UnusableInput(f"{text!r} is no name such as web-1, deployment/web or node/worker-1")
    kind = kind.partition(".")[0] or "pod"
    return Target(_SPELLINGS.get(kind.lower(), kind), name)
