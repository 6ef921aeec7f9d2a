"""Posts podthaw's own Events."""

from podthaw.api.kinds import EVENT
from podthaw.api.record import Json, digest, fit_name, format_time
from podthaw.kube.client import ApiError, Client
from podthaw.text import clip, printable


def post_event(
    client: Client, subject: Json, key: str, reason: str, message: str, warning: bool = True, host: str | None = None
) -> bool:
    """Posts once for each subject and key, also across restarts, and returns whether this call posted the Event."""
    now = format_time(client.now())
    name = fit_name(subject["name"], digest(f"{subject['uid']}/{reason}/{key}"))
    source = {"component": client.agent}
    if host:
        source["host"] = host
    event = EVENT.document({"name": name, "namespace": subject.get("namespace") or "kube-system"}) | {
        "involvedObject": subject,
        "reason": reason,
        "message": clip(printable(message), 1000),
        "type": "Warning" if warning else "Normal",
        "source": source,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    if not subject.get("namespace"):
        # An Event about a cluster-scoped object can name any namespace's pods, and `default` may be a tenant's.
        # The API server also accepts it in kube-system, but only with these fields.
        event |= {
            "eventTime": now.replace("Z", ".000000Z"),
            "reportingComponent": client.agent,
            "reportingInstance": clip(host or client.agent, 100),
            "action": reason,
        }
    try:
        return client.create(EVENT, event) is not None
    except ApiError as error:
        # A namespace that is terminating or gone takes no Events, and a policy may refuse them.
        if not error.about_one_object:
            raise
        return False
