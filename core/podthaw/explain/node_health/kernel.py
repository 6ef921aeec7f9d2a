"""Findings from the kernel's own reports.

A line tells of a moment, so each kind has a lifetime. A finding is first a present fault, and later only a warning:

                        present              warning
    hung task           while it hangs
    network device      while the kernel repeats the line
    neighbor table      2 minutes
    transmit timeout    5 minutes
    lockup              5 minutes            until 30 minutes
    hardware error      10 minutes           until 1 hour
    oops                10 minutes           until a reboot
"""

from collections.abc import Iterator

from podthaw.api import node_health
from podthaw.api.node_health import Culprit, NodeFinding
from podthaw.explain.node_health.disk_faults import DMESG, DRAIN, disk_faults, pod_list, quotes_of
from podthaw.node.waits import KUBELETS, RUNTIMES, wait_of
from podthaw.reading import Unread
from podthaw.remedy.commands import fill
from podthaw.text import as_text, count, duration_in_words, listing
from podthaw.usage.kernel import HungTask, KernelFacts
from podthaw.usage.kernel_log import LOCKUP_KINDS, KernelReport, Kind
from podthaw.usage.node_checks import NodeScene

KERNEL_TYPES = (
    *(node_health.DISK_FAILING, node_health.FILESYSTEM_READ_ONLY, node_health.KERNEL_OOPS, node_health.KERNEL_LOCKUP),
    *(
        node_health.HARDWARE_ERROR,
        node_health.NET_DEVICE_STUCK,
        node_health.NEIGHBOR_TABLE_FULL,
        node_health.TASKS_HUNG,
    ),
)
_LOCKUP_SECONDS = 300
_LOCKUP_WARNING_SECONDS = 1800
_CRASH_SECONDS = 600  # for an oops and a hardware error
_TRANSMIT_SECONDS = 300
_NEIGHBOR_SECONDS = 120
_NET_DEVICE_SILENCE_SECONDS = 30
_NET_DEVICE_STUCK_SECONDS = 60  # a shorter wait is common when a pod with open connections ends
_MANY_CORRECTED = 20
_HEAVY_ARP_SHARE = 0.3
_SHARED = " The node is a container, so the report is its whole machine's."
_REBOOT = f"Move the pods away with {DRAIN}, and reboot the node."
_LOCKUPS = {
    Kind.HARD_LOCKUP: "CPU {cpu} was stuck in the kernel with its interrupts off",
    Kind.SOFT_LOCKUP: "CPU {cpu} was stuck in the kernel for {time}",
    Kind.RCU_STALL: "A CPU did not pass through the scheduler for so long that RCU stalled",
    Kind.WORKQUEUE_STALL: "The kernel's workers made no progress for {time}",
}
_TABLES = {"arp_cache": ("ARP", "ipv4"), "ndisc_cache": ("IPv6 neighbor", "ipv6")}


def _recent(facts: KernelFacts, scene: NodeScene, seconds: float, *kinds: Kind) -> list[KernelReport]:
    """In the order of `kinds`, and then the latest first."""
    reports = [report for report in facts.reports if report.kind in kinds and scene.at - report.last_at < seconds]
    return sorted(reports, key=lambda report: (kinds.index(report.kind), -report.last_at))


def _task(report: KernelReport, scene: NodeScene) -> str:
    """Such as "java (PID 4711) of the pod shop/web"."""
    task = f"{as_text(report.command or 'a task')} (PID {report.pid})"
    if report.pod_uid:
        return f"{task} of the pod {scene.pod_name(report.pod_uid).full_name}"
    return f"{task} of {as_text(report.unit)}" if report.unit else task


def _culprits(reports: list[KernelReport], scene: NodeScene, detail: str) -> list[Culprit]:
    by_owner = {report.pod_uid or report.unit: report for report in reports if report.pod_uid or report.unit}
    return [scene.culprit(r.pod_uid, r.unit, r.pid, r.command, detail) for r in by_owner.values()]


def _code(report: KernelReport) -> str:
    if report.function is None:
        return ""
    return f" in {report.function}" + (f" of the module {report.module}" if report.module else "")


def _when(reports: list[KernelReport], scene: NodeScene) -> str:
    lines = sum(report.lines for report in reports)
    last = scene.date(max(report.last_at for report in reports))
    return f"at {last}" if lines == 1 else f"{lines:,} reports, the last at {last}"


def _from_reports(
    kind: str, reports: list[KernelReport], scene: NodeScene, summary: str, step: str, present_seconds: float
) -> NodeFinding:
    """With the reason of the first report."""
    return NodeFinding(
        kind,
        reports[0].kind.value,
        summary,
        fill(step, {"node": scene.name}),
        since=scene.date(min(report.first_at for report in reports)),
        warning=all(scene.at - report.last_at >= present_seconds for report in reports),
        whole_node=True,
        quotes=quotes_of(reports, scene),
    )


def _lockup(facts: KernelFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    reports = _recent(facts, scene, _LOCKUP_SECONDS, *LOCKUP_KINDS)
    reports = reports or _recent(facts, scene, _LOCKUP_WARNING_SECONDS, *LOCKUP_KINDS)
    if not reports:
        return
    worst = reports[0]
    summary = _LOCKUPS[worst.kind].format(cpu=worst.about, time=duration_in_words(worst.seconds or 0))
    summary += f" ({_when(reports, scene)})."
    if facts.shares_the_kernel:
        summary += _SHARED
    elif worst.pid:
        summary += f" It was running {_task(worst, scene)}{_code(worst)}, which need not be the cause."
    else:
        summary += " The kernel names no process to blame."
    step = (
        f"Read the stacks in {DMESG}. On a virtual machine, a pause or an overloaded host looks the same. "
        f"If it comes back, move the pods away with {DRAIN}, and reboot or replace the node."
    )
    finding = _from_reports(node_health.KERNEL_LOCKUP, reports, scene, summary, step, _LOCKUP_SECONDS)
    finding.culprits = _culprits(reports, scene, "it was on the CPU that was stuck")
    finding.likely = bool(finding.culprits)
    yield finding


def _oops(facts: KernelFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    reports = _recent(facts, scene, float("inf"), Kind.OOPS, Kind.BUG)
    has_oops = any(report.kind is Kind.OOPS for report in reports)
    if facts.has_oopsed and not has_oops:
        summary = "The kernel has had an oops since it booted, and may be damaged. Its log does not say when, or in which task."
        step = fill(f"Look for it with `journalctl -k` on the node. {_REBOOT}", {"node": scene.name})
        summary += _SHARED if facts.shares_the_kernel else ""
        yield NodeFinding(node_health.KERNEL_OOPS, "Tainted", summary, step, about="taint", warning=True)
    if not reports:
        return
    first = reports[0]
    summary = f"The kernel hit a bug{_code(first)} ({_when(reports, scene)})"
    if first.pid and not facts.shares_the_kernel:
        summary += f", while it ran {_task(first, scene)}"
    summary += ". Locks that the task held stay taken, so others can hang until a reboot." if has_oops else "."
    if facts.shares_the_kernel:
        summary += _SHARED
    update = f"the module {first.module}" if first.module else "the kernel"
    step = f"Save {DMESG} for a report. {_REBOOT} Update {update} if it comes back."
    finding = _from_reports(node_health.KERNEL_OOPS, reports, scene, summary, step, _CRASH_SECONDS)
    finding.culprits = _culprits([first], scene, "the kernel hit the bug while it ran this process")
    finding.likely = bool(finding.culprits)  # an interrupt's bug shows in whichever task was running
    if has_oops and first.pod_uid:
        finding.victims = [scene.pod_name(first.pod_uid)]
    yield finding


def _hardware(facts: KernelFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    reports = _recent(facts, scene, float("inf"), Kind.MEMORY_FAILURE, Kind.UNCORRECTED)
    corrected = [
        report for report in facts.reports if report.kind is Kind.CORRECTED and report.lines >= _MANY_CORRECTED
    ]
    if reports:
        first = reports[0]
        what = (
            "A page of memory has failed"
            if first.kind is Kind.MEMORY_FAILURE
            else "The hardware could not correct an error"
        )
        summary = f"{what} ({_when(reports, scene)}). No pod causes that."
        if facts.shares_the_kernel:
            summary += _SHARED
        elif first.pid:
            summary += f" The kernel sent SIGBUS to {_task(first, scene)}, which had used the page."
        step = f"Move the pods away with {DRAIN}, and replace the node or have its hardware checked."
        finding = _from_reports(node_health.HARDWARE_ERROR, reports, scene, summary, step, _CRASH_SECONDS)
        finding.victims = [scene.pod_name(first.pod_uid)] if first.pod_uid else []
        finding.whole_node = any(report.kind is Kind.UNCORRECTED for report in reports)
        yield finding
    elif corrected:
        summary = f"The hardware keeps correcting errors ({_when(corrected, scene)}). No pod has suffered from them."
        step = f"Find the part in {DMESG} or with `ras-mc-ctl --errors`, and plan to replace it or the node."
        yield _from_reports(node_health.HARDWARE_ERROR, corrected, scene, summary, step, present_seconds=0)


def _net_device(facts: KernelFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    repeated = _recent(facts, scene, _NET_DEVICE_SILENCE_SECONDS, Kind.NET_DEVICE)
    stuck = [report for report in repeated if report.last_at - report.first_at >= _NET_DEVICE_STUCK_SECONDS]
    if not stuck:
        return
    summary = (
        f"The kernel cannot free the network device {listing(sorted(as_text(report.about) for report in stuck))}, since a "
        "reference to it has leaked. Setting up and tearing down any pod's network can hang. The kernel does not say whose it was."
    )
    summary += _SHARED if facts.shares_the_kernel else ""
    step = f"Only a reboot frees it, and no restart of a daemon. {_REBOOT} Update the kernel if it comes back."
    finding = _from_reports(node_health.NET_DEVICE_STUCK, stuck, scene, summary, step, _NET_DEVICE_SILENCE_SECONDS)
    finding.reason = "ReferenceLeaked"
    yield finding


def _transmit_timeouts(facts: KernelFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    if reports := _recent(facts, scene, _TRANSMIT_SECONDS, Kind.TRANSMIT_TIMEOUT):
        names = listing(as_text(report.about) for report in reports)
        summary = f"The interface {names} stopped sending, so its driver had to reset it ({_when(reports, scene)}). No pod is known to have caused it."
        step = f"Read its driver's lines in {DMESG}. If it comes back, update the driver or the firmware, or replace the node."
        yield _from_reports(node_health.INTERFACE_DOWN, reports, scene, summary, step, _TRANSMIT_SECONDS)


def _neighbor_tables(facts: KernelFacts, scene: NodeScene) -> Iterator[NodeFinding]:
    for report in _recent(facts, scene, _NEIGHBOR_SECONDS, Kind.NEIGHBOR_TABLE):
        table, family = _TABLES[report.about]
        entries = facts.arp_entries if family == "ipv4" else {}
        total = sum(entries.values())
        heavy = [
            uid for uid in sorted(entries, key=lambda uid: -entries[uid]) if entries[uid] >= _HEAVY_ARP_SHARE * total
        ]
        summary = f"The {table} table, which the node and all its pods share, is full, so packets to new neighbors are dropped."
        if heavy:
            holder = f"The pod {scene.pod_name(heavy[0]).full_name}" if heavy[0] else "The node's own network"
            summary += f" {holder} holds {entries[heavy[0]]:,} of the {total:,} entries."
        elif entries:
            summary += f" No one pod holds many of the {total:,} entries."
        if facts.shares_the_kernel:
            summary += _SHARED
        step = f"Raise the sysctls net.{family}.neigh.default.gc_thresh2 and gc_thresh3 on the node."
        if heavy and heavy[0]:
            step = f"See whether that pod needs to reach so many addresses, or scans its network. {step}"
        finding = _from_reports(node_health.NEIGHBOR_TABLE_FULL, [report], scene, summary, step, _NEIGHBOR_SECONDS)
        finding.reason = "Full"
        finding.about = table
        finding.culprits = [
            Culprit(scene.pod_name(uid), detail=f"{entries[uid]:,} ARP entries") for uid in heavy if uid
        ]
        yield finding


def _waits_for(task: HungTask) -> str:
    wait = wait_of(None, task.stack)
    if task.suspended_devices:
        return f"the suspended block device {as_text(listing(task.suspended_devices))}"
    return wait.waiting_for if wait else "the kernel"


def _hung_tasks(waits_for: str, tasks: list[HungTask], scene: NodeScene) -> NodeFinding:
    tasks = sorted(tasks, key=lambda task: (task.report.pod_uid is None, task.report.first_at))
    first = tasks[0]
    since = min(task.report.first_at - (task.report.seconds or 0) for task in tasks)
    victims = [scene.pod_name(uid) for uid in dict.fromkeys(task.report.pod_uid for task in tasks) if uid]
    wait = wait_of(None, first.stack)
    summary = f"The task {_task(first.report, scene)} hangs, waiting for {waits_for}"
    summary += f" in {as_text(first.stack[0])}." if first.stack and wait is None else "."
    if first.mount:
        volume = first.mount.volume or first.mount.on_node.path
        summary += f" Its pod's only volume of that kind is {as_text(volume)} ({as_text(first.mount.on_node.source)})."
    if len(tasks) > 1:
        in_pods = f", in {pod_list(victims)}" if len(victims) > 1 else ""
        summary += f" The kernel reports {count(len(tasks), 'such task')}{in_pods}."
    summary += " The kernel does not say who caused it."
    if victims and victims[0].namespace:
        template = "No signal ends such a wait. `kubectl podthaw why pod/{pod} -n {namespace}` says how to release it."
        step = fill(template, {"pod": victims[0].name, "namespace": victims[0].namespace})
    else:
        template = f"No signal ends such a wait. Read its stack in {DMESG}, and restore what it waits for. If that fails, reboot the node."
        step = fill(template, {"node": scene.name})
    return NodeFinding(
        node_health.TASKS_HUNG,
        wait.blocker if wait else "Kernel",
        summary,
        step,
        about=waits_for,
        since=scene.date(max(0, since)),
        victims=victims,
        whole_node=any(t.report.command in (*KUBELETS, *RUNTIMES) and not t.report.pod_uid for t in tasks),
        quotes=quotes_of([task.report for task in tasks], scene),
    )


def kernel_reports(facts: KernelFacts, scene: NodeScene) -> Iterator[NodeFinding | Unread]:
    if facts.hung_task_problem:
        yield Unread(node_health.TASKS_HUNG, facts.hung_task_problem)
    if facts.log_problem:
        yield from (
            Unread(kind, facts.log_problem) for kind in KERNEL_TYPES if kind != node_health.FILESYSTEM_READ_ONLY
        )
    if facts.filesystems is None:
        for kind in (node_health.DISK_FAILING, node_health.FILESYSTEM_READ_ONLY):
            yield Unread(kind, "the node's mount table cannot be read")
    for analyze in (disk_faults, _oops, _lockup, _hardware, _net_device, _transmit_timeouts, _neighbor_tables):
        yield from analyze(facts, scene)
    by_wait: dict[str, list[HungTask]] = {}
    for task in facts.hung_tasks:
        by_wait.setdefault(_waits_for(task), []).append(task)
    yield from (_hung_tasks(waits_for, tasks, scene) for waits_for, tasks in by_wait.items())
