"""Names the pods and units that hold what a node runs out of."""

from collections.abc import Callable, Sequence

from podthaw.api.node_health import Culprit
from podthaw.text import as_text
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import Holder

MIN_SHARE = 0.1  # nobody is blamed for less of what is in use


def pod_words(uid: str, scene: NodeScene) -> str:
    return f"pod {scene.pod_name(uid).full_name}"


def owner_words(holder: Holder, scene: NodeScene) -> str:
    if holder.pod_uid:
        return pod_words(holder.pod_uid, scene)
    return f"the unit {as_text(holder.unit)}" if holder.unit else "a program outside the pods"


def process_words(holder: Holder) -> str:
    return f"{as_text(holder.command or '')} (PID {holder.pid})"


def where_in(holder: Holder, amount_words: Callable[[int], str] = "{:,}".format) -> str:
    """Such as ", 900 of them in java (PID 7)", or nothing if no process was read."""
    if holder.command is None:
        return ""
    if holder.zombies:
        return f", mostly as zombies that {process_words(holder)} does not reap"
    if holder.alike > 1 and 2 * holder.process_amount < holder.amount:
        return f", in {holder.alike:,} or more processes such as {process_words(holder)}"
    if holder.process_amount >= holder.amount:
        return f", in {process_words(holder)}"
    return f", {amount_words(holder.process_amount)} of that in {process_words(holder)}"


def culprit_of(holder: Holder, detail: str, scene: NodeScene) -> Culprit:
    return scene.culprit(holder.pod_uid, holder.unit, holder.pid, holder.command, detail)


def blamed(holders: Sequence[Holder], used: int) -> list[Holder]:
    """The heaviest, and those that come near it."""
    return [holder for holder in holders if holder.amount >= max(MIN_SHARE * used, holders[0].amount / 4)]


def who_holds(holders: Sequence[Holder], used: int, scene: NodeScene) -> str:
    if not holders:
        return "Who holds them could not be read."
    first, named = holders[0], blamed(holders, used)
    if not named:
        return f"No pod or unit holds a tenth of them: the heaviest, {owner_words(first, scene)}, has {first.amount:,}."
    sentence = f"The heaviest user is {owner_words(first, scene)}, with {first.amount:,}{where_in(first)}."
    if len(named) > 1:
        sentence += f" Next is {owner_words(named[1], scene)}, with {named[1].amount:,}."
    return sentence


def restart_step(holder: Holder, scene: NodeScene) -> str:
    """How to free what it holds, as a clause."""
    pod = scene.pods.get(holder.pod_uid or "")
    if pod and pod.controller and not pod.mirror:  # nothing would replace another
        return f"replace that pod (`kubectl delete pod {pod.metadata.name} -n {pod.metadata.namespace}`)"
    if holder.command is None or (holder.alike > 1 and not holder.zombies):
        return f"look into {owner_words(holder, scene)}"
    return f"restart {process_words(holder)}"
