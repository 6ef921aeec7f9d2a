"""Chooses the findings about a node that go into a stuck pod's evidence."""

from podthaw.api import node_health
from podthaw.api.evidence import NodeFault
from podthaw.api.node_health import NodeFinding

_MAX_FAULTS = 4
_HOLD_UP_NO_TEARDOWN = (node_health.POD_ADDRESSES_LEAKED, node_health.NEAR_INOTIFY_LIMIT, node_health.REBOOTED)


def faults_that_bear_on(uid: str, findings: list[NodeFinding]) -> list[NodeFault]:
    bearing = [
        finding
        for finding in findings
        if not (finding.warning or finding.ended_at or finding.type in _HOLD_UP_NO_TEARDOWN)
        and (finding.whole_node or any(victim.uid == uid for victim in finding.victims))
    ]
    return [
        NodeFault(finding.type, finding.summary, finding.quotes[:2], bool(finding.remedies))
        for finding in bearing[:_MAX_FAULTS]
    ]
