"""What the analyzers of a running pod take from a Bundle, and the helpers that they share."""

from collections.abc import Iterator

from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.finding import Finding
from podthaw.reading import Reading
from podthaw.usage.conditions import MessageContext
from podthaw.usage.frame import PodFrame
from podthaw.usage.samples import ProcessSample

# An analyzer yields a Finding, or nothing if all is well, or an Unread with the condition's type if it cannot tell.
Results = Iterator[Reading[Finding]]

NO_PROCESSES = "the pod's processes cannot be read"


def frame_of(subject: Subject, bundle: Bundle) -> PodFrame:
    return bundle.frames[subject.uid or ""]


def context_of(subject: Subject, bundle: Bundle) -> MessageContext:
    """Only for the text of a Finding. Whether there is one, and its reason, must not depend on this."""
    by_cgroup = {pod.cgroup_uid: pod for pod in bundle.pods.values()}
    return MessageContext(bundle.pods.get(subject.uid or ""), bundle.boot_time, by_cgroup.get)


def process_name(process: ProcessSample) -> str:
    return f"{process.stat.command} (PID {process.stat.pid})"


def container_preference(container_id: str | None) -> float:
    """A weight that prefers a container to its pod: the owner has written its limit, and the pod's is only their sum."""
    return 1 if container_id else 0.9
