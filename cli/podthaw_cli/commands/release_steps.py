"""The steps of `podthaw release` that stuck pods and repairs share: choosing a remedy, asking, and waiting for its end."""

import sys
import time
from collections.abc import Callable, Iterable

import click

from podthaw.api.release import PodRelease, ReleasePhase
from podthaw.api.stuck import RemedyRecord
from podthaw.errors import UnusableInput
from podthaw.text import listing
from podthaw_cli.backends.releases import POLL_SECONDS, Releases
from podthaw_cli.render.output import say

_QUIET_SECONDS = 5  # a release may be pending this long before the reason is printed


def choose_remedy(
    remedies: list[RemedyRecord], name: str, action: str | None, target: str | None, cause: str | None = None
) -> RemedyRecord | str:
    """The least destructive remedy that fits --action and --target, or why there is none."""
    fitting = [r for r in remedies if action in (None, r.action) and target in (None, r.target)]
    if not fitting:
        offered = listing((f"--action {remedy.action} --target {remedy.target}" for remedy in remedies), 6)
        whose_cause = f", whose cause is {cause}" if cause else ""
        return f"that is not on offer for {name}{whose_cause}: choose {offered}"
    if len(targets := [remedy.target for remedy in fitting if remedy.action == fitting[0].action]) > 1:
        return (
            f"{fitting[0].action} is offered for several targets of {name}: choose with --target, {listing(targets, 8)}"
        )
    return fitting[0]


def require_a_terminal(remedy: RemedyRecord) -> None:
    if not sys.stdin.isatty():
        raise UnusableInput(f"there is no terminal to ask on: give --yes to {remedy.summary}, or --dry-run to see more")


def ask_approval(question: Iterable[str], must_ask: bool) -> bool:
    for line in question:
        say(line)
    if must_ask and not click.confirm("Go on?", default=False):
        say("Nothing was done.")
        return False
    return True


def _withdraw(releases: Releases, release: PodRelease) -> str:
    """Deletes a release that has not begun, so that nothing happens after the user has stopped watching."""
    name = release.metadata.name
    if releases.release(release).status.phase not in (None, ReleasePhase.PENDING):
        return f"It has begun; see kubectl get podrelease {name}"
    releases.withdraw(release)
    return f"The PodRelease {name} was withdrawn"


def await_end(
    releases: Releases, release: PodRelease, node: str | None, tell: Callable[[str], None], timeout: float
) -> PodRelease:
    began = time.monotonic()
    last_detail = None
    try:
        while not (release := releases.release(release)).finished:
            waited = time.monotonic() - began
            status = release.status
            if waited > timeout:
                why = [status.detail or "The operator has not answered.", *releases.cluster.troubles([node])]
                raise UnusableInput(" ".join([f"no outcome in {timeout:.0f} s.", *why, _withdraw(releases, release)]))
            if waited > _QUIET_SECONDS and status.phase == ReleasePhase.PENDING and status.detail != last_detail:
                last_detail = status.detail or ""
                tell(last_detail)
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        tell(f"{_withdraw(releases, release)}.")
        raise
    return release
