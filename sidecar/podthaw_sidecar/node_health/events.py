"""Posts an Event on the Node when one of its conditions is raised.

The message names the pod to blame, so `post_event` puts it in kube-system. The kubelet's own go to `default`, which a
tenant may be allowed to read. `kubectl describe node` shows both.
"""

import time

from podthaw.api.record import Condition
from podthaw.kube.events import post_event
from podthaw_sidecar.context import SidecarContext

_MIN_GAP_SECONDS = 600  # between two Events with the same type and reason
_RETRY_SECONDS = 30


class NodeEvents:
    def __init__(self, context: SidecarContext) -> None:
        self._context = context
        self._posted: dict[tuple[str, str], str] = {}  # the lastTransitionTime, by the type and the reason
        self._not_before: dict[tuple[str, str], float] = {}

    def post(self, conditions: list[Condition]) -> None:
        context = self._context
        for condition in conditions:
            key = condition.type, condition.reason
            since = condition.last_transition_time
            now = time.monotonic()
            if self._posted.get(key) == since or now < self._not_before.get(key, now):
                continue
            if not context.may_write(urgent=True, allowance=2):  # the rest of what it may borrow is for the NodeUsage
                return
            self._not_before[key] = now + _RETRY_SECONDS
            # The kubelet and node-problem-detector use some of the bare types as reasons, such as Rebooted.
            reason = f"Node{condition.type}"
            occurrence = f"{condition.reason}/{since}"
            post_event(context.client, context.node_owner(), occurrence, reason, condition.message, host=context.node)
            self._posted[key] = since
            self._not_before[key] = now + _MIN_GAP_SECONDS
