"""`inspect` names the user's own code and what it waits for, from the shipped image."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from scripts import tools
from tests.support.inspecting import PROGRAMS
from tests.support.kube import until
from tests.support.real_node import FILES

PYTHON_IMAGE = "lab.local/python:1"


def copy(node, *paths):
    for path in paths:
        node.run("sh", "-ec", f"cd {FILES}; cat > new; chmod +x new; mv new {path.name}", stdin=path.read_bytes())


def inspect(node, name, tmp_path):
    """With RECORDINGS set, the flame graph is kept there."""
    graph = Path(os.environ.get("RECORDINGS", tmp_path), f"{name}.svg")
    result = node.kube.cli("inspect", "-n", node.namespace, name, "--flamegraph", graph, "--seconds=8")
    print(result.stdout + result.stderr)
    drawn = "".join(ElementTree.parse(graph).getroot().itertext()) if graph.exists() else ""
    return result.stdout.splitlines()[0], result.stdout + result.stderr, drawn


def opt_in(node, what):
    node.kube.kubectl("annotate", "namespace", node.namespace, f"podthaw.dev/inspect-{what}=true")


def shared(name, folder):
    """A runtime from conda-forge, as a volume."""
    if not (target := Path(os.environ["LAB_SHARE"], name)).exists():
        shutil.copytree(tools.ensure(name).parent / folder, target, symlinks=True)
    return {"hostPath": {"path": f"/share/{name}"}}


@pytest.fixture
def python_image(lab):
    """Another Python than podthaw's, with no distribution around it."""
    if not (archive := Path(os.environ["LAB_SHARE"], "python.tar")).exists():
        script = f"""c=$(buildah from scratch); root=$(buildah mount $c); cd {tools.ensure("python").parent}
            tar -c --exclude 'lib*.a' --exclude test --exclude site-packages bin/python3* lib/python3.* lib/lib{{ffi,z}}.so* | tar -x -C $root
            cp -L --parents $(ldd bin/python3 | grep -o ' /lib[^ ]*\\|^\\s*/lib[^ ]*') $root
            buildah config --env PYTHONHOME=/ $c; buildah commit -q --rm $c {PYTHON_IMAGE}; buildah push -q {PYTHON_IMAGE} docker-archive:{archive}:{PYTHON_IMAGE}"""
        subprocess.run(["bash", "-ec", script], check=True)
    lab.sh(f"ctr -n k8s.io images ls -q | grep -q {PYTHON_IMAGE} || ctr -n k8s.io images import /share/python.tar")
    return PYTHON_IMAGE


def test_python_in_another_image(lab, python_image, tmp_path):
    copy(lab, PROGRAMS / "billing.py")
    lab.start("python", ["/bin/python3", "/test/billing.py"], image=python_image, securityContext={"runAsUser": 1000})
    verdict, _, drawn = inspect(lab, "python", tmp_path)
    assert re.search(r"`parse_invoice` at billing.py:(9|10), under `handle_request`", verdict)
    assert "handle_request (billing.py:15)" in drawn


def test_a_stripped_go_binary(node, tmp_path):
    build = [tools.ensure("go") / "go", "build", "-ldflags=-s -w", "-o", tmp_path / "gohot", PROGRAMS / "hot.go"]
    subprocess.run(build, check=True, env=os.environ | {"CGO_ENABLED": "0", "GOTOOLCHAIN": "local"})
    copy(node, tmp_path / "gohot")
    node.start("go", ["/test/gohot"])
    verdict, _, drawn = inspect(node, "go", tmp_path)
    assert "in user code in `main.parseInvoice`" in verdict and "main.main" in drawn


def test_java_says_what_it_takes_and_is_named_once_opted_in(lab, kube, tmp_path):
    subprocess.run(
        [tools.ensure("java").parent / "lib/jvm/bin/javac", "-d", tmp_path, PROGRAMS / "Billing.java"], check=True
    )
    copy(lab, tmp_path / "Billing.class")
    flags = ("-XX:+PreserveFramePointer", "-XX:CompileCommand=dontinline,Billing::*", "-Xmx64m", "-cp", "/test")
    lab.start(
        "java",
        ["/data/bin/java", *flags, "Billing"],
        volume=shared("java", "lib/jvm"),
        securityContext={"runAsUser": 1000},
    )
    until(lambda: "ready" in kube.kubectl("logs", "-n", lab.namespace, "java"), 180)
    assert "podthaw.dev/inspect-jvms=true" in inspect(lab, "java", tmp_path)[1]
    opt_in(lab, "jvms")
    verdict, _, drawn = inspect(lab, "java", tmp_path)
    assert "`Billing.parseInvoice`" in verdict and "Billing.parseInvoice" in drawn


def test_node_says_which_flag_it_takes_and_is_named_with_it(lab, kube, tmp_path):
    copy(lab, PROGRAMS / "billing.js")
    for name, flags, words in (
        ("plain", "", "--perf-basic-prof"),
        ("node", "--perf-basic-prof", "`parseInvoice` at /test/billing.js:1"),
    ):
        script = f'cd /tmp; exec /data/bin/node {flags} -e \'require("/test/billing.js"); console.log("ready")\''
        pod = lab.start(name, script, volume=shared("nodejs", "."))
        until(lambda: "ready" in kube.kubectl("logs", "-n", lab.namespace, name), 180)  # noqa: B023
        assert words in inspect(lab, name, tmp_path)[1]
        kube.delete_pod(pod, grace=1)


def test_a_shell_loop_names_its_binary(node, tmp_path):
    node.start("loop", "while :; do :; done")
    assert "dash, which has no symbols" in inspect(node, "loop", tmp_path)[0]


def test_five_workers_are_told_apart_only_where_opted_in_and_a_password_is_masked(node, kube, tmp_path):
    (script := tmp_path / "worker.py").write_text("import time\ntime.sleep(1e6)\n")
    copy(node, script)
    queues = ("mail", "invoices", "search", "export", "audit")
    pod = node.start(
        "workers", "".join(f"python3 /test/worker.py --queue={q} --password=hunter2 & " for q in queues) + "wait"
    )
    until(lambda: len(node.pids(pod)) == 6)
    text = inspect(node, "workers", tmp_path)[1]
    assert "podthaw.dev/inspect-arguments=true" in text and "--queue" not in text
    opt_in(node, "arguments")
    text = inspect(node, "workers", tmp_path)[1]
    assert all(f"python3 /test/worker.py --queue={queue} --password=***" in text for queue in queues)
    assert "hunter2" not in kube.kubectl("get", "podinspections,podusages,podsnapshots,events", "-A", "-o", "json")
    assert "--queue" not in json.dumps(kube.usage(pod))


def test_the_holder_of_a_lock_is_named_unless_it_is_in_another_namespace(node, kube, tmp_path):
    holder = node.start("migration", ["flock", "/test/lock", "sleep", "inf"])
    node.start("app", ["flock", "/test/lock", "true"])
    assert re.search(
        r"blocked: .* /test/lock that flock \(PID \d+\) in the pod migration holds", inspect(node, "app", tmp_path)[0]
    )
    own, node.namespace = (
        node.namespace,
        kube.new_namespace(labels={"pod-security.kubernetes.io/enforce": "privileged"}),
    )
    try:
        node.start("other", ["flock", "/test/lock", "true"])
        verdict, text, _ = inspect(node, "other", tmp_path)
        assert "that a pod in another namespace holds" in verdict and holder["metadata"]["name"] not in text
    finally:
        kube.kubectl("delete", "namespace", node.namespace, "--wait=false")
        node.namespace = own


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("recv", r"waiting: .* data from 127\.0\.0\.1:\d+, which is database"),
        ("mutexes", r"deadlocked: .* a mutex that thread \d+ .*, and .* a mutex that thread"),
        ("python_locks", r"deadlocked, unless .* 2 threads of python3"),
        ("event_loop", r"idle: .* waits for clients on TCP port"),
    ],
)
def test_a_wait(node, tmp_path, case, words):
    copy(node, PROGRAMS / "waits.py")
    pod = node.start("waiter", ["python3", "/test/waits.py", case])
    until(
        lambda: node.sh(f"cat /proc/{node.pids(pod)[0]}/wchan").startswith(
            ("futex", "wait_woken", "ep_poll", "do_epoll")
        ),
        90,
    )
    assert re.search(words, inspect(node, "waiter", tmp_path)[0])
