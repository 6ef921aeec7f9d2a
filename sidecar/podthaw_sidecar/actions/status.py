"""The part of one StuckPod's status that the sidecar owns: the evidence, and its own actions."""

import logging

from msgspec.structs import replace

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import to_json
from podthaw.api.stuck import ActionRecord, Evidence, Outcome, StuckPod, StuckStatus
from podthaw.kube.client import ApiError
from podthaw.remedy.catalog import sidecars_part
from podthaw.text import clip, printable
from podthaw_sidecar.context import Context

log = logging.getLogger(__name__)
_MOST_ACTIONS = 48
_MOST_FORECASTS = 3  # older rehearsals and refusals lose their lists of pods, which could outgrow the object


class OwnStatus:
    def __init__(self, context: Context, record: StuckPod) -> None:
        """Takes over what an earlier sidecar wrote."""
        self._context, self._identity, written = context, record.metadata, sidecars_part(record.status)
        self.evidence = written.evidence
        self.actions = {action.id: action for action in written.actions}
        self.unsaved = False

    def set_evidence(self, evidence: Evidence) -> None:
        self.evidence, self.unsaved = evidence, True

    def set_action(self, action: ActionRecord) -> None:
        record = replace(action, detail=clip(printable(action.detail), 600))
        self.actions[record.id], self.unsaved = record, True
        log.info("%s of %s: %s. %s", printable(record.action), self._identity.name, record.outcome, record.detail)

    def save(self) -> None:
        """If the API server refuses this one object, it stays `unsaved`."""
        actions = list(self.actions.values())[-_MOST_ACTIONS:]
        for action in actions[:-_MOST_FORECASTS]:
            if action.outcome in (Outcome.DRY_RUN, Outcome.REFUSED):
                action.bystanders = []
        status = StuckStatus(evidence=self.evidence, actions=actions)
        try:
            self._context.write_status(STUCK_POD, to_json(self._identity), to_json(status))
        except ApiError as error:
            if not error.may_be_about_one_object:
                raise
            log.warning("Cannot write to the StuckPod %s: %s", self._identity.name, error)
        else:
            self.unsaved = False
