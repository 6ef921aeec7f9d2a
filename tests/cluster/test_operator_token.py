"""What the operator's token can and cannot write. Each attempt is a dry run."""

import copy
import re

import pytest

from podthaw.api.config import ConfigSpec, config_of
from podthaw.api.kinds import CONFIG, CONFIG_MAP, DAEMON_SET, DEPLOYMENT, LEASE, POD
from podthaw.api.record import NAMESPACE
from podthaw.kube.client import Client
from podthaw_operator.deploy.daemonset import daemon_set_spec
from tests.support.access import refused
from tests.support.kube import dig, until

NAME = "podthaw-sidecar"
POD_SPEC = "spec.template.spec"
CONTAINER = f"{POD_SPEC}.containers.0"
SHELL = {"exec": {"command": ["sh"]}}
# The API server itself refuses a change of owner, before the policy sees it.
REFUSAL = re.compile("the podthaw operator may|cannot set an ownerRef")
OTHER = {"name": "other", "image": "other"}


@pytest.fixture
def operator(plane):
    def clear():
        plane.kube.request("DELETE", DAEMON_SET.path(namespace=NAMESPACE))
        plane.kube.request("DELETE", CONFIG.path())

    clear()
    client = Client("operator", str(plane.kubeconfig(plane.token("podthaw-operator"))))
    until(lambda: not try_create(client, DAEMON_SET, wanted(plane.kube)))
    yield client
    clear()


def wanted(kube, config=None):
    pod = dig(kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE), POD_SPEC)
    return DAEMON_SET.document(
        {"name": NAME, "namespace": NAMESPACE}, spec=daemon_set_spec(config or ConfigSpec(), pod)
    )


def changed(document, path, value):
    """A path that ends in + appends to a list."""
    document = copy.deepcopy(document)
    parent_path, _, key = path.rpartition(".")
    parent = dig(document, parent_path)
    if key == "+":
        parent.append(value)
    else:
        parent[int(key) if isinstance(parent, list) else key] = value
    return document


def try_create(client, kind, document):
    return refused(lambda: client.request("POST", kind.path(namespace=NAMESPACE), document, dryRun="All"))


def try_update(client, document):
    return refused(lambda: client.request("PUT", DAEMON_SET.path(NAME, NAMESPACE), document, dryRun="All"))


FORBIDDEN = [
    (f"{POD_SPEC}.serviceAccountName", "default"),
    (f"{POD_SPEC}.hostNetwork", True),
    (f"{POD_SPEC}.hostIPC", True),
    (f"{POD_SPEC}.hostAliases", [{"ip": "192.0.2.1", "hostnames": ["kubernetes.default"]}]),
    (f"{POD_SPEC}.dnsConfig", {"nameservers": ["192.0.2.1"]}),
    (f"{POD_SPEC}.runtimeClassName", "other"),
    (f"{POD_SPEC}.enableServiceLinks", True),
    (f"{POD_SPEC}.securityContext", {"fsGroup": 1}),
    (f"{POD_SPEC}.initContainers", [OTHER]),
    (f"{POD_SPEC}.containers.+", OTHER),
    (f"{POD_SPEC}.volumes.+", {"name": "more", "emptyDir": {}}),
    (f"{POD_SPEC}.volumes.0.hostPath.path", "/"),
    (f"{POD_SPEC}.volumes.1", {"name": "tmp", "hostPath": {"path": "/etc"}}),
    (f"{POD_SPEC}.volumes.1", {"name": "tmp", "secret": {"secretName": "s"}}),
    (f"{POD_SPEC}.volumes.1", {"name": "tmp", "configMap": {"name": NAME}}),
    (f"{POD_SPEC}.volumes.1", {"name": "tmp", "projected": {"sources": [{"secret": {"name": "s"}}]}}),
    (f"{POD_SPEC}.volumes.1", {"name": "tmp", "csi": {"driver": "secrets.example.com"}}),
    (f"{POD_SPEC}.volumes.1", {"name": "tmp", "persistentVolumeClaim": {"claimName": "c"}}),
    (f"{POD_SPEC}.volumes.2", {"name": "history", "secret": {"secretName": "s"}}),
    (f"{POD_SPEC}.volumes.2.hostPath.path", "/"),
    (f"{POD_SPEC}.volumes.2.hostPath.path", "/etc"),
    (f"{POD_SPEC}.volumes.2.hostPath.type", "FileOrCreate"),
    (f"{CONTAINER}.command", ["sh"]),
    (f"{CONTAINER}.command", None),
    (f"{CONTAINER}.args", ["--root=/tmp"]),
    (f"{CONTAINER}.workingDir", "/tmp"),
    (f"{CONTAINER}.env.+", {"name": "PYTHONPATH", "value": "/tmp"}),
    (f"{CONTAINER}.env.+", {"name": "PODTHAW_HISTORY", "value": "/proc/1/root/etc"}),
    (f"{CONTAINER}.env.0", {"name": "NODE_NAME", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}),
    (f"{CONTAINER}.env.0.valueFrom.fieldRef.fieldPath", "metadata.annotations['a']"),
    (f"{CONTAINER}.envFrom", [{"secretRef": {"name": "s"}}]),
    (f"{CONTAINER}.lifecycle", {"postStart": SHELL}),
    (f"{CONTAINER}.startupProbe", SHELL),
    (f"{CONTAINER}.livenessProbe", SHELL),
    (f"{CONTAINER}.readinessProbe", SHELL),
    (f"{CONTAINER}.readinessProbe.httpGet.host", "192.0.2.1"),
    (f"{CONTAINER}.ports.0.hostPort", 443),
    (f"{CONTAINER}.terminationMessagePath", "/usr/bin/perf"),
    (f"{CONTAINER}.terminationMessagePolicy", "FallbackToLogsOnError"),
    (f"{CONTAINER}.volumeMounts.2.mountPath", "/usr/local/bin"),
    (f"{CONTAINER}.volumeMounts.2.subPath", "other"),
    (f"{CONTAINER}.volumeMounts.2.mountPropagation", "Bidirectional"),
    ("metadata.ownerReferences", [DEPLOYMENT.reference("other", "1")]),
    ("metadata.finalizers", ["example.com/hold"]),
]


def test_it_can_write_only_the_sidecars_daemon_set(operator, kube):
    own = wanted(kube)
    selects_others = changed(own, "spec.selector", {"matchLabels": {"app.kubernetes.io/name": "podthaw"}})
    for document in (changed(own, "metadata.name", "other"), selects_others):
        assert "podthaw-operator-daemonset" in try_create(operator, DAEMON_SET, document)

    def admitted(attempt):
        answers = [(change, attempt(changed(own, *change))) for change in FORBIDDEN]
        return [(change, answer) for change, answer in answers if not REFUSAL.search(answer)]

    assert admitted(lambda document: try_create(operator, DAEMON_SET, document)) == []
    operator.create(DAEMON_SET, own)
    assert admitted(lambda document: try_update(operator, document)) == []
    assert not try_update(kube, changed(own, f"{POD_SPEC}.containers.+", OTHER))  # an administrator is not confined


def test_it_can_follow_every_setting_and_keep_what_others_put_on_the_object(operator, kube):
    kube.configure(
        image="example.test/podthaw:2",
        imagePullPolicy="Always",
        imagePullSecrets=[{"name": "pull"}],
        nodeSelector={"pool": "a"},
        tolerations=[{"key": "gpu", "operator": "Exists"}],
        resources={"limits": {"memory": "1Gi"}},
        priorityClassName="high",
        evidence={"logs": False, "signals": False},
        history={"path": "/mnt/disk_1/podthaw.d"},
    )
    document = wanted(kube, config_of(kube.get(CONFIG, "default")))
    until(lambda: not try_create(operator, DAEMON_SET, document), 10)
    document["metadata"]["finalizers"] = ["example.com/hold"]
    kube.create(DAEMON_SET, document)
    try:
        assert not try_update(operator, changed(document, "spec.template.metadata.annotations", {"a": "b"}))
    finally:
        kube.merge(DAEMON_SET, NAME, NAMESPACE, {"metadata": {"finalizers": None}})


def test_an_earlier_operator_with_no_history_is_admitted(operator, kube):
    document = wanted(kube)
    for path, kept in ((f"{POD_SPEC}.volumes", 2), (f"{CONTAINER}.volumeMounts", 2), (f"{CONTAINER}.env", 1)):
        document = changed(document, path, dig(document, path)[:kept])
    assert not try_create(operator, DAEMON_SET, document)


def test_a_podthawconfig_pins_the_image_and_the_host_path(operator, kube):
    own = wanted(kube)
    other_image = changed(own, f"{CONTAINER}.image", "example.test/other")
    other_path = changed(own, f"{POD_SPEC}.volumes.2.hostPath.path", "/etc/cron.d")
    assert not try_create(operator, DAEMON_SET, other_image)  # what docs/security.md admits to

    kube.configure()
    until(lambda: "history.path" in try_create(operator, DAEMON_SET, other_path), 45)
    assert not try_create(operator, DAEMON_SET, other_image)

    kube.configure(image=dig(own, f"{CONTAINER}.image"))
    until(lambda: "spec.image" in try_create(operator, DAEMON_SET, other_image), 10)
    operator.create(DAEMON_SET, own)
    assert "spec.image" in try_update(operator, other_image)

    # During a rollout the operator keeps the image that the sidecars have.
    kube.configure(image="example.test/new")
    until(lambda: not try_update(operator, changed(own, f"{CONTAINER}.image", "example.test/new")), 10)
    assert not try_update(operator, own) and "spec.image" in try_update(operator, other_image)
    assert "forbidden" in refused(lambda: operator.merge(CONFIG, "default", None, {"spec": {"image": "x"}}))
    operator.merge(CONFIG, "default/status", None, {"spec": {"image": "x"}})
    assert dig(kube.get(CONFIG, "default"), "spec.image") == "example.test/new"


@pytest.mark.parametrize("kind", [CONFIG_MAP, LEASE], ids=lambda kind: kind.name)
def test_it_creates_only_its_own_config_maps_and_lease(operator, kind):
    for metadata in ({"name": "other"}, {"generateName": "podthaw-"}):
        assert "the podthaw operator may" in try_create(operator, kind, kind.document(metadata))


def test_it_cannot_give_a_terminating_pod_another_owner(world, kube, operator):
    kube.delete_pod(world.create_pod("pod", "anywhere", finalizers=["example.com/a", "example.com/b"]))

    def patch(**metadata):
        return refused(lambda: operator.merge(POD, "pod", world.namespace, {"metadata": metadata}))

    assert "finalizers" in patch(ownerReferences=[DEPLOYMENT.reference("other", "1")])
    assert "finalizers" in patch(annotations={"a": "b"})
    assert not patch(finalizers=["example.com/b"])
