"""Lines as the kubelet and the runtimes log them, written after each program's source."""

import json

UID = "0b6f3a52-1111-4222-8333-444455556666"
SANDBOX = "5a" * 32
SYNC_FAILED = "Error syncing pod, skipping"
KILL = 'failed to "KillPodSandbox" for "x" with KillPodSandboxError: "the reason"'


def _quoted(text):
    return json.dumps(text, ensure_ascii=False)


def klog(error, message=SYNC_FAILED, uid=UID):
    head, pod = f'E1225 10:00:00.000000     812 pod_workers.go:1301] "{message}"', f'pod="shop/db-0" podUID="{uid}"'
    if "\n" in error:
        return f"{head} err=<\n" + "".join(f"\t{line}\n" for line in error.split("\n")) + f" > {pod}"
    return f"{head} err={_quoted(error)} {pod}"


def kubelet_json(error, uid=UID, at=1_790_766_762.84):
    pod = {"name": "db-0", "namespace": "shop"}
    entry = {"ts": 1000 * at, "caller": "kubelet/pod_workers.go:1301", "msg": SYNC_FAILED, "pod": pod, "podUID": uid}
    return json.dumps(entry | {"err": error}, separators=(",", ":"), ensure_ascii=False)


def logfmt(message, error=None, level="error"):
    line = f'time="2026-12-25T10:00:00.000000000Z" level={level} msg={_quoted(message)}'
    return f"{line} error={_quoted(error)}" if error else line


def runtime_json(message, error, at="2026-12-25T10:00:00.123456789Z"):
    """As Talos has containerd log."""
    return json.dumps({"error": error, "level": "error", "msg": message, "time": at}, separators=(",", ":"))


STOP_FAILED = f'StopPodSandbox for "{SANDBOX}" failed'
LINES = [
    klog(KILL),
    klog(f"error killing terminating pod: {KILL}"),
    klog("an error of tomorrow"),
    klog(f"{KILL}\nand a second line"),
    kubelet_json(KILL),
    logfmt(STOP_FAILED, "the reason"),
    logfmt(f"Stopping container {SANDBOX} with stop signal(15) timed out. Killing...", level="warning"),
    logfmt(klog(KILL), level="info") + " component=kubelet",
    runtime_json(STOP_FAILED, "the reason"),
]
