"""InterfaceDown, ClockOff and Rebooted: what is wrong with the machine, and no pod's doing."""

from collections.abc import Iterator

from podthaw.api.evidence import QuoteSource
from podthaw.api.node_health import CLOCK_OFF, INTERFACE_DOWN, REBOOTED, NodeFinding
from podthaw.api.record import format_time, unix_seconds
from podthaw.quotes import quote
from podthaw.reading import Unread
from podthaw.remedy.commands import fill
from podthaw.text import as_text, clip, count, duration_in_words
from podthaw.usage.kernel import BootEnd, ClockFacts, InterfaceFacts, RebootFacts, has_rebooted_lately
from podthaw.usage.node_checks import NodeScene

_DOWN_SECONDS = 25  # a cloud's interface is down for a moment before it is detached
_SWITCHED_OFF_SECONDS = 3600  # after which it is taken to be meant
_CLOCK_OFF_SECONDS = 15
_CLOCK_CLEAR_SECONDS = 8
_CLEAN_REBOOT_SECONDS = 900


def interfaces_down(facts: InterfaceFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    for interface in facts.down:
        seconds = scene.at - interface.since
        is_meant = interface.is_switched_off and interface.name != "lo" and seconds >= _SWITCHED_OFF_SECONDS
        if seconds < _DOWN_SECONDS or is_meant:
            continue
        if interface.is_switched_off:
            reason, what = "SwitchedOff", "has been switched off"
            step = "If that was not meant, run `ip link set {name} up` on the node, and restore its routes."
        else:
            reason, what = "NoCarrier", "has lost its link"
            step = "Check its cable, its port on the switch or its attachment in the cloud. `ethtool {name}` on the node shows the link."
        summary = f"The interface {as_text(interface.name)} was in use, and {what}. "
        if interface.is_bond_up:
            summary += f"The bond {as_text(interface.bond or '')} still works without it."
        else:
            summary += "Whatever was routed through it fails. No pod is known to have caused it."
        yield NodeFinding(
            INTERFACE_DOWN,
            reason,
            summary,
            fill(step, {"name": interface.name}),
            about=interface.name,
            since=scene.date(interface.since),
            warning=interface.is_bond_up,
            whole_node=not interface.is_bond_up,
        )


def clock_off(facts: ClockFacts, scene: NodeScene) -> Iterator[NodeFinding | Unread]:
    is_raised = CLOCK_OFF in scene.raised
    if abs(facts.seconds_ahead) < (_CLOCK_CLEAR_SECONDS if is_raised else _CLOCK_OFF_SECONDS):
        return
    if not (facts.is_confirmed or is_raised):
        yield Unread(CLOCK_OFF, "the clock seems off, and waits for a second reading")
        return
    direction = "ahead of" if facts.seconds_ahead > 0 else "behind"
    summary = f"The node's clock is {duration_in_words(abs(facts.seconds_ahead))} {direction} the API server's. "
    step = "Look at `timedatectl` or `chronyc tracking` on the node, and start its time service or let it reach its servers."
    if facts.is_synchronized:
        summary += (
            "A time service keeps the node's, so the wrong one may be the API server's, or that of a proxy before it. "
        )
        step = "If other nodes say the same, set the control plane's clock. If not, check this node's time servers with `chronyc sources`."
    elif facts.is_synchronized is None:
        summary += "Either may be the wrong one. "
    else:
        summary += "The kernel knows of no time service on the node, so the node's is probably the wrong one. "
    summary += "Any pod can find new tokens and certificates invalid, and times in logs do not match."
    reason = "Ahead" if facts.seconds_ahead > 0 else "Behind"
    yield NodeFinding(CLOCK_OFF, reason, summary, step, likely=facts.is_synchronized is not False, whole_node=True)


def _how_and_step(facts: RebootFacts) -> tuple[str, str]:
    if facts.end is BootEnd.CLEAN:
        began = facts.lines[0].unix_time
        how = "It was shut down cleanly" + (f" at {format_time(began)}" if began else "")
        how += ", by its power button or the cloud's stop." if facts.by_power_key else "."
        return how, "If that was not planned, `journalctl -b -1 -e` on the node shows what asked for it."
    if facts.end is BootEnd.PANIC:
        how = f"Its kernel had crashed: {as_text(clip(facts.lines[0].text, 200))}"
        return (
            how,
            "Save the crash's log from /sys/fs/pstore, /var/lib/systemd/pstore or /var/crash. Update the kernel if it comes back.",
        )
    if facts.end is BootEnd.UNCLEAN:
        how = "Its journal ends with no shutdown, as after a kernel panic, a reset or a loss of power."
        if facts.lines:
            how += f" Shortly before, the kernel said: {as_text(clip(facts.lines[0].text, 200))}"
        return (
            how,
            "Read the machine's console log and its events at the provider, and `journalctl -b -1 -e` on the node.",
        )
    how = f"Whether it was shut down cleanly is not known, since {facts.why_unknown or 'its journal was not read'}."
    return how, "If that was not planned, read the machine's console log and its events at the provider."


def rebooted(facts: RebootFacts, scene: NodeScene) -> Iterator[NodeFinding | Unread]:
    has_rebooted = has_rebooted_lately(scene)
    if has_rebooted is None:
        yield Unread(REBOOTED, "the Node's age is not known")
    if not has_rebooted or (facts.end is BootEnd.CLEAN and scene.at >= _CLEAN_REBOOT_SECONDS):
        return
    booted_at = scene.boot_time - (scene.clock_skew or 0)  # the kubelet dates a pod by the node's clock
    victims = [
        scene.pod_name(uid)
        for uid, pod in list(scene.pods.items())
        if (unix_seconds(pod.status.start_time) or booted_at) < booted_at and pod.status.phase != "Succeeded"
    ]
    ended = f", which ended the containers of {count(len(victims), 'pod')} that it still has" if victims else ""
    how, step = _how_and_step(facts)
    source = QuoteSource.NODE if facts.end is BootEnd.CLEAN else QuoteSource.KERNEL
    yield NodeFinding(
        REBOOTED,
        (facts.end or BootEnd.UNKNOWN).value,
        f"The node restarted at {scene.date(0)}{ended}. {how}",
        step,
        since=scene.date(0),
        warning=True,
        victims=victims,
        quotes=[quote(source, line.text, line.unix_time) for line in facts.lines],
    )
