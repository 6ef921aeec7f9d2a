"""What became of a pod that no longer exists, where that is not a bad ending."""

from podthaw.api.record import format_time, parse_time
from podthaw.api.usage import PodSnapshot, SnapshotReason
from podthaw.explain.past.focus import NodePasts
from podthaw.explain.past.pod_entries import last_sampled
from podthaw.history.runs import DELETED

_SETTLING_SECONDS = (
    70  # by then its node has judged how it ended, for which it can wait for Events, and has stored that
)


def fate_of(snapshots: list[PodSnapshot], pasts: NodePasts, now: float | None) -> str | None:
    """Completes "pod/web …", from the routine snapshots and the history of the pods of that name. None if neither knows it.

    Only the history can say that it stopped in time. A snapshot is taken when the deletion begins.
    """
    node, past = max(pasts, key=lambda found: last_sampled(found[1]) or 0, default=(None, None))
    timed = [(parse_time(one.status.sampled_at), one) for one in snapshots if one.status.sampled_at]
    taken_at, snapshot = max(timed, key=lambda found: found[0], default=(0.0, None))
    ended_at = last_sampled(past) if past else None
    if snapshot and (past is None or (past.run.uid != snapshot.spec.pod_uid and taken_at > (ended_at or 0))):
        did = "completed" if snapshot.spec.reason == SnapshotReason.COMPLETED else "was deleted"
        return f"{did} at {format_time(taken_at)} on {snapshot.spec.node_name}, and no bad ending of it is on record"
    if past is None:
        return None
    if ended_at is None:
        return f"is gone, and was on {node} too briefly to be measured"
    if past.run.ending == DELETED:
        deleted_at = taken_at if snapshot and snapshot.spec.pod_uid == past.run.uid else ended_at
        if not past.run.marks_endings:
            how = "before its node recorded how containers end"
        elif now is None or now - ended_at < _SETTLING_SECONDS:
            how = "and no bad ending of it is on record so far"
        else:
            how = "and stopped in time: its node recorded no kill"
        return f"was deleted at {format_time(deleted_at)} on {node}, {how}"
    when = f"{format_time(ended_at)} on {node}"
    if past.run.ending == "Succeeded":
        return f"completed at {when}, and is gone"
    if past.run.ending == "Failed":
        return f"failed at {when}, and is gone. Its node did not record why"
    return f"is gone. It was last seen at {when}, whose sidecar did not see it end"
