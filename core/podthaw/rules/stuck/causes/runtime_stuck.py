"""RuntimeStuck: the runtime answers, but does not finish stopping a container or the sandbox."""

from podthaw.api.findings import Reply
from podthaw.api.pods import Pod, bare_id
from podthaw.api.stuck import Action, Stage
from podthaw.rules.stuck.case import Case, Finding, Offer, kubelet_not_done, name_process
from podthaw.rules.stuck.causes.never_started import never_started
from podthaw.rules.stuck.causes.runtime_down import runtime_name
from podthaw.rules.stuck.causes.volume_unmount import busy_rootfs
from podthaw.rules.stuck.offers import RELEASE, resume
from podthaw.rules.stuck.quoting import gist
from podthaw.rules.stuck.reports import NETWORK, only_timeouts, stop_failures, unmount_failures
from podthaw.rules.stuck.restarts import restart_the_runtime
from podthaw.rules.text import short_id

STEPS = {
    "RuntimeStuck": (
        f"Remove the pod from the runtime: {RELEASE}. This destroys its containers' records and writable layers."
    ),
    "SandboxStuck": (f"Remove the sandbox: {RELEASE}. This destroys its record and its containers' writable layers."),
    "StopTimesOut": (
        "Find out why the node's sidecar has not answered: `kubectl podthaw status`. Its evidence tells whether the "
        "runtime or a process is at fault. This destroys nothing."
    ),
}
_UNSEEN = "There is no fresh evidence from the node, and a process that cannot die would look the same."


def _running_container(case: Case, pod: Pod) -> tuple[str, str] | None:
    """Its name and ID. The runtime's own word is newer than the pod's status."""
    runtime = case.evidence.runtime if case.evidence else None
    if runtime and runtime.reply == Reply.ANSWERED:
        return next(((c.name or c.id, c.id) for c in runtime.containers if c.state in ("Running", "Unknown")), None)
    return next(((s.name, short_id(bare_id(s.container_id or ""))) for s in pod.running_containers), None)


def _sandbox_is_up(case: Case) -> bool:
    runtime = case.evidence.runtime if case.evidence else None
    return bool(case.tasks) or (runtime is not None and any(sandbox.state == "Ready" for sandbox in runtime.sandboxes))


def runtime_stuck(case: Case) -> Finding | None:
    pod, errors = kubelet_not_done(case), [said for said in stop_failures(case) if not NETWORK.search(said.text)]
    if pod is None or not (case.no_task_left if case.evidence else errors):
        return None
    if unmount_failures(case) or busy_rootfs(case) or never_started(case):
        return None
    reported = f": {gist(errors[0])}" if errors else "."
    if running := _running_container(case, pod):
        blocker, step = running[0], "RuntimeStuck"
        container = f"container {running[0]}{f' ({running[1]})' if running[1] else ''}"
        summary = (
            f"The processes of {container} have ended, yet the runtime still reports it as running{reported}"
            if case.evidence
            else f"The runtime does not stop {container}{reported}"
        )
    elif errors or _sandbox_is_up(case):
        blocker, step = "sandbox", "SandboxStuck"
        summary = f"The pod's containers have ended, but the runtime does not finish stopping its sandbox{reported}"
    else:
        return None
    restart = restart_the_runtime(case, runtime_name(case, pod))
    offers = [Offer(Action.REMOVE_SANDBOX, pod.metadata.uid), *restart.offers]
    if shim := case.stopped_shim:
        summary = f"The shim {name_process(shim)} is {'blocked' if shim.state == 'D' else 'stopped'}. {summary}"
        step, offers = (step, offers) if shim.state == "D" else ("StoppedShim", [resume(shim)])
    slow = only_timeouts(errors) and shim is None
    if slow and case.evidence is None:
        summary, step = f"{summary.rstrip('.')}. {_UNSEEN}", "StopTimesOut"
    return Finding(
        blocker,
        summary,
        Stage.STOP,
        step,
        restart.values,
        quotes=errors[:1],
        may_be_slowness=slow,
        offers=offers,
        further_step=("If that fails,", restart.step) if step in ("RuntimeStuck", "SandboxStuck") else None,
    )
