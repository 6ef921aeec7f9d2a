"""`podthaw release` for a node or a running pod: asks the node what is on offer, has one repair done, and looks again."""

import time

from podthaw.api.release import Offer, PodRelease, ReleasePhase, ReleaseSpec
from podthaw.api.stuck import RemedyRecord
from podthaw.errors import UnusableInput
from podthaw_cli.backends.releases import Releases
from podthaw_cli.commands.release_steps import ask_approval, await_end, choose_remedy, require_a_terminal
from podthaw_cli.render.output import notify, say
from podthaw_cli.render.remedies import bystander_lines, repair_question_lines

_LOOK_SECONDS = 2
_PASSING_SECONDS = 25  # a daemon that has just been started can look sick for this long


class Repair:
    """One repair, from the question to whether it helped. Making it changes nothing, and fails if none fits."""

    def __init__(
        self, releases: Releases, subject: ReleaseSpec, action: str | None, target: str | None, timeout: int
    ) -> None:
        self._releases = releases
        self._subject = subject
        self._timeout = timeout
        self._offer = offer = self._first_offer()
        name = subject.subject
        if offer.well:
            raise UnusableInput(f"{name} has nothing to release. {offer.summary}")
        if not offer.remedies:
            raise UnusableInput(f"podthaw has no remedy for {name}. {offer.summary} {self._next_step(offer)}")
        chosen = choose_remedy(offer.remedies, name, action, target)
        if isinstance(chosen, str):
            raise UnusableInput(chosen)
        self._remedy: RemedyRecord = chosen

    def _first_offer(self) -> Offer:
        deadline = time.monotonic() + self._timeout
        told = None
        while (offer := self._releases.offer(self._subject, self._timeout)).in_doubt and time.monotonic() < deadline:
            if offer.summary != told:
                told = offer.summary
                notify(f"{offer.summary} Waiting until that is clear.")
            time.sleep(_LOOK_SECONDS)
        return offer

    def _next_step(self, offer: Offer) -> str:
        subject = self._subject
        name = f"{subject.pod_name} -n {subject.namespace}" if subject.pod_name else subject.subject
        return f"Next step: {offer.next_step or f'kubectl podthaw why {name}'}"

    def run(self, dry_run: bool, yes: bool) -> tuple[PodRelease | None, bool]:
        """Returns the PodRelease if one was made, and whether all is well again, or the rehearsal succeeded."""
        must_ask = not (yes or dry_run)
        if must_ask:
            require_a_terminal(self._remedy)
        if not ask_approval(repair_question_lines(self._subject.subject, self._offer, self._remedy), must_ask):
            return None, False
        began = time.monotonic()
        try:
            release = self._releases.create(self._subject, self._remedy, dry_run)
            release = await_end(self._releases, release, self._subject.node_name, say, self._timeout)
        except UnusableInput:
            self._say_how_by_hand()
            raise
        status = release.status
        succeeded = status.phase == ReleasePhase.SUCCEEDED
        say(f"{status.detail}" if succeeded else f"{status.phase}. {status.detail}")
        for action in status.actions:
            for line in bystander_lines(action):
                say(line)
        if not succeeded:
            self._say_how_by_hand()
        if dry_run or not succeeded:
            return release, succeeded
        return release, self._await_recovery(began)

    def _say_how_by_hand(self) -> None:
        if self._remedy.by_hand:
            say(f"By hand, as root on {self._subject.node_name} and with none of these checks: {self._remedy.by_hand}")

    def _await_recovery(self, began: float) -> bool:
        name = self._subject.subject
        acted_at = time.monotonic()
        while not (offer := self._releases.offer(self._subject, self._timeout)).well:
            waited = time.monotonic() - acted_at
            if waited > self._timeout or (offer.remedies and waited > _PASSING_SECONDS):
                say(f"{name} is not well yet, after {time.monotonic() - began:.0f} s. {offer.summary}")
                say(self._next_step(offer))
                return False
            time.sleep(_LOOK_SECONDS)
        after = f"after {time.monotonic() - began:.0f} s."
        say(f"{name} runs again, {after}" if self._subject.pod_name else f"{name} works again, {after} {offer.summary}")
        return True
