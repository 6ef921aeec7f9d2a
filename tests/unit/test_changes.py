import pytest

from podthaw_sidecar.publish.changes import ChangeTracker, PodSummary

QUIET = PodSummary(0, 1 << 20, "Idle", 0, False, False, frozenset(), False, 0, 1 << 20, False)
HOT = QUIET._replace(millicores=900, pattern="Spike")
PINNED = HOT._replace(pattern="Sustained", pinned=True)


def urgencies(inherited, gists, write):
    changes, seen = ChangeTracker(inherited), []
    for gist in gists:
        changes.see(gist)
        seen.append(changes.urgent)
        if write:
            changes.written()
    return seen


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize("change", [{"oom_kills": 2}, {"frozen": True}])
def test_what_was_wrong_at_start_up_waits_but_hides_nothing_new(write, change):
    hot, pinned = HOT._replace(oom_kills=1), PINNED._replace(oom_kills=1)
    assert urgencies(True, [hot, pinned, pinned._replace(**change)], write) == [False, False, True]


def test_a_pod_that_was_hot_at_start_up_is_news_when_it_heats_up_again():
    assert urgencies(True, [HOT, QUIET, HOT], write=True) == [False, False, True]


def test_an_oom_kill_is_urgent_before_a_pods_first_write():
    assert urgencies(False, [QUIET, QUIET._replace(oom_kills=1)], write=False) == [False, True]


def test_each_step_up_is_urgent_once_and_no_step_down_is():
    steps = [QUIET, HOT, HOT, PINNED._replace(pinned=False), PINNED, PINNED, HOT, QUIET]
    assert urgencies(False, steps, write=True) == [False, True, False, True, True, False, False, False]
