"""Events: posting ours, and reading the kubelet's."""

from bisect import insort

from podthaw.api.kinds import EVENT
from podthaw.api.pods import Event, in_core_terms
from podthaw.api.record import Json, digest, fit_name, format_time, from_json
from podthaw.kube.client import ApiError, Client
from podthaw.rules.stuck.case import bears_on_termination, tells_of_stopping
from podthaw.rules.text import clip, printable

_MOST_EVENTS = 100
_LONGEST_READ = 16384


def post_event(
    client: Client, subject: Json, key: str, reason: str, message: str, warning: bool = True, host: str | None = None
) -> bool:
    """Posts once for each subject and key, also across restarts, and tells whether this was the once."""
    now = format_time(client.now())
    name = fit_name(subject["name"], digest(f"{subject['uid']}/{reason}/{key}"))
    event = EVENT.document({"name": name, "namespace": subject.get("namespace") or "kube-system"}) | {
        "involvedObject": subject,
        "reason": reason,
        "message": clip(printable(message), 1000),
        "type": "Warning" if warning else "Normal",
        "source": {"component": client.agent} | ({"host": host} if host else {}),
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    if not subject.get("namespace"):
        # It can name any namespace's pods, and `default` may be a tenant's. The API server takes an Event about a
        # cluster-scoped object in one other namespace, and only with these fields.
        event |= {
            "eventTime": now.replace("Z", ".000000Z"),
            "reportingComponent": client.agent,
            "reportingInstance": clip(host or client.agent, 100),
            "action": reason,
        }
    try:
        return client.create(EVENT, event) is not None
    except ApiError as error:
        if (
            not error.about_one_object
        ):  # a namespace that is terminating or gone takes no Events, and a policy may refuse them
            raise
        return False


def _event_of(document: Json) -> Event:
    """Whoever may write Events can make one of 1.5 MB, and masking all of that would stall the sidecar."""
    fields = in_core_terms(document)
    for name in ("reason", "message"):
        if len(text := fields[name]) > _LONGEST_READ:
            # Without its last word, which could be a URL that is cut between its password and its @.
            fields[name] = f"{text[:_LONGEST_READ].rpartition(' ')[0]} …"
    return from_json(fields, Event)


def _time_of(event: Event) -> float:
    return event.last_timestamp.timestamp() if event.last_timestamp else 0


def termination_events(client: Client, namespace: str | None, uid: str) -> list[Event]:
    """A pod's newest events that bear on termination, oldest first."""
    # Kept apart, so that a flood of events about starting cannot push out a failure to stop.
    of_stopping: list[Event] = []
    of_starting: list[Event] = []
    for document in client.items(EVENT, namespace, fieldSelector=f"involvedObject.uid={uid}"):
        is_ours = document.get("source", {}).get("component", "").startswith("podthaw")
        if not is_ours and bears_on_termination(event := _event_of(document)):
            kept = of_stopping if tells_of_stopping(event) else of_starting
            insort(kept, event, key=_time_of)
            del kept[:-_MOST_EVENTS]
    return sorted(of_starting + of_stopping, key=_time_of)
