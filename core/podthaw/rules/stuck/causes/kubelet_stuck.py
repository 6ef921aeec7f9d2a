"""KubeletStuck: nothing of the pod is left but what the kubelet cannot finish."""

import re

from podthaw.api.findings import Quote
from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_not_done
from podthaw.rules.stuck.causes.admission_blocked import refusal_of_the_delete
from podthaw.rules.stuck.offers import KUBELET_READMITS, RELEASE, RESTART_COST, on_the_node
from podthaw.rules.stuck.progress import unconfirmed_volumes
from podthaw.rules.stuck.quoting import gist
from podthaw.rules.stuck.reports import last_step_failures, stop_failures, unmount_failures
from podthaw.rules.stuck.restarts import restart_the_kubelet
from podthaw.rules.text import listing

_CLEAR = 'umount "$0/mount"; rm -f "$0/vol_data.json"; rmdir "$0/mount" "$0"'
_CLEAR_FOLDER = on_the_node(f"sh -c '{_CLEAR}' {{folder}}")
_CLEAR_AND_RESTART = on_the_node(f"""sh -c '{_CLEAR}; systemctl restart "$1"' {{folder}} {{unit}}""")
_NO_DATA = "This destroys no data, since it refuses a busy mount and a folder with data, but the driver is not told."
STEPS = {
    "KubeletStuck": (f"Restart the kubelet, which makes it clean up afresh: {RELEASE}. {RESTART_COST}"),
    "VolumeFolder": (
        f"Clear the volume's folder and restart the kubelet: {_CLEAR_AND_RESTART}. {_NO_DATA} {KUBELET_READMITS}"
    ),
    "VolumeFolderOnly": f"Clear the volume's folder: {_CLEAR_FOLDER}. {_NO_DATA}",
}
_LOST_NOTE = re.compile(r"(/[^\s\[\]\"]+)/vol_data\.json")


def lost_note(case: Case) -> Quote | None:
    """Without its vol_data.json, the kubelet cannot tell which driver to ask to unmount a volume."""
    return next(
        (said for said in unmount_failures(case) + last_step_failures(case) if _LOST_NOTE.search(said.text)), None
    )


def kubelet_stuck(case: Case) -> Finding | None:
    pod, evidence = kubelet_not_done(case), case.evidence
    if pod is None or not case.nothing_runs:
        return None
    restart = restart_the_kubelet(case)
    if (said := lost_note(case)) and (match := _LOST_NOTE.search(said.text)):
        summary = f"The kubelet has lost the vol_data.json of a volume, and cannot unmount it without: {gist(said)}"
        step, further = ("VolumeFolder", None) if restart.offers else ("VolumeFolderOnly", ("Then", restart.step))
        values = {"folder": match[1], **restart.values}
        return Finding(match[1], summary, Stage.VOLUMES, step, values, quotes=[said], further_step=further)
    if (
        case.held_mounts
        or case.hung_unmount
        or refusal_of_the_delete(case)
        or stop_failures(case)
        or unmount_failures(case)
    ):
        return None
    quotes, cgroups = last_step_failures(case)[:1], evidence.leftover_cgroups if evidence else []
    accepted = case.facts.dry_run is not None and not (
        case.facts.dry_run.refusal or case.facts.dry_run.removes_finalizers
    )
    if not quotes and (pod.metadata.finalizers or not pod.finished):
        return None
    if not quotes and not case.shows_nothing_left:
        return None
    logged = f": {gist(quotes[0])}" if quotes else "."
    if cgroups and (not quotes or "cgroup" in quotes[0].text):
        blocker, summary = (
            cgroups[0],
            f"Nothing of the pod is left but its empty cgroup {cgroups[0]}, which the kubelet does not remove{logged}",
        )
    elif quotes:
        blocker, summary = "kubelet", f"Nothing of the pod runs, but the kubelet cannot finish cleaning up{logged}"
    elif accepted:
        blocker, summary = (
            "kubelet",
            "Nothing of the pod is left, and the API server would accept its last delete, but the kubelet has not sent it.",
        )
    else:
        return None
    if volumes := unconfirmed_volumes(case):
        summary += f" It may be waiting for the unmount of {listing(volumes)}, which can hang out of sight in a driver."
    return Finding(
        blocker,
        summary,
        Stage.OBJECT,
        "KubeletStuck" if restart.offers else restart.step,
        restart.values,
        quotes=quotes,
        may_be_slowness=not quotes,
        offers=restart.offers,
    )
