"""The plugin file in the real k9s, on the screen of a tmux of the test's own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from podthaw.api.kinds import CONFIG_MAP
from scripts import tools
from tests.support.kube import BIN, podthaw, throughout, until

pytestmark = pytest.mark.slow

WHY, HISTORY, INSPECT = "Y", "H", "E"
PROMPT = "Press any key to go back to k9s."
ODD_CONTEXT = "it's $(touch made) `touch made`; a context"


class K9s:
    def __init__(self, folder, *flags, kubeconfigs):
        self.folder, programs = folder, tools.ensure("k9s")
        (plugins := folder / "config/k9s/plugins").mkdir(parents=True)
        (plugins / "podthaw.yaml").write_text(podthaw("k9s").stdout)
        (folder / "config/k9s/config.yaml").write_text("k9s: {skipLatestRevCheck: true, ui: {splashless: true}}")
        self.environment = {f"XDG_{name.upper()}_HOME": str(folder / name) for name in ("config", "data", "state")} | {
            "XDG_DATA_DIRS": str(folder / "data"),
            "HOME": str(folder),
            "PATH": f"{BIN}:/usr/bin:/bin",
            "KUBECONFIG": ":".join(map(str, kubeconfigs)),
            "LANG": "C.UTF-8",
        }
        self.command = [programs / "tmux", "-u", "-f", "/dev/null", "-S", "tmux"]  # relative: a socket's path is short
        self.tmux("new-session", "-d", "-x", "200", "-y", "70", programs / "k9s", "--logFile", folder / "log", *flags)
        self.await_text("Context:")

    def tmux(self, *arguments):
        options = {"cwd": self.folder, "env": self.environment, "text": True}
        return subprocess.check_output([*self.command, *arguments], **options)

    def screen(self):
        return self.tmux("capture-pane", "-p", "-J")

    def await_text(self, *texts):
        return until(
            lambda: (shown := self.screen()) and all(text in shown for text in texts) and shown, 40, self.screen
        )

    def go_to(self, view, *texts):
        self.tmux("send-keys", f":{view}", "Enter")
        return self.await_text(*texts)

    def press(self, key):
        """The answer, which must stay until it is dismissed."""
        self.tmux("send-keys", key)
        answer = self.await_text(PROMPT).strip()
        throughout(lambda: PROMPT in self.screen(), 0.5)
        print(answer)
        self.tmux("send-keys", "Space")
        self.await_text("Context:")
        return answer

    def stop(self):
        self.tmux("kill-server")


@pytest.fixture
def start_k9s(world, kube, tmp_path):
    """Its kubeconfig's current context has no rights, so an answer proves that k9s's own context was used."""
    config = json.loads(Path(kube.kubeconfig).read_text())
    config["users"].append({"name": "nobody", "user": {"token": "refused"}})
    config["contexts"] = [
        {"name": "refused", "context": {"cluster": "test", "user": "nobody"}},
        {"name": ODD_CONTEXT, "context": {"cluster": "test", "user": "test"}},
    ]
    config["current-context"] = "refused"
    (kubeconfig := tmp_path / "a kubeconfig").write_text(json.dumps(config))
    (empty := tmp_path / "empty").write_text("{}")

    def start(*flags, by_flag=True):
        flags = ("--context", ODD_CONTEXT, "--namespace", world.namespace, *flags)
        if by_flag:
            return world.keep(K9s(tmp_path, "--kubeconfig", kubeconfig, *flags, kubeconfigs=[empty]))
        return world.keep(K9s(tmp_path, *flags, kubeconfigs=[empty, kubeconfig]))

    yield start
    assert not (tmp_path / "made").exists()
    assert "duplicate plugin key" not in (tmp_path / "log").read_text()


def test_each_key_for_a_pod_its_container_its_workload_and_its_node(world, kube, start_k9s):
    world.start_operator()
    node = world.node("v2")
    kube.kubectl("create", "job", "import", "-n", world.namespace, "--image=none")
    job = json.loads(kube.kubectl("get", "job", "import", "-n", world.namespace, "-o", "json"))
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "import", "uid": job["metadata"]["uid"]}
    spin = (sys.executable, "-c", "while True: pass")
    busy = node.run("import-0", spin, ownerReferences=[owner | {"controller": True}])
    until(lambda: kube.usage(busy.pod))
    until(lambda: kube.cli("history", "-n", world.namespace, "import-0", status=(0, 2)).returncode == 0)

    k9s = start_k9s()
    k9s.await_text("import-0", "Why", "History", "Inspect")
    for view in ("pods", "containers"):
        if view == "containers":
            k9s.tmux("send-keys", "Enter")
            k9s.await_text(f"({world.namespace}/import-0)[1]")
        assert "import-0" in k9s.press(WHY).partition("\n")[2]
        assert "CPU" in k9s.press(HISTORY)
        assert "PID" in (answer := k9s.press(INSPECT)) and str(busy.process.pid) in answer

    assert "Inspect" not in k9s.go_to("jobs", f"jobs({world.namespace})[1]")
    assert "CPU" in (answer := k9s.press(HISTORY)) and "history job/import" in answer
    k9s.go_to("nodes", "nodes(all)[1]")
    assert f"node/{node.name}" in k9s.press(WHY).partition("\n")[2]
    assert f"node/{node.name}" in k9s.press(HISTORY).partition("\n")[2]


def test_why_in_every_other_view(world, kube, start_k9s):
    namespace, labels = world.namespace, {"app": "a"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "none"}]}}
    workload = {"selector": {"matchLabels": labels}, "template": pod}
    job = {"template": pod | {"spec": pod["spec"] | {"restartPolicy": "Never"}}}
    storage = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    objects = {
        "Deployment": ("apps/v1", workload),
        "StatefulSet": ("apps/v1", workload),
        "DaemonSet": ("apps/v1", workload),
        "ReplicaSet": ("apps/v1", workload),
        "Job": ("batch/v1", job),
        "CronJob": ("batch/v1", {"schedule": "0 3 * * *", "jobTemplate": {"spec": job}}),
        "Service": ("v1", {"selector": labels, "ports": [{"port": 80}]}),
        "PersistentVolumeClaim": ("v1", storage),
        "ResourceQuota": ("v1", {"hard": {"pods": "9"}}),
    }
    k9s = start_k9s(by_flag=False)
    for kind, (version, spec) in objects.items():
        document = {"apiVersion": version, "kind": kind, "metadata": {"name": "shop"}, "spec": spec}
        kube.kubectl("create", "-n", namespace, "-f", "-", stdin=json.dumps(document))
        views = [f"{kind.lower()}s", "workloads"] if kind == "Deployment" else [f"{kind.lower()}s"]
        for view in views:
            k9s.go_to(view, f"{view}({namespace})[1]")
            answer = k9s.press(WHY)
            expected = kube.cli("why", f"{kind}/shop", "-n", namespace).stdout.partition(":")[0]
            assert "/shop" in expected and expected in answer.partition("\n")[2]

    k9s.go_to(f"namespaces /{namespace}", "namespaces(all)[1]")
    assert namespace in k9s.press(WHY).partition("\n")[2]
    k9s.go_to("apiservices /v1.batch", "apiservices(all)[1]")
    assert "apiservice/v1.batch" in k9s.press(WHY).partition("\n")[2]
    kube.create(CONFIG_MAP, CONFIG_MAP.document({"name": "settings", "namespace": namespace}))
    assert "Why" not in k9s.go_to(f"configmaps {namespace}", "settings")


def test_it_has_only_the_rights_that_k9s_has_and_a_refusal_stays_on_screen(world, kube, start_k9s):
    world.create_pod("web", "a-node")
    kube.kubectl("create", "rolebinding", "team", "-n", world.namespace, "--clusterrole=view", "--group=team")
    k9s = start_k9s("--as", "on call", "--as-group", "others", "--as-group", "team")
    k9s.await_text(f"pods({world.namespace})[1]")
    assert f"pod/web -n {world.namespace}" in k9s.press(WHY)
    assert "podthaw-inspect" in k9s.press(INSPECT)
    assert "podthaw-history" in k9s.press(HISTORY)


def test_a_read_only_k9s_cannot_inspect(world, start_k9s):
    world.create_pod("web", "a-node")
    assert "Inspect" not in start_k9s("--readonly").await_text(f"pods({world.namespace})[1]", "Why", "History")
