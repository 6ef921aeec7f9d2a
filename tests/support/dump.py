"""Builds a `kubectl cluster-info dump` of a small cluster, and asks `why` about it.

Every method returns the object's document, which a test may change until it asks. Nested keyword arguments are merged
into the defaults, and None removes a field.
"""

import json
import uuid
from collections import defaultdict

from podthaw.api.record import format_time
from podthaw.kube.records import RECORDS
from tests.support.in_process import in_process

NOW = 1_790_000_000
HASH = "7c9f8d6b54"


def ago(seconds):
    return format_time(NOW - seconds)


def merged(base, changes):
    result = dict(base)
    for key, value in (changes or {}).items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = merged(base[key], value)
        else:
            result[key] = value
    return result


def condition(name, status, reason="", message="", since=600):
    return {"type": name, "status": str(status), "reason": reason, "message": message, "lastTransitionTime": ago(since)}


def running(since=600):
    return {"running": {"startedAt": ago(since)}}


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


def ended(code, reason="Error", ran=2, since=30, **fields):
    times = {"startedAt": ago(since + ran), "finishedAt": ago(since)}
    return {"terminated": {"exitCode": code, "reason": reason, "containerID": "containerd://ab12", **times, **fields}}


def container_status(state, name="app", ready=False, restarts=0, last=None):
    status = {"name": name, "state": state, "ready": ready, "started": "running" in state, "restartCount": restarts}
    if "waiting" not in state or last:
        status["containerID"] = "containerd://ab12"
    return status | ({"lastState": last} if last else {})


def owned_by(owner):
    metadata = owner["metadata"]
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"]}
    return [reference | {"uid": metadata["uid"], "controller": True}]


def assert_finding(finding, cause, fact):
    assert finding["cause"] == cause, finding
    assert fact in finding["summary"], finding
    assert finding["nextStep"]


class Dump:
    """It starts with the Ready node node1, whose heartbeat is NOW. The namespace is shop."""

    def __init__(self, folder):
        self.folder = folder
        self.objects, self.logs, self.empty_lists = [], defaultdict(str), {"Pod", "Event"}
        self.node1 = self.node("node1")

    def add(self, kind, name, metadata=None, age=3600, **parts):
        api = RECORDS[kind].KIND if kind in RECORDS else None
        base = {"name": name, "uid": str(uuid.UUID(int=len(self.objects) + 1)), "creationTimestamp": ago(age)}
        if api is None or api.namespaced:
            base["namespace"] = "shop"
        document = {"apiVersion": api.api_version if api else "v1", "kind": kind, "metadata": merged(base, metadata)}
        self.objects.append(document := document | parts)
        return document

    def none_of(self, *kinds):
        """Saves these kinds even if there is none, so that one that is absent is known not to exist."""
        self.empty_lists.update(kinds)

    def node(self, name, labels=None, spec=None, status=None):
        ready = condition("Ready", True, "KubeletReady", since=86400) | {"lastHeartbeatTime": ago(0)}
        base = {
            "conditions": [ready],
            "allocatable": {"cpu": "2", "memory": "4Gi", "pods": "110", "ephemeral-storage": "20Gi"},
            "nodeInfo": {"architecture": "amd64", "operatingSystem": "linux", "kubeletVersion": "v1.33.0"},
        }
        labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", **(labels or {})}
        return self.add("Node", name, {"labels": labels}, 86400, spec=spec or {}, status=merged(base, status))

    def silent_node(self, name, since=120, **options):
        ready = condition("Ready", "Unknown", "NodeStatusUnknown", "Kubelet stopped posting node status.", since)
        return self.node(name, status={"conditions": [ready]}, **options)

    def network_plugin_pod(self, name, state=None, **options):
        """Of a DaemonSet that has the pod's name without its last part."""
        daemon_set = {
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": name.rpartition("-")[0], "uid": "d"},
        }
        spec = {"hostNetwork": True, "volumes": [{"name": "conf", "hostPath": {"path": "/etc/cni/net.d"}}]}
        metadata = {"namespace": "kube-system", "ownerReferences": owned_by(daemon_set)}
        return self.pod(name, state, spec=spec, metadata=metadata, **options)

    def pod(self, name="api-x2k9p", state=None, *, owner=None, container=None, spec=None, status=None, **options):
        """Ready, unless a container `state` is given. Options: node, age, ready, restarts, last and metadata.

        With node=None it is not scheduled. With an `owner`, such as a ReplicaSet, it has that one's template.
        """
        node, age = options.get("node", "node1"), options.get("age", 600)
        ready = options.get("ready", state is None and node is not None)
        template = owner["spec"]["template"] if owner else self.template("api")
        metadata = {"labels": template["metadata"]["labels"], "ownerReferences": owned_by(owner) if owner else []}
        first, *others = template["spec"]["containers"]
        base_spec = merged(template["spec"], {"nodeName": node, "containers": [merged(first, container), *others]})
        base_status = {"phase": "Pending", "conditions": []}
        if node:
            own = container_status(
                state or running(age), first["name"], ready, options.get("restarts", 0), options.get("last")
            )
            base_status = {
                "phase": "Running" if "containerID" in own else "Pending",
                "conditions": [condition("PodScheduled", True, since=age), condition("Ready", ready, since=age)],
                "containerStatuses": [own],
                "startTime": ago(age),
                "podIP": "10.244.0.7",
            }
        metadata = merged(metadata, options.get("metadata"))
        return self.add("Pod", name, metadata, age, spec=merged(base_spec, spec), status=merged(base_status, status))

    @staticmethod
    def template(app, container=None, spec=None):
        containers = [merged({"name": "app", "image": f"example.com/{app}:1"}, container)]
        return {"metadata": {"labels": {"app": app}}, "spec": merged({"containers": containers}, spec)}

    def deployment(self, name="api", replicas=1, ready=0, container=None, pod_spec=None, age=600):
        """Returns it and its ReplicaSet, which is the `owner` to give its pods."""
        template = self.template(name, container, pod_spec)
        status = {"replicas": replicas, "readyReplicas": ready, "availableReplicas": ready, "observedGeneration": 1}
        metadata = {"generation": 1, "annotations": {"deployment.kubernetes.io/revision": "1"}}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
        deployment = self.add(
            "Deployment", name, metadata, age, spec=spec, status=status | {"updatedReplicas": replicas}
        )
        labels = {"app": name, "pod-template-hash": HASH}
        spec = merged(spec, {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}})
        metadata = metadata | {"labels": labels, "ownerReferences": owned_by(deployment)}
        return deployment, self.add("ReplicaSet", f"{name}-{HASH}", metadata, age, spec=spec, status=status)

    def event(self, about, reason, message, since=10, first=None, count=1, type="Warning", container=None):
        involved = {key: value for key, value in about["metadata"].items() if key in ("name", "namespace", "uid")}
        involved |= {"kind": about["kind"]} | ({"fieldPath": f"spec.containers{{{container}}}"} if container else {})
        times = {"firstTimestamp": ago(first or since), "lastTimestamp": ago(since)}
        fields = {"involvedObject": involved, "reason": reason, "message": message, "count": count, "type": type}
        metadata = {"namespace": involved.get("namespace", "default")}
        return self.add("Event", f"event-{len(self.objects)}", metadata, first or since, **fields, **times)

    def ending(self, pod, by, since=30, *, workload=None, status=None, earlier=(), **ending):
        """The node's record of an ending of `pod`, which is a pod, or the name of one that is gone.

        It lists the run that `ended()` describes. `earlier` has the seconds ago and the pod's name of runs before it.
        """
        name, uid = (
            (pod, f"uid-of-{pod}") if isinstance(pod, str) else (pod["metadata"]["name"], pod["metadata"]["uid"])
        )
        runs = [(seconds, other, f"e{seconds}") for seconds, other in earlier]
        runs.append((since, name, ending.pop("containerID", "ab12")))
        node = ending.pop("node", "node1")
        recent = [{"at": ago(at), "podName": of, "nodeName": node, "containerID": run} for at, of, run in runs]
        base = {"container": "app", "by": by, "at": ago(since), "firstAt": recent[0]["at"], "count": len(runs)}
        spec = {"namespace": "shop", "podName": name, "podUID": uid, "nodeName": node, "reason": "Ended"}
        status = {"sampledAt": ago(since), "ending": base | {"recent": recent} | ending} | (status or {})
        parts = {"apiVersion": "podthaw.dev/v1", "spec": merged(spec, {"workload": workload}), "status": status}
        return self.add("PodSnapshot", f"ended-{len(self.objects)}", age=since, **parts)

    def log(self, pod, text, container="app"):
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        mark = f"logs for container {container} of pod {namespace}/{name} ====\n"
        self.logs[f"{namespace}/{name}/logs.txt"] += f"==== START {mark}{text}\n==== END {mark}"

    def write(self):
        lists = {("shop", kind): [] for kind in self.empty_lists}
        for document in self.objects:
            lists.setdefault((document["metadata"].get("namespace", ""), document["kind"]), []).append(document)
        files = dict(self.logs)
        for (namespace, kind), items in lists.items():
            files[f"./{namespace}/{kind.lower()}s.json"] = json.dumps({"kind": f"{kind}List", "items": items})
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        return self.folder

    def run(self, *arguments, **options):
        """Has `.out` and `.err`."""
        return in_process("why", *arguments, "--from", self.write(), **options)

    def answer(self, *arguments):
        return json.loads(self.run(*arguments, "-o", "json").out)

    def findings(self, *arguments):
        return self.answer(*arguments)["findings"]

    def causes(self, *arguments):
        return [finding["cause"] for finding in self.findings(*arguments)]

    def finding(self, *arguments):
        """The only one."""
        findings = self.findings(*arguments)
        assert len(findings) == 1, findings
        return findings[0]
