"""Which changes of a node are written before its heartbeat."""

import pytest

from podthaw.api.health import SidecarHealth
from podthaw.api.usage import NodeStatus
from podthaw_sidecar.publish.node import _is_urgent


@pytest.mark.parametrize(("before", "after", "is_news"), [(4096, None, True), (None, 4096, True), (4096, 8192, False)])
def test_a_history_that_comes_or_goes_is_written_at_once(before, after, is_news):
    old, new = (NodeStatus(sidecar=SidecarHealth("1", "", 0, 0, 0, history_bytes=size)) for size in (before, after))
    assert _is_urgent(old, new) == is_news
