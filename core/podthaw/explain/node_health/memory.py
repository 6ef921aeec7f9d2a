"""A node that is running out of memory, or has just done so."""

from collections.abc import Iterator, Sequence

from podthaw.api.node_health import LOW_MEMORY, Culprit, NodeFinding
from podthaw.explain.node_health.holders import culprit_of, owner_words, process_words, where_in
from podthaw.reading import Unread
from podthaw.text import count, duration_in_words, format_byte_rate, format_bytes
from podthaw.usage.growth import FORECAST_REACH
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import Holder, MemoryFacts, MemoryRoom, NodeKill

_MIN_EXCESS_SHARE = 0.05  # of all memory. Nobody is blamed for being less far over its request
_TIGHT_SHARE = 1 / 3  # of the margin. With more left, a node is flagged only if it fills or a pod is to blame
_RESERVE = (
    "Move pods off the node, and raise the kubelet's systemReserved and kubeReserved or the pods' memory requests."
)


def _holding(holder: Holder, scene: NodeScene) -> str:
    held = format_bytes(holder.amount)
    if holder.pod_uid not in scene.pods:
        return held
    request = scene.memory_request(holder.pod_uid)
    return f"{held} on a request of {format_bytes(request)}" if request else f"{held} and no request"


def _blame(holders: Sequence[Holder], total: int, scene: NodeScene) -> tuple[str, str, list[Culprit]]:
    """A sentence, the next step, and the culprits."""
    if not holders:
        return "Who holds it could not be read.", _RESERVE, []
    ranked = sorted(((h.amount - scene.memory_request(h.pod_uid), h) for h in holders), key=lambda entry: -entry[0])
    named = [holder for excess, holder in ranked if excess >= max(_MIN_EXCESS_SHARE * total, ranked[0][0] / 4)]
    first = ranked[0][1]
    who = f"{owner_words(first, scene)}, with {_holding(first, scene)}"
    if not named:
        return "No pod or unit holds much beyond its request.", _RESERVE, []
    if first.pod_uid:
        step = f"Set a memory limit on {owner_words(first, scene)}, and a request that covers what it needs, or move it to a larger node."
    else:
        step = f"Look into {owner_words(first, scene)}. Cap it with MemoryMax, or cover it with the kubelet's systemReserved."
    culprits = [culprit_of(holder, _holding(holder, scene), scene) for holder in named]
    return f"The heaviest user beyond its request is {who}{where_in(first, format_bytes)}.", step, culprits


def _how_low(room: MemoryRoom) -> str:
    subject = "The node's pods have" if room.pods_only else "The node has"
    available = min(room.available_bytes, room.reclaimable_bytes)
    if room.is_evicting:
        available = room.available_bytes
    text = f"{subject} {format_bytes(available)} of {format_bytes(room.total_bytes)} memory available"
    if not room.threshold_bytes:
        return f"{text}."
    threshold = format_bytes(room.threshold_bytes)
    if room.is_evicting:
        cached = " Most of the shortage is active page cache, which the kubelet counts as used."
        is_cache = room.reclaimable_bytes > room.total_bytes / 2
        return f"{text}, which is below the {threshold} at which the kubelet evicts pods.{cached if is_cache else ''}"
    if room.to_eviction > room.reclaimable_bytes:
        return f"{text}. The kubelet does not count the kernel's own memory, and so may evict no pod before the OOM killer acts."
    return f"{text}, and the kubelet evicts pods below {threshold}."


def _running_low(facts: MemoryFacts, scene: NodeScene) -> NodeFinding | None:
    room = facts.room
    who, step, culprits = _blame(facts.holders, room.total_bytes, scene)
    sentences = [_how_low(room), who]
    raised = LOW_MEMORY in scene.raised
    growth, seconds_left = facts.growth, None
    if growth and room.left_bytes > 0 and growth.uses_up(room.left_bytes, FORECAST_REACH * (1.5 if raised else 1)):
        seconds_left = round(room.left_bytes / growth.per_second)
        pace = format_byte_rate(growth.per_second)
        sentences.insert(1, f"At {pace}, that leaves about {duration_in_words(seconds_left)}.")
    elif facts.holders and not any(culprit.pod for culprit in culprits) and not room.is_low(raised, _TIGHT_SHARE):
        return None
    return NodeFinding(
        LOW_MEMORY,
        "BelowThreshold" if room.is_evicting else "NearThreshold",
        " ".join(sentences),
        step,
        about="memory",
        warning=not room.is_evicting,
        seconds_left=seconds_left,
        culprits=culprits,
        whole_node=True,
    )


def _ran_out(kill: NodeKill, total: int, scene: NodeScene) -> NodeFinding:
    subject = "The node's pods together reached their memory limit" if kill.pods_only else "The node ran out of memory"
    killed = kill.killed
    summary = (
        f"{subject} at {scene.date(kill.at)}, and the kernel killed {process_words(killed)} of "
        f"{owner_words(killed, scene)}, which held {format_bytes(killed.process_amount)}."
    )
    if kill.count > 1:
        summary += f" It was the last of {count(kill.count, 'such kill')}."
    who, step, culprits = _blame(kill.holders, total, scene)
    victims = [scene.pod_name(uid) for uid in kill.pod_uids]
    return NodeFinding(
        LOW_MEMORY,
        "OOMKill",
        f"{summary} {who}",
        step,
        "OOM kill",
        scene.date(kill.at),
        culprits=culprits,
        victims=victims,
    )


def low_memory(facts: MemoryFacts, scene: NodeScene) -> Iterator[NodeFinding | Unread]:
    if facts.kill:
        yield _ran_out(facts.kill, facts.room.total_bytes, scene)
    if facts.confirmed and (finding := _running_low(facts, scene)):
        yield finding
    elif facts.unexplained_kill and not facts.kill:
        yield Unread(
            LOW_MEMORY, "a process was OOM-killed, and without the kernel's log it is unknown whose memory ran out"
        )
