"""The commands of the users' pages run as written, in a terminal, on the pods of the demo."""

import os
import re
import subprocess
import time

from tests.support.kube import BIN, TOP

# In this order, since the last three release the stuck pod, turn the history off, and turn remedies off.
PAGES = ("cli", "guide", "recordings", "resources", "releasing", "history", "configuration")
RUNS_UNTIL_STOPPED = re.compile(r" live |--watch|podthaw-sidecar")
MAY_FIND_A_PROBLEM = re.compile(r" check | release | status ")  # such as a no, or samples that the lab's node missed
SCENE = """
kubectl create deployment web --image "$IMAGE" -- sh -c 'while sleep 0.1; do :; done'
kubectl create namespace shop
kubectl create -f - <<EOF
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data-db-0},
 spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
EOF
DEMO_RELEASE=no scripts/demo
"""
CLEAN_UP = """
kubectl annotate namespace default podthaw.dev/remediation-
kubectl delete --ignore-not-found deployment/web namespace/shop pvc/data-db-0 pod/billing pod/uploads pod/bucket
kubectl delete --ignore-not-found clusterrolebinding/on-call podthawconfig/default deployment/orders configmap/podthaw-demo
"""


def commands_of(page):
    """Those of its blocks, each with its here-document, and those that a table tells to run."""
    text = (TOP / f"docs/{page}.md").read_text()
    for block, cell in re.findall(r"```sh\n(.*?)```|\| `(podthaw [^`]*)`", text, re.DOTALL):
        yield from re.findall(r"[^\n]*<<EOF\n.*?\nEOF|[^\n]+", block or cell, re.DOTALL)


def zone_in_which_it_is(hour, minute):
    """The docs ask about a time of day."""
    behind = (int(time.time()) // 60 - 60 * hour - minute) % 1440
    return f"DOC+{behind // 60}:{behind % 60:02}"


def in_a_terminal(command, folder, environment):
    """Every question is answered with no."""
    seconds = 10 if RUNS_UNTIL_STOPPED.search(command) else 300
    script = ["script", "--quiet", "--return", "--command", f'timeout --foreground {seconds} bash -c "$LINE"']
    environment = environment | {"LINE": command, "SHELL": "/bin/sh"}
    result = subprocess.run([*script, "/dev/null"], cwd=folder, env=environment, input=b"n\n", capture_output=True)
    return result.returncode, result.stdout.decode(errors="replace")


def test_every_command_of_the_manual(lab, kube, tmp_path, cgroup_options_restored):
    kube.configure()
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "IMAGE": lab.image, "NO_COLOR": "1"}
    wrong = []
    try:
        subprocess.run(["bash", "-ec", SCENE], cwd=TOP, env=environment, check=True)
        environment["TZ"] = zone_in_which_it_is(3, 9)
        time.sleep(70 - time.time() % 60)  # so the pods ran before 03:10, and that moment is in the history
        for page in PAGES:
            (folder := tmp_path / page).mkdir()
            commands = list(commands_of(page))
            assert commands, f"no command is found in {page}"
            for command in commands:
                status, output = in_a_terminal(command, folder, environment)
                print(f"\n$ {command}\n{'' if ' live ' in command else output}[{status}]")
                fine = {124} if RUNS_UNTIL_STOPPED.search(command) else {0, bool(MAY_FIND_A_PROBLEM.search(command))}
                if status not in fine or "Traceback" in output:
                    wrong.append(f"{page}: {command}: {status}: {output[-300:]}")
    finally:
        subprocess.run(["bash", "-c", CLEAN_UP], env=environment, check=False)
    assert wrong == []
