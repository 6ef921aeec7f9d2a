"""Each fault of sockets, between real pods and through kube-proxy, beside a busy client and server that are healthy."""

import json
import time

from podthaw.api.kinds import POD, SERVICE
from podthaw.explain.running.peers import SOCKET_CONDITIONS
from tests.support.kube import dig
from tests.support.real_node import FILES, SLOWDOWN
from tests.support.workloads import build_workloads

PROGRAM = "/test/sockets"
PATIENCE = 240 * SLOWDOWN
# The Services of the pod `servers`: each one's port, and what listens on it.
SERVICES = {"web": (8000, "serve"), "closer": (8001, "close"), "store": (8002, "keep"), "silent": (8003, "deaf")}
SERVICES |= {"gone": (8004, "vanish"), "dns": (53, "deaf")}
# By pod: its condition, words of the PodUsage, and words of `why`.
EXPECTED = {
    "leaky": ("SocketsLeaking", "in CLOSE-WAIT", "to the Service closer ("),
    "greedy": ("NearPortLimit", "40000 to 40059", "the Service store ("),
    "stalled": ("ListenOverflow", "port 8080 overflows", "sockets (PID"),
    "connecting": ("PeerUnanswered", "SYN-SENT", "Connects to the Service silent ("),
    "talking": ("PeerUnanswered", "no acknowledgement", "Data sent to the Service gone ("),
    "glibc": ("PeerUnanswered", "have had no answer", "DNS lookups at the Service dns ("),
    "musl": ("PeerUnanswered", "seem to have had no answer", "DNS lookups at the Service dns ("),
}
HEALTHY = ("servers", "busy")


def create_pod(node, name, *commands, **spec):
    container = {
        "name": "app",
        "image": node.image,
        "command": ["sh", "-c", "".join(f"{PROGRAM} {command} & " for command in commands) + "wait"],
        "volumeMounts": [{"name": "test", "mountPath": "/test"}],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
    }
    spec = {
        "nodeName": node.name,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "securityContext": {"runAsUser": 0},
        "volumes": [{"name": "test", "hostPath": {"path": FILES}}],
        "containers": [container],
    } | spec
    metadata = {"name": name, "namespace": node.namespace, "labels": {"app": name}}
    return node.kube.create(POD, POD.document(metadata, spec=spec))


def create_service(node, name, port):
    spec = {"selector": {"app": "servers"}, "ports": [{"port": port, "protocol": "UDP" if port == 53 else "TCP"}]}
    document = SERVICE.document({"name": name, "namespace": node.namespace}, spec=spec)
    return node.kube.create(SERVICE, document)["spec"]["clusterIP"]


def create_pods(node):
    servers = create_pod(node, "servers", *(f"{mode} {port}" for port, mode in SERVICES.values()))
    ips = {name: create_service(node, name, port) for name, (port, _) in SERVICES.items()}
    at = {name: f"{ips[name]} {port}" for name, (port, _) in SERVICES.items()}
    node.running(servers)
    few_ports = {"runAsUser": 0, "sysctls": [{"name": "net.ipv4.ip_local_port_range", "value": "40000 40059"}]}
    own_dns = {"dnsPolicy": "None", "dnsConfig": {"nameservers": [ips["dns"]]}}
    pods = [
        servers,
        create_pod(node, "busy", f"churn {at['web']}", f"hold {at['store']} 200"),
        create_pod(node, "leaky", f"leak {at['closer']}"),
        create_pod(node, "greedy", f"hold {at['store']} 60", securityContext=few_ports),
        create_pod(node, "stalled", "stall 8080"),
        create_pod(node, "connecting", f"knock {at['silent']}", f"knock {at['silent']}"),
        create_pod(node, "talking", f"talk {at['gone']}"),
        create_pod(node, "glibc", f"lookup {ips['dns']} glibc", **own_dns),
        create_pod(node, "musl", f"lookup {ips['dns']} musl", **own_dns),
    ]
    running = {pod["metadata"]["name"]: node.running(pod) for pod in pods}
    node.background("knock", f"{FILES}/sockets knock {running['stalled']['status']['podIP']} 8080")
    return running


def test_each_fault_gets_its_sentence_and_healthy_pods_get_none(node, kube, tmp_path):
    script = f"cd {FILES}; cat > new-sockets; chmod +x new-sockets; mv new-sockets sockets"
    node.run("sh", "-ec", script, stdin=build_workloads(tmp_path, "sockets").read_bytes())
    pods = create_pods(node)

    misses, waiting, false_alarms = [], dict(EXPECTED), {}
    deadline = time.monotonic() + PATIENCE
    while waiting and time.monotonic() < deadline:
        time.sleep(5)
        for name in (*waiting, *HEALTHY):
            conditions = [c for c in dig(kube.usage(pods[name]), "conditions") or () if c["type"] in SOCKET_CONDITIONS]
            if name in HEALTHY:
                false_alarms |= {(name, c["type"]): c["message"] for c in conditions}
            elif any(c["type"] == waiting[name][0] and waiting[name][1] in c["message"] for c in conditions):
                del waiting[name]
    misses += [f"{name} lacks {waiting[name]}: {dig(kube.usage(pods[name]), 'conditions')}" for name in waiting]
    misses += [f"{name} is healthy: {message}" for (name, _), message in false_alarms.items()]
    for name in HEALTHY:
        if unchecked := set(dig(kube.usage(pods[name]), "unchecked") or ()) & set(SOCKET_CONDITIONS):
            misses.append(f"{name} was not checked for {unchecked}")

    findings = json.loads(kube.cli("why", "-n", node.namespace, "-o", "json").stdout)["findings"]
    for finding in findings:
        print(f"{finding['subject']['name']}: {finding['cause']}: {finding['summary']}\n  {finding['nextStep']}")
    for name, (kind, _, words) in EXPECTED.items():
        if not any((f["subject"]["name"], f["cause"]) == (name, kind) and words in f["summary"] for f in findings):
            misses.append(f"why does not say {words!r} of {name}")
    if "Service closer" not in " ".join(kube.cli("describe", "-n", node.namespace, "leaky").stdout.split()):
        misses.append("describe does not name the Service")
    assert not misses, "\n".join(misses)
