"""Lists the Events of pods whose containers have ended, a few times a minute at most.

The API server has no index for a field selector, so each list reads all Events of a namespace, whatever it asks for.
One list therefore serves all pods of a namespace that wait.
"""

from bisect import insort
from collections.abc import Collection
from itertools import islice

from podthaw.api.kinds import EVENT
from podthaw.bundle.from_api import event_of
from podthaw.kube.client import ApiError, Client
from podthaw.kube.objects import Event
from podthaw.reading import Reading, Unread

WHAT = "the pod's Events"
_SECONDS_PER_LIST = 10
_BURST = 3
_MAX_READ = 2000
_MAX_PER_POD = 50


class EventLister:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._repaid_at = float("-inf")  # when the lists so far will have been within the rate

    def may_list(self, now: float) -> bool:
        return self._repaid_at - now <= (_BURST - 1) * _SECONDS_PER_LIST

    def events_of(self, namespace: str | None, uids: Collection[str], now: float) -> Reading[dict[str, list[Event]]]:
        """By the UID under which the kubelet knows the pod: the newest, oldest first, without podthaw's own."""
        self._repaid_at = max(self._repaid_at, now) + _SECONDS_PER_LIST
        selector = f"involvedObject.uid={next(iter(uids))}" if len(uids) == 1 else "involvedObject.kind=Pod"
        found: dict[str, list[Event]] = {uid: [] for uid in uids}
        try:
            documents = self._client.items(EVENT, namespace, fieldSelector=selector)
            for document in islice(documents, _MAX_READ):
                events = found.get(document["involvedObject"].get("uid"))
                if events is not None and not document.get("source", {}).get("component", "").startswith("podthaw"):
                    insort(events, event_of(document), key=lambda event: event.last_seen)
                    del events[:-_MAX_PER_POD]
            if next(documents, None):
                return Unread(WHAT, "the namespace has too many")
        except ApiError as error:
            return Unread(WHAT, f"HTTP {error.status}" if error.status else "no answer")
        return found
