"""A PodRelease means the remedy that was on offer when it was created, however late the operator gets to it."""

import pytest
from msgspec.structs import replace

from podthaw.api.release import Reach, ReleaseStatus
from podthaw_operator.stuck.machine import State
from tests.unit.test_approvals import Asked, recorded


def hold_back(life):
    """Keeps the release from the operator, as a queue, an outage or a lagging watch does."""
    release, life.release = life.release, None
    return release


def rediagnose(life, after=1):
    for _ in range(2):  # a new cause needs a second look
        life.look()
        life.step(after)


def take_up(life, release):
    life.release = release
    life.look()
    life.step(1)


def new_holder(life, **changes):
    life.evidence = replace(life.evidence, holders=[replace(life.evidence.holders[0], **changes)])


def assert_refused(life):
    assert (life.phase, life.last.request, life.last.pod_change) == ("Refused", None, None)
    assert "kubectl podthaw release" in life.release.status.detail


@pytest.mark.parametrize("seconds_later", [0, 1, 100])
def test_a_holder_that_came_after_the_release_is_not_killed(seconds_later):
    life = Asked("held-volume-v2")
    life.approve("KillHolder")
    release = hold_back(life)
    new_holder(life, pid=4242, pod="bank/ledger", unit=None)
    rediagnose(life, seconds_later)
    assert life.record.status.diagnosis.remedies[0].target == "4242"
    take_up(life, release)
    assert_refused(life)


@pytest.mark.parametrize("seen_at_once", [True, False])
def test_another_program_with_the_approved_pid_is_not_killed(seen_at_once):
    life = Asked("held-volume-v2")
    life.approve("KillHolder", target=life.record.status.diagnosis.remedies[0].target, reach=Reach())
    if seen_at_once:
        life.step(1, within_rate_limit=False)
    release = hold_back(life)
    new_holder(life, command="postgres")
    life.world["within_rate_limit"] = True
    rediagnose(life)
    take_up(life, release)
    assert_refused(life)


def test_a_release_from_before_the_offer_is_refused():
    life = Asked("traced-v2")
    life.approve("AbortFuse")
    release = hold_back(life)
    life.evidence = recorded("fuse-v2")[1]
    rediagnose(life)
    take_up(life, release)
    assert_refused(life)


def test_a_reach_that_grew_before_the_operator_saw_the_release_is_not_approved():
    life = Asked("fuse-v2")
    life.share([])
    rediagnose(life)
    life.approve("AbortFuse", target="/mnt/fuse")
    release = hold_back(life)
    life.share(["bank/ledger"])
    rediagnose(life)
    take_up(life, release)
    assert_refused(life)
    assert "ledger" not in life.release.status.detail


def test_a_release_that_was_ambiguous_does_not_come_to_mean_the_target_that_is_left():
    life = Asked("held-volume-v2")
    [first] = life.evidence.holders
    life.evidence = replace(life.evidence, holders=[first, replace(first, pid=4242)])
    rediagnose(life, 15)
    life.approve("KillHolder")
    release = hold_back(life)
    new_holder(life)
    rediagnose(life)
    take_up(life, release)
    assert_refused(life)


def test_a_plain_unmount_does_not_become_a_forced_one():
    life = Asked("held-volume-v2")
    life.evidence = replace(life.evidence, holders=[], quotes=[])
    life.share([])
    rediagnose(life)
    [plain] = life.record.status.diagnosis.remedies
    life.approve("Unmount", target=plain.target, reach=Reach())
    life.step(1, within_rate_limit=False)
    remote = [replace(m, type="ceph", source="192.0.2.9:/") if m.held else m for m in life.evidence.mounts]
    life.evidence = replace(life.evidence, mounts=remote)
    life.look()
    life.step(1, within_rate_limit=True)
    assert_refused(life)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("pending", [False, True])
def test_a_release_that_an_older_operator_left_goes_ahead_only_if_its_spec_says_it_all(explicit, pending):
    life = Asked("held-volume-v2")
    [remedy] = life.record.status.diagnosis.remedies
    as_stored = type(remedy)(remedy.action, remedy.target, remedy.summary, remedy.destroys)
    life.record.status.diagnosis.remedies = [as_stored]
    life.approve("KillHolder", **({"target": remedy.target, "reach": Reach()} if explicit else {}))
    if pending:
        life.release.status = ReleaseStatus("Pending", "Waiting.", remedy.target, Reach(), "record")
    take_up(life, life.release)
    if explicit:
        assert life.last.request.target == remedy.target
    else:
        assert_refused(life)


def test_a_release_that_waited_long_for_an_unchanged_offer_goes_ahead():
    life = Asked("held-volume-v2")
    life.approve("KillHolder")
    release = hold_back(life)
    rediagnose(life, 12)
    life.release = release
    life.step(200)
    take_up(life, life.release)
    assert life.last.state is State.ACTING


@pytest.mark.parametrize("names_it", [False, True])
def test_the_new_holder_can_be_approved_by_name_at_once_and_without_it_soon_after(names_it):
    life = Asked("held-volume-v2")
    new_holder(life, pid=4242)
    rediagnose(life)
    if not names_it:
        rediagnose(life, 10)
    life.approve("KillHolder", target="4242" if names_it else None)
    life.step(1)
    take_up(life, life.release)
    assert life.record.spec.request.target == "4242"
