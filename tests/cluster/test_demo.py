"""What can be checked of the demo without a node. tests/node/test_manual.py runs it."""

import re

from tests.support.kube import TOP


def test_the_api_server_takes_each_object_that_the_demo_starts(kube):
    namespace = kube.new_namespace(labels={"pod-security.kubernetes.io/enforce": "privileged"})
    manifests = (TOP / "scripts/demo.yaml").read_text().replace("$IMAGE", "none").replace("$NODE_NAME", "node1")
    names = ",".join(re.findall(r"^start (\S+)$", (TOP / "scripts/demo").read_text(), re.MULTILINE))
    apply = ("apply", "-n", namespace, "--dry-run=server", "--validate=strict", "-o", "name", "-f", "-")
    started = kube.kubectl(*apply, "--selector", f"podthaw-demo in ({names})", stdin=manifests).split()
    assert sorted(name.partition("/")[2] for name in started) == sorted(names.split(","))
    assert len(started) == manifests.count("\nkind:")
