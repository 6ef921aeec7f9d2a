"""An inspection's tools run in the sidecar's cgroup, where on v2 one OOM kill would take the sidecar too."""

import json

import pytest

from podthaw.api.config import CONFIG_NAME
from podthaw.api.kinds import CONFIG
from tests.support.costly_inputs import JIT_WITH_A_HUGE_MAP
from tests.support.kube import dig, until


def set_the_sidecars_limit(node, limit):
    """None is the default."""
    resources = limit and {"requests": {"cpu": "15m", "memory": "80Mi"}, "limits": {"memory": limit}}
    node.kube.merge(CONFIG, CONFIG_NAME, None, {"spec": {"resources": resources}})

    def is_running():
        pod = node.sidecar()
        has_the_limit = dig(pod, "spec.containers.0.resources.limits.memory") == (limit or "384Mi")
        return has_the_limit and dig(pod, "status.containerStatuses.0.ready") and pod

    return until(is_running, 400, f"a sidecar with a limit of {limit}")


@pytest.fixture
def limit_restored(node):
    yield
    set_the_sidecars_limit(node, None)


@pytest.mark.usefixtures("limit_restored")
@pytest.mark.parametrize(
    ("limit", "note"),
    [
        (None, "MiB of memory; raise resources.limits.memory"),
        ("224Mi", "MiB of memory; raise resources.limits.memory"),
        ("160Mi", "the sidecar's memory limit leaves no room for perf"),
    ],
)
def test_a_tool_that_wants_more_than_the_sidecars_limit_fails_alone(node, limit, note):
    pod = node.start("jit", ["python3", "-c", JIT_WITH_A_HUGE_MAP, "450"])
    sidecar = set_the_sidecars_limit(node, limit)
    until(lambda: "ready" in node.kube.kubectl("logs", "-n", node.namespace, "jit"), 400, "the map is written")
    until(lambda: node.kube.usage(pod), 120)

    result = node.kube.cli("inspect", "-n", node.namespace, "jit", "--timeout=400", "-o", "json")

    status = json.loads(result.stdout)["status"]
    print(status["verdict"], dig(status, "profile.note"))
    assert status["phase"] == "Succeeded" and note in status["profile"]["note"]
    after = node.sidecar()
    assert after["metadata"]["uid"] == sidecar["metadata"]["uid"]
    assert dig(after, "status.containerStatuses.0.restartCount") == dig(
        sidecar, "status.containerStatuses.0.restartCount"
    )
    counts = node.sh(
        f"cat {node.container_cgroup(after, 'memory')}/{'memory.events' if node.v2 else 'memory.oom_control'}"
    )
    assert "oom_kill 0" in counts.splitlines()
