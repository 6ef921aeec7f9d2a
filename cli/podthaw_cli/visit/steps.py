"""Makes the commands in an answer true for a node that has no sidecar.

The analyzers are the sidecar's own, so their steps take one for granted. Only the commands in them are matched here.
"""

import re
import shlex
from collections.abc import Sequence

from podthaw.api.stuck import RemedyRecord
from podthaw.explain.terminating.tasks import THAWS_BY_ITSELF
from podthaw_cli.scope import Scope

_NEEDS_SIDECAR = " (once podthaw is installed there)"
_ONLY_WITH_SIDECAR = re.compile(
    rf"(`kubectl podthaw (?:release|inspect|history|status)\b[^`]*`|(?<!kubectl )podthaw inspect)(?!{re.escape(_NEEDS_SIDECAR)})"
)
# A release that stands by itself, as in "Unmount it: `kubectl podthaw release db -n shop --action Unmount`."
_RELEASE = re.compile(r"(?<=: )`kubectl podthaw release [^`]*--action (\w+)[^`]*`(?=\.)")
# Where the step already has the other way: "`kubectl podthaw release db -n shop`, which keeps the pod, or by hand `…`"
_RELEASE_OR_BY_HAND = re.compile(r"`kubectl podthaw release [^`]*`,[^`.]* or (?=[^`.]*`)")
_READS_THE_NODE = re.compile(r"`(kubectl podthaw (?:top |describe |why (?:node/|pod/|-A -o ))(?![^`]*--visit)[^`]*)`")
# Without --profile=sysadmin, such a pod can only look.
_LOOKS_AT_THE_NODE = re.compile(r"`kubectl debug node/\S+ -it --image=busybox -- [^`]*`")
_READS_A_LOG = re.compile(r": `kubectl debug node/\S+ -it --image=busybox -- chroot [^`]*`")


def _visit_options(scope: Scope) -> str:
    """With the user's cluster, or the step would send privileged pods to that of the current context."""
    from podthaw_cli.backends.installation import kubectl_command  # on use: it is slow to import

    words = [*kubectl_command(scope)[1:], "--visit"]
    if scope.visit_image:
        words += ["--visit-image", scope.visit_image]
    if scope.visit_namespace:
        words += ["--visit-namespace", scope.visit_namespace]
    return shlex.join(words)


def marked(text: str) -> str:
    """Says of each command that takes a sidecar that it does."""
    return _ONLY_WITH_SIDECAR.sub(rf"\1{_NEEDS_SIDECAR}", text)


def without_a_sidecar(step: str, scope: Scope, node: str = "", remedies: Sequence[RemedyRecord] = ()) -> str:
    """A release becomes its command by hand, and a further question about the node becomes a visit."""

    def by_hand(release: re.Match[str]) -> str:
        command = next((remedy.by_hand for remedy in remedies if remedy.action == release[1]), None)
        if command is None:
            return release[0]
        return f"`{command}`" if command.startswith("kubectl ") else f"as root on {node}, `{command}`"

    step = step.replace(THAWS_BY_ITSELF, "Kill and thaw it")
    step = _RELEASE.sub(by_hand, _RELEASE_OR_BY_HAND.sub("", step))
    return marked(_READS_THE_NODE.sub(lambda found: f"`{found[1]} {_visit_options(scope)}`", step))


def with_visit_for_debug_pod(step: str, command: str) -> str:
    """Puts the command in the place of a debug pod that only looks. One that changes the node stays."""
    if _READS_A_LOG.search(step):  # a visit reads more than that log, so it comes first
        return f"Look at the node first: `{command}`. {_READS_A_LOG.sub('', step)}"
    return _LOOKS_AT_THE_NODE.sub(lambda _: f"`{command}`", step)
