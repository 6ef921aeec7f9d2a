"""What `podthaw release node/NAME` is told: the daemons' findings, and their repairs."""

from podthaw.api.node_health import NodeFinding
from podthaw.api.release import Offer
from podthaw.explain.node_health.daemons import daemon_findings, sick_daemons
from podthaw.explain.repairs import Repairs, daemon_repairs
from podthaw.reading import Reading, Unread
from podthaw.text import printable
from podthaw.usage.daemons import DaemonFacts
from podthaw.usage.node_checks import NodeScene


def node_repairs(facts: Reading[DaemonFacts], scene: NodeScene, is_lease_late: bool) -> Repairs:
    """A kubelet that has just been started counts as well only once it renews its Lease."""
    if isinstance(facts, Unread):
        return Repairs(Offer(f"Its kubelet and runtime could not be checked: {facts}.", in_doubt=True))
    results = list(daemon_findings(facts, scene))
    if findings := [result for result in results if isinstance(result, NodeFinding)]:
        records = [record for finding in findings for record in finding.remedies]
        remedies = [r for daemon in sick_daemons(facts, scene) for r in daemon_repairs(facts.services, daemon)]
        summary = printable(" ".join(finding.summary for finding in findings))
        return Repairs(Offer(summary, remedies=records, next_step=findings[0].next_step), remedies)
    if amiss := [daemon.command for daemon in (facts.kubelet, facts.runtime) if daemon and daemon.suspected]:
        return Repairs(Offer(f"Something is amiss with {' and '.join(amiss)}, which may yet pass.", in_doubt=True))
    if facts.kubelet is None or facts.runtime is None:
        reasons = "; ".join(result.why for result in results if isinstance(result, Unread))
        return Repairs(Offer(f"Nothing wrong was seen, but {reasons}."))
    if is_lease_late:
        return Repairs(Offer("The kubelet runs, but has not renewed its Lease lately.", in_doubt=True))
    return Repairs(Offer(f"The kubelet runs, and {facts.runtime.command} answers.", well=True))
