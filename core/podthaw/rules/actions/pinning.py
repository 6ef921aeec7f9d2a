"""Pins a PodRelease to the remedy that was on offer when the release was created.

The operator can reach a release long after its creation: behind another release, after an outage, or through a watch
that lags. By then the StuckPod may offer to kill a different process. So each remedy on record says since when it has
been offered, and when its action's offers last changed. A release is compared with those times, and never with the
moment at which the operator happened to see it.
"""

from msgspec.structs import replace

from podthaw.api.record import format_time, parse_time
from podthaw.api.release import PodRelease, ReleaseStatus
from podthaw.api.stuck import Diagnosis, Remedy, StuckPod
from podthaw.rules.actions.approval import LOOK_AGAIN, excess_of, reach_of, remedy_named
from podthaw.rules.actions.policy import reaches_others

# A change is dated before it is written. This covers the API client's timeout of 15 s, and the error of its clock.
_WRITE_SECONDS = 20


def _offers_changed(before: list[Remedy], after: list[Remedy]) -> bool:
    """True if one action's remedies have other targets than before, or one reaches pods that it did not reach."""
    old = {remedy.id: remedy for remedy in before}
    if old.keys() != {remedy.id for remedy in after}:
        return True
    return any(not old[r.id].affects_unknown and excess_of(r, reach_of(old[r.id])) for r in after)


def with_offer_times(remedies: list[Remedy], on_record: Diagnosis | None, now: float) -> list[Remedy]:
    """The remedies of a new diagnosis, dated by comparison with the diagnosis that it replaces."""
    dated = []
    for remedy in remedies:
        before = [r for r in on_record.remedies if r.action == remedy.action] if on_record else []
        after = [r for r in remedies if r.action == remedy.action]
        since = next((r.offered_since for r in before if r.id == remedy.id), None) or format_time(now)
        changed_at = None
        if before:
            changed_at = format_time(now) if _offers_changed(before, after) else before[0].changed_at
        dated.append(replace(remedy, offered_since=since, changed_at=changed_at))
    return dated


def _doubt(release: PodRelease, remedy: Remedy) -> str | None:
    """Why the release's author may have meant something other than this remedy."""
    spec, name = release.spec, f"{remedy.action} of {remedy.target}"
    if spec.remedy_id is not None and spec.reach is not None:
        return None  # the spec leaves nothing to fill in
    if remedy.offered_since is None:
        if spec.target is not None and spec.reach is not None:
            return None
        return f"The StuckPod does not say since when {name} has been on offer, so it may not be what was approved."
    if release.created_at < parse_time(remedy.offered_since):
        return f"{name} came on offer at {remedy.offered_since}, after this PodRelease was created."
    target_is_open = spec.target is None and spec.remedy_id is None
    reach_is_open = spec.reach is None and reaches_others(remedy)
    changed = remedy.changed_at is not None and release.created_at < parse_time(remedy.changed_at) + _WRITE_SECONDS
    if changed and (target_is_open or reach_is_open):
        return (
            f"The target or reach of {remedy.action} changed at {remedy.changed_at}, after or just before this "
            f"PodRelease was created, and it has no {'spec.target' if target_is_open else 'spec.reach'}."
        )
    return None


def pin(release: PodRelease, record: StuckPod) -> ReleaseStatus | str:
    """The first status of a release, which fills in what its spec left open, or the reason to refuse it."""
    remedy = remedy_named(release.spec, record.status.diagnosis)
    if isinstance(remedy, str):
        return f"{remedy} {LOOK_AGAIN}"
    if doubt := _doubt(release, remedy):
        return f"{doubt} {LOOK_AGAIN}"
    return ReleaseStatus(
        target=remedy.target,
        reach=release.spec.reach or reach_of(remedy),
        stuck_pod_uid=record.metadata.uid,
        remedy_id=remedy.id,
    )
