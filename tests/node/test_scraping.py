"""The ports, from a pod on the pod network."""

import json

from podthaw.api.kinds import POD
from podthaw.api.record import NAMESPACE
from tests.support.kube import dig, until
from tests.support.metrics import account_token
from tests.support.real_node import QUICK

# Prints each request's status and answer. Both tokens are the ones that the kubelet mounts.
CLIENT = """
import http.client, json, ssl, sys
def ask(path, tls, token=None):
    host, port = sys.argv[1], int(sys.argv[2])
    context = ssl._create_unverified_context()
    connection = http.client.HTTPSConnection(host, port, context=context) if tls else http.client.HTTPConnection(host, port)
    connection.request("GET", path, headers={"Authorization": "Bearer " + open("/data/" + token).read()} if token else {})
    response = connection.getresponse()
    return response.status, response.read().decode()
print(json.dumps({
    "plain": ask("/metrics", False), "no token": ask("/metrics", True), "usage": ask("/usage", False),
    "health": ask("/healthz", False), "ours": ask("/metrics", True, "ours"), "api": ask("/metrics", True, "api"),
}))
"""
TOKENS = [{"serviceAccountToken": {"path": "ours", "audience": "podthaw"}}, {"serviceAccountToken": {"path": "api"}}]


def test_a_pod_scrapes_only_with_credentials(node, kube):
    account_token(kube, "default", namespace=node.namespace)  # a pod with a token needs its account to be there
    node.start("prometheus", "exec sleep 1000", volume={"projected": {"sources": TOKENS}})
    operators = kube.items(POD, NAMESPACE, labelSelector="app.kubernetes.io/component=operator")
    operator = next(pod for pod in operators if dig(pod, "status.containerStatuses.0.ready"))
    sidecar = (node.sidecar()["status"]["podIP"], 9753)
    ports = {sidecar: 'pod="prometheus"', (operator["status"]["podIP"], 9754): "podthaw_operator_leader 1"}

    def answers(address):
        return json.loads(
            kube.kubectl("exec", "-n", node.namespace, "prometheus", "--", "python3", "-c", CLIENT, *address)
        )

    def statuses(address):
        return {name: status for name, (status, _) in answers(address).items()}

    closed = {"plain": 400, "no token": 401, "usage": 404, "health": 200}
    for address in ports:
        found = answers(address)
        assert {name: status for name, (status, _) in found.items()} == closed | {"ours": 403, "api": 403}
        assert all(len(text.splitlines()) == 1 for _, text in found.values())

    account_token(kube, "default", "podthaw-metrics", node.namespace)
    try:
        for address, series in ports.items():
            until(lambda: statuses(address) == closed | {"ours": 200, "api": 200}, 180)  # noqa: B023
            assert series in answers(address)["ours"][1]
        kube.configure(intervals=QUICK, metrics={"unauthenticated": True})
        for address in ports:
            until(lambda: statuses(address)["plain"] == 200, 180)  # noqa: B023
    finally:
        node.configure()
        kube.kubectl("delete", "clusterrolebinding", f"{node.namespace}-default")
    until(lambda: statuses(sidecar)["plain"] == 400, 180)
