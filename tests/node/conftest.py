"""Tests against a real kubelet and kernel. They freeze, stop and wedge things: use a throwaway cluster.

NODE_NAME chooses the node. NODE_SHELL is a command prefix that runs as root on it; without one, the tests go
through the sidecar, and those that stop the kubelet are skipped. Tests that wedge the kernel run only in the lab.
"""

import os

import pytest

from podthaw.api.kinds import NAMESPACES, POD
from tests.support.kube import Kube, until
from tests.support.real_node import Node


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    assert os.environ.get("KUBECONFIG"), "set KUBECONFIG, or run make test-node"
    node = Node(Kube(os.environ["KUBECONFIG"]))
    node.install()
    node.copy_workloads(tmp_path_factory.mktemp("workloads"))
    node.start_bystander()
    yield node
    node.end_bystander()


@pytest.fixture
def node(installed):
    installed.configure()
    installed.namespace = installed.kube.new_namespace(labels={"pod-security.kubernetes.io/enforce": "privileged"})
    yield installed
    installed.clean_up()
    for pod in installed.kube.items(POD, installed.namespace):
        if pod["metadata"].get("finalizers"):
            installed.kube.merge(POD, pod["metadata"]["name"], installed.namespace, {"metadata": {"finalizers": None}})
        installed.kube.delete_pod(pod, grace=1)
    if namespace := installed.kube.get(NAMESPACES, installed.namespace):
        installed.kube.delete(NAMESPACES, installed.namespace, None, namespace["metadata"]["uid"])
    # An emulated node takes over five minutes to end twenty pods.
    until(lambda: not list(installed.kube.items(POD, installed.namespace)), 600, "the test's pods are gone")


@pytest.fixture
def kube(node):
    return node.kube


@pytest.fixture
def lab(node):
    if "LAB_SHARE" not in os.environ:
        pytest.skip("needs the lab: a kind node shares its kernel with the machine")
    return node


@pytest.fixture
def own_shell(node):
    if "NODE_SHELL" not in os.environ:
        pytest.skip("needs NODE_SHELL, a way onto the node that does not pass through the kubelet or podthaw")
    return node


@pytest.fixture
def cgroup_options_restored(lab):
    """A test's own privileged pod mounts cgroup2 afresh. That drops the node's options, which another test checks."""
    options = lab.sh("findmnt -no OPTIONS /sys/fs/cgroup")
    yield
    if lab.v2:
        lab.sh(f"mount -o remount,{options} /sys/fs/cgroup")
