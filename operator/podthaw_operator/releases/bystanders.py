"""Tells each pod that a remedy has harmed, with a Warning Event.

The sidecar lists those pods in the StuckPod before it acts, so the Events follow even if either program dies midway.
"""

import logging

from msgspec.structs import replace

from podthaw.api.kinds import POD
from podthaw.api.release import BROKEN_BY_RELEASE
from podthaw.api.stuck import StuckPod
from podthaw.kube.client import ApiError, Client
from podthaw.kube.events import post_event
from podthaw.rules.actions.harm import event_message, harmed_by
from podthaw.rules.stuck.team import requester_for

log = logging.getLogger(__name__)


def tell_bystanders(client: Client, record: StuckPod, posted: set[str]) -> bool:
    """Returns False if an Event has to be tried again. `posted` is updated, and saves repeating a request."""
    all_told = True
    for action in record.status.actions:
        for bystander in harmed_by(action):
            key = f"{action.id}/{bystander.uid}"
            if key in posted:
                continue
            pod = POD.reference(bystander.name, bystander.uid) | {"namespace": bystander.namespace}
            shown = replace(action, requested_by=requester_for(bystander.namespace, action.requested_by))
            try:
                post_event(client, pod, action.id, BROKEN_BY_RELEASE, event_message(shown, bystander))
            except ApiError as error:
                if error.status not in (429, 500):  # 500 can be one namespace's webhook, so the others are still tried
                    raise
                log.warning("Cannot post an Event for %s/%s: %s", bystander.namespace, bystander.name, error)
                all_told = False
            else:
                posted.add(key)
    return all_told
