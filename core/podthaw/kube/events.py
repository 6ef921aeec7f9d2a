"""Events: posting ours, and reading the kubelet's."""

from podthaw.api.kinds import EVENT
from podthaw.api.pods import Event, in_core_terms
from podthaw.api.record import Json, digest, fit_name, format_time, from_json
from podthaw.kube.client import ApiError, Client
from podthaw.rules.stuck.case import bears_on_termination
from podthaw.rules.text import clip, printable


def post_event(
    client: Client, subject: Json, key: str, reason: str, message: str, warning: bool = True, host: str | None = None
) -> bool:
    """Posts once for each subject and key, also across restarts, and tells whether this was the once."""
    now = format_time(client.now())
    name = fit_name(subject["name"], digest(f"{subject['uid']}/{reason}/{key}"))
    event = EVENT.document({"name": name, "namespace": subject.get("namespace") or "default"}) | {
        "involvedObject": subject,
        "reason": reason,
        "message": clip(printable(message), 1000),
        "type": "Warning" if warning else "Normal",
        "source": {"component": client.agent} | ({"host": host} if host else {}),
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        return client.create(EVENT, event) is not None
    except ApiError as error:
        if (
            not error.about_one_object
        ):  # a namespace that is terminating or gone takes no Events, and a policy may refuse them
            raise
        return False


def termination_events(client: Client, namespace: str | None, uid: str | None = None) -> list[Event]:
    """The events that bear on termination, for one pod or for all, oldest first."""
    selector = f"involvedObject.uid={uid}" if uid else "involvedObject.kind=Pod"
    documents = sorted(
        client.items(EVENT, namespace, fieldSelector=selector), key=lambda e: e.get("lastTimestamp") or ""
    )
    theirs = (
        from_json(in_core_terms(d), Event)
        for d in documents
        if not d.get("source", {}).get("component", "").startswith("podthaw")
    )
    return list(filter(bears_on_termination, theirs))
