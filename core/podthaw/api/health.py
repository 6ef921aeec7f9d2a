"""What podthaw says of its own health."""

from enum import StrEnum

from podthaw.api.record import GROUP, Record

OPERATOR_LEASE = "podthaw-operator"
HEALTH_ANNOTATION = f"{GROUP}/health"  # on that Lease: OperatorHealth, as JSON
UNREPORTED_REASON = "SidecarDegraded"  # of the Event that a sidecar posts when it cannot write its NodeUsage
STARVED = "Starved"  # the reason of a sidecar's problem while it sheds work


class Health(StrEnum):
    HEALTHY = "Healthy"
    STARTING = "Starting"
    DEGRADED = "Degraded"
    UNKNOWN = "Unknown"


class HealthProblem(Record):
    reason: str
    """One word for programs, such as MissedSamples or WritesRefused."""
    message: str
    """What is wrong, for people."""


class RefusedWrite(Record):
    resource: str
    """What was to be written, such as podusages."""
    code: int
    """The API server's HTTP status."""
    message: str
    """The API server's reason."""
    count: int
    """How often it has refused."""
    namespace: str | None = None
    """The objects' namespace."""


class SidecarHealth(Record):
    version: str
    """The sidecar's release."""
    reported_at: str
    """When the sidecar found all this."""
    samples: int
    """Samples that were due in the last five minutes."""
    missed_samples: int
    """Those that were skipped because the one before was late."""
    failed_samples: int
    """Those that ended in an error."""
    sample_age_seconds: int | None = None
    """The age of the last sample that worked."""
    unpublished_pods: int | None = None
    """Pods whose PodUsage is due and not yet written."""
    oldest_unpublished_seconds: int | None = None
    """How long the first of them has waited."""
    refused_writes: list[RefusedWrite] = []
    """What the API server refuses."""
    problems: list[HealthProblem] = []
    """Why the sidecar is degraded. Empty if it is not."""
    behind_since: str | None = None
    """Present while changes wait over 30 s for the write budget, so that this node's PodUsages may be out of date."""
    history_bytes: int | None = None
    """What its history takes on the node's disk. Absent while there is none."""
    history_path: str | None = None
    """The folder on the node that holds its history."""


class OperatorHealth(Record):
    version: str
    refused_writes: list[RefusedWrite] = []
    problems: list[HealthProblem] = []
    nodes_without_sidecar: list[str] = []  # for a reader who may not list nodes
    mode: str | None = None  # of remediation
