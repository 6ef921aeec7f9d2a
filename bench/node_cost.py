"""A real node with real cgroups: `scripts/cluster .venv/bin/python -m bench node`. 20 pods of 5 processes and 30
threads, 2 of them busy. The sidecar is scraped every 15 s, with a token and a new TLS handshake each time.
In an emulated guest only the ratios mean anything."""

import os
import tempfile
import time

from bench.rig import SECONDS
from podthaw.api.kinds import NAMESPACES
from tests.support.kube import Kube
from tests.support.real_node import Node

_POD = "for n in 1 2 3 4; do /test/workloads threads 6 & done; exec /test/workloads threads 6 {}"


def measure():
    node = Node(Kube(os.environ["KUBECONFIG"]))
    node.install()
    node.kube.configure()
    with tempfile.TemporaryDirectory() as folder:
        node.copy_workloads(folder)
    node.namespace = node.kube.new_namespace()
    try:
        for pod in [node.create(f"pod-{number}", _POD.format(50 * (number < 2))) for number in range(20)]:
            node.running(pod)
        pids = {"sidecar": node.sidecar_pid(), "the kubelet": node.sh("pgrep -x kubelet")}
        targets = [(node.scrape_command(), 15)]
        for port, interval in ((9301, 1), (9315, 15)):
            node.background(
                f"peer-{port}", f"prometheus-process-exporter -procnames workloads -web.listen-address 127.0.0.1:{port}"
            )
            pids[f"process-exporter scraped every {interval} s"] = node.sh(
                f"systemctl show -P MainPID podthaw-test-peer-{port}"
            )
            targets.append((f"curl -s 127.0.0.1:{port}/metrics", interval))
        for number, (command, interval) in enumerate(targets):
            node.background(
                f"scrape-{number}",
                f"bash -c 'while sleep {interval} & do {command} -o /dev/null; wait; done'",
            )
        time.sleep(30)

        def ticks():
            return {name: int(node.sh(f"awk '{{print $14 + $15}}' /proc/{pid}/stat")) for name, pid in pids.items()}

        before = ticks()
        time.sleep(SECONDS)
        used = {name: 10 * (value - before[name]) / SECONDS for name, value in ticks().items()}
        ours = used.pop("sidecar")
        for name, theirs in used.items():
            yield (
                f"cgroup {node.version}, against {name}",
                f"1/{theirs / ours:.1f} ({ours:.0f} and {theirs:.0f} millicores)",
                "1/5" if name == "the kubelet" else "",
            )
    finally:
        node.clean_up()
        node.kube.request("DELETE", NAMESPACES.path(node.namespace))
