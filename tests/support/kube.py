"""A test's handle on a cluster, as its administrator."""

import json
import subprocess
import sys
import time
from pathlib import Path

from podthaw.api.kinds import CONFIG, EVENT, NAMESPACES, POD, POD_USAGE, STUCK_POD
from podthaw.kube.client import ApiError, Client
from scripts import tools

TOP = Path(__file__).resolve().parents[2]
INSTALL = TOP / "manifests/install.yaml"
BIN = Path(sys.executable).parent


def until(condition, seconds=60, what=None):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"after {seconds} s, still not: {what() if callable(what) else what or condition}"
        )
        time.sleep(0.25)
    return value


def throughout(condition, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.25)


def dig(document, path):
    for key in path.split("."):
        if isinstance(document, list):
            document = document[int(key)] if -len(document) <= int(key) < len(document) else None
        elif document is not None:
            document = document.get(key)
    return document


def podthaw(*arguments, status=0, **options):
    result = subprocess.run([BIN / "podthaw", *map(str, arguments)], capture_output=True, text=True, **options)
    assert (
        result.returncode in (status if isinstance(status, tuple) else (status,)) and "Traceback" not in result.stderr
    ), result.stdout + result.stderr
    return result


def items(*arguments):
    return json.loads(podthaw(*arguments, "-o", "json").stdout)["items"]


class Kube(Client):
    def __init__(self, kubeconfig):
        super().__init__("tests", str(kubeconfig), timeout=60)
        self.kubeconfig = str(kubeconfig)
        self.kubectl_command = [str(tools.ensure("cluster") / "kubectl"), f"--kubeconfig={kubeconfig}"]

    def kubectl(self, *arguments, stdin=None, check=True):
        command = [*self.kubectl_command, *map(str, arguments)]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout if check else result

    def cli(self, *arguments, **options):
        return podthaw("--kubeconfig", self.kubeconfig, *arguments, **options)

    def cli_items(self, *arguments):
        return items("--kubeconfig", self.kubeconfig, *arguments)

    def install(self):
        self.kubectl("apply", "-f", INSTALL)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")

    def configure(self, **spec):
        self.apply(CONFIG, CONFIG.document({"name": "default"}, spec=spec))

    def new_namespace(self, **metadata):
        document = NAMESPACES.document({"generateName": "test-", **metadata})
        return self.request("POST", NAMESPACES.path(), document)["metadata"]["name"]

    def admits(self, pod_spec, namespace):
        """A new quota refuses every pod until its controller has counted."""
        try:
            return self.request(
                "POST", POD.path(namespace=namespace), POD.document({"name": "a"}, spec=pod_spec), dryRun="All"
            )
        except ApiError as error:
            print(error)
            return None

    def find(self, pod):
        """The pod as it is now, unless it is gone or replaced."""
        found = self.get(POD, pod["metadata"]["name"], pod["metadata"]["namespace"])
        return found if dig(found, "metadata.uid") == pod["metadata"]["uid"] else None

    def delete_pod(self, pod, grace=None):
        self.delete(POD, pod["metadata"]["name"], pod["metadata"]["namespace"], pod["metadata"]["uid"], grace)

    def usage(self, pod):
        return dig(self.get(POD_USAGE, pod["metadata"]["name"], pod["metadata"]["namespace"]), "status")

    def record(self, pod):
        return next((r for r in self.items(STUCK_POD) if r["spec"]["podUID"] == pod["metadata"]["uid"]), None)

    def record_with(self, pod, path, value, seconds=90):
        def matching():
            return (record := self.record(pod)) and dig(record, path) == value and record

        def seen():
            status = dig(self.record(pod), "status") or {}
            return f"{path} = {value}; the status is {json.dumps(status)[:5000]}"

        return until(matching, seconds, seen)

    def events(self, subject):
        selector = f"involvedObject.uid={subject['metadata']['uid']}"
        return list(self.items(EVENT, fieldSelector=selector))
